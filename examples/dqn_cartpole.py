"""Double DQN with n-step returns on CartPole: a Gymnasium vector env, the host buffer and PyTorch.

Score: the greedy policy averages 195 or more over 20 fresh episodes, whose seed neither trains the agent
nor decides when to stop.
"""

import argparse
import copy
import sys
from pathlib import Path

import gymnasium
import numpy as np
import torch
from matplotlib.figure import Figure
from torch import nn
from tqdm import tqdm

import replaybank as rb
from replaybank.integrations.gymnasium import Stepper

ENV = "CartPole-v1"
OBS_SCALE = torch.tensor([2.0, 1.0, 10.0, 1.0])  # Small offsets in position and angle decide an episode.
NUM_ENVS = 64
MAX_STEPS = 20_000  # Each is one step of every env, and one update.
BATCH_SIZE = 128
GAMMA = 0.99
N_STEP = 10
EXPLORE_STEPS = 1_000
TARGET_EVERY = 50
VALIDATE_EVERY = 50
STOP_AT = 450  # Far above the goal, so that a lucky validation cannot end training too soon.
GOAL = 195


class QNetwork(nn.Sequential):
    def __init__(self) -> None:
        super().__init__(nn.Linear(4, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 2))

    def forward(self, obs: torch.Tensor) -> torch.Tensor:
        return super().forward(obs * OBS_SCALE)


@torch.no_grad()
def greedy(q: nn.Module, obs: np.ndarray) -> np.ndarray:
    return q(torch.as_tensor(obs)).argmax(-1).numpy()


def evaluate(q: nn.Module, seed: int, episodes: int = 20) -> float:
    """Average the return of each env's first episode under the greedy policy."""
    returns, playing = np.zeros(episodes), np.ones(episodes, bool)
    with Stepper(gymnasium.make_vec(ENV, episodes)) as env:
        env.reset(seed=seed)
        while playing.any():
            step, _ = env.step(greedy(q, env.obs))
            returns += step.reward * playing
            playing &= ~(step.terminated | step.truncated)
    return returns.mean()


def td_loss(q: nn.Module, target_q: nn.Module, batch: rb.Transitions) -> torch.Tensor:
    obs, action, reward, next_obs, discount = map(
        torch.as_tensor, (batch.obs, batch.action, batch.reward, batch.next_obs, batch.discount)
    )
    with torch.no_grad():
        next_value = target_q(next_obs).gather(1, q(next_obs).argmax(1, keepdim=True))[:, 0]
    # `discount` is 0 after a fall but not at the time limit, and allows for sums shorter than N_STEP.
    target = reward + discount * next_value
    return nn.functional.mse_loss(q(obs).gather(1, action[:, None])[:, 0], target)


def train(steps: int, seed: int, validation_seed: int) -> tuple[nn.Module, list[tuple[int, float]]]:
    """Return the Q-network, and its validation return against env steps."""
    torch.manual_seed(seed)
    rng = np.random.default_rng(seed)
    q = QNetwork()
    target_q = copy.deepcopy(q)
    optimizer = torch.optim.Adam(q.parameters(), lr=2e-3, fused=True)

    env = Stepper(gymnasium.make_vec(ENV, NUM_ENVS))
    env.reset(seed=int(rng.integers(2**31)))
    buffer = rb.ReplayBuffer(100_000, NUM_ENVS, min_size=2_000, seed=int(rng.integers(2**31)))

    curve = [(0, evaluate(q, validation_seed))]
    with env, tqdm(total=steps, desc="DQN") as bar:
        for t in range(1, steps + 1):
            explore = rng.random(NUM_ENVS) < max(0.05, 1 - t / EXPLORE_STEPS)
            step, mask = env.step(np.where(explore, rng.integers(2, size=NUM_ENVS), greedy(q, env.obs)))
            buffer.add(step, mask)

            if buffer.can_sample():
                batch = buffer.sample(BATCH_SIZE, gamma=GAMMA, n_step=N_STEP)
                optimizer.zero_grad()
                td_loss(q, target_q, batch).backward()
                optimizer.step()
            if t % TARGET_EVERY == 0:
                target_q.load_state_dict(q.state_dict())

            bar.update()
            if t % VALIDATE_EVERY == 0:
                validation = evaluate(q, validation_seed)
                curve.append((t * NUM_ENVS, validation))
                bar.set_postfix(validation=f"{validation:.0f}")
                if validation >= STOP_AT:
                    bar.total = t
                    break
    return q, curve


def plot(curve: list[tuple[int, float]], path: Path) -> None:
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    axes.plot(*zip(*curve, strict=True), marker=".", label="greedy policy, 20 validation episodes")
    axes.axhline(GOAL, color="gray", linestyle="--", label="goal")
    axes.set(title="DQN on CartPole", xlabel="env steps", ylabel="mean return", ylim=(0, 520))
    axes.legend()
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--out", type=Path, default=Path("out"), help="the folder for the plot")
    parser.add_argument("--brief", action="store_true", help="run a few steps, and do not judge the score")
    args = parser.parse_args()
    torch.set_num_threads(1)  # More threads only slow a network this small.

    seed, validation_seed, test_seed = np.random.SeedSequence(args.seed).generate_state(3).tolist()
    q, curve = train(100 if args.brief else MAX_STEPS, seed, validation_seed)
    score = evaluate(q, test_seed)

    path = args.out / "dqn_cartpole.png"
    plot(curve, path)
    print(f"Mean return over 20 fresh episodes: {score:.1f} (goal {GOAL}). Plot: {path}")
    if not args.brief and score < GOAL:
        sys.exit("The goal was missed.")


if __name__ == "__main__":
    main()
