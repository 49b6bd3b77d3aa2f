"""TorchRL for the PyTorch rows: `LazyTensorStorage` on the run's device, set up as in `torchrl.py`.

The storage is flat, because one index is read faster than an env and a slot. `compilable=True` takes the locks
out of its write position. N-step sums are made on writing, by `MultiStepTransform`, which is TorchRL's only way.
"""

import logging
from typing import Any

import torch
from tensordict import TensorDict
from torchrl.data import LazyTensorStorage, PrioritizedSampler, ReplayBuffer, SliceSampler
from torchrl.envs.transforms import MultiStepTransform

from benchmarks import data
from benchmarks.data import BATCH, GAMMA, LENGTH, WINDOWS
from benchmarks.harness import Absent
from benchmarks.libraries import torch_loop
from replaybank import Step

NAME = "TorchRL"

logging.getLogger("torchrl").setLevel(logging.WARNING)


def _tensordict(fields: dict[Any, torch.Tensor], steps: Step) -> TensorDict:
    return TensorDict(fields, batch_size=steps.reward.shape, device=steps.reward.device)


def _filled(lap: TensorDict, capacity: int, **options: Any) -> ReplayBuffer:
    storage = LazyTensorStorage(capacity, device=lap.device, compilable=True)
    buffer = ReplayBuffer(storage=storage, compilable=True, **options)
    while len(buffer) < capacity:
        buffer.extend(lap.reshape(-1)[: capacity - len(buffer)])
    return buffer


def transitions(tape: Step, slots: int, batch: int, draws: int, n_step: int) -> torch_loop.Buffer:
    if n_step > 1:
        return _n_step(tape, slots, batch, draws, n_step)
    capacity, like = slots * (data.num_envs(tape) or 1), data.columns(data.example(tape))
    buffer = _filled(_tensordict(data.columns(tape), tape), capacity, batch_size=batch)
    write = buffer.extend if data.num_envs(tape) else buffer.add

    def iteration(step: TensorDict) -> list[Any]:
        write(step)
        return [buffer.sample() for _ in range(draws)]

    return torch_loop.Buffer(
        NAME,
        [_tensordict(data.columns(step), step) for step in torch_loop.one_by_one(tape)],
        iteration,
        lambda got: torch_loop.expect(got, like, batch),
        nbytes=buffer.storage[:].bytes(),
    )


def _n_step(tape: Step, slots: int, batch: int, draws: int, n_step: int) -> torch_loop.Buffer:
    def nested(steps: Step) -> TensorDict:
        """Lay `[time, env]` steps out as the transform asks: `[env, time]`, with outcomes under "next"."""
        fields = data.columns(steps) | {"done": data.done(steps)}
        keyed = {
            name if name.startswith(("obs", "action")) else ("next", name): x.unsqueeze(-1)
            if x.ndim == 2
            else x
            for name, x in fields.items()
        }
        return _tensordict(keyed, steps).transpose(0, 1).contiguous()

    transform = MultiStepTransform(n_step, GAMMA)

    def summed(steps: TensorDict) -> TensorDict:
        unused = ("next", "original_reward"), "nonterminal", "steps_to_next_obs"
        return transform.inv(steps).exclude(*unused).reshape(-1)

    buffer = _filled(summed(nested(tape)), slots * len(tape.reward[0]), batch_size=batch)

    def iteration(step: TensorDict) -> list[Any]:
        buffer.extend(summed(step))
        return [buffer.sample() for _ in range(draws)]

    like = data.columns(data.example(tape))
    return torch_loop.Buffer(
        NAME,
        [nested(data.part(step, None)) for step in torch_loop.one_by_one(tape)],
        iteration,
        lambda got: torch_loop.expect(dict(got.items()) | dict(got["next"].items()), like, batch),
    )


def windows(steps: Step, tape: Step, adding: bool) -> torch_loop.Buffer:
    """The sampler keeps the episodes' ends until the next write, and then searches the storage for them again."""

    def rows(steps: Step) -> TensorDict:
        return _tensordict(data.row(steps) | {("next", "done"): data.done(steps)[..., None]}, steps)

    sampler = SliceSampler(slice_len=LENGTH, end_key=("next", "done"), cache_values=True)
    buffer = _filled(rows(steps), len(steps.reward), sampler=sampler, batch_size=WINDOWS * LENGTH)

    def iteration(row: TensorDict) -> list[Any]:
        if adding:
            buffer.add(row)
        return [buffer.sample()]

    like, inputs = data.row(data.example(steps)), [rows(step) for step in torch_loop.one_by_one(tape)]
    return torch_loop.Buffer(
        NAME, inputs, iteration, lambda got: torch_loop.expect(got, like, WINDOWS * LENGTH)
    )


def prioritized(steps: Step, initial: torch.Tensor, updates: torch.Tensor) -> torch_loop.Buffer | Absent:
    try:
        import torchrl._torchrl  # noqa: F401
    except ImportError:
        return Absent(NAME, "its compiled sum tree was built for another PyTorch")
    size = len(steps.reward)
    sampler = PrioritizedSampler(size, data.ALPHA, data.BETA)
    buffer = _filled(_tensordict(data.columns(steps), steps), size, sampler=sampler, batch_size=BATCH)
    buffer.update_priority(torch.arange(size, device=initial.device), initial)

    def iteration(priorities: torch.Tensor) -> list[Any]:
        batch, info = buffer.sample(return_info=True)
        buffer.update_priority(info["index"], priorities)
        return [batch]

    like = data.columns(data.example(steps))
    return torch_loop.Buffer(NAME, list(updates), iteration, lambda got: torch_loop.expect(got, like, BATCH))
