"""Datasets of odd dtypes, shapes and values, through the audit, `inspect`, choices of episodes and joins."""

import io

import numpy as np
import pytest
from support import assert_same
from support import dataset_files as files

from replaybank import datasets
from replaybank.cli import inspect, plot

DTYPES = ["bool", "uint8", "int8", "uint64", "int64", "float16", "float32", "float64", "complex64"]
SHAPES = [(), (1,), (3,), (2, 2), (25,), (16, 16), (16, 16, 3)]
EXTREMES = [0, 1, -1, np.nan, np.inf, -np.inf, 1e-320, 1e38, 1e308, -1e308]


def odd_arrays(rng):
    rows = int(rng.choice([1, 2, 9, 40]))

    def values(shapes, dtypes=DTYPES):
        shape = (rows, *shapes[rng.integers(len(shapes))])
        drawn = np.where(
            rng.random(shape) < rng.choice([0, 0.05, 1]), rng.choice(EXTREMES, shape), 9 * rng.random(shape)
        )
        with np.errstate(all="ignore"):
            return (drawn * (rng.random() < 0.8)).astype(rng.choice(dtypes))

    obs = {"state": values(SHAPES), "timestamp": values([()])}
    arrays = {"observations": obs, "actions": values(SHAPES), "rewards": values([(), (2,)], DTYPES[:-1])}
    arrays |= {"timestamps": values(SHAPES[:3]), "task_index": values(SHAPES[:3])}
    if rng.random() < 0.5:
        arrays["next_observations"] = files.rows(
            obs, np.arange(1, rows + 1) % rows * (rng.random(rows) < 0.9)
        )
    arrays["terminals"] = np.append(rng.random(rows - 1) < 0.15, True)
    return arrays | {"timeouts": rng.random(rows) < 0.1}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("seed", [*range(20), 141, 220])
def test_odd_values_are_audited_described_and_joined(tmp_path, seed):
    path = files.save_hdf5(tmp_path / "a.h5", odd_arrays(np.random.default_rng(seed)))
    dataset = datasets.read(path, last_row="keep")
    last = datasets.read(dataset, episodes=[len(dataset) - 1])
    joined = datasets.read([last, dataset])
    assert_same(files.everything(joined), files.join([dataset[-1], files.everything(dataset)]))
    for each in (dataset, last, joined):
        assert all(finding.episode in (None, *each.episode_numbers) for finding in each.report())
    facts, episodes = inspect.describe(str(path), {"last_row": "keep"}, plot=True)
    assert facts["steps"] == dataset.num_steps
    if seed % 10 == 0:
        plot.figure(episodes, "odd").savefig(io.BytesIO(), format="svg")
