"""The options of `datasets.read` as flags, in both directions."""

import ast
import re
import shlex
from typing import Any

import click

from replaybank.datasets.formats.detect import FORMATS
from replaybank.datasets.formats.roles import names_of
from replaybank.datasets.options import CHOICES, OPTION_NAMES, ROLES, as_ranges

_MOST_EPISODES = 10_000_000


def _keys(ctx: click.Context, param: click.Parameter, values: tuple[str, ...]) -> dict[str, Any] | None:
    r"""Parse `obs=a,b,action=u`. Several names, or one with a comma after it, are a list. `\,` is part of a name."""
    keys: dict[str, Any] = {}
    before_role = rf"(?<!\\),(?=(?:{'|'.join(ROLES)})=)"
    for entry in (part for value in values for part in re.split(before_role, value)):
        role, equals, names = entry.partition("=")
        if not equals or role not in ROLES:
            raise click.BadParameter(f"expected ROLE=NAME, with one of {', '.join(ROLES)}; got {entry!r}.")
        listed = [name.replace(r"\,", ",") for name in re.split(r"(?<!\\),", names)]
        keys[role] = [name for name in listed if name] if len(listed) > 1 else listed[0] or None
    return keys or None


def pairs(ctx: click.Context, param: click.Parameter, values: tuple[str, ...]) -> dict[str, str] | None:
    """Parse any number of `PATH=PATH`."""
    found = dict(value.partition("=")[::2] for value in values)
    if len(found) < len(values) or not all([*found, *found.values()]):
        raise click.BadParameter(f"expected {param.metavar}, once for each field, got {' '.join(values)!r}.")
    return found or None


def _episodes(ctx: click.Context, param: click.Parameter, values: tuple[str, ...]) -> list[int] | None:
    """Parse `0,3,10-19`. `10:20` means the same as `10-19`."""
    numbers: list[int] = []
    for entry in (part.strip() for value in values for part in value.split(",")):
        match = re.fullmatch(r"([0-9]{1,15})(?:([-:])([0-9]{1,15}))?", entry)
        span = range(int(match[1]), int(match[3] or match[1]) + (match[2] != ":")) if match else range(0)
        if not 0 < len(span) <= _MOST_EPISODES - len(numbers):
            raise click.BadParameter(f"expected numbers and ranges such as 0,3,10-19, got {entry!r}.")
        numbers += span
    return numbers or None


def _image_size(ctx: click.Context, param: click.Parameter, value: str | None) -> tuple[int, int] | None:
    if value is None:
        return None
    if not (match := re.fullmatch(r"([1-9][0-9]{0,5})[x,]([1-9][0-9]{0,5})", value)):
        raise click.BadParameter(f"expected HEIGHTxWIDTH, such as 96x128, got {value!r}.")
    return int(match[1]), int(match[2])


def _choice(name: str, help: str) -> dict[str, Any]:
    return {"type": click.Choice(CHOICES[name]), "help": help}


def _repeated(metavar: str, help: str, parse: Any = None) -> dict[str, Any]:
    return {"multiple": True, "metavar": metavar, "callback": parse, "help": f"{help} Repeatable."}


