"""Loading shuffled batches from a LeRobot dataset with video. Prints its speed and peak memory as JSON.

    python -I benchmarks/video_loading.py JOB

JOB is JSON with the fields of `Job`. LeRobot's own Python runs this file too, so each source imports its
library itself. Both give tensors, with frames as uint8.
"""

import json
import multiprocessing
import os
import sys
import threading
import time
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch


class Job(NamedTuple):
    """What to load, and how.

    Attributes:
        frames: Of each camera, in a sample.
        actions: In a sample.
        batches: In a round, from each worker.
        workers: Those of LeRobot's loader, or None for replaybank.
        options: For `from_dataset`.
    """

    folder: str
    frames: int
    actions: int
    batch: int
    batches: int
    rounds: int
    workers: int | None = None
    options: dict[str, Any] | None = None


Batches = Iterator[tuple[list[torch.Tensor], torch.Tensor]]
"""Each camera's frames as `[batch, frames, 3, height, width]`, and the actions."""


def ours(job: Job, cameras: list[str], result: dict[str, Any]) -> Callable[[], Batches]:
    import av  # noqa: F401
    import pyarrow.parquet  # noqa: F401

    import replaybank as rb
    import replaybank.datasets

    def batches() -> Batches:
        buffer = rb.ReplayBuffer.from_dataset(job.folder, video="lazy", seed=0, **job.options or {})
        result["buffer"] = buffer.nbytes
        paths = [camera.replace("observation.", "obs/") for camera in cameras]
        # LeRobot also gives each sample's state, time and indices, so they are read here too.
        offsets = dict.fromkeys(paths, range(1 - job.frames, 1))
        offsets |= {"action": range(job.actions), "obs/state": 0, "extras": 0}

        def batch() -> tuple[list[torch.Tensor], torch.Tensor]:
            data = buffer.sample_chunks(job.batch, offsets).data
            frames = [torch.from_numpy(data[path]).permute(0, 1, 4, 2, 3) for path in paths]
            return frames, torch.from_numpy(data["action"])

        return iter(batch, None)

    return batches


def theirs(job: Job, cameras: list[str], fps: float) -> Callable[[], Batches]:
    from lerobot.datasets.lerobot_dataset import LeRobotDataset

    warnings.filterwarnings("ignore", "This DataLoader will create")

    def batches() -> Batches:
        offsets = {camera: [step / fps for step in range(1 - job.frames, 1)] for camera in cameras}
        offsets["action"] = [step / fps for step in range(job.actions)]
        dataset = LeRobotDataset("local/made", job.folder, delta_timestamps=offsets, return_uint8=True)
        sampler = torch.utils.data.RandomSampler(dataset, replacement=True, num_samples=10**9)
        loader = torch.utils.data.DataLoader(dataset, job.batch, sampler=sampler, num_workers=job.workers)

        def batch(data: dict[str, Any]) -> tuple[list[torch.Tensor], torch.Tensor]:
            return [data[name].view(job.batch, -1, *data[name].shape[-3:]) for name in cameras], data[
                "action"
            ]

        return map(batch, loader)

    return batches


def _bytes(pid: int, file: str, field: str) -> int:
    lines = Path(f"/proc/{pid}/{file}").read_text().splitlines()
    return 1024 * next(int(line.split()[1]) for line in lines if line.startswith(f"{field}:"))


def _held() -> int:
    """The memory of this process and its workers, with a page that they share counted once."""
    pids = [os.getpid(), *(child.pid for child in multiprocessing.active_children())]
    return sum(_bytes(pid, "smaps_rollup", "Pss") for pid in pids)


def main(job: Job) -> None:
    info = json.loads(Path(job.folder, "meta/info.json").read_text())
    cameras = [name for name, feature in info["features"].items() if feature["dtype"] == "video"]
    result: dict[str, Any] = {}
    start_loading = ours(job, cameras, result) if job.workers is None else theirs(job, cameras, info["fps"])
    resident, held, batches = _bytes(os.getpid(), "status", "VmRSS"), _held(), start_loading()
    frames, actions = next(batches)
    first, workers = time.time(), job.workers or 0
    assert actions.shape[:2] == (job.batch, job.actions) and actions.any()
    assert all(each.shape[:3] == (job.batch, job.frames, 3) and each.dtype == torch.uint8 for each in frames)
    assert all(each[-1].any() for each in frames)

    def take(count: int) -> None:
        nonlocal frames
        for _ in range(count):
            frames, _ = next(batches)  # As in a training loop, a batch is held until the next has come.

    # Reading the workers' memory takes time, so it is watched before the clock starts.
    def watch() -> None:
        while not warm.wait(0.05):
            peaks.append(_held() - held)

    peaks, warm = [0], threading.Event()
    (watcher := threading.Thread(target=watch)).start()
    take(1 + 2 * workers)
    warm.set()
    watcher.join()
    # Workers finish their batches in bursts, so a round takes as many from each.
    count, seconds = job.batches * max(workers, 1), []
    for _ in range(job.rounds):
        start = time.perf_counter()
        take(count)
        seconds.append((time.perf_counter() - start) / count)
    peak = max(*peaks, _held() - held, _bytes(os.getpid(), "status", "VmHWM") - resident)
    print(json.dumps(result | {"first": first, "seconds": seconds, "peak": peak}))


if __name__ == "__main__":
    main(Job(**json.loads(sys.argv[1])))
