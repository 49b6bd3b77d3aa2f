"""After which rows the env was reset, as far as the observations tell.

A flag alone cannot say whether it ends an episode or only marks success, and the right remedy depends on it.
"""

from collections.abc import Generator, Iterator
from contextlib import closing
from typing import Any, NamedTuple

import numpy as np

from replaybank.core.arguments import Progress
from replaybank.datasets.episodes.catalog import Catalog
from replaybank.datasets.episodes.index import StepIndex
from replaybank.datasets.episodes.stream import chunk_rows, gathered, pieces, with_next
from replaybank.datasets.trees import as_matrix, differs, rows_of, taken

_RESET_SIZE = 3.0
"""A change of the observation this many times as large as an ordinary step's is taken for a reset."""

_JUMP, _OVER_NEIGHBOURS = 10.0, 4.0
"""With no flag to hint at a reset, the change must be this many times an ordinary step's, and its neighbours'."""

_CAP = 25.0
"""No element counts for more than this many of its usual changes, so that one alone decides nothing.

A collision throws a few velocities far, while a reset moves most elements.
"""


class _Moves(NamedTuple):
    """Some steps' row numbers, and lists of the leaves of their observations."""

    rows: np.ndarray
    obs: list[np.ndarray]
    next_obs: list[np.ndarray]


def _moves(
    catalog: Catalog, index: StepIndex, paths: list[str], **more: Any
) -> Generator[_Moves, None, None]:
    for piece in pieces(catalog, index, with_next(paths), **more):
        yield _Moves(piece["row"], [piece[path] for path in paths], [piece[f"next_{path}"] for path in paths])


def _with_following(parts: Iterator[_Moves]) -> Iterator[tuple[_Moves, list[np.ndarray]]]:
    """Yield all steps but the last, with the observation of the step that follows each."""
    last = None
    for part in parts:
        if last is not None:
            yield last, rows_of(part.obs, 0, 1)
        if len(part.rows) > 1:
            yield rows_of(part, 0, -1), rows_of(part.obs, 1, None)
        last = rows_of(part, -1, None)


def state_paths(catalog: Catalog) -> list[str]:
    """The observations. Cameras are left out if a state of floats can show a reset instead."""
    state = [path for path in catalog.observed if path not in catalog.cameras]
    return state if _floats(catalog, state) else catalog.observed


def _floats(catalog: Catalog, paths: list[str]) -> list[str]:
    return [path for path in paths if catalog.fields[path].dtype.kind == "f" and catalog.fields[path].nbytes]


def unflagged_breaks(
    catalog: Catalog, index: StepIndex, paths: list[str], progress: Progress | None
) -> np.ndarray:
    """The steps with no flag whose stored next observation, at `paths`, is not the following step's observation."""
    pairs = _with_following(_moves(catalog, index, paths, progress=progress)) if catalog.has_next else ()
    apart = (steps.rows[differs(steps.next_obs, following)] for steps, following in pairs)
    rows = np.concatenate([index.last_rows[:0], *apart])
    return rows[~index.terminated[rows] & ~index.truncated[rows]]


def is_unordered(index: StepIndex, breaks: np.ndarray) -> bool:
    """Whether so many steps break off that the rows must be shuffled, and the breaks are no resets."""
    return len(breaks) >= 3 and 2 * len(breaks) > index.num_steps - len(index.last_rows)


def unflagged_jumps(catalog: Catalog, index: StepIndex) -> np.ndarray:
    """The steps with no flag whose observation leaps, where no next observation is stored to prove a reset."""
    if catalog.has_next or not (paths := _floats(catalog, state_paths(catalog))):
        return index.last_rows[:0]
    is_first = np.zeros_like(index.keep)
    is_first[index.first_rows] = True

    def leaps(ordinary: np.ndarray) -> np.ndarray:
        """`bool[rows]`: the observation moves far more than in the `ordinary` rows, and in the neighbouring steps."""
        travel, moves = np.zeros(1), np.zeros(1)
        for steps in _moves(catalog, index, paths):
            moved = _distances(steps, is_first[steps.rows])
            moved[~ordinary[steps.rows]] = 0
            travel, moves = travel + moved.sum(axis=0), moves + np.count_nonzero(moved, axis=0)
        usual, parts = travel / np.maximum(moves, 1), []
        for steps in _moves(catalog, index, paths):
            parts.append(
                _scores(_distances(steps, is_first[steps.rows]), usual) / max(np.count_nonzero(usual), 1)
            )
        # The scores have a 0 at either end, so that every step has two neighbours.
        scores, found = np.concatenate([[0], *parts, [0]], dtype=np.float32), np.zeros_like(ordinary)
        neighbours = np.maximum(scores[:-2], scores[2:])
        found[index.keep] = scores[1:-1] > np.maximum(_JUMP, _OVER_NEIGHBOURS * neighbours)
        return found & ~index.terminated & ~index.truncated

    found = leaps(index.keep)
    # Resets make the usual move seem larger than it is. Measured without those found, the lesser ones show too.
    return np.flatnonzero(found | leaps(~found) if found.any() else found)


