"""Calls that compile themselves, here without a compiler: `tests/compiled` has Inductor, and `test_cuda.py` a GPU."""

import copy
import itertools
import pickle
import sys
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import MagicMock

import pytest
import torch
from support import assert_drawn_evenly, torch_episodic
from support.graphs import Recording, checked_forms, without_a_compiler
from support.interrupts import interrupted
from support.torch_loops import LOOPS, assert_close, assert_runs_as_eagerly
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import replaybank.torch as rbt
from replaybank.torch import calling, graphs

pytestmark = pytest.mark.filterwarnings("error:A repeated call")


@pytest.fixture(params=[False, True], ids=["direct", "replayed"])
def forms(request, monkeypatch):
    without_a_compiler(monkeypatch, graphs=request.param)


@pytest.fixture
def replayed(monkeypatch):
    without_a_compiler(monkeypatch, graphs=True)


def step(time, envs=2, width=3):
    obs = torch.full((envs, width), float(time))
    flags = torch.tensor([time % 5 == 4] * envs)
    return rbt.Step(obs, obs[:, :2] * 2, obs[:, 0] + 1, obs + 1, flags, flags & False)


def twins(turns=3, width=3, **options):
    """A plain buffer and a compiled one, with the same steps."""
    buffers = [rbt.ReplayBuffer(16, 2, seed=0, compiled=compiled, **options) for compiled in (False, True)]
    for time, buffer in itertools.product(range(turns), buffers):
        buffer.add(step(time, width=width))
    return buffers


@pytest.mark.parametrize("name", LOOPS)
def test_compiled_calls_store_and_draw_what_plain_ones_do(name, replayed):
    before = Recording.replays
    buffer = assert_runs_as_eagerly(LOOPS[name], lambda turn: turn, compiled=True)
    assert {"write", "update"} <= set(checked_forms(buffer)) and Recording.replays > before + 30


def test_compiled_chunks_cursors_and_future_steps_are_those_of_plain_calls(replayed):
    buffer = torch_episodic.assert_runs_as_eagerly(lambda turn: turn, compiled=True)
    assert {"sample_chunks", "get_chunks", "future_ids", "read_unread"} <= set(checked_forms(buffer))


def test_a_large_call_compiles_itself_once_it_has_come_a_thousand_times(forms):
    buffer, item = rbt.ItemBuffer(2), torch.zeros(2**19)
    for _ in range(999):
        buffer.add(item), buffer.sample_ids(2)
    assert checked_forms(buffer) == []
    for _ in range(2):
        buffer.add(item), buffer.sample_ids(2)
    assert checked_forms(buffer) == ["_write_one_env"]


@pytest.mark.parametrize(
    ("device", "batch_size", "repeats"),
    [("cuda", 2, 1000), ("cpu", 256, 30_000), ("cpu", 2048, 10_000), ("cpu", 2**16, 1000)],
)
def test_a_cpu_compiles_a_small_call_later_than_a_large_one(device, batch_size, repeats):
    assert calling.repeats_needed(torch.device(device), (batch_size, 0.99, None), [0.99]) == repeats


@pytest.mark.parametrize("shorter", [0, 1], ids=["equally full", "one has less"])
def test_a_large_batch_is_drawn_evenly_from_many_envs(forms, shorter):
    buffer, items = rbt.ItemBuffer(64, 16, seed=0, compiled=True), torch.arange(48).reshape(3, 16)
    buffer.extend(items, items < 48 - shorter)
    for _ in range(3):
        assert_drawn_evenly(buffer.sample(4096).data.numpy(), range(48 - shorter))


@pytest.mark.parametrize("width", [3, 40_000], ids=["narrow", "wide"])
def test_a_batch_is_the_callers_own(forms, width):
    plain, buffer = twins(width=width)
    batches = [buffer.sample(4, gamma=0.5) for _ in range(6)]
    batches += [buffer.get(batches[0].ids, gamma=0.5) for _ in range(6)]
    expected = [plain.sample(4, gamma=0.5) for _ in range(6)]
    for got, like in zip(batches, expected + expected[:1] * 6, strict=True):
        assert_close(got, like)
    addresses = [leaf.untyped_storage().data_ptr() for leaf in tree_leaves(batches)]
    assert len(set(addresses)) == len(addresses)


