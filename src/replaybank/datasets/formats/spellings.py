"""Which member of a home-made file has which role, going by the names that people ordinarily give them.

A reading that would pass over an array of rewards or of episodes' ends is refused.
"""

import math
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Any

from replaybank.datasets.errors import NeedsOption, listing
from replaybank.datasets.files.opening import Members
from replaybank.datasets.formats import roles
from replaybank.datasets.formats.roles import is_done, member, names_of, unused
from replaybank.datasets.formats.table import last_row
from replaybank.datasets.options import ROLES, Keys
from replaybank.datasets.trees import flatten, following

_OBS = r"(observations?|obs|states?)"
_EPISODE = r"(episode|ep|traj|trajectory|path)"
_ORDINARY = {
    "obs": rf"{_OBS}|obs_old",
    "next_obs": rf"(next|new)_?{_OBS}|{_OBS}_(next|new)",
    "action": r"actions?|acts?",
    "reward": r"rewards?|rews?",
    "terminated": r"terminals?|terminateds?|terminations?|(not_?)?dones?",
    "truncated": r"time_?outs?|(is_|timelimit\.)?truncateds?|truncations?",
    "first": rf"{_EPISODE}_(starts?|offsets)|is_first",
    "episode": r"(episode|traj|trajectory)_(ids?|index|idx)|episode",
}
"""Spellings that mean one role, in any case, and also after `expert_`."""

_EXTENTS = rf"{_EPISODE}_?(lengths?|lens?|ends?)|lengths"
"""Spellings of a length or an end for each episode. They count only where the values fit the rows."""

_HINTS = {
    "next_obs": r"(next|new).*(ob|state)|(ob|state).*(next|new|prime|tp1)|^[sox](2|_|p|_?next)$|^n[so]$",
    "first": r"first|start|begin|offsets|new_ep",
    "truncated": r"trunc|time_?(out|limit)|timed_?out",
    "terminated": r"done|termin|finish|reset|absorb|(^|_)(ends?|ended|last|over)(_|$)|^(d|masks?|discounts?)$",
    "episode": rf"^({_EPISODE}|eps|run|trial|game|rollout|demo)s?_?(ids?|idxs?|ind\w*|no|num\w*|sizes?)?$",
    "reward": r"reward|(^|_)rew|^r(_?t)?$",
    "action": r"^act|action|control|ctrl|torque|^[au](_?[0-9]*|_t)$",
    "obs": r"^ob|obs|state|image|img|pixel|frame|pos|vel|^[sox](_?[0-9]*|_t)$",
}
"""Parts of names that hint at a role. A hint never gives an array its role: it only leads to a question."""

_MOST_NAMES = 12


class Undecided(ValueError):
    """The names allow several readings. `choices` are the roles that each would add, the likeliest first."""

    def __init__(self, problem: str, choices: Sequence[Keys]) -> None:
        super().__init__(problem)
        self.choices = choices


def ordinary(role: str, names: Iterable[str]) -> list[str]:
    """Those of `names` that are an ordinary spelling of the role."""
    return [name for name in names if re.fullmatch(rf"(expert_)?({_ORDINARY[role]})", name, re.IGNORECASE)]


def usual(role: str, own: str, names: Iterable[str]) -> str:
    """A format's `own` name for a role, or the ordinary spelling that a home-made file has in its place."""
    found = ordinary(role, names)
    return own if own in found or not found else found[0]


def extents(names: Iterable[str]) -> list[str]:
    """Those of `names` that suggest a length or an end for each episode."""
    return [name for name in names if re.fullmatch(rf"(expert_)?({_EXTENTS})", name, re.IGNORECASE)]


def hinted(role: str, paths: Iterable[str]) -> list[str]:
    """Those of `paths` whose last name is an ordinary spelling of the role, or hints at it."""
    pattern = rf"{_HINTS[role]}|^(expert_)?({_ORDINARY[role]})$"
    return [path for path in paths if re.search(pattern, path.rpartition("/")[2], re.IGNORECASE)]


def roles_of(members: Members, known: Keys) -> dict[str, Any]:
    """Complete the known roles by the ordinary spellings."""
    keys: dict[str, Any] = dict(known)
    paths = [path for path, array in unused(members, known).items() if array.shape or array.objection]
    free = list(dict.fromkeys(path.partition("/")[0] for path in paths))
    for role in (role for role in ROLES if role not in keys):
        found = ordinary(role, free) if role != "next_obs" else next_obs(keys.get("obs"), members)
        if len(found) > 1:
            raise Undecided(
                f"cannot tell which of {listing(found)} is the {role}.",
                [{role: name} for name in sorted(found, key=is_done)],
            )
        if found:
            keys[role] = found[0]
    if not (keys.get("obs") and keys.get("action")):
        what = "keys: expected 'obs' and 'action' among" if known else "unknown format, with"
        raise Undecided(f"{what} the keys {listing(members, 30)}.", _guesses(members, keys))
    return {role: keys[role] for role in ROLES if role in keys}


def next_obs(obs: Any, members: Members) -> list[Any]:
    """The candidates for the next observation that go with this observation, and no other."""
    paired = tuple(f"next_{name}" for name in names_of(obs))
    if paired and set(paired) <= set(members):
        return [paired[0] if isinstance(obs, str) else paired]
    return ordinary("next_obs", members) if ordinary("obs", members) == [obs] else []


