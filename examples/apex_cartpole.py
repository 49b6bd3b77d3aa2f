"""Ape-X on CartPole: actors in their own processes, a prioritized replay service on Ray, and one learner.

Score: the greedy policy averages 195 or more over 20 fresh episodes, whose seed neither trains the agent
nor decides when to stop. Processes interleave freely, so one seed does not give one result.

This starts a local Ray, or joins the cluster that RAY_ADDRESS names. Ray listens on the network:
`scripts/loopback-only python examples/apex_cartpole.py` keeps it to this machine.
"""

import argparse
import copy
import sys
from pathlib import Path

import gymnasium
import numpy as np
import ray
import torch
from matplotlib.figure import Figure
from torch import nn
from tqdm import tqdm

import replaybank as rb
from replaybank.distributed import RateLimiter, ReplayService
from replaybank.integrations.gymnasium import Stepper

ENV = "CartPole-v1"
OBS_SCALE = np.float32([1, 1, 10, 1])  # The angle's range is a tenth of the others'.
EPSILONS = (0.5, 0.15, 0.03)  # One actor for each.
NUM_ENVS = 8  # Of each actor.
MAX_UPDATES = 20_000
BATCH_SIZE = 128
GAMMA = 0.99
N_STEP = 10
LIMITER = RateLimiter(min_size=1_000, samples_per_insert=8, tolerance=16 * BATCH_SIZE)
PUBLISH_EVERY = 25  # In updates for the learner, and in steps for an actor.
TARGET_EVERY = 50
VALIDATE_EVERY = 50
STOP_AT = 450  # Far above the goal, so that a lucky validation cannot end training too soon.
GOAL = 195

Weights = list[np.ndarray]


class QNetwork(nn.Sequential):
    def __init__(self) -> None:
        super().__init__(nn.Linear(4, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 2))

    def forward(self, obs: np.ndarray) -> torch.Tensor:
        return super().forward(torch.as_tensor(obs * OBS_SCALE))

    def export(self) -> Weights:
        return [parameter.detach().numpy().copy() for parameter in self.parameters()]


def q_values(weights: Weights, obs: np.ndarray) -> np.ndarray:
    """The same network in NumPy, so that actors start without loading PyTorch."""
    x = obs * OBS_SCALE
    for matrix, bias in zip(weights[:-2:2], weights[1:-2:2], strict=True):
        x = np.maximum(x @ matrix.T + bias, 0)
    return x @ weights[-2].T + weights[-1]


@ray.remote(num_cpus=0)
class Board:
    """Holds the learner's latest weights."""

    def __init__(self, weights: Weights) -> None:
        self.weights = weights

    def post(self, weights: Weights) -> None:
        self.weights = weights

    def read(self) -> Weights:
        return self.weights


@ray.remote(num_cpus=0)  # The limiter keeps them waiting most of the time.
class Actor:
    def run(self, writer: ReplayService, board: Board, epsilon: float, seed: int) -> None:
        rng = np.random.default_rng(seed)
        with writer, Stepper(gymnasium.make_vec(ENV, NUM_ENVS)) as env:
            env.reset(seed=seed)
            # Enough for one actor to feed the whole run. The learner stops it sooner.
            for t in range(int(2 * MAX_UPDATES * BATCH_SIZE / LIMITER.samples_per_insert / NUM_ENVS)):
                if t % PUBLISH_EVERY == 0:
                    weights = ray.get(board.read.remote())
                q = q_values(weights, env.obs)
                action = np.where(rng.random(NUM_ENVS) < epsilon, rng.integers(2, size=NUM_ENVS), q.argmax(1))
                step, mask = env.step(action)
                # A new step enters with the actor's own TD error, not with the largest priority so far.
                target = step.reward + GAMMA * ~step.terminated * q_values(weights, step.next_obs).max(1)
                writer.add(step, mask, priority=np.abs(target - q[np.arange(NUM_ENVS), action]))


def evaluate(weights: Weights, seed: int, episodes: int = 20) -> float:
    """Average the return of each env's first episode under the greedy policy."""
    totals, over = np.zeros(episodes), np.zeros(episodes, bool)
    with Stepper(gymnasium.make_vec(ENV, episodes)) as env:
        env.reset(seed=seed)
        while not over.all():
            step, _ = env.step(q_values(weights, env.obs).argmax(1))
            totals += np.where(over, 0, step.reward)
            over |= step.terminated | step.truncated
    return totals.mean()


