"""The arguments of `sample_chunks`, `get_chunks` and `contents`: paths, their offsets, and padding."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal, TypeAlias, get_args

import optree

from replaybank.core.arguments import INDEX_LIMIT, one_of, whole_number
from replaybank.core.layout import Layout
from replaybank.core.records import NAMESPACE, Tree

Pad: TypeAlias = Literal["edge", "zero"]
Offsets: TypeAlias = Mapping[str, int | Sequence[int]]

CheckedOffsets: TypeAlias = tuple[tuple[str, int | tuple[int, ...]], ...]
"""Each path with its offsets, in the user's order. It is hashable, and so can be a static argument."""

MOST_OFFSETS = 2**20
"""How many offsets one path can have."""

_PADS = get_args(Pad)


def checked_pad(pad: Any) -> str:
    return one_of("pad", pad, _PADS)


def checked_offsets(offsets: Any) -> CheckedOffsets:
    """Check all of `offsets` that needs no layout. `Paths.numbers` checks the paths."""
    if not isinstance(offsets, Mapping):
        raise TypeError(
            'offsets: expected a dict from paths to offsets, such as {"obs": [-1, 0], "action": range(16)}, '
            f"got a {type(offsets).__name__}."
        )
    if not offsets:
        raise ValueError('offsets: expected at least one path, got none. The path "" names every field.')
    return tuple([(path, _offsets_of(path, given)) for path, given in offsets.items()])


def _offsets_of(path: Any, given: Any) -> int | tuple[int, ...]:
    if not isinstance(path, str):
        raise TypeError(f'offsets: expected paths such as "obs/pixels" as keys, got {path!r}.')
    if type(given) is int and abs(given) <= INDEX_LIMIT:
        return given
    if type(given) is range and given and abs(given.start) + abs(given.stop) <= MOST_OFFSETS:
        return tuple(given)
    name = f"offsets[{path!r}]"
    is_array = getattr(given, "ndim", 0) > 0
    if not is_array and (not isinstance(given, Sequence) or isinstance(given, str | bytes)):
        return _offset(name, given)
    # Sliced before it is measured, as the length of a range may be too large for `len`.
    if len(given[: MOST_OFFSETS + 1] if isinstance(given, range) else given) > MOST_OFFSETS:
        raise ValueError(f"{name}: expected at most {MOST_OFFSETS:,} offsets, got more.")
    values = tuple(given.tolist() if is_array and not hasattr(given, "aval") else given)
    if not values:
        raise ValueError(f"{name}: expected at least one offset, got none. Leave the path out to skip it.")
    if set(map(type, values)) == {int} and min(values) >= -INDEX_LIMIT and max(values) <= INDEX_LIMIT:
        return values
    return tuple([_offset(f"{name}[{place}]", value) for place, value in enumerate(values)])


def _offset(name: str, value: Any) -> int:
    return whole_number(name, value, -INDEX_LIMIT)


class Paths:
    """The fields and subtrees of a layout, by paths such as `obs/pixels`. A dataset's fields are named alike."""

    def __init__(self, layout: Layout) -> None:
        self._fields = layout.fields
        self._trees: dict[str, list[Tree]] = {}
        self._nbytes: dict[str, int] = {}
        for path, tree in _subtrees(layout.join(range(len(layout.fields))), ()):
            if path == "" and self._trees:  # A key that is empty does not take the whole row's path.
                continue
            if numbers := optree.tree_leaves(tree, namespace=NAMESPACE):
                self._trees.setdefault(path, []).append(tree)
                self._nbytes[path] = sum(layout.fields[number].nbytes for number in numbers)

    def __contains__(self, path: str) -> bool:
        return path in self._trees

    def fields(self) -> list[str]:
        """List the paths that name one array."""
        return [name for name, trees in self._trees.items() if any(type(each) is int for each in trees)]

    def smallest(self) -> str:
        """Return the path that is cheapest to read."""
        return min(
            (path for path, trees in self._trees.items() if len(trees) == 1), key=self._nbytes.__getitem__
        )

    def numbers(self, path: str, argument: str = "offsets") -> Tree:
        """Return what `path` names, as a tree with the number of each field in its place."""
        found = self._trees.get(path, ())
        if not found:
            raise ValueError(
                f'{argument}: expected the path of a field, of a group of them, or "" for all, got {path!r}. '
                f"The fields are {', '.join(map(repr, self.fields()))}."
            )
        if len(found) > 1:
            both = [self._fields[optree.tree_leaves(tree, namespace=NAMESPACE)[0]].path for tree in found]
            raise ValueError(
                f"{argument}: expected a path with one meaning, got {path!r}, which leads to both {both[0]} and "
                f"{both[1]}. Name the group that holds them."
            )
        return found[0]

    def checked(self, fields: Any) -> tuple[str, ...]:
        """Check the argument of `contents`, and return each of its paths once."""
        if not isinstance(fields, list | tuple) or not all(isinstance(path, str) for path in fields):
            raise TypeError(
                f'fields: expected a list of paths, such as ["reward", "obs/state"], got {fields!r}.'
            )
        for path in fields:
            self.numbers(path, "fields")
        return tuple(dict.fromkeys(fields))

    def nbytes(self, paths: Sequence[str]) -> int:
        """Return the memory that one step's values at these checked paths take."""
        return sum(self._nbytes[path] for path in paths)

    def chunk_bytes(self, offsets: CheckedOffsets) -> int:
        """Check the paths, and return the memory that one chunk takes, with an id and a flag for each offset."""
        total = 0
        for path, own in offsets:
            self.numbers(path)
            total += (9 + self._nbytes[path]) * (1 if isinstance(own, int) else len(own))
        return total


def _subtrees(tree: Tree, keys: tuple[str, ...]) -> Iterator[tuple[str, Tree]]:
    yield "/".join(keys), tree
    if tree is not None and not optree.tree_is_leaf(tree, namespace=NAMESPACE):
        children, _, entries, *_ = optree.tree_flatten_one_level(tree, namespace=NAMESPACE)
        for key, child in zip(getattr(tree, "_fields", entries), children, strict=True):
            yield from _subtrees(child, (*keys, str(key)))
