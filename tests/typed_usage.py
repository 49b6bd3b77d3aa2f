"""Ordinary programs, which mypy checks in `make lint` and nothing runs.

`assert_type` says what an editor shows. A line with `type: ignore` is a mistake that must be found: mypy fails on
an ignore that it does not need.
"""

from typing import Any, assert_type

import jax
import numpy as np
import torch

import replaybank as rb
import replaybank.jax as rbx
import replaybank.torch as rbt
from replaybank import datasets
from replaybank.distributed import ReplayService
from replaybank.integrations import gymnasium, pettingzoo
from replaybank.integrations.torch import to_torch


def loss(batch: rb.Transitions) -> Any:
    """Without an array type, a record is any runtime's."""
    return batch.reward.to("cpu")


def on_the_host(step: rb.Step, errors: torch.Tensor, rng: np.random.Generator) -> None:
    buffer = rb.ReplayBuffer(100, 2, sampler=rb.Prioritized(), seed=rng)
    buffer.add(step, [True, False], priority=np.ones(2), env=np.arange(2))
    batch = buffer.sample(32, gamma=0.99)
    assert_type(batch, rb.Transitions[np.ndarray])
    assert_type(buffer.sample_sequences(4, 8).first, np.ndarray)
    assert_type(buffer.get_chunks(list(batch.ids), {"action": range(8)}).valid["action"], np.ndarray)
    assert_type(buffer.future_ids(buffer.ids()), tuple[np.ndarray, np.ndarray])
    assert_type(buffer.unread(buffer.cursor(), 4, 8)[1].skipped, np.ndarray)
    assert_type(buffer.age(buffer.ids_at(range(4), 0)), np.ndarray)
    assert_type(rb.ItemBuffer(8).sample(4), rb.Batch[np.ndarray])
    to_torch(batch).reward.to("cpu")
    buffer.update_priorities(to_torch(batch).ids, errors, mask=np.True_)
    loss(batch)
    batch.reward.to("cpu")  # type: ignore[attr-defined]
    buffer.add(step, {"env": True})  # type: ignore[arg-type]

    buffer.reseed([np.int64(1), 2])
    buffer.reseed(np.random.SeedSequence(0))
    buffer.reseed(0.5)  # type: ignore[arg-type]

    rollout = rb.RolloutBuffer(8).finish(torch.nn.Linear(4, 1), gamma=0.99, gae_lambda=0.95)
    assert_type(rollout.advantage, np.ndarray)
    assert_type(rb.minibatches(rollout, 4)[0].weight, np.ndarray)
    rb.gae([1.0], errors, rollout.value, [False], gamma=0.99, gae_lambda=0.95)


def loaded_on_the_host() -> tuple[rb.ItemBuffer, rb.SequenceBuffer, rb.ReplayBuffer]:
    loaded = rb.load("checkpoint", seed=0)
    loaded.add({"x": 1}, done=True)
    loaded.sample(32).data["x"]
    loaded.sample(32, gamma=0.99).reward.sum()
    assert_type(loaded.sample_sequences(4, 8), rb.Windows[np.ndarray] | Any)
    loaded.smaple(32)  # type: ignore[union-attr]
    return loaded, loaded, rb.attach("name")


def on_jax(step: rb.Step, key: jax.Array) -> None:
    buffer = rbx.ReplayBuffer(100, 2, sampler=rb.Prioritized())
    state = buffer.add(buffer.init(step), step, np.array([True, False]), priority=[1.0, 2.0])
    batch = buffer.sample(state, key, 32, gamma=jax.numpy.float32(0.99), beta=np.float32(0.5))
    assert_type(batch, rb.Transitions[jax.Array])
    assert_type(buffer.sample_chunks(state, key, 4, {"action": range(8)}).valid["action"], jax.Array)
    assert_type(batch.map(jax.numpy.zeros_like).weight, jax.Array)
    state = jax.lax.cond(buffer.can_sample(state), lambda: state, lambda: state)
    state = buffer.update_priorities(state, batch.ids, abs(batch.reward), mask=True)
    loss(batch)
    buffer.sample(state, 0, 32, gamma=0.99)  # type: ignore[arg-type]

    loaded, state = rbx.load("checkpoint")
    loaded.sample(loaded.add(state, {"x": 1}), key, 32).data["x"]
    buffer = loaded


