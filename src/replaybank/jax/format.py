"""The state of a buffer, and the shapes of its arrays.

Each env has a ring of packed rows. A `ReplayBuffer` has a second ring for each env, of frames, and its rows point
into it. An observation is `depth` consecutive frames. A step that follows from the one before adds one frame;
`obs` at the start of an episode, and a `next_obs` that is no shift of `obs`, add `depth` frames each. When
either ring laps, the oldest steps leave, so the stored steps of an env are always one run.
"""

import functools
from dataclasses import dataclass, replace
from typing import Any, Final

import jax.numpy as jnp
import numpy as np

from replaybank.core.arguments import INDEX_LIMIT
from replaybank.core.config import Config
from replaybank.core.layout import Layout
from replaybank.core.leaves import DONE, INT32, Field
from replaybank.core.records import Array
from replaybank.core.steps import StepLayout
from replaybank.device.unbuilt import refuse_unbuilt_options
from replaybank.jax.fusion import once
from replaybank.jax.inputs import is_traced
from replaybank.jax.packing import Packing
from replaybank.jax.ring import Ring
from replaybank.jax.tree import Priorities

# The numbers of the header's fields, which come first in a row. Items have none, and sequences the first two.
FLAGS: Final = 0
SINCE: Final = 1  # How many steps of the episode came before this one.
OBS_FRAME: Final = 2  # Where `obs` begins in the env's ring of frames.
NEXT_FRAME: Final = 3  # Where `next_obs` does. Left out at depth 1, where it is always the frame after.

MANY_ENVS: Final = 256
"""From this many envs on, the rows of one write lie together, unless they are to be read only as windows."""


