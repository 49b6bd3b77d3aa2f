"""LeRobot v2 and v3, as the makers and third parties write them."""

import json
import pickle
import shutil
import threading

import numpy as np
import pyarrow as pa
import pytest
from support import robot_files as robots
from support.dataset_files import join
from support.refusals import refusal
from support.robot_files import FPS, TASKS, TOP, demos, edit_info, edit_parquet, lerobot, same_frames

import replaybank as rb
from replaybank import datasets
from replaybank.datasets.files import decoder

DEMOS = demos()
TABLE = "meta/episodes/chunk-000/file-000.parquet"
VIDEO = f"videos/{TOP}/chunk-000/file-000.mp4"
CAMERA = "obs/images.top"


def check(dataset, episodes=DEMOS):
    """Each row is a step, and an episode's last repeats its observation and is truncated."""
    assert dataset.lengths.tolist() == [len(demo.action) for demo in episodes]
    for got, demo in zip(dataset, episodes, strict=True):
        after = np.minimum(np.arange(len(demo.action)) + 1, len(demo.action) - 1)
        assert set(got.obs) == {"state", "images.top"}
        np.testing.assert_array_equal(got.obs["state"], demo.state)
        np.testing.assert_array_equal(got.next_obs["state"], demo.state[after])
        np.testing.assert_array_equal(got.action, demo.action)
        same_frames(got.obs["images.top"], demo.frames)
        same_frames(got.next_obs["images.top"], demo.frames[after])
        assert not got.terminated.any() and np.flatnonzero(got.truncated).tolist() == [after[-1]]


def refused(folder, cause, **options):
    with pytest.raises(ValueError, match=cause) as caught:
        datasets.read(folder, **options)
    assert str(caught.value).startswith(str(folder))


@pytest.mark.parametrize("camera", ["video", "image"])
@pytest.mark.parametrize("version", [2, 3])
def test_rows_frames_and_tasks_come_back(version, camera, chunking, tmp_path):
    dataset = datasets.read(lerobot(tmp_path, DEMOS, version, camera))
    check(dataset)
    assert dataset.format == "lerobot" and dataset.metadata["fps"] == FPS
    assert [dataset.tasks[episode.extras["task_index"][0]] for episode in dataset] == TASKS * 2


def test_av1_is_decoded(tmp_path):
    if "libsvtav1" not in robots.av.codecs_available:
        pytest.skip("This PyAV cannot write AV1.")
    episodes = [demo._replace(frames=np.tile(demo.frames, (1, 2, 2, 1))) for demo in DEMOS[:3]]
    check(datasets.read(lerobot(tmp_path, episodes, codec="libsvtav1")), episodes)


def test_any_episode_is_reached_in_a_long_video_with_few_key_frames(tmp_path):
    episodes = demos([31, 29, 4])
    dataset = datasets.read(lerobot(tmp_path, episodes))
    for number in (2, 0, 1):
        same_frames(dataset[number].obs["images.top"], episodes[number].frames)
    check(datasets.read(dataset, episodes=[0, 2]), episodes[::2])


@pytest.mark.parametrize("transform", [None, lambda episode: episode])
def test_a_buffer_is_filled_in_one_pass_over_each_video(transform, chunking, monkeypatch, tmp_path):
    opened, real = [], decoder._read
    monkeypatch.setattr(
        decoder, "_read", lambda found, start: opened.append(found.name) or real(found, start)
    )
    folder = lerobot(tmp_path, DEMOS, 2 if transform else 3)
    stored = rb.ReplayBuffer.from_dataset(folder, transform=transform).contents()
    same_frames(stored.obs["images.top"], join(DEMOS).frames)
    assert len(opened) == len(set(opened)) == (4 if transform else 2)


@pytest.mark.parametrize("camera", ["video", "image"])
def test_image_size_shrinks_frames(camera, tmp_path):
    dataset = datasets.read(lerobot(tmp_path, DEMOS, camera=camera), image_size=(6, 10))
    check(dataset, [demo._replace(frames=demo.frames[:, :6, :10]) for demo in DEMOS])