def test_annealing_gamma_and_beta_compiles_nothing_anew(forms):
    plain, buffer = twins(sampler=rbt.Prioritized())
    for each in plain, buffer:
        each.update_priorities(each.ids(), torch.arange(6.0))
    for turn in range(8):
        options = {"gamma": 1 - 1 / (turn + 2), "beta": turn / 8, "n_step": 2}
        assert_close(buffer.sample(8, **options), plain.sample(8, **options))
    assert checked_forms(buffer).count("sample_transitions") == 1


def test_ever_changing_batch_sizes_stay_plain_and_take_bounded_memory(forms, monkeypatch):
    monkeypatch.setattr(calling, "repeats_needed", lambda *_: 3)
    buffer = rbt.ItemBuffer(4, example=torch.tensor(0.0))
    for size in [*range(1, 300)] * 3:
        buffer.sample(size)
    assert checked_forms(buffer) == [] and len(buffer._caller._counts) <= 256
    monkeypatch.setattr(calling, "MOST_FORMS", 2)
    for size in [1, 2, 3] * 5:
        buffer.sample(size)
    assert len(checked_forms(buffer)) == 2


@pytest.mark.parametrize(
    "change",
    [
        lambda buffer: (buffer.clear(), buffer)[1],
        lambda buffer: (buffer.reseed(7), buffer)[1],
        lambda buffer: (buffer.load_state_dict(twins(7)[0].state_dict()), buffer)[1],
        lambda buffer: pickle.loads(pickle.dumps(buffer)),
        copy.deepcopy,
        lambda buffer: buffer.to("meta").to_empty(device="cpu"),
    ],
    ids=["clear", "reseed", "load_state_dict", "pickle", "deepcopy", "to"],
)
def test_compiled_calls_survive(change, replayed):
    def turns(plain, buffer):
        for time in range(3, 7):
            plain.add(step(time)), buffer.add(step(time))
            assert_close(buffer.sample(8, gamma=0.5), plain.sample(8, gamma=0.5))
        assert checked_forms(buffer) == ["sample_transitions", "write"]

    buffers = twins()
    turns(*buffers)
    turns(*map(change, buffers))


def test_one_tensor_given_twice_and_strided_inputs_are_stored_as_they_are(forms):
    buffer, same = rbt.ItemBuffer(8, compiled=True), torch.zeros(2)
    for item in [(same, same)] * 3 + [(torch.ones(2), torch.arange(4.0)[::2])]:
        buffer.add(item)
    assert [leaf[-1].tolist() for leaf in buffer.contents()] == [[1, 1], [0, 2]]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.uint16], ids=str)
def test_a_replayed_call_keeps_every_bit_of_a_16_bit_field(replayed, dtype):
    buffer = rbt.ItemBuffer(1, compiled=True)
    for bits in 0, 0, 0, 0x7D01, 0x7F81:  # The last two are signalling NaNs of float16 and of bfloat16.
        buffer.add(torch.full((3,), bits, dtype=torch.int16).view(dtype))
        assert buffer.sample(1).data.view(torch.int16).tolist() == [[bits] * 3]


def test_a_replay_on_another_stream_waits_for_the_one_before(replayed, monkeypatch):
    streams = [MagicMock()]
    monkeypatch.setattr(torch.cpu, "current_stream", lambda device: streams[-1])
    buffer = twins(4)[1]
    streams.append(MagicMock())
    buffer.add(step(4)), buffer.add(step(5))
    streams[0].wait_stream.assert_not_called()
    streams[1].wait_stream.assert_called_once_with(streams[0])


@pytest.mark.parametrize("uses_torch", [False, True])
def test_no_graph_is_captured_while_another_thread_may_use_the_gpu(uses_torch, monkeypatch):
    stop = threading.Event()
    thread = threading.Thread(target=(lambda: stop.wait()) if uses_torch else stop.wait)
    thread.start()
    while not stop._cond._waiters:
        thread.join(0.001)
    frames = {ident: sys._current_frames()[ident] for ident in (thread.ident, threading.get_ident())}
    monkeypatch.setattr(sys, "_current_frames", lambda: frames)  # Other tests may have left threads.
    allowed = graphs.can_capture(torch.device("cuda", 0))
    stop.set(), thread.join()
    assert allowed != uses_torch


