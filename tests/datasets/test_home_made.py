"""Files under names of their own, data frames, and the options that every format has."""

import ast
import re

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support import dataset_files as files
from support.dataset_files import counting, everything, play, save_hdf5, save_npz, steps_of
from support.refusals import MakesFolder, refusal

import replaybank as rb
from replaybank import datasets

EPISODES = play()
STEPS = steps_of(EPISODES)
DONE = STEPS.terminated | STEPS.truncated
IDS = np.cumsum(DONE) - DONE
equal = np.testing.assert_array_equal


def check(dataset, expected):
    for got, wanted in zip(everything(dataset)[:6], expected[:6], strict=True):
        equal(got, wanted)


def note(dataset, kind="keys"):
    (found,) = [finding for finding in dataset.report() if finding.kind == kind]
    return found


def proposed(error):
    return ast.literal_eval(re.search(r"keys=(\{.*?\})", str(error))[1])


@pytest.mark.parametrize("save", [save_npz, save_hdf5, None])
@pytest.mark.parametrize(
    "names",
    [
        "observations actions rewards next_observations dones",
        "states actions rewards next_states dones",
        "Obs act rew next_obs done",
        "obs_old act rew obs_new terminal",
    ],
)
def test_ordinary_spellings_are_read_and_reported(names, save, tmp_path):
    members = dict(zip(names.split(), (*STEPS[:2], STEPS.reward[:, None], STEPS.next_obs, DONE), strict=True))
    dataset = datasets.read(save(tmp_path / "a", members) if save else members)
    check(dataset, STEPS._replace(terminated=DONE, truncated=DONE & False))
    assert f"{names.split()[3]!r} as next_obs" in note(dataset).message


def test_dones_that_are_also_timeouts_are_no_terminations():
    names = ("obs", "actions", "rewards", "next_obs", "dones", "timeouts")
    check(datasets.read(dict(zip(names, STEPS._replace(terminated=DONE), strict=False))), STEPS)


def test_stable_baselines_flags_the_first_row(chunking, tmp_path):
    members = {"obs": STEPS.obs, "actions": STEPS.action, "rewards": STEPS.reward}
    members |= {"episode_starts": np.roll(DONE, 1), "infos": np.array([MakesFolder(tmp_path / "ran")])}
    path = save_npz(tmp_path / "a", members | {"episode_returns": np.zeros(12)})
    check(
        datasets.read(path),
        steps_of([e._replace(terminated=False) for e in EPISODES if len(e.reward) > 1], False),
    )
    np.testing.assert_allclose(
        datasets.read(path, last_row="keep").returns, [e.reward.sum() for e in EPISODES], 1e-6
    )
    refusal(path, "'infos' cannot be read: it is pickled", keys={"obs": "infos"})
    assert not (tmp_path / "ran").exists()


def test_arrays_with_no_flags_are_one_episode():
    dataset = datasets.read({"expert_observations": STEPS.obs, "expert_actions": STEPS.action})
    assert dataset.lengths.tolist() == [39] and "Nothing marks the ends" in note(dataset).message


@pytest.mark.parametrize("save", [save_npz, save_hdf5])
@pytest.mark.parametrize("layout", ["first axis", "arrays", "groups", "files"])
def test_episodes_that_are_kept_apart(layout, save, chunking, tmp_path):
    episodes = [episode._replace(terminated=False) for episode in play([3] * 11)]
    parts = [{"states": e.obs[:-1], "actions": e.action, "rewards": e.reward} for e in episodes]
    if layout == "files":
        for number, part in enumerate(parts):
            save(tmp_path / f"run{number}.npz", part)
    elif layout == "first axis":
        save(tmp_path / "a.npz", {name: np.stack([part[name] for part in parts]) for name in parts[0]})
    else:
        pattern = "{name}_{i}" if layout == "arrays" else "episode_{i}/{name}"
        members = {pattern.format(name=k, i=i): v for i, part in enumerate(parts) for k, v in part.items()}
        save(tmp_path / "a.npz", members)
    check(datasets.read(tmp_path), steps_of(episodes, final=False))


def test_files_of_several_episodes_each_are_not_joined(tmp_path):
    for name in ("train.npz", "test.npz"):
        save_npz(tmp_path / name, {"obs": np.zeros((5, 4, 3)), "actions": np.zeros((5, 4, 2))})
    refusal(tmp_path, "whole flat dataset.*'test.npz'")


def test_rlds_steps_are_read_unshifted_with_the_manuals_keys():
    keys = {"action": "action", "terminated": "is_terminal"}
    members = {"observation": STEPS.obs, "action": STEPS.action, "reward": STEPS.reward}
    members |= {"is_first": np.roll(DONE, 1), "is_terminal": STEPS.terminated}
    check(datasets.read(members, keys=keys), steps_of(EPISODES, final=False))


