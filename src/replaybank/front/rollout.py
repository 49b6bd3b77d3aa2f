"""The methods of the host's and PyTorch's `RolloutBuffer`."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, Generic

from replaybank.core.arguments import flag, whole_number
from replaybank.core.config import Config
from replaybank.core.errors import NotEnoughData
from replaybank.core.hints import ArrayLike, ArrayT, Scalar
from replaybank.core.ids import NULL
from replaybank.core.records import Array, Batch, Step, Tree
from replaybank.core.returns import all_out, with_trailing_axes
from replaybank.core.rollout import Rollout
from replaybank.core.steps import StepLayout

FIRST, DONE = -2, -1  # Two more fields for `_read`: the step begins its episode, and it ends it.
_NOT_KEPT = (
    "rollout: expected that of this buffer's last finish(copy=False), with no add or clear since, got one whose steps "
    "it does not hold. To keep a rollout for longer, finish with copy=True and use the function minibatches."
)


def capacity_of(num_steps: int, num_envs: int | None) -> int:
    envs = 1 if num_envs is None else whole_number("num_envs", num_envs)
    return whole_number("num_steps", num_steps) * envs


class RolloutFront(Generic[ArrayT]):
    """A runtime keeps the real steps in a replay buffer's store, and beside it each row's mask and value."""

    # From `finish(copy=False)` to the next write: the rollout's `first`, by which it is recognised, the ids of its
    # steps, the names of their fields that are to be read, and the size of the store.
    _uncopied: tuple[Array, Array, tuple[str, ...], int] | None = None

    # What a runtime adds:
    _config: Config
    _steps: Any  # Holds the store, and has `cut` and `clear`.
    _layout: Callable[..., StepLayout]
    _fields: Callable[..., tuple[Any, Step]]  # The layout's fields as `_conform` takes them, and its `at`.
    _xp: Any  # `numpy` or `torch`, for the functions that they spell alike.
    _gae: Callable[..., tuple[Array, Array]]
    _deal: Callable[..., list[Batch]]  # The function `minibatches`.
    _asarray: Callable[..., Array]  # As `core.leaves.to_numpy`.
    _conform: Callable[..., Array]  # As `core.leaves.conform`.
    _add: Callable[..., None]  # Checks a row, and stores all of it or nothing.
    _size: Callable[..., int]  # Counts the steps in the store.
    _row_count: Callable[..., int]
    _is_known_full: Callable[..., bool]  # Like `is_full`, but it waits only if a refusal is likely.
    _held_rows: Callable[..., tuple[Array, Array]]  # The masks and the values, time first.
    _drop_rows: Callable[..., None]
    _ids_at: Callable[..., Array]  # The int64 ids of `[time, env]` ages, 0 for the newest. -1 gives `NULL`.
    _read: Callable[..., list[Array]]  # Copies the fields with given numbers at given ids, zeros at `NULL`.

    @property
    def num_steps(self) -> int:
        """How many calls of `add` fill the buffer."""
        return self._config.slots

    @property
    def num_envs(self) -> int | None:
        """The length of a write's env axis, or None if it has none."""
        return self._config.num_envs

    def __len__(self) -> int:
        """The number of real steps in this rollout so far, over all envs. This waits for a device."""
        return int(self._held_rows()[0][-self.num_steps :].sum()) if self._row_count() else 0

    def __repr__(self) -> str:
        return f"RolloutBuffer(num_steps={self.num_steps}, num_envs={self.num_envs})"

    def is_full(self) -> bool:
        """Whether `add` has been called `num_steps` times, masked or not. This waits for a device."""
        return self._row_count() >= self.num_steps

    def add(self, step: Step, mask: ArrayLike | None = None, *, value: ArrayLike) -> None:
        """Store one row: a step for each env, and the `value` of its `obs` in the shape of the reward.

        An entry whose `mask` is False keeps its row, and comes back as zeros. A flag on it still ends the episode.
        A full buffer refuses a row. A compiled or captured call cannot, so `finish` then refuses the rollout.
        """
        if self._is_known_full():
            raise ValueError(
                f"add: expected at most num_steps={self.num_steps} rows in a rollout, got one more. "
                "Call finish first."
            )
        self._uncopied = None
        self._add(step, mask, value, self._config.hint(extending=False) if self.num_envs else "")

    def _cut_at_masked_flags(self, step: Step, mask: Array) -> None:
        """End, at its last real step, the episode of each env whose entry is masked out but has a flag."""
        (fields, at), lead = self._fields(), self._config.env_axis
        terminated = all_out(self._conform(fields[at.terminated[0]], step.terminated, lead), len(lead))
        self.cut(~mask & (terminated | self._conform(fields[at.truncated[0]], step.truncated, lead)))

    def cut(self, mask: ArrayLike | None = None) -> None:
        """End the episodes of all envs, or of those in `mask`, at their newest step, as a truncation."""
        self._steps.cut(mask)

    def clear(self) -> None:
        """Drop the rows added so far. The next step is an episode's first."""
        self._uncopied = None
        self._drop_rows()  # First, so that Ctrl-C cannot leave rows without their steps.
        self._steps.clear()

    def finish(
        self,
        next_value: Callable[[Tree], ArrayLike] | ArrayLike,
        *,
        gamma: Scalar,
        gae_lambda: Scalar,
        copy: bool = True,
        next_obs: bool = True,
    ) -> Rollout[ArrayT]:
        """Return the rows added so far with their advantages, and empty the buffer. This waits for a device.

        Args:
            next_value: The value of `next_obs` at each env's last step, at truncations and at cuts, but
                never after a termination. One of: a function from a batch of observations to values,
                called once on just those (not at all if there are none), without gradients; a `[time, env]`
                array, read only there; or `[env]` values of the last step's `next_obs`, if no other is needed.
            gamma: The discount, in 0..1.
            gae_lambda: The decay of the trace, in 0..1.
            copy: If False, `obs`, `action`, `next_obs` and `extras` are None in `steps`. They stay in the buffer until
                the next `add`, and its own `minibatches` reads them.
            next_obs: If False, `steps.next_obs` is None, so that neither the rollout nor a minibatch copies it.

        Raises:
            NotEnoughData: No row has been added.
            ValueError: A compiled or captured `add` was called more than `num_steps` times.
        """
        return self._finish(next_value, gamma, gae_lambda, flag("copy", copy), flag("next_obs", next_obs))

    def _finish(self, next_value: Any, gamma: Any, gae_lambda: Any, copy: bool, next_obs: bool) -> Rollout:
        if not (rows := self._row_count()):
            raise NotEnoughData("finish: expected at least one row, got an empty rollout. Call add first.")
        if rows > self.num_steps:
            raise ValueError(
                f"finish: expected at most num_steps={self.num_steps} rows in a rollout, got more from a compiled "
                "or captured add, and the oldest are overwritten. Call finish sooner or raise num_steps. "
                "clear() drops this rollout."
            )
        xp, (added, value) = self._xp, self._held_rows()
        so_far = added.cumsum(0)
        later = so_far[-1] - so_far  # How many real steps of its env come after each entry.
        ids = self._ids_at(xp.where(added, later, -1))
        mask, at = ids != NULL, self._layout().at
        value = xp.where(with_trailing_axes(mask, value), value, 0)
        small = (*at.reward, *at.terminated, *at.truncated, FIRST, DONE)
        reward, terminated, truncated, first, done = self._read(ids, small)

        # Inside an episode `next_obs` is the `obs` of the env's next real step, whose value is known.
        # Every other entry is either replaced below or follows a termination.
        after, by_env = xp.zeros_like(value), lambda array: array.swapaxes(0, mask.ndim - 1)
        by_env(after)[by_env(mask)] = xp.roll(by_env(value)[by_env(mask)], -1, 0)
        needed = mask & (done | (later == 0)) & ~all_out(terminated, mask.ndim)
        after[needed] = self._bootstrap(next_value, ids, needed, done)
        out, ended, real = (
            xp.broadcast_to(with_trailing_axes(x, value), value.shape) for x in (terminated, done, mask)
        )
        advantage, returns = self._gae(
            reward, value, after, out, ended, gamma=gamma, gae_lambda=gae_lambda, mask=real
        )

        parts = ("obs", "action", "extras") + ("next_obs",) * next_obs
        steps = Step(None, None, reward, None, terminated, truncated)
        steps = steps._replace(**self._read_parts(ids, parts)) if copy else steps
        uncopied = None if copy else (first, ids, parts, self._size())
        # The steps stay: their rings drop them by themselves, and their last observations tell whether the next
        # rollout goes on with the same episodes.
        self._drop_rows()
        self._uncopied = uncopied
        return Rollout(steps, value, advantage, returns, first, mask)

    def _bootstrap(self, next_value: Any, ids: Array, needed: Array, done: Array) -> Array:
        """Return the values of `next_obs[needed]`."""
        fields, at = self._fields()
        field = fields[at.reward[0]]._replace(path="next_value")
        if callable(next_value):
            if not (count := len(ids := ids[needed])):
                return 0
            obs = self._read_parts(ids, ("next_obs",))["next_obs"]
            field = field._replace(path="next_value(obs)")
            values = self._asarray(field.path, next_value(obs))
            # A critic that ends in squeeze() drops the batch axis of a batch of one.
            values = values[None] if count == 1 and values.shape == field.shape else values
            return self._conform(field, values, (count,), "Return one value for each observation.")

        values, lead = self._asarray(field.path, next_value), tuple(needed.shape)
        last, whole = lead[1:] + field.shape, lead + field.shape
        if values.shape not in (last, lead[1:] + (field.shape or (1,))):  # A scalar may come as a column.
            hint = f"Give a function, that array, or the last step's values alone, of shape {last}."
            return self._conform(field, values, lead, hint)[needed]
        if len(others := self._xp.argwhere((needed & done)[:-1])):
            raise ValueError(
                f"next_value: expected a function or an array of shape {whole}, got values for the last step only. "
                f"The truncation or cut at {others[0].tolist()} needs its own."
            )
        return self._xp.broadcast_to(self._conform(field, values, lead[1:]), whole)[needed]

    def minibatches(
        self, rollout: Rollout, batch_size: int, *, seed: Any = None, batch_axes: Sequence[int] = (0, 1)
    ) -> Iterator[Batch[ArrayT]]:
        """Deal the rollout of `finish(copy=False)` as the function `minibatches` does, but one batch at a time.

        Each batch is a copy, and its `steps` are read from the buffer when it is asked for. The rollout may have been
        changed by `replace`, for example to normalise its advantages.

        Raises:
            ValueError: The rollout is another one, or `add` or `clear` has been called since `finish`. A replayed
                CUDA graph's write is noticed only at this call, and not between two batches.
        """
        if (kept := self._uncopied) is None:
            raise ValueError(_NOT_KEPT)
        first, ids, parts, size = kept
        # Only the counts show a write by a compiled or captured call.
        if getattr(rollout, "first", None) is not first or self._row_count() or self._size() != size:
            raise ValueError(_NOT_KEPT)
        parts = tuple(name for name in parts if getattr(rollout.steps, name) is None)

        def filled(batch: Batch) -> Batch:
            if self._uncopied is not kept:
                raise ValueError(_NOT_KEPT)
            dealt, own = batch.data
            steps = dealt.steps._replace(**self._read_parts(own + NULL, parts, repeated=True))
            return batch.replace(data=dealt.replace(steps=steps))

        tree = rollout, ids - NULL  # Counted from `NULL`, so that the zeros of padding stand for it.
        return map(filled, self._deal(tree, batch_size, seed=seed, mask=rollout.mask, batch_axes=batch_axes))

    def _read_parts(self, ids: Array, names: tuple[str, ...], repeated: bool = False) -> dict[str, Tree]:
        """Copy whole fields of `Step`. A `repeated` read is worth compiling."""
        at, parts = self._layout().at._asdict(), self._layout().parts._asdict()
        leaves = iter(self._read(ids, tuple(number for name in names for number in at[name]), repeated))
        return {name: parts[name].join([next(leaves) for _ in at[name]]) for name in names}
