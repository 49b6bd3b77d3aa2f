"""Ctrl-C at a chosen line of the library's Python code."""

import itertools
import linecache
import sys
from pathlib import Path

import replaybank as rb


def interrupted(call, at, folder="host"):
    """Raise KeyboardInterrupt before the `at`th line run in that folder, or folders. Return whether it got that far."""
    folders, lines = [folder] if isinstance(folder, str) else folder, itertools.count()
    package = tuple(str(Path(rb.__file__).parent / each) for each in folders)

    def trace(frame, event, _):
        file = frame.f_code.co_filename
        if not file.startswith(package):
            return None
        # Python handles no signal between the end of a `with` block and the release of its lock.
        fair = event == "line" and not linecache.getline(file, frame.f_lineno).lstrip().startswith("with ")
        if fair and next(lines) == at:
            raise KeyboardInterrupt
        return trace

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        call()
    except KeyboardInterrupt:
        return True
    finally:
        sys.settrace(before)
    return False
