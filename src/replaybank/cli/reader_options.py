"""The options of `datasets.read` as flags, in both directions."""

import ast
import functools
import re
import shlex
from collections.abc import Callable
from typing import Any

import click

from replaybank.datasets.options import CHOICES, FORMATS, OPTION_NAMES

_FLAGS: dict[str, dict[str, Any]] = {
    "format": {"type": click.Choice(FORMATS), "help": "The source's format, if its content does not decide."},
    "time_limit": {
        "type": click.IntRange(1),
        "metavar": "N",
        "help": "An episode's Nth step is a truncation, whatever its flags say.",
    },
    "terminals": {"help": "Read terminations as they are, as truncations, or as no flag."},
    "flag_runs": {"help": "Of consecutive terminations, end at the first and drop the rest, or at the last."},
    "inner_flags": {"help": "Whether a flag inside one of the file's episodes ends it."},
    "resets": {"help": "Whether each unflagged reset that audit finds ends an episode."},
    "nonfinite": {"help": "Whether to leave out steps with a NaN or an infinite value."},
    "omit": {
        "multiple": True,
        "metavar": "FIELD",
        "help": "Leave out a field, such as obs/image. Repeatable.",
    },
    "extras": {"multiple": True, "metavar": "NAME", "help": "Keep only this extra array. Repeatable."},
    "no_extras": {"is_flag": True, "help": "Keep none of the extra arrays."},
    "split": {"metavar": "NAME", "help": "robomimic: only the demonstrations that mask/NAME lists."},
    "obs_key": {"metavar": "NAME", "help": "robomimic and npz: the member that is the observation."},
}

_STRING = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\""""
_KEYWORD = re.compile(
    rf"(?<= )({'|'.join(OPTION_NAMES)}|overwrite|frame_stack)"
    rf"=({_STRING}|\[(?:{_STRING})\]|\d+\b|True|False|(?= ))"
)


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def with_reader_options(command: Callable[..., Any]) -> Callable[..., Any]:
    """Add the flags to a command, which gets those that were given as the dict `options`."""

    @functools.wraps(command)
    def gather(**arguments: Any) -> Any:
        values = {name: arguments.pop(name) for name in _FLAGS}
        options = {name: value for name, value in values.items() if value not in (None, (), False)}
        if options.pop("no_extras", False):
            if "extras" in options:
                raise click.UsageError("Give --extras or --no-extras, not both.")
            options["extras"] = False
        return command(options=options, **arguments)

    decorated: Any = gather
    for name, settings in reversed(_FLAGS.items()):
        choices: dict[str, Any] = {"type": click.Choice(CHOICES[name])} if name in CHOICES else {}
        decorated = click.option(flag(name), **choices, **settings)(decorated)
    return decorated


def is_reader_flag(name: str | None) -> bool:
    return name in _FLAGS


def as_arguments(options: dict[str, Any]) -> list[str]:
    """Return the words of a command line that give these options."""
    words = []
    for name, value in options.items():
        if isinstance(value, bool):
            words.append(flag(name if value else f"no_{name}"))
        else:
            for one in value if isinstance(value, list | tuple) else [value]:
                words += [flag(name), str(one)]
    return words


def respelled(message: str) -> str:
    """Turn the keywords in a message of the library, such as `time_limit=50`, into flags."""

    def respell(match: re.Match[str]) -> str:
        name, value = match.groups()
        try:
            return shlex.join(as_arguments({name: ast.literal_eval(value)})) if value else flag(name)
        except (ValueError, SyntaxError):
            return match[0]

    return _KEYWORD.sub(respell, message)
