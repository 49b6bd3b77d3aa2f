"""Turn any Gymnasium env into a stream of true steps."""

from collections.abc import Mapping
from typing import Any, Self

import numpy as np
import optree

from replaybank.core.errors import needs_extra
from replaybank.core.leaves import to_numpy
from replaybank.core.records import Array, Step, Tree

with needs_extra("gymnasium", "Stepper"):
    import gymnasium
    from gymnasium import spaces
    from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv

__all__ = ["Stepper"]


class Stepper:
    """Steps a single or vector env, in any autoreset mode, and gives each step its true `next_obs`.

    Finished episodes are reset for you. Every array returned is a NumPy copy.

    Args:
        env: A `gymnasium.Env` or `gymnasium.vector.VectorEnv`, wrapped or not.
        autoreset_mode: For a vector env that does not say, or says wrongly, how it resets.

    Attributes:
        env: The env.
        num_envs: The length of the env axis, or None for a single env: what a buffer takes.
        autoreset_mode: The mode in which the env is stepped. `DISABLED` for a single env.
        info: The latest info. Where a step also reset an env, the reset's entries, which describe
            `obs`, lie over the step's, and the step's own are under `"final_info"`.
    """

    def __init__(self, env: Any, *, autoreset_mode: AutoresetMode | str | None = None) -> None:
        self.num_envs: int | None = None
        if isinstance(env, VectorEnv):
            self.num_envs = int(env.num_envs)
            self.autoreset_mode = _mode_of(env, autoreset_mode)
            if getattr(env.unwrapped, "batch_size", env.num_envs) != env.num_envs:
                raise ValueError(
                    f"env: expected all {env.num_envs} envs to step together, got a smaller batch_size, with "
                    "which a row is a different env on each step. Leave batch_size at its default."
                )
        elif not isinstance(env, gymnasium.Env):
            raise TypeError(
                f"env: expected a gymnasium.Env or VectorEnv, got {type(env).__name__}. "
                "Make one with gymnasium.make or gymnasium.make_vec."
            )
        elif autoreset_mode is not None:
            raise ValueError(f"autoreset_mode: expected None for a single env, got {autoreset_mode!r}.")
        else:
            self.autoreset_mode = AutoresetMode.DISABLED
        self.env = env
        self.info: Any = {}
        self._envs = () if self.num_envs is None else (self.num_envs,)
        self._obs: Tree = None
        self._shown: Tree = None
        self._ended = np.zeros(self._envs, bool)
        self._takes_numpy = True
        self._is_ale = self.num_envs is not None and hasattr(env.unwrapped, "ale")
        self._game_start: Array = None

    @property
    def obs(self) -> Tree:
        """The observation to choose the next action on."""
        self._check_started()
        return self._shown

    def example(self, extras: Tree = None) -> Step:
        """Make one step of zeros from the env's spaces, with no env axis: a buffer's `example`."""
        prefix = "" if self.num_envs is None else "single_"
        obs, action = (getattr(self.env, f"{prefix}{name}_space") for name in ("observation", "action"))
        reward_shape = getattr(getattr(self.env.unwrapped, "reward_space", None), "shape", ())
        reward = np.zeros(reward_shape, np.float32)
        return Step(_zeros(obs), _zeros(action), reward, _zeros(obs), np.False_, np.False_, extras)

    def reset(self, *, seed: Any = None, options: dict[str, Any] | None = None) -> tuple[Tree, Any]:
        """Reset the env, as `Env.reset` does, and return `obs` and `info`."""
        # Vector envs pop "reset_mask" from the dict that they are given.
        obs, self.info = self.env.reset(seed=seed, options=None if options is None else dict(options))
        base = self.env.unwrapped
        # Without shared memory a worker keeps its pending autoreset through a manual reset.
        if not isinstance(base, AsyncVectorEnv) or base.shared_memory:
            self._ended = self._ended & np.logical_not((options or {}).get("reset_mask", True))
        self._takes_numpy = not any(hasattr(leaf, "detach") for leaf in optree.tree_leaves(obs))
        self._game_restarted(self.info)
        self._show(self._read(obs))
        return self.obs, self.info

    def step(self, action: Tree, *, extras: Tree = None) -> tuple[Step, Array]:
        """Take `action` on `obs`.

        Returns:
            The step, with a float32 reward and `extras` as given, and a boolean mask (`[env]`, or a
            scalar for a single env) that is False where the env only reset and ignored its action.
        """
        self._check_started()
        taken = _copy(self.env.action_space, action, "action")
        _check_action(self.env.action_space, taken, "action")
        if self._takes_numpy:
            # Envs clip actions in place, and use discrete ones as dict keys.
            action = optree.tree_map(lambda leaf: leaf.copy()[()], taken)

        # Should the env raise from here on, nobody knows what state it is in.
        before, self._obs = self._obs, None
        obs, reward, terminated, truncated, info = self._step_env(action)
        next_obs = self._read(obs)
        reward = to_numpy("reward", reward).astype(np.float32)
        terminated, truncated = self._flag(terminated, "terminated"), self._flag(truncated, "truncated")
        ended = terminated | truncated
        obs = optree.tree_map(np.copy, next_obs)
        mask = np.ones(self._envs, bool)

        restarted = self._game_restarted(info)
        if self.autoreset_mode is AutoresetMode.NEXT_STEP:
            mask = ~(self._ended & restarted)
            self._ended = ended
        elif self.autoreset_mode is AutoresetMode.SAME_STEP:
            for index in np.flatnonzero(ended & restarted).tolist():
                self._put_final(next_obs, info, index)
        elif ended.any():
            obs, info = self._reset_ended(obs, info, ended)
        self.info = info
        self._show(obs)
        return Step(before, taken, reward[()], next_obs, terminated[()], truncated[()], extras), mask[()]

    def close(self) -> None:
        """Close the env."""
        self.env.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _check_started(self) -> None:
        if self._obs is None:
            raise ValueError("The env has not been reset, or its last step failed. Call reset() first.")

    def _show(self, obs: Tree) -> None:
        # The caller gets a copy, so that preprocessing in place cannot reach the next step's `obs`.
        self._obs, self._shown = obs, optree.tree_map(np.copy, obs)

    def _read(self, obs: Tree) -> Tree:
        return _copy(self.env.observation_space, obs, "obs")

    def _flag(self, flag: Any, name: str) -> Array:
        array = to_numpy(name, flag)
        if array.shape not in (self._envs, (*self._envs, 1)):
            raise ValueError(f"{name}: expected shape {self._envs} from the env, got {array.shape}.")
        return array.astype(bool).reshape(self._envs)

    def _step_env(self, action: Tree) -> tuple[Any, ...]:
        base = self.env.unwrapped
        if self.autoreset_mode is not AutoresetMode.SAME_STEP or not isinstance(base, SyncVectorEnv):
            return self.env.step(action)
        # SyncVectorEnv keeps "final_obs" by reference while it resets an env that may reuse that array.
        envs, base.envs = base.envs, [_KeepFinal(env) for env in base.envs]
        try:
            return self.env.step(action)
        finally:
            base.envs = envs

    def _game_restarted(self, info: Any) -> Any:
        """Say which envs can have reset since the last call: all, unless the env tells otherwise.

        With `life_loss_info`, ALE's vector env terminates on a lost life and plays on: no filler
        follows, and "final_obs" is uninitialised memory. Its frame counters show a real reset.
        """
        if not self._is_ale or _entry(info, "frame_number", 0) is None:
            return True
        start = [
            _entry(info, "frame_number", index) - _entry(info, "episode_frame_number", index)
            for index in range(self.env.num_envs)
        ]
        previous, self._game_start = self._game_start, np.array(start)
        return self._game_start != previous

    def _put_final(self, next_obs: Tree, info: Any, index: int) -> None:
        final = _entry(info, "final_obs", index)
        if final is None:
            raise ValueError(
                f"info['final_obs']: expected the last observation of env {index}, which ended in same-step "
                "mode, got none. If the mode is wrong, pass autoreset_mode=. If the env hides that "
                "observation, step it yourself, mask its truncated steps out and call the buffer's cut."
            )
        final = _copy(self.env.single_observation_space, final, "info['final_obs']")
        shapes = optree.tree_map(np.shape, final)
        expected = optree.tree_map(lambda leaf: leaf.shape[1:], next_obs)
        if shapes != expected:
            raise ValueError(
                f"info['final_obs']: expected shapes {expected}, got {shapes}. A vector wrapper changes "
                "observations but not final ones: wrap each env instead, or use next-step mode."
            )
        optree.tree_map_(lambda rows, row: rows.__setitem__(index, row), next_obs, final)

    def _reset_ended(self, obs: Tree, info: Any, ended: Array) -> tuple[Tree, Any]:
        info = _snapshot(info)
        if self.num_envs is None:
            fresh, fresh_info = self.env.reset()
            return self._read(fresh), {**info, **fresh_info, "final_info": info}
        fresh, fresh_info = self.env.reset(options={"reset_mask": ended.copy()})
        # Only the ended rows are new: a wrapper may have transformed the others a second time.
        obs = optree.tree_map(lambda old, new: _rows(ended, new, old), obs, self._read(fresh))
        if isinstance(info, list):
            rows = zip(info, fresh_info, ended, strict=True)
            return obs, [{**old, **new, "final_info": old} if end else old for old, new, end in rows]
        return obs, {**_overlay(info, fresh_info, ended), "final_info": info, "_final_info": ended}


