"""Mixtures of different robots: padded vectors, absent paths, and offsets for each member."""

import pickle

import numpy as np
import optree
import pytest
import torch
from support import HOST, assert_same
from support.runtimes import TORCH
from support.torch_adapter import OnTorch

import replaybank as rb
import replaybank.torch as rbt
from replaybank.integrations.torch import ReplayDataset, to_torch

LENGTH = 12
pytestmark = pytest.mark.parametrize("runtime", [HOST, TORCH], ids=["host", "torch"])


def arm(t):
    obs = {"state": np.float32([t, 1]), "top": np.full((2, 2, 3), t + 1, np.uint8), "grip": np.float32(t)}
    return {"obs": obs, "action": np.float32([t, 2, 3]), "t": np.int32(t)}


def two_arms(t):
    image = np.full((2, 2, 3), t + 101, np.uint8)
    obs = {"state": np.float64([t, 4, 5, 0.1]), "top": image, "wrist": image + 50, "grip": np.float32([t, 9])}
    return {"obs": obs, "action": np.float32([t, 6]), "t": np.int32(t)}


def filled(runtime, row, **options):
    buffer = runtime.SequenceBuffer(LENGTH, example=row(0), **options)
    for t in range(LENGTH):
        buffer.add(row(t), done=t == LENGTH - 1)
    return buffer


def mixed(members, shares=(0.5, 0.5), widen=True):
    if isinstance(members[0], OnTorch):
        return OnTorch(rbt.Mixture([member.buffer for member in members], shares, widen=widen))
    return rb.Mixture(members, shares, widen=widen)


def robots(runtime, shares=(0.5, 0.5), **options):
    return mixed([filled(runtime, arm, **options), filled(runtime, two_arms, **options)], shares)


def test_vectors_are_padded_and_absent_paths_are_zeros(runtime):
    mixture = robots(runtime)
    offsets = {"t": 0, "obs": [-1, 0], "obs/wrist": 0, "action": range(3)}
    chunks = mixture.sample_chunks(8, offsets)
    assert chunks.source.tolist() == [0, 1] * 4
    for row, (t, source) in enumerate(zip(chunks.data["t"], chunks.source, strict=True)):
        past, future = [max(t - 1, 0), t], [min(t + k, LENGTH - 1) for k in range(3)]
        got, present = (optree.tree_map(lambda x, row=row: x[row], x) for x in (chunks.data, chunks.present))
        assert_same(
            got["obs"]["state"], np.float64([[k, 4, 5, 0.1] if source else [k, 1, 0, 0] for k in past])
        )
        assert_same(got["obs"]["grip"], np.float32([[k, 9 * source] for k in past]))
        assert_same(got["action"], np.float32([[k, 6, 0] if source else [k, 2, 3] for k in future]))
        assert got["obs"]["top"][:, 0, 0, 0].tolist() == [k + 1 + 100 * source for k in past]
        assert_same(got["obs/wrist"], np.full((2, 2, 3), (t + 151) * source, np.uint8))
        assert_same(got["obs"]["wrist"][1], got["obs/wrist"])
        assert present["obs"]["state"].tolist() == [True, True, source == 1, source == 1]
        assert present["obs"]["grip"].tolist() == [True, source == 1]
        assert present["action"].tolist() == [True, True, source == 0]
        assert present["obs"]["top"] and present["t"]
        assert present["obs"]["wrist"] == present["obs/wrist"] == chunks.valid["obs/wrist"][row] == source
        assert chunks.valid["action"][row].tolist() == [t + k < LENGTH for k in range(3)]
    assert_same(mixture.get_chunks(chunks.ids, offsets), chunks)


def test_shapes_do_not_depend_on_which_members_give_rows(runtime):
    mixture = robots(runtime, shares=(1, 0))
    chunks = mixture.sample_chunks(4, offsets={"obs/wrist": [0, 1]})
    assert_same(chunks.data["obs/wrist"], np.zeros((4, 2, 2, 2, 3), np.uint8))
    assert chunks.mask.all() and not chunks.present["obs/wrist"].any()
    ids = chunks.ids.reshape(2, 2, 3).copy()
    ids[0, 0, :2] = -1
    present = mixture.get_chunks(ids, {"obs/state": 0}).present["obs/state"]
    assert present.sum(-1).tolist() == [[0, 2], [2, 2]] and present.shape == (2, 2, 4)


