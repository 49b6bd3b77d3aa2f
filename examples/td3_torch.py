"""TD3 with a privileged critic, with the env, the `ReplayBuffer` and the learner on one PyTorch device.

Each env is a drone that must reach a point and hover there. The actor sees only noisy readings of position and
velocity. The critic also sees the true state, the wind and the motors' strength, as it may in a simulator. Adding,
sampling, and the losses with their gradients are compiled whole, and each optimizer step is one fused kernel. On a
CPU, compiling needs a C++ compiler: without one, set TORCHDYNAMO_DISABLE=1.

Score: the final policy averages 80 or more (of 100) over 1,000 fresh episodes. With its motors off a drone gets
about 5.
"""

import argparse
import copy
import sys
from pathlib import Path

import torch
from gymnasium.spaces import Box, Dict
from matplotlib.figure import Figure
from torch import nn
from tqdm import tqdm

import replaybank.torch as rbt
from replaybank.integrations.gymnasium import Stepper

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
NUM_ENVS = 128
SLOTS = 512
STEPS = 1000
BATCH_SIZE = 512
LEARNING_RATE = 2e-3
GAMMA = 0.95
N_STEP = 3
TARGET_RATE = 0.05
EXPLORATION_NOISE = 0.3
TARGET_NOISE = 0.1
TIME_LIMIT = 100
GOAL = 80

Obs = dict[str, torch.Tensor]


class Drones:
    """A batched env in the manner of Isaac Lab: groups of observations, and resets within the step.

    A row of `state` is a position and a velocity in the plane, then the wind and the motors' strength, which hold
    for an episode. Straying more than 2 along an axis terminates it.
    """

    autoreset_mode = "SameStep"
    single_observation_space = observation_space = Dict(policy=Box(-9, 9, (4,)), critic=Box(-9, 9, (11,)))
    single_action_space = action_space = Box(-1, 1, (2,))

    def __init__(self, num_envs: int) -> None:
        self.num_envs, self.generator = num_envs, torch.Generator(DEVICE)

    def reset(self, *, seed: int, options: None = None) -> tuple[Obs, dict]:
        self.generator.manual_seed(seed)
        self.state, self.time = self.noise(7), torch.zeros(self.num_envs, dtype=torch.int64, device=DEVICE)
        return self.observe(), {}

    def step(self, action: torch.Tensor) -> tuple:
        position, velocity, wind, strength = self.state.split([2, 2, 2, 1], dim=1)
        velocity = 0.98 * velocity + 0.1 * ((2 + 0.5 * strength) * action.clamp(-1, 1) + 0.7 * wind)
        position = position + 0.1 * velocity
        self.state, self.time = torch.cat([position, velocity, wind, strength], dim=1), self.time + 1
        reward = torch.exp(-2 * position.norm(dim=1))
        terminated, truncated = position.abs().amax(dim=1) > 2, self.time >= TIME_LIMIT
        info = {"final_obs": self.observe()}

        ended = terminated | truncated
        self.state, self.time = torch.where(ended[:, None], self.noise(7), self.state), self.time * ~ended
        return self.observe(), reward, terminated, truncated, info

    def observe(self) -> Obs:
        readings = self.state[:, :4] + 0.03 * self.noise(4)
        return {"policy": readings, "critic": torch.cat([readings, self.state], dim=1)}

    def noise(self, width: int) -> torch.Tensor:
        return 2 * torch.rand(self.num_envs, width, generator=self.generator, device=DEVICE) - 1


def mlp(inputs: int, outputs: int) -> nn.Sequential:
    return nn.Sequential(
        nn.Linear(inputs, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, outputs)
    )


