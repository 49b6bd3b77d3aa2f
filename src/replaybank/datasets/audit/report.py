"""A dataset's report: all findings, and the notes on what the reader did."""

import dataclasses
from collections.abc import Iterator

import numpy as np

from replaybank.datasets.audit.anomalies import about_anomalies
from replaybank.datasets.audit.episode_ends import about_episode_ends
from replaybank.datasets.audit.scan import Scan
from replaybank.datasets.audit.values import about_values
from replaybank.datasets.episodes.catalog import Catalog
from replaybank.datasets.episodes.index import StepIndex
from replaybank.datasets.errors import listing
from replaybank.datasets.findings import Finding, on_rows
from replaybank.datasets.formats.spellings import hinted
from replaybank.datasets.trees import flatten


def findings(catalog: Catalog, index: StepIndex, scan: Scan | None, numbers: np.ndarray) -> list[Finding]:
    """Everything worth reporting, the suspicious first. Without a scan, only what the flags show.

    `numbers` has the source's own number of each episode.
    """
    drafts = [
        *catalog.table_set.notes,
        *about_episode_ends(catalog, index, scan),
        *_about_reading(catalog, index),
        *(about_values(catalog, index, scan) if scan else ()),
        *(about_anomalies(catalog, index, scan, numbers) if scan else ()),
    ]
    drafts = [finding for finding in drafts if finding.count]
    # A remedy that moves the ends of episodes changes their numbers, so no list of them is offered beside it.
    renumbers = any(each.suspicious and each.options.keys() - {"omit", "episodes"} for each in drafts)
    first_rows = index.last_rows + 1 - index.lengths
    found = []
    for finding in drafts:
        if renumbers and "episodes" in finding.options:
            finding = dataclasses.replace(finding, options={})
        if finding.row is not None:
            # A row that is no step goes with the episode before it.
            position = max(int(np.searchsorted(first_rows, finding.row, "right")) - 1, 0)
            part, row = catalog.locate(finding.row)
            finding = dataclasses.replace(finding, part=part, row=row, episode=int(numbers[position]))
        found.append(finding)
    return sorted(found, key=lambda finding: not finding.suspicious)


def _about_reading(catalog: Catalog, index: StepIndex) -> Iterator[Finding]:
    reasons = {
        "no_next_obs": "Last rows dropped, with their rewards, for want of a next observation",
        "flag_runs": "Rows dropped by flag_runs='first'",
        "nonfinite": "Rows dropped by nonfinite='drop'",
    }
    remedies = {"no_next_obs": "For imitation, which needs none, read with last_row='keep'."}
    for reason, rows in index.dropped.items():
        yield on_rows(f"dropped_{reason}", rows, reasons[reason], remedies.get(reason, ""), suspicious=False)
    remedy, can_drop = "", catalog.options.last_row is None
    if can_drop:
        remedy = (
            "They suit imitation. A critic must not bootstrap from them, so for RL read with last_row='drop'."
        )
    for doubt in (doubt for doubt in index.doubts if doubt.about == "last_row"):
        remedy, can_drop = (
            f"They suit imitation, but a critic's read is refused. {doubt.text}",
            "drop" in doubt.choices,
        )
    yield on_rows(
        "kept_last_rows",
        index.kept_last,
        "Last rows kept with no next observation, as truncations whose next_obs repeats obs",
        remedy,
        options={"last_row": "drop"} if can_drop else {},
        suspicious=False,
    )
    yield on_rows(
        "unflagged_end",
        index.unflagged,
        "Episodes that stop with no flag, read as truncated",
        suspicious=False,
    )
    yield on_rows(
        "ended_at_resets",
        index.resets,
        "Steps with no flag that the observations show a reset after, read as truncated",
        suspicious=False,
    )
    if catalog.rewardless:
        sizes = np.diff(catalog.starts)
        rows = np.repeat(np.isin(np.arange(len(sizes)), catalog.rewardless), sizes)
        rows = rows if catalog.chosen is None else rows & catalog.chosen
        count = int(rows.sum())
        # The formats that take `keys=` refuse such an array, unless the caller has said that it is no reward.
        paths = () if "reward" in (catalog.options.keys or {}) else flatten(catalog.spec.extras, "extras")
        likely = hinted("reward", paths) if len(catalog.rewardless) == np.count_nonzero(sizes) else []
        yield Finding(
            kind="missing_rewards",
            suspicious=bool(likely),
            count=count,
            row=int(rows.argmax()),
            field="reward",
            message=f"Rows with no stored reward, read as 0: {count:,}."
            + f" They may be in {listing(likely)}." * bool(likely),
            remedy="Compute rewards in a transform, or relabel with Hindsight.",
        )
    for key, why in catalog.skipped.items():
        message = f"{key!r} is not among the extras: {why}."
        yield Finding(kind="skipped_field", suspicious=False, count=1, field=f"extras/{key}", message=message)
