"""`inspect`: what a source holds."""

import math
from pathlib import Path
from typing import Any

import numpy as np
from rich import filesize

from replaybank import checkpoint
from replaybank.checkpoint import manifest
from replaybank.cli import previews, ranges, sources, terminal
from replaybank.cli.saved_steps import EpisodeFacts, SavedSteps
from replaybank.cli.terminal import counted, say
from replaybank.core.steps import StepLayout
from replaybank.datasets import Dataset, labels
from replaybank.datasets.trees import flatten

_STATISTICS = ("mean", "std", "min", "median", "max")
_MOST_RETURN_ROWS = 8
_MOST_TASKS = 10

Description = tuple[dict[str, Any], EpisodeFacts | None]


def describe(path: str, options: dict[str, Any], plot: bool = False) -> Description:
    """Return the facts that `--json` prints, and the episodes. For a `plot`, those have frames and traces."""
    folder = sources.checkpoint_folder(path)
    if folder and not options:
        facts, episodes = _checkpoint(folder)
    else:
        facts, episodes = _dataset(sources.dataset(path, options), plot)
    facts["format"] = "checkpoint" if folder else facts["format"]
    return {"path": path, **facts, **_episodes(episodes)}, episodes


def _field(path: str, field: Any, steps: int, extremes: dict[str, Any] | None) -> dict[str, Any]:
    about = {
        "path": path,
        "dtype": field.dtype.name,
        "shape": list(field.shape),
        "bytes": steps * field.nbytes,
    }
    return about | (extremes or {"min": None, "max": None, "sampled": False})


def _dataset(dataset: Dataset, plot: bool) -> Description:
    steps, has_rewards = dataset.num_steps, dataset._catalog.has_rewards
    with terminal.progress("Reading") as progress:
        found = ranges.of_dataset(dataset, progress)
        returns = dataset.returns if has_rewards else np.zeros(len(dataset))
        strips = previews.strips(dataset) if plot else {}
        # Returns that are all 0 say nothing, also where an export has stored the zeros.
        traces = previews.traces(dataset) if plot and not returns.any() else {}
    facts = {
        "format": dataset.format,
        "steps": steps,
        "dropped": dataset.dropped,
        "bytes": dataset.nbytes,
        "fps": dataset.fps,
        "has_rewards": has_rewards,
        "fields": [_field(path, field, steps, found.get(path)) for path, field in dataset.fields.items()],
        "metadata": dataset.metadata,
        "tasks": dataset.tasks,
    }
    each = dataset.episode_numbers, dataset.lengths, returns, dataset.terminated, np.zeros(len(dataset), bool)
    return facts, EpisodeFacts(*each, strips, traces, dataset.fps)


def _checkpoint(folder: Path) -> Description:
    summary, saved = checkpoint.summary(folder), SavedSteps(folder)
    steps, layout = summary.pop("size"), manifest.read(folder).buffer.layout
    del summary["fields"]
    stored = {field.path: field for field in layout.fields} if layout else {}
    if isinstance(layout, StepLayout):
        # Named as in a dataset, which is how --omit takes them.
        paths = flatten(layout.join(stored)._replace(next_obs=None))
        stored = {path: stored[own] for path, own in paths.items()}
    fields = [_field(path, field, steps, saved.ranges.get(field.path)) for path, field in stored.items()]
    nbytes = sum(field["bytes"] for field in fields)
    facts = {"format": "checkpoint", "steps": steps, "dropped": 0, "bytes": nbytes, "fields": fields}
    tasks, fps = labels.from_metadata(summary["metadata"])
    return facts | {"fps": fps, "tasks": tasks, "checkpoint": summary}, saved.episodes()


def _episodes(episodes: EpisodeFacts | None) -> dict[str, Any]:
    if episodes is None:
        return dict.fromkeys(["episodes", "terminated", "partial", "lengths", "returns"])

    def statistics(values: np.ndarray) -> dict[str, Any]:
        values = values[episodes.counted]
        with np.errstate(all="ignore"):
            return {name: getattr(np, name)(values, axis=0).tolist() for name in _STATISTICS}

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
    shown = {name: value for name, value in options.items() if (name, value) not in defaults.items()}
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
    if fps := facts["fps"]:
        rows.append(("frame rate", f"{fps:g} fps ({_number(facts['steps'] / fps / 60)} minutes in all)"))
    if not facts.get("has_rewards", True):
        rows.append(("rewards", "none stored"))
    terminal.table([*rows, ("size", size)])
    if facts["fields"]:
        say()
        _show_fields(facts["fields"])
    if facts["episodes"] is not None:
        say()
        _show_statistics(facts)
    if tasks := list(facts["tasks"].items()):
        say()
        terminal.table([("task_index", "task"), *tasks[:_MOST_TASKS]], header=True)
        if len(tasks) > _MOST_TASKS:
            say(f"The first {_MOST_TASKS} of {len(tasks):,} tasks. --json gives all.", indent=2)
    if "plot" in facts:
        say()
        say(f"Plot: {facts['plot']}")


def _show_fields(fields: list[dict[str, Any]]) -> None:
    rows = [("field", "dtype", "shape", "size", "min", "max", "")]
    for field in fields:
        low, high = ("" if field[name] is None else _number(field[name]) for name in ("min", "max"))
        size, note = filesize.decimal(field["bytes"]), "in a sample" * field["sampled"]
        rows.append((field["path"], field["dtype"], field["shape"], size, low, high, note))
    terminal.table(rows, right=[3, 4, 5], header=True)


def _show_statistics(facts: dict[str, Any]) -> None:
    lines = {"length": list(facts["lengths"].values())}
    if facts["returns"] and facts.get("has_rewards", True):
        returns = np.array(list(facts["returns"].values())).reshape(len(_STATISTICS), -1).T
        for number, values in enumerate(returns[:_MOST_RETURN_ROWS]):
            lines["return" if len(returns) == 1 else f"return[{number}]"] = values.tolist()
        if len(returns) > _MOST_RETURN_ROWS:
            say(f"The first {_MOST_RETURN_ROWS} of {len(returns)} returns. --json gives all.", indent=2)
    title = "whole episodes" if 0 < facts["partial"] < facts["episodes"] else "episodes"
    rows = ((name, *map(_number, values)) for name, values in lines.items())
    terminal.table([(title, *_STATISTICS), *rows], right=range(1, 6), header=True)
