"""The names that signatures use for arrays, trees and seeds. They are for editors and type checkers only."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Protocol, TypeAlias

import numpy as np

if TYPE_CHECKING:
    # Python has defaults for type variables only from 3.13 on. With this one, a bare `Batch` takes any arrays.
    from typing_extensions import TypeVar

    ArrayT = TypeVar("ArrayT", default=Any)
else:
    from typing import TypeVar

    ArrayT = TypeVar("ArrayT")

NewArrayT = TypeVar("NewArrayT")


class SupportsArray(Protocol):
    """A NumPy array or scalar, a JAX array or a tensor."""

    def __array__(self) -> Any: ...


Scalar: TypeAlias = float | SupportsArray
"""A number, or an array of one that may be traced."""

ArrayLike: TypeAlias = Scalar | Sequence[Any]
"""What a buffer takes for an array: one of any runtime, a number, a boolean or a list."""

# As text, because `import replaybank` does not load `numpy.random`.
Seed: TypeAlias = """(
    int | SupportsArray | Sequence[int | SupportsArray]
    | np.random.SeedSequence | np.random.BitGenerator | np.random.Generator | np.random.RandomState | None
)"""
"""What `numpy.random.default_rng` takes."""
