"""A pytest plugin for `check_lowest.py`: what the tests use, but not the package, and old versions lack."""

import jax
import jax.experimental
import numpy as np

_assert_allclose = np.testing.assert_allclose


def assert_allclose(actual, desired, *args, strict=False, **options):
    if strict:
        actual, desired = np.asarray(actual), np.asarray(desired)
        assert (actual.shape, actual.dtype) == (desired.shape, desired.dtype)
    _assert_allclose(actual, desired, *args, **options)


if np.lib.NumpyVersion(np.__version__) < "2.0.0":
    np.testing.assert_allclose = assert_allclose
if not hasattr(jax, "enable_x64"):
    jax.enable_x64 = jax.experimental.enable_x64
