"""Recurrent Q-learning on prioritized windows, with stored states and burn-in (after Kapturowski et al. 2019).

The task is CartPole with both velocities hidden. Episodes are far longer than a window, so a window starts
from the state that was stored with its first step. The same network, with its state wiped before every
step, is the agent without memory.

Score: both train equally long, and each keeps the network that did best in validation. Over 20 fresh episodes
the recurrent agent averages 195 or more, and the one without memory under 100.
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
NUM_ENVS = 32
STEPS = 600  # Each is one step of every env, and one update.
BATCH_SIZE = 32
BURN_IN = 4
LENGTH = 16  # Burn-in included.
PERIOD = 8  # Windows start this many steps apart in an episode, so each overlaps the next by half.
STATE_SIZE = 64
GAMMA = 0.99
LAMBDA = 0.9
EXPLORE_STEPS = 500
VALIDATE_EVERY = 25
GOAL = 195
FAILURE = 100


def make_env(count: int, seed: int) -> Stepper:
    """Make CartPoles that show only the position and the angle, scaled to like ranges."""
    envs = gymnasium.wrappers.vector.TransformObservation(
        gymnasium.make_vec(ENV, count),
        lambda obs: obs[:, [0, 2]] * np.float32([2, 20]),
        single_observation_space=gymnasium.spaces.Box(-np.inf, np.inf, (2,)),
    )
    env = Stepper(envs)
    env.reset(seed=seed)
    return env


class QNetwork(nn.Module):
    """A GRU whose state also carries the last action."""

    def __init__(self, memory: bool) -> None:
        super().__init__()
        self.memory = memory
        self.cell = nn.GRUCell(2, STATE_SIZE)
        self.action = nn.Embedding(2, STATE_SIZE)
        self.head = nn.Sequential(nn.Linear(STATE_SIZE, 64), nn.LayerNorm(64), nn.ReLU(), nn.Linear(64, 3))

    def observe(self, state: torch.Tensor, obs: torch.Tensor) -> torch.Tensor:
        return self.cell(obs, state if self.memory else torch.zeros_like(state))

    def act(self, state: torch.Tensor, action: torch.Tensor) -> torch.Tensor:
        return state + 0.2 * self.action(action)

    def values(self, state: torch.Tensor) -> torch.Tensor:
        value, advantage = self.head(state).split([1, 2], -1)
        # A dueling head. Values reach 100, and a network learns small outputs fastest.
        return 10 * value + advantage - advantage.mean(-1, keepdim=True)


@torch.no_grad()
def play(
    q: QNetwork, env: Stepper, state: torch.Tensor, epsilon: float
) -> tuple[rb.Step, np.ndarray, torch.Tensor]:
    """Step every env once. Return the step, which stores `state`, its mask, and the next state."""
    seen = q.observe(state, torch.as_tensor(env.obs))
    action = q.values(seen).argmax(1)
    action = torch.where(torch.rand(action.shape) < epsilon, torch.randint_like(action, 2), action)
    step, mask = env.step(action, extras={"state": state})
    goes_on = torch.as_tensor(mask & ~(step.terminated | step.truncated))
    return step, mask, q.act(seen, action) * goes_on[:, None]


def evaluate(q: QNetwork, seed: int, episodes: int = 20) -> float:
    """Average the return of each env's first episode under the greedy policy."""
    returns, playing = np.zeros(episodes), np.ones(episodes, bool)
    state = torch.zeros(episodes, STATE_SIZE)
    with make_env(episodes, seed) as env:
        while playing.any():
            step, _, state = play(q, env, state, epsilon=0)
            returns += step.reward * playing
            playing &= ~(step.terminated | step.truncated)
    return returns.mean()


