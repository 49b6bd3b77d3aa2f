"""On-policy steps."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import optree

from replaybank.core.arguments import fraction, whole_number
from replaybank.core.config import Config
from replaybank.core.hints import ArrayLike
from replaybank.core.ids import NULL
from replaybank.core.leaves import MASK, conform, to_numpy
from replaybank.core.records import NAMESPACE, Array, Step, Tree
from replaybank.core.returns import all_out
from replaybank.core.rollout import (
    ONE_VALUE_EACH,
    Rollout,
    empty_error,
    full_error,
    is_last_values,
    last_values_error,
    masked_ends,
    next_value_hint,
)
from replaybank.core.steps import StepLayout
from replaybank.host.advantages import gae
from replaybank.host.buffer import EngineOwner
from replaybank.host.store.row_format import RowFormat
from replaybank.host.views import outputs


class RolloutBuffer(EngineOwner):
    """Collects a rollout, each observation once, and hands it over with its advantages.

    A step whose `obs` is not its env's previous `next_obs` starts a new episode, even without a flag.
    Episodes run on from one rollout into the next.

    Args:
        num_steps: How many calls of `add` fill the buffer.
        num_envs: If given, writes have a leading env axis.
        frame_stack: As for `ReplayBuffer`.
        stack_axis: As for `ReplayBuffer`.
        example: One `Step`, which fixes shapes and dtypes. The default is the first one added.
    """

    _kind = "ReplayBuffer"

    def __init__(
        self,
        num_steps: int,
        num_envs: int | None = None,
        frame_stack: int | Mapping[Any, Any] = 1,
        stack_axis: int | Mapping[Any, Any] = 0,
        *,
        example: Step | None = None,
    ) -> None:
        envs = 1 if num_envs is None else whole_number("num_envs", num_envs)
        capacity = whole_number("num_steps", num_steps) * envs
        super().__init__(Config(capacity, num_envs, frame_stack=frame_stack, stack_axis=stack_axis), example)
        # One entry for each call of `add`. The store skips masked steps, so it cannot tell their rows.
        self._masks: list[np.ndarray] = []
        self._values: list[np.ndarray] = []

    @property
    def num_steps(self) -> int:
        """How many calls of `add` fill the buffer."""
        return self._config.slots

    @property
    def num_envs(self) -> int | None:
        """The length of a write's env axis, or None if it has none."""
        return self._config.num_envs

    @property
    def nbytes(self) -> int:
        """The bytes of memory held. 0 until the layout is known."""
        return self._engine.nbytes + sum(row.nbytes for row in self._masks + self._values)

    def __len__(self) -> int:
        """The number of real steps in this rollout so far, over all envs."""
        return int(np.count_nonzero(self._masks))

    def __repr__(self) -> str:
        return f"RolloutBuffer(num_steps={self.num_steps}, num_envs={self.num_envs})"

    def is_full(self) -> bool:
        """Whether `add` has been called `num_steps` times, masked or not."""
        return len(self._masks) == self.num_steps

    def add(self, step: Step, mask: ArrayLike | None = None, *, value: ArrayLike) -> None:
        """Store one row: a step for each env, and the `value` of its `obs` in the shape of the reward.

        An entry whose `mask` is False keeps its row, and comes back as zeros. A flag on it still ends the episode.
        """
        if self.is_full():
            raise full_error(self.num_steps)
        lead, hint = self._config.env_axis, self._config.hint(extending=False) if self.num_envs else ""
        engine = self._engine
        store = engine.store or engine.new_store(step, len(lead), hint, self.num_envs)
        mask = np.ones(lead, bool) if mask is None else conform(MASK, mask, lead).copy()
        write = store.checker.check(step, None, mask)
        value = conform(store.layout.reward._replace(path="value"), value, lead, hint).copy()
        if np.count_nonzero(mask) < mask.size:
            fields, at = store.layout.fields, store.layout.at
            terminated = conform(fields[at.terminated[0]], step.terminated, lead)
            ended = masked_ends(mask, terminated, conform(fields[at.truncated[0]], step.truncated, lead))
            if np.count_nonzero(ended):
                engine.cut(ended)
        with engine.lock:
            if engine.store is None:
                engine.open(store)
            rows, stored = len(self._masks), store.num_added
            try:
                self._values.append(value)
                self._masks.append(mask)
                store.append(write)
            except BaseException:
                # Ctrl-C or a lack of memory. A row without its steps would shift every earlier row by one.
                if store.num_added == stored:
                    del self._masks[rows:], self._values[rows:]
                raise

    def cut(self, mask: ArrayLike | None = None) -> None:
        """End the episodes of all envs, or of those in `mask`, at their newest step, as a truncation."""
        self._engine.cut(mask)

    def clear(self) -> None:
        """Drop the rows added so far. The next step is an episode's first."""
        self._masks, self._values = [], []  # First, so that Ctrl-C cannot leave rows without their steps.
        self._engine.clear()

    def finish(
        self, next_value: Callable[[Tree], ArrayLike] | ArrayLike, *, gamma: float, gae_lambda: float
    ) -> Rollout[np.ndarray]:
        """Return a copy of the rows added so far with their advantages, and empty the buffer.

        Args:
            next_value: The value of `next_obs` at each env's last step, at truncations and at cuts, but
                never after a termination. One of: a function from a batch of observations to values,
                called once on just those (not at all if there are none); a `[time, env]` array, read
                only there; or `[env]` values of the last step's `next_obs`, if no other is needed.
            gamma: The discount, in 0..1.
            gae_lambda: The decay of the trace, in 0..1.

        Raises:
            NotEnoughData: No row has been added.
        """
        gamma, gae_lambda = fraction("gamma", gamma), fraction("gae_lambda", gae_lambda)
        engine, store = self._engine, self._engine.store
        if store is None or not self._masks:
            raise empty_error()
        mask, value = np.array(self._masks), np.array(self._values)
        value[~mask] = 0
        remaining = np.cumsum(mask[::-1], axis=0)[::-1]
        with engine.lock:
            ids = np.where(mask, engine.heads.reshape(self._config.env_axis) - remaining, NULL)
            steps, first, done = engine.reader(_rollout_rows).read(np.ascontiguousarray(ids))

        # Inside an episode `next_obs` is the `obs` of the env's next real step, whose value is known.
        # Every other entry is either replaced below or follows a termination.
        after, inner = np.zeros_like(value), remaining > 1
        value_by_env, after_by_env = (np.moveaxis(array, 0, mask.ndim - 1) for array in (value, after))
        after_by_env[mask.T] = np.roll(value_by_env[mask.T], -1, axis=0)
        needed = mask & (done | ~inner) & ~all_out(steps.terminated, mask.ndim)
        after[needed] = _bootstrap(store.layout, next_value, steps.next_obs, needed, done)

        terminated, ended, real = (
            np.broadcast_to(flags[..., None], value.shape) if value.ndim > flags.ndim else flags
            for flags in (steps.terminated, done, mask)
        )
        advantage, returns = gae(
            steps.reward, value, after, terminated, ended, gamma=gamma, gae_lambda=gae_lambda, mask=real
        )
        rollout = Rollout(steps, value, advantage, returns, first, mask)
        # The store is left as it is: the ring drops these steps by itself, and their last observations
        # tell whether the next rollout goes on with the same episodes.
        self._masks, self._values = [], []
        return rollout


