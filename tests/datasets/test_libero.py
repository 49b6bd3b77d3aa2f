"""LIBERO's files, in which a row's observation is the one that its action led to."""

import json

import h5py
import numpy as np
import pytest
from support.dataset_files import save_hdf5
from support.limits import run_limited
from support.refusals import fuzz

import replaybank as rb
from replaybank import datasets


def libero(path, **more):
    """Two demonstrations of the env `x += action`, from 0."""
    actions = np.float32([[1], [10], [100]])
    after, last = actions.cumsum(0), np.uint8([0, 0, 1])
    demo = {"obs": {"x": after}, "robot_states": after, "states": after - actions, "actions": actions}
    demo |= {"rewards": last, "dones": last} | more
    with h5py.File(save_hdf5(path, {"data": {"demo_0": demo, "demo_1": demo}}), "a") as file:
        problem = json.dumps({"language_instruction": "open the drawer"})
        file["data"].attrs.update(bddl_file_name="open.bddl", problem_info=problem, total=6)
    return path


def transitions(episode):
    obs, next_obs = (
        each["x"] if isinstance(each, dict) else each for each in (episode.obs, episode.next_obs)
    )
    return np.column_stack([obs, episode.action, next_obs, episode.reward, episode.terminated]).tolist()


def test_an_observation_gets_the_action_of_the_next_row(tmp_path, chunking):
    dataset = datasets.read(libero(tmp_path / "a"))
    assert [transitions(episode) for episode in dataset] == [[[1, 10, 11, 0, 0], [11, 100, 111, 1, 1]]] * 2
    assert [dataset[0].extras[name].ravel().tolist() for name in ("states", "robot_states")] == [[1, 11]] * 2
    assert {finding.kind: finding.count for finding in dataset.report(deep=False)}["dropped_no_obs"] == 2
    assert len(rb.ReplayBuffer.from_dataset(dataset)) == 4


def test_robomimics_format_keeps_liberos_own_pairing(tmp_path):
    episode = datasets.read(libero(tmp_path / "a"), format="robomimic")[0]
    assert transitions(episode) == [[1, 1, 11, 0, 0], [11, 10, 111, 0, 0], [111, 100, 111, 1, 1]]


@pytest.mark.parametrize(
    ("more", "options"),
    [
        ({}, {"obs_key": "states"}),
        ({"obs": np.float32([[0], [1], [11]]), "next_obs": np.float32([[1], [11], [111]])}, {}),
    ],
    ids=["the simulator's states", "observations that robomimic extracted"],
)
def test_what_was_recorded_before_the_action_is_not_shifted(more, options, tmp_path):
    episode = datasets.read(libero(tmp_path / "a", **more), **options)[0]
    assert transitions(episode)[:2] == [[0, 1, 1, 0, 0], [1, 10, 11, 0, 0]]


def test_the_instruction_is_the_task(tmp_path):
    dataset = datasets.read(libero(tmp_path / "a"))
    assert dataset.tasks[dataset[1].extras["task_index"][0]] == "open the drawer"


def test_a_damaged_file_is_read_or_refused_by_name(tmp_path):
    assert run_limited(fuzz, libero(tmp_path / "a"), cpu_seconds=30) >= 10
