"""JSON and JSON Lines files, with errors that name the file and the line."""

import json
from pathlib import Path
from typing import Any

from replaybank.datasets.errors import DamagedFile
from replaybank.datasets.files.opening import check_file


def parse_object(content: bytes | str, place: str) -> dict[str, Any]:
    """Parse one JSON object. `place` begins the message of an error."""
    try:
        loaded = json.loads(content)
    except (ValueError, RecursionError) as error:
        raise DamagedFile(f"{place} is not valid JSON ({error}).") from None
    if not isinstance(loaded, dict):
        raise ValueError(f"{place}: expected a JSON object, got a {type(loaded).__name__}.")
    return loaded


def read_object(path: Path, name: str) -> dict[str, Any]:
    """The object in a JSON file."""
    check_file(path, name)
    return parse_object(path.read_bytes(), repr(name))


def read_lines(path: Path, name: str) -> list[dict[str, Any]]:
    """The objects in a JSON Lines file. A file that is absent or empty has none."""
    if not path.exists() or not path.stat().st_size:
        return []
    check_file(path, name)
    try:
        lines = path.read_text("utf-8-sig").split("\n")
    except UnicodeDecodeError as error:
        raise ValueError(f"{name!r} is not UTF-8 ({error}). Save it in that encoding.") from None
    return [parse_object(line, f"{name!r}, line {n}") for n, line in enumerate(lines, 1) if line.strip()]
