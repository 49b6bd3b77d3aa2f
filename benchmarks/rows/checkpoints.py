"""Saving and loading a 1 GB buffer, against NumPy writing and reading one array of as many bytes."""

import os
import shutil
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import replaybank as rb
from benchmarks import data
from benchmarks.harness import Contender, Figure, Row, Run

STEPS = 10 * data.FULL  # Of 101 bytes each on the disk.


class Full:
    """A full buffer of either runtime."""

    def __init__(self, run: Run, runtime: str, envs: int | None) -> None:
        self.capacity = run.size(STEPS, 2**17)
        self.steps = data.episodes(self.capacity // 20 // 64 * 64, envs)
        self.rng = np.random.default_rng(0)
        self.buffer: Any = rb.ReplayBuffer(self.capacity, envs)
        self.state: tuple[Any, ...] = ()
        self.load: Callable[[Path], Any] = rb.load
        self.ready: Callable[[Any], Any] = lambda array: array
        if runtime == "JAX":
            import jax

            import replaybank.jax as rbx

            self.buffer = rbx.ReplayBuffer(self.capacity, envs)
            self.state = (self.buffer.init(data.example(self.steps)),)
            self.load = lambda path: jax.block_until_ready(rbx.load(path))
            self.ready = lambda array: jax.block_until_ready(jax.device_put(array))
        # More than a lap, so that the ring has wrapped at an odd place.
        self.add(self.capacity + self.capacity // 7)

    def add(self, count: int) -> None:
        for lap in data.laps(self.steps, count):
            # Equal files are stored once, so no lap may repeat another.
            state = self.buffer.extend(*self.state, lap._replace(reward=self.rng.random(lap.reward.shape)))
            self.state = () if state is None else (state,)

    def save(self, path: Path) -> None:
        self.buffer.save(*self.state, path)

    def check(self, loaded: Any) -> None:
        buffer, *state = loaded if self.state else (loaded,)
        ids = np.asarray(self.buffer.ids(*self.state))
        np.testing.assert_array_equal(buffer.ids(*state), ids)
        ids = ids[::101]
        got, expected = buffer.get(*state, ids, gamma=1.0), self.buffer.get(*self.state, ids, gamma=1.0)
        for name in ("obs", "action", "reward", "next_obs", "done"):
            np.testing.assert_array_equal(getattr(got, name), getattr(expected, name))


def _files(folder: Path) -> dict[tuple[str, int], int]:
    return {(path.name, path.stat().st_mtime_ns): path.stat().st_size for path in folder.iterdir()}


def _same_bytes(folder: Path) -> np.ndarray:
    return np.concatenate([np.fromfile(path, np.uint8) for path in folder.iterdir()])


def _write(path: Path, array: np.ndarray) -> None:
    with open(path, "wb") as file:
        np.save(file, array)
        file.flush()
        os.fsync(file.fileno())


def full_save(run: Run, runtime: str, envs: int | None) -> Sequence[Contender]:
    full, ours, plain = Full(run, runtime, envs), run.folder() / "ours", run.folder() / "plain.npy"
    full.save(ours)
    array = _same_bytes(ours)

    def erase(remove: Callable[[], object]) -> None:
        remove()
        os.sync()  # Or the next fsync pays for the deletion.

    return [
        Contender(
            "replaybank",
            partial(full.save, ours),
            "ours",
            before=partial(erase, partial(shutil.rmtree, ours)),
            check=lambda _: full.check(full.load(ours)),
        ),
        Contender(
            "np.save and fsync",
            partial(_write, plain, array),
            before=partial(erase, partial(plain.unlink, missing_ok=True)),
        ),
    ]


def load(run: Run, runtime: str, envs: int | None) -> Sequence[Contender]:
    """Both read from the page cache, where the difference is largest. On JAX both end on the device."""
    full, ours, plain = Full(run, runtime, envs), run.folder() / "ours", run.folder() / "plain.npy"
    full.save(ours)
    _write(plain, _same_bytes(ours))
    return [
        Contender("replaybank", partial(full.load, ours), "ours", check=full.check),
        Contender("np.load", lambda: full.ready(np.load(plain))),
    ]


def small_save(run: Run, runtime: str, envs: int | None) -> Sequence[Figure]:
    """Gives the largest of several saves in a row, since some also gather what is left of old files."""
    full, folder = Full(run, runtime, envs), run.folder()
    full.save(folder)
    whole, written = sum(_files(folder).values()), []
    for _ in range(8):
        before = _files(folder)
        full.add(full.capacity // 100)
        full.save(folder)
        written.append(sum(size for key, size in _files(folder).items() if key not in before))
    full.check(full.load(folder))
    return [Figure("replaybank", [max(written)], "ours"), Figure("a full save", [whole])]


def shrinking_load(run: Run) -> Sequence[Contender]:
    """With few steps in each of many envs, every block has to be rebuilt from its newer half."""
    envs, slots, folder = run.size(65_536, 1024), 16, run.folder()
    buffer = rb.ReplayBuffer(envs * slots, envs)
    buffer.extend(data.episodes(envs * (slots + 3), envs))
    buffer.save(folder)

    def check(loaded: Any) -> None:
        ids = buffer.ids(newest=slots // 2)
        np.testing.assert_array_equal(loaded.ids(newest=slots // 2), ids)
        got, expected = (each.get(ids[0], gamma=1.0) for each in (loaded, buffer))
        np.testing.assert_array_equal(got.obs, expected.obs)

    return [
        Contender("replaybank", partial(rb.load, folder, capacity=envs * slots // 2), "ours", check=check),
        Contender("a plain load", partial(rb.load, folder)),
    ]


ROWS = [
    Row(
        f"{runtime}: {name}, {'1 env' if envs is None else f'{envs} envs'}",
        partial(build, runtime=runtime, envs=envs),
        group="checkpoints",
        min_rounds=3,
        **target,
    )
    for runtime, envs in (("Host", None), ("Host", 64), ("JAX", 64))
    for name, build, target in (
        ("save 1 GB", full_save, {"speedup": 1 / 2}),
        ("load 1 GB", load, {"speedup": 1 / 2}),
        ("bytes saved after 1% new data", small_save, {"speedup": 20, "unit": "B"}),
    )
]
ROWS.append(
    Row(
        "Host: load into half the capacity, 65,536 envs",
        shrinking_load,
        group="checkpoints",
        speedup=1 / 2,
        min_rounds=3,
    )
)
