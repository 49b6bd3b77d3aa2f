"""Chunks, cursors, future steps, periods and agents on PyTorch: they look at no value, and trace as one graph."""

import functools

import numpy as np
import pytest
import torch
from support import assert_drawn_evenly, step
from support.torch_adapter import DEVICE, to_numpy, tree_map
from support.torch_episodic import assert_runs_as_eagerly, make, team_steps, turn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import replaybank.torch as rbt

traced = functools.partial(torch.compile, fullgraph=True, backend="eager")


def test_the_calls_run_on_the_meta_device_which_has_no_values():
    buffer, real = make("meta"), make()
    records = turn(buffer, team_steps(2, "meta"), buffer.cursor())
    expected = turn(real, team_steps(2, DEVICE), real.cursor())
    got = tree_map(lambda leaf: (leaf.device.type, leaf.shape, leaf.dtype), records)
    assert tree_leaves(got) == tree_leaves(tree_map(lambda leaf: ("meta", leaf.shape, leaf.dtype), expected))


def test_the_calls_trace_as_one_graph_once(one_compilation):
    assert_runs_as_eagerly(traced)


def test_draws_that_reject_steps_stay_exact_when_compiled(one_compilation):
    buffer = rbt.SequenceBuffer(12, sampler=rbt.Uniform(period=2), device=DEVICE, seed=0)
    rows = torch.arange(12)
    buffer.extend(rows, done=(rows == 4) | (rows == 8))
    mixture = rbt.Mixture([buffer], [1.0])

    @traced
    def draw():
        chunks = mixture.sample_chunks(1024, {"": 0}, margin=(1, 1))
        filled = buffer.unread(buffer.cursor(), 1025, 9, fill=True)[0].data[1:, 0]
        return (
            chunks.data[""],
            buffer.sample(1024, 2, "episode").data[:, 0],
            filled,
            mixture.future_ids(chunks.ids),
        )

    with_margin, episodes, filled, (_, distance) = to_numpy(draw())
    assert_drawn_evenly(with_margin, [2, 7])
    assert_drawn_evenly(episodes, [0, 5])
    assert_drawn_evenly(filled, [0, 2])
    assert set((with_margin + distance).tolist()) == {2, 3, 4, 7, 8}


class Operands(TorchDispatchMode):
    """Notes the dtype of every tensor that an operation is given."""

    def __init__(self):
        super().__init__()
        self.dtypes = set()

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        self.dtypes |= {leaf.dtype for leaf in tree_leaves(args) if isinstance(leaf, torch.Tensor)}
        return operation(*args, **kwargs or {})


@pytest.mark.parametrize(("path", "touched"), [("obs/state", False), ("action", False), ("obs", True)])
def test_chunks_touch_only_the_named_fields(path, touched):
    obs = {"pixels": np.zeros(9, np.float64), "state": np.float32(0)}
    example = step(0, 0)._replace(obs=obs, next_obs=obs)
    buffer = rbt.ReplayBuffer(4, example=example, device=DEVICE)
    with Operands() as operands:
        buffer.sample_chunks(2, {path: [0, 1]})
    assert (torch.float64 in operands.dtypes) == touched


def test_a_cursor_may_be_made_before_the_layout_is_known():
    buffer = rbt.SequenceBuffer(8, device=DEVICE)
    cursor = buffer.cursor()
    assert buffer.backlog(cursor) == 0 and not len(buffer.ids(margin=(0, 1)))
    buffer.extend(torch.arange(3))
    assert buffer.unread(cursor, 1, 2)[0].data.tolist() == [[0, 1]]
