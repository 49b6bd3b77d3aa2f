"""Adding and sampling on JAX. Times are per iteration: one add of all envs, and one batch."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np
from optree import tree_map

from benchmarks import data
from benchmarks.data import BATCH, FULL, LENGTH, MANY_LEAVES, OBS, TENTH, WINDOWS
from benchmarks.harness import Contender, Row, Run
from replaybank import Step
from replaybank.core.options import BOUNDARIES

ENVS = 64


def _floor(steps: Step, batch: int, windows: bool = False) -> Contender:
    from benchmarks.libraries import jax_loop

    item_bytes = data.nbytes((data.row if windows else data.columns)(data.example(steps)))
    return jax_loop.floor(item_bytes, batch, data.nbytes(data.row(steps)))


def _of_transitions(steps: Step, batch: int, capacity: int | None = None, **options: Any) -> list[Any]:
    """Fill our buffer, which takes the options, and each peer's."""
    from benchmarks.libraries import flashbax, jax_rings, ours_jax

    return [
        ours_jax.transitions(steps, batch, capacity, **options),
        flashbax.transitions(steps, batch, capacity),
        *jax_rings.transitions(steps, batch, capacity),
    ]


def transitions(
    run: Run,
    size: int = FULL,
    batch: int = BATCH,
    envs: int = ENVS,
    obs: int | Mapping[str, int] = OBS,
    **loop: Any,
) -> list[Contender]:
    from benchmarks.libraries import jax_loop

    steps, tape = data.episodes(run.size(size), envs, obs), data.tape(envs, obs)
    buffers = _of_transitions(steps, batch)
    return [*(jax_loop.in_scan(buffer, tape, **loop) for buffer in buffers), _floor(steps, batch)]


def outside_jit(run: Run) -> list[Contender]:
    """Ours is called bare. A peer's two functions are jitted, since bare they copy the whole buffer."""
    from benchmarks.libraries import jax_loop

    steps, tape = data.episodes(run.size(FULL), ENVS), data.tape(ENVS)
    return [jax_loop.from_python(buffer, tape) for buffer in _of_transitions(steps, BATCH)]


def images(run: Run) -> list[Contender]:
    """Each env plays the same recording, from another place in it. The peers store whole stacks."""
    from benchmarks.libraries import jax_loop

    envs, batch = 8, 32
    games, capacity = data.breakout(run.size(500, 100)), run.size(32_768, 1024)
    games = games._replace(action=games.action.astype(np.int32))
    tape = tree_map(lambda leaf: np.stack([np.roll(leaf, 23 * env, axis=0) for env in range(envs)], 1), games)
    buffers = _of_transitions(tape, batch, capacity, frame_stack=4, episode_length=64)
    one = data.example(games)
    return [
        *(jax_loop.in_scan(buffer, tape, iterations=32) for buffer in buffers),
        jax_loop.floor(data.nbytes(data.columns(one)), batch, one.obs[0].nbytes * capacity),
    ]


def windows(run: Run) -> list[Contender]:
    from benchmarks.libraries import flashbax, jax_loop, jax_rings, ours_jax

    steps, tape = data.episodes(run.size(FULL), ENVS), data.tape(ENVS)
    buffers = [ours_jax.windows(steps), flashbax.windows(steps), *jax_rings.windows(steps)]
    return [
        *(jax_loop.in_scan(buffer, tape) for buffer in buffers),
        _floor(steps, WINDOWS * LENGTH, windows=True),
    ]


def boundaries(run: Run, kind: str) -> list[Contender]:
    from benchmarks.libraries import jax_loop, ours_jax

    steps, fewer, tape = (
        data.episodes(run.size(FULL), ENVS),
        data.episodes(run.size(TENTH), ENVS),
        data.tape(ENVS),
    )
    return [
        jax_loop.in_scan(ours_jax.windows(steps, kind), tape),
        jax_loop.in_scan(ours_jax.windows(fewer, kind), tape).shown("replaybank, a tenth the size"),
        _floor(steps, WINDOWS * LENGTH, windows=True),
    ]


def prioritized(run: Run, weighted: bool = True) -> list[Contender]:
    from benchmarks.libraries import flashbax, jax_loop, ours_jax

    steps, tape = data.episodes(run.size(FULL), ENVS), data.tape(ENVS)
    buffers = [
        ours_jax.prioritized(steps, BATCH, weighted),
        flashbax.prioritized(steps, BATCH, run.device, weighted),
    ]
    return [*(jax_loop.in_scan(buffer, tape) for buffer in buffers), _floor(steps, BATCH)]


def gae(run: Run, envs: int) -> list[Contender]:
    from benchmarks.libraries import ours_jax, rlax

    rollout = data.Rollout.make(128, envs)
    return [ours_jax.gae(rollout), rlax.gae(rollout)]


extra = partial(Row, group="extra", speedup=1)

ROWS = [
    Row("JAX: add 64 envs + sample", transitions, speedup=2),
    Row("JAX: add 64 envs + sample, 1/10 size", partial(transitions, size=TENTH), seconds=2),
    Row("JAX: add 64 envs + 16 windows of 64", windows, speedup=1.3),
    *(
        Row(f"JAX: boundaries='{kind}' at both sizes", partial(boundaries, kind=kind), seconds=1.5)
        for kind in BOUNDARIES
    ),
    Row("JAX: add 64 envs + prioritized sample + update", prioritized, speedup=2),
    Row("JAX: GAE, 128 x 64", partial(gae, envs=64), speedup=1),
    Row("JAX: GAE, 128 x 4,096", partial(gae, envs=4096), speedup=1),
    extra("JAX: add + sample from 4,096 steps", partial(transitions, size=4096)),
    extra("JAX: add + a batch of 32", partial(transitions, batch=32)),
    extra("JAX: add + a batch of 4,096", partial(transitions, batch=4096, iterations=32)),
    extra(
        "JAX: add + sample 16-leaf observations, 1/10 size", partial(transitions, size=TENTH, obs=MANY_LEAVES)
    ),
    extra("JAX: add + sample 48-float observations, 1/10 size", partial(transitions, size=TENTH, obs=48)),
    extra("JAX: add 1,024 envs + sample", partial(transitions, envs=1024)),
    extra("JAX: add 8 envs + sample 32 Atari transitions", images),
    # Few iterations, because XLA may copy a whole buffer in each.
    extra("JAX: sample, then add", partial(transitions, sample_first=True, iterations=16)),
    extra("JAX: prioritized, with an update that ignores the weights", partial(prioritized, weighted=False)),
    extra("JAX: add + sample, outside jit", outside_jit),
]
