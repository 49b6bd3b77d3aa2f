"""One entry of a dataset's report."""

import dataclasses
from dataclasses import dataclass
from typing import Any

import numpy as np


@dataclass(frozen=True, kw_only=True)
class Finding:
    """One thing that was dropped from a dataset or looks wrong. `dataclasses.asdict` gives plain JSON.

    The headers and flags show these suspicious kinds:

    - `wrong_total`: Minari's, robomimic's or LeRobot's metadata counts other steps or episodes than the files hold.
      Everything in the files is read.
    - `unlisted_episodes`: LeRobot's `meta` does not list some episodes or files, so they are not read. It is
      suspicious only if `info.json` counts more.
    - `repeated_frames`: A diffusion_policy video ends before its episode, and its last frame repeats.
    - `missing_rewards`: No rewards are stored. It is suspicious only if an extra's name suggests that it holds them.
    - `time_limit_terminals`: Terminations pile up at the greatest episode length.
    - `flag_runs`: Terminations lie on consecutive rows with no reset between, as in antmaze and OGBench's `masks`.
    - `inner_flags`: A flag lies inside an episode whose end the format marks in another way.

    These need a pass over all the data:

    - `flags_without_reset`: The observation goes on after a termination, as in maze2d.
    - `unflagged_resets`: The observation jumps at some steps that have no flag.
    - `unordered_rows`: It jumps at most steps, as in shuffled transitions. Only stored next observations show this.
    - `nonfinite`, `constant_field`: Values are NaN or infinite, or never change.
    - `zero_episodes`: An observation or the action is 0 throughout an episode, and seldom in the others.
    - `outliers`: A few actions are over 200 times as large as the rest, or a few observations or rewards 2,000 times.
    - `timestamp_gaps`: In an episode, a field named `timestamp` goes back, or advances over 2.5 times its usual step.
    - `wrong_fps`: The usual step of `timestamp` does not fit the frame rate in the metadata.
    - `unknown_tasks`: A `task_index` has no text in `tasks`.

    These only tell what the reader did: `dropped_no_next_obs`, `dropped_no_obs`, `dropped_flag_runs`,
    `dropped_nonfinite`, `kept_last_rows`, `keys`, `channels`, `missing_episodes`, `missing_chunks`, `unflagged_end`,
    `ended_at_resets` and `skipped_field`.

    Attributes:
        kind: A stable name, such as `"time_limit_terminals"`.
        suspicious: True if it may hurt learning; False if it only tells what the reader did.
        count: How many rows it concerns, or elements for a constant field.
        message: What was found.
        remedy: What to do about it, if anything.
        options: The options of `read` that carry the remedy out, if any do.
        row: An example row, counted within `part`.
        part: The episode's group, folder or file that holds `row`, or "" in a flat file.
        episode: The source's own number of the episode that holds `row`, as `episodes=` takes it on a path.
        field: The path of the field concerned.
    """

    kind: str
    suspicious: bool = True
    count: int
    message: str
    remedy: str = ""
    options: dict[str, Any] = dataclasses.field(default_factory=dict)
    row: int | None = None
    part: str = ""
    episode: int | None = None
    field: str | None = None

    def __str__(self) -> str:
        sentences = self.message, example_of(self.row, self.part, self.episode), self.remedy
        return " ".join(filter(None, sentences))


def example_of(row: int | None, part: str, episode: int | None) -> str:
    """The sentence that says where a finding's example is, or "" if it has none."""
    place = f" of {part!r}" if part else "" if episode is None else f", in episode {episode}"
    return "" if row is None else f"Example: row {row}{place}."


def note(kind: str, message: str, remedy: str = "", count: int = 1, **options: Any) -> Finding:
    """A finding that only tells what the reader did. `options` are those that carry its remedy out."""
    return Finding(kind=kind, suspicious=False, count=count, message=message, remedy=remedy, options=options)


def on_rows(kind: str, rows: np.ndarray, message: str, remedy: str = "", **more: Any) -> Finding:
    """A finding whose message ends in a count of rows. Its example is a row of the whole source."""
    example = int(rows[0]) if len(rows) else None
    text = f"{message}: {len(rows):,}."
    return Finding(kind=kind, count=len(rows), row=example, message=text, remedy=remedy, **more)
