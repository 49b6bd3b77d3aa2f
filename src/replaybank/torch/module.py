"""A buffer as an `nn.Module`: where its tensors lie, its `state_dict`, and its pickle."""

import json
import os
import weakref
from collections.abc import Callable
from dataclasses import replace
from multiprocessing.reduction import ForkingPickler
from typing import Any, ClassVar, NoReturn, Self

import torch
from torch import Tensor

from replaybank.checkpoint import manifest, structure
from replaybank.core.arguments import flag
from replaybank.core.config import Config, Configured
from replaybank.core.errors import NotEnoughData
from replaybank.core.hints import Seed
from replaybank.core.layout import Layout
from replaybank.core.leaves import array_type
from replaybank.core.memory import TooLarge
from replaybank.core.records import Tree
from replaybank.core.seeds import process_rank, state_for_child, state_for_rank
from replaybank.core.steps import infer_layout
from replaybank.device.samplers import make_sampler
from replaybank.device.store import writing
from replaybank.device.store.format import Format, Store
from replaybank.device.store.room import fitted_at_most
from replaybank.torch import states, storage
from replaybank.torch.backend import TorchBackend
from replaybank.torch.calling import Caller
from replaybank.torch.changes import Changes, Write
from replaybank.torch.dtypes import described
from replaybank.torch.inputs import Expected
from replaybank.torch.random import as_count, first_count

_ABOUT = "about"  # The key of the version and the layout, as JSON text in a uint8 tensor.
_COUNTER = "random_counter"
_BUFFERS: "weakref.WeakSet[BufferModule]" = weakref.WeakSet()


