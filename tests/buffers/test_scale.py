"""Sizes at which narrow counters overflow and writes go in pieces."""

import numpy as np
import pytest
from support import HOST, NStep, Pair, Steps, Window, assert_same, take

import replaybank as rb


def one_long_episode(count):
    stacks = np.arange(count + 1, dtype=np.int32)[:, None] + np.int32([0, 1, 2])
    never = np.zeros(count, bool)
    return rb.Step(stacks[:-1], stacks[:-1, 0], np.ones(count, np.float32), stacks[1:], never, never)


def test_episode_of_more_than_2_to_the_16_steps_stays_one_episode(runtime):
    steps = one_long_episode(70_000)
    buffer = runtime.ReplayBuffer(10_000, frame_stack=3, example=take(steps, 0))
    for start in range(0, 70_000, 7000):
        buffer.extend(take(steps, slice(start, start + 7000)))
    assert_same(buffer.contents(), take(steps, slice(60_000, None)))
    windows = buffer.get_sequences(buffer.ids()[:1], 10_000, "within")
    assert windows.mask.all() and not (windows.first.any() or windows.done.any())
    batch = buffer.get(buffer.ids()[[0, -300]], gamma=1.0, n_step=400)
    assert batch.reward.tolist() == batch.steps.tolist() == [400, 300]


@pytest.mark.parametrize("axis", [0, -1])
def test_host_write_of_megabytes_is_the_same_as_its_steps_one_by_one(axis):
    pixels, rng = np.arange(84 * 84).reshape(84, 84), np.random.default_rng(0)
    steps = Steps(2, lambda frames: np.stack([(pixels * n % 251).astype(np.uint8) for n in frames], axis), 4)
    pair = Pair.make(HOST, "ReplayBuffer", 50, 2, 4, axis, example=steps.example, sampler=rb.Prioritized())
    words = rng.choice(list("." * 20 + Steps.LETTERS), (60, 2))
    steps.extend(pair, words, priority=rng.random((60, 2)))
    pair.check_contents()
    pair.check_get(NStep(3))
    pair.check_get(Window(2, "align_end"))


def test_host_write_of_megabytes_is_refused_whole_for_its_last_value():
    buffer = HOST.ItemBuffer(2**20, example=np.int16(0))
    with pytest.raises(ValueError, match="int16"):
        buffer.extend(np.append(np.ones(2**20, np.int64), 2**15))
    assert len(buffer) == 0
