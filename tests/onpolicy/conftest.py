import importlib

import pytest

MODULES = {"host": "replaybank", "jax": "replaybank.jax", "torch": "support.torch_onpolicy"}


@pytest.fixture(params=list(MODULES))
def lib(request):
    """Each runtime's module in turn."""
    return importlib.import_module(MODULES[request.param])


@pytest.fixture(params=["host", "torch"])
def make(request):
    """Each runtime's `RolloutBuffer` in turn. JAX has none."""
    return importlib.import_module(MODULES[request.param]).RolloutBuffer
