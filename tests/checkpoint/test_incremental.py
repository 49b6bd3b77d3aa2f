"""A save writes about what changed, and gives back the space of what is gone."""

import tracemalloc

import jax
import numpy as np
import pytest
from support import HOST, JAX, TORCH, assert_same, take
from support.checkpoints import bytes_written, disk_bytes, load

import replaybank as rb

EXAMPLE = np.zeros(64, np.float32)


def items(*lead, seed=0):
    return np.random.default_rng([seed, *lead]).random((*lead, 64), np.float32)


@pytest.mark.parametrize("capacity", [2000, 1_000_000])
def test_ten_more_items_cost_little_more_than_their_bytes(capacity, tmp_path):
    buffer = rb.ItemBuffer(capacity)
    buffer.extend(items(1000))
    buffer.save(tmp_path)
    buffer.extend(items(10))
    assert bytes_written(buffer, tmp_path) < 5 * items(10).nbytes
    assert_same(rb.load(tmp_path).contents(), np.concatenate([items(1000), items(10)]))


def test_a_save_of_the_same_data_writes_only_the_manifest(runtime, tmp_path):
    buffer = runtime.ItemBuffer(2000, example=EXAMPLE)
    buffer.extend(items(2000))
    buffer.save(tmp_path)
    assert bytes_written(load(runtime, tmp_path), tmp_path) == (tmp_path / "replaybank.json").stat().st_size


def test_an_update_is_found_and_costs_its_block(runtime, tmp_path):
    buffer, expected = runtime.ItemBuffer(2000, example=EXAMPLE), items(2000)
    buffer.extend(expected)
    buffer.save(tmp_path)
    buffer.update(buffer.ids()[777], EXAMPLE)
    expected[777] = 0
    assert bytes_written(buffer, tmp_path) < 0.04 * expected.nbytes
    assert_same(rb.load(tmp_path).contents(), expected)


@pytest.mark.parametrize("runtime", [HOST, TORCH], ids=lambda runtime: runtime.name)
def test_a_new_label_on_an_old_episode_is_found_and_costs_its_block(runtime, tmp_path):
    obs, numbers = items(2001), np.arange(2000, dtype=np.int32)
    steps = rb.Step(obs[:-1], numbers, obs[1:, 0], obs[1:], numbers % 200 == 99, numbers % 200 == 199)
    buffer = runtime.ReplayBuffer(2000, example=take(steps, 0))
    buffer.extend(steps)
    buffer.save(tmp_path)
    buffer.update(buffer.ids()[[699, 799]], terminated=[False, True])
    steps.terminated[[699, 799]] = False, True
    assert bytes_written(buffer, tmp_path) < 0.08 * obs.nbytes
    loaded = rb.load(tmp_path)
    assert_same(loaded.contents(), steps)
    assert loaded.episodes().length.tolist() == [100] * 20


def test_forks_of_a_jax_state_with_equal_counters_do_not_mix(tmp_path):
    holder = JAX.ItemBuffer(2000, example=EXAMPLE)
    for seed in (1, 2):
        state = holder.buffer.extend(jax.tree.map(jax.numpy.copy, holder.state), items(2000, seed=seed))
        holder.buffer.save(state, tmp_path)
    assert_same(load(JAX, tmp_path).contents(), items(2000, seed=2))
    assert disk_bytes(tmp_path) < 1.05 * items(2000).nbytes


def test_another_buffer_replaces_a_checkpoint_whole(tmp_path):
    for data in (items(100), items(100).view(np.int32), items(100)[:, :7], items(3)):
        buffer = rb.ItemBuffer(100)
        buffer.extend(data)
        buffer.save(tmp_path)
        assert_same(rb.load(tmp_path).contents(), data)


@pytest.mark.parametrize("envs", [1, 16])
def test_one_percent_of_new_data_costs_under_five_even_when_envs_drift_apart(envs, tmp_path):
    buffer, rng = rb.ItemBuffer(32_000, envs), np.random.default_rng(0)
    buffer.extend(items(32_000 // envs, envs))
    whole, written = bytes_written(buffer, tmp_path), []
    for seed in range(40):
        mask = rng.random((640 // envs, envs)) < np.linspace(0.5, 0.1, envs)
        buffer.extend(items(*mask.shape, seed=seed), mask)
        written.append(bytes_written(buffer, tmp_path))
        assert disk_bytes(tmp_path) < 1.25 * whole
    assert np.mean(written) < 0.05 * whole
    assert_same(rb.load(tmp_path).contents(), buffer.contents())
    buffer.clear()
    buffer.save(tmp_path)
    assert disk_bytes(tmp_path) < 2000


def test_many_small_saves_and_many_envs_leave_few_files(tmp_path):
    buffer = rb.ItemBuffer(10_000)
    for seed in range(70):
        buffer.extend(items(64, seed=seed))
        buffer.save(tmp_path / "often")
    assert len(list((tmp_path / "often").iterdir())) < 40
    assert_same(rb.load(tmp_path / "often").contents(), buffer.contents())
    buffer = rb.ItemBuffer(10_000, 1024)
    buffer.extend(items(7, 1024))
    buffer.save(tmp_path / "wide")
    assert len(list((tmp_path / "wide").iterdir())) < 8
    assert_same(rb.load(tmp_path / "wide").contents(), buffer.contents())


def test_a_stack_takes_one_frame_a_step_and_saving_takes_no_second_copy(tmp_path):
    frames = np.random.default_rng(0).integers(256, size=(4004, 128, 128), dtype=np.uint8)
    stacks = np.moveaxis(np.lib.stride_tricks.sliding_window_view(frames, 4, axis=0), -1, 1)
    zeros = np.zeros(4000, np.int32)
    buffer = rb.ReplayBuffer(4000, frame_stack=4)
    buffer.extend(rb.Step(stacks[:-1], zeros, zeros, stacks[1:], zeros))
    buffer.save(tmp_path / "warm")
    tracemalloc.start()
    try:
        buffer.save(tmp_path / "measured")
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < buffer.nbytes / 3
    assert disk_bytes(tmp_path / "measured") < 1.01 * frames.nbytes
    loaded = rb.load(tmp_path / "measured")
    assert_same(loaded.get(loaded.ids()[::37], gamma=1.0).next_obs, stacks[1::37])
