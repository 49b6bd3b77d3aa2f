"""A dataset's report: all findings, and the notes on what the reader did."""

import dataclasses
from collections.abc import Iterator
from functools import partial

import numpy as np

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
        *(about_values(catalog, index, scan, numbers) if scan else ()),
    ]
    drafts = [finding for finding in drafts if finding.count]
    # A remedy that moves the ends of episodes changes their numbers, so no list of them is offered beside it.
    renumbers = any(each.suspicious and each.options.keys() - {"omit", "episodes"} for each in drafts)
    found = []
    for finding in drafts:
        if renumbers and "episodes" in finding.options:
            finding = dataclasses.replace(finding, options={})
        if finding.row is not None:
            # A row that is no step goes with the episode before it.
            position = max(int(index.first_rows.searchsorted(finding.row, "right")) - 1, 0)
            part = catalog.part_of(finding.row)
            label, row = catalog.table_set.parts[part], finding.row - int(catalog.starts[part])
            finding = dataclasses.replace(finding, part=label, row=row, episode=int(numbers[position]))
        found.append(finding)
    return sorted(found, key=lambda finding: not finding.suspicious)


def _about_reading(catalog: Catalog, index: StepIndex) -> Iterator[Finding]:
    noted = partial(on_rows, suspicious=False)
    reasons = {
        "no_next_obs": "Last rows dropped, with their rewards, for want of a next observation",
        "flag_runs": "Rows dropped by flag_runs='first'",
        "nonfinite": "Rows dropped by nonfinite='drop'",
    }
    remedies = {"no_next_obs": "For imitation, which needs none, read with last_row='keep'."}
    for reason, rows in index.dropped.items():
        yield noted(f"dropped_{reason}", rows, reasons[reason], remedies.get(reason, ""))
    can_drop = catalog.options.last_row is None
    remedy = (
        "They suit imitation. A critic must not bootstrap from them, so for RL read with last_row='drop'."
    )
    remedy = remedy if can_drop else ""
    for doubt in (doubt for doubt in index.doubts if doubt.choices):
        remedy = f"They suit imitation, but a critic's read is refused. {doubt.text}"
        can_drop = "drop" in doubt.choices
    message = "Last rows kept with no next observation, as truncations whose next_obs repeats obs"
    options = {"last_row": "drop"} if can_drop else {}
    yield noted("kept_last_rows", index.kept_last, message, remedy, options=options)
    yield noted("unflagged_end", index.unflagged, "Episodes that stop with no flag, read as truncated")
    message = "Steps with no flag that the observations show a reset after, read as truncated"
    yield noted("ended_at_resets", index.resets, message)

    # The formats that take `keys=` refuse an array that may hold rewards, unless the caller has said that none does.
    is_settled = catalog.has_rewards or "reward" in (catalog.options.keys or {})
    likely = [] if is_settled else hinted("reward", flatten(catalog.spec.extras, "extras"))
    rows = np.flatnonzero(catalog.flags.lacks_reward & ~catalog.flags.left_out)
    remedy = "Compute rewards in a transform, or relabel with Hindsight."
    found = noted("missing_rewards", rows, "Rows with no stored reward, read as 0", remedy, field="reward")
    message = f"{found.message} They may be in {listing(likely)}."
    yield dataclasses.replace(found, suspicious=True, message=message) if likely else found
    for path, why in catalog.skipped.items():
        message = f"{path.removeprefix('extras/')!r} is not among the extras: {why}."
        yield Finding(kind="skipped_field", suspicious=False, count=1, field=path, message=message)
