"""Each observation is stored once, and every stack still comes back as it was added."""

import itertools

import numpy as np
import pytest
from support import HOST, NStep, Pair, Steps, Window, assert_same, chain, stack, step

import replaybank as rb


@pytest.mark.parametrize("padding", [0, 100, 55], ids=["zeros", "first frame", "unrelated"])
def test_every_stack_comes_back_as_it_was_added(runtime, padding):
    frames = [0, 0, *range(1, 8)]
    steps = chain(*(frames[t : t + 3] for t in range(7)), terminated=True)
    steps.append(step([padding, padding, 100], [padding, 100, 101], terminated=True))
    buffer = runtime.ReplayBuffer(4, frame_stack=3, example=steps[0])
    for count, each in enumerate(steps, 1):
        buffer.add(each)
        assert_same(buffer.contents(), stack(steps[:count][-4:]))
    batch, kept = buffer.get(buffer.ids(), gamma=0.5), stack(steps[-4:])
    assert_same([batch.obs, batch.next_obs], [kept.obs, kept.next_obs])


def test_every_short_history_of_shifts_jumps_and_ends_is_exact(runtime):
    histories = list(itertools.product(".Tjox=K", repeat=3))
    steps = Steps(len(histories), np.float32, depth=3)
    pair = Pair.make(runtime, "ReplayBuffer", 3 * len(histories), len(histories), 3, example=steps.example)
    steps.extend(pair, ["." * len(histories), *zip(*histories, strict=True)])
    pair.check_contents()
    pair.check_get(NStep(2))


@pytest.mark.parametrize("part", [1, 2])
@pytest.mark.parametrize("axis", [0, 1, 2, -1, -2, -3])
def test_host_stack_may_lie_on_any_axis_in_parts_of_any_size(axis, part):
    def observe(frames):
        frame = np.moveaxis(np.arange(part * 6, dtype=np.int16).reshape(part, 2, 3), 0, axis)
        return np.concatenate([frame + np.int16(20 * n) for n in frames], axis)

    steps = Steps(2, observe, depth=3)
    pair = Pair.make(HOST, "ReplayBuffer", 10, 2, 3, axis, example=steps.example)
    steps.play(pair, ["..", "..", ".T", "x.", ".-", "Uo", "..", ".j"])
    pair.check_contents()
    pair.check_get(NStep(2))
    pair.check_get(Window(3, "pad"))


@pytest.mark.parametrize(("depth", "axis"), [(1, 0), (4, 0), (4, -1)])
def test_a_step_costs_little_more_than_one_frame(runtime, depth, axis):
    def observe(frames):
        return np.stack([np.full(1024, n, np.int32) for n in frames], axis)

    steps = Steps(None, observe, depth)
    room = {} if runtime.is_host else {"episode_length": 100}
    buffer = runtime.ReplayBuffer(400, None, depth, axis, example=steps.example, **room)
    for _ in range(9):
        steps.extend(buffer, "." * 99 + "T")
    assert len(buffer) == 400
    assert buffer.nbytes < 1.3 * 400 * 4096


@pytest.mark.parametrize("letter", "Tjx")
def test_host_keeps_its_capacity_when_nothing_can_be_shared_and_after(letter):
    steps = Steps(2, np.float32, depth=4)
    pair = Pair.make(HOST, "ReplayBuffer", 200, 2, 4, example=steps.example)
    for word in "..", letter + ".", letter * 2, "..", "." + letter:
        steps.play(pair, [word] * 20)
        steps.extend(pair, [word] * 70)
        pair.check_contents()
    assert len(pair.buffer) == 200


def test_host_gives_back_the_room_of_a_final_observation_that_is_no_shift():
    steps = Steps(None, np.float32, depth=2)
    buffer, sizes = HOST.ReplayBuffer(20, frame_stack=2, example=steps.example), []
    for _ in range(6):
        steps.play(buffer, "j...x" * 8)
        sizes.append(buffer.nbytes)
    assert len(set(sizes)) == 1


def test_an_env_that_starts_late_on_zeros_does_not_show_another_envs_frames(runtime):
    steps = Steps(2, np.float32, depth=2)
    steps.frames[1] = [0, 0]
    pair = Pair.make(runtime, "ReplayBuffer", 24, 2, 2, example=steps.example)
    steps.play(pair, ["T-"] * 12 + [".."] * 3)
    pair.check_contents()


@pytest.mark.parametrize("depth", [9, 300])
@pytest.mark.parametrize("frame", [2, 1000], ids=["small frames", "large frames"])
def test_a_host_read_of_many_deep_stacks_gives_each_its_own_frames(depth, frame):
    frames = np.random.default_rng(0).integers(256, size=(depth + 40, frame), dtype=np.uint8)
    stacks = np.stack([frames[t : t + depth] for t in range(41)])
    buffer, zeros = rb.ReplayBuffer(40, frame_stack=depth), np.zeros(40)
    buffer.extend(rb.Step(stacks[:-1], zeros, zeros, stacks[1:], zeros > 0))
    batch = buffer.get(buffer.ids()[::-1], gamma=0.9)
    np.testing.assert_array_equal(batch.obs[::-1], stacks[:-1])
    np.testing.assert_array_equal(batch.next_obs[::-1], stacks[1:])
