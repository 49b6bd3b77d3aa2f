"""The buffers on a GPU. These skip without one."""

import functools
import threading

import pytest
import torch
from support import assert_drawn_evenly, step
from support.torch_adapter import tree_map
from support.torch_loops import LOOPS, assert_runs_as_eagerly

import replaybank.torch as rbt
from replaybank.torch.forms import Replay

pytestmark = [
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA"),
    pytest.mark.filterwarnings("ignore:Synchronization debug mode"),
]


@pytest.fixture(autouse=True)
def results_on_the_gpu(monkeypatch):
    monkeypatch.setattr("support.torch_adapter.DEVICE", torch.device("cuda", 0))


def captured(function):
    """Run the first call as it is. Capture the second in a CUDA graph, and from then on replay that."""
    graph, calls, fixed, result = torch.cuda.CUDAGraph(), 0, None, None

    def run(*inputs):
        nonlocal calls, fixed, result
        calls += 1
        if calls == 1:
            return function(*inputs)
        if calls == 2:
            fixed = tree_map(torch.clone, inputs)
            with torch.cuda.graph(graph):
                result = function(*fixed)
        torch.utils._pytree.tree_map(torch.Tensor.copy_, fixed, inputs)
        graph.replay()
        return result

    return run


def without_waiting(function):
    def run(*inputs):
        torch.cuda.set_sync_debug_mode("error")
        try:
            return function(*inputs)
        finally:
            torch.cuda.set_sync_debug_mode("default")

    return run


@pytest.mark.parametrize("prepare", [without_waiting, captured])
@pytest.mark.parametrize("name", LOOPS)
def test_hot_calls_never_wait_and_can_be_captured(name, prepare):
    assert_runs_as_eagerly(LOOPS[name], prepare, device="cuda")


@pytest.mark.parametrize("name", ["steps", "prioritized stacks"])
def test_hot_calls_run_in_the_cuda_graphs_of_torch_compile(name, one_compilation):
    prepare = functools.partial(torch.compile, fullgraph=True, mode="reduce-overhead")
    with torch._inductor.config.patch({"triton.cudagraph_or_error": True}):
        assert_runs_as_eagerly(LOOPS[name], prepare, device="cuda")


@pytest.mark.parametrize("name", ["steps", "windows"])
def test_a_gpu_draws_what_a_cpu_draws(name):
    loop = LOOPS[name]
    ids = {}
    for device in "cpu", "cuda":
        buffer = loop.make(device)
        ids[device] = [loop.turn(buffer, *inputs)[0].ids.tolist() for inputs in loop.inputs(12, device)]
    assert ids["cuda"] == ids["cpu"]


def test_capture_of_the_very_first_calls_draws_anew_at_each_replay_and_follows_reseed():
    buffer, graph = rbt.ReplayBuffer(64, example=step(0, 0), device="cuda"), torch.cuda.CUDAGraph()
    obs = torch.zeros((), device="cuda")
    with torch.cuda.graph(graph):
        buffer.add(rbt.Step(obs, 0, 1.0, obs + 1, False))
        obs += 1
        drawn = buffer.sample(8, gamma=0.9).obs

    def replay():
        graph.replay()
        return tuple(drawn.tolist())

    assert len({replay() for _ in range(64)}) == 64
    assert buffer.contents().obs.tolist() == list(range(64))
    buffer.reseed(1)
    first = replay()
    buffer.reseed(1)
    assert replay() == tuple(value + 1 for value in first)


def test_captured_draws_that_reject_starts_and_captured_mixtures_are_exact():
    members = [rbt.SequenceBuffer(8, device="cuda", seed=seed) for seed in range(2)]
    for first, member in zip((0, 10), members, strict=True):
        member.extend(torch.arange(8) + first, done=torch.arange(8) == 3)
    mixture = rbt.Mixture(members, [0.5, 0.5])
    draw = captured(lambda: mixture.sample(2048, 3, "within").data[:, 0])
    for _ in range(3):
        assert_drawn_evenly(draw().cpu().numpy(), [0, 1, 4, 5, 10, 11, 14, 15])


def test_buffer_larger_than_the_free_memory_is_refused_with_the_bytes_needed():
    with pytest.raises(
        ValueError, match=r"free bytes of cuda:0, got 1,099,5[\d,]+ bytes. Lower the capacity"
    ):
        rbt.ItemBuffer(2**20, example=torch.zeros(2**20, dtype=torch.uint8), device="cuda")


def test_buffer_moves_to_the_gpu_and_back_with_its_data_and_its_draws():
    moved, stayed = rbt.ItemBuffer(8, seed=0), rbt.ItemBuffer(8, seed=0)
    for buffer in moved, stayed:
        buffer.extend(torch.arange(8))
    for device in "cuda", "cpu":
        batch = torch.nn.Sequential(moved).to(device)[0].sample(16)
        assert batch.data.device.type == moved.device.type == device
        assert batch.data.tolist() == stayed.sample(16).data.tolist()


def test_values_that_cannot_be_checked_without_waiting_are_refused_by_their_dtype():
    buffer = rbt.ItemBuffer(8, example=torch.tensor(0, dtype=torch.int32), device="cuda")
    with pytest.raises(TypeError, match=r"expected int32, got int64.*cast it first"):
        buffer.add(torch.tensor(1, device="cuda"))
    assert len(buffer) == 0


@pytest.mark.filterwarnings("error:A repeated call")
@pytest.mark.parametrize("name", LOOPS)
def test_calls_that_replay_themselves_do_what_plain_ones_do_on_any_stream(name):
    def on_another_stream(turn):
        def run(*inputs):
            stream = torch.cuda.Stream()
            stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(stream):
                result = turn(*inputs)
            stream.synchronize()
            return result

        return run

    buffer = assert_runs_as_eagerly(LOOPS[name], on_another_stream, device="cuda", compiled=True)
    assert all(isinstance(form, Replay) and form.is_checked for form in buffer._caller._forms.values())


@pytest.mark.filterwarnings("error:A repeated call")
def test_a_buffer_that_replays_its_calls_can_still_be_captured_by_its_user():
    assert_runs_as_eagerly(LOOPS["steps"], captured, device="cuda", compiled=True)


@pytest.mark.filterwarnings("error:A repeated call")
def test_a_call_compiles_itself_while_another_thread_uses_the_gpu():
    stop = threading.Event()

    def compute():
        while not stop.is_set():
            torch.rand(1000, device="cuda").sum().item()
            torch.cuda.synchronize()

    thread = threading.Thread(target=compute)
    thread.start()
    try:
        assert_runs_as_eagerly(LOOPS["items"], lambda turn: turn, device="cuda", compiled=True)
    finally:
        stop.set()
        thread.join()
