"""Several checkpoints that are saved as one.

A save is a folder of ordinary checkpoints, `shard-0`, `shard-1` and so on. A small file beside it, the
pointer, names the current save, and replacing that file switches all shards at once.
"""

import json
import math
import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

from replaybank.checkpoint import files
from replaybank.checkpoint.files import CheckpointError, damaged, left_alone
from replaybank.core.folders import copy_access

POINTER = "replaybank-shards.json"
FORMAT = "replaybank shards"
VERSION = 2

_SAVE_NAME = re.compile(r"save-[0-9a-f]{16}")
_SHARD_NAME = re.compile(r"shard-[0-9]+")
_MOST_SHARDS = 1 << 20
_MOST_POINTER_BYTES = 1024


class Arrangement(NamedTuple):
    """How the shards lay in the state that was saved.

    Attributes:
        shape: The state's leading axes. Shards are numbered along them in C order.
        devices: How many devices the first axis was split over. Version 1 did not record it, and gives 1.
    """

    shape: tuple[int, ...]
    devices: int


def is_sharded(path: Any) -> bool:
    """Whether `path` holds shards. They may still be damaged."""
    return os.path.lexists(files.as_folder(path) / POINTER)


def folders(path: Any) -> list[Path]:
    """Return each shard's checkpoint, in order. The next save moves them."""
    return _read(files.as_folder(path))[0]


def arrangement(path: Any) -> Arrangement:
    """Return how the shards of `folders` make up a state."""
    return _read(files.as_folder(path))[1]


def _read(root: Path) -> tuple[list[Path], Arrangement]:
    pointer = root / POINTER
    files.require_folder(root)
    if not is_sharded(root):
        hint = " It is one buffer's: use load." if os.path.lexists(root / files.MANIFEST) else ""
        raise CheckpointError(f"{root} is not a sharded checkpoint: expected a folder with {POINTER}.{hint}")
    document = files.read_document(pointer, FORMAT, VERSION, _MOST_POINTER_BYTES)
    match document:
        case {"save": str(name), "shards": int(count)} if (
            _SAVE_NAME.fullmatch(name) and 0 < count <= _MOST_SHARDS
        ):
            found = [root / name / f"shard-{number}" for number in range(count)]
        case _:
            raise damaged(pointer, "it does not name a save and its number of shards")
    for folder in (root / name, *found):
        if not os.path.lexists(folder):
            raise CheckpointError(f"{folder} is missing. Copy a checkpoint's folder whole.")
        if folder.is_symlink() or not folder.is_dir():
            raise CheckpointError(files.not_plain(folder, "a folder"))
    if (root / name / f"shard-{count}").exists():
        raise damaged(pointer, f"it counts {count} shards, and there are more")
    shape, devices = document.get("shape", [count]), document.get("devices", 1)
    whole = isinstance(shape, list) and shape and all(type(n) is int and n > 0 for n in [*shape, devices])
    if not whole or math.prod(shape) != count or shape[0] % devices:
        raise damaged(pointer, f"its shape and devices do not fit its {count} shards")
    return found, Arrangement(tuple(shape), devices)


@contextmanager
def opened(path: Any) -> Iterator[list[Path]]:
    """Give `folders`. No save changes them until the block ends."""
    with files.locked(path, saving=False) as root:
        yield folders(root)


def save(
    path: Any, count: int, save_shard: Callable[[int, Path], None], arranged: Arrangement | None = None
) -> None:
    """Call `save_shard(number, folder)` for each shard. If anything raises, `path` holds what it held before."""
    root, arranged = files.as_folder(path), arranged or Arrangement((count,), 1)
    if os.path.lexists(root / files.MANIFEST):
        raise CheckpointError(f"{root} is one buffer's checkpoint. Save shards to another path.")
    with files.locked(root, saving=True):
        try:
            old = folders(root) if is_sharded(root) else []
        except CheckpointError as error:
            raise left_alone(error) from None
        _delete_old_saves(root)
        new = root / f"save-{os.urandom(8).hex()}"
        try:
            new.mkdir(0o700 if old else 0o777)  # Private until its files have the last save's access.
            for number in range(count):
                (folder := new / f"shard-{number}").mkdir()
                if number < len(old):
                    _link_old_files(old[number], folder)
                save_shard(number, folder)
                if old:
                    _copy_shard_access(folder, old[min(number, len(old) - 1)], root / POINTER)
            if old:
                copy_access(new, old[0].parent)
            files.sync_folder(new)
            document = {"format": FORMAT, "version": VERSION, "save": new.name, "shards": count}
            document |= arranged._asdict()
            files.commit(root, json.dumps(document).encode() + b"\n", POINTER)
        except BaseException:
            _delete_old_saves(root)
            raise
        if files.is_synced(root):
            _delete_old_saves(root)


def _link_old_files(old: Path, new: Path) -> None:
    """Hard-link the last save's files into `new`, so that only changes are written. No save edits a file."""
    # The manifest is linked last. If a link fails, as on FAT, `new` has none, and the shard is written whole.
    with suppress(OSError):
        if names := files.own_files(old):
            for name in [*names, files.MANIFEST]:
                os.link(old / name, new / name)


def _copy_shard_access(new: Path, old: Path, pointer: Path) -> None:
    """Make a new shard, and the files in it that are no links to old ones, as private as an old shard."""
    for path in new.iterdir():
        if path.stat().st_nlink == 1:
            copy_access(path, old / files.MANIFEST, pointer)
    copy_access(new, old)


def _delete_old_saves(root: Path) -> None:
    """Delete every save but the one that the pointer on the disk names. Other people's files stay."""
    with suppress(OSError, CheckpointError):
        current = folders(root)[0].parent if is_sharded(root) else None
        files.delete_unlisted(root, ())
        for stale in _subfolders(root, _SAVE_NAME):
            if stale != current:
                for shard in _subfolders(stale, _SHARD_NAME):
                    files.delete_unlisted(shard, ())
                    for name in (files.MANIFEST, files.LOCK):
                        (shard / name).unlink(missing_ok=True)
                    with suppress(OSError):
                        shard.rmdir()
                with suppress(OSError):
                    stale.rmdir()


def _subfolders(folder: Path, name: re.Pattern[str]) -> list[Path]:
    return [
        path
        for path in folder.iterdir()
        if name.fullmatch(path.name) and path.is_dir() and not path.is_symlink()
    ]
