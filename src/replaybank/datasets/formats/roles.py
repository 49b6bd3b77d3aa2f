"""Tables from named columns, each of which has been given a role such as `obs` or `terminated`."""

import re
from collections.abc import Callable
from typing import Any

import numpy as np

from replaybank.core.records import Tree
from replaybank.datasets.errors import listing
from replaybank.datasets.files.arrays import LazyArray, NotNumbers, read_flags, read_scalars, unreadable
from replaybank.datasets.files.opening import Members
from replaybank.datasets.formats.table import StoredFlags, Table, last_row
from replaybank.datasets.options import Keys, under
from replaybank.datasets.trees import flatten, following, nest


def is_done(name: str | None) -> bool:
    """Whether this is Gym's flag for any end. Where truncations are stored too, only the other ends terminate."""
    return bool(re.fullmatch(r"(expert_|is_|not_?)?dones?(_float)?", name or "", re.IGNORECASE))


def is_negated(name: str | None) -> bool:
    """Whether a flag is 0 where the episode ends, as are TD3's `not_done` and jaxrl's `masks`."""
    spelling = r"(expert_)?(no[tn]_?(done|terminal|terminated)|mask|discount)s?"
    return bool(re.fullmatch(spelling, name or "", re.IGNORECASE))


def names_of(value: Any) -> tuple[str, ...]:
    """The names that one role has been given."""
    return () if value is None else (value,) if isinstance(value, str) else tuple(value)


def named(keys: Keys) -> set[str]:
    """The names that any role has been given."""
    return {name for value in keys.values() for name in names_of(value)}


def as_option(keys: Keys) -> str:
    """The option as a user would type it."""
    return f"keys={ {role: list(name) if isinstance(name, tuple) else name for role, name in keys.items()}!r}"


def member(members: Members, name: str) -> Tree:
    """The member of this name, which may be a path into a group."""
    if name in members:
        try:
            return members[name]
        except NotNumbers:
            return unreadable(name, "it is pickled, and a pickle is never loaded")
    group, _, rest = name.partition("/")
    node = members[group] if rest and group in members else None
    for step in rest.split("/"):
        node = node.get(step) if isinstance(node, dict) else None
    if node is None:
        raise ValueError(f"keys: expected names among {listing(members, 60)}, got {name!r}.")
    return node


def opened(members: Members) -> dict[str, Tree]:
    """All members. A file opens a whole group for each path into it, so open them once to look up many."""
    return {name: member(members, name) for name in members}


def unused(members: Members, keys: Keys) -> dict[str, LazyArray]:
    """The arrays that have no role, by path."""
    used = named(keys)
    arrays = flatten({name: member(members, name) for name in members if name not in used})
    return {path: array for path, array in arrays.items() if not any(under(path, name) for name in used)}


def table(
    members: Members,
    keys: Keys,
    ends: Callable[[int], np.ndarray] | None = None,
    label: Callable[[str], str] = str,
    success: Tree = None,
) -> Table:
    """The table in which each role's column is the member that `keys` names. All others are extras.

    Args:
        members: The columns by name.
        keys: The name, or names, of each role. It has `obs` and `action`.
        ends: Given the number of rows, says which of them the format marks as an episode's last.
        label: Gives the key, in the dict of observations, of a column's name.
        success: A column of flags. One on an episode's last row is a termination.
    """
    members = opened(members)

    def tree(role: str, like: str, label: Callable[[str], str] = str) -> Tree:
        names = keys.get(role)
        if names is None or isinstance(names, str):
            return None if names is None else member(members, names)
        labels = [label(name) for name in names_of(keys[like])]
        if len(labels) != len(names) or isinstance(keys[like], str):
            raise ValueError(
                f"keys: expected one name in {role!r} for each in {like!r}, got {listing(names)}."
            )
        if len(set(labels)) < len(labels):
            labels = list(names_of(keys[like]))
        return nest({key: member(members, name) for key, name in zip(labels, names, strict=True)})

    marks = {role: tree(role, role) for role in ("terminated", "truncated", "first", "episode")}

    def read_stored_flags(rows: int) -> StoredFlags:
        terminated, truncated = (
            read_flags(marks[role], rows) != is_negated(keys.get(role))
            for role in ("terminated", "truncated")
        )
        if is_done(keys.get("truncated")):
            truncated = truncated & ~terminated
        if done := is_done(keys.get("terminated")):
            terminated = terminated & ~truncated
        may_be_limits = done and marks["truncated"] is None
        found = [] if ends is None else [ends(rows)]
        if marks["first"] is not None:
            found.append(following(_first_rows_of(marks["first"], rows)))
        if marks["episode"] is not None:
            found.append(_last_rows_of(marks["episode"], rows, must_be_in_order=not keys.get("next_obs")))
        if not found:
            return StoredFlags(terminated, truncated, may_be_limits=may_be_limits)
        end = np.logical_or.reduce([*found, last_row(rows)])
        if success is not None:
            terminated = terminated | (read_flags(success, rows) & end)
        return StoredFlags(terminated, truncated | (end & ~terminated), end, may_be_limits=may_be_limits)

    extras = unused(members, keys)
    obs, next_obs = tree("obs", "obs", label), tree("next_obs", "obs", label)
    action, reward = tree("action", "action"), tree("reward", "reward")
    return Table(obs, action, reward, read_stored_flags, next_obs, extras, may_hold_final=next_obs is None)


