"""A replaybank buffer behind SB3's interface."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import optree
import torch
from gymnasium import spaces
from numpy import asarray
from stable_baselines3.common import buffers
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.type_aliases import DictReplayBufferSamples, ReplayBufferSamples
from stable_baselines3.common.vec_env import VecNormalize

from replaybank.core.arguments import fraction, whole_number
from replaybank.core.config import UNIFORM
from replaybank.core.ids import NULL, from_words, to_words
from replaybank.core.options import Prioritized, Sampler
from replaybank.core.records import Array, Transitions, Tree
from replaybank.host import replay
from replaybank.host.buffer import engine_of
from replaybank.integrations.sb3.calling_model import ModelLink, running_call
from replaybank.integrations.sb3.spaces import example_step, guess_stack_axis, leaf_forms, stored_leaves
from replaybank.integrations.sb3.stored_steps import TIMEOUT, StoredSteps
from replaybank.integrations.torch import to_torch

_CPU = torch.device("cpu")  # Comparing a device with this is much quicker than reading its `type`.


def _per_env(value: Any, dtype: Any = None) -> np.ndarray:
    array = asarray(value, dtype)
    return array if array.ndim else array[None]


def _as_in_sb3(*fields: str) -> Any:
    """Make a property for one of SB3's `[buffer_size, n_envs, ...]` arrays: a read-only copy, made on demand.

    Flags are float32, and 1 where any of `fields` is set.
    """

    def read(self: "ReplayBuffer") -> Tree:
        size = self.size()
        slots = (self.pos - size + np.arange(size)) % self.buffer_size

        # SB3's arrays have as many steps for every env, so they omit the oldest step of an env that has one more.
        shown: Any = slice(None)
        if len(self.buffer) > size * self.n_envs:
            shown = np.isin(from_words(self.buffer.ids()), from_words(self.buffer.ids(newest=size)))

        def ring(leaf: np.ndarray) -> np.ndarray:
            array = np.zeros((self.buffer_size, self.n_envs, *leaf.shape[1:]), leaf.dtype)
            array[slots] = leaf[shown].reshape(self.n_envs, size, *leaf.shape[1:]).swapaxes(0, 1)
            array.flags.writeable = False
            return array

        values = list(self.buffer.contents(fields).values())
        stored: Tree = np.float32(np.any(values, 0)) if "truncated" in fields else values[0]
        return optree.tree_map(ring, stored)

    return property(read)


def _derived(name: str, read: Callable[["ReplayBuffer"], Any]) -> Any:
    """Make a property for one of SB3's counters.

    It is computed from the stored steps: a separate count would go wrong if Ctrl-C came between the two updates.
    """

    def check(self: "ReplayBuffer", value: Any) -> None:
        if value != read(self):
            raise ValueError(
                f"{name}: expected {read(self)}, which follows from the stored steps, got {value}. "
                "Change them with add() or reset()."
            )

    return property(read, check)


class ReplayBuffer(buffers.ReplayBuffer):
    """Pass this as `replay_buffer_class` to DQN, SAC, TD3 or DDPG, with plain or `Dict` observations.

    The arguments before `n_steps` are SB3's. The others go in `replay_buffer_kwargs`.

    It avoids two false steps that SB3's buffer stores. If an env writes every observation into the same array, its
    reset overwrites `terminal_observation`, so the `step` of each env in the model's `DummyVecEnv` or `SubprocVecEnv`
    is wrapped to copy it first. If Ctrl-C or a callback stops `learn` in the middle of a step,
    `learn(reset_num_timesteps=False)` begins with an old observation, so that one step is left out.

    The model's `load_replay_buffer` ends the episodes in progress, unless it is given `truncate_last_traj=False`.

    A subclass may override `_get_samples`, with the default sampler only. It should call `super()`, since
    `observations` and SB3's other arrays copy the whole buffer at each access.

    Args:
        n_steps: The most steps in a return, if the model's own `n_steps` is 1.
        gamma: The discount of those steps, for a buffer that no model makes. A model's buffer has the model's.
        frame_stack: The `n_stack` of `VecFrameStack`, or a dict of it by key. One frame a step is then stored.
        stack_axis: The stacked axis of one observation, if not the shorter of its first and last. A wrong one only
            costs memory.
        sampler: `Uniform()` or `Recent(...)`. `PrioritizedDQN` passes `Prioritized(...)`.
        compress: Keep images compressed, without loss. As for `replaybank.ReplayBuffer`.

    Attributes:
        buffer: The `replaybank.ReplayBuffer` that holds the steps.
    """

    _added_before_reset: int = 0
    # How many envs, counted from the last, an uneven `extend_from` has given one step more than the others.
    _envs_ahead: int = 0
    _example_extras: Tree = None
    _link: ModelLink | None = None
    _n_steps_of_model: int = 1  # The model's `n_steps` when `_follow` last looked.

    observations = _as_in_sb3("obs")
    next_observations = _as_in_sb3("next_obs")
    actions = _as_in_sb3("action")
    rewards = _as_in_sb3("reward")
    dones = _as_in_sb3("terminated", "truncated")
    timeouts = _as_in_sb3("truncated")
    pos = _derived("pos", lambda self: (self._added() - self._added_before_reset) % self.buffer_size)
    full = _derived("full", lambda self: self.size() == self.buffer_size)

    def __init__(
        self,
        buffer_size: int,
        observation_space: spaces.Space,
        action_space: spaces.Space,
        device: torch.device | str = "auto",
        n_envs: int = 1,
        optimize_memory_usage: bool = False,
        handle_timeout_termination: bool = True,
        *,
        n_steps: int = 1,
        gamma: float | None = None,
        frame_stack: int | Mapping[str, int] = 1,
        stack_axis: int | Mapping[str, int] | None = None,
        sampler: Sampler = UNIFORM,
        compress: bool | Sequence[str] = False,
    ) -> None:
        if optimize_memory_usage:
            raise ValueError(
                "optimize_memory_usage: expected False, got True. This buffer stores each observation once "
                "anyway. For stacked images, add replay_buffer_kwargs={'frame_stack': n_stack}."
            )
        self.n_steps = whole_number("n_steps", n_steps)
        model = running_call("_setup_model").get("self")
        if gamma is None and model is None and self._uses_gamma():
            raise ValueError(
                "gamma: expected a discount for n-step returns or geometric goals, got none, and no model is "
                "making this buffer. Pass gamma=."
            )
        self.gamma = 1.0 if gamma is None else fraction("gamma", gamma)
        self._example = example_step(observation_space, action_space)._replace(extras=self._example_extras)
        n_envs = whole_number("n_envs", n_envs)
        slots = max(whole_number("buffer_size", buffer_size) // n_envs, 1)
        if sampler != UNIFORM and self._overrides_get_samples():
            raise ValueError(
                f"sampler: expected Uniform() for a class with its own _get_samples, got {sampler!r}. "
                "Override sample() instead."
            )
        self.buffer = replay.ReplayBuffer(
            slots * n_envs,
            n_envs,
            frame_stack,
            guess_stack_axis(self._example.obs, frame_stack) if stack_axis is None else stack_axis,
            sampler=sampler,
            example=self._example,
            compress=compress,
        )
        self.buffer_size, self.n_envs = slots, n_envs  # For `pos` and `full`, which the parent sets first.
        # The direct parent's constructor is skipped, since it would allocate SB3's arrays.
        buffers.BaseBuffer.__init__(self, slots, observation_space, action_space, device, n_envs)
        self.optimize_memory_usage = False
        self.handle_timeout_termination = handle_timeout_termination
        self._prioritized = isinstance(sampler, Prioritized)
        self._no_timeouts = np.zeros(n_envs, bool)
        # A type, because an unpickled dtype is another object, which would miss the buffer's quick check.
        self._action_type, self._action_shape = self._example.action.dtype.type, (n_envs, self.action_dim)
        self._obs_forms = leaf_forms(self._example.obs, n_envs)
        if model is not None:
            self._follow(model)

    def __getstate__(self) -> dict[str, Any]:
        state: Any = super().__getstate__()
        return {name: value for name, value in state.items() if name != "_link"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        getattr(super(), "__setstate__", vars(self).update)(state)  # Only SB3's HerReplayBuffer defines it.
        self._obs_forms = leaf_forms(self._example.obs, self.n_envs)  # Pickles of earlier releases lack it.
        if call := running_call("load_replay_buffer"):
            model = call["self"]
            if call["truncate_last_traj"]:
                self.buffer.cut()
            self.n_steps, self._n_steps_of_model = getattr(model.replay_buffer, "n_steps", 1), 1
            self._follow(model)

    def _follow(self, model: OffPolicyAlgorithm) -> None:
        """Take the model's `gamma` and `n_steps`. The buffer keeps its own `n_steps` until the model's is not 1."""
        if self._link is None or self._link.model() is not model:
            self._link = ModelLink(model)
        self.gamma = model.gamma
        if model.n_steps != self._n_steps_of_model:
            self.n_steps = self._n_steps_of_model = whole_number("n_steps", model.n_steps)

    def _uses_gamma(self) -> bool:
        """With one step, samples carry no `discounts`, and the model applies its own gamma."""
        return self.n_steps > 1

    def size(self) -> int:
        """Return the number of stored steps of each env."""
        return len(self.buffer) // self.n_envs

    def _added(self) -> int:
        """Count the steps that the first env has ever been given. It is never among the envs that are ahead."""
        return int(engine_of(self.buffer).heads[0])

    def add(
        self,
        obs: Tree,
        next_obs: Tree,
        action: np.ndarray,
        reward: np.ndarray,
        done: np.ndarray,
        infos: list[dict[str, Any]],
    ) -> None:
        """Store one step of every env. With one env, the env axis may be left out."""
        if self._link is not None and self._link.step_is_false():
            return self.buffer.cut()
        self._store((obs, next_obs, action, reward, done, infos))

    def _store(self, step: tuple[Any, ...], mask: Array = None, extras: tuple[Array, ...] = ()) -> None:
        """Store the arguments of `add`, for the envs in `mask`."""
        obs, next_obs, action, reward, done, infos = step
        terminated, truncated = _per_env(done, bool), self._no_timeouts
        if self.handle_timeout_termination:
            if isinstance(infos, dict):
                infos = [infos]
            if len(infos) != terminated.size:
                raise ValueError(
                    f"infos: expected one for each of {terminated.size} dones, got {len(infos)}."
                )
            for info in infos:
                if info.get(TIMEOUT):
                    truncated = np.array([info.get(TIMEOUT, False) for info in infos], bool)
                    terminated = terminated.reshape(-1) > truncated
                    break
        action, reward = asarray(action, self._action_type), _per_env(reward)
        if action.shape != self._action_shape and action.size == self.n_envs * self.action_dim:
            action = action.reshape(self._action_shape)
        engine = engine_of(self.buffer)
        key, kind, shape = self._obs_forms[0]
        if key is None:  # The usual case, in a third less time than the general way below.
            obs, next_obs = asarray(obs, kind), asarray(next_obs, kind)
            if obs.shape == shape == next_obs.shape:
                return engine.add_leaves([obs, action, reward, next_obs, terminated, truncated, mask])
        try:
            before, after = stored_leaves(obs, self._obs_forms), stored_leaves(next_obs, self._obs_forms)
        except (LookupError, TypeError):
            # This raises an error that names the place.
            engine.opened().layout.split(self._example._replace(obs=obs, next_obs=next_obs))
            raise
        engine.add_leaves([*before, action, reward, *after, terminated, truncated, *extras, mask])

    def extend_from(self, other: buffers.ReplayBuffer) -> None:
        """Add the steps of another SB3 buffer with the same spaces, oldest first.

        They are a run of their own: no n-step sum or goal joins them to steps added before or after. If
        `other` has another number of envs, its envs' steps are laid end to end and divided among this one's. Each env
        here may then split one episode in two. If they do not divide evenly, `size()` and SB3's arrays leave out the
        steps left over, which `sample` does draw.
        """
        if not isinstance(other, buffers.ReplayBuffer):
            raise TypeError(f"other: expected a model's replay_buffer, got a {type(other).__name__}.")
        for name in "observation_space", "action_space":
            if getattr(other, name) != getattr(self, name):
                raise ValueError(f"other.{name}: expected {getattr(self, name)}, got {getattr(other, name)}.")
        if not (len(other.buffer) if isinstance(other, ReplayBuffer) else other.size()):
            return
        steps = StoredSteps.of(other)
        # The steps left over after an even division go to the envs that are next in line to be ahead.
        in_line = (self.n_envs - 1 - self._envs_ahead - np.arange(self.n_envs)) % self.n_envs
        self.buffer.cut()
        try:
            for positions, mask in steps.divided(in_line, self.buffer_size):
                if mask.all():
                    self.add(*steps.row(positions))
                else:
                    self._store(steps.row(positions), mask)
                    self._envs_ahead = (self._envs_ahead + int(mask.sum())) % self.n_envs
                if (ends := steps.cut[positions] & mask).any():
                    self.buffer.cut(ends)
        finally:
            self.buffer.cut()

    def reset(self) -> None:
        """Empty the buffer."""
        self.buffer.clear()
        self._added_before_reset, self._envs_ahead = self._added(), 0

    def sample(self, batch_size: int, env: VecNormalize | None = None) -> Any:
        """Draw SB3's `ReplayBufferSamples` or `DictReplayBufferSamples`, normalized by `env` if given."""
        if self._prioritized and running_call("train"):
            raise ValueError(
                "sampler: expected Uniform() or Recent() for a model that trains on sample(), which gives no weights "
                "and sets no priorities, got Prioritized(). Use PrioritizedDQN, or train on sample_with_weights()."
            )
        if self._overrides_get_samples():
            return buffers.BaseBuffer.sample(self, batch_size, env)
        return self._samples(self._draw(batch_size), env)

    def sample_with_weights(
        self, batch_size: int, env: VecNormalize | None = None, beta: float | None = None
    ) -> tuple[Any, torch.Tensor, np.ndarray]:
        """Like `sample`, and also return `[batch, 1]` weights and the ids for `buffer.update_priorities`."""
        batch = self._draw(batch_size, beta)
        return self._samples(batch, env), to_torch(batch.weight[:, None], self.device), batch.ids

    def _draw(self, batch_size: int, beta: float | None = None) -> Transitions:
        self._prepare_draw(own_frames=3)
        return self.buffer.sample(batch_size, gamma=self.gamma, n_step=self.n_steps, beta=beta)

    def _prepare_draw(self, own_frames: int = 2) -> None:
        """Take the options of the model that is training, and a seed from NumPy, which the model's `seed` sets."""
        # A callback may have changed the model's options, or given it this buffer.
        model = running_call("train", own_frames).get("self") or (self._link.model() if self._link else None)
        if model is not None and model.replay_buffer is self:
            self._follow(model)
        elif model is not None:
            self.gamma = model.gamma
        # The buffer's own generator is saved with it, so after a load every model would draw the same batches.
        engine_of(self.buffer).generator.state = int(np.random.random() * 2**53)  # noqa: NPY002

    def _overrides_get_samples(self) -> bool:
        return type(self)._get_samples is not ReplayBuffer._get_samples

    def _get_samples(self, batch_inds: np.ndarray, env: VecNormalize | None = None) -> Any:
        """Read the steps at SB3's ring positions, each from a random env."""
        envs = np.random.randint(self.n_envs, size=len(batch_inds))  # noqa: NPY002
        ages = (self.pos - 1 - batch_inds) % self.buffer_size
        ids = to_words(
            np.where(ages < self.size(), from_words(self.buffer.ids(newest=1))[0, envs] - ages, NULL)
        )
        self._prepare_draw()
        return self._samples(self.buffer.get(ids, gamma=self.gamma, n_step=self.n_steps), env)

    def _finish(self, batch: Transitions, env: VecNormalize | None) -> None:
        """Make the batch's rewards, and anything else that depends on them, what the learner should see."""
        if env is None or not env.norm_reward:
            return
        if self.n_steps == 1:
            batch.reward = self._normalize_reward(batch.reward, env)
            return
        # Each reward is clipped before the sum, not after.
        length = min(self.n_steps, self.buffer_size)
        rewards = self.buffer.get_chunks(batch.ids, {"reward": range(length)}, pad="zero").data["reward"]
        batch.reward = np.float32(self._normalize_reward(rewards, env) @ self.gamma ** np.arange(length))

    def _samples(self, batch: Transitions, env: VecNormalize | None) -> Any:
        self._finish(batch, env)
        obs, next_obs, tensor = batch.obs, batch.next_obs, torch.from_numpy
        if env is not None:
            obs, next_obs = env.normalize_obs(obs), env.normalize_obs(next_obs)
        kind: Any = ReplayBufferSamples
        if isinstance(obs, dict):
            kind = DictReplayBufferSamples
            obs, next_obs = ({key: tensor(leaf) for key, leaf in x.items()} for x in (obs, next_obs))
        else:
            obs, next_obs = tensor(obs), tensor(next_obs)
        samples = kind(
            obs,
            tensor(batch.action),
            next_obs,
            tensor(batch.terminated.astype(np.float32)[:, None]),
            tensor(batch.reward[:, None]),
            # SB3 leaves terminations to `dones`, and without `discounts` uses the model's gamma.
            None if self.n_steps == 1 else tensor(np.float32(self.gamma ** batch.steps[:, None])),
        )
        return samples if self.device == _CPU else to_torch(samples, self.device)
