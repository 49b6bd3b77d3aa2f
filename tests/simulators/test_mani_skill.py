"""Stepper on the real ManiSkill. On a CPU it simulates one env, and its own tasks need a renderer."""

import gymnasium
import pytest
import torch

import replaybank as rb
from replaybank.integrations.gymnasium import Stepper

pytest.importorskip("mani_skill")

import sapien
from mani_skill.envs.sapien_env import BaseEnv
from mani_skill.utils.registration import register_env
from mani_skill.utils.wrappers.gymnasium import CPUGymWrapper
from mani_skill.vector.wrappers.gymnasium import ManiSkillVectorEnv


@register_env("FallingBall-v1", max_episode_steps=3)
class FallingBall(BaseEnv):
    """A ball with nothing to render, dropped from a height of 10."""

    SUPPORTED_REWARD_MODES = ("none",)

    def __init__(self, **options):
        super().__init__(robot_uids="none", **options)
        self.action_space = self.single_action_space = gymnasium.spaces.Box(-1, 1, (2,))

    def _load_scene(self, options):
        builder = self.scene.create_actor_builder()
        builder.add_sphere_collision(radius=0.1)
        builder.initial_pose = sapien.Pose([0, 0, 10])
        self.ball = builder.build("ball")

    def _initialize_episode(self, env_idx, options):
        self.ball.set_pose(sapien.Pose([0, 0, 10]))

    def _step_action(self, action):
        super()._step_action(None)
        return action

    def get_state_dict(self):
        return self.scene.get_sim_state()

    def _get_obs_agent(self):
        return {}

    def _get_obs_extra(self, info):
        return {"time": self.elapsed_steps[:, None].float(), "height": self.ball.pose.p[:, 2:]}


@pytest.mark.parametrize("device", [None, "cpu"])
@pytest.mark.parametrize(
    ("wrap", "count"),
    [
        (ManiSkillVectorEnv, 1),
        (lambda env: ManiSkillVectorEnv(env, auto_reset=False), 1),
        (lambda env: env, 1),
        (CPUGymWrapper, None),
    ],
)
def test_time_limits_keep_the_final_observation(wrap, count, device):
    task = gymnasium.make("FallingBall-v1", obs_mode="state", sim_backend="physx_cpu", render_backend="none")
    env = Stepper(wrap(task), device=device)
    buffer = rb.ReplayBuffer(16, env.num_envs, example=env.example())
    env.reset(seed=0)
    for _ in range(7):
        buffer.add(*env.step(torch.zeros(2)))
    steps = buffer.contents()
    assert env.num_envs == count
    assert steps.obs[:, 0].tolist() == [0, 1, 2, 0, 1, 2, 0]
    assert steps.next_obs[:, 0].tolist() == [1, 2, 3, 1, 2, 3, 1]
    assert steps.truncated.nonzero()[0].tolist() == [2, 5]
    assert (steps.next_obs[:, 1] < steps.obs[:, 1]).all()
