"""Stepper, on scripted envs whose every step is known."""

import subprocess
import sys

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv
from gymnasium.wrappers import TransformObservation, vector

from replaybank.integrations.gymnasium import Stepper

pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*")
MODES = list(AutoresetMode)


class Counter(gymnasium.Env):
    """Counts 0, 1, ... for `length` steps, then 100, 101, ..., all in one array and one info dict."""

    observation_space = spaces.Box(0, 1e6, (1,), np.float32)
    action_space = spaces.Discrete(3)

    def __init__(self, length=1, truncate=False):
        self.length, self.truncate = length, truncate
        self.episode, self.array, self.info = -1, np.zeros(1, np.float32), {}

    def reset(self, *, seed=None, options=None):
        self.episode += 1
        self.array[:] = 100 * self.episode
        self.info.clear()
        self.info.update(count=100 * self.episode)
        return self.array, self.info

    def step(self, action):
        self.array += 1
        count = int(self.array[0])
        end = count % 100 == self.length
        self.info.update(count=count, action=action)
        return self.array, count, end and not self.truncate, end and self.truncate, self.info


def counters(mode, **options):
    return SyncVectorEnv([Counter, lambda: Counter(3, truncate=True)], autoreset_mode=mode, **options)


def started(env, **options):
    stepper = Stepper(env, **options)
    stepper.reset(seed=0)
    return stepper


def real_steps(env, count=4, read=lambda obs: obs):
    """Step two envs, and only then read each one's real steps as (obs, next_obs, terminated, truncated)."""
    log = [env.step([0, 0]) for _ in range(count)]
    return [
        [
            (read(s.obs)[i].item(), read(s.next_obs)[i].item(), s.terminated[i], s.truncated[i])
            for s, mask in log
            if mask[i]
        ]
        for i in range(2)
    ]


def expected_steps(mode):
    short = [(start, start + 1, True, False) for start in (0, 100, 200, 300)]
    long = [(0, 1, False, False), (1, 2, False, False), (2, 3, False, True), (100, 101, False, False)]
    return [short[:2], long[:3]] if mode is AutoresetMode.NEXT_STEP else [short, long]


def test_single_env_that_reuses_its_array_gives_the_final_observation():
    env = started(Counter())
    step, mask = env.step(2, extras={"skill": 7})
    env.step(0)
    assert step == ([0], 2, 1, [1], True, False, {"skill": 7})
    assert (mask, mask.shape, mask.dtype, step.reward.dtype) == (True, (), bool, np.float32)
    assert (env.obs, env.num_envs) == ([200], None)


@pytest.mark.parametrize("copy", [True, False])
@pytest.mark.parametrize("mode", MODES)
def test_vector_envs_that_reuse_their_arrays_give_true_steps(mode, copy):
    envs = counters(mode, copy=copy)
    assert real_steps(started(envs)) == expected_steps(mode)
    assert all(type(env) is Counter for env in envs.envs)


def test_envs_that_share_metadata_are_each_stepped_in_their_own_mode():
    envs, shared = [counters(mode) for mode in MODES], {"autoreset_mode": MODES[-1]}
    for env, mode in zip(envs, MODES, strict=True):
        env.metadata = shared
        assert real_steps(started(vector.ClipReward(env, 0, 1))) == expected_steps(mode)


@pytest.mark.parametrize("mode", MODES)
def test_dict_and_tuple_observations_keep_their_structure(mode):
    def nest(env):
        space = spaces.Dict(a=env.observation_space, b=spaces.Tuple([spaces.Discrete(999)] * 2))
        return TransformObservation(env, lambda obs: {"a": obs, "b": (7, int(obs[0]))}, space)

    for read in (lambda obs: obs["a"], lambda obs: obs["b"][1]):
        envs = SyncVectorEnv([lambda: nest(Counter()), lambda: nest(Counter(3, True))], autoreset_mode=mode)
        assert real_steps(started(envs), read=read) == expected_steps(mode)


@pytest.mark.parametrize("mode", MODES)
def test_infos_may_be_a_list(mode):
    assert real_steps(started(vector.DictInfoToList(counters(mode)))) == expected_steps(mode)


def test_partial_reset_leaves_the_observations_of_other_envs_alone():
    calls = iter(range(0, 10_000, 1000))
    env = started(vector.TransformObservation(counters("Disabled"), lambda obs: obs + next(calls)))
    step, _ = env.step([0, 0])
    assert (step.next_obs.ravel().tolist(), env.obs.ravel().tolist()) == ([1001, 1001], [2100, 1001])


def test_info_describes_obs_and_keeps_the_last_step_of_an_episode():
    env = started(Counter())
    env.step(2)
    assert env.info == {"count": 100, "action": 2, "final_info": {"count": 1, "action": 2}}


@pytest.mark.parametrize("mode", ["SameStep", "Disabled"])
def test_vector_info_describes_obs_and_keeps_the_last_step_of_an_episode(mode):
    env = started(counters(mode))
    env.step([2, 1])
    assert (env.info["count"].tolist(), env.info["_count"].tolist()) == ([100, 1], [True, True])
    assert (env.info["final_info"]["count"][0], env.info["_final_info"].tolist()) == (1, [True, False])


