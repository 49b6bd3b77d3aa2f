"""One DQN loop on Breakout, with the buffer named on the command line. Prints its speed and peak memory as JSON.

    python -m benchmarks.dqn_loop replaybank|SB3 STEPS

The env, the network and the schedule are the same for both: Mnih et al.'s first (2013) network, a batch of 32 for
every 8 env steps, and a buffer that the run just fills.
"""

import copy
import json
import resource
import sys
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from ale_py.vector_env import AtariVectorEnv
from stable_baselines3.common.buffers import ReplayBuffer
from torch import nn

import replaybank as rb
from benchmarks.data import GAMMA
from replaybank.integrations.gymnasium import Stepper
from replaybank.integrations.torch import to_torch

ENVS, BATCH = 8, 32

Add = Callable[[rb.Step, np.ndarray], Any]
Sample = Callable[[], tuple[torch.Tensor, ...]]


def ours(envs: AtariVectorEnv, capacity: int) -> tuple[Add, Sample]:
    buffer = rb.ReplayBuffer(capacity, ENVS, frame_stack=4, seed=0)

    def sample() -> tuple[torch.Tensor, ...]:
        batch = to_torch(buffer.sample(BATCH, gamma=GAMMA))
        return batch.obs, batch.action, batch.reward, batch.next_obs, batch.discount

    return buffer.add, sample


def sb3(envs: AtariVectorEnv, capacity: int) -> tuple[Add, Sample]:
    buffer = ReplayBuffer(capacity, envs.single_observation_space, envs.single_action_space, "cpu", ENVS)

    def add(step: rb.Step, mask: np.ndarray) -> None:
        infos = [{"TimeLimit.truncated": truncated} for truncated in step.truncated]
        buffer.add(step.obs, step.next_obs, step.action, step.reward, step.terminated | step.truncated, infos)

    def sample() -> tuple[torch.Tensor, ...]:
        got = buffer.sample(BATCH)
        discount = GAMMA * (1 - got.dones[:, 0])
        return got.observations, got.actions[:, 0], got.rewards[:, 0], got.next_observations, discount

    return add, sample


def main(name: str, steps: int) -> None:
    torch.manual_seed(0)
    rng = np.random.default_rng(0)
    # Same-step resets give no filler steps, which SB3's buffer could not skip.
    envs = AtariVectorEnv("breakout", num_envs=ENVS, autoreset_mode="SameStep")
    env = Stepper(envs)
    add, sample = {"replaybank": ours, "SB3": sb3}[name](envs, steps)
    network = nn.Sequential(
        *(nn.Conv2d(4, 16, 8, 4), nn.ReLU(), nn.Conv2d(16, 32, 4, 2), nn.ReLU(), nn.Flatten()),
        *(nn.Linear(32 * 9 * 9, 256), nn.ReLU(), nn.Linear(256, 4)),
    )
    target, optimizer = copy.deepcopy(network), torch.optim.Adam(network.parameters(), 1e-4)

    env.reset(seed=0)
    warm_up, turns = 8, steps // ENVS
    for turn in range(turns):
        if turn == warm_up:
            start = time.perf_counter()
        with torch.no_grad():
            greedy = network(torch.as_tensor(env.obs) / 255).argmax(1).numpy()
        add(*env.step(np.where(rng.random(ENVS) < 0.5, rng.integers(4, size=ENVS), greedy)))
        obs, action, reward, next_obs, discount = sample()
        with torch.no_grad():
            wanted = reward + discount * target(next_obs / 255).amax(1)
        loss = nn.functional.huber_loss(network(obs / 255).gather(1, action[:, None].long())[:, 0], wanted)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if turn % 250 == 0:
            target.load_state_dict(network.state_dict())

    seconds = (time.perf_counter() - start) / ((turns - warm_up) * ENVS)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    print(json.dumps({"s": seconds, "B": peak}))


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
