"""Faults of a recording that the report finds, and sound data that looks a little like them."""

import json

import numpy as np
import pytest
from support import dataset_files as files
from support import robot_files as robots

from replaybank import datasets
from replaybank.cli import main


def demos(lengths=(20, 30, 25, 20)):
    """Smooth motions from starts far apart."""
    rng = np.random.default_rng(0)
    walks = (1000 * (n + 1) + rng.uniform(0.5, 1, (rows, 3)).cumsum(axis=0) for n, rows in enumerate(lengths))
    return [
        robots.Demo(np.float32(walk), np.float32(rng.uniform(-1, 1, (len(walk), 2))), walk) for walk in walks
    ]


def recording(tmp_path, episodes=None, column=None, change=None, version=3):
    """`change` gives episode 2 another `column`."""

    def edit(columns):
        return (
            columns | {column: change(columns[column])}
            if column and columns["episode_index"][0] == 2
            else columns
        )

    return robots.lerobot(tmp_path / "set", episodes or demos(), version, camera=None, edit=edit)


def suspicious(source, **options):
    found = datasets.read(source, **options).report()
    return [(each.kind, each.field, each.count, each.episode, each.row) for each in found if each.suspicious]


def arrays_of(episodes):
    state, action, _ = files.join(episodes)
    ids = np.repeat(np.arange(len(episodes)), [len(each.state) for each in episodes])
    return {"obs": state, "action": action, "episode": ids}


def test_a_sound_recording_of_one_task_has_no_finding_about_its_values(tmp_path):
    report = datasets.read(recording(tmp_path), episodes=[0, 2]).report()
    assert {finding.kind for finding in report} == {"kept_last_rows", "missing_rewards"}


@pytest.mark.parametrize(("shift", "count"), [(2, 1), (-0.5, 1), (0.1, 0), (0.002, 0)])
def test_a_gap_in_time_is_found_but_one_late_frame_is_none(tmp_path, shift, count):
    folder = recording(tmp_path, None, "timestamp", lambda time: np.float32(time + shift * (time > 0.75)))
    assert suspicious(folder, episodes=[2, 3]) == [("timestamp_gaps", "extras/timestamp", 1, 2, 7)] * count


def test_a_gap_is_found_in_any_format_and_the_pause_between_episodes_is_none():
    arrays = arrays_of(demos())
    arrays["timestamps"] = 1.7e9 + np.arange(95) / 30 + 60 * arrays["episode"] + 2 * (np.arange(95) > 60)
    assert suspicious(arrays) == [("timestamp_gaps", "extras/timestamps", 1, 2, 60)]


@pytest.mark.parametrize("fields", [("state", "action"), ("state",), ("action",)])
def test_the_command_for_an_episode_of_zeros_leaves_it_out(tmp_path, capsys, fields):
    episodes = demos()
    for field in fields:
        getattr(episodes[2], field)[:] = 0
    folder = recording(tmp_path, episodes)
    assert main(["audit", str(folder), "--json"]) == 1
    facts = json.loads(capsys.readouterr().out)
    found = [
        (each["kind"], each["count"], each["episode"]) for each in facts["findings"] if each["suspicious"]
    ]
    assert found == [("zero_episodes", 25, 2)]
    assert main(["convert", str(folder), str(tmp_path / "a.h5"), *facts["convert_arguments"]]) == 0
    assert datasets.read(tmp_path / "a.h5").lengths.tolist() == [20, 30, 20]
    # A list of numbers would mean other episodes on this Dataset than on the folder.
    finding = datasets.read(folder, episodes=[1, 2, 3]).report()[0]
    assert (finding.message.endswith("of episode 2."), finding.options) == (True, {})


def test_a_gripper_or_a_discrete_action_may_stay_zero():
    arrays = arrays_of(demos())
    closed = (np.arange(95) % 10 > 5) & (arrays["episode"] != 2)
    assert not suspicious(
        arrays | {"obs": {"arm": arrays["obs"], "gripper": 1.0 * closed}, "action": 1 * closed}
    )


@pytest.mark.parametrize("version", [2, 3])
def test_a_task_index_with_no_task_is_found(tmp_path, version):
    folder = recording(tmp_path, None, "task_index", lambda index: index + 7, version)
    assert suspicious(folder) == [("unknown_tasks", "extras/task_index", 25, 2, 0)]


@pytest.mark.parametrize(("rows", "count"), [((4, 1), 1), (4, 1), (slice(None), 25)])
def test_an_action_ten_thousand_times_the_rest_is_found(tmp_path, rows, count):
    episodes = demos()
    episodes[2].action[rows] = -10_000 * episodes[2].action[rows]
    assert suspicious(recording(tmp_path, episodes)) == [("outliers", "action", count, 2, 4 * (count == 1))]


