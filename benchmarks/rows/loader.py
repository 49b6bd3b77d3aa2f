"""`ReplayDataset` in a `DataLoader`, against a `TensorDataset` that is given whole batches of ready-made indices."""

import itertools
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any

import replaybank as rb
from benchmarks import data
from benchmarks.data import BATCH, GAMMA, TENTH
from benchmarks.harness import Contender, Role, Row, Run

BATCHES = 32
"""Each call takes this many, so that the few which a worker has drawn ahead hardly count."""


def load(run: Run, workers: int) -> list[Contender]:
    import torch
    from torch.utils.data import DataLoader, TensorDataset

    from replaybank.integrations.torch import ReplayDataset

    steps = data.episodes(run.size(TENTH))
    buffer = rb.ReplayBuffer(len(steps.reward))
    buffer.extend(steps)
    ours = DataLoader(ReplayDataset(buffer, BATCH, seed=0, gamma=GAMMA), None, num_workers=workers)
    columns = data.columns(steps)
    tensors = TensorDataset(*map(torch.from_numpy, columns.values()))
    indices = itertools.cycle([torch.randint(len(tensors), (BATCH,)) for _ in range(4096)])
    theirs = DataLoader(tensors, None, sampler=indices, num_workers=workers)

    def contender(name: str, loader: DataLoader, named: Callable[[Any], Any], role: Role) -> Contender:
        batches = iter(loader)
        return Contender(
            name,
            lambda: deque(itertools.islice(batches, BATCHES), maxlen=1)[0],
            role,
            check=lambda batch: data.expect_transitions(named(batch), steps, BATCH),
            repeats=BATCHES,
        )

    return [
        contender("replaybank", ours, data.columns, "ours"),
        contender("TensorDataset", theirs, lambda batch: dict(zip(columns, batch, strict=True)), "peer"),
    ]


ROWS = [
    Row("Through a DataLoader: 256 transitions", partial(load, workers=0), group="extra", speedup=1),
    Row("Through a DataLoader's worker: 256 transitions", partial(load, workers=1), group="extra", speedup=1),
]
