"""PPO on a batch of pendulums, with the env, the `RolloutBuffer` and the learner on one PyTorch device.

The env behaves as a GPU simulator does: it steps all pendulums at once, and resets them within the step. Every
episode ends at the time limit, so each must bootstrap from its true final observation.

Score: the final policy's mean action averages -250 or more over 256 fresh episodes. A random policy gets
about -1200.
"""

import argparse
import math
import sys
from pathlib import Path

import torch
from gymnasium.spaces import Box
from matplotlib.figure import Figure
from torch import nn
from torch.distributions import Normal
from tqdm import tqdm

import replaybank.torch as rbt
from replaybank.integrations.gymnasium import Stepper

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
NUM_ENVS = 256
NUM_STEPS = 24
ROLLOUTS = 50
EPOCHS = 5
BATCH_SIZE = 512
LEARNING_RATE = 2e-3
GAMMA = 0.95
GAE_LAMBDA = 0.9
CLIP = 0.2
TIME_LIMIT = 200
GOAL = -250


class Pendulums:
    """The dynamics of Gymnasium's Pendulum-v1, on tensors. Angle 0 is upright."""

    autoreset_mode = "SameStep"
    single_observation_space = observation_space = Box(-2, 2, (3,))
    single_action_space = action_space = Box(-2, 2, (1,))

    def __init__(self, num_envs: int, staggered: bool = False) -> None:
        """If `staggered`, first episodes have random lengths, so that the envs do not all end together."""
        self.num_envs, self.staggered = num_envs, staggered
        self.generator = torch.Generator(DEVICE)

    def reset(self, *, seed: int, options: None = None) -> tuple[torch.Tensor, dict]:
        self.generator.manual_seed(seed)
        self.angle, self.spin = self.start()
        latest = TIME_LIMIT if self.staggered else 1
        self.time = torch.randint(latest, (self.num_envs,), generator=self.generator, device=DEVICE)
        return self.observe(), {}

    def step(self, action: torch.Tensor) -> tuple:
        torque = action[:, 0].clamp(-2, 2)
        tilt = (self.angle + math.pi) % (2 * math.pi) - math.pi
        reward = -(tilt**2 + 0.1 * self.spin**2 + 0.001 * torque**2)
        self.spin = (self.spin + 0.05 * (15 * self.angle.sin() + 3 * torque)).clamp(-8, 8)
        self.angle, self.time = self.angle + 0.05 * self.spin, self.time + 1
        truncated, info = self.time >= TIME_LIMIT, {"final_obs": self.observe()}

        self.angle, self.spin = torch.where(truncated, self.start(), torch.stack([self.angle, self.spin]))
        self.time = self.time * ~truncated
        return self.observe(), reward, torch.zeros_like(truncated), truncated, info

    def start(self) -> torch.Tensor:
        angle, spin = 2 * torch.rand(2, self.num_envs, generator=self.generator, device=DEVICE) - 1
        return torch.stack([math.pi * angle, spin])

    def observe(self) -> torch.Tensor:
        return torch.stack([self.angle.cos(), self.angle.sin(), self.spin / 4], dim=1)


def mlp() -> nn.Module:
    return nn.Sequential(nn.Linear(3, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 1))


