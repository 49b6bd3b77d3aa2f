"""Incomplete sources are refused once, and every remedy of the refusal reads their whole episodes."""

import json
import re
import shlex

import numpy as np
import pytest
from support import robot_files as robots
from support.refusals import refusal
from support.robot_files import TOP, demos, lerobot, pasted, same_frames

from replaybank import datasets
from replaybank.cli import main
from replaybank.datasets.trees import flatten

DEMOS = demos([4, 6, 5, 3, 2, 5])
TABLE = "meta/episodes/chunk-000/file-000.parquet"
DATA = "data/chunk-000/file-00{}.parquet"
VIDEO = f"videos/{TOP}/chunk-000/file-00{{}}.mp4"
OWN = "chunk-00{}/{}episode_00000{}"
MAKERS = {
    "v2": lambda folder: lerobot(folder, DEMOS, 2),
    "v3": lambda folder: lerobot(folder, DEMOS),
    "zarr": lambda folder: robots.zarr_store(folder, DEMOS),
    "recording": lambda folder: robots.recording(folder, DEMOS),
    "aloha": lambda folder: robots.aloha(folder, DEMOS),
}
CASES = {
    "4 of 6 data files": (
        "v2",
        [f"data/{OWN.format(n // 3, '', n)}.parquet" for n in (0, 2, 3, 5)],
        [],
        [1, 4],
    ),
    "2 videos": ("v2", [f"videos/{OWN.format(n // 3, TOP + '/', n)}.mp4" for n in (0, 4)], [], [1, 2, 3, 5]),
    "the last line": ("v2", [], ["meta/episodes.jsonl"], [0, 1, 2, 3, 4, 5]),
    "a shared video": ("v3", [VIDEO.format(0)], [], [3, 4, 5]),
    "the data's footer": ("v3", [], [DATA.format(2)], [0, 1, 2, 3]),
    "the table's footer": ("v3", [], [TABLE], [0, 1, 2, 3, 4, 5]),
    "both footers": ("v3", [], [TABLE, DATA.format(2)], [0, 1, 2, 3]),
    "the table and the last video": ("v3", [VIDEO.format(1)], [TABLE], [0, 1, 2]),
    "the tasks": ("v3", [], ["meta/tasks.parquet"], [0, 1, 2, 3, 4, 5]),
    "2 of 5 chunks": ("zarr", ["data/action/1.0", "data/action/4.0"], [], [0, 2, 3, 4]),
    "part of a chunk": ("zarr", [], ["data/img/3.0.0.0"], [0, 1, 2, 5]),
    "the first video": ("recording", ["videos/0/1.mp4"], ["videos/3/1.mp4"], [1, 2, 4, 5]),
    "part of a file": ("aloha", [], ["episode_0.hdf5", "episode_4.hdf5"], [1, 2, 3, 5]),
}
"""The kind of source, the files that are removed, those that are cut short, and the episodes left whole."""


def check(dataset, numbers):
    assert dataset.episode_numbers.tolist() == numbers
    for episode, number in zip(dataset, numbers, strict=True):
        np.testing.assert_array_equal(episode.action, DEMOS[number].action)
        (frames,) = [leaf for leaf in flatten(episode.obs).values() if leaf.ndim == 4]
        same_frames(frames, DEMOS[number].frames)


@pytest.mark.parametrize("case", CASES)
def test_one_refusal_names_the_whole_episodes_and_its_remedies_read_them(case, capsys, tmp_path):
    kind, removed, cut, whole = CASES[case]
    folder = MAKERS[kind](tmp_path / "set")
    for name in removed:
        (folder / name).unlink()
    for name in cut:
        (folder / name).write_bytes((folder / name).read_bytes()[:-12])
    message = str(refusal(folder, "Whole: "))
    assert pasted(message, "episodes") == {"episodes": whole}
    check(datasets.read(folder, episodes=whole), whole)
    check(datasets.read(folder, episodes=whole[-1:]), whole[-1:])
    check(dataset := datasets.read(folder, **pasted(message, "missing")), whole)
    assert "missing_episodes" in [finding.kind for finding in dataset.report(deep=False)]
    if len(whole) < len(DEMOS):
        refusal(folder, "Whole: |expected numbers of its 4", episodes=range(6))
    if "omit=" in message:
        assert sum(len(each.action) for each in datasets.read(folder, **pasted(message, "omit"))) == 25

    assert main(["verify", str(folder), "--json"]) == 1
    for flags in re.findall(
        r"--episodes [-\d,]+|--missing skip", error := json.loads(capsys.readouterr().out)["error"]
    ):
        assert main(["verify", str(folder), "--json", *shlex.split(flags)]) == 0
        assert json.loads(capsys.readouterr().out)["steps"] == dataset.num_steps
    assert "--episodes" in error and "--missing skip" in error


