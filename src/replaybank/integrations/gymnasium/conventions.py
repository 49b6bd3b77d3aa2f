"""How an env is batched and how it resets. Whatever is particular to one simulator is here.

Simulators are recognised by their attributes, so that none of them is imported.
"""

import inspect
from collections.abc import Iterator, Mapping
from typing import Any

import gymnasium
import numpy as np
import optree
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv, VectorObservationWrapper
from gymnasium.wrappers.vector import NormalizeReward, RecordEpisodeStatistics

from replaybank.core.leaves import Shape, to_numpy
from replaybank.core.records import Array, Tree
from replaybank.integrations.gymnasium.arrays import as_tensors, is_tensor
from replaybank.integrations.gymnasium.spaces import Form, form_of, shapes_of


def innermost(env: Any) -> Any:
    return getattr(env, "unwrapped", env)


def _layers(env: Any) -> Iterator[Any]:
    """Yield Gymnasium's wrappers from the outside in, and then the env that they wrap."""
    yield env
    if isinstance(env, gymnasium.Wrapper | gymnasium.vector.VectorWrapper):
        yield from _layers(env.env)


def _attribute(env: Any, name: str) -> Any:
    """Return the attribute of the outermost wrapper that has it, or None. Gymnasium's pass on only a few."""
    layer = next((layer for layer in _layers(env) if hasattr(layer, name)), innermost(env))
    return getattr(layer, name, None)


def _is_maniskill(env: Any) -> bool:
    return any(_attribute(env, name) is not None for name in ("reconfiguration_freq", "ignore_terminations"))


def _is_envpool(env: Any) -> bool:
    return hasattr(innermost(env), "is_async")


def is_ale(env: Any) -> bool:
    return hasattr(innermost(env), "ale")


def count_envs(env: Any, says_batched: bool, seen: list[Shape] | None) -> int | None:
    """Return the number of envs, or None for a single env.

    Args:
        env: Anything that the caller gave.
        says_batched: The caller gave an option that only a batched env takes.
        seen: The sorted shapes of an observation. Before the first reset there is none, and the spaces decide.
    """
    count = _attribute(env, "num_envs")
    has_count = isinstance(count, int | np.integer) and count > 0
    if not isinstance(env, gymnasium.Env | VectorEnv) and not (
        has_count and all(callable(getattr(env, name, None)) for name in ("reset", "step"))
    ):
        raise TypeError(
            f"env: expected a gymnasium.Env, or a batched env with num_envs, reset and step, got "
            f"{type(env).__name__}. Make one with gymnasium.make or gymnasium.make_vec."
        )
    if has_count and (asynchronous_batch(env) or _has_env_axis(env, int(count), says_batched, seen)):
        return int(count)
    return None


def _has_env_axis(env: Any, count: int, says_batched: bool, seen: list[Shape] | None) -> bool:
    if isinstance(env, VectorEnv) or not isinstance(env, gymnasium.Env):
        return True
    space = getattr(env, "observation_space", None)
    declared, of_one = shapes_of(space), shapes_of(_attribute(env, "single_observation_space"))
    is_wrapped = space is not getattr(innermost(env), "observation_space", None)
    if _lead_with(count, declared) and declared != of_one and (of_one or _several_axes(declared)):
        expected = True
    else:
        # The space is one env's. If a wrapper set it, as ManiSkill's CPUGymWrapper does, it removed the axis.
        expected = says_batched or (not is_wrapped and _declared_mode(env) is not None)
    if seen is None:
        return expected
    return _lead_with(count, seen) and seen != of_one and (expected or seen != declared)


def _lead_with(count: int, shapes: list[Shape]) -> bool:
    return bool(shapes) and all(shape[:1] == (count,) for shape in shapes)


def _several_axes(shapes: list[Shape]) -> bool:
    """With 4 envs, a space of shape (4,) is far more likely one env's 4 numbers than one number for each env."""
    return any(len(shape) > 1 for shape in shapes)


def asynchronous_batch(env: Any) -> int | None:
    """Return how many envs a call returns in the asynchronous mode of EnvPool or ALE, or None for any other env."""
    base, count = innermost(env), _attribute(env, "num_envs")
    if _is_envpool(env):
        return int(base.config["batch_size"]) if base.is_async else None
    return int(base.batch_size) if is_ale(env) and getattr(base, "batch_size", count) != count else None


