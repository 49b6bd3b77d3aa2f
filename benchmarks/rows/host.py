"""Adding and sampling on the host."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

import replaybank as rb
from benchmarks import data
from benchmarks.data import BATCH, FULL, LENGTH, MANY_LEAVES, OBS, TENTH, WINDOWS
from benchmarks.harness import Contender, Row, Run
from replaybank.core.options import BOUNDARIES

SMALL = 4096
ODD_LEAVES = {f"sensor{number:02}": 1 + number % 7 for number in range(64)}


def sample(
    run: Run,
    size: int = FULL,
    batch: int = BATCH,
    envs: int | None = None,
    obs: int | Mapping[str, int] = OBS,
    items: bool = False,
) -> list[Contender]:
    from benchmarks.libraries import cpprb, ours, plain_numpy, rlox, sb3, torchrl

    steps = data.episodes(run.size(size), envs, obs)
    # rlox has no dict observations.
    others = [rlox] * isinstance(obs, int) + [cpprb, sb3, torchrl, plain_numpy]
    return [
        (ours.sample_items if items else ours.sample)(steps, batch),
        *(library.sample(steps, batch) for library in others),
        plain_numpy.transition_floor(steps, batch),
    ]


def sample_n_step(run: Run, size: int = FULL, n_step: int = 3) -> list[Contender]:
    from benchmarks.libraries import ours, plain_numpy, sb3

    steps = data.episodes(run.size(size))
    return [
        ours.sample(steps, BATCH, n_step=n_step),
        sb3.sample_n_step(steps, BATCH, n_step=n_step),
        plain_numpy.transition_floor(steps, BATCH),
    ]


def add(
    run: Run,
    size: int = FULL,
    envs: int | None = None,
    obs: int | Mapping[str, int] = OBS,
) -> list[Contender]:
    """Add to a full buffer."""
    from benchmarks.libraries import cpprb, ours, plain_numpy, rlox, sb3, torchrl

    steps, tape = data.episodes(run.size(size), envs, obs), data.tape(envs, obs)
    libraries = [rlox] * isinstance(obs, int) + [cpprb, sb3, torchrl, plain_numpy]
    return [library.add(steps, tape) for library in (ours, *libraries)]


def add_float64_rewards(run: Run) -> list[Contender]:
    """Gymnasium's vector envs give float64 rewards, which are stored as float32."""
    from benchmarks.libraries import ours, plain_numpy, sb3

    steps, tape = data.episodes(run.size(TENTH), 8), data.tape(8)
    tape = tape._replace(reward=tape.reward.astype(np.float64))
    return [library.add(steps, tape) for library in (ours, sb3, plain_numpy)]


def sample_plainly(run: Run, size: int, batch: int, **shape: Any) -> list[Contender]:
    """A sample beside hand-written NumPy alone."""
    from benchmarks.libraries import ours, plain_numpy

    steps = data.episodes(run.size(size), **shape)
    return [ours.sample(steps, batch), replace(plain_numpy.sample(steps, batch), role="peer")]


def _window_floor(steps: rb.Step) -> Contender:
    from benchmarks.libraries import plain_numpy

    return plain_numpy.floor(
        data.nbytes(data.row(data.example(steps))), WINDOWS * LENGTH, data.nbytes(data.row(steps))
    )


def windows(run: Run) -> list[Contender]:
    from benchmarks.libraries import ours, torchrl

    steps, tape = data.episodes(run.size(FULL)), data.tape()
    return [
        ours.add_and_windows(steps, tape, "within"),
        torchrl.add_and_windows(steps, tape),
        _window_floor(steps),
    ]


def boundaries(run: Run, kind: str) -> list[Contender]:
    from benchmarks.libraries import ours

    steps, fewer, tape = data.episodes(run.size(FULL)), data.episodes(run.size(TENTH)), data.tape()
    return [
        ours.add_and_windows(steps, tape, kind),
        ours.add_and_windows(fewer, tape, kind).shown("replaybank, a tenth the size"),
        _window_floor(steps),
    ]


def prioritized(run: Run) -> list[Contender]:
    from benchmarks.libraries import cpprb, ours, plain_numpy, rlox

    steps = data.episodes(run.size(FULL))
    initial, updates = data.priorities(steps.reward.shape), data.priorities((64, BATCH))
    return [
        *(library.prioritized(steps, initial, updates) for library in (ours, cpprb, rlox)),
        plain_numpy.transition_floor(steps, BATCH),
    ]


def mostly_excluded(run: Run) -> list[Contender]:
    from benchmarks.libraries import ours

    steps = data.episodes(run.size(FULL))
    struck, whole = (rb.ReplayBuffer(steps.reward.size, sampler=rb.Weighted(), seed=0) for _ in range(2))
    for buffer in (struck, whole):
        buffer.extend(steps)
    struck.exclude(struck.ids(), mask=np.random.default_rng(0).random(len(struck)) < 0.99)
    check = partial(ours.check, steps=steps, size=BATCH)
    return [
        Contender(ours.NAME, partial(struck.sample, BATCH, gamma=data.GAMMA), "ours", check=check),
        Contender("replaybank, none excluded", partial(whole.sample, BATCH, gamma=data.GAMMA), check=check),
    ]