def td_errors(q: QNetwork, target_q: QNetwork, batch: rb.Transitions) -> torch.Tensor:
    """Double DQN's errors, for n-step sums that the shards have made."""
    rows = torch.arange(BATCH_SIZE)
    with torch.no_grad():
        next_value = target_q(batch.next_obs)[rows, q(batch.next_obs).argmax(1)]
    target = torch.as_tensor(batch.reward) + torch.as_tensor(batch.discount) * next_value
    return target - q(batch.obs)[rows, torch.as_tensor(batch.action)]


def learn(
    q: QNetwork, replay: ReplayService, board: Board, runs: list[ray.ObjectRef], updates: int, seed: int
) -> list[tuple[int, float]]:
    """Train `q`, and return its validation return against updates."""
    target_q = copy.deepcopy(q)
    optimizer = torch.optim.Adam(q.parameters(), lr=2e-3, fused=True)
    curve = [(0, evaluate(q.export(), seed))]
    with tqdm(total=updates, desc="Ape-X") as bar:
        for update in range(1, updates + 1):
            batch = replay.sample(BATCH_SIZE, gamma=GAMMA, n_step=N_STEP)
            errors = td_errors(q, target_q, batch)
            optimizer.zero_grad()
            (torch.as_tensor(batch.weight) * errors**2).mean().backward()
            optimizer.step()
            replay.update_priorities(batch.ids, errors.abs())

            bar.update()
            if update % PUBLISH_EVERY == 0:
                board.post.remote(q.export())
            if update % TARGET_EVERY == 0:
                target_q.load_state_dict(q.state_dict())
            if update % VALIDATE_EVERY == 0:
                ray.get(ray.wait(runs, timeout=0)[0])  # Raises an actor's error here.
                curve.append((update, evaluate(q.export(), seed)))
                bar.set_postfix(validation=f"{curve[-1][1]:.0f}", stored=len(replay))
                if curve[-1][1] >= STOP_AT:
                    bar.total = update
                    break
    return curve


def train(updates: int, seed: int, validation_seed: int) -> tuple[Weights, list[tuple[int, float]]]:
    torch.manual_seed(seed)
    q, obs = QNetwork(), np.zeros(4, np.float32)
    with ReplayService(
        rb.ReplayBuffer,
        100_000,
        NUM_ENVS,
        example=rb.Step(obs, 0, 0.0, obs, False),
        writers=len(EPSILONS),
        sampler=rb.Prioritized(),
        limiter=LIMITER,
        timeout=300,
        seed=seed,
    ) as replay:
        board, actors = Board.remote(q.export()), [Actor.remote() for _ in EPSILONS]
        runs = [
            actor.run.remote(replay.writer(number), board, EPSILONS[number], seed + NUM_ENVS * number)
            for number, actor in enumerate(actors)
        ]
        try:
            curve = learn(q, replay, board, runs, updates, validation_seed)
        finally:
            for actor in actors:
                ray.kill(actor)
    return q.export(), curve


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--out", type=Path, default=Path("out"), help="the folder for the plot")
    parser.add_argument("--brief", action="store_true", help="run a few updates, and do not judge the score")
    args = parser.parse_args()
    torch.set_num_threads(1)  # More threads only slow a network this small.

    seed, validation_seed, test_seed = np.random.SeedSequence(args.seed).generate_state(3).tolist()
    try:
        weights, curve = train(100 if args.brief else MAX_UPDATES, seed, validation_seed)
    finally:
        ray.shutdown()
    score = evaluate(weights, test_seed)

    figure, path = Figure(figsize=(7, 4), layout="constrained"), args.out / "apex_cartpole.png"
    axes = figure.subplots(subplot_kw={"title": "Ape-X on CartPole", "xlabel": "updates", "ylim": (0, 520)})
    axes.plot(*zip(*curve, strict=True), marker=".", label="mean return, 20 validation episodes")
    axes.axhline(GOAL, color="gray", linestyle="--", label="goal")
    axes.legend()
    args.out.mkdir(parents=True, exist_ok=True)
    figure.savefig(path)
    print(f"Mean return over 20 fresh episodes: {score:.1f} (goal {GOAL}). Plot: {path}")
    if not args.brief and score < GOAL:
        sys.exit("The goal was missed.")


if __name__ == "__main__":
    main()
