"""How a host `update` reads its values: in place, however they lie in memory."""

import tracemalloc

import numpy as np
import pytest
from support import assert_same

import replaybank as rb

LAYOUTS = {
    "contiguous": lambda values: values,
    "without a burn-in": lambda values: np.concatenate([values, values], axis=1)[:, 6:],
    "time first": lambda values: np.ascontiguousarray(values.swapaxes(0, 1)).swapaxes(0, 1),
    "reversed": lambda values: np.ascontiguousarray(values[::-1, ::-1])[::-1, ::-1],
    "one for all": lambda values: np.broadcast_to(values[0, 0], values.shape),
}
SCATTERED = {"Fortran": np.asfortranarray, "every other": lambda values: np.repeat(values, 2, -1)[..., ::2]}


def updated(arrange, width, **options):
    """Update windows with values that are arranged so, and compare with NumPy. Return the peak of new memory."""
    rng, stored = np.random.default_rng(0), np.zeros((40, 2, width), np.float32)
    buffer = rb.ItemBuffer(40, **options)
    buffer.extend(stored)
    rows, values = rng.permutation(40)[:24].reshape(4, 6), arrange(rng.random((4, 6, 2, width), np.float32))
    ids = buffer.ids()[rows]
    tracemalloc.start()
    try:
        buffer.update(ids, values)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    stored[rows] = values
    assert_same(buffer.contents(), stored)
    return peak


@pytest.mark.parametrize("layout", LAYOUTS)
def test_an_update_makes_no_copy_of_its_values(layout):
    assert updated(LAYOUTS[layout], 5000) < 40_000  # The bytes of one row.


@pytest.mark.parametrize("compress", [False, [""]])
@pytest.mark.parametrize("layout", LAYOUTS | SCATTERED)
def test_values_are_stored_alike_however_they_lie_in_memory(layout, compress):
    updated((LAYOUTS | SCATTERED)[layout], 3, compress=compress)
