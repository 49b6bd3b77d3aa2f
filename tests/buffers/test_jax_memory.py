"""A JAX write makes no copy of the storage, judged by the memory of the compiled program.

`make test-xla-gpu` runs these tests on programs that are compiled for a GPU.
"""

import jax
import numpy as np
import pytest
from support import Rows, Steps
from support.xla import compiled

import replaybank as rb
import replaybank.jax as rbx

# With one byte a slot as the limit, a copy of even the narrowest column shows.
CAPACITY = 2**22


def fresh_bytes(function, buffer, example, *arguments, seeds=None):
    """The bytes that `function(state, *arguments)` needs beyond the donated state."""
    state = jax.eval_shape(lambda: buffer.init(example))
    if seeds:
        state = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct((seeds, *leaf.shape), leaf.dtype), state)
    memory = compiled(function, state, *arguments).memory_analysis()
    return memory.temp_size_in_bytes + memory.output_size_in_bytes - memory.alias_size_in_bytes


def test_the_measure_notices_a_copy():
    buffer = rbx.ItemBuffer(CAPACITY)
    assert fresh_bytes(lambda state: (buffer.add(state, 1), state), buffer, np.uint8(0)) >= CAPACITY


PRIORITIZED = rb.Prioritized()
CASES = {
    "items": (rbx.ItemBuffer(CAPACITY), Rows(episodes=False), {}),
    "prioritized rows": (
        rbx.SequenceBuffer(CAPACITY, 4, sampler=PRIORITIZED),
        Rows(4),
        {"length": 8, "boundaries": "pad"},
    ),
    "steps": (rbx.ReplayBuffer(CAPACITY), Steps(), {"gamma": 0.9}),
    "prioritized stacks": (
        rbx.ReplayBuffer(CAPACITY, 4, 3, sampler=PRIORITIZED),
        Steps(4, np.float32, depth=3),
        {"gamma": 0.9, "n_step": 3},
    ),
}


@pytest.mark.parametrize("write", ["add", "extend", "update"])
@pytest.mark.parametrize(("buffer", "source", "read"), CASES.values(), ids=CASES)
def test_write_is_in_place(buffer, source, read, write):
    word = "." * (buffer.num_envs or 1)

    def run(state, x, mask, options):
        if write != "update":
            return getattr(buffer, write)(state, x, mask, **options)
        state = buffer.update(state, buffer.ids(state, newest=3), getattr(x, "extras", x))
        return state if isinstance(buffer, rbx.ItemBuffer) else buffer.cut(state, mask[0])

    arguments = source.one(word) if write == "add" else source.many([word] * 3)
    assert fresh_bytes(run, buffer, source.example, *arguments) < CAPACITY


def fresh_bytes_of_training(buffer, example, writes, read, add_last=False):
    def iteration(state, arguments):
        key, (x, mask, options) = arguments
        if not add_last:
            state = buffer.add(state, x, mask, **options)
        record = buffer.sample(state, key, 8, **read)
        loss = sum(abs(leaf * 1.0).reshape(8, -1).sum(1) for leaf in jax.tree.leaves(record))
        if buffer.sampler == PRIORITIZED:
            state = buffer.update_priorities(state, getattr(record, "start", record.ids), loss)
        return buffer.add(state, x, mask, **options) if add_last else state, loss

    arguments = jax.random.split(jax.random.key(0), 3), writes
    return fresh_bytes(lambda *a: jax.lax.scan(iteration, *a), buffer, example, arguments)


@pytest.mark.parametrize(("buffer", "source", "read"), CASES.values(), ids=CASES)
def test_training_loop_under_scan_is_in_place(buffer, source, read):
    writes = source.many(["." * (buffer.num_envs or 1)] * 3)
    assert fresh_bytes_of_training(buffer, source.example, writes, read) < CAPACITY


@pytest.mark.parametrize("case", ["steps", "prioritized stacks"])
def test_training_loop_that_samples_before_it_adds_is_in_place(case):
    buffer, source, read = CASES[case]
    writes = source.many(["." * (buffer.num_envs or 1)] * 3)
    assert fresh_bytes_of_training(buffer, source.example, writes, read, add_last=True) < CAPACITY


def test_loop_that_evicts_steps_and_prefetches_their_frames_is_in_place():
    buffer, obs = rbx.ReplayBuffer(CAPACITY, episode_length=64), np.zeros(40, np.float32)
    step = rb.Step(obs, np.int32(0), np.float32(0), obs, False, False)

    def iteration(state, key):
        batch = buffer.sample(state, key, 8, gamma=0.9)
        return buffer.add(state, step), batch

    keys = jax.random.split(jax.random.key(0), 3)
    assert fresh_bytes(lambda *a: jax.lax.scan(iteration, *a), buffer, step, keys) < CAPACITY


def test_loop_that_draws_whole_windows_updates_them_and_then_adds_is_in_place():
    buffer, row = rbx.SequenceBuffer(CAPACITY), np.int32(0)

    def iteration(state, key):
        windows = buffer.sample(state, key, 4, 8)
        return buffer.add(buffer.update(state, windows.ids, np.ones((4, 8), np.int32)), row), windows

    keys = jax.random.split(jax.random.key(0), 3)
    assert fresh_bytes(lambda *a: jax.lax.scan(iteration, *a), buffer, row, keys) < CAPACITY


