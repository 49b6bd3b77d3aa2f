"""The buffers on PyTorch tensors, for data that stays on a GPU.

They have the host's methods. Given tensors on its device, a buffer writes and reads without waiting for that device,
so its calls can be compiled with `torch.compile` and captured in a CUDA graph.
"""

from replaybank.core.errors import needs_extra

with needs_extra("torch", "replaybank.torch"):
    import ml_dtypes as _ml_dtypes  # noqa: F401
    import torch as _torch  # noqa: F401

from replaybank.core.cursors import Cursor
from replaybank.core.episodes import Episodes
from replaybank.core.errors import NotEnoughData
from replaybank.core.options import Hindsight, Prioritized, Recent, Uniform, Weighted
from replaybank.core.records import Batch, Chunks, Step, Transitions, Windows, register_with_frameworks
from replaybank.core.rollout import Rollout
from replaybank.torch.advantages import gae, vtrace
from replaybank.torch.checkpoint import load
from replaybank.torch.items import ItemBuffer
from replaybank.torch.minibatches import minibatches
from replaybank.torch.mixture import Mixture
from replaybank.torch.replay import ReplayBuffer
from replaybank.torch.rollout import RolloutBuffer
from replaybank.torch.sequences import SequenceBuffer

register_with_frameworks()

__all__ = [
    "Batch",
    "Chunks",
    "Cursor",
    "Episodes",
    "Hindsight",
    "ItemBuffer",
    "Mixture",
    "NotEnoughData",
    "Prioritized",
    "Recent",
    "ReplayBuffer",
    "Rollout",
    "RolloutBuffer",
    "SequenceBuffer",
    "Step",
    "Transitions",
    "Uniform",
    "Weighted",
    "Windows",
    "gae",
    "load",
    "minibatches",
    "vtrace",
]
