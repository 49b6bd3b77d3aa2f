"""Findings about where episodes end, and why.

An option of `read` acts on the whole source. So a finding offers one only if it would leave the sound
episodes as they are. Otherwise the finding has no `options`, and its remedy says what to check.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np

from replaybank.datasets.audit import resets
from replaybank.datasets.audit.scan import Scan
from replaybank.datasets.episodes.catalog import Catalog
from replaybank.datasets.episodes.ends import pile
from replaybank.datasets.episodes.index import StepIndex, run_rows
from replaybank.datasets.findings import Finding, on_rows
from replaybank.datasets.trees import following


def about_episode_ends(catalog: Catalog, index: StepIndex, scan: Scan | None) -> Iterator[Finding]:
    """Time limits, runs of flags, flags inside episodes, and resets that disagree with the flags."""
    if scan and resets.is_unordered(index, scan.breaks):
        # The other findings here compare a row with the next, which then means nothing.
        yield on_rows(
            "unordered_rows",
            scan.breaks,
            "The rows are not in time order: they are shuffled, or several envs' steps alternate. Steps "
            "with no flag whose next observation is not the following row's observation",
            "One-step transitions are still right, but episodes, returns, n-step sums and windows mean "
            "nothing. If the rows should be in order, check that both observations were processed alike.",
        )
        return
    runs, by_chance = _runs(catalog, index)
    if by_chance and scan and not _is_discrete(catalog):
        by_chance = not resets.moves_smoothly(catalog, index)
    inner = np.flatnonzero(catalog.flags.inner & ~_final_runs(catalog))
    continued, reset_rows = runs[:0], None
    if scan:
        continued = scan.continued[(index.terminated & ~catalog.flags.goes_on)[scan.continued]]
        # If the row after a flag was dropped, the next step is another episode's, and proves nothing.
        doubted = np.union1d(np.union1d(runs, continued), inner[following(index.keep)[inner]])
        reset_rows = np.union1d(resets.likely(catalog, index, doubted), scan.breaks)
        runs = runs[:0] if _mostly(np.isin(runs, reset_rows)) else runs
    # Many writers, and D4RL's qlearning_dataset, store the next episode's first observation as a last
    # step's next one. That looks like an episode going on, but for the size of the change.
    reset_as_next = reset_rows is not None and _mostly(np.isin(continued, reset_rows))

    yield from _time_limits(catalog, index, runs, continued if reset_as_next else continued[:0])
    yield on_rows(
        "flag_runs",
        runs[:0] if by_chance else runs + 1,
        "Terminations that directly follow another, each making an episode of one step",
        "Read with flag_runs='last' to count only a run's last flag, with flag_runs='first' to drop the "
        "rows after its first, or with terminals='ignore' if the flags only mark success.",
        options={"flag_runs": "last"},
    )
    yield from _success_runs(catalog, index)
    yield from _inner_flags(catalog, inner, reset_rows)
    if scan:
        yield from _unflagged_resets(scan)
        if not reset_as_next:
            yield from _flags_without_reset(catalog, index, continued)


def _mostly(flags: np.ndarray) -> bool:
    return 2 * int(flags.sum()) > len(flags)


def _is_discrete(catalog: Catalog) -> bool:
    """Whether observations are whole numbers. Two can then be equal by chance, and a reset need be no jump."""
    return all(catalog.fields[path].dtype.kind in "biu" for path in catalog.observed)


def _runs(catalog: Catalog, index: StepIndex) -> tuple[np.ndarray, bool]:
    """The terminations that another follows with no proven reset between, and whether chance explains them."""
    rows = run_rows(index.terminated, index.truncated, catalog.flags)
    rows = rows[~catalog.flags.goes_on[rows]]  # Those are `_success_runs`.
    proven = resets.proven(catalog, index, rows)
    # If many episodes are short, as in blackjack, or the rows are shuffled, terminations often meet by
    # chance. True runs make that more frequent, by over two standard deviations.
    expected = int(index.terminated.sum()) ** 2 / index.num_steps
    by_chance = expected >= 3 and 0 < len(rows) <= expected + 2 * expected**0.5
    return np.setdiff1d(rows, proven), by_chance and (not len(proven) or _is_discrete(catalog))


def _success_runs(catalog: Catalog, index: StepIndex) -> Iterator[Finding]:
    """Runs where the format defines that no reset follows a flag, as for OGBench's masks."""
    rows = run_rows(index.terminated, index.truncated, catalog.flags)
    yield on_rows(
        "flag_runs",
        rows[catalog.flags.goes_on[rows]] + 1,
        "Terminations that directly follow another while the trajectory goes on, each making an episode of one step",
        "One-step targets are right, but episodes, chunks and goals stop at each. Read with terminals='ignore' to "
        "keep the trajectories whole, with 'masks' among the extras.",
        options={"terminals": "ignore"},
    )


