"""Environment steps."""

from collections.abc import Callable, Mapping
from typing import Any, Self

import torch
from torch import Tensor

from replaybank.core.arguments import whole_number
from replaybank.core.config import UNIFORM, Config
from replaybank.core.errors import ends_in_doubt
from replaybank.core.hindsight import check_goals
from replaybank.core.hints import ArrayLike, Seed
from replaybank.core.layout import Layout
from replaybank.core.options import Boundaries, Hindsight, Sampler
from replaybank.core.records import Step, Transitions, Tree, Windows
from replaybank.core.steps import StepLayout
from replaybank.device import calls, datasets
from replaybank.device.store import room
from replaybank.torch.dtypes import described
from replaybank.torch.episodic import EpisodicBuffer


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
        episode_length: The typical length of an episode. With it each observation is stored once, which takes about
            half the memory, and far less with `frame_stack`. If episodes turn out shorter on average, the oldest
            steps leave early, which `evicted_early` counts. Without it the buffer has room for any steps.
        example: One `Step`, which fixes shapes and dtypes. The default is the first one added. A buffer needs one
            of them before it is compiled or captured.
        seed: For the buffer's own draws. The default is taken from PyTorch's global generator.
        device: Where the data lies. The default is the device of the example or first write.
        compiled: By default a call compiles itself once it has come a thousand times with the same shapes, and on CUDA
            is replayed as a graph. True does that at once, and False never. Only the time differs.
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
        episode_length: int | None = None,
        example: Step | None = None,
        seed: "Seed | torch.Generator" = None,
        device: torch.device | str | int | None = None,
        compiled: bool | None = None,
    ) -> None:
        config = Config(capacity, num_envs, min_size, sampler, frame_stack, stack_axis, episode_length)
        room.warn_if_stacks_save_nothing(config)
        super().__init__(config, example, seed, device, compiled)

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

        `episode_length="fit"` sizes the room for observations from the data, and is the default if the dataset fills
        the capacity. A number is lowered as far as the data needs, so that no step is dropped.

        Args:
            source: A path, a `Dataset`, or a mapping of arrays with D4RL's keys.
            capacity: By default the dataset's steps, or with `num_envs` what it takes to keep each episode whole.
                More than the steps is room for an env's own, so the file's other arrays then become `extras`
                only if `extras=` asks for them. An `example` without `extras` also leaves them out.
            transform: Maps each episode's `Step` of NumPy arrays before it is stored.
            **options: For the constructor, such as `device`, or for `datasets.read`.
        """
        from replaybank.datasets.feed import Feed

        num_envs = options.pop("num_envs", None)
        feed = Feed(source, capacity, transform, num_envs, options)
        options = dict(feed.buffer_options)
        example = options.pop("example", feed.example)
        asked = options.pop("episode_length", None)
        buffer = cls(feed.capacity, num_envs, **options, episode_length=1)
        format = buffer._format_of(buffer._layout_of(described("step", example)[0], 0, "", None))
        for length in datasets.episode_lengths(format, feed, asked):
            del buffer  # Before the next is made, so that both need not fit.
            with feed.advising_on_size(host=False):
                buffer = cls(
                    feed.capacity, num_envs, **{**options, "example": example, "episode_length": length}
                )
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

    @property
    def episode_length(self) -> int | None:
        """The typical episode length as given or fitted, or None if the buffer has room for any steps."""
        return self._config.episode_length

    @property
    def evicted_early(self) -> int:
        """How many steps have left early because episodes were shorter than `episode_length`.

        `clear` does not reset it. This waits for the device.
        """
        store = self._store
        return 0 if store is None or store.evicted is None else int(store.evicted.sum())

    def _layout_of(self, tree: Tree, axes: int, hint: str, first_axis: int | None) -> Layout:
        config = self._config
        return StepLayout.of(tree, config.frame_stack, config.stack_axis, axes, hint, first_axis=first_axis)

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

    def sample(
        self,
        batch_size: int,
        *,
        gamma: float | Tensor,
        n_step: int = 1,
        hindsight: Hindsight | None = None,
        beta: float | Tensor | None = None,
    ) -> Transitions[Tensor]:
        """Draw transitions independently. With nothing to draw, `mask` is False and the rest is zero.

        Args:
            batch_size: How many.
            gamma: The discount of one step. Give a tensor to change it in a compiled or captured call.
            n_step: The most steps in a sum. It stops early at an episode's end or the env's newest step.
            hindsight: Relabels goals. Its functions get tensors.
            beta: Overrides that of `Prioritized`. It may be a tensor too.
        """
        count = whole_number("batch_size", batch_size)
        options = self._check_read(gamma, n_step, hindsight, beta)
        # A compiled form would not see a change in what the user's functions look at.
        return self._draw(calls.sample_transitions, count, *options, plainly=hindsight is not None)

    def get(
        self,
        ids: Tensor,
        *,
        gamma: float | Tensor,
        n_step: int = 1,
        hindsight: Hindsight | None = None,
        beta: float | Tensor | None = None,
    ) -> Transitions[Tensor]:
        """Like `sample`, for the given ids. A stale id gives `mask` False."""
        options = self._check_read(gamma, n_step, hindsight, beta)
        return self._draw(calls.get_transitions, self._ids(ids), *options, plainly=hindsight is not None)

    def sample_sequences(
        self,
        batch_size: int,
        length: int,
        boundaries: Boundaries = "cross",
        *,
        beta: float | Tensor | None = None,
    ) -> Windows[Tensor]:
        """Draw windows whose `data` is a `Step`, as `SequenceBuffer.sample` does."""
        return self._sample_windows(batch_size, length, boundaries, beta)

    def get_sequences(
        self,
        ids: Tensor,
        length: int,
        boundaries: Boundaries = "cross",
        *,
        beta: float | Tensor | None = None,
    ) -> Windows[Tensor]:
        """Like `sample_sequences`, from the given starts. One that is stale or not allowed gives `mask` False."""
        return self._get_windows(ids, length, boundaries, beta)

    def _check_read(self, gamma: Any, n_step: int, hindsight: Any, beta: Any) -> tuple[Any, ...]:
        """Check the arguments that say how a transition is read."""
        if self._doubt:
            raise ends_in_doubt(self._doubt)
        n_step, format = whole_number("n_step", n_step), self._opened().format
        if hindsight is not None and (format.goal_fault or not isinstance(hindsight, Hindsight)):
            check_goals(hindsight, format.layout)  # type: ignore[arg-type]
        return self._fraction("gamma", gamma), min(n_step, format.slots), hindsight, self._beta(beta)
