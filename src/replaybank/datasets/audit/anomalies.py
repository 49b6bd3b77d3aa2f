"""Findings about faults of a recording: gaps in time, blank episodes, lost tasks and wild values."""

from collections.abc import Iterator

import numpy as np

from replaybank.core.leaves import kind_of
from replaybank.datasets.audit.scan import TASK_PATHS, Scan, is_clock
from replaybank.datasets.episodes.catalog import Catalog
from replaybank.datasets.episodes.index import StepIndex
from replaybank.datasets.errors import listing
from replaybank.datasets.findings import Finding, on_rows
from replaybank.datasets.trees import flatten

_GAP = 2.5
"""A step that lasts this many times the usual is a gap. A camera's jitter, or one late frame, is none."""

_WILD_ACTION, _WILD = 200, 2000
"""An outlier is this many times the other values. Contact forces and rewards have larger peaks than actions."""


def about_anomalies(catalog: Catalog, index: StepIndex, scan: Scan, numbers: np.ndarray) -> Iterator[Finding]:
    """`numbers` has the source's own number of each episode."""
    episode = np.repeat(np.arange(len(numbers)), index.lengths)
    for path in filter(is_clock, scan.columns):
        yield from _about_clock(scan, path, episode, catalog.table_set.fps)
    yield from _zero_episodes(index, scan, episode, numbers)
    if catalog.table_set.tasks or catalog.table_set.format == "lerobot":
        for path in TASK_PATHS & scan.columns.keys():
            yield _unknown_tasks(scan, path, list(catalog.table_set.tasks))
    fields = flatten(catalog.spec)
    for path in scan.sizes:
        if kind_of(fields[path].dtype) in "fc":
            yield from _outliers(scan, path, episode)


def _about_clock(scan: Scan, path: str, episode: np.ndarray, fps: float | None) -> Iterator[Finding]:
    with np.errstate(all="ignore"):
        durations = np.diff(scan.columns[path])
    inside = (episode[1:] == episode[:-1]) & np.isfinite(durations)
    # The lower median, so that a gap is never taken for the usual step of a very short recording.
    usual = np.quantile(durations[inside], 0.5, method="lower") if inside.any() else 0
    if fps and usual > 0 and path.startswith("extras") and not 0.75 < usual * fps < 1 / 0.75:
        message = f"The metadata gives {fps:g} frames a second, but {path!r} usually advances by {usual:.3g}."
        remedy = "If the timestamps are right, and in seconds, correct the frame rate in the source."
        yield Finding(kind="wrong_fps", count=1, field=path, message=message, remedy=remedy)
    if usual <= 0 or not (gaps := inside & ((durations > _GAP * usual) | (durations < 0))).any():
        return
    message = (
        f"Steps after which {path!r} skips ahead or goes back, first by {durations[gaps][0]:.3g} where it "
        f"usually advances by {usual:.3g}"
    )
    remedy = (
        "Chunks, windows and n-step sums run across such a gap. Split the episode there, or leave it out."
    )
    yield on_rows("timestamp_gaps", scan.rows[:-1][gaps], message, remedy, field=path)


def _zero_episodes(
    index: StepIndex, scan: Scan, episode: np.ndarray, numbers: np.ndarray
) -> Iterator[Finding]:
    blank = {}
    for path, sizes in scan.sizes.items():
        zeros = np.bincount(episode[sizes == 0], minlength=len(numbers))
        whole = zeros == index.lengths
        if path == "reward" or whole.all():
            continue
        # A field that is often 0 in the other episodes, such as a gripper or a discrete action, can also stay
        # 0 by chance. The share counts one more 0 and one other value, as a small dataset proves little.
        share = (zeros[~whole].sum() + 1) / (index.lengths[~whole].sum() + 2)
        unlikely = whole & (index.lengths > 1) & (share**index.lengths * len(numbers) < 0.01)
        if share <= 0.1 and unlikely.any():
            blank[path] = unlikely
    if not blank:
        return
    found = np.logical_or.reduce(list(blank.values()))
    named = ", ".join(map(str, numbers[found][:20])) + ", ..." * (int(found.sum()) > 20)
    # `episodes=` takes numbers on a path and positions on a Dataset, so a list fits both only if they agree.
    can_list = np.array_equal(numbers, np.arange(len(numbers))) and not found.all()
    yield Finding(
        kind="zero_episodes",
        count=int(index.lengths[found].sum()),
        row=int(scan.rows[found[episode].argmax()]),
        field=next(iter(blank)),
        message=f"Unlike in the other episodes, only zeros are in {listing(blank)} of episode {named}.",
        remedy="Nothing seems to have been recorded there. Choose the others with episodes= instead.",
        options={"episodes": numbers[~found].tolist()} if can_list else {},
    )


def _unknown_tasks(scan: Scan, path: str, known: list[int]) -> Finding:
    indices = scan.columns[path]
    unknown = ~np.isin(indices, known)
    named = ", ".join(f"{index:g}" for index in np.unique(indices[unknown])[:20])
    message = f"Steps whose task_index ({named}) has no text among the dataset's tasks"
    remedy = "Add the missing tasks to the source's list, or leave those episodes out."
    return on_rows("unknown_tasks", scan.rows[unknown], message, remedy, field=path)


def _outliers(scan: Scan, path: str, episode: np.ndarray) -> Iterator[Finding]:
    sizes, is_action = scan.sizes[path].astype(float), path.startswith("action")
    sizes[np.isin(scan.rows, scan.nonfinite.get(path, ()))] = 0
    if np.count_nonzero(sizes) < 8:
        return
    # Outliers stand apart. Where values of every size lead up to them, the field only has a long tail.
    for usual in np.quantile(sizes[sizes > 0], [0.5, 0.75, 0.9, 0.99, 0.999], method="lower"):
        wild = sizes > usual * (_WILD_ACTION if is_action else _WILD)
        if wild.any() and 10 * np.count_nonzero(~wild & (sizes > 10 * usual)) <= wild.sum():
            break
    else:
        return
    # Peaks that are part of the task, as a gripper's, a force's or a reward's are, come in many episodes.
    hit, episodes = len(np.unique(episode[wild])), episode[-1] + 1
    is_rare = wild.sum() <= max(3, len(wild) // 100)
    is_local = hit <= (episodes // 2 if is_action else max(1, episodes // 100))
    if (is_rare and is_action) or (is_local and (is_rare or episodes > 1)):
        message = f"Steps in which {path!r} is far larger than elsewhere, up to {sizes.max():.3g} against {usual:.3g}"
        remedy = "They would dominate a loss and the statistics. Clip them in a transform, or leave their episodes out."
        yield on_rows("outliers", scan.rows[wild], message, remedy, field=path)
