"""A mixture's chunks where members differ: in their offsets, or with `widen=True` in their layouts."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import optree

from replaybank.core.chunks import Paths, checked_offsets
from replaybank.core.errors import NotEnoughData
from replaybank.core.layout import Layout
from replaybank.core.leaves import Field, Shape, array_type
from replaybank.core.mixture import MixedChunks, WidenedChunks
from replaybank.core.records import NAMESPACE, Array, Chunks, Tree

_BOOL = np.dtype(bool)


def member_offsets(offsets: Any, members: int) -> tuple[list[dict[str, Any]], dict[str, Shape]]:
    """Check a dict of offsets, or a list of them. Return each member's dict, and each path's time axis."""
    if not isinstance(offsets, list | tuple):
        own = [dict(checked_offsets(offsets))] * members
    elif len(offsets) == members:
        own = [dict(checked_offsets(each)) for each in offsets]
    else:
        raise ValueError(
            f"offsets: expected a dict, or a list of {members} with one for each buffer, got {len(offsets)}."
        )
    axes: dict[str, Shape] = {}
    for member, paths in enumerate(own):
        for path, steps in paths.items():
            axis = () if isinstance(steps, int) else (len(steps),)
            if axes.setdefault(path, axis) != axis:
                wanted, came = (
                    f"{each[0]} offsets" if each else "one integer" for each in (axes[path], axis)
                )
                raise ValueError(
                    f"offsets[{member}][{path!r}]: expected {wanted}, as an earlier buffer has, got {came}. "
                    "For another frame rate, change the distance between the offsets."
                )
    return own, axes


class _Joint(NamedTuple):
    """A field of the widened layout. `widths` has each member that holds it, with the length of its vector."""

    shape: Shape
    dtype: np.dtype
    widths: dict[int, int]


def _joint_field(path: str, fields: dict[int, Field]) -> _Joint:
    (first, one), *others = fields.items()
    for member, other in others:
        if max(len(one.shape), len(other.shape)) > 1:
            fits = (one.shape, one.dtype) == (other.shape, other.dtype)
        else:  # Numbers of one kind become the widest type without loss.
            fits = one.dtype == other.dtype or (one.dtype.kind == other.dtype.kind != "V")
        if not fits:
            raise ValueError(
                f"buffers[{member}]: expected {path!r} as {array_type(one.dtype, one.shape)}, like buffers[{first}], "
                f"got {array_type(other.dtype, other.shape)}. widen=True only pads vectors. Give frames one size "
                "with image_size=, or convert a dataset with transform=."
            )
    return _Joint(
        max(field.shape for field in fields.values()),
        np.result_type(*(field.dtype for field in fields.values())),
        {member: field.size for member, field in fields.items()},
    )


def _union(path: str, trees: dict[int, Tree], layouts: dict[int, Layout], found: list[_Joint]) -> Tree:
    """Join the members' trees of field numbers. Each leaf of the result is the number of a field in `found`."""
    trees = {member: tree for member, tree in trees.items() if tree is not None}
    if not trees:
        return None
    if all(type(tree) is int for tree in trees.values()):
        found.append(_joint_field(path, {m: layouts[m].fields[number] for m, number in trees.items()}))
        return len(found) - 1

    def join(key: Any, children: dict[int, Tree]) -> Tree:
        return _union(f"{path}/{key}".lstrip("/"), children, layouts, found)

    if all(isinstance(tree, Mapping) for tree in trees.values()):
        keys = dict.fromkeys(key for tree in trees.values() for key in tree)
        return {key: join(key, {member: tree.get(key) for member, tree in trees.items()}) for key in keys}
    (first, one), *others = trees.items()
    for member, other in others:
        if type(other) is not type(one) or (isinstance(one, Sequence) and len(other) != len(one)):
            wanted, came = (_described(tree) for tree in (one, other))
            raise ValueError(
                f"buffers[{member}]: expected {path!r} to be {wanted}, like buffers[{first}], got {came}. "
                "Give the datasets' fields the same names, with rename= or transform=."
            )
    levels = {m: optree.tree_flatten_one_level(tree, namespace=NAMESPACE) for m, tree in trees.items()}
    _, metadata, entries, rebuild = levels[first]
    names = enumerate(getattr(one, "_fields", entries))
    return rebuild(metadata, [join(key, {m: each[0][i] for m, each in levels.items()}) for i, key in names])


