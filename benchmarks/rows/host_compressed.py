"""Real Atari frames in a host buffer with `compress=True`. Each game is played at random."""

from collections.abc import Callable
from functools import partial
from statistics import fmean

import numpy as np

import replaybank as rb
from benchmarks import data
from benchmarks.harness import Contender, Figure, Role, Row, Run
from benchmarks.rows.host_atari import BATCH, CAPACITY, RECORDED
from replaybank import Step

GAMES = ("pong", "breakout", "seaquest", "ms_pacman", "space_invaders")
OPTIONS = {"frame_stack": 4, "compress": True}


def _played(run: Run, game: str) -> tuple[Step, int]:
    return data.atari(game, run.size(RECORDED, 100)), run.size(CAPACITY, 1000)


def memory(run: Run) -> list[Figure]:
    from benchmarks.libraries import ours, sb3

    by_game = []
    for game in GAMES:
        steps, capacity = _played(run, game)
        buffer = ours.filled(steps, capacity, **OPTIONS)
        # A second lap, so that the figure includes any room that a turning ring wastes.
        for lap in data.laps(steps, capacity):
            buffer.extend(lap)
        by_game.append(Figure(f"{ours.NAME}, {game}", [buffer.nbytes / len(buffer)], "shown"))
    return [
        Figure(ours.NAME, [fmean(figure.median for figure in by_game)], "ours"),
        *by_game,
        sb3.bytes_per_step(steps, capacity),
    ]


def sample(run: Run) -> list[Contender]:
    from benchmarks.libraries import ours, sb3

    steps, capacity = _played(run, "breakout")
    return [
        ours.sample(steps, BATCH, capacity=capacity, **OPTIONS),
        sb3.sample_repeated(steps, BATCH, capacity),
        ours.sample(_played(run, "space_invaders")[0], BATCH, capacity=capacity, **OPTIONS).shown(
            f"{ours.NAME}, space_invaders"
        ),
    ]


def _emulator_step(run: Run, game: str) -> Callable[[], object]:
    from ale_py.vector_env import AtariVectorEnv

    env = AtariVectorEnv(game, num_envs=1)
    run.cleanup.callback(env.close)
    env.reset(seed=0)
    action = data.looped(np.random.default_rng(0).integers(env.single_action_space.n, size=(1000, 1)))
    return lambda: env.step(action())


def add(run: Run) -> list[Contender]:
    from benchmarks.libraries import ours

    def contenders(game: str) -> list[Contender]:
        steps, capacity = _played(run, game)
        return [
            ours.add(steps, steps, capacity=capacity, **OPTIONS),
            Contender("ALE's step", _emulator_step(run, game)),
        ]

    hardest = contenders("space_invaders")
    return [*contenders("breakout"), *(each.shown(f"{each.name}, space_invaders") for each in hardest)]


def _grids(*lead: int) -> np.ndarray:
    """Frames of 32 x 32 that are black but for one dot."""
    dots = np.random.default_rng(0).integers(1024, size=(*lead, 1))
    return (np.arange(1024) == dots).astype(np.uint8).reshape(*lead, 32, 32)


def add_many_envs(run: Run) -> list[Contender]:
    def contender(envs: int, role: Role) -> Contender:
        buffer = rb.ItemBuffer(run.size(100_000), num_envs=envs, compress=True)
        frames = data.looped(_grids(7, envs))
        while not buffer.is_full():
            buffer.add(frames())
        return Contender(f"{envs:,} envs", lambda: buffer.add(frames()), role)

    return [contender(4000, "ours"), contender(400, "peer")]


def load_many_fields(run: Run) -> list[Contender]:
    def contender(count: int, role: Role) -> Contender:
        frames, folder = _grids(run.size(2000, 50)), run.folder()
        buffer = rb.ItemBuffer(len(frames), compress=True)
        buffer.extend({str(n): frames for n in range(count)})
        buffer.save(folder)
        return Contender(f"{count} fields", partial(rb.load, folder), role)

    return [contender(300, "ours"), contender(30, "peer")]


ROWS = [
    Row("Compressed: bytes per Atari step, mean of five games", memory, at_most=500, unit="B"),
    Row("Compressed: sample 32 Atari transitions, beside SB3 uncompressed", sample, speedup=1),
    Row("Compressed: add one Atari step, beside the time to make it", add, speedup=20),
    # Ten times the job. With a tenth of the slots each, envs compress smaller groups of frames.
    Row("Compressed: add 4,000 envs, beside 400", add_many_envs, group="extra", speedup=1 / 25),
    Row("Compressed: load 300 fields, beside 30", load_many_fields, group="extra", speedup=1 / 15),
]
