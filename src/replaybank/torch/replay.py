"""Environment steps."""

from collections.abc import Mapping
from typing import Any, Self

import torch
from torch import Tensor

from replaybank.core.config import UNIFORM, Config
from replaybank.core.hindsight import check_goals
from replaybank.core.hints import ArrayLike, Seed
from replaybank.core.options import Hindsight, Sampler
from replaybank.core.records import Step
from replaybank.device import datasets
from replaybank.device.store import room, writing
from replaybank.front import buffers as front
from replaybank.torch.buffer import Buffer


class ReplayBuffer(Buffer, front.ReplayBuffer[Tensor]):
    """Stores environment steps, each observation once, and serves transitions and windows.

    The arguments that are not listed here are those of `replaybank.ReplayBuffer`.

    `can_sample`, `contents` and `ids` without `newest` wait for the device. So do the draws that reject starts: chunks
    with a `margin`, windows that are `"within"` or `"episode"`, prioritized windows other than `"pad"`, and any draw
    with a period on `Uniform` or `Recent`. Compiled or captured, those draws look at every stored row instead.

    Args:
        episode_length: The typical length of an episode. With it each observation is stored once, which takes about
            half the memory, and far less with `frame_stack`. If episodes turn out shorter on average, the oldest
            steps leave early, which `evicted_early` counts. Without it the buffer has room for any steps.
        example: One `Step`, which fixes shapes and dtypes. The default is the first one added. A buffer needs one
            of them before it is compiled or captured.
        seed: For the buffer's own draws. The default is taken from PyTorch's global generator.
        device: Where the data lies. The default is the device of the example or first write.
        compiled: By default a call compiles itself once it has often come with the same shapes: 1,000 times on CUDA,
            where it is then replayed as a graph, and on a CPU from 1,000 times for a large call to 30,000 for a small
            one. True compiles at once, and False never. Only the time differs.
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
        episode_length: int | None = None,
        example: Step | None = None,
        seed: "Seed | torch.Generator" = None,
        device: torch.device | str | int | None = None,
        compiled: bool | None = None,
    ) -> None:
        config = Config(capacity, num_envs, min_size, sampler, frame_stack, stack_axis, episode_length)
        room.warn_if_stacks_save_nothing(config)
        super().__init__(config, example, seed, device, compiled)

    @property
    def episode_length(self) -> int | None:
        """The typical episode length as given or fitted, or None if the buffer has room for any steps."""
        return self._config.episode_length

    @property
    def evicted_early(self) -> int:
        """How many steps have left early because episodes were shorter than `episode_length`.

        `clear` does not reset it. This waits for the device.
        """
        return self._sum_of("evicted")

    def ignored_terminations(self) -> int:
        """Count the steps inside an episode that `update(terminated=)` was given under `torch.compile` or a capture.

        Such a call changes nothing. `clear` and `load` start the count at 0. This waits for the device.
        """
        return 0 if self._store is None else int(writing.ignored_terminations(self._store))

    def add(self, step: Step, mask: ArrayLike | None = None, *, priority: ArrayLike | None = None) -> None:
        """Store one step (one for each env), unless `mask` is False. `priority` has the shape of `mask`."""
        self._write(step, mask, priority, False)

    def extend(
        self, steps: Step, mask: ArrayLike | None = None, *, priority: ArrayLike | None = None
    ) -> None:
        """Like `add`, with a leading time axis on every argument."""
        self._write(steps, mask, priority, True)

    def cut(self, mask: ArrayLike | None = None) -> None:
        """End the episodes of all envs, or of those in `mask`, at their newest stored step, as a truncation."""
        self._cut(mask)

    @classmethod
    def _from_dataset(
        cls, source: Any, capacity: int | None, transform: Any, options: dict[str, Any]
    ) -> Self:
        from replaybank.datasets.feed import Feed

        num_envs = options.pop("num_envs", None)
        feed = Feed(source, capacity, transform, num_envs, options)
        options = dict(feed.buffer_options)
        example = options.pop("example", feed.example)
        asked = options.pop("episode_length", None)
        buffer = cls(feed.capacity, num_envs, **options, episode_length=1)
        format = buffer._infer(example)[0]
        for length in datasets.episode_lengths(format, feed, asked):
            del buffer  # Before the next is made, so that both need not fit.
            with feed.advising_on_size(host=False):
                buffer = cls(feed.capacity, num_envs, **options, example=example, episode_length=length)
            for steps, mask in feed.writes(datasets.write_length(format, feed)):
                with datasets.suggesting_no_extras():
                    buffer.extend(steps, mask)
                if buffer._opened().lapped.any():
                    break
            else:
                break
        buffer.cut()
        buffer._metadata, buffer._doubt = feed.metadata, feed.doubt
        return buffer

    def _check_goals(self, hindsight: Any) -> None:
        format = self._opened().format
        if format.goal_fault or not isinstance(hindsight, Hindsight):
            check_goals(hindsight, format.layout)  # type: ignore[arg-type]
