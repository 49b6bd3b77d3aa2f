import jax
import pytest
from support.unbuilt import skip_unbuilt  # noqa: F401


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
