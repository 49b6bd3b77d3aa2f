"""When a compiled form is made, what it may be given, and what its check must notice. No compiler is used."""

import copy
import itertools

import numpy as np
import pytest
import torch
from support.graphs import Recording, checked_forms, without_a_compiler
from support.interrupts import interrupted
from torch.utils._python_dispatch import TorchDispatchMode

import replaybank.torch as rbt
from replaybank.device.samplers import starts
from replaybank.torch import calling, graphs

pytestmark = pytest.mark.filterwarnings("error:A repeated call")


def items(compiled=True, **options):
    """A buffer of the vectors `[1, 1]` to `[4, 4]`, whose calls compile from here on."""
    plain = rbt.ItemBuffer(4, seed=0, compiled=False, **options)
    plain.extend(torch.arange(1.0, 5)[:, None].expand(4, 2))
    buffer = rbt.ItemBuffer(4, compiled=compiled, **options)
    buffer.load_state_dict(plain.state_dict())
    return buffer


def compile_with(monkeypatch, run):
    """`run(graph, values)` stands in for compiled code."""
    monkeypatch.setattr(
        "replaybank.torch.inductor.compiled", lambda graph, _: lambda given: run(graph, given)
    )


def test_tensors_of_another_shape_get_another_form(monkeypatch):
    without_a_compiler(monkeypatch, graphs=True)
    buffer = items()
    for count in 1, 1, 3, 3:
        assert buffer.get(buffer.ids()[:count]).data[:, 0].tolist() == [1, 2, 3][:count]
    assert checked_forms(buffer) == ["get_items"] * 2


def test_compiled_code_is_given_only_tensors_whose_memory_holds_their_values_in_order(monkeypatch):
    def run(graph, values):
        assert all(value.is_contiguous() and not value.is_neg() for value in values)
        return graph.forward(*values)

    compile_with(monkeypatch, run)
    buffer, negated = items(), torch._neg_view(torch.tensor([7.0, 8.0]))
    for item in torch.zeros(2), torch.arange(4.0)[::2], negated:
        buffer.add(item)
    assert buffer.contents()[1:].tolist() == [[0, 0], [0, 2], [-7, -8]]


def test_a_form_made_under_inference_mode_serves_calls_outside_it(monkeypatch):
    without_a_compiler(monkeypatch, graphs=True)
    buffer = items()
    with torch.inference_mode():
        buffer.add(torch.full((2,), 5.0))
    for value in 6.0, 7.0:
        buffer.add(torch.full((2,), value))
    assert buffer.contents()[:, 0].tolist() == [4, 5, 6, 7]


def test_a_call_that_failed_to_compile_is_not_tried_again(monkeypatch):
    tries = []
    compile_with(monkeypatch, lambda graph, values: tries.append(graph) or 1 / 0)
    buffer = items()
    with pytest.warns(UserWarning, match="ZeroDivisionError"):
        assert all(buffer.sample(2).mask.all() for _ in range(3))
    assert len(tries) == 1


def test_calls_that_come_once_do_not_make_the_buffer_forget_one_that_keeps_coming(monkeypatch):
    without_a_compiler(monkeypatch, graphs=False)
    monkeypatch.setattr(calling, "repeats_needed", lambda *_: 8)
    monkeypatch.setattr(calling, "_MOST_COUNTED", 3)
    buffer = items(compiled=None)
    for size in range(2, 10):
        buffer.sample_ids(1), buffer.sample(size)
    assert checked_forms(buffer) == ["sample_ids"]


def test_a_call_with_much_data_is_compiled_but_keeps_no_graph(monkeypatch):
    without_a_compiler(monkeypatch, graphs=True)
    monkeypatch.setattr("replaybank.torch.forms.MOST_GRAPH_BYTES", 1000)
    buffer, before = items(), Recording.replays
    for _ in range(3):
        buffer.sample_ids(1000)
    assert checked_forms(buffer) == ["sample_ids"] and Recording.replays == before


def test_a_form_that_uses_other_random_numbers_is_refused(monkeypatch):
    compile_with(monkeypatch, lambda graph, values: (graph.forward(*values), buffer._counter.add_(1))[0])
    buffer, plain = items(), items(compiled=False)
    with pytest.warns(UserWarning, match="random numbers differed"):
        assert all(buffer.sample_ids(8).equal(plain.sample_ids(8)) for _ in range(3))


