"""Real Atari frames on the host. Some games of Breakout are recorded, and repeated to fill the buffers."""

import subprocess
import sys
from dataclasses import replace

from benchmarks import data
from benchmarks.harness import Contender, Figure, Role, Row, Run

CAPACITY = 100_000
RECORDED = 2000
BATCH = 32

# Samples as often as each line of its input says. Freeing a large array first is what makes a process warm.
LEARNER = """
import sys
import numpy as np
import replaybank as rb

capacity, batch_size, freed_bytes = map(int, sys.argv[1:])
np.empty(freed_bytes, np.uint8)
buffer, obs = rb.ReplayBuffer(capacity, frame_stack=4), np.ones((4, 84, 84), np.uint8)
for _ in range(capacity):
    buffer.add(rb.Step(obs, 0, 0.0, obs, False))
for line in sys.stdin:
    for _ in range(int(line)):
        buffer.sample(batch_size, gamma=0.99)
    print(len(buffer), flush=True)
"""


def sample(run: Run) -> list[Contender]:
    from benchmarks.libraries import cpprb, ours, plain_numpy

    steps, capacity = data.breakout(run.size(RECORDED, 200)), run.size(CAPACITY, 1000)
    one = data.example(steps)
    return [
        ours.sample(steps, BATCH, capacity=capacity, frame_stack=4),
        cpprb.sample_shared_frames(steps, BATCH, capacity),
        cpprb.sample(steps, BATCH, capacity),
        plain_numpy.floor(data.nbytes(data.columns(one)), BATCH, one.obs[0].nbytes * capacity),
    ]


def fresh_process(run: Run) -> list[Contender]:
    capacity, repeats = run.size(CAPACITY // 5, 1000), 200

    def learner(name: str, role: Role, freed_bytes: int) -> Contender:
        command = [sys.executable, "-c", LEARNER, *map(str, (capacity, BATCH, freed_bytes))]
        process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        run.cleanup.enter_context(process)

        def call() -> int:
            assert process.stdout
            print(repeats, file=process.stdin, flush=True)
            return int(process.stdout.readline())

        return Contender(
            name, call, role, check=lambda size: data.expect_size(size, capacity), repeats=repeats
        )

    return [learner("replaybank", "ours", 0), learner("in a warm process", "peer", 30 << 20)]


def memory(run: Run) -> list[Figure]:
    import psutil

    from benchmarks.libraries import ours, sb3

    steps, capacity = data.breakout(run.size(RECORDED, 200)), run.size(CAPACITY, 1000)
    # What a process's first buffer loads and caches is no part of a step's cost.
    ours.filled(steps, 100, frame_stack=4)
    before = psutil.Process().memory_info().rss
    buffer = ours.filled(steps, capacity, frame_stack=4)
    growth = psutil.Process().memory_info().rss - before
    lean = sb3.bytes_per_step(steps, capacity, optimize_memory_usage=True, handle_timeout_termination=False)
    return [
        Figure(ours.NAME, [buffer.nbytes / len(buffer)], "ours"),
        Figure("replaybank, as growth of the process", [growth / len(buffer)], "shown"),
        sb3.bytes_per_step(steps, capacity),
        # This option loses the final observations, so it does not store the same data.
        replace(lean, name="SB3, optimize_memory_usage", role="shown"),
    ]


ROWS = [
    Row("Host: sample 32 Atari transitions", sample, speedup=1.25),
    Row("Host: an Atari sample in a fresh process", fresh_process, group="extra", speedup=1 / 1.5),
    Row("Host: bytes per Atari step", memory, at_most=7600, unit="B"),
]
