"""A whole DQN loop, in a process of its own for each buffer so that peak memory is that run's alone."""

import functools
import json
import subprocess
import sys

from benchmarks.harness import Figure, Row, Run

STEPS = 20_000
ROLES = {"replaybank": "ours", "SB3": "peer"}


@functools.cache
def _run(name: str, steps: int) -> dict[str, float]:
    # A process starts with its parent's peak memory on record, so a small one comes between.
    script = "import subprocess, sys; sys.exit(subprocess.call(sys.argv[1:]))"
    command = [sys.executable, "-c", script, sys.executable, "-m", "benchmarks.dqn_loop", name, str(steps)]
    return json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout.splitlines()[-1])


def measure(run: Run, unit: str) -> list[Figure]:
    return [Figure(name, [_run(name, run.size(STEPS, 200))[unit]], role) for name, role in ROLES.items()]


ROWS = [
    Row(
        f"DQN on Breakout, {STEPS:,} steps: {what}",
        functools.partial(measure, unit=unit),
        group="extra",
        unit=unit,
    )
    for what, unit in (("time per env step", "s"), ("peak memory", "B"))
]
