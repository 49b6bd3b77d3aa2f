"""Deciding whether a service's folder is whole, from what each shard found in its part of it.

Shards may run on machines that share no disk. So each inspects its own folder, and the process that makes
the service compares their reports, before any shard has changed a file.
"""

from pathlib import Path

from replaybank.checkpoint.files import CheckpointError
from replaybank.core.errors import warn
from replaybank.distributed.shard_folder import RESTORE, FolderReport


def check_folder(root: Path, reports: list[FolderReport]) -> str | None:
    """Refuse a folder that lacks a part or mixes saves. Return the id of the service that saved it, if it has one."""
    saved = [report for report in reports if report.saved_at]
    ids = {report.service_id for report in reports if report.service_id}
    if saved and len(ids) > 1:
        first = next(report for report in reports if report.service_id)
        other = next(report for report in reports if report.service_id not in (None, first.service_id))
        raise CheckpointError(f"{other.folder} was saved by another service than {first.folder}. {RESTORE}")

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
            f"{' and '.join(missing)} {verb} missing, though {saved[0].folder} holds a checkpoint. {RESTORE}"
        )

    for witness in reports:
        for report, least in zip(reports, witness.saved_together, strict=False):
            if not report.saved_at:
                raise CheckpointError(
                    f"{report.missing or report.manifest} is missing: the save to {root} did not finish, or "
                    f"was not copied whole. {RESTORE}"
                )
            if report.saved_at < least:
                raise CheckpointError(
                    f"{report.folder} is from an earlier save than {witness.folder}. {RESTORE}"
                )

    if empty := [r.folder.name for r in reports if not r.saved_at and (saved or r.save_unfinished)]:
        warn(
            f"{root} has no checkpoint of {' or '.join(empty)}, as happens when a service ends before a "
            "shard's first save is done. Such a shard starts empty. If its files were lost instead, stop and "
            "restore the folder from a copy.",
        )
    return min(ids) if saved and ids else None
