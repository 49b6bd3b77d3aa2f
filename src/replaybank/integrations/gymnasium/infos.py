"""Reading and merging the `info` of a batched env."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import optree

from replaybank.core.records import Array
from replaybank.integrations.gymnasium.arrays import copied, is_tensor, read, rows


def snapshot(info: Any) -> Any:
    """Copy an info's containers and arrays, but not its other objects, which may be whole simulators."""
    return optree.tree_map(lambda x: copied(x) if isinstance(x, np.ndarray) or is_tensor(x) else x, info)


def column(info: Any, key: str) -> Any:
    """Return all envs' entries under `key`, or None if there are none. `info` is a dict, or one for each env."""
    if isinstance(info, Mapping):
        return info.get(key, None)
    entries = [each.get(key) for each in info]
    return None if all(entry is None for entry in entries) else entries


def after_reset(info: Any, fresh: Any, ended: Array) -> Any:
    """Lay the info of a partial reset over that of the step before it, which stays under "final_info"."""
    if isinstance(info, list):
        envs = zip(info, fresh, ended, strict=True)
        return [{**old, **new, "final_info": old} if end else old for old, new, end in envs]
    return {**_overlay(info, fresh, ended), "final_info": info, "_final_info": ended}


def _overlay(info: dict[str, Any], fresh: dict[str, Any], ended: Array) -> dict[str, Any]:
    merged = {**fresh, **info}
    for key in fresh.keys() & info.keys():
        old, new = info[key], fresh[key]
        if isinstance(old, dict) and isinstance(new, dict):
            merged[key] = _overlay(old, new, ended)
        elif _has_rows(old, ended) and type(old) is type(new) and old.shape == new.shape:
            # Gymnasium's "_key" says which envs reported "key".
            if isinstance(key, str) and key.startswith("_") and key[1:] in fresh:
                merged[key] = old | new
            else:
                device = old.device if is_tensor(old) else None
                reported = read("info", ended, device) & read("info", fresh.get(f"_{key}", True), device)
                merged[key] = rows(reported, new, old)
    return merged


def _has_rows(value: Any, ended: Array) -> bool:
    return (isinstance(value, np.ndarray) or is_tensor(value)) and value.shape[:1] == ended.shape
