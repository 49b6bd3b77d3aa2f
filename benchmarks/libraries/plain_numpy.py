"""The buffer that people write for themselves, and the floor under any sampler."""

import numpy as np

from benchmarks import data
from benchmarks.harness import Contender
from replaybank import Step

NAME = "NumPy take"


class TakeBuffer:
    """One array per field, full from the start. It checks nothing and knows nothing of episodes."""

    def __init__(self, steps: Step) -> None:
        self.arrays = {name: column.copy() for name, column in data.columns(data.flat(steps)).items()}
        self.size, self.envs = steps.reward.size, data.num_envs(steps)
        self.position = 0
        self.rng = np.random.default_rng(0)

    def add(self, fields: dict[str, np.ndarray]) -> None:
        where = slice(self.position, self.position + self.envs) if self.envs else self.position
        for name, array in self.arrays.items():
            array[where] = fields[name]
        self.position = (self.position + (self.envs or 1)) % self.size

    def sample(self, batch: int) -> dict[str, np.ndarray]:
        index = self.rng.integers(self.size, size=batch)
        return {name: array.take(index, axis=0) for name, array in self.arrays.items()}


def sample(steps: Step, batch: int) -> Contender:
    buffer = TakeBuffer(steps)
    return Contender(
        NAME,
        lambda: buffer.sample(batch),
        "shown",
        check=lambda got: data.expect_transitions(got, steps, batch),
    )


def add(steps: Step, tape: Step) -> Contender:
    buffer, fields = TakeBuffer(steps), data.looped(map(data.columns, data.one_by_one(tape)))
    return Contender(NAME, lambda: buffer.add(fields()), "shown")


def floor(item_bytes: int, batch: int, stored_bytes: int) -> Contender:
    """Copy a batch's bytes in one piece, from a random place in as much memory as the buffer needs."""
    size = item_bytes * batch
    memory, out = np.ones(stored_bytes + size, np.uint8), np.empty(size, np.uint8)
    starts = np.random.default_rng(0).integers(stored_bytes, size=2**14)
    piece = data.looped(memory[start : start + size] for start in starts)
    return Contender("bare copy", lambda: np.copyto(out, piece()), "floor")


def transition_floor(steps: Step, batch: int) -> Contender:
    item_bytes = data.nbytes(data.columns(data.example(steps)))
    return floor(item_bytes, batch, item_bytes * steps.reward.size)
