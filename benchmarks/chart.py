"""The ratios as a bar chart."""

from collections.abc import Sequence
from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch

from benchmarks.harness import Result
from benchmarks.report import amount

COLOURS = {True: "#2a7ab9", False: "#e0812b", None: "#a9b4bd"}
MEANINGS = {True: "target holds", False: "target missed", None: "no target"}
TARGET = {"marker": "|", "markersize": 14, "markeredgewidth": 2, "color": "black", "linestyle": ""}


def draw(results: Sequence[Result], subtitle: str, path: Path) -> None:
    """Draw one bar for each row that has a peer, from 1x to its ratio, a panel per group."""
    groups: dict[str, list[Result]] = {}
    for result in results:
        if result.ratio:
            groups.setdefault(result.row.group, []).append(result)
    heights = [len(group) + 1 for group in groups.values()]
    figure = Figure(figsize=(13, 1.5 + 0.28 * sum(heights)), layout="constrained")
    panels = figure.subplots(len(groups), sharex=True, squeeze=False, height_ratios=heights)[:, 0]
    for axes, (name, group) in zip(panels, groups.items(), strict=True):
        notes = []
        for y, result in enumerate(group):
            row, ours, peer, ratio = result.row, result.best("ours"), result.best("peer"), result.ratio
            assert ours and peer and ratio
            axes.barh(y, ratio - 1, left=1, height=0.62, color=COLOURS[result.holds])
            if row.speedup:
                axes.plot(row.speedup, y, **TARGET)
            costs = f"{amount(ours.median, row.unit)} against {amount(peer.median, row.unit)}"
            notes.append(f"{ratio:.2f}x   {costs} ({peer.name})")
        axes.set_xscale("log", base=2)
        axes.xaxis.set_major_formatter(lambda value, _: f"{value:g}x")
        axes.use_sticky_edges = False
        axes.axvline(1, color="grey", linewidth=1)
        axes.set_yticks(range(len(group)), [result.row.name for result in group])
        axes.set_ylim(len(group) - 0.4, -0.6)
        right = axes.secondary_yaxis("right")
        right.set_yticks(range(len(group)), notes)
        for side in (axes, right):
            side.tick_params(length=0, labelsize=9)
        axes.tick_params(labelbottom=True)
        axes.set_title(f"{name.capitalize()} rows", loc="left", fontsize=10, fontweight="bold")
        axes.grid(axis="x", color="#e4e4e4")
        axes.set_axisbelow(True)
    figure.suptitle(f"How many times better replaybank is than the best peer\n{subtitle}", fontsize=11)
    keys = [Patch(color=COLOURS[holds], label=meaning) for holds, meaning in MEANINGS.items()]
    keys.append(Line2D([], [], label="target", **TARGET))
    figure.legend(handles=keys, loc="outside lower center", ncols=len(keys), frameon=False)
    figure.savefig(path, dpi=120)
