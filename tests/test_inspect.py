"""What `replaybank inspect` shows of a robot's recording: ranges, the frame rate and traces."""

import json

import numpy as np
import pytest
from support import dataset_files as files
from support import robot_files as robots

import replaybank as rb
from replaybank.cli import inspect, main, plot, previews, ranges


def facts_of(capsys, *arguments):
    assert main(["inspect", *map(str, arguments), "--json"]) == 0
    facts = json.loads(capsys.readouterr().out)
    return facts, {field["path"]: (field["min"], field["max"], field["sampled"]) for field in facts["fields"]}


def drawn(path, **options):
    """The plot's axes, by their vertical labels, and those of traces by their titles too."""
    axes = plot.figure(inspect.describe(str(path), options, plot=True)[1], "name").axes
    return {each.get_ylabel(): each for each in axes}, [each.get_title() for each in axes if each.get_title()]


def test_a_recording_shows_its_frame_rate_and_ranges_and_no_return(tmp_path, capsys):
    demos = robots.demos((4, 7, 6, 3))
    folder = robots.lerobot(tmp_path / "set", demos)
    facts, found = facts_of(capsys, folder)
    state, action, _ = files.join(demos)
    assert (facts["fps"], facts["has_rewards"]) == (10, False)
    assert found["obs/state"] == (state.min(), state.max(), False)
    assert found["action"] == (action.min(), action.max(), False)
    assert found["obs/images.top"][:2] == pytest.approx((30, 220), abs=8)
    main(["inspect", str(folder)])
    lines = [line.split() for line in capsys.readouterr().out.splitlines()]
    assert ["frame", "rate", "10", "fps"] in [line[:4] for line in lines]
    assert ["extras/frame_index", "int64", "[]", "160", "bytes", "0", "6"] in lines
    assert not any(line[:1] == ["return"] for line in lines)


def test_a_range_leaves_out_nan_and_holds_the_final_observation(tmp_path, capsys):
    arrays = files.counting([0, np.nan, 2], [2], next_observations=[np.nan, 2, 9], rewards=[np.nan] * 3)
    _, found = facts_of(capsys, files.save_hdf5(tmp_path / "a.h5", arrays))
    assert (found["obs"], found["reward"]) == ((0, 9, False), (None, None, False))


def test_the_range_of_a_large_dataset_says_that_it_is_of_a_sample(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(ranges, "MOST_BYTES", 500)
    arrays = files.counting(range(1000), [999])
    arrays["observations"][30] = -5
    _, found = facts_of(capsys, files.save_hdf5(tmp_path / "a.h5", arrays))
    assert found["obs"] == (0, 999, True)


@pytest.mark.parametrize("frame_stack", [1, 2])
def test_a_checkpoint_shows_its_ranges_and_frame_rate(tmp_path, capsys, frame_stack):
    stacks = np.float32(np.arange(6)[:, None] + [-7, -6])
    buffer = rb.ReplayBuffer(8, frame_stack=frame_stack)
    buffer.extend(
        rb.Step({"x": stacks[:-1]}, np.arange(5), np.float32([1, 2, 3, 4, 8]), {"x": stacks[1:]}, [0] * 5)
    )
    buffer.metadata["fps"] = 15
    buffer.save(tmp_path / "saved")
    facts, found = facts_of(capsys, tmp_path / "saved")
    assert [found[path][:2] for path in ("obs/x", "action", "reward")] == [(-7, -1), (0, 4), (1, 8)]
    assert facts["fps"] == 15


def test_without_rewards_the_plot_has_the_state_and_action_in_place_of_returns(tmp_path):
    demos = robots.demos((4, 7, 6, 3))
    axes, titles = drawn(robots.lerobot(tmp_path / "set", demos), episodes=[1, 3])
    assert "return" not in axes and titles == ["episode 1", "episode 3"]
    for label, values in (("obs/state", demos[1].state), ("action", demos[1].action)):
        np.testing.assert_array_equal(np.array([line.get_ydata() for line in axes[label].lines]).T, values)
        np.testing.assert_allclose(axes[label].lines[0].get_xdata(), np.arange(7) / 10)
    assert axes["length (steps)"].lines[0].get_xydata().tolist() == [[1, 7], [3, 3]]


def test_a_long_episode_is_traced_at_evenly_spaced_steps(tmp_path, monkeypatch):
    monkeypatch.setattr(previews, "_MOST_POINTS", 10)
    monkeypatch.setattr("replaybank.datasets.files.arrays.CHUNK_BYTES", 100)
    path = files.save_hdf5(tmp_path / "a.h5", files.counting(range(70), [69], rewards=np.zeros(70)))
    assert drawn(path)[0]["obs"].lines[0].get_xydata().tolist() == [[step, step] for step in range(0, 70, 7)]


def test_chosen_episodes_keep_their_numbers_in_the_plot(tmp_path):
    path = files.d4rl(tmp_path / "a.h5", files.play([3] * 70))
    axes, _ = drawn(path, episodes=range(50, 60))
    for label in ("return", "length (steps)"):
        assert axes[label].lines[0].get_xdata().tolist() == list(range(50, 60))
