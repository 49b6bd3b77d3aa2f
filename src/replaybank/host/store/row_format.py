"""Where each field of a layout lies in a row of the store.

A row is a header, the fields that are kept as they came, and for a step the newest frame of each leaf of `next_obs`.
After the header it has the same bytes as a checkpoint's record.
"""

from functools import cached_property
from typing import NamedTuple

from replaybank.core.chunks import Paths
from replaybank.core.layout import Layout
from replaybank.core.leaves import DONE, Field
from replaybank.core.steps import TERMINATED, TRUNCATED, StepLayout

# The sizes of `Header`, and of `Header` and `Anchors` together, in ring.pxd.
_EPISODE_HEADER_BYTES = 8
_STEP_HEADER_BYTES = 16


class ObservationLeaf(NamedTuple):
    """One leaf of a step's observations.

    Attributes:
        obs: The number of its field in `obs`.
        next_obs: The same in `next_obs`.
        offset: Where its newest frame lies in a row.
        whole_offset: Where all its frames lie in a whole observation.
        parts: How many frames it has.
        frame_bytes: The size of one.
        runs: How many separate runs of bytes a frame has in the user's array: 1 if the stack axis is the first.
    """

    obs: int
    next_obs: int
    offset: int
    whole_offset: int
    parts: int
    frame_bytes: int
    runs: int


class RowFormat:
    """The places of a layout's fields, which are named by their numbers in `fields`.

    Attributes:
        fields: What a write gives: the layout's fields and, for a `SequenceBuffer`, `done`.
        offsets: The place in a row of each field that is kept as it came.
        flags: The bit in the header of each field that is a flag. Agents' terminations have a place in `offsets`
            too, and their bit is set when all are True.
        observations: The leaves whose frames are shared among steps.
        depth: The most frames in any stack, or 0 if there are no observations.
        whole_bytes: The size of one observation with all its frames.
        header_bytes: 0 for items, which have no episodes.
        data_bytes: The size of a row after its header.
        width: The size of a row, padded so that every header is aligned.
    """

    def __init__(self, layout: Layout, episodic: bool) -> None:
        self.layout = layout
        self.fields: tuple[Field, ...] = layout.fields
        self.flags: dict[int, int] = {}
        self.observations: list[ObservationLeaf] = []
        self.depth = self.whole_bytes = self.header_bytes = 0
        kept = list(range(len(layout.fields)))
        if isinstance(layout, StepLayout):
            kept, self.depth, self.header_bytes = layout.payload, layout.depth, _STEP_HEADER_BYTES
            self.flags = {layout.at.terminated[0]: TERMINATED, layout.at.truncated[0]: TRUNCATED}
        elif episodic:
            self.flags, self.header_bytes = {len(self.fields): TRUNCATED}, _EPISODE_HEADER_BYTES
            self.fields += (DONE,)

        self.offsets: dict[int, int] = {}
        end = self.header_bytes
        for number in kept:
            self.offsets[number] = end
            end += self.fields[number].nbytes
        if isinstance(layout, StepLayout):
            for obs, next_obs, stack in zip(layout.at.obs, layout.at.next_obs, layout.stacks, strict=True):
                frame_bytes = self.fields[obs].nbytes // stack.parts
                runs = stack.outer if frame_bytes else 1
                self.observations.append(
                    ObservationLeaf(obs, next_obs, end, self.whole_bytes, stack.parts, frame_bytes, runs)
                )
                end += frame_bytes
                self.whole_bytes += self.fields[obs].nbytes
        self.data_bytes = end - self.header_bytes
        self.width = -(-end // 4) * 4 if self.header_bytes else end

    @cached_property
    def paths(self) -> Paths:
        return Paths(self.layout)
