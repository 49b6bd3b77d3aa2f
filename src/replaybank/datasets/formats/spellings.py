"""Which member of a home-made file has which role, going by the names that people ordinarily give them."""

import re
from collections.abc import Iterable
from typing import Any

from replaybank.datasets.errors import listing
from replaybank.datasets.formats.roles import as_option, is_done, names_of
from replaybank.datasets.options import ROLES, Keys

_OBS = r"(observations?|obs|states?)"
_ORDINARY = {
    "obs": rf"{_OBS}|obs_old",
    "next_obs": rf"(next|new)_?{_OBS}|{_OBS}_(next|new)",
    "action": r"actions?|acts?",
    "reward": r"rewards?|rews?",
    "terminated": r"terminals?|terminateds?|terminations?|(not_?)?dones?",
    "truncated": r"timeouts?|truncateds?|truncations?",
    "first": r"episode_starts?|is_first",
    "episode": r"(episode|traj|trajectory)_(ids?|index|idx)|episode",
}
"""Spellings that mean one role, in any case, and also after `expert_`."""

_EXTENTS = r"((episode|ep|traj|trajectory|path)_?)(lengths?|lens?|ends?)|lengths"
"""Spellings of a length or an end for each episode. They count only where the values fit the rows."""

_LIKELY = {
    "next_obs": r"(next|new).*(ob|state)|(ob|state).*(next|new|prime|tp1)|^[sox](2|_|p|_?next)$|^n[so]$",
    "first": r"first|start|reset",
    "truncated": r"trunc|time_?(out|limit)",
    "terminated": r"done|termin|finish|(^|_)(ends?|last)$|^d$",
    "episode": r"^(ep|eps|run|trial|game|rollout)(_?(id|no|num\w*))?$|episode(?!.*(ret|rew))|traj",
    "reward": r"rew|^r$",
    "action": r"^act|action|control|ctrl|torque|^[au]_?[0-9]*$",
    "obs": r"^ob|obs|state|image|img|pixel|frame|pos|vel|^[sox]_?[0-9]*$",
}
"""Parts of names that hint at a role. They only go into the `keys=` that a refusal proposes."""

_ENDS = ("terminated", "truncated", "first", "episode")


def ordinary(role: str, names: Iterable[str]) -> list[str]:
    """Those of `names` that are an ordinary spelling of the role."""
    return [name for name in names if re.fullmatch(rf"(expert_)?({_ORDINARY[role]})", name, re.IGNORECASE)]


def extents(names: Iterable[str]) -> list[str]:
    """Those of `names` that suggest a length or an end for each episode."""
    return [name for name in names if re.fullmatch(rf"(expert_)?({_EXTENTS})", name, re.IGNORECASE)]


def roles_of(names: list[str], given: Keys | None, found_by_values: Keys | None = None) -> dict[str, Any]:
    """Complete the given roles by the ordinary spellings, and refuse names that leave a doubt."""
    keys: dict[str, Any] = {**(found_by_values or {}), **(given or {})}
    used = {name for value in keys.values() for name in names_of(value)}
    free = [name for name in names if name not in used]
    for role in (role for role in ROLES if role not in keys):
        found = ordinary(role, free) if role != "next_obs" else _next_obs(keys.get("obs"), names, free)
        if len(found) > 1:
            raise ValueError(
                f"cannot tell which of {listing(found)} is the {role}, among the keys {listing(names, 60)}. "
                f"Choose, as in {as_option({**(given or {}), role: min(found, key=is_done)})}."
            )
        if found:
            keys[role] = found[0]
    # A member that looks like a flag or a reward is not passed over: episodes would be joined unnoticed.
    proposed = proposal(names, keys)
    overlooked = "reward" in proposed and "reward" not in keys
    overlooked |= not any(role in keys for role in _ENDS) and any(role in proposed for role in _ENDS)
    if not (keys.get("obs") and keys.get("action")) or (overlooked and given is None):
        what = "unknown format, with" if given is None else "keys: expected 'obs' and 'action' among"
        raise ValueError(f"{what} the keys {listing(names, 60)}. {advice(names, keys)}")
    return {role: keys[role] for role in ROLES if role in keys}


def _next_obs(obs: Any, names: list[str], free: list[str]) -> list[Any]:
    """The candidates for the next observation that go with this observation, and no other."""
    paired = tuple(f"next_{name}" for name in names_of(obs))
    if paired and set(paired) <= set(free):
        return [paired[0] if isinstance(obs, str) else paired]
    return ordinary("next_obs", free) if ordinary("obs", names) == [obs] else []


def proposal(names: list[str], known: Keys) -> dict[str, Any]:
    """The known roles, and a guess for each other one that some name hints at."""
    keys: dict[str, Any] = dict(known)
    free = [name for name in names if not any(name in names_of(value) for value in keys.values())]
    for role, pattern in _LIKELY.items():
        found = [name for name in free if re.search(pattern, name, re.IGNORECASE)]
        free = [name for name in free if name not in found]
        if found and role not in keys:
            keys[role] = found if len(found) > 1 and role in ("obs", "next_obs", "action") else found[0]
    for role in ("obs", "action"):
        keys[role] = keys.get(role) or (free.pop(0) if free else "NAME")
    return {role: keys[role] for role in ROLES if role in keys}


def advice(names: list[str], known: Keys | None = None) -> str:
    """A sentence with the `keys=` that would read these members."""
    keys = proposal([name for name in names[:60] if len(name) <= 80], known or {})
    return f"Name the role of each, as in {as_option(keys)}. The roles are {', '.join(ROLES)}."