def check_asynchronous(env: Any, mode: AutoresetMode) -> None:
    """Refuse an asynchronous env that cannot be stepped."""
    if mode is AutoresetMode.DISABLED:
        raise ValueError(
            "autoreset_mode: expected 'NextStep' or 'SameStep' for an asynchronous env, which cannot reset some "
            "envs while others run, got 'Disabled'."
        )
    for layer in _layers(env):
        if isinstance(layer, NormalizeReward | RecordEpisodeStatistics):
            raise ValueError(
                f"env: expected no {type(layer).__name__} around an asynchronous env. It keeps a sum for each row, "
                "and a row belongs to another env in each call. Remove it, or leave batch_size at its default."
            )
    if _is_envpool(env):
        try:
            inspect.signature(env.step).bind("action", "env_id")
        except TypeError:
            raise TypeError(
                f"env: expected an asynchronous EnvPool whose step takes (action, env_id), got {type(env).__name__}, "
                "which does not. Remove that wrapper, or leave batch_size at its default."
            ) from None


def check_final_obs(env: Any, key: str | None) -> None:
    """Refuse an env in same-step mode whose final observations are known to be wrong."""
    base = innermost(env)
    remedy = (
        "or pass final_obs=False and give stepper.cuts to the buffer's cut, to drop each time limit's step."
    )
    if key in (None, "final_obs") and (group := _isaac_lab_group_with_history(base)) is not None:
        raise ValueError(
            f"env: expected true final observations, but Isaac Lab computes its final_obs without the newest frame "
            f"of a history, and the group {group!r} has one. Remove its history_length, {remedy}"
        )
    if _declared_mode(base) != AutoresetMode.SAME_STEP:
        return  # A wrapper does the resetting, and may lie outside those that change observations.
    for layer in _layers(env):
        if type(layer).step in (gymnasium.ObservationWrapper.step, VectorObservationWrapper.step):
            raise ValueError(
                f"env: expected final observations like the others, but {type(layer).__name__} changes only those "
                f"that step returns, not those in info. Transform the sampled batch instead, {remedy}"
            )


def _isaac_lab_group_with_history(base: Any) -> str | None:
    """Name an observation group that has a history, if the env is Isaac Lab's and computes final observations."""
    cfg = getattr(base, "cfg", None)
    if not getattr(cfg, "compute_final_obs", False):
        return None
    for name, group in _settings(getattr(cfg, "observations", None)).items():
        lengths = [getattr(term, "history_length", 0) for term in _settings(group).values()]
        of_group = _settings(group).get("history_length")  # If it is set, it overrides those of the terms.
        if any(lengths) if of_group is None else of_group:
            return name
    return None


def _settings(cfg: Any) -> Mapping[str, Any]:
    """Return the members of an Isaac Lab config, which is an object or a dict."""
    if isinstance(cfg, Mapping):
        return cfg
    return {name: getattr(cfg, name) for name in dir(cfg) if not name.startswith("_")}


def step_some(env: Any, action: Tree, env_ids: np.ndarray) -> Any:
    """Step the envs that an asynchronous env returned last. ALE remembers them, and EnvPool must be told."""
    return env.step(action, env_ids) if _is_envpool(env) else env.step(action)


def _declared_mode(env: Any) -> Any:
    """Return the autoreset mode that the env names or that its simulator is known to have, or None."""
    base = innermost(env)
    # The attribute comes before `metadata`, which envs of one class may share: the last one made wins.
    if mode := getattr(base, "autoreset_mode", None):
        return mode
    # ManiSkillVectorEnv has `auto_reset`, and mjlab has it in `cfg`. That wrapper declares same-step mode
    # whatever its value, in `metadata` that it shares with the bare env, which never resets by itself.
    auto_reset = _attribute(env, "auto_reset")
    auto_reset = getattr(getattr(base, "cfg", None), "auto_reset", None) if auto_reset is None else auto_reset
    is_vector_env = isinstance(env, VectorEnv)
    if auto_reset is False or (auto_reset is None and not is_vector_env and _is_maniskill(env)):
        return AutoresetMode.DISABLED
    if mode := getattr(env, "metadata", {}).get("autoreset_mode"):
        return mode
    if _is_envpool(env):
        return AutoresetMode.NEXT_STEP
    # Isaac Lab 2 declares no mode, only `is_vector_env`.
    if auto_reset is True or (not is_vector_env and getattr(base, "is_vector_env", False)):
        return AutoresetMode.SAME_STEP
    return None


