"""After which rows the env was reset, as far as the observations tell.

A flag alone cannot say whether it ends an episode or only marks success, and the right remedy depends on it.
"""

from collections.abc import Iterator
from contextlib import closing

import numpy as np

from replaybank.core.arguments import Progress
from replaybank.core.records import Step, Tree
from replaybank.datasets.episodes.catalog import Catalog
from replaybank.datasets.episodes.index import StepIndex
from replaybank.datasets.episodes.stream import chunk_rows, gathered, only, pieces, taken
from replaybank.datasets.files.images import height_axis
from replaybank.datasets.trees import as_matrix, differs, leaves_of, rows_of

_RESET_SIZE = 3.0
"""A change of the observation this many times as large as an ordinary step's is taken for a reset."""

_JUMP, _OVER_NEIGHBOURS = 10.0, 4.0
"""With no flag to hint at a reset, the change must be this many times an ordinary step's, and its neighbours'."""

_CAP = 25.0
"""No element counts for more than this many of its usual changes, so that one alone decides nothing.

A collision throws a few velocities far, while a reset moves most elements.
"""


def state_spec(catalog: Catalog) -> Step:
    """The observations alone. Cameras are left unread if a state of floats can show a reset instead."""
    spec = catalog.spec._replace(action=None, extras=None)
    state = only(spec, lambda _, field: height_axis(field.shape, field.dtype) is None)
    return state if _has_floats(state) else spec


def _has_floats(spec: Step) -> bool:
    return any(field.dtype.kind == "f" and field.nbytes for field in leaves_of(spec.obs))


def unflagged_breaks(catalog: Catalog, index: StepIndex, spec: Step, progress: Progress | None) -> np.ndarray:
    """The steps with no flag whose stored next observation is not the following step's observation."""
    found, total, done = [index.last_rows[:0]], int(index.lengths.sum()), 1
    for numbers, steps, following_obs in _neighbours(catalog, index, spec=spec) if catalog.has_next else ():
        found.append(numbers[differs(steps.next_obs, following_obs) & ~steps.terminated & ~steps.truncated])
        done += len(numbers)
        if progress:
            progress(done, total)
    return np.concatenate(found)


def is_unordered(index: StepIndex, breaks: np.ndarray) -> bool:
    """Whether so many steps break off that the rows must be shuffled, and the breaks are no resets."""
    return len(breaks) >= 3 and 2 * len(breaks) > int(index.lengths.sum()) - len(index.lengths)


def unflagged_jumps(catalog: Catalog, index: StepIndex) -> np.ndarray:
    """The steps with no flag whose observation leaps, where no next observation is stored to prove a reset."""
    spec, rows = state_spec(catalog), np.flatnonzero(index.keep)
    if catalog.has_next or not _has_floats(spec):
        return rows[:0]
    is_last = (index.terminated | index.truncated)[rows]
    is_first = np.roll(is_last, 1)

    def distances() -> Iterator[tuple[slice, np.ndarray]]:
        at = 0
        for piece in pieces(catalog, index, spec=spec):
            steps = slice(at, at + len(piece.reward))
            yield steps, _distances(piece, is_first[steps])
            at = steps.stop

    def leaps(ordinary: np.ndarray) -> np.ndarray:
        """`bool[steps]`: the observation moves far more than in the `ordinary` steps, and in its neighbours."""
        travel, moves = np.zeros(1), np.zeros(1)
        for steps, moved in distances():
            moved[~ordinary[steps]] = 0
            travel, moves = travel + moved.sum(axis=0), moves + np.count_nonzero(moved, axis=0)
        usual = travel / np.maximum(moves, 1)
        moving = usual > 0
        # The scores have a 0 at either end, so that every step has two neighbours.
        scores = np.zeros(len(rows) + 2, np.float32)
        for steps, moved in distances():
            with np.errstate(all="ignore"):
                ratios = np.minimum(moved[:, moving] / usual[moving], _CAP)
            scores[1:-1][steps] = ratios.sum(axis=1) / max(moving.sum(), 1)
        neighbours = np.maximum(scores[:-2], scores[2:])
        return (scores[1:-1] > np.maximum(_JUMP, _OVER_NEIGHBOURS * neighbours)) & ~is_last

    found = leaps(np.ones_like(is_last))
    # Resets make the usual move seem larger than it is. Measured without those found, the lesser ones show too.
    return rows[found | leaps(~found) if found.any() else found]


def _distances(piece: Step, is_first: np.ndarray) -> np.ndarray:
    """`[rows, elements]`: how far each float element of the observation moves in each step."""
    before, after = (
        np.concatenate([as_matrix(leaf) for leaf in leaves_of(obs) if leaf.dtype.kind == "f"], 1, dtype=float)
        for obs in (piece.obs, piece.next_obs)
    )
    with np.errstate(all="ignore"):
        moves, mirrored = np.abs(after - before), np.abs(after + before)
        # An angle that wraps from pi to -pi, or a quaternion that changes its sign, has hardly moved.
        moves = np.where(10 * mirrored < moves, mirrored, moves)
    # A simulator starts its bodies at rest, and they settle in the first step, however still they lie afterwards.
    moves[is_first] = np.where(before[is_first] == 0, 0, moves[is_first])
    return _summable(moves)


