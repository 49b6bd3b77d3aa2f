"""Which of a LeRobot dataset's columns and cameras has which role."""

import re
from collections.abc import Collection
from typing import Any

from replaybank.datasets.errors import NeedsOption, listing
from replaybank.datasets.findings import Finding, note
from replaybank.datasets.formats import overlooked, roles, spellings
from replaybank.datasets.options import Keys

INDICES = ("index", "episode_index", "frame_index", "task_index")
_USUAL = {"reward": "next.reward", "terminated": "next.terminated", "truncated": "next.truncated"}
_NOT_OBSERVED = re.compile(rf"({'|'.join(INDICES)}|timestamp|seed|done|success)$|(next|actions?)($|[._])")
_ENV_STATES = ("agent_pos", "environment_state")
"""What LeRobot's own envs call the state."""


def assigned(
    names: list[str], cameras: Collection[str], numeric: Collection[str], given: Keys
) -> tuple[dict[str, Any], list[Finding]]:
    """The name or names of each role, and notes on other readings.

    Args:
        names: All columns and cameras.
        cameras: Those of them that are videos or images.
        numeric: Those that hold numbers.
        given: The caller's `keys=`.
    """

    def in_full(name: str) -> str:
        if name not in names and f"observation.{name}" not in names:
            raise ValueError(f"keys: expected names among {listing(names, 60)}, got {name!r}.")
        return name if name in names else f"observation.{name}"

    keys: dict[str, Any] = {role: name for role, name in _USUAL.items() if name in names}
    if "reward" not in keys and len(rewards := spellings.ordinary("reward", numeric)) == 1:
        keys["reward"] = rewards[0]
    for role, value in given.items():
        keys[role] = in_full(value) if isinstance(value, str) else value and tuple(map(in_full, value))
    keys["action"] = keys.get("action") or _action(names, given)
    overlooked.check_rewards([name for name in numeric if name not in cameras], keys, given)
    notes = []
    if not keys.get("obs"):
        used = {name for role, value in keys.items() if role != "action" for name in roles.names_of(value)}
        free = [name for name in names if name not in used and name != keys["action"]]
        usual = [name for name in free if re.match(r"(observations?|states?)($|\.)", name)]
        states = [name for name in usual if name in numeric and name not in cameras]
        observed = {*cameras, *(states or _ENV_STATES)}
        keys["obs"] = known = tuple(name for name in free if name in observed)
        others = [
            name
            for name in free
            if name in numeric and name not in observed and not _NOT_OBSERVED.match(name)
        ]
        # `lerobot-eval` keeps the env's own names, so any of the other columns may be the state.
        if not known or (others and not usual):
            example = roles.as_option({**given, "obs": [*known, *others][:30] or names[:1]})
            raise NeedsOption(f"has no 'observation.*' among {listing(names, 60)}. Choose, as in {example}.")
        if others and not states:
            message = f"No column is named as a state, and {listing(others)} went to the extras."
            notes.append(_note(message, "If the policy is to see them", {**given, "obs": [*known, *others]}))
    if "next.done" in names and not keys.get("terminated"):
        message = (
            "'next.done' is among the extras. It is also set at time limits, so it terminates no episode."
        )
        notes.append(_note(message, "If it marks terminations here", {**given, "terminated": "next.done"}))
    return keys, notes


def _action(names: list[str], given: Keys) -> str:
    found = (
        ["action"] if "action" in names else [name for name in names if re.match(r"actions?($|[._])", name)]
    )
    if len(found) != 1:
        problem = f"has {len(found)} candidates for the action" if found else "has no 'action' among"
        example = roles.as_option({**given, "action": (found or names)[0]})
        raise NeedsOption(
            f"{problem}: {listing(found or names, 60)}. Choose, as in {example}. A list gives a dict."
        )
    return found[0]


def _note(message: str, condition: str, keys: Keys) -> Finding:
    return note("keys", message, f"{condition}, read with {roles.as_option(keys)}.", keys=keys)
