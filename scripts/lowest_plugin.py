"""A pytest plugin for `check_lowest.py`: what the tests use, but not the package, and old versions lack."""

import pickle

import jax
import jax.experimental
import numpy as np
import pyarrow.dataset

_assert_allclose = np.testing.assert_allclose
_write_dataset = pyarrow.dataset.write_dataset


def assert_allclose(actual, desired, *args, strict=False, **options):
    if strict:
        actual, desired = np.asarray(actual), np.asarray(desired)
        assert (actual.shape, actual.dtype) == (desired.shape, desired.dtype)
    _assert_allclose(actual, desired, *args, **options)


def write_dataset(*args, preserve_order=False, **options):
    """Minari's writer, which makes the tests' files, asks for the order that one thread also keeps."""
    _write_dataset(*args, use_threads=not preserve_order, **options)


class Unpickler(pickle.Unpickler):
    """Reads the kept pickles, which were written under NumPy 2. That renamed the modules that rebuild an array."""

    def find_class(self, module, name):
        return super().find_class(module.replace("numpy._core", "numpy.core"), name)


if np.lib.NumpyVersion(np.__version__) < "2.0.0":
    np.testing.assert_allclose = assert_allclose
    pickle.load = lambda file, **options: Unpickler(file, **options).load()
if int(pyarrow.__version__.split(".")[0]) < 21:
    pyarrow.dataset.write_dataset = write_dataset
if not hasattr(jax, "enable_x64"):
    jax.enable_x64 = jax.experimental.enable_x64
