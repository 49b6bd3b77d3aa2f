"""Whole training loops, in a process of its own for each buffer so that peak memory is that run's alone."""

import functools
import json
import os
import subprocess
import sys
from pathlib import Path

from benchmarks.harness import Absent, Figure, Row, Run
from benchmarks.libraries import lerobot

STEPS = 20_000


def _result(*command: object, environment: dict[str, str] | None = None) -> dict[str, float]:
    # A process starts with its parent's peak memory on record, so a small one comes between.
    script = "import subprocess, sys; sys.exit(subprocess.call(sys.argv[1:]))"
    command = (sys.executable, "-c", script, *command)
    done = subprocess.run(list(map(str, command)), env=environment, check=True, stdout=subprocess.PIPE)
    return json.loads(done.stdout.splitlines()[-1])


@functools.cache
def _loop(module: str, *arguments: object) -> dict[str, float]:
    return _result(sys.executable, "-m", f"benchmarks.{module}", *arguments)


def dqn(run: Run, unit: str) -> list[Figure]:
    return [
        Figure(name, [_loop("dqn_loop", name, run.size(STEPS, 200))[unit]], role)
        for name, role in (("replaybank", "ours"), ("SB3", "peer"))
    ]


def td3(run: Run, unit: str) -> list[Figure]:
    return [
        Figure(name, [_loop("td3_loop", name, run.size(1024, 16), run.device)[unit]], role)
        for name, role in (("replaybank", "ours"), ("FastTD3-style", "peer"))
    ]


@functools.cache
def _chunk_loops(quick: bool) -> dict[str, dict[str, float]]:
    run, script = Run(quick), Path(__file__).parents[1] / "chunk_loop.py"
    with run.cleanup:
        folder, updates = lerobot.write_dataset(run.folder(), run.size(3000, 300)), run.size(24, 2)
        results = {"replaybank": _result(sys.executable, script, folder, updates, "replaybank", 0)}
        if python := os.environ.get("LEROBOT_PYTHON"):
            for workers in (0, len(os.sched_getaffinity(0))):
                command = (python, "-I", script, folder, updates, "lerobot", workers)
                results[f"LeRobot, {workers} workers"] = _result(*command, environment=lerobot.offline(run))
    return results


def chunked_policy(run: Run, unit: str) -> list[Figure | Absent]:
    figures = [
        Figure(name, [result[unit]], "ours" if name == "replaybank" else "peer")
        for name, result in _chunk_loops(run.quick).items()
    ]
    return [*figures, lerobot.ABSENT] if len(figures) == 1 else figures


ROWS = [
    Row(f"{name}: {what}", functools.partial(build, unit=unit), unit=unit, **options)
    for name, build, speed, options in (
        (f"DQN on Breakout, {STEPS:,} steps", dqn, ("time per env step", "s"), {"group": "extra"}),
        (
            "TD3 on tensors, 1,024 envs",
            td3,
            ("env steps", "s/step"),
            {"group": "extra", "framework": "torch"},
        ),
        (
            "Chunked policy on video",
            chunked_policy,
            ("updates", "s/step"),
            {"group": "lerobot", "speedup": 1},
        ),
    )
    for what, unit in (speed, ("peak memory", "B"))
]
