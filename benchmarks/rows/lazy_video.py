"""Frames that stay in their videos, beside LeRobot's loader. Each set-up runs alone, in a new process."""

import functools
import json
import os
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

from benchmarks import robot_data
from benchmarks.harness import Absent, Figure, Row, Run
from benchmarks.libraries import lerobot
from benchmarks.robot_data import DROID, ORDINARY, QUICK, Shape

BATCH = 32
ONE_FRAME, TWO_FRAMES = (1, 100), (2, 16)
"""The frames of each camera and the actions in a sample, as ACT and diffusion policies take them."""


def _loaded(run: Run, shape: Shape, sample: tuple[int, int] = ONE_FRAME, **more: Any) -> dict[str, Any]:
    """What `video_loading.py` prints, with `first` in seconds from the start of Python."""
    job = {
        "folder": str(robot_data.kept(QUICK if run.quick else shape)),
        "frames": sample[0],
        "actions": sample[1],
    }
    job |= {"batch": run.size(BATCH, 2), "batches": run.size(4, 1), "rounds": run.size(5, 2)} | more
    python = [os.environ["LEROBOT_PYTHON"], "-I"] if "workers" in job else [sys.executable]
    command = [*python, Path(__file__).parents[1] / "video_loading.py", json.dumps(job)]
    environment, start = lerobot.offline(run) | {"HF_HOME": str(robot_data.KEPT / "home")}, time.time()
    done = subprocess.run(command, env=environment, stdout=subprocess.PIPE, check=True)
    result = json.loads(done.stdout.splitlines()[-1])
    return result | {"first": [result["first"] - start], "peak": [result["peak"]]}


@functools.cache
def _ours(quick: bool, shape: Shape, sample: tuple[int, int] = ONE_FRAME) -> dict[str, Any]:
    with (run := Run(quick)).cleanup:
        return _loaded(run, shape, sample)


@functools.cache
def _theirs(quick: bool, sample: tuple[int, int]) -> dict[int, dict[str, Any]]:
    # The first to start also converts the rows to Arrow files. It has the most workers, and so the latest batch anyway.
    with (run := Run(quick)).cleanup:
        return {
            workers: _loaded(run, ORDINARY, sample, workers=workers, batches=run.size(2, 1))
            for workers in lerobot.worker_counts()
        }


def _peers(run: Run, sample: tuple[int, int], what: str) -> list[Figure | Absent]:
    if not os.environ.get("LEROBOT_PYTHON"):
        return [lerobot.ABSENT]
    return [Figure(f"LeRobot, {n} workers", each[what]) for n, each in _theirs(run.quick, sample).items()]


def beside_lerobot(run: Run, sample: tuple[int, int], what: str) -> list[Figure | Absent]:
    return [
        Figure("replaybank", _ours(run.quick, ORDINARY, sample)[what], "ours"),
        *_peers(run, sample, what),
    ]


def warm_cache(run: Run) -> list[Figure | Absent]:
    """Two runs with one seed, so the second finds every frame that it draws in the cache."""
    cache = run.folder()
    filling, warm = (
        _loaded(run, ORDINARY, options={"image_size": (224, 224), "cache": str(cache)})["seconds"]
        for _ in range(2)
    )
    ours = [Figure("replaybank", warm, "ours"), Figure("replaybank, filling the cache", filling, "shown")]
    return [*ours, *_peers(run, ONE_FRAME, "seconds")]


def many_videos(run: Run) -> list[Figure]:
    """The same rows and episodes, with a video for each episode and with 500 episodes in each video."""
    many, few = (ORDINARY._replace(episodes=2000, length=36, per_video=count) for count in (1, 500))
    return [
        Figure("replaybank", _ours(run.quick, many)["peak"], "ours"),
        Figure("replaybank, 12 videos", _ours(run.quick, few)["peak"]),
    ]


def droid_first_batch(run: Run) -> list[Figure]:
    return [Figure("replaybank", _ours(run.quick, DROID)["first"], "ours")]


def droid_memory(run: Run) -> list[Figure]:
    (peak,), nbytes = map(_ours(run.quick, DROID).get, ("peak", "buffer"))
    return [Figure("beyond the buffer", [peak - nbytes], "ours"), Figure("the buffer", [nbytes], "shown")]


def _beside(sample: tuple[int, int], what: str) -> Any:
    return functools.partial(beside_lerobot, sample=sample, what=what)


ROWS = [
    Row(f"Lazy video: {name}", build, group="lerobot", **target)
    for name, build, target in (
        ("one frame a camera and 100 actions", _beside(ONE_FRAME, "seconds"), {"speedup": 2}),
        ("two frames a camera and 16 actions", _beside(TWO_FRAMES, "seconds"), {"speedup": 1.5}),
        ("a warm cache, at 224 x 224", warm_cache, {"speedup": 20}),
        ("from the start of Python to the first batch", _beside(ONE_FRAME, "first"), {"speedup": 1}),
        ("peak memory", _beside(ONE_FRAME, "peak"), {"speedup": 1, "unit": "B"}),
        ("peak memory with 6,000 videos, against 12", many_videos, {"speedup": 0.9, "unit": "B"}),
        ("DROID's shape, to the first batch", droid_first_batch, {"at_most": 120}),
        ("DROID's shape, peak memory beyond the buffer", droid_memory, {"at_most": 1e9, "unit": "B"}),
    )
]
