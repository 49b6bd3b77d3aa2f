"""The buffers as pure JAX functions, for loops that are compiled whole.

A buffer is a frozen description, and its data is a state that every method takes first. Outside `jit` a write
takes over the memory of the state it is given: use only the state that it returns.
"""

from replaybank.core.errors import needs_extra

with needs_extra("jax", "replaybank.jax"):
    import jax as _jax  # noqa: F401

from replaybank.core.cursors import Cursor
from replaybank.core.episodes import Episodes
from replaybank.core.options import Hindsight, Prioritized, Recent, Uniform, Weighted
from replaybank.core.records import Batch, Chunks, Step, Transitions, Windows, register_with_frameworks
from replaybank.core.rollout import Rollout
from replaybank.jax.advantages import gae, vtrace
from replaybank.jax.checkpoint import load
from replaybank.jax.format import State
from replaybank.jax.items import ItemBuffer
from replaybank.jax.minibatches import minibatches
from replaybank.jax.mixture import Mixture
from replaybank.jax.replay import ReplayBuffer
from replaybank.jax.sequences import SequenceBuffer
from replaybank.jax.stored import register_with_flax, restore_from_0_1

register_with_frameworks()
register_with_flax(ItemBuffer, Mixture, ReplayBuffer, SequenceBuffer)

__all__ = [
    "Batch",
    "Chunks",
    "Cursor",
    "Episodes",
    "Hindsight",
    "ItemBuffer",
    "Mixture",
    "Prioritized",
    "Recent",
    "ReplayBuffer",
    "Rollout",
    "SequenceBuffer",
    "State",
    "Step",
    "Transitions",
    "Uniform",
    "Weighted",
    "Windows",
    "gae",
    "load",
    "minibatches",
    "restore_from_0_1",
    "vtrace",
]
