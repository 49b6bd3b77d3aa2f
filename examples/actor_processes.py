"""Actors in their own processes and one learner, around a prioritized buffer in shared memory: DQN on CartPole.

Every process holds the same buffer. Each actor writes to envs of its own with `env=`, so no episode mixes two
actors' steps. The network's weights are in shared memory too. It needs Linux.

Score: the greedy policy averages 195 or more over 20 fresh episodes, whose seed neither trains the agent
nor decides when to stop. Processes interleave freely, so one seed does not give one result.
"""

import argparse
import copy
import sys
import time
from pathlib import Path

import gymnasium
import numpy as np
import torch
from matplotlib.figure import Figure
from torch import multiprocessing, nn
from tqdm import tqdm

import replaybank as rb
from replaybank.integrations.gymnasium import Stepper

ENV = "CartPole-v1"
OBS_SCALE = torch.tensor([2.0, 1.0, 10.0, 1.0])  # Small offsets in position and angle decide an episode.
EPSILONS = (0.4, 0.05)  # One actor for each.
NUM_ENVS = 16  # Of each actor.
MAX_UPDATES = 20_000
BATCH_SIZE = 128
GAMMA = 0.99
N_STEP = 10
MIN_SIZE = 1_000
STEPS_PER_UPDATE = 32
LEAD = 1_000  # How many steps the actors may be ahead of that ratio.
TARGET_EVERY = 50
VALIDATE_EVERY = 50
STOP_AT = 450  # Far above the goal, so that a lucky validation cannot end training too soon.
GOAL = 195


class QNetwork(nn.Sequential):
    def __init__(self) -> None:
        super().__init__(nn.Linear(4, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 2))

    def forward(self, obs: np.ndarray) -> torch.Tensor:
        return super().forward(torch.as_tensor(obs) * OBS_SCALE)


def steps_for(updates: int) -> int:
    return MIN_SIZE + STEPS_PER_UPDATE * updates


@torch.no_grad()
def act(number: int, buffer: rb.ReplayBuffer, q: QNetwork, updates: torch.Tensor, seed: int) -> None:
    """An actor's process. It reads `q` and `updates` while the learner changes them, which does no harm."""
    torch.set_num_threads(1)
    rng, own_envs = np.random.default_rng(seed), NUM_ENVS * number + np.arange(NUM_ENVS)
    env = Stepper(gymnasium.make_vec(ENV, NUM_ENVS))
    env.reset(seed=seed)
    while multiprocessing.parent_process().is_alive():
        if buffer.num_added > steps_for(int(updates)) + LEAD:
            time.sleep(0.005)
            continue
        values = q(env.obs).numpy()
        explore = rng.random(NUM_ENVS) < EPSILONS[number]
        step, mask = env.step(np.where(explore, rng.integers(2, size=NUM_ENVS), values.argmax(1)))
        # A new step enters with the actor's own TD error, not with the largest priority so far.
        target = step.reward + GAMMA * ~step.terminated * q(step.next_obs).numpy().max(1)
        buffer.add(step, mask, env=own_envs, priority=np.abs(target - values[range(NUM_ENVS), step.action]))


@torch.no_grad()
def evaluate(q: QNetwork, seed: int, episodes: int = 20) -> float:
    """Average the return of each env's first episode under the greedy policy."""
    returns, playing = np.zeros(episodes), np.ones(episodes, bool)
    with Stepper(gymnasium.make_vec(ENV, episodes)) as env:
        env.reset(seed=seed)
        while playing.any():
            step, _ = env.step(q(env.obs).argmax(1))
            returns += step.reward * playing
            playing &= ~(step.terminated | step.truncated)
    return returns.mean()


