"""Minari's dataset ids. It lists a dataset only if the id equals the folder's place under its root."""

import os
import re
from contextlib import suppress
from pathlib import Path

from replaybank.core.errors import printable

_ID = re.compile(r"([-\w][-\w/]*[-\w]/)?[-\w]+-v\d+")
_NAMESPACE_FILE = "namespace_metadata.json"


def dataset_id(given: str | None, path: Path) -> str:
    """The id for a dataset at `path`, which is as the caller gave it."""
    if given is not None and not (isinstance(given, str) and _ID.fullmatch(given)):
        raise ValueError(f"dataset_id: expected a name such as 'cartpole/random-v0', got {given!r}.")
    place = _place(path)
    name = re.sub(r"[^-\w]", "_", path.expanduser().resolve().name)
    candidates = (given, place, path.as_posix(), name, f"{name}-v0")
    chosen = next(text for text in candidates if text and _ID.fullmatch(text))
    if place not in (None, chosen):
        raise ValueError(
            f"{printable(path)}: Minari would not list this dataset, as its id {chosen!r} is not its place under "
            f"{printable(_root())}. Write it to {printable(_root() / chosen)}."
        )
    return chosen


def mark_namespaces(dataset_id: str, path: Path) -> None:
    """Give the folders between Minari's root and the dataset the file that makes them namespaces."""
    if _place(path) == dataset_id:
        for namespace in Path(dataset_id).parents[:-1]:
            with suppress(FileExistsError), (_root() / namespace / _NAMESPACE_FILE).open("x") as file:
                file.write("{}")


def _root() -> Path:
    return Path(os.environ.get("MINARI_DATASETS_PATH") or "~/.minari/datasets").expanduser()


def _place(path: Path) -> str | None:
    """The path relative to Minari's root, with or without following links. None if it lies elsewhere."""
    for absolute in (os.path.abspath, os.path.realpath):
        folder, root = Path(absolute(path.expanduser())), Path(absolute(_root()))
        if root in folder.parents:
            return folder.relative_to(root).as_posix()
    return None
