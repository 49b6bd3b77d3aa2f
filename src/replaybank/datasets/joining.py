"""Several datasets as one. Each keeps its own reading, and their rows are laid end to end."""

import copy
import dataclasses
from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np

from replaybank.core.arguments import Progress
from replaybank.core.leaves import kind_of
from replaybank.core.records import Step
from replaybank.datasets.audit.scan import TASK_PATHS
from replaybank.datasets.dataset import Dataset
from replaybank.datasets.episodes.catalog import Catalog
from replaybank.datasets.episodes.index import StepIndex, join_flags
from replaybank.datasets.episodes.stream import only, pieces
from replaybank.datasets.errors import UnreadableDataset, listing
from replaybank.datasets.files.arrays import LazyArray
from replaybank.datasets.findings import Finding
from replaybank.datasets.formats.table import Table, TableSet
from replaybank.datasets.options import Options
from replaybank.datasets.trees import ArraySpec, flatten, paths_of, tree_map


@dataclass(frozen=True)
class Member:
    """One source of a join.

    Attributes:
        label: Its place in the list and its name, for messages.
        dataset: The source, read.
        renumbered: The join's index of each of the source's tasks, in the order of the source's indices.
    """

    label: str
    dataset: Dataset
    renumbered: dict[int, int]


@dataclass(frozen=True)
class Join:
    """The source of a joined `Dataset`. `tasks` stay as they are when only some members are chosen later."""

    members: Sequence[Member]
    tasks: dict[int, str]


def join_of(datasets: dict[int, Dataset]) -> Join:
    """Number the tasks of datasets, given by their place in the list. Tasks with one text become one task."""
    members: list[Member] = []
    tasks: dict[int, str] = {}
    has_texts, free = any(dataset.tasks for dataset in datasets.values()), 0
    for place, dataset in datasets.items():
        renumbered: dict[int, int] = {}
        by_text: dict[str | None, int] = {text: index for index, text in tasks.items()}
        for index in _task_indices(dataset) if has_texts else ():
            text = dataset.tasks.get(index)
            # The first source keeps its indices. A task with no text is taken for no other.
            new = renumbered[index] = by_text.get(text, free) if members else index
            free = max(free, new + 1)
            if text is not None:
                tasks[new] = text
        members.append(Member(f"source {place} ({dataset.name})", dataset, renumbered))
    return Join(members, tasks)


def _task_indices(dataset: Dataset) -> list[int]:
    """The indices that have a text or a step, sorted."""
    found, catalog = set(dataset.tasks), dataset._catalog
    for path in TASK_PATHS & dataset.fields.keys():
        for piece in pieces(
            catalog, dataset._index, spec=only(catalog.spec, lambda each, _: each in TASK_PATHS)
        ):
            found.update(np.unique(flatten(piece)[path].astype(np.int64)).tolist())
    return sorted(found)


def joined(join: Join) -> Dataset:
    """The dataset of all members' episodes."""
    catalog = _JoinedCatalog(join)
    datasets = [member.dataset for member in join.members]
    numbers = np.concatenate([dataset.episode_numbers for dataset in datasets])
    return _JoinedDataset(
        join, catalog, _joined_index([each._index for each in datasets], catalog.first_rows), numbers
    )


class _JoinedDataset(Dataset):
    def _at(self, positions: list[int]) -> Dataset:
        members, first = [], 0
        for member in self._source.members:
            stop = first + len(member.dataset)
            if own := positions[bisect_left(positions, first) : bisect_left(positions, stop)]:
                members.append(
                    dataclasses.replace(member, dataset=member.dataset._at([at - first for at in own]))
                )
            first = stop
        return joined(Join(members, self._source.tasks))

    def report(self, *, deep: bool = True, progress: Progress | None = None) -> list[Finding]:
        """The findings of the whole, and those that only one source's own flags and headers show."""
        found = super().report(deep=deep, progress=progress)
        kinds, own = {finding.kind for finding in found}, {}
        for member in self._source.members:
            for finding in member.dataset.report(deep=False):
                if finding.kind not in kinds and finding.message not in own:
                    # Options on a join would change the other sources too.
                    remedy = finding.remedy + " Do that for this source alone, and join again." * bool(
                        finding.options
                    )
                    message = f"In {member.label}: {finding.message}"
                    own[finding.message] = dataclasses.replace(
                        finding, message=message, remedy=remedy, options={}
                    )
        return sorted([*found, *own.values()], key=lambda finding: not finding.suspicious)


def _joined_index(indices: Sequence[StepIndex], first_rows: np.ndarray) -> StepIndex:
    """An index holds `lengths`, and otherwise masks over the rows, row numbers, and dicts of row numbers."""

    def shifted(parts: Sequence[Any]) -> Any:
        if isinstance(parts[0], dict):
            keys = dict.fromkeys(key for part in parts for key in part)
            return {key: shifted([part.get(key, first_rows[:0]) for part in parts]) for key in keys}
        if parts[0].dtype == bool:
            return np.concatenate(parts)
        return np.concatenate([part + first for part, first in zip(parts, first_rows, strict=True)])

    whole = copy.copy(indices[0])
    for name in vars(indices[0]):
        parts = [getattr(index, name) for index in indices]
        setattr(whole, name, np.concatenate(parts) if name == "lengths" else shifted(parts))
    return whole


