"""Time JAX loops with some of the tricks of `replaybank/jax/xla.py` switched off, to see what each still buys.

Run `python -m benchmarks.xla_tricks` and then `python -m benchmarks.xla_tricks NAME...`, on an idle machine. Each
prints the median microseconds of an iteration: on the clock, and in brackets of CPU time.
"""

import statistics
import sys
import time

import numpy as np

from benchmarks import data
from benchmarks.data import BATCH, FULL, MANY_LEAVES, TENTH
from benchmarks.harness import Contender
from benchmarks.libraries import jax_loop, ours_jax
from replaybank import Step
from replaybank.jax import xla


def frame_stacks() -> Step:
    frames = np.random.default_rng(0).integers(256, size=(132, 8, 84, 84), dtype=np.uint8)
    stacks = np.stack([frames[time : time + 4].swapaxes(0, 1) for time in range(129)])
    never = np.zeros((128, 8), bool)
    return Step(stacks[:-1], never.astype(np.int32), never.astype(np.float32), stacks[1:], never, never)


def timed(contender: Contender) -> str:
    contender.call()
    clock, cpu, calls = [], [], max(1, 64 // contender.repeats)
    for _ in range(60):
        start, cpu_start = time.perf_counter(), time.process_time()
        for _ in range(calls):
            contender.call()
        clock.append(time.perf_counter() - start)
        cpu.append(time.process_time() - cpu_start)
    scale = 1e6 / (calls * contender.repeats)
    return f"{statistics.median(clock) * scale:.1f} ({statistics.median(cpu) * scale:.0f})"


def main(names: list[str]) -> None:
    if not set(names) <= set(xla.TRICKS):
        sys.exit(f"expected some of {', '.join(xla.TRICKS)}, got {' '.join(names)}.")
    xla.SWITCHED_OFF.update(names)
    steps, tape, stacks = data.episodes(FULL, 64), data.tape(64), frame_stacks()
    leaves, scan = data.episodes(TENTH, 64, MANY_LEAVES), jax_loop.in_scan
    fitted = {"frame_stack": 4, "episode_length": 64}
    loops = {
        "steps": lambda: scan(ours_jax.transitions(steps, BATCH), tape),
        "32": lambda: scan(ours_jax.transitions(steps, 32), tape),
        "16 leaves": lambda: scan(ours_jax.transitions(leaves, BATCH), data.tape(64, MANY_LEAVES)),
        "windows": lambda: scan(ours_jax.windows(steps), tape),
        "priorities": lambda: scan(ours_jax.prioritized(steps, BATCH, True), tape),
        "images": lambda: scan(ours_jax.transitions(stacks, 32, 4096, **fitted), stacks, iterations=16),
        "no jit": lambda: jax_loop.from_python(ours_jax.transitions(steps, BATCH), tape),
    }
    print(
        "+".join(names) or "all on", *(f"{name} {timed(make())}" for name, make in loops.items()), sep=" | "
    )


if __name__ == "__main__":
    main(sys.argv[1:])
