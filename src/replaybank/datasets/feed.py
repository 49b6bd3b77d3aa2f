"""A dataset as writes for `ReplayBuffer.extend`, on any runtime."""

import heapq
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import repeat
from typing import Any

import numpy as np

from replaybank.core.arguments import whole_number
from replaybank.core.errors import warn
from replaybank.core.leaves import conform
from replaybank.core.memory import TooLarge
from replaybank.core.records import Step
from replaybank.core.steps import StepLayout
from replaybank.datasets.audit.episode_ends import warn_of_format
from replaybank.datasets.dataset import Dataset
from replaybank.datasets.episodes.stream import chunk_rows, gathered, owned, regrouped, spans, taken
from replaybank.datasets.files.images import height_axis
from replaybank.datasets.options import OPTION_NAMES
from replaybank.datasets.reading import read
from replaybank.datasets.trees import flatten, tree_map

_POOL_CHUNKS = 8
"""With envs, this many chunks are read before they are dealt out, so that few entries are padding."""

_HINT = "A transform returns a Step of [time, ...] arrays, as long as the episode that it is given."


class Feed:
    """What `from_dataset` needs to know and to write.

    Attributes:
        dataset: The source, read.
        capacity: The capacity asked for, or the dataset's steps.
        steps: How many steps will be written.
        episodes: How many episodes they form.
        example: One step with no leading axis, after the transform.
        buffer_options: The options that are not those of `read`.
    """

    def __init__(
        self,
        source: Any,
        capacity: int | None,
        transform: Callable[[Step], Step] | None,
        num_envs: int | None,
        options: dict[str, Any],
    ) -> None:
        if transform is not None and not callable(transform):
            raise TypeError(f"transform: expected a function from Step to Step, got {transform!r}.")
        self._transform = transform
        self._num_envs = None if num_envs is None else whole_number("num_envs", num_envs)
        self.buffer_options = dict(options)
        self._progress = self.buffer_options.pop("progress", None)
        ours = {name: self.buffer_options.pop(name) for name in OPTION_NAMES if name in options}
        self.dataset = dataset = read(source, progress=self._progress, **ours)
        warn_of_format(dataset._catalog, stacklevel=3)
        _warn_of_last_rows(dataset)
        self.steps, self.episodes = dataset.num_steps, dataset.num_episodes
        self.capacity = self.steps if capacity is None else whole_number("capacity", capacity)
        if self.capacity < self.steps:
            raise ValueError(
                f"capacity: expected at least the {self.steps} steps of {dataset.name}, got {self.capacity}. "
                "Leave it out to fit the dataset."
            )
        # A capacity beyond the dataset means that an env will add steps later, and those lack the file's other
        # arrays. So extras are then left out unless asked for. So they are if `example` has none.
        example = options.get("example")
        self._drops_extras = (
            (self.capacity > self.steps or example is not None)
            and "extras" not in ours
            and dataset._catalog.options.extras is True
            and dataset.format != "buffer"
            and getattr(example, "extras", None) is None
        )
        self._spec = dataset._catalog.spec
        if transform is None:
            self._spec = self._spec._replace(extras=None) if self._drops_extras else self._spec
            self.example: Step = tree_map(lambda spec: np.zeros(spec.shape, spec.dtype), self._spec)
        else:
            changed = self._transformed(dataset[0])
            self._layout = StepLayout.of(changed, axes=1, hint=_HINT)
            self._first = self._conformed(changed, int(dataset.lengths[0]))
            self.example = tree_map(lambda leaf: np.array(leaf[0]), self._first)

    @contextmanager
    def advising_on_size(self, host: bool) -> Iterator[None]:
        """Replace the advice in a buffer's refusal of its size with the options that help a dataset."""
        try:
            yield
        except TooLarge as error:
            observed = flatten(self.dataset._catalog.spec.obs, "obs")
            cameras = [
                path for path, each in observed.items() if height_axis(each.shape, each.dtype) is not None
            ]
            ways = ["choose some episodes with episodes="]
            if cameras:
                largest = max(cameras, key=lambda path: observed[path].nbytes)
                omit = [*self.dataset._catalog.options.omit, largest]
                ways = ["shrink frames with image_size=", *ways]
                ways += [f"leave cameras out as in omit={omit!r}"] * (len(observed) > 1)
                ways += ["store each frame of a stack once with frame_stack="]
            if self.capacity > self.steps:
                ways.append("lower the capacity")
            if host:
                ways += ["store frames compressed with compress=True"] * (
                    not self.buffer_options.get("compress")
                )
                ways.append("keep the buffer on disk with folder=")
            raise ValueError(
                f"{self.dataset.name}: a buffer of {self.capacity:,} steps needs {error.nbytes:,} bytes of "
                f"memory, and there are {error.available:,}. You can {', or '.join(ways)}."
            ) from None

    def writes(self, rows: int | None = None) -> Iterator[tuple[Step, np.ndarray | None]]:
        """Yield `(steps, mask)` until every step is written. Each call starts afresh.

        Leaves are `[time, ...]`, or `[time, env, ...]` with envs, and must not be changed.

        Args:
            rows: The length of every write's time axis, padded and masked where steps run short. By
                default it varies, and the mask may be None.
        """
        size = chunk_rows(self.example)
        if self._num_envs is not None:
            yield from self._dealt(self._num_envs, rows, size)
        elif rows is None and self._transform is None and len(self.dataset._catalog.table_set.parts) == 1:
            yield from self._masked()
        elif rows is None:
            yield from ((steps, None) for steps in gathered(self._steps(), max(size // 2, 1)))
        else:
            for steps in regrouped(self._steps(), repeat(rows)):
                mask = np.arange(rows) < len(steps.reward)
                yield (steps if mask[-1] else taken(steps, np.arange(rows) * mask)), mask

    def _masked(self) -> Iterator[tuple[Step, np.ndarray]]:
        """A flat source's rows as they are stored, with dropped ones masked. That saves a copy of the rest."""
        done = 0
        for steps, keep in spans(self.dataset._catalog, self.dataset._index, spec=self._spec):
            yield steps, keep
            done += int(np.count_nonzero(keep))
            if self._progress:
                self._progress(done, self.steps)

    def _steps(self) -> Iterator[Step]:
        if self._transform is None:
            yield from self.dataset._pieces(self._progress, self._spec)
            return
        # The first episode was transformed to get the example. It is not transformed again, because a
        # transform may keep a count or draw random numbers.
        yield self._first
        pieces = self.dataset._pieces(self._progress, self._spec, skip=1)
        for episode in regrouped(pieces, self.dataset._index.lengths[1:]):
            yield self._conformed(self._transformed(owned(episode)), len(episode.reward))

    def _transformed(self, episode: Step) -> Step:
        """Call the transform. It sees the file's extras, also where they are not to be stored."""
        assert self._transform is not None
        paths = flatten(episode.extras).keys()
        changed = self._transform(episode)
        if getattr(changed, "_fields", None) != Step._fields:
            raise TypeError(f"transform: expected it to return a Step, got a {type(changed).__name__}.")
        passed_on = changed.extras is episode.extras and flatten(changed.extras).keys() == paths
        return changed._replace(extras=None) if self._drops_extras and passed_on else changed

    def _conformed(self, episode: Step, length: int) -> Step:
        """Check what a transform returned, and copy it: the transform may use its arrays again."""
        pairs = zip(self._layout.fields, self._layout.split(episode), strict=True)
        return self._layout.join([np.array(conform(field, leaf, (length,), _HINT)) for field, leaf in pairs])

    def _dealt(self, envs: int, rows: int | None, size: int) -> Iterator[tuple[Step, np.ndarray]]:
        """Writes of `[time, env, ...]`, with the episodes spread over the envs."""
        owners, stops = _deal(self.dataset._index.lengths, envs, -(-self.capacity // envs))
        at = 0
        for pool in gathered(self._steps(), max(size * _POOL_CHUNKS, envs * (rows or 1))):
            count = len(pool.reward)
            env = owners[np.searchsorted(stops, np.arange(at, at + count), "right")]
            at += count
            order, counts = np.argsort(env, kind="stable"), np.bincount(env, minlength=envs)
            firsts, most = np.cumsum(counts) - counts, int(counts.max())
            height = rows or max(size // envs, 1)
            for start in range(0, most, height):
                time = np.arange(start, start + height if rows else min(start + height, most))[:, None]
                mask = time < counts
                yield taken(pool, order[(firsts + time) * mask]), mask


def _warn_of_last_rows(dataset: Dataset) -> None:
    catalog, kept = dataset._catalog, len(dataset._index.kept_last)
    if kept and catalog.options.last_row is None and not catalog.rewardless:
        warn(
            f"{dataset.name}: has rewards, and the last rows of {kept:,} episodes are kept with a next_obs that "
            "repeats obs, from which a critic would bootstrap. Read with last_row='drop' for RL, or with "
            "last_row='keep' for imitation."
        )


def _deal(lengths: np.ndarray, envs: int, slots: int) -> tuple[np.ndarray, np.ndarray]:
    """Give each episode to the emptiest env, and what does not fit there to the next emptiest.

    Returns:
        For each run of steps that goes to one env: that env, and the count of steps up to the run's end.
    """
    filled = [(0, env) for env in range(envs)]
    owners, sizes = [], []
    for left in lengths.tolist():
        while left:
            used, env = filled[0]
            fits = min(left, slots - used)
            heapq.heapreplace(filled, (used + fits, env))
            owners.append(env)
            sizes.append(fits)
            left -= fits
    return np.array(owners), np.cumsum(sizes)
