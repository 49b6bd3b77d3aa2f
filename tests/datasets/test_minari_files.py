"""Datasets that Minari itself wrote."""

import json
import shutil

import h5py
import numpy as np
import optree
import pytest
from gymnasium import spaces
from minari.dataset.minari_storage import MinariStorage
from support import assert_same
from support import dataset_files as files
from support.dataset_files import everything, play, steps_of

from replaybank import datasets

EPISODES = play([3, 1, 4])
layouts = pytest.mark.parametrize("layout", ["hdf5", "arrow", "parquet"])


def pictures(shape, flat=False):
    rng = np.random.default_rng(0)
    frames = [rng.integers(256, size=(len(e.obs), *shape), dtype=np.uint8) * (not flat) for e in EPISODES]
    return [episode._replace(obs=obs) for episode, obs in zip(EPISODES, frames, strict=True)]


@layouts
def test_spaces_give_structure_and_shapes_back(layout, tmp_path):
    parts = spaces.Tuple([spaces.Discrete(5), spaces.MultiBinary([2, 3]), spaces.MultiDiscrete([[3], [4]])])
    digits = spaces.Dict({"0": spaces.Box(0, 1, ()), "1": spaces.Box(0, 9, (2, 2), np.uint8)})
    space = spaces.Dict({"grid": spaces.Box(0, 1, (2, 1, 3)), "parts": parts, "digits": digits}, seed=0)

    def draw(count):
        return files.join(
            [files.rows(optree.tree_map(np.asarray, space.sample()), None) for _ in range(count)]
        )

    episodes = [e._replace(obs=draw(len(e.obs)), action=np.arange(len(e.reward))) for e in EPISODES]
    path = files.minari(tmp_path / "a", episodes, layout, space, spaces.Discrete(4))
    assert_same(everything(datasets.read(path)), steps_of(episodes))


@layouts
@pytest.mark.parametrize(("shape", "flat"), [((32, 40, 3), False), ((32, 32), False), ((32, 32), True)])
def test_jpeg_frames_decode_as_in_minari(layout, shape, flat, tmp_path):
    """Flat frames encode to equal lengths, which HDF5 holds as a plain matrix."""
    space = spaces.Dict({"eyes": spaces.Tuple([spaces.Box(0, 255, shape, np.uint8)])})
    episodes = [e._replace(obs={"eyes": (e.obs,)}) for e in pictures(shape, flat)]
    path = files.minari(tmp_path / "a", episodes, layout, space)
    theirs = MinariStorage.read(path / "data").get_episodes(range(3))
    expected = steps_of(
        [e._replace(obs=got["observations"]) for e, got in zip(episodes, theirs, strict=True)]
    )
    assert_same(everything(datasets.read(path)), expected)
    files.edit_metadata(path, "observation_space", "action_space")
    assert_same(everything(datasets.read(path)), expected)


@layouts
def test_raw_pixels_are_known_without_the_jpeg_flag(layout, tmp_path):
    episodes = pictures((32, 32))
    episodes[0].obs[0, 0, :3] = (0xFF, 0xD8, 0xFF)
    space = spaces.Box(0, 255, (32, 32), np.uint8)
    path = files.minari(tmp_path / "a", episodes, layout, space, jpeg_encoding=False)
    files.edit_metadata(path, "jpeg_encoding")
    assert_same(everything(datasets.read(path)), steps_of(episodes))


@layouts
def test_text_becomes_zero_padded_utf8(layout, tmp_path):
    missions = ["go", "öffne die Tür", ""]
    episodes = [
        e._replace(obs={"mission": [text] * len(e.obs)}) for e, text in zip(EPISODES, missions, strict=True)
    ]
    dataset = datasets.read(
        files.minari(tmp_path / "a", episodes, layout, spaces.Dict(mission=spaces.Text(99)))
    )
    assert [bytes(episode.next_obs["mission"][-1]).rstrip(b"\0").decode() for episode in dataset] == missions


@layouts
def test_a_step_takes_the_info_that_it_returned(layout, tmp_path):
    def infos(number, episode):
        time = np.arange(len(episode.obs))
        regular = {"time": time, "arm": {"pose": np.ones((len(time), 2, 2))}}
        return regular | {"note": ["x"] * len(time)} | ({"rare": time} if number == 1 else {})

    dataset = datasets.read(files.minari(tmp_path / "a", EPISODES, layout, infos=infos))
    assert_same(dataset[0].extras, {"infos/time": np.array([1, 2, 3]), "infos/arm/pose": np.ones((3, 2, 2))})
    skipped = {finding.field for finding in dataset.report() if finding.kind == "skipped_field"}
    assert skipped == {"extras/infos/note", "extras/infos/rare"}


@layouts
def test_an_episode_one_observation_short_has_no_final_observation(layout, tmp_path):
    path = files.minari(tmp_path / "a", [e._replace(obs=e.obs[:-1]) for e in EPISODES], layout)
    assert_same(everything(datasets.read(path)), steps_of(EPISODES, final=False))


def test_both_flags_may_be_set_and_neither_is_a_truncation(tmp_path):
    path = files.minari(tmp_path / "a", EPISODES)
    with h5py.File(path / "data" / "main_data.hdf5", "a") as file:
        file["episode_0/truncations"][-1] = False
        file["episode_1/truncations"][-1] = True
    assert [(e.terminated[-1], e.truncated[-1]) for e in datasets.read(path)] == [(0, 1), (1, 1), (0, 1)]


def test_any_level_of_the_folder_may_be_given(tmp_path):
    path = files.minari(tmp_path / "a", EPISODES)
    for inner in ("data", "data/main_data.hdf5", "data/metadata.json"):
        assert_same(everything(datasets.read(str(path / inner))), steps_of(EPISODES))


def test_old_datasets_keep_metadata_in_root_attributes(tmp_path):
    data = files.minari(tmp_path / "a", EPISODES) / "data"
    flattened = json.dumps({"type": "Box", "shape": [3, 1]})
    with h5py.File(data / "main_data.hdf5", "a") as file:
        file.attrs.update(observation_space=flattened, flatten_observation=True, total_episodes=3, author="")
    (data / "metadata.json").unlink()
    dataset = datasets.read(data.parent)
    assert_same(everything(dataset), steps_of(EPISODES))
    assert dataset.metadata["total_episodes"] == 3


def test_a_dataset_that_lacks_an_episode_is_refused(tmp_path):
    path = files.minari(tmp_path / "a", EPISODES, "arrow")
    shutil.rmtree(path / "data" / "2")
    with pytest.raises(ValueError, match=r"'2': is absent.*Whole: episodes 0-1"):
        datasets.read(path)
    path = files.minari(tmp_path / "b", EPISODES)
    (path / "data" / "main_data.hdf5").unlink()
    with pytest.raises(ValueError, match="declares 3 episodes, but holds 0"):
        datasets.read(path)