def test_two_axes_that_may_be_steps_and_envs_are_not_guessed():
    members = {"obs": np.zeros((5, 4, 3)), "actions": np.zeros((5, 4, 2))}
    refusal(members | {"dones": np.eye(5, 4)}, r"\[episodes, steps\] or \[steps, envs\]")
    assert datasets.read(members | {"dones": np.arange(5) == 4}).fields["obs"].shape == (4, 3)
    assert datasets.read(members, keys={"episode": None}).fields["obs"].shape == (4, 3)


@pytest.mark.parametrize(
    "names", ["s a r s2 d", "o_t ctrl my_reward o_next finished", "obs acts rew next_obs ends"]
)
def test_a_refusal_shows_the_keys_that_read_the_file(names):
    members = dict(zip(names.split(), (*STEPS[:4], DONE), strict=True))
    error = refusal(members, repr(names.split()[-1]))
    check(
        datasets.read(members, keys=proposed(error)), STEPS._replace(terminated=DONE, truncated=DONE & False)
    )


def test_two_candidates_need_a_choice_and_a_next_observation_stays_with_its_own():
    members = {"obs": STEPS.obs, "states": -STEPS.obs, "next_obs": STEPS.next_obs, "actions": STEPS.action}
    refusal(members, "which of 'obs', 'states' is the obs")
    equal(everything(datasets.read(members, keys={"obs": "obs"})).next_obs, STEPS.next_obs)
    equal(datasets.read(members, keys={"obs": "states"})[0].next_obs, -STEPS.obs[1:])


def test_keys_reach_into_groups_and_a_list_gives_a_dict(tmp_path):
    members = {
        "log": {"x": STEPS.obs, "v": STEPS.reward, "u": STEPS.action},
        "x2": STEPS.next_obs,
        "v2": -STEPS.reward,
    }
    keys = {"obs": ["log/x", "log/v"], "next_obs": ["x2", "v2"], "action": "log/u"}
    steps = everything(datasets.read(save_hdf5(tmp_path / "a", members), keys=keys))
    equal(steps.next_obs["log"]["v"], -STEPS.reward)
    assert steps.extras is None
    refusal(members, "one name in 'next_obs' for each", keys=keys | {"next_obs": ["x2"]})
    refusal(members, "got 'log/w'", keys=keys | {"action": "log/w"})


@pytest.mark.parametrize("kind", [pd.DataFrame, pa.table])
def test_a_data_frame_is_a_mapping(kind):
    columns = {"obs_0": STEPS.obs[:, 0], "obs_1": STEPS.obs[:, 1], "action_0": list(STEPS.action)}
    frame = kind(columns | {"run": [f"run {number % 2}" for number in IDS], "fell": STEPS.terminated})
    keys = proposed(refusal(frame, "'obs_0'"))
    assert keys == {"obs": ["obs_0", "obs_1"], "action": "action_0", "episode": "run"}
    steps = everything(datasets.read(frame, keys=keys | {"terminated": "fell"}, last_row="keep"))
    equal(steps.obs["obs_1"], STEPS.obs[:, 1])
    for name in ("action", "terminated", "truncated"):
        equal(getattr(steps, name), getattr(STEPS, name))


@pytest.mark.parametrize(
    ("contents", "cause"),
    [
        ({"1.0.0/dataset_info.json": "{}", "1.0.0/features.json": "{}"}, "RLDS.*not read"),
        ({"output-0.json": '{"type": "SampleBatch", "obs": "BCJN"}\n'}, "RLlib.*not read"),
        ({"a.parquet": {"obs": [0], "new_obs": [1], "eps_id": [0]}}, "RLlib"),
        ({"meta_data/info.json": "{}", "train/state.json": "{}"}, "Convert LeRobot v1"),
        ({"log.csv": "episode;x0;x1;action\n0;1,5;2;1\n"}, "CSV.*data frame"),
        ({"log.parquet": {"state": [0], "action": [0]}}, "Parquet.*data frame"),
    ],
)
def test_a_format_that_is_not_read_is_refused_with_the_way_in(contents, cause, tmp_path):
    for name, content in contents.items():
        (path := tmp_path / name).parent.mkdir(exist_ok=True)
        path.write_text(content) if isinstance(content, str) else pq.write_table(pa.table(content), path)
    refusal(tmp_path, cause)
    if len(contents) == 1:
        refusal(path, cause)


