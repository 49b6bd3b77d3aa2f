"""Real Atari frames on the host. Some games of Breakout are recorded, and repeated to fill the buffers."""

from dataclasses import replace

from benchmarks import data
from benchmarks.harness import Contender, Figure, Row, Run

CAPACITY = 100_000
RECORDED = 2000
BATCH = 32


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
    Row("Host: bytes per Atari step", memory, at_most=7600, unit="B"),
]