class _KeepFinal(gymnasium.Wrapper):
    """Copies the observation and info of an episode's last step."""

    def step(self, action: Any) -> Any:
        obs, reward, terminated, truncated, info = self.env.step(action)
        if terminated or truncated:
            obs, info = _copy(self.observation_space, obs, "obs"), _snapshot(info)
        return obs, reward, terminated, truncated, info


def _mode_of(env: Any, given: AutoresetMode | str | None) -> AutoresetMode:
    # The attribute comes first: envs of one class may share `metadata`, and the last one made wins.
    mode = given or getattr(env.unwrapped, "autoreset_mode", None) or env.metadata.get("autoreset_mode")
    try:
        return AutoresetMode(mode)
    except ValueError:
        choices = ", ".join(repr(choice.value) for choice in AutoresetMode)
        raise ValueError(
            f"autoreset_mode: expected one of {choices} from the env or the caller, got {mode!r}. "
            "Say how the env resets with Stepper(env, autoreset_mode=...)."
        ) from None


def _copy(space: Any, value: Any, path: str) -> Tree:
    """Copy a member of `space` into NumPy arrays. Only the space can tell a list's two meanings apart."""
    if isinstance(space, spaces.Dict):
        if not isinstance(value, Mapping) or value.keys() != space.spaces.keys():
            got = list(value) if isinstance(value, Mapping) else type(value).__name__
            raise ValueError(f"{path}: expected a dict with keys {list(space.spaces)}, got {got}.")
        return {key: _copy(space[key], value[key], f"{path}[{key!r}]") for key in space.spaces}
    if isinstance(space, spaces.Tuple):
        if not hasattr(value, "__len__") or len(value) != len(space):
            raise ValueError(f"{path}: expected a tuple of {len(space)}, got {value!r:.60}.")
        return tuple(_copy(space[i], value[i], f"{path}[{i}]") for i in range(len(space)))
    return to_numpy(path, value).copy()


