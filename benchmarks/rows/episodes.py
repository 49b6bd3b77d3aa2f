"""Listing episodes on the host, and TD-MPC2's draw of an episode and then a window in it."""

from functools import partial

import numpy as np

import replaybank as rb
from benchmarks import data
from benchmarks.data import BATCH, FULL
from benchmarks.harness import Contender, Row, Run

HORIZON = 4


def _lengths(steps: rb.Step) -> np.ndarray:
    return np.diff(np.flatnonzero(data.done(steps)), prepend=-1)


def listing(run: Run) -> list[Contender]:
    """The same episodes with frames of 84 x 84 and with the usual vectors."""
    from benchmarks.libraries import ours

    capacity, steps = run.size(FULL, 4096), data.episodes(4096)
    frames = np.random.default_rng(0).integers(256, size=(4097, 84, 84), dtype=np.uint8)
    lengths = np.tile(_lengths(steps), capacity // 4096)

    def check(episodes: rb.Episodes) -> None:
        np.testing.assert_array_equal(episodes.length, lengths)
        np.testing.assert_allclose(episodes.returns[0], steps.reward[: lengths[0]].sum(), rtol=1e-5)

    with_frames = ours.filled(steps._replace(obs=frames[:-1], next_obs=frames[1:]), capacity)
    return [
        Contender("replaybank", with_frames.episodes, "ours", check=check),
        Contender("replaybank, without frames", ours.filled(steps, capacity).episodes, check=check),
    ]


def episode_then_window(run: Run) -> list[Contender]:
    """Draw between the writes, which come an episode at a time. Every fourth episode is cut short."""
    from benchmarks.libraries import torchrl

    steps = data.episodes(run.size(FULL))
    steps.truncated[np.flatnonzero(data.done(steps))[:-1:3] + 20] = True
    lengths, rows, done = _lengths(steps), data.row(steps), data.done(steps)
    starts = np.maximum(lengths - (HORIZON - 1), 1)
    weighted = rb.SequenceBuffer(len(done), sampler=rb.Weighted(), seed=0)
    weighted.extend(rows, done=done, priority=np.repeat(1 / starts, lengths))

    plain, rng = rb.SequenceBuffer(len(done)), np.random.default_rng(0)
    plain.extend(rows, done=done)
    episodes = plain.episodes()
    long_enough = episodes.length >= HORIZON
    first_ages, starts = plain.age(episodes.start[long_enough]), starts[long_enough]

    def by_age() -> rb.Windows:
        chosen = rng.integers(len(starts), size=BATCH)
        return plain.get(plain.ids_at(first_ages[chosen] - rng.integers(starts[chosen])), HORIZON)

    def check(windows: rb.Windows) -> None:
        data.expect(windows.data, data.row(data.example(steps)), BATCH, HORIZON)
        assert windows.mask.all() and not windows.done[:, :-1].any(), "A window left its episode."

    return [
        Contender("replaybank", partial(weighted.sample, BATCH, HORIZON, "within"), "ours", check=check),
        Contender("replaybank, by episodes and ids_at", by_age, "shown", check=check),
        torchrl.episode_then_window(steps, BATCH, HORIZON),
    ]


ROWS = [
    Row("Host: episodes() with 84 x 84 frames, against none", listing, group="extra", speedup=0.5),
    Row("Host: an episode, then a window of 4, 256 times", episode_then_window, group="extra", speedup=10),
]
