"""Double DQN on CartPole with the env, the buffer and the learner in one compiled loop, over four seeds.

Score: for every seed, the network that did best in validation averages 400 or more (of 500) over 20 fresh
episodes.
"""

import argparse
import functools
import itertools
import sys
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from matplotlib.figure import Figure
from tqdm import tqdm

import replaybank.jax as rbx

NUM_SEEDS = 4
NUM_ENVS = 64
EPOCHS = 50
EPOCH_STEPS = 50  # Each is one step of every env, and one update.
BATCH_SIZE = 128
GAMMA = 0.99
N_STEP = 10
EXPLORE_STEPS = 1_000
TARGET_RATE = 0.02
TIME_LIMIT = 500
OBS_SCALE = np.float32([2, 1, 10, 1])  # Small offsets in position and angle decide an episode.
GOAL = 400

# Both are constants. What changes is in `Agent`, so `vmap` gives each seed a buffer of its own.
buffer = rbx.ReplayBuffer(128_000, NUM_ENVS, episode_length=16)  # With this, each observation is stored once.
optimizer = optax.adam(optax.linear_schedule(2e-3, 0.0, EPOCHS * EPOCH_STEPS))


class Env(NamedTuple):
    """A batch of CartPoles (Barto, Sutton and Anderson 1983)."""

    obs: jax.Array  # [env, 4]: position, velocity, angle, angular velocity
    time: jax.Array  # [env]


def env_reset(key: jax.Array, count: int) -> Env:
    return Env(jax.random.uniform(key, (count, 4), minval=-0.05, maxval=0.05), jnp.zeros(count, int))


def env_step(env: Env, action: jax.Array) -> tuple[Env, rbx.Step]:
    _, velocity, angle, spin = env.obs.T
    sin, cos = jnp.sin(angle), jnp.cos(angle)
    push = (jnp.where(action == 1, 10.0, -10.0) + 0.05 * spin**2 * sin) / 1.1
    spin_rate = (9.8 * sin - cos * push) / (0.5 * (4 / 3 - 0.1 * cos**2 / 1.1))
    acceleration = push - 0.05 * spin_rate * cos / 1.1
    obs = env.obs + 0.02 * jnp.stack([velocity, acceleration, spin, spin_rate], axis=1)
    fell = (jnp.abs(obs[:, 0]) > 2.4) | (jnp.abs(obs[:, 2]) > np.radians(12))
    time = env.time + 1
    return Env(obs, time), rbx.Step(env.obs, action, jnp.ones(len(obs)), obs, fell, time >= TIME_LIMIT)


def env_restart(env: Env, done: jax.Array, key: jax.Array) -> Env:
    fresh = env_reset(key, len(done))
    return Env(jnp.where(done[:, None], fresh.obs, env.obs), jnp.where(done, fresh.time, env.time))


def init_network(key: jax.Array, sizes: tuple[int, ...] = (4, 64, 64, 3)) -> list:
    return [
        (jax.random.uniform(jax.random.fold_in(key, i), (m, n), minval=-1) / m**0.5, jnp.zeros(n))
        for i, (m, n) in enumerate(itertools.pairwise(sizes))
    ]


def q_values(params: list, x: jax.Array) -> jax.Array:
    x = x * OBS_SCALE
    for weight, bias in params[:-1]:
        x = jax.nn.relu(x @ weight + bias)
    weight, bias = params[-1]
    value, advantage = jnp.split(x @ weight + bias, [1], axis=1)
    # A dueling head. Values reach 100, and a network learns small outputs fastest.
    return 10 * value + advantage - advantage.mean(1, keepdims=True)


def evaluate(params: list, key: jax.Array, episodes: int = 20) -> jax.Array:
    """Average the return of each env's first episode under the greedy policy."""

    def play(carry, _):
        env, playing = carry
        env, step = env_step(env, q_values(params, env.obs).argmax(1))
        return (env, playing & ~step.terminated), step.reward * playing

    _, rewards = jax.lax.scan(play, (env_reset(key, episodes), jnp.ones(episodes, bool)), length=TIME_LIMIT)
    return rewards.sum(0).mean()


class Agent(NamedTuple):
    params: list
    target_params: list
    optimizer_state: Any
    buffer_state: Any
    env: Env
    key: jax.Array


def init_agent(key: jax.Array) -> Agent:
    key, network_key, env_key = jax.random.split(key, 3)
    params = init_network(network_key)
    example = rbx.Step(obs=jnp.zeros(4), action=0, reward=0.0, next_obs=jnp.zeros(4), terminated=False)
    env = env_reset(env_key, NUM_ENVS)
    return Agent(params, params, optimizer.init(params), buffer.init(example), env, key)


