"""A dataset's task texts and frame rate as JSON values, in which buffers and exports carry them."""

import math
from typing import Any


def as_metadata(tasks: dict[int, str], fps: float | None) -> dict[str, Any]:
    """The entries `tasks` and `fps`, for those that the dataset has."""
    entries = {"tasks": {str(index): text for index, text in tasks.items()}, "fps": fps}
    return {key: value for key, value in entries.items() if value}


def from_metadata(metadata: Any) -> tuple[dict[int, str], float | None]:
    """Undo `as_metadata`. Entries of another shape are a user's own, and are passed over."""
    tasks, fps = (metadata.get(key) if isinstance(metadata, dict) else None for key in ("tasks", "fps"))
    pairs = tasks.items() if isinstance(tasks, dict) else ()
    texts = {
        int(key): text for key, text in pairs if key.removeprefix("-").isdecimal() and isinstance(text, str)
    }
    return texts, fps if isinstance(fps, int | float) and 0 < fps < math.inf else None
