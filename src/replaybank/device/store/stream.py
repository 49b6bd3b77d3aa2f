"""The entries of a write, seen along time without a loop over it."""

from typing import Any

from replaybank.core.arguments import INDEX_LIMIT
from replaybank.core.records import Array
from replaybank.core.returns import with_trailing_axes
from replaybank.device.backend import Backend


def both(one: Array | None, other: Array | None) -> Array:
    """Return `one & other`, where None stands for all True."""
    return other if one is None else one if other is None else one & other


class Stream:
    """The entries of `[time, env]` arrays. Those whose `mask` is False are passed over.

    Attributes:
        axes: The number of leading axes.
        length: Of the time axis.
        count: How many entries each env writes.
        age: How many of the env's entries come after each entry, which will be its age.
    """

    axes = 2
    count: Any

    def __init__(self, xp: Backend, shape: tuple[int, int], mask: Array | None) -> None:
        self.xp, self.mask, self.length = xp, mask, shape[0]
        time = xp.broadcast_to(xp.arange(shape[0])[:, None], shape)
        if mask is None:
            self._rank, self._latest, upto = time, time, time + 1
        else:
            upto = xp.cumsum(mask, 0, xp.int)
            self._rank, self._latest = upto - xp.astype(mask, xp.int), xp.cummax(xp.where(mask, time, -1))
        self.count, self.age = upto[-1], upto[-1] - upto

    def slots(self, head: Array, period: int) -> Array:
        """Return the slot of a ring that each entry goes to."""
        return self.xp.advance(head, self._rank, period)

    def unless_masked(self, counts: Any) -> Any:
        """Return counts, or one number for all, with 0 for the entries that are passed over."""
        return counts if self.mask is None else self.xp.where(self.mask, counts, 0)

    def running_sum(self, counts: Any) -> tuple[Any, Any]:
        """Return the sum of the env's counts up to and with each entry, and of all of them."""
        sums = (self._rank + 1) * counts if isinstance(counts, int) else self.xp.cumsum(counts)
        return sums, sums[-1]

    def total(self, flags: Array) -> Array:
        """Count each env's entries that are True."""
        return flags.sum(axis=0, dtype=self.xp.int)

    def previous(self, values: Array, stored: Array) -> Array:
        """Return the value of the env's entry before each entry. For its first, that is `stored[env]`."""
        earlier = values[:-1] if self.mask is None else self._at(self._latest[:-1], values, stored)
        return self.xp.concatenate([stored[None], earlier])

    def has_previous(self, size: Array) -> Array:
        """Whether a step comes before each entry, among the entries or the `size` stored steps."""
        return (size > 0) | (self._rank > 0)

    def last(self, values: Array, stored: Array) -> Array:
        """Return the value of each env's last entry, or `stored[env]` if it has none."""
        return values[-1] if self.mask is None else self._at(self._latest[-1], values, stored)

    def _at(self, time: Array, values: Array, stored: Array) -> Array:
        found = values[self.xp.maximum(time, 0), self.xp.arange(values.shape[1])]
        return self.xp.where(with_trailing_axes(time >= 0, found), found, stored)

    def since(self, ends: Array, follows: Array | None, next_since: Array) -> tuple[Array, Array | None]:
        """Count the steps of each entry's episode that come before it.

        Also mark the cuts: the entries that do not follow from a step that left its episode open.
        """
        xp, rank = self.xp, self._rank
        after_end = self.previous(ends, next_since == 0)
        first = after_end if follows is None else after_end | ~follows
        start = xp.cummax(xp.where(both(first, self.mask), rank, -1))
        since = xp.where(start >= 0, rank - start, xp.add_up_to(next_since, rank, INDEX_LIMIT - 1))
        return since, None if follows is None else both(first & ~after_end, self.mask)


class OneEntry(Stream):
    """The `[env]` arrays of an `add`, where nearly all that `Stream` works out is known beforehand."""

    axes = length = 1

    def __init__(self, xp: Backend, mask: Array | None) -> None:
        self.xp, self.mask, self.age = xp, mask, xp.arange(1)
        self.count = 1 if mask is None else xp.astype(mask, xp.int)

    def slots(self, head: Array, period: int) -> Array:
        return head

    def running_sum(self, counts: Any) -> tuple[Any, Any]:
        return counts, counts

    def total(self, flags: Array) -> Array:
        return flags

    def previous(self, values: Array, stored: Array) -> Array:
        return stored

    def has_previous(self, size: Array) -> Array:
        return self.xp.astype(size, self.xp.bool)

    def last(self, values: Array, stored: Array) -> Array:
        if self.mask is None:
            return values
        return self.xp.where(with_trailing_axes(self.mask, values), values, stored)

    def since(self, ends: Array, follows: Array | None, next_since: Array) -> tuple[Array, Array | None]:
        if follows is None:
            return next_since, None
        since = self.xp.where(follows, next_since, 0)
        return since, both(since != next_since, self.mask)
