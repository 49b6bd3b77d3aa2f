"""What the tests share: a naive model, one interface to all runtimes, streams of steps and comparisons."""

from support.model import Model
from support.pair import Pair
from support.runtimes import HOST, JAX, TORCH, Runtime
from support.statistics import assert_drawn_evenly, assert_shares
from support.streams import Rows, Steps, chain, step
from support.trees import assert_same, stack, take, zeros_like
from support.views import Chunk, Item, NStep, Window

__all__ = [
    "HOST",
    "JAX",
    "TORCH",
    "Chunk",
    "Item",
    "Model",
    "NStep",
    "Pair",
    "Rows",
    "Runtime",
    "Steps",
    "Window",
    "assert_drawn_evenly",
    "assert_same",
    "assert_shares",
    "chain",
    "stack",
    "step",
    "take",
    "zeros_like",
]
