import importlib

import pytest


@pytest.fixture(params=["replaybank", "replaybank.jax"])
def lib(request):
    """Each runtime's module in turn."""
    return importlib.import_module(request.param)
