"""Findings about values: those that are not finite, and those that never change."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from replaybank.datasets.audit.scan import TASK_PATHS, Scan
from replaybank.datasets.episodes.catalog import Catalog
from replaybank.datasets.episodes.index import StepIndex
from replaybank.datasets.findings import Finding, on_rows
from replaybank.datasets.trees import flatten


def about_values(catalog: Catalog, index: StepIndex, scan: Scan) -> Iterator[Finding]:
    """NaNs, infinite values, and constant fields and elements."""
    # Dropping steps is no remedy for a field that is an extra, or that is not finite most of the time.
    spoiled = {
        path.removeprefix("next_")
        for path, rows in scan.nonfinite.items()
        if path.startswith("extras") or _is_most(len(rows), index)
    }
    constant = {path for path, elements in scan.constant.items() if elements.all()}
    omittable = {path for path in spoiled | constant if _can_omit(catalog, path, spoiled | constant)}
    yield from _nonfinite(catalog, index, scan, spoiled, omittable)
    if index.lengths.sum() > 1:
        yield from _constant(catalog, index, scan, omittable)


def _is_most(count: int, index: StepIndex) -> bool:
    """Whether `count` is all of the steps, or over half. One bad observation alone spoils two."""
    steps = int(index.lengths.sum())
    return count == steps or count > max(steps // 2, 2)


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


def _constant(catalog: Catalog, index: StepIndex, scan: Scan, omittable: set[str]) -> Iterator[Finding]:
    specs = flatten(catalog.spec)
    for path, constant in scan.constant.items():
        count, group = int(constant.sum()), path.split("/")[0]
        options: dict[str, Any] = {}
        # A dataset of one task, or of one episode, has one index for it.
        if path in (*TASK_PATHS, "extras/episode_index") or (path == "reward" and catalog.rewardless):
            continue
        if constant.all():
            message = f"{path!r} has the same value in every step."
            remedy = "Check how the data was recorded, or replace the field in a transform."
            if path in omittable:
                remedy, options = f"Read with omit=[{path!r}] to leave it out.", _omitting(catalog, {path})
        elif group in ("obs", "action") and len(specs[path].shape) == 1 and specs[path].dtype.kind == "f":
            elements = ", ".join(map(str, np.flatnonzero(constant)[:10])) + (", ..." if count > 10 else "")
            message = f"Elements of {path!r} that never change: {count} of {len(constant)} ({elements})."
            remedy = "Their standard deviation is 0: add an epsilon to it before normalising."
        else:
            continue
        yield Finding(
            kind="constant_field",
            suspicious=group != "extras",
            count=count,
            row=int(index.keep.argmax()),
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
    group, *keys = path.split("/")
    node = getattr(catalog.spec, group)
    if group == "extras":
        # It is an error to omit what `extras` asks for by name.
        if not isinstance(catalog.options.extras, bool):
            return False
        if isinstance(node, dict) and "/".join(keys) in node:
            return True
    elif flatten(node, group).keys() <= useless:
        return False
    for key in keys:
        if not isinstance(node, dict) or key not in node:
            return False
        node = node[key]
    return bool(keys)
