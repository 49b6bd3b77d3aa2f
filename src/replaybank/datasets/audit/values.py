"""Findings about values: those that are not finite, constant, blank or wild, gaps in time, and lost tasks."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from replaybank.core.leaves import kind_of
from replaybank.datasets.audit.scan import Scan, is_clock
from replaybank.datasets.episodes.catalog import TASK_PATHS, Catalog, pruned
from replaybank.datasets.episodes.index import StepIndex
from replaybank.datasets.errors import listing
from replaybank.datasets.findings import Finding, on_rows
from replaybank.datasets.trees import leaves_of

_GAP = 2.5
"""A step that lasts this many times the usual is a gap. A camera's jitter, or one late frame, is none."""

_WILD_ACTION, _WILD = 200, 2000
"""An outlier is this many times the other values. Contact forces and rewards have larger peaks than actions."""


def about_values(catalog: Catalog, index: StepIndex, scan: Scan, numbers: np.ndarray) -> Iterator[Finding]:
    """`numbers` has the source's own number of each episode."""
    # Dropping steps is no remedy for a field that is an extra, or that is not finite most of the time.
    spoiled = {
        path.removeprefix("next_")
        for path, rows in scan.nonfinite.items()
        if path.startswith("extras") or _is_most(len(rows), index)
    }
    constant = {path for path, elements in scan.constant.items() if elements.all()}
    omittable = {path for path in spoiled | constant if _can_omit(catalog, path, spoiled | constant)}
    yield from _nonfinite(catalog, index, scan, spoiled, omittable)
    if index.num_steps > 1:
        yield from _constant(catalog, scan, omittable)
    episode = np.repeat(np.arange(len(numbers)), index.lengths)
    for path in filter(is_clock, scan.columns):
        yield from _about_clock(scan, path, episode, catalog.table_set.fps)
    yield from _zero_episodes(index, scan, episode, numbers)
    if catalog.table_set.tasks or catalog.table_set.format == "lerobot":
        for path in TASK_PATHS & scan.columns.keys():
            yield _unknown_tasks(scan, path, list(catalog.table_set.tasks))
    for path in scan.sizes:
        if kind_of(catalog.fields[path].dtype) in "fc":
            yield from _outliers(scan, path, episode)


def _is_most(count: int, index: StepIndex) -> bool:
    """Whether `count` is all of the steps, or over half. One bad observation alone spoils two."""
    return count == index.num_steps or count > max(index.num_steps // 2, 2)


def _nonfinite(
    catalog: Catalog, index: StepIndex, scan: Scan, spoiled: set[str], omittable: set[str]
) -> Iterator[Finding]:
    # nonfinite='drop' looks at every field, so the spoiled ones have to be left out along with it.
    left_out = spoiled & omittable
    lost = [rows for path, rows in scan.nonfinite.items() if path.removeprefix("next_") not in left_out]
    can_drop = not _is_most(len(np.unique(np.concatenate([scan.nonfinite_rows[:0], *lost]))), index)
    for path, rows in scan.nonfinite.items():
        field = path.removeprefix("next_")
        # A bad observation shows in two steps. Report it under next_obs only where it is a final one.
        if field != path:
            as_obs = scan.nonfinite.get(field, rows[:0])
            rows = np.setdiff1d(rows, np.union1d(as_obs - 1, as_obs))
        options: dict[str, Any] = {}
        if field in left_out:
            remedy, options = f"Read with omit=[{field!r}] to leave it out.", _omitting(catalog, {field})
        elif field != path and index.terminated[rows].all():
            remedy = "These steps terminated, and are worth keeping. Replace the values in a transform."
        elif can_drop:
            options = {"nonfinite": "drop"} | _omitting(catalog, left_out)
            omit = "".join(f" and omit=[{name!r}]" for name in sorted(left_out))
            remedy = (
                f"Read with nonfinite='drop'{omit} to leave those steps out, or mend them in a transform."
            )
        else:
            remedy = "Too few steps would be left without them. Replace the values in a transform."
        message = f"Steps with NaN or infinite values in {path!r}"
        yield on_rows("nonfinite", rows, message, remedy, options=options, field=path)


def _constant(catalog: Catalog, scan: Scan, omittable: set[str]) -> Iterator[Finding]:
    for path, constant in scan.constant.items():
        count, group, field = int(constant.sum()), path.split("/")[0], catalog.fields[path]
        options: dict[str, Any] = {}
        # A dataset of one task, or of one episode, has one index for it. Missing rewards have their own finding.
        is_index = path in (*TASK_PATHS, "extras/episode_index")
        if is_index or (path == "reward" and catalog.flags.lacks_reward.any()):
            continue
        if constant.all():
            message = f"{path!r} has the same value in every step."
            remedy = "Check how the data was recorded, or replace the field in a transform."
            if path in omittable:
                remedy, options = f"Read with omit=[{path!r}] to leave it out.", _omitting(catalog, {path})
        elif group in ("obs", "action") and len(field.shape) == 1 and field.dtype.kind == "f":
            elements = ", ".join(map(str, np.flatnonzero(constant)[:10])) + (", ..." if count > 10 else "")
            message = f"Elements of {path!r} that never change: {count} of {len(constant)} ({elements})."
            remedy = "Their standard deviation is 0: add an epsilon to it before normalising."
        else:
            continue
        yield Finding(
            kind="constant_field",
            suspicious=group != "extras",
            count=count,
            row=int(scan.rows[0]),
            field=path,
            message=message,
            remedy=remedy,
            options=options,
        )


def _omitting(catalog: Catalog, paths: set[str]) -> dict[str, Any]:
    """The option that leaves out `paths`. It repeats the present `omit`, to work on the source too."""
    return {"omit": [*catalog.options.omit, *sorted(paths)]} if paths else {}


def _can_omit(catalog: Catalog, path: str, useless: set[str]) -> bool:
    """Whether `omit` can name the field, and something is left of `obs` or `action` without all `useless`."""
    # A remedy must work on the source and on the dataset, which call a renamed field differently.
    if catalog.options.rename and catalog.in_source(names := (*catalog.options.omit, path)) != names:
        return False
    group = path.split("/")[0]
    if group == "extras":  # It is an error to omit what `extras` asks for by name.
        return isinstance(catalog.options.extras, bool)
    left = leaves_of(pruned(getattr(catalog.paths, group), catalog.fields.keys() - {path}))
    return path not in left and not useless.issuperset(left)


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
    blank, lengths = {}, index.lengths
    for path, sizes in scan.sizes.items():
        zeros = np.bincount(episode[sizes == 0], minlength=len(numbers))
        whole = zeros == lengths
        if path == "reward" or whole.all():
            continue
        # A field that is often 0 in the other episodes, such as a gripper or a discrete action, can also stay
        # 0 by chance. The share counts one more 0 and one other value, as a small dataset proves little.
        share = (zeros[~whole].sum() + 1) / (lengths[~whole].sum() + 2)
        unlikely = whole & (lengths > 1) & (share**lengths * len(numbers) < 0.01)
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
        count=int(lengths[found].sum()),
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
