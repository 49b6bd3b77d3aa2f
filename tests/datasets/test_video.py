"""Frames of videos: their colours, which row each belongs to, and whose fault an error is."""

import av
import numpy as np
import pytest
from support import robot_files as robots
from support.dataset_files import everything, join
from support.refusals import refusal
from support.robot_files import FPS, TOP, demos, edit_parquet, lerobot, same_frames

from replaybank import datasets
from replaybank.datasets.files import decoder, images, video

OWN_VIDEO = f"videos/chunk-000/{TOP}/episode_000000.mp4"
SHARED_VIDEO = f"videos/{TOP}/chunk-000/file-000.mp4"


def frames_of(folder, **options):
    return everything(datasets.read(folder, **options)).obs["images.top"]


@pytest.mark.parametrize("size", [None, (8, 8)])
@pytest.mark.parametrize("full_range", [False, True])
@pytest.mark.parametrize(
    ("tag", "red", "blue"),
    [(1, 0.2126, 0.0722), (9, 0.2627, 0.0593), (6, 0.299, 0.114)],
    ids=["709", "2020", "601"],
)
def test_colours_follow_the_videos_own_tags(tag, red, blue, full_range, size, tmp_path):
    """The planes are computed here by the standards' formula, so that no conversion of PyAV's is trusted."""
    r, g, b = colour = np.array([200, 40, 90])
    y = red * r + (1 - red - blue) * g + blue * b
    chroma = np.array([(b - y) / (1 - blue), (r - y) / (1 - red)]) / 2
    levels = [y, *(128 + chroma)] if full_range else [16 + y * 219 / 255, *(128 + chroma * 224 / 255)]
    planes = np.repeat(np.round(levels), [1024, 256, 256]).astype(np.uint8).reshape(48, 32)
    with av.open(str(lerobot(tmp_path, demos([1]), 2) / OWN_VIDEO), "w") as file:
        stream = file.add_stream("libx264", FPS, options={"crf": "1"})
        context = stream.codec_context
        context.height, context.width, context.pix_fmt = 32, 32, "yuv420p"
        frame = av.VideoFrame.from_ndarray(planes, "yuv420p")
        stream.codec_context.colorspace = frame.colorspace = tag
        stream.codec_context.color_range = frame.color_range = 1 + full_range
        file.mux([*stream.encode(frame), *stream.encode()])
    assert np.abs(frames_of(tmp_path, image_size=size) - colour).max() <= 3


def test_videos_are_read_by_a_pyav_that_has_no_metadata_errors(monkeypatch, tmp_path):
    folder, real = lerobot(tmp_path, episodes := demos()), av.open
    monkeypatch.setattr(
        av, "open", lambda file, container_options: real(file, container_options=container_options)
    )
    same_frames(frames_of(folder), join(episodes).frames)


def test_a_tag_that_is_not_utf_8_does_no_harm(tmp_path):
    path = lerobot(tmp_path, episodes := demos([4]), 2) / OWN_VIDEO
    assert b"VideoHandler" in path.read_bytes()
    path.write_bytes(path.read_bytes().replace(b"VideoHandler", b"Vid\xe9oHandl\xffr"))
    same_frames(frames_of(tmp_path), episodes[0].frames)


@pytest.mark.parametrize(
    ("camera", "module", "name"),
    [("video", video, "_indexed"), ("video", decoder, "_Decoder"), ("image", images, "_open")],
)
def test_a_fault_of_ours_is_not_called_damage(camera, module, name, monkeypatch, tmp_path):
    folder = lerobot(tmp_path, demos(), camera=camera)
    monkeypatch.setattr(module, name, lambda: None)
    with pytest.raises(TypeError, match="positional argument"):
        frames_of(folder, missing="skip")


def camera_times(kind, frames):
    steady = np.arange(frames) * 1000 // FPS
    if kind == "jitter":
        return steady + np.resize([0, 2, -2, 1], frames)
    stalled = steady + 200 * (np.arange(frames) > 4)
    # After a stall, a camera may deliver the frames that it held back in a burst.
    return stalled if kind == "stall" else np.maximum(steady, np.minimum(stalled, 700 + np.arange(frames)))


@pytest.mark.parametrize("kind", ["jitter", "stall", "burst"])
@pytest.mark.parametrize("table", ["v2", "rows over fps", "the camera's times", "none"])
def test_row_t_gets_frame_t_of_a_video_that_keeps_the_cameras_own_times(kind, table, tmp_path):
    episodes = demos([40] if table == "v2" else [7, 28, 5])
    folder, times = lerobot(tmp_path, episodes, 2 if table == "v2" else 3), camera_times(kind, 41)
    robots.save_video(
        folder / (OWN_VIDEO if table == "v2" else SHARED_VIDEO), join(episodes).frames, times=times
    )
    listed = folder / "meta/episodes/chunk-000/file-000.parquet"
    if table == "the camera's times":
        edges = times[[0, 7, 35, 40]] / 1000
        spans = {f"videos/{TOP}/from_timestamp": edges[:-1], f"videos/{TOP}/to_timestamp": edges[1:]}
        edit_parquet(listed, lambda columns: columns | spans)
    elif table == "none":
        listed.unlink()
    same_frames(frames_of(folder), join(episodes).frames)
    same_frames(datasets.read(folder)[-1].obs["images.top"], episodes[-1].frames)


def test_a_matroska_file_is_read(tmp_path):
    folder = lerobot(tmp_path, episodes := demos([31]), 2)
    robots.save_video(tmp_path / "a.mkv", episodes[0].frames, rate=30)
    (tmp_path / "a.mkv").replace(folder / OWN_VIDEO)
    same_frames(frames_of(folder), episodes[0].frames)


def with_more_frames(folder, rows, frames, **columns):
    """One episode, whose video has more frames than it has rows."""
    lerobot(folder, demos([rows]), 2, edit=lambda given: given | columns)
    robots.save_video(folder / OWN_VIDEO, shown := demos([frames])[0].frames)
    return shown


@pytest.mark.parametrize("clock", [np.arange(20) * 0.107, np.arange(20) * 0.2, np.arange(20) * 0.1 + 1e9])
def test_a_clock_cannot_pick_an_episodes_frames_from_before_a_discarded_takes(clock, tmp_path):
    with_more_frames(tmp_path, 20, 50, timestamp=clock)
    refusal(tmp_path, "more frames than rows, 50 for the episode's 20.*discarded take")


@pytest.mark.parametrize(
    ("kept", "renumbered"),
    [([0, 1, 2], False), ([0, 4, 5], False), ([2, 3, 4], True), ([0, 4, 8], True)],
    ids=["discarded take", "rows removed", "trimmed", "thinned"],
)
def test_timestamps_that_fall_on_frames_pick_them(kept, renumbered, tmp_path):
    columns = {"timestamp": np.float32(kept) / FPS, "frame_index": [0, 1, 2] if renumbered else kept}
    shown = with_more_frames(tmp_path, 3, 9, **columns)
    same_frames(frames_of(tmp_path), shown[kept])