class Format:
    """The static part of a state. Equal formats are one object, which JAX then compares by identity.

    `columns` maps the number of a field of the layout to its number in `rows`.
    """

    def __init__(self, config: Config, layout: Layout, episodic: bool) -> None:
        refuse_unbuilt_options(config, layout)
        self.config, self.layout, self.episodic = config, layout, episodic
        self.inputs = layout.fields
        header, payload = 2 * episodic, list(range(len(layout.fields)))
        if isinstance(layout, StepLayout):
            header, payload = 3 + (layout.depth > 1), layout.payload
            self._plan_frames(layout)
        elif episodic:
            self.inputs += (DONE,)
        # Env after env, a write touches a page for each env, but a window or a sum reads neighbouring rows.
        self.time_major = config.envs >= MANY_ENVS and (isinstance(layout, StepLayout) or not episodic)
        self.columns = {number: header + i for i, number in enumerate(payload)}
        # A table's group says whether `update` can change it: see `store.read_named`. A step's extras are kept
        # apart, because a sum reads the rest of many rows. Other rows are read whole, best in one gather.
        whole = not isinstance(layout, StepLayout)
        changing = layout.at.extras if isinstance(layout, StepLayout) else payload
        self.rows = Packing(
            [Field("", (), INT32)] * header + [layout.fields[number] for number in payload],
            groups=[whole] * header + [number in changing for number in payload],
        )

    def _plan_frames(self, layout: StepLayout) -> None:
        slots, depth = self.config.slots, layout.depth
        frames = [
            Field(field.path, (stack.outer, stack.inner), field.dtype)
            for field, stack in zip(layout.parts.obs.fields, layout.stacks, strict=True)
        ]
        self.frames = Packing(frames, groups=[stack.parts for stack in layout.stacks])
        self.depth = depth
        self.episode_length = episode_length = self.config.episode_length or 16 * depth
        # The stored steps can begin and end in the middle of an episode, hence two more.
        usual = slots + depth * (-(-slots // episode_length) + 2)
        worst = 2 * depth * slots
        self.frame_slots = worst if episode_length == 1 else min(usual, worst)
        self.always_fits = self.frame_slots == worst
        if self.config.envs * self.frame_slots > INDEX_LIMIT:
            raise ValueError(
                f"capacity: expected at most {INDEX_LIMIT} frames in all, got "
                f"{self.config.envs * self.frame_slots}. Lower the capacity or raise episode_length."
            )

    def __reduce__(self) -> tuple[Any, ...]:
        return format_of, (self.config, self.layout, self.episodic)

    def __repr__(self) -> str:
        return (
            f"Format({self.config}, {', '.join(f'{f.path}: {f.dtype}{list(f.shape)}' for f in self.inputs)})"
        )


@functools.cache
def format_of(config: Config, layout: Layout, episodic: bool) -> Format:
    return Format(config, layout, episodic)


@dataclass(frozen=True)
class Frames:
    """The rings of frames.

    Attributes:
        tables: `[envs * frame_slots + 1, words]`, as `Format.frames` says.
        last: For each table, `[envs, parts, words]`: the newest `next_obs`. Comparing with the ring itself would
            put a read before the write, and XLA would copy the ring.
        head: The slot that each env writes next.
        lapped: The env has lost steps for want of frames.
        surplus: The env's stored steps use at most this many more frames than they are steps.
        cuts: How many of the env's steps did not follow from the one before, with no flag between. It stops at
            2**31 - 1.
    """

    tables: tuple[Array, ...]
    last: tuple[Array, ...]
    head: Array
    lapped: Array
    surplus: Array
    cuts: Array


@dataclass(frozen=True)
class OpenState:
    """A state with each counter under its own name. The library's compiled functions work on this form."""

    ring: Ring
    rows: tuple[Array, ...]
    next_since: Array | None
    frames: Frames | None
    priorities: Priorities | None
    format: Format

    def closed(self) -> "State":
        ring, frames = self.ring, self.frames
        counters = [ring.head, ring.size, ring.low, ring.high]
        if self.next_since is not None:
            counters.append(self.next_since)
        if frames is not None:
            # `cuts` takes the 31 bits above `lapped`, which are zero in the states that release 0.1.0 saved.
            shared = frames.cuts.astype(np.uint32) << 1 | frames.lapped.astype(np.uint32)
            counters += [frames.head, shared, frames.surplus]
        counters = [counter.astype(np.int32) for counter in counters]
        joint = once(jnp.stack(counters)) if any(map(is_traced, counters)) else jnp.array(np.stack(counters))
        tables, last = ((), ()) if frames is None else (frames.tables, frames.last)
        return State(joint, self.rows, tables, last, self.priorities, self.format)


@dataclass(frozen=True)
class State:
    """The data of a JAX buffer: a pytree, made by `init` and to be changed only by the buffer's methods.

    Its fields are internal. Orbax and `flax.serialization` can save it, and refuse to restore it into another layout.
    """

    # `stored` makes this a pytree, and says what of it must never change.
    # One array, `[counters, envs]`: each leaf costs an argument in every call, and a kernel and a copy in a loop.
    counters: Array
    rows: tuple[Array, ...]
    frames: tuple[Array, ...]
    last: tuple[Array, ...]
    priorities: Priorities | None
    format: Format

    @functools.cached_property
    def reads(self) -> list[list[Array]]:
        """The results of each read of a traced state, for `compiler.after_reads`. No part of the pytree."""
        return []


def opened(state: State) -> OpenState:
    """Undo `OpenState.closed`. The counters may be NumPy's."""
    format = state.format
    head, size, low, high, *more = (state.counters[row] for row in range(len(state.counters)))
    ring = Ring(head, size, low.astype(np.uint32), high, format.config.slots, format.time_major)
    frames = None
    if more[1:]:
        frame_head, shared, surplus = more[1:]
        frames = Frames(
            state.frames, state.last, frame_head, shared & 1 != 0, surplus, shared >> 1 & INDEX_LIMIT
        )
    return OpenState(ring, state.rows, more[0] if more else None, frames, state.priorities, format)


def on_host(state: State) -> OpenState:
    """Open a concrete state, with its counters as NumPy arrays."""
    return opened(replace(state, counters=np.array(state.counters)))