def test_many_whole_episodes_are_named_as_a_range(capsys, tmp_path):
    store = robots.zarr_store(tmp_path, demos([1] * 120))
    (store / "data/action/23.0").unlink()
    assert pasted(str(refusal(store, "Whole: episodes 0-114")), "episodes") == {"episodes": range(115)}
    assert main(["verify", str(store)]) == 1 and "--episodes 0-114" in capsys.readouterr().err


def test_absent_chunks_are_filled_only_on_request_and_do_not_matter_if_unwanted(tmp_path):
    store = robots.zarr_store(tmp_path, DEMOS)
    (store / "data/state/0.0").unlink()
    refusal(store, r"1 of the 5 chunks of 'data/state'.*missing='fill'.*omit=\['obs/state'\]")
    filled = datasets.read(store, missing="fill")
    assert not filled[0].obs["state"].any() and "missing_chunks" in [each.kind for each in filled.report()]
    np.testing.assert_array_equal(filled[1].obs["state"][1:], DEMOS[1].state[1:])
    check(datasets.read(store, keys={"obs": ["img"]}, extras=False), list(range(6)))
    refusal(store, r"omit=\['extras/state'\]", keys={"obs": ["img"]})
    (store / "data/state/4.0").write_bytes(b"")
    refusal(store, "'data/state/4.0' is damaged or cut off", missing="fill")


@pytest.mark.parametrize("array", ["meta/episode_ends", "data/state"])
def test_a_store_whose_recorder_crashed_between_its_arrays(array, tmp_path):
    store = robots.zarr_store(tmp_path, DEMOS)
    described = json.loads((store / array / ".zarray").read_text())
    described["shape"][0] -= 1
    (store / array / ".zarray").write_text(json.dumps(described))
    refusal(store, "ends at row")
    check(datasets.read(store, missing="skip"), list(range(5)))


def test_images_in_files_of_their_own_must_all_be_there(tmp_path):
    folder = lerobot(tmp_path, DEMOS[:2], 2, "image", lambda c: c | {TOP: [f"{i}.png" for i in c["index"]]})
    for number, frame in enumerate([*DEMOS[0].frames, *DEMOS[1].frames[:-1]]):
        (folder / f"{number}.png").write_bytes(robots.encoded(frame))
    refusal(folder, r"'9.png' is missing.*episodes=\[0\]")
    check(datasets.read(folder, missing="skip"), [0])


def test_without_a_table_the_total_in_info_shows_what_is_absent(tmp_path):
    folder = lerobot(tmp_path, DEMOS[:2], 2)
    (folder / "meta/episodes.jsonl").unlink()
    robots.edit_info(folder, total_episodes=3)
    refusal(folder, r"episode_000002.parquet' is missing.*episodes=\[0, 1\]")


def test_a_crash_is_noticed_before_the_table_lists_its_episodes(tmp_path):
    folder = lerobot(tmp_path, DEMOS)
    robots.edit_parquet(folder / TABLE, lambda columns: {name: cells[:4] for name, cells in columns.items()})
    robots.edit_info(folder, total_episodes=6)
    (folder / DATA.format(2)).write_bytes(b"PAR1")
    check(datasets.read(folder, **pasted(str(refusal(folder, "file-002")), "episodes")), [0, 1, 2, 3])


def test_an_episodes_file_whose_arrays_differ_in_length_can_be_skipped(tmp_path):
    folder = robots.aloha(tmp_path / "task", [DEMOS[0]._replace(frames=DEMOS[0].frames[:2]), DEMOS[1]])
    check(datasets.read(folder, **pasted(str(refusal(folder, "unequal length")), "missing")), [1])


def test_an_array_with_rows_to_spare_is_not_cut_to_fit_unasked(tmp_path):
    store = robots.zarr_store(tmp_path, DEMOS)
    robots.save_zarr_array(store / "data/state", np.zeros((30, 2)))
    refusal(store, "ends at row 25, but the arrays have 30")
    assert datasets.read(store, omit="obs/state").num_steps == 25
