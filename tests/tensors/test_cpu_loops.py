"""The compiled loops of a CPU buffer's eager calls, against NumPy and against the tensor backend."""

import threading

import numpy as np
import pytest
import torch

from replaybank.torch.backend import TorchBackend
from replaybank.torch.cpu_loops import choose_children, take_rows

INDICES = [np.arange(0), np.array([49]), np.arange(50)[::-1], np.arange(48, dtype=np.int32).reshape(6, 8).T]


@pytest.mark.parametrize("dtype", [np.bool_, np.uint8, np.int16, np.float32, np.int64])
def test_rows_of_any_size_are_taken_as_numpy_takes_them(dtype):
    for shape in [(), (0,), (3, 5), *((width,) for width in range(1, 100)), (1000,)]:
        table = np.random.default_rng(0).integers(3, size=(50, *shape)).astype(dtype)
        for index in INDICES:
            np.testing.assert_array_equal(take_rows(table, index), table[index], strict=True)


@pytest.mark.parametrize(("width", "count"), [(100, 100_003), (769, 10_001), (5000, 2003), (3 << 21, 2)])
def test_a_large_read_is_the_same_in_several_threads(width, count):
    random = np.random.default_rng(0)
    table, index = random.integers(256, size=(7, width), dtype=np.uint8), random.integers(7, size=count)
    for threads in (1, 2, 3, 64):
        np.testing.assert_array_equal(take_rows(table, index, threads), table[index], strict=True)


def test_a_large_read_works_once_python_starts_no_more_threads(monkeypatch):
    def refuse(thread):
        raise RuntimeError("can't create new thread at interpreter shutdown")

    monkeypatch.setattr(threading.Thread, "start", refuse)
    table, index = np.arange(700.0).reshape(7, 100), np.arange(20_000) % 7
    np.testing.assert_array_equal(take_rows(table, index, 4), table[index], strict=True)


@pytest.mark.parametrize("row", [-1, 4, 2**62])
def test_row_outside_the_table_is_refused(row):
    with pytest.raises(IndexError, match=f"below 4, got {row}"):
        take_rows(np.zeros((4, 2)), np.array([0, row]))


@pytest.mark.parametrize("rows", [1, 500])
def test_children_are_those_that_the_tensor_backend_chooses(rows):
    random, xp = np.random.default_rng(0), TorchBackend(torch.device("cpu"))
    masses = (10 ** random.uniform(-3, 3, (rows, xp.fan)) * random.integers(2, size=(rows, xp.fan))).astype(
        "f4"
    )
    masses[1::7] = 0
    shares = np.float32([0, 0.5, 1 - 2**-24, *random.integers(2**24, size=497) / 2**24])
    node = None if rows == 1 else torch.arange(rows)
    expected = xp.choose_child(torch.from_numpy(masses), node, torch.from_numpy(shares))
    assert choose_children(masses, shares).tolist() == expected.tolist()
