"""A shard's folder: its buffer's checkpoint, and a ledger of what that checkpoint holds.

The ledger is a JSON object:

- `service`: the service's arguments, which a resumed service must repeat.
- `entries`: for the checkpoint, the id of each env's next step (`heads`), the shard's `notes` on its writers
  and ids, the time of the save in nanoseconds (`saved_at`), and the `service_id`. The list is empty before
  the first save. During a save it also has an entry for the new checkpoint, with the hash of the manifest
  that it `replaces`.
- `service_id`: a random name that all shards of one service share. If there is a checkpoint, its entry's counts.
- `saved_together`: each shard's `saved_at` at the last save of the whole service. Shards also save one by
  one, so a shard's checkpoint may be newer than this, but never older.

Release 0.1.0 wrote no `saved_at`, `service_id` or `saved_together`, and no ledger before the first save.
"""

import functools
import hashlib
import json
import os
import re
import time
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from replaybank.checkpoint import files, is_checkpoint
from replaybank.checkpoint.files import CheckpointError
from replaybank.checkpoint.manifest import encode_options
from replaybank.core.errors import printable, warn
from replaybank.core.folders import FolderInUse, FolderLock, create_like, names_in
from replaybank.distributed.settings import Settings
from replaybank.host.buffer import engine_of
from replaybank.host.loading import load

LEDGER = "ledger.json"
_RESTORE = (
    "Nothing was changed. Restore the service's whole folder from a copy, or name a new one. "
    "replaybank.load opens each shard-N/buffer that is whole."
)
_LOCK = "lock"
_LOCK_SECONDS = 3.0  # A killed shard's process can outlive the start of its successor by a moment.
_MAY_CHANGE = ("min_size", "compress")  # The options that a resumed service need not repeat.
_ANY_TIME = 1  # A `saved_at` that is earlier than all others.


@dataclass(frozen=True)
class FolderReport:
    """What a shard found in its folder.

    Attributes:
        missing: The folder or its ledger, if that is not there.
        saved_at: The time of the checkpoint, or 0 if there is none.
        save_unfinished: A save began and was killed.
    """

    folder: Path
    missing: Path | None
    has_lock: bool
    saved_at: int
    save_unfinished: bool
    service_id: str | None
    saved_together: list[int]


@dataclass(frozen=True)
class _Ledger:
    entries: list[dict[str, Any]] = field(default_factory=list)
    service_id: str | None = None
    saved_together: list[int] = field(default_factory=list)


