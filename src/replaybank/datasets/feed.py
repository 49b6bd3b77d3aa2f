"""A dataset as writes for `ReplayBuffer.extend`, on any runtime."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property, partial
from itertools import chain, repeat
from typing import Any

import numpy as np

from replaybank.core.arguments import whole_number
from replaybank.core.errors import printable, warn
from replaybank.core.leaves import conform
from replaybank.core.memory import TooLarge
from replaybank.core.records import Step
from replaybank.core.steps import StepLayout
from replaybank.datasets import dealing, labels
from replaybank.datasets.episodes.catalog import is_camera
from replaybank.datasets.episodes.ends import about_last_rows
from replaybank.datasets.episodes.stream import as_step, chunk_rows, gathered, regrouped
from replaybank.datasets.errors import listing
from replaybank.datasets.frames import Frames, lazy_sources, left_in_files
from replaybank.datasets.options import OPTION_NAMES
from replaybank.datasets.reading import read_with
from replaybank.datasets.trees import differs, flatten, paths_of, rows_of, taken, tree_map
from replaybank.datasets.unread_frames import passed_on, transformed

_POOL_CHUNKS = 8
"""With envs, this many chunks are read before they are dealt out, so that few entries are padding."""

_HINT = "A transform returns a Step of [time, ...] arrays, as long as the episode that it is given."


class Feed:
    """What `from_dataset` needs to know and to write.

    Attributes:
        dataset: The source, read.
        capacity: The capacity asked for, or the least that holds the dataset.
        has_room: More was asked for than the dataset's steps, so an env is to add its own.
        steps: How many steps will be written.
        episodes: How many episodes they form.
        example: One step with no leading axis, after the transform.
        buffer_options: The options that are not those of `read`.
        metadata: For the buffer's `metadata`.
        cameras: By their paths, the fields whose frames stay in the files. `writes` gives frame numbers for them.
    """

    def __init__(
        self,
        source: Any,
        capacity: int | None,
        transform: Callable[[Step], Step] | None,
        num_envs: int | None,
        options: dict[str, Any],
        video: str | None = None,
    ) -> None:
        lazy = video in ("lazy", "lazy_if_possible")
        if transform is not None and not callable(transform):
            raise TypeError(f"transform: expected a function from Step to Step, got {transform!r}.")
        self._transform = transform
        self._num_envs = None if num_envs is None else whole_number("num_envs", num_envs)
        self.buffer_options = dict(options)
        self._progress = self.buffer_options.pop("progress", None)
        _refuse_lazy_options(self.buffer_options)
        ours = {name: self.buffer_options.pop(name) for name in OPTION_NAMES if name in options}
        needs_episodes = transform is not None or num_envs is not None or "episodes" in ours
        reading = ours | {"defers_videos": True} if lazy else ours
        self.dataset = dataset = read_with(source, reading, self._progress, for_buffer=not needs_episodes)
        if transform is not None and len(dataset._index.shuffled):
            raise ValueError(
                f"transform: expected episodes, but the rows of {printable(dataset.name)} are not in time order: "
                f"after {len(dataset._index.shuffled):,} steps with no flag, the next observation is not the following "
                "row's. A sum over time would add unrelated steps. If the transform treats each step by itself, or the "
                "rows are in order after all, read with resets='keep'."
            )
        self.steps, self.episodes = dataset.num_steps, dataset.num_episodes
        self._size(None if capacity is None else whole_number("capacity", capacity))
        own = dataset.metadata if dataset.format == "buffer" else {}
        self.metadata = labels.as_metadata(dataset.tasks, dataset.fps) | own
        self._transform_gives_rewards = self._transform_leaves_ends_open = False
        # A capacity beyond the dataset means that an env will add steps later, and those lack the file's other
        # arrays. Then, or if `example` has no extras, extras are stored only if they were asked for.
        example = options.get("example")
        self._drops_extras = (
            (self.has_room or example is not None)
            and "extras" not in ours
            and dataset._catalog.options.extras is True
            and dataset.format != "buffer"
            and getattr(example, "extras", None) is None
        )
        # `_streamed` has frame numbers in place of the `_lazy` cameras, which go by their paths before the transform.
        self._streamed, self._lazy = left_in_files(dataset) if lazy else (dataset, {})
        self._layout: StepLayout | None = None
        # For each camera that the transform passed on as it came, by its new path, the path that it had before.
        self._origins: dict[str, str] = {}
        self._first = [] if transform is None else [self._transformed(self._streamed[0])]
        if self._lazy or video == "lazy":
            self._check_frames_are_lazy()

    def _check_frames_are_lazy(self) -> None:
        """Refuse to hold all frames in memory when lazy ones were asked for. If it is only some, say which."""
        step = self._one_written()
        fields = flatten({"obs": step.obs, "extras": step.extras})
        if not (held := {path: each for path, each in fields.items() if is_camera(each)}):
            return
        nbytes = self.steps * sum(each.nbytes for each in held.values())
        why = (
            f"{listing(held)} of {printable(self.dataset.name)} would take {nbytes:,} bytes in the buffer. Frames can "
            "be lazy only in obs, from videos, HDF5, zarr or Parquet's images, with no separate array of next "
            "observations."
        )
        if self._lazy:
            return warn(f"Not all frames are lazy: {why} To do without, leave them out with omit=.")
        raise ValueError(
            f"video: expected frames that can stay in their files, but {why} Give video='decoded' and no cache=. If "
            "memory is short, add compress=True, folder= or image_size=."
        )

    @property
    def cameras(self) -> dict[str, Frames]:
        if self._transform is None:
            return self._lazy
        return {path: self._lazy[old] for path, old in self._origins.items() if old in self._lazy}

    @property
    def _paths(self) -> Step:
        """What is read. A transform sees the file's extras, also where they are not stored."""
        paths = self._streamed._catalog.paths
        return paths._replace(extras=None) if self._drops_extras and self._transform is None else paths

    @cached_property
    def example(self) -> Step:
        frames = {path: np.zeros(each.spec.shape, each.spec.dtype) for path, each in self.cameras.items()}
        return _with_leaves(self._one_written(), frames | {f"next_{path}": frames[path] for path in frames})

    def _one_written(self) -> Step:
        """Zeros like one step of a write."""
        if self._layout is None:
            fields = as_step(self._paths, flatten(self._streamed._catalog.spec))
            return tree_map(lambda field: np.zeros(field.shape, field.dtype), fields)
        return self._layout.join(np.zeros(field.shape, field.dtype) for field in self._layout.fields)

    def leave_frames_in_files(self) -> bool:
        """Make the frames lazy after all. Return False if none can be, or if transformed steps have been written."""
        rows, sources = left_in_files(self.dataset)
        if self._transform is not None:
            kept = {path: origin for path, origin in self._origins.items() if origin in sources}
            if not (self._first and kept):
                return False
            # The first episode is not transformed again. See `_steps`.
            first = flatten(rows[0])
            numbers = {side + path: first[side + old] for path, old in kept.items() for side in ("", "next_")}
            self._first = [_with_leaves(self._first[0], numbers)]
            self._layout, self._origins = StepLayout.of(self._first[0], axes=1), kept
        self._streamed, self._lazy = rows, sources
        return bool(sources)

    def _size(self, capacity: int | None) -> None:
        """Settle the capacity, and which env gets each episode."""
        needed, what = self.steps, f"the {self.steps} steps"
        if envs := self._num_envs:
            self._owners, needed = dealing.deal(self.dataset._index.lengths, envs, capacity)
            needed = max(needed, self.steps)
            what = f"{needed}, for each of {envs} envs to hold whole episodes of {what}"
        if capacity is not None and capacity < needed:
            raise ValueError(
                f"capacity: expected at least {what} of {printable(self.dataset.name)}, got {capacity}. "
                "Leave it out to fit the dataset."
            )
        self.capacity, self.has_room = capacity or needed, (capacity or 0) > self.steps

    @property
    def doubt(self) -> str | None:
        """Why a critic's read of the steps written so far must be refused, or None."""
        index, last_row = self.dataset._index, self.dataset._catalog.options.last_row
        # Rewards that a transform computes raise the same doubt as stored ones.
        is_open = self._transform_gives_rewards and self._transform_leaves_ends_open and last_row is None
        return index.doubt or (about_last_rows().text if is_open and len(index.kept_last) else None)

    @contextmanager
    def advising_on_size(self, host: bool) -> Iterator[None]:
        """Replace the advice in a buffer's refusal of its size with the options that help a dataset."""
        try:
            yield
        except TooLarge as error:
            catalog, ways = self.dataset._catalog, ["choose some episodes with episodes="]
            if cameras := [path for path in catalog.cameras if path in catalog.observed]:
                largest = max(cameras, key=lambda path: catalog.fields[path].nbytes)
                omit = [*catalog.options.omit, *catalog.in_source([largest])]
                ways = ["shrink frames with image_size=", *ways]
                ways += [f"leave cameras out as in omit={omit!r}"] * (len(catalog.observed) > 1)
                ways += ["store each frame of a stack once with frame_stack="]
            if self.has_room:
                ways.append("lower the capacity")
            if host and not self.buffer_options.get("compress"):
                ways.append("store frames compressed with compress=True")
            if host:
                ways.append("keep the buffer on disk with folder=")
            if not self._lazy and lazy_sources(self.dataset):
                where = "" if host else " in a host buffer"
                ways.append(f"leave the frames in their files with video='lazy'{where}")
            raise ValueError(
                f"{printable(self.dataset.name)}: a buffer of {self.capacity:,} steps needs {error.nbytes:,} bytes of "
                f"memory, and there are {error.available:,}. You can {', or '.join(ways)}."
            ) from None

    def writes(self, rows: int | None = None) -> Iterator[tuple[Step, np.ndarray | None]]:
        """Yield `(steps, mask)` until every step is written. Each call starts afresh.

        Leaves are `[time, ...]`, or `[time, env, ...]` with envs, and must not be changed.

        Args:
            rows: The length of every write's time axis, padded and masked where steps run short. By
                default it varies, and the mask may be None.
        """
        size = chunk_rows(self._one_written())
        if self._num_envs is not None:
            yield from ((steps, mask) for steps, mask, _ in self.dealt(rows, all_envs=True))
        elif rows is None and self._transform is None:
            for piece in self._streamed._pieces(flatten(self._paths), self._progress, masked=True):
                yield as_step(self._paths, piece), piece["keep"]
        elif rows is None:
            yield from ((steps, None) for steps in gathered(self._steps(size), max(size // 2, 1)))
        else:
            for steps in regrouped(self._steps(size), repeat(rows)):
                mask = np.arange(rows) < len(steps.reward)
                yield (steps if mask[-1] else taken(steps, np.arange(rows) * mask)), mask

    def _steps(self, size: int) -> Iterator[Step]:
        # The first episode was transformed to get the example. It is not transformed again, because a
        # transform may keep a count or draw random numbers.
        skip, index, paths, start = len(self._first), self.dataset._index, self._paths, 0
        if skip:
            yield from _in_pieces(self._first.pop(), size)
            start = index.last_rows[0] + 1
        pieces = self._streamed._pieces(flatten(paths), self._progress, start=start)
        steps = map(partial(as_step, paths), pieces)
        if self._transform is None:
            yield from steps
            return
        # No variable here may hold an episode, since `_in_pieces` frees half of a large one.
        episodes = map(self._transformed, regrouped(steps, index.lengths[skip:]))
        yield from chain.from_iterable(map(_in_pieces, episodes, repeat(size)))

    def _transformed(self, episode: Step) -> Step:
        """Call the transform, and check its result."""
        assert self._transform is not None
        paths, length = flatten(episode.extras).keys(), len(episode.reward)
        if self._lazy:
            changed, origins = transformed(self._transform, episode, self._lazy)
        elif self._layout is None:
            changed, origins = passed_on(self._transform, episode)
        else:
            changed, origins = self._transform(episode), self._origins
        if getattr(changed, "_fields", None) != Step._fields:
            raise TypeError(f"transform: expected it to return a Step, got a {type(changed).__name__}.")
        if self._layout is None:
            self._origins = origins
        elif origins != self._origins:
            raise ValueError(
                f"transform: expected lazy frames at the same paths in each episode, {sorted(self._origins)}, got "
                f"{sorted(origins)}. Treat all episodes alike, or give video='decoded'."
            )
        has_file_extras = changed.extras is episode.extras and paths == flatten(changed.extras).keys()
        if self._drops_extras and has_file_extras:
            changed = changed._replace(extras=None)
        self._layout = layout = self._layout or StepLayout.of(changed, axes=1, hint=_HINT)
        pairs = zip(layout.fields, layout.split(changed), strict=True)
        checked: Step = layout.join([conform(field, leaf, (length,), _HINT) for field, leaf in pairs])
        self._transform_gives_rewards |= bool(checked.reward.any())
        self._transform_leaves_ends_open |= not checked.terminated[-1].all()
        return checked

    def dealt(self, rows: int | None, all_envs: bool) -> Iterator[tuple[Step, np.ndarray, np.ndarray]]:
        """Like `writes` with envs, but each write also has the numbers of its envs.

        Without `all_envs` it leaves out envs that would only be padding, as most are if episodes are long.
        """
        stops, at, size = np.cumsum(self.dataset._index.lengths), 0, chunk_rows(self._one_written())
        num_envs = self._num_envs or 1
        for pool in gathered(self._steps(size), max(size * _POOL_CHUNKS, num_envs * (rows or 1))):
            owners = self._owners[stops.searchsorted(np.arange(at, at := at + len(pool.reward)), "right")]
            order, counts = np.argsort(owners, kind="stable"), np.bincount(owners, minlength=num_envs)
            envs = np.arange(num_envs) if all_envs else np.flatnonzero(counts)
            firsts, most = np.cumsum(counts) - counts, int(counts.max())
            height = rows or max(size // len(envs), 1)
            for start in range(0, most, height):
                time = np.arange(start, start + height if rows else min(start + height, most))[:, None]
                mask = time < counts[envs]
                yield taken(pool, order[(firsts[envs] + time) * mask]), mask, envs


def _refuse_lazy_options(options: dict[str, Any]) -> None:
    """The host has taken these out by now. Other runtimes accept only what asks for decoded frames."""
    for name in ("video", "threads", "cache", "cache_bytes"):
        value = options.pop(name, None)
        if value is not None and not (name == "video" and value in ("decoded", "lazy_if_possible")):
            raise ValueError(
                f"{name}: expected only for a host buffer, since JAX and PyTorch buffers hold all their frames, got "
                f"{value!r}. Leave it out, or use replaybank.ReplayBuffer.from_dataset and move each batch to the "
                "device, as replaybank.prefetch and integrations.torch.to_torch do."
            )


def _with_leaves(step: Step, leaves: dict[str, np.ndarray]) -> Step:
    return tree_map(leaves.get, paths_of(step), step) if leaves else step


def _in_pieces(episode: Step, size: int) -> Iterator[Step]:
    """Yield copies of an episode's steps, `size` at a time. Copies, as a transform may use its arrays again."""
    if (length := len(episode.reward)) <= size:
        yield tree_map(np.array, episode)
        return

    def shortened(obs: np.ndarray, next_obs: np.ndarray) -> np.ndarray:
        """Only the last row of `next_obs`, if the others are in `obs`."""
        later, earlier = obs[1:], next_obs[:-1]
        blocks = (slice(start, start + size) for start in range(0, length - 1, size))
        return next_obs if any(differs(later[b], earlier[b]).any() for b in blocks) else next_obs[-1:].copy()

    def successors(obs: np.ndarray, kept: np.ndarray) -> np.ndarray:
        if len(kept) == length:
            return kept[start:stop].copy()
        return np.concatenate([obs[start + 1 : stop + 1], kept[: int(stop == length)]])

    # The next observations are freed before the buffer takes its own room for the episode.
    episode, tails = episode._replace(next_obs=None), tree_map(shortened, episode.obs, episode.next_obs)
    for start in range(0, length, size):
        stop = min(start + size, length)
        piece = tree_map(np.array, rows_of(episode, start, stop))
        yield piece._replace(next_obs=tree_map(successors, episode.obs, tails))
