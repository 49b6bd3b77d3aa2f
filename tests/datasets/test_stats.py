"""`Dataset.stats` against NumPy on the finished arrays, and what it reads."""

import json
import pickle
import tracemalloc

import av
import numpy as np
import pytest

from replaybank import datasets
from replaybank.cli import main
from replaybank.datasets import statistics, summaries
from tests.support import robot_files as files

LEVELS = [0, 0.01, 0.37, 0.5, 0.99, 1]


def source(obs, action, lengths, **options):
    arrays = {"observations": obs, "actions": action, "episode": np.repeat(np.arange(len(lengths)), lengths)}
    return datasets.read(
        arrays, keys={"obs": "observations", "episode": "episode"}, last_row="keep", **options
    )


def same(stats, values, levels=LEVELS):
    values = np.asarray(values, np.float64)
    assert stats.count == len(values)
    with np.errstate(all="ignore"):
        np.testing.assert_allclose(stats.mean, values.mean(axis=0), rtol=1e-12, atol=1e-13, strict=True)
        np.testing.assert_allclose(stats.std, values.std(axis=0), rtol=1e-9, strict=True)
        np.testing.assert_array_equal(stats.quantiles, np.quantile(values, levels, axis=0), strict=True)
    np.testing.assert_array_equal([stats.min, stats.max], [values.min(axis=0), values.max(axis=0)])


def chunks(obs, action, lengths, horizon):
    stops = np.cumsum(lengths)
    starts = [
        t
        for stop, length in zip(stops, lengths, strict=True)
        for t in range(stop - length, stop - horizon + 1)
    ]
    return np.concatenate([action[t : t + horizon].astype(float) - obs[t] for t in starts])


@pytest.fixture(params=["held whole", "in small blocks and several passes"])
def blocks(request, monkeypatch):
    if request.param != "held whole":
        monkeypatch.setattr(statistics, "BLOCK", 256)
        monkeypatch.setattr(statistics, "HELD_BYTES", 40_000)


@pytest.fixture
def decoded(monkeypatch):
    """The videos that PyAV opens from now on."""
    opened, real = [], av.open
    monkeypatch.setattr(av, "open", lambda *args, **more: opened.append(args[0]) or real(*args, **more))
    return opened


def test_the_worked_case():
    states = np.float32([0, 1, 2, 10, 11])
    dataset = source(states, states + 1, [3, 2])
    plain = dataset.stats(["action"], quantiles=[0.5])["action"]
    assert (plain.count, plain.min, plain.max, plain.quantiles.tolist()) == (5, 1, 12, [3])
    assert plain.mean == pytest.approx(5.8)
    relative = dataset.stats(["action", "obs"], relative={"action": "obs"}, horizon=2)
    assert (relative["action"].count, relative["action"].mean, relative["obs"].count) == (6, 1.5, 5)


@pytest.mark.parametrize("levels", [[], LEVELS])
def test_every_element_gets_numpy_s_statistics(blocks, levels):
    rng = np.random.default_rng(0)
    obs = {
        "far": 1e6 + rng.normal(size=(1500, 2, 3)),
        "gripper": rng.random(1500) < 0.3,
        "half": rng.normal(size=(1500, 1)).astype(np.float16),
        "rising": np.arange(1500),
    }
    action = rng.standard_cauchy((1500, 4)).astype(np.float32)
    action[7, 0], action[900, 1], action[[3, 1400], 2] = np.nan, np.inf, [np.inf, -np.inf]
    found = source(obs, action, [700, 1, 799]).stats(["obs", "action"], quantiles=levels)
    assert list(found) == [*(f"obs/{key}" for key in obs), "action"]
    for stats, values in zip(found.values(), [*obs.values(), action], strict=True):
        same(stats, values, levels)


@pytest.mark.parametrize("horizon", [1, 5, 300])
def test_relative_chunks_stay_within_episodes(blocks, horizon):
    rng, lengths = np.random.default_rng(horizon), [310, 4, 5, 600]
    obs = rng.normal(size=(919, 7)).cumsum(axis=0).astype(np.float32)
    action = obs + rng.normal(size=obs.shape).astype(np.float32)
    obs[:, 6] = action[:, 6] = np.arange(919) // 100 % 2  # A gripper: nearly all differences are 0.
    found = source(obs, action, lengths).stats(
        "action", quantiles=LEVELS, relative={"action": "obs"}, horizon=horizon
    )
    same(found["action"], chunks(obs, action, lengths, horizon))


