"""Loading an offline dataset, against reading the same arrays with h5py."""

import functools
from collections.abc import Sequence

import numpy as np

import replaybank as rb
from benchmarks import data
from benchmarks.harness import Contender, Row, Run


def load_d4rl(run: Run, compression: str | None, next_observations: bool) -> Sequence[Contender]:
    import h5py

    steps = data.episodes(run.size(1_000_000))
    names = ("observations", "actions", "rewards", "next_observations", "terminals", "timeouts")
    arrays = dict(zip(names, steps, strict=False))
    kept = np.ones(len(steps.reward), bool)
    if not next_observations:
        del arrays["next_observations"]
        kept = ~steps.truncated
    path = run.folder() / "steps.hdf5"
    with h5py.File(path, "w") as file:
        for name, array in arrays.items():
            file.create_dataset(name, data=array, compression=compression)

    def read() -> dict[str, np.ndarray]:
        with h5py.File(path, "r") as file:
            return {name: file[name][()] for name in file}

    def check_buffer(buffer: rb.ReplayBuffer) -> None:
        np.testing.assert_array_equal(buffer.contents().obs, steps.obs[kept])

    def check_arrays(got: dict[str, np.ndarray]) -> None:
        np.testing.assert_array_equal(got["observations"], steps.obs)

    return [
        Contender("replaybank", lambda: rb.ReplayBuffer.from_dataset(path), "ours", check=check_buffer),
        Contender("h5py", read, check=check_arrays),
    ]


ROWS = [
    Row(
        f"Host: load a 1M-step D4RL file, {name}",
        functools.partial(load_d4rl, compression=compression, next_observations=next_observations),
        group="datasets",
        speedup=1 / 3,
    )
    for name, compression, next_observations in (
        ("uncompressed", None, True),
        ("no next observations", None, False),
        ("gzip as published", "gzip", True),
    )
]
