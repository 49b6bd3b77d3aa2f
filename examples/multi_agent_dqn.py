"""Independent Q-learning with one shared network, for agents that end at different times.

The task is PettingZoo's Knights Archers Zombies, with three archers. Each earns 1 for a zombie that it shoots, and
is out when a zombie touches it or it steps off the field, while the others play on. The buffer stores the team's
step once, and stops each agent's n-step sum at that agent's own termination.

Score: the team shoots 8 zombies or more in an episode, over 10 fresh episodes (random actions get about 3).
"""

import argparse
import copy
import sys
from pathlib import Path

import numpy as np
import pettingzoo
import torch
from matplotlib.figure import Figure
from torch import nn
from tqdm import trange

import replaybank as rb
from replaybank.integrations.pettingzoo import Stepper

ARCHERS = 3
ZOMBIES = 6  # At most, at one time.
NUM_ENVS = 8
STEPS = 1_200  # Each is one step of every env, and one update.
BATCH_SIZE = 128
LEARNING_RATE = 1e-2
GAMMA = 0.95
N_STEP = 12  # An arrow takes up to about as many steps to arrive.
EXPLORE_STEPS = 600
TARGET_EVERY = 50
EPISODES = 10
GOAL = 8


def make_env(count: int, seed: int) -> Stepper:
    game = "butterfly/knights_archers_zombies-v11"
    options = {"num_archers": ARCHERS, "num_knights": 0, "max_zombies": ZOMBIES, "spawn_delay": 5}
    env = Stepper(
        [pettingzoo.make("parallel", game, line_death=True, max_cycles=200, **options) for _ in range(count)]
    )
    env.reset(seed=seed)
    return env


def features(obs: np.ndarray) -> torch.Tensor:
    """Describe an archer's `[..., rows, 5]` by its own place, and by the zombie that it most nearly faces."""
    # The first row is the archer's position and heading. The last rows are the zombies', relative to it.
    own, zombies = obs[..., 0, 1:], obs[..., -ZOMBIES:, :]
    heading = own[..., 2:3] + 1j * own[..., 3:4]
    place = (zombies[..., 1] * 16 / 9 + 1j * zombies[..., 2]) * heading.conj()  # The field is 16:9.
    bearing = np.where(zombies[..., 0] > 0, np.angle(place), np.pi)
    faced = np.abs(bearing).argmin(-1, keepdims=True)
    bearing, distance = (np.take_along_axis(x, faced, -1) for x in (bearing, np.abs(place)))
    parts = own, distance, np.tanh(bearing), np.tanh(8 * bearing), np.exp(-100 * bearing**2)
    return torch.as_tensor(np.concatenate(parts, -1), dtype=torch.float32)


class QNetwork(nn.Module):
    """A dueling network: the features of any number of agents in, the values of their 6 actions out."""

    def __init__(self) -> None:
        super().__init__()
        self.net = nn.Sequential(nn.Linear(8, 64), nn.ReLU(), nn.Linear(64, 7))

    def forward(self, seen: torch.Tensor) -> torch.Tensor:
        value, advantage = self.net(seen).split([1, 6], -1)
        return value + advantage - advantage.mean(-1, keepdim=True)


@torch.no_grad()
def greedy(q: QNetwork, obs: np.ndarray) -> np.ndarray:
    return q(features(obs)).argmax(-1).numpy()


def has_ended(step: rb.Step) -> np.ndarray:
    return step.terminated.all(1) | step.truncated


def evaluate(act, seed: int, episodes: int) -> float:
    """Average the team's return in each env's first episode."""
    returns, playing = np.zeros(episodes), np.ones(episodes, bool)
    with make_env(episodes, seed) as env:
        while playing.any():
            step, _ = env.step(act(env.obs))
            returns += step.reward.sum(1) * playing
            playing &= ~has_ended(step)
    return returns.mean()


def loss_on(batch: rb.Transitions, q: QNetwork, target_q: QNetwork) -> torch.Tensor:
    """Double DQN. `reward`, `discount` and `alive` are `[batch, agent]`."""
    reward, discount, alive = map(torch.as_tensor, (batch.reward, batch.discount, batch.extras["alive"]))
    with torch.no_grad():
        after = features(batch.next_obs)
        best = q(after).argmax(-1, keepdim=True)
        # The discount is 0 for an agent that is out by the end of the sum, although its team plays on.
        target = reward + discount * target_q(after).gather(-1, best)[..., 0]
    taken = q(features(batch.obs)).gather(-1, torch.as_tensor(batch.action)[..., None])[..., 0]
    return ((taken - target) ** 2)[alive].mean()  # An agent that did not act has nothing to learn.


def train(steps: int, seed: int) -> tuple[QNetwork, list]:
    """Return the Q-network, and for each episode its last step, its return and how many archers left early."""
    torch.manual_seed(seed)
    rng = np.random.default_rng(seed)
    q = QNetwork()
    target_q = copy.deepcopy(q)
    optimizer = torch.optim.Adam(q.parameters(), lr=LEARNING_RATE, fused=True)
    env = make_env(NUM_ENVS, int(rng.integers(2**31)))
    buffer = rb.ReplayBuffer(STEPS * NUM_ENVS, env.num_envs, min_size=200, seed=int(rng.integers(2**31)))

    returns, episodes = np.zeros(NUM_ENVS), []
    with env:
        for t in trange(1, steps + 1, desc="DQN"):
            explores = rng.random((NUM_ENVS, ARCHERS)) < max(0.1, 1 - t / EXPLORE_STEPS)
            step, mask = env.step(
                np.where(explores, rng.integers(6, size=explores.shape), greedy(q, env.obs))
            )
            buffer.add(step, mask)

            returns += step.reward.sum(1)
            for i in np.flatnonzero(has_ended(step)):
                episodes.append((t * NUM_ENVS, returns[i], (~step.extras["alive"][i]).sum()))
                returns[i] = 0

            if buffer.can_sample():
                optimizer.zero_grad()
                loss_on(buffer.sample(BATCH_SIZE, gamma=GAMMA, n_step=N_STEP), q, target_q).backward()
                optimizer.param_groups[0]["lr"] = LEARNING_RATE * (1 - t / STEPS)
                optimizer.step()
            if t % TARGET_EVERY == 0:
                target_q.load_state_dict(q.state_dict())
    return q, episodes


def plot(episodes: list, path: Path) -> None:
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    steps, returns, left_early = np.reshape(episodes, (-1, 3)).T
    for label, rows in {"some archers left early": left_early > 0, "all stayed": left_early == 0}.items():
        axes.scatter(steps[rows], returns[rows], s=12, label=label)
    axes.axhline(GOAL, color="gray", linestyle="--", label="goal")
    axes.set(title="Three archers", xlabel="env steps", ylabel="zombies shot in a training episode")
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

    seed, test_seed = np.random.SeedSequence(args.seed).generate_state(2).tolist()
    q, episodes = train(40 if args.brief else STEPS, seed)
    score = evaluate(lambda obs: greedy(q, obs), test_seed, 1 if args.brief else EPISODES)

    path = args.out / "multi_agent_dqn.png"
    plot(episodes, path)
    staggered = sum(left_early > 0 for _, _, left_early in episodes)
    print(f"In {staggered} of {len(episodes)} training episodes, an archer was out before its team.")
    print(f"Zombies shot in a fresh episode, on average: {score:.1f} (goal {GOAL}). Plot: {path}")
    if not args.brief and score < GOAL:
        sys.exit("The goal was missed.")


if __name__ == "__main__":
    main()
