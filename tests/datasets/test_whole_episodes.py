"""What `from_dataset` and the exports keep whole: episodes, task texts and the frame rate."""

import re
import tracemalloc

import numpy as np
import pytest
from support import assert_same
from support import dataset_files as files
from support import robot_files as robots
from support.dataset_files import counting

import replaybank as rb
from replaybank import datasets
from replaybank.cli import main
from replaybank.datasets.feed import Feed
from replaybank.datasets.files import arrays


def of_lengths(lengths):
    return counting(range(sum(lengths)), terminals=np.cumsum(lengths) - 1)


def episodes_in(source):
    return sorted(episode.obs.tolist() for episode in datasets.read(source))


def test_envs_get_whole_episodes(runtime):
    source = of_lengths([3 + number % 7 for number in range(50)])
    buffer = runtime.adapted(runtime.module.ReplayBuffer.from_dataset, source, num_envs=16)
    steps = buffer.contents()
    assert (steps.terminated.sum(), steps.truncated.sum()) == (50, 0)
    stored = np.split(steps.obs, np.flatnonzero(steps.terminated)[:-1] + 1)
    assert sorted(episode.tolist() for episode in stored) == episodes_in(source)


def test_more_envs_than_episodes_get_one_each_or_none():
    source = of_lengths([30, 5, 12])
    assert episodes_in(rb.ReplayBuffer.from_dataset(source, num_envs=64)) == episodes_in(source)


@pytest.mark.parametrize("lengths", [[3, 3, 2, 2, 2], [1, 1, 2], [4, 1, 2, 5], [5, 2, 2, 4, 3, 2]])
def test_a_capacity_that_holds_the_episodes_only_in_another_order_is_enough(lengths):
    buffer = rb.ReplayBuffer.from_dataset(of_lengths(lengths), sum(lengths), num_envs=2)
    assert episodes_in(buffer) == episodes_in(of_lengths(lengths))


def test_a_capacity_that_would_split_an_episode_is_refused_with_one_that_does_not():
    source = of_lengths([4, 4, 4])
    with pytest.raises(
        ValueError, match=r"capacity: expected at least 16, .* whole episodes .* got 14"
    ) as caught:
        rb.ReplayBuffer.from_dataset(source, 14, num_envs=2)
    capacity = int(re.findall(r"\d+", str(caught.value))[0])
    assert episodes_in(rb.ReplayBuffer.from_dataset(source, capacity, num_envs=2)) == episodes_in(source)


def test_the_slots_that_whole_episodes_leave_empty_do_not_cost_the_extras():
    source = of_lengths([4, 4, 4]) | {"infos": np.arange(12)}
    assert sorted(rb.ReplayBuffer.from_dataset(source, num_envs=2).contents().extras["infos"]) == list(
        range(12)
    )


def test_convert_widens_a_checkpoint_whose_episodes_do_not_fit_other_envs(tmp_path):
    rb.ReplayBuffer.from_dataset(of_lengths([4, 4, 4])).save(tmp_path / "a")
    assert main(["convert", str(tmp_path / "a"), str(tmp_path / "b"), "--num-envs", "2"]) == 0
    assert episodes_in(rb.load(tmp_path / "b")) == episodes_in(of_lengths([4, 4, 4]))


@pytest.fixture(scope="module")
def recording(tmp_path_factory):
    return robots.lerobot(tmp_path_factory.mktemp("recording"), robots.demos(), camera=None)


def labels(source):
    dataset = datasets.read(source)
    return dataset.tasks, dataset.fps


def test_task_texts_and_the_frame_rate_pass_through_a_checkpoint(runtime, recording, tmp_path):
    tasks, _ = labels(recording)
    runtime.adapted(runtime.module.ReplayBuffer.from_dataset, recording).save(tmp_path)
    buffer = rb.load(tmp_path)
    assert buffer.metadata == {"tasks": {"0": tasks[0], "1": tasks[1]}, "fps": robots.FPS}
    assert labels(buffer) == (tasks, robots.FPS)


@pytest.mark.parametrize("write", [datasets.write_d4rl, datasets.write_minari])
def test_task_texts_and_the_frame_rate_pass_through_an_export(write, recording, tmp_path):
    assert labels(write(recording, tmp_path / "a")) == labels(recording) != ({}, None)


def test_a_users_own_metadata_is_kept_and_not_taken_for_tasks():
    buffer = rb.ReplayBuffer.from_dataset(of_lengths([2]))
    buffer.metadata.update(tasks=["reach"], fps="fast", run=7)
    assert labels(buffer) == ({}, None)
    assert rb.ReplayBuffer.from_dataset(buffer).metadata == {"tasks": ["reach"], "fps": "fast", "run": 7}


def test_a_long_episode_is_held_once_while_it_is_written(tmp_path, monkeypatch):
    monkeypatch.setattr(arrays, "CHUNK_BYTES", 1 << 17)
    frames = np.random.default_rng(0).integers(256, size=(1000, 64, 64), dtype=np.uint8)
    path = files.save_hdf5(tmp_path / "a", of_lengths([1000]) | {"observations": frames})
    tracemalloc.start()
    try:
        writes = Feed(path, None, lambda episode: episode, None, {}).writes()
        held = [tracemalloc.get_traced_memory()[0] for _ in writes]
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    # The transform gets `obs` and `next_obs` apart, to change in place. That is before the buffer takes its room.
    assert max(held) < 1.3 * frames.nbytes and peak < 2.3 * frames.nbytes


@pytest.mark.parametrize("shift", [0, 0.5])
def test_a_transform_may_reuse_its_arrays_and_change_next_obs_alone(shift, chunking):
    room = np.zeros((2, 30), np.float32)

    def transform(episode):
        obs, next_obs = room[:, : len(episode.obs)]
        obs[:], next_obs[:] = episode.obs, episode.next_obs + shift
        return episode._replace(obs=obs, next_obs=next_obs)

    source = of_lengths([30, 2, 1, 17])
    expected = files.everything(datasets.read(source))
    stored = rb.ReplayBuffer.from_dataset(source, transform=transform).contents()
    assert_same((stored.obs, stored.next_obs), (expected.obs, expected.next_obs + np.float32(shift)))
