"""LeRobot: a dataset in its format, and its loader, which runs in an environment of its own."""

import json
import os
import subprocess
from pathlib import Path

import numpy as np

from benchmarks.harness import Absent, Figure, Run

CAMERA = "observation.images.top"
SIDE, FPS, EPISODE_LENGTH = 224, 30, 250
VIDEO = f"videos/{CAMERA}/chunk-000/file-000.mp4"
ABSENT = Absent("LeRobot", "LEROBOT_PYTHON does not name the Python of an environment that has it")


def write_dataset(folder: Path, steps: int) -> Path:
    """Write version 3 of the format, with the video settings of LeRobot 0.7.1's recorder."""
    import pandas as pd

    rng, rows = np.random.default_rng(0), np.arange(steps)
    episode, frame = np.divmod(rows, EPISODE_LENGTH)
    vectors = {name: list(rng.random((steps, 7), np.float32)) for name in ("observation.state", "action")}
    indices = {"frame_index": frame, "episode_index": episode, "index": rows, "task_index": rows * 0}
    scalars = {"timestamp": np.float32(frame / FPS), **indices}
    starts = rows[::EPISODE_LENGTH]
    stops = np.append(starts[1:], steps)
    episodes = {"episode_index": episode[starts], "tasks": [["pan"]] * len(starts), "length": stops - starts}
    episodes |= {"dataset_from_index": starts, "dataset_to_index": stops}
    episodes |= {
        f"videos/{CAMERA}/from_timestamp": starts / FPS,
        f"videos/{CAMERA}/to_timestamp": stops / FPS,
    }
    for place in ("data", f"videos/{CAMERA}", "meta/episodes"):
        (folder / place / "chunk-000").mkdir(parents=True)
        episodes |= {f"{place}/chunk_index": 0, f"{place}/file_index": 0}
    pd.DataFrame(vectors | scalars).to_parquet(folder / "data/chunk-000/file-000.parquet")
    pd.DataFrame(episodes).to_parquet(folder / "meta/episodes/chunk-000/file-000.parquet")
    pd.DataFrame({"task_index": [0]}, pd.Index(["pan"], name="task")).to_parquet(
        folder / "meta/tasks.parquet"
    )
    features = {name: {"dtype": "float32", "shape": [7], "names": None} for name in vectors}
    features |= {
        name: {"dtype": str(each.dtype), "shape": [1], "names": None} for name, each in scalars.items()
    }
    features[CAMERA] = {"dtype": "video", "shape": [SIDE, SIDE, 3], "names": ["height", "width", "channels"]}
    info = {
        "codebase_version": "v3.0",
        "fps": FPS,
        "features": features,
        "total_episodes": len(starts),
        "total_frames": steps,
        "total_tasks": 1,
        "data_path": "data/chunk-{chunk_index:03d}/file-{file_index:03d}.parquet",
        "video_path": "videos/{video_key}/chunk-{chunk_index:03d}/file-{file_index:03d}.mp4",
    }
    (folder / "meta/info.json").write_text(json.dumps(info))
    _write_video(folder / VIDEO, steps, rng)
    return folder


def _write_video(path: Path, frames: int, rng: np.random.Generator) -> None:
    """A camera that pans over blotches. They take about as many bytes a frame as a real table-top scene."""
    import av
    from PIL import Image

    blotches = Image.fromarray(rng.integers(256, size=(36, 36, 3), dtype=np.uint8))
    scene = np.asarray(blotches.resize((2 * SIDE, 2 * SIDE), Image.Resampling.BICUBIC))
    os.environ.setdefault("SVT_LOG", "1")
    with av.open(str(path), "w") as file:
        stream = file.add_stream("libsvtav1", FPS, options={"g": "2", "crf": "30", "preset": "12"})
        stream.width, stream.height, stream.pix_fmt = SIDE, SIDE, "yuv420p"
        for number in range(frames):
            top, left = (int(SIDE / 2 * (1 + np.sin(number / period))) for period in (70, 45))
            view = np.ascontiguousarray(scene[top : top + SIDE, left : left + SIDE])
            file.mux(stream.encode(av.VideoFrame.from_ndarray(view, "rgb24")))
        file.mux(stream.encode())


def offline(run: Run) -> dict[str, str]:
    """Environment variables that keep LeRobot off the network, and its caches out of the user's home."""
    return os.environ | {"HF_HUB_OFFLINE": "1", "HF_HOME": str(run.folder())}


def loader(run: Run, folder: Path, dtype: str, batch_size: int) -> list[Figure | Absent]:
    """Seconds a batch at each number of workers.

    It is timed alone and without a pause. Between another contender's turns, workers would load for free.
    """
    if not (python := os.environ.get("LEROBOT_PYTHON")):
        return [ABSENT]
    worker = Path(__file__).with_name("lerobot_worker.py")
    sizes = (batch_size, run.size(4, 1), run.size(5, 2))
    # -I keeps this folder off the worker's path, where this module would pass for LeRobot.
    command = [python, "-I", worker, folder, CAMERA, dtype, *map(str, sizes)]
    output = subprocess.run(command, env=offline(run), stdout=subprocess.PIPE, text=True, check=True).stdout
    seconds = json.loads(output.splitlines()[-1])
    return [Figure(f"LeRobot, {workers} workers", times) for workers, times in seconds.items()]
