"""Buffers with their models, filled with histories that hold every kind of ending."""

import numpy as np

import replaybank as rb
from support.pair import Pair
from support.streams import Rows, Steps

HISTORIES = [
    "..T.....U..-...T.x..T...",
    ".T..j.-.-T..-.U.j...TT.U",
    "--.---.---T----.--.--.-.",
]
"""Of three envs with 11 slots each, two wrap. See `Source` and `Steps` for the letters."""


def samplers(period=1):
    return {
        "uniform": rb.Uniform(period=period),
        "prioritized": rb.Prioritized(period=period),
        "recent": rb.Recent(newest=24, half_life=9, period=period),
    }


def stacked(frames):
    return {"pixels": np.uint8([[n % 256, n // 256] for n in frames]), "state": np.float32(frames[-1:])}


def empty(runtime, kind, sampler, capacity=33, num_envs=3):
    """Return a `Pair` and the source of its writes. A `ReplayBuffer` has frame stacks."""
    if kind == "ReplayBuffer":
        source, options = Steps(num_envs, stacked, depth=2), {"frame_stack": {"pixels": 2}}
    else:
        source, options = Rows(num_envs), {}
    pair = Pair.make(runtime, kind, capacity, num_envs, example=source.example, sampler=sampler, **options)
    return pair, source


def vary_priorities(pair, seed=0):
    if isinstance(pair.model.sampler, rb.Prioritized):
        ids = pair.slot_ids()
        pair.update_priorities(ids, np.float32(np.random.default_rng(seed).uniform(0.2, 5, ids.shape[:-1])))


def filled(runtime, kind, sampler):
    pair, source = empty(runtime, kind, sampler)
    source.play(pair, zip(*HISTORIES, strict=True))
    vary_priorities(pair)
    return pair


def rows_of(runtime, *episodes, capacity=20, running=False, **options):
    """A `SequenceBuffer` of rows whose `obs` and `action` are the given numbers."""

    def row(number):
        return {"obs": np.int32(number), "action": np.int32(number)}

    buffer = runtime.SequenceBuffer(capacity, example=row(0), **options)
    for episode in episodes:
        for number in episode:
            buffer.add(
                row(number),
                done=np.bool_(number == episode[-1] and not (running and episode is episodes[-1])),
            )
    return buffer
