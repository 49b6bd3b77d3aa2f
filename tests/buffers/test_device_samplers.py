"""The device engine's samplers: which one an option makes, and cases that only their ways of drawing have."""

import numpy as np
import pytest
from support import JAX, TORCH, Steps, assert_drawn_evenly, assert_shares

import replaybank as rb
from replaybank.device import samplers

pytestmark = pytest.mark.parametrize("runtime", [JAX, TORCH], ids=["jax", "torch"])


def test_option_that_the_engine_lacks_is_refused_and_not_drawn_uniformly(runtime, monkeypatch):
    monkeypatch.delitem(samplers._MAKERS, rb.Recent)
    with pytest.raises(TypeError, match="sampler: expected one that buffers on a device have"):
        runtime.module.ItemBuffer(2, sampler=rb.Recent(newest=1))


def test_many_envs_are_drawn_by_size_when_the_first_is_the_fullest(runtime):
    buffer = runtime.ItemBuffer(48, 16, example=np.int32(0))
    items = np.arange(32, dtype=np.int32).reshape(2, -1)
    mask = items % 5 != 3
    buffer.extend(items, mask)
    assert_drawn_evenly(buffer.sample(2000).data, items[mask].tolist())


def test_a_half_life_of_thousands_of_steps_holds_at_every_age(runtime):
    buffer = runtime.ItemBuffer(12_000, example=np.int32(0), sampler=rb.Recent(half_life=5000))
    buffer.extend(np.arange(12_000, dtype=np.int32)[::-1].copy())
    assert_shares(buffer.sample(10_000).data // 1000, {k: 0.5 ** (k / 5) for k in range(12)})


def test_steps_that_lose_their_frames_lose_their_mass_and_clear_forgets_the_loss(runtime):
    steps = Steps(None, np.float32, depth=3)
    options = {"example": steps.example, "sampler": rb.Prioritized(), "episode_length": 48}
    buffer = runtime.ReplayBuffer(40, frame_stack=3, **options)
    steps.play(buffer, "." * 50)
    for letter in "TxTxTx":  # Such an `x` brings six frames, which can cost as many steps.
        steps.add(buffer, letter)
        assert_drawn_evenly(buffer.sample(1000, gamma=0.5).action, buffer.contents().action.tolist())
    assert len(buffer) < 40 and buffer.is_full()
    buffer.clear()
    steps.add(buffer, ".")
    assert not buffer.is_full()
