"""Ctrl-C, failed allocations and other processes never leave a JAX or PyTorch buffer with half a write."""

import contextlib
import copy
import itertools
import multiprocessing
import signal
import threading

import jax.numpy as jnp
import numpy as np
import pytest
import torch
from support import JAX, TORCH, Rows, Steps, assert_same, take
from support.graphs import without_a_compiler
from support.interrupts import interrupted
from support.torch_adapter import DEVICE, OnTorch
from support.torch_faults import out_of_memory
from torch.utils._python_dispatch import TorchDispatchMode

import replaybank as rb
import replaybank.torch as rbt

OPTIONS = {"frame_stack": 2, "sampler": rb.Prioritized(period=2)}


def writes(steps, ids, state):
    """Each writing call, by name."""
    one, many, extras = steps.one("j."), steps.many(["..", "T-", ".x", "..", ".."]), steps.many([".."] * 2)[0]
    extras = take(extras.extras, (slice(None), 0))
    return {
        "add": lambda buffer: buffer.add(*one[:2], priority=np.float32([4, 9])),
        "extend": lambda buffer: buffer.extend(*many[:2]),
        "cut": lambda buffer: buffer.cut(),
        "clear": lambda buffer: buffer.clear(),
        "update": lambda buffer: buffer.update(ids[:2], extras, reward=np.float32([-1, -2])),
        "relabel": lambda buffer: buffer.update(ids[[3, 7]], reward=np.float32([-1, -2]), terminated=True),
        "update_priorities": lambda buffer: buffer.update_priorities(ids[:4], np.float32([5, 6, 7, 8])),
        "exclude": lambda buffer: buffer.exclude(ids[:4]),
        "load_state_dict": lambda buffer: buffer.load_state_dict(state),
    }


def seen(buffer, more):
    """All that a user can read, now and after more writes."""
    found = []
    for _ in range(2):
        ids = buffer.ids(4)
        found.append(
            (buffer.contents(), buffer.priorities(ids), vars_of(buffer.get(ids, gamma=0.5, n_step=2)))
        )
        found.append(buffer.ids(4, margin=(0, 0)))
        found.append(buffer.sample(16, gamma=0.5).ids if len(buffer) else None)
        buffer.extend(*more[:2])
    return found


def vars_of(record):
    return {name: getattr(record, name) for name in record.__match_args__}


def is_same(one, other):
    try:
        assert_same(one, other)
    except AssertionError:
        return False
    return True


def check_all_or_nothing(name, fail, episode_length):
    """`fail(call, n)` makes the nth point of a call fail, and says whether there was one."""
    steps = Steps(2, np.float32, depth=2)
    full = TORCH.ReplayBuffer(8, 2, example=steps.example, episode_length=episode_length, **OPTIONS)
    steps.play(full, ["..", ".."])
    state = copy.deepcopy(full.state_dict())
    steps.play(full, ["..", ".T", "..", ".."])
    full.exclude(full.ids()[1:2])
    write, more = writes(steps, full.ids(), state)[name], steps.many([".."])

    def copied():
        return OnTorch(copy.deepcopy(full.buffer))

    done = copied()
    write(done)
    before, after, outcomes = seen(copied(), more), seen(done, more), set()
    for point in itertools.count():
        buffer = copied()
        if not fail(lambda buffer=buffer: write(buffer), point):
            break
        found = seen(buffer, more)
        outcomes.add(is_same(found, before))
        assert is_same(found, before) or is_same(found, after), point
    assert outcomes == {False, True} or name in ("clear", "load_state_dict")


NAMES = [
    "add",
    "extend",
    "cut",
    "clear",
    "update",
    "relabel",
    "update_priorities",
    "exclude",
    "load_state_dict",
]


@pytest.mark.parametrize("name", NAMES)
def test_ctrl_c_at_any_line_of_a_pytorch_write_leaves_all_of_it_or_none(name):
    # Between two lines of other files, a call has made no change that the next line of these would not show.
    check_all_or_nothing(name, lambda call, at: interrupted(call, at, ("device", "torch/changes.py")), 4)


@pytest.mark.parametrize("name", NAMES)
def test_pytorch_write_whose_operations_fail_from_any_on_leaves_all_of_it_or_none(name):
    check_all_or_nothing(name, out_of_memory, 4 if name == "add" else 1)


class Impatient(TorchDispatchMode):
    """Ctrl-C three times in a row, from the `at`th operation on."""

    def __init__(self, at):
        super().__init__()
        self.presses, self.operations = range(at, at + 3), itertools.count()

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        if next(self.operations) in self.presses:
            raise KeyboardInterrupt
        return operation(*args, **(kwargs or {}))


@pytest.mark.parametrize("compiled", [False, True])
def test_repeated_ctrl_c_leaves_no_half_write_in_the_tensors_of_a_state_dict(compiled, monkeypatch):
    without_a_compiler(monkeypatch, graphs=False)
    buffer = rbt.ItemBuffer(4, compiled=compiled)
    for _ in range(2):
        buffer.add({"a": 0, "b": 0.0})
    live = buffer.state_dict()
    state = copy.deepcopy(live)

    def tensors_after_add(at):
        buffer.load_state_dict(state)
        with contextlib.suppress(KeyboardInterrupt), Impatient(at):
            buffer.add({"a": 1, "b": 2.0})
        return {name: tensor.tolist() for name, tensor in live.items()}

    before, after = tensors_after_add(0), tensors_after_add(10**9)
    assert before != after and all(tensors_after_add(at) in (before, after) for at in range(100))


