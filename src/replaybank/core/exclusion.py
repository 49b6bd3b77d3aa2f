"""How a sampler notes that a step is excluded: it stores the step's priority as a negative number.

Exclusion thus takes no memory, and every format that stores priorities stores it too, so this rule must stay.
`by_priority.pyx` has the same two functions for single numbers.
"""

from replaybank.core.arrays import Namespace
from replaybank.core.records import Array

EXCLUDED_ZERO = -(2.0**-126)
"""What an excluded step of priority 0 stores. Earlier releases could store -0.0 for a step that is not excluded, and
XLA takes any float32 nearer to 0 than this for 0."""


def as_stored(xp: Namespace, priority: Array, excluded: Array) -> Array:
    return xp.where(excluded, xp.minimum(-priority, EXCLUDED_ZERO), priority)


def priority_of(xp: Namespace, stored: Array) -> Array:
    """Undo `as_stored`."""
    return xp.where(stored == EXCLUDED_ZERO, 0, abs(stored))
