"""Chunks, cursors, future steps and periods under JAX's transformations, and in its 32 bits."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import serialization

import replaybank.jax as rbx
from replaybank.jax import sharding

ROW = np.int32(0)


def test_a_cursor_chunks_and_future_steps_go_through_vmap_and_scan():
    buffer = rbx.SequenceBuffer(8, sampler=rbx.Uniform(period=2))

    def turn(carry, inputs):
        (state, cursor), (row, key) = carry, inputs
        state = buffer.add(state, row, done=row % 5 == 4)
        windows, cursor = buffer.unread(state, cursor, 1, 3, overlap=1)
        chunks = buffer.sample_chunks(state, key, 4, {"": [-1, 0, 1]}, margin=(1, 0))
        later, distance = buffer.future_ids(state, key, chunks.ids, decay=1 / (row + 2))
        return (state, cursor), (windows, chunks, buffer.get_chunks(state, later, {"": 0}).data[""], distance)

    def run(first):
        state, keys = buffer.init(ROW), jax.random.split(jax.random.key(first), 12)
        return jax.lax.scan(turn, (state, buffer.cursor(state)), (first + jnp.arange(12), keys))[1]

    windows, chunks, future, distance = jax.device_get(jax.jit(jax.vmap(run))(jnp.array([0, 100])))
    for seed, first in enumerate([0, 100]):
        read = windows.data[seed][windows.mask[seed]] - first
        assert read.tolist() == [start + k for start in range(0, 10, 2) for k in range(3)]
    assert chunks.mask[:, 2:].all() and not chunks.mask[:, :2].any()
    before, now, _ = chunks.data[""][chunks.mask].T
    assert set((now % 5).tolist()) == {2, 4} and (before == now - 1).all()
    assert (future[chunks.mask] == now + distance[chunks.mask]).all()
    assert (future[chunks.mask] // 5 == now // 5).all()


def test_chunks_read_no_table_of_another_field():
    obs = {"pixels": np.zeros(2048, np.uint8), "state": np.float32(0)}
    buffer = rbx.ReplayBuffer(64)
    state = jax.eval_shape(lambda: buffer.init(rbx.Step(obs, 0, 0.0, obs, False)))

    def reads_pixels(path):
        draw = jax.jit(lambda state: buffer.sample_chunks(state, jax.random.key(0), 2, {path: [0, 1]}))
        return "x2048xui8" in draw.lower(state).as_text()

    assert [reads_pixels(path) for path in ("obs/state", "action", "obs")] == [False, False, True]


def test_a_loop_with_a_prioritized_period_and_chunks_copies_no_table():
    slots = 2**22
    buffer = rbx.SequenceBuffer(slots, 4, sampler=rbx.Prioritized(period=4))

    def turn(state, key):
        state = buffer.add(state, jnp.zeros(4, jnp.int32))
        chunks = buffer.sample_chunks(state, key, 8, {"": [-1, 3]})
        return buffer.update_priorities(state, chunks.ids, chunks.weight), chunks

    loop = jax.jit(lambda *a: jax.lax.scan(turn, *a), donate_argnums=0)
    state, keys = jax.eval_shape(lambda: buffer.init(ROW)), jax.random.split(jax.random.key(0), 3)
    memory = loop.lower(state, keys).compile().memory_analysis()
    assert memory.temp_size_in_bytes + memory.output_size_in_bytes - memory.alias_size_in_bytes < slots


@pytest.mark.parametrize(("low", "high"), [(-(2**31) + 9, 0), (5, 1), (5, 7)])
def test_a_cursor_more_than_2_to_the_31_steps_behind_goes_on_from_the_oldest_step(low, high):
    buffer = rbx.SequenceBuffer(4)
    state = buffer.init(ROW)
    cursor = buffer.cursor(state)
    # No test can write that much, so this one moves the two words of the next id.
    state = dataclasses.replace(state, counters=state.counters.at[2:4, 0].set(np.int32([low, high])))
    windows, cursor = buffer.unread(buffer.extend(state, np.arange(6, dtype=np.int32)), cursor, 1, 2)
    assert windows.data.tolist() == [[2, 3]] and cursor.skipped > 2**31 - 10


def test_a_saved_state_is_refused_by_priorities_of_another_period():
    one, other = (rbx.SequenceBuffer(4, sampler=rbx.Prioritized(period=k)).init(ROW) for k in (1, 2))
    with pytest.raises(ValueError, match="expected a saved state of"):
        serialization.from_bytes(other, serialization.to_bytes(one))


@pytest.mark.parametrize(
    ("sampler", "boundaries", "starts"),
    [(rbx.Uniform(period=2), "pad", [3, 2]), (rbx.Uniform(), "episode", [3, 1])],
)
def test_shards_are_weighted_by_their_steps_on_the_period_or_their_episodes(sampler, boundaries, starts):
    buffer = rbx.SequenceBuffer(4, sampler=sampler)

    def draw(done):
        state = buffer.extend(buffer.init(ROW), jnp.arange(4), done=done)
        return sharding.sample(buffer, state, jax.random.key(0), 1, 1, boundaries, axis="shard").weight[0]

    weights = jax.jit(jax.vmap(draw, axis_name="shard"))(np.array([[1, 1, 0, 1], [0, 0, 0, 1]], bool))
    np.testing.assert_allclose(weights, 2 * np.array(starts) / sum(starts), rtol=1e-5)
