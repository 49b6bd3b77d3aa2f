"""replaybank as SB3's `replay_buffer_class`: the same calls on both, and tensors from both."""

from dataclasses import replace
from functools import partial
from typing import Any

from benchmarks import data
from benchmarks.data import BATCH, FULL, GAMMA, TENTH
from benchmarks.harness import Contender, Figure, Row, Run
from benchmarks.rows.host_atari import CAPACITY, RECORDED
from replaybank import Step

NAME = "replaybank"
GOALS = {"observation": 25, "achieved_goal": 3, "desired_goal": 3}


def _filled(steps: Step, **options: Any) -> Any:
    from benchmarks.libraries import sb3
    from replaybank.integrations.sb3 import ReplayBuffer

    buffer = sb3._empty(ReplayBuffer, steps, steps.reward.size, **options)
    # As for SB3's own, without a million calls of `add`.
    buffer.buffer.extend(steps)
    buffer.full = True
    data.expect_size(len(buffer.buffer), steps.reward.size)
    return buffer


def sample(run: Run, size: int = FULL, n_steps: int = 1) -> list[Contender]:
    from benchmarks.libraries import sb3

    steps = data.episodes(run.size(size), envs=1)
    mine = sb3._sampler(_filled(steps, n_steps=n_steps, gamma=GAMMA), steps, BATCH)
    theirs = sb3.sample(steps, BATCH) if n_steps == 1 else sb3.sample_n_step(steps, BATCH, n_steps)
    return [replace(mine, name=NAME, role="ours"), theirs]


def add(run: Run, size: int = FULL, obs: Any = data.OBS) -> list[Contender]:
    from benchmarks.libraries import sb3

    steps, tape = data.episodes(run.size(size), 1, obs), data.tape(1, obs)
    buffer, arguments = _filled(steps), data.looped(map(sb3._for_add, data.one_by_one(tape)))
    return [Contender(NAME, lambda: buffer.add(*arguments()), "ours"), sb3.add(steps, tape)]


def memory(run: Run) -> list[Figure]:
    from benchmarks.libraries import sb3
    from replaybank.integrations.sb3 import ReplayBuffer

    steps, capacity = data.breakout(run.size(RECORDED, 200)), run.size(CAPACITY, 1000)
    buffer = sb3._empty(ReplayBuffer, steps, capacity, frame_stack=4)
    arguments = data.looped(map(sb3._for_add, data.one_by_one(steps)))
    while not buffer.full:
        buffer.add(*arguments())
    return [Figure(NAME, [buffer.buffer.nbytes / capacity], "ours"), sb3.bytes_per_step(steps, capacity)]


ROWS = [
    Row("Through SB3: sample", sample, speedup=3),
    Row("Through SB3: bytes per Atari step", memory, speedup=7, unit="B"),
    Row("Through SB3: sample, a tenth of the size", partial(sample, size=TENTH), group="extra", speedup=1),
    Row("Through SB3: sample 3-step returns", partial(sample, n_steps=3), group="extra", speedup=1),
    Row("Through SB3: add one step", add, group="extra", speedup=2),
    Row("Through SB3: add dict observations", partial(add, size=TENTH, obs=GOALS), group="extra", speedup=2),
]