def td_errors(q: QNetwork, target_q: QNetwork, batch: rb.Transitions) -> torch.Tensor:
    """Double DQN's errors, for n-step sums."""
    rows = torch.arange(BATCH_SIZE)
    with torch.no_grad():
        next_value = target_q(batch.next_obs)[rows, q(batch.next_obs).argmax(1)]
    target = torch.as_tensor(batch.reward) + torch.as_tensor(batch.discount) * next_value
    return target - q(batch.obs)[rows, torch.as_tensor(batch.action)]


def train(max_updates: int, seed: int, validation_seed: int) -> tuple[QNetwork, list[tuple[int, float]]]:
    """Return the Q-network, and its validation return against updates."""
    torch.manual_seed(seed)
    q, updates = QNetwork().share_memory(), torch.zeros((), dtype=torch.int64).share_memory_()
    target_q = copy.deepcopy(q)
    optimizer = torch.optim.Adam(q.parameters(), lr=2e-3, fused=True)

    # Shared memory is laid out before any process writes to it, so the buffer needs an example of a step.
    with Stepper(gymnasium.make(ENV)) as env:
        example = env.example()
    buffer = rb.ReplayBuffer(
        100_000, NUM_ENVS * len(EPSILONS), example=example, sampler=rb.Prioritized(), shared=True, seed=seed
    )
    spawn = multiprocessing.get_context("spawn")
    actors = [
        spawn.Process(target=act, args=(number, buffer, q, updates, seed + NUM_ENVS * number), daemon=True)
        for number in range(len(EPSILONS))
    ]
    for actor in actors:
        actor.start()

    curve = [(0, evaluate(q, validation_seed))]
    with tqdm(total=max_updates, desc="DQN with actors") as bar:
        for update in range(1, max_updates + 1):
            while buffer.num_added < steps_for(int(updates)):
                time.sleep(0.001)
                if not all(actor.is_alive() for actor in actors):
                    sys.exit("An actor has stopped.")
            batch = buffer.sample(BATCH_SIZE, gamma=GAMMA, n_step=N_STEP)
            errors = td_errors(q, target_q, batch)
            optimizer.zero_grad()
            (torch.as_tensor(batch.weight) * errors**2).mean().backward()
            optimizer.step()
            # If an actor has overwritten one of these steps meanwhile, its new priority is dropped.
            buffer.update_priorities(batch.ids, errors.abs())

            updates += 1
            bar.update()
            if update % TARGET_EVERY == 0:
                target_q.load_state_dict(q.state_dict())
            if update % VALIDATE_EVERY == 0:
                curve.append((update, evaluate(q, validation_seed)))
                bar.set_postfix(validation=f"{curve[-1][1]:.0f}", stored=len(buffer))
                if curve[-1][1] >= STOP_AT:
                    bar.total = update
                    break
    for actor in actors:
        actor.kill()  # The buffer stays whole, even if this strikes in the middle of a write.
        actor.join()
    return q, curve


def plot(curve: list[tuple[int, float]], path: Path) -> None:
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    axes.plot(*zip(*curve, strict=True), marker=".", label="greedy policy, 20 validation episodes")
    axes.axhline(GOAL, color="gray", linestyle="--", label="goal")
    axes.set(title=f"DQN with {len(EPSILONS)} actors", xlabel="updates", ylabel="mean return", ylim=(0, 520))
    axes.legend()
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--out", type=Path, default=Path("out"), help="the folder for the plot")
    parser.add_argument("--brief", action="store_true", help="run a few updates, and do not judge the score")
    args = parser.parse_args()
    torch.set_num_threads(1)  # More threads only slow a network this small.

    seed, validation_seed, test_seed = np.random.SeedSequence(args.seed).generate_state(3).tolist()
    q, curve = train(100 if args.brief else MAX_UPDATES, seed, validation_seed)
    score = evaluate(q, test_seed)

    path = args.out / "actor_processes.png"
    plot(curve, path)
    print(f"Mean return over 20 fresh episodes: {score:.1f} (goal {GOAL}). Plot: {path}")
    if not args.brief and score < GOAL:
        sys.exit("The goal was missed.")


if __name__ == "__main__":
    main()