class _JoinedCatalog(Catalog):
    """The tables of all members, in turn. Their headers have been read already, and are not read again."""

    def __init__(self, join: Join) -> None:
        self._members = members = join.members
        catalogs = [member.dataset._catalog for member in members]
        sets = [catalog.table_set for catalog in catalogs]
        names = list(dict.fromkeys(catalog.name for catalog in catalogs))
        self.name = " + ".join(names if len(names) <= 3 else [names[0], f"{len(members) - 1} more"])
        self.options = Options(**_shared([vars(catalog.options) for catalog in catalogs]))
        self.spec = _joined_spec(members)
        self.origins = catalogs[0].origins
        self.flags = join_flags([catalog.flags for catalog in catalogs])
        self.starts = np.append(0, np.cumsum(np.concatenate([np.diff(each.starts) for each in catalogs])))
        self._first_parts = np.cumsum([0, *(len(each.parts) for each in sets[:-1])])
        self.first_rows = self.starts[self._first_parts]
        self.skipped = {key: why for catalog in catalogs for key, why in catalog.skipped.items()}
        self.rewardless = [
            int(first) + part
            for first, catalog in zip(self._first_parts, catalogs, strict=True)
            for part in catalog.rewardless
        ]
        self.has_next = all(catalog.has_next for catalog in catalogs)
        self.chosen = np.concatenate(
            [np.ones(each.starts[-1], bool) if each.chosen is None else each.chosen for each in catalogs]
        )
        self.table_set = TableSet(
            sets[0].format if len({each.format for each in sets}) == 1 else "joined",
            [
                f"{member.label}, {part}" if part else member.label
                for member, each in zip(members, sets, strict=True)
                for part in each.parts
            ],
            self.tables,
            _shared([each.metadata for each in sets]),
            marks_success=all(each.marks_success for each in sets),
            has_video=any(each.has_video for each in sets),
            tasks=join.tasks,
            fps=_one_frame_rate(members),
        )

    @contextmanager
    def tables(self) -> Iterator[Callable[[int], Table]]:
        """Like `Catalog.tables`. One member is open at a time."""
        opened: dict[int, Callable[[int], Table]] = {}
        paths = paths_of(self.spec)

        def table_of(part: int) -> Table:
            number = int(np.searchsorted(self._first_parts, part, "right")) - 1
            member = self._members[number]
            if number not in opened:
                stack.close()
                opened.clear()
                opened[number] = stack.enter_context(member.dataset._catalog.tables())
            table = opened[number](part - int(self._first_parts[number]))
            # One source may nest its fields where another has keys such as "infos/qpos".
            arrays = flatten(Step(table.obs, table.action, None, table.next_obs, None, None, table.extras))
            for path in TASK_PATHS & arrays.keys() if member.renumbered else ():
                arrays[path] = _renumbered(arrays[path], member.renumbered)
            found = tree_map(arrays.get, paths)
            table.obs, table.action, table.extras = found.obs, found.action, found.extras
            table.next_obs = None if table.next_obs is None else found.next_obs
            return table

        with ExitStack() as stack:
            yield table_of


def _shared(mappings: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """The entries that all have."""
    return {
        key: value for key, value in mappings[0].items() if all(each.get(key) == value for each in mappings)
    }


def _renumbered(indices: LazyArray, renumbered: dict[int, int]) -> LazyArray:
    old, new = np.array(list(renumbered)), np.array(list(renumbered.values()))

    def read(start: int, stop: int) -> np.ndarray:
        return new.take(np.searchsorted(old, indices.read(start, stop)), mode="clip")

    return LazyArray(indices.name, indices.shape, new.dtype, read)


def _joined_spec(members: Sequence[Member]) -> Step:
    """The fields that all members have. Floats of two widths become the wider, and so do integers."""
    first = members[0]
    fields = dict(first.dataset.fields)
    for member in members[1:]:
        theirs = member.dataset.fields
        if odd := sorted(fields.keys() ^ theirs.keys()):
            way_out = "Read each source with rename=, omit= or keys= first, so that their fields agree."
            if all(path.startswith("extras") for path in odd):
                shared = [
                    p.removeprefix("extras/")
                    for p in fields
                    if p.startswith("extras/") and all(p in each.dataset.fields for each in members)
                ]
                way_out = f"Read with extras={shared or False!r} to keep only the extras that all have."
            raise UnreadableDataset(
                f"{member.label}: expected the same fields as {first.label}, but only one has {listing(odd)}. {way_out}"
            )
        for path, field in theirs.items():
            if field.shape != fields[path].shape or kind_of(field.dtype) != kind_of(fields[path].dtype):
                raise UnreadableDataset(
                    f"{member.label}: expected {path!r} to be {fields[path]} as in {first.label}, got {field}. "
                    "Leave it out with omit= or give frames one size with image_size=, if either applies."
                )
            fields[path] = ArraySpec(field.shape, np.result_type(field.dtype, fields[path].dtype))
    most = max((index for member in members for index in member.renumbered.values()), default=0)
    for path in TASK_PATHS & fields.keys():
        if most and np.array(most).astype(fields[path].dtype) != most:
            fields[path] = ArraySpec(fields[path].shape, np.dtype(np.int64))
    paths = paths_of(first.dataset._catalog.spec)
    return tree_map(fields.__getitem__, paths._replace(next_obs=paths.obs))


def _one_frame_rate(members: Sequence[Member]) -> float | None:
    known = [(member.label, fps) for member in members if (fps := member.dataset.fps) is not None]
    for label, fps in known:
        if not np.isclose(fps, known[0][1], rtol=2e-3):  # 29.97 passes for 30.
            raise UnreadableDataset(
                f"{label}: expected {known[0][1]:g} frames a second as in {known[0][0]}, got {fps:g}, so a chunk "
                "would last longer in one than in the other. Give each a buffer of its own, and mix those."
            )
    return known[0][1] if known else None
