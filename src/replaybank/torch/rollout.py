"""On-policy steps."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from replaybank.core.arguments import whole_number
from replaybank.core.errors import warn
from replaybank.core.hints import ArrayLike
from replaybank.core.nesting import map_leaves
from replaybank.core.records import Step, Tree
from replaybank.core.returns import all_out, with_trailing_axes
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
from replaybank.device.store import reading, ring
from replaybank.device.store.format import Store
from replaybank.torch import inputs
from replaybank.torch.advantages import gae
from replaybank.torch.backend import TorchBackend
from replaybank.torch.dtypes import described
from replaybank.torch.inputs import MASK, Expected, conform, never_compiled
from replaybank.torch.items import ItemBuffer
from replaybank.torch.minibatches import take
from replaybank.torch.replay import ReplayBuffer


class RolloutBuffer(torch.nn.Module):
    """Collects a rollout on a PyTorch device, and hands it over with its advantages.

    A step whose `obs` is not its env's previous `next_obs` starts a new episode, even without a flag.
    Episodes run on from one rollout into the next. `add`, `cut` and `clear` never wait for the device, and can be
    compiled and captured in a CUDA graph. `len`, `is_full` and `finish` wait for it.

    Args:
        num_steps: How many calls of `add` fill the buffer.
        num_envs: If given, writes have a leading env axis.
        frame_stack: As for `ReplayBuffer`.
        stack_axis: As for `ReplayBuffer`.
        episode_length: The shortest episode to make room for. The default has room for any steps, and so for all
            their `obs` and `next_obs`. A larger number saves memory, down to about one frame a step. If
            episodes are then shorter, an env's oldest steps are masked out of the rollout, with a warning.
        example: One `Step`, which fixes shapes and dtypes. The default is the first one added. A buffer needs one
            of them before it is compiled or captured.
        device: Where the data lies. The default is the device of the example or first write.
    """

    # While an eager `add` is under way, or after it failed: the number of rows, and the steps' next ids, before it.
    _before_add: tuple[Tensor, Tensor | None] | None = None

    def __init__(
        self,
        num_steps: int,
        num_envs: int | None = None,
        frame_stack: int | Mapping[Any, Any] = 1,
        stack_axis: int | Mapping[Any, Any] = 0,
        *,
        episode_length: int = 1,
        example: Step | None = None,
        device: torch.device | str | int | None = None,
    ) -> None:
        super().__init__()
        num_steps = whole_number("num_steps", num_steps)
        capacity = num_steps * (1 if num_envs is None else whole_number("num_envs", num_envs))
        # Neither buffer draws. Without a seed, each would take one from the user's global generator.
        self._steps = ReplayBuffer(
            capacity,
            num_envs,
            frame_stack,
            stack_axis,
            episode_length=whole_number("episode_length", episode_length),
            example=example,
            seed=0,
            device=device,
        )
        row = None
        if example is not None:
            xp, value = self._value_field(example)
            lead = self._steps._config.env_axis
            row = xp.zeros(lead, torch.bool), xp.zeros(lead + value.shape, value.dtype)
        # The mask and the value of each call of `add`. The steps' rings skip masked steps, so they cannot tell their
        # rows. The one item to spare shows that a compiled or captured `add` was called too often.
        self._rows = ItemBuffer(num_steps + 1, example=row, seed=0, device=self._steps.device)
        # Python sees no compiled or replayed call, so this only says when to look at the true count.
        self._eager_adds = 0
        self.register_load_state_dict_post_hook(RolloutBuffer._recount)

    @property
    def num_steps(self) -> int:
        """How many calls of `add` fill the buffer."""
        return self._rows.capacity - 1

    @property
    def num_envs(self) -> int | None:
        """The length of a write's env axis, or None if it has none."""
        return self._steps.num_envs

    @property
    def device(self) -> torch.device | None:
        """Where the data lies. None until `device=`, an example or a first write has said."""
        return self._steps.device

    @property
    def nbytes(self) -> int:
        """The bytes held on the device. 0 until the layout is known."""
        return self._steps.nbytes + self._rows.nbytes

    def __len__(self) -> int:
        """The number of real steps in this rollout so far, over all envs. This waits for the device."""
        return int(self._rows.contents()[0][-self.num_steps :].sum()) if self._row_count() else 0

    def __repr__(self) -> str:
        return f"RolloutBuffer(num_steps={self.num_steps}, num_envs={self.num_envs})"

    def is_full(self) -> bool:
        """Whether `add` has been called `num_steps` times, masked or not. This waits for the device."""
        return self._row_count() >= self.num_steps

    def add(self, step: Step, mask: ArrayLike | None = None, *, value: ArrayLike) -> None:
        """Store one row: a step for each env, and the `value` of its `obs` in the shape of the reward.

        An entry whose `mask` is False keeps its row, and comes back as zeros. A flag on it still ends the episode.
        A full buffer refuses a row. A compiled or captured call cannot, so `finish` then refuses the rollout.
        """
        if not is_compiling() and (self._before_add is not None or self._eager_adds >= self.num_steps):
            self._recount()
            if self._eager_adds >= self.num_steps:
                raise full_error(self.num_steps)
        config = self._steps._config
        lead, hint = config.env_axis, config.hint(extending=False) if self.num_envs else ""
        xp, field = self._value_field(step, len(lead), hint)
        mask = None if mask is None else conform(xp, MASK, mask, lead)
        value = conform(xp, field, value, lead, hint)
        row = xp.constant(True, torch.bool).expand(lead) if mask is None else mask, value
        if is_compiling():
            self._rows.add(row)
            self._steps.add(step, mask)
        else:
            self._add_wholly(step, mask, row)
        if mask is not None and (is_compiling() or not mask.is_cpu or not mask.all()):
            at, fields = self._steps._opened().format.at, self._steps._expected
            terminated = conform(xp, fields[at.terminated[0]], step.terminated, lead)
            truncated = conform(xp, fields[at.truncated[0]], step.truncated, lead)
            self._steps.cut(masked_ends(mask, terminated, truncated))

    def _add_wholly(self, step: Step, mask: Tensor | None, row: tuple[Tensor, Tensor]) -> None:
        """Write to both buffers or to neither. A row without its steps would shift every earlier row by one."""
        self._eager_adds += 1  # First, because too high a count does no harm.
        store = self._steps._store
        self._before_add = self._rows.size(), None if store is None else store.next_ids.clone()
        try:
            self._rows.add(row)
            self._steps.add(step, mask)
        except BaseException:
            self._settle()
            raise
        self._before_add = None

    def _settle(self) -> None:
        """Take back the row of an `add` that did not store its steps. If this fails too, the next call does it."""
        if self._before_add is None:
            return
        (rows, next_ids), store = self._before_add, self._steps._store
        if store is None:  # The first step was refused, so its value must not fix the layout either.
            self._rows = ItemBuffer(self._rows.capacity, seed=0, device=self._steps.device)
        elif len(self._rows) > rows:
            stored = len(self._steps) > 0 if next_ids is None else not next_ids.equal(store.next_ids)
            if not stored:
                self._rows._change(_drop_newest)
        self._before_add = None

    def cut(self, mask: ArrayLike | None = None) -> None:
        """End the episodes of all envs, or of those in `mask`, at their newest step, as a truncation."""
        self._steps.cut(mask)

    def clear(self) -> None:
        """Drop the rows added so far. The next step is an episode's first."""
        self._drop_rows()  # First, so that Ctrl-C cannot leave rows without their steps.
        self._steps.clear()

    @never_compiled
    def finish(
        self,
        next_value: Callable[[Tree], Tensor] | Tensor,
        *,
        gamma: float | Tensor,
        gae_lambda: float | Tensor,
    ) -> Rollout[Tensor]:
        """Return a copy of the rows added so far with their advantages, and empty the buffer.

        This waits for the device. The rollout can be trained on even if it was made under `inference_mode`.

        Args:
            next_value: As for the host's `RolloutBuffer.finish`. A function is called without gradients.
            gamma: The discount, in 0..1.
            gae_lambda: The decay of the trace, in 0..1.

        Raises:
            NotEnoughData: No row has been added.
            ValueError: A compiled or captured `add` was called more than `num_steps` times.
        """
        if not (rows := self._row_count()):
            raise empty_error()
        if rows > self.num_steps:
            raise ValueError(
                f"finish: expected at most num_steps={self.num_steps} rows in a rollout, got more from a compiled "
                "or captured add, and the oldest are overwritten. Call finish sooner or raise num_steps. "
                "clear() drops this rollout."
            )
        xp, field = self._value_field(None)
        for name, number in (("gamma", gamma), ("gae_lambda", gae_lambda)):
            inputs.fraction(xp, name, number)
        with torch.inference_mode(False):
            steps, value, first, done, mask = self._read_rows()
            after, is_last = _values_of_next_real_steps(value, mask)
        needed = mask & (done | is_last) & ~all_out(steps.terminated, mask.ndim)
        with torch.no_grad():
            after[needed] = _bootstrap(xp, field, next_value, steps.next_obs, needed, done)

        with torch.inference_mode(False):
            terminated, ended, real = (
                with_trailing_axes(flags, value).expand_as(value) for flags in (steps.terminated, done, mask)
            )
            advantage, returns = gae(
                steps.reward, value, after, terminated, ended, gamma=gamma, gae_lambda=gae_lambda, mask=real
            )
        rollout = Rollout(steps, value, advantage, returns, first, mask)
        # The steps stay: their rings drop them by themselves, and their last observations tell whether the next
        # rollout goes on with the same episodes.
        self._drop_rows()
        return rollout

    def _drop_rows(self) -> None:
        self._settle()
        self._rows.clear()
        self._eager_adds = 0

    def _row_count(self) -> int:
        self._settle()
        return len(self._rows)

    def _save_to_state_dict(self, *args: Any) -> None:
        self._settle()
        super()._save_to_state_dict(*args)

    def _load_from_state_dict(self, *args: Any) -> None:
        self._settle()
        super()._load_from_state_dict(*args)

    def _recount(self, *_: Any) -> None:
        self._eager_adds = self._row_count()

    def _value_field(self, step: Any, axes: int = 0, hint: str = "") -> tuple[TorchBackend, Expected]:
        """Return the backend, and the field of a value. Before the first write they follow from `step`."""
        store: Any = self._steps._store
        if store is not None:
            xp, shape = store.xp, self._steps._expected[store.format.at.reward[0]].shape
        else:
            outline, device = described("step", step)
            layout: Any = self._steps._layout_of(outline, axes, hint, self.num_envs)
            xp, shape = TorchBackend(self.device or device or torch.empty(0).device), layout.reward.shape
        return xp, Expected("value", shape, torch.float32, "column")

    def _read_rows(self) -> tuple[Step, Tensor, Tensor, Tensor, Tensor]:
        """Return the steps, their values, which are first and last of an episode, and which are real."""
        store, (added, value) = self._steps._opened(), self._rows.contents()
        shape, by_env = added.shape, added.reshape(len(added), -1)
        place = ring.at_ages(store, torch.where(by_env, _count_from_here(by_env) - 1, -1))
        if not store.format.always_fits and (lost := int((by_env & ~place.ok).sum())):
            warn(
                f"finish: {lost} steps are masked out, because their episodes were shorter than "
                f"episode_length={self._steps.episode_length} and left no room for them. Lower it: 1 always has room."
            )
        numbers = [*range(len(store.format.inputs)), reading.FIRST, reading.DONE]
        found = reading.read_fields(store, place, numbers)
        *fields, first, done = (found[number].reshape(shape + found[number].shape[2:]) for number in numbers)
        mask = place.ok.reshape(shape)
        return (
            store.format.nesting.join(fields),
            value.where(with_trailing_axes(mask, value), 0),
            first,
            done,
            mask,
        )