def test_a_wild_reward_is_found_but_a_bonus_in_every_episode_is_none():
    arrays = arrays_of(demos())
    rewards = np.linspace(0.001, 0.002, 95)
    rewards[55] = 100
    assert suspicious(arrays | {"reward": rewards}) == [("outliers", "reward", 1, 2, 55)]
    rewards[[10, 30, 80]] = 100
    assert not suspicious(arrays | {"reward": rewards})


def test_actions_that_are_tiny_while_the_arm_rests_hide_no_outlier_and_make_none():
    arrays, rng = arrays_of(demos([2000])), np.random.default_rng(0)
    arrays["action"] *= np.float32(10.0 ** np.minimum(rng.uniform(-25, 0.5, (2000, 1)), 0).clip(-5))
    assert not suspicious(arrays)
    arrays["action"][9] = 10_000
    assert suspicious(arrays) == [("outliers", "action", 1, 0, 9)]


@pytest.mark.parametrize("write", ["lerobot", "zarr_store"])
def test_twenty_runs_saved_as_one_episode_show_their_resets(tmp_path, write):
    runs = demos([40] * 20)
    whole = files.join(runs)
    if write == "lerobot":
        path = recording(tmp_path, [whole])
    else:
        path = robots.zarr_store(tmp_path / "set", [whole], {"state": whole.state, "action": whole.action})
    dataset = datasets.read(path)
    (finding,) = (finding for finding in dataset.report() if finding.suspicious)
    assert (finding.kind, finding.count, finding.row) == ("unflagged_resets", 19, 39)
    mended = datasets.read(dataset, **finding.options)
    np.testing.assert_array_equal([episode.obs["state"] for episode in mended], [run.state for run in runs])


def test_a_quaternion_that_changes_its_sign_is_no_reset():
    angle = np.linspace(0.5, 1, 200)[:, None] + np.arange(4)
    assert not suspicious({"obs": np.sin(angle) * np.where(angle[:, :1] > 0.8, -1, 1), "action": angle})


def test_a_finding_names_the_sources_own_episode():
    arrays = arrays_of(demos())
    arrays["action"][80] = np.nan
    (finding,) = (each for each in datasets.read(arrays, episodes=[2, 3]).report() if each.suspicious)
    assert "Example: row 80, in episode 3." in str(finding)


def test_short_runs_show_their_small_resets_beside_the_large_ones():
    starts = np.cumsum(np.tile([400, 400, 400, 60], 5))
    obs = np.float32(starts[:, None] + np.arange(30)).reshape(-1, 1)
    source = {"obs": obs, "actions": np.sin(obs)}
    assert suspicious(source) == [("unflagged_resets", None, 19, 0, 29)]
    assert datasets.read(source, resets="truncate", last_row="keep").lengths.tolist() == [30] * 20


@pytest.mark.parametrize(("at_first", "found"), [(0, []), (1, [("unflagged_resets", None, 1, 0, 0)])])
def test_bodies_that_settle_from_rest_are_no_reset(at_first, found):
    velocity = np.float32(0.01 + 1e-6 * np.random.default_rng(0).random((50, 3)))
    velocity[0] = at_first
    obs = np.column_stack([np.arange(50, dtype=np.float32), velocity])
    assert suspicious({"obs": obs, "actions": np.sin(obs[:, 0])}) == found


def test_a_success_that_the_format_records_is_never_taken_for_a_time_limit(tmp_path):
    def edit(columns):
        last = columns["frame_index"] == 19
        return columns | {"next.reward": np.float32(last), "next.success": last}

    assert suspicious(robots.lerobot(tmp_path / "set", demos([20] * 4), camera=None, edit=edit)) == []
    rows = np.arange(200)
    obs, masks = np.float32(rows + 1000 * (rows // 50)), (rows % 50 < 15) | (rows % 50 >= 45)
    ogbench = {"observations": obs, "actions": np.sin(obs), "terminals": rows % 50 == 49, "masks": masks}
    assert [kind for kind, *_ in suspicious(ogbench)] == ["flag_runs"]


def test_last_rows_that_the_caller_terminates_are_not_taken_for_a_time_limit(tmp_path):
    assert suspicious(recording(tmp_path, demos([20] * 4)), last_row="terminate") == []


def test_an_extra_that_may_hold_the_missing_rewards_is_suspicious(tmp_path):
    def edit(group):
        return {name.replace("rewards", "dense_reward"): value for name, value in group.items()}

    report = datasets.read(robots.maniskill(tmp_path / "a.h5", files.play(), edit)).report()
    (finding,) = [each for each in report if each.kind == "missing_rewards"]
    assert finding.suspicious and "'extras/dense_reward'" in finding.message