def counts_in(array: Tree, most: int) -> np.ndarray | None:
    """The values of a member that is a list of at most `most` whole numbers from 0 on, or None for any other."""
    if not isinstance(array, LazyArray) or array.objection or not array.numeric:
        return None
    if array.shape[1:] not in ((), (1,)) or not 0 < array.rows <= most:
        return None
    values = read_scalars(array, array.rows).astype(float)
    are_counts = ((values >= 0) & (values < 2**31)).all() and not (values % 1).any()
    return values.astype(np.int64) if are_counts else None


def episode_stops(array: Tree, rows: int) -> np.ndarray | None:
    """The row after each episode's last, from their lengths or their ends. None unless they cover `rows` exactly."""
    if (counts := counts_in(array, rows - 1)) is None:
        return None
    stops = np.cumsum(counts) if counts.sum() == rows else counts
    return stops if stops[-1] == rows and (np.diff(stops) >= 0).all() else None


def _first_rows_of(array: Tree, rows: int) -> np.ndarray:
    """Where episodes begin, by a flag for each row or by the number of each episode's first row."""
    if (starts := counts_in(array, rows - 1)) is None:
        return read_flags(array, rows)
    if starts[0] or starts[-1] > rows or (np.diff(starts) <= 0).any():
        raise ValueError(
            f"{array.name!r}: expected a flag in each of {rows} rows, or episodes' first rows rising from 0, "
            f"got {listing(starts, 8)}."
        )
    return np.isin(np.arange(rows), starts)


def _last_rows_of(array: Tree, rows: int, must_be_in_order: bool) -> np.ndarray:
    """Where episodes end, by an id for each row (a number or text), or by a length or an end for each episode."""
    if (stops := episode_stops(array, rows)) is not None:
        return np.isin(np.arange(1, rows + 1), stops)
    if not isinstance(array, LazyArray) or array.shape not in ((rows,), (rows, 1)):
        came = array.describe() if isinstance(array, LazyArray) else "a group"
        raise ValueError(
            f"expected an episode's id in each of {rows} rows, or lengths or ends of episodes that come to "
            f"{rows}, got {came}."
        )
    ids = array.read(0, rows).reshape(rows)
    if (missing := ids != ids).any():
        raise ValueError(f"{array.name!r}: expected an episode's id, got NaN in row {int(missing.argmax())}.")
    last = np.append(ids[1:] != ids[:-1], True)
    # An id may come back, as in joined logs. But if it changes on most rows, few rows have their successor next.
    if must_be_in_order and 2 * (runs := int(last.sum())) > rows and runs > 2 * len(set(ids.tolist())):
        raise ValueError(
            f"{array.name!r}: expected each episode's rows together, got ids that take turns, as in a log of "
            "several envs. Sort the rows by episode, and then by time."
        )
    return last
