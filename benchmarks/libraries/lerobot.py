"""LeRobot: a dataset in its format, and its loader, which runs in an environment of its own."""

import json
import math
import os
import subprocess
from pathlib import Path

from benchmarks import robot_data
from benchmarks.harness import Absent, Figure, Run

CAMERA = "observation.images.top"
SIDE, EPISODE_LENGTH = 224, 250
VIDEO = f"videos/{CAMERA}/chunk-000/file-000.mp4"
ABSENT = Absent("LeRobot", "LEROBOT_PYTHON does not name the Python of an environment that has it")


def write_dataset(folder: Path, steps: int) -> Path:
    """A small dataset with one camera."""
    length = math.gcd(steps, EPISODE_LENGTH)
    return robot_data.write(folder, robot_data.Shape(steps // length, length, steps, (SIDE, SIDE), cameras=1))


def offline(run: Run) -> dict[str, str]:
    """Environment variables that keep LeRobot off the network, and its caches out of the user's home."""
    return os.environ | {"HF_HUB_OFFLINE": "1", "HF_HOME": str(run.folder())}


def worker_counts() -> list[int]:
    """The numbers of workers among which LeRobot's best is sought, from the most to none."""
    cores = len(os.sched_getaffinity(0))
    return sorted({0, cores // 2, cores, 2 * cores}, reverse=True)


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
