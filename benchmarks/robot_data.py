"""LeRobot datasets of any size, made in seconds.

One episode is encoded with the settings of LeRobot 0.7.1's recorder. Its packets are repeated to fill a video, as the
recorder joins episodes, and every video of the dataset is a link to that one.
"""

import json
import os
import shutil
from pathlib import Path
from typing import NamedTuple

import numpy as np

FPS = 30
CAMERAS = tuple(f"observation.images.{name}" for name in ("top", "left", "right"))
KEPT = Path(__file__).parents[1] / "build/bench-data"
_FILE_ROWS = 2**20
"""About the 100 MB at which the recorder starts another data file."""


class Shape(NamedTuple):
    """So many episodes of `length` rows, with `per_video` of them in a file and `width` floats in an action."""

    episodes: int
    length: int
    per_video: int
    size: tuple[int, int]
    cameras: int = 3
    width: int = 7


ORDINARY = Shape(200, 360, 50, (480, 640), width=14)
DROID = Shape(76_000, 363, 120, (180, 320), width=8)
QUICK = Shape(4, 20, 2, (480, 640), width=14)


def kept(shape: Shape) -> Path:
    """The folder of a dataset that is written once, and kept between runs."""
    folder = KEPT / "-".join(map(str, np.hstack(shape)))
    if not (folder / "meta/info.json").exists():
        shutil.rmtree(folder, ignore_errors=True)
        write(folder, shape)
    return folder


def write(folder: Path, shape: Shape) -> Path:
    """Write version 3 of the format. `info.json` comes last."""
    import pandas as pd

    number, length, per_file = np.arange(shape.episodes), shape.length, _FILE_ROWS // shape.length
    episodes = {"episode_index": number, "tasks": [["pan"]] * len(number), "length": length}
    episodes |= {"dataset_from_index": number * length, "dataset_to_index": (number + 1) * length}
    episodes |= {"meta/episodes/chunk_index": 0, "meta/episodes/file_index": 0}
    episodes |= {"data/chunk_index": 0, "data/file_index": number // per_file}
    for file, first in enumerate(number[::per_file]):
        features = _write_rows(_place(folder / "data", file, "parquet"), number[first:][:per_file], shape)
    _write_video(folder / "video.mp4", shape)
    file, start = number // shape.per_video, number % shape.per_video * length
    for camera in CAMERAS[: shape.cameras]:
        places = {"chunk_index": file // 1000, "file_index": file % 1000}
        places |= {"from_timestamp": start / FPS, "to_timestamp": (start + length) / FPS}
        episodes |= {f"videos/{camera}/{key}": values for key, values in places.items()}
        axes = ["height", "width", "channels"]
        features[camera] = {"dtype": "video", "shape": [*shape.size, 3], "names": axes}
        for each in range(file[-1] + 1):
            _place(folder / "videos" / camera, each, "mp4").symlink_to("../../../video.mp4")
    pd.DataFrame(episodes).to_parquet(_place(folder / "meta/episodes", 0, "parquet"))
    tasks = pd.DataFrame({"task_index": [0]}, pd.Index(["pan"], name="task"))
    tasks.to_parquet(folder / "meta/tasks.parquet")
    info = {
        "codebase_version": "v3.0",
        "fps": FPS,
        "features": features,
        "total_episodes": shape.episodes,
        "total_frames": shape.episodes * length,
        "total_tasks": 1,
        "data_path": "data/chunk-{chunk_index:03d}/file-{file_index:03d}.parquet",
        "video_path": "videos/{video_key}/chunk-{chunk_index:03d}/file-{file_index:03d}.mp4",
    }
    (folder / "meta/info.json").write_text(json.dumps(info))
    return folder


def _place(folder: Path, file: int, suffix: str) -> Path:
    path = folder / f"chunk-{file // 1000:03d}/file-{file % 1000:03d}.{suffix}"
    path.parent.mkdir(parents=True, exist_ok=True)
    return path


def _write_rows(path: Path, episodes: np.ndarray, shape: Shape) -> dict[str, dict[str, object]]:
    """Write a data file, and give its columns as `info.json` describes them."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    rng = np.random.default_rng(episodes[0])
    rows = np.arange(episodes[0] * shape.length, (episodes[-1] + 1) * shape.length)
    episode, frame = np.divmod(rows, shape.length)
    columns = {
        key: rng.random((len(rows), shape.width), np.float32) for key in ("observation.state", "action")
    }
    columns |= {"timestamp": np.float32(frame / FPS), "frame_index": frame, "episode_index": episode}
    columns |= {"index": rows, "task_index": rows * 0}
    cells = {
        name: pa.FixedSizeListArray.from_arrays(each.ravel(), shape.width) if each.ndim > 1 else each
        for name, each in columns.items()
    }
    pq.write_table(pa.table(cells), path)
    return {
        name: {"dtype": str(each.dtype), "shape": [each[0].size], "names": None}
        for name, each in columns.items()
    }


def _write_video(path: Path, shape: Shape) -> None:
    """A camera that pans over blotches with edges. A frame takes the bytes and the decoding of a table-top scene."""
    import av
    from PIL import Image

    (height, width), rng = shape.size, np.random.default_rng(0)
    blotches = Image.fromarray(rng.integers(256, size=(height // 32, width // 32, 3), dtype=np.uint8))
    scene = np.asarray(blotches.resize((2 * width, 2 * height), Image.Resampling.BICUBIC)) // 16 * 16
    os.environ.setdefault("SVT_LOG", "1")
    with av.open(str(path), "w") as file:
        options = {"g": "2", "crf": "30", "preset": "12"}
        stream = file.add_stream("libsvtav1", FPS, options, width=width, height=height, pix_fmt="yuv420p")
        packets = []
        for number in range(shape.length):
            top, left = (
                int(height / 2 * (1 + np.sin(number / 70))),
                int(width / 2 * (1 + np.sin(number / 45))),
            )
            view = np.ascontiguousarray(scene[top : top + height, left : left + width])
            packets += stream.encode(av.VideoFrame.from_ndarray(view, "rgb24"))
        packets += stream.encode()
        for number, original in enumerate(packets * min(shape.per_video, shape.episodes)):
            packet = av.Packet(bytes(original))
            packet.stream, packet.time_base = stream, original.time_base
            packet.pts, packet.dts, packet.duration = number, number, 1
            packet.is_keyframe = original.is_keyframe
            file.mux(packet)