def test_a_failed_capture_is_ended_and_leaves_the_users_generator_as_it_was(monkeypatch):
    monkeypatch.setattr(graphs, "torch", fake := MagicMock())
    graph, generator = fake.cuda.CUDAGraph(), fake.cuda.default_generators[0]
    graph.capture_end.side_effect = RuntimeError("invalidated")
    with pytest.raises(RuntimeError, match="invalidated"):
        graphs.capture(lambda: 1 / 0, torch.device("cuda", 0))
    states = [call.args[0] for call in generator.graphsafe_set_state.call_args_list]
    assert states == [generator.clone_state(), generator.graphsafe_get_state()]


def test_a_form_is_not_reused_with_another_number_of_threads(forms, monkeypatch):
    buffer = twins()[1]
    monkeypatch.setattr(torch, "get_num_threads", lambda: 77)
    buffer.add(step(3)), buffer.add(step(4))
    assert checked_forms(buffer) == ["write", "write"]


def test_other_threads_go_on_while_a_call_is_traced(forms, monkeypatch):
    double = torch.compile(lambda x: x * 2, backend="eager")
    double(torch.ones(1))
    buffer, other = (rbt.ItemBuffer(1, example=torch.tensor(0.0), compiled=True) for _ in range(2))
    trace, seen = calling.tracing.writes_of, []

    def meanwhile():
        other.add(torch.tensor(3.0))
        seen.append((double(other.contents()).item(), checked_forms(other)))

    with ThreadPoolExecutor() as pool:
        monkeypatch.setattr(
            calling.tracing, "writes_of", lambda *args: (pool.submit(meanwhile).result(), trace(*args))[1]
        )
        buffer.add(torch.tensor(1.0))
    assert seen == [(6, [])]


def test_an_add_is_stored_whole_when_another_threads_compilation_ends_during_it():
    began, may_end = threading.Event(), threading.Event()

    def slow_backend(graph, _):
        began.set(), may_end.wait(60)
        return graph.forward

    class EndsIt(TorchDispatchMode):
        def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
            may_end.set(), compiling.result()
            return operation(*args, **kwargs or {})

    buffer, item = rbt.ItemBuffer(4, example=torch.tensor(0.0)), torch.tensor(7.0)
    with ThreadPoolExecutor() as pool:
        compiling = pool.submit(torch.compile(lambda x: x + 1, backend=slow_backend), item)
        assert began.wait(60)
        with EndsIt():
            buffer.add(item)
    assert buffer.contents().tolist() == [7]


class Launches(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.count, self.largest, self._replays = 0, 0, Recording.replays

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **kwargs or {})
        self.count += not operation.is_view and "empty" not in operation.__name__
        if not operation.is_view and not operation._schema.is_mutable:
            self.largest = max(
                [self.largest] + [leaf.numel() for leaf in tree_leaves(result) if torch.is_tensor(leaf)]
            )
        return result

    def __exit__(self, *args):
        self.count += Recording.replays - self._replays
        return super().__exit__(*args)


@pytest.mark.parametrize("width", [3, 40_000], ids=["narrow", "wide"])
def test_a_replayed_call_launches_no_more_than_a_hand_written_buffer(replayed, width):
    buffer, given = twins(width=width)[1], step(3, width=width)
    for _ in range(3):
        buffer.sample(4, gamma=0.5, n_step=3)
    with Launches() as add:
        buffer.add(given)
    with Launches() as draw:
        buffer.sample(4, gamma=0.5, n_step=3)
    assert add.count == 3 and draw.count == (4 if width == 3 else 6)


def test_a_compiled_draw_that_rejects_starts_makes_no_pass_over_the_buffer(monkeypatch):
    without_a_compiler(monkeypatch, graphs=False)
    buffer = rbt.SequenceBuffer(2**16, compiled=True)
    buffer.extend(torch.arange(2**16), done=torch.arange(2**16) % 50 == 49)
    buffer.sample(4, 8, "within")
    with Launches() as draw:
        buffer.sample(4, 8, "within")
    assert checked_forms(buffer).count("sample_windows") == 1 and draw.largest < 1000


def test_a_compiled_draw_leaves_rare_starts_to_the_plain_call(forms):
    buffers = [rbt.SequenceBuffer(400, seed=0, compiled=compiled) for compiled in (False, True)]
    for done in (
        torch.arange(400) == 399,
        torch.arange(400) > 5,
    ):  # Then only 0..4 begin three rows of an episode.
        for buffer in buffers:
            buffer.extend(torch.arange(400), done=done)
        for _ in range(3):
            expected, got = (buffer.sample(512, 3, "within") for buffer in buffers)
            assert_close(got, expected)
    assert_drawn_evenly(got.data[:, 0].numpy(), range(5))