class ShardFolder:
    """`root/shard-N`. Nothing is made or changed there before `open`, which holds it until `close`."""

    def __init__(self, root: Path, settings: Settings, shard: int) -> None:
        self.root, self._settings, self._shard = root, settings, shard
        self._folder = root / f"shard-{shard}"
        self._buffer, self._ledger = self._folder / "buffer", self._folder / LEDGER
        options = encode_options(settings.config)
        options = {key: value for key, value in options.items() if key not in _MAY_CHANGE}
        counts = {"writers": settings.writers, "shards": settings.shards}
        self._arguments = json.loads(json.dumps({"kind": settings.kind.__name__, **counts, **options}))
        self._lock: FolderLock | None = None

    def check_root(self) -> None:
        """Refuse a `root` that holds other files, or a service with other arguments."""
        if not self.root.exists():
            return
        if not self.root.is_dir():
            raise ValueError(f"folder: expected a folder or a new name, got the file {printable(self.root)}.")
        names = names_in(self.root)
        if others := [name for name in names if not re.fullmatch(r"shard-\d+", name)]:
            raise ValueError(
                f"folder: expected {printable(self.root)} to be empty or a service's own, got {others[0]!r} in it. "
                "Name a new folder."
            )
        # Any shard's ledger has the arguments. This shard has none if the saved service had fewer shards.
        ledgers = (self.root / name / LEDGER for name in names)
        if first := next((path for path in ledgers if path.exists()), None):
            self._read(first)

    def inspect(self) -> FolderReport:
        """Describe the folder. Refuse one that has lost its ledger or its checkpoint's manifest."""
        manifest, ledger = self._buffer / files.MANIFEST, self._read(self._ledger)
        entry = self._current_entry(ledger)
        missing = next((path for path in (self._folder, self._ledger) if not path.exists()), None)
        if missing and self._buffer.exists():
            raise CheckpointError(f"{missing} is missing. {_RESTORE}")
        if entry and not is_checkpoint(self._buffer):
            raise CheckpointError(f"{manifest} is missing. {_RESTORE}")
        if not entry and is_checkpoint(self._buffer):
            raise files.damaged(self._ledger, "it belongs to another checkpoint")
        if entry and _writers(entry) != list(self._settings.writers_of(self._shard)):
            raise CheckpointError(f"{self._folder} holds the checkpoint of another shard. {_RESTORE}")
        return FolderReport(
            self._folder,
            missing,
            has_lock=(self._folder / _LOCK).exists(),
            saved_at=entry["saved_at"] if entry else 0,
            save_unfinished=len(ledger.entries) > bool(entry),
            service_id=entry.get("service_id") if entry else ledger.service_id,
            saved_together=ledger.saved_together,
        )

    def open(self) -> None:
        """Make the folder if it is new, and lock it."""
        if self._lock is None:
            self._folder.mkdir(parents=True, exist_ok=True)
            try:
                self._lock = FolderLock(self._folder / _LOCK, timeout=_LOCK_SECONDS)
            except FolderInUse:
                raise ValueError(
                    f"folder: {printable(self.root)} is in use by another service. "
                    "Close that one, or name a new folder."
                ) from None

    def close(self) -> None:
        if self._lock is not None:
            self._lock.release()
            self._lock = None

    def load(self) -> tuple[Any, Any] | None:
        """Return the saved buffer and the notes that were saved with it, or None if there is no checkpoint."""
        self.inspect()
        if not (entry := self._current_entry(self._read(self._ledger))):
            return None
        # A writer that outlived the shard goes on with its episodes. The shard cuts those of all others.
        settings = self._settings
        buffer = load(self._buffer, example=settings.example, cut=False, compress=settings.config.compress)
        if entry["heads"] != engine_of(buffer).heads.tolist():
            raise files.damaged(self._ledger, "it belongs to another checkpoint")
        return buffer, entry["notes"]

    def mark_unsaved(self, service_id: str) -> None:
        """Write the ledger of a shard with no checkpoint, which tells its folder from one that lost its files."""
        if not is_checkpoint(self._buffer):
            self._write(replace(self._read(self._ledger), service_id=service_id))

    def save(
        self, buffer: Any, still: AbstractContextManager[Any], service_id: str | None, is_copy: bool
    ) -> int:
        """Replace the checkpoint, and return its `saved_at`. Wherever this is killed, the ledger has its entry.

        Args:
            buffer: It may go on changing during the save.
            still: Keeps the buffer from changing, and gives the notes of that moment. It is held only for the snapshot.
            service_id: The id of the service that saves.
            is_copy: A copy, unlike a running service's own folder, is whole only when every shard has a checkpoint.
        """
        old = self._read(self._ledger)
        current, replaces = self._current_entry(old), self._manifest_hash()
        # Later than the last save even if the shard has moved to a machine whose clock is behind.
        saved_at = max(time.time_ns(), current["saved_at"] + 1 if current else 0)
        together = [_ANY_TIME] * self._settings.shards if is_copy else old.saved_together

        # The entry is known only at the snapshot, and must be on the disk before the new manifest is. A save reports
        # progress before it writes that, and fails if the report raises. So no call has to wait for this fsync.
        @functools.cache
        def announce() -> None:
            pending = {**entry, "replaces": replaces}
            self._write(_Ledger([current, pending] if current else [pending], service_id, together))

        with still as notes:
            heads = engine_of(buffer).heads.tolist()
            entry = {"heads": heads, "notes": notes, "saved_at": saved_at, "service_id": service_id}
            saving = buffer.save(self._buffer, progress=lambda *_: announce(), background=True)
        saving.result()
        self._write(_Ledger([entry], service_id, together))
        return saved_at

    def record_joint_save(self, times: list[int]) -> None:
        """Note every shard's `saved_at`, once all have saved."""
        self._write(replace(self._read(self._ledger), saved_together=times))

    def _manifest_hash(self) -> str | None:
        if not is_checkpoint(self._buffer):
            return None
        return hashlib.sha256((self._buffer / files.MANIFEST).read_bytes()).hexdigest()

    def _current_entry(self, ledger: _Ledger) -> dict[str, Any] | None:
        """Return the entry of the last save that finished, if there was one."""
        entries = ledger.entries
        if entries and entries[-1].get("replaces", "") == self._manifest_hash():
            entries = entries[:-1]  # The manifest that this save was to replace is still there.
        return entries[-1] if entries else None

    def _read(self, path: Path) -> _Ledger:
        """Return a ledger, an empty one if there is no file. Refuse that of a service with other arguments."""
        try:
            document = json.loads(path.read_bytes())
            arguments = dict(document["service"])
            ledger = _Ledger(
                [_check_entry(entry) for entry in document["entries"]],
                str(document.get("service_id") or "") or None,
                [int(saved_at) for saved_at in document.get("saved_together", [])],
            )
        except FileNotFoundError:
            return _Ledger()
        except (ValueError, KeyError, TypeError) as error:
            raise files.damaged(path, f"it is no ledger ({error})") from None
        for key, value in self._arguments.items():
            if arguments.get(key) != value:
                raise ValueError(
                    f"folder: expected a service with {key}={value}, got one with {key}={arguments.get(key)} in "
                    f"{printable(self.root)}. Give the same arguments, or name a new folder."
                )
        return ledger

    def _write(self, ledger: _Ledger) -> None:
        draft = self._folder / "ledger.tmp"
        draft.unlink(missing_ok=True)  # A killed shard may have left it.
        with create_like(draft, self._ledger) as stream:
            stream.write(json.dumps({"service": self._arguments, **vars(ledger)}).encode())
            stream.flush()
            os.fsync(stream.fileno())
        os.replace(draft, self._ledger)
        files.sync_folder(self._folder)