def mode_of(env: Any, batched: bool, given: AutoresetMode | str | None, final_obs: Any) -> AutoresetMode:
    """Return the mode in which to step the env, and refuse options that contradict it."""
    if not batched:
        for name, value in (("autoreset_mode", given), ("final_obs", final_obs)):
            if value is not None:
                raise ValueError(f"{name}: expected None for a single env, got {value!r}.")
        return AutoresetMode.DISABLED
    found = given or _declared_mode(env) or (None if final_obs is None else AutoresetMode.SAME_STEP)
    try:
        mode = AutoresetMode(found)
    except ValueError:
        choices = ", ".join(repr(choice.value) for choice in AutoresetMode)
        raise ValueError(
            f"autoreset_mode: expected one of {choices} from the env or the caller, got {found!r}. "
            "Say how the env resets with Stepper(env, autoreset_mode=...). If it is a single env, remove its num_envs."
        ) from None
    if final_obs is not None and mode is not AutoresetMode.SAME_STEP:
        raise ValueError(
            f"final_obs: expected None in {mode.value} mode, where the step itself returns the final observation, "
            f'got {final_obs!r}. If the env resets within the step, pass autoreset_mode="SameStep" too.'
        )
    return mode


def forms_of(env: Any, count: int | None, seen: list[Shape] | None) -> tuple[Form, Form]:
    """Return the forms of one env's observation and action. `count` is the length of the env axis."""
    obs, action = (getattr(env, f"{name}_space", None) for name in ("observation", "action"))
    if count is None:
        return form_of(obs), form_of(action)
    one_obs, one_action = (_attribute(env, f"single_{name}_space") for name in ("observation", "action"))
    if not isinstance(env, VectorEnv) and obs is getattr(innermost(env), "observation_space", None):
        # Isaac Lab's direct envs return all groups, but `observation_space` is only the policy's.
        obs = obs if one_obs is None else one_obs
    action = one_action if action is None else action
    obs_of_all = _several_axes(shapes_of(obs)) if seen is None else seen == shapes_of(obs)
    action_of_all = one_action is not None or obs_of_all or _several_axes(shapes_of(action))
    return (
        form_of(obs, one_obs, count if one_obs is not None or obs_of_all else None),
        form_of(action, one_action, count if action_of_all else None),
    )


def reset_some(env: Any, ended: Array, device: Any) -> tuple[Tree, Any]:
    """Reset the envs of a mask. `device` is that of the env's tensors, or None if it returns none."""
    takes_ids = any("env_ids" in inspect.signature(each.reset).parameters for each in (env, innermost(env)))
    if not takes_ids and not _is_maniskill(env):
        # Gymnasium's own vector envs insist on a NumPy mask, also under a wrapper that returns tensors.
        keeps_tensor = is_tensor(ended) and not isinstance(innermost(env), SyncVectorEnv | AsyncVectorEnv)
        mask = ended.clone() if keeps_tensor else to_numpy("reset_mask", ended).copy()
        return env.reset(options={"reset_mask": mask})
    ids = ended.nonzero()[:, 0].to(device) if is_tensor(ended) else as_tensors(np.flatnonzero(ended), device)
    return env.reset(env_ids=ids) if takes_ids else env.reset(options={"env_idx": ids})


def with_all_envs(env: Any, fresh: Tree, info: Any, current: Tree) -> Tree:
    """Complete the observation of a partial reset: EnvPool returns only the rows that `info["env_id"]` names."""
    if current is None or not _is_envpool(env) or "env_id" not in info:
        return fresh

    def complete(rows: Array, old: Array) -> Array:
        every = old.copy()
        every[info["env_id"]] = rows
        return every

    return optree.tree_map(complete, fresh, current)
