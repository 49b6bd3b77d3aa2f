"""Dreamer, DrQ-v2, ExORL and V-D4RL: each row holds the action and reward that led to its observation."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from replaybank.datasets.columns import Column, read_flags, read_scalars, tree_map
from replaybank.datasets.plan import following
from replaybank.datasets.table import Marks, Table, count_rows, others, require, unequal

_BOOKKEEPING = ("action", "reward", "discount", "is_first", "is_last", "is_terminal", "step_type")
_NEVER_OBSERVED = ("logprob", "physics", "id", "stepid")


def table(members: Mapping[str, Any], obs_key: str | None) -> Table:
    """The table of one episode's file, or of several episodes joined with their dummy rows."""
    require(members, "npz", "action", *([obs_key] if obs_key else []))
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
        return tree_map(lambda column: column.part(1, total) if column.rows == total else column, tree)

    def marks(rows: int) -> Marks:
        first, last = np.zeros(total, bool), np.zeros(total, bool)
        if "step_type" in members:
            kinds = read_scalars(members["step_type"], total)
            if not np.isin(kinds, (0, 1, 2)).all():
                raise ValueError(f"'step_type': expected 0, 1 or 2, got {np.setdiff1d(kinds, (0, 1, 2))[0]}.")
            first, last = kinds == 0, kinds == 2
        if "is_first" in members:
            first = read_flags(members["is_first"], total)
        end = last | following(first)
        end[-1] = True
        if "is_terminal" in members:
            terminated = read_flags(members["is_terminal"], total)
        elif "discount" in members:
            terminated = read_scalars(members["discount"], total) == 0
        else:
            terminated = np.zeros(total, bool)
        return Marks(terminated[1:], (end & ~terminated)[1:], end[1:], spacer=end[:-1])

    extras = shifted(others(members, *_BOOKKEEPING, *observed))
    action, reward = shifted(members["action"]), shifted(members.get("reward"))
    return Table(obs, action, reward, marks, extras=extras, may_hold_final=True)


def _is_observed(key: str, member: Any) -> bool:
    if key in _BOOKKEEPING or key in _NEVER_OBSERVED or key.startswith("log_") or key == "log":
        return False
    return not isinstance(member, Column) or (member.numeric and member.rows >= 0)
