"""The README's picture, from the figures in docs/benchmarks.md. `python -m benchmarks.overview` draws it again."""

import re
from pathlib import Path
from typing import NamedTuple

from matplotlib.axes import Axes
from matplotlib.figure import Figure

import replaybank as rb

DOCS = Path(__file__).parents[1] / "docs"
UNITS = {"us": 1e-6, "ms": 1e-3, "s": 1, "B": 1, "MB": 1e6}
OURS, THEIRS, WRONG = "#2a7ab9", "#a9b4bd", "#e0812b"
SPEED_ROWS = {
    "Host: add one step": "Add a step",
    "Host: sample 1-step transitions": "Sample",
    "Host: prioritized sample + update": "Prioritized",
    "Host: sample 3-step transitions": "3-step returns",
}


class Recorded(NamedTuple):
    """One row of the page, in seconds or bytes."""

    section: str
    name: str
    ours: float
    theirs: float
    peer: str
    ratio: str


def _cost(figure: str, unit: str) -> float:
    value = float(figure.replace(",", ""))
    return 1 / value if unit == "steps/s" else value * UNITS[unit]


def recorded() -> list[Recorded]:
    """Read every row of docs/benchmarks.md that has a ratio."""
    rows, section = [], ""
    amount = r"([\d.,]+) (us|ms|s|B|MB|steps/s)"
    for line in (DOCS / "benchmarks.md").read_text(encoding="utf-8").splitlines():
        if line.startswith("#"):
            section = line.lstrip("# ")
        elif line.endswith("x |"):
            match = re.fullmatch(rf"\| (.+?) \| {amount} \| {amount} \((.+)\) \| (\S+) \|", line)
            if not match:
                raise ValueError(f"Expected '| row | 1 us | 2 us (peer) | 2.0x |', got {line!r}")
            ours, theirs = (_cost(match[i], match[i + 1]) for i in (2, 4))
            rows.append(Recorded(section, match[1], ours, theirs, match[6], match[7]))
    return rows


def targets() -> list[tuple[str, float, str]]:
    """Work out the target of a step that a time limit ends, stored rightly and in two common wrong ways."""
    value = {0: 40.0, 1: 100.0, 2: 100.0}  # The next episode's first observation, then this one's last two.
    ways = [
        ("replaybank: the final observation, V = 100", rb.Step(1, 0, 1.0, 2, False, True), OURS),
        ("If next_obs is the reset's, V = 40", rb.Step(1, 0, 1.0, 0, False, True), WRONG),
        ("If one done flag stops the bootstrap", rb.Step(1, 0, 1.0, 2, True), WRONG),
    ]
    bars = []
    for label, step, colour in ways:
        buffer = rb.ReplayBuffer(1)
        buffer.add(step)
        batch = buffer.sample(1, gamma=0.99)
        bars.append(
            (label, batch.reward.item() + batch.discount.item() * value[batch.next_obs.item()], colour)
        )
    return bars


def panel(
    axes: Axes, title: str, subtitle: str, bars: list[tuple[str, float, str]], notes: list[str]
) -> None:
    """Draw bars from zero, each with its label above and its note at its end."""
    labels, lengths, colours = zip(*bars, strict=True)
    thickness = 0.105 * len(bars)  # The same on paper in every panel.
    drawn = axes.barh(range(len(bars)), lengths, height=thickness, color=colours)
    axes.bar_label(drawn, notes, padding=4, fontsize=12, fontweight="bold")
    for y, label in enumerate(labels):
        axes.text(0, y - thickness / 2 - 0.03, label, fontsize=11, va="bottom")
    axes.set(xlim=(0, 1.3 * max(lengths)), ylim=(len(bars) - 0.65, -0.65))
    axes.set_title(title, loc="left", fontsize=16, fontweight="bold", pad=22)
    axes.text(0, 1.025, subtitle, transform=axes.transAxes, fontsize=10.5, color="#555555")
    axes.set_axis_off()


def draw(path: Path) -> None:
    """Draw memory, speed and targets side by side."""
    rows = {row.name: row for row in recorded() if row.section in ("Memory", "Speed on a CPU")}
    figure = Figure(figsize=(12, 3.6), layout="constrained")
    figure.get_layout_engine().set(w_pad=0.15, h_pad=0.12)
    memory, speed, right = figure.subplots(1, 3)

    plain = rows["Host: bytes per Atari step"]
    compressed = rows["Compressed: bytes per Atari step, mean of five games"]
    sizes = [
        ("Stable-Baselines3", plain.theirs, THEIRS),
        ("replaybank", plain.ours, OURS),
        ("replaybank, compressed without loss", compressed.ours, OURS),
    ]
    panel(memory, "Less memory", "Bytes for one Atari step", sizes, [f"{size:,.0f}" for _, size, _ in sizes])

    timed = [rows[name] for name in SPEED_ROWS]
    ratios = [(f"{SPEED_ROWS[row.name]} (against {row.peer})", row.theirs / row.ours, OURS) for row in timed]
    subtitle = "NumPy buffers: times the fastest peer's speed"
    panel(speed, "More speed", subtitle, ratios, [row.ratio for row in timed])

    bars = targets()
    notes = [f"{target:.3g}, {'right' if colour == OURS else 'wrong'}" for _, target, colour in bars]
    panel(right, "Right targets", "A worked case: 1 + 0.99 V at a time limit", bars, notes)
    figure.savefig(path, dpi=130)


if __name__ == "__main__":
    draw(DOCS / "overview.png")
