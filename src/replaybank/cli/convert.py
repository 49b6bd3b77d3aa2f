"""`convert`: any source into a checkpoint, Minari, D4RL or LeRobot."""

import os
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

import replaybank as rb
from replaybank import checkpoint, datasets
from replaybank.checkpoint import files, manifest
from replaybank.cli import sources, terminal
from replaybank.cli.reader_options import with_flags
from replaybank.cli.terminal import counted, say
from replaybank.core.folders import names_in
from replaybank.datasets import dealing
from replaybank.datasets.episodes import ends
from replaybank.datasets.export.output import refuse_existing

TARGETS = ("checkpoint", "minari", "d4rl", "lerobot")

_WRITERS: dict[str, Any] = {
    "minari": datasets.write_minari,
    "d4rl": datasets.write_d4rl,
    "lerobot": datasets.write_lerobot,
}


def default_target(output: str) -> str | None:
    """Return the format that a name implies, or None if it is that of a format that cannot be written."""
    suffix = Path(output).suffix.lower()
    if suffix in (".npz", ".npy", ".pkl", ".parquet", ".arrow", ".csv", ".json", ".pt", ".zip"):
        return None
    return "d4rl" if suffix in (".hdf5", ".h5") else "checkpoint"


def convert(
    path: str, output: str, to: str, options: dict[str, Any], shape: dict[str, Any], overwrite: bool
) -> dict[str, Any]:
    """Write the output, and return the facts that `--json` prints. `shape` holds the output's own options."""
    folder, target = sources.checkpoint_folder(path), Path(output).expanduser()
    _check_output(folder or Path(path).expanduser(), target, to, overwrite)
    facts: dict[str, Any] = {"path": path, "output": output, "to": to}
    if to == "checkpoint" and folder and not options and shape.keys() <= {"capacity"}:
        before, buffer = checkpoint.summary(folder)["size"], sources.load(folder, shape.get("capacity"))
        _save(buffer, target)
        return facts | {"steps": len(buffer), "episodes": None, "dropped": before - len(buffer), "notes": []}

    if folder and to == "checkpoint" and checkpoint.summary(folder)["kind"] != "ReplayBuffer" and not options:
        raise ValueError(f"{path}: only --capacity can be changed, as this is no ReplayBuffer's checkpoint.")
    with sources.dataset(path, options) as dataset:
        if to == "checkpoint":
            settings = (_inherited(folder) if folder else {}) | shape
            if folder and "capacity" not in shape and (envs := settings.get("num_envs")):
                # The saved capacity may be too small for whole episodes, once envs or episodes have changed.
                needed = dealing.deal(dataset.lengths, envs, settings["capacity"])[1]
                if not dealing.fits(needed, envs, settings["capacity"]):
                    settings["capacity"] = needed
            # from_dataset would leave out the extras if the capacity is larger than the dataset.
            settings["extras"] = options.get("extras", True)
            with terminal.progress("Reading") as progress:
                buffer = rb.ReplayBuffer.from_dataset(dataset, progress=progress, **settings)
            if folder and manifest.read(folder).buffer.prioritized:
                _carry_priorities(dataset, buffer, settings.get("num_envs") or 1, settings["capacity"])
            _save(buffer, target)
        else:
            with terminal.progress("Writing") as progress:
                _WRITERS[to](dataset, target, overwrite=overwrite, progress=progress, **shape)
        notes = []
        if folder and to != "checkpoint" and manifest.read(folder).buffer.prioritized:
            notes.append(f"Priorities were not carried over, as {to} has no place for them.")
        if (excluded := dataset._catalog.table_set.excluded) is not None and excluded.any():
            rest = "stay excluded" if to == "checkpoint" else "were written like any step"
            notes.append(f"Episodes whose steps are all excluded were left out. Other excluded steps {rest}.")
        if doubt := ends.doubt(dataset._index):
            notes.append(
                with_flags(f"Its episodes' ends are in doubt, so a critic's read is refused. {doubt}")
            )
        if kinds := [finding.kind for finding in dataset.report(deep=False) if finding.suspicious]:
            notes.append(f"The flags look suspicious ({', '.join(kinds)}): see `replaybank audit`.")
    counts = {"steps": dataset.num_steps, "episodes": dataset.num_episodes, "dropped": dataset.dropped}
    return facts | counts | {"notes": notes}


def _carry_priorities(dataset: datasets.Dataset, buffer: Any, envs: int, capacity: int) -> None:
    """Give each step of a buffer that was filled from a checkpoint's `dataset` its priority and exclusion there."""
    saved, excluded = dataset._source.buffer, dataset._catalog.table_set.excluded
    assert excluded is not None
    # Ids are listed env after env, and each env got its episodes in order.
    owners = np.repeat(dealing.deal(dataset.lengths, envs, capacity)[0], dataset.lengths)
    rows = np.flatnonzero(dataset._index.keep)[np.argsort(owners, kind="stable")]
    buffer.update_priorities(buffer.ids(), saved.priorities(saved.ids()[rows]))
    buffer.exclude(buffer.ids(), mask=excluded[rows])


def _check_output(source: Path, target: Path, to: str, overwrite: bool) -> None:
    """Refuse, before any long work, an output that would replace what it may not."""
    one, other = source.resolve(), target.resolve()
    if one == other or one in other.parents or other in one.parents:
        raise ValueError(
            f"{target}: expected an output apart from the source, {source}. Choose another path."
        )
    if (blocker := next(parent for parent in other.parents if parent.exists())).is_file():
        raise ValueError(f"{target}: cannot be made, as {blocker} is a file.")
    if to != "d4rl" and target.is_dir() and not names_in(target):
        return
    refuse_existing(target, overwrite)
    if to == "checkpoint" and os.path.lexists(target) and not (target.is_dir() and sources.has_saves(target)):
        raise ValueError(f"{target}: is not a checkpoint, so it is not replaced. Choose another path.")


def _inherited(folder: Path) -> dict[str, Any]:
    """Return the options of the saved buffer."""
    saved = manifest.read(folder).buffer
    # Each env's share of the capacity is rounded up, so a buffer may hold more steps than its capacity.
    return saved.arguments | {"capacity": max(saved.config.capacity, saved.size)}


def _save(buffer: Any, target: Path) -> None:
    is_new = not target.exists()
    try:
        with terminal.progress("Saving") as progress:
            buffer.save(target, progress=progress)
    except BaseException:
        # A failed save deletes the data that it wrote, but not the new folder and its lock file.
        with suppress(OSError):
            if is_new and set(os.listdir(target)) <= {files.LOCK}:
                (target / files.LOCK).unlink(missing_ok=True)
                target.rmdir()
        raise


def show(facts: dict[str, Any]) -> None:
    episodes = "" if facts["episodes"] is None else f" in {counted(facts['episodes'], 'episode')}"
    say(f"Wrote {counted(facts['steps'], 'step')}{episodes} to {facts['output']} ({facts['to']}).", "green")
    if facts["dropped"]:
        say(f"Left out {counted(facts['dropped'], 'row')} of the source.")
    for note in facts["notes"]:
        say(note, "yellow", wrap=True)