def test_ctrl_c_in_a_replayed_read_leaves_no_wrong_gamma_for_the_next(monkeypatch):
    without_a_compiler(monkeypatch, graphs=True)
    buffer = rbt.ReplayBuffer(4, compiled=True)
    buffer.add(rb.Step(0.0, 0, 1.0, 1.0, False))
    for _ in range(2):
        buffer.sample(1, gamma=0.5)
    for at in itertools.count():
        if not interrupted(lambda: buffer.sample(1, gamma=0.25), at, "torch"):
            break
        assert buffer.sample(1, gamma=0.5).discount.tolist() == [0.5]


def test_ctrl_c_in_load_state_dict_leaves_the_steps_with_their_random_numbers_and_their_cut():
    def made(rows, seed):
        buffer = rbt.SequenceBuffer(8, seed=seed, device=DEVICE)
        buffer.extend(torch.tensor(rows))
        return buffer

    def goes_on(buffer):
        buffer.add(torch.tensor(9))
        windows = buffer.sample(16, 2, "pad")
        return windows.data.tolist(), windows.mask.tolist()

    state, done = made([1, 2, 3], 0).state_dict(), made([4, 5], 1)
    done.load_state_dict(state)
    outcomes = goes_on(made([4, 5], 1)), goes_on(done)
    for at in itertools.count():
        buffer = made([4, 5], 1)
        if not interrupted(lambda buffer=buffer: buffer.load_state_dict(state), at, "torch/changes.py"):
            break
        assert goes_on(buffer) in outcomes


def test_ctrl_c_in_a_first_write_leaves_a_usable_buffer():
    for point in itertools.count():
        buffer = rbt.ItemBuffer(4, device=DEVICE)
        if not interrupted(lambda buffer=buffer: buffer.add(torch.ones(2)), point, "torch/module.py"):
            break
        buffer.add(torch.full((2,), 2.0))
        assert buffer.contents()[:, 0].tolist() in ([2], [1, 2]) and buffer.sample(2).mask.all()


@pytest.mark.parametrize("name", ["add", "update_priorities", "mixture"])
def test_ctrl_c_at_any_line_of_a_jax_write_leaves_the_given_state_usable(name):
    rows, buffer = Rows(episodes=False), JAX.module.ItemBuffer(4, sampler=rb.Prioritized())
    mixture, outcomes = JAX.module.Mixture([buffer, buffer], [0.5, 0.5]), set()
    for point in itertools.chain([10**9], itertools.count()):  # The first turn compiles.
        states = [buffer.add(buffer.init(rows.example), rows.row(1)) for _ in range(2)]
        ids = np.array(buffer.ids(states[0]))
        call = {
            "add": lambda states=states: buffer.add(states[0], rows.row(2)),
            "update_priorities": lambda states=states, ids=ids: buffer.update_priorities(states[0], ids, [2]),
            "mixture": lambda states=states: mixture.update_priorities(states, np.int32([[0, 0, 0]]), [2]),
        }[name]
        if interrupted(call, point, "jax"):
            assert buffer.contents(states[1])["n"].tolist() == [1]
            outcomes.add(buffer.priorities(states[0], buffer.ids(states[0])).sum().item())
        elif point < 10**9:
            break
    assert outcomes <= {1, 2} and 1 in outcomes


def test_signal_that_arrives_during_a_jax_write_leaves_the_given_state_usable():
    buffer, items = JAX.module.ItemBuffer(64), jnp.ones((64, 4096))
    state = buffer.extend(buffer.init(items[0]), items)
    for turn in range(40):
        timer = threading.Timer(0.001 + turn * 1e-4, signal.raise_signal, [signal.SIGINT])
        with pytest.raises(KeyboardInterrupt):
            timer.start()
            while True:
                state = buffer.extend(state, items)
        timer.join()
        assert buffer.size(state) == 64


def read_later(buffer, connection):
    connection.recv()
    connection.send(buffer.contents().tolist())
    buffer.add(torch.tensor(-1))


def test_another_process_gets_a_copy_of_a_pytorch_buffer():
    buffer, context = rbt.ItemBuffer(4), multiprocessing.get_context("spawn")
    buffer.extend(torch.arange(4))
    ours, theirs = context.Pipe()
    child = context.Process(target=read_later, args=(buffer, theirs))
    child.start()
    buffer.extend(torch.arange(10, 14))
    ours.send(None)
    assert ours.poll(120) and ours.recv() == [0, 1, 2, 3]
    child.join()
    assert buffer.contents().tolist() == [10, 11, 12, 13]


def test_share_memory_is_refused_with_the_way_to_share():
    buffer = rbt.ItemBuffer(4, example=0)
    for module in buffer, torch.nn.Sequential(buffer), rbt.RolloutBuffer(4):
        with pytest.raises(TypeError, match="shared=True"):
            module.share_memory()
