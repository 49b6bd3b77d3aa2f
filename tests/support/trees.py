"""Pytrees of arrays, compared bit for bit."""

import dataclasses

import numpy as np
import optree


def stack(trees):
    return optree.tree_map(lambda *leaves: np.array(leaves), *trees)


def take(tree, index):
    return optree.tree_map(lambda leaf: np.asarray(leaf)[index], tree)


def zeros_like(tree):
    return optree.tree_map(np.zeros_like, tree)


def fields(record):
    return {field.name: getattr(record, field.name) for field in dataclasses.fields(record)}


def same_bits(left, right):
    pairs = zip(optree.tree_leaves(left), optree.tree_leaves(right), strict=True)
    return all(np.asarray(a).tobytes() == np.asarray(b).tobytes() for a, b in pairs)


def assert_same(got, expected):
    """Assert equal structure, dtypes, shapes and bits, of two pytrees or two records."""
    if dataclasses.is_dataclass(expected):
        got, expected = fields(got), fields(expected)
    paths, leaves, structure = optree.tree_flatten_with_path(expected)
    got_leaves, got_structure = optree.tree_flatten(got)
    assert got_structure == structure
    for path, a, b in zip(paths, map(np.asarray, got_leaves), map(np.asarray, leaves), strict=True):
        if (a.dtype, a.shape, a.tobytes()) != (b.dtype, b.shape, b.tobytes()):
            raise AssertionError(
                f"{path}: expected {b.dtype}{list(b.shape)}\n{b}\ngot {a.dtype}{list(a.shape)}\n{a}"
            )
