"""LIBERO: robomimic's layout, but a row's observation is the one that its action led to."""

import json
import re
from contextlib import suppress

import numpy as np

from replaybank.datasets.files.arrays import in_memory, trimmed
from replaybank.datasets.files.hdf5 import Group
from replaybank.datasets.findings import note
from replaybank.datasets.formats import robomimic
from replaybank.datasets.formats.source import Source
from replaybank.datasets.formats.table import StoredFlags, Table, TableSet, count_rows, unequal
from replaybank.datasets.trees import flatten


def recognises(source: Source) -> bool:
    """The group `data` has attributes that only LIBERO writes."""
    root = source.members
    if not isinstance(root, Group) or not robomimic.recognises(source):
        return False
    return {"bddl_file_name", "problem_info"} <= root.group("data").attributes().keys()


def tables(source: Source) -> TableSet:
    """A table for each demonstration. The file's instruction is the text of its one task."""
    root, obs_key, tasks = source.members, source.options.obs_key, {}
    if not isinstance(root, Group) or not root.names_in("data"):
        raise source.mismatch("an HDF5 file with demonstrations in 'data'")
    with suppress(KeyError, TypeError, ValueError):  # Files that others wrote may hold anything here.
        problem = json.loads(root.group("data").attributes()["problem_info"])
        tasks[0] = "".join(problem["language_instruction"])

    def make(demo: Group) -> Table:
        table = robomimic.table(demo, obs_key)
        rows = count_rows(table.action, "actions")
        if tasks:
            table.extras["task_index"] = in_memory("task_index", np.zeros(rows, np.int64))
        # `states` is from before each action. So are observations that robomimic has extracted with `next_obs`.
        return table if obs_key == "states" or table.next_obs or not rows else _shifted(table, rows)

    table_set = robomimic.demonstrations(source, make)
    table_set.tasks = tasks
    if obs_key != "states":
        message = (
            "Each demonstration's first action is no step, since the observation before it was not recorded."
        )
        remedy = "To keep the stored pairing, as LIBERO's own loader does, read with format='robomimic'."
        table_set.notes.append(note("dropped_no_obs", message, remedy, len(table_set.parts)))
    return table_set


def _shifted(table: Table, rows: int) -> Table:
    """Step t is observation t, the action and the reward of row t+1, and observation t+1."""
    for array in flatten((table.obs, table.reward)).values():
        if array.rows != rows:
            raise unequal(array, table.action)

    def read_stored_flags(steps: int) -> StoredFlags:
        return StoredFlags.of_episodes(table.read_stored_flags(rows).terminated[1:])

    # `robot_states` is made from the row's observation. `states` and any other extras go with the action.
    observed = {path: each for path, each in table.extras.items() if re.match("robot_states$|obs/", path)}
    action, reward, extras = trimmed((table.action, table.reward, table.extras), rows, 1, rows)
    extras |= trimmed(observed, rows, 0, rows - 1)
    return Table(table.obs, action, reward, read_stored_flags, extras=extras, may_hold_final=True)
