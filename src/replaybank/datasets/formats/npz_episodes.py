"""DreamerV2, DrQ-v2, ExORL and V-D4RL: each row holds the action and reward that led to its observation."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from replaybank.datasets.files.arrays import LazyArray, read_flags, read_scalars
from replaybank.datasets.formats import dreamer_v3
from replaybank.datasets.formats.source import Source
from replaybank.datasets.formats.table import (
    StoredFlags,
    Table,
    TableSet,
    count_rows,
    other_arrays,
    require,
    unequal,
)
from replaybank.datasets.options import Options
from replaybank.datasets.trees import following, tree_map

OPTIONS = ("obs_key",)
_BOOKKEEPING = ("action", "reward", "discount", "is_first", "is_last", "is_terminal", "step_type")
_NEVER_OBSERVED = ("logprob", "physics", "id", "stepid")


def recognises(source: Source, options: Options) -> bool:
    """RLDS has these names too, but no dummy first row. Naming the action in `keys=` says that rows are steps."""
    names = set(source.members)
    marks = names & {"discount", "is_first", "is_terminal", "step_type"}
    return "action" in names and bool(marks) and "action" not in (options.keys or {})


def tables(source: Source, options: Options) -> TableSet:
    """A table for each file. DreamerV3's chunks have the same keys, but another alignment."""
    if dreamer_v3.is_chunk(source.members):
        return dreamer_v3.tables(source, options)
    return source.tables("npz", lambda members: table(members, options.obs_key))


def table(members: Mapping[str, Any], obs_key: str | None) -> Table:
    """The table of one episode's file, or of several episodes joined with their dummy rows."""
    require(members, "npz", "action", *([obs_key] if obs_key else []))
    if dreamer_v3.is_chunk(members):
        raise ValueError("is a chunk of DreamerV3, among files of episodes. Keep them in separate folders.")
    total = count_rows(members["action"], "actions")
    if "reward" in members and count_rows(members["reward"], "rewards") != total:
        raise unequal(members["reward"], members["action"])
    if obs_key or ("observation" in members and "is_first" not in members):
        observed = [obs_key or "observation"]
        obs = members[observed[0]]
    else:
        observed = [key for key in members if _is_observed(key, members[key])]
        obs = {key: members[key] for key in observed}

    def shifted(tree: Any) -> Any:
        return tree_map(lambda array: array.part(1, total) if array.rows == total else array, tree)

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
        if "is_terminal" in members:
            terminated = read_flags(members["is_terminal"], total)
        elif "discount" in members:
            terminated = read_scalars(members["discount"], total) == 0
        else:
            terminated = np.zeros(total, bool)
        return StoredFlags(terminated[1:], (end & ~terminated)[1:], end[1:], final_only=end[:-1])

    extras = shifted(other_arrays(members, *_BOOKKEEPING, *observed))
    action, reward = shifted(members["action"]), shifted(members.get("reward"))
    return Table(obs, action, reward, read_stored_flags, extras=extras, may_hold_final=True)


def _is_observed(key: str, member: Any) -> bool:
    if key in _BOOKKEEPING or key in _NEVER_OBSERVED or key.startswith("log_") or key == "log":
        return False
    return not isinstance(member, LazyArray) or (member.numeric and member.rows >= 0)
