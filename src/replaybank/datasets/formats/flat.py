"""Home-made files and data frames, and Stable-Baselines' expert files: arrays under names of their own.

Most are one table. Some keep episodes apart: along the first axis, as arrays `states_0`, `states_1`, ...,
or as numbered groups.
"""

import copy
import dataclasses
import functools
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from replaybank.datasets.episodes.catalog import catalog_of
from replaybank.datasets.errors import NeedsOption, listing
from replaybank.datasets.files import hdf5
from replaybank.datasets.files.arrays import LazyArray, read_ahead
from replaybank.datasets.files.opening import Members
from replaybank.datasets.findings import Finding, note
from replaybank.datasets.formats import roles, spellings
from replaybank.datasets.formats.source import Source
from replaybank.datasets.formats.spellings import Undecided
from replaybank.datasets.formats.table import Table, TableSet, last_row
from replaybank.datasets.options import ROLES, Keys, Options
from replaybank.datasets.trees import flatten, tree_map

_MOST_TRIALS = 60
_SAMPLES = 16
_RESHAPE = "Reshape the arrays to one row a step, env after env, and give those."

_Picks = dict[str, Callable[[Members], Members]]
"""For each episode's name, the function that picks its members from the file's."""


def recognises(source: Source) -> bool:
    """Any arrays that no other format has claimed."""
    return bool(source.files)


def tables(source: Source) -> TableSet:
    """A table for each file, or for each episode that one file keeps apart."""
    if not source.files:
        raise source.mismatch("a file of arrays")
    with proposing_keys(source):
        return _tables(source)


@contextmanager
def proposing_keys(source: Source) -> Iterator[None]:
    """Turn `Undecided` into a refusal that shows the `keys=` of each reading. Each has been tried first."""
    options = source.options
    failures: list[ValueError] = []
    budget = iter(range(_MOST_TRIALS))

    def completed(keys: Keys) -> Keys | None:
        """`keys` with the likeliest choice for each role that is still undecided, or None if reading then fails."""
        if next(budget, None) is None:
            return None
        try:
            trial = dataclasses.replace(options, format=options.format and "flat", keys=keys, obs_key=None)
            tried = copy.copy(source)
            tried.format, tried.options = "flat", trial
            found = _tables(tried)
            catalog_of(source.name, dataclasses.replace(found, parts=found.parts[:1]), trial, None)
        except Undecided as more:
            return next(filter(None, (completed({**keys, **choice}) for choice in more.choices)), None)
        except ValueError as error:
            failures.append(error)
            return None
        return keys

    try:
        yield
    except Undecided as error:
        readings = filter(None, (completed({**(options.keys or {}), **choice}) for choice in error.choices))
        shown = list(dict.fromkeys(roles.as_option(keys) for keys in readings))
        format = "format='flat' and " if options.format not in (None, "flat") else ""
        if shown:
            way_out = f"Read with {format}{' or '.join(shown)}. The roles are {', '.join(ROLES)}."
        else:
            cause = f" The likeliest fail: {failures[0].__cause__ or failures[0]}" if failures else ""
            way_out = f"Say with keys= which array has each role, of {', '.join(ROLES)}.{cause}"
        raise NeedsOption(f"{error} {way_out}") from None


def _tables(source: Source) -> TableSet:
    given, is_folder = source.options.keys or {}, len(source.files) > 1
    keys, episodes, account = _layout(source.members, source.options)
    picks = list(episodes.values())
    for members in [pick(source.members) for pick in picks[:_SAMPLES]] or [source.members]:
        spellings.check_unused(members, keys, given, is_one_episode=is_folder or bool(picks))

    def table(members: Members) -> Table:
        spellings.check_later(members, keys)
        return roles.table(members, keys, last_row if picks else None)

    if episodes:
        table_set = source.tables_in_file(list(episodes), lambda i, root: table(picks[i](root)))
    else:
        table_set = source.episode_tables(table)
        if is_folder:
            account = " Each file ends an episode."
        elif not any(keys.get(role) for role in ("terminated", "truncated", "first", "episode")):
            account = " Nothing marks the ends of episodes, so all rows are one."
    table_set.notes.append(_note(keys, account))
    return table_set


def _layout(members: Members, options: Options) -> tuple[Keys, _Picks, str]:
    """The roles, the episodes that the file keeps apart, if any, and a sentence on how it does."""
    given = options.keys or {}
    episodes, account = _numbered(members, given)
    if episodes:
        return spellings.roles_of(next(iter(episodes.values()))(members), given), episodes, account
    members = roles.opened(members)
    name, unused = _extents(members, given)
    if name and unused is None:
        return spellings.roles_of(members, {"episode": name, **given}), {}, ""
    keys = spellings.roles_of(members, given)
    if count := _episodes_along_first_axis(members, keys, bool(name), bool(options.format)):
        unused = unused or [0] * count
        episodes = {f"episode {i}": functools.partial(_slice_of, count, i, unused[i]) for i in range(count)}
        account = " The first axis was taken to count episodes, and the second their steps."
        account += f" Steps past {name!r} were taken as padding." * bool(name)
    return keys, episodes, account


def _extents(members: Members, given: Keys) -> tuple[str | None, list[int] | None]:
    """The member that has each episode's length or end, if one fits and nothing else marks the episodes.

    For `[episodes, steps, ...]` arrays, also how many steps at the end of each episode are padding.
    """
    actions = roles.names_of(given.get("action")) or spellings.ordinary("action", members)
    if not actions or any(
        role in given or spellings.ordinary(role, members) for role in ("first", "episode")
    ):
        return None, None
    used = roles.named(given)
    for name in (name for name in spellings.extents(members) if name not in used):
        leaves = flatten(roles.member(members, actions[0])).values()
        shape: list[int] = next((list(leaf.shape) for leaf in leaves if leaf.shape), [0])
        if roles.episode_stops(array := roles.member(members, name), shape[0]) is not None:
            return name, None
        lengths = roles.counts_in(array, shape[0])
        if lengths is not None and len(shape) > 1 and len(lengths) == shape[0] and lengths.max() <= shape[1]:
            return name, (shape[1] - lengths).tolist()
    return None, None


