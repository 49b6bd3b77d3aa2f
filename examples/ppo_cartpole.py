"""PPO on CartPole with `RolloutBuffer`, `Stepper` and PyTorch.

Score: the final greedy policy averages 450 or more (of 500) over 20 fresh episodes.
"""

import argparse
import sys
from pathlib import Path

import gymnasium
import numpy as np
import torch
from matplotlib.figure import Figure
from torch import nn
from torch.distributions import Categorical
from tqdm import tqdm

import replaybank as rb
from replaybank.integrations.gymnasium import Stepper

ENV = "CartPole-v1"
OBS_SCALE = torch.tensor([2.0, 1.0, 10.0, 1.0])  # Small offsets in position and angle decide an episode.
NUM_ENVS = 64
NUM_STEPS = 64
ROLLOUTS = 40
EPOCHS = 4
BATCH_SIZE = 512
LEARNING_RATE = 2e-3
GAMMA = 0.99
GAE_LAMBDA = 0.95
CLIP = 0.2
GOAL = 450


def mlp(outputs: int) -> nn.Module:
    return nn.Sequential(nn.Linear(4, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, outputs))


class Agent(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.actor, self.critic = mlp(2), mlp(1)

    def policy(self, obs: np.ndarray) -> Categorical:
        return Categorical(logits=self.actor(torch.as_tensor(obs) * OBS_SCALE), validate_args=False)

    def value(self, obs: np.ndarray) -> torch.Tensor:
        # Returns reach 1 / (1 - GAMMA), and a network learns outputs near 1 fastest.
        return self.critic(torch.as_tensor(obs) * OBS_SCALE)[:, 0] / (1 - GAMMA)


@torch.no_grad()
def collect(agent: Agent, env: Stepper, buffer: rb.RolloutBuffer) -> rb.Rollout:
    while not buffer.is_full():
        policy, value = agent.policy(env.obs), agent.value(env.obs)
        action = policy.sample()
        step, mask = env.step(action, extras={"log_prob": policy.log_prob(action)})
        buffer.add(step, mask, value=value)
    # The buffer asks for the values it lacks: after each env's last step, and at every time limit.
    return buffer.finish(agent.value, gamma=GAMMA, gae_lambda=GAE_LAMBDA)


def ppo_loss(agent: Agent, batch: rb.Batch) -> torch.Tensor:
    steps = batch.data.steps
    action, old_log_prob, advantage, returns, mask = map(
        torch.as_tensor,
        (steps.action, steps.extras["log_prob"], batch.data.advantage, batch.data.returns, batch.mask),
    )
    advantage = (advantage - advantage[mask].mean()) / (advantage[mask].std(correction=0) + 1e-8)
    ratio = (agent.policy(steps.obs).log_prob(action) - old_log_prob).exp()
    actor_loss = -torch.minimum(ratio * advantage, ratio.clamp(1 - CLIP, 1 + CLIP) * advantage)
    critic_loss = (agent.value(steps.obs) - returns) ** 2
    # The last batch of an epoch is padded.
    return (actor_loss + critic_loss)[mask].mean()


def train(rollouts: int, seed: int) -> tuple[Agent, list[tuple[int, float]]]:
    """Return the agent, and the mean return of its latest training episodes against env steps."""
    torch.manual_seed(seed)
    rng = np.random.default_rng(seed)
    agent = Agent()
    optimizer = torch.optim.Adam(agent.parameters(), lr=LEARNING_RATE, fused=True)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, rollouts)

    envs = gymnasium.make_vec(ENV, NUM_ENVS)
    statistics = gymnasium.wrappers.vector.RecordEpisodeStatistics(envs, buffer_length=NUM_ENVS)
    env = Stepper(statistics)
    env.reset(seed=int(rng.integers(2**31)))
    buffer = rb.RolloutBuffer(NUM_STEPS, NUM_ENVS)

    curve = []
    with env, tqdm(range(1, rollouts + 1), desc="PPO") as bar:
        for number in bar:
            rollout = collect(agent, env, buffer)
            for _ in range(EPOCHS):
                # The rows on which an env only reset are left out.
                for batch in rb.minibatches(rollout, BATCH_SIZE, seed=rng):
                    optimizer.zero_grad()
                    ppo_loss(agent, batch).backward()
                    nn.utils.clip_grad_norm_(agent.actor.parameters(), 0.5)
                    optimizer.step()
            schedule.step()

            recent = np.mean(statistics.return_queue)
            curve.append((number * NUM_STEPS * NUM_ENVS, recent))
            bar.set_postfix(recent=f"{recent:.0f}")
    return agent, curve


@torch.no_grad()
def evaluate(agent: Agent, seed: int, episodes: int = 20) -> float:
    """Average the return of each env's first episode under the greedy policy."""
    returns, playing = np.zeros(episodes), np.ones(episodes, bool)
    with Stepper(gymnasium.make_vec(ENV, episodes)) as env:
        env.reset(seed=seed)
        while playing.any():
            step, _ = env.step(agent.policy(env.obs).mode)
            returns += step.reward * playing
            playing &= ~(step.terminated | step.truncated)
    return returns.mean()


def plot(curve: list[tuple[int, float]], path: Path) -> None:
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    axes.plot(*zip(*curve, strict=True), label=f"latest {NUM_ENVS} training episodes")
    axes.axhline(GOAL, color="gray", linestyle="--", label="goal")
    axes.set(title="PPO on CartPole", xlabel="env steps", ylabel="mean return", ylim=(0, 520))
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
    agent, curve = train(2 if args.brief else ROLLOUTS, seed)
    score = evaluate(agent, test_seed)

    path = args.out / "ppo_cartpole.png"
    plot(curve, path)
    print(f"Mean return over 20 fresh episodes: {score:.1f} (goal {GOAL}). Plot: {path}")
    if not args.brief and score < GOAL:
        sys.exit("The goal was missed.")


if __name__ == "__main__":
    main()
