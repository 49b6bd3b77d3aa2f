"""TorchRL on `LazyTensorStorage`, the contiguous storage that its docs advise for data that fits in memory.

The plain `ReplayBuffer` holds the TensorDicts: `TensorDictReplayBuffer` does the same and then adds indices
to every batch. Prefetching is off, because it moves the work to another thread and does not lessen it.
"""

import logging
import warnings
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict
from torchrl.data import LazyTensorStorage, ReplayBuffer, SliceSampler

from benchmarks import data
from benchmarks.data import LENGTH, WINDOWS
from benchmarks.harness import Contender
from replaybank import Step

NAME = "TorchRL"

logging.getLogger("torchrl").setLevel(logging.WARNING)


def _tensors(fields: dict[Any, Any]) -> TensorDict:
    tensors = {name: torch.as_tensor(value) for name, value in fields.items()}
    return TensorDict(tensors, batch_size=np.shape(fields["reward"]))


def _filled(contents: TensorDict, **options: Any) -> ReplayBuffer:
    buffer = ReplayBuffer(storage=LazyTensorStorage(len(contents)), **options)
    buffer.extend(contents)
    data.expect_size(len(buffer), len(contents))
    return buffer


def filled(steps: Step, **options: Any) -> ReplayBuffer:
    return _filled(_tensors(data.columns(data.flat(steps))), **options)


def sample(steps: Step, batch: int) -> Contender:
    buffer = filled(steps, batch_size=batch)
    return Contender(
        NAME, lambda: buffer.sample(), check=lambda got: data.expect_transitions(got, steps, batch)
    )


def add(steps: Step, tape: Step) -> Contender:
    buffer, fields = (
        filled(steps),
        data.looped(_tensors(data.columns(step)) for step in data.one_by_one(tape)),
    )
    write = buffer.extend if data.num_envs(tape) else buffer.add
    return Contender(NAME, lambda: write(fields()))


def _row(steps: Step) -> TensorDict:
    return _tensors(data.row(steps) | {("next", "done"): np.asarray(data.done(steps))[..., None]})


def add_and_windows(steps: Step, tape: Step) -> Contender:
    # For speed its docs advise `end_key` over `traj_key`, and `cache_values` (which each write clears).
    # `compile=True` is no faster here: it leaves out the search for episode ends, which takes the time.
    sampler = SliceSampler(slice_len=LENGTH, end_key=("next", "done"), cache_values=True)
    buffer = _filled(_row(steps), sampler=sampler, batch_size=WINDOWS * LENGTH)
    row = data.looped(map(_row, data.one_by_one(tape)))

    def call() -> TensorDict:
        buffer.add(row())
        return buffer.sample()

    like = data.row(data.example(steps))
    return Contender(NAME, call, check=lambda got: data.expect(got, like, WINDOWS * LENGTH))


def add_and_episodes(steps: Step, tape: Step, count: int, longest: int) -> Contender:
    warnings.filterwarnings("ignore", "SliceSampler returned a short flat batch")
    # A slice as long as the longest episode is a whole one. They come joined, with no padding to write.
    sampler = SliceSampler(
        slice_len=longest, end_key=("next", "done"), cache_values=True, strict_length=False
    )
    buffer = _filled(_row(steps), sampler=sampler, batch_size=count * longest)
    row = data.looped(map(_row, data.one_by_one(tape)))

    def call() -> TensorDict:
        buffer.add(row())
        return buffer.sample()

    return Contender(NAME, call, check=lambda got: data.expect_size(int(got["next", "done"].sum()), count))


def episode_then_window(steps: Step, count: int, length: int) -> Contender:
    # As TD-MPC2 draws. With `cache_values` and no write between draws, it searches for the episodes only once.
    sampler = SliceSampler(slice_len=length, end_key=("next", "done"), cache_values=True)
    buffer = _filled(_row(steps), sampler=sampler, batch_size=count * length)
    like = data.row(data.example(steps))
    return Contender(NAME, lambda: buffer.sample(), check=lambda got: data.expect(got, like, count * length))
