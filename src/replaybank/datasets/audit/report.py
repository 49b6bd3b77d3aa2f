"""What a dataset's report says."""

import dataclasses
from collections.abc import Iterator
from typing import Any

import numpy as np

from replaybank.datasets.audit.scan import Scan
from replaybank.datasets.episodes.catalog import Catalog
from replaybank.datasets.episodes.index import StepIndex, following, preceding
from replaybank.datasets.findings import Finding
from replaybank.datasets.trees import flatten


def findings(catalog: Catalog, index: StepIndex, scan: Scan | None) -> list[Finding]:
    """Everything worth reporting, the suspicious first. Without a survey, only what the flags show."""
    drafts = [*_about_flags(catalog, index), *_about_reading(catalog, index)]
    if scan is not None:
        drafts += [*_about_resets(index, scan), *_about_values(catalog, index, scan)]
    found = []
    for finding in drafts:
        if finding.count:
            part, row = ("", None) if finding.row is None else catalog.locate(finding.row)
            found.append(dataclasses.replace(finding, part=part, row=row))
    return sorted(found, key=lambda finding: not finding.suspicious)


def _on_rows(kind: str, rows: np.ndarray, message: str, remedy: str = "", **more: Any) -> Finding:
    """A finding whose message ends in a count of rows. Its example is a row of the whole source."""
    example = int(rows[0]) if len(rows) else None
    text = f"{message}: {len(rows):,}."
    return Finding(kind=kind, count=len(rows), row=example, message=text, remedy=remedy, **more)


def _runs(index: StepIndex, catalog: Catalog) -> np.ndarray:
    """`bool[rows]`: a termination that directly follows another."""
    return index.terminated & preceding(index.terminated & ~index.truncated & ~catalog.flags.end)


def _about_flags(catalog: Catalog, index: StepIndex) -> Iterator[Finding]:
    ends = np.flatnonzero(index.closed | catalog.flags.final_only)
    lengths = np.diff(ends, prepend=-1)[index.closed[ends]]
    ends = ends[index.closed[ends]]
    limit = int(lengths.max())
    longest = ends[(lengths == limit) & ~(index.unflagged[ends] & (ends == ends[-1]))]
    # Lengths pile up at a limit. A file that also truncates at that length records its limits properly.
    piled = len(longest) > 2 * np.count_nonzero(lengths == limit - 1)
    enough = len(longest) >= 3 or len(longest) == np.count_nonzero(index.terminated) == 2
    if limit > 1 and piled and enough and index.terminated[longest].all():
        yield _on_rows(
            "time_limit_terminals",
            longest,
            f"Episodes that terminate on step {limit}, which none outlasts, as if by a time limit",
            f"Read with time_limit={limit} to bootstrap through them.",
            options={"time_limit": limit},
        )
    yield _on_rows(
        "flag_runs",
        np.flatnonzero(_runs(index, catalog)),
        "Terminations that directly follow another, each making an episode of one step",
        "Read with flag_runs='last' to count only a run's last flag, with flag_runs='first' to drop the "
        "rows after its first, or with terminals='ignore' if the flags only mark success.",
        options={"flag_runs": "last"},
    )
    yield _on_rows(
        "inner_flags",
        np.flatnonzero(catalog.flags.inner),
        "Flags inside an episode, which were ignored as the format marks its ends in another way",
        "Read with inner_flags='split' to end an episode at each.",
        options={"inner_flags": "split"},
    )


