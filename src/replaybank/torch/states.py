"""The tensors of a `state_dict` or pickle, also of one that an earlier release or another `episode_length` made."""

import pickle
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from replaybank.device.store import room
from replaybank.device.store.format import NEXT_FRAME, OBS_FRAME, Format, Store
from replaybank.torch import storage
from replaybank.torch.backend import TorchBackend
from replaybank.torch.changes import Changes, Write, writes_of

VERSION = 2
"""Raise it when the names or contents of a store's tensors change, and convert the old.

In version 1 there was no `evicted`, and a buffer without `episode_length` had the room of `16 * frame_stack`.
"""


def check_version(version: Any) -> None:
    if version not in range(1, VERSION + 1):
        raise ValueError(f"expected a state of version 1 to {VERSION}, got {version}. Upgrade replaybank.")


def with_room(format: Format, episode_length: int | None) -> Format:
    config = replace(format.config, episode_length=episode_length)
    return storage.make_format(config, format.layout, format.episodic)


def saved_format(format: Format, episode_length: int | None) -> Format:
    """Return the format of a state's tensors, which may have less room for frames than `format`, but not more."""
    saved = with_room(format, episode_length)
    if format.depth and saved.frame_slots > format.frame_slots:
        raise ValueError(
            f"expected the state of a buffer with episode_length {format.episode_length} or more, got "
            f"{saved.episode_length}. Make this buffer with that episode_length, or with none."
        )
    return saved


def as_store(format: Format, version: int, tensors: dict[str, Any]) -> Store:
    """Check saved tensors, and return a store that is made of them."""
    outline = storage.outline(format)
    if version == 1 and isinstance(tensors.get("head"), Tensor):
        tensors = {**tensors, "evicted": torch.zeros_like(tensors["head"])}
    own = {name: checked_tensor(tensors, name, like) for name, like in storage.named_tensors(outline).items()}
    return storage.with_tensors(outline, TorchBackend(own["head"].device), own)


def checked_tensor(tensors: dict[str, Any], name: str, like: Tensor) -> Tensor:
    tensor = tensors.get(name)
    if not isinstance(tensor, Tensor) or (tensor.shape, tensor.dtype) != (like.shape, like.dtype):
        came = f"{tensor.dtype}{list(tensor.shape)}" if isinstance(tensor, Tensor) else "none"
        raise ValueError(f"expected {name} as {like.dtype}{list(like.shape)}, got {came}.")
    return tensor.detach()


def copies(store: Store, saved: Store) -> list[Write]:
    """List the writes that fill a store from one that has as much room or less."""
    writes: list[Write] = []
    if store.format.depth and store.format.frame_slots > saved.format.frame_slots:
        device = store.head.device
        sources = room.frame_sources(saved, store.format).to(device)
        # The saved tensors are the user's, so `unroll` gets copies of those that it changes.
        rows = tuple(own.clone() if i in (OBS_FRAME, NEXT_FRAME) else own for i, own in enumerate(saved.rows))
        saved = replace(saved, rows=rows, lapped=saved.lapped.clone(), frame_head=saved.frame_head.clone())
        Changes().make(None, writes_of, saved, room.unroll)
        pairs = zip(store.frames, saved.frames, strict=True)
        writes, saved.frames = [(_gather, own, old.to(device), sources) for own, old in pairs], ()
    targets = storage.named_tensors(store)
    tensors = storage.named_tensors(saved).items()
    return writes + [(Tensor.copy_, targets[name], tensor) for name, tensor in tensors if name in targets]


def _gather(target: Tensor, table: Tensor, index: Tensor) -> None:
    torch.index_select(table, 0, index, out=target)


class TrueOncePickled:
    """Tells `__setstate__` whether its state comes from a pickle. `copy` and `deepcopy` leave it as it is."""

    def __reduce__(self) -> tuple[Any, ...]:
        return bool, (True,)

    def __deepcopy__(self, memo: dict[int, Any]) -> "TrueOncePickled":
        return self


class Copied:
    """Pickles as a copy of its value as that is now. For another process, PyTorch would share tensors' memory."""

    def __init__(self, value: Any) -> None:
        self._pickle = pickle.dumps(value)

    def __reduce__(self) -> tuple[Any, ...]:
        return pickle.loads, (self._pickle,)
