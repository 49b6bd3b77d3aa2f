"""How a stored step is named.

An id is a 63-bit number. Its top bits are the env's number, and the rest count the steps that this env had
written before. So consecutive steps of an env have consecutive ids, and no id is ever used twice. Users see
an id as two int32 words, low word first, because JAX has no int64 by default. -1 is the null id, which
padding and empty draws have.
"""

from typing import Any

import numpy as np

from replaybank.core.leaves import (
    INT32,
    Field,
    Shape,
    array_type,
    conform,
    describe,
    kind_of,
    to_numpy,
    uneven_sizes,
)

NULL = -1

_INT64 = np.dtype(np.int64)


def env_shift(envs: int) -> int:
    """Return the position of the env number in an id."""
    return 63 - max(1, (envs - 1).bit_length())


def first_ids(envs: int) -> np.ndarray:
    """Return the id of each env's first step ever, as int64."""
    return np.arange(envs, dtype=np.int64) << env_shift(envs)


def stored_ids(heads: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """Return the ids of all stored steps: oldest first, env after env.

    For each env, `heads` has the id that its next step will get, and `sizes` how many steps it holds.
    """
    return np.arange(sizes.sum(), dtype=np.int64) + np.repeat(heads - np.cumsum(sizes), sizes)


def written_ids(heads: np.ndarray, written: np.ndarray) -> np.ndarray:
    """Return the ids that a write gives to the True entries of its `[time, env]` mask, in row-major order.

    `heads` has the id that each env's next step will get.
    """
    return (heads + np.cumsum(written, axis=0) - 1)[written]


def to_words(ids: np.ndarray) -> np.ndarray:
    """View contiguous int64 ids as int32 `[..., 2]`."""
    return np.ndarray((*ids.shape, 2), INT32, ids)


def from_words(words: Any) -> np.ndarray:
    """Check concrete ids from a user, and return a copy as int64."""
    if type(words) is np.ndarray and words.dtype is INT32 and words.shape[-1:] == (2,):
        return np.ndarray(words.shape[:-1], _INT64, words.copy())
    words = stacked_ids(words)
    shape = batch_shape(words)
    array = np.array(conform(Field("ids", (2,), INT32), words, shape), order="C")
    return array.view(np.int64).reshape(shape)


def stacked_ids(words: Any) -> Any:
    """Make one array of a list or tuple of concrete ids. Anything else is returned as it is."""
    if not isinstance(words, list | tuple):
        return words
    try:
        return to_numpy("ids", words)
    except TypeError:
        if (sizes := uneven_sizes(words)) is None:
            raise
    raise ValueError(
        f"ids: expected one array of ids, got {sizes}. Join the ids of several batches with concatenate."
    )


def batch_shape(words: Any, width: int = 2) -> Shape:
    """Return the leading axes of an array of ids. Refuse what cannot be one."""
    shape, dtype = describe("ids", words)
    if shape[-1:] != (width,) or kind_of(dtype) != "i":
        raise ValueError(
            f"ids: expected int32[..., {width}], as the buffer gave them out, got {array_type(dtype, shape)}. "
            "Index ids along their leading axes only."
        )
    return shape[:-1]
