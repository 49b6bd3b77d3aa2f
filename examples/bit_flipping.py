"""Bit flipping (Andrychowicz et al. 2017): DQN fails without hindsight goals, and succeeds with them.

An action flips one of 20 bits, and every step costs 1 until all of them match a random goal. Chance almost
never gets there. The two agents differ only in the `hindsight` argument of `sample`.

Score: of 500 fresh goals, the agent with hindsight reaches 90% or more, and the one without under 10%.
"""

import argparse
import copy
import sys
from pathlib import Path

import numpy as np
import torch
from matplotlib.figure import Figure
from torch import nn
from tqdm import tqdm

import replaybank as rb

BITS = 20
NUM_ENVS = 16
MAX_STEPS = 8_000  # Each is one step of every env, and one update.
BATCH_SIZE = 256
GAMMA = 0.9
EPSILON = 0.1
TARGET_EVERY = 40
VALIDATE_EVERY = 100
STOP_AT = 0.98
GOAL = 0.9
FAILURE = 0.1


def reached(achieved: np.ndarray, desired: np.ndarray) -> np.ndarray:
    return (achieved == desired).all(-1)


def reward(achieved: np.ndarray, desired: np.ndarray) -> np.ndarray:
    return reached(achieved, desired) - np.float32(1)


# The env ends on success, so a new goal changes where an episode terminates as well as its rewards.
HINDSIGHT = rb.Hindsight(reward, strategy="future", ratio=0.8, terminated_fn=reached)


class BitFlipping:
    """A batch of envs that reset themselves. An episode is cut off after BITS steps."""

    def __init__(self, count: int, seed: int) -> None:
        self.rng = np.random.default_rng(seed)
        self.bits, self.goal = self.rng.random((2, count, BITS)) < 0.5
        self.time = np.zeros(count, int)

    @property
    def obs(self) -> dict[str, np.ndarray]:
        return {"achieved_goal": self.bits, "desired_goal": self.goal}

    def step(self, action: np.ndarray) -> rb.Step:
        obs = self.obs
        self.bits = self.bits ^ (np.arange(BITS) == action[:, None])
        self.time += 1
        success, timeout = reached(self.bits, self.goal), self.time >= BITS
        step = rb.Step(obs, action, reward(self.bits, self.goal), self.obs, success, timeout)

        done = success | timeout
        fresh = self.rng.random((2, len(done), BITS)) < 0.5
        self.bits, self.goal = np.where(done[:, None], fresh, (self.bits, self.goal))
        self.time[done] = 0
        return step


class QNetwork(nn.Module):
    """One hidden layer and a dueling head."""

    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(2 * BITS, 256), nn.ReLU(), nn.Linear(256, 1 + BITS))

    def forward(self, obs: dict[str, np.ndarray]) -> torch.Tensor:
        bits = torch.as_tensor(np.concatenate([obs["achieved_goal"], obs["desired_goal"]], axis=1))
        value, advantage = self.layers(2.0 * bits - 1).split([1, BITS], 1)
        return value + advantage - advantage.mean(1, keepdim=True)


@torch.no_grad()
def greedy(q: QNetwork, obs: dict[str, np.ndarray]) -> np.ndarray:
    return q(obs).argmax(1).numpy()


def evaluate(q: QNetwork, seed: int, episodes: int) -> float:
    """Give the share of first episodes in which the greedy policy reaches its goal."""
    env = BitFlipping(episodes, seed)
    return np.any([env.step(greedy(q, env.obs)).terminated for _ in range(BITS)], axis=0).mean()


def td_loss(q: QNetwork, target_q: QNetwork, batch: rb.Transitions) -> torch.Tensor:
    action, rewards, discount = map(torch.as_tensor, (batch.action, batch.reward, batch.discount))
    with torch.no_grad():
        next_value = (
            target_q(batch.next_obs).amax(1).clamp(-1 / (1 - GAMMA), 0)
        )  # No true value lies outside.
    return nn.functional.mse_loss(
        q(batch.obs).gather(1, action[:, None])[:, 0], rewards + discount * next_value
    )


def train(
    hindsight: rb.Hindsight | None, steps: int, seed: int, validation_seed: int
) -> tuple[QNetwork, list]:
    """Return the Q-network, and its validation success against steps."""
    torch.manual_seed(seed)
    rng = np.random.default_rng(seed)
    q = QNetwork()
    target_q = copy.deepcopy(q)
    optimizer = torch.optim.Adam(q.parameters(), lr=3e-3, fused=True)
    env = BitFlipping(NUM_ENVS, int(rng.integers(2**31)))
    buffer = rb.ReplayBuffer(100_000, NUM_ENVS, min_size=1_000, seed=int(rng.integers(2**31)))

    curve = []
    with tqdm(total=steps, desc="hindsight" if hindsight else "plain DQN") as bar:
        for t in range(1, steps + 1):
            explore = rng.random(NUM_ENVS) < EPSILON
            buffer.add(env.step(np.where(explore, rng.integers(BITS, size=NUM_ENVS), greedy(q, env.obs))))

            if buffer.can_sample():
                batch = buffer.sample(BATCH_SIZE, gamma=GAMMA, hindsight=hindsight)
                optimizer.zero_grad()
                td_loss(q, target_q, batch).backward()
                optimizer.step()
            if t % TARGET_EVERY == 0:
                target_q.load_state_dict(q.state_dict())

            bar.update()
            if t % VALIDATE_EVERY == 0:
                validation = evaluate(q, validation_seed, episodes=200)
                curve.append((t, validation))
                bar.set_postfix(success=f"{validation:.0%}")
                if validation >= STOP_AT:
                    bar.total = t
                    break
    return q, curve


def plot(curves: dict[str, list], path: Path) -> None:
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    for label, curve in curves.items():
        steps, success = np.transpose(curve)
        axes.plot(steps * NUM_ENVS, success, marker=".", label=label)
    axes.axhline(GOAL, color="gray", linestyle="--", label="goal")
    axes.set(title=f"Flipping {BITS} bits", xlabel="env steps", ylabel="success rate", ylim=(-0.03, 1.03))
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
    relabelled, curve = train(HINDSIGHT, VALIDATE_EVERY if args.brief else MAX_STEPS, seed, validation_seed)
    steps_taken, _ = curve[-1]
    plain, baseline_curve = train(None, steps_taken, seed, validation_seed)
    score, baseline = evaluate(relabelled, test_seed, episodes=500), evaluate(plain, test_seed, episodes=500)

    path = args.out / "bit_flipping.png"
    plot({"DQN with hindsight": curve, "DQN": baseline_curve}, path)
    print(
        f"Fresh goals reached: {score:.1%} with hindsight (goal {GOAL:.0%}), "
        f"{baseline:.1%} without (expected under {FAILURE:.0%}). Plot: {path}"
    )
    if not args.brief and (score < GOAL or baseline >= FAILURE):
        sys.exit("The goal was missed.")


if __name__ == "__main__":
    main()
