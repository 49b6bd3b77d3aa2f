"""What becomes of a buffer in a forked process."""

import os
import threading

from replaybank.core.seeds import state_for_child
from replaybank.host.engine import ENGINES, Engine
from replaybank.host.store.fork_guard import ForkGuard


def generator_for_child(engine: Engine) -> int:
    """Return the generator's state for the next child process. It follows from the parent's, so that runs repeat."""
    return state_for_child(engine.generator.state, engine.children)


def _before_fork() -> None:
    for engine in list(ENGINES):
        engine.children += 1


def _after_fork() -> None:
    for engine in list(ENGINES):
        store = engine.store
        engine.lock.reset()
        for number in store.row_format.compressed if store else ():
            engine.opened().logs[number].lock.reset()
        if engine.storage.name is not None or not engine.has_seed:
            engine.generator.state = generator_for_child(engine)
        if engine.storage.name is not None:
            continue
        engine.save_turn = threading.Lock()
        if store is not None:  # A background save stays with the parent.
            store.saving[0], store.save_guard = False, None
        if not engine.storage.on_disk:
            engine.is_copy, engine.pickled_by = True, None
            continue
        engine.lock = guard = ForkGuard(store)
        engine.check_not_torn = guard.check
        if store is not None:
            store.read_only = (
                "A forked process may read its parent's memory-mapped buffer, but not change it, unless it was made "
                "with shared=True."
            )


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_child=_after_fork)