def _drop_newest(store: Store) -> None:
    store.head, store.size = store.xp.retreat(store.head, 1, store.format.slots), store.size - 1


def _count_from_here(mask: Tensor) -> Tensor:
    """Count each env's real steps from each row to the last."""
    return mask.flip(0).cumsum(0).flip(0)


def _values_of_next_real_steps(value: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
    """Inside an episode that is the value of `next_obs`. Also mark the rows that no real step follows."""
    last = len(mask) - 1
    time = with_trailing_axes(torch.arange(last + 1, device=mask.device), mask)
    next_real = torch.where(mask, time, last).flip(0).cummin(0)[0].flip(0).roll(-1, 0)
    return value.gather(0, with_trailing_axes(next_real, value).expand_as(value)), _count_from_here(mask) <= 1


def _bootstrap(
    xp: TorchBackend, field: Expected, next_value: Any, next_obs: Tree, needed: Tensor, done: Tensor
) -> Any:
    """Return the values of `next_obs[needed]`."""
    if callable(next_value):
        where = needed.flatten().nonzero()[:, 0]
        if not (count := len(where)):
            return 0
        obs = map_leaves(lambda leaf: take(leaf.flatten(0, needed.ndim - 1), 0, where), next_obs)
        values = xp.asarray("next_value(obs)", next_value(obs))
        # A critic that ends in squeeze() drops the batch axis of a batch of one.
        values = values[None] if count == 1 and values.shape == field.shape else values
        return conform(xp, field._replace(path="next_value(obs)"), values, (count,), ONE_VALUE_EACH)

    field, values = field._replace(path="next_value"), xp.asarray("next_value", next_value)
    lead = tuple(needed.shape)
    if not is_last_values(tuple(values.shape), lead[1:], field.shape):
        return conform(xp, field, values, lead, next_value_hint(lead[1:] + field.shape))[needed]
    if len(others := (needed & done)[:-1].nonzero()):
        raise last_values_error(lead + field.shape, others[0].tolist())
    return conform(xp, field, values, lead[1:]).expand(lead + field.shape)[needed]
