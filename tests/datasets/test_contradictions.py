"""Sources that lack an episode, or whose metadata contradicts their arrays."""

import ast
import json
import re
import shutil
from contextlib import suppress

import h5py
import numpy as np
import pytest
from support import assert_same
from support import dataset_files as files
from support.dataset_files import everything, play, steps_of
from support.limits import run_limited
from support.refusals import fuzz, refusal

from replaybank import datasets
from replaybank.datasets.errors import UnreadableDataset

EPISODES = play([3, 4, 2, 5])


def cut_off(path):
    path.write_bytes(path.read_bytes()[:90])


def edit(path, change):
    with h5py.File(path, "a") as file:
        change(file)


def subfolders(path, episodes):
    for number, episode in enumerate(episodes):
        (folder := path / f"episode_{number:03}").mkdir(parents=True)
        (folder / "notes.txt").write_text("fine")
        arrays = {"obs": episode.obs, "actions": episode.action, "rewards": episode.reward}
        files.save_npz(folder / "trajectory.npz", arrays | {"terminated": episode.last & episode.terminated})
    (path / "plots_v2").mkdir()
    return path


def maniskill(path, episodes):
    path.mkdir()
    flags = [
        {"terminated": e.last & e.terminated, "truncated": e.last & (not e.terminated)} for e in episodes
    ]
    groups = {
        f"traj_{i}": {"obs": e.obs, "actions": e.action, "rewards": e.reward, **flags[i]}
        for i, e in enumerate(episodes)
    }
    listed = [{"episode_id": i, "elapsed_steps": len(e.reward)} for i, e in enumerate(episodes)]
    (path / "a.json").write_text(json.dumps({"episodes": listed}))
    files.save_hdf5(path / "a.h5", groups)
    return path


def arrow(path, episodes):
    return files.minari(path, episodes, "arrow")


MINARI = "data/main_data.hdf5"
LOSSES = {
    "npz, cut off": (files.npz_folder, 1, lambda path: cut_off(path / "episode_1_5.npz")),
    "npz, the first empty": (files.npz_folder, 0, lambda path: (path / "episode_0_4.npz").write_bytes(b"")),
    "npz, absent": (files.npz_folder, 2, lambda path: (path / "episode_2_3.npz").unlink()),
    "subfolders, cut off": (subfolders, 3, lambda path: cut_off(path / "episode_003/trajectory.npz")),
    "subfolders, absent": (subfolders, 0, lambda path: (path / "episode_000/trajectory.npz").unlink()),
    "Minari, a folder absent": (arrow, 1, lambda path: shutil.rmtree(path / "data/1")),
    "Minari, a file absent": (arrow, 0, lambda path: (path / "data/0/part-0.arrow").unlink()),
    "Minari, a file cut off": (arrow, 2, lambda path: cut_off(path / "data/2/part-0.arrow")),
    "Minari, metadata cut off": (arrow, 2, lambda path: (path / "data/2/metadata.json").write_text("{")),
    "Minari, a group absent": (
        files.minari,
        1,
        lambda path: edit(path / MINARI, lambda f: f.pop("episode_1")),
    ),
    "Minari, a group too short": (
        files.minari,
        3,
        lambda path: edit(path / MINARI, lambda f: f["episode_3"].attrs.update(total_steps=9)),
    ),
    "robomimic, a group too short": (
        files.robomimic,
        2,
        lambda path: edit(path, lambda f: f["data/demo_2"].attrs.update(num_samples=9)),
    ),
    "ManiSkill, a group absent": (maniskill, 2, lambda path: edit(path / "a.h5", lambda f: f.pop("traj_2"))),
    "d3rlpy, unfinished": (files.d3rlpy_v2, 3, lambda path: edit(path, lambda f: f.pop("terminated_3"))),
}
"""A writer, the episode that is lost, and how."""


@pytest.mark.parametrize("case", LOSSES)
def test_a_refusal_names_the_whole_episodes_and_they_can_be_read(case, tmp_path):
    write, lost, damage = LOSSES[case]
    damage(path := write(tmp_path / "a", EPISODES))
    whole = ast.literal_eval(re.search(r"episodes=(\[.*?\])", str(refusal(path, "missing='skip'")))[1])
    assert whole == [number for number in range(4) if number != lost]
    expected = steps_of([EPISODES[number] for number in whole], final=write is not files.d3rlpy_v2)
    for options in ({"episodes": whole}, {"missing": "skip"}):
        assert_same(everything(datasets.read(path, extras=False, **options)), expected)