class Agent(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.actor, self.critic, self.log_std = mlp(), mlp(), nn.Parameter(torch.zeros(1))

    def policy(self, obs: torch.Tensor) -> Normal:
        return Normal(self.actor(obs), self.log_std.exp(), validate_args=False)

    def value(self, obs: torch.Tensor) -> torch.Tensor:
        # Returns reach several times 1 / (1 - GAMMA), and a network learns outputs near 1 fastest.
        return self.critic(obs)[:, 0] / (1 - GAMMA)


@torch.inference_mode()
def collect(agent: Agent, env: Stepper, buffer: rbt.RolloutBuffer) -> rbt.Rollout:
    # `add` never waits for the device. Asking `is_full()` on every step would.
    for _ in range(buffer.num_steps):
        policy, value = agent.policy(env.obs), agent.value(env.obs)
        action = policy.loc + policy.scale * torch.randn_like(policy.loc)
        step, mask = env.step(action, extras={"log_prob": policy.log_prob(action).sum(1)})
        buffer.add(step, mask, value=value)
    # The buffer asks for the values it lacks: after each env's last step, and at every time limit.
    # The steps stay in the buffer, from where each minibatch reads its own. PPO needs no `next_obs`.
    return buffer.finish(agent.value, gamma=GAMMA, gae_lambda=GAE_LAMBDA, copy=False, next_obs=False)


def ppo_loss(agent: Agent, batch: rbt.Batch) -> torch.Tensor:
    def mean(values: torch.Tensor) -> torch.Tensor:
        # Padding has weight 0. Indexing with `batch.mask` would give the same, but wait for the device.
        return (values * batch.weight).sum() / batch.weight.sum()

    steps, advantage = batch.data.steps, batch.data.advantage - mean(batch.data.advantage)
    advantage = advantage / (mean(advantage**2).sqrt() + 1e-8)
    ratio = (agent.policy(steps.obs).log_prob(steps.action).sum(1) - steps.extras["log_prob"]).exp()
    actor_loss = -torch.minimum(ratio * advantage, ratio.clamp(1 - CLIP, 1 + CLIP) * advantage)
    return mean(actor_loss + (agent.value(steps.obs) - batch.data.returns) ** 2)


def train(rollouts: int, seed: int) -> tuple[Agent, list[tuple[int, float]]]:
    """Return the agent, and the return of an episode at each rollout's mean reward against env steps."""
    torch.manual_seed(seed)
    agent = Agent().to(DEVICE)
    optimizer = torch.optim.Adam(agent.parameters(), lr=LEARNING_RATE, fused=True)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, rollouts)
    env = Stepper(Pendulums(NUM_ENVS, staggered=True), device=DEVICE)
    env.reset(seed=2 * seed)
    # Knowing how long episodes last, the buffer stores each observation once.
    buffer = rbt.RolloutBuffer(NUM_STEPS, NUM_ENVS, episode_length=TIME_LIMIT, device=DEVICE)

    curve = []
    with tqdm(range(1, rollouts + 1), desc=f"PPO on {DEVICE}") as bar:
        for number in bar:
            rollout = collect(agent, env, buffer)
            for _ in range(EPOCHS):
                for batch in buffer.minibatches(rollout, BATCH_SIZE):
                    optimizer.zero_grad()
                    ppo_loss(agent, batch).backward()
                    nn.utils.clip_grad_norm_(agent.actor.parameters(), 0.5)
                    optimizer.step()
            schedule.step()

            recent = TIME_LIMIT * rollout.steps.reward.mean().item()
            curve.append((number * NUM_STEPS * NUM_ENVS, recent))
            bar.set_postfix(recent=f"{recent:.0f}")
    return agent, curve


@torch.inference_mode()
def evaluate(agent: Agent, seed: int, episodes: int = 256) -> float:
    env = Stepper(Pendulums(episodes), device=DEVICE)
    env.reset(seed=seed)
    return sum(env.step(agent.actor(env.obs))[0].reward for _ in range(TIME_LIMIT)).mean().item()


def plot(curve: list[tuple[int, float]], path: Path) -> None:
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    axes.plot(*zip(*curve, strict=True), label=f"{TIME_LIMIT} x the mean reward in training")
    axes.axhline(GOAL, color="gray", linestyle="--", label="goal")
    axes.set(title=f"PPO on {NUM_ENVS} pendulums", xlabel="env steps", ylabel="return")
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

    agent, curve = train(2 if args.brief else ROLLOUTS, args.seed)
    score = evaluate(agent, 2 * args.seed + 1)

    path = args.out / "ppo_torch.png"
    plot(curve, path)
    print(f"Mean return over 256 fresh episodes: {score:.1f} (goal {GOAL}). Plot: {path}")
    if not args.brief and score < GOAL:
        sys.exit("The goal was missed.")


if __name__ == "__main__":
    main()
