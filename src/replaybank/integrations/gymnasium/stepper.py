"""The loop around an env's `reset` and `step`."""

from collections import deque
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Literal, Self

import numpy as np
import optree
from gymnasium.spaces import Graph, Text
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv

from replaybank.core.hints import SupportsArray
from replaybank.core.layout import flatten
from replaybank.core.leaves import BOOL, FLOAT32, ONE_SHAPE, Shape
from replaybank.core.records import Array, Step, Tree
from replaybank.integrations.gymnasium import arrays, conventions, infos, reused_arrays, spaces
from replaybank.integrations.gymnasium.arrays import as_tensors, copied, is_tensor
from replaybank.integrations.gymnasium.asynchronous import UnderWay
from replaybank.integrations.gymnasium.conventions import innermost
from replaybank.integrations.gymnasium.final_obs import hidden_error, with_final

if TYPE_CHECKING:
    import torch


class Stepper:
    """Steps a single or batched env, in any autoreset mode, and gives each step its true `next_obs`.

    Finished episodes are reset for you. Every array returned is a copy: in NumPy, or a tensor on `device`.

    An asynchronous env, EnvPool or ALE with a `batch_size` below `num_envs`, returns only some envs at a time.
    Every array then has `batch_size` rows, and `env_ids` says whose they are.

    Observations keep their structure and their floats' dtype. Integers given for a float `Box` take the space's
    dtype, but images of uint8 stay uint8. A `Text` becomes its UTF-8 bytes as uint8, padded with zeros. A `Graph`
    must have fixed numbers of nodes and edges. A batched env's spaces may describe one env or all. The range of a
    discrete action is not checked on a GPU, where that would wait for the device.

    An env may write every observation into the same array: in same-step mode, the `step` of each env in a
    `SyncVectorEnv` or `AsyncVectorEnv` is wrapped, to copy the final observation before the reset. A wrapper with a
    `step` of its own must transform the final observation in `info` too. In disabled mode, the env must take
    `reset(options={"reset_mask": mask})` or `reset(env_ids=ids)`. ALE's `life_loss_info`, which terminates without
    resetting, is recognised. An Isaac Lab term with a history is refused, as its final observation lacks the newest
    frame.

    Args:
        env: A `gymnasium.Env`, a `gymnasium.vector.VectorEnv`, or any env with their `reset` and `step`, a
            `num_envs`, and observations with that axis. It may be wrapped.
        autoreset_mode: For a batched env that does not say, or says wrongly, how it resets.
        device: A PyTorch device for the steps, masks and `obs`. An env's tensors never pass through NumPy.
        final_obs: For an env that resets within the step: the key of `info` that holds final observations, if
            it is not `final_obs`, `final_observation`, `final_observations`, `terminal_observation` or `terminal_obs`.
            False says that the env hides them: see `cuts`. Otherwise a truncation without one raises an error, which
            on CUDA may come a few steps later. That step is masked out meanwhile.

    Attributes:
        env: The env.
        num_envs: The number of envs, or None for a single env: what a buffer takes.
        autoreset_mode: The mode in which the env is stepped. `DISABLED` for a single env.
        info: The latest info. Where a step also reset an env, the reset's entries, which describe
            `obs`, lie over the step's, and the step's own are under `"final_info"`.
    """

    def __init__(
        self,
        env: Any,
        *,
        autoreset_mode: AutoresetMode | str | None = None,
        device: "torch.device | str | int | None" = None,
        final_obs: str | Literal[False] | None = None,
    ) -> None:
        if not (final_obs is None or final_obs is False or isinstance(final_obs, str)):
            raise TypeError(f"final_obs: expected a key of info, False or None, got {final_obs!r}.")
        self.env = env
        self.info: dict[str, Any] | Any = {}
        self._given_mode, self._final_obs = autoreset_mode, final_obs
        self._device = None if device is None else arrays.checked_device(device)
        # The work is done on `device` only if the env returns tensors. Otherwise results are converted at the end.
        self._work_device: Any = None
        self._unread_flags: deque[Any] = deque()
        self._env_device: Any = None
        self._seen_shapes: list[Shape] | None = None
        self._obs: Tree = None
        self._shown: Tree = None
        self._cuts: Array = None
        self._ended: Array = None  # In next-step mode: the envs that the next call only resets.
        self._game_start: Array = None
        self._under_way: UnderWay | None = None  # For an asynchronous env that has been reset.
        self._describe_env()

    @property
    def obs(self) -> Tree:
        """The observation to choose the next action on."""
        self._check_started()
        return self._shown

    @property
    def env_ids(self) -> np.ndarray | None:
        """The env of each row on an asynchronous env, and None on any other: what to give `buffer.add` as `env=`.

        It holds for the latest step and its mask, for `obs`, `info` and `cuts`, and for the next action.
        """
        if self._batch_size is not None:
            self._check_started()
        return None if self._under_way is None else self._under_way.env_ids.copy()

    @property
    def cuts(self) -> Array:
        """The mask to give `buffer.cut` after adding the latest step.

        With `final_obs=False`, a step that is truncated and not terminated has no true `next_obs`, and is masked
        out. This is True there, so that the step before it ends the episode. It is False everywhere else.
        """
        return self._returned(self._all(False) if self._cuts is None else self._cuts)

    def example(self, extras: Tree = None) -> Step:
        """Make one step of zeros from the env's spaces, with no env axis: a buffer's `example`.

        Graphs and simulators' observation groups are not fully described by their spaces. After a `reset`, the
        example follows their observation instead. With `device=`, its arrays are tensors there.
        """
        if self._obs is not None and (self._is_simulator or spaces.has_leaf_of(self._obs_form, Graph)):
            obs = optree.tree_map(self._zeros_of_one, self._obs)
        else:
            obs = spaces.zeros(self._obs_form, "observation")
        reward_shape = getattr(getattr(innermost(self.env), "reward_space", None), "shape", ())
        action, reward = spaces.zeros(self._action_form, "action"), np.zeros(reward_shape, np.float32)
        step = Step(obs, action, reward, copied(obs), np.False_, np.False_)
        return as_tensors(step, self._device)._replace(extras=extras)

    def _zeros_of_one(self, leaf: Array) -> Array:
        shape = leaf.shape[len(self._envs) :]
        return leaf.new_zeros(shape) if is_tensor(leaf) else np.zeros(shape, leaf.dtype)

    def reset(
        self,
        *,
        seed: int | SupportsArray | Sequence[int | SupportsArray | None] | None = None,
        options: dict[str, Any] | None = None,
    ) -> tuple[Tree, dict[str, Any] | Any]:
        """Reset the env, as `Env.reset` does, and return `obs` and `info`. An asynchronous env is reset only once."""
        if self._batch_size is not None and (self._under_way or "reset_mask" in (options or {})):
            raise ValueError(
                "reset: an asynchronous env can be reset only once, and only as a whole, because steps are always "
                "under way in it. Finished episodes are reset for you. To start afresh, make a new env."
            )
        some, failed = (options or {}).get("reset_mask"), self._obs is None and self._shown is not None
        if failed and some is not None:
            raise ValueError("options: expected no reset_mask after a call that failed. Reset all envs.")
        # Should the env raise from here on, nobody knows what state it is in.
        current, self._obs = self._obs, None
        # Vector envs pop "reset_mask" from the dict that they are given.
        result = self.env.reset(seed=seed, options=None if options is None else dict(options))
        obs, self.info = _unpacked("reset", result, "obs, info")
        leaves = flatten(obs)[0]
        self._env_device = next((leaf.device for leaf in leaves if is_tensor(leaf)), None)
        self._work_device = None if self._env_device is None else self._device
        if not isinstance(self.env, VectorEnv):
            self._seen_shapes = sorted(tuple(np.shape(leaf)) for leaf in leaves)
        self._describe_env()
        if self._batch_size is not None and self.num_envs is not None:
            self._under_way = UnderWay(self.num_envs, self._batch_size, self.info)
        base, resets_in_step = innermost(self.env), self.autoreset_mode is AutoresetMode.SAME_STEP
        if resets_in_step and isinstance(base, SyncVectorEnv | AsyncVectorEnv):
            reused_arrays.copy_last_steps(base)

        self._ended = self._ended_after_reset(some, not failed)
        self._cuts = None
        self._game_restarted(self.info)
        obs = conventions.with_all_envs(self.env, self._read(obs), self.info, current)
        for leaf in optree.tree_leaves(obs):
            if tuple(leaf.shape[: len(self._envs)]) != self._envs:
                raise ValueError(
                    f"obs: expected a leading axis of {self._envs[0]} envs, got {tuple(leaf.shape)}."
                )
        self._show(obs)
        return self.obs, self.info

    def step(self, action: Tree, *, extras: Tree = None) -> tuple[Step, Array]:
        """Take `action` on `obs`.

        Returns:
            The step, with a float32 reward and `extras` as given, and a boolean mask (`[env]`, or a scalar
            for a single env). The mask is False where the env only reset and ignored its action, and at `cuts`.
            An asynchronous env returns the steps that finish first, which may be of other envs than `action` was
            for. Each comes with the `obs`, action and `extras` of the call that began it. The mask is also False
            where an env gives its first observation.
        """
        self._check_started()
        if getattr(self.env, "action_space", None) is not self._action_space:
            self._describe_env()
        device = self._work_device
        taken = spaces.read(self._action_form, action, "action", self.num_envs is not None, device)
        taken = spaces.checked_action(self._action_form, taken, "action", self._envs)
        action = self._for_env(action, taken)
        extras = extras if self._under_way is None else self._under_way.checked_extras(extras)

        # Should the env raise from here on, nobody knows what state it is in.
        before, self._obs = self._obs, None
        obs, reward, terminated, truncated, info = self._step_env(action)
        is_first = None
        if self._under_way is not None:
            # Until here, the rows belong to the envs that got an action. From here on, to the envs that answered.
            ended = self._all(False) if self._ended is None else self._ended
            kept, is_first = self._under_way.exchange((before, taken, extras, ended, self._game_start), info)
            before, taken, extras, self._ended, self._game_start = kept
        obs, reward = self._read(obs), arrays.cast(arrays.read("reward", reward, device), FLOAT32)
        terminated, truncated = self._flags(terminated, "terminated"), self._flags(truncated, "truncated")
        next_obs, ended = copied(obs), terminated | truncated
        restarted, skipped, self._cuts = self._game_restarted(info), None, None

        if self.autoreset_mode is AutoresetMode.NEXT_STEP:
            skipped, self._ended = self._ended, ended
            skipped = skipped if skipped is None or restarted is None else skipped & restarted
        elif self.autoreset_mode is AutoresetMode.SAME_STEP:
            reset = ended if restarted is None else ended & restarted
            next_obs, self._cuts = self._true_next_obs(next_obs, info, reset, terminated)
            skipped = self._cuts
        elif ended.any() if self._envs else ended:  # On a single env's flag, `any` is slow.
            obs, info = self._reset_ended(obs, info, ended)
        mask = self._all(True) if skipped is None else ~skipped
        mask = mask if is_first is None else mask & ~arrays.read("mask", is_first, device)
        values = before, taken, reward[()], next_obs, terminated[()], truncated[()], mask[()]
        *fields, mask = self._returned(values)
        self.info = info
        self._show(obs)
        return Step._make([*fields, extras]), mask

    def close(self) -> None:
        """Close the env."""
        if hasattr(self.env, "close"):
            self.env.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _describe_env(self) -> None:
        """Work out the env axis, the mode and the forms. A reset repeats this, as it shows real observations."""
        env, given, seen = self.env, (self._given_mode, self._final_obs), self._seen_shapes
        self.num_envs: int | None = conventions.count_envs(env, given != (None, None), seen)
        batched = self.num_envs is not None
        self.autoreset_mode: AutoresetMode = conventions.mode_of(env, batched, *given)
        self._batch_size = conventions.asynchronous_batch(env)
        if self._batch_size is not None:
            conventions.check_asynchronous(env, self.autoreset_mode)
        if self.autoreset_mode is AutoresetMode.SAME_STEP and self._final_obs is not False:
            conventions.check_final_obs(env, self._final_obs)
        rows = self._batch_size or self.num_envs
        self._envs: Shape = () if rows is None else (rows,)
        self._obs_form, self._action_form = conventions.forms_of(env, rows, seen)
        self._action_space: Any = getattr(env, "action_space", None)
        self._action_is_arrays = not spaces.has_leaf_of(self._action_form, Text, Graph)
        self._is_simulator = batched and not isinstance(env, VectorEnv)
        self._is_ale = batched and conventions.is_ale(env)

    def _ended_after_reset(self, some: Any, state_was_known: bool) -> Array:
        """Return the envs whose next call only resets, after a reset of all envs or of the mask `some`."""
        base = innermost(self.env)
        if isinstance(base, AsyncVectorEnv) and not base.shared_memory:
            # Such a worker keeps its pending autoreset through a manual reset. A failed call may have left one.
            return self._ended if state_was_known else self._all(True)
        if some is None or self._ended is None:
            return None
        return self._ended & ~self._flags(some, "options['reset_mask']")

    def _check_started(self) -> None:
        if self._obs is None and self._under_way is not None:
            raise ValueError("The last step failed, and an asynchronous env cannot be reset. Make a new env.")
        if self._obs is None:
            raise ValueError("The env has not been reset, or its last call failed. Call reset() first.")

    def _returned(self, tree: Tree) -> Tree:
        """Convert what was worked out in NumPy, if the caller asked for tensors."""
        return as_tensors(tree, self._device) if self._work_device is None else tree

    def _all(self, flag: bool) -> Array:
        return arrays.flags(self._envs, flag, self._work_device)

    def _show(self, obs: Tree) -> None:
        # The caller gets a copy, so that preprocessing in place cannot reach the next step's `obs`.
        self._obs, self._shown = obs, self._returned(copied(obs))

    def _read(self, obs: Tree) -> Tree:
        return spaces.read(self._obs_form, obs, "obs", self.num_envs is not None, self._work_device)

    def _flags(self, flags: Any, name: str) -> Array:
        array = arrays.read(name, flags, self._work_device)
        if array.shape != self._envs:
            if array.shape != (*self._envs, 1):
                raise ValueError(f"{name}: expected shape {self._envs}, got {tuple(array.shape)}.")
            array = array.reshape(self._envs)
        return arrays.cast(array, BOOL)

    def _for_env(self, given: Tree, taken: Tree) -> Tree:
        """Return the action in the kind of array that the env returns. It is a copy: envs clip it in place."""
        if not self._action_is_arrays:
            return given
        if self._env_device is None:
            # `[()]` makes scalars of 0-d arrays, since envs use discrete actions as dict keys.
            return arrays.each(lambda leaf: leaf.copy()[()], taken)
        if self._work_device is None and not self._is_simulator:
            return given
        return as_tensors(copied(taken), self._env_device)

    def _step_env(self, action: Tree) -> tuple[Any, ...]:
        if self._under_way is None:
            result = self.env.step(action)
        else:
            result = conventions.step_some(self.env, action, self._under_way.env_ids.copy())
        return _unpacked("step", result, "obs, reward, terminated, truncated, info")

    def _game_restarted(self, info: Any) -> Array | None:
        """Say which envs really reset since the last call, or None if their flags can be trusted for that.

        With `life_loss_info`, ALE's vector env terminates on a lost life and plays on: no reset call
        follows, and "final_obs" is uninitialised memory. Its frame counters show a real reset.
        """
        if not self._is_ale or (frames := infos.column(info, "frame_number")) is None:
            return None
        start = arrays.read("info", frames) - arrays.read("info", infos.column(info, "episode_frame_number"))
        previous, self._game_start = self._game_start, start
        return arrays.read("info", start != previous, self._work_device)

    def _true_next_obs(
        self, obs: Tree, info: Any, reset: Array, terminated: Array
    ) -> tuple[Tree, Array | None]:
        """In same-step mode, return `next_obs` and the mask of truncated steps that have no true one."""
        if self._final_obs is False:
            return obs, reset & ~terminated
        if self._work_device is None and not reset.any():  # Looking at a tensor might wait for its device.
            return obs, None
        obs, missing = with_final(self._obs_form, obs, info, self._final_obs, reset, self._work_device)
        cuts = None if missing is None else missing & ~terminated
        # Nothing is bootstrapped after a termination, so a simulator may leave that observation out. A
        # VectorEnv owes it by Gymnasium's rules: if it gives none, it is probably not in this mode at all.
        env = arrays.first_set(cuts if self._is_simulator else missing, self._unread_flags)
        if env is not None:
            raise hidden_error(self._final_obs, env)
        return obs, cuts

    def _reset_ended(self, obs: Tree, info: Any, ended: Array) -> tuple[Tree, Any]:
        info = infos.snapshot(info)
        if self.num_envs is None:
            fresh, fresh_info = self.env.reset()
            return self._read(fresh), {**info, **fresh_info, "final_info": info}
        fresh, fresh_info = conventions.reset_some(self.env, ended, self._env_device)
        fresh = conventions.with_all_envs(self.env, self._read(fresh), fresh_info, obs)
        shapes = [optree.tree_map(lambda leaf: tuple(leaf.shape), each) for each in (obs, fresh)]
        if shapes[0] != shapes[1]:
            raise ValueError(f"obs: expected shapes {shapes[0]} from the reset, got {shapes[1]}. {ONE_SHAPE}")
        # Only the ended rows are new: a wrapper may have transformed the others a second time, or added noise.
        obs = optree.tree_map(lambda old, new: arrays.rows(ended, new, old), obs, fresh)
        return obs, infos.after_reset(info, fresh_info, ended)


def _unpacked(method: str, result: Any, names: str) -> tuple[Any, ...]:
    if isinstance(result, (tuple, list)) and len(result) == names.count(",") + 1:
        return tuple(result)
    came = f"{len(result)} values" if isinstance(result, (tuple, list)) else f"a {type(result).__name__}"
    raise TypeError(
        f"env.{method}: expected ({names}), as in Gymnasium, got {came}. For a wrapper with one done and "
        'time_outs, as in rsl_rl, see "One done and time_outs" in the manual.'
    )