def test_a_file_in_each_numbered_subfolder_is_one_dataset(tmp_path):
    episodes = play()
    assert_same(everything(datasets.read(subfolders(tmp_path, episodes))), steps_of(episodes))
    shutil.copy(tmp_path / "episode_001/trajectory.npz", tmp_path / "episode_001/camera.npz")
    refusal(tmp_path, "one file of arrays in each.*'camera.npz'.*'episode_001'")


def test_subfolders_without_numbers_are_not_joined(tmp_path):
    for name in ("train_episodes", "eval_episodes"):
        files.npz_folder(tmp_path / name, EPISODES[:1])
    refusal(tmp_path, "holds no dataset")


def test_a_sample_of_numbered_episodes_is_not_incomplete(tmp_path):
    for number, episode in enumerate(EPISODES):
        files.save_npz(tmp_path / f"episode_{number * 10}_5.npz", files.drq_arrays(episode))
    assert_same(everything(datasets.read(tmp_path)), steps_of(EPISODES))


@pytest.mark.parametrize("total", ["total_episodes", "total_steps", "total"])
def test_a_total_that_the_episodes_do_not_come_to_is_reported(total, tmp_path):
    if total == "total":
        with h5py.File(path := files.robomimic(tmp_path / "a", EPISODES), "a") as file:
            file["data"].attrs["total"] = 3
            for demo in file["data"].values():
                demo.attrs["num_samples"] = len(demo["actions"])
    else:
        files.edit_metadata(path := files.minari(tmp_path / "a", EPISODES), **{total: 3})
    (finding,) = [each for each in datasets.read(path).report(deep=False) if each.suspicious]
    assert finding.kind == "wrong_total" and f"'{total}' is 3" in finding.message


def test_episodes_past_d3rlpys_count_are_not_dropped_unnoticed(tmp_path):
    edit(
        path := files.d3rlpy_v2(tmp_path / "a", EPISODES),
        lambda f: f["num_episodes"].write_direct(np.array(2)),
    )
    refusal(path, "more episodes than its 'num_episodes' of 2")


CHUNK = files.dreamer_arrays(EPISODES[0]) | {"id": np.ones((4, 16), np.uint8), "reset": np.arange(4) == 3}
IMITATION = {
    "obs": np.zeros((9, 2)),
    "acts": np.zeros(7),
    "rews": np.zeros(7),
    "terminal": [1, 1],
    "indices": [3],
}


@pytest.mark.parametrize(
    "arrays", [CHUNK, IMITATION, files.drq_arrays(EPISODES[0]), files.d3rlpy_v1_arrays(EPISODES)]
)
def test_any_member_of_an_odd_kind_is_read_or_refused(arrays):
    for name in arrays:
        for odd in ({"x": arrays[name]}, 1.0, "text", np.zeros(0), np.zeros((4, 2, 2)), np.zeros(4, "i4,f4")):
            with suppress(UnreadableDataset):
                dataset = datasets.read(arrays | {name: odd})
                assert len(everything(dataset).reward) == dataset.num_steps


def fuzz_metadata(paths):
    """Put odd values in each place of the JSON files, and count the refusals."""
    refused = 0
    for path, file in paths:
        sound = json.loads(file.read_text())
        spaces = [{"type": kind, key: odd} for kind, key in PARTS for odd in ODD]
        for key in sound.keys() & {"total_episodes", "total_steps", "observation_space", "episodes"}:
            for odd in [*ODD, *(spaces if key == "observation_space" else ())]:
                file.write_text(json.dumps(sound | {key: odd}))
                try:
                    everything(datasets.read(path))
                except ValueError as error:
                    assert str(error).startswith(str(path))
                    refused += 1
        file.write_text(json.dumps(sound))
    return refused, [fuzz(path) for path, _ in paths[1:]]


ODD = [
    None,
    -1,
    10**30,
    1e400,
    "x",
    [],
    [None],
    [1e400],
    {"a": 1},
    [{"episode_id": [], "elapsed_steps": "x"}],
]
PARTS = [("Box", "shape"), ("MultiBinary", "n"), ("Dict", "subspaces")]


def test_odd_metadata_and_damage_are_read_or_refused_by_name(tmp_path):
    minari, other = files.minari(tmp_path / "a", EPISODES[:2]), maniskill(tmp_path / "b", EPISODES[:2])
    (numbered := subfolders(tmp_path / "c", EPISODES[:2]) / "about.json").write_text("{}")
    paths = [(minari, minari / "data/metadata.json"), (other, other / "a.json"), (numbered.parent, numbered)]
    refused, damaged = run_limited(fuzz_metadata, paths, cpu_seconds=60)
    assert min(refused, *damaged) >= 5
