"""A million calls of the compiled core, and a million that it refuses, leave no reference and no memory behind."""

import gc
import sys
import tracemalloc
from collections import namedtuple

import numpy as np
import pytest

import replaybank as rb
from replaybank.host.buffer import engine_of

CALLS = 1_000_000
Memory = namedtuple("Memory", "hidden cell")


class Loop:
    """Buffers and arguments that reach each branch of the core which makes or holds an object."""

    def __init__(self):
        stack = np.arange(24, dtype=np.uint8).reshape(2, 3, 4)
        extras = {"memory": Memory(np.zeros(2, np.float32), [1000.5]), "none": None}
        self.step = rb.Step(stack, 1000, 1000.5, stack + 1, False, False, extras)
        self.steps = rb.ReplayBuffer(16, frame_stack=4, stack_axis=-1, sampler=rb.Prioritized(), seed=0)
        self.item = np.ones((2, 3), np.float32)
        self.items = rb.ItemBuffer(16, num_envs=2, seed=0)
        self.empty = rb.ItemBuffer(16, example=self.item)
        self.steps.add(self.step._replace(terminated=True))
        self.items.add(self.item)
        self.ids, self.foreign = self.items.ids(), np.int32([[5, 1 << 20]])
        self.mask, self.wide, self.series = (
            np.ones(2, bool),
            self.item.astype(np.float64),
            np.ones(3, np.float32),
        )

    def accepted(self):
        """Pairs of a call and how often it comes in one round. The slow ones come seldom."""
        steps, items, series, flags = self.steps, self.items, self.series, np.zeros(3, bool)
        ended = self.step._replace(terminated=True)
        return [
            (lambda: steps.add(ended), 30),
            (lambda: items.add(self.item, self.mask), 30),
            (lambda: items.sample(2), 20),
            (lambda: steps.sample(2, gamma=0.5, n_step=2), 10),
            (lambda: items.add(self.wide), 2),
            (lambda: items.get(self.ids), 2),
            (lambda: rb.gae(series, series, series, flags, gamma=0.5, gae_lambda=0.5), 2),
            (lambda: items.extend(self.item[None]), 1),
            (lambda: items.update(self.ids, self.item), 1),
            (lambda: steps.sample_sequences(2, 2, "pad"), 1),
            (lambda: steps.update_priorities(steps.ids(1), series[:1]), 1),
        ]

    def refused(self):
        steps, items = self.steps, self.items
        # These fail at a late leaf, after the core has converted or copied an earlier one.
        late, other = self.step._replace(extras=self.step.extras | {"memory": Memory(self.item, [1])}), {}
        return [
            (lambda: items.sample(-1000), 30),
            (lambda: steps.sample(2, gamma=1000.5), 30),
            (lambda: self.empty.sample(2), 20),
            (lambda: items.add(self.series), 10),
            (lambda: items.add(self.wide, self.series), 4),
            (lambda: steps.add(late), 3),
            (lambda: steps.add(self.step._replace(extras=other)), 1),
            (lambda: items.get(self.foreign), 1),
            (lambda: items.extend(self.item), 1),
        ]

    def references(self):
        """Count the references to objects that outlive a call, which a leak would hold without any new memory."""
        dtypes = [np.dtype(kind) for kind in (bool, np.uint8, np.int32, np.int64, np.float32, np.float64)]
        engines = [engine_of(buffer) for buffer in (self.steps, self.items, self.empty)]
        parts = [
            part for e in engines for part in (e, e.store, e.store.checker, e.sampler, e.generator, e.lock)
        ]
        constants = [None, True, False, Memory, rb.Batch, rb.Transitions]
        extras = self.step.extras
        watched = [*vars(self).values(), *self.step, *extras["memory"], *dtypes, *parts, *constants]
        return np.array([sys.getrefcount(each) for each in watched])


def play(calls, count, refusals):
    """Make `count` calls, and return how many raised one of `refusals`."""
    round_, raised = [call for call, times in calls for _ in range(times)], 0
    for _ in range(count // len(round_)):
        for call in round_:
            try:
                call()
            except refusals:
                raised += 1
    return raised


@pytest.mark.parametrize("kind", ["accepted", "refused"])
def test_a_million_calls_leak_nothing(kind):
    loop = Loop()
    calls = getattr(loop, kind)()
    refusals = (TypeError, ValueError, rb.NotEnoughData) if kind == "refused" else ()
    play(calls, 5000, refusals)
    gc.collect()
    references, blocks = loop.references(), sys.getallocatedblocks()

    assert play(calls, CALLS, refusals) == (CALLS if refusals else 0)

    # The rarest call was made 10,000 times, so the least leak is far above these bounds.
    gc.collect()
    assert np.abs(loop.references() - references).max() < 100
    assert sys.getallocatedblocks() - blocks < 1000

    # Python's count of blocks leaves out large ones, and the data of arrays. Tracing sees both, but is slow.
    tracemalloc.start()
    try:
        play(calls, 1000, refusals)
        gc.collect()
        before = tracemalloc.get_traced_memory()[0]
        play(calls, 30_000, refusals)
        gc.collect()
        assert tracemalloc.get_traced_memory()[0] - before < 30_000  # Less than a byte for each call.
    finally:
        tracemalloc.stop()
