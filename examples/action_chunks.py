"""Cloning a policy that predicts a chunk of actions from a history of observations (as in Zhao et al. 2023).

By default it first records its own demonstrations: a noisy hand-written controller on Pendulum. The recording
leaves out the velocity, so the policy has to work it out from the history. The policy predicts 8 actions, takes
the first 4, and looks again.

Score: on those demonstrations, it averages -250 or more over 50 fresh episodes (random actions get about -1200).
With --dataset it reports the error on held-out episodes. It takes actions as continuous, and shrinks frames to 12 x 12.
A LeRobot folder may have any size, since its videos are decoded as they are drawn. --resume goes on with a stopped run.
"""

import argparse
import itertools
import sys
from collections import deque
from pathlib import Path

import gymnasium
import numpy as np
import optree
import torch
from matplotlib.figure import Figure
from torch import nn
from tqdm import trange

import replaybank as rb
from replaybank import datasets
from replaybank.integrations.gymnasium import Stepper
from replaybank.integrations.torch import ReplayDataset, to_torch

ENV = "Pendulum-v1"
EPISODE_STEPS = 200  # Pendulum's time limit.
RECORDED_ENVS = 200
RECORDED_STEPS = 100  # By then the pendulum is up.
NOISE = 0.3
HISTORY = 2
CHUNK = 8
EXECUTED = 4
OFFSETS = {"obs": range(1 - HISTORY, 1), "action": range(CHUNK)}
IMAGE_SIZE = (12, 12)  # Small enough for a network without convolutions.
UPDATES = 3_000
BATCH_SIZE = 256
SAMPLE_SIZE = 512  # The chunks that give the policy its scales, and those that validate it.
VALIDATE_EVERY = 100  # The run is saved then too.
HELD_OUT_EVERY = 10  # One episode in this many is kept out of training.
GOAL = -250


def controller(obs: np.ndarray) -> np.ndarray:
    """Pump energy in until the pendulum can reach the top, and hold it there."""
    cos, sin, spin = obs.T
    lacking = 15 * (1 - cos) - spin**2 / 2
    torque = np.where(cos > 0.85, -10 * np.arctan2(sin, cos) - 2 * spin, lacking * np.tanh(10 * spin))
    return np.clip(torque, -2, 2)[:, None]


def record(path: Path, seed: int) -> None:
    env, rng = Stepper(gymnasium.make_vec(ENV, RECORDED_ENVS)), np.random.default_rng(seed)
    buffer = rb.ReplayBuffer(RECORDED_ENVS * RECORDED_STEPS, RECORDED_ENVS)
    env.reset(seed=int(rng.integers(2**30)))
    for _ in range(RECORDED_STEPS):
        action = controller(env.obs) + rng.normal(0, NOISE, (RECORDED_ENVS, 1))
        step, mask = env.step(np.clip(action, -2, 2).astype(np.float32))
        buffer.add(step._replace(obs=step.obs[:, :2], next_obs=step.next_obs[:, :2]), mask)
    buffer.cut()
    datasets.write_d4rl(buffer, path, overwrite=True)


def load(path: Path, cache: Path, seed: int) -> list[rb.ReplayBuffer]:
    """Return a buffer to train on, and one of held-out episodes."""
    whole = datasets.read(path, extras=False)
    if len(whole) < 2:
        sys.exit("This example needs two episodes or more.")
    has_frames = any(name.startswith("obs") and len(field.shape) >= 3 for name, field in whole.fields.items())
    # With a cache, frames stay in their files. Each is decoded when it is first drawn, and later only copied.
    options = {"image_size": IMAGE_SIZE, "video": "lazy_if_possible", "cache": cache} if has_frames else {}
    held_out = np.arange(len(whole)) % HELD_OUT_EVERY == 0
    return [
        rb.ReplayBuffer.from_dataset(whole.select(part), seed=seed, **options)
        for part in (~held_out, held_out)
    ]


def flat(tree) -> torch.Tensor:
    """Make `[batch, time, numbers]` of a tensor, or of a dict or tuple of them."""
    parts = [leaf.reshape(*leaf.shape[:2], -1) for leaf in optree.tree_leaves(tree)]
    return torch.cat([part.float() for part in parts], 2)