FLAGS: dict[str, dict[str, Any]] = {
    "format": {"type": click.Choice(list(FORMATS)), "help": "The format, if the content does not decide."},
    "time_limit": {
        "type": click.IntRange(1),
        "metavar": "N",
        "help": "An episode's Nth step is a truncation, whatever its flags say.",
    },
    "terminals": _choice("terminals", "Confirm the terminations, or read them as truncations or no flag."),
    "flag_runs": _choice(
        "flag_runs", "Of consecutive terminations, end at the first and drop the rest, or at the last."
    ),
    "inner_flags": _choice("inner_flags", "Whether a flag inside one of the file's episodes ends it."),
    "resets": _choice(
        "resets", "End an episode at each jump that audit finds too, or not even at a proven reset."
    ),
    "nonfinite": _choice("nonfinite", "Whether to leave out steps with a NaN or an infinite value."),
    "omit": _repeated("FIELD", "Leave out a field, such as obs/image."),
    "rename": _repeated("FIELD=NEW", "Give a field another path, as in obs/cam_high=obs/top.", pairs),
    "extras": _repeated("NAME", "Keep only this extra array."),
    "no_extras": {"is_flag": True, "help": "Keep none of the extra arrays."},
    "split": {"metavar": "NAME", "help": "robomimic and LIBERO: the demonstrations that mask/NAME lists."},
    "obs_key": {"metavar": "NAME", "help": "robomimic, LIBERO, ManiSkill and npz: the observation's member."},
    "keys": _repeated("ROLE=NAME", f"The member for a role: {', '.join(ROLES)}. NAME,NAME is a dict.", _keys),
    "last_row": _choice("last_row", "What becomes of an unterminated last row with no next observation."),
    "episodes": _repeated("N,M-K", "Read only these episodes, by the source's own numbers.", _episodes),
    "image_size": {"callback": _image_size, "metavar": "HxW", "help": "Resize frames as they are read."},
    "missing": _choice("missing", "If incomplete: read the whole episodes, or fill zarr's absent chunks."),
    "channels": _choice("channels", "ALOHA: the order of the colours in its files."),
}
"""The settings of each `click.Option`, which every command has."""

_STRING = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\""""
_KEYWORD = re.compile(
    rf"(?<= )({'|'.join(OPTION_NAMES)}|overwrite|frame_stack|compress|relative|fps|tasks)"
    rf"=({_STRING}|\[(?:{_STRING}|, )+\]|\{{(?:{_STRING}|None|[][:, ])+\}}|\(\d+, \d+\)|\[[\d, ]+\]"
    r"|range\(\d+, \d+\)|\d+\b|True|False|(?=[ .,]))"
)


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def taken_from(arguments: dict[str, Any]) -> dict[str, Any]:
    """Take the flags out of a command's arguments, and return those that were given as options of `read`."""
    options = {name: value for name in FLAGS if (value := arguments.pop(name)) not in (None, (), False)}
    if options.pop("no_extras", False):
        if "extras" in options:
            raise click.UsageError("Give --extras or --no-extras, not both.")
        options["extras"] = False
    return options


def as_arguments(options: dict[str, Any]) -> list[str]:
    """Return the words of a command line that give these options."""
    words = []
    for name, value in options.items():
        if isinstance(value, bool):
            words.append(flag(name if value else f"no_{name}"))
        elif name == "keys":
            for role, names in value.items():
                escaped = [name.replace(",", r"\,") for name in names_of(names)]
                listed = ",".join(escaped) + "," * (len(escaped) == 1 and not isinstance(names, str))
                words += [flag(name), f"{role}={listed}"]
        elif isinstance(value, dict):
            words += [word for pair in value.items() for word in (flag(name), "=".join(pair))]
        elif name == "episodes":
            words += [flag(name), as_ranges(sorted(set(value)), most=len(value)).replace(" ", "")]
        elif name == "image_size":
            words += [flag(name), "x".join(map(str, value))]
        else:
            for one in value if isinstance(value, list | tuple) else [value]:
                words += [flag(name), str(one)]
    return words


def with_flags(message: str) -> str:
    """Turn the keywords in a message of the library, such as `time_limit=50`, into flags."""

    def as_flag(match: re.Match[str]) -> str:
        name, value = match.groups()
        if span := re.fullmatch(r"range\((\d+), (\d+)\)", value):
            return f"{flag(name)} {span[1]}-{int(span[2]) - 1}"
        try:
            return shlex.join(as_arguments({name: ast.literal_eval(value)})) if value else flag(name)
        except (ValueError, SyntaxError):
            return match[0]

    return _KEYWORD.sub(as_flag, message)
