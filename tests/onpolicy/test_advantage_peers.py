"""Agreement with rlax, Stable-Baselines3 and TorchRL, on what each of them can express."""

import jax
import numpy as np
import rlax
import torch
from gymnasium.spaces import Discrete
from numpy.testing import assert_allclose
from stable_baselines3.common.buffers import RolloutBuffer
from torchrl.objectives.value.functional import generalized_advantage_estimate

TIME, ENVS = 40, 6
RNG = np.random.default_rng(0)
VALUES = RNG.normal(size=(TIME + 1, ENVS)).astype(np.float32)
REWARD, FINAL_VALUE, LOG_RATIO = RNG.normal(size=(3, TIME, ENVS)).astype(np.float32)
TERMINATED, TRUNCATED = RNG.random((2, TIME, ENVS)) < 0.08
VALUE, NEXT_VALUE = VALUES[:-1], np.where(TRUNCATED, FINAL_VALUE, VALUES[1:])
DISCOUNT = np.float32(0.97) * ~TERMINATED


def with_time_limits(lib):
    return lib.gae(REWARD, VALUE, NEXT_VALUE, TERMINATED, TRUNCATED, gamma=0.97, gae_lambda=0.9)


def test_gae_agrees_with_rlax(lib):
    peer = jax.vmap(rlax.truncated_generalized_advantage_estimation, (1, 1, None, 1), 1)
    advantage, _ = lib.gae(REWARD, VALUE, VALUES[1:], TERMINATED, gamma=0.97, gae_lambda=0.9)
    assert_allclose(advantage, peer(REWARD, DISCOUNT, 0.9, VALUES), atol=1e-5)


def test_gae_agrees_with_stable_baselines3(lib):
    peer = RolloutBuffer(TIME, Discrete(1), Discrete(1), "cpu", gae_lambda=0.9, gamma=0.97, n_envs=ENVS)
    done = TERMINATED | TRUNCATED
    # Its collector folds the bootstrap at a time limit into the reward.
    peer.rewards[:] = REWARD + DISCOUNT * TRUNCATED * FINAL_VALUE
    peer.values[:], peer.episode_starts[1:] = VALUE, done[:-1]
    peer.compute_returns_and_advantage(torch.tensor(VALUES[-1]), done[-1])
    assert_allclose(with_time_limits(lib), (peer.advantages, peer.returns), atol=1e-5)


def test_gae_agrees_with_torchrl(lib):
    arrays = (VALUE, NEXT_VALUE, REWARD, TERMINATED | TRUNCATED, TERMINATED)
    expected = generalized_advantage_estimate(0.97, 0.9, *(torch.tensor(a.T[..., None]) for a in arrays))
    assert_allclose(with_time_limits(lib), [result.numpy()[..., 0].T for result in expected], atol=1e-5)


def test_vtrace_agrees_with_rlax(lib):
    peer = jax.vmap(lambda *arrays: rlax.vtrace_td_error_and_advantage(*arrays, 0.9, 2.0, 1.5), 1, 1)
    expected = peer(VALUE, VALUES[1:], REWARD, DISCOUNT, np.exp(LOG_RATIO))
    options = {"gamma": 0.97, "vtrace_lambda": 0.9, "clip_rho": 2.0, "clip_pg_rho": 1.5}
    got = lib.vtrace(REWARD, VALUE, VALUES[1:], LOG_RATIO, TERMINATED, **options)
    assert_allclose(got, (expected.pg_advantage, expected.errors + VALUE), atol=1e-5)
