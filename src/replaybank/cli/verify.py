"""`verify`: whether all of a source can be read back."""

from pathlib import Path
from typing import Any

from rich import filesize

from replaybank import checkpoint
from replaybank.checkpoint import shards
from replaybank.cli import sources, terminal
from replaybank.cli.reader_options import with_flags
from replaybank.cli.terminal import counted, say
from replaybank.datasets.errors import DamagedFile, NeedsOption


def verify(path: str, options: dict[str, Any]) -> dict[str, Any]:
    """Return the facts that `--json` prints. Damage is such a fact. Options that are wrong or lacking are an error."""
    try:
        return {"path": path, "ok": True, **_read_all(path, options)}
    except FileNotFoundError:
        raise
    except ValueError as error:
        if not _is_damage(error, path, options):
            raise
        return {"path": path, "ok": False, "error": with_flags(str(error))}


def _is_damage(error: ValueError, path: str, options: dict[str, Any]) -> bool:
    if isinstance(error.__cause__, NeedsOption):
        return False
    try:
        # If the source reads without the options, they are at fault.
        return not (options and verify(path, {})["ok"])
    except ValueError:  # It cannot be read without options, so that test says nothing.
        return isinstance(error.__cause__, DamagedFile)


def _read_all(path: str, options: dict[str, Any]) -> dict[str, Any]:
    if path and shards.is_sharded(root := Path(path).expanduser()):
        with shards.opened(root) as folders:
            return _checkpoints(folders) | {"shards": len(folders)}
    if folder := sources.checkpoint_folder(path):
        return _checkpoints([folder])
    dataset = sources.dataset(path, options)
    with terminal.progress("Verifying") as progress:
        steps = sum(len(piece["row"]) for piece in dataset._pieces(progress=progress))
    return {"format": dataset.format, "steps": steps, "bytes": dataset.nbytes}


def _checkpoints(folders: list[Path]) -> dict[str, Any]:
    with terminal.progress("Verifying") as progress:
        for folder in folders:
            checkpoint.verify(folder, progress=progress)
    summaries = [checkpoint.summary(folder) for folder in folders]
    steps, files, nbytes = (sum(summary[key] for summary in summaries) for key in ("size", "files", "bytes"))
    return {"format": "checkpoint", "steps": steps, "bytes": nbytes, "files": files}


def show(facts: dict[str, Any]) -> None:
    if not facts["ok"]:
        say(f"failed: {facts['error']}", "red", stderr=True)
        return
    held = f"{counted(facts['steps'], 'step')}, {filesize.decimal(facts['bytes'])}"
    if facts["format"] == "checkpoint":
        files = counted(facts["files"], "file")
        say(f"{facts['path']}: ok. The checksums of {files} match ({held}).", "green")
    else:
        say(f"{facts['path']}: ok. All of this {facts['format']} dataset can be read ({held}).", "green")
        say("A changed value shows only where the file has checksums of its own.", wrap=True)
