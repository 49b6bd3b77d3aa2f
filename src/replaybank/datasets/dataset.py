"""A dataset that has been recognised and indexed."""

import dataclasses
import operator
from collections.abc import Collection, Iterator, Mapping, Sequence
from itertools import repeat
from typing import Any

import numpy as np

from replaybank.core.arguments import Progress, whole_number
from replaybank.core.caching import cached_property
from replaybank.core.errors import printable
from replaybank.core.records import Step, Tree
from replaybank.datasets import statistics
from replaybank.datasets.audit.report import findings
from replaybank.datasets.audit.scan import Scan
from replaybank.datasets.episodes.catalog import TASK_PATHS, Catalog
from replaybank.datasets.episodes.index import StepIndex
from replaybank.datasets.episodes.stream import Piece, as_step, chunk_rows, pieces, regrouped, step_bytes
from replaybank.datasets.errors import errors_named
from replaybank.datasets.findings import Finding
from replaybank.datasets.options import check_episodes, sorted_episodes
from replaybank.datasets.summaries import Stats
from replaybank.datasets.trees import ArraySpec


class Dataset:
    """The episodes of an offline dataset, read from their source as they are needed. `read` makes one.

    It is a sequence of episodes: `len(dataset)`, `dataset[i]` and iteration work. An episode is a `Step`
    of `[time, ...]` arrays that are the caller's to change. No file stays open between calls, and a few bytes
    for each row stay in memory.

    A read holds a few MB at a time. A `transform`, or Minari's arrow and parquet layouts, add about one episode to
    that, LeRobot the columns of one data file, and an npz member in Fortran order the whole member. `dataset[i]`
    unpacks a compressed npz file from its start, so iterate over such a file instead.

    Attributes:
        name: The path, or what kind of object was read.
        format: The format's name, or `"buffer"`.
        metadata: What the source says about itself, such as Minari's `env_spec`.
        tasks: The text of each task, by the `task_index` that a step has among its extras.
        fps: The steps in a second, or None if the source does not say.
        num_steps: The steps in all episodes.
        num_episodes: The episodes.
        episode_numbers: `int64[episodes]`: the source's own number of each, which `episodes=` takes on a path.
        lengths: `int64[episodes]`: the steps in each.
        terminated: `bool[episodes]`: it ended by a termination, not only by a truncation.
        dropped: Rows of the source that hold an action and were left out. `report` says why.
        fields: By its path, such as `"obs/pixels"`, `"action"` or `"extras/qpos"`: an object with the
            `shape`, `dtype` and `nbytes` of one step's value of the field.
        nbytes: The bytes of all steps once unpacked, each observation counted once.
    """

    def __init__(self, source: Any, catalog: Catalog, index: StepIndex) -> None:
        self._source, self._catalog, self._index = source, catalog, index
        self._scan: Scan | None = None
        self.name: str = catalog.name
        self.format: str = catalog.table_set.format
        self.metadata: dict[str, Any] = catalog.table_set.metadata
        self.tasks: dict[int, str] = dict(catalog.table_set.tasks)
        self.fps: float | None = catalog.table_set.fps
        self.lengths: np.ndarray = index.lengths
        self.terminated: np.ndarray = index.terminated[index.last_rows]
        self.num_steps: int = index.num_steps
        self.num_episodes: int = len(self.lengths)
        self.dropped: int = sum(map(len, index.dropped.values()))
        self.fields: dict[str, ArraySpec] = dict(catalog.fields)
        self.nbytes: int = self.num_steps * step_bytes(catalog.fields)
        self.episode_numbers: np.ndarray = np.arange(self.num_episodes)
        if (numbers := catalog.table_set.numbers) is not None:
            parts = catalog.starts.searchsorted(index.last_rows, "right") - 1
            self.episode_numbers = np.array(numbers)[parts]

    def __repr__(self) -> str:
        counts = f"{self.num_episodes} episodes, {self.num_steps} steps"
        return f"<Dataset {self.name!r}: {self.format}, {counts}, {self.dropped} rows dropped>"

    def __len__(self) -> int:
        return self.num_episodes

    def __iter__(self) -> Iterator[Step]:
        return regrouped(self._steps(), self._index.lengths)

    def __getitem__(self, index: int) -> Step:
        if not -len(self) <= operator.index(index) < len(self):
            raise IndexError(
                f"episode {index} is out of range: {printable(self.name)} has {len(self)} episodes."
            )
        start, stop = self._index.first_rows[index], self._index.last_rows[index] + 1
        (episode,) = regrouped(self._steps(start=start, stop=stop), [stop - start])
        return episode

    def chunks(self, size: int | None = None) -> Iterator[Step]:
        """Yield all steps in order, `size` at a time (default: a few MB), across the ends of episodes."""
        size = chunk_rows(self._catalog.spec) if size is None else whole_number("size", size)
        return regrouped(self._steps(), repeat(min(size, self.num_steps)))

    @cached_property
    def returns(self) -> np.ndarray:
        """`float64[episodes]`: undiscounted sums of rewards, with one more axis for vector rewards."""
        sums = np.zeros((len(self), *self._catalog.spec.reward.shape))
        for piece in self._pieces(["reward"]):
            starts = np.append(0, np.flatnonzero((piece["terminated"] | piece["truncated"])[:-1]) + 1)
            episodes = self._index.last_rows.searchsorted(piece["row"][starts])
            with np.errstate(all="ignore"):
                sums[episodes] += np.add.reduceat(piece["reward"], starts, dtype=float)
        return sums

    @cached_property
    def episode_tasks(self) -> np.ndarray:
        """`object[episodes]`: the text of the task of each episode's first step, or `""` if it has none.

        Without a `task_index` among the extras, a dataset's only task is every episode's, and several are an error.
        """
        if (indices := self._task_indices()) is None:
            if len(self.tasks) > 1:
                raise ValueError(
                    f"{printable(self.name)}: has {len(self.tasks)} tasks, but no 'task_index' among its extras to "
                    "tell which an episode has. Read it with that extra, as with extras=['task_index']."
                )
            return np.full(len(self), next(iter(self.tasks.values()), ""), object)
        firsts = indices[np.cumsum(self._index.lengths) - self._index.lengths]
        return np.array([self.tasks.get(index, "") for index in firsts.tolist()], object)

    def select(self, mask_or_numbers: Collection[int] | np.ndarray) -> "Dataset":
        """The dataset of some episodes, in this one's order. Nothing is read.

        Args:
            mask_or_numbers: `bool[episodes]`, such as `dataset.returns > 0`, or distinct positions in this dataset.
        """
        chosen: Any = mask_or_numbers
        if not isinstance(chosen, range) and (mask := np.asarray(chosen)).dtype == bool:
            if mask.shape != (len(self),):
                raise ValueError(
                    f"select: expected a mask of shape [{len(self)}], one flag an episode, got {list(mask.shape)}."
                )
            if not mask.any():
                raise ValueError(
                    f"select: the mask is False for all {len(self)} episodes. Choose one or more."
                )
            chosen = np.flatnonzero(mask)
        wanted = sorted_episodes(chosen)
        if not isinstance(chosen, range) and len(wanted) < len(chosen):
            raise ValueError(
                f"select: expected each episode once, got {len(chosen):,} numbers of {len(wanted):,} episodes. If "
                "they are a mask of 0 and 1, give it as bool."
            )
        with errors_named(self.name):
            positions = sorted(check_episodes(wanted, range(len(self))))
        return self._at(positions)

    def stats(
        self,
        paths: Collection[str],
        *,
        quantiles: Sequence[float] | np.ndarray = (),
        relative: Mapping[str, str] | None = None,
        horizon: int = 1,
    ) -> dict[str, Stats]:
        """The statistics of some fields over all steps, by path: NumPy's, in float64. No other field is read.

        A camera gets them for each channel, in its own units, from 500 evenly spaced frames. Large frames that are
        not uint8 are fewer.

        Args:
            paths: Fields or groups of them, such as `["action", "obs/state"]`.
            quantiles: Numbers from 0 to 1.
            relative: As in `{"action": "obs/state"}`: that path's statistics are over every chunk of `horizon` steps
                that lies within an episode, less the other field's value at the chunk's start.
            horizon: The steps in such a chunk.
        """
        return statistics.stats(self._catalog, self._index, paths, quantiles, relative, horizon)

    @property
    def obs_mean(self) -> Tree:
        """The mean of each element of `obs` over all steps: float64 for a float64 field, else float32.

        A video's entry is no array yet. `np.asarray`, or using it as one, decodes every frame.
        """
        return self._moments[0]

    @property
    def obs_std(self) -> Tree:
        """The standard deviation, like `obs_mean`. It is 0 for an element that never changes."""
        return self._moments[1]

    def report(self, *, deep: bool = True, progress: Progress | None = None) -> list[Finding]:
        """What was dropped, and what would silently hurt learning.

        Args:
            deep: Also read all the data, to find unflagged resets, NaNs and constant fields. With
                False, only what the flags and headers show is reported. Nothing is read then, but the
                observations between terminations that follow one another, if next observations are stored.
            progress: Called as `progress(done, total)`.
        """
        if deep and self._scan is None:
            self._scan = Scan(self._catalog, self._index, progress)
        return findings(self._catalog, self._index, self._scan if deep else None, self.episode_numbers)

    @cached_property
    def _moments(self) -> tuple[Tree, Tree]:
        return statistics.obs_moments(self._catalog, self._index)

    def _at(self, positions: list[int]) -> "Dataset":
        """The episodes at these rising positions."""
        chosen, flags = self._index.rows_in(positions), self._catalog.flags
        # The other rows' flags must say nothing, so that a report is of these episodes alone.
        flags = flags._replace(inner=flags.inner & chosen, left_out=flags.left_out | ~chosen)
        catalog = dataclasses.replace(self._catalog, flags=flags)
        part = Dataset(self._source, catalog, self._index.within(chosen))
        part.episode_numbers = self.episode_numbers[positions]
        return part

    def _task_indices(self) -> np.ndarray | None:
        """`int64[steps]`: each step's `task_index`, or None if the steps have none."""
        for path in sorted(TASK_PATHS & self.fields.keys()):
            if self.fields[path].shape in ((), (1,)):
                indices = [piece[path].ravel() for piece in self._pieces([path])]
                return np.concatenate(indices).astype(np.int64)
        return None

    def _pieces(self, *arguments: Any, **options: Any) -> Iterator[Piece]:
        return pieces(self._catalog, self._index, *arguments, **options)

    def _steps(self, **options: Any) -> Iterator[Step]:
        return (as_step(self._catalog.paths, piece) for piece in self._pieces(**options))
