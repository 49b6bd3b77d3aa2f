"""PPO on a pendulum swing-up, compiled whole, with `gae` and `minibatches`.

Every episode ends at the time limit, so each must bootstrap from its true final observation.

Score: the final policy's mean action averages -250 or more over 100 fresh episodes. A random policy gets
about -1200.
"""

import argparse
import itertools
import sys
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.scipy.stats import norm
from matplotlib.figure import Figure
from tqdm import tqdm

import replaybank.jax as rbx

NUM_ENVS = 64
NUM_STEPS = 64
ROLLOUTS = 60
EPOCHS = 4
BATCH_SIZE = 256
LEARNING_RATE = 1.5e-3
GAMMA = 0.95
GAE_LAMBDA = 0.9
CLIP = 0.2
TIME_LIMIT = 200
GOAL = -250


class Env(NamedTuple):
    """A batch of pendulums with the dynamics of Gymnasium's Pendulum-v1. Angle 0 is upright."""

    angle: jax.Array
    spin: jax.Array
    time: jax.Array

    @property
    def obs(self) -> jax.Array:
        return jnp.stack([jnp.cos(self.angle), jnp.sin(self.angle), self.spin / 4], axis=1)


def env_reset(key: jax.Array, count: int) -> Env:
    angle, spin = jax.random.uniform(key, (2, count), minval=-1)
    return Env(jnp.pi * angle, spin, jnp.zeros(count, int))


def env_step(env: Env, action: jax.Array) -> tuple[Env, rbx.Step]:
    torque = jnp.clip(action, -2, 2)
    tilt = (env.angle + jnp.pi) % (2 * jnp.pi) - jnp.pi
    reward = -(tilt**2 + 0.1 * env.spin**2 + 0.001 * torque**2)
    spin = jnp.clip(env.spin + 0.05 * (15 * jnp.sin(env.angle) + 3 * torque), -8, 8)
    after = Env(env.angle + 0.05 * spin, spin, env.time + 1)
    terminated = jnp.zeros(len(action), bool)
    return after, rbx.Step(env.obs, action, reward, after.obs, terminated, after.time >= TIME_LIMIT)


def init_mlp(key: jax.Array, sizes: tuple[int, ...] = (3, 64, 64, 1)) -> list:
    return [
        (jax.random.uniform(jax.random.fold_in(key, i), (m, n), minval=-1) / m**0.5, jnp.zeros(n))
        for i, (m, n) in enumerate(itertools.pairwise(sizes))
    ]


def mlp(layers: list, x: jax.Array) -> jax.Array:
    for weight, bias in layers[:-1]:
        x = jnp.tanh(x @ weight + bias)
    weight, bias = layers[-1]
    return (x @ weight + bias)[..., 0]


