"""Several datasets as one. Each keeps its own reading, and their rows are laid end to end."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import numpy as np

from replaybank.core.arguments import Progress
from replaybank.core.leaves import kind_of
from replaybank.core.records import Step
from replaybank.datasets.dataset import Dataset
from replaybank.datasets.episodes.catalog import TASK_PATHS, Arrays, Catalog
from replaybank.datasets.episodes.index import join_flags, join_indices
from replaybank.datasets.errors import UnreadableDataset, listing
from replaybank.datasets.files.arrays import LazyArray
from replaybank.datasets.findings import Finding
from replaybank.datasets.formats.table import TableSet
from replaybank.datasets.options import Options
from replaybank.datasets.trees import ArraySpec, tree_map

_ALONE = " Do that for this source alone, and join again."
"""Follows a remedy with options, which on a join would change the other sources too."""


class Member(NamedTuple):
    """One source of a join. `renumbered` has the join's index of each of the source's tasks, by rising index."""

    label: str
    dataset: Dataset
    renumbered: dict[int, int]


def join(datasets: dict[int, Dataset]) -> Dataset:
    """Join datasets, given by their place in the list. Tasks with one text become one task."""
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
    return JoinedDataset(members, tasks)


def _task_indices(dataset: Dataset) -> list[int]:
    """The indices that have a text or a step, sorted."""
    found = set(dataset.tasks)
    for path in TASK_PATHS & dataset.fields.keys():
        for piece in dataset._pieces([path]):
            found.update(np.unique(piece[path].astype(np.int64)).tolist())
    return sorted(found)


def sources_of(dataset: Dataset) -> list[Dataset]:
    """The datasets that a join is made of, at any depth, or else the dataset itself."""
    if not isinstance(dataset, JoinedDataset):
        return [dataset]
    return [source for member in dataset.members for source in sources_of(member.dataset)]


class JoinedDataset(Dataset):
    """The episodes of all `members`. Their headers have been read already, and are not read again."""

    def __init__(self, members: Sequence[Member], tasks: dict[int, str]) -> None:
        index = join_indices([member.dataset._index for member in members])
        super().__init__(None, _catalog(members, tasks), index)
        self.members = members
        self.episode_numbers = np.concatenate([member.dataset.episode_numbers for member in members])

    def of(self, datasets: Sequence[Dataset | None]) -> Dataset:
        """The same join with another dataset, or none, in each member's place. The tasks keep their indices."""
        pairs = zip(self.members, datasets, strict=True)
        members = [member._replace(dataset=each) for member, each in pairs if each is not None]
        return JoinedDataset(members, self._catalog.table_set.tasks)

    def _at(self, positions: list[int]) -> Dataset:
        stops = np.cumsum([len(member.dataset) for member in self.members])
        shares = np.split(np.isin(np.arange(len(self)), positions), stops[:-1])
        pairs = zip(self.members, shares, strict=True)
        return self.of([member.dataset.select(share) if share.any() else None for member, share in pairs])

    def report(self, *, deep: bool = True, progress: Progress | None = None) -> list[Finding]:
        """The findings of the whole, and those that only one source's own flags and headers show."""
        found = super().report(deep=deep, progress=progress)
        kinds, own = {finding.kind for finding in found}, {}
        for member in self.members:
            for each in member.dataset.report(deep=False):
                if each.kind not in kinds and each.message not in own:
                    remedy = each.remedy + _ALONE if each.options else each.remedy
                    message = f"In {member.label}: {each.message}"
                    own[each.message] = dataclasses.replace(each, message=message, remedy=remedy, options={})
        return sorted([*found, *own.values()], key=lambda finding: not finding.suspicious)


def _catalog(members: Sequence[Member], tasks: dict[int, str]) -> Catalog:
    catalogs = [member.dataset._catalog for member in members]
    names = list(dict.fromkeys(catalog.name for catalog in catalogs))
    sets = [catalog.table_set for catalog in catalogs]
    places = [(member, part) for member, each in zip(members, sets, strict=True) for part in each.parts]
    table_set = TableSet(
        sets[0].format if len({each.format for each in sets}) == 1 else "joined",
        [f"{member.label}, {part}" if part else member.label for member, part in places],
        sets[0].open,  # Never called, as the members' catalogs open their own tables.
        _shared([each.metadata for each in sets]),
        marks_success=all(each.marks_success for each in sets),
        has_video=any(each.has_video for each in sets),
        tasks=tasks,
        fps=_one_frame_rate(members),
    )
    return dataclasses.replace(
        catalogs[0],
        name=" + ".join(names if len(names) <= 3 else [names[0], f"{len(members) - 1} more"]),
        options=Options(**_shared([vars(catalog.options) for catalog in catalogs])),
        table_set=table_set,
        tables=functools.partial(_tables, members, np.cumsum([0, *(len(each.parts) for each in sets)])),
        starts=np.append(0, np.cumsum(np.concatenate([np.diff(each.starts) for each in catalogs]))),
        flags=join_flags([catalog.flags for catalog in catalogs]),
        spec=_spec(members),
        skipped={path: why for catalog in catalogs for path, why in catalog.skipped.items()},
        has_next=all(catalog.has_next for catalog in catalogs),
    )


@contextmanager
def _tables(members: Sequence[Member], first_parts: np.ndarray) -> Iterator[Callable[[int], Arrays]]:
    """See `Catalog.tables`."""

    @functools.lru_cache(maxsize=1)
    def opened(number: int) -> Callable[[int], Arrays]:
        stack.close()  # One member is open at a time.
        return stack.enter_context(members[number].dataset._catalog.tables())

    def arrays_of(part: int) -> Arrays:
        number = int(first_parts.searchsorted(part, "right")) - 1
        arrays, renumbered = opened(number)(part - int(first_parts[number])), members[number].renumbered
        for path in TASK_PATHS & arrays.keys() if renumbered else ():
            arrays[path] = _renumbered(arrays[path], renumbered)
        return arrays

    with ExitStack() as stack:
        yield arrays_of


def _shared(mappings: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """The entries that all have."""
    first, *others = mappings
    return {key: value for key, value in first.items() if all(each.get(key) == value for each in others)}


def _renumbered(indices: LazyArray, renumbered: dict[int, int]) -> LazyArray:
    old, new = np.array(list(renumbered)), np.array(list(renumbered.values()))

    def read(start: int, stop: int) -> np.ndarray:
        return new.take(np.searchsorted(old, indices.read(start, stop)), mode="clip")

    return LazyArray(indices.name, indices.shape, new.dtype, read)


def _spec(members: Sequence[Member]) -> Step:
    """The fields that all members have. Floats of two widths become the wider, and so do integers."""
    first = members[0]
    fields = dict(first.dataset.fields)
    for member in members[1:]:
        theirs = member.dataset.fields
        if odd := sorted(fields.keys() ^ theirs.keys()):
            way_out = "Read each source with rename=, omit= or keys= first, so that their fields agree."
            if all(path.startswith("extras") for path in odd):
                everywhere = (path for path in fields if all(path in each.dataset.fields for each in members))
                shared = [path.removeprefix("extras/") for path in everywhere if path.startswith("extras/")]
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
    paths = first.dataset._catalog.paths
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
