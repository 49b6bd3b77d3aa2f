"""One iteration of PPO's data handling on PyTorch: collect 24 steps of 4,096 envs, finish, and deal five epochs.

The steps are a legged robot's, with the log-probability, mean and standard deviation that rsl_rl's PPO stores.
"""

import importlib.util
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

from benchmarks import data
from benchmarks.harness import Absent, Contender, Figure, Row, Run
from benchmarks.rows.torch import SIMULATOR_ENVS

if TYPE_CHECKING:
    from benchmarks.libraries.torch_loop import Learner

LENGTH, EPOCHS, BATCHES = 24, 5, 4


def _tape(run: Run) -> Any:
    from benchmarks.libraries import torch_loop

    tape = data.simulator_tape(run.size(SIMULATOR_ENVS, 256))
    extras = {"log_prob": -tape.reward, "mean": tape.action / 2, "std": tape.action / 4}
    return torch_loop.tensors(tape._replace(extras=extras), run)


def _makers(tape: Any) -> list["Callable[[], Learner] | Absent"]:
    from benchmarks.libraries import ours_torch

    ours = partial(ours_torch.rollouts, tape, LENGTH, EPOCHS, BATCHES, episode_length=LENGTH)
    if importlib.util.find_spec("rsl_rl") is None:
        return [ours, Absent("rsl_rl", "not installed")]
    from benchmarks.libraries import rsl_rl

    return [ours, partial(rsl_rl.rollouts, tape, LENGTH, EPOCHS, BATCHES)]


def _iterate(learner: "Learner") -> Any:
    """Return the last minibatch. As in a `for` loop, each is alive while the next is made."""
    return deque(learner.learn(), maxlen=1)[0]


def speed(run: Run) -> list[Contender | Absent]:
    from benchmarks.libraries import torch_loop

    tape = _tape(run)
    step, size = data.example(tape), LENGTH * data.num_envs(tape) // BATCHES
    like = {**step.obs, "action": step.action, "advantage": step.reward}

    def contender(learner: "Learner") -> Contender:
        call = partial(_iterate, learner)
        if learner.role == "ours":
            torch_loop.warm_up(call, run, repeats=EPOCHS * BATCHES, small=False)
        return torch_loop.timed(
            learner.name,
            call,
            learner.role,
            lambda got: torch_loop.expect(learner.fields(got), like, size),
            run,
        )

    contenders = [each if isinstance(each, Absent) else contender(each()) for each in _makers(tape)]
    torch_loop.keep_heap(run)
    return contenders


def memory(run: Run) -> list[Figure | Absent]:
    from benchmarks.libraries import ours_torch, torch_loop

    def figure(make: "Callable[[], Learner]", shown_as: str | None = None) -> Figure:
        learner = make()
        _iterate(learner)  # The first iteration allocates the storage.
        peak = learner.nbytes() + torch_loop.peak_bytes(partial(_iterate, learner), run)
        return Figure(shown_as or learner.name, [peak], "shown" if shown_as else learner.role)

    tape = _tape(run)
    ours = partial(ours_torch.rollouts, tape, LENGTH, EPOCHS, BATCHES, episode_length=1)
    return [
        *(each if isinstance(each, Absent) else figure(each) for each in _makers(tape)),
        figure(ours, "replaybank, without episode_length"),
        figure(partial(ours, copy=True), "replaybank, with every default"),
    ]


ROWS = [
    Row("PyTorch: rollout of 4,096 x 24, five epochs", speed, speedup=1, framework="torch"),
    Row("PyTorch: rollout of 4,096 x 24, peak memory", memory, speedup=1 / 1.25, unit="B", framework="torch"),
]