def _rollout_rows(row_format: RowFormat) -> Tree:
    return outputs.stored(row_format), outputs.FIRST, outputs.DONE


def _bootstrap(layout: StepLayout, next_value: Any, next_obs: Tree, needed: Array, done: Array) -> Array:
    """Return the values of `next_obs[needed]`."""
    field = layout.reward._replace(path="next_value")
    if callable(next_value):
        count = int(needed.sum())
        if not count:
            return 0
        values = next_value(optree.tree_map(lambda leaf: leaf[needed], next_obs, namespace=NAMESPACE))
        values = to_numpy("next_value(obs)", values)
        # A critic that ends in squeeze() drops the batch axis of a batch of one.
        values = values[None] if count == 1 and values.shape == field.shape else values
        return conform(field._replace(path="next_value(obs)"), values, (count,), ONE_VALUE_EACH)

    values, envs = to_numpy("next_value", next_value), needed.shape[1:]
    if not is_last_values(values.shape, envs, field.shape):
        return conform(field, values, needed.shape, next_value_hint(envs + field.shape))[needed]
    if len(others := np.argwhere((needed & done)[:-1])):
        raise last_values_error(needed.shape + field.shape, others[0].tolist())
    return np.broadcast_to(conform(field, values, envs), needed.shape + field.shape)[needed]
