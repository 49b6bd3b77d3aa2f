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
from replaybank.datasets import dealing
from replaybank.datasets.export.output import check_folder, refuse_existing

TARGETS = ("checkpoint", "minari", "d4rl", "lerobot")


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

    saved = manifest.read(folder).buffer if folder else None
    if saved and saved.kind != "ReplayBuffer" and to == "checkpoint" and not options:
        raise ValueError(f"{path}: only --capacity can be changed, as this is no ReplayBuffer's checkpoint.")
    dataset, notes = sources.dataset(path, options), []
    if to == "checkpoint":
        # from_dataset would leave out the extras if the capacity is larger than the dataset.
        _save(_buffer(dataset, saved, shape | {"extras": options.get("extras", True)}), target)
    else:
        with terminal.progress("Writing") as progress:
            getattr(datasets, f"write_{to}")(dataset, target, overwrite=overwrite, progress=progress, **shape)
        if saved and saved.prioritized:
            notes.append(f"Priorities were not carried over, as {to} has no place for them.")
    if (excluded := dataset._catalog.table_set.excluded) is not None and excluded.any():
        rest = "stay excluded" if to == "checkpoint" else "were written like any step"
        notes.append(f"Episodes whose steps are all excluded were left out. Other excluded steps {rest}.")
    if doubt := dataset._index.doubt:
        notes.append(with_flags(f"Its episodes' ends are in doubt, so a critic's read is refused. {doubt}"))
    if kinds := [finding.kind for finding in dataset.report(deep=False) if finding.suspicious]:
        notes.append(f"The flags look suspicious ({', '.join(kinds)}): see `replaybank audit`.")
    counts = {"steps": dataset.num_steps, "episodes": dataset.num_episodes, "dropped": dataset.dropped}
    return facts | counts | {"notes": notes}


def _buffer(dataset: datasets.Dataset, saved: Any, given: dict[str, Any]) -> Any:
    """Fill a buffer with the `given` options. It inherits the others, and the priorities, from a `saved` buffer."""
    # Each env's share of the capacity is rounded up, so a buffer may hold more steps than its capacity.
    inherited = saved.arguments | {"capacity": max(saved.config.capacity, saved.size)} if saved else {}
    settings = inherited | given
    envs = settings.get("num_envs") or 1
    if saved and "capacity" not in given:
        # The saved capacity may be too small for whole episodes, once envs or episodes have changed.
        settings["capacity"] = dealing.deal(dataset.lengths, envs, settings["capacity"])[1]
    with terminal.progress("Reading") as progress:
        buffer = rb.ReplayBuffer.from_dataset(dataset, progress=progress, **settings)
    if (excluded := dataset._catalog.table_set.excluded) is not None:
        # Ids are listed env after env, and each env got its episodes in order.
        owners = np.repeat(dealing.deal(dataset.lengths, envs, settings["capacity"])[0], dataset.lengths)
        rows = np.flatnonzero(dataset._index.keep)[np.argsort(owners, kind="stable")]
        source = dataset._source.buffer
        buffer.update_priorities(buffer.ids(), source.priorities(source.ids()[rows]))
        buffer.exclude(buffer.ids(), mask=excluded[rows])
    return buffer


def _check_output(source: Path, target: Path, to: str, overwrite: bool) -> None:
    """Refuse, before any long work, an output that would replace what it may not."""
    one, other = source.resolve(), target.resolve()
    if one == other or one in other.parents or other in one.parents:
        raise ValueError(f"{target}: expected an output apart from the source, {source}. Choose another.")
    if (blocker := next(parent for parent in other.parents if parent.exists())).is_file():
        raise ValueError(f"{target}: cannot be made, as {blocker} is a file.")
    if to == "d4rl":
        refuse_existing(target, overwrite)
    else:  # An export checks the kind of folder itself.
        check_folder(target, overwrite, "checkpoint", to != "checkpoint" or sources.has_saves(target))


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