def test_a_pass_that_is_left_early_or_fails_leaves_no_thread(tmp_path):
    dataset, before = datasets.read(lerobot(tmp_path, DEMOS)), set(threading.enumerate())
    next(iter(dataset))
    (tmp_path / VIDEO.replace("file-000", "file-001")).write_bytes(b"gone")
    with pytest.raises(ValueError, match=r"episode 3.*file-001.mp4' cannot be decoded"):
        list(dataset)
    assert set(threading.enumerate()) <= before


def test_the_files_of_an_omitted_camera_or_episode_need_not_exist(tmp_path):
    folder = lerobot(tmp_path, DEMOS, 2)
    (folder / f"videos/chunk-001/{TOP}/episode_000003.mp4").unlink()
    refused(folder, rf"episode_000003.mp4' is missing.*omit=\['{CAMERA}'\]")
    check(datasets.read(folder, episodes=range(1, 3)), DEMOS[1:3])
    shutil.rmtree(folder / "videos")
    assert list(datasets.read(folder, omit=[CAMERA])[0].obs) == ["state"]
    np.testing.assert_array_equal(datasets.read(folder, keys={"obs": "state"})[0].obs, DEMOS[0].state)


def third_party_columns(columns):
    """Plain lists, indices as floats or as lists of one, a clock as the timestamp, and PNG as plain bytes."""
    columns |= {name: list(columns[name].to_numpy(zero_copy_only=False)) for name in ("action",)}
    columns |= {name: columns[name].astype(float) for name in ("episode_index", "frame_index")}
    columns |= {"task_index": columns["task_index"][:, None].tolist(), "timestamp": columns["index"] + 1e9}
    return columns | ({TOP: [cell["bytes"] for cell in columns[TOP]]} if TOP in columns else {})


@pytest.mark.parametrize("camera", ["video", "image"])
def test_types_come_from_the_files_and_not_from_info(camera, tmp_path):
    folder = lerobot(tmp_path, DEMOS, camera=camera, edit=third_party_columns)
    edit_info(folder, features={TOP: {"dtype": camera, "shape": [3, 7, 7], "names": None}})
    (folder / "meta/stats.pkl").write_bytes(b"\x80")
    dataset = datasets.read(folder)
    check(dataset)
    assert dataset[1].extras["task_index"].tolist() == [1] and dataset[1].extras["frame_index"].dtype == "i8"


@pytest.mark.parametrize("table", ["no file columns", "absent"])
def test_a_third_party_v3_that_does_not_say_where_its_episodes_are(table, tmp_path):
    folder = lerobot(tmp_path, DEMOS)
    edit_parquet(folder / TABLE, lambda columns: {"episode_index": columns["episode_index"]})
    if table == "absent":
        shutil.rmtree(folder / "meta/episodes")
    robots.save_parquet(folder / "meta/tasks.parquet", {"task": TASKS[::-1], "task_index": [1.0, 0.0]})
    edit_info(
        folder,
        data_path="data/chunk-{episode_chunk:03d}/file-{episode_file:03d}.parquet",
        video_path="videos/{video_key}/chunk-{episode_chunk:03d}/file-{episode_file:03d}.mp4",
    )
    check(dataset := datasets.read(folder))
    assert dataset.tasks == dict(enumerate(TASKS))
    robots.save_video(folder / VIDEO, join(DEMOS).frames[:12])
    refused(folder, "do not add up")


def test_a_video_that_runs_faster_than_the_rows_is_matched_by_time(tmp_path):
    folder = lerobot(tmp_path, DEMOS[:1], 2)
    frames = demos([12])[0].frames
    robots.save_video(folder / f"videos/chunk-000/{TOP}/episode_000000.mp4", frames, rate=3 * FPS)
    check(datasets.read(folder), [DEMOS[0]._replace(frames=frames[::3])])


