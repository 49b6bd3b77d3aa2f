import gc
import os
import signal

import pytest
from hypothesis import HealthCheck, settings

# Several test processes share the machine, and its accelerator if it has one.
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

# At Python's default, collecting takes a twentieth of the run, among the objects that JAX keeps.
gc.set_threshold(20_000)

# A shell starts a background job with Ctrl-C ignored, and some tests send it.
signal.signal(signal.SIGINT, signal.default_int_handler)

pytest.register_assert_rewrite("support")

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=40,
    stateful_step_count=25,
    suppress_health_check=list(HealthCheck),
)
# For a longer hunt with fresh examples: pytest --hypothesis-profile=explore
settings.register_profile("explore", settings.get_profile("seeded"), derandomize=False, max_examples=300)
settings.load_profile("seeded")


@pytest.fixture(autouse=True, scope="session")
def plain_if_asked():
    """With `REPLAYBANK_TEST_PLAIN=1`, JAX runs without its XLA tricks."""
    if os.environ.get("REPLAYBANK_TEST_PLAIN"):
        from replaybank.jax import xla

        xla.SWITCHED_OFF.update(xla.TRICKS)


@pytest.fixture(params=["host", "jax", "torch"])
def runtime(request):
    """Each runtime in turn, all behind the host's interface."""
    from support import Runtime

    return Runtime(request.param)


@pytest.fixture
def one_compilation():
    """Fail if `torch.compile` compiles a function a second time."""
    import torch

    torch.compiler.reset()
    with torch._dynamo.config.patch(error_on_recompile=True):
        yield
