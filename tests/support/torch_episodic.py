"""A PyTorch loop with chunks, a cursor, future steps, a period and agents, to run eagerly, compiled or on `meta`."""

import numpy as np
import torch
from torch.utils._pytree import tree_leaves

import replaybank.torch as rbt
from support.torch_adapter import DEVICE, tree_map
from support.torch_loops import tensors

ENVS = 2
OFFSETS = {"obs/pixels": [-1, 0], "next_obs": 2, "action": range(-1, 70), "terminated": [3, 0, 1]}


def observation(time):
    return {"pixels": np.uint8([[time] * 5, [time + 1] * 5]), "state": np.float32([time])}


def team_steps(time, device):
    """A step of two agents for each env. One agent is out every third step, and the other every fourth."""
    out = [time % 3 == 0, time % 4 == 0]
    one = rbt.Step(
        observation(time), np.int32(time), np.float32([1, time]), observation(time + 1), np.array(out)
    )
    return tensors(tree_map(lambda leaf: np.stack([leaf] * ENVS), one), device)


def make(device=DEVICE, compiled=False):
    sampler = rbt.Prioritized(1.0, eps=0.0, period=2)
    buffer = rbt.ReplayBuffer(
        8 * ENVS,
        ENVS,
        {"pixels": 2},
        sampler=sampler,
        episode_length=32,
        seed=0,
        device=device,
        compiled=compiled,
    )
    buffer.add(team_steps(1, device))
    return buffer


def turn(buffer, steps, cursor):
    buffer.add(steps)
    buffer.update(
        buffer.ids(newest=1)[0], terminated=steps.action[:, None] % steps.reward.new_tensor([5, 2]) == 0
    )
    chunks = buffer.sample_chunks(4, OFFSETS)
    buffer.update_priorities(chunks.ids, chunks.data["action"][:, 1].float() + 1)
    later, distance = buffer.future_ids(chunks.ids, decay=0.5)
    windows, cursor = buffer.unread(cursor, 3, 3, overlap=1)
    reads = buffer.get_chunks(later, {"reward": [0, 1]}, pad="zero"), buffer.get(later, gamma=0.5, n_step=2)
    return (chunks, distance, windows, reads, buffer.backlog(cursor), buffer.ids(2, margin=(1, 0))), cursor


def assert_runs_as_eagerly(prepare, compiled=False):
    plain, buffer = make(), make(compiled=compiled)
    run, cursors = prepare(lambda *inputs: turn(buffer, *inputs)), (buffer.cursor(), plain.cursor())
    for time in range(2, 16):
        steps = team_steps(time, DEVICE)
        got, expected = run(steps, cursors[0]), turn(plain, steps, cursors[1])
        torch.testing.assert_close(tree_leaves(got), tree_leaves(expected), rtol=1e-5, atol=0)
        cursors = got[1], expected[1]
    return buffer