def test_a_faster_video_of_several_episodes_is_matched_from_each_ones_start(tmp_path):
    """As float32, the timestamps 0.7 and 0.9 fall just short of their frames."""
    episodes, frames = demos([3, 10]), demos([39])[0].frames
    folder = lerobot(tmp_path, episodes)
    robots.save_video(folder / VIDEO, frames, rate=3 * FPS)
    shown = zip(episodes, np.split(frames[::3], [3]), strict=True)
    check(datasets.read(folder), [demo._replace(frames=own) for demo, own in shown])


def test_episodes_may_lie_in_their_video_in_any_order(tmp_path):
    folder = lerobot(tmp_path, DEMOS[:3])
    robots.save_video(folder / VIDEO, join(DEMOS[2::-1]).frames)
    times = {f"videos/{TOP}/from_timestamp": [0.7, 0.6, 0], f"videos/{TOP}/to_timestamp": [1.1, 0.7, 0.6]}
    edit_parquet(folder / TABLE, lambda columns: columns | times)
    check(datasets.read(folder), DEMOS[:3])


def test_times_count_from_the_first_frame_of_a_video_whose_clock_starts_late(tmp_path):
    folder = lerobot(tmp_path, DEMOS[:3], output_ts_offset="5")
    with robots.av.open(str(folder / VIDEO)) as file:
        assert file.streams.video[0].start_time > 0
    check(datasets.read(folder), DEMOS[:3])


def test_stored_rewards_and_flags_take_their_roles(tmp_path):
    def edit(columns):
        index = columns["index"]
        flags = {"next.terminated": index == 3, "next.truncated": index == 4}
        return columns | flags | {"next.reward": np.float32(index)}

    dataset = datasets.read(lerobot(tmp_path, DEMOS[:2], camera=None, edit=edit))
    assert [(each.reward[-1], each.terminated[-1], each.truncated[-1]) for each in dataset] == [
        (3, 1, 0),
        (4, 0, 1),
    ]
    assert not any(name.startswith("next.") for name in dataset[0].extras)


def test_matrices_are_read_and_other_columns_are_skipped_unread(tmp_path):
    class MakesFolder:
        def __reduce__(self):
            return (tmp_path / "ran").mkdir, ()

    def edit(columns):
        rows = columns["index"].tolist()
        odd = {"note": [pickle.dumps(MakesFolder())] * len(rows), "observation.words": ["up"] * len(rows)}
        odd |= {"ragged": [[0] * (row % 2) + [1] for row in rows], "holes": pa.nulls(len(rows), pa.int8())}
        return columns | odd | {"observation.grid": [[[row, 0], [0, 1], [2, 3]] for row in rows]}

    dataset = datasets.read(lerobot(tmp_path / "set", DEMOS, camera=None, edit=edit))
    assert dataset[1].obs["grid"].tolist() == [[[4, 0], [0, 1], [2, 3]]]
    skipped = {finding.field for finding in dataset.report() if finding.kind == "skipped_field"}
    assert skipped == {"extras/note", "extras/observation.words", "extras/ragged", "extras/holes"}
    assert not (tmp_path / "ran").exists()


def test_several_action_columns_need_a_choice(tmp_path):
    def edit(columns):
        state, action = columns.pop("observation.state"), columns.pop("action")
        return columns | {"state.joints": state, "action.joints": action, "action.pose": state}

    folder = lerobot(tmp_path, DEMOS, camera=None, edit=edit)
    refused(folder, r"2 candidates.*'action.pose'.*keys=\{'action': 'action.joints'\}")
    episode = datasets.read(folder, keys={"action": "action.joints"})[0]
    assert list(episode.obs) == ["state.joints"] and "action.pose" in episode.extras
    np.testing.assert_array_equal(episode.action, DEMOS[0].action)
    both = datasets.read(folder, keys={"action": ["action.joints", "action.pose"]})[0].action
    np.testing.assert_array_equal(both["action.pose"], DEMOS[0].state)
    refused(folder, "expected names among.*got 'pose'", keys={"action": "pose"})


