"""Batches as tensors, and buffers in a DataLoader."""

import importlib
import itertools
import sys
import threading

import jax.numpy as jnp
import ml_dtypes
import numpy as np
import optree
import pytest
import torch
from support import Steps, assert_same, chain, stack
from support.streams import with_goals
from torch.utils.data import DataLoader

import replaybank as rb
from replaybank.integrations.torch import ReplayDataset, to_torch

# Other tests have started JAX's threads, which the forked workers do not use.
pytestmark = pytest.mark.filterwarnings("ignore:.*fork", "ignore:This DataLoader will create")


def leaves(tree):
    return optree.tree_leaves(tree, namespace="replaybank")


def numbers(count=100_000, **options):
    buffer = rb.ItemBuffer(count, seed=0, **options)
    buffer.extend(np.arange(count))
    return buffer


def forked(dataset, **options):
    return DataLoader(dataset, None, num_workers=2, multiprocessing_context="fork", timeout=120, **options)


def test_every_kind_of_batch_becomes_tensors_on_the_same_memory():
    buffer, rollouts = rb.ReplayBuffer(8), rb.RolloutBuffer(2)
    Steps(observe=with_goals).play(buffer, "..T..")
    for step in chain(0, 1, 2):
        rollouts.add(step, value=0.0)
    for batch in (
        numbers(4).sample(3),
        buffer.sample(3, gamma=0.5),
        buffer.sample_sequences(3, 2),
        buffer.contents(),
        rb.Mixture([buffer], [1]).sample(3, gamma=0.5),
        rollouts.finish(np.float32(0), gamma=0.5, gae_lambda=1.0),
    ):
        tensors = to_torch(batch)
        assert type(tensors) is type(batch)
        for tensor, array in zip(leaves(tensors), leaves(batch), strict=True):
            assert_same(tensor.numpy(), array)
            assert tensor.data_ptr() == array.ctypes.data


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.uint16, torch.complex64, torch.bool])
def test_tensors_come_back_in_their_dtype(dtype):
    values = torch.tensor([[0.0, 1.0], [3.0, 2.0**15]]).to(dtype)
    buffer = rb.ItemBuffer(2)
    buffer.extend(values)
    got = to_torch(buffer.get(buffer.ids())).data
    assert got.dtype == dtype and got.tolist() == values.tolist()


def test_awkward_arrays_are_converted_and_read_only_ones_are_copied():
    frozen = np.float32([1, 2])
    frozen.flags.writeable = False
    packed = np.array([(0, 1), (0, 2)], "u1,f4")["f1"]
    given = [frozen, np.int8([2, 1])[::-1], np.array([1, 2], ">i4"), packed, [1, 2], torch.tensor([1, 2])]
    given += [jnp.asarray(np.array([1, 2], ml_dtypes.bfloat16)), np.array([1, 2], ml_dtypes.float8_e4m3fn)]
    tensors = to_torch(given)
    assert [tensor.tolist() for tensor in tensors] == [[1, 2]] * len(given)
    assert [tensor.dtype for tensor in tensors[-2:]] == [torch.bfloat16, torch.float8_e4m3fn]
    tensors[0] += 1
    assert frozen.tolist() == [1, 2]


def test_ids_and_errors_go_back_as_tensors():
    buffer = numbers(4, sampler=rb.Prioritized())
    batch = to_torch(buffer.get(buffer.ids()))
    buffer.update_priorities(batch.ids, batch.data * torch.ones(4, requires_grad=True))
    assert buffer.priorities(batch.ids).tolist() == [0, 1, 2, 3]


