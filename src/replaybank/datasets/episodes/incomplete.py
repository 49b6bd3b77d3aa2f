"""Which tables of a source are read: those that `episodes=` names, and of an incomplete source the whole ones."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from replaybank.datasets.errors import DamagedFile, listing
from replaybank.datasets.files.arrays import LazyArray
from replaybank.datasets.findings import note
from replaybank.datasets.formats.table import Table, TableSet
from replaybank.datasets.options import Options, as_ranges, check_episodes

Damage = dict[int, DamagedFile]
"""The error of each damaged table, by its part's number."""

_MOST_CAUSES = 3
_MOST_LISTED = 100
"""More episodes than this are not spelled out as a list."""


class _DamagedFields(DamagedFile):
    """Damage that leaving out the fields at `paths` avoids."""

    paths: Sequence[str] = ()


def check_fields(fields: dict[str, LazyArray]) -> None:
    """Refuse a table if any of its wanted fields, given by path, is damaged."""
    if not (bad := {path: array.damage for path, array in fields.items() if array.damage}):
        return
    cause = " ".join(list(dict.fromkeys(bad.values()))[:_MOST_CAUSES])
    lost = {path.split("/")[0] for path in bad} - {path.split("/")[0] for path in fields if path not in bad}
    if lost - {"extras"}:
        raise DamagedFile(cause)
    error = _DamagedFields(cause)
    error.paths = list(bad)
    raise error


def chosen(table_set: TableSet, options: Options) -> TableSet:
    """The tables that `episodes=` names, if the tables are numbered episodes. Otherwise all."""
    if table_set.numbers is None or options.episodes is None:
        return table_set
    wanted = check_episodes(options.episodes, table_set.numbers)
    return _only(table_set, [part for part, number in enumerate(table_set.numbers) if number in wanted])


def whole(table_set: TableSet, damaged: Damage, are_episodes: bool, options: Options) -> TableSet:
    """The tables that are not `damaged`, if the options allow for doing without the others.

    `are_episodes` says that each whole table is one episode. Then so is a damaged one, and `episodes=` counts tables.
    """
    if table_set.numbers is None and len(table_set.parts) > 1 and are_episodes:
        table_set = chosen(dataclasses.replace(table_set, numbers=range(len(table_set.parts))), options)
        damaged = {part: damaged[old] for part, old in enumerate(table_set.numbers or ()) if old in damaged}
    if not damaged and not table_set.damage:
        return table_set
    good = [part for part in range(len(table_set.parts)) if part not in damaged]
    causes = {cause: cause for cause in table_set.damage}
    for part, error in damaged.items():
        label = table_set.parts[part]
        causes.setdefault(str(error), f"{label!r}: {error}" if label else str(error))
    found = " ".join(cause[:450] for cause in list(causes.values())[:_MOST_CAUSES])
    found += f" And {len(causes) - _MOST_CAUSES:,} more." if len(causes) > _MOST_CAUSES else ""
    is_chosen = options.episodes is not None and not damaged
    if not good or not (options.missing == "skip" or is_chosen):
        raise DamagedFile(f"{found} {_ways_out(table_set, good, damaged, options)}".rstrip())
    left_out = f"Left out: {_named(table_set, list(damaged))}. " if damaged else ""
    said = note("missing_episodes", f"The source is incomplete. {left_out}{found}", count=len(damaged) or 1)
    return dataclasses.replace(_only(table_set, good), notes=[*table_set.notes, said])


def _ways_out(table_set: TableSet, good: list[int], damaged: Damage, options: Options) -> str:
    ways = []
    if good:
        remedy = "missing='skip'"
        if table_set.numbers is not None:
            numbers = [table_set.numbers[part] for part in good]
            if len(numbers) <= _MOST_LISTED:
                remedy = f"episodes={numbers} or {remedy}"
            elif numbers[-1] - numbers[0] < len(numbers):
                remedy = f"episodes=range({numbers[0]}, {numbers[-1] + 1}) or {remedy}"
        ways.append(f"Whole: {_named(table_set, good)}. Read those with {remedy}.")
    elif len(table_set.parts) > 1:
        ways.append("No episode is whole." if options.episodes is None else "No chosen episode is whole.")
    fields = [error.paths for error in damaged.values() if isinstance(error, _DamagedFields)]
    if len(fields) == len(damaged) > 0 and not (table_set.damage and options.episodes is None):
        omit = list(dict.fromkeys([*options.omit, *(path for paths in fields for path in paths)]))
        ways.append(f"To keep every episode, do without what is damaged: read with omit={omit!r}.")
    return " ".join(ways)


def _named(table_set: TableSet, parts: list[int]) -> str:
    if table_set.numbers is None:
        return listing((table_set.parts[part] for part in parts), 5)
    return f"episode{'s' * (len(parts) > 1)} {as_ranges(table_set.numbers[part] for part in parts)}"


def _only(table_set: TableSet, parts: list[int]) -> TableSet:
    @contextmanager
    def opened() -> Iterator[Callable[[int], Table]]:
        with table_set.open() as table_of:
            yield lambda part: table_of(parts[part])

    numbers = None if table_set.numbers is None else [table_set.numbers[part] for part in parts]
    labels = [table_set.parts[part] for part in parts]
    return dataclasses.replace(table_set, parts=labels, open=opened, numbers=numbers)
