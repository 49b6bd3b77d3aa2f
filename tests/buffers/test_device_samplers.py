"""Which sampler the device engine makes for an option."""

import pytest
from support import JAX, TORCH

import replaybank as rb
from replaybank.device import samplers

pytestmark = pytest.mark.parametrize("runtime", [JAX, TORCH], ids=["jax", "torch"])


def test_option_that_the_engine_lacks_is_refused_and_not_drawn_uniformly(runtime, monkeypatch):
    monkeypatch.delitem(samplers._MAKERS, rb.Recent)
    with pytest.raises(TypeError, match="sampler: expected one that buffers on a device have"):
        runtime.module.ItemBuffer(2, sampler=rb.Recent(newest=1))