def test_a_form_that_rounds_stored_values_is_refused(monkeypatch):
    def run(graph, values):
        return [x.nextafter(x + 1) if x.is_floating_point() else x for x in graph.forward(*values)]

    compile_with(monkeypatch, run)
    buffer = items()
    with pytest.warns(UserWarning, match="results differed"):
        assert all(set(buffer.sample(8).data.flatten().tolist()) <= {1, 2, 3, 4} for _ in range(2))


def test_a_form_that_spoils_a_priority_is_refused_and_leaves_no_trace(monkeypatch):
    compile_with(
        monkeypatch, lambda graph, values: (graph.forward(*values), buffer._held.priorities.add_(1))[0]
    )
    buffer = items(sampler=rbt.Weighted())
    with pytest.warns(UserWarning, match="writes differed"):
        buffer.update_priorities(buffer.ids()[:1], torch.tensor([5.0]))
    assert buffer.state_dict()["priorities"][:4].tolist() == [5, 1, 1, 1]


def test_a_compiled_write_that_ctrl_c_makes_the_buffer_repeat_goes_to_one_slot(monkeypatch):
    without_a_compiler(monkeypatch, graphs=False)
    buffer, item = items(), torch.full((2,), 5.0)
    before = copy.deepcopy(buffer.state_dict())
    buffer.add(item)
    for at in itertools.count():
        buffer.load_state_dict(before)
        if not interrupted(lambda: buffer.add(item), at, "torch/changes"):
            break
        assert buffer.contents()[:, 0].tolist() in ([1, 2, 3, 4], [2, 3, 4, 5])


def test_pytorchs_own_threads_do_not_prevent_a_capture(monkeypatch):
    frames = {}
    names = {"__name__": "torch.utils.data.pinning", "torch": torch, "frames": frames}
    exec("import sys; frames[0] = sys._getframe()", names)
    monkeypatch.setattr("traceback.walk_stack", lambda top: [(top, 0)])
    monkeypatch.setattr("sys._current_frames", lambda: frames)
    assert graphs.can_capture(torch.device("cuda", 0))


def test_a_write_inside_another_is_refused_and_the_first_is_stored():
    class AsASignalHandler(TorchDispatchMode):
        def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
            if not refusals:
                with pytest.raises(RuntimeError, match="interrupted another") as refusal:
                    buffer.add(item * 2)
                refusals.append(refusal)
            return operation(*args, **kwargs or {})

    buffer, item, refusals = rbt.ItemBuffer(4, 1, example=torch.tensor(0.0)), torch.tensor([7.0]), []
    with AsASignalHandler():
        buffer.add(item)
    assert refusals and buffer.contents().tolist() == [7]


def test_one_changed_byte_of_a_large_observation_is_noticed_and_stored():
    frames = torch.randint(255, (4, 2, 3, 64, 64), dtype=torch.uint8)
    buffer, changed, zeros = rbt.ReplayBuffer(8, 2), frames[2].clone(), torch.zeros(2)
    changed[1, -1, -1, -1] += 1
    for obs, next_obs in (frames[0], frames[1]), (frames[1], frames[2]), (changed, frames[3]):
        buffer.add(rbt.Step(obs, zeros, zeros, next_obs, zeros.bool()))
    assert buffer.noticed_cuts == 1
    assert buffer.contents().obs.equal(torch.stack([frames[0], frames[1], changed], 1).flatten(0, 1))


def test_a_draw_whose_form_finds_too_few_starts_passes_over_the_buffer_once(monkeypatch):
    without_a_compiler(monkeypatch, graphs=False)
    buffer, passes, all_drawable = rbt.SequenceBuffer(400, seed=0, compiled=True), [], starts.all_drawable
    buffer.extend(torch.arange(400), done=torch.arange(400) > 5)
    monkeypatch.setattr(starts, "all_drawable", lambda *args: passes.append(1) or all_drawable(*args))
    for _ in range(3):
        assert buffer.sample(512, 3, "within").mask.all()
    assert len(passes) == 3


def test_extend_takes_an_array_that_has_a_shape_but_no_length():
    class Array:
        shape, dtype = (3,), np.dtype(np.float32)

        def __array__(self, dtype=None, copy=None):
            return np.float32([1, 2, 3])

    buffer = rbt.ItemBuffer(4, example=np.float32(0))
    buffer.extend(Array())
    assert buffer.contents().tolist() == [1, 2, 3]
