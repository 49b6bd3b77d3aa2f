"""How many rows of a mixture's batch each member fills, and which ones."""

import functools
import heapq
import itertools
import math
from typing import Any, NamedTuple

import numpy as np


class Roundings(NamedTuple):
    """The ways to round each member's part of a batch to whole rows, of which each batch draws one.

    Attributes:
        counts: For each way, the rows of each member. There is one way if all parts are whole.
        edges: Ascending thresholds. A uniform number in 0..1 that has reached k of them picks `counts[k]`.
        most: For each member with a share above 0, its part rounded up.
    """

    counts: list[tuple[int, ...]]
    edges: list[float]
    most: dict[int, int]


class Seating(NamedTuple):
    """`source` has the member that fills each row of a batch, and `rows` has the rows of each member."""

    source: np.ndarray
    rows: list[np.ndarray]


def _exact(shares: tuple[float, ...]) -> list[Any]:
    """Read 0.1 as exactly a tenth, so that a share of 0.1 in a batch of 10 is exactly one row."""
    from fractions import Fraction  # Imported here to keep `import replaybank` quick.

    fractions = [Fraction(share).limit_denominator(10**12) for share in shares]
    total = sum(fractions)
    return [fraction / total for fraction in fractions]


@functools.lru_cache(maxsize=256)
def roundings(shares: tuple[float, ...], batch_size: int) -> Roundings:
    """Round so that the rows add up to `batch_size`, and each member gets exactly its part on average.

    This is systematic sampling. The parts lie end to end on a line, and are shifted by a uniform number in 0..1.
    A member gets a row for each integer that its part then covers.
    """
    parts = [share * batch_size for share in _exact(shares)]
    # Members are ordered by how early in a batch their extra row is due. Members that are rounded up together then
    # have extra rows that are due at different places, so `seating` finds a place for each.
    line = sorted((m for m, part in enumerate(parts) if part), key=lambda m: math.floor(parts[m]) / parts[m])
    ends = list(itertools.accumulate(parts[member] for member in line))
    shifts, counts = sorted({-end % 1 for end in ends}), []
    for shift in shifts:
        covered = [0, *(math.floor(end + shift) for end in ends)]
        rows = dict(zip(line, np.diff(covered).tolist(), strict=True))
        counts.append(tuple(rows.get(member, 0) for member in range(len(shares))))
    most = {m: max(1, math.ceil(part)) for m, part in enumerate(parts) if shares[m] > 0}
    return Roundings(counts, [float(shift) for shift in shifts[1:]], most)


@functools.lru_cache(maxsize=1024)
def seating(shares: tuple[float, ...], counts: tuple[int, ...]) -> Seating:
    """Order the rows of one rounding so that in every prefix each member is less than one row from its share.

    A member's next row may come once it would not put the member a whole row ahead, and is due when the member would
    be a whole row behind without it. Each place goes to the row that is due first.
    """
    opening: list[list[tuple[int, int]]] = [[] for _ in range(sum(counts))]
    for member, (share, count) in enumerate(zip(_exact(shares), counts, strict=True)):
        own, all_rows = share.as_integer_ratio()
        for taken in range(count):
            opening[taken * all_rows // own].append((-(-(taken + 1) * all_rows // own), member))
    waiting: list[tuple[int, int]] = []
    source = np.empty(len(opening), np.int32)
    for place, rows in enumerate(opening):
        for row in rows:
            heapq.heappush(waiting, row)
        source[place] = heapq.heappop(waiting)[1]
    return Seating(source, [np.flatnonzero(source == member) for member in range(len(shares))])
