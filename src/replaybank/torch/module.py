"""A buffer as an `nn.Module`: where its tensors lie, its `state_dict`, and its pickle."""

import json
import os
from collections.abc import Callable
from dataclasses import replace
from typing import Any, ClassVar, Self

import torch
from torch import Tensor

from replaybank.checkpoint import manifest, structure
from replaybank.core.config import Config, Configured
from replaybank.core.errors import NotEnoughData
from replaybank.core.hints import Seed
from replaybank.core.layout import Layout
from replaybank.core.leaves import array_type
from replaybank.core.records import Tree
from replaybank.core.seeds import process_rank, state_for_rank
from replaybank.device.samplers import make_sampler
from replaybank.device.store.format import Format, Store
from replaybank.torch import storage
from replaybank.torch.dtypes import described
from replaybank.torch.eager_cpu import NumpyView
from replaybank.torch.inputs import Expected
from replaybank.torch.random import as_count, first_count

STATE_VERSION = 1
"""Of `state_dict` and pickles. Raise it when the names or contents of a store's tensors change, and convert the old."""

_ABOUT = "about"  # The key of the version and the layout, as JSON text in a uint8 tensor.
_COUNTER = "random_counter"


class BufferModule(Configured, torch.nn.Module):
    """Holds a store, which exists once an example or a first write has fixed the layout."""

    _kind: ClassVar[str]
    _store: Store | None
    _has_seed = False  # The user gave one, so a process that gets a copy of the buffer repeats its draws.
    # What a checkpoint or a dataset brought, and the next save keeps. See `checkpoint.manifest.Description`.
    _metadata: dict[str, Any] = {}  # noqa: RUF012  (It is replaced, and never changed.)
    _doubt: str | None = None
    # With the store come these:
    _expected: tuple[Expected, ...]
    _counter: Tensor
    _view: NumpyView | None = None
    _process: int  # The id of the process that made the store, or was told of its fork.

    def __init__(self, config: Config, example: Tree, seed: "Seed | torch.Generator", device: Any) -> None:
        torch.nn.Module.__init__(self)
        make_sampler(config)  # An unknown sampler is refused now, and not at the first write.
        self._config, self._store, self._first_count = config, None, first_count(seed)
        self._has_seed = seed is not None
        self._device = None if device is None else torch.empty(0, device=device).device
        self._env_axis = config.env_axis  # `torch.compile` cannot trace the first use of a cached property.
        if example is not None:
            self._adopt(self._allocate(example, 0, ""))

    def _layout_of(self, tree: Tree, axes: int, hint: str, first_axis: int | None) -> Layout:
        raise NotImplementedError

    def _format_of(self, layout: Layout) -> Format:
        return storage.make_format(self._config, layout, self._kind != "ItemBuffer")

    @torch.compiler.disable
    def _allocate(self, tree: Tree, axes: int, hint: str, first_axis: int | None = None) -> Store:
        """Make an empty store for an example, or for a write with `axes` leading axes."""
        tree, device = described("step" if self._kind == "ReplayBuffer" else "item", tree)
        format = self._format_of(self._layout_of(tree, axes, hint, first_axis))
        with torch.inference_mode(False):
            return storage.allocate(format, self._device or device or torch.empty(0).device)

    @torch.compiler.disable
    def _adopt(self, store: Store, count: int | None = None) -> None:
        self._store, self._device, self._process = store, store.head.device, os.getpid()
        self._expected = tuple(map(Expected.of, store.format.inputs))
        with torch.inference_mode(False):
            counter = store.xp.full((), self._first_count if count is None else count, torch.int64)
        self._counter = storage.pin_address(counter)
        self._view = NumpyView(store, counter) if NumpyView.suits(store) else None

    def _numpy_view(self) -> NumpyView | None:
        """Return the store as NumPy arrays, if this call is to use them."""
        if torch.compiler.is_compiling() or (view := self._view) is None:
            return None
        if not view.is_current():
            self._view = view = NumpyView(self._opened(), self._counter)
        return view

    def _opened(self) -> Store:
        if self._store is None:
            raise NotEnoughData(
                f"Nothing has been added to this {self._kind} yet. Give it example= to read it while it is empty."
            )
        return self._store

    def _random_count(self) -> int:
        return self._first_count if self._store is None or self._counter.is_meta else int(self._counter)

    @property
    def device(self) -> torch.device | None:
        """Where the data lies. None until `device=`, an example or a first write has said."""
        return self._device

    @property
    def nbytes(self) -> int:
        """The bytes held on the device. 0 until the layout is known."""
        return 0 if self._store is None else storage.count_bytes(self._store)

    def reseed(self, seed: "Seed | torch.Generator") -> None:
        """Draw from now on as a new buffer with this `seed` would, also in compiled and captured calls."""
        self._set_count(first_count(seed))
        self._has_seed = seed is not None

    def _set_count(self, state: int) -> None:
        self._first_count = as_count(state)
        if self._store is not None:
            self._counter.fill_(self._first_count)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """`to`, `cuda`, `half` and the like end here. Only what they do to a tensor's device is followed."""
        before = torch.empty(0, dtype=torch.uint8, device=self._device or "cpu")
        device = fn(before).device
        if device != before.device and self._store is None:
            self._device = device
        elif device != before.device:
            with torch.inference_mode(False):
                self._adopt(storage.moved(self._opened(), device), self._random_count())
        return super()._apply(fn, recurse)

    def _about(self, format: Format | None) -> dict[str, Any]:
        """Return all that gives the tensors of a state their meaning."""
        config = self._config
        if format is not None and format.depth:
            config = replace(config, episode_length=format.episode_length)
        options = manifest.encode_options(config)
        del options["min_size"]
        about = {"version": STATE_VERSION, "kind": self._kind, **options, "fields": None, "layout": None}
        if format is not None:
            about["fields"] = [f"{f.path}: {array_type(f.dtype, f.shape)}" for f in format.layout.fields]
            about["layout"] = structure.encode_tree(structure.example_of(format.layout))
        return json.loads(json.dumps(about))

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        store = self._store
        carried = {"rank": process_rank(), "metadata": self._metadata, "doubt": self._doubt}
        text = json.dumps(self._about(None if store is None else store.format) | carried).encode()
        state = {_ABOUT: torch.frombuffer(bytearray(text), dtype=torch.uint8).clone()}
        if store is None:
            state[_COUNTER] = torch.tensor(self._first_count, device="cpu")
        else:
            state |= {_COUNTER: self._counter, **storage.named_tensors(store)}
        destination.update({prefix + name: tensor.detach() for name, tensor in state.items()})

    def _load_from_state_dict(
        self,
        state_dict: Any,
        prefix: str,
        local_metadata: Any,
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        saved = {
            key.removeprefix(prefix): value for key, value in state_dict.items() if key.startswith(prefix)
        }
        if _ABOUT not in saved:
            missing_keys.append(prefix + _ABOUT)
        else:
            try:
                with torch.inference_mode(False):
                    names = self._load_state(saved)
            except ValueError as error:
                error_msgs.append(f"{prefix.removesuffix('.') or self._kind}: {error}")
                return
            state_dict = {key: value for key, value in state_dict.items() if key[len(prefix) :] not in names}
        super()._load_from_state_dict(
            state_dict, prefix, local_metadata, strict, missing_keys, unexpected_keys, error_msgs
        )

    def _load_state(self, saved: dict[str, Any]) -> set[str]:
        """Take over a state, or refuse it with nothing changed. Return the keys that were used."""
        store, format = self._store, self._format_for_state(saved[_ABOUT])
        wanted = {} if format is None else storage.named_tensors(storage.outline(format))
        for name, like in {**wanted, _COUNTER: torch.empty((), dtype=torch.int64)}.items():
            tensor = saved.get(name)
            if not isinstance(tensor, Tensor) or (tensor.shape, tensor.dtype) != (like.shape, like.dtype):
                came = f"{tensor.dtype}{list(tensor.shape)}" if isinstance(tensor, Tensor) else "none"
                raise ValueError(f"expected {name} as {like.dtype}{list(like.shape)}, got {came}.")
        if store is None and format is not None:
            self._adopt(store := storage.allocate(format, self._device or saved[_COUNTER].device))
        if store is not None:
            # The state of a buffer without a layout is that of an empty one.
            source = (
                saved
                if wanted
                else storage.named_tensors(storage.allocate(store.format, self._counter.device))
            )
            for name, tensor in storage.named_tensors(store).items():
                tensor.copy_(source[name])
        about = json.loads(bytes(saved[_ABOUT].tolist()))
        self._metadata, self._doubt = about.get("metadata", {}), about.get("doubt")
        if not saved[_COUNTER].is_meta:
            self._set_count(state_for_rank(int(saved[_COUNTER]) % 2**64, about.get("rank", 0)))
        return {_ABOUT, _COUNTER, *wanted}

    def _format_for_state(self, encoded: Any) -> Format | None:
        """Check what a state says about itself. Return the format of its tensors, or None if it has none."""
        try:
            about = json.loads(bytes(encoded.tolist()))
            version, example = about["version"], structure.decode_tree(about["layout"])
        except (AttributeError, KeyError, TypeError, ValueError):
            raise ValueError(f"expected {_ABOUT} as a replaybank buffer's state_dict has it.") from None
        _check_version(version)
        format = None
        if example is not None and about.get("kind") == self._kind:
            format = (
                self._store.format if self._store else self._format_of(self._layout_of(example, 0, "", None))
            )
        # Fields are compared by name, so that a NamedTuple of the user's matches its stand-in in a loaded buffer.
        skipped = ("layout",) if self._store else ("layout", "fields")
        for name, own in self._about(format).items():
            if name not in skipped and about.get(name) != own:
                raise ValueError(
                    f"expected the state of a buffer with {name} {own}, got {about.get(name)}. Make the buffer as "
                    "the saved one was made, or use save and load, which can change the capacity."
                )
        return format

    def __getstate__(self) -> dict[str, Any]:
        state = {
            name: value
            for name, value in super().__getstate__().items()
            if name not in ("_expected", "_view", "_process")
        }
        if (store := self._store) is not None:
            state["_store"] = STATE_VERSION, store.format.layout, storage.named_tensors(store)
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__({**state, "_store": None})
        if state["_store"] is not None:
            version, layout, tensors = state["_store"]
            _check_version(version)
            with torch.inference_mode(False):
                # A tensor that was copied or unpickled under `inference_mode` could not be written to outside it.
                tensors = {name: own.clone() if own.is_inference() else own for name, own in tensors.items()}
            store = storage.from_tensors(self._format_of(layout), tensors["head"].device, tensors.__getitem__)
            self._adopt(store, None if self._counter.is_meta else int(self._counter))


def _check_version(version: Any) -> None:
    if version != STATE_VERSION:
        raise ValueError(f"expected a state of version {STATE_VERSION}, got {version}. Upgrade replaybank.")