def on_torch(step: rb.Step, mask: torch.Tensor) -> None:
    buffer = rbt.ReplayBuffer(100, 2, seed=torch.Generator())
    buffer.add(step, mask)
    batch = buffer.sample(32, gamma=0.99)
    assert_type(batch.reward, torch.Tensor)
    assert_type(batch.replace(reward=batch.reward.clamp(-1, 1)).pin_memory(), rb.Transitions[torch.Tensor])
    assert_type(buffer.unread(buffer.cursor(), 4, 8)[0].first, torch.Tensor)
    assert_type(buffer.cursor().skipped, torch.Tensor)
    buffer.update(batch.ids, reward=batch.reward * 2, mask=False)
    loss(batch)
    _ = batch.rewards  # type: ignore[attr-defined]

    rollout = rbt.RolloutBuffer(8).finish(lambda obs: obs.sum(-1), gamma=0.99, gae_lambda=0.95)
    assert_type(rollout.advantage, torch.Tensor)
    assert_type(rbt.minibatches(rollout, 4)[0].weight, torch.Tensor)
    rbt.Mixture([buffer, rbt.load("checkpoint")], [0.5, 0.5]).sample(32, gamma=0.99).source.sum()


def mixtures(host: rb.Mixture, tensors: rbt.Mixture, pure: rbx.Mixture, key: jax.Array) -> None:
    """The arguments tell which record comes back, so a bare `Mixture` will do."""
    batch = host.sample(32, gamma=0.99, n_step=3)
    assert_type((batch.discount, batch.source), tuple[np.ndarray, np.ndarray])
    assert_type(host.get(batch.ids, 8, "pad").start, np.ndarray)
    assert_type(host.sample(32, beta=0.5).weight, np.ndarray)
    assert_type(host.sample_chunks(4, {"action": 0}).valid["action"], np.ndarray)
    assert_type(batch.map(torch.as_tensor).source, torch.Tensor)
    to_torch(batch).source.to("cpu")
    loss(batch)
    _ = host.sample(32).reward  # type: ignore[attr-defined]

    windows = tensors.sample(4, length=8)
    assert_type(to_torch(windows, "cpu").source, torch.Tensor)
    assert_type(tensors.get(windows.start, gamma=0.99).reward, torch.Tensor)
    assert_type(tensors.sample_sequences(4, 8).first, torch.Tensor)

    state = pure.init(None)
    drawn = pure.sample(state, key, 32, gamma=jax.numpy.asarray(0.99))
    assert_type(drawn.source, jax.Array)
    assert_type(pure.get(state, drawn.ids, 8).first, jax.Array)


def served(service: ReplayService) -> None:
    batch = service.writer(0).sample(32, gamma=0.99)
    assert_type(batch, rb.Transitions[np.ndarray])
    assert_type(service.sample(4, 8), rb.Windows[np.ndarray])
    assert_type(service.get(batch.ids), rb.Batch[np.ndarray])
    assert_type(service.get_sequences(batch.ids, 8), rb.Windows[np.ndarray])
    assert_type(service.priorities(batch.ids), np.ndarray)


def options_from_a_dict(mixture: rb.Mixture, service: ReplayService, options: dict[str, float]) -> None:
    """Nothing tells which record these give, so none is assumed."""
    assert_type(mixture.sample(32, **options), Any)
    assert_type(service.sample(32, **options), Any)


def stepped(env: Any, buffer: rb.ReplayBuffer) -> None:
    stepper = gymnasium.Stepper(env, device=torch.device("cpu"))
    obs, info = stepper.reset(seed=[0, None])
    assert_type(info, dict[str, Any] | Any)
    buffer.add(*stepper.step(obs), env=stepper.env_ids)
    stepper.reset(seed="0")  # type: ignore[arg-type]
    assert_type(pettingzoo.Stepper(env).alive, np.ndarray)


def offline(finding: datasets.Finding) -> None:
    dataset = datasets.read("data.hdf5", time_limit=1000, omit=["obs/image"], episodes=range(10))
    datasets.read(dataset, **finding.options)
    datasets.read(dataset, timelimit=1000)  # type: ignore[call-arg]
    assert_type(rb.ReplayBuffer.from_dataset(dataset, min_size=10), rb.ReplayBuffer)
    assert_type(rbx.ReplayBuffer.from_dataset(dataset), tuple[rbx.ReplayBuffer, rbx.State])
