"""A dataset that has been recognised and indexed."""

import operator
from collections.abc import Iterator
from functools import cached_property
from itertools import repeat
from typing import Any

import numpy as np

from replaybank.core.arguments import Progress, whole_number
from replaybank.core.records import Step, Tree
from replaybank.datasets.catalog import Catalog
from replaybank.datasets.columns import Field, flatten
from replaybank.datasets.findings import Finding, findings
from replaybank.datasets.plan import Plan
from replaybank.datasets.stream import chunk_rows, owned, pieces, regrouped, step_bytes
from replaybank.datasets.survey import Survey, moments, survey
from replaybank.datasets.table import UnreadableDataset

_NO_ROWS = np.zeros(0, np.int64)


class Dataset:
    """The episodes of an offline dataset, read from their source as they are needed. `read` makes one.

    It is a sequence of episodes: `len(dataset)`, `dataset[i]` and iteration work. An episode is a `Step`
    of `[time, ...]` arrays that are the caller's to change. No file stays open between calls.

    Attributes:
        name: The path, or what kind of object was read.
        format: The format's name, or `"buffer"`.
        metadata: What the source says about itself, such as Minari's `env_spec`.
        num_steps: The steps in all episodes.
        num_episodes: The episodes.
        lengths: `int64[episodes]`: the steps in each.
        terminated: `bool[episodes]`: it ended by a termination, not only by a truncation.
        dropped: Rows of the source that hold an action and were left out. `report` says why.
        fields: By its path, such as `"obs/pixels"`, `"action"` or `"extras/qpos"`: an object with the
            `shape`, `dtype` and `nbytes` of one step's value of the field.
        nbytes: The bytes of all steps once unpacked, each observation counted once.
    """

    def __init__(self, source: Any, catalog: Catalog, progress: Progress | None = None) -> None:
        self._source, self._catalog = source, catalog
        self.name: str = catalog.name
        self.format: str = catalog.reader.format
        self.metadata: dict[str, Any] = catalog.reader.metadata
        self._plan = plan = _planned(catalog, progress)
        self._survey: Survey | None = None
        self.lengths: np.ndarray = plan.lengths.copy()
        self.terminated: np.ndarray = plan.terminated[plan.last_rows]
        self.num_steps: int = int(plan.lengths.sum())
        self.num_episodes: int = len(plan.lengths)
        self.dropped: int = sum(map(len, plan.dropped.values()))
        stored = catalog.like._replace(next_obs=None)
        self.fields: dict[str, Field] = flatten(stored)
        self.nbytes: int = self.num_steps * step_bytes(stored)

    def __repr__(self) -> str:
        counts = f"{self.num_episodes} episodes, {self.num_steps} steps"
        return f"<Dataset {self.name!r}: {self.format}, {counts}, {self.dropped} rows dropped>"

    def __len__(self) -> int:
        return self.num_episodes

    def __iter__(self) -> Iterator[Step]:
        return map(owned, regrouped(self._pieces(), self._plan.lengths))

    def __getitem__(self, index: int) -> Step:
        if not -len(self) <= operator.index(index) < len(self):
            raise IndexError(f"episode {index} is out of range: {self.name} has {len(self)} episodes.")
        stop, length = int(self._plan.last_rows[index]) + 1, int(self._plan.lengths[index])
        (episode,) = regrouped(pieces(self._catalog, self._plan, stop - length, stop), [length])
        return owned(episode)

    def chunks(self, size: int | None = None) -> Iterator[Step]:
        """Yield all steps in order, `size` at a time (default: a few MB), across the ends of episodes."""
        size = chunk_rows(self._catalog.like) if size is None else whole_number("size", size)
        return map(owned, regrouped(self._pieces(), repeat(size)))

    @cached_property
    def returns(self) -> np.ndarray:
        """`float64[episodes]`: undiscounted sums of rewards, with one more axis for vector rewards."""
        like = self._catalog.like._replace(obs=None, action=None, next_obs=None, extras=None)
        sums = np.zeros((len(self), *like.reward.shape))
        episode = 0
        for piece in pieces(self._catalog, self._plan, like=like):
            done = piece.terminated | piece.truncated
            starts = np.append(0, np.flatnonzero(done[:-1]) + 1)
            with np.errstate(all="ignore"):
                sums[episode : episode + len(starts)] += np.add.reduceat(piece.reward, starts, dtype=float)
            episode += int(done.sum())
        return sums

    @property
    def obs_mean(self) -> Tree:
        """The mean of each element of `obs` over all steps: float64 for a float64 field, else float32."""
        return self._moments[0]

    @property
    def obs_std(self) -> Tree:
        """The standard deviation, like `obs_mean`. It is 0 for an element that never changes."""
        return self._moments[1]

    def report(self, *, deep: bool = True, progress: Progress | None = None) -> list[Finding]:
        """What was dropped, and what would silently hurt learning.

        Args:
            deep: Also read all the data, to find unflagged resets, NaNs and constant fields. With
                False, only what the flags and headers show is reported, and nothing is read.
            progress: Called as `progress(done, total)`.
        """
        if deep and self._survey is None:
            self._survey = survey(self._catalog, self._plan, progress)
        return findings(self._catalog, self._plan, self._survey if deep else None)

    @cached_property
    def _moments(self) -> tuple[Tree, Tree]:
        return moments(self._catalog, self._plan)

    def _pieces(self, progress: Progress | None = None, like: Step | None = None) -> Iterator[Step]:
        """All steps, in arrays that must not be changed. Fields that are None in `like` are not read."""
        done = 0
        for piece in pieces(self._catalog, self._plan, like=like):
            yield piece
            done += len(piece.reward)
            if progress:
                progress(done, self.num_steps)


def _planned(catalog: Catalog, progress: Progress | None) -> Plan:
    """The plan under the catalog's options, after any pass over the data that they need."""
    options, resets = catalog.options, _NO_ROWS

    def plan_without(unwanted: np.ndarray) -> Plan:
        plan = Plan(catalog.flags, options, resets, unwanted)
        if not len(plan.lengths):
            dropped = sum(map(len, plan.dropped.values()))
            why = "are not finite or have" if len(unwanted) else "have"
            raise UnreadableDataset(
                f"{catalog.name}: holds no steps: its {dropped} rows {why} no next observation."
            )
        return plan

    plan = plan_without(_NO_ROWS)
    if options.resets == "truncate":
        found = survey(catalog, plan, progress)
        resets = np.union1d(found.breaks, found.jumps)
        plan = plan_without(_NO_ROWS)
    if options.nonfinite == "drop":
        plan = plan_without(survey(catalog, plan, progress, jumps=False).nonfinite_rows)
    return plan
