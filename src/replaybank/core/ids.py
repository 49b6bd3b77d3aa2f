"""How a stored step is named.

An id is a 63-bit number: the env in the top bits, and below it the count of steps that env had written
before. So the next step of an env has the next id, and no id comes twice. Users see it as two int32 words,
low word first, which pass through JAX without x64. -1 is the null id, of padding and of empty draws.
"""

from typing import Any

import numpy as np

from replaybank.core.leaves import INT32, Field, Shape, array_type, conform, describe, kind_of

NULL = -1

_INT64 = np.dtype(np.int64)


def env_shift(envs: int) -> int:
    """Return the position of the env number in an id."""
    return 63 - max(1, (envs - 1).bit_length())


def first_ids(envs: int) -> np.ndarray:
    """Return the id of each env's first step ever, as int64."""
    return np.arange(envs, dtype=np.int64) << env_shift(envs)


def stored_ids(heads: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """Return the ids of the `sizes` steps before each env's next id: oldest first, env after env."""
    return np.arange(sizes.sum(), dtype=np.int64) + np.repeat(heads - np.cumsum(sizes), sizes)


def written_ids(heads: np.ndarray, written: np.ndarray) -> np.ndarray:
    """Return the ids that the entries of a `[time, env]` mask get, in its order, from each env's next id."""
    return (heads + np.cumsum(written, axis=0) - 1)[written]


def to_words(ids: np.ndarray) -> np.ndarray:
    """View contiguous int64 ids as int32 `[..., 2]`."""
    return np.ndarray((*ids.shape, 2), INT32, ids)


def from_words(words: Any) -> np.ndarray:
    """Check concrete ids from a user, and return a copy as int64."""
    if type(words) is np.ndarray and words.dtype is INT32 and words.shape[-1:] == (2,):
        return np.ndarray(words.shape[:-1], _INT64, words.copy())
    if isinstance(words, list | tuple):
        words = np.asarray(words)
    shape = batch_shape(words)
    array = np.array(conform(Field("ids", (2,), INT32), words, shape), order="C")
    return array.view(np.int64).reshape(shape)


def batch_shape(words: Any, width: int = 2) -> Shape:
    """Return the leading axes of an array of ids. Refuse what cannot be one."""
    shape, dtype = describe("ids", words)
    if shape[-1:] != (width,) or kind_of(dtype) != "i":
        raise ValueError(
            f"ids: expected int32[..., {width}], as the buffer gave them out, got {array_type(dtype, shape)}. "
            "Index ids along their leading axes only."
        )
    return shape[:-1]
