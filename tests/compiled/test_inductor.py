"""The PyTorch buffers through Inductor, and at sizes past 2**31. These are slow, so `make test-compiled` runs them."""

import functools

import pytest
import torch
from support import torch_episodic
from support.torch_adapter import DEVICE
from support.torch_loops import LOOPS, assert_runs_as_eagerly
from torch.profiler import profile

import replaybank.torch as rbt

compiled = functools.partial(torch.compile, fullgraph=True)
pytestmark = pytest.mark.usefixtures("one_compilation")


@pytest.mark.parametrize("name", LOOPS)
def test_compiled_calls_do_what_eager_ones_do(name):
    assert_runs_as_eagerly(LOOPS[name], compiled)


def test_compiled_chunks_cursors_and_future_steps_do_what_eager_ones_do():
    torch_episodic.assert_runs_as_eagerly(compiled)


def largest_allocation(function, *inputs):
    function(*inputs)
    with profile(profile_memory=True) as profiler:
        function(*inputs)
    events = profiler.profiler.kineto_results.events()
    return max(event.nbytes() for event in events if event.name() == "[memory]")


def test_the_measure_notices_a_copy():
    assert largest_allocation(compiled(lambda table: table + 1), torch.zeros(2**18, device=DEVICE)) >= 2**20


@pytest.mark.parametrize("name", ["windows", "steps", "prioritized stacks"])
def test_compiled_calls_copy_no_table(name):
    loop, slots = LOOPS[name], 2**18
    buffer = loop.make(slots=slots)
    turn = compiled(lambda *inputs: loop.turn(buffer, *inputs))
    assert largest_allocation(turn, *next(loop.inputs(1))) < slots


@pytest.mark.parametrize("prepare", [lambda function: function, compiled], ids=["eager", "compiled"])
def test_rows_past_2_to_the_31_elements_and_ids_past_2_to_the_32_are_right(prepare):
    slots, width = 2**15 + 4, 2**16
    buffer = rbt.ItemBuffer(slots, example=torch.zeros(width, dtype=torch.uint8, device=DEVICE))
    # No test can write that much, so this one moves the counters.
    buffer._store.head += slots - 6
    buffer._store.next_ids += 2**32 - 3

    @prepare
    def turn(item):
        buffer.add(item)
        batch = buffer.sample(4)
        return batch, buffer.get(batch.ids)

    for number in range(8):
        batch, again = turn(torch.full((width,), number + 1, dtype=torch.uint8, device=DEVICE))
        written = batch.ids.view(torch.int64) - (2**32 - 4)
        assert (batch.data == written).all() and (again.data == written).all()
    assert buffer.contents()[:, -1].tolist() == list(range(1, 9))
