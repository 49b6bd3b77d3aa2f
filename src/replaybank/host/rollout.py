"""On-policy steps."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from replaybank.core.config import Config
from replaybank.core.ids import NULL
from replaybank.core.leaves import MASK, Field, conform, to_numpy
from replaybank.core.records import Array, Step
from replaybank.core.steps import StepLayout
from replaybank.front.rollout import RolloutFront, capacity_of
from replaybank.host.advantages import gae
from replaybank.host.buffer import EngineOwner
from replaybank.host.minibatches import minibatches
from replaybank.host.views import outputs


class RolloutBuffer(RolloutFront[np.ndarray], EngineOwner):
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

    _kind, _xp = "ReplayBuffer", np
    _gae, _deal = staticmethod(gae), staticmethod(minibatches)
    _asarray, _conform = staticmethod(to_numpy), staticmethod(conform)
    _steps, _is_known_full = property(lambda self: self._engine), RolloutFront.is_full

    def __init__(
        self,
        num_steps: int,
        num_envs: int | None = None,
        frame_stack: int | Mapping[Any, Any] = 1,
        stack_axis: int | Mapping[Any, Any] = 0,
        *,
        example: Step | None = None,
    ) -> None:
        capacity = capacity_of(num_steps, num_envs)
        self._start(Config(capacity, num_envs, frame_stack=frame_stack, stack_axis=stack_axis), example)
        # One entry for each call of `add`. The store skips masked steps, so it cannot tell their rows.
        self._masks: list[np.ndarray] = []
        self._values: list[np.ndarray] = []

    @property
    def nbytes(self) -> int:
        """The bytes of memory held. 0 until the layout is known."""
        return self._engine.nbytes + sum(row.nbytes for row in self._masks + self._values)

    def _add(self, step: Step, mask: Any, value: Any, hint: str) -> None:
        engine, lead = self._engine, self._config.env_axis
        store = engine.store or engine.new_store(step, len(lead), hint, self.num_envs)
        mask = None if mask is None else conform(MASK, mask, lead).copy()
        write = store.checker.check(step, None, mask)
        value = conform(Field("value", *store.layout.reward[1:]), value, lead, hint).copy()
        if mask is None:
            mask = np.ones(lead, bool)
        elif engine.store is not None and np.count_nonzero(mask) < mask.size:
            self._cut_at_masked_flags(step, mask)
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

    def _layout(self) -> StepLayout:
        return self._engine.opened().layout

    def _fields(self) -> tuple[Any, Step]:
        return self._layout().fields, self._layout().at

    def _size(self) -> int:
        return self._engine.size

    def _row_count(self) -> int:
        return len(self._masks)

    def _held_rows(self) -> tuple[Array, Array]:
        return np.array(self._masks), np.array(self._values)

    def _drop_rows(self) -> None:
        self._masks, self._values = [], []

    def _ids_at(self, ages: Array) -> Array:
        return np.where(ages >= 0, self._engine.heads.reshape(self._config.env_axis) - 1 - ages, NULL)

    def _read(self, ids: Array, numbers: tuple[int, ...], repeated: bool = False) -> list[Array]:
        with self._engine.lock:
            return self._engine.reader(outputs.numbered(numbers)).read(np.ascontiguousarray(ids))
