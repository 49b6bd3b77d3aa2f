"""Environment steps."""

import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

import numpy as np

from replaybank.core.config import UNIFORM, Config
from replaybank.core.errors import ends_in_doubt
from replaybank.core.hints import ArrayLike, Seed
from replaybank.core.options import Boundaries, Hindsight, Sampler
from replaybank.core.records import Step, Transitions, Windows
from replaybank.host import calls, placing
from replaybank.host.buffer import implemented_by
from replaybank.host.episodic import EpisodicBuffer
from replaybank.host.store.chosen_envs import Env
from replaybank.host.views.windows import get_windows, sample_windows


class ReplayBuffer(EpisodicBuffer):
    """Stores environment steps, each observation once, and serves transitions and windows.

    A step whose `obs` is not its env's previous `next_obs` starts a new episode, even without a flag.

    Args:
        capacity: How many steps to keep.
        num_envs: If given, writes have a leading env axis, and each env has `ceil(capacity / num_envs)` slots.
        frame_stack: Says that `stack_axis` of an observation is this many frames, oldest first. One frame a
            step is then stored. A dict such as `{"pixels": 4}` says it by key.
        stack_axis: An axis of one observation, or a dict of them by key.
        min_size: Below this size `can_sample` is False.
        sampler: `Uniform()`, `Prioritized(...)` or `Recent(...)`.
        example: One `Step`, which fixes shapes and dtypes. The default is the first one added.
        seed: For the buffer's own generator.
        folder: Keep the data in memory-mapped files in this empty or new folder, so that it can exceed memory.
        compress: Keep large fields compressed, without loss: a list of their paths, or True for
            the leaves of the observations whose frames have 1 kB or more.
        shared: Keep the buffer in shared memory, or in `folder`, for other processes to use too. It needs `example`.
    """

    _kind = "ReplayBuffer"

    def __init__(
        self,
        capacity: int,
        num_envs: int | None = None,
        frame_stack: int | Mapping[Any, Any] = 1,
        stack_axis: int | Mapping[Any, Any] = 0,
        *,
        min_size: int = 1,
        sampler: Sampler = UNIFORM,
        example: Step | None = None,
        seed: Seed = None,
        folder: str | os.PathLike[str] | None = None,
        compress: bool | Sequence[str] = False,
        shared: bool = False,
    ) -> None:
        super().__init__(
            Config(capacity, num_envs, min_size, sampler, frame_stack, stack_axis, compress=compress),
            example,
            seed,
            folder,
            shared,
        )

    @classmethod
    def from_dataset(
        cls,
        source: Any,
        capacity: int | None = None,
        transform: Callable[[Step], Step] | None = None,
        **options: Any,
    ) -> Self:
        """Make a buffer that holds a dataset. Writing to it afterwards works as usual.

        If the dataset leaves its episodes' ends in doubt, `sample` and `get` are refused, and name the options
        that decide it. Chunks and windows are served.

        Args:
            source: A path, a `Dataset`, or a mapping of arrays or a data frame.
            capacity: By default the dataset's steps, or with `num_envs` what it takes to keep each episode whole.
                More than the steps is room for an env's own, so the file's other arrays then become `extras`
                only if `extras=` asks for them. An `example` without `extras` also leaves them out.
            transform: Maps each episode's `Step` before it is stored.
            **options: For the constructor, or for `datasets.read`.
        """
        from replaybank.datasets.feed import Feed

        num_envs = options.pop("num_envs", None)
        if options.get("compress") and "shared" in options:
            options["shared"] = placing.while_loading(options["shared"])
        feed = Feed(source, capacity, transform, num_envs, options)
        with feed.advising_on_size(host=True):
            buffer = cls(feed.capacity, num_envs, **{"example": feed.example, **feed.buffer_options})
            for steps, mask in feed.writes():
                buffer.extend(steps, mask)
        buffer.cut()
        buffer.metadata.update(feed.metadata)
        buffer._engine.doubt = feed.doubt
        placing.finish_loading(buffer._engine)
        return buffer

    @property
    def evicted_early(self) -> int:
        """Always 0, since the room for observations grows here. On JAX and PyTorch, see `episode_length`."""
        return 0

    @implemented_by(calls.add_step)
    def add(
        self, step: Step, mask: ArrayLike | None = None, *, priority: ArrayLike | None = None, env: Env = None
    ) -> None:
        """Store one step (one for each env), unless `mask` is False. `priority` has the shape of `mask`.

        With `env=i` the write is for that env alone, and has no env axis. With a list of distinct envs, the env axis
        has an entry for each of them.
        """

    def extend(
        self,
        steps: Step,
        mask: ArrayLike | None = None,
        *,
        priority: ArrayLike | None = None,
        env: Env = None,
    ) -> None:
        """Like `add`, with a leading time axis on every argument."""
        self._engine.write(steps, mask, priority, None, env, extending=True)

    def cut(self, mask: ArrayLike | None = None, *, env: Env = None) -> None:
        """End the episodes of all envs, or those in `mask` or `env`, at their newest stored step, as a truncation."""
        self._engine.cut(mask, env)

    def sample(
        self,
        batch_size: int,
        *,
        gamma: float,
        n_step: int = 1,
        hindsight: Hindsight | None = None,
        beta: float | None = None,
    ) -> Transitions[np.ndarray]:
        """Draw transitions independently.

        Args:
            batch_size: How many.
            gamma: The discount of one step.
            n_step: The most steps in a sum. It stops early at an episode's end or the env's newest step.
            hindsight: Relabels goals.
            beta: Overrides that of `Prioritized`.

        Raises:
            NotEnoughData: There is nothing to draw.
        """
        if self._engine.doubt:
            raise ends_in_doubt(self._engine.doubt)
        if hindsight is None:
            return self._engine.sample_transitions(batch_size, gamma, n_step, beta)
        return self._engine.relabelled(lambda: self._engine.draw(batch_size), gamma, n_step, beta, hindsight)

    def get(
        self,
        ids: ArrayLike,
        *,
        gamma: float,
        n_step: int = 1,
        hindsight: Hindsight | None = None,
        beta: float | None = None,
    ) -> Transitions[np.ndarray]:
        """Like `sample`, for the given ids. A stale id gives `mask` False."""
        if self._engine.doubt:
            raise ends_in_doubt(self._engine.doubt)
        if hindsight is None:
            return self._engine.get_transitions(ids, gamma, n_step, beta)
        return self._engine.relabelled(lambda: self._engine.checked_ids(ids), gamma, n_step, beta, hindsight)

    def sample_sequences(
        self, batch_size: int, length: int, boundaries: Boundaries = "cross", *, beta: float | None = None
    ) -> Windows[np.ndarray]:
        """Draw windows whose `data` is a `Step`, as `SequenceBuffer.sample` does."""
        return sample_windows(self._engine, batch_size, length, boundaries, beta)

    def get_sequences(
        self, ids: ArrayLike, length: int, boundaries: Boundaries = "cross", *, beta: float | None = None
    ) -> Windows[np.ndarray]:
        """Like `sample_sequences`, from the given starts. One that is stale or not allowed gives `mask` False."""
        return get_windows(self._engine, ids, length, boundaries, beta)