def proven_resets(catalog: Catalog, index: StepIndex, rows: np.ndarray, repeats: bool = True) -> np.ndarray:
    """Those of the sorted `rows` whose stored next observation is not the following row's observation.

    Without `repeats`, a next observation that only repeats its row's own is no proof.
    """
    found = [rows[:0]]
    if catalog.has_next and len(rows):
        for numbers, steps, following_obs in _neighbours(catalog, index, int(rows[0]), int(rows[-1]) + 2):
            apart = differs(steps.next_obs, following_obs)
            found.append(numbers[apart if repeats else apart & differs(steps.next_obs, steps.obs)])
    return np.intersect1d(rows, np.concatenate(found))


def likely_resets(catalog: Catalog, index: StepIndex, rows: np.ndarray) -> np.ndarray:
    """Those of `rows` after which the observation jumps, or returns to the dataset's first one."""
    if not len(rows):
        return rows
    ordinary = index.keep & ~index.terminated & ~index.truncated
    ordinary[rows] = False
    usual, count, start = 0.0, 0, None
    for numbers, steps, following_obs in _neighbours(catalog, index):
        start = rows_of(steps.obs, 0, 1) if start is None else start
        usual = usual + _changes(steps.obs, following_obs)[ordinary[numbers]].sum(axis=0)
        count += int(ordinary[numbers].sum())
    if not count:
        return rows
    usual = np.divide(usual, count)
    sizes, restarts = np.zeros(len(ordinary), np.float32), np.zeros(len(ordinary), bool)
    for numbers, steps, following_obs in _neighbours(catalog, index):
        changes = _changes(steps.obs, following_obs)
        with np.errstate(all="ignore"):
            sizes[numbers] = np.minimum(changes[:, usual > 0] / usual[usual > 0], _CAP).sum(axis=1)
        restarts[numbers] = changes.any(axis=1) & ~differs(following_obs, start)
    return rows[(sizes[rows] > _RESET_SIZE * sizes[ordinary].mean()) | restarts[rows]]


def moves_smoothly(catalog: Catalog, index: StepIndex) -> bool:
    """Whether a step changes the observation far less than unrelated ones differ, in the first steps.

    Only then does the lack of a jump show that there was no reset.
    """
    spec = catalog.spec._replace(action=None, extras=None)
    with closing(pieces(catalog, index, spec=spec)) as stream:
        steps = next(gathered(stream, min(max(chunk_rows(spec), 64), 4096)))
    ordinary = ~(steps.terminated | steps.truncated)
    others = taken(steps, np.random.default_rng(0).permutation(len(ordinary)))
    spread = _changes(steps.obs, others.obs).mean(axis=0)
    if not ordinary.any() or not spread.any():
        return False
    usual = _changes(steps.obs, steps.next_obs)[ordinary].mean(axis=0)
    return bool(_RESET_SIZE * np.mean(usual[spread > 0] / spread[spread > 0]) < 1)


def _neighbours(
    catalog: Catalog, index: StepIndex, start: int = 0, stop: int | None = None, spec: Step | None = None
) -> Iterator[tuple[np.ndarray, Step, Tree]]:
    """Yield the row numbers of steps, their observations, and the observation of the step after each."""
    numbers = np.flatnonzero(index.keep[start:stop])
    numbers += start
    stop = min(stop or len(index.keep), len(index.keep))
    at = 0
    spec = (spec or catalog.spec)._replace(action=None, extras=None)
    last = None
    for piece in pieces(catalog, index, start, stop, spec):
        if last is not None:
            yield numbers[at - 1 : at], last, rows_of(piece.obs, 0, 1)
        if (count := len(piece.reward)) > 1:
            yield numbers[at : at + count - 1], rows_of(piece, 0, count - 1), rows_of(piece.obs, 1, count)
        at, last = at + count, rows_of(piece, count - 1, count)


def _changes(before: Tree, after: Tree) -> np.ndarray:
    """`[rows, elements]`: how far each element moves."""
    pairs = zip(leaves_of(before), leaves_of(after), strict=True)
    with np.errstate(all="ignore"):
        moves = [as_matrix(b).real.astype(float) - as_matrix(a).real.astype(float) for a, b in pairs]
    return _summable(np.abs(np.concatenate(moves, axis=1)))


def _summable(moves: np.ndarray) -> np.ndarray:
    """A move that is NaN, or so large that a sum of moves could overflow, counts as none."""
    return np.where(moves < 1e290, moves, 0.0)
