"""A rollout buffer's calls, stopped at every line and at every allocation, leave whole rows."""

import copy
import itertools

import numpy as np
import pytest
from support.interrupts import interrupted
from support.torch_faults import out_of_memory

import replaybank as rb
import replaybank.torch as rbt

FIRST = np.float32([0, 100])


def add(buffer, time):
    """Every field of an entry holds its time, plus 100 in env 1. That env is masked out at time 1."""
    at, flags = FIRST + time, np.zeros(2, bool)
    buffer.add(rb.Step(at, at, at, at + 1, flags, flags), np.array([True, time != 1]), value=at)


def finish(buffer):
    return buffer.finish(lambda obs: obs, gamma=1, gae_lambda=1).map(np.asarray)


def times_held(buffer):
    """Add time 3, check that each row is whole, and return the rows' times."""
    add(buffer, 3)
    rollout = finish(buffer)
    times = rollout.value[:, 0]
    assert rollout.mask.tolist() == [[True, time != 1] for time in times]
    expected = (times[:, None] + FIRST) * rollout.mask
    for field in rollout.value, *rollout.steps[:3], rollout.steps.next_obs - rollout.mask:
        assert field.tolist() == expected.tolist()
    return times.tolist()


@pytest.mark.parametrize(
    ("before", "call", "outcomes"),
    [
        ([], lambda buffer: add(buffer, 0), [[3], [0, 3]]),
        ([0], lambda buffer: add(buffer, 1), [[0, 3], [0, 1, 3]]),
        ([0, 1], lambda buffer: buffer.cut(), [[0, 1, 3]]),
        ([0, 1], lambda buffer: buffer.clear(), [[0, 1, 3], [3]]),
        ([0, 1], finish, [[0, 1, 3], [3]]),
    ],
    ids=["first add", "add", "cut", "clear", "finish"],
)
@pytest.mark.parametrize("fault", ["Ctrl-C on the host", "Ctrl-C on PyTorch", "no memory on PyTorch"])
def test_a_stopped_call_is_done_wholly_or_not_at_all(fault, before, call, outcomes):
    module = rb if fault.endswith("host") else rbt
    start = module.RolloutBuffer(3, 2)
    for time in before:
        add(start, time)

    for at in itertools.count():
        buffer = copy.deepcopy(start)
        if fault.startswith("no memory"):
            stopped = out_of_memory(lambda buffer=buffer: call(buffer), at, lasting=False)
        else:
            folder = ["host" if module is rb else "torch/rollout.py", "front/rollout.py"]
            stopped = interrupted(lambda buffer=buffer: call(buffer), at, folder)
        assert times_held(buffer) in (outcomes if stopped else outcomes[-1:]), at
        if not stopped:
            break
    assert at > 0