def _time_limits(
    catalog: Catalog, index: StepIndex, runs: np.ndarray, reset_as_next: np.ndarray
) -> Iterator[Finding]:
    flags = catalog.flags
    limit, longest = pile(flags, index)
    # An option or the format may have said what the ends mean.
    is_known = catalog.options.terminals == "terminate" or not flags.terminated[longest].all()
    if not len(longest) or is_known or catalog.table_set.marks_success:
        return
    # A time limit flags one row, or in d3rlpy 1.x the last two of every episode. Any other run comes from the task.
    last_two = flags.inner[longest - 1].all() and not flags.inner[longest - 2].any()
    follows_a_flag = (flags.terminated | flags.inner)[longest - 1].any()
    if (follows_a_flag and not last_two) or _mostly(np.isin(longest, runs)):
        return
    remedy = f"Read with time_limit={limit} to bootstrap through them."
    options: dict[str, Any] = {"time_limit": limit}
    if np.isin(longest, reset_as_next).any():
        remedy = (
            "Their stored next observations are those after the reset, and must not be bootstrapped from. "
            "Remove the next observations from the source, and audit it again."
        )
        options = {}
    message = f"Episodes that terminate on step {limit}, which none outlasts, as if by a time limit"
    yield on_rows("time_limit_terminals", longest, message, remedy, options=options)


def _final_runs(catalog: Catalog) -> np.ndarray:
    """`bool[rows]`: an inner flag from which flags run on, without a gap, to the episode's last row."""
    flags = catalog.flags
    rows = np.flatnonzero(flags.inner & ~flags.end)
    others = np.flatnonzero(~flags.inner | flags.end)
    stops = others[np.searchsorted(others, rows)]
    final = np.zeros_like(flags.inner)
    final[rows] = (flags.terminated | flags.truncated | flags.inner)[stops]
    return final


def _inner_flags(catalog: Catalog, inside: np.ndarray, reset_rows: np.ndarray | None) -> Iterator[Finding]:
    """`inside` are the inner flags that are not part of a run at an episode's end."""
    rows = np.flatnonzero(catalog.flags.inner)
    message = "Flags inside an episode, which were ignored as the format marks its ends in another way"
    options = {}
    if not len(inside):
        remedy = "Nothing needs mending: they only repeat the flag of the episode's last row."
    elif reset_rows is None:
        remedy = "The full audit, which reads the observations, tells whether the env was reset there."
    elif np.isin(rows, reset_rows).all():
        remedy = "The observation jumps after each. Read with inner_flags='split' to end an episode there."
        options = {"inner_flags": "split"}
    else:
        remedy = "Not all of them are followed by a reset, so check what they mark, such as a lost life."
    yield on_rows("inner_flags", rows, message, remedy, options=options, suspicious=bool(len(inside)))


def _unflagged_resets(scan: Scan) -> Iterator[Finding]:
    message = "Steps with no flag whose next observation is not the following step's observation"
    remedy = "Read with resets='truncate' to end an episode there."
    yield on_rows("unflagged_resets", scan.breaks, message, remedy, options={"resets": "truncate"})
    message = "Steps with no flag whose observation jumps as at a reset"
    remedy = "Read with time_limit= if the env's limit is known, else with resets='truncate'."
    yield on_rows("unflagged_resets", scan.jumps, message, remedy, options={"resets": "truncate"})


def _flags_without_reset(catalog: Catalog, index: StepIndex, continued: np.ndarray) -> Iterator[Finding]:
    # Terminations in a run are reported as flag_runs. The last step has no successor to compare with.
    single = index.terminated & ~following(index.terminated)
    single[1:] &= ~index.terminated[:-1]
    single[index.last_rows[-1]] = False
    rows = continued[single[continued]]
    sound = int(single.sum()) - len(rows)
    message = "Terminations after which the observation goes on unchanged, as if no reset had come"
    if catalog.has_next and not sound and _is_discrete(catalog):
        remedy = (
            "Check whether their stored next observations are those after a reset, which does no harm. "
            "If there was none, the terminals option reads them as truncations."
        )
        yield on_rows("flags_without_reset", rows, message, remedy)
        return
    if sound <= max(1, len(rows) // 10):
        remedy = (
            "Read with terminals='truncate' to bootstrap through them, or terminals='ignore' to join them up."
        )
        yield on_rows("flags_without_reset", rows, message, remedy, options={"terminals": "truncate"})
        return
    # With few possible observations, an episode sometimes starts by chance where the last one ended.
    by_chance = sound > len(rows) and _is_discrete(catalog)
    remedy = f"A reset does follow {sound:,} others, so check these rows, and mend their flags in the source."
    yield on_rows("flags_without_reset", rows, message, remedy, suspicious=not by_chance)
