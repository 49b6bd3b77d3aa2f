"""Refusing a save from inside the `progress` function of a save of the same buffer.

The outer save waits for its `progress` function, and the inner save would wait for the outer one. Only the thread that
is in that function is refused: a save from any other thread waits its turn.
"""

import os
import threading

from replaybank.core.arguments import Progress, check_progress
from replaybank.host.engine import Engine

_reporting: set[tuple[int, int, object]] = set()
"""A `_caller` for each call of a `progress` function that is under way."""


def _caller(engine: Engine) -> tuple[int, int, object]:
    # The turn stands for the buffer, since `attach` gives a shared buffer more engines with the same one.
    return os.getpid(), threading.get_ident(), engine.save_turn


def checked_progress(engine: Engine, progress: Progress | None) -> Progress | None:
    """Refuse a save that a `progress` function makes of its own buffer. Return the function for this save to call."""
    check_progress(progress)
    if _caller(engine) in _reporting:
        raise RuntimeError(
            "save: called from the progress function of a save of the same buffer, so each save would wait for the "
            "other. Save again after the first save has ended."
        )
    if progress is None:
        return None

    def report(done: int, total: int) -> None:
        caller = _caller(engine)
        try:
            _reporting.add(caller)
            progress(done, total)
        finally:
            _reporting.discard(caller)

    return report