def td_loss(params: list, target_params: list, batch: rbx.Transitions) -> jax.Array:
    rows = jnp.arange(BATCH_SIZE)
    best = q_values(params, batch.next_obs).argmax(1)
    target = batch.reward + batch.discount * q_values(target_params, batch.next_obs)[rows, best]
    return (batch.weight * optax.l2_loss(q_values(params, batch.obs)[rows, batch.action], target)).mean()


def act_and_learn(agent: Agent, t: jax.Array) -> tuple[Agent, None]:
    key, explore_key, env_key, sample_key = jax.random.split(agent.key, 4)
    chance, coin = jax.random.uniform(explore_key, (2, NUM_ENVS))
    explore = chance < jnp.maximum(0.05, 1 - t / EXPLORE_STEPS)
    action = jnp.where(explore, coin < 0.5, q_values(agent.params, agent.env.obs).argmax(1))
    env, step = env_step(agent.env, action)
    env = env_restart(env, step.terminated | step.truncated, env_key)

    # Add first, and sample from the state that comes back. In the other order XLA may keep the old state
    # for the read, by copying the whole buffer on every step.
    buffer_state = buffer.add(agent.buffer_state, step)
    batch = buffer.sample(buffer_state, sample_key, BATCH_SIZE, gamma=GAMMA, n_step=N_STEP)

    grads = jax.grad(td_loss)(agent.params, agent.target_params, batch)
    updates, optimizer_state = optimizer.update(grads, agent.optimizer_state)
    params = optax.apply_updates(agent.params, updates)
    target_params = optax.incremental_update(params, agent.target_params, TARGET_RATE)
    return Agent(params, target_params, optimizer_state, buffer_state, env, key), None


def train(agent: Agent, key: jax.Array, epochs: int, on_epoch) -> tuple[Agent, jax.Array, jax.Array]:
    """Return the last agent, the validation return of each epoch, and the best network's fresh score."""
    validation_key, test_key = jax.random.split(key)

    def epoch(carry, times):
        agent, best, best_return = carry
        agent, _ = jax.lax.scan(act_and_learn, agent, times)
        jax.debug.callback(on_epoch)
        validation = evaluate(agent.params, validation_key)
        best = jax.tree.map(functools.partial(jnp.where, validation >= best_return), agent.params, best)
        return (agent, best, jnp.maximum(validation, best_return)), validation

    times = jnp.arange(epochs * EPOCH_STEPS).reshape(epochs, EPOCH_STEPS)
    (agent, best, _), curve = jax.lax.scan(epoch, (agent, agent.params, 0.0), times)
    return agent, curve, evaluate(best, test_key)


def plot(curves: np.ndarray, path: Path) -> None:
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    steps = np.arange(1, curves.shape[1] + 1) * EPOCH_STEPS * NUM_ENVS
    for number, curve in enumerate(curves):
        axes.plot(steps, curve, label=f"run {number}")
    axes.axhline(GOAL, color="gray", linestyle="--", label="goal")
    axes.set(title="DQN on CartPole, compiled whole", xlabel="env steps", ylabel="validation return")
    axes.legend()
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--out", type=Path, default=Path("out"), help="the folder for the plot")
    parser.add_argument("--brief", action="store_true", help="run a few steps, and do not judge the score")
    args = parser.parse_args()
    epochs = 2 if args.brief else EPOCHS

    agent_keys, evaluation_keys = jax.random.split(jax.random.key(args.seed), (2, NUM_SEEDS))
    agents = jax.jit(jax.vmap(init_agent))(agent_keys)
    stored = sum(leaf.nbytes for leaf in jax.tree.leaves(agents.buffer_state))

    with tqdm(total=epochs, desc=f"DQN x {NUM_SEEDS}") as bar:
        run = jax.vmap(functools.partial(train, epochs=epochs, on_epoch=lambda: bar.update()))
        # Donating the agents, and returning them, lets XLA write the buffers in place.
        compiled = jax.jit(run, donate_argnums=0).lower(agents, evaluation_keys).compile()
        agents, curves, scores = jax.block_until_ready(compiled(agents, evaluation_keys))

    # A copy of the buffers would show up as scratch memory.
    scratch = compiled.memory_analysis().temp_size_in_bytes
    print(f"Buffers: {stored / 1e6:.1f} MB. Scratch on {jax.default_backend()}: {scratch / 1e6:.1f} MB.")

    path = args.out / "dqn_jax.png"
    plot(np.asarray(curves), path)
    shown = ", ".join(f"{score:.1f}" for score in scores.tolist())
    print(f"Mean returns over 20 fresh episodes: {shown} (goal {GOAL}). Plot: {path}")
    if not args.brief and min(scores.tolist()) < GOAL:
        sys.exit("The goal was missed.")


if __name__ == "__main__":
    main()