def test_rewards_are_read_and_next_done_is_no_termination_unless_asked(tmp_path):
    def edit(columns):
        frame = columns["frame_index"]
        return columns | {"next.reward": np.float32(frame), "next.done": frame >= frame[-1] - 1}

    folder = lerobot(tmp_path, DEMOS, camera=None, edit=edit)
    dataset = datasets.read(folder)
    assert dataset.returns.tolist() == [6, 0, 15, 3] and not dataset.terminated.any()
    (note,) = [finding for finding in dataset.report() if finding.kind == "keys"]
    chosen = datasets.read(folder, **note.options)
    assert chosen.terminated.all() and chosen.lengths.tolist() == [4, 1, 6, 3]


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda path: path.unlink(), "is missing"),
        (lambda path: path.write_bytes(path.read_bytes()[:-20]), "cut off"),
        (lambda path: path.write_bytes(b"version https://git-lfs.github.com/spec/v1"), "Git LFS pointer"),
        (lambda path: path.write_bytes(bytes(range(256)) * 9), "cannot be decoded"),
        (lambda path: path.write_text("ffconcat version 1.0\nfile file-001.mp4\n"), "cannot be decoded"),
        (lambda path: robots.save_video(path, join(DEMOS).frames[:10]), "fewer frames than rows"),
    ],
    ids=["missing", "cut", "lfs", "noise", "playlist", "short"],
)
def test_a_bad_video_is_refused_before_decoding(damage, cause, tmp_path):
    folder = lerobot(tmp_path, DEMOS, movflags="faststart")
    damage(folder / VIDEO)
    refused(folder, rf"{VIDEO}' .*{cause}.*omit=\['{CAMERA}'\]")


def test_rows_never_take_the_next_episodes_frames(tmp_path):
    folder = lerobot(tmp_path, DEMOS)
    edit_parquet(folder / TABLE, lambda c: c | {f"videos/{TOP}/to_timestamp": [0.3, 0.4, 1.0, 0.2]})
    check(datasets.read(folder))
    edit_parquet(folder / TABLE, lambda c: c | {f"videos/{TOP}/from_timestamp": [0, 0.3, 0.5, 0]})
    refused(folder, "fewer frames than rows: 3 for the episode's 4")


@pytest.mark.parametrize(
    ("starts", "stops", "rivals"),
    [([0, 0, 0.5], [0.4, 0.1, 1.1], "0 and 1"), ([0, 0.4, 0.2], [0.4, 0.5, 0.8], "0 and 2")],
)
def test_episodes_that_claim_the_same_frames_are_both_refused(starts, stops, rivals, tmp_path):
    folder = lerobot(tmp_path, DEMOS)
    times = {f"videos/{TOP}/from_timestamp": [*starts, 0], f"videos/{TOP}/to_timestamp": [*stops, 0.3]}
    edit_parquet(folder / TABLE, lambda columns: columns | times)
    refused(folder, f"Episodes {rivals} both claim")
    refused(folder, "both claim", episodes=[0])
    check(datasets.read(folder, episodes=[3]), DEMOS[3:])


@pytest.mark.parametrize("version", [2, 3])
def test_episodes_struck_from_the_table_are_not_read_but_named(version, tmp_path):
    folder = lerobot(tmp_path, DEMOS, version)
    if version == 2:
        lines = (folder / "meta/episodes.jsonl").read_text().splitlines()
        (folder / "meta/episodes.jsonl").write_text("\n".join(lines[1:3]))
    else:
        edit_parquet(folder / TABLE, lambda columns: {name: cells[1:3] for name, cells in columns.items()})
    check(dataset := datasets.read(folder), DEMOS[1:3])
    (note,) = [finding for finding in dataset.report() if finding.kind == "unlisted_episodes"]
    assert "not read: 0, 3." in note.message and not note.suspicious
    refused(folder, "episodes: expected.*got 3", episodes=[3])


