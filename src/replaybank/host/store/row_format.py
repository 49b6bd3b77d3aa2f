"""Where each field of a layout lies in a row of the store.

A row is a header, the fields that are kept as they came, and for a step the newest frame of each leaf of `next_obs`.
After the header it has the same bytes as a checkpoint's record, but for a handle in place of each frame that is
compressed or lazy.
"""

from collections.abc import Collection
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import optree

from replaybank.core.caching import cached_property
from replaybank.core.chunks import Paths
from replaybank.core.layout import Layout
from replaybank.core.leaves import DONE, Field
from replaybank.core.records import NAMESPACE
from replaybank.core.steps import TERMINATED, TRUNCATED, Stack, StepLayout

# The sizes of `Header`, and of `Header` and `Anchors` together, in ring.pxd.
_EPISODE_HEADER_BYTES = 8
_STEP_HEADER_BYTES = 16

SMALLEST_COMPRESSED_BYTES = 1024
"""`compress=True` leaves smaller frames alone. A handle and a share of a group cost about 10 bytes a frame."""

LAZY_HANDLE, _COMPRESSED_HANDLE = np.dtype(np.uint32), np.dtype(np.int64)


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
        fields: The layout's fields and, for a `SequenceBuffer`, `done`.
        compressed: The fields that are kept compressed. A leaf of the observations is named by its number in `obs`.
        given_layout: The layout as a write gives it, with `[parts]` handles in place of lazy fields.
        stored_layout: `given_layout` with handles in place of compressed fields too. The offsets below are for it.
        given_stacks: `parts` and `runs` of each leaf of `obs` and `next_obs`, as a write gives it.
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

    def __init__(
        self,
        layout: Layout,
        episodic: bool,
        compress: bool | tuple[str, ...] = False,
        lazy: Collection[int] = (),
    ) -> None:
        self.layout = layout
        self.fields: tuple[Field, ...] = layout.fields
        self.compressed = (
            [number for number in self._choose(compress) if number not in lazy] if compress else []
        )
        self.given_layout = _with_handles(layout, lazy, LAZY_HANDLE)
        self.stored_layout = stored = _with_handles(self.given_layout, self.compressed, _COMPRESSED_HANDLE)
        self.given_stacks: dict[int, tuple[int, int]] = {}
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
            end += stored.fields[number].nbytes
        if isinstance(layout, StepLayout):
            for obs, next_obs, stack in zip(layout.at.obs, layout.at.next_obs, layout.stacks, strict=True):
                frame_bytes = stored.fields[obs].nbytes // stack.parts
                runs = stack.outer if frame_bytes and obs not in lazy else 1
                self.given_stacks[obs] = self.given_stacks[next_obs] = stack.parts, runs
                runs = 1 if obs in self.compressed else runs
                self.observations.append(
                    ObservationLeaf(obs, next_obs, end, self.whole_bytes, stack.parts, frame_bytes, runs)
                )
                end += frame_bytes
                self.whole_bytes += stored.fields[obs].nbytes
        self.data_bytes = end - self.header_bytes
        self.width = -(-end // 4) * 4 if self.header_bytes else end

    @cached_property
    def paths(self) -> Paths:
        return Paths(self.layout)

    @cached_property
    def step_bytes(self) -> int:
        """The size of all fields of one step, as a read gives them."""
        return sum(field.nbytes for field in self.fields)

    def _choose(self, compress: bool | tuple[str, ...]) -> list[int]:
        """Return the numbers of the fields that `compress=` names."""
        layout = self.layout
        frames = sizes = {number: field.nbytes for number, field in enumerate(layout.fields)}
        same_leaf, never = {}, set()
        if isinstance(layout, StepLayout):
            at, parts = layout.at, [stack.parts for stack in layout.stacks]
            frames = {obs: sizes[obs] // count for obs, count in zip(at.obs, parts, strict=True)}
            same_leaf = dict(zip(at.next_obs, at.obs, strict=True))
            never = {*at.reward, *at.terminated, *at.truncated}
        if not isinstance(compress, tuple):
            return [number for number, nbytes in frames.items() if nbytes >= SMALLEST_COMPRESSED_BYTES]
        chosen = set()
        for path in compress:
            numbers = set(optree.tree_leaves(self.paths.numbers(path, "compress"), namespace=NAMESPACE))
            if numbers <= never:
                raise ValueError(
                    f"compress: expected paths of observations, actions or extras, got {path!r}."
                )
            chosen |= {same_leaf.get(number, number) for number in numbers - never if sizes[number]}
        return sorted(chosen)


def _with_handles(layout: Layout, numbers: Collection[int], dtype: np.dtype) -> Layout:
    if not numbers:
        return layout
    fields = list(layout.fields)
    for number in numbers:
        fields[number] = Field(fields[number].path, (1,), dtype)
    if not isinstance(layout, StepLayout):
        return replace(layout, fields=tuple(fields))
    stacks = list(layout.stacks)
    for leaf, (obs, next_obs) in enumerate(zip(layout.at.obs, layout.at.next_obs, strict=True)):
        if obs in numbers:
            stacks[leaf] = Stack(1, stacks[leaf].parts, 1)
            for number in (obs, next_obs):
                fields[number] = Field(fields[number].path, (stacks[leaf].parts,), dtype)
    return replace(layout, fields=tuple(fields), stacks=tuple(stacks))
