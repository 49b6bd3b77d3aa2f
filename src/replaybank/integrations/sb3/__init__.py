"""Buffers for Stable-Baselines3's off-policy algorithms, and DQN with prioritized replay."""

from replaybank.core.errors import needs_extra

with needs_extra("sb3", "replaybank.integrations.sb3"):
    import stable_baselines3 as _sb3  # noqa: F401

from replaybank.integrations.sb3.buffer import ReplayBuffer
from replaybank.integrations.sb3.dqn import PrioritizedDQN
from replaybank.integrations.sb3.her import HerReplayBuffer

__all__ = ["HerReplayBuffer", "PrioritizedDQN", "ReplayBuffer"]