def _described(tree: Tree) -> str:
    if type(tree) is int:
        return "an array"
    return f"a {type(tree).__name__}" + (f" of {len(tree)}" if isinstance(tree, Sequence) else "")


_paths = functools.lru_cache(256)(Paths)


@functools.lru_cache(256)
def _joint_tree(path: str, holders: tuple[tuple[int, Layout], ...]) -> tuple[optree.PyTreeSpec, list[_Joint]]:
    """Return the structure and the fields of `path`, joined over the members that hold it."""
    found: list[_Joint] = []
    trees = {member: _paths(layout).numbers(path) for member, layout in holders}
    numbers, structure = optree.tree_flatten(_union(path, trees, dict(holders), found), namespace=NAMESPACE)
    return structure, [found[number] for number in numbers]


class Widening:
    """Gives the chunks of one call the same fields and shapes, whichever members they came from.

    `zeros` makes an array of the runtime from a shape and a NumPy dtype.
    """

    def __init__(
        self, offsets: Any, members: int, layouts: dict[int, Layout], zeros: Callable[..., Array]
    ) -> None:
        asked, self._axes = member_offsets(offsets, members)
        self._zeros, self._layouts, self._trees = zeros, layouts, {}
        self._offsets = {
            member: {path: own for path, own in asked[member].items() if path in _paths(layout)}
            for member, layout in layouts.items()
        }
        for path in self._axes:
            holders = tuple((m, layout) for m, layout in layouts.items() if path in self._offsets[m])
            if not holders:
                has = (
                    f"buffers[{m}] has {', '.join(map(repr, _paths(x).fields()))}."
                    for m, x in layouts.items()
                )
                raise ValueError(
                    f"offsets: expected a path that a buffer asked for it has, got {path!r}. {' '.join(has)}"
                )
            self._trees[path] = _joint_tree(path, holders)

    def read(self, read_member: Callable[..., Chunks], member: int, rows: Any) -> Chunks:
        """Call a member's `sample_chunks` or `get_chunks` for the paths that it has, and widen the result."""
        if member not in self._layouts:
            raise NotEnoughData("Nothing has been added to it yet.")
        # A member with none of the paths still has to give its ids and weights.
        chunks = read_member(
            member, rows, self._offsets[member] or {_paths(self._layouts[member]).smallest(): 0}
        )
        data, valid = {}, {}
        for path, (structure, fields) in self._trees.items():
            axes, own = (*chunks.mask.shape, *self._axes[path]), {}
            if path in self._offsets[member]:
                keys, leaves, _ = optree.tree_flatten_with_path(chunks.data[path], namespace=NAMESPACE)
                own, valid[path] = dict(zip(keys, leaves, strict=True)), chunks.valid[path]
            else:
                valid[path] = self._zeros(axes, _BOOL)
            data[path] = structure.unflatten(
                self._padded(own.get(key), axes, field, member)
                for key, field in zip(structure.paths(), fields, strict=True)
            )
        return chunks.replace(data=data, valid=valid)

    def _padded(self, leaf: Array, axes: Shape, field: _Joint, member: int) -> Array:
        shape = (*axes, *field.shape)
        if leaf is not None and (leaf.shape, leaf.itemsize) == (shape, field.dtype.itemsize):
            return leaf
        padded = self._zeros(shape, field.dtype)
        if leaf is not None and field.shape:
            padded[..., : field.widths[member]] = leaf.reshape(*axes, field.widths[member])
        elif leaf is not None:
            padded[...] = leaf
        return padded

    def marked(self, chunks: MixedChunks) -> WidenedChunks:
        """Add `present` to the joined chunks."""
        rows = {member: (chunks.source == member) & chunks.mask for member in self._layouts}

        def present(field: _Joint) -> Array:
            is_vector = len(field.shape) == 1
            marks = self._zeros((*chunks.mask.shape, *field.shape * is_vector), _BOOL)
            for member, width in field.widths.items():
                if is_vector:
                    marks[..., :width] |= rows[member][..., None]
                else:
                    marks |= rows[member]
            return marks

        marks = {path: tree.unflatten(map(present, fields)) for path, (tree, fields) in self._trees.items()}
        return WidenedChunks(
            chunks.data, chunks.valid, chunks.ids, chunks.weight, chunks.mask, chunks.source, marks
        )
