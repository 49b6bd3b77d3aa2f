"""`write_lerobot`: what the files hold, by pyarrow and PyAV, and what `read` gives back."""

import json
import os
import shutil
import subprocess
import sys
import tracemalloc

import av
import ml_dtypes
import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest

import replaybank as rb
from replaybank import datasets
from replaybank.cli import main
from replaybank.datasets.export import lerobot_files
from replaybank.datasets.files import arrays
from replaybank.datasets.trees import flatten
from tests.support import robot_files as files

ENDS = [(4, True, False), (1, False, True), (3, True, True), (5, False, False)]
"""Each episode's steps, and its last step's flags. The last episode is still running."""


def frame(number, shape=(16, 24, 3)):
    return np.broadcast_to(np.uint8([30 + number % 8 * 27, 30 + number // 8 % 8 * 27, 220]), shape)


def recorded(observe=lambda n: {"state": np.float32([n, -n])}, ends=ENDS, extras=lambda n: None, **fields):
    """A buffer whose observations count up through all episodes, final ones included."""
    buffer, n = rb.ReplayBuffer(sum(length for length, *_ in ends)), 0
    for length, terminated, truncated in ends:
        for last in np.arange(length) == length - 1:
            flags = last & terminated, last & truncated
            step = rb.Step(observe(n), np.float32([n / 2]), np.float32(n), observe(n + 1), *flags, extras(n))
            buffer.add(step._replace(**fields))
            n += 1
        n += 1
    return buffer


def filmed(shape=(16, 24, 3), **more):
    return recorded(lambda n: {"state": np.float32([n, -n]), "top": frame(n, shape)}, **more)


def same_steps(source, written):
    assert written.lengths.tolist() == source.lengths.tolist()
    for before, after in zip(source, written, strict=True):
        got = flatten(after)
        for path, values in flatten(before).items():
            if path.endswith("top"):
                files.same_frames(got[path], values)
            else:
                np.testing.assert_array_equal(got[path], values, strict=True, err_msg=path)


def meta(folder, name):
    return json.loads((folder / f"meta/{name}.json").read_text())


@pytest.mark.parametrize(("shape", "fps"), [((64, 66, 3), 30), ((17, 24, 3), 29.97), ((64, 64, 3), 500)])
def test_a_buffer_comes_back_with_every_step_and_end(tmp_path, chunking, shape, fps):
    buffer = filmed(shape)
    written = datasets.read(datasets.write_lerobot(buffer, tmp_path / "set", fps=fps))
    same_steps(datasets.read(buffer), written)
    assert written.fps == fps
    again = rb.ReplayBuffer.from_dataset(written)
    discounts = again.get(again.ids(), gamma=0.5).discount
    assert discounts.tolist() == [0.5, 0.5, 0.5, 0, 0.5, 0.5, 0.5, 0, 0.5, 0.5, 0.5, 0.5, 0.5]


def test_encoding_prints_nothing(tmp_path):
    """In a new process, since SVT-AV1 reads its log level only once."""
    program = """
import sys, numpy as np, replaybank as rb, replaybank.datasets
buffer, frame = rb.ReplayBuffer(1), {"top": np.zeros((64, 64, 3), np.uint8)}
buffer.add(rb.Step(frame, np.zeros(2, np.float32), 0.0, frame, True))
rb.datasets.write_lerobot(buffer, sys.argv[1], fps=30)
"""
    settings = {name: value for name, value in os.environ.items() if name != "SVT_LOG"}
    result = subprocess.run(
        [sys.executable, "-c", program, tmp_path / "set"], env=settings, capture_output=True
    )
    assert (result.returncode, result.stdout + result.stderr) == (0, b"")
    assert list(tmp_path.rglob("*.mp4"))


def test_the_files_hold_a_row_for_each_step_and_its_statistics(tmp_path):
    folder = datasets.write_lerobot(
        filmed(), tmp_path / "set", fps=10, tasks=["push", "dréh", "push", "lift"]
    )
    numbers = [0, 1, 2, 3, 5, 7, 8, 9, 11, 12, 13, 14, 15]
    data = pq.read_table(folder / "data/chunk-000/file-000.parquet").to_pydict()
    assert data["observation.state"] == [[n, -n] for n in numbers]
    assert (data["action"], data["next.reward"]) == ([n / 2 for n in numbers], numbers)
    ends = [np.flatnonzero(data[f"next.{flag}"]).tolist() for flag in ("terminated", "truncated", "done")]
    assert ends == [[3, 7], [4, 7, 12], [3, 4, 7, 12]]
    assert data["frame_index"] == [0, 1, 2, 3, 0, 0, 1, 2, 0, 1, 2, 3, 4]
    assert data["timestamp"] == pytest.approx(np.divide(data["frame_index"], 10))
    assert (data["index"], data["task_index"]) == ([*range(13)], [0] * 4 + [1] + [0] * 3 + [2] * 5)
    assert pd.read_parquet(folder / "meta/tasks.parquet").index.tolist() == ["push", "dréh", "lift"]

    listed = pq.read_table(folder / "meta/episodes/chunk-000/file-000.parquet").to_pydict()
    assert (listed["dataset_from_index"], listed["tasks"][1]) == ([0, 4, 5, 8], ["dréh"])
    assert (listed["dataset_to_index"], meta(folder, "info")["total_frames"]) == ([4, 5, 8, 13], 13)
    assert listed["stats/observation.state/mean"][2] == [8, -8]
    assert listed["stats/observation.top/count"] == [[4], [1], [3], [5]]
    np.testing.assert_allclose(np.ravel(listed["stats/observation.top/mean"][1]), frame(5)[0, 0] / 255)
    with av.open(folder / "videos/observation.top/chunk-000/file-000.mp4") as video:
        shown = {round(each.time, 4): each.to_ndarray(format="rgb24") for each in video.decode()}
    starts = np.array(listed["videos/observation.top/from_timestamp"])[data["episode_index"]]
    frames = np.stack([shown[round(second, 4)] for second in starts + data["timestamp"]])
    files.same_frames(frames, np.stack([frame(n) for n in numbers]))

    stats = meta(folder, "stats")
    assert stats.keys() == meta(folder, "info")["features"].keys()
    assert stats["action"]["q90"] == [np.quantile(numbers, 0.9) / 2]
    assert stats["observation.state"]["std"] == pytest.approx([np.std(numbers)] * 2)
    colours = frames.mean(axis=(0, 1, 2)).reshape(3, 1, 1) / 255
    np.testing.assert_allclose(stats["observation.top"]["mean"], colours, atol=0.005, strict=True)


def test_other_fields_keep_their_values_and_roles(tmp_path):
    def observe(n):
        return {
            "depth": np.full((16, 16, 1), n, np.uint16),
            "stack": np.full((4, 16, 16), n, np.uint8),
            "on": n > 3,
        }

    extras = {"states": np.float16([1, 2]), "next.success": True, "r": np.eye(2), "action_mean": np.int8([3])}
    buffer = recorded(
        observe, extras=lambda n: extras, action={"arm": np.ones(2), "grip": 1}, reward=np.ones(2)
    )
    folder = datasets.write_lerobot(buffer, tmp_path / "set", fps=5)
    same_steps(datasets.read(buffer), datasets.read(folder))
    assert meta(folder, "stats")["observation.stack"]["max"] == [[[15]]] * 4


def test_lone_arrays_get_lerobot_s_names_and_frames_their_channels_last(tmp_path):
    buffer = recorded(lambda n: frame(n).transpose(2, 0, 1), action=np.array([1.5, 2], ml_dtypes.bfloat16))
    episode = datasets.read(datasets.write_lerobot(buffer, tmp_path / "set", fps=5))[1]
    files.same_frames(episode.next_obs["image"], frame(6)[None])
    np.testing.assert_array_equal(episode.action, np.float32([[1.5, 2]]), strict=True)


def test_files_roll_over_between_episodes(tmp_path, monkeypatch):
    monkeypatch.setattr(lerobot_files, "_MOST_SECONDS", 0.55)
    monkeypatch.setitem(lerobot_files.LAYOUT, "chunks_size", 2)
    folder = datasets.write_lerobot(buffer := filmed(), tmp_path / "set", fps=10)
    names = sorted(f"{path.parent.name}/{path.stem}" for path in folder.rglob("*.mp4"))
    assert names == ["chunk-000/file-000", "chunk-000/file-001", "chunk-001/file-000"]
    listed = pq.read_table(folder / "meta/episodes").to_pydict()
    assert listed["videos/observation.top/to_timestamp"] == [0.4, 0.1, 0.5, 0.5]
    same_steps(datasets.read(buffer), datasets.read(folder))


def test_data_files_roll_over_by_their_size(tmp_path, monkeypatch):
    monkeypatch.setitem(lerobot_files.LAYOUT, "data_files_size_in_mb", 1e-6)
    folder = datasets.write_lerobot(buffer := recorded(), tmp_path / "set", fps=10)
    assert [pq.read_table(path).num_rows for path in sorted(folder.glob("data/*/*"))] == [4, 1, 3, 5]
    same_steps(datasets.read(buffer), datasets.read(folder))


def test_lazy_frames_include_the_final_ones_and_can_be_written_again(tmp_path):
    folder = datasets.write_lerobot(buffer := filmed(), tmp_path / "set", fps=10)
    lazy = rb.ReplayBuffer.from_dataset(folder, video="lazy")
    same_steps(datasets.read(buffer), datasets.read(lazy))
    same_steps(datasets.read(buffer), datasets.read(datasets.write_lerobot(lazy, tmp_path / "again")))


def test_chosen_episodes_of_a_lerobot_dataset_keep_their_tasks_and_names(tmp_path):
    demos = files.demos()
    source = files.lerobot(tmp_path / "source", demos)
    features = meta(source, "info")["features"] | {"action": {"shape": [2], "names": ["pan", "lift"]}}
    files.edit_info(source, features=features, robot_type="so101")
    folder = datasets.write_lerobot(source, tmp_path / "set", episodes=[2, 3])
    written, info = datasets.read(folder), meta(folder, "info")
    assert (written.episode_tasks.tolist(), written.fps) == (list(files.TASKS), files.FPS)
    assert (info["robot_type"], info["features"]["action"]["names"]) == ("so101", ["pan", "lift"])
    assert "next.reward" not in info["features"]
    assert written[1].extras["index"].tolist() == [6, 7, 8]
    files.same_frames(written[1].obs["images.top"], demos[3].frames)


def test_a_source_s_own_done_flags_and_unused_rewards_are_kept(tmp_path):
    def edit(columns):
        return columns | {"next.done": columns["index"] == 3, "next.reward": columns["index"] / 2}

    source = files.lerobot(tmp_path / "source", files.demos(), camera=None, edit=edit)
    folder = datasets.write_lerobot(source, tmp_path / "set", keys={"reward": None})
    written = datasets.read(folder, keys={"terminated": "next.done"})
    assert written.terminated.tolist() == [True, False, False, False]
    assert meta(folder, "stats")["next.reward"]["max"] == [6.5]


def test_a_supplement_from_before_episodes_were_deleted_gives_no_final_observations(tmp_path):
    whole = datasets.write_lerobot(recorded(ends=[(3, False, True)] * 3), tmp_path / "whole", fps=10)
    fewer = datasets.write_lerobot(whole, tmp_path / "fewer", episodes=[1, 2])
    shutil.copy(whole / "meta/replaybank.parquet", fewer / "meta")
    assert [episode.next_obs["state"][-1, 0] for episode in datasets.read(fewer)] == [6, 10]


def test_tasks_are_numbered_without_gaps(tmp_path):
    buffer = recorded(extras=lambda n: {"task_index": 7 if n < 2 else 3})
    buffer.metadata.update(tasks={"3": "place", "7": "pick"}, fps=20)
    written = datasets.read(datasets.write_lerobot(buffer, tmp_path / "set"))
    assert (written.tasks, written[0].extras["task_index"].tolist()) == (
        {0: "place", 1: "pick"},
        [1, 1, 0, 0],
    )


def test_a_doubt_about_last_rows_is_carried_and_a_settled_one_stays_settled(tmp_path):
    rows = {
        "obs": np.arange(6.0),
        "action": np.zeros(6),
        "reward": [0, 0, 1, 0, 0, 0],
        "episode": [0, 0, 0, 1, 1, 1],
    }
    unsure = rb.ReplayBuffer.from_dataset(datasets.write_lerobot(rows, tmp_path / "unsure", fps=1))
    with pytest.raises(ValueError, match="last_row='terminate_if_rewarded'"):
        unsure.sample(1, gamma=0.9)
    for choice, last in (("keep", [2, 5]), ("terminate_if_rewarded", [2, 5])):
        folder = datasets.write_lerobot(unsure, tmp_path / choice, last_row=choice)
        rb.ReplayBuffer.from_dataset(folder).sample(1, gamma=0.9)
        written = datasets.read(folder)
        assert [episode.next_obs["state"][-1] for episode in written] == last
        assert written.terminated.tolist() == [choice != "keep", False]


def test_the_supplement_is_used_only_where_it_still_fits(tmp_path):
    folder = datasets.write_lerobot(filmed(), tmp_path / "set", fps=10)
    assert datasets.read(folder, omit=["obs/top"])[1].next_obs["state"].tolist() == [[6, -6]]
    assert datasets.read(folder, keys={"obs": ["state", "index"]})[1].next_obs["state"].tolist() == [[5, -5]]
    files.save_video(next(folder.rglob("*.mp4")), np.stack([frame(n) for n in range(16)]), rate=10)
    with pytest.raises(ValueError, match="lacks the episode's final frame"):
        datasets.read(folder)
    (folder / "meta/replaybank.parquet").write_bytes(b"PAR1")
    with pytest.raises(ValueError, match=r"replaybank\.parquet' is damaged.*delete it"):
        datasets.read(folder)
    (folder / "meta/replaybank.parquet").unlink()
    plain = datasets.read(folder, last_row="drop")
    assert (plain.lengths.tolist(), plain.terminated.tolist()) == ([4, 3, 4], [True, True, False])


def test_a_long_episode_is_never_held_whole(tmp_path, monkeypatch):
    monkeypatch.setattr(arrays, "CHUNK_BYTES", 100_000)
    frames = np.broadcast_to(frame(0, (63, 96, 3)), (1000, 63, 96, 3))
    datasets.write_lerobot(filmed(), tmp_path / "imports", fps=30)
    tracemalloc.start()
    datasets.write_lerobot({"obs": frames, "action": np.zeros(1000)}, tmp_path / "set", fps=30, format="flat")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < frames.nbytes / 4


@pytest.mark.parametrize("error", [KeyboardInterrupt, OSError])
def test_a_failure_leaves_what_was_there(tmp_path, monkeypatch, error):
    def fail(done, total):
        if done > 6:
            raise error

    monkeypatch.setattr(arrays, "CHUNK_BYTES", 100)
    old = datasets.write_lerobot(recorded(), tmp_path / "old", fps=10)
    for path in (old, tmp_path / "new/set"):
        with pytest.raises(error):
            datasets.write_lerobot(filmed(), path, fps=20, overwrite=True, progress=fail)
    assert [path.name for path in tmp_path.iterdir()] == ["old"]
    assert datasets.read(old).fps == 10


def test_only_an_empty_folder_or_a_lerobot_dataset_is_replaced(tmp_path):
    (folder := tmp_path / "set").mkdir()
    datasets.write_lerobot(filmed(), folder, fps=10)
    with pytest.raises(FileExistsError):
        datasets.write_lerobot(recorded(), folder, fps=10)
    datasets.write_lerobot(folder, folder, omit=["obs/top"], overwrite=True)
    assert sorted(path.name for path in folder.iterdir()) == ["data", "meta"]
    with pytest.raises(ValueError, match="is not a LeRobot dataset"):
        datasets.write_lerobot(recorded(), tmp_path, fps=10, overwrite=True)
    with pytest.raises(FileExistsError):
        datasets.write_lerobot(
            recorded(), tmp_path / "late", fps=1, progress=lambda *_: (tmp_path / "late").touch()
        )


DONES = {
    "states": np.arange(9.0),
    "actions": np.zeros(9),
    "rewards": np.ones(9),
    "dones": np.arange(9) % 3 == 2,
}
SHUFFLED = {
    "obs": np.arange(9.0),
    "next_obs": -np.arange(9.0),
    "action": np.zeros(9),
    "timeouts": np.zeros(9),
}


@pytest.mark.parametrize(
    ("source", "options", "words"),
    [
        (recorded, {"fps": None}, "Give fps="),
        (recorded, {"fps": 0}, "fps: expected a number"),
        (recorded, {"fps": np.nan}, "fps: expected a number"),
        (recorded, {"fps": "30"}, "fps: expected a number"),
        (recorded, {"tasks": ["a", "b"]}, "each of 4 episodes"),
        (recorded, {"tasks": [1, 2, 3, 4]}, "expected texts"),
        (recorded, {"tasks": {0: "a", 1: "b"}}, "no 'task_index'"),
        (lambda: recorded(extras=lambda n: {"task_index": n % 2}), {"tasks": {0: "a"}}, "no text for.*'1'"),
        (lambda: recorded(extras=lambda n: {"timestamp": n}), {}, "'extras/timestamp'.*rename="),
        (lambda: recorded(lambda n: {"a.b": n, "a": {"b": n}}), {}, r"'observation\.a\.b'.*rename="),
        (lambda: recorded(lambda n: {"a": n, "b": 1j}), {}, "real numbers.*omit="),
        (lambda: recorded(lambda n: {"a\n": n}), {}, "cannot name a column"),
        (lambda: DONES, {}, "in doubt.*time_limit=3"),
        (lambda: SHUFFLED, {}, "one chain of observations.*resets='truncate'"),
    ],
)
def test_what_lerobot_cannot_hold_is_refused(tmp_path, source, options, words):
    with pytest.raises((ValueError, TypeError), match=words):
        datasets.write_lerobot(source(), tmp_path / "set", **{"fps": 10} | options)
    assert not list(tmp_path.iterdir())


def test_the_command_converts_a_checkpoint(tmp_path, capsys):
    (buffer := filmed()).save(tmp_path / "saved")
    words = ["convert", str(tmp_path / "saved"), str(tmp_path / "set")]
    assert main([*words, "--fps", "10"]) == 2
    assert main([*words, "--to", "lerobot"]) == 3
    assert "Give --fps" in capsys.readouterr().err
    assert main([*words, "--to", "lerobot", "--fps", "10", "--tasks", "push"]) == 0
    same_steps(datasets.read(buffer), written := datasets.read(tmp_path / "set"))
    assert (written.fps, written.tasks) == (10, {0: "push"})
