"""Environment steps."""

from collections.abc import Callable, Mapping
from typing import Any, Self, cast

import jax

from replaybank.core.arguments import whole_number
from replaybank.core.config import UNIFORM, Config
from replaybank.core.errors import ends_in_doubt
from replaybank.core.hindsight import check_goals
from replaybank.core.hints import ArrayLike, Scalar
from replaybank.core.options import Boundaries, Hindsight, Sampler, set_frozen
from replaybank.core.records import Step, Transitions, Tree, Windows
from replaybank.core.steps import StepLayout
from replaybank.device import calls, datasets
from replaybank.device.store import room, writing
from replaybank.jax import inputs
from replaybank.jax.buffer import total
from replaybank.jax.episodic import EpisodicBuffer
from replaybank.jax.format import Format, State, format_of


class ReplayBuffer(EpisodicBuffer):
    """Stores environment steps, each observation once, and serves transitions and windows.

    The arguments that are not listed here are those of `replaybank.ReplayBuffer`.

    Args:
        episode_length: The typical length of an episode. With it each observation is stored once, which takes about
            half the memory, and far less with `frame_stack`. If episodes turn out shorter on average, the oldest
            steps leave early, which `evicted_early` counts. Without it the buffer has room for any steps.
    """

    _kind, _entry = "ReplayBuffer", "step"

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
    ) -> None:
        config = Config(capacity, num_envs, min_size, sampler, frame_stack, stack_axis, episode_length)
        room.warn_if_stacks_save_nothing(config)
        super().__init__(config)

    @classmethod
    def from_dataset(
        cls,
        source: Any,
        capacity: int | None = None,
        transform: Callable[[Step], Step] | None = None,
        **options: Any,
    ) -> tuple[Self, State]:
        """Make a buffer and a state that holds a dataset, as `replaybank.ReplayBuffer.from_dataset` does.

        `episode_length="fit"` sizes the room for observations from the data, and is the default if the dataset fills
        the capacity. A number is lowered as far as the data needs, so that no step is dropped.
        """
        from replaybank.datasets.feed import Feed

        num_envs = options.pop("num_envs", None)
        feed = Feed(source, capacity, transform, num_envs, options)
        options = dict(feed.buffer_options)
        example = options.pop("example", feed.example)
        asked = options.pop("episode_length", None)
        buffer = cls(feed.capacity, num_envs, **options, episode_length=1)
        format = buffer._format(example)
        state = None
        for length in datasets.episode_lengths(format, feed, asked):
            del state  # Before the next is made, so that both need not fit.
            buffer = cls(feed.capacity, num_envs, **{**options, "episode_length": length})
            with feed.advising_on_size(host=False):
                state = buffer.init(example)
            for steps, mask in feed.writes(datasets.write_length(format, feed)):
                with datasets.suggesting_no_extras():
                    state = jax.block_until_ready(buffer.extend(state, steps, mask))
                if buffer.evicted_early(state):
                    break
            else:
                break
        assert state is not None
        set_frozen(buffer, _metadata=feed.metadata, _doubt=feed.doubt)
        return buffer, buffer.cut(state)

    @property
    def episode_length(self) -> int | None:
        """The typical episode length as given or fitted, or None if the buffer has room for any steps."""
        return self._config.episode_length

    def evicted_early(self, state: State) -> jax.Array:
        """How many steps have left early because episodes were shorter than `episode_length`.

        It is int32 and stops at 2**31 - 1. `clear` does not reset it.
        """
        return self._query(total, state, "evicted")

    def ignored_terminations(self, state: State) -> jax.Array:
        """Count the steps inside an episode that `update(terminated=)` was given under `jit`.

        Such a call changes nothing. `clear` and `load` start the count at 0.
        """
        return self._read(writing.ignored_terminations, state)

    def _format(self, example: Tree) -> Format:
        config = self._config
        layout = StepLayout.of(example, config.frame_stack, config.stack_axis, canonical=inputs.canonical)
        return format_of(config, layout, True)

    def add(
        self, state: State, step: Step, mask: ArrayLike | None = None, *, priority: ArrayLike | None = None
    ) -> State:
        """Store one step (one for each env), unless `mask` is False. `priority` has the shape of `mask`."""
        return self._write(state, step, mask, priority, False)

    def extend(
        self, state: State, steps: Step, mask: ArrayLike | None = None, *, priority: ArrayLike | None = None
    ) -> State:
        """Like `add`, with a leading time axis on every argument."""
        return self._write(state, steps, mask, priority, True)

    def sample(
        self,
        state: State,
        key: jax.Array,
        batch_size: int,
        *,
        gamma: Scalar,
        n_step: int = 1,
        hindsight: Hindsight | None = None,
        beta: Scalar | None = None,
    ) -> Transitions[jax.Array]:
        """Draw transitions independently, as `replaybank.ReplayBuffer.sample` does.

        With nothing to draw, `mask` is False and the rest is zero. Under `jit`, `batch_size` and `n_step` are static,
        and `gamma` and `beta` may be traced. Make `hindsight` once: a new function compiles anew.
        """
        options = self._check_read(state, gamma, n_step, hindsight, beta)
        return self._draw(calls.sample_transitions, state, key, batch_size, *options)

    def get(
        self,
        state: State,
        ids: ArrayLike,
        *,
        gamma: Scalar,
        n_step: int = 1,
        hindsight: Hindsight | None = None,
        beta: Scalar | None = None,
        key: jax.Array | None = None,
    ) -> Transitions[jax.Array]:
        """Like `sample`, for the given ids. A stale id gives `mask` False. Only `hindsight` needs a `key`."""
        options = self._check_read(state, gamma, n_step, hindsight, beta)
        key = None if hindsight is None else inputs.check_key(key)
        return self._read(calls.get_transitions, state, key, inputs.check_ids(ids), *options)

    def sample_sequences(
        self,
        state: State,
        key: jax.Array,
        batch_size: int,
        length: int,
        boundaries: Boundaries = "cross",
        *,
        beta: Scalar | None = None,
    ) -> Windows[jax.Array]:
        """Draw windows whose `data` is a `Step`, as `SequenceBuffer.sample` does."""
        return self._sample_windows(state, key, batch_size, length, boundaries, beta)

    def get_sequences(
        self,
        state: State,
        ids: ArrayLike,
        length: int,
        boundaries: Boundaries = "cross",
        *,
        beta: Scalar | None = None,
    ) -> Windows[jax.Array]:
        """Like `sample_sequences`, from the given starts. One that is stale or not allowed gives `mask` False."""
        return self._get_windows(state, ids, length, boundaries, beta)

    def _check_read(
        self, state: State, gamma: Any, n_step: int, hindsight: Any, beta: Any
    ) -> tuple[Any, ...]:
        """Check the arguments that say how a transition is read."""
        if self._doubt:
            raise ends_in_doubt(self._doubt)
        if hindsight is not None:
            check_goals(hindsight, cast(StepLayout, self._check(state).layout))
        n_step = min(whole_number("n_step", n_step), self._config.slots)
        return inputs.fraction("gamma", gamma), n_step, hindsight, self._beta(beta)
