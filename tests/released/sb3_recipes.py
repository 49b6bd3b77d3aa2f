"""What was added to each kept Stable-Baselines3 buffer. Like `recipes`, it must stay as it is."""

import numpy as np
import optree
from gymnasium import spaces
from stable_baselines3 import DQN
from support import sb3_envs

from replaybank.integrations import sb3

NAMES = ["plain", "dict", "her", "prioritized"]
ENVS, SLOTS, ADDED = 2, 8, 13
CAMERA = spaces.Dict(
    {"frames": spaces.Box(0, 200, (2, 3), np.uint8), "speed": spaces.Box(-1000, 1000, (2,), np.float32)}
)


def model(name):
    options = {"buffer_size": ENVS * SLOTS, "gamma": 0.5}
    if name == "her":
        env = sb3_envs.envs(ENVS, sb3_envs.Counting)
        return sb3_envs.model(DQN, env, sb3.HerReplayBuffer, {"copy_info_dict": True}, **options)
    if name == "dict":
        env = sb3_envs.envs(ENVS, observation_space=CAMERA)
        stacks = {"frame_stack": {"frames": 2}, "n_steps": 3, "gamma": 0.5}
        return sb3_envs.model(DQN, env, sb3.ReplayBuffer, stacks, **options)
    if name == "prioritized":
        return sb3_envs.model(sb3.PrioritizedDQN, sb3_envs.envs(ENVS), **options)
    return sb3_envs.model(DQN, sb3_envs.envs(ENVS), sb3.ReplayBuffer, **options)


def observe(name, at):
    if name == "her":
        return {
            "observation": np.float32([at]),
            "achieved_goal": np.float32([at]),
            "desired_goal": -np.ones(1, "f"),
        }
    if name == "dict":
        return {"frames": np.uint8([[at] * 3, [at + 1] * 3]), "speed": np.float32([at, -at])}
    return np.float32([at, -at, 1]) / 256


def arguments(name, time):
    """Those of `add`. Episode e of env 0 passes 10e to 10e + 3 and terminates. Env 1 is 100 ahead, and times out."""
    at = [time // 3 * 10 + time % 3 + 100 * env for env in range(ENVS)]
    obs, next_obs = (
        optree.tree_map(lambda *leaves: np.stack(leaves), *(observe(name, x + ahead) for x in at))
        for ahead in (0, 1)
    )
    done = np.full(ENVS, time % 3 == 2)
    infos = [{"bonus": 1000 * x, "TimeLimit.truncated": bool(done[env] and env)} for env, x in enumerate(at)]
    return obs, next_obs, np.array(at) % 2, -np.float32(at), done, infos


def fill(name, buffer):
    """Add, to our buffer or to SB3's own, until the ring has wrapped."""
    if name == "plain":
        buffer.add(*arguments(name, 20))
        buffer.reset()
    for time in range(ADDED):
        buffer.add(*arguments(name, time))


PRIORITIES = np.arange(ENVS * SLOTS, dtype=np.float32) % 5 + 1
