"""A buffer on a device refuses what only the host has so far."""

import numpy as np
import pytest
from support import JAX, TORCH, step

import replaybank as rb


@pytest.mark.parametrize("device", [JAX, TORCH], ids=["jax", "torch"])
def test_a_device_buffer_refuses_periods_whole_episodes_and_agents(device):
    with pytest.raises(NotImplementedError, match="period"):
        device.SequenceBuffer(4, example=np.int32(0), sampler=rb.Uniform(period=2))
    with pytest.raises(NotImplementedError, match="each agent"):
        device.ReplayBuffer(4, example=step(0, 1, [1, 1], [False, False]))
    buffer = device.SequenceBuffer(4, example=np.int32(0))
    buffer.add(np.int32(0), done=True)
    with pytest.raises(NotImplementedError, match="episode"):
        buffer.sample(1, 1, "episode")
    with pytest.raises(NotImplementedError, match="episode"):
        buffer.get(buffer.ids(), 1, "episode")