class BufferModule(Configured, torch.nn.Module):
    """Holds a store, which exists once an example or a first write has fixed the layout."""

    _kind: ClassVar[str]
    _held: Store | None  # Read it as `_store`.
    _changes: Changes
    _has_seed = False  # The user gave one, so a process that gets a copy of the buffer repeats its draws.
    _is_inherited = False  # This process was forked from the one that has the original.
    _compiled: bool | None = None
    _children = 0  # How many processes this one has handed the buffer to.
    # What a checkpoint or a dataset brought, and the next save keeps. See `checkpoint.manifest.Description`.
    _metadata: dict[str, Any] = {}  # noqa: RUF012  (It is replaced, and never changed.)
    _doubt: str | None = None
    # `_adopt` sets these together with the store:
    _expected: tuple[Expected, ...]
    _counter: Tensor
    _caller: Caller

    def __init__(
        self,
        config: Config,
        example: Tree,
        seed: "Seed | torch.Generator",
        device: Any,
        compiled: bool | None,
    ) -> None:
        torch.nn.Module.__init__(self)
        make_sampler(config)  # An unknown sampler is refused now, and not at the first write.
        self._config, self._first_count = config, first_count(seed)
        self._held, self._changes = None, Changes()
        self._has_seed = seed is not None
        self._compiled = None if compiled is None else flag("compiled", compiled)
        _BUFFERS.add(self)
        self._device = None if device is None else torch.empty(0, device=device).device
        self._env_axis = config.env_axis  # `torch.compile` cannot trace the first use of a cached property.
        if example is not None:
            self._adopt(self._allocate(example))

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        ForkingPickler.register(cls, _for_another_process)

    @property
    def _store(self) -> Store | None:
        if self._changes.unfinished:
            self._changes.finish()
        return self._held

    def _format_of(self, layout: Layout) -> Format:
        return storage.make_format(self._config, layout, self._kind != "ItemBuffer")

    def _infer(self, tree: Tree, *axes: Any) -> tuple[Format, torch.device]:
        """Return the format and the device that an example or a first write gives. `axes` go to `infer_layout`."""
        tree, device = described("step" if self._kind == "ReplayBuffer" else "item", tree)
        format = self._format_of(infer_layout(self._kind, self._config, tree, *axes))
        return format, self._device or device or torch.empty(0).device

    @torch.compiler.disable
    def _allocate(self, tree: Tree, *axes: Any) -> Store:
        return storage.allocate(*self._infer(tree, *axes))

    @torch.compiler.disable
    def _adopt(self, store: Store, count: int | None = None) -> None:
        with torch.inference_mode(False):
            counter = store.xp.full((), self._first_count if count is None else as_count(count), torch.int64)
        # The CUDA graphs of `torch.compile` may then write to these in place, as to registered buffers. They are not
        # registered: `half()` would cast them, and `DistributedDataParallel` would give every rank those of rank 0.
        for tensor in counter, *storage.named_tensors(store).values():
            torch._dynamo.mark_static_address(tensor, guard=False)
        vars(self).update(  # In one step, which Ctrl-C cannot split.
            _held=store,
            _device=store.head.device,
            _expected=tuple(map(Expected.of, store.format.inputs)),
            _counter=counter,
            _caller=Caller(store, counter, self._changes, self._compiled),
        )

    def _opened(self) -> Store:
        if (store := self._store) is None:
            raise NotEnoughData(
                f"Nothing has been added to this {self._kind} yet. Give it example= to read it while it is empty."
            )
        return store

    @property
    def _xp(self) -> TorchBackend:
        return self._opened().xp  # type: ignore[return-value]

    def _random_count(self) -> int:
        """Return the random counter as the unsigned state that checkpoints and `core.seeds` take."""
        is_unused = self._store is None or self._counter.is_meta
        return (self._first_count if is_unused else int(self._counter)) % 2**64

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

    def share_memory(self) -> NoReturn:
        """Refused: processes that shared the tensors would read steps that are half written."""
        raise TypeError(
            "share_memory: a PyTorch buffer has no lock for processes, so another process gets a copy of it. For one "
            "buffer that processes share, use replaybank.ReplayBuffer(..., shared=True). To share the rest of a "
            "module, call share_memory() on its networks."
        )

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """`to`, `cuda`, `half` and the like end here. Only what they do to a tensor's device is followed."""
        before = torch.empty(1, dtype=torch.uint8, device=self._device or "cpu")
        after = fn(before)
        if after.is_cpu and after.is_shared():
            self.share_memory()
        device = after.device
        if device != before.device and self._store is None:
            self._device = device
        elif device != before.device:
            self._adopt(storage.moved(self._opened(), device), self._random_count())
        return super()._apply(fn, recurse)

    def _about(self, format: Format | None) -> dict[str, Any]:
        """Return the version, options and layout that a state needs beside its tensors."""
        config = self._config
        if format is not None and format.depth:
            config = replace(config, episode_length=format.episode_length)
        options = manifest.encode_options(config)
        del options["min_size"]
        about = {"version": states.VERSION, "kind": self._kind, **options, "fields": None, "layout": None}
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

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *others: Any) -> None:
        _, _, missing_keys, _, error_msgs = others
        saved = {key[len(prefix) :]: value for key, value in state_dict.items() if key.startswith(prefix)}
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
        super()._load_from_state_dict(state_dict, prefix, *others)

    def _load_state(self, saved: dict[str, Any]) -> set[str]:
        """Take over a state, or refuse it with nothing changed. Return the keys that were used."""
        about, format = self._read_about(saved[_ABOUT])
        counter = states.checked_tensor(saved, _COUNTER, torch.empty((), dtype=torch.int64))
        store, used, writes = self._store, {_ABOUT, _COUNTER}, []
        if format is not None:
            source = states.as_store(
                states.saved_format(format, about.get("episode_length")), about["version"], saved
            )
            used |= storage.named_tensors(source).keys()
            if store is None:
                self._adopt(store := storage.allocate(format, self._device or counter.device))
            writes = states.copies(store, source)
        elif store is not None:  # The state of a buffer without a layout is that of an empty one.
            writes = states.copies(store, storage.allocate(store.format, self._counter.device))
        carried = {"_metadata": about.get("metadata", {}), "_doubt": about.get("doubt")}
        if not counter.is_meta:
            carried["_first_count"] = as_count(state_for_rank(int(counter) % 2**64, about.get("rank", 0)))
            if store is not None:
                writes.append((Tensor.fill_, self._counter, carried["_first_count"]))
        pause = self._pause() if about["version"] > 1 else []
        self._changes.make(None, list, [*writes, (vars(self).update, carried), *pause])
        return used

    def _pause(self) -> list[Write]:
        """List the write that, as `load` does, keeps the rows added from now on out of the restored episodes."""
        pauses = self._kind == "SequenceBuffer" and self._store is not None
        return [(self._changes.plan_last, self._store, writing.pause)] if pauses else []

    def _read_about(self, encoded: Any) -> tuple[dict[str, Any], Format | None]:
        """Check what a state says about itself. Also return this buffer's format for its layout, if it has one."""
        try:
            about = json.loads(bytes(encoded.tolist()))
            version, example = about["version"], structure.decode_tree(about["layout"])
        except (AttributeError, KeyError, TypeError, ValueError):
            raise ValueError(f"expected {_ABOUT} as a replaybank buffer's state_dict has it.") from None
        states.check_version(version)
        format = None
        if example is not None and about.get("kind") == self._kind:
            format = self._store.format if self._store else self._infer(example)[0]
        # Fields are compared by name, so that a NamedTuple of the user's matches its stand-in in a loaded buffer.
        skipped = ["version", "episode_length", "layout"] + ["fields"] * (self._store is None)
        for name, own in self._about(format).items():
            if name not in skipped and about.get(name) != own:
                raise ValueError(
                    f"expected the state of a buffer with {name} {own}, got {about.get(name)}. Make the buffer as "
                    "the saved one was made, or use save and load, which can change the capacity."
                )
        return about, format

    def __getstate__(self) -> dict[str, Any]:
        store = self._store
        remade = ("_held", "_changes", "_expected", "_caller", "_is_inherited")
        state = {name: value for name, value in super().__getstate__().items() if name not in remade}
        state["_store"] = store and (states.VERSION, store.format.layout, storage.named_tensors(store))
        return state | {"_rank": process_rank(), "_pickled": states.TrueOncePickled()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        passing = ("_store", "_rank", "_child", "_pickled")
        rest = {name: value for name, value in state.items() if name not in passing}
        super().__setstate__({**rest, "_held": None, "_changes": Changes()})
        if state["_store"] is not None:
            store = self._unpickled(*state["_store"])
            self._adopt(store, None if self._counter.is_meta else int(self._counter))
        if state.get("_pickled") is True:
            self._changes.make(None, self._pause)
        if "_child" in state:
            self._draw_apart(state["_child"])
        else:
            self._set_count(state_for_rank(self._random_count(), state.get("_rank", 0)))
        _BUFFERS.add(self)

    def _draw_apart(self, child: int) -> None:
        """In the `child`th process to get this buffer, take random numbers of its own, unless it has a seed."""
        if not self._has_seed:
            self._set_count(state_for_child(self._random_count(), child))

    @torch.inference_mode(False)
    def _unpickled(self, version: int, layout: Layout, tensors: dict[str, Tensor]) -> Store:
        states.check_version(version)
        # A tensor that was copied or unpickled under `inference_mode` could not be written to outside it.
        tensors = {name: own.clone() if own.is_inference() else own for name, own in tensors.items()}
        format = self._format_of(layout)
        if version > 1 or not format.depth or self._config.episode_length is not None:
            return states.as_store(format, version, tensors)
        saved = states.as_store(states.with_room(format, fitted_at_most(format)), version, tensors)
        try:
            store = storage.allocate(format, saved.head.device)
        except TooLarge:  # It keeps the room that it had, and `episode_length` shows that.
            self._config = saved.format.config
            return saved
        self._changes.make(None, states.copies, store, saved)
        return store


def _for_another_process(buffer: BufferModule) -> tuple[Any, ...]:
    # A queue pickles on a thread of its own, while the sender may go on writing.
    with buffer._changes.lock:
        buffer._children += 1
        state = buffer.__getstate__() | {"_child": buffer._children}
        state |= {name: states.Copied(state[name]) for name in ("_store", "_counter") if name in state}
    return object.__new__, (type(buffer),), state


def _before_fork() -> None:
    for buffer in list(_BUFFERS):
        buffer._children += 1


def _after_fork() -> None:
    for buffer in list(_BUFFERS):
        buffer._changes.reset_lock()
        buffer._is_inherited = True
        if buffer._held is None or buffer._counter.is_cpu:  # A forked process cannot use its parent's GPU.
            buffer._draw_apart(buffer._children)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_child=_after_fork)
