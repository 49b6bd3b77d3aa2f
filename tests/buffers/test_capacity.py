"""A JAX or PyTorch `ReplayBuffer` holds its capacity, unless its user has said how long episodes are."""

import pickle
import warnings

import numpy as np
import pytest
import torch
from support import HOST, JAX, TORCH, NStep, Pair, Steps, assert_same
from support.torch_adapter import DEVICE, OnTorch

import replaybank as rb
import replaybank.torch as rbt

ON_DEVICES = pytest.mark.parametrize("runtime", [JAX, TORCH], ids=["jax", "torch"])


def episodes(count, length, width=1):
    """`count` steps in episodes of `length`, none of whose observations is a shift of another."""
    obs = np.arange(count, dtype=np.float32)[:, None] * 100 + np.arange(width, dtype=np.float32)
    ends = np.arange(count) % length == length - 1
    next_obs = np.where(ends[:, None], -obs, obs + 100)
    return rb.Step(obs, np.zeros(count, np.int32), np.ones(count, np.float32), next_obs, ends, ends & False)


def made(runtime, capacity, width=1, **options):
    example = rb.Step(np.zeros(width, np.float32), np.int32(0), 0.0, np.zeros(width, np.float32), False)
    return runtime.ReplayBuffer(capacity, example=example, **options)


@pytest.mark.parametrize(("length", "stack"), [(1, 1), (5, 1), (50, 4)])
@pytest.mark.filterwarnings("ignore:frame_stack saves no memory")
def test_default_buffer_holds_its_capacity_whatever_the_data(runtime, length, stack):
    room = {} if runtime.is_host else {"episode_length": None}
    buffer, steps = made(runtime, 200, stack, frame_stack=stack, **room), episodes(300, length, stack)
    buffer.extend(steps)
    assert len(buffer) == 200 and buffer.evicted_early == 0
    assert_same(buffer.contents()[:5], tuple(field[100:] for field in steps[:5]))


@ON_DEVICES
def test_default_buffer_takes_about_the_memory_of_both_observations(runtime):
    by_hand = 1000 * 2 * 100 * 4
    assert by_hand < made(runtime, 1000, 100).nbytes < 1.05 * by_hand
    assert made(runtime, 1000, 100, episode_length=100).nbytes < 0.56 * by_hand


@ON_DEVICES
def test_steps_that_leave_for_an_untrue_episode_length_are_counted(runtime, tmp_path):
    # There is room for 20 + 3 frames. A step of its own episode takes two, so 11 steps stay.
    buffer, steps = made(runtime, 20, episode_length=20), episodes(30, 1)
    for count in range(1, 31):
        buffer.add(rb.Step(*(field[count - 1] for field in steps[:6])))
        assert (len(buffer), buffer.evicted_early) == (min(count, 11), max(count - 11, 0))
    buffer.save(tmp_path)
    for other in JAX, TORCH:
        assert other.adapted(other.module.load, tmp_path).evicted_early == 19
    buffer.clear()
    buffer.extend(episodes(30, 30))
    assert (len(buffer), buffer.evicted_early) == (20, 19)


@ON_DEVICES
def test_frame_stack_without_episode_length_warns_that_it_saves_nothing(runtime):
    for stack in 4, {"pixels": 4}:
        with pytest.warns(UserWarning, match="frame_stack saves no memory without episode_length") as caught:
            runtime.module.ReplayBuffer(8, frame_stack=stack)
        assert [warning.filename for warning in caught] == [__file__]
    with warnings.catch_warnings(action="error"):
        runtime.module.ReplayBuffer(8, frame_stack=4, episode_length=1)
        runtime.module.ReplayBuffer(8, frame_stack={"pixels": 1})


@ON_DEVICES
def test_buffer_that_does_not_fit_names_episode_length(runtime):
    with pytest.raises(ValueError, match=r"capacity: expected storage that fits.*episode_length="):
        made(runtime, 10**9, 10**4)
    with pytest.raises(ValueError, match=r"frames in all.*episode_length="):
        made(runtime, 2**30 + 1)


@ON_DEVICES
@pytest.mark.parametrize(
    ("options", "length"),
    [
        ({}, 5),
        ({"capacity": 100}, None),
        ({"capacity": 100, "episode_length": "fit"}, 5),
        ({"episode_length": 2}, 2),
        ({"episode_length": 1000}, 5),
    ],
)
def test_from_dataset_fits_the_room_unless_more_steps_are_to_come(runtime, options, length):
    source = made(HOST, 40)
    source.extend(episodes(40, 5))
    buffer = runtime.adapted(runtime.module.ReplayBuffer.from_dataset, source, **options)
    assert (buffer.episode_length, len(buffer)) == (length, 40)


