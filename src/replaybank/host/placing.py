"""From `folder=` and `shared=` to the engine of a new buffer."""

from typing import Any, NamedTuple

from replaybank.core.arguments import flag
from replaybank.core.config import Config
from replaybank.core.records import Tree
from replaybank.host import forks  # noqa: F401  (It registers the handlers of a fork.)
from replaybank.host.engine import Engine
from replaybank.host.store.storage import Memory


class _Loading(NamedTuple):
    shared: bool
    lazy: Any


def make_engine(kind: str, config: Config, example: Tree, seed: Any, folder: Any, shared: Any) -> Engine:
    loading = shared if isinstance(shared, _Loading) else None
    is_shared = flag("shared", shared) if loading is None else loading.shared
    storage = _make_storage(config, example, folder, is_shared, loading is not None)
    storage.lazy = loading and loading.lazy
    if storage.name is None:
        return Engine(kind, config, example, seed, storage)
    from replaybank.host.joining import shared_engine

    return shared_engine(kind, config, example, seed, storage)


def _make_storage(config: Config, example: Tree, folder: Any, shared: bool, is_loading: bool) -> Memory:
    # The other kinds are imported where they are used, to keep `import replaybank` quick.
    if shared:
        from replaybank.host.sharing.memory import SharedMemory

        if example is None:
            raise ValueError(
                "example: expected one with shared=True, got None. Every process must know the shapes and dtypes "
                "before the first write."
            )
        if config.compress and not is_loading:
            raise ValueError(
                "compress: expected False with shared=True, as processes cannot write compressed frames together. "
                "from_dataset and load take both, and give a buffer that can only be read."
            )
        return SharedMemory.create(folder)
    if folder is None:
        return Memory()
    from replaybank.host.store.folder import Folder

    return Folder(folder)


def while_loading(shared: Any, lazy: Any = None) -> Any:
    """Return the `shared=` of a buffer that the caller will fill, and then give to `finish_loading`.

    It also carries `lazy` to the buffer's storage.
    """
    return _Loading(bool(shared), lazy) if flag("shared", shared) or lazy else False


def finish_loading(engine: Engine) -> None:
    if engine.storage.name is not None:
        from replaybank.host.joining import publish_loaded

        publish_loaded(engine)