def test_training_loop_with_an_exact_pass_over_the_starts_copies_no_rows():
    # The pass needs a few numbers for each slot, so here the rows are made much wider than that.
    buffer, rows = rbx.SequenceBuffer(CAPACITY, sampler=PRIORITIZED), np.zeros((3, 32), np.float32)
    needed = fresh_bytes_of_training(buffer, rows[0], (rows, None, {}), {"length": 8, "boundaries": "within"})
    assert needed < CAPACITY * rows[0].nbytes / 4


@pytest.mark.parametrize(("buffer", "source", "read"), CASES.values(), ids=CASES)
def test_updates_that_owe_nothing_to_the_batch_but_its_ids_are_in_place(buffer, source, read):
    def iteration(state, arguments):
        key, (x, mask, options) = arguments
        state = buffer.add(state, x, mask, **options)
        ready, record = buffer.can_sample(state), buffer.sample(state, key, 8, **read)
        state = buffer.update(state, record.ids, {"n": np.ones(record.ids.shape[:-1], np.int32)})
        if buffer.sampler == PRIORITIZED:
            state = buffer.update_priorities(state, getattr(record, "start", record.ids), np.ones(8))
        return state, (ready, record)

    arguments = jax.random.split(jax.random.key(0), 3), source.many(["." * (buffer.num_envs or 1)] * 3)
    assert fresh_bytes(lambda *a: jax.lax.scan(iteration, *a), buffer, source.example, arguments) < CAPACITY


def fresh_bytes_of_loop(iteration, buffer, source, seeds=None):
    """Scan `iteration(state, key)` after an `add`, for one buffer or under `vmap` for several."""

    def turn(state, arguments):
        key, (x, mask, options) = arguments
        return iteration(buffer.add(state, x, mask, **options), key)

    def train(state, key):
        writes = source.many(["." * (buffer.num_envs or 1)] * 3)
        return jax.lax.scan(turn, state, (jax.random.split(key, 3), writes))

    if seeds is None:
        return fresh_bytes(train, buffer, source.example, jax.random.key(0))
    return fresh_bytes(
        jax.vmap(train), buffer, source.example, jax.random.split(jax.random.key(0), seeds), seeds=seeds
    )


def errors_of(record):
    return sum(abs(leaf * 1.0).reshape(8, -1).sum(1) for leaf in jax.tree.leaves(record))


PRIORITIZED_CASES = {
    "items": (rbx.ItemBuffer(CAPACITY, sampler=PRIORITIZED), Rows(episodes=False), {}),
    "rows": CASES["prioritized rows"],
    "stacks": CASES["prioritized stacks"],
}


@pytest.mark.parametrize("case", PRIORITIZED_CASES)
def test_loop_that_draws_a_second_batch_before_its_updates_is_in_place(case):
    buffer, source, read = PRIORITIZED_CASES[case]

    def iteration(state, key):
        first, second = (buffer.sample(state, own, 8, **read) for own in jax.random.split(key))
        state = buffer.update_priorities(state, getattr(first, "start", first.ids), errors_of(first))
        state = buffer.update(state, first.ids, {"n": np.ones(first.ids.shape[:-1], np.int32)})
        return state, errors_of(second)

    assert fresh_bytes_of_loop(iteration, buffer, source) < CAPACITY


def test_loop_that_excludes_steps_of_its_batch_is_in_place():
    buffer, source = rbx.ItemBuffer(CAPACITY, sampler=rbx.Weighted()), Rows(episodes=False)

    def iteration(state, key):
        batch = buffer.sample(state, key, 8)
        state = buffer.update_priorities(state, batch.ids, errors_of(batch))
        state = buffer.exclude(state, batch.ids, mask=errors_of(batch) > 3)
        return buffer.include(state, buffer.ids(state, newest=2)), errors_of(batch)

    assert fresh_bytes_of_loop(iteration, buffer, source) < CAPACITY


@pytest.mark.parametrize("case", ["steps", "prioritized stacks"])
def test_loop_that_rewrites_the_rewards_of_its_batch_is_in_place(case):
    buffer, source, read = CASES[case]

    def iteration(state, key):
        batch = buffer.sample(state, key, 8, **read)
        return buffer.update(state, batch.ids, reward=np.ones(8, np.float32)), errors_of(batch)

    assert fresh_bytes_of_loop(iteration, buffer, source) < CAPACITY


@pytest.mark.parametrize("seeds", [None, 2])
@pytest.mark.parametrize("case", ["items", "stacks"])
def test_manuals_recipe_for_waiting_until_the_buffer_is_ready_is_in_place(case, seeds):
    buffer, source, read = PRIORITIZED_CASES[case]

    def iteration(state, key):
        ready, batch = buffer.can_sample(state), buffer.sample(state, key, 8, **read)
        errors = jax.lax.cond(ready, errors_of, lambda batch: np.zeros(8, np.float32), batch)
        state = buffer.update_priorities(state, batch.ids, errors, mask=ready)
        return buffer.update(state, batch.ids, {"n": errors.astype(np.int32)}, mask=ready), errors

    assert fresh_bytes_of_loop(iteration, buffer, source, seeds) < CAPACITY
