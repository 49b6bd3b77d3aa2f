"""Stepper on envs that return only some of their envs at a time, in an order that a seed fixes.

The real ALE is in test_gymnasium_streams.py, and the real EnvPool in tests/simulators.
"""

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from support import assert_same, stack

import replaybank as rb
from replaybank.integrations.gymnasium import Stepper

ENVS, BATCH = 5, 2


class Pool(gymnasium.vector.VectorEnv):
    """Has EnvPool's asynchronous calls. No observation comes twice, and `logs` has each env's true steps."""

    is_async, num_envs = True, ENVS
    observation_space = single_observation_space = spaces.Dict(x=spaces.Box(0, 1e6, (BATCH,)))
    action_space = single_action_space = spaces.Box(0, 1e6, (1,))

    def __init__(self, mode="NextStep"):
        self.config, self.autoreset_mode, self.rng = {"batch_size": BATCH}, mode, np.random.default_rng(0)
        self.ready, self.now, self.over, self.logs, self.shown = {}, {}, set(), [[] for _ in range(ENVS)], 0

    def reset(self, *, seed=None, options=None):
        for env in range(ENVS):
            self.begin(env)
        obs, *_, info = self.receive()
        return obs, info

    def step(self, action, env_id):
        for env, one in zip(env_id.tolist(), action, strict=True):
            assert env not in self.ready
            if env in self.over:
                self.begin(env)
                continue
            before, ending = self.now[env], self.rng.integers(8)
            after, reward, flags = self.observe(env), np.float32(self.shown), (ending == 0, ending == 1)
            logged = rb.Step({"x": before}, one, reward, {"x": after}, *flags, {"sum": before[0] + one[0]})
            if any(flags) and self.autoreset_mode == "SameStep":
                self.observe(env)
            elif any(flags):
                self.over.add(env)
            self.ready[env] = (self.now[env], reward, *flags, after, logged)
        return self.receive()

    def observe(self, env):
        self.shown += 1
        self.now[env] = np.float32([self.shown, env])
        return self.now[env]

    def begin(self, env):
        self.over.discard(env)
        self.ready[env] = (self.observe(env), np.float32(0), False, False, self.now[env], None)

    def receive(self):
        ids = self.rng.permutation(list(self.ready))[:BATCH]
        *columns, logged = zip(*map(self.ready.pop, ids), strict=True)
        for env, step in zip(ids, logged, strict=True):
            self.logs[env] += [step] * (step is not None)
        obs, reward, terminated, truncated, final = map(np.array, columns)
        return {"x": obs}, reward, terminated, truncated, {"env_id": ids, "final_obs": {"x": final}}


@pytest.mark.parametrize("device", [None, "cpu"])
@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
def test_each_step_comes_back_with_the_observation_action_and_extras_that_began_it(mode, device):
    env, rng = Stepper(Pool(mode), device=device), np.random.default_rng(1)
    buffer = rb.ReplayBuffer(1000, env.num_envs, example=env.example({"sum": np.float32(0)}))
    env.reset()
    for number in range(150):
        assert env.obs["x"][:, 1].tolist() == env.env_ids.tolist()
        action = rng.random((BATCH, 1), np.float32)
        with torch.inference_mode(number % 2 == 0):
            action = action if device is None else torch.tensor(action)
            step, mask = env.step(action, extras={"sum": env.obs["x"][:, 0] + action[:, 0]})
        buffer.add(step, mask, env=env.env_ids)
    assert isinstance(step.extras["sum"], np.ndarray if device is None else torch.Tensor)
    expected = stack([step for log in env.env.logs for step in log])
    assert len(buffer) > 200 and expected.terminated.any() and expected.truncated.any()
    assert_same(buffer.contents(), expected)


def test_cuts_are_those_of_the_envs_that_answered():
    env = Stepper(Pool("SameStep"), final_obs=False)
    buffer = rb.ReplayBuffer(1000, env.num_envs)
    env.reset()
    for _ in range(100):
        buffer.add(*env.step(np.zeros((BATCH, 1), np.float32)), env=env.env_ids)
        buffer.cut(env=env.env_ids[env.cuts])
    kept = stack([step for log in env.env.logs for step in log if not step.truncated])
    assert_same(buffer.contents().obs, kept.obs)
    assert len(buffer) < sum(map(len, env.env.logs)) and buffer.noticed_cuts == 0


def test_synchronous_env_has_no_env_ids_so_that_one_loop_serves_both():
    env = Stepper(gymnasium.make_vec("CartPole-v1", 3))
    buffer = rb.ReplayBuffer(30, env.num_envs)
    env.reset(seed=0)
    buffer.add(*env.step([0, 0, 0]), env=env.env_ids)
    assert env.env_ids is None and len(buffer) == 3


def test_refused_calls_move_no_env():
    env, action = Stepper(Pool()), np.zeros((BATCH, 1), np.float32)
    with pytest.raises(ValueError, match=r"Call reset\(\) first"):
        _ = env.env_ids
    with pytest.raises(ValueError, match="only as a whole"):
        env.reset(options={"reset_mask": np.ones(ENVS, bool)})
    env.reset()
    with pytest.raises(ValueError, match="extras: expected a row for each of the 2 envs"):
        env.step(action, extras=1.0)
    env.step(action, extras=np.zeros(BATCH))
    shown, ids = env.env.shown, env.env_ids
    with pytest.raises(ValueError, match=r"action: expected shape \(2, 1\)"):
        env.step(np.zeros((ENVS, 1)), extras=np.zeros(BATCH))
    for extras in (None, np.zeros((BATCH, 3)), {"other": np.zeros(BATCH)}):
        with pytest.raises(ValueError, match=r"extras: expected float64\[2\], as in the first step"):
            env.step(action, extras=extras)
    with pytest.raises(ValueError, match="reset only once"):
        env.reset()
    assert (env.env.shown, env.env_ids.tolist()) == (shown, ids.tolist())
    env.step(action, extras=np.zeros(BATCH))


@pytest.mark.parametrize("ids", [None, [1, 1], [0, ENVS], [-1, 0], [0, 1, 2]])
def test_result_that_does_not_say_whose_it_is_ends_the_run(ids):
    env, action = Stepper(Pool()), np.zeros((BATCH, 1), np.float32)
    env.reset()
    receive = env.env.receive
    env.env.receive = lambda: (*receive()[:4], {"env_id": ids})
    with pytest.raises(ValueError, match=r"info\['env_id'\]: expected 2 distinct envs below 5"):
        env.step(action)
    with pytest.raises(ValueError, match="Make a new env"):
        env.step(action)


def test_disabled_mode_is_refused():
    with pytest.raises(ValueError, match="for an asynchronous env"):
        Stepper(Pool("Disabled"))


@pytest.mark.parametrize("name", ["NormalizeReward", "RecordEpisodeStatistics"])
def test_wrapper_that_keeps_a_sum_for_each_row_is_refused(name):
    pool = Pool()
    pool.metadata = {"autoreset_mode": gymnasium.vector.AutoresetMode.NEXT_STEP}
    with pytest.raises(ValueError, match=f"expected no {name} around an asynchronous env"):
        Stepper(getattr(gymnasium.wrappers.vector, name)(pool))
