"""Results as text, Markdown and JSON."""

import contextlib
import importlib.metadata
import json
import os
import platform
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from benchmarks.harness import Figure, Result, Row

DEPENDENCIES = ("replaybank", "numpy", "jax", "torch", "ray", "ale-py")
PEERS = ("rlox", "cpprb", "stable-baselines3", "torchrl", "rsl-rl-lib", "flashbax", "rlax")
HEADER = ("Row", "replaybank", "Best peer", "Ratio", "Target", "Holds", "Floor")
QUICK = "Quick run at small sizes: the figures mean nothing."


def amount(value: float, unit: str) -> str:
    if unit == "s/step":  # Kept as a time, so that less is better in every row.
        return amount(1 / value, "steps/s")
    if unit != "s":
        return f"{value:,.0f} {unit}" if value >= 100 else f"{value:.3g} {unit}"
    scale, name = (1, "s") if value >= 0.9995 else (1e3, "ms") if value >= 0.9995e-3 else (1e6, "us")
    return f"{value * scale:.3g} {name}"


def target(row: Row) -> str:
    speedup = [] if row.speedup is None else [f"{row.speedup:.3g}x"]
    limit = [] if row.at_most is None else [f"at most {amount(row.at_most, row.unit)}"]
    return ", ".join(speedup + limit)


def _cost(figure: Figure | None, unit: str) -> str:
    if figure is None:
        return ""
    return amount(figure.median, unit) + (f" ±{figure.spread:.0%}" if len(figure.values) > 1 else "")


def _cells(result: Result) -> tuple[str, ...]:
    row, peer, floor = result.row, result.best("peer"), result.best("floor")
    peers = [f"{_cost(peer, row.unit)} ({peer.name})"] if peer else []
    return (
        row.name,
        _cost(result.best("ours"), row.unit),
        "; ".join(peers + [f"{each.name} absent" for each in result.absent]),
        f"{result.ratio:.2f}x" if result.ratio else "",
        target(row),
        "FAILED" if result.error else {True: "yes", False: "NO", None: ""}[result.holds],
        amount(floor.median, row.unit) if floor else "",
    )


def details(result: Result) -> str:
    """Every contender of one row, a line each."""
    if result.error:
        return result.error
    lines = [
        f"    {figure.name:44}{_cost(figure, result.row.unit):>16}"
        + ("  not counted" if figure.role == "shown" else "")
        for figure in result.figures
    ]
    return "\n".join(lines + [f"    {each.name:44}{'absent':>16}  {each.reason}" for each in result.absent])


def summary(results: Sequence[Result], quick: bool) -> str:
    """The table for a terminal."""
    table = [HEADER, *map(_cells, results)]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    lines = ["  ".join(map(str.ljust, cells, widths)).rstrip() for cells in table]
    verdicts = [result.holds for result in results if result.holds is not None]
    failed = sum(result.error is not None for result in results)
    seconds = sum(result.wall_seconds for result in results)
    lines += [
        "",
        f"Targets that hold: {sum(verdicts)} of {len(verdicts)}. Failed: {failed}. {seconds:.0f} s.",
    ]
    return "\n".join(lines + [QUICK] * quick)


def machine(device: str) -> dict[str, Any]:
    """Describe the hardware and the installed libraries."""
    cpuinfo = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.+)", cpuinfo.read_text()) if cpuinfo.exists() else None
    versions = {"Python": platform.python_version()}
    for name in DEPENDENCIES + PEERS:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[name] = importlib.metadata.version(name)
    return {
        "cpu": model[1] if model else platform.processor() or platform.machine(),
        "cores": os.cpu_count(),
        "system": f"{platform.system()} {platform.machine()}",
        "jax_device": device,  # PyTorch's too.
        "thread_limits": {name: value for name, value in os.environ.items() if name.endswith("_NUM_THREADS")},
        "versions": versions,
    }


def hardware(host: dict[str, Any]) -> str:
    limits = "".join(f", {name}={value}" for name, value in host["thread_limits"].items())
    return f"{host['cpu']}, {host['cores']} cores, {host['system']}, JAX and PyTorch on {host['jax_device']}{limits}"


def markdown(results: Sequence[Result], host: dict[str, Any], quick: bool) -> str:
    versions = ", ".join(f"{name} {version}" for name, version in host["versions"].items())
    lines = [f"{hardware(host)}. {versions}.", ""]
    lines.append(QUICK if quick else "Medians, ± half the distance between the quartiles.")
    for group in dict.fromkeys(result.row.group for result in results):
        table = [(*HEADER, "Others"), ("---",) * (len(HEADER) + 1)]
        table += [(*_cells(result), _others(result)) for result in results if result.row.group == group]
        lines += ["", f"## {group.capitalize()} rows", "", *(f"| {' | '.join(cells)} |" for cells in table)]
    return "\n".join(lines) + "\n"


def _others(result: Result) -> str:
    return "; ".join(
        f"{figure.name} {amount(figure.median, result.row.unit)}"
        for figure in result.figures
        if figure.role in ("peer", "shown") and figure is not result.best("peer")
    )


def _plain(result: Result) -> dict[str, Any]:
    return {
        **{name: getattr(result.row, name) for name in ("name", "group", "unit", "speedup", "at_most")},
        **{name: getattr(result, name) for name in ("ratio", "holds", "error", "wall_seconds")},
        "absent": {each.name: each.reason for each in result.absent},
        "contenders": [
            {name: getattr(figure, name) for name in ("name", "role", "median", "spread")}
            | {"rounds": len(figure.values)}
            for figure in result.figures
        ],
    }


def write(results: Sequence[Result], host: dict[str, Any], quick: bool, folder: Path) -> list[Path]:
    """Write the JSON, the Markdown and, if any row has a ratio, the chart."""
    folder.mkdir(parents=True, exist_ok=True)
    data, table, picture = (folder / f"results.{suffix}" for suffix in ("json", "md", "png"))
    data.write_text(
        json.dumps({"machine": host, "quick": quick, "rows": list(map(_plain, results))}, indent=1)
    )
    table.write_text(markdown(results, host, quick), encoding="utf-8")
    # An earlier run's chart must not pass for this one's.
    picture.unlink(missing_ok=True)
    if not any(result.ratio for result in results):
        return [data, table]
    from benchmarks.chart import draw

    draw(results, QUICK if quick else hardware(host), picture)
    return [data, table, picture]