def replay(q: QNetwork, buffer: rb.ReplayBuffer) -> torch.Tensor:
    """Draw windows, refresh their stored states and priorities, and return their loss."""
    windows = buffer.sample_sequences(BATCH_SIZE, LENGTH, boundaries="cross")
    steps = windows.data
    obs, action, next_obs, first = map(
        torch.as_tensor, (steps.obs, steps.action, steps.next_obs, windows.first)
    )

    # An older network made the stored state. The burn-in brings it up to date, and is not trained on.
    state = torch.as_tensor(steps.extras["state"][:, 0])
    states = []
    for t in range(LENGTH):
        with torch.set_grad_enabled(t >= BURN_IN):
            before = state * ~first[:, t, None]  # A window may run on into the next episode.
            seen = q.observe(before, obs[:, t])
            state = q.act(seen, action[:, t])
        states.append((before, seen, state))
    before, seen, after = (torch.stack(part[BURN_IN:], 1) for part in zip(*states, strict=True))
    trained = np.s_[:, BURN_IN:]

    buffer.update(windows.ids[trained], {"state": before.detach()})

    values = q.values(seen)
    with torch.no_grad():
        # From `next_obs`, since after a time limit the window's next row is another episode's.
        next_seen = q.observe(after.flatten(0, 1), next_obs[trained].flatten(0, 1)).view_as(after)
        series = steps.reward[trained], values.amax(2), q.values(next_seen).amax(2)
        flags = steps.terminated[trained], windows.done[trained]
        # With greedy values, the returns of `gae` are the targets of Peng's Q(lambda). It takes time first.
        _, target = rb.gae(*(x.T for x in series + flags), gamma=GAMMA, gae_lambda=LAMBDA)
    taken = values.gather(2, action[trained][..., None])[..., 0]
    error = (taken - torch.as_tensor(target.T)).abs()
    buffer.update_priorities(windows.start, (0.9 * error.amax(1) + 0.1 * error.mean(1)).detach())
    return (torch.as_tensor(windows.weight) * (error**2).mean(1)).mean()


def train(memory: bool, steps: int, seed: int, validation_seed: int) -> tuple[QNetwork, list]:
    """Return the best Q-network, and the validation return against steps."""
    torch.manual_seed(seed)
    rng = np.random.default_rng(seed)
    q = QNetwork(memory)
    optimizer = torch.optim.Adam(q.parameters(), lr=3e-3, fused=True)
    env = make_env(NUM_ENVS, int(rng.integers(2**31)))
    # With every step a start, new windows, which have top priority, would crowd out the rest.
    sampler = rb.Prioritized(alpha=0.6, beta=0.6, period=PERIOD)
    buffer = rb.ReplayBuffer(20_000, NUM_ENVS, sampler=sampler, min_size=1_000, seed=int(rng.integers(2**31)))
    state = torch.zeros(NUM_ENVS, STATE_SIZE)

    best, best_return = copy.deepcopy(q), evaluate(q, validation_seed)
    curve = [(0, best_return)]
    with env, tqdm(range(1, steps + 1), desc="recurrent" if memory else "no memory") as bar:
        for t in bar:
            step, mask, state = play(q, env, state, epsilon=max(0.05, 1 - t / EXPLORE_STEPS))
            buffer.add(step, mask)

            if buffer.can_sample(LENGTH):
                optimizer.zero_grad()
                replay(q, buffer).backward()
                nn.utils.clip_grad_norm_(q.parameters(), 10)
                optimizer.step()

            if t % VALIDATE_EVERY == 0:
                validation = evaluate(q, validation_seed)
                curve.append((t, validation))
                bar.set_postfix(validation=f"{validation:.0f}")
                if validation >= best_return:
                    best, best_return = copy.deepcopy(q), validation
    return best, curve


def plot(curves: dict[str, list], path: Path) -> None:
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    for label, curve in curves.items():
        steps, returns = np.transpose(curve)
        axes.plot(steps * NUM_ENVS, returns, marker=".", label=label)
    axes.axhline(GOAL, color="gray", linestyle="--", label="goal")
    axes.set(
        title="CartPole without velocities", xlabel="env steps", ylabel="validation return", ylim=(0, 520)
    )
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
    steps = 50 if args.brief else STEPS
    recurrent, curve = train(True, steps, seed, validation_seed)
    forgetful, baseline_curve = train(False, steps, seed, validation_seed)
    score, baseline = evaluate(recurrent, test_seed), evaluate(forgetful, test_seed)

    path = args.out / "recurrent_dqn.png"
    plot({"recurrent": curve, "no memory": baseline_curve}, path)
    print(
        f"Mean return over 20 fresh episodes: {score:.1f} with memory (goal {GOAL}), "
        f"{baseline:.1f} without (expected under {FAILURE}). Plot: {path}"
    )
    if not args.brief and (score < GOAL or baseline >= FAILURE):
        sys.exit("The goal was missed.")


if __name__ == "__main__":
    main()