class Critics(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.twins = nn.ModuleList([mlp(11 + 2, 1), mlp(11 + 2, 1)])

    def forward(self, obs: Obs, action: torch.Tensor) -> torch.Tensor:
        """Return both estimates, `[2, batch]`. Values reach 1 / (1 - GAMMA), and outputs near 1 are learnt fastest."""
        inputs = torch.cat([obs["critic"], action], dim=1)
        return torch.stack([twin(inputs)[:, 0] for twin in self.twins]) / (1 - GAMMA)


def noisy(action: torch.Tensor, scale: float) -> torch.Tensor:
    return (action + scale * torch.randn_like(action).clamp(-2.5, 2.5)).clamp(-1, 1)


def train(steps: int, seed: int) -> tuple[nn.Module, list[tuple[int, float]]]:
    """Return the actor, and the return of an episode at the latest mean reward against env steps."""
    torch.manual_seed(seed)
    actor, critics = mlp(4, 2).append(nn.Tanh()).to(DEVICE), Critics().to(DEVICE)
    targets = copy.deepcopy(critics).requires_grad_(False)
    actor_optimizer, critic_optimizer = (
        torch.optim.Adam(network.parameters(), lr=LEARNING_RATE, fused=True) for network in (actor, critics)
    )
    env = Stepper(Drones(NUM_ENVS), device=DEVICE)
    env.reset(seed=2 * seed)
    # With an example the buffer has its memory before the first call, which is what compiling needs.
    # Even a random policy flies for 10 steps on average. Saying so lets the buffer store each observation once.
    buffer = rbt.ReplayBuffer(
        NUM_ENVS * SLOTS, NUM_ENVS, episode_length=10, example=env.example(), device=DEVICE
    )

    @torch.compile(fullgraph=True)
    def add_and_sample(step: rbt.Step, mask: torch.Tensor) -> rbt.Transitions:
        buffer.add(step, mask)
        return buffer.sample(BATCH_SIZE, gamma=GAMMA, n_step=N_STEP)

    @torch.compile(fullgraph=True)
    def critic_loss(batch: rbt.Transitions) -> torch.Tensor:
        with torch.no_grad():
            # At a time limit `next_obs` is the true final observation. After a crash `discount` is 0.
            next_action = noisy(actor(batch.next_obs["policy"]), TARGET_NOISE)
            target = batch.reward + batch.discount * targets(batch.next_obs, next_action).amin(dim=0)
        return ((critics(batch.obs, batch.action) - target) ** 2).mean()

    @torch.compile(fullgraph=True)
    def actor_loss(obs: Obs) -> torch.Tensor:
        return -critics(obs, actor(obs["policy"])).mean()

    def descend(optimizer: torch.optim.Optimizer, loss: torch.Tensor) -> None:
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

    curve, rewards = [], torch.zeros((), device=DEVICE)
    with tqdm(range(1, steps + 1), desc=f"TD3 on {DEVICE}") as bar:
        for number in bar:
            with torch.no_grad():
                step, mask = env.step(noisy(actor(env.obs["policy"]), EXPLORATION_NOISE))
            batch = add_and_sample(step, mask)
            descend(critic_optimizer, critic_loss(batch))
            if number % 2 == 0:
                descend(actor_optimizer, actor_loss(batch.obs))
                with torch.no_grad():
                    for target, source in zip(targets.parameters(), critics.parameters(), strict=True):
                        target.lerp_(source, TARGET_RATE)

            rewards += step.reward.mean()
            if number % TIME_LIMIT == 0 or number == steps:
                # The only place where the loop waits for the device.
                curve.append((number * NUM_ENVS, rewards.item()))
                bar.set_postfix(recent=f"{curve[-1][1]:.0f}")
                rewards.zero_()
    return actor, curve


@torch.no_grad()
def evaluate(actor: nn.Module, seed: int, episodes: int = 1000) -> float:
    """Average the return of each env's first episode, with no exploration."""
    env = Stepper(Drones(episodes), device=DEVICE)
    env.reset(seed=seed)
    returns, flying = (
        torch.zeros(episodes, device=DEVICE),
        torch.ones(episodes, dtype=torch.bool, device=DEVICE),
    )
    for _ in range(TIME_LIMIT):
        step, _ = env.step(actor(env.obs["policy"]))
        returns += step.reward * flying
        flying &= ~step.terminated
    return returns.mean().item()


def plot(curve: list[tuple[int, float]], path: Path) -> None:
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    axes.plot(*zip(*curve, strict=True), label=f"reward in {TIME_LIMIT} steps of training, with exploration")
    axes.axhline(GOAL, color="gray", linestyle="--", label="goal")
    axes.set(title=f"TD3 on {NUM_ENVS} drones", xlabel="env steps", ylabel="return", ylim=(0, TIME_LIMIT))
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
    if args.brief:
        # The functions are still traced whole, but no machine code is built, which would take most of the time.
        torch.compiler.set_stance(force_backend="eager")

    actor, curve = train(4 if args.brief else STEPS, args.seed)
    score = evaluate(actor, 2 * args.seed + 1)

    path = args.out / "td3_torch.png"
    plot(curve, path)
    print(f"Mean return over 1,000 fresh episodes: {score:.1f} (goal {GOAL}). Plot: {path}")
    if not args.brief and score < GOAL:
        sys.exit("The goal was missed.")


if __name__ == "__main__":
    main()