@ON_DEVICES
@pytest.mark.parametrize(("asked", "length"), [(None, None), ("fit", 5), (2, 2), (1, 1)])
def test_load_keeps_room_for_any_steps_unless_it_is_told_otherwise(runtime, asked, length, tmp_path):
    source = made(HOST, 100)
    source.extend(episodes(41, 5))
    source.save(tmp_path)
    buffer = runtime.adapted(runtime.module.load, tmp_path, episode_length=asked)
    assert buffer.episode_length == length
    assert_same(buffer.contents(), source.contents())


@ON_DEVICES
def test_load_with_more_room_is_no_longer_full(runtime, tmp_path):
    buffer = made(runtime, 20, episode_length=20)
    buffer.extend(episodes(30, 1))
    buffer.save(tmp_path)
    assert runtime.adapted(runtime.module.load, tmp_path).is_full()
    assert not runtime.adapted(runtime.module.load, tmp_path, episode_length=1).is_full()
    with pytest.raises(ValueError, match='episode_length: expected a number of steps or "fit"'):
        runtime.module.load(tmp_path, episode_length="auto")


@pytest.mark.parametrize("room", [1, 3])
def test_state_dict_loads_into_a_buffer_with_more_room(room):
    steps, options = Steps(2, np.float32, depth=2), {"frame_stack": 2, "sampler": rb.Prioritized()}
    pair = Pair.make(TORCH, "ReplayBuffer", 24, 2, example=steps.example, episode_length=6, **options)
    steps.play(pair, ["..", ".-", "..", "..", "..", "..", "..", "T.", ".."] * 4)
    state = pair.buffer.state_dict()
    before = pickle.loads(pickle.dumps(state))
    pair.buffer = OnTorch(rbt.ReplayBuffer(24, 2, episode_length=room, device=DEVICE, **options))
    pair.buffer.load_state_dict(state)
    assert all(torch.equal(state[name], before[name]) for name in state)
    for word in ["..", "T.", ".-", "..", "..", ".U"] * 3:
        pair.check_contents()
        steps.add(pair, word)
    pair.check_sample(NStep(2))
    with pytest.raises(RuntimeError, match=f"episode_length 6 or more, got {room}"):
        rbt.ReplayBuffer(24, 2, episode_length=6, **options).load_state_dict(pair.buffer.state_dict())


@ON_DEVICES
def test_a_cleared_state_holds_nothing_of_the_cleared_steps(runtime):
    def arrays(value):
        obs = np.full((5, 2), value, np.float32)
        buffer = made(runtime, 8, 2, sampler=rb.Prioritized())
        steps = rb.Step(obs, np.full(5, value, np.int32), obs[:, 0], obs + 1, obs[:, 0] < 0)
        buffer.extend(steps, priority=1 / value)
        buffer.clear()
        if runtime.is_torch:
            return {name: tensor.cpu().numpy() for name, tensor in buffer.state_dict().items()}
        import jax

        return [np.array(leaf) for leaf in jax.tree.leaves(buffer.state)]

    assert_same(arrays(3), arrays(7))


def test_reads_that_no_memory_holds_are_refused_at_once(runtime):
    buffer, most = made(runtime, 8, 1000, num_envs=None), 2**31 - 1
    buffer.extend(episodes(8, 8, 1000))
    many_envs = runtime.ItemBuffer(4096, 4096, example=np.zeros(1000))
    many_envs.add(np.zeros((4096, 1000)))
    for call in (
        lambda: buffer.sample(most, gamma=0.5),
        lambda: buffer.sample_sequences(most, 4),
        lambda: buffer.sample_chunks(most, {"obs": [0, 1]}),
        lambda: many_envs.sample(most),
        lambda: many_envs.ids(most),
    ):
        with pytest.raises(ValueError, match="expected data that fits in"):
            call()


@ON_DEVICES
def test_negative_priorities_lose_their_sign_and_are_counted(runtime):
    buffer = runtime.ItemBuffer(8, example=0, sampler=rb.Prioritized())
    buffer.extend(np.arange(4))
    buffer.update_priorities(buffer.ids(), np.float32([-5, 5, -0.01, 0.01]))
    buffer.extend(np.arange(2), priority=np.float32([-7, -np.inf]))
    buffer.add(0)
    assert_same(buffer.priorities(buffer.ids()), np.float32([5, 5, 0.01, 0.01, 7, 5, 7]))
    assert buffer.ignored_priorities() == 4
