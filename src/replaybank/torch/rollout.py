"""On-policy steps."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from replaybank.core.arguments import whole_number
from replaybank.core.errors import warn
from replaybank.core.ids import NULL
from replaybank.core.records import Step, Tree
from replaybank.core.rollout import Rollout
from replaybank.core.steps import StepLayout
from replaybank.device.store import reading, ring
from replaybank.device.store.format import Store
from replaybank.front.rollout import RolloutFront, capacity_of
from replaybank.torch.advantages import gae
from replaybank.torch.backend import TorchBackend
from replaybank.torch.inputs import MASK, Expected, conform, never_compiled
from replaybank.torch.items import ItemBuffer
from replaybank.torch.minibatches import minibatches
from replaybank.torch.replay import ReplayBuffer


class RolloutBuffer(RolloutFront[Tensor], torch.nn.Module):
    """Collects a rollout on a PyTorch device, as `replaybank.RolloutBuffer` does, with three more arguments.

    `add`, `cut` and `clear` never wait for the device, and can be compiled and captured in a CUDA graph. For that the
    buffer needs an `example` or a first step. A rollout can be trained on even if it was made under `inference_mode`.

    Args:
        episode_length: The shortest episode to make room for. The default has room for any steps, and so for all
            their `obs` and `next_obs`. A larger number saves memory, down to about one frame a step. If
            episodes are then shorter, an env's oldest steps are masked out of the rollout, with a warning.
        device: Where the data lies. The default is the device of the example or first write.
        compiled: As for `ReplayBuffer`. It covers `add`, `cut`, and the reads of `minibatches`.
    """

    _xp, _gae, _deal, _compiled = torch, staticmethod(gae), staticmethod(minibatches), None
    _config = property(lambda self: self._steps._config)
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
        compiled: bool | None = None,
    ) -> None:
        super().__init__()
        # Neither buffer draws. Without a seed, each would take one from the user's global generator.
        self._steps = ReplayBuffer(
            capacity_of(num_steps, num_envs),
            num_envs,
            frame_stack,
            stack_axis,
            episode_length=whole_number("episode_length", episode_length),
            example=example,
            seed=0,
            device=device,
            compiled=compiled,
        )
        self._compiled, row = compiled, None
        if example is not None:
            xp, value = self._value_field(example)
            lead = self._config.env_axis
            row = xp.zeros(lead, torch.bool), xp.zeros(lead + value.shape, value.dtype)
        self._rows = self._new_rows(row)
        # This misses compiled and replayed calls, so it only says when to wait for the true count.
        self._eager_adds = 0
        self.register_load_state_dict_post_hook(RolloutBuffer._recount)

    def _new_rows(self, example: Tree) -> ItemBuffer:
        """Make a buffer for the mask and the value of each `add`, since `_steps` stores nothing for a masked step."""
        capacity = self.num_steps + 1  # The item to spare shows that a compiled `add` was called too often.
        return ItemBuffer(capacity, example=example, seed=0, device=self.device, compiled=self._compiled)

    @property
    def device(self) -> torch.device | None:
        """Where the data lies. None until `device=`, an example or a first write has said."""
        return self._steps.device

    @property
    def nbytes(self) -> int:
        """The bytes held on the device. 0 until the layout is known."""
        return self._steps.nbytes + self._rows.nbytes

    def _is_known_full(self) -> bool:
        if is_dynamo_compiling() or (self._before_add is None and self._eager_adds < self.num_steps):
            return False
        self._recount()
        return self._eager_adds >= self.num_steps

    def _add(self, step: Step, mask: Any, value: Any, hint: str) -> None:
        lead = self._config.env_axis
        xp, field = self._value_field(step, len(lead), hint, self.num_envs)
        mask = None if mask is None else conform(xp, MASK, mask, lead)
        value = conform(xp, field, value, lead, hint)
        row = xp.constant(True, torch.bool).expand(lead) if mask is None else mask, value
        if is_dynamo_compiling():
            self._rows.add(row)
            self._steps.add(step, mask)
        else:
            self._add_wholly(step, mask, row)
        if mask is not None and (is_dynamo_compiling() or not mask.is_cpu or not mask.all()):
            self._cut_at_masked_flags(step, mask)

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
            self._rows = self._new_rows(None)
        elif len(self._rows) > rows:
            stored = len(self._steps) > 0 if next_ids is None else not next_ids.equal(store.next_ids)
            if not stored:
                self._rows._change(_drop_newest)
        self._before_add = None

    @never_compiled
    def _finish(self, next_value: Any, *options: Any) -> Rollout:
        if callable(next_value):  # The critic runs in the caller's mode, and the rollout is made outside it.
            next_value = torch.inference_mode(torch.is_inference_mode_enabled())(torch.no_grad()(next_value))
        with torch.inference_mode(False):
            return super()._finish(next_value, *options)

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
        self._uncopied = None
        super()._load_from_state_dict(*args)

    def _recount(self, *_: Any) -> None:
        self._eager_adds = self._row_count()

    def _value_field(self, step: Any, *axes: Any) -> tuple[TorchBackend, Expected]:
        """Return the backend, and the field of a value. Before the first write they follow from `step`."""
        if (store := self._steps._store) is None:
            format, device = self._steps._infer(step, *axes)
            xp = TorchBackend(device)
        else:
            format, xp = store.format, self._steps._xp
        return xp, Expected("value", format.inputs[format.at.reward[0]].shape, torch.float32, "column")

    def _layout(self) -> StepLayout:
        return self._steps._opened().format.layout

    def _fields(self) -> tuple[Any, Step]:
        return self._steps._expected, self._steps._opened().format.at

    def _asarray(self, path: str, value: Any) -> Tensor:
        return self._steps._xp.asarray(path, value)

    def _conform(self, *args: Any) -> Tensor:
        return conform(self._steps._xp, *args)

    def _size(self) -> int:
        return len(self._steps)

    def _held_rows(self) -> tuple[Tensor, Tensor]:
        return self._rows.contents()

    def _ids_at(self, ages: Tensor) -> Tensor:
        store = self._steps._opened()
        place = ring.at_ages(store, ages.reshape(len(ages), -1))
        ids = ring.ids_of(store, place).view(torch.int64).reshape(ages.shape)
        if not store.format.always_fits and (lost := int(((ages >= 0) & (ids == NULL)).sum())):
            warn(
                f"finish: {lost} steps are masked out, because their episodes were shorter than "
                f"episode_length={self._steps.episode_length} and left no room for them. Lower it: 1 always has room."
            )
        return ids

    def _read(self, ids: Tensor, numbers: tuple[int, ...], repeated: bool = False) -> list[Tensor]:
        words = ids.to(self.device).reshape(-1, 1).view(torch.int32)
        fields = self._steps._read(_read_fields, words, numbers, plainly=not repeated)
        return fields if ids.ndim == 1 else [field.unflatten(0, ids.shape) for field in fields]


def _read_fields(store: Store, ids: Tensor, numbers: tuple[int, ...]) -> list[Tensor]:
    known = [*range(store.format.field_count), reading.FIRST, reading.DONE]
    found = reading.read_fields(store, ring.locate(store, ids), [known[number] for number in numbers])
    return [found[known[number]] for number in numbers]


def _drop_newest(store: Store) -> None:
    store.head, store.size = store.xp.retreat(store.head, 1, store.format.slots), store.size - 1