@pytest.mark.parametrize("widen", [False, True])
def test_each_member_may_have_its_own_offsets(runtime, widen):
    mixture = mixed([filled(runtime, arm), filled(runtime, arm)], widen=widen)
    offsets = [{"t": [0, 1, 2], "action": 0}, {"action": 0, "t": [0, 3, 6]}]
    chunks = mixture.sample_chunks(6, offsets, margin=(0, 6))
    assert (chunks.data["t"] - chunks.data["t"][:, :1]).tolist() == [[0, 1, 2], [0, 3, 6]] * 3
    assert_same(mixture.get_chunks(chunks.ids, offsets), chunks)
    assert hasattr(chunks, "present") == widen
    with pytest.raises(ValueError, match="a list of 2 with one for each buffer, got 1"):
        mixture.sample_chunks(6, offsets[:1])
    with pytest.raises(ValueError, match=r"offsets\[1\]\['t'\]: expected 2 offsets.*got one integer"):
        mixture.sample_chunks(6, [{"t": [0, 1]}, {"t": 0}])
    fewer = [{"t": 0, "action": 0}, {"t": 0}]
    if widen:
        assert mixture.sample_chunks(2, fewer).present["action"].all(1).tolist() == [True, False]
    else:
        with pytest.raises(ValueError, match=r"offsets\[1\].*none for 'action'.*widen=True"):
            mixture.sample_chunks(2, fewer)


def test_whole_steps_are_widened_where_only_one_member_has_extras(runtime):
    members = []
    for width, extras in ((1, None), (2, {"task": np.int32(7)})):
        step = rb.Step(
            np.ones(width, np.float32), np.int32(1), 1.0, np.ones(width, np.float32), False, False, extras
        )
        members.append(runtime.ReplayBuffer(4, example=step))
        members[-1].add(step)
    chunks = mixed(members).sample_chunks(2, {"": 0})
    assert chunks.data[""].next_obs.tolist() == [[1, 0], [1, 1]]
    assert chunks.data[""].extras["task"].tolist() == [0, 7]
    assert chunks.present[""].extras["task"].tolist() == [False, True]


def test_priorities_reach_members_of_different_layouts(runtime):
    mixture = robots(runtime, sampler=rb.Prioritized(alpha=1.0, eps=0.0))
    ids = mixture.sample_chunks(2, {"action": 0}, beta=0.5).ids
    mixture.update_priorities(ids, np.float32([3, 5]))
    assert mixture.priorities(ids).tolist() == [3, 5]
    assert mixture.future_ids(ids)[0][:, 2].tolist() == [0, 1]


def test_what_cannot_be_widened_is_refused(runtime):
    with pytest.raises(ValueError, match="widen=True"):
        mixed([filled(runtime, arm), filled(runtime, two_arms)], widen=False)
    with pytest.raises(TypeError, match="widen: expected buffers that have episodes"):
        mixed([runtime.ItemBuffer(2, example=np.int32(0))], [1])
    mixture = robots(runtime)
    ids = mixture.sample_chunks(2, {"t": 0}).ids
    for call in (lambda: mixture.sample(2, 3), lambda: mixture.update(ids, {"t": np.int32([1, 1])})):
        with pytest.raises(ValueError, match="only serves chunks"):
            call()
    with pytest.raises(ValueError, match=r"got 'obs/side'.*buffers\[1\] has.*'obs/wrist'"):
        mixture.sample_chunks(2, {"obs/side": 0})
    other = {"obs": {"top": np.zeros((4, 4, 3), np.uint8), "state": {"x": np.float32(0)}}, "t": np.float32(0)}
    mixture = mixed([filled(runtime, arm), filled(runtime, lambda t: other)])
    for path, message in (
        ("obs/top", "image_size="),
        ("obs/state", "an array.*a dict"),
        ("t", "int32.*float32"),
    ):
        with pytest.raises(ValueError, match=rf"buffers\[1\]: expected '{path}'.*{message}"):
            mixture.sample_chunks(2, {path: 0})
    assert mixture.sample_chunks(2, {"action": 0}).present["action"].any(1).tolist() == [True, False]


def test_widened_chunks_are_pytrees_and_pickle(runtime):
    mixture, offsets = robots(runtime), {"obs": 0}
    chunks = mixture.sample_chunks(2, offsets)
    assert_same(pickle.loads(pickle.dumps(chunks)), chunks)
    tensors = torch.utils._pytree.tree_map(torch.clone, to_torch(chunks))
    assert tensors.present["obs"]["wrist"].tolist() == [False, True]
    if runtime.is_host:
        (batch,) = ReplayDataset(pickle.loads(pickle.dumps(mixture)), 2, 1, offsets=[offsets, offsets])
        assert batch.present["obs"]["state"].sum(1).tolist() == [2, 4]
