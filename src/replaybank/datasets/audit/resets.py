"""After which rows the env was reset, as far as the observations tell.

A flag alone cannot say whether it ends an episode or only marks success, and the right remedy depends on it.
"""

from collections.abc import Iterator
from contextlib import closing

import numpy as np

from replaybank.core.arguments import Progress
from replaybank.datasets.episodes.catalog import Catalog
from replaybank.datasets.episodes.index import StepIndex
from replaybank.datasets.episodes.stream import Piece, chunk_rows, gathered, pieces, with_breaks, with_next
from replaybank.datasets.trees import as_matrix, differs

_RESET_SIZE = 3.0
"""A change of the observation this many times as large as an ordinary step's is taken for a reset."""

_JUMP, _OVER_NEIGHBOURS = 10.0, 4.0
"""With no flag to hint at a reset, the change must be this many times an ordinary step's, and its neighbours'."""

_CAP = 25.0
"""No element counts for more than this many of its usual changes, so that one alone decides nothing.

A collision throws a few velocities far, while a reset moves most elements.
"""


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
    parts = with_breaks(pieces(catalog, index, with_next(paths), progress), paths) if catalog.has_next else ()
    rows = np.concatenate([index.last_rows[:0], *(piece["row"][piece["apart"]] for piece in parts)])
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

    def distances() -> Iterator[tuple[np.ndarray, np.ndarray]]:
        for piece in pieces(catalog, index, with_next(paths)):
            before, after = _matrix(piece, paths), _matrix(piece, paths, "next_")
            yield piece["row"], _distances(before, after, is_first[piece["row"]])

    def leaps(ordinary: np.ndarray) -> np.ndarray:
        """`bool[rows]`: the observation moves far more than in the `ordinary` rows, and in the neighbouring steps."""
        travel, moves = np.zeros(1), np.zeros(1)
        for rows, moved in distances():
            moved[~ordinary[rows]] = 0
            travel, moves = travel + moved.sum(axis=0), moves + np.count_nonzero(moved, axis=0)
        usual, found = travel / np.maximum(moves, 1), np.zeros_like(ordinary)
        # The scores have a 0 at either end, so that every step has two neighbours.
        scores = np.pad(np.concatenate([_scores(moved, usual) for _, moved in distances()]), 1)
        scores /= max(np.count_nonzero(usual), 1)
        neighbours = np.maximum(scores[:-2], scores[2:])
        found[index.keep] = scores[1:-1] > np.maximum(_JUMP, _OVER_NEIGHBOURS * neighbours)
        return found & ~index.terminated & ~index.truncated

    found = leaps(index.keep)
    # Resets make the usual move seem larger than it is. Measured without those found, the lesser ones show too.
    return np.flatnonzero(found | leaps(~found) if found.any() else found)


def _distances(before: np.ndarray, after: np.ndarray, is_first: np.ndarray) -> np.ndarray:
    """`[rows, elements]`: how far each element of the observation moves in each step."""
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
        ratios = np.minimum(moves / np.where(usual > 0, usual, np.inf), _CAP)
    return np.asarray(ratios.sum(axis=1), np.float32)


def proven(catalog: Catalog, index: StepIndex, rows: np.ndarray, repeats: bool = True) -> np.ndarray:
    """Those of the sorted `rows` whose stored next observation is not the following row's observation.

    Without `repeats`, a next observation that only repeats its row's own is no proof.
    """
    found, paths = [rows[:0]], catalog.observed
    if catalog.has_next and len(rows):
        parts = pieces(catalog, index, with_next(paths), start=rows[0], stop=rows[-1] + 2)
        for piece in with_breaks(parts, paths):
            moves = repeats or differs(*([piece[side + path] for path in paths] for side in ("", "next_")))
            found.append(piece["row"][piece["apart"] & moves])
    return np.intersect1d(rows, np.concatenate(found))


def likely(catalog: Catalog, index: StepIndex, rows: np.ndarray) -> np.ndarray:
    """Those of `rows` after which the observation jumps, or returns to the dataset's first one."""
    ordinary = index.keep & ~index.terminated & ~index.truncated
    ordinary[rows] = False
    if not len(rows) or not ordinary.any():
        return rows

    def changes() -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
        """Yield steps' rows, how far the observation moves until the following step, and if it is then the first."""
        numbers, obs, first = rows[:0], None, None
        for piece in pieces(catalog, index, catalog.observed):
            new, numbers = _matrix(piece, catalog.observed), np.append(numbers[-1:], piece["row"])
            obs, first = (new, new[:1].copy()) if obs is None else (np.concatenate([obs[-1:], new]), first)
            yield numbers[:-1], _changes(obs[:-1], obs[1:]), ~differs(obs[1:], first)

    usual = sum(moved[ordinary[numbers]].sum(axis=0) for numbers, moved, _ in changes()) / ordinary.sum()
    sizes, restarts = np.zeros(len(ordinary), np.float32), np.zeros(len(ordinary), bool)
    for numbers, moved, is_first in changes():
        sizes[numbers], restarts[numbers] = _scores(moved, usual), moved.any(axis=1) & is_first
    return rows[(sizes[rows] > _RESET_SIZE * sizes[ordinary].mean()) | restarts[rows]]


def moves_smoothly(catalog: Catalog, index: StepIndex) -> bool:
    """Whether a step changes the observation far less than unrelated ones differ, in the first steps.

    Only then does the lack of a jump show that there was no reset.
    """
    with closing(pieces(catalog, index, with_next(catalog.observed))) as parts:
        piece = next(gathered(parts, min(max(chunk_rows(catalog.spec), 64), 4096)))
    obs, ordinary = _matrix(piece, catalog.observed), ~piece["terminated"] & ~piece["truncated"]
    spread = _changes(obs, np.random.default_rng(0).permutation(obs)).mean(axis=0)
    if not ordinary.any() or not spread.any():
        return False
    usual = _changes(obs, _matrix(piece, catalog.observed, "next_"))[ordinary].mean(axis=0)
    return bool(_RESET_SIZE * np.mean(usual[spread > 0] / spread[spread > 0]) < 1)


def _matrix(piece: Piece, paths: list[str], side: str = "") -> np.ndarray:
    """`float64[rows, elements]`: the observations at `paths`, or with `side="next_"` the next ones."""
    return np.hstack([as_matrix(piece[side + path]).real for path in paths], dtype=float, casting="unsafe")


def _changes(before: np.ndarray, after: np.ndarray) -> np.ndarray:
    with np.errstate(all="ignore"):
        return _summable(np.abs(after - before))


def _summable(moves: np.ndarray) -> np.ndarray:
    """A move that is NaN, or so large that a sum of moves could overflow, counts as none."""
    return np.where(moves < 1e290, moves, 0.0)