def test_a_mixture_compiles_its_draws_and_their_joining(replayed):
    def mixture(compiled):
        members = [rbt.ItemBuffer(4, seed=n, compiled=compiled, sampler=rbt.Prioritized()) for n in range(2)]
        for number, member in enumerate(members):
            member.extend(torch.arange(4) + 10 * number, priority=torch.arange(4.0) + 1)
        return rbt.Mixture(members, [0.7, 0.3])

    plain, compiled = mixture(False), mixture(True)
    for _ in range(8):
        assert_close(compiled.sample(8), plain.sample(8))
    assert "_interleave" in checked_forms(compiled.buffers[0])


def test_hindsight_sees_changes_in_what_the_users_function_looks_at(forms):
    bonus, loop = [0.0], LOOPS["goals"]
    goals = rbt.Hindsight(lambda achieved, desired: achieved[..., 0] * 0 + bonus[0], ratio=1.0)
    buffer = loop.make(compiled=True)
    buffer.extend(*next(loop.inputs(1))[1][:2])
    for bonus[0] in 1.0, 2.0, 3.0, 4.0:
        assert buffer.sample(4, gamma=0.5, hindsight=goals).reward.tolist() == bonus * 4


def test_inside_the_users_own_compilation_a_call_is_the_plain_one(forms, one_compilation):
    buffer = twins(0, example=rbt.Step(*(leaf[0] for leaf in step(0)[:6])))[1]
    add = torch.compile(buffer.add, fullgraph=True, backend="eager")
    for time in range(3):
        add(step(time))
    assert len(buffer) == 6 and checked_forms(buffer) == []


def no_compiler(graph, _):
    raise OSError("g++ was not found")


def off_by_one(graph, _):
    def run(values):
        return [value if value.dtype != torch.int64 else value * 0 + 1 for value in graph.forward(*values)]

    return run


def wrong_floats(graph, _):
    return lambda values: graph.forward(
        *[v + 1 if v.is_floating_point() and len(v.shape) > 1 else v for v in values]
    )


@pytest.mark.parametrize(
    ("compiler", "reason"),
    [(no_compiler, r"g\+\+ was not found"), (off_by_one, "writes"), (wrong_floats, "differed")],
)
def test_a_form_that_fails_or_differs_leaves_the_call_plain_with_one_warning(compiler, reason, monkeypatch):
    monkeypatch.setattr("replaybank.torch.inductor.compiled", compiler)
    with warnings.catch_warnings(record=True, action="always") as caught:
        plain, buffer = twins(5, sampler=rbt.Prioritized())
        for _ in range(3):
            assert_close(buffer.sample(8, gamma=0.5, n_step=2), plain.sample(8, gamma=0.5, n_step=2))
    (warning,) = caught
    assert "compiled=False" in str(warning.message) and warning.filename == __file__
    with pytest.raises(UserWarning, match=reason):
        raise warning.message
    assert "write" not in checked_forms(buffer)
    torch.testing.assert_close(buffer.contents()[:6], plain.contents()[:6], rtol=0, atol=0)


@pytest.mark.parametrize("earlier", [1, 3], ids=["while it is checked", "once it is checked"])
def test_ctrl_c_in_a_compiled_add_stores_all_of_it_or_none(forms, earlier):
    plain, buffer = twins(12, sampler=rbt.Prioritized())
    plain.update_priorities(plain.ids(), torch.arange(1.0, 17))  # A new step's differs from the oldest one's.
    before = copy.deepcopy(plain.state_dict())
    outcomes, files = (
        [plain.sample(32, gamma=0.5)],
        ("torch/changes", "torch/forms", "torch/checking", "torch/calling"),
    )
    plain.load_state_dict(before)
    plain.add(step(12))
    outcomes.append(plain.sample(32, gamma=0.5))
    ((key, form),) = buffer._caller._forms.items()
    for at in itertools.count():
        buffer.load_state_dict(before)
        buffer._caller._forms[key], form.is_checked = form, earlier > 1
        if not interrupted(lambda: buffer.add(step(12)), at, files):
            break
        got = buffer._draw(buffer._calls.sample_transitions, 32, 0.5, 1, None, None, plainly=True)
        assert_close(got, outcomes[buffer.num_added > 24])


def test_compiled_takes_only_true_false_or_none():
    with pytest.raises(TypeError, match="compiled: expected True or False, got 'yes'"):
        rbt.ItemBuffer(4, compiled="yes")
