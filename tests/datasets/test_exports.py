"""Exports are read back by the formats' own tools, and appear whole or not at all."""

import gymnasium
import h5py
import minari
import numpy as np
import pytest
from support import assert_same
from support import dataset_files as files
from support.dataset_files import counting, everything, play, steps_of

from replaybank import datasets

EPISODES = play()
SOUND = counting([0, 1, 2], terminals=[2])
writers = pytest.mark.parametrize("write", [datasets.write_d4rl, datasets.write_minari])


def tree_of(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def test_d4rl_export_holds_the_plain_arrays(tmp_path, chunking):
    datasets.write_d4rl(files.npz_folder(tmp_path / "a", EPISODES), tmp_path / "new" / "b.hdf5")
    with h5py.File(tmp_path / "new" / "b.hdf5") as file:
        assert_same({key: file[key][()] for key in file}, files.d4rl_arrays(EPISODES))


def test_minari_loads_an_export(tmp_path, monkeypatch, chunking):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    datasets.write_minari(
        files.d4rl_arrays(EPISODES), tmp_path / "toy" / "walk-v0", metadata={"author": "me"}
    )
    loaded = minari.load_dataset("toy/walk-v0")
    assert (loaded.total_episodes, loaded.total_steps, loaded.spec.dataset_name) == (12, 40, "walk")
    assert loaded.storage.metadata["author"] == {"me"}
    for got, episode in zip(loaded.iterate_episodes(), EPISODES, strict=True):
        flags = episode.last & episode.terminated, episode.last & (not episode.terminated)
        assert_same(
            (got.observations, got.actions, got.rewards, got.terminations, got.truncations),
            (*episode[:3], *flags),
        )


def test_a_minari_export_does_not_depend_on_when_it_was_made(tmp_path):
    with h5py.File(datasets.write_minari(SOUND, tmp_path / "a") / "data/main_data.hdf5") as file:
        assert {h5py.h5g.get_objinfo(array.id).mtime for array in file["episode_0"].values()} == {0}


@pytest.mark.parametrize("name", ["walk/random-v0", "lab/walk/random-v0", "random-v3"])
def test_minari_lists_an_export_under_its_root(tmp_path, monkeypatch, name):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    datasets.write_minari(SOUND, tmp_path / name)
    assert list(minari.list_local_datasets()) == [name]
    assert minari.load_dataset(name).id == name
    assert len(minari.namespace.list_local_namespaces()) == name.count("/")


def test_a_relative_path_is_the_id_of_an_export_outside_minaris_root(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    datasets.write_minari(SOUND, "walk/random-v0")
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    assert list(minari.list_local_datasets()) == ["walk/random-v0"]


def test_an_id_that_minari_would_not_list_is_refused_with_a_place_that_it_lists(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    with pytest.raises(ValueError, match=r"would not list.*walk/random-v0") as caught:
        datasets.write_minari(SOUND, tmp_path / "random-v0", dataset_id="walk/random-v0")
    place = str(caught.value).rpartition("Write it to ")[2].removesuffix(".")
    assert datasets.write_minari(SOUND, place, dataset_id="walk/random-v0") == tmp_path / "walk/random-v0"


@pytest.mark.parametrize(
    ("shape", "dtype", "oldest"),
    [
        ((32, 32, 3), np.uint8, "0.5.4"),
        ((84, 84), np.uint8, "0.5.4"),
        ((4, 84, 84), np.uint8, "0.5.0"),
        ((32, 32), np.float32, "0.5.0"),
    ],
)
def test_raw_images_are_not_offered_to_a_minari_that_decodes_them_as_jpeg(tmp_path, shape, dtype, oldest):
    arrays = SOUND | {"observations": {"camera": (np.zeros((3, *shape), dtype),)}}
    loaded = minari.MinariDataset(datasets.write_minari(arrays, tmp_path / "a") / "data")
    assert loaded.minari_version == oldest


def test_a_space_that_older_minari_lacks_raises_the_version_that_is_claimed(tmp_path):
    env = gymnasium.make("CartPole-v1")
    env.action_space = gymnasium.spaces.MultiDiscrete([2, 2])
    arrays = counting(np.zeros((2, 4)), [1]) | {"actions": np.ones((2, 2), int)}
    assert (
        minari.MinariDataset(datasets.write_minari(arrays, tmp_path / "a", env=env) / "data").minari_version
        == "0.5.2"
    )


def test_minari_gets_nested_spaces_lossless_pixels_and_infos(tmp_path):
    pixels = np.random.default_rng(0).integers(256, size=(4, 32, 32, 3), dtype=np.uint8)
    obs = {"pixels": pixels, "pair": (np.arange(4), np.arange(4) > 1)}
    arrays = counting(range(4), skill=[5, 6, 7, 8]) | {"observations": obs}
    loaded = minari.MinariDataset(datasets.write_minari(arrays, tmp_path / "my data") / "data")
    assert_same(loaded[0].observations, obs)
    assert loaded.observation_space["pixels"].contains(pixels[0])
    assert loaded.action_space == gymnasium.spaces.Discrete(3)
    assert loaded[0].infos["skill"].tolist() == [0, 5, 6, 7]


def test_an_unflagged_reset_ends_a_minari_episode(tmp_path, chunking):
    obs = np.array([0, 1, 10, 20, 21, 22, 23, 24, 30, 40, 41])
    path = datasets.write_minari(counting(obs, [10], next_observations=obs + 1), tmp_path / "a")
    loaded = list(minari.MinariDataset(path / "data"))
    assert [e.observations[-1] for e in loaded] == [2, 11, 25, 31, 42]
    assert [(e.truncations.sum(), e.terminations.sum()) for e in loaded] == [(1, 0)] * 4 + [(0, 1)]


def test_an_env_gives_its_spaces_and_spec_which_a_second_export_keeps(tmp_path):
    env = gymnasium.make("CartPole-v1")
    first = datasets.write_minari(counting(np.zeros((2, 4)), [1]), tmp_path / "a", env=env)
    for path in (first, datasets.write_minari(first, tmp_path / "b")):
        loaded = minari.MinariDataset(path / "data")
        assert (loaded.observation_space, loaded.action_space) == (env.observation_space, env.action_space)
        assert loaded.recover_environment().spec.id == "CartPole-v1"
    with pytest.raises(ValueError, match=r"env: expected a space of shape \(\) for obs"):
        datasets.write_minari(SOUND, tmp_path / "c", env=env)


@writers
def test_an_export_reads_back(write, tmp_path, chunking):
    episodes = [e._replace(obs={"arm": {"pose": e.obs}, "near": e.obs > 0.5}) for e in EPISODES]
    expected = steps_of(episodes)._replace(extras={"infos/time": np.arange(40)})
    calls = []
    write(
        files.d4rl_arrays(episodes) | expected.extras, tmp_path / "a", progress=lambda *at: calls.append(at)
    )
    assert_same(everything(datasets.read(tmp_path / "a")), expected)
    assert calls[-1] == (40, 40)


@writers
@pytest.mark.parametrize("more", [{}, {"skill": [1, 2, 3]}])
def test_an_extra_named_infos_keeps_its_name(write, tmp_path, more):
    first = write(counting([0, 1, 2], [2], infos=[5, 6, 7], **more), tmp_path / "a")
    for path in (first, write(first, tmp_path / "b")):
        extras = {key: values.tolist() for key, values in datasets.read(path)[0].extras.items()}
        assert extras == {"infos": [5, 6, 7]} | {f"infos/{key}": values for key, values in more.items()}


@writers
def test_an_output_is_replaced_only_when_asked_even_from_itself(write, tmp_path):
    write(SOUND, tmp_path / "a")
    before = tree_of(tmp_path)
    with pytest.raises(FileExistsError, match="overwrite=True"):
        write(counting(range(9)), tmp_path / "a")
    assert tree_of(tmp_path) == before
    write(tmp_path / "a", tmp_path / "a", overwrite=True, terminals="truncate")
    assert datasets.read(tmp_path / "a").terminated.tolist() == [False]
    assert tree_of(tmp_path).keys() == before.keys()


@writers
def test_a_folder_of_other_things_is_never_replaced(write, tmp_path):
    (tmp_path / "data").mkdir()
    (tmp_path / "data" / "thesis.tex").write_text("years of work")
    (tmp_path / "data" / "metadata.json").write_text('{"data_format": "tex"}')
    (tmp_path / "data" / "0").mkdir()
    before = tree_of(tmp_path)
    with pytest.raises(ValueError, match=tmp_path.name):
        write(SOUND, tmp_path, overwrite=True)
    assert tree_of(tmp_path) == before


@writers
def test_an_interrupted_export_leaves_nothing_new_and_the_old_output_whole(write, tmp_path, chunking):
    def interrupt(done, total):
        if done > total // 2:
            raise KeyboardInterrupt

    write(SOUND, tmp_path / "old")
    before = tree_of(tmp_path)
    for path in (tmp_path / "old", tmp_path / "new" / "deeper"):
        with pytest.raises(KeyboardInterrupt):
            write(files.d4rl_arrays(EPISODES), path, overwrite=True, progress=interrupt)
        assert tree_of(tmp_path) == before