@pytest.mark.parametrize("layout", files.WRITERS)
def test_episodes_and_last_row_apply_to_every_format(layout, chunking, tmp_path):
    _, write, final = files.WRITERS[layout]
    path = write(tmp_path / "a", episodes := play((4, 2, 6, 3, 2, 5)))
    chosen = datasets.read(path, episodes=[5, 1, 2])
    check(chosen, steps_of([episodes[i] for i in (1, 2, 5)], final))
    equal(chosen[-1].action, episodes[5].action[: None if final else -1])
    assert chosen.dropped == (0 if final else 2) and not any(f.suspicious for f in chosen.report())
    kept = datasets.read(path, last_row="keep", episodes=range(3, 6))
    expected = steps_of(episodes[3:])
    done = expected.terminated | expected.truncated
    expected = expected._replace(
        next_obs=np.where(done[:, None] & (not final), expected.obs, expected.next_obs)
    )
    check(kept, expected)
    equal(rb.ReplayBuffer.from_dataset(kept).contents().next_obs, expected.next_obs)
    assert kept.dropped == 0 and (final or note(kept, "kept_last_rows").count == 2)


def test_a_report_is_of_the_chosen_episodes_alone():
    members = counting([0, 1, 2, 3, 4, np.nan, 6, 7, 8, 9, 10, 11], terminals=[2, 5, 8, 11])
    assert {f.kind: f.count for f in datasets.read(members, episodes=[0, 2, 3]).report() if f.suspicious} == {
        "time_limit_terminals": 3
    }


@pytest.mark.parametrize(
    ("shape", "dtype", "axis"),
    [
        ((16, 32, 3), "u1", 0),
        ((16, 32), "u1", 0),
        ((9, 16, 32), "u1", 1),
        ((16, 32, 12), "u1", 0),
        ((2, 16, 32, 3), "u1", 1),
        ((16, 32, 3), "f4", 0),
    ],
)
def test_image_size_averages_blocks_wherever_the_frames_axes_are(shape, dtype, axis, chunking):
    frames = np.random.default_rng(0).integers(256, size=(4, *shape)).astype(dtype)
    cloud = np.ones((4, 64, 6), np.float32)
    members = counting(range(4), terminals=[3]) | {"observations": {"pixels": frames, "cloud": cloud}}
    obs = datasets.read(members, image_size=(8, 8))[0].obs
    blocks = frames.reshape(4, *shape[:axis], 8, 2, 8, 4, *shape[axis + 2 :])
    np.testing.assert_allclose(obs["pixels"], blocks.mean((axis + 2, axis + 4)), atol=1)
    assert obs["pixels"].dtype == dtype and obs["cloud"].shape == cloud.shape


def test_image_size_makes_up_no_depths_or_labels():
    labels = np.random.default_rng(0).choice(np.int16([0, 900]), (2, 16, 16, 1))
    obs = datasets.read(counting([0, 1], [1]) | {"observations": labels}, image_size=(8, 8))[0].obs
    equal(obs, labels[:, 1::2, 1::2])


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"keys": {"observation": "observations"}}, "keys"),
        ({"keys": {"reward": ["a", "b"]}}, "one name for 'reward'"),
        ({"keys": ["obs"]}, "expected a dict"),
        ({"keys": {"obs": None}}, "expected 'obs' and 'action'"),
        ({"keys": {"obs": "observations"}, "obs_key": "observations"}, "got both"),
        ({"last_row": True}, "last_row"),
        ({"episodes": []}, "one or more"),
        ({"episodes": [-1]}, "from 0"),
        ({"episodes": 3}, "a list or a range"),
        ({"episodes": [True, False]}, "a list or a range"),
        ({"episodes": range(10**15)}, "its 12 episodes, from 0 to 11, got 12"),
        ({"image_size": 64}, "height, width"),
        ({"image_size": (0, 4)}, "image_size"),
        ({"image_size": (8, 8)}, "expected frames.*'observations'"),
    ],
)
def test_bad_options_are_refused(options, cause):
    with pytest.raises((TypeError, ValueError), match=cause):
        datasets.read(files.d4rl_arrays(EPISODES), **options)


def test_keys_are_refused_for_a_format_whose_rows_they_would_misalign(tmp_path):
    refusal(
        files.npz_folder(tmp_path / "a", EPISODES),
        "keys= applies to.*not to npz",
        keys={"obs": "observation"},
    )


def test_the_only_camera_can_be_omitted_beside_image_size():
    obs = {"state": np.zeros((3, 2)), "camera": np.zeros((3, 32, 32, 3), np.uint8)}
    dataset = datasets.read({"obs": obs, "actions": np.zeros(3)}, image_size=(8, 8), omit=["obs/camera"])
    assert list(dataset[0].obs) == ["state"]
