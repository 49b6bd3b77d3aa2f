"""Finding the final observations of an env that resets within the step that ends an episode."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import optree

from replaybank.core.leaves import BOOL
from replaybank.core.records import Array, Tree
from replaybank.integrations.gymnasium import arrays, infos, spaces

USUAL_KEYS = ("final_obs", "final_observation", "final_observations", "terminal_observation", "terminal_obs")


def with_final(
    form: spaces.Form, obs: Tree, info: Any, key: str | None, reset: Array, device: Any
) -> tuple[Tree, Array | None]:
    """Put final observations in place of the first ones that a step returned.

    Args:
        form: One env's observation.
        obs: What the step returned, for all envs.
        info: The step's info.
        key: Where `info` has them, or None to try `USUAL_KEYS`.
        reset: Which envs were reset. Only their rows are used: the others may be left from an earlier step.
        device: That of `obs`, or None for NumPy.

    Returns:
        The observations, and a mask of the reset envs for which `info` has none (None if it has them all).
    """
    for name in USUAL_KEYS if key is None else (key,):
        if (entries := infos.column(info, name)) is not None:
            break
    else:
        return obs, reset
    path, given = f"info[{name!r}]", None
    if isinstance(info, Mapping) and f"_{name}" in info:
        given = arrays.cast(arrays.read(f"info['_{name}']", info[f"_{name}"], device), BOOL)
    if isinstance(entries, list) or getattr(entries, "dtype", None) is np.dtype(object):
        final, listed = _stacked(form, obs, entries, path, reset, device)
        given = listed if given is None else given & listed
    else:
        final = spaces.read(form, entries, path, True, device)
        for leaf in optree.tree_leaves(final):
            if tuple(leaf.shape[:1]) != (count := len(reset),):
                raise ValueError(f"{path}: expected a row for each of {count} envs, got {tuple(leaf.shape)}.")
        _check_shapes(path, final, obs, 1)
    chosen = reset if given is None else reset & given
    obs = optree.tree_map(lambda old, new: arrays.rows(chosen, arrays.cast(new, old.dtype), old), obs, final)
    return obs, None if given is None else reset & ~given


def _stacked(
    form: spaces.Form, obs: Tree, entries: Any, path: str, reset: Array, device: Any
) -> tuple[Tree, Array]:
    """Fill a copy of `obs` from an entry or None for each env. Also return which envs have an entry."""
    if len(entries) != len(reset):
        raise ValueError(f"{path}: expected an entry for each of {len(reset)} envs, got {len(entries)}.")
    final, listed = arrays.copied(obs), np.array([entry is not None for entry in entries])
    for env in np.flatnonzero(listed & reset if device is None else listed).tolist():
        one = spaces.read(form, entries[env], path, False, device)
        _check_shapes(path, one, obs, 0)
        optree.tree_map_(lambda rows, row, env=env: rows.__setitem__(env, row), final, one)
    return final, arrays.read(path, listed, device)


def _check_shapes(path: str, final: Tree, obs: Tree, env_axes: int) -> None:
    expected = optree.tree_map(lambda leaf: tuple(leaf.shape[1:]), obs)
    shapes = optree.tree_map(lambda leaf: tuple(leaf.shape[env_axes:]), final)
    if shapes != expected:
        raise ValueError(
            f"{path}: expected shapes {expected}, got {shapes}. Either the observation's size varies, and needs "
            "padding, or a vector wrapper changes observations but not final ones: wrap each env instead, or "
            "use next-step mode."
        )


def hidden_error(key: str | None, env: int) -> ValueError:
    """Make the error for an env that ended without a final observation."""
    return ValueError(
        f"info[{key or USUAL_KEYS[0]!r}]: expected the last observation of env {env}, which ended in same-step "
        "mode, got none. Have the env give it (Isaac Lab: compute_final_obs=True; mjlab: auto_reset=False), or "
        "name its key with final_obs=. If the env hides it, pass final_obs=False, and give stepper.cuts to the "
        "buffer's cut. If the mode is wrong, pass autoreset_mode=."
    )
