"""Stand-ins for simulators that need a GPU, and the manual's adapter for rsl_rl.

All run one scripted task, and differ as their models do in spaces, resets and infos. They were written from the
sources of Isaac Lab 2.3.2 (and later versions' `compute_final_obs`), ManiSkill 3.0.1, mjlab 1.6.1 and MuJoCo
Playground 0.2.0. They use no operation that waits for a device, unless their model's interface needs one.
"""

import re
from pathlib import Path
from types import SimpleNamespace

import gymnasium
import pytest
import torch
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space

ENVS = 3
# Env 0 is truncated after 2 steps, env 1 terminates after 3, and env 2 does both after 4.
LENGTHS, TERMINATES, TRUNCATES = [2, 3, 4], [False, True, True], [True, False, True]


def true_steps(env, count):
    """An env's first steps, as (obs, next_obs, terminated, truncated). Episode e counts up from 100 e."""
    steps = []
    for number in range(count):
        episode, time = divmod(number, LENGTHS[env])
        last, obs = time + 1 == LENGTHS[env], 100 * episode + time
        steps.append((obs, obs + 1, last and TERMINATES[env], last and TRUNCATES[env]))
    return steps


def box(size):
    return spaces.Box(-1e6, 1e6, (size,))


class Task:
    """Overwrites, at every call, each tensor that it has returned and the action that it was given."""

    num_envs = ENVS

    def __init__(self, device="cpu"):
        self.device = torch.device(device)
        self.script = [torch.tensor(column, device=device) for column in (LENGTHS, TERMINATES, TRUNCATES)]
        self.count, self.reward = torch.zeros(2, ENVS, device=device)
        self.terminated, self.truncated = torch.zeros(2, ENVS, dtype=torch.bool, device=device)
        self.groups = {
            "policy": torch.zeros(ENVS, 3, device=device),
            "critic": torch.zeros(ENVS, 5, device=device),
        }
        self.extras = {}

    def observe(self):
        for group in self.groups.values():
            group.copy_(self.count.reshape(-1, *[1] * (group.ndim - 1)))
        return self.groups

    def advance(self, action):
        assert action.shape == (ENVS, 2) and action.device.type == self.device.type
        self.reward.copy_(action[:, 0])
        action.zero_()
        self.count += 1
        last = self.count % 100 == self.script[0]
        self.terminated.copy_(last & self.script[1])
        self.truncated.copy_(last & self.script[2])
        return last

    def restart(self, chosen):
        self.count.copy_(torch.where(chosen, self.count // 100 * 100 + 100, self.count))

    def restart_ids(self, ids):
        if ids is None:
            self.count.zero_()
        else:
            self.restart(torch.zeros_like(self.terminated).index_fill(0, ids, True))

    def copies(self):
        return {name: group.clone() for name, group in self.observe().items()}

    def result(self):
        return self.observe(), self.reward, self.terminated, self.truncated, self.extras


class IsaacLab(Task, gymnasium.Env):
    """`final_obs` is absent until the first reset, and then stays. A direct env's space is only the policy's."""

    is_vector_env = True

    def __init__(
        self, device="cpu", compute_final_obs=True, direct=False, declares_mode=True, key="final_obs"
    ):
        super().__init__(device)
        self.key, self.time = key if compute_final_obs else None, 0
        self.metadata = {"autoreset_mode": AutoresetMode.SAME_STEP} if declares_mode else {}
        self.single_observation_space = single = spaces.Dict(policy=box(3), critic=box(5))
        self.single_action_space = box(2)
        self.observation_space = batch_space(single["policy"] if direct else single, ENVS)
        self.action_space = batch_space(box(2), ENVS)

    def reset(self, seed=None, env_ids=None, options=None):
        self.restart_ids(env_ids)
        self.time = 0
        return self.observe(), self.extras

    def step(self, action):
        ended = self.advance(action)
        self.time += 1
        if self.key and any(self.time % length == 0 for length in LENGTHS):
            self.extras[self.key] = self.copies()
        self.restart(ended)
        return self.result()


class Mjlab(Task):
    """No Gymnasium class, not even for its spaces."""

    is_vector_env = True

    def __init__(self, device="cpu", auto_reset=True):
        super().__init__(device)
        self.cfg, self.metadata, self.unwrapped = SimpleNamespace(auto_reset=auto_reset), {}, self
        for prefix, lead in (("single_", ()), ("", (ENVS,))):
            policy, critic, action = (SimpleNamespace(shape=(*lead, n), dtype="float32") for n in (3, 5, 2))
            groups = SimpleNamespace(shape=lead, dtype="float32", spaces={"policy": policy, "critic": critic})
            vars(self).update({f"{prefix}observation_space": groups, f"{prefix}action_space": action})

    def reset(self, *, seed=None, env_ids=None, options=None):
        self.restart_ids(env_ids)
        self.extras["log"] = {"episode_length": 1.0}
        return self.observe(), self.extras

    def step(self, action):
        self.extras["log"] = {}
        ended = self.advance(action)
        if self.cfg.auto_reset:
            self.restart(ended)
        return self.result()


class ManiSkill(Task, gymnasium.Env):
    """The bare env, which never resets by itself."""

    reconfiguration_freq = 0

    def __init__(self, device="cpu"):
        super().__init__(device)
        self.metadata = {}
        self.single_observation_space = spaces.Dict(policy=box(3), critic=box(5))
        self.single_action_space = box(2)
        self.observation_space = batch_space(self.single_observation_space, ENVS)
        self.action_space = batch_space(box(2), ENVS)

    def reset(self, seed=None, options=None):
        self.restart_ids((options or {}).get("env_idx"))
        return self.observe(), {"count": self.count}

    def step(self, action):
        self.advance(torch.as_tensor(action))
        return *self.result()[:4], {"count": self.count}


class ManiSkillVectorEnv(VectorEnv):
    """Declares same-step mode even without `auto_reset`. `final_observation` is there only when an env ended."""

    def __init__(self, device="cpu", auto_reset=True):
        self._env, self.num_envs, self.auto_reset, self.time = ManiSkill(device), ENVS, auto_reset, 0
        for name in ("observation_space", "action_space", "single_observation_space", "single_action_space"):
            setattr(self, name, getattr(self._env, name))
        self.metadata = self._env.metadata
        self.metadata.update(autoreset_mode=AutoresetMode.SAME_STEP)

    @property
    def unwrapped(self):
        return self._env

    def reset(self, *, seed=None, options=None):
        return self._env.reset(seed, options)

    def step(self, action):
        _, reward, terminated, truncated, info = self._env.step(action)
        self.time += 1
        if self.auto_reset and any(self.time % length == 0 for length in LENGTHS):
            ended = terminated | truncated
            info = {"final_observation": self._env.copies(), "_final_observation": ended}
            self._env.restart(ended)
        return self._env.observe(), reward, terminated, truncated, info


class Playground(Task):
    """Its wrapper for rsl_rl: a TensorDict, and float flags. `time_outs` is 0 where the env also terminated."""

    num_actions = 2

    def get_observations(self):
        return pytest.importorskip("tensordict").TensorDict(self.observe(), batch_size=[ENVS])

    def step(self, action):
        ended = self.advance(action)
        self.restart(ended)
        extras = {"time_outs": (self.truncated & ~self.terminated).float()}
        return self.get_observations(), self.reward, ended.float(), extras


def two_flags(env):
    """Wrap an rsl_rl env in the class that the manual prints."""
    page = (Path(__file__).parents[2] / "docs/environments.md").read_text(encoding="utf-8")
    names = {"gymnasium": gymnasium}
    exec(re.search(r"^class TwoFlags:.*?(?=^```)", page, re.MULTILINE | re.DOTALL)[0], names)
    return names["TwoFlags"](env)