def test_gpu_copies_start_from_pinned_memory_and_do_not_block(monkeypatch):
    """With a mock, so that it runs without a GPU."""
    calls = []

    class Pinned:
        def __init__(self, tensor):
            self.tensor = tensor

        def to(self, device, non_blocking=False):
            calls.append((device, non_blocking))
            return self.tensor

    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda tensor: Pinned(tensor))
    batch = numbers(4).sample(3)
    assert to_torch(batch, "cuda:1").data.tolist() == batch.data.tolist()
    assert calls == [(torch.device("cuda:1"), True)] * 4
    assert to_torch(batch, "meta").data.is_meta and len(calls) == 4


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_batch_reaches_the_gpu():
    batch = numbers().sample(4096)
    tensors = to_torch(batch, "cuda")
    assert tensors.data.is_cuda and tensors.data.tolist() == batch.data.tolist()


def test_dataset_without_workers_reads_the_live_buffer():
    buffer = rb.ReplayBuffer(2, seed=0)
    buffer.extend(stack(chain(0, 1, 2, rewards=[1, 2])))
    batches = iter(DataLoader(ReplayDataset(buffer, 64, gamma=0.5, n_step=2), batch_size=None))
    batch = next(batches)
    assert set(zip(batch.obs.tolist(), batch.reward.tolist(), strict=True)) == {(0, 2), (1, 2)}
    buffer.extend(stack(chain(10, 11, 12)))
    assert set(next(batches).obs.tolist()) == {10, 11}
    (windows,) = ReplayDataset(buffer, 1, num_batches=1, length=2)
    assert windows.data.obs.tolist() == [[10, 11]]


@pytest.mark.parametrize("persistent", [False, True])
def test_workers_repeat_no_draws_within_or_between_passes(persistent):
    mixture = rb.Mixture([numbers(), numbers()], [0.5, 0.5])
    loader = forked(ReplayDataset(mixture, 8, num_batches=5), persistent_workers=persistent)
    torch.manual_seed(0)
    drawn = torch.cat([batch.data for batch in itertools.chain(loader, loader)])
    assert len(loader) == 5 and len(drawn) == 80
    assert len(drawn.unique()) >= 78


def test_seeded_workers_are_repeatable_even_if_forked_while_an_actor_holds_the_buffer():
    buffer = numbers()
    dataset = ReplayDataset(buffer, 8, num_batches=2)

    def one_pass():
        return [batch.data.tolist() for batch in forked(dataset, generator=torch.Generator().manual_seed(0))]

    class SlowItem:
        def __array__(self, dtype=None, copy=None):
            writing.set()
            finish.wait()
            return np.array(0)

    expected, writing, finish = one_pass(), threading.Event(), threading.Event()
    actor = threading.Thread(target=buffer.add, args=[SlowItem()])
    actor.start()
    try:
        writing.wait()
        assert one_pass() == expected
    finally:
        finish.set()
        actor.join()


def test_bad_input_is_refused_with_its_place():
    with pytest.raises(TypeError, match=r"batch\['name'\]: expected an array of numbers"):
        to_torch({"x": np.zeros(2), "name": "cat"})
    with pytest.raises(TypeError, match=r"batch\[0\]: expected a dtype that PyTorch has"):
        to_torch((np.zeros(2, ml_dtypes.float8_e3m4),))
    with pytest.raises(TypeError, match="expected a host replay buffer"):
        ReplayDataset([1, 2], 8)
    with pytest.raises(TypeError, match=r"ReplayBuffer\.sample.*gamma"):
        ReplayDataset(rb.ReplayBuffer(4), 8)
    with pytest.raises(ValueError, match="batch_size"):
        ReplayDataset(numbers(4), 0)
    with pytest.raises(TypeError, match="num_batches"):
        len(ReplayDataset(numbers(4), 8))


@pytest.mark.parametrize(("extra", "package"), [("torch", "torch"), ("sb3", "stable_baselines3")])
def test_missing_extra_names_the_install_command(monkeypatch, extra, package):
    monkeypatch.setitem(sys.modules, package, None)
    monkeypatch.delitem(sys.modules, f"replaybank.integrations.{extra}", raising=False)
    with pytest.raises(ModuleNotFoundError, match=rf'pip install "\.\[{extra}\]"'):
        importlib.import_module(f"replaybank.integrations.{extra}")
