"""Behaviour cloning in PyTorch from an offline dataset of any format that replaybank reads.

By default it first records its own: 100 episodes of a noisy hand-written controller on Pendulum.

Score: on that dataset, the cloned policy averages -250 or more over 50 fresh episodes (random actions get
about -1200). With --dataset it reports the error on held-out episodes, and with --env the return too.
"""

import argparse
import sys
from pathlib import Path

import gymnasium
import numpy as np
import torch
from matplotlib.figure import Figure
from torch import nn
from tqdm import trange

import replaybank as rb
from replaybank import datasets
from replaybank.integrations.gymnasium import Stepper

ENV = "Pendulum-v1"
RECORDED_ENVS = 100
RECORDED_STEPS = 200  # Pendulum's time limit: one episode from each env.
NOISE = 0.5
UPDATES = 3_000
BATCH_SIZE = 256
VALIDATE_EVERY = 100
HELD_OUT_EVERY = 10  # One episode in this many is kept out of training.
GOAL = -250
FIELDS = {"obs": 0, "action": 0, "extras": 0}  # Chunks of one step. Imitation needs no rewards or discounts.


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
        buffer.add(*env.step(np.clip(action, -2, 2).astype(np.float32)))
    datasets.write_d4rl(buffer, path, overwrite=True)


def flat(obs, axes: int = 1) -> np.ndarray:
    """Join an observation, which may be a dict of arrays, into one vector after its leading `axes`."""
    if isinstance(obs, dict):
        return np.concatenate([flat(obs[key], axes) for key in sorted(obs)], axis=-1)
    return np.reshape(obs, (*np.shape(obs)[:axes], -1)).astype(np.float32)


def evaluate(act, env_id: str, seed: int, episodes: int = 50) -> float:
    """Average the return of each env's first episode."""
    env = gymnasium.make_vec(env_id, episodes)
    obs, _ = env.reset(seed=seed)
    returns, playing = np.zeros(episodes), np.ones(episodes, bool)
    while playing.any():
        action = act(obs).reshape(env.action_space.shape)
        if isinstance(env.action_space, gymnasium.spaces.Box):
            action = np.clip(action, env.action_space.low, env.action_space.high)
        obs, reward, terminated, truncated, _ = env.step(action)
        returns += reward * playing
        playing &= ~(terminated | truncated)
    return returns.mean()


def plot(curve: list[tuple[int, float, float]], loss_name: str, path: Path) -> None:
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    updates, training, held_out = zip(*curve, strict=True)
    axes.plot(updates, training, label="training batch")
    axes.plot(updates, held_out, label="held-out episodes")
    axes.set(title="Behaviour cloning", xlabel="updates", ylabel=loss_name)
    axes.legend()
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dataset", type=Path, help="a file or folder; by default one is recorded")
    parser.add_argument("--env", help="the Gymnasium id of the dataset's env, to score the policy in")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--out", type=Path, default=Path("out"), help="the folder for the plot and recording")
    parser.add_argument("--brief", action="store_true", help="run a few steps, and do not judge the score")
    args = parser.parse_args()
    torch.manual_seed(args.seed)
    torch.set_num_threads(1)
    updates = 10 if args.brief else UPDATES

    path, env_id = args.dataset, args.env
    if path is None:
        path, env_id = args.out / "offline_bc.hdf5", ENV
        record(path, args.seed)
    try:
        dataset = datasets.read(path, extras=False)
    except ValueError as error:
        sys.exit(str(error))
    print(
        f"{path}: {dataset.num_steps:,} steps, {len(dataset):,} episodes, mean return {dataset.returns.mean():.1f}."
    )
    for finding in dataset.report():
        if finding.suspicious:
            print(f"Suspicious: {finding}")
    if "action" not in dataset.fields or len(dataset) < 2:
        sys.exit("This example needs two episodes or more, with actions that are one array.")

    mean, std = flat(dataset.obs_mean, 0), flat(dataset.obs_std, 0) + 1e-3
    numbers = iter(range(len(dataset)))

    def normalised(obs) -> np.ndarray:
        return (flat(obs) - mean) / std

    def prepare(episode: rb.Step) -> rb.Step:
        # Whole episodes are held out: a step's neighbours are too like it to test anything.
        held_out = np.full(len(episode.reward), next(numbers) % HELD_OUT_EVERY == 0)
        obs, next_obs = normalised(episode.obs), normalised(episode.next_obs)
        return episode._replace(obs=obs, next_obs=next_obs, extras={"held_out": held_out})

    buffer = rb.ReplayBuffer.from_dataset(dataset, transform=prepare, seed=args.seed)
    validation = buffer.sample_chunks(4096 * HELD_OUT_EVERY if len(mean) < 1000 else 1024, FIELDS).data

    action = dataset.fields["action"]
    discrete = action.dtype.kind in "iu" and action.shape in [(), (1,)]
    outputs = (
        1 + max(int(part.action.max()) for part in dataset.chunks()) if discrete else np.prod(action.shape)
    )
    policy = nn.Sequential(
        nn.Linear(len(mean), 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, int(outputs))
    )
    optimizer = torch.optim.Adam(policy.parameters(), 3e-3)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, updates)

    def loss_on(batch: dict, rows: np.ndarray) -> torch.Tensor:
        predicted, taken = (
            policy(torch.from_numpy(batch["obs"][rows])),
            torch.from_numpy(flat(batch["action"])[rows]),
        )
        if discrete:
            return nn.functional.cross_entropy(predicted, taken[:, 0].long())
        return nn.functional.mse_loss(predicted, taken)

    curve = []
    for update in trange(1, updates + 1, desc="BC"):
        batch = buffer.sample_chunks(BATCH_SIZE, FIELDS).data
        loss = loss_on(batch, ~batch["extras"]["held_out"])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()
        if update % VALIDATE_EVERY == 0 or update in (1, updates):
            with torch.no_grad():
                curve.append(
                    (update, loss.item(), loss_on(validation, validation["extras"]["held_out"]).item())
                )

    loss_name, plot_path = "cross-entropy" if discrete else "mean squared error", args.out / "offline_bc.png"
    plot(curve, loss_name, plot_path)
    print(f"Held-out {loss_name}: {curve[-1][2]:.4f}, from {curve[0][2]:.4f}. Plot: {plot_path}")

    @torch.no_grad()
    def act(obs) -> np.ndarray:
        predicted = policy(torch.from_numpy(normalised(obs))).numpy()
        return predicted.argmax(1) if discrete else predicted

    if env_id:
        score = evaluate(act, env_id, 2**30 + 1000 * args.seed, 2 if args.brief else 50)
        print(f"Mean return on fresh episodes: {score:.1f}" + ("." if args.dataset else f" (goal {GOAL})."))
        if not args.dataset and not args.brief and score < GOAL:
            sys.exit("The goal was missed.")


if __name__ == "__main__":
    main()