@pytest.mark.parametrize(
    "columns", [{"x": [1]}, {"episode_index": [9, 9]}, {"episode_index": [0, 1], "x": [1, 2]}]
)
def test_an_unlisted_file_with_other_columns_is_passed_over(columns, tmp_path):
    folder = lerobot(tmp_path, DEMOS)
    edit_parquet(folder / TABLE, lambda c: c | {"data/chunk_index": [0] * 4, "data/file_index": [0, 0, 1, 1]})
    robots.save_parquet(folder / "data/chunk-000/a.parquet", columns)
    check(dataset := datasets.read(folder))
    assert any("'data/chunk-000/a.parquet'" in finding.message for finding in dataset.report(deep=False))


def test_metadata_that_contradicts_itself_or_the_rows_is_refused(tmp_path):
    folder = lerobot(tmp_path, DEMOS)
    edit_parquet(folder / TABLE, lambda columns: columns | {"length": [4, 1, 6, 2]})
    refused(folder, r"has 3 of its rows, and 'meta' lists 2.*episodes=\[0, 1, 2\]")
    edit_parquet(folder / TABLE, lambda columns: columns | {"episode_index": [0, 1, 2, 2]})
    refused(folder, r"'episode 2'.*different rows for it.*episodes=\[0, 1\]")
    robots.save_parquet(folder / "meta/tasks.parquet", {"task_index": [0, 0], "task": TASKS})
    refused(folder, "gives task 0 two texts")


def test_an_envs_own_names_are_observations_or_need_a_choice(tmp_path):
    def recorded(name, **more):
        def edit(columns):
            columns |= {"agent_pos": columns.pop("observation.state"), "pixels": columns.pop(TOP)}
            return columns | dict.fromkeys(more, columns["timestamp"])

        folder = lerobot(tmp_path / name, DEMOS, camera="image", edit=edit)
        edit_info(folder, features={"pixels": {"dtype": "image"}})
        return folder

    dataset = datasets.read(recorded("known"))
    assert set(dataset[0].obs) == {"agent_pos", "pixels"} and dataset.fps == FPS
    np.testing.assert_array_equal(dataset[0].obs["agent_pos"], DEMOS[0].state)
    message = str(refusal(folder := recorded("other", goal=True), "Choose"))
    assert set(datasets.read(folder, **robots.pasted(message, "keys"))[0].obs) == {
        "agent_pos",
        "pixels",
        "goal",
    }


@pytest.mark.parametrize("mark", ["is_depth_map", "video.is_depth_map"])
def test_a_depth_camera_is_not_decoded_as_colour(mark, tmp_path):
    folder = lerobot(tmp_path, DEMOS)
    edit_info(folder, features={TOP: {"dtype": "video", "info": {mark: True}}})
    refused(folder, rf"depth camera.*omit=\['{CAMERA}'\]")
    assert datasets.read(folder, omit=CAMERA).num_steps == 14


def test_a_depth_image_keeps_its_values(tmp_path):
    depth = np.arange(20 * 30, dtype=np.uint16).reshape(20, 30) * 99
    cells = lambda c: c | {TOP: [robots.encoded(depth)] * len(c["index"])}  # noqa: E731
    dataset = datasets.read(lerobot(tmp_path, DEMOS, camera="image", edit=cells))
    np.testing.assert_array_equal(dataset[1].obs["images.top"], depth[None, ..., None])


@pytest.mark.parametrize("key", ["video_path", "data_path"])
@pytest.mark.parametrize(
    ("template", "cause"),
    [
        ("../other/{file_index}.mp4", "outside the dataset's folder"),
        ("/other/{file_index}.mp4", "outside the dataset's folder"),
        ("{video_key.__class__}", "expected only the fields"),
        ("{file_index:0999999999999d}", "expected only the fields"),
        ("{file_index", "expected only the fields"),
    ],
)
def test_a_path_template_is_not_trusted(key, template, cause, tmp_path):
    folder = lerobot(tmp_path, DEMOS[:1], camera=None)
    edit_info(folder, **{key: template})
    refused(folder, f"(?=.*{key}).*{cause}")