def _about_reading(catalog: Catalog, index: StepIndex) -> Iterator[Finding]:
    reasons = {
        "no_next_obs": "Last rows dropped for want of a next observation",
        "flag_runs": "Rows dropped by flag_runs='first'",
        "nonfinite": "Rows dropped by nonfinite='drop'",
    }
    for reason, rows in index.dropped.items():
        yield _on_rows(f"dropped_{reason}", rows, reasons[reason], suspicious=False)
    yield _on_rows(
        "unflagged_end",
        np.flatnonzero(index.unflagged),
        "Episodes that stop with no flag, read as truncated",
        suspicious=False,
    )
    if catalog.rewardless:
        count = int(np.diff(catalog.starts)[catalog.rewardless].sum())
        yield Finding(
            kind="missing_rewards",
            suspicious=False,
            count=count,
            row=int(catalog.starts[catalog.rewardless[0]]),
            field="reward",
            message=f"Rows with no stored reward, read as 0: {count:,}.",
            remedy="Compute rewards in a transform, or relabel with Hindsight.",
        )
    for key, why in catalog.skipped.items():
        message = f"{key!r} is not among the extras: {why}."
        yield Finding(kind="skipped_field", suspicious=False, count=1, field=f"extras/{key}", message=message)


def _about_resets(index: StepIndex, scan: Scan) -> Iterator[Finding]:
    remedy, options = "Read with resets='truncate' to end an episode there.", {"resets": "truncate"}
    message = "Steps with no flag whose next observation is not the following step's observation"
    yield _on_rows("unflagged_resets", scan.breaks, message, remedy, options=options)
    message = "Steps with no flag whose observation jumps as at a reset"
    remedy = "Read with time_limit= if the env's limit is known, else with resets='truncate'."
    yield _on_rows("unflagged_resets", scan.jumps, message, remedy, options=dict(options))
    # In a run of flags the same rows are reported already.
    rows = scan.continued
    yield _on_rows(
        "flags_without_reset",
        rows[(index.terminated & ~following(index.terminated) & ~preceding(index.terminated))[rows]],
        "Terminations after which the observation goes on unchanged, as if no reset had come",
        "Read with terminals='truncate' to bootstrap through them, or terminals='ignore' to join them up.",
        options={"terminals": "truncate"},
    )


def _about_values(catalog: Catalog, index: StepIndex, scan: Scan) -> Iterator[Finding]:
    for path, rows in scan.nonfinite.items():
        # A bad observation shows in two steps. Report it under next_obs only where it is a final one.
        if path.startswith("next_obs"):
            as_obs = scan.nonfinite.get(path.removeprefix("next_"), rows[:0])
            rows = np.setdiff1d(rows, np.union1d(as_obs - 1, as_obs))
        message = f"Steps with NaN or infinite values in {path!r}"
        remedy = "Read with nonfinite='drop' to leave those steps out, or mend them in a transform."
        yield _on_rows("nonfinite", rows, message, remedy, options={"nonfinite": "drop"}, field=path)
    fields = flatten(catalog.spec)
    row = int(index.keep.argmax())
    for path, constant in scan.constant.items():
        count, group = int(constant.sum()), path.split("/")[0]
        options: dict[str, Any] = {}
        if index.lengths.sum() < 2 or (path == "reward" and catalog.rewardless):
            continue
        if constant.all():
            message = f"{path!r} has the same value in every step."
            remedy = "Check how the data was recorded, or replace the field in a transform."
            if _can_omit(catalog, path):
                remedy, options = f"Read with omit=[{path!r}] to leave it out.", {"omit": [path]}
        elif group in ("obs", "action") and len(fields[path].shape) == 1 and fields[path].dtype.kind == "f":
            elements = ", ".join(map(str, np.flatnonzero(constant)[:10])) + (", ..." if count > 10 else "")
            message = f"Elements of {path!r} that never change: {count} of {len(constant)} ({elements})."
            remedy = "Their standard deviation is 0: add an epsilon to it before normalising."
        else:
            continue
        yield Finding(
            kind="constant_field",
            suspicious=group != "extras",
            count=count,
            row=row,
            field=path,
            message=message,
            remedy=remedy,
            options=options,
        )


def _can_omit(catalog: Catalog, path: str) -> bool:
    """Whether the field lies under dicts only, and has a sibling if it is no extra."""
    group, *keys = path.split("/")
    node = getattr(catalog.spec, group)
    if group == "extras" and isinstance(node, dict) and "/".join(keys) in node:
        return True
    if group != "extras" and len(flatten(node)) < 2:
        return False
    for key in keys:
        if not isinstance(node, dict) or key not in node:
            return False
        node = node[key]
    return bool(keys)
