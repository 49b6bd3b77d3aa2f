"""Small envs for the Stable-Baselines3 tests, and a way to compare its samples."""

import gymnasium
import numpy as np
import optree
from gymnasium import spaces
from stable_baselines3.common.env_util import make_vec_env

VECTOR = spaces.Box(-1, 1, (3,), np.float32)
CHOICE = spaces.Discrete(2)
SMALL = {"learning_starts": 10, "batch_size": 8, "train_freq": 20, "seed": 0, "device": "cpu"}


class Noise(gymnasium.Env):
    """Random observations and rewards. Episodes terminate, hit a time limit, or do both at once."""

    def __init__(self, observation_space=VECTOR, action_space=CHOICE, limit=4):
        self.limit = limit
        self.observation_space, self.action_space = observation_space, action_space

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        if seed is not None:
            self.observation_space.seed(seed)
        self.time = 0
        return self.observation_space.sample(), {}

    def step(self, action):
        self.time += 1
        reward, terminated = self.np_random.normal(), self.np_random.random() < 0.8 / self.limit
        return self.observation_space.sample(), reward, terminated, self.time == self.limit, {}


class Counting(gymnasium.Env):
    """Episode e achieves the goals 10e, 10e + 1, ... 10e + 3, and desires -1."""

    observation_space = spaces.Dict(
        {
            key: spaces.Box(-1, 1000, (1,), np.float32)
            for key in ("observation", "achieved_goal", "desired_goal")
        }
    )
    action_space = CHOICE
    at = -10

    def observe(self):
        here = np.float32([self.at])
        return {"observation": here, "achieved_goal": here, "desired_goal": np.float32([-1])}

    def reset(self, *, seed=None, options=None):
        self.at = self.at // 10 * 10 + 10
        return self.observe(), {}

    def step(self, action):
        self.at += 1
        info = {"bonus": 1000 * self.at}
        return self.observe(), -1.0 - self.at, False, self.at % 10 == 3, info

    def compute_reward(self, achieved, desired, infos):
        return (desired - achieved)[:, 0] + [info.get("bonus", 0) for info in infos]


def envs(count=1, kind=Noise, **options):
    return make_vec_env(kind, count, seed=0, env_kwargs=options)


def model(algorithm, env, kind=None, buffer_options=None, **options):
    policy = "MultiInputPolicy" if isinstance(env.observation_space, spaces.Dict) else "MlpPolicy"
    options = {"buffer_size": 50, "policy_kwargs": {"net_arch": [4]}, **SMALL, **options}
    return algorithm(policy, env, replay_buffer_class=kind, replay_buffer_kwargs=buffer_options, **options)


def arrays(samples):
    return optree.tree_map(lambda tensor: tensor.numpy(), samples)


def rows(samples):
    """The set of a sample's rows, each as a tuple of all its numbers."""
    columns = [leaf.reshape(len(leaf), -1).astype(float) for leaf in optree.tree_leaves(arrays(samples))]
    return set(map(tuple, np.unique(np.concatenate(columns, axis=1), axis=0).tolist()))
