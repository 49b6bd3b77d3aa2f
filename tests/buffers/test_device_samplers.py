"""Which sampler the device engine makes for an option."""

import numpy as np
import pytest
from support import JAX, TORCH

import replaybank as rb
from replaybank.device import samplers

pytestmark = pytest.mark.parametrize("runtime", [JAX, TORCH], ids=["jax", "torch"])


class Mine(rb.Prioritized):
    pass


def test_subclass_of_an_option_draws_and_weighs_as_its_base(runtime):
    buffer = runtime.ItemBuffer(2, example=np.int32(0), sampler=Mine(alpha=1.0, beta=1.0, eps=0.0))
    buffer.extend(np.int32([0, 1]), priority=np.float32([1, 3]))
    np.testing.assert_allclose(buffer.get(buffer.ids()).weight, [1, 1 / 3], rtol=1e-6)


def test_option_that_the_engine_lacks_is_refused_and_not_drawn_uniformly(runtime, monkeypatch):
    monkeypatch.delitem(samplers._MAKERS, rb.Recent)
    with pytest.raises(TypeError, match="sampler: expected one that buffers on a device have"):
        runtime.module.ItemBuffer(2, sampler=rb.Recent(newest=1))