def test_names_of_cameras_and_images_stay_in_the_folder(tmp_path):
    def as_paths(path):
        return lambda columns: columns | {TOP: [{"bytes": None, "path": path}]}

    (tmp_path / "frame.png").write_bytes(robots.encoded(DEMOS[1].frames[0]))
    refused(lerobot(tmp_path / "a", DEMOS[1:2], 2, "image", as_paths("../frame.png")), "outside")
    folder = lerobot(tmp_path / "b", DEMOS[1:2], 2, "image", as_paths("frame.png"))
    (folder / "frame.png").symlink_to(tmp_path / "frame.png")
    check(datasets.read(folder), DEMOS[1:2])
    edit_info(folder, features={"../../..": {"dtype": "video"}})
    refused(folder, "outside")


@pytest.mark.parametrize("feature", [{"dtype": "Video "}, {"dtype": "image"}, {}])
def test_a_feature_with_no_column_is_not_lost_unnoticed(feature, tmp_path):
    folder = lerobot(tmp_path, DEMOS, 2)
    edit_info(folder, chunks_size="3", features={TOP: feature, "observation.force": {"dtype": "float32"}})
    check(dataset := datasets.read(folder))
    assert "extras/observation.force" in [finding.field for finding in dataset.report(deep=False)]


def test_text_files_as_editors_save_them(tmp_path):
    folder = lerobot(tmp_path, DEMOS, 2, camera=None)
    for path in (folder / "meta").iterdir():
        path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n\r\n"))
    assert datasets.read(folder).tasks == dict(enumerate(TASKS))
    (folder / "meta/tasks.jsonl").write_text(json.dumps({"task_index": 0, "task": "a"}) + "\n{task")
    refused(folder, "'meta/tasks.jsonl', line 2 is not valid JSON")
    (folder / "meta/info.json").write_text("")
    refused(folder, "'meta/info.json' is empty")


def test_rows_out_of_order_or_stored_twice_are_refused(tmp_path):
    folder = lerobot(tmp_path, DEMOS, camera=None)
    first = folder / "data/chunk-000/file-000.parquet"
    shutil.copy(first, copy := first.with_name("file-000 copy.parquet"))
    refused(folder, "episode 0 are in two places")
    copy.unlink()
    edit_parquet(first, lambda columns: columns | {"frame_index": [0, 2, 1, 3, 0]})
    refused(folder, "'frame_index' falls after row 1")


def test_a_plain_reward_column_is_the_reward(tmp_path):
    folder = lerobot(
        tmp_path, DEMOS, camera=None, edit=lambda c: c | {"reward": np.float32(c["frame_index"])}
    )
    assert datasets.read(folder).returns.tolist() == [6, 0, 15, 3]
    assert "reward" in datasets.read(folder, keys={"reward": None})[0].extras


@pytest.mark.parametrize(
    ("changed", "kinds"),
    [({}, []), ({"total_frames": 99}, ["wrong_total"]), ({"fps": 3 * FPS}, ["wrong_fps"])],
)
def test_numbers_of_info_json_that_the_rows_contradict_are_reported(changed, kinds, tmp_path):
    folder = lerobot(tmp_path / "set", DEMOS, camera=None)
    edit_info(folder, **{"total_episodes": 4, "total_frames": 14} | changed)
    assert [each.kind for each in datasets.read(folder).report() if each.kind.startswith("wrong")] == kinds


def test_a_stray_table_after_an_episode_that_was_struck_out_is_no_crash(tmp_path):
    folder = lerobot(tmp_path / "set", DEMOS, 2, camera=None)
    lines = (table := folder / "meta/episodes.jsonl").read_text().splitlines(keepends=True)
    table.write_text("".join(lines[:1] + lines[2:]))
    edit_info(folder, total_episodes=4)
    robots.save_parquet(folder / "data/chunk-000/notes.parquet", {"remark": [1]})
    dataset = datasets.read(folder)
    assert dataset.episode_numbers.tolist() == [0, 2, 3]
    assert any("notes.parquet" in finding.message for finding in dataset.report())
