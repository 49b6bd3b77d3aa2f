"""`inspect --plot`: returns or traces, episode lengths and frames."""

import os
import warnings
from pathlib import Path
from typing import Any

import numpy as np

from replaybank.cli.inspect import describe
from replaybank.cli.previews import MOST_ELEMENTS, Traces
from replaybank.cli.saved_steps import EpisodeFacts
from replaybank.cli.terminal import counted
from replaybank.core.errors import needs_extra, printable
from replaybank.datasets.export.output import refuse_existing, staged
from replaybank.datasets.trees import as_matrix

with needs_extra("cli", "--plot"):
    from matplotlib import color_sequences
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator

_FORMATS = (".png", ".svg", ".pdf", ".jpg", ".jpeg")
_BINS = 40
_MOST_SERIES = 10
_COLOURS = color_sequences["tab20"][::2] + color_sequences["tab20"][1::2]
_SMALL_LEGEND = {"fontsize": "x-small", "title_fontsize": "x-small", "handlelength": 1, "columnspacing": 0.8}


def described_and_drawn(path: str, options: dict[str, Any], file: str, overwrite: bool) -> dict[str, Any]:
    """Return the facts of `inspect`, and draw the plot to `file`, which by default is named after the source."""
    source = Path(os.path.abspath(path))
    target = Path(file or f"{source.name if source.is_dir() else source.stem}.png").expanduser()
    if target.suffix.lower() not in _FORMATS or target.is_dir():
        raise ValueError(f"--plot: expected a file that ends in {', '.join(_FORMATS)}, got {target}.")
    refuse_existing(target, overwrite)
    facts, episodes = describe(path, options, plot=True)
    if episodes is None:
        raise ValueError(f"{path}: holds no episodes to plot. Leave out --plot.")
    with staged(target.absolute(), overwrite) as stage, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure(episodes, source.name).savefig(stage, format=target.suffix[1:].lower())
    return facts | {"plot": str(target)}


def figure(episodes: EpisodeFacts, name: str) -> Figure:
    """Draw a row for returns and one for lengths: each by episode, with its histogram beside it.

    Traces, if there are any, go above in place of the returns. A strip of frames for each camera goes below.
    """
    kept = episodes.counted
    rows = {"return": None if episodes.traces else episodes.returns, "length (steps)": episodes.lengths}
    shown = {label: values[kept] for label, values in rows.items() if values is not None}
    heights = [0.8 + 1.7 * len(episodes.traces)] * bool(episodes.traces)
    heights += [2.4 if episodes.traces else 0.6 + 2.7 * len(shown), *[1.6] * len(episodes.strips)]
    drawing = Figure(figsize=(11 if episodes.traces else 9, sum(heights)), dpi=120, layout="constrained")
    bands: list[Any] = [drawing]
    if len(heights) > 1:
        bands = list(drawing.subfigures(len(heights), 1, squeeze=False, height_ratios=heights).flat)
    if episodes.traces:
        _traces(bands.pop(0), episodes.traces, episodes.fps)
    for band, (path, frames) in zip(bands[1:], episodes.strips.items(), strict=True):
        _strip(band, f"{printable(path)}, episode {episodes.numbers[0]}", frames)
    left_out = "" if kept.all() else f" ({(~kept).sum():,} partial left out)"
    drawing.suptitle(f"{printable(name)}: {counted(int(kept.sum()), 'episode')}{left_out}", parse_math=False)
    grid = bands[0].subplots(len(shown), 2, sharey="row", width_ratios=[3, 1], squeeze=False)
    for (course, spread), (label, values) in zip(grid, shown.items(), strict=True):
        _panel(course, spread, label, episodes.numbers[kept], as_matrix(values)[:, :_MOST_SERIES])
    return drawing


def _traces(band: Any, traces: Traces, fps: float | None) -> None:
    """A row for each field, a column for each episode, and a line for each element."""
    columns = len(next(iter(traces.values())))
    grid = band.subplots(len(traces), columns, sharex="col", sharey="row", squeeze=False)
    for row, (path, episodes) in zip(grid, traces.items(), strict=True):
        for axes, (number, steps, values) in zip(row, episodes, strict=True):
            axes.set_prop_cycle(color=_COLOURS)
            values = np.where(_drawable(values), values, np.nan)
            lines = axes.plot(steps / (fps or 1), values, "-" if len(steps) > 1 else ".", linewidth=1)
            axes.set_title(f"episode {number}" if axes in grid[0] else "")
            axes.set_xlabel("seconds" if fps else "step")
            axes.label_outer()
            _tidy(axes)
        row[0].set_ylabel(printable(path), parse_math=False, fontsize="small")
        if len(lines) > 1:
            labels = [str(element) for element in range(len(lines))]
            place = {"loc": "center left", "bbox_to_anchor": (1, 0.5), "ncols": -(-len(lines) // 7)}
            title = "first elements" if len(lines) == MOST_ELEMENTS else None
            row[-1].legend(lines, labels, title=title, frameon=False, **place, **_SMALL_LEGEND)


def _drawable(values: np.ndarray) -> np.ndarray:
    # Values beyond 1e300 count as infinite, because matplotlib's width of the axis would overflow.
    return np.abs(values.astype(float)) < 1e300


def _tidy(axes: Any) -> None:
    axes.spines[["top", "right"]].set_visible(False)
    axes.set_axisbelow(True)
    axes.grid(alpha=0.25)


def _strip(band: Any, title: str, frames: dict[int, np.ndarray]) -> None:
    band.suptitle(title, x=0.01, ha="left", fontsize="medium", parse_math=False)
    (row,) = band.subplots(1, len(frames), squeeze=False)
    for axes, (step, frame) in zip(row, frames.items(), strict=True):
        axes.imshow(frame, cmap="gray")
        axes.set(xticks=[], yticks=[])
        axes.set_xlabel(f"step {step}", fontsize="small")


def _panel(course: Any, spread: Any, label: str, numbers: np.ndarray, values: np.ndarray) -> None:
    finite = _drawable(values)
    low, high = (values[finite].min(), values[finite].max()) if finite.any() else (0, 0)
    if (values[finite] % 1 == 0).all() and high - low < _BINS and abs(high) < 1e9:
        bins = np.arange(low - 0.5, high + 1)
        course.set_ylim(low - 1.5, high + 1.5)
        course.yaxis.set_major_locator(MaxNLocator("auto", steps=[1, 2, 5, 10], integer=True))
    else:
        margin = 0 if high - low > 1e-6 * abs(high) else 1e-3 * abs(high)
        bins = np.linspace(low - margin, high + margin, _BINS + 1)
    several, size = values.shape[1] > 1, 6 if len(numbers) < 200 else 2
    for column, (series, ok) in enumerate(zip(values.T, finite.T, strict=True)):
        course.plot(numbers[ok], series[ok], ".", markersize=size, label=f"[{column}]", rasterized=size < 6)
        spread.hist(series[ok], bins, orientation="horizontal", alpha=0.6 if several else 1)
    if several:
        course.legend(ncols=5, fontsize="small")
    if lost := (~finite).any(axis=1).sum():
        course.set_title(f"{lost:,} not finite, left out", loc="left", fontsize="small")
    course.set(xlabel="episode", ylabel=label)
    spread.set(xlabel="episodes")
    for axes in (course, spread):
        axes.xaxis.set_major_locator(MaxNLocator("auto", steps=[1, 2, 5, 10], integer=True, min_n_ticks=1))
        _tidy(axes)
