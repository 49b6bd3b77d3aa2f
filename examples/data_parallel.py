"""Prioritized DQN on Catch, with envs and a shard of the buffer on every device, and gradients averaged.

Halfway it saves the sharded buffer, and goes on with the one that it loads. A CPU acts as four devices.

Score: the greedy policy catches 95% or more of 1,000 fresh balls.
"""

import argparse
import sys
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from matplotlib.figure import Figure
from tqdm import trange

import replaybank.jax as rbx
from replaybank.jax import sharding

ROWS, COLUMNS = 10, 5
ENVS = 8  # On each device, as are the batch and the capacity.
BATCH_SIZE = 32
CAPACITY = 10_000
EPOCHS = 20
EPOCH_STEPS = 60
GAMMA = 0.95
EXPLORE = 0.2
GOAL = 0.95

buffer = rbx.ReplayBuffer(CAPACITY, ENVS, sampler=rbx.Prioritized(), episode_length=ROWS - 1)
optimizer = optax.adam(3e-3)


def new_games(key: jax.Array, count: int) -> jax.Array:
    """`[count, 3]`: the ball's row and column, and the paddle's column. This is also the observation."""
    ball, paddle = jax.random.randint(key, (2, count), 0, COLUMNS)
    return jnp.stack([jnp.zeros_like(ball), ball, paddle], axis=1)


def play(games: jax.Array, action: jax.Array) -> rbx.Step:
    row, ball, paddle = games[:, 0] + 1, games[:, 1], jnp.clip(games[:, 2] + action - 1, 0, COLUMNS - 1)
    landed = row == ROWS - 1
    reward = jnp.where(ball == paddle, 1.0, -1.0) * landed
    return rbx.Step(games, action, reward, jnp.stack([row, ball, paddle], axis=1), landed)


def q_values(params: dict, games: jax.Array) -> jax.Array:
    features = jax.nn.one_hot(games, ROWS).reshape(len(games), -1)
    return jax.nn.relu(features @ params["hidden"]) @ params["out"]


@jax.jit
def catch_rate(params: dict, key: jax.Array) -> jax.Array:
    def move(games, _):
        step = play(games, q_values(params, games).argmax(1))
        return step.next_obs, step.reward

    _, rewards = jax.lax.scan(move, new_games(key, 1000), length=ROWS - 1)
    return (rewards[-1] > 0).mean()


class Learner(NamedTuple):
    """The same on every device."""

    params: dict
    target_params: dict
    optimizer_state: Any


def act_and_learn(carry: tuple, key: jax.Array) -> tuple[tuple, None]:
    learner, state, games = carry
    own_key = jax.random.fold_in(key, jax.lax.axis_index("device"))
    explore_key, action_key, game_key, sample_key = jax.random.split(own_key, 4)
    explore = jax.random.bernoulli(explore_key, EXPLORE, (ENVS,))
    greedy = q_values(learner.params, games).argmax(1)
    step = play(games, jnp.where(explore, jax.random.randint(action_key, (ENVS,), 0, 3), greedy))
    games = jnp.where(step.terminated[:, None], new_games(game_key, ENVS), step.next_obs)

    state = buffer.add(state, step)
    # As buffer.sample, with weights that make the four parts one batch from one buffer.
    batch = sharding.sample(buffer, state, sample_key, BATCH_SIZE, gamma=GAMMA, axis="device")
    target = batch.reward + batch.discount * q_values(learner.target_params, batch.next_obs).max(1)

    def loss(params: dict) -> tuple[jax.Array, jax.Array]:
        error = q_values(params, batch.obs)[jnp.arange(BATCH_SIZE), batch.action] - target
        # The gradient of the mean over devices is the same on all of them.
        return jax.lax.pmean((batch.weight * error**2).mean(), "device"), error

    grads, error = jax.grad(loss, has_aux=True)(learner.params)
    state = buffer.update_priorities(state, batch.ids, jnp.abs(error))
    updates, optimizer_state = optimizer.update(grads, learner.optimizer_state)
    params = optax.apply_updates(learner.params, updates)
    target_params = optax.incremental_update(params, learner.target_params, 0.05)
    return (Learner(params, target_params, optimizer_state), state, games), None


def epoch(learner: Learner, state: rbx.State, games: jax.Array, keys: jax.Array) -> tuple:
    """What each device runs."""
    (learner, state, games), _ = jax.lax.scan(act_and_learn, (learner, sharding.local(state), games), keys)
    return learner, sharding.stacked(state), games


def plot(rates: list[float], devices: int, path: Path) -> None:
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    axes.plot(np.arange(1, len(rates) + 1) * EPOCH_STEPS, rates, label="greedy policy")
    axes.axhline(GOAL, color="gray", linestyle="--", label="goal")
    axes.set(title=f"Prioritized DQN on Catch, {devices} devices", xlabel="updates", ylabel="share caught")
    axes.legend()
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--out", type=Path, default=Path("out"), help="the folder for the plot")
    parser.add_argument("--brief", action="store_true", help="run a few steps, and do not judge the score")
    args = parser.parse_args()
    epochs = 1 if args.brief else EPOCHS

    jax.config.update("jax_num_cpu_devices", 4)  # Before JAX's first use of a device.
    mesh = Mesh(jax.devices(), ("device",))
    specs = (P(), P("device"), P("device"))
    train = jax.jit(
        jax.shard_map(epoch, mesh=mesh, in_specs=(*specs, P()), out_specs=specs), donate_argnums=1
    )

    rng = np.random.default_rng(args.seed)
    train_key, game_key, curve_key, test_key = jax.random.split(jax.random.key(args.seed), 4)
    shapes = {"hidden": (3 * ROWS, 64), "out": (64, 3)}
    params = {
        name: rng.normal(0, shape[0] ** -0.5, shape).astype(np.float32) for name, shape in shapes.items()
    }
    learner = jax.device_put(Learner(params, params, optimizer.init(params)), NamedSharding(mesh, P()))
    games = jax.device_put(new_games(game_key, ENVS * mesh.size), NamedSharding(mesh, P("device")))
    obs = np.zeros(3, np.int32)
    state = sharding.init(buffer, rbx.Step(obs, 0, 0.0, obs, False), mesh)

    rates = []
    for number in trange(epochs, desc=f"DQN on {mesh.size} devices"):
        keys = jax.random.split(jax.random.fold_in(train_key, number), EPOCH_STEPS)
        learner, state, games = train(learner, state, games, keys)
        rates.append(float(catch_rate(jax.device_get(learner.params), curve_key)))
        if number + 1 == EPOCHS // 2:
            with tempfile.TemporaryDirectory() as folder:
                sharding.save(buffer, state, folder)
                _, state = sharding.load(folder, mesh)

    path, score = args.out / "data_parallel.png", float(catch_rate(jax.device_get(learner.params), test_key))
    plot(rates, mesh.size, path)
    print(f"Steps in each shard: {jax.vmap(buffer.size)(state).tolist()}.")
    print(f"Caught {score:.1%} of 1,000 fresh balls (goal {GOAL:.0%}). Plot: {path}")
    if not args.brief and score < GOAL:
        sys.exit("The goal was missed.")


if __name__ == "__main__":
    main()
