"""The readers' option `rename`."""

import json

import numpy as np
import pytest

import replaybank as rb
from replaybank import datasets
from replaybank.cli import main
from tests.support import robot_files as files

A, B, QPOS = np.arange(6.0), np.arange(6.0) * 10, np.arange(6) + 100


def arrays(**more):
    return {
        "observations": {"a": A, "arm": {"b": B}},
        "next_observations": {"a": A + 1, "arm": {"b": B + 10}},
        "actions": -A,
        "terminals": A == 5,
        "infos": {"qpos": QPOS},
    } | more


def plain(tree):
    return {key: plain(each) for key, each in tree.items()} if isinstance(tree, dict) else tree.tolist()


@pytest.mark.parametrize(
    ("rename", "expected"),
    [
        ({"obs/a": "obs/c"}, lambda a, b: {"c": a, "arm": {"b": b}}),
        ({"obs/arm": "obs/left/arm"}, lambda a, b: {"a": a, "left": {"arm": {"b": b}}}),
        ({"obs/a": "obs/arm/b", "obs/arm/b": "obs/a"}, lambda a, b: {"a": b, "arm": {"b": a}}),
        ({"obs": "obs/all", "obs/a": "obs/a"}, lambda a, b: {"a": a, "all": {"arm": {"b": b}}}),
    ],
)
def test_fields_and_groups_move_in_both_observations(rename, expected):
    for steps in (
        datasets.read(arrays(), rename=rename)[0],
        rb.ReplayBuffer.from_dataset(arrays(), rename=rename).contents(),
    ):
        assert plain(steps.obs) == plain(expected(A, B))
        assert plain(steps.next_obs) == plain(expected(A + 1, B + 10))


def test_an_array_becomes_a_dict_and_a_dict_an_array():
    rename = {"action": "action/arm", "obs/a": "obs", "extras/infos/qpos": "extras/infos/q"}
    dataset = datasets.read(arrays(), rename=rename, omit=["obs/arm"])
    episode = dataset[0]
    assert (episode.obs.tolist(), plain(episode.action)) == (A.tolist(), {"arm": (-A).tolist()})
    assert plain(episode.extras) == {"infos/q": QPOS.tolist()}
    assert dataset.stats("action/arm")["action/arm"].min == -5


def test_a_dataset_that_is_read_again_goes_by_its_own_paths():
    swapped = {"obs/a": "obs/arm/b", "obs/arm/b": "obs/a", "extras/infos/qpos": "extras/q"}
    dataset = datasets.read(arrays(other=A), rename=swapped)
    episode = datasets.read(dataset, omit=["obs/arm"], extras=["q"], rename={"obs/a": "obs/z"})[0]
    assert (plain(episode.obs), plain(episode.extras)) == ({"z": B.tolist()}, {"q": QPOS.tolist()})
    assert datasets.read(dataset, extras=False)[0].extras is None


def test_a_field_can_take_the_place_of_an_omitted_one():
    dataset = datasets.read(arrays(), omit=["obs/a"], rename={"obs/arm/b": "obs/a"})
    assert plain(dataset[0].obs) == {"a": B.tolist()}


def test_sources_with_other_names_are_joined():
    other = arrays(
        observations={"c": A + 7, "arm": {"b": B}}, next_observations={"c": A + 8, "arm": {"b": B + 10}}
    )
    with pytest.raises(ValueError, match="rename="):
        datasets.read([arrays(), other])
    both = datasets.read([arrays(), other], rename={"obs/a": "obs/c"})
    assert [episode.obs["c"][0] for episode in both] == [0, 7]
    assert [episode.obs["d"][0] for episode in datasets.read(both, rename={"obs/c": "obs/d"})] == [0, 7]


def test_every_remedy_works_on_the_source_and_on_the_dataset():
    source, rename = arrays(same=A * 0, zero=A * 0), {"extras/same": "extras/renamed"}
    dataset = datasets.read(source, rename=rename)
    (options,) = [finding.options for finding in dataset.report() if "omit" in finding.options]
    for mended in (datasets.read(dataset, **options), datasets.read(source, rename=rename, **options)):
        assert set(mended[0].extras) == {"infos/qpos", "renamed"}


def test_frames_that_stay_in_their_files_are_renamed(tmp_path):
    demos = files.demos()
    rename = {"obs/images.top": "obs/cameras/head"}
    buffer = rb.ReplayBuffer.from_dataset(files.lerobot(tmp_path, demos), video="lazy", rename=rename)
    files.same_frames(buffer.contents().obs["cameras"]["head"], files.join(demos).frames)
    next(tmp_path.rglob("*.mp4")).unlink()
    with pytest.raises(ValueError, match="is missing"):
        buffer.contents()


@pytest.mark.parametrize(
    ("rename", "words"),
    [
        ({"obs/x": "obs/y"}, "among 'obs/a', 'obs/arm/b', 'action'.*got 'obs/x'"),
        ({"obs/a": "obs/arm/b"}, "'obs/a' and 'obs/arm/b' would both be at 'obs/arm/b'"),
        ({"obs/a": "obs/arm"}, "would both be at 'obs/arm'"),
        ({"obs/a": "extras/a"}, "use keys="),
        ({"a": "c"}, "begin with"),
        ({"obs/a": "obs/"}, "begin with"),
        ({"obs/a": None}, "expected paths"),
        (["obs/a", "obs/c"], "expected a dict"),
    ],
)
def test_a_bad_rename_is_refused(rename, words):
    with pytest.raises((ValueError, TypeError), match=words):
        datasets.read(arrays(), rename=rename)


def test_the_command_renames_and_repeats_the_flag_in_its_advice(tmp_path, capsys):
    path, flags = str(tmp_path / "set.npz"), ["--rename", "obs=obs/state", "--json"]
    np.savez(path, observations=A, actions=A, rewards=A, terminals=A % 2 == 1)
    assert main(["inspect", path, *flags]) == 0
    assert json.loads(capsys.readouterr().out)["fields"][0]["path"] == "obs/state"
    main(["audit", path, *flags])
    assert "--rename obs=obs/state" in " ".join(json.loads(capsys.readouterr().out)["convert_arguments"])
    assert main(["inspect", path, "--rename", "obs"]) == 2
