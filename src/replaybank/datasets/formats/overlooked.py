"""Refusing a reading that would pass over an array of rewards or of episodes' ends."""

from collections.abc import Iterable
from contextlib import suppress

import numpy as np

from replaybank.datasets.errors import NeedsOption, listing
from replaybank.datasets.files.opening import Members
from replaybank.datasets.formats import roles, spellings
from replaybank.datasets.formats.spellings import Undecided
from replaybank.datasets.formats.table import count_rows, last_row
from replaybank.datasets.options import Keys
from replaybank.datasets.trees import flatten, following

_ENDS = ("first", "truncated", "terminated", "episode")


def check(members: Members, keys: Keys, given: Keys, is_one_episode: bool) -> None:
    """Raise `Undecided` if an array without a role looks as if it should have one.

    Args:
        members: The arrays of one table.
        keys: Their roles in this reading.
        given: The caller's `keys=`. A role that it names, even as None, is settled.
        is_one_episode: The table is known to be one episode, such as one of a folder's files.
    """
    arrays = {path: array for path, array in roles.unused(members, keys).items() if not array.objection}
    rewards = [path for path in spellings.hinted("reward", arrays) if arrays[path].shape]
    rewards = rewards or spellings.ordinary("reward", arrays)
    if rewards and "reward" not in keys:
        raise Undecided(
            f"cannot tell whether its rewards are in {listing(rewards)}.",
            [{"reward": path} for path in [*rewards[:4], None]],
        )
    # Beside flags for time limits, `infos` holds only what the env logged. `is_terminal` outranks `is_last`.
    paths = [path for path in arrays if not (path.startswith("infos/") and keys.get("truncated"))]
    paths.sort(key=lambda path: "termin" not in path.lower())
    extents = spellings.extents(paths)
    for role in _ENDS:
        for path in spellings.hinted(role, paths) + extents * (role == "episode"):
            _check_ends(members, keys, given, role, path, path in extents and not is_one_episode)


def check_rewards(names: Iterable[str], keys: Keys, given: Keys) -> None:
    """For a format that names its own arrays: refuse to read rewards as 0 beside an array that may hold them."""
    if "reward" not in keys and (found := spellings.hinted("reward", sorted(set(names) - roles.named(keys)))):
        readings = " or ".join(roles.as_option({**given, "reward": name}) for name in [*found[:4], None])
        raise NeedsOption(f"cannot tell whether its rewards are in {listing(found)}. Read with {readings}.")


def check_later(members: Members, keys: Keys) -> None:
    """Refuse an episode with rewards or flags that the first, which decided the roles, does not have."""
    free = [name for name in members if name not in keys.values()]
    for role in ("reward", "terminated", "truncated"):
        if role not in keys and (found := spellings.ordinary(role, free)):
            raise ValueError(f"has {found[0]!r}, which the first episode lacks. Save it for every episode.")


def _check_ends(members: Members, keys: Keys, given: Keys, role: str, path: str, is_extents: bool) -> None:
    # Beside terminations, a second such flag can only add time limits.
    role = "truncated" if role == "terminated" and keys.get("terminated") else role
    if role in given:
        return
    rows = count_rows([roles.member(members, name) for name in roles.names_of(keys["action"])], "actions")
    known, marked = _ends(members, keys, rows), None
    with suppress(ValueError):  # Values that do not fit the role show that the name was no hint.
        marked = _ends(members, {"obs": keys["obs"], "action": keys["action"], role: path}, rows)
    choices: list[Keys] = [{role: path}, {role: keys.get(role)}]
    if marked is None:
        (array,) = flatten(roles.member(members, path)).values()
        is_flag = bool(spellings.ordinary(role, [path])) or (array.dtype == bool and array.rows > 1)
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


def _ends(members: Members, keys: Keys, rows: int) -> np.ndarray:
    """`bool[rows]`: an episode ends here, if the arrays have these roles."""
    return roles.table(members, keys).read_stored_flags(rows).flagged
