"""Making an engine shared, and joining it from another process: by name, or through `multiprocessing`."""

import pickle
import weakref
from importlib import import_module
from multiprocessing.reduction import DupFd, ForkingPickler
from typing import Any, cast

from replaybank.checkpoint import manifest, structure
from replaybank.core.config import Config
from replaybank.core.records import Tree
from replaybank.core.steps import infer_layout
from replaybank.host import forks, pickles
from replaybank.host.engine import Engine
from replaybank.host.saving.guard import SaveGuard
from replaybank.host.sharing.lock import SharedLock
from replaybank.host.sharing.memory import SharedMemory

_READ_ONLY = (
    "A buffer with both shared=True and compress= can only be read, and have its priorities updated. "
    "Leave out one of the two, or write to a copy.deepcopy of it. load keeps the saved buffer's compression unless "
    "it is given compress=False."
)

# Engines of one process over the same memory have one lock, so that a thread cannot wait for itself.
_LOCKS: "weakref.WeakValueDictionary[str, SharedLock]" = weakref.WeakValueDictionary()


def _memory(engine: Engine) -> SharedMemory:
    return cast(SharedMemory, engine.opened().storage)


def shared_engine(kind: str, config: Config, example: Tree, seed: Any, memory: Any) -> Engine:
    """Make an engine whose store and sampler lie in `memory`, a new or a joined `SharedMemory`."""
    engine = Engine(kind, config, example, seed, memory)
    try:
        store = engine.opened()
        engine.lock = lock = _LOCKS.setdefault(memory.name, SharedLock(store, engine.sampler))
        engine.save_turn = lock.save_turn
        store.save_guard = SaveGuard(store, lock.save_turn)
        # The metadata lies at the file's end, where a buffer that is being loaded still appends its compressed frames.
        if not (memory.is_new and config.compress):
            engine.metadata.share(memory, lock)
        if memory.is_new:
            _describe(engine, {})
    except BaseException:
        memory.release()  # The traceback would keep the folder from a second try.
        raise
    return engine


def publish_loaded(engine: Engine) -> None:
    """Let other processes join a shared engine that has been filled. If it is compressed, it takes no more writes."""
    store = engine.opened()
    logs = {str(number): store.logs[number].publish() for number in store.row_format.compressed}
    lazy = None
    if store.storage.lazy is not None:
        state = pickle.dumps(store.storage.lazy.to_state())
        lazy = _memory(engine).append(state), len(state)
    _describe(engine, logs, lazy)
    engine.metadata.share(_memory(engine), engine.lock)
    engine.metadata.update()  # Writes it after the new description.
    if engine.config.compress:
        store.read_only = _READ_ONLY


def _release() -> str:
    return import_module("replaybank").__version__


def _describe(engine: Engine, logs: dict[str, Any], lazy: tuple[int, int] | None = None) -> None:
    store = engine.opened()
    _memory(engine).describe(
        {
            "release": _release(),
            "kind": engine.kind,
            "options": manifest.encode_options(engine.config),
            "layout": structure.encode_tree(structure.example_of(store.layout)),
            "logs": logs,
            "lazy": lazy,
            "doubt": engine.doubt,
        }
    )


def _joined(memory: SharedMemory, config: Config, example: Tree, seed: Any) -> Engine:
    description = memory.description()
    if description["lazy"] is not None:  # Only this user can open the memory, so its pickle can be trusted.
        memory.lazy = pickles.lazy_frames(pickle.loads(memory.read(*description["lazy"])))
    engine = shared_engine(description["kind"], config, example, seed, memory)
    store, engine.doubt = engine.opened(), description["doubt"]
    for number, place in description["logs"].items():
        store.logs[int(number)].use_published(*place)
    if config.compress:
        store.read_only = _READ_ONLY
    return engine


def around(kind: type, engine: Engine) -> Any:
    """Return a buffer of a class, with a joined engine."""
    buffer: Any = object.__new__(kind)
    vars(buffer).update(_config=engine.config, _engine=engine)
    pass_by_reference(kind)
    return buffer


def attach(name: Any, example: Tree, seed: Any) -> Engine:
    memory = SharedMemory.find(name)
    description = memory.description()
    if description["release"] != _release():
        raise ValueError(
            f"name: expected a buffer of this release of replaybank, {_release()}, got one of "
            f"{description['release']}. Run all processes in one environment."
        )
    kind, config = description["kind"], manifest.decode_options(description["options"])
    layout = infer_layout(kind, config, structure.decode_tree(description["layout"]))
    return _joined(memory, *manifest.in_types_of(example, kind, config, layout), seed)


def pass_by_reference(kind: type) -> None:
    """Make `multiprocessing`, unlike `pickle`, hand over the shared buffers of a class and not copies."""
    ForkingPickler.register(kind, _reduce)


def _reduce(buffer: Any) -> Any:
    state = dict(vars(buffer))
    engine = state.pop("_engine")
    if not isinstance(engine.storage, SharedMemory):
        return buffer.__reduce_ex__(4)
    del state["_config"]
    engine.metadata.publish()
    engine.children += 1
    form = pickles.blueprint(engine.config, engine.store.layout) | {
        "generator": forks.generator_for_child(engine)
    }
    # The open file goes along, so the buffer lives on even if the sender drops it before the receiver has started.
    return _rebuild, (type(buffer), DupFd(engine.storage.descriptor), engine.storage.name, form, state)


def _rebuild(kind: type, file: Any, name: str, form: dict[str, Any], state: dict[str, Any]) -> Any:
    engine = _joined(SharedMemory(file.detach(), name), *pickles.from_blueprint(form), seed=None)
    engine.generator.state = form["generator"]
    buffer = around(kind, engine)
    vars(buffer).update(state)
    return buffer