def check_folder(root: Path, reports: list[FolderReport]) -> str | None:
    """Refuse a folder that lacks a part or mixes saves. Return the id of the service that saved it, if it has one.

    Shards may share no disk. So each inspects its own folder, and their reports are compared before any changes a file.
    """
    saved = [report for report in reports if report.saved_at]
    ids = {report.service_id for report in reports if report.service_id}
    if saved and len(ids) > 1:
        first = next(report for report in reports if report.service_id)
        other = next(report for report in reports if report.service_id not in (None, first.service_id))
        raise CheckpointError(f"{other.folder} was saved by another service than {first.folder}. {_RESTORE}")

    # Every shard makes its folder and ledger before any can save. Those of 0.1.0, which gave a service no
    # id, made only the folder and a lock file.
    ledgers_expected = any(report.service_id for report in saved)
    missing = [
        str(report.missing)
        for report in reports
        if saved and report.missing and (ledgers_expected or not report.has_lock)
    ]
    if missing:
        verb = "is" if len(missing) == 1 else "are"
        raise CheckpointError(
            f"{' and '.join(missing)} {verb} missing, though {saved[0].folder} holds a checkpoint. {_RESTORE}"
        )

    for witness in reports:
        for report, least in zip(reports, witness.saved_together, strict=False):
            if not report.saved_at:
                absent = report.missing or report.folder / "buffer" / files.MANIFEST
                raise CheckpointError(
                    f"{absent} is missing: the save to {root} did not finish, or was not copied whole. {_RESTORE}"
                )
            if report.saved_at < least:
                raise CheckpointError(
                    f"{report.folder} is from an earlier save than {witness.folder}. {_RESTORE}"
                )

    if empty := [r.folder.name for r in reports if not r.saved_at and (saved or r.save_unfinished)]:
        warn(
            f"{root} has no checkpoint of {' or '.join(empty)}, as happens when a service ends before a "
            "shard's first save is done. Such a shard starts empty. If its files were lost instead, stop and "
            "restore the folder from a copy.",
        )
    return min(ids) if saved and ids else None


def _writers(entry: dict[str, Any]) -> list[int]:
    return [writer for writer, *_ in entry["notes"]["streams"]]


def _check_entry(entry: Any) -> dict[str, Any]:
    """Return an entry with all its keys. A malformed one raises KeyError, TypeError or ValueError."""
    _writers(entry)
    return {**entry, "heads": list(entry["heads"]), "saved_at": int(entry.get("saved_at", _ANY_TIME))}
