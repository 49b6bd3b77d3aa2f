import jax
import pytest
from support.runtimes import COMPRESSED, HOST, JAX, TORCH

from replaybank.host.store import row_format


@pytest.fixture(params=[HOST, COMPRESSED, JAX, TORCH], ids=["host", "compressed", "jax", "torch"])
def runtime(request):
    """Each runtime in turn, and the host once more with compression."""
    return request.param


@pytest.fixture(autouse=True)
def small_frames_compress(request, monkeypatch):
    """With the `COMPRESSED` runtime, `compress=True` picks even the tiny frames of these tests."""
    if "runtime" in request.fixturenames and request.getfixturevalue("runtime").compress:
        monkeypatch.setattr(row_format, "SMALLEST_COMPRESSED_BYTES", 1)


def switched_on(option):
    before = jax.config.values[option]
    jax.config.update(option, True)
    yield
    jax.config.update(option, before)


@pytest.fixture(autouse=True)
def quick_compiles():
    """These tests mostly compile. This spares only LLVM's work: XLA still fuses and places copies."""
    yield from switched_on("jax_disable_most_optimizations")


@pytest.fixture
def x64():
    yield from switched_on("jax_enable_x64")
