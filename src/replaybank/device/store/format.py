"""The arrays of a buffer, and their shapes.

Each env has a ring of rows. A `ReplayBuffer` has a second ring for each env, of frames, and its rows point into it.
An observation is `depth` consecutive frames. A step that follows from the one before adds one frame; `obs` at the
start of an episode, and a `next_obs` that is no shift of `obs`, add `depth` frames each. When either ring laps, the
oldest steps leave, so the stored steps of an env are always one run. Without `episode_length`, the ring of frames
is long enough for any steps.
"""

from dataclasses import dataclass
from typing import Any, Final

from replaybank.core.arguments import INDEX_LIMIT
from replaybank.core.chunks import Paths
from replaybank.core.config import Config
from replaybank.core.layout import Layout
from replaybank.core.leaves import DONE, Field
from replaybank.core.nesting import Nesting
from replaybank.core.records import Array, Step
from replaybank.core.steps import StepLayout
from replaybank.device.backend import Backend, Packing, Tables

# The columns of a row's header, which come first. Items have none, and sequences the first two.
FLAGS: Final = 0
SINCE: Final = 1  # How many steps of the episode came before this one.
OBS_FRAME: Final = 2  # Where `obs` begins in the env's ring of frames.
NEXT_FRAME: Final = 3  # Where `next_obs` does. Left out at depth 1, where it is always the frame after.

MANY_ENVS: Final = 256
"""From this many envs on, the rows of one write lie together in the tables, except in a `SequenceBuffer`."""


class Format:
    """All that is fixed about a buffer once its layout is known.

    Attributes:
        inputs: The fields of a write: the layout's, and `done` for a `SequenceBuffer`.
        episodic: The rows have flags, and know their place in an episode.
        depth: The most frames in an observation. 0 if the buffer stores no steps, and so has no frames.
        columns: Maps the number of a field of the layout to its column in `rows`, if it is stored there.
        time_major: A table holds its rows slot after slot, and not env after env.
        at: For each field of `Step`, the numbers of its leaves in the layout.
        parts: For each field of `Step`, its structure.
        agents: How many agents have a termination each, in a column of their own. 0 if a step has one for its env.
        paths: The fields by the names that chunks and `contents` give them.
        sampler: What draws from the buffer. The store never uses it: see `samplers.base.sampler_of`.
        entry_bytes: What the fields of one item, row or step take.
    """

    def __init__(
        self, config: Config, layout: Layout, episodic: bool, packing: type[Packing], sampler: Any
    ) -> None:
        self.config, self.layout, self.episodic, self.sampler = config, layout, episodic, sampler
        self.envs, self.slots, self.row_count = config.envs, config.slots, config.envs * config.slots
        self.inputs, self.nesting, self.depth = layout.fields, Nesting(layout), 0
        self.field_count, self.entry_bytes = len(layout.fields), sum(field.nbytes for field in layout.fields)
        self.paths = Paths(layout)
        header = [packing.FLAGS, packing.INDEX] * episodic
        payload, extras = list(range(len(layout.fields))), range(0)
        if isinstance(layout, StepLayout):
            self._lay_out_frames(layout, packing)
            header += [packing.INDEX] * (1 + (self.depth > 1))
            payload, extras = layout.payload, layout.at.extras
        elif episodic:
            self.inputs += (DONE,)
        # Env after env, a write touches a page for each env, but a window or a sum reads neighbouring rows.
        self.time_major = config.envs >= MANY_ENVS and (self.depth > 0 or not episodic)
        self.columns = {number: len(header) + i for i, number in enumerate(payload)}
        # A step's extras are kept apart, because an n-step sum reads the rest of many rows.
        self.rows = packing(
            [Field("", (), dtype) for dtype in header] + [layout.fields[number] for number in payload],
            groups=[False] * len(header) + [number in extras for number in payload],
        )

    def _lay_out_frames(self, layout: StepLayout, packing: type[Packing]) -> None:
        slots, depth = self.slots, layout.depth
        self.depth, self.stacks, self.goal_fault = depth, layout.stacks, layout.goal_fault
        self.agents = layout.agents
        self.at = Step._make(map(tuple, layout.at))
        self.parts = Step._make(map(Nesting, layout.parts))
        self.obs_shapes = [field.shape for field in layout.parts.obs.fields]
        frames = [
            field if stack.parts == 1 else field._replace(shape=(stack.outer, stack.inner))
            for field, stack in zip(layout.parts.obs.fields, layout.stacks, strict=True)
        ]
        self.frames = packing(frames, groups=[stack.parts for stack in layout.stacks])
        self.episode_length = episode_length = self.config.episode_length or 1
        # The stored steps can begin and end in the middle of an episode, hence two more.
        usual = slots + depth * (-(-slots // episode_length) + 2)
        worst = 2 * depth * slots
        self.frame_slots = worst if episode_length == 1 else min(usual, worst)
        self.frame_count = self.envs * self.frame_slots
        self.always_fits = self.frame_slots == worst
        if self.frame_count > INDEX_LIMIT:
            raise ValueError(
                f"capacity: expected at most {INDEX_LIMIT} frames in all, got {self.frame_count}. "
                "Lower the capacity, or give the typical episode_length=, so that each frame is stored once."
            )

    def __repr__(self) -> str:
        fields = ", ".join(f"{field.path}: {field.dtype}{list(field.shape)}" for field in self.inputs)
        return f"Format({self.config}, {fields})"


@dataclass
class Store:
    """The arrays of a buffer. Those that its kind or its sampler does not need are None or empty.

    A write assigns to these attributes, and changes no array in place but through the backend. A runtime therefore
    hands it a `Store` of its own, and takes the arrays from there afterwards.
    """

    xp: Backend
    format: Format

    # For each env:
    head: Array  # The slot that it writes next.
    size: Array
    next_ids: Any  # The id of its next step, in the backend's form.
    next_since: Array = None  # The SINCE of its next step: 0 once an episode has ended.
    frame_head: Array = None  # The slot of frames that it writes next.
    lapped: Array = None  # Since the last `clear`, it has lost steps for want of frames.
    evicted: Array = None  # How many steps it has ever lost that way. None if the format always fits.
    surplus: Array = None  # Nothing reads it, but saved states have it.
    noticed_cuts: Array = None  # Its steps that did not follow from the one before, with no flag between.

    rows: Tables = ()
    frames: Tables = ()
    # For each table of frames, each env's newest `next_obs`. It spares a write one gather.
    last: Tables = ()

    # Kept by the sampler:
    levels: Tables = ()  # A sum tree.
    priorities: Array = None  # For each row.
    largest_priority: Array = None
    ignored_priorities: Array = None