def test_a_sample_that_misleads_changes_no_result():
    values = np.random.default_rng(0).normal(size=5000)
    found = summaries.of_blocks(lambda: np.split(values, 10), np.linspace(-2, 40, 3000), np.array(LEVELS))
    same(found, values)


def test_only_kept_steps_of_chosen_episodes_count():
    values = np.arange(12.0)
    dataset = datasets.read({"observations": values, "actions": values, "timeouts": values % 4 == 3}).select(
        [0, 2]
    )
    same(dataset.stats(["action"], quantiles=LEVELS)["action"], [0, 1, 2, 8, 9, 10])


def test_relative_chunks_are_never_held_whole():
    values = np.random.default_rng(0).random((40_000, 1), np.float32)
    dataset = source(values, values, [40_000])
    tracemalloc.start()
    dataset.stats(["action"], quantiles=[0.01, 0.99], relative={"action": "obs"}, horizon=200)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 40_000 * 200 * 8 / 4


@pytest.mark.parametrize(
    ("shape", "dtype", "axis"),
    [
        ((16, 20, 3), np.uint8, 3),
        ((3, 16, 20), np.uint8, 1),
        ((16, 20), np.uint8, None),
        ((16, 20, 1), np.uint16, 3),
    ],
)
def test_a_camera_gets_each_channel_of_evenly_spaced_frames(monkeypatch, shape, dtype, axis):
    monkeypatch.setattr(statistics, "SAMPLED_FRAMES", 4)
    frames = np.random.default_rng(0).integers(3, 200, (10, *shape)).astype(dtype)
    found = source(frames, np.zeros(10), [5, 5]).stats(["obs"], quantiles=LEVELS)["obs"]
    pixels = frames[[0, 3, 6, 9], ..., None] if axis is None else np.moveaxis(frames[[0, 3, 6, 9]], axis, -1)
    pixels = pixels.reshape(-1, pixels.shape[-1])
    assert found.count == 4
    same(datasets.Stats(**vars(found) | {"count": len(pixels)}), pixels)


def test_a_camera_s_frames_come_from_the_chosen_episodes():
    frames = np.broadcast_to(np.arange(10, dtype=np.uint8)[:, None, None, None], (10, 16, 16, 3))
    found = source(frames, np.zeros(10), [3, 4, 3]).select([1]).stats(["obs"])["obs"]
    assert (found.count, found.min.tolist(), found.max.tolist()) == (4, [3] * 3, [6] * 3)


def test_no_video_is_opened_until_its_statistics_are_used(tmp_path, decoded):
    demos = files.demos()
    folder, whole = files.lerobot(tmp_path / "set", demos), files.join(demos)
    dataset = datasets.read(folder)
    for video in folder.rglob("*.mp4"):
        video.rename(video.with_suffix(".away"))
    decoded.clear()
    same(dataset.stats(["action"], quantiles=LEVELS)["action"], whole.action)
    np.testing.assert_allclose(dataset.obs_mean["state"], whole.state.mean(axis=0), rtol=1e-5)
    assert "np.asarray" in repr(dataset.obs_std)
    assert not decoded

    for video in folder.rglob("*.away"):
        video.rename(video.with_suffix(".mp4"))
    frames = np.concatenate([episode.obs["images.top"] for episode in dataset])
    np.testing.assert_allclose(np.asarray(dataset.obs_mean["images.top"]), frames.mean(axis=0), rtol=1e-6)
    mean = dataset.obs_mean["images.top"]
    for used in (mean[:], mean.astype(float), pickle.loads(pickle.dumps(mean))):
        np.testing.assert_allclose(used, frames.mean(axis=0), rtol=1e-6)
    deviation = dataset.obs_std["images.top"]
    deviation += 1
    np.testing.assert_allclose(deviation, frames.std(axis=0) + 1, rtol=1e-6)
    np.testing.assert_allclose(
        dataset.stats("obs/images.top")["obs/images.top"].mean, frames.mean(axis=(0, 1, 2))
    )