class Policy(nn.Module):
    """Maps a history `[batch, HISTORY, obs]` to `[batch, CHUNK, action]`. It takes its scales from a sample."""

    def __init__(self, sample: rb.Chunks) -> None:
        super().__init__()
        inputs, actions = self.inputs(flat(sample.data["obs"])), flat(sample.data["action"])[:, 0]
        self.register_buffer("mean", inputs.mean(0))
        self.register_buffer("std", inputs.std(0) + 1e-2)
        self.register_buffer("action_mean", actions.mean(0))
        self.register_buffer("action_std", actions.std(0) + 1e-3)
        self.net = nn.Sequential(
            *(nn.Linear(inputs.shape[1], 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU()),
            *(nn.Linear(128, CHUNK * actions.shape[1]), nn.Unflatten(1, (CHUNK, -1))),
        )

    @staticmethod
    def inputs(history: torch.Tensor) -> torch.Tensor:
        """The newest observation, and the changes that led to it: they are small, and need scales of their own."""
        return torch.cat([history[:, -1:], history.diff(dim=1)], 1).flatten(1)

    def forward(self, history: torch.Tensor) -> torch.Tensor:
        return self.action_mean + self.action_std * self.net((self.inputs(history) - self.mean) / self.std)


def loss_on(policy: Policy, chunks: rb.Chunks) -> torch.Tensor:
    """The mean absolute error, in standard deviations. Actions past an episode's end are padding, and left out."""
    error = (policy(flat(chunks.data["obs"])) - flat(chunks.data["action"])) / policy.action_std
    return error.abs()[chunks.valid["action"]].mean()


@torch.no_grad()
def evaluate(policy: Policy, seed: int, episodes: int) -> float:
    env = gymnasium.make_vec(ENV, episodes)
    obs, _ = env.reset(seed=seed)
    # The first observation fills the history, as the buffer's edge padding did in training.
    history, returns = deque([obs[:, :2]] * HISTORY, HISTORY), np.zeros(episodes)
    for t in range(EPISODE_STEPS):
        if t % EXECUTED == 0:
            chunk = policy(torch.as_tensor(np.stack(history, 1))).numpy()
        obs, reward, *_ = env.step(np.clip(chunk[:, t % EXECUTED], -2, 2))
        history.append(obs[:, :2])
        returns += reward
    return returns.mean()


def save(run: dict, curve: list, path: Path) -> None:
    """The position in the epoch is saved like the policy. A kill during the write leaves the earlier file."""
    path.parent.mkdir(parents=True, exist_ok=True)
    states = {name: part.state_dict() for name, part in run.items()}
    torch.save({"curve": curve, **states}, unfinished := path.with_suffix(".tmp"))
    unfinished.replace(path)


def restore(run: dict, path: Path) -> list:
    saved = torch.load(path, weights_only=True)
    for name, part in run.items():
        part.load_state_dict(saved[name])
    return saved["curve"]


def plot(curve: list[tuple[int, float, float]], path: Path) -> None:
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    updates, training, held_out = zip(*curve, strict=True)
    axes.plot(updates, training, label="training batch")
    axes.plot(updates, held_out, label="held-out episodes")
    axes.set(title=f"Chunks of {CHUNK} actions", xlabel="updates", ylabel="error, in standard deviations")
    axes.legend()
    figure.savefig(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dataset", type=Path, help="a file or folder; by default one is recorded")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--out", type=Path, default=Path("out"), help="the folder for all that is written")
    parser.add_argument(
        "--resume", action="store_true", help="go on from the run that was last saved in --out"
    )
    parser.add_argument("--brief", action="store_true", help="run a few steps, and do not judge the score")
    args = parser.parse_args()
    torch.manual_seed(args.seed)
    torch.set_num_threads(1)
    updates = 10 if args.brief else UPDATES

    path = args.dataset or args.out / "action_chunks.hdf5"
    if not args.dataset:
        record(path, args.seed)
    buffer, held_out = load(path, args.out / "frames", args.seed)
    policy = Policy(to_torch(buffer.sample_chunks(SAMPLE_SIZE, OFFSETS)))
    validation = to_torch(held_out.sample_chunks(SAMPLE_SIZE, OFFSETS))
    # This reads two observations and eight actions for each row, all from one episode, and nothing else.
    epochs = ReplayDataset(buffer, BATCH_SIZE, replacement=False, seed=args.seed, offsets=OFFSETS)
    optimizer = torch.optim.Adam(policy.parameters(), 5e-3, fused=True)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, updates)
    run = {"epochs": epochs, "policy": policy, "optimizer": optimizer, "schedule": schedule}
    run_path = args.out / "action_chunks.pt"
    curve = restore(run, run_path) if args.resume else []

    batches = itertools.chain.from_iterable(itertools.repeat(epochs))  # Each pass is the next epoch.
    for update in trange(schedule.last_epoch + 1, updates + 1, desc="chunks"):
        loss = loss_on(policy, next(batches))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()
        if update % VALIDATE_EVERY == 0 or update in (1, updates):
            with torch.no_grad():
                curve.append((update, loss.item(), loss_on(policy, validation).item()))
            save(run, curve, run_path)

    plot_path = args.out / "action_chunks.png"
    plot(curve, plot_path)
    print(
        f"Held-out error: {curve[-1][2]:.3f} standard deviations, from {curve[0][2]:.3f}. Plot: {plot_path}"
    )
    if not args.dataset:
        score = evaluate(policy, 2**30 + 1000 * args.seed, 2 if args.brief else 50)
        print(f"Mean return on fresh episodes: {score:.1f} (goal {GOAL}).")
        if not args.brief and score < GOAL:
            sys.exit("The goal was missed.")


if __name__ == "__main__":
    try:
        main()
    except (ValueError, FileNotFoundError) as error:  # Such as a damaged dataset, or no run to resume.
        sys.exit(str(error))
