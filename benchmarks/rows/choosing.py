"""A sampling rule of one's own, on the host."""

from dataclasses import replace

import numpy as np

import replaybank as rb
from benchmarks import data
from benchmarks.data import BATCH, FULL, GAMMA
from benchmarks.harness import Contender, Row, Run
from benchmarks.libraries import ours


def _by_ages(buffer: rb.ReplayBuffer, steps: rb.Step, newest: int | None = None) -> Contender:
    """Drawing the ages with NumPy is timed too."""
    rng, reach = np.random.default_rng(0), newest or len(buffer)
    return Contender(
        ours.NAME,
        lambda: buffer.get(buffer.ids_at(rng.integers(reach, size=BATCH)), gamma=GAMMA),
        "ours",
        check=lambda got: ours.check(got, steps, BATCH),
    )


def random_ages(run: Run) -> list[Contender]:
    """The peer is our own `sample`."""
    steps = data.episodes(run.size(FULL))
    return [
        _by_ages(ours.filled(steps), steps),
        replace(ours.sample(steps, BATCH), name="replaybank, sample", role="peer"),
    ]


def random_ages_at_ten_times(run: Run) -> list[Contender]:
    """The peer is the same call at a tenth of the size.

    Both draw from their newest 2**20 steps, so that the processor's caches serve them alike.
    """
    steps = data.episodes(run.size(FULL))
    large = ours.filled(steps, 10 * steps.reward.size)
    return [
        _by_ages(large, steps, newest=steps.reward.size),
        replace(_by_ages(ours.filled(steps), steps), name="replaybank, 2**20 steps", role="peer"),
        _by_ages(large, steps).shown("replaybank, ages from the whole buffer"),
    ]


ROWS = [
    Row("Host: random ages, ids_at and get of 256", random_ages, speedup=0.4),
    Row(
        "Host: random ages, ids_at and get of 256, at ten times the size", random_ages_at_ten_times, speedup=1
    ),
]
