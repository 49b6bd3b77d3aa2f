"""Times LeRobot's loader. LeRobot's own Python runs this file, so it imports nothing of replaybank.

Arguments: the dataset's folder, its camera, the frames' dtype, the batch size, the batches in a round, and
the rounds. The last line printed is JSON: for each number of workers, the seconds a batch in each round.
"""

import json
import os
import sys
import time
import warnings
from pathlib import Path


def main(folder: str, camera: str, dtype: str, batch_size: int, batches: int, rounds: int) -> None:
    import torch
    from lerobot.datasets.lerobot_dataset import LeRobotDataset

    warnings.filterwarnings("ignore", "This DataLoader will create")
    fps = json.loads(Path(folder, "meta/info.json").read_text())["fps"]
    offsets = {camera: [-1 / fps, 0], "action": [step / fps for step in range(16)]}
    cores = len(os.sched_getaffinity(0))
    seconds = {}
    # No workers comes last, because the decoders that LeRobot then keeps in this process do not survive a fork.
    for workers in sorted({0, cores // 2, cores, 2 * cores}, reverse=True):
        dataset = LeRobotDataset(
            "local/made", folder, delta_timestamps=offsets, return_uint8=dtype == "uint8"
        )
        sampler = torch.utils.data.RandomSampler(dataset, replacement=True, num_samples=10**9)
        loader = iter(torch.utils.data.DataLoader(dataset, batch_size, sampler=sampler, num_workers=workers))
        for _ in range(1 + 2 * workers):
            batch = next(loader)
        assert batch[camera].shape[:3] == (batch_size, 2, 3) and str(batch[camera].dtype) == f"torch.{dtype}"
        assert batch["action"].shape[:2] == (batch_size, 16) and batch[camera].any()
        # Workers finish their batches in bursts, so a round takes as many from each.
        count, times = batches * max(workers, 1), []
        for _ in range(rounds):
            start = time.perf_counter()
            for _ in range(count):
                next(loader)
            times.append((time.perf_counter() - start) / count)
        seconds[workers] = times
        del loader
    print(json.dumps(seconds))


if __name__ == "__main__":
    main(*sys.argv[1:4], *map(int, sys.argv[4:]))
