"""Loading an offline dataset, against reading the same arrays with h5py, and its quantiles, against NumPy."""

import functools
from collections.abc import Sequence

import numpy as np

import replaybank as rb
from benchmarks import data, robot_data
from benchmarks.harness import Contender, Row, Run
from replaybank import datasets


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


def relative_quantiles(run: Run) -> Sequence[Contender]:
    """The time for each of 14 elements. All finished chunks would take 2.5 GB, so NumPy gets one element's."""
    import pyarrow.parquet as pq

    shape = robot_data.Shape(run.size(2_500, 4), 400, 50, (64, 64), cameras=1, width=14)
    folder, levels = robot_data.write(run.folder(), shape), [0.01, 0.99]
    dataset = datasets.read(folder)
    (folder / "video.mp4").unlink()  # So the row fails if a video is opened.
    table = pq.read_table(folder / "data/chunk-000/file-000.parquet")
    state, action = (
        table[name].combine_chunks().flatten().to_numpy()[:: shape.width].reshape(-1, shape.length)
        for name in ("observation.state", "action")
    )
    finished = (np.lib.stride_tricks.sliding_window_view(action, 50, axis=1) - state[:, :-49, None]).ravel()
    expected = np.quantile(finished, levels)

    def ours() -> datasets.Stats:
        return dataset.stats(["action"], quantiles=levels, relative={"action": "obs/state"}, horizon=50)[
            "action"
        ]

    def check(stats: datasets.Stats) -> None:
        np.testing.assert_allclose(stats.quantiles[:, 0], expected, rtol=1e-6)

    return [
        Contender("replaybank", ours, "ours", check=check, repeats=shape.width),
        Contender("NumPy", lambda: np.quantile(finished, levels)),
    ]


def wide_quantiles(run: Run) -> Sequence[Contender]:
    """Ours also computes means and deviations."""
    steps, levels = run.size(2_000), [0.01, 0.99]
    obs = np.random.default_rng(0).normal(size=(steps, 3001))
    ends = np.arange(steps) == steps - 1
    dataset = datasets.read({"observations": obs, "actions": obs[:, 0], "rewards": ends, "terminals": ends})

    def check(stats: dict[str, datasets.Stats]) -> None:
        np.testing.assert_array_equal(stats["obs"].quantiles, np.quantile(obs, levels, axis=0))

    return [
        Contender("replaybank", lambda: dataset.stats(["obs"], quantiles=levels), "ours", check=check),
        Contender("NumPy", lambda: np.quantile(obs, levels, axis=0)),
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
] + [
    Row(
        "Dataset: exact quantiles of relative chunks of 50, 1M rows, for each of 14 floats",
        relative_quantiles,
        group="datasets",
        speedup=1 / 2,
        min_rounds=1,
    ),
    Row("Dataset: exact quantiles of 3,001 float64s", wide_quantiles, group="datasets", speedup=1 / 2),
]