def _check_action(space: Any, action: Tree, path: str) -> None:
    """Refuse up front what would leave a vector env half stepped, or kill its worker."""
    if isinstance(action, dict | tuple):
        for key in action if isinstance(action, dict) else range(len(action)):
            _check_action(space[key], action[key], f"{path}[{key!r}]")
        return
    if space.shape is not None and action.shape != space.shape:
        raise ValueError(f"{path}: expected shape {space.shape}, as in {space}, got {action.shape}.")
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        if action.dtype.kind not in "biu":
            raise TypeError(f"{path}: expected integers, as in {space}, got {action.dtype}.")
        count = space.n if isinstance(space, spaces.Discrete) else space.nvec
        if ((action < space.start) | (action >= space.start + count)).any():
            raise ValueError(f"{path}: expected a member of {space}, got {action}.")


def _zeros(space: Any) -> Tree:
    if isinstance(space, spaces.Dict):
        return {key: _zeros(part) for key, part in space.spaces.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(map(_zeros, space.spaces))
    if space.shape is None:
        raise TypeError(f"env: expected spaces of a fixed shape, got {space}. Encode it in a wrapper.")
    return np.zeros(space.shape, space.dtype)


def _snapshot(info: Any) -> Any:
    """Copy an info's containers and arrays, but not its other objects, which may be whole simulators."""
    return optree.tree_map(lambda leaf: leaf.copy() if isinstance(leaf, np.ndarray) else leaf, info)


def _entry(info: Any, key: str, index: int) -> Any:
    """Read one env's entry of a vector env's info, or None."""
    if isinstance(info, list):
        return info[index].get(key)
    if key not in info or (f"_{key}" in info and not info[f"_{key}"][index]):
        return None
    return optree.tree_map(lambda rows: rows[index], info[key])


def _rows(chosen: Array, new: Array, old: Array) -> Array:
    return np.where(chosen.reshape(-1, *[1] * (old.ndim - 1)), new, old)


def _overlay(info: dict[str, Any], fresh: dict[str, Any], ended: Array) -> dict[str, Any]:
    """Lay the entries that a partial reset reported over a vector env's info."""
    merged = {**fresh, **info}
    for key in fresh.keys() & info.keys():
        old, new = info[key], fresh[key]
        if isinstance(old, dict) and isinstance(new, dict):
            merged[key] = _overlay(old, new, ended)
        elif isinstance(old, np.ndarray) and old.shape == np.shape(new) and old.shape[:1] == ended.shape:
            is_mask = isinstance(key, str) and key.startswith("_") and key[1:] in fresh
            merged[key] = old | new if is_mask else _rows(ended & fresh.get(f"_{key}", True), new, old)
    return merged
