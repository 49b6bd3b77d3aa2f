"""`inspect`: what a source holds."""

import math
from pathlib import Path
from typing import Any

import numpy as np
from rich import filesize

from replaybank import checkpoint
from replaybank.checkpoint import manifest
from replaybank.cli import saved_steps, sources, strips, terminal
from replaybank.cli.saved_steps import Episodes
from replaybank.cli.terminal import counted, say
from replaybank.core.steps import StepLayout
from replaybank.datasets import Dataset
from replaybank.datasets.trees import ArraySpec, flatten

_STATISTICS: dict[str, Any] = {
    "mean": np.mean,
    "std": np.std,
    "min": np.min,
    "median": np.median,
    "max": np.max,
}
_MOST_RETURN_ROWS = 8
_MOST_TASKS = 10


def describe(
    path: str, options: dict[str, Any], frames: bool = False
) -> tuple[dict[str, Any], Episodes | None]:
    """Return the facts that `--json` prints, and the episodes, with a dataset's `frames` if asked."""
    folder = sources.checkpoint_folder(path)
    if folder and not options:
        facts, episodes = _checkpoint(folder), saved_steps.episodes(folder)
    else:
        with sources.dataset(path, options) as dataset:
            with terminal.progress("Summing rewards"):
                returns = dataset.returns
            with terminal.progress("Decoding frames") as progress:
                shown = strips.first_episode(dataset, progress) if frames else {}
            partial = np.zeros(len(dataset), bool)
            facts = _dataset(dataset) | ({"format": "checkpoint"} if folder else {})
            episodes = Episodes(dataset.lengths, returns, dataset.terminated, partial, shown)
    return {"path": path, **facts, **_episodes(episodes)}, episodes


def _field(path: str, field: ArraySpec, steps: int) -> dict[str, Any]:
    return {
        "path": path,
        "dtype": field.dtype.name,
        "shape": list(field.shape),
        "bytes": steps * field.nbytes,
    }


def _dataset(dataset: Dataset) -> dict[str, Any]:
    return {
        "format": dataset.format,
        "steps": dataset.num_steps,
        "dropped": dataset.dropped,
        "bytes": dataset.nbytes,
        "fields": [_field(path, field, dataset.num_steps) for path, field in dataset.fields.items()],
        "metadata": dataset.metadata,
        "tasks": dataset.tasks,
    }


def _checkpoint(folder: Path) -> dict[str, Any]:
    summary = checkpoint.summary(folder)
    steps, layout = summary.pop("size"), manifest.read(folder).buffer.layout
    del summary["fields"]
    by_path = {field.path: ArraySpec(field.shape, field.dtype) for field in layout.fields} if layout else {}
    if isinstance(layout, StepLayout):
        # Named as in a dataset, which is how --omit takes them.
        by_path = flatten(layout.join(by_path.values())._replace(next_obs=None))
    fields = [_field(path, field, steps) for path, field in by_path.items()]
    nbytes = sum(field["bytes"] for field in fields)
    facts = {"format": "checkpoint", "steps": steps, "dropped": 0, "bytes": nbytes, "fields": fields}
    return facts | {"checkpoint": summary}


def whole(episodes: Episodes) -> np.ndarray:
    """Say which episodes count in the statistics: the whole ones, unless there are none."""
    return episodes.partial if episodes.partial.all() else ~episodes.partial


def _episodes(episodes: Episodes | None) -> dict[str, Any]:
    if episodes is None:
        return dict.fromkeys(["episodes", "terminated", "partial", "lengths", "returns"])

    def statistics(values: np.ndarray) -> dict[str, Any]:
        with np.errstate(all="ignore"):
            return {name: of(values[whole(episodes)], axis=0).tolist() for name, of in _STATISTICS.items()}

    return {
        "episodes": len(episodes.lengths),
        "terminated": None if episodes.terminated is None else int(episodes.terminated.sum()),
        "partial": int(episodes.partial.sum()),
        "lengths": statistics(episodes.lengths),
        "returns": None if episodes.returns is None else statistics(episodes.returns),
    }


def _number(value: float) -> str:
    if math.isfinite(value) and 1 <= abs(value) < 1e12:
        return f"{value:,.2f}".removesuffix(".00")
    return f"{value:.3g}"


def _settings(options: dict[str, Any]) -> str:
    defaults = {"num_envs": None, "min_size": 1, "frame_stack": 1, "stack_axis": 0, "episode_length": None}
    shown = {
        name: value for name, value in options.items() if name not in defaults or value != defaults[name]
    }
    sampler = dict(shown["sampler"])
    shown["sampler"] = f"{sampler.pop('type')}({', '.join(f'{k}={v}' for k, v in sampler.items())})"
    return ", ".join(f"{name}={value}" for name, value in shown.items())


def show(facts: dict[str, Any]) -> None:
    say(facts["path"], "bold")
    rows, saved = [("format", facts["format"])], facts.get("checkpoint")
    steps, size = f"{facts['steps']:,}", f"{filesize.decimal(facts['bytes'])} unpacked"
    if saved:
        rows.append(("buffer", f"{saved['kind']}({_settings(saved['options'])})"))
        steps += f" of {saved['written']:,} ever written"
        size += f", {filesize.decimal(saved['bytes'])} on disk"
    if facts["dropped"]:
        steps += f" ({counted(facts['dropped'], 'row')} dropped: audit says why)"
    rows.append(("items" if saved and saved["kind"] == "ItemBuffer" else "steps", steps))
    if facts["episodes"] is not None:
        notes = [] if facts["terminated"] is None else [f"{facts['terminated']:,} terminated"]
        notes += [f"{facts['partial']:,} partial"] * bool(facts["partial"])
        rows.append(("episodes", f"{facts['episodes']:,}" + f" ({', '.join(notes)})" * bool(notes)))
    terminal.table([*rows, ("size", size)])
    if facts["fields"]:
        say()
        fields = ((f["path"], f["dtype"], f["shape"], filesize.decimal(f["bytes"])) for f in facts["fields"])
        terminal.table([("field", "dtype", "shape", "size"), *fields], right=[3], header=True)
    if facts["episodes"] is not None:
        say()
        _show_statistics(facts)
    if tasks := list(facts.get("tasks", {}).items()):
        say()
        terminal.table([("task_index", "task"), *tasks[:_MOST_TASKS]], header=True)
        if len(tasks) > _MOST_TASKS:
            say(f"The first {_MOST_TASKS} of {len(tasks):,} tasks. --json gives all.", indent=2)


def _show_statistics(facts: dict[str, Any]) -> None:
    lines = {"length": list(facts["lengths"].values())}
    if facts["returns"]:
        returns = np.array(list(facts["returns"].values())).reshape(len(_STATISTICS), -1).T
        for number, values in enumerate(returns[:_MOST_RETURN_ROWS]):
            lines["return" if len(returns) == 1 else f"return[{number}]"] = values.tolist()
        if len(returns) > _MOST_RETURN_ROWS:
            say(f"The first {_MOST_RETURN_ROWS} of {len(returns)} returns. --json gives all.", indent=2)
    title = "whole episodes" if 0 < facts["partial"] < facts["episodes"] else "episodes"
    rows = ((name, *map(_number, values)) for name, values in lines.items())
    terminal.table([(title, *_STATISTICS), *rows], right=range(1, 6), header=True)