def test_manual_reset_cancels_only_the_fillers_of_the_envs_it_resets():
    env = started(SyncVectorEnv([Counter, Counter]))
    env.step([0, 0])
    options = {"reset_mask": np.array([True, False])}
    env.reset(options=options)
    assert env.step([0, 0])[1].tolist() == [True, False]
    assert "reset_mask" in options
    env.reset()
    assert env.step([0, 0])[1].all()


@pytest.mark.parametrize("shared_memory", [True, False])
def test_no_filler_passes_for_a_step_after_a_manual_reset_of_async_envs(shared_memory):
    with started(AsyncVectorEnv([Counter, Counter], shared_memory=shared_memory)) as env:
        env.step([0, 0])
        env.reset()
        steps = real_steps(env)[0]
    assert [next_obs - obs for obs, next_obs, *_ in steps] == [1, 1]
    assert env.env.closed


def test_changes_in_place_by_the_caller_or_the_env_do_not_reach_a_step():
    class Clipping(Counter):
        action_space = spaces.Box(-1, 1, (1,))

        def step(self, action):
            action[:] = 1
            return super().step(action)

    env, action = started(Clipping(9)), np.array([5.0])
    first, _ = env.step(action)
    env.obs[:] = -1
    assert (first.action, action, first.next_obs) == (5, 5, 1)
    first.next_obs[:] = -1
    assert env.step(action)[0].obs == 1


def test_actions_may_be_tensors():
    import jax.numpy as jnp
    import torch

    lake = started(gymnasium.make("FrozenLake-v1", is_slippery=False))
    assert [lake.step(right)[0].next_obs for right in (torch.tensor(2), jnp.array(2))] == [1, 2]
    step, _ = started(gymnasium.make("Pendulum-v1")).step(torch.ones(1, requires_grad=True))
    assert (type(step.action), step.action) == (np.ndarray, 1)


def test_env_that_speaks_torch_is_given_its_tensor():
    import torch

    env = started(TransformObservation(Counter(9), torch.from_numpy, None))
    step, _ = env.step(torch.tensor(2))
    assert (type(env.info["action"]), type(step.next_obs), step.next_obs) == (torch.Tensor, np.ndarray, 1)


def test_example_has_the_spaces_of_one_env():
    example = Stepper(gymnasium.make_vec("Blackjack-v1", 3)).example(extras=0.5)
    assert example == ((0, 0, 0), 0, 0, (0, 0, 0), False, False, 0.5)
    obs = Stepper(Counter()).example().obs
    assert (obs.shape, obs.dtype) == ((1,), np.float32)


@pytest.mark.parametrize(
    ("action", "message"),
    [
        ([0], r"action: expected shape \(2,\).*got \(1,\)"),
        ([[0], [0]], r"got \(2, 1\)"),
        ([0, 3], "action: expected a member"),
        ([0, -1], "action: expected a member"),
        ([0.0, 0.5], "action: expected integers"),
        ([0, [1]], "action: expected an array of numbers"),
        (None, "action: expected an array of numbers"),
    ],
)
def test_bad_action_is_refused_before_any_env_moves(action, message):
    env = started(counters("NextStep"))
    with pytest.raises((TypeError, ValueError), match=message):
        env.step(action)
    assert real_steps(env) == expected_steps(AutoresetMode.NEXT_STEP)


def test_step_needs_a_reset_at_first_and_after_the_env_raised():
    env = Stepper(counters("SameStep"))
    with pytest.raises(ValueError, match=r"Call reset\(\)"):
        env.step([0, 0])
    env.reset()
    env.env.envs[1].step = lambda action: 1 / 0
    with pytest.raises(ZeroDivisionError):
        env.step([0, 0])
    with pytest.raises(ValueError, match=r"Call reset\(\)"):
        env.step([0, 0])


def test_unknown_mode_is_refused_until_the_caller_names_it():
    envs = gymnasium.make_vec("CartPole-v1", 2)
    envs.metadata = {}
    with pytest.raises(ValueError, match=r"got None.*autoreset_mode="):
        Stepper(envs)
    assert Stepper(envs, autoreset_mode="NextStep").autoreset_mode is AutoresetMode.NEXT_STEP


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda info: {}, r"final_obs.*env 0.*cut"),
        (lambda info: {"final_obs": np.zeros((2, 5))}, r"final_obs.*\(1,\), got \(5,\)"),
    ],
)
def test_hidden_or_misshapen_final_observation_is_refused(change, message):
    class Hiding(gymnasium.vector.VectorWrapper):
        def step(self, action):
            *rest, info = self.env.step(action)
            return *rest, change(info)

    with pytest.raises(ValueError, match=message):
        started(Hiding(counters("SameStep"))).step([0, 0])


def test_what_is_no_env_of_arrays_is_refused():
    with pytest.raises(TypeError, match=r"got str.*gymnasium\.make"):
        Stepper("CartPole-v1")
    with pytest.raises(ValueError, match="None for a single env"):
        Stepper(Counter(), autoreset_mode="SameStep")
    with pytest.raises(TypeError, match="obs: expected an array of numbers"):
        started(TransformObservation(Counter(), str, None))


def test_missing_gymnasium_names_the_extra():
    code = "import sys; sys.modules['gymnasium'] = None; import replaybank.integrations.gymnasium"
    assert (
        b"replaybank[gymnasium]" in subprocess.run([sys.executable, "-c", code], capture_output=True).stderr
    )
