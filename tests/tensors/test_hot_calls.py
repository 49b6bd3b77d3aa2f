"""What can be proved without a GPU: the hot calls look at no value, trace once, and copy no table.

`tests/compiled` runs them through Inductor, and `test_cuda.py` on a GPU.
"""

import functools

import pytest
import torch
from support import assert_drawn_evenly, step
from support.torch_adapter import DEVICE
from support.torch_loops import EXACT, LOOPS, assert_runs_as_eagerly, tensors
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import replaybank.torch as rbt

traced = functools.partial(torch.compile, fullgraph=True, backend="eager")


@pytest.mark.parametrize("name", LOOPS)
def test_hot_calls_run_on_the_meta_device_which_has_no_values(name):
    loop = LOOPS[name]
    buffer, real = loop.make("meta"), loop.make()
    records = loop.turn(buffer, *next(loop.inputs(1, "meta")))
    expected = loop.turn(real, *next(loop.inputs(1)))
    for got, like in zip(tree_leaves(records), tree_leaves(expected), strict=True):
        assert (got.device.type, got.shape, got.dtype) == ("meta", like.shape, like.dtype)
    assert buffer.size().is_meta and buffer.ids(newest=2).is_meta


@pytest.mark.parametrize("name", ["items", "windows", "prioritized stacks"])
def test_hot_calls_trace_as_one_graph_once(name, one_compilation):
    assert_runs_as_eagerly(LOOPS[name], traced)


class LargestNewTensor(TorchDispatchMode):
    def __init__(self, buffer):
        super().__init__()
        self.nbytes, self._own = 0, {tensor.data_ptr() for tensor in buffer.state_dict().values()}

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **kwargs or {})
        for tensor in tree_leaves(result):
            if isinstance(tensor, torch.Tensor) and tensor.untyped_storage().data_ptr() not in self._own:
                self.nbytes = max(self.nbytes, tensor.untyped_storage().nbytes())
        return result


@pytest.mark.parametrize("name", LOOPS)
def test_hot_calls_copy_no_table(name):
    loop, slots = LOOPS[name], 2**16
    buffer, (inputs,) = loop.make(slots=slots), loop.inputs(1)
    with LargestNewTensor(buffer) as largest:
        loop.turn(buffer, *inputs)
        assert largest.nbytes < slots
        buffer.state_dict()["rows_0"].clone()
        assert largest.nbytes > slots


def test_compiled_add_and_sample_store_each_step_and_draw_anew_each_time(one_compilation):
    buffer = rbt.ReplayBuffer(128, example=step(0, 0), device=DEVICE)

    @traced
    def turn(obs):
        buffer.add(rbt.Step(obs, 0, 1.0, obs + 1, False))
        return buffer.sample(4, gamma=0.9).obs

    drawn = [tuple(turn(obs).tolist()) for obs in torch.arange(100.0, device=DEVICE)]
    assert buffer.contents().obs.tolist() == list(range(100))
    assert len(set(drawn[50:])) == 50


@pytest.mark.parametrize(("sampler", "boundaries"), [(rbt.Uniform(), "within"), (EXACT, "cross")])
def test_draws_that_reject_starts_stay_exact_when_compiled(sampler, boundaries, one_compilation):
    buffer = rbt.SequenceBuffer(8, sampler=sampler, device=DEVICE, seed=0)
    buffer.extend(torch.arange(8), done=torch.arange(8) == 3)
    starts = traced(lambda: buffer.sample(2048, 3, boundaries).data[:, 0])().cpu().numpy()
    assert_drawn_evenly(starts, [0, 1, 4, 5] if boundaries == "within" else range(6))


def test_mixture_traces_as_one_graph_once(one_compilation):
    members = [rbt.ItemBuffer(4, sampler=EXACT, device=DEVICE), rbt.ItemBuffer(2, device=DEVICE)]
    for number, member in enumerate(members):
        member.add(tensors({"n": number}))
    mixture = rbt.Mixture(members, [0.75, 0.25])

    @traced
    def turn():
        batch = mixture.sample(4)
        mixture.update(batch.ids, {"n": batch.data["n"] + 10})
        mixture.update_priorities(batch.ids, batch.weight * 3)
        return batch, mixture.get(mixture.sample(8).ids)

    for number in range(2):
        batch, later = turn()
        assert sorted(batch.source.tolist()) == [0, 0, 0, 1]
        assert batch.data["n"].tolist() == (batch.source + 10 * number).tolist()
        assert later.data["n"].tolist() == (later.source + 10 * number + 10).tolist()
    assert members[0].priorities(members[0].ids()).tolist() == [3]


def test_a_compiled_mixture_rounds_its_shares_anew_in_each_batch():
    members = [rbt.ItemBuffer(2, device=DEVICE, seed=number) for number in range(3)]
    for number, member in enumerate(members):
        member.add(tensors({"n": number}))
    mixture = rbt.Mixture(members, [1 / 3] * 3)
    draw = traced(lambda: mixture.sample(2).data["n"])
    assert {tuple(sorted(draw().tolist())) for _ in range(40)} == {(0, 1), (0, 2), (1, 2)}


def test_one_compiled_function_serves_buffers_and_batches_of_other_sizes():
    @traced
    def turn(buffer, items, count):
        buffer.extend(items)
        return buffer.sample(count).data

    for size in 2, 3, 5:
        buffer = rbt.ItemBuffer(size, example=torch.tensor(0), device=DEVICE)
        drawn = turn(buffer, torch.arange(2 * size, device=DEVICE), 100 * size)
        assert set(drawn.tolist()) == set(range(size, 2 * size))


def test_first_write_and_bad_input_in_a_compiled_function_behave_as_outside_it():
    buffer = rbt.ItemBuffer(4, device=DEVICE)
    add = torch.compile(lambda item: buffer.add(item), backend="eager")
    add({"x": torch.ones(2)})
    with pytest.raises(ValueError, match=r"item\['x'\]: expected float32\[2\], got float32\[3\]"):
        add({"x": torch.ones(3)})
    with pytest.raises(ValueError, match="expected the keys"):
        add({"y": torch.ones(2)})
    assert buffer.contents()["x"].tolist() == [[1, 1]]
