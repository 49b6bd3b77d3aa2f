"""Environment steps."""

import os
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, Self

import numpy as np

from replaybank.core.config import UNIFORM, Config
from replaybank.core.hindsight import check_goals
from replaybank.core.hints import ArrayLike, Seed
from replaybank.core.options import Hindsight, Sampler
from replaybank.core.records import Step, Windows
from replaybank.front import buffers as front
from replaybank.host import calls
from replaybank.host.buffer import Buffer, implemented_by, quickened
from replaybank.host.store.chosen_envs import Env
from replaybank.host.views.windows import steps_without_lazy_frames


@quickened(sample=calls.sample_step_batch, get=calls.get_step_batch)
class ReplayBuffer(Buffer, front.ReplayBuffer[np.ndarray]):
    """Stores environment steps, each observation once, and serves transitions and windows.

    A step whose `obs` is not its env's previous `next_obs` starts a new episode, even without a flag.

    Args:
        capacity: How many steps to keep.
        num_envs: If given, writes have a leading env axis, and each env has `ceil(capacity / num_envs)` slots.
        frame_stack: Says that `stack_axis` of an observation is this many frames, oldest first. One frame a
            step is then stored. A dict such as `{"pixels": 4}` says it by key.
        stack_axis: An axis of one observation, or a dict of them by key.
        min_size: Below this size `can_sample` is False.
        sampler: `Uniform()`, `Prioritized(...)`, `Weighted()` or `Recent(...)`.
        example: One `Step`, which fixes shapes and dtypes. The default is the first one added.
        seed: For the buffer's own generator.
        folder: Keep the data in memory-mapped files in this empty or new folder, so that it can exceed memory.
        compress: Keep large fields compressed, without loss: a list of their paths, or True for
            the leaves of the observations whose frames have 1 kB or more.
        shared: Keep the buffer in shared memory, or in `folder`, for other processes to use too. It needs `example`.
    """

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
        config = Config(capacity, num_envs, min_size, sampler, frame_stack, stack_axis, compress=compress)
        self._start(config, example, seed, folder, shared)

    def __repr__(self) -> str:
        shown = super().__repr__()
        return f"{shown[:-1]}, video='lazy')" if self._engine.is_lazy else shown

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

    @classmethod
    def _from_dataset(
        cls, source: Any, capacity: int | None, transform: Any, options: dict[str, Any]
    ) -> Self:
        from replaybank.host import filling

        return filling.from_dataset(cls, source, capacity, transform, options)

    @property
    def _without_lazy_frames(self) -> Callable[[Any], Windows] | None:
        """For a buffer that is read as a dataset: if it is lazy, a read of single steps that decodes nothing."""
        return partial(steps_without_lazy_frames, self._engine) if self._engine.is_lazy else None

    @property
    def _doubt(self) -> str | None:  # type: ignore[override]
        return self._engine.doubt

    def _check_goals(self, hindsight: Hindsight) -> None:
        check_goals(hindsight, self._engine.opened().layout)
