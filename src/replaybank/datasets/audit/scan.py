"""A pass over all of a dataset's values, for the rows that look wrong."""

from dataclasses import dataclass, field

import numpy as np

from replaybank.core.arguments import Progress
from replaybank.core.leaves import kind_of
from replaybank.core.records import Step, Tree
from replaybank.datasets.episodes.catalog import Catalog
from replaybank.datasets.episodes.index import StepIndex
from replaybank.datasets.episodes.stream import pieces
from replaybank.datasets.trees import as_matrix, differs, flatten, leaves_of, tree_map

# A jump moves the elements of an observation this many times their usual step, on average. Capping each
# element keeps a collision, which throws a few velocities far, from counting as a reset, which moves most.
_JUMP, _CAP, _OVER_NEIGHBOURS = 10.0, 25.0, 4.0


@dataclass(slots=True, eq=False)
class Scan:
    """What a pass over the values found. Arrays hold row numbers unless said.

    Attributes:
        breaks: Steps with no flag whose `next_obs` is not the next step's `obs`.
        jumps: Steps whose observation leaps, where no `next_obs` is stored to prove a reset.
        continued: Flagged steps after which the observation goes on as if nothing had ended.
        nonfinite: For each field with NaN or infinite values, the steps that have one.
        nonfinite_rows: The steps with one in any field.
        constant: For each field, `bool[size]`: which of its elements never change.
    """

    breaks: np.ndarray
    jumps: np.ndarray
    continued: np.ndarray
    nonfinite: dict[str, np.ndarray]
    nonfinite_rows: np.ndarray
    constant: dict[str, np.ndarray] = field(default_factory=dict)


def scan(catalog: Catalog, index: StepIndex, progress: Progress | None, jumps: bool = True) -> Scan:
    """Read every step, and a second time if jumps have to be looked for."""
    steps = int(index.lengths.sum())
    floats = any(field.dtype.kind == "f" for field in leaves_of(catalog.spec.obs))
    # Stored next observations prove a reset. Most formats with several tables have one for each episode.
    is_flat = len(catalog.table_set.parts) == 1 or catalog.table_set.format == "d4rl"
    jumps = jumps and floats and not catalog.has_next and is_flat and not catalog.table_set.ends_known
    total = steps * (1 + jumps)
    apart = np.zeros(steps, bool)
    nonfinite: dict[str, list[np.ndarray]] = {}
    first: dict[str, np.ndarray] = {}
    constant: dict[str, np.ndarray] = {}
    travel, moves = 0.0, 0
    at, last = 0, None
    for piece in pieces(catalog, index):
        stop = at + len(piece.reward)
        if last is not None:
            apart[at - 1] = differs(last, _rows(piece.obs, slice(1)))[0]
        apart[at : stop - 1] = differs(_rows(piece.next_obs, slice(-1)), _rows(piece.obs, slice(1, None)))
        last = _rows(piece.next_obs, slice(-1, None))
        for path, leaf in flatten(piece._replace(terminated=None, truncated=None)).items():
            values = as_matrix(leaf)
            if kind_of(values.dtype) in "fc" and not (finite := np.isfinite(values)).all():
                nonfinite.setdefault(path, []).append(at + np.flatnonzero(~finite.all(axis=1)))
            path = path.removeprefix("next_")
            if path not in first:
                first[path], constant[path] = values[0].copy(), np.ones(values.shape[1], bool)
            if constant[path].any():
                constant[path] &= (values == first[path]).all(axis=0)
        if jumps:
            distance = _distances(piece)
            travel, moves = travel + distance.sum(axis=0), moves + np.count_nonzero(distance, axis=0)
        at = stop
        if progress:
            progress(at, total)

    rows = np.flatnonzero(index.keep)
    done = (index.terminated | index.truncated)[rows]
    goes_on = done & ~apart
    goes_on[-1] = False
    found = {path: rows[np.concatenate(parts)] for path, parts in nonfinite.items()}
    leaps = np.zeros(steps, bool)
    if jumps:
        leaps = _leaps(catalog, index, np.divide(travel, np.maximum(moves, 1)), progress) & ~done
    bad = np.unique(np.concatenate([rows[:0], *found.values()]))
    return Scan(rows[apart & ~done], rows[leaps], rows[goes_on], found, bad, constant)


def _rows(tree: Tree, rows: slice) -> Tree:
    return tree_map(lambda leaf: leaf[rows], tree)


def _distances(piece: Step) -> np.ndarray:
    """`[rows, elements]`: how far each float element of the observation moves in each step."""
    pairs = zip(leaves_of(piece.obs), leaves_of(piece.next_obs), strict=True)
    with np.errstate(all="ignore"):
        moves = [
            np.subtract(as_matrix(b), as_matrix(a), dtype=float) for a, b in pairs if a.dtype.kind == "f"
        ]
    return np.nan_to_num(np.abs(np.concatenate(moves, axis=1)), copy=False, nan=0.0, posinf=0.0)


def _leaps(catalog: Catalog, index: StepIndex, usual: np.ndarray, progress: Progress | None) -> np.ndarray:
    """`bool[steps]`: the observation moves far more than `usual`, and than in the steps on either side."""
    steps, moving = int(index.lengths.sum()), usual > 0
    scores, at = np.zeros(steps + 2, np.float32), 1
    for piece in pieces(catalog, index, spec=catalog.spec._replace(action=None, extras=None)):
        with np.errstate(all="ignore"):
            ratios = np.minimum(_distances(piece)[:, moving] / usual[moving], _CAP)
        scores[at : at + len(ratios)] = ratios.sum(axis=1) / max(moving.sum(), 1)
        at += len(ratios)
        if progress:
            progress(steps + at - 1, 2 * steps)
    return scores[1:-1] > np.maximum(_JUMP, _OVER_NEIGHBOURS * np.maximum(scores[:-2], scores[2:]))