@pytest.mark.parametrize(
    ("paths", "options", "words"),
    [
        (["actions"], {}, "among 'obs/state', 'obs/joints', 'action'.*got 'actions'"),
        (None, {}, "a list of paths"),
        (["action"], {"quantiles": [99]}, "from 0 to 1"),
        (["action"], {"quantiles": [np.nan]}, "from 0 to 1"),
        (["action"], {"quantiles": 0.5}, "a list of numbers"),
        (
            ["action"],
            {"relative": {"action": "obs/state"}},
            r"float64\[2\].*float64\[3\].*there is 'obs/joints'",
        ),
        (["action"], {"relative": {"action": "state"}}, "a field among.*got 'state'"),
        (["reward"], {"relative": {"action": "obs/joints"}}, "keys among the paths 'reward'"),
        (["action"], {"relative": "obs/joints"}, "a dict"),
        (["action"], {"horizon": 2}, "Give relative="),
        (["action"], {"relative": {"action": "obs/joints"}, "horizon": 4}, "at most 3"),
        (["action"], {"relative": {"action": "obs/joints"}, "horizon": 0}, "horizon"),
    ],
)
def test_bad_requests_are_refused(paths, options, words):
    dataset = source({"state": np.zeros((5, 3)), "joints": np.zeros((5, 2))}, np.zeros((5, 2)), [3, 2])
    with pytest.raises((ValueError, TypeError), match=words):
        dataset.stats(paths, **options)


def test_the_command_prints_what_lerobot_keeps(tmp_path, capsys):
    demos = files.demos()
    folder, whole = str(files.lerobot(tmp_path / "set", demos)), files.join(demos)
    assert main(["stats", folder, "--json"]) == 0
    found = json.loads(capsys.readouterr().out)
    assert set(found) == {"observation.state", "observation.images.top", "action"}
    assert set(found["action"]) == {"min", "max", "mean", "std", "count", "q01", "q10", "q50", "q90", "q99"}
    assert found["action"]["q90"] == np.quantile(whole.action.astype(float), 0.9, axis=0).tolist()
    assert found["action"]["count"] == [14]
    colours = whole.frames.mean(axis=(0, 1, 2)).reshape(3, 1, 1) / 255
    np.testing.assert_allclose(found["observation.images.top"]["mean"], colours, atol=0.02, strict=True)

    relative = ["--relative", "action=action", "--horizon", "4", "--quantiles", "0.025"]
    assert main(["stats", folder, "action", *relative]) == 0
    assert capsys.readouterr().out.split()[:8] == [
        "action",
        "(count",
        "16)",
        "min",
        "max",
        "mean",
        "std",
        "q2.5",
    ]
    assert main(["stats", folder, "--quantiles", "50"]) == 2
    assert main(["stats", folder, "--horizon", "2"]) == 3
    assert "Give --relative too" in capsys.readouterr().err


def test_the_command_subtracts_the_field_that_it_is_given(tmp_path, capsys):
    states = np.float32([0, 1, 2, 10, 11])
    np.savez(tmp_path / "arm.npz", obs=states, action=states + 1, episode=[0, 0, 0, 1, 1])
    relative = ["--relative", "action=obs", "--horizon", "2", "--last-row", "keep"]
    assert main(["stats", str(tmp_path / "arm.npz"), "action", *relative, "--json"]) == 0
    found = json.loads(capsys.readouterr().out)["action"]
    assert (found["count"], found["mean"]) == ([6], [1.5])


def test_the_command_keeps_the_names_that_a_lerobot_dataset_has(tmp_path, capsys):
    def edit(columns):
        return {"state": columns.pop("observation.state"), "actions": columns.pop("action")} | columns

    folder = files.lerobot(tmp_path, files.demos(), camera=None, edit=edit)
    assert main(["stats", str(folder), "--json"]) == 0
    assert list(json.loads(capsys.readouterr().out)) == ["state", "actions"]
