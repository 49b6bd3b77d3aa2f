"""Stepper gives a true step or refuses: with reused arrays, wrong final observations, and Ctrl-C."""

import itertools
from types import SimpleNamespace as Config

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv
from gymnasium.wrappers import TransformObservation, vector
from support.interrupts import interrupted
from support.simulators import IsaacLab

from replaybank.integrations.gymnasium import Stepper

pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*")
NUMBER = spaces.Box(0, 99, (1,))


class Reusing(gymnasium.Env):
    """Counts from 0 to `length`, in one array and one info."""

    observation_space, action_space = NUMBER, spaces.Discrete(2)

    def __init__(self, length=5):
        self.length, self.array = length, np.zeros(1, np.float32)
        self.info = {"count": self.array}

    def reset(self, *, seed=None, options=None):
        self.array[:] = 0
        return self.array, self.info

    def step(self, action):
        self.array += 1
        return self.array, 1.0, False, self.array[0] == self.length, self.info


def in_a_dict():
    space = spaces.Dict(reused=NUMBER, fresh=NUMBER)
    return TransformObservation(Reusing(), lambda obs: {"reused": obs, "fresh": obs.copy()}, space)


def started(env, **options):
    stepper = Stepper(env, **options)
    stepper.reset()
    return stepper


@pytest.mark.parametrize(
    ("make", "read", "options"),
    [
        (Reusing, lambda obs: obs, {}),
        (Reusing, lambda obs: obs, {"shared_memory": False}),
        (in_a_dict, lambda obs: obs["reused"], {}),
    ],
)
def test_workers_that_reuse_their_array_give_the_final_observation(make, read, options):
    envs = AsyncVectorEnv([make] * 2, autoreset_mode="SameStep", context="fork", **options)
    with started(vector.ClipReward(envs, 0, 1)) as env:
        env.reset()
        steps = [env.step([0, 0])[0] for _ in range(10)]
        assert [read(step.next_obs).tolist() for step in steps] == [[[n], [n]] for n in [1, 2, 3, 4, 5] * 2]
        assert (read(env.obs)[0], env.info["final_info"]["count"][0]) == (0, 5)


def test_spawned_workers_may_end_an_episode_where_the_next_begins():
    def standing_still():
        space = gymnasium.spaces.Box(0, 1, (4,))
        env = gymnasium.make("CartPole-v1", max_episode_steps=1)
        return gymnasium.wrappers.TransformObservation(env, lambda obs: np.ones(4, np.float32), space)

    with started(AsyncVectorEnv([standing_still], autoreset_mode="SameStep", context="spawn")) as env:
        step, mask = env.step([0])
    assert (step.next_obs.tolist(), step.truncated, mask) == ([[1, 1, 1, 1]], True, True)


def isaac_lab(observations):
    env = IsaacLab()
    env.cfg = Config(compute_final_obs=True, observations=observations)
    return env


def group(length=None, term=0):
    return Config(
        history_length=length, enable_corruption=False, joints=Config(history_length=term), off=None
    )


@pytest.mark.parametrize(
    "observations",
    [
        Config(policy=group(), critic=group(term=3)),
        Config(policy=None, critic=group(length=3)),
        {"policy": group(), "critic": group(term=1)},
    ],
)
def test_isaac_labs_final_observation_is_refused_if_a_term_has_history(observations):
    with pytest.raises(ValueError, match=r"'critic'.*final_obs=False"):
        Stepper(gymnasium.wrappers.OrderEnforcing(isaac_lab(observations)))
    env = started(isaac_lab(observations), final_obs=False)
    assert [env.step(np.zeros((3, 2)))[1][0] for _ in range(2)] == [True, False]


def test_isaac_labs_final_observation_is_used_without_history():
    env = started(isaac_lab(Config(policy=group(), critic=group(length=0, term=3))))
    assert [env.step(np.zeros((3, 2)))[0].next_obs["policy"][0, 0] for _ in range(2)] == [1, 2]


def test_wrapper_that_misses_the_final_observation_is_refused():
    doubled = TransformObservation(IsaacLab(), lambda obs: {key: 2 * obs[key] for key in obs}, None)
    with pytest.raises(ValueError, match=r"TransformObservation changes only.*final_obs=False"):
        Stepper(doubled)
    assert started(doubled, final_obs=False).step(np.zeros((3, 2)))[0].next_obs["policy"][0, 0] == 2


def steps_after_an_interrupt(env, call, at):
    """Interrupt a call, go on as a user would, and return the changes of `obs` in the steps that follow."""
    if not interrupted(call, at, "integrations"):
        return None
    try:
        log = [env.step([0, 0])]
    except ValueError:
        env.reset()
        log = []
    log += [env.step([0, 0]) for _ in range(2)]
    return {change for step, mask in log for change in (step.next_obs - step.obs)[mask, 0].tolist()}


@pytest.mark.parametrize("method", ["step", "reset"])
@pytest.mark.parametrize("mode", list(AutoresetMode))
def test_no_step_joins_two_episodes_after_ctrl_c_at_any_line(mode, method):
    env = Stepper(SyncVectorEnv([lambda: Reusing(2), Reusing], autoreset_mode=mode))
    call = env.reset if method == "reset" else lambda: env.step([0, 0])
    for at in itertools.count():
        env.reset()
        env.step([0, 0])
        if (changes := steps_after_an_interrupt(env, call, at)) is None:
            break
        assert changes == {1}, at
    assert at > 20


def test_no_filler_passes_for_a_step_after_a_failed_step_of_workers_without_shared_memory():
    class Failing(gymnasium.vector.VectorWrapper):
        def step(self, action):
            result = self.env.step(action)
            if action[0]:
                raise KeyboardInterrupt
            return result

    with started(Failing(AsyncVectorEnv([lambda: Reusing(1)], shared_memory=False, context="fork"))) as env:
        with pytest.raises(KeyboardInterrupt):
            env.step([1])
        with pytest.raises(ValueError, match="Reset all envs"):
            env.reset(options={"reset_mask": np.ones(1, bool)})
        env.reset()
        log = [env.step([0]) for _ in range(2)]
    assert [(step.obs, step.next_obs) for step, mask in log if mask] == [(0, 1)]
