"""Stores reinforcement-learning experience and serves it back for training.

This module has the NumPy buffers. `replaybank.jax` has the same ones as pure functions.
"""

from replaybank.core.cursors import Cursor
from replaybank.core.episodes import Episodes
from replaybank.core.errors import NotEnoughData
from replaybank.core.options import Hindsight, Prioritized, Recent, Uniform, Weighted
from replaybank.core.records import Batch, Chunks, Step, Transitions, Windows
from replaybank.core.rollout import Rollout
from replaybank.host.advantages import gae, vtrace
from replaybank.host.items import ItemBuffer
from replaybank.host.loading import attach, load
from replaybank.host.minibatches import minibatches
from replaybank.host.mixture import Mixture
from replaybank.host.prefetch import prefetch
from replaybank.host.replay import ReplayBuffer
from replaybank.host.rollout import RolloutBuffer
from replaybank.host.sequences import SequenceBuffer

__version__ = "0.3.0"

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
    "attach",
    "gae",
    "load",
    "minibatches",
    "prefetch",
    "vtrace",
]
