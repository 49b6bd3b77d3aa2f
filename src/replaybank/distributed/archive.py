"""A shard's folder: its buffer's checkpoint, and a ledger of the writes which that holds."""

import hashlib
import json
import os
import re
from pathlib import Path
from typing import Any

from replaybank.checkpoint import files, is_checkpoint
from replaybank.checkpoint.manifest import encode_options
from replaybank.core.folders import FolderInUse, FolderLock, names_in
from replaybank.distributed.blueprint import Blueprint
from replaybank.host.checkpoint import load
from replaybank.host.sharing import Part

LEDGER = "ledger.json"
_LOCK_SECONDS = 3.0  # A killed shard's process can outlive the start of its successor by a moment.


class Archive:
    """Holds `root/shard-N` for one shard until `close`. A `root` with other files is refused, unless `ours`."""

    def __init__(self, root: Path, plan: Blueprint, shard: int, ours: bool = False) -> None:
        self._plan, self._folder = plan, root / f"shard-{shard}"
        self._buffer = self._folder / "buffer"
        options = {key: value for key, value in encode_options(plan.config).items() if key != "min_size"}
        service = {"kind": plan.kind.__name__, "writers": plan.writers, "shards": plan.shards, **options}
        self._service = json.loads(json.dumps(service))

        if root.exists() and not ours:
            if not root.is_dir():
                raise ValueError(f"folder: expected a folder or a new name, got the file {root}.")
            if others := [name for name in names_in(root) if not re.fullmatch(r"shard-\d+", name)]:
                raise ValueError(
                    f"folder: expected {root} to be empty or a service's own, got {others[0]!r} in it. "
                    "Name a new folder."
                )
        if (first := root / "shard-0" / LEDGER).exists():
            self._read(first)  # Before anything is made, as this shard may be one too many.
        self._folder.mkdir(parents=True, exist_ok=True)
        try:
            self._lock = FolderLock(self._folder / "lock", timeout=_LOCK_SECONDS)
        except FolderInUse:
            raise ValueError(
                f"folder: {root} is in use by another service. Close that one, or name a new folder."
            ) from None

    def close(self) -> None:
        self._lock.release()

    def _read(self, path: Path) -> list[Any]:
        try:
            ledger = json.loads(path.read_bytes())
            service, entries = dict(ledger["service"]), list(ledger["entries"])
        except (ValueError, KeyError, TypeError) as error:
            raise files.damaged(path, f"it is no ledger ({error})") from None
        for key, value in self._service.items():
            if service.get(key) != value:
                raise ValueError(
                    f"folder: expected a service with {key}={value}, got one with {key}={service.get(key)} in "
                    f"{path.parents[1]}. Give the same arguments, or name a new folder."
                )
        return entries

    def _fingerprint(self) -> str | None:
        if not is_checkpoint(self._buffer):
            return None
        return hashlib.sha256((self._buffer / files.MANIFEST).read_bytes()).hexdigest()

    def _standing(self) -> list[Any]:
        """Return the ledger's entry for the checkpoint that is on the disk, if it has one."""
        entries = self._read(self._folder / LEDGER)
        if entries and entries[-1].get("replaces", "") == self._fingerprint():
            entries.pop()  # Its save never finished.
        return entries[-1:]

    def load(self) -> tuple[Any, Any] | None:
        """Return the saved buffer and the notes that were saved with it, or None if there is no checkpoint."""
        if not is_checkpoint(self._buffer):
            return None
        entries = self._standing()
        buffer = load(self._buffer, example=self._plan.example)
        if not entries or entries[0]["heads"] != Part(buffer).heads.tolist():
            raise files.damaged(self._folder / LEDGER, "it belongs to another checkpoint")
        return buffer, entries[0]["notes"]

    def save(self, buffer: Any, notes: Any) -> None:
        """Replace the checkpoint. Wherever this is interrupted, the ledger has an entry that fits it."""
        entry = {"heads": Part(buffer).heads.tolist(), "notes": notes}
        standing = self._standing() if (self._folder / LEDGER).exists() else []
        self._write([*standing, {**entry, "replaces": self._fingerprint()}])
        buffer.save(self._buffer)
        self._write([entry])

    def _write(self, entries: list[Any]) -> None:
        draft = self._folder / "ledger.tmp"
        with open(draft, "w", encoding="utf-8") as stream:
            json.dump({"service": self._service, "entries": entries}, stream)
            stream.flush()
            os.fsync(stream.fileno())
        os.replace(draft, self._folder / LEDGER)
        files.sync_folder(self._folder)
