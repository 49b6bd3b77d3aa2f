"""Stepper on the real mjlab, on a CPU, and the manual's recipe on its wrapper for rsl_rl."""

import pytest
import torch
from support.simulators import two_flags

import replaybank as rb
from replaybank.integrations.gymnasium import Stepper

pytest.importorskip("mjlab")

from mjlab.envs import ManagerBasedRlEnv
from mjlab.managers import ObservationGroupCfg, ObservationTermCfg
from mjlab.rl import RslRlVecEnvWrapper
from mjlab.tasks.registry import load_env_cfg


def cartpole(auto_reset):
    """Episodes of 3 steps, and a group `clock` that shows the step's number."""
    cfg = load_env_cfg("Mjlab-Cartpole-Balance")
    cfg.scene.num_envs, cfg.auto_reset = 2, auto_reset
    cfg.episode_length_s = 2.5 * cfg.decimation * cfg.sim.mujoco.timestep
    clock = ObservationTermCfg(func=lambda env: env.episode_length_buf[:, None].float())
    cfg.observations["clock"] = ObservationGroupCfg(terms={"time": clock})
    return ManagerBasedRlEnv(cfg, "cpu")


def clocks(env, simulator):
    """Return the stored steps as (time before, time after, done). Env 1 starts one step ahead."""
    env.reset(seed=0)
    buffer = rb.ReplayBuffer(16, env.num_envs, example=env.example())
    simulator.episode_length_buf[1] = 1
    for _ in range(5):
        buffer.add(*env.step(torch.zeros(2, 1)))
        buffer.cut(env.cuts)
    batch = buffer.get(buffer.ids(), gamma=1)
    return list(zip(batch.obs["clock"][:, 0], batch.next_obs["clock"][:, 0], batch.done, strict=True))


@pytest.mark.parametrize("device", [None, "cpu"])
def test_without_auto_reset_every_step_is_true(device):
    simulator = cartpole(auto_reset=False)
    episode = [(0, 1, False), (1, 2, False), (2, 3, True)]
    expected = [*episode, *episode[:2], (0, 2, False), (2, 3, True), *episode]
    assert clocks(Stepper(simulator, device=device), simulator) == expected


@pytest.mark.parametrize("wrap", [lambda env: env, lambda env: two_flags(RslRlVecEnvWrapper(env))])
def test_with_auto_reset_the_truncated_steps_are_cut_off(wrap):
    simulator = cartpole(auto_reset=True)
    expected = [
        (0, 1, False),
        (1, 2, True),
        (0, 1, False),
        (1, 2, False),
        (0, 2, True),
        (0, 1, False),
        (1, 2, True),
    ]
    assert clocks(Stepper(wrap(simulator), device="cpu", final_obs=False), simulator) == expected


def test_with_auto_reset_and_no_option_the_first_truncation_is_an_error():
    simulator = cartpole(auto_reset=True)
    with pytest.raises(ValueError, match=r"env 1.*auto_reset=False"):
        clocks(Stepper(simulator, device="cpu"), simulator)
