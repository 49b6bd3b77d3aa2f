"""The options of `read`."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from itertools import groupby
from typing import Any, TypedDict

import numpy as np

from replaybank.core.arguments import one_of, whole_number
from replaybank.core.options import set_frozen
from replaybank.datasets import renaming

ROLES = ("obs", "next_obs", "action", "reward", "terminated", "truncated", "first", "episode")

Keys = Mapping[str, Any]
"""For each of some `ROLES`: a member's name, a tuple of names, or None for no member."""

CHOICES = {
    "terminals": ("terminate", "truncate", "ignore"),
    "flag_runs": ("keep", "first", "last"),
    "inner_flags": ("ignore", "split"),
    "resets": ("keep", "truncate"),
    "nonfinite": ("keep", "drop"),
    "last_row": ("keep", "drop", "terminate", "terminate_if_rewarded"),
    "missing": ("refuse", "skip", "fill"),
    "channels": ("rgb", "bgr"),
}


@dataclass(frozen=True)
class Options:
    """How to read a source. `read` documents each option."""

    format: str | None = None
    extras: bool | Sequence[str] = True
    omit: Sequence[str] = ()
    time_limit: int | None = None
    terminals: str | None = None
    flag_runs: str = "keep"
    inner_flags: str = "ignore"
    resets: str | None = None
    nonfinite: str = "keep"
    split: str | None = None
    obs_key: str | None = None
    keys: Keys | None = None
    last_row: str | None = None
    episodes: Sequence[int] | None = None
    image_size: tuple[int, int] | None = None
    missing: str = "refuse"
    channels: str | None = None
    rename: renaming.Renames = ()
    defers_videos: bool = field(default=False, compare=False)
    """Not an option of `read`. For lazy frames: no video's header is checked before its frames are wanted."""

    def __post_init__(self) -> None:
        for name, choices in CHOICES.items():
            # None is a choice where it is the default: the format decides.
            if getattr(self, name) is not None or getattr(Options, name) is not None:
                one_of(name, getattr(self, name), choices)
        if self.time_limit is not None:
            set_frozen(self, time_limit=whole_number("time_limit", self.time_limit))
        if not isinstance(self.extras, bool):
            set_frozen(self, extras=_names("extras", self.extras))
        set_frozen(self, omit=_names("omit", self.omit), rename=renaming.checked(self.rename))
        for name in ("split", "obs_key"):
            if not isinstance(getattr(self, name), str | None):
                raise TypeError(f"{name}: expected a name, got {getattr(self, name)!r}.")
        if self.keys is not None:
            if self.obs_key is not None:
                raise ValueError("keys: expected it or obs_key, got both. Name the observation in keys.")
            set_frozen(self, keys=_keys(self.keys))
        if self.episodes is not None:
            set_frozen(self, episodes=sorted_episodes(self.episodes))
        if self.image_size is not None:
            if not isinstance(self.image_size, tuple | list) or len(self.image_size) != 2:
                raise TypeError(f"image_size: expected (height, width), got {self.image_size!r}.")
            set_frozen(self, image_size=tuple(whole_number("image_size", side) for side in self.image_size))

    def wants(self, path: str) -> bool:
        """Whether `omit` and `extras` leave a field in. `obs` and `action` cannot be omitted whole."""
        if any(under(path, name) for name in self.omit if "/" in name or name == "extras"):
            return False
        if not under(path, "extras") or self.extras is True:
            return True
        return any(under(path, f"extras/{name}") for name in self.extras or ())


class ReadOptions(TypedDict, total=False):
    """`Options` as keywords, for editors. `format` is left out, because `read` also takes it by position."""

    extras: bool | Collection[str] | None
    omit: Collection[str] | None
    time_limit: int | None
    terminals: str | None
    flag_runs: str
    inner_flags: str
    resets: str | None
    nonfinite: str
    split: str | None
    obs_key: str | None
    keys: Keys | None
    last_row: str | None
    episodes: Collection[int] | np.ndarray | None
    image_size: Sequence[int] | None
    missing: str
    channels: str | None
    rename: Mapping[str, str] | None


OPTION_NAMES = tuple(each.name for each in fields(Options) if each.compare)


def _names(option: str, value: Any) -> tuple[str, ...]:
    if value is None or isinstance(value, str):
        return () if value is None else (value,)
    if not isinstance(value, list | tuple | set | frozenset) or not all(isinstance(v, str) for v in value):
        raise TypeError(f"{option}: expected a list of names, got {value!r}.")
    return tuple(value)


def _keys(given: Any) -> Keys:
    if not isinstance(given, Mapping):
        raise TypeError(f"keys: expected a dict such as {{'obs': 'states'}}, got {given!r}.")
    keys: dict[str, Any] = {}
    for role, value in given.items():
        one_of("keys", role, ROLES)
        if value is None or isinstance(value, str):
            keys[role] = value
        elif role not in ("obs", "next_obs", "action"):
            raise TypeError(f"keys: expected one name for {role!r}, got {value!r}.")
        elif not (names := _names("keys", value)) or len(set(names)) < len(names):
            raise ValueError(f"keys: expected distinct names for {role!r}, got {value!r}.")
        else:
            keys[role] = names
    return keys


def sorted_episodes(given: Any) -> Sequence[int]:
    """Sorted numbers. A range stays one, as it may be far too long to spell out."""
    if isinstance(given, range):
        numbers: Sequence[int] = given if given.step > 0 else given[::-1]
    else:
        array = np.asarray(sorted(given) if isinstance(given, set | frozenset) else given)
        if array.ndim != 1 or (array.size and array.dtype.kind not in "iu"):
            raise TypeError(f"episodes: expected a list or a range of episodes' numbers, got {given!r:.200}.")
        numbers = tuple(np.unique(array).tolist())
    if not numbers or numbers[0] < 0:
        raise ValueError(f"episodes: expected one or more numbers from 0, got {given!r:.200}.")
    return numbers


def check_episodes(wanted: Sequence[int], present: Sequence[int]) -> set[int]:
    """The numbers of `episodes=`, all of which must be among the sorted `present`."""
    known = present if isinstance(present, range) else set(present)
    if (absent := next((number for number in wanted if number not in known), None)) is not None:
        raise ValueError(
            f"episodes: expected numbers of its {len(present):,} episodes, from {present[0]} to "
            f"{present[-1]}, got {absent}."
        )
    return set(wanted)


def as_ranges(numbers: Iterable[int], most: int = 20) -> str:
    """Rising numbers as `0-3, 7, 9-12`, cut short after `most` runs."""
    runs = [[n for _, n in run] for _, run in groupby(enumerate(numbers), lambda pair: pair[1] - pair[0])]
    spelled = [f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs[:most]]
    return ", ".join(spelled) + (f" and {sum(map(len, runs[most:])):,} more" if len(runs) > most else "")


def under(path: str, name: str) -> bool:
    """Whether `name` is the field at `path` or a group that holds it."""
    return path == name or path.startswith(name + "/")
