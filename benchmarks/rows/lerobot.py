"""A LeRobot dataset with video: drawing chunks against LeRobot's loader, and loading against decoding."""

import functools
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

import replaybank as rb
from benchmarks.harness import Absent, Contender, Figure, Row, Run
from benchmarks.libraries import lerobot
from benchmarks.libraries.lerobot import SIDE, VIDEO

BATCH = 64
FRAMES = "obs/images.top"


def _dataset(run: Run) -> tuple[Path, int]:
    steps = run.size(3000, 300)
    return lerobot.write_dataset(run.folder(), steps), steps


def chunks(run: Run, dtype: str) -> list[Contender | Figure | Absent]:
    import torch

    folder, _ = _dataset(run)
    buffer = rb.ReplayBuffer.from_dataset(folder)
    # LeRobot also gives each chunk's state, time and indices, so they are read here too.
    offsets = {FRAMES: [-1, 0], "action": range(16), "obs/state": 0, "extras": 0}

    def as_uint8() -> Any:
        return torch.from_numpy(buffer.sample_chunks(BATCH, offsets).data[FRAMES])

    def as_float32() -> Any:
        frames = as_uint8().permute(0, 1, 4, 2, 3)
        # NumPy asks for huge pages and PyTorch does not, so filling a new tensor of its own takes thrice as long.
        return torch.from_numpy(np.empty(frames.shape, np.float32)).copy_(frames).div_(255)

    def in_a_new_tensor() -> Any:
        frames = as_uint8().permute(0, 1, 4, 2, 3)
        return frames.to(torch.float32, memory_format=torch.contiguous_format).div_(255)

    def check(frames: Any) -> None:
        assert frames.shape == (BATCH, 2, *((SIDE, SIDE, 3) if dtype == "uint8" else (3, SIDE, SIDE)))
        assert str(frames.dtype) == f"torch.{dtype}" and frames.is_contiguous() and frames.any()

    ours = [Contender("replaybank", as_uint8 if dtype == "uint8" else as_float32, "ours", check=check)]
    if dtype == "float32":
        ours.append(Contender("replaybank, with Tensor.to", in_a_new_tensor, "shown", check=check))
    return [*ours, *lerobot.loader(run, folder, dtype, BATCH)]


def _decode(path: Path, threads: str, keep: int = 0) -> int:
    """Decode every frame to RGB, keep the first `keep`, and count them all."""
    import av

    kept, count = np.empty((keep, SIDE, SIDE, 3), np.uint8), 0
    with av.open(str(path)) as file:
        file.streams.video[0].thread_type = threads
        to_rgb = av.video.reformatter.VideoReformatter()
        for count, frame in enumerate(file.decode(video=0), 1):
            pixels = to_rgb.reformat(frame, format="rgb24").to_ndarray()
            if count <= keep:
                kept[count - 1] = pixels
    return count


def load(run: Run) -> list[Contender]:
    folder, steps = _dataset(run)

    def check(count: int) -> None:
        assert count == steps

    return [
        Contender("replaybank", lambda: len(rb.ReplayBuffer.from_dataset(folder)), "ours", check=check),
        Contender("PyAV", lambda: _decode(folder / VIDEO, "SLICE"), check=check),
        Contender(
            "PyAV, into one array", lambda: _decode(folder / VIDEO, "AUTO", steps), "shown", check=check
        ),
        Contender("PyAV, frame threads", lambda: _decode(folder / VIDEO, "AUTO"), check=check),
    ]


def _resident(field: str) -> int:
    lines = Path("/proc/self/status").read_text().splitlines()
    return 1024 * next(int(line.split()[1]) for line in lines if line.startswith(field))


def _measure_peak(folder: Path) -> tuple[int, int]:
    import av  # noqa: F401
    import pyarrow.parquet  # noqa: F401

    import replaybank.datasets  # noqa: F401

    before = _resident("VmRSS")
    buffer = rb.ReplayBuffer.from_dataset(folder)
    return _resident("VmHWM") - before, buffer.nbytes


def peak_memory(run: Run) -> list[Figure]:
    """In a new process, from after the imports."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        peak, nbytes = pool.submit(_measure_peak, _dataset(run)[0]).result()
    return [Figure("beyond the buffer", [peak - nbytes], "ours"), Figure("the buffer", [nbytes], "shown")]


ROWS = [
    Row(
        "LeRobot: sample 64 chunks, uint8",
        functools.partial(chunks, dtype="uint8"),
        group="lerobot",
        speedup=30,
    ),
    Row(
        "LeRobot: sample 64 chunks, float32, channels first",
        functools.partial(chunks, dtype="float32"),
        group="lerobot",
        speedup=4,
    ),
    Row("LeRobot: load 3,000 frames, against decoding them", load, group="lerobot", speedup=1 / 1.5),
    Row(
        "LeRobot: peak memory of loading, beyond the buffer",
        peak_memory,
        group="lerobot",
        unit="B",
        at_most=100e6,
    ),
]
