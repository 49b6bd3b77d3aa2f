"""Stable-Baselines3's DQN on CartPole and SAC on Pendulum, with its own buffer and with replaybank's.

The runs differ only in `buffer_arguments`. A run's score is the mean return, over 20 fresh episodes, of the
policy that did best in validation. Averaged over three seeds, replaybank must reach 195 on CartPole and -300
on Pendulum, and must not fall behind SB3's buffer by more than 150 and 100.
"""

import argparse
import copy
import sys
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from matplotlib.figure import Figure
from stable_baselines3 import DQN, SAC
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from tqdm import tqdm

from replaybank.integrations.sb3 import ReplayBuffer

BUFFERS = ("SB3", "replaybank")
SEEDS = 3
NUM_ENVS = 8
VALIDATIONS = 10


class Task(NamedTuple):
    algorithm: type[BaseAlgorithm]
    env: str
    steps: int
    n_steps: int
    gamma: float
    goal: float
    margin: float
    options: dict[str, Any]


TASKS = [
    Task(
        DQN,
        "CartPole-v1",
        steps=32_000,
        n_steps=10,
        gamma=0.99,
        goal=195,
        margin=150,
        options={
            "learning_rate": 3e-3,
            "train_freq": 1,
            "target_update_interval": 320,
            "exploration_fraction": 0.2,
        },
    ),
    Task(
        SAC,
        "Pendulum-v1",
        steps=12_000,
        n_steps=1,
        gamma=0.95,
        goal=-300,
        margin=100,
        options={"learning_rate": 5e-3, "tau": 0.05, "ent_coef": 0.1},
    ),
]


def buffer_arguments(task: Task, buffer: str) -> dict[str, Any]:
    if buffer == "SB3":
        return {"n_steps": task.n_steps}
    # On the model, `n_steps` works too, but SB3 then warns that a custom buffer ignores it.
    return {"replay_buffer_class": ReplayBuffer, "replay_buffer_kwargs": {"n_steps": task.n_steps}}


def evaluate(model: BaseAlgorithm, task: Task, seed: int, episodes: int) -> float:
    return evaluate_policy(model, make_vec_env(task.env, episodes, seed=seed), episodes)[0]


class Validation(BaseCallback):
    """Records the learning curve, keeps the best policy and moves the progress bar."""

    def __init__(self, task: Task, seed: int, every: int, bar: tqdm) -> None:
        super().__init__()
        self.task, self.seed, self.every, self.bar = task, seed, every, bar
        self.curve: list[float] = []

    def _on_step(self) -> bool:
        self.bar.update(NUM_ENVS)
        if self.num_timesteps % self.every == 0:
            self.curve.append(evaluate(self.model, self.task, self.seed, episodes=5))
            if self.curve[-1] == max(self.curve):
                self.best = copy.deepcopy(self.model.policy.state_dict())
        return True


def train(task: Task, buffer: str, seed: int, every: int, bar: tqdm) -> tuple[list[float], float]:
    """Return the validation curve and the score."""
    seed, validation_seed, test_seed = np.random.default_rng(seed).integers(2**30, size=3).tolist()
    model = task.algorithm(
        "MlpPolicy",
        make_vec_env(task.env, NUM_ENVS),
        gamma=task.gamma,
        buffer_size=task.steps,
        batch_size=128,
        policy_kwargs={"net_arch": [64, 64], "optimizer_kwargs": {"fused": True}},
        seed=seed,
        device="cpu",
        **task.options,
        **buffer_arguments(task, buffer),
    )
    validation = Validation(task, validation_seed, every, bar)
    model.learn(task.steps, validation)
    model.policy.load_state_dict(validation.best)
    return validation.curve, evaluate(model, task, test_seed, episodes=20)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0, help="the first of the three seeds")
    parser.add_argument("--out", type=Path, default=Path("out"), help="the folder for the plot")
    parser.add_argument("--brief", action="store_true", help="run a few steps, and do not judge the scores")
    args = parser.parse_args()
    torch.set_num_threads(1)

    tasks = [task._replace(steps=160) for task in TASKS] if args.brief else TASKS
    seeds = range(args.seed, args.seed + (1 if args.brief else SEEDS))
    figure, failures = Figure(figsize=(11, 4), layout="constrained"), []
    with tqdm(total=sum(task.steps for task in tasks) * len(BUFFERS) * len(seeds), unit="step") as bar:
        for task, axes in zip(tasks, figure.subplots(1, len(tasks)), strict=True):
            title, means = f"{task.algorithm.__name__} on {task.env}", {}
            every = task.steps // (2 if args.brief else VALIDATIONS)
            for name in BUFFERS:
                bar.set_description(f"{title}, {name}")
                runs = [train(task, name, seed, every, bar) for seed in seeds]
                curves, scores = map(np.array, zip(*runs, strict=True))
                means[name] = scores.mean()
                bar.write(
                    f"{title}, {name}: {scores.mean():.0f} {scores.round().tolist()} (goal {task.goal})"
                )
                steps = np.arange(every, task.steps + 1, every)
                axes.plot(steps, curves.mean(0), label=f"{name}: mean and range over seeds")
                axes.fill_between(steps, curves.min(0), curves.max(0), alpha=0.2)
            axes.set(title=title, xlabel="env steps", ylabel="validation return")
            axes.legend()
            if means["replaybank"] < task.goal:
                failures.append(f"{title}: the goal was missed.")
            if means["replaybank"] < means["SB3"] - task.margin:
                failures.append(f"{title}: clearly worse than with SB3's buffer.")

    path = args.out / "sb3_drop_in.png"
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path)
    print(f"Plot: {path}")
    if failures and not args.brief:
        sys.exit("\n".join(failures))


if __name__ == "__main__":
    main()
