"""rsl_rl 6.1: the replay buffer of its SAC, and the rollout storage of its PPO.

Its n-step sums and advantages are made by methods of the algorithms. Those are called here on a stand-in that has no
networks, so that the timed code is rsl_rl's own.
"""

from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any

import torch
from optree import tree_map
from rsl_rl.algorithms import PPO, SAC
from rsl_rl.storage import ReplayBuffer, RolloutStorage
from tensordict import TensorDict

from benchmarks import data
from benchmarks.data import GAE_LAMBDA, GAMMA
from benchmarks.libraries import torch_loop
from replaybank import Step

NAME = "rsl_rl"


def _groups(obs: Any, lead: torch.Size) -> TensorDict:
    return TensorDict(obs if isinstance(obs, dict) else {"policy": obs}, batch_size=lead)


def _transition(step: Step, done: torch.Tensor) -> ReplayBuffer.Transition:
    transition, lead = ReplayBuffer.Transition(), step.reward.shape
    transition.observations, transition.next_observations = (
        _groups(step.obs, lead),
        _groups(step.next_obs, lead),
    )
    transition.actions, transition.rewards = step.action, step.reward
    transition.dones, transition.terminated = done, step.terminated
    return transition


def _nbytes(storage: Any) -> int:
    held = [each for value in vars(storage).values() for each in (value if type(value) is tuple else [value])]
    return sum(x.bytes() if isinstance(x, TensorDict) else getattr(x, "nbytes", 0) for x in held)


def transitions(
    tape: Step, slots: int, batch: int, draws: int, n_step: int, for_capture: bool = False
) -> torch_loop.Buffer:
    """With `for_capture` the inputs are plain trees of tensors. Wrapping them costs a replayed graph nothing."""
    tape = tape if data.num_envs(tape) else tree_map(lambda leaf: leaf[:, None], tape)
    envs, device = tape.reward.shape[1], tape.reward.device
    steps = [(step, data.done(step)) for step in torch_loop.one_by_one(tape)]
    buffer = ReplayBuffer(envs, slots * envs, device=str(device))
    buffer.add_transition(_transition(*steps[0]))  # This allocates. It has no bulk write, so fill it by hand.
    buffer.clear()
    for lap in torch_loop.laps(tape, slots):
        for name, field in vars(_transition(lap, data.done(lap))).items():
            getattr(buffer, name)[buffer.num_steps : buffer.num_steps + len(steps)] = field
        buffer.num_steps += len(steps)
    buffer._num_steps_tensor.fill_(slots)

    discounts = GAMMA ** torch.arange(n_step + 1, dtype=torch.float32, device=device)
    sac = SimpleNamespace(
        storage=buffer, batch_size=batch, num_return_steps=n_step, _discounts=discounts, symmetry=None
    )

    def iteration(given: Any) -> list[Any]:
        buffer.add_transition(_transition(*given) if for_capture else given)
        return [SAC._sample_batch(sac) for _ in range(draws)]

    def check(got: Any) -> None:
        like = _transition(*steps[0])
        for name in "observations", "next_observations":
            torch_loop.expect(getattr(got, name), getattr(like, name)[0].to_dict(), batch)
        torch_loop.expect(vars(got), {"actions": like.actions[0], "rewards": like.rewards[0]}, batch)

    inputs = steps if for_capture else [_transition(*step) for step in steps]
    return torch_loop.Buffer(NAME, inputs, iteration, check, nbytes=_nbytes(buffer))


class _Critic:
    """Has no weights and no recurrent state."""

    def __call__(self, obs: TensorDict) -> torch.Tensor:
        return obs["critic"][:, :1]

    def get_hidden_state(self) -> None: ...

    def reset(self, *_: Any, **__: Any) -> None: ...


def rollouts(tape: Step, length: int, epochs: int, batches: int) -> torch_loop.Learner:
    """It bootstraps a time limit from the value before the step, and keeps one order for all epochs."""
    steps, envs = torch_loop.one_by_one(tape), tape.reward.shape[1:]
    storage = RolloutStorage(
        "rl", *envs, length, _groups(steps[0].obs, envs), tape.action.shape[2:], str(tape.reward.device)
    )
    ppo = SimpleNamespace(storage=storage, transition=RolloutStorage.Transition(), device=storage.device)
    ppo.actor = ppo.critic = _Critic()
    ppo.gamma, ppo.lam, ppo.rnd, ppo.normalize_advantage_per_mini_batch = GAMMA, GAE_LAMBDA, None, True
    following: Callable[[], Any] = data.looped(
        (step, _groups(step.obs, envs), _groups(step.next_obs, envs), data.done(step)) for step in steps
    )

    def learn() -> Iterator[Any]:
        for _ in range(length):
            step, obs, next_obs, done = following()
            transition = ppo.transition
            transition.observations, transition.actions, transition.values = obs, step.action, ppo.critic(obs)
            transition.actions_log_prob = step.extras["log_prob"]
            transition.distribution_params = step.extras["mean"], step.extras["std"]
            PPO.process_env_step(ppo, next_obs, step.reward, done, {"time_outs": step.truncated})
        PPO.compute_returns(ppo, next_obs)
        yield from storage.mini_batch_generator(batches, epochs)
        storage.clear()

    def fields(got: Any) -> Any:
        return {**got.observations, "action": got.actions, "advantage": got.advantages}

    return torch_loop.Learner(NAME, learn, fields, lambda: _nbytes(storage))