def _note(keys: Keys, account: str) -> Finding:
    """The report's account of how the members were taken."""
    taken = (f"{listing(roles.names_of(names))} as {role}" for role, names in keys.items() if names)
    message = f"Read {', '.join(taken)}.{account}"
    if roles.is_negated(keys.get("terminated")):
        message += f" A 0 in {keys['terminated']!r} is the termination."
    if roles.is_done(keys.get("terminated")):
        message += (
            " A row that is also truncated is no termination."
            if keys.get("truncated")
            else " Such flags are often set at time limits too, which then count as terminations."
        )
    remedy = "If that is wrong, name the roles with keys= instead."
    return note("keys", message, remedy, len(keys))


def _numbered(members: Members, given: Keys) -> tuple[_Picks, str]:
    """The episodes of a file that numbers its groups or its arrays, and a sentence that says so."""
    stems: dict[str, dict[int, str]] = {}
    for name in members:
        if match := re.fullmatch(r"(.*?)_?([0-9]{1,9})", name):
            stems.setdefault(match[1], {})[int(match[2])] = name
    if len(stems) == 1 and not spellings.ordinary("action", members):
        (groups,) = stems.values()
        names = [groups[number] for number in sorted(groups)]
        if isinstance(roles.member(members, names[0]), dict):
            picks: _Picks = {name: functools.partial(_group, name) for name in names}
            return picks, " Each numbered group was taken as an episode."
    obs, action = (
        [name for name in roles.names_of(given.get(role)) or spellings.ordinary(role, stems) if name in stems]
        for role in ("obs", "action")
    )
    if not obs or not action:
        return {}, ""
    # A log spreads a vector over columns of the same names, `obs_0` and so on, but each has one axis.
    sample = roles.member(members, next(iter(stems[obs[0]].values())))
    if isinstance(sample, LazyArray) and len(sample.shape) < 2:
        return {}, ""

    def pick(number: int, members: Members) -> Members:
        return {
            stem: roles.member(members, names[number]) for stem, names in stems.items() if number in names
        }

    numbers = sorted(stems[obs[0]].keys() | stems[action[0]].keys())
    picks = {f"episode {number}": functools.partial(pick, number) for number in numbers}
    return picks, " The arrays of each number were taken as an episode."


def _group(name: str, members: Members) -> Members:
    return members.group(name) if isinstance(members, hdf5.Group) else members[name]


def _episodes_along_first_axis(members: Members, keys: Keys, is_padded: bool, is_confirmed: bool) -> int:
    """The number of episodes if the arrays are `[episodes, steps, ...]`, and otherwise 0."""
    if "episode" in keys or "first" in keys:
        return 0
    arrays = {
        role: [
            leaf for name in roles.names_of(names) for leaf in flatten(roles.member(members, name)).values()
        ]
        for role, names in keys.items()
    }
    if not arrays["obs"] or not arrays["action"] or len(arrays["action"][0].shape) < 2:
        return 0
    action = arrays["action"][0]
    count, steps = action.shape[:2]
    for role, leaves in arrays.items():
        allowed = [(count, steps), (count, steps + (role == "obs"))]
        if steps < 2 or any(leaf.shape[:2] not in allowed for leaf in leaves):
            return 0
    # Actions of two axes are ordinarily a vector for each step, unless they are discrete.
    if len(action.shape) == 2 and (action.dtype.kind == "f" or len(arrays["obs"][0].shape) < 3):
        return 0
    if is_padded:  # The lengths have shown which axis is which, and flags then lie inside the rows.
        return count
    for flags in (*arrays.get("terminated", ()), *arrays.get("truncated", ())):
        if np.any(flags.read(0, count)[:, :-1] != roles.is_negated(flags.name)):
            raise NeedsOption(
                f"cannot tell whether {flags.describe()} is [episodes, steps] or [steps, envs], as it is set "
                f"inside its rows. {_RESHAPE}"
            )
    if not is_confirmed and count > 1 and _moves_along_first_axis(obs := arrays["obs"][0]):
        raise NeedsOption(
            f"cannot tell whether {obs.describe()} is [episodes, steps] or [steps, envs], as it changes less "
            f"along its first axis. If that counts episodes, read with format='flat'. Otherwise: {_RESHAPE}"
        )
    return count


def _moves_along_first_axis(obs: LazyArray) -> bool:
    """Whether the first axis looks like time: values change along it, but far less than along the second axis."""
    if not obs.numeric or not all(obs.shape):
        return False
    with np.errstate(all="ignore"):
        last = obs.read(obs.rows - 2, obs.rows)[:, :64].real.astype(np.float32)
        across, within = (np.abs(np.diff(last, axis=axis)).mean() for axis in (0, 1))
    return bool(0 < across < within / 3)


def _slice_of(count: int, episode: int, padding: int, members: Members) -> Members:
    def sliced(array: Any) -> LazyArray:
        if array.rows != count or len(array.shape) < 2:
            return LazyArray(array.name, (), array.dtype, array.read, objection=array.objection)
        rows = max(array.shape[1] - padding, 0)
        read = read_ahead(
            lambda start, stop: array.read(episode, episode + 1)[0, start:rows], rows, rows or 1
        )
        return LazyArray(array.name, (rows, *array.shape[2:]), array.dtype, read)

    return {name: tree_map(sliced, roles.member(members, name)) for name in members}
