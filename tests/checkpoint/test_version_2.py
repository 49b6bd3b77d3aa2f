"""What release 0.2.0 stores, kept in `version-2`: every later release must open it. Never write those files again.

They hold one worked case with all that the version added: compression, a period, a termination for each agent and
a noticed cut. Two envs of 6 slots were given 8 steps each, so times 2 to 7 are stored.

    time     0 1 2 3 4 5 6 7
    env 0    . . . a T . . .     a: the first agent is out. T: both are, which ends the episode.
    env 1    . . . j . . . .     j: a new episode begins with no flag before it.
"""

import pickle
from pathlib import Path

import jax
import numpy as np
import torch
from support import TORCH, assert_same, stack
from support.checkpoints import load
from support.torch_adapter import DEVICE, OnTorch

import replaybank as rb
import replaybank.jax as rbx
import replaybank.torch as rbt
from replaybank import checkpoint
from replaybank.jax import sharding

KEPT = Path(__file__).parent / "version-2"
SAMPLER = rb.Prioritized(alpha=0.5, period=2)
OPTIONS = {"capacity": 12, "num_envs": 2, "frame_stack": {"pixels": 2}, "sampler": SAMPLER}
STORED = [(env, time) for env in range(2) for time in range(2, 8)]


def step(env, time):
    """The action names the step: `10 * env + time`."""
    first = 100 * env + time + 20 * (time >= (5, 3)[env])
    obs, next_obs = (
        {"pixels": np.uint8([[frame] * 16, [frame + 1] * 16]), "speed": np.float32(frame)}
        for frame in (first, first + 1)
    )
    out = np.array([env == 0 and time in (3, 4), env == 0 and time == 4])
    return rb.Step(obs, np.int32(10 * env + time), np.float32([time, 10 * time]), next_obs, out, np.False_)


def write():
    """How the files were made."""
    host = rb.ReplayBuffer(**OPTIONS, compress=["obs/pixels"], seed=0)
    tensors = rbt.ReplayBuffer(**OPTIONS, episode_length=2, seed=0)
    for name, buffer in ("host", host), ("torch", tensors):
        for time in range(8):
            buffer.add(stack([step(0, time), step(1, time)]), priority=np.float32([time, 10 + time]))
        buffer.save(KEPT / name)
        (KEPT / f"{name}.pkl").write_bytes(pickle.dumps(buffer, 4))
    torch.save(tensors.state_dict(), KEPT / "state_dict.pt")
    items = rbx.ItemBuffer(2)
    fill = jax.vmap(jax.vmap(lambda item: items.add(items.init(item), item)))
    sharding.save(items, fill(np.int32([[5], [7]])), KEPT / "shards")


def check_whole(buffer):
    assert (buffer.sampler, buffer.num_added, buffer.noticed_cuts) == (SAMPLER, 16, 1)
    assert_same(buffer.contents(), stack([step(*place) for place in STORED]))
    ids = buffer.ids()
    assert buffer.priorities(ids).tolist() == [10 * env + time for env, time in STORED]

    batch = buffer.get(ids, gamma=0.5, n_step=2)
    assert batch.action[batch.done].tolist() == [3, 4, 12]
    assert batch.reward[:2].tolist() == [[2 + 1.5, 20 + 15], [3, 30 + 20]]
    assert batch.discount[:2].tolist() == [[0, 0.25], [0, 0]]
    # Only steps with an even number in their episode have mass.
    assert set(batch.action[batch.weight > 0].tolist()) == {2, 4, 5, 7, 12, 13, 15, 17}

    # The open episodes go on, and a new step gets the largest priority so far.
    buffer.add(stack([step(0, 8), step(1, 8)]))
    assert (buffer.num_added, buffer.noticed_cuts) == (18, 1)
    assert buffer.priorities(buffer.ids()).tolist()[5::6] == [17, 17]


def test_a_compressed_checkpoint_opens_whole_on_every_runtime(runtime):
    checkpoint.verify(KEPT / "host")
    summary = checkpoint.summary(KEPT / "host")
    assert (summary["version"], summary["options"]["compress"]) == (2, ["obs/pixels"])
    check_whole(load(runtime, KEPT / "host"))


def test_a_checkpoint_of_pytorch_opens_whole_and_with_its_spare_room():
    check_whole(rb.load(KEPT / "torch"))
    check_whole(buffer := load(TORCH, KEPT / "torch"))
    assert buffer.episode_length == 2


def test_a_pickle_of_a_host_buffer_opens_whole():
    buffer = pickle.loads((KEPT / "host.pkl").read_bytes())
    assert "compress=['obs/pixels']" in repr(buffer)
    check_whole(buffer)


def test_a_pickle_of_a_pytorch_buffer_opens_whole():
    check_whole(OnTorch(pickle.loads((KEPT / "torch.pkl").read_bytes()).to(DEVICE)))


def test_a_state_dict_opens_whole():
    buffer = TORCH.adapted(rbt.ReplayBuffer, **OPTIONS, episode_length=2)
    buffer.load_state_dict(torch.load(KEPT / "state_dict.pt", weights_only=True))
    check_whole(buffer)


def test_shards_open_with_their_leading_axes():
    buffer, state = sharding.load(KEPT / "shards")
    newest = jax.vmap(jax.vmap(lambda own: buffer.get(own, buffer.ids(own, newest=1)).data))(state)
    assert newest.tolist() == [[[5]], [[7]]]
