"""DreamerV2, DrQ-v2, ExORL and V-D4RL: each row holds the action and reward that led to its observation."""

import itertools
import re
from contextlib import suppress

import numpy as np

from replaybank.datasets.errors import DamagedFile
from replaybank.datasets.files.arrays import read_flags, read_scalars, trimmed
from replaybank.datasets.files.opening import DataFile, Members
from replaybank.datasets.formats import dreamer_v3, flat, spellings
from replaybank.datasets.formats.source import Source, other_arrays, require
from replaybank.datasets.formats.table import StoredFlags, Table, TableSet, count_rows
from replaybank.datasets.trees import flatten, following

_BOOKKEEPING = ("action", "reward", "discount", "is_first", "is_last", "is_terminal", "step_type")
_SAMPLES = 8
_NEVER_OBSERVED = ("logprob", "physics", "id", "stepid")


def recognises(source: Source) -> bool:
    """RLDS has these names too, but no dummy first row. Naming the action in `keys=` says that rows are steps."""
    names = set(source.members)
    marks = names & {"discount", "is_first", "is_terminal", "step_type"}
    return "action" in names and bool(marks) and "action" not in (source.options.keys or {})


def tables(source: Source) -> TableSet:
    """A table for each file. DreamerV3's chunks have the same keys, but another alignment."""
    if dreamer_v3.is_chunk(source.members):
        return dreamer_v3.tables(source)
    with flat.proposing_keys(source):
        for file in () if source.options.format else source.files[:_SAMPLES]:
            with suppress(DamagedFile), file.open() as members:  # The catalog reports the damage.
                _check_dummy_rows(members)
    source.files = _with_absent(source.files)
    return source.tables(lambda members: table(members, source.options.obs_key))


def _with_absent(files: list[DataFile]) -> list[DataFile]:
    """DrQ-v2 and ExORL count their episodes in `<prefix>_<index>_<length>.npz`. Fill the gaps in that count."""
    matches = [re.fullmatch(r".*_([0-9]{1,9})_[0-9]+\.npz", file.name) for file in files]
    numbers = [int(match[1]) for match in matches if match]
    # No file is lost if the count restarts, as with several runs, or if most are absent, as in a chosen subset.
    rising = len(numbers) == len(files) > 1 and all(a < b for a, b in itertools.pairwise(numbers))
    if not rising or numbers[-1] - numbers[0] >= 2 * len(files) or files[0].path is None:
        return files
    held, folder = dict(zip(numbers, files, strict=True)), files[0].path.parent
    absent = {number: f"*_{number}_*.npz" for number in range(numbers[0], numbers[-1] + 1)}
    return [held.get(number) or DataFile(folder / name, name) for number, name in absent.items()]


def _check_dummy_rows(members: Members) -> None:
    """Refuse episodes that begin with a real action, as RLDS's do: each action would be read a row off."""
    for action in flatten(members.get("action")).values():
        rows = count_rows(action, "actions")
        first = read_flags(members["is_first"], rows) if "is_first" in members else np.arange(rows) == 0
        for row in np.flatnonzero(first)[:_SAMPLES].tolist():
            if np.nan_to_num(action.read(row, row + 1)).any():
                raise spellings.Undecided(
                    f"has Dreamer's names, but its episode at row {row:,} begins with no dummy action. If each "
                    "row has the action that led to its observation, read with format='npz'. Otherwise it has "
                    "the action chosen on it:",
                    [{"action": "action"}],
                )


def table(members: Members, obs_key: str | None) -> Table:
    """The table of one episode's file, or of several episodes joined with their dummy rows."""
    require(members, "npz", "action", *([obs_key] if obs_key else []))
    if dreamer_v3.is_chunk(members):
        raise ValueError("is a chunk of DreamerV3, among files of episodes. Keep them in separate folders.")
    rewards = spellings.usual("reward", "reward", members)
    action, reward = members["action"], members.get(rewards)
    total = count_rows((action, reward), "actions and rewards")
    if obs_key or ("observation" in members and "is_first" not in members):
        observed = [obs_key or "observation"]
        obs = members[observed[0]]
    else:
        observed = dreamer_v3.observed(members, rewards, *_BOOKKEEPING, *_NEVER_OBSERVED)
        obs = {key: members[key] for key in observed}

    def read_stored_flags(rows: int) -> StoredFlags:
        first, last = np.zeros(total, bool), np.zeros(total, bool)
        if "step_type" in members:
            kinds = read_scalars(members["step_type"], total)
            if not np.isin(kinds, (0, 1, 2)).all():
                raise ValueError(f"'step_type': expected 0, 1 or 2, got {np.setdiff1d(kinds, (0, 1, 2))[0]}.")
            first, last = kinds == 0, kinds == 2
        if "is_first" in members:
            first = read_flags(members["is_first"], total)
        if "is_last" in members:
            last = read_flags(members["is_last"], total)
        end = last | following(first)
        end[-1] = True
        terminated = read_flags(members.get("is_terminal"), total)
        if "discount" in members and "is_terminal" not in members:
            terminated = read_scalars(members["discount"], total) == 0
        return StoredFlags.from_next_rows(terminated, end)

    extras = other_arrays(members, *_BOOKKEEPING, rewards, *observed)
    action, reward, extras = trimmed((action, reward, extras), total, 1, total)
    return Table(obs, action, reward, read_stored_flags, extras=extras, may_hold_final=True)
