"""TD3 on tensors, with the buffer named on the command line. Prints its speed and peak memory as JSON.

    python -m benchmarks.td3_loop replaybank|FastTD3-style ITERATIONS DEVICE

The env and the networks are those of examples/td3_torch.py. There are 1,024 envs, one batch of 2,048 three-step
transitions for each step of them, and a buffer that the run just fills. The networks are not compiled. On a GPU our
buffer compiles its calls after a thousand iterations, on the clock.
"""

import copy
import json
import resource
import sys
import time
from collections.abc import Callable

import torch
from torch import nn

import replaybank.torch as rbt
from benchmarks.data import GAMMA
from benchmarks.libraries import fasttd3_style
from examples import td3_torch
from examples.td3_torch import EXPLORATION_NOISE, TARGET_NOISE, TARGET_RATE, Critics, Drones, mlp, noisy
from replaybank.integrations.gymnasium import Stepper

ENVS, BATCH, N_STEP, WARM_UP = 1024, 2048, 3, 8

Add = Callable[[rbt.Step], object]
Sample = Callable[[], tuple]


def ours(first: rbt.Step, slots: int) -> tuple[Add, Sample]:
    buffer = rbt.ReplayBuffer(ENVS * slots, ENVS, episode_length=16, device=first.reward.device)

    def sample() -> tuple:
        batch = buffer.sample(BATCH, gamma=GAMMA, n_step=N_STEP)
        return batch.obs, batch.action, batch.reward, batch.next_obs, batch.discount

    return buffer.add, sample


def lean(first: rbt.Step, slots: int) -> tuple[Add, Sample]:
    buffer = fasttd3_style.LeanBuffer(fasttd3_style.fields(first), slots, N_STEP)

    def sample() -> tuple:
        got = buffer.sample(BATCH)
        obs, next_obs = ({key: got[f"{name}_{key}"] for key in first.obs} for name in ("obs", "next_obs"))
        return (
            obs,
            got["action"],
            got["reward"],
            next_obs,
            got["discount"] * (got["done"] <= got["truncated"]),
        )

    return lambda step: buffer.add(fasttd3_style.fields(step)), sample


def descend(optimizer: torch.optim.Optimizer, loss: torch.Tensor) -> None:
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


def main(name: str, iterations: int, device: torch.device) -> None:
    td3_torch.DEVICE = device  # Where the drones fly.
    torch.manual_seed(0)
    torch.set_num_threads(1)  # More threads only slow networks this small.
    actor, critics = mlp(4, 2).append(nn.Tanh()).to(device), Critics().to(device)
    targets = copy.deepcopy(critics).requires_grad_(False)
    actor_optimizer, critic_optimizer = (
        torch.optim.Adam(network.parameters(), 2e-3, fused=True) for network in (actor, critics)
    )
    env = Stepper(Drones(ENVS), device=device)
    env.reset(seed=0)
    for number in range(iterations):
        if number == WARM_UP:
            start = time.perf_counter()
        with torch.no_grad():
            step, _ = env.step(noisy(actor(env.obs["policy"]), EXPLORATION_NOISE))  # No step is masked.
        if number == 0:
            add, sample = {"replaybank": ours, fasttd3_style.NAME: lean}[name](step, iterations)
        add(step)
        if number < N_STEP:
            continue
        obs, action, reward, next_obs, discount = sample()
        with torch.no_grad():
            wanted = reward + discount * targets(
                next_obs, noisy(actor(next_obs["policy"]), TARGET_NOISE)
            ).amin(0)
        loss = ((critics(obs, action) - wanted) ** 2).mean()
        descend(critic_optimizer, loss)
        if number % 2 == 0:
            descend(actor_optimizer, -critics(obs, actor(obs["policy"])).mean())
            with torch.no_grad():
                for target, source in zip(targets.parameters(), critics.parameters(), strict=True):
                    target.lerp_(source, TARGET_RATE)

    assert loss.isfinite()  # This also waits for a GPU.
    seconds = (time.perf_counter() - start) / ((iterations - WARM_UP) * ENVS)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    print(
        json.dumps(
            {"s/step": seconds, "B": peak if device.type == "cpu" else torch.cuda.max_memory_allocated()}
        )
    )


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]), torch.device({"cpu": "cpu", "gpu": "cuda"}[sys.argv[3]]))
