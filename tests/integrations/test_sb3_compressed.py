"""`compress=` through `replay_buffer_kwargs`."""

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from stable_baselines3 import DQN
from support import assert_same

from replaybank.integrations.sb3 import HerReplayBuffer, PrioritizedDQN, ReplayBuffer

GOAL = spaces.Box(0, 100, (1,), np.float32)


class Dot(gymnasium.Env):
    """A dot that moves along a black line, by the action and one more."""

    observation_space = spaces.Dict(
        observation=spaces.Box(0, 255, (2048,), np.uint8), achieved_goal=GOAL, desired_goal=GOAL
    )
    action_space = spaces.Discrete(2)

    def observe(self):
        line = np.uint8(np.arange(2048) == self.place)
        return {
            "observation": line,
            "achieved_goal": np.float32([self.place]),
            "desired_goal": np.float32([9]),
        }

    def reset(self, *, seed=None, options=None):
        self.place = 0
        return self.observe(), {}

    def step(self, action):
        self.place += 1 + action
        return self.observe(), 0.0, bool(self.place > 20), False, {}

    def compute_reward(self, achieved, desired, infos):
        return np.float32(achieved == desired)[:, 0]


@pytest.mark.parametrize(
    ("algorithm", "kind"), [(DQN, ReplayBuffer), (DQN, HerReplayBuffer), (PrioritizedDQN, ReplayBuffer)]
)
def test_a_model_stores_and_saves_the_same_steps_in_less_room(algorithm, kind, tmp_path):
    def trained(compress):
        model = algorithm(
            "MultiInputPolicy",
            Dot(),
            buffer_size=10_000,
            learning_starts=90,
            replay_buffer_class=kind,
            replay_buffer_kwargs={"compress": compress},
            policy_kwargs={"net_arch": []},
            seed=0,
            device="cpu",
        )
        return model.learn(100)

    packed, plain = trained(True), trained(False)
    packed.save_replay_buffer(path := tmp_path / "buffer.pkl")
    assert path.stat().st_size < 100 * 2048 / 2
    packed.load_replay_buffer(path, truncate_last_traj=False)
    assert packed.replay_buffer.buffer.nbytes < plain.replay_buffer.buffer.nbytes / 4
    assert_same(packed.replay_buffer.buffer.contents(), plain.replay_buffer.buffer.contents())
    packed.learn(10, reset_num_timesteps=False)
    assert packed.replay_buffer.size() > 100
