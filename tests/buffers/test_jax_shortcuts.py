"""The JAX paths that only many envs, large tables or a certain order of calls take."""

import contextlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import JAX, NStep, Pair, Steps, assert_same

import replaybank as rb
import replaybank.jax as rbx
from replaybank.device.store.format import MANY_ENVS

KEY = jax.random.key(0)


@pytest.mark.parametrize("unequal", [False, True])
def test_draw_among_many_envs_is_even_and_the_same_under_vmap(unequal):
    buffer = rbx.ItemBuffer(48, 16)
    items = np.arange(32, dtype=np.int32).reshape(2, -1)
    state, mask = buffer.init(items[0, 0]), (items % 5 > 0) | (not unequal)
    assert not buffer.sample(state, KEY, 4096).mask.any()
    state = buffer.extend(state, items, mask)

    drawn = buffer.sample(state, KEY, 4096).data
    values, counts = np.unique(drawn, return_counts=True)
    assert values.tolist() == items[mask].tolist()
    np.testing.assert_allclose(counts, 4096 / mask.sum(), rtol=0.35)
    assert_same(jax.vmap(lambda key: buffer.sample(state, key, 4096).data)(KEY[None])[0], drawn)


def test_rows_of_very_many_envs_follow_the_model_and_are_saved(tmp_path):
    steps, sampler = Steps(MANY_ENVS), rb.Prioritized()
    pair = Pair.make(JAX, "ReplayBuffer", 2 * MANY_ENVS, MANY_ENVS, example=steps.example, sampler=sampler)
    steps.play(pair, [word * (MANY_ENVS // 4) for word in ("...-", ".T--", "j..-", "..-.")])
    pair.update_priorities(pair.slot_ids(), np.arange(2.0 * MANY_ENVS).reshape(2, -1) % 3 * 4 + 1)
    pair.check_sample(NStep(2), 8192, ask=False)
    pair.buffer.save(tmp_path / "saved")
    assert_same(rb.load(tmp_path / "saved").contents(), pair.model.contents())


def test_few_rows_of_a_large_table_come_back():
    buffer, items = rbx.ItemBuffer(2**17), np.arange(12, dtype=np.int32).reshape(6, 2)
    state = buffer.extend(buffer.init(items[0]), items)
    expected = np.concatenate([0 * items[:1], items])
    assert_same(np.asarray(buffer.get(state, buffer.ids(state, newest=7)).data), expected)


def test_few_rows_of_a_large_table_come_back_on_a_mesh_with_explicit_axes():
    buffer = rbx.ItemBuffer(2**17)
    with jax.set_mesh(jax.make_mesh((1,), ("device",), axis_types=(jax.sharding.AxisType.Explicit,))):
        assert buffer.sample(buffer.add(buffer.init(np.int32(0)), 7), KEY, 2).data.tolist() == [7, 7]


@pytest.mark.parametrize("way", ["alone", "vmap", "shard_map", "explicit mesh"])
def test_prefetched_rows_of_a_large_table_come_back(way):
    buffer, items = rbx.ItemBuffer(2**14), np.arange(6 * 40, dtype=np.float32).reshape(6, 40)

    def read(items):
        state = buffer.extend(buffer.init(np.zeros(40, np.float32)), items)
        return buffer.get(state, buffer.ids(state, newest=7)).data

    split, kinds = jax.sharding.PartitionSpec("device"), jax.sharding.AxisType
    kind = kinds.Explicit if way == "explicit mesh" else kinds.Auto
    mesh = jax.make_mesh((1,), ("device",), axis_types=(kind,))
    if way == "vmap":
        got = jax.jit(jax.vmap(read))(items[None])[0]
    elif way == "shard_map":
        got = jax.jit(jax.shard_map(read, mesh=mesh, in_specs=split, out_specs=split))(items)
    else:
        with contextlib.nullcontext() if way == "alone" else jax.set_mesh(mesh):
            got = read(items)
    assert_same(np.asarray(got), np.concatenate([0 * items[:1], items]))


def test_windows_of_a_large_table_are_right_in_one_piece_across_the_end_and_when_stale():
    buffer, rows = rbx.SequenceBuffer(2**17), np.arange(2**17 + 4, dtype=np.int32)
    state = buffer.extend(buffer.init(rows[0]), rows)
    ids = buffer.ids(state, newest=10)
    for starts in [0, 3], [7, 4], [1, 5], [2, 8]:
        expected = [rows[start - 10 :][:3].tolist() if start < 8 else [0] * 3 for start in starts]
        assert buffer.get(state, ids[np.array(starts)], 3).data.tolist() == expected


def sample_then_add(buffer, state, key, item):
    batch = buffer.sample(state, key, 4)
    return buffer.add(state, item), batch.data


def test_batch_drawn_before_an_add_does_not_hold_it_and_a_shared_state_stays_shared():
    buffer = rbx.ItemBuffer(1)
    state = buffer.add(buffer.init(np.int32(0)), 1)
    once = jax.jit(lambda state, key: sample_then_add(buffer, state, key, np.int32(2)))
    state, drawn = jax.vmap(once, (None, 0), (None, 0))(state, jax.random.split(KEY, 2))
    assert (drawn.tolist(), buffer.contents(state).tolist()) == ([[1] * 4] * 2, [2])


def test_mapped_states_are_sampled_and_then_added_to_inside_a_map_that_shares_them():
    buffer = rbx.ItemBuffer(1)
    states = jax.vmap(lambda item: buffer.add(buffer.init(np.int32(0)), item))(jnp.array([1, 2]))

    def seed(state, key):
        state, drawn = sample_then_add(buffer, state, key, np.int32(3))
        return buffer.sample(state, KEY, 1).data, drawn

    run = jax.vmap(jax.jit(lambda key, states: jax.vmap(seed, (0, None))(states, key)), (0, None), (None, 0))
    later, drawn = run(jax.random.split(KEY, 3), states)
    assert (later.tolist(), drawn.tolist()) == ([[3], [3]], [[[1] * 4, [2] * 4]] * 3)


def test_state_that_all_devices_share_stays_shared_after_each_has_sampled():
    buffer, same, split = (
        rbx.ItemBuffer(1),
        jax.sharding.PartitionSpec(),
        jax.sharding.PartitionSpec("device"),
    )
    run = jax.shard_map(
        lambda state, keys: sample_then_add(buffer, state, keys[0], np.int32(2)),
        mesh=jax.sharding.Mesh(jax.devices()[:1], ("device",)),
        in_specs=(same, split),
        out_specs=(same, split),
    )
    state, drawn = jax.jit(run)(buffer.add(buffer.init(np.int32(0)), 1), KEY[None])
    assert (drawn.tolist(), buffer.contents(state).tolist()) == ([1] * 4, [2])


def test_read_in_an_inner_trace_leaks_no_tracer():
    buffer = rbx.ItemBuffer(1)

    @jax.jit
    def run(state):
        drawn = jax.lax.cond(
            buffer.can_sample(state), lambda: buffer.sample(state, KEY, 1).data, lambda: jnp.zeros(1)
        )
        return buffer.add(state, drawn[0] + 1)

    with jax.checking_leaks():
        assert buffer.contents(run(buffer.add(buffer.init(0.0), 1.0))).tolist() == [2]


def test_jitted_function_may_close_over_the_state_and_the_key():
    buffer = rbx.ItemBuffer(1)
    state = buffer.add(buffer.init(np.int32(0)), 1)
    later, drawn = jax.jit(lambda: sample_then_add(buffer, state, KEY, 2))()
    assert (drawn.tolist(), buffer.contents(later).tolist()) == ([1] * 4, [2])
    assert buffer.contents(state).tolist() == [1]


def test_unmasked_extend_leaves_xla_no_running_sum_of_constants_to_work_out():
    buffer = rbx.ItemBuffer(64, 4)
    state, items = buffer.init(np.int32(0)), np.zeros((8, 4), np.int32)
    assert "cumsum" in str(jax.make_jaxpr(buffer.extend)(state, items, items == 0))
    program = str(jax.make_jaxpr(buffer.extend)(state, items))
    assert "cumsum" not in program and "cummax" not in program


@pytest.fixture
def as_on_a_gpu(monkeypatch):
    """Run what is compiled for a GPU, on whatever device there is."""

    def choose(*operands, default, cuda=None, **others):
        return (cuda or default)(*operands)

    monkeypatch.setattr(jax.lax, "platform_dependent", choose)
    jax.clear_caches()
    yield
    jax.clear_caches()


@pytest.mark.parametrize(("slots", "depth"), [(1, 1), (3, 2)])
def test_ways_taken_on_a_gpu_follow_the_model(as_on_a_gpu, slots, depth):
    steps = Steps(20, depth=depth)
    pair = Pair.make(JAX, "ReplayBuffer", 20 * slots, 20, depth, example=steps.example, episode_length=1)
    for word in "...-", ".T--", "j..-", "..-.", ".jj.":
        steps.add(pair, word * 5)
        assert_same(pair.buffer.contents(), pair.model.contents())
    pair.check_sample(NStep(2), 8192, ask=False)