def _guesses(members: Members, keys: Keys) -> list[Keys]:
    """One guess at the observation and the action, among the arrays of numbers that have the usual length."""
    arrays = {path: each for path, each in unused(members, keys).items() if each.numeric and each.rows > 0}
    lengths = [array.rows for array in flatten([member(members, name) for name in members]).values()]
    rows = max(sorted({*lengths, 0}, reverse=True), key=lambda rows: lengths.count(rows) * (rows > 0))
    per_step = [path for path in arrays if abs(arrays[path].rows - rows) <= 1]
    free = sorted(per_step, key=lambda path: -math.prod(arrays[path].shape[1:]))
    hints: dict[str, list[str]] = {}
    for role in _HINTS:
        found = hinted(role, (path for path in per_step if path in free))
        if role not in ("obs", "next_obs", "action"):  # `start_position` is no flag.
            found = [path for path in found if arrays[path].shape[1:] in ((), (1,))]
        hints[role] = found[:_MOST_NAMES]
        free = [path for path in free if path not in found]
    guess: dict[str, Any] = {}
    for role in (role for role in ("obs", "action") if not keys.get(role)):
        if not (found := hints[role] or free[:1]):
            return []
        free = [path for path in free if path not in found]
        guess[role] = found[0] if len(found) == 1 else found
    later = hints["next_obs"]
    first_only = {role: names_of(names)[0] for role, names in guess.items()}
    with_next = [guess | {"next_obs": later[0] if len(later) == 1 else later}] if later else []
    return [*with_next, guess, first_only]


def check_unused(members: Members, keys: Keys, given: Keys, is_one_episode: bool) -> None:
    """Raise `Undecided` if an array to which `keys` gives no role looks as if it should have one.

    A role that the caller has `given`, even as None, is settled. `is_one_episode` says that the table is known to be
    one episode, such as one of a folder's files.
    """
    members = roles.opened(members)
    arrays = {path: array for path, array in unused(members, keys).items() if not array.objection}
    rewards = [path for path in hinted("reward", arrays) if arrays[path].shape]
    rewards = rewards or ordinary("reward", arrays)
    if rewards and "reward" not in keys:
        raise Undecided(
            f"cannot tell whether its rewards are in {listing(rewards)}.",
            [{"reward": path} for path in [*rewards[:4], None]],
        )
    # Beside flags for time limits, `infos` holds only what the env logged. `is_terminal` outranks `is_last`.
    paths = [path for path in arrays if not (path.startswith("infos/") and keys.get("truncated"))]
    paths.sort(key=lambda path: "termin" not in path.lower())
    lengths, named = extents(paths), {name: member(members, name) for name in roles.named(keys)}
    for role in ("first", "truncated", "terminated", "episode"):
        for path in hinted(role, paths) + lengths * (role == "episode"):
            is_extents = path in lengths and not is_one_episode
            _check_ends(named | {path: arrays[path]}, keys, given, role, path, is_extents)


def check_rewards(names: Iterable[str], keys: Keys, given: Keys) -> None:
    """For a format that names its own arrays: refuse to read rewards as 0 beside an array that may hold them."""
    if "reward" not in keys and (found := hinted("reward", sorted(set(names) - roles.named(keys)))):
        readings = " or ".join(roles.as_option({**given, "reward": name}) for name in [*found[:4], None])
        raise NeedsOption(f"cannot tell whether its rewards are in {listing(found)}. Read with {readings}.")


def check_later(members: Members, keys: Keys) -> None:
    """Refuse an episode with rewards or flags that the first, which decided the roles, does not have."""
    free = [name for name in members if name not in keys.values()]
    for role in ("reward", "terminated", "truncated"):
        if role not in keys and (found := ordinary(role, free)):
            raise ValueError(f"has {found[0]!r}, which the first episode lacks. Save it for every episode.")


def _check_ends(members: Members, keys: Keys, given: Keys, role: str, path: str, is_extents: bool) -> None:
    # Beside terminations, a second such flag can only add time limits.
    role = "truncated" if role == "terminated" and keys.get("terminated") else role
    if role in given:
        return
    known, marked = roles.table(members, keys).flagged(), None
    rows, alone = len(known), {"obs": keys["obs"], "action": keys["action"], role: path}
    with suppress(ValueError):  # Values that do not fit the role show that the name was no hint.
        marked = roles.table(members, alone).flagged()
    choices: list[Keys] = [{role: path}, {role: keys.get(role)}]
    if marked is None:
        array = members[path]
        is_flag = bool(ordinary(role, [path])) or (array.dtype == bool and array.rows > 1)
        if role == "episode":
            is_needed = is_extents and not (keys.get("terminated") or keys.get("truncated"))
        else:
            is_needed = not keys.get(role) and is_flag
        if is_needed:
            problem = f"{array.describe()} does not mark the ends of episodes in {rows:,} rows."
            raise Undecided(f"{problem} Correct it, or do without it.", choices)
    elif role == "terminated" and (marked.any() or not roles.is_negated(path)):
        choices[1:1] = [] if keys.get("truncated") else [{"terminated": None, "truncated": path}]
        raise Undecided(f"cannot tell whether {path!r} flags terminations.", choices)
    elif (more := marked & ~following(marked) & ~known & ~last_row(rows)).any():  # Flags may come in runs.
        raise Undecided(
            f"by {path!r} an episode ends at row {more.argmax():,}, but by the other arrays it goes on.",
            choices,
        )
