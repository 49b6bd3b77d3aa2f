"""`Dataset.select` and `episode_tasks`."""

import numpy as np
import pytest

from replaybank import datasets
from tests.support import robot_files as files

DEMOS = files.demos()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return files.lerobot(tmp_path_factory.mktemp("robot"), DEMOS, camera=None)


def test_episodes_are_chosen_by_task_and_then_by_position(folder):
    dataset = datasets.read(folder)
    assert dataset.episode_tasks.tolist() == files.TASKS * 2
    odd = dataset.select(dataset.episode_tasks == files.TASKS[1])
    assert (odd.episode_numbers.tolist(), odd.episode_tasks.tolist()) == ([1, 3], [files.TASKS[1]] * 2)
    (episode,) = odd.select([1])
    np.testing.assert_array_equal(episode.action, DEMOS[3].action)
    assert dataset.select([3, 0]).lengths.tolist() == [4, 3]


def test_an_episode_s_task_is_that_of_its_first_step(tmp_path):
    def edit(columns):
        return columns | {"task_index": np.int64(columns["frame_index"] == 0)}

    dataset = datasets.read(files.lerobot(tmp_path, DEMOS, camera=None, edit=edit))
    assert dataset.episode_tasks.tolist() == [files.TASKS[1]] * 4


def test_without_task_indices_only_a_lone_task_is_known(folder, tmp_path):
    with pytest.raises(ValueError, match=r"has 2 tasks.*extras=\['task_index'\]"):
        datasets.read(folder, extras=False).episode_tasks  # noqa: B018
    lone = datasets.write_lerobot(folder, tmp_path / "set", tasks="push")
    assert datasets.read(lone, extras=False).episode_tasks.tolist() == ["push"] * 4
    assert datasets.read([datasets.read(lone, extras=False)[0]]).episode_tasks.tolist() == [""]


@pytest.mark.parametrize(
    ("chosen", "words"),
    [
        ([True, False], r"shape \[4\].*got \[2\]"),
        ([False] * 4, "False for all 4"),
        ([0, 1, 0, 1], "each episode once.*as bool"),
        ([4], "from 0 to 3, got 4"),
        ([-1], "numbers from 0"),
        ("pick", "a list or a range"),
    ],
)
def test_a_bad_choice_is_refused(folder, chosen, words):
    with pytest.raises((ValueError, TypeError), match=words):
        datasets.read(folder).select(chosen)
