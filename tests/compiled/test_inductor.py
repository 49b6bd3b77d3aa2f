"""The PyTorch buffers through Inductor, and at sizes past 2**31. These are slow, so `make test-compiled` runs them."""

import functools
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support import torch_episodic
from support.graphs import checked_forms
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


@pytest.mark.filterwarnings("error:A repeated call")
@pytest.mark.parametrize("name", ["items", "windows", "prioritized stacks"])
def test_calls_that_compile_themselves_do_what_plain_ones_do(name):
    assert_runs_as_eagerly(LOOPS[name], lambda turn: turn, turns=40, compiled=True)


@pytest.mark.filterwarnings("error:A repeated call")
def test_chunks_cursors_and_future_steps_that_compile_themselves_do_what_plain_ones_do():
    torch_episodic.assert_runs_as_eagerly(lambda turn: turn, compiled=True)


@pytest.mark.filterwarnings("error:A repeated call")
@pytest.mark.parametrize(
    "sampler", [rbt.Uniform(), rbt.Recent(half_life=3000), rbt.Prioritized()], ids=lambda s: type(s).__name__
)
def test_a_default_buffer_draws_the_same_steps_before_and_after_it_compiles_itself(sampler, monkeypatch):
    monkeypatch.setattr("replaybank.torch.calling.repeats_needed", lambda *_: 1000)
    items = torch.rand(20_000, 17, device=DEVICE)
    plain, buffer = (rbt.ItemBuffer(20_000, sampler=sampler, seed=0, compiled=c) for c in (False, None))
    for each in plain, buffer:
        each.extend(items, **({"priority": items[:, 0]} if sampler == rbt.Prioritized() else {}))
    for _ in range(1500):
        got, expected = buffer.sample(256), plain.sample(256)
        assert torch.equal(got.ids, expected.ids) and torch.equal(got.data, expected.data)
    assert checked_forms(buffer) == ["sample_items"]


def test_compiling_is_silent_and_keeps_the_users_settings_and_random_numbers_apart(monkeypatch):
    from torch._inductor import compile_fx, config

    inner, drawn, limit = compile_fx.compile_fx_inner, [], sys.getrecursionlimit()

    def while_another_thread_draws(*args, **options):
        assert not config.triton.cudagraphs
        with ThreadPoolExecutor() as pool:
            drawn.append(pool.submit(lambda: torch.rand(()).item()).result())
        return inner(*args, **options)

    monkeypatch.setattr(compile_fx, "compile_fx_inner", while_another_thread_draws)
    buffer = rbt.ItemBuffer(4, example=torch.tensor(1j), seed=0, compiled=True)
    torch.manual_seed(0)
    # A graph that an earlier run has cached would not be compiled.
    settings = {"triton.cudagraphs": True, "force_disable_caches": True}
    with config.patch(settings), warnings.catch_warnings(action="error"):
        buffer.sample(2)
    drawn.append(torch.rand(()).item())
    assert checked_forms(buffer) == ["sample_items"] and sys.getrecursionlimit() == limit
    assert drawn == torch.rand(2, generator=torch.Generator().manual_seed(0)).tolist()


def test_a_call_that_pytorch_has_cached_still_runs_without_autograds_wrappers(monkeypatch):
    from torch._inductor import compile_fx

    inner, taken = compile_fx.compile_fx_inner, []
    monkeypatch.setattr(compile_fx, "compile_fx_inner", lambda *a, **k: taken.append(1) or inner(*a, **k))
    for _ in range(2):
        rbt.ItemBuffer(4, example=torch.tensor(0.0), compiled=True).sample_ids(2)
    assert len(taken) == 2


def test_the_guard_against_inductors_fault_leaves_the_users_other_graphs_alone(monkeypatch):
    from torch._inductor.codegen.cpp import CppScheduling

    asked = []

    def can_fuse(self, one, other):
        asked.append(bool(one.scheduler.mutation_real_name))
        return False

    def own(table, nested):
        table.index_put_((torch.tensor([0]),), nested[0, :1])
        return nested + 1, nested + table[:, None]

    def with_a_buffer(table, nested):
        buffer.add(nested[0, 0])
        return own(table, nested)

    monkeypatch.setattr(CppScheduling, "_can_fuse_nodes_with_compatible_ranges", can_fuse)
    buffer = rbt.ItemBuffer(4, example=torch.tensor(0.0))
    with torch._inductor.config.patch(force_disable_caches=True):
        compiled(with_a_buffer)(torch.zeros(8), torch.zeros(8, 16))
        assert not asked
        compiled(own)(torch.zeros(8), torch.zeros(8, 16))
    assert any(asked)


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
