"""A buffer of the kind that FastTD3 brought to GPU simulators, written here to be as lean as that kind can be.

As in FastTD3, each field is an `[env, slot, feature]` tensor, successors are stored beside observations, flags
are int64, the write position is a Python integer, and each env gives an equal share of a batch. It differs in
its own favour: rows are read with `index_select`, which copies whole rows, where FastTD3 uses `gather` with an
index for every element. It checks nothing, and notices no reset that came without a flag.
"""

from typing import Any

import torch

from benchmarks import data
from benchmarks.data import GAE_LAMBDA, GAMMA
from benchmarks.libraries import torch_loop
from replaybank import Step

NAME = "FastTD3-style"


class LeanBuffer:
    def __init__(self, example: dict[str, torch.Tensor], slots: int, n_step: int) -> None:
        """`example` is one write: an `[env, ...]` tensor for each field."""
        self.envs, self.slots, self.n_step, self.added = len(example["reward"]), slots, n_step, 0
        self.fields = {name: x.new_zeros(self.envs, slots, *x.shape[1:]) for name, x in example.items()}
        self.rows = {name: field.flatten(0, 1) for name, field in self.fields.items()}
        device = example["reward"].device
        self.first_rows = torch.arange(self.envs, device=device)[:, None] * slots
        self.offsets = torch.arange(n_step, device=device)
        self.powers = GAMMA ** torch.arange(n_step + 1, device=device)

    def add(self, step: dict[str, torch.Tensor]) -> None:
        slot = self.added % self.slots
        for name, field in self.fields.items():
            field[:, slot] = step[name]
        self.added += 1

    def sample(self, batch: int) -> dict[str, torch.Tensor]:
        # No sum starts so late that it would run past the write position.
        size, shape = min(self.added, self.slots), (self.envs, batch // self.envs)
        oldest = (self.added - size) % self.slots if self.n_step > 1 else 0
        start = torch.randint(oldest, oldest + size - self.n_step + 1, shape, device=self.offsets.device)
        if self.n_step == 1:
            row = (start + self.first_rows).flatten()
            return {name: rows.index_select(0, row) for name, rows in self.rows.items()}

        run = ((start[..., None] + self.offsets) % self.slots + self.first_rows[..., None]).flatten(0, 1)
        done = self.rows["done"].take(run)
        counted = done.cumsum(1) == done
        steps = counted.sum(1)
        first, last = run[:, 0].contiguous(), run.gather(1, steps[:, None] - 1).flatten()
        return {
            name: rows.index_select(0, last if name.startswith(("next_obs", "done", "truncated")) else first)
            for name, rows in self.rows.items()
            if name != "reward"
        } | {
            "reward": (self.rows["reward"].take(run) * counted) @ self.powers[:-1],
            "discount": self.powers.take(steps),
        }


def fields(step: Step) -> dict[str, Any]:
    """Give a step's fields an env axis if they have none, and the flags as this kind of buffer keeps them."""
    columns = data.columns(step) | {"done": data.done(step).long(), "truncated": step.truncated.long()}
    del columns["terminated"]
    return columns if step.reward.ndim else {name: x[None] for name, x in columns.items()}


def transitions(tape: Step, slots: int, batch: int, draws: int, n_step: int) -> torch_loop.Buffer:
    inputs = [fields(step) for step in torch_loop.one_by_one(tape)]
    buffer = LeanBuffer(inputs[0], slots, n_step)
    for _ in torch_loop.laps(tape, slots):
        for name, field in buffer.fields.items():
            field[:, buffer.added : buffer.added + len(inputs)] = torch.stack([x[name] for x in inputs], 1)
        buffer.added += len(inputs)

    def iteration(step: dict[str, torch.Tensor]) -> list[Any]:
        buffer.add(step)
        return [buffer.sample(batch) for _ in range(draws)]

    like = data.part(inputs[0], 0)
    return torch_loop.Buffer(
        NAME,
        inputs,
        iteration,
        lambda got: torch_loop.expect(got, like, batch),
        nbytes=data.nbytes(buffer.fields),
    )


def gae(reward: torch.Tensor, values: torch.Tensor, terminated: torch.Tensor) -> tuple[torch.Tensor, ...]:
    """The loop over time of rsl_rl and CleanRL. It knows of no truncation. `values` has one more row."""
    advantage, trace = torch.empty_like(reward), 0
    for time in reversed(range(len(reward))):
        discount = GAMMA * (1.0 - terminated[time].float())
        error = reward[time] + discount * values[time + 1] - values[time]
        advantage[time] = trace = error + discount * GAE_LAMBDA * trace
    return advantage, advantage + values[:-1]