def policy(params: dict, obs: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Give the mean and the standard deviation of the action."""
    return mlp(params["actor"], obs), jnp.exp(params["log_std"])


def value(params: dict, obs: jax.Array) -> jax.Array:
    # Returns grow as 1 / (1 - GAMMA), and a network learns outputs near 1 fastest.
    return mlp(params["critic"], obs) / (1 - GAMMA)


def collect(params: dict, env: Env, key: jax.Array) -> tuple[Env, rbx.Step]:
    """Run every env for NUM_STEPS. The steps are `[time, env, ...]`."""

    def act(env, key):
        action_key, reset_key = jax.random.split(key)
        mean, std = policy(params, env.obs)
        action = mean + std * jax.random.normal(action_key, mean.shape)
        env, step = env_step(env, action)
        # The reset comes after the step is recorded, so `next_obs` stays the true final observation.
        fresh = env_reset(reset_key, NUM_ENVS)
        env = jax.tree.map(lambda new, old: jnp.where(step.truncated, new, old), fresh, env)
        return env, step._replace(extras={"log_prob": norm.logpdf(action, mean, std)})

    return jax.lax.scan(act, env, jax.random.split(key, NUM_STEPS))


def ppo_loss(params: dict, batch: rbx.Batch) -> jax.Array:
    steps, advantage, returns = batch.data
    ratio = jnp.exp(norm.logpdf(steps.action, *policy(params, steps.obs)) - steps.extras["log_prob"])
    actor_loss = -jnp.minimum(ratio * advantage, jnp.clip(ratio, 1 - CLIP, 1 + CLIP) * advantage)
    critic_loss = (value(params, steps.obs) - returns) ** 2
    # The last batch is padded if BATCH_SIZE does not divide the rollout.
    return jnp.mean(actor_loss + critic_loss, where=batch.mask)


def evaluate(params: dict, key: jax.Array, episodes: int = 100) -> jax.Array:
    def play(env, _):
        env, step = env_step(env, policy(params, env.obs)[0])
        return env, step.reward

    _, rewards = jax.lax.scan(play, env_reset(key, episodes), length=TIME_LIMIT)
    return rewards.sum(0).mean()


def train(key: jax.Array, rollouts: int, on_rollout) -> tuple[jax.Array, jax.Array]:
    """Return the mean reward of each rollout, and the final policy's score."""
    actor_key, critic_key, env_key, train_key, test_key = jax.random.split(key, 5)
    params = {"actor": init_mlp(actor_key), "critic": init_mlp(critic_key), "log_std": jnp.zeros(())}
    updates = rollouts * EPOCHS * -(-NUM_STEPS * NUM_ENVS // BATCH_SIZE)
    schedule = optax.linear_schedule(LEARNING_RATE, 0.0, updates)
    optimizer = optax.chain(optax.clip_by_global_norm(0.5), optax.adam(schedule))

    def learn(learner, batch):
        params, optimizer_state = learner
        change, optimizer_state = optimizer.update(jax.grad(ppo_loss)(params, batch), optimizer_state)
        return (optax.apply_updates(params, change), optimizer_state), None

    def iteration(carry, key):
        learner, env = carry
        params, _ = learner
        collect_key, shuffle_key = jax.random.split(key)
        env, steps = collect(params, env, collect_key)
        advantage, returns = rbx.gae(
            steps.reward,
            value(params, steps.obs),
            value(params, steps.next_obs),
            steps.terminated,
            steps.truncated,
            gamma=GAMMA,
            gae_lambda=GAE_LAMBDA,
        )
        data = steps, jax.nn.standardize(advantage, axis=(0, 1)), returns

        def epoch(learner, key):
            return jax.lax.scan(learn, learner, rbx.minibatches(data, BATCH_SIZE, key=key))

        learner, _ = jax.lax.scan(epoch, learner, jax.random.split(shuffle_key, EPOCHS))
        jax.debug.callback(on_rollout)
        return (learner, env), steps.reward.mean()

    # Staggered clocks put every stage of an episode into every rollout.
    env = env_reset(env_key, NUM_ENVS)._replace(time=jnp.arange(NUM_ENVS) * TIME_LIMIT // NUM_ENVS)
    start = (params, optimizer.init(params)), env
    ((params, _), _), rewards = jax.lax.scan(iteration, start, jax.random.split(train_key, rollouts))
    return rewards, evaluate(params, test_key)


def plot(rewards: np.ndarray, path: Path) -> None:
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    steps = np.arange(1, len(rewards) + 1) * NUM_STEPS * NUM_ENVS
    axes.plot(steps, rewards * TIME_LIMIT, label="training rollouts")
    axes.axhline(GOAL, color="gray", linestyle="--", label="goal")
    axes.set(title="PPO on a pendulum, compiled whole", xlabel="env steps", ylabel="reward per 200 steps")
    axes.legend()
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--out", type=Path, default=Path("out"), help="the folder for the plot")
    parser.add_argument("--brief", action="store_true", help="run a few steps, and do not judge the score")
    args = parser.parse_args()
    rollouts = 2 if args.brief else ROLLOUTS

    with tqdm(total=rollouts, desc="PPO") as bar:
        run = jax.jit(lambda key: train(key, rollouts, on_rollout=lambda: bar.update()))
        rewards, score = jax.device_get(run(jax.random.key(args.seed)))

    path = args.out / "ppo_jax.png"
    plot(rewards, path)
    print(f"Mean return over 100 fresh episodes: {score:.1f} (goal {GOAL}). Plot: {path}")
    if not args.brief and not score >= GOAL:
        sys.exit("The goal was missed.")


if __name__ == "__main__":
    main()
