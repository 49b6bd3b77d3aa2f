"""The options of `read`."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Any

from replaybank.core.arguments import one_of, whole_number
from replaybank.core.options import set_frozen

FORMATS = ("d4rl", "minari", "ogbench", "npz", "robomimic", "d3rlpy")

CHOICES = {
    "terminals": ("terminate", "truncate", "ignore"),
    "flag_runs": ("keep", "first", "last"),
    "inner_flags": ("ignore", "split"),
    "resets": ("keep", "truncate"),
    "nonfinite": ("keep", "drop"),
}


@dataclass(frozen=True)
class Options:
    """How to read a source. `read` documents each option."""

    format: str | None = None
    extras: bool | Sequence[str] = True
    omit: Sequence[str] = ()
    time_limit: int | None = None
    terminals: str = "terminate"
    flag_runs: str = "keep"
    inner_flags: str = "ignore"
    resets: str = "keep"
    nonfinite: str = "keep"
    split: str | None = None
    obs_key: str | None = None

    def __post_init__(self) -> None:
        if self.format is not None:
            one_of("format", self.format, FORMATS)
        for name, choices in CHOICES.items():
            one_of(name, getattr(self, name), choices)
        if self.time_limit is not None:
            set_frozen(self, time_limit=whole_number("time_limit", self.time_limit))
        if not isinstance(self.extras, bool):
            set_frozen(self, extras=_names("extras", self.extras))
        set_frozen(self, omit=_names("omit", self.omit))
        for name in ("split", "obs_key"):
            if not isinstance(getattr(self, name), str | None):
                raise TypeError(f"{name}: expected a name, got {getattr(self, name)!r}.")


OPTION_NAMES = tuple(field.name for field in fields(Options))


def _names(option: str, value: Any) -> tuple[str, ...]:
    if value is None or isinstance(value, str):
        return () if value is None else (value,)
    if not isinstance(value, list | tuple | set | frozenset) or not all(isinstance(v, str) for v in value):
        raise TypeError(f"{option}: expected a list of names, got {value!r}.")
    return tuple(value)


def under(path: str, name: str) -> bool:
    """Whether `name` is the field at `path` or a group that holds it."""
    return path == name or path.startswith(name + "/")