def update_states(run: Run) -> list[Contender]:
    """Write back the recurrent states of a batch of windows, as DreamerV3 does."""
    states = np.ones((run.size(4096, 2 * WINDOWS * LENGTH), run.size(10_240, 256)), np.float32)
    buffer = rb.SequenceBuffer(len(states))
    buffer.extend(states)
    rng = np.random.default_rng(0)
    rows = LENGTH * rng.permutation(len(states) // LENGTH)[:WINDOWS, None] + np.arange(LENGTH)
    ids, values = buffer.ids()[rows], rng.random((*rows.shape, states.shape[1]), np.float32)

    def check(_: None) -> None:
        np.testing.assert_array_equal(buffer.get(ids[:, 0], LENGTH).data, values)

    return [
        Contender("replaybank", partial(buffer.update, ids, values), "ours", check=check),
        Contender("array[rows] = values", partial(states.__setitem__, rows, values)),
    ]


def hindsight(run: Run) -> list[Contender]:
    from benchmarks.libraries import ours, plain_numpy, sb3

    steps = data.episodes(run.size(FULL), 64, data.GOAL_LEAVES)
    return [
        ours.sample(steps, BATCH, hindsight=rb.Hindsight(data.goal_reward)),
        sb3.sample_hindsight(steps),
        plain_numpy.transition_floor(steps, BATCH),
    ]


def gae(run: Run) -> list[Contender]:
    from benchmarks.libraries import rlox

    rollout = data.Rollout.make(128, 64)
    call = partial(rb.gae, *rollout.arguments(), gamma=data.GAMMA, gae_lambda=data.GAE_LAMBDA)
    return [
        Contender("replaybank", call, "ours", check=rollout.check),
        rlox.gae(rollout, np.float32),
        rlox.gae(rollout, np.float64),
    ]


def both_sizes(name: str, build: partial, speedup: float) -> list[Row]:
    """A row with its target at 2**20 steps, and the same at a tenth of that."""
    return [
        Row(name, build, speedup=speedup),
        Row(f"{name}, 1/10 size", partial(build, size=TENTH), seconds=2),
    ]


extra = partial(Row, group="extra", speedup=1)

ROWS = [
    *both_sizes("Host: sample items", partial(sample, items=True), 3),
    *both_sizes("Host: sample 1-step transitions", partial(sample), 3),
    *both_sizes("Host: sample 3-step transitions", partial(sample_n_step), 8),
    *both_sizes("Host: add one step", partial(add), 1.25),
    *both_sizes("Host: add 64 envs", partial(add, envs=64), 1),
    Row("Host: add + 16 'within' windows of 64", windows, speedup=5),
    *(
        Row(f"Host: boundaries='{kind}' at both sizes", partial(boundaries, kind=kind), seconds=1.5)
        for kind in BOUNDARIES
        if kind != "episode"  # It has a row of its own in host_chunks.py.
    ),
    Row("Host: prioritized sample + update", prioritized, speedup=5),
    Row("Host: hindsight sample", hindsight, speedup=10),
    Row("Host: GAE, 128 x 64", gae, speedup=2),
    extra("Host: sample from 4,096 steps", partial(sample, size=SMALL), speedup=1.3),
    extra("Host: sample a batch of 32", partial(sample, batch=32), speedup=1.7),
    extra("Host: sample a batch of 4,096", partial(sample, batch=4096)),
    extra("Host: sample 16-leaf observations, 1/10 size", partial(sample, size=TENTH, obs=MANY_LEAVES)),
    extra("Host: add one 16-leaf step, 1/10 size", partial(add, size=TENTH, obs=MANY_LEAVES)),
    extra("Host: sample from 1,024 envs", partial(sample, envs=1024)),
    extra("Host: add 1,024 envs", partial(add, envs=1024)),
    extra("Host: add 8 envs with float64 rewards", add_float64_rewards, seconds=1),
    extra("Host: sample 20-step transitions", partial(sample_n_step, size=TENTH, n_step=20), seconds=1),
    extra(
        "Host: sample 64 odd leaves",
        partial(sample_plainly, size=2**15, batch=BATCH, obs=ODD_LEAVES),
        seconds=1,
    ),
    extra(
        "Host: sample 32 from 16,384 envs",
        partial(sample_plainly, size=2**19, batch=32, envs=2**14),
        seconds=1,
    ),
    extra("Host: sample with 99% of the steps excluded", mostly_excluded, speedup=0.8),
    extra("Host: update 16 x 64 rows of 10,240 floats", update_states, speedup=0.67),
]