def _distances(steps: _Moves, is_first: np.ndarray) -> np.ndarray:
    """`[rows, elements]`: how far each element of the observation moves in each step."""
    before, after = _matrix(steps.obs), _matrix(steps.next_obs)
    with np.errstate(all="ignore"):
        moves, mirrored = np.abs(after - before), np.abs(after + before)
        # An angle that wraps from pi to -pi, or a quaternion that changes its sign, has hardly moved.
        moves = np.where(10 * mirrored < moves, mirrored, moves)
    # A simulator starts its bodies at rest, and they settle in the first step, however still they lie afterwards.
    moves[is_first] = np.where(before[is_first] == 0, 0, moves[is_first])
    return _summable(moves)


def _scores(moves: np.ndarray, usual: np.ndarray) -> np.ndarray:
    """`[rows]`: the sum of the elements' moves, each as a multiple of its usual one."""
    with np.errstate(all="ignore"):
        return np.asarray(
            np.minimum(moves / np.where(usual > 0, usual, np.inf), _CAP).sum(axis=1), np.float32
        )


def proven(catalog: Catalog, index: StepIndex, rows: np.ndarray, repeats: bool = True) -> np.ndarray:
    """Those of the sorted `rows` whose stored next observation is not the following row's observation.

    Without `repeats`, a next observation that only repeats its row's own is no proof.
    """
    found = [rows[:0]]
    if catalog.has_next and len(rows):
        parts = _moves(catalog, index, catalog.observed, start=rows[0], stop=rows[-1] + 2)
        for steps, following in _with_following(parts):
            apart = differs(steps.next_obs, following)
            found.append(steps.rows[apart if repeats else apart & differs(steps.next_obs, steps.obs)])
    return np.intersect1d(rows, np.concatenate(found))


def likely(catalog: Catalog, index: StepIndex, rows: np.ndarray) -> np.ndarray:
    """Those of `rows` after which the observation jumps, or returns to the dataset's first one."""
    ordinary = index.keep & ~index.terminated & ~index.truncated
    ordinary[rows] = False
    if not len(rows) or not ordinary.any():
        return rows
    usual, start = np.zeros(1), None
    for steps, following in _with_following(_moves(catalog, index, catalog.observed)):
        start = start or rows_of(steps.obs, 0, 1)
        usual = usual + _changes(steps.obs, following)[ordinary[steps.rows]].sum(axis=0)
    usual /= np.count_nonzero(ordinary)
    sizes, restarts = np.zeros(len(ordinary), np.float32), np.zeros(len(ordinary), bool)
    for steps, following in _with_following(_moves(catalog, index, catalog.observed)):
        changes = _changes(steps.obs, following)
        sizes[steps.rows] = _scores(changes, usual)
        restarts[steps.rows] = changes.any(axis=1) & ~differs(following, start)
    return rows[(sizes[rows] > _RESET_SIZE * sizes[ordinary].mean()) | restarts[rows]]


def moves_smoothly(catalog: Catalog, index: StepIndex) -> bool:
    """Whether a step changes the observation far less than unrelated ones differ, in the first steps.

    Only then does the lack of a jump show that there was no reset.
    """
    with closing(_moves(catalog, index, catalog.observed)) as parts:
        steps = next(gathered(parts, min(max(chunk_rows(catalog.spec), 64), 4096)))
    ordinary = ~index.terminated[steps.rows] & ~index.truncated[steps.rows]
    others = taken(steps.obs, np.random.default_rng(0).permutation(len(ordinary)))
    spread = _changes(steps.obs, others).mean(axis=0)
    if not ordinary.any() or not spread.any():
        return False
    usual = _changes(steps.obs, steps.next_obs)[ordinary].mean(axis=0)
    return bool(_RESET_SIZE * np.mean(usual[spread > 0] / spread[spread > 0]) < 1)


def _matrix(leaves: list[np.ndarray]) -> np.ndarray:
    return np.concatenate([as_matrix(leaf).real for leaf in leaves], axis=1, dtype=float, casting="unsafe")


def _changes(before: list[np.ndarray], after: list[np.ndarray]) -> np.ndarray:
    """`[rows, elements]`: how far each element moves."""
    with np.errstate(all="ignore"):
        return _summable(np.abs(_matrix(after) - _matrix(before)))


def _summable(moves: np.ndarray) -> np.ndarray:
    """A move that is NaN, or so large that a sum of moves could overflow, counts as none."""
    return np.where(moves < 1e290, moves, 0.0)
