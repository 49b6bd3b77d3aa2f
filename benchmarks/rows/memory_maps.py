"""Buffers whose storage is in memory-mapped files, against the same buffers in memory."""

import mmap
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np

import replaybank as rb
from benchmarks import data
from benchmarks.data import BATCH, FULL, GAMMA
from benchmarks.harness import Contender, Figure, Row, Run
from benchmarks.libraries import ours
from replaybank.host.buffer import engine_of

ATARI_STEPS = 500_000


def _atari(run: Run) -> tuple[rb.Step, int]:
    return data.breakout(run.size(2000, 200)), run.size(ATARI_STEPS, 1000)


def _against_memory(run: Run, steps: rb.Step, batch: int, **options: object) -> list[Contender]:
    in_memory = ours.sample(steps, batch, **options)
    return [
        ours.sample(steps, batch, folder=run.folder(), **options),
        replace(in_memory, name="replaybank in memory", role="peer"),
    ]


def warm(run: Run) -> list[Contender]:
    return _against_memory(run, data.episodes(run.size(FULL)), BATCH)


def warm_atari(run: Run) -> list[Contender]:
    steps, capacity = _atari(run)
    return _against_memory(run, steps, 32, capacity=capacity, frame_stack=4)


def _advise(buffer: rb.ReplayBuffer, advice: int) -> None:
    memory = engine_of(buffer).store.rows
    while isinstance(memory, np.ndarray):
        memory = memory.base
    memory.advise(advice)


def _evict(buffer: rb.ReplayBuffer, folder: Path) -> None:
    """Drop the rows from the page cache, as the system would for a buffer far larger than memory."""
    _advise(buffer, mmap.MADV_DONTNEED)
    with open(folder / "storage.rows", "rb") as file:
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def _cold(run: Run, steps: rb.Step, batch: int, **options: object) -> list[Contender]:
    folder = run.folder()
    buffer = ours.filled(steps, folder=folder, **options)
    # What the library does by itself for a file of over half the machine's memory.
    _advise(buffer, mmap.MADV_RANDOM)
    return [
        Contender(
            ours.NAME,
            lambda: buffer.sample(batch, gamma=GAMMA),
            "ours",
            check=lambda got: ours.check(got, steps, batch),
            before=lambda: _evict(buffer, folder),
        )
    ]


def cold(run: Run) -> list[Contender]:
    return _cold(run, data.episodes(run.size(FULL)), BATCH)


def cold_atari(run: Run) -> list[Contender]:
    steps, capacity = _atari(run)
    return _cold(run, steps, 32, capacity=capacity, frame_stack=4)


def _anonymous_bytes() -> int:
    lines = Path("/proc/self/status").read_text().splitlines()
    return 1024 * next(int(line.split()[1]) for line in lines if line.startswith("RssAnon"))


def _measure_memory(quick: bool, folder: Path) -> tuple[int, int, int]:
    steps, capacity = _atari(Run(quick))
    # What a process's first buffer loads and caches is no part of this one's cost.
    ours.filled(steps, 100, frame_stack=4).sample(32, gamma=GAMMA)
    before = _anonymous_bytes()
    buffer = ours.filled(steps, capacity, frame_stack=4, folder=folder)
    for _ in range(1000):
        buffer.sample(32, gamma=GAMMA)
    return before, _anonymous_bytes(), buffer.nbytes


def own_memory(run: Run) -> list[Figure]:
    """In a new process, where no earlier row has left memory to reuse or give back."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        before, after, files = pool.submit(_measure_memory, run.quick, run.folder()).result()
    return [
        Figure("anonymous memory", [after], "ours"),
        Figure("before the buffer was made", [before], "shown"),
        Figure("the files", [files], "shown"),
    ]


ROWS = [
    Row("Memory map: sample, warm", warm, group="memmap", speedup=0.7),
    Row("Memory map: sample 32 Atari transitions, warm", warm_atari, group="memmap", speedup=0.7),
    Row("Memory map: sample, cold", cold, group="memmap"),
    Row("Memory map: sample 32 Atari transitions, cold", cold_atari, group="memmap"),
    Row("Memory map: own memory beside 500,000 Atari steps", own_memory, group="memmap", unit="B"),
]
