"""Cloning a chunked policy from a LeRobot dataset with video. Prints its speed and peak memory as JSON.

    python -I benchmarks/chunk_loop.py FOLDER UPDATES replaybank|lerobot WORKERS

LeRobot's own Python runs this file too, so each source imports its library itself. The policy is small: it reads
two frames of 224 x 224 and the state, and predicts 16 actions. Both sources decode frames as they are drawn.
Memory is counted from after the imports, since the two environments have different builds of PyTorch.
It includes loading the dataset, and a loader's workers.
"""

import json
import multiprocessing
import os
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import torch
from torch import nn

BATCH, CHUNK, ACTION = 64, 16, 7
CAMERA = "observation.images.top"

Batches = Iterator[dict[str, torch.Tensor]]


def _seconds(folder: str) -> dict[str, list[float]]:
    fps = json.loads(Path(folder, "meta/info.json").read_text())["fps"]
    return {CAMERA: [-1 / fps, 0], "action": [step / fps for step in range(CHUNK)]}


def ours(folder: str) -> Callable[[], Batches]:
    import av  # noqa: F401
    import pyarrow.parquet  # noqa: F401

    from replaybank.integrations import lerobot

    def batches() -> Batches:
        epochs = lerobot.Batches(folder, BATCH, _seconds(folder), return_uint8=True)
        while True:
            yield from (batch for batch in epochs if len(batch["action"]) == BATCH)

    return batches


def theirs(folder: str, workers: int) -> Callable[[], Batches]:
    from lerobot.datasets.lerobot_dataset import LeRobotDataset

    def batches() -> Batches:
        dataset = LeRobotDataset("local/made", folder, delta_timestamps=_seconds(folder), return_uint8=True)
        sampler = torch.utils.data.RandomSampler(dataset, replacement=True, num_samples=10**9)
        yield from torch.utils.data.DataLoader(dataset, BATCH, sampler=sampler, num_workers=workers)

    return batches


class Policy(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.eyes = nn.Sequential(nn.Conv2d(3, 16, 8, 8), nn.ReLU(), nn.Conv2d(16, 32, 4, 4), nn.ReLU())
        self.head = nn.Sequential(
            nn.Linear(2 * 32 * 7 * 7 + ACTION, 256), nn.ReLU(), nn.Linear(256, CHUNK * ACTION)
        )

    def forward(self, frames: torch.Tensor, state: torch.Tensor) -> torch.Tensor:
        # Each source's frames are read in the memory order in which they come.
        seen = self.eyes(frames.flatten(0, 1).float().div_(255)).reshape(BATCH, -1)
        return self.head(torch.cat([seen, state.flatten(1)], 1)).unflatten(1, (CHUNK, ACTION))


def _bytes(pid: int, file: str, field: str) -> int:
    lines = Path(f"/proc/{pid}/{file}").read_text().splitlines()
    return 1024 * next(int(line.split()[1]) for line in lines if line.startswith(f"{field}:"))


def _held() -> int:
    """The memory of this process and its workers, with a page that they share counted once."""
    pids = [os.getpid(), *(child.pid for child in multiprocessing.active_children())]
    return sum(_bytes(pid, "smaps_rollup", "Pss") for pid in pids)


def main(folder: str, updates: int, source: str, workers: int) -> None:
    start_loading = theirs(folder, workers) if source == "lerobot" else ours(folder)
    torch.manual_seed(0)
    torch.set_num_threads(1)  # The other cores are left to decoding.
    policy = Policy()
    optimizer = torch.optim.Adam(policy.parameters(), 1e-3, fused=True)
    resident, held, batches = _bytes(os.getpid(), "status", "VmRSS"), _held(), start_loading()

    def update() -> None:
        batch = next(batches)
        frames, state, actions = batch[CAMERA], batch["observation.state"], batch["action"]
        assert (frames.dtype, frames.shape) == (torch.uint8, (BATCH, 2, 3, 224, 224))
        optimizer.zero_grad()
        (policy(frames, state) - actions).abs()[~batch["action_is_pad"]].mean().backward()
        optimizer.step()

    # Reading the workers' memory takes time, in which they would load for free. So it is read before the clock starts.
    peak = 0
    for _ in range(2 + 2 * workers):
        update()
        peak = max(peak, _held() - held)
    update()
    start = time.perf_counter()
    for _ in range(updates):
        update()
    seconds = (time.perf_counter() - start) / updates
    peak = max(peak, _held() - held, _bytes(os.getpid(), "status", "VmHWM") - resident)
    print(json.dumps({"s/step": seconds, "B": peak}))


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]), sys.argv[3], int(sys.argv[4]))
