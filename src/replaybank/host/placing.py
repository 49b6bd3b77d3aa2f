"""From `folder=` and `shared=` to the engine of a new buffer."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from replaybank.core.arguments import flag
from replaybank.core.config import Config
from replaybank.core.records import Tree
from replaybank.host import forks  # noqa: F401  (It registers the handlers of a fork.)
from replaybank.host.engine import Engine
from replaybank.host.store.storage import Memory


class Loading(NamedTuple):
    """The `shared=` of a buffer that the caller will fill under `filling`. It also brings the storage its `lazy`."""

    shared: Any
    lazy: Any = None


def make_engine(kind: str, config: Config, example: Tree, seed: Any, folder: Any, shared: Any) -> Engine:
    is_loading = isinstance(shared, Loading)
    shared, lazy = shared if is_loading else Loading(shared)
    # The other kinds of storage are imported where they are used, to keep `import replaybank` quick.
    if flag("shared", shared):
        from replaybank.host.joining import shared_engine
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
        storage: Memory = SharedMemory.create(folder)
    elif folder is None:
        storage = Memory()
    else:
        from replaybank.host.store.folder import Folder

        storage = Folder(folder)
    storage.lazy = lazy
    return (shared_engine if shared else Engine)(kind, config, example, seed, storage)


@contextmanager
def filling(engine: Engine) -> Iterator[None]:
    """Wrap the filling of a new engine. Other processes can join a shared one once the block has ended."""
    try:
        yield
        if engine.storage.name is not None:
            from replaybank.host.joining import publish_loaded

            publish_loaded(engine)
    except BaseException:
        engine.storage.release()  # The traceback would keep the folder from a second try.
        raise
