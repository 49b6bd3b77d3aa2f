"""The buffers beside what users have around them: strict JAX settings, their own functions, scarce memory."""

import dataclasses
import pickle
import subprocess
import sys
from collections import OrderedDict

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import Steps, chain, stack, step
from support.streams import with_goals

import replaybank as rb
import replaybank.jax as rbx
from replaybank.core import memory


def test_jax_buffer_that_is_full_below_its_min_size_can_sample():
    buffer = rbx.ReplayBuffer(32, min_size=30, episode_length=16)
    state = buffer.extend(buffer.init(step(0, 1)), stack([step(10 * n, 10 * n + 1) for n in range(40)]))
    assert buffer.size(state) < 30 and buffer.is_full(state) and buffer.can_sample(state)


def test_jax_buffers_work_under_strict_promotion_rules():
    source = Steps(2, with_goals, depth=2)
    buffer = rbx.ReplayBuffer(14, 2, sampler=rb.Prioritized())
    steps, mask, _ = source.many(["..", ".T", ".."])
    hindsight = rb.Hindsight(lambda achieved, desired: achieved[:, 0] - desired[:, 0])
    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        state = buffer.extend(buffer.init(source.example), steps, mask)
        batch = buffer.sample(state, jax.random.key(0), 4, gamma=0.5, n_step=2, hindsight=hindsight)
        state = buffer.update_priorities(state, batch.ids, jnp.ones(4))
        windows = buffer.sample_sequences(state, jax.random.key(0), 4, 2, "within")
        advantage, _ = rbx.gae([1, 2], [0, 0], [0, 0], [False, True], gamma=0.5, gae_lambda=1)
    assert batch.mask.all() and windows.mask.all() and advantage.tolist() == [2, 2]


def test_used_up_jax_state_is_refused_with_the_way_out():
    buffer = rbx.ItemBuffer(4)
    state = buffer.init(0)
    buffer.add(state, 1)
    for call in (lambda: buffer.add(state, 2), lambda: buffer.size(state)):
        with pytest.raises(ValueError, match=r"used up.*state = buffer\.add"):
            call()


def test_state_shared_under_vmap_is_not_used_up():
    buffer = rbx.ItemBuffer(4)
    state = buffer.init(0)
    states = jax.vmap(buffer.add, (None, 0))(state, jnp.array([5, 6]))
    assert buffer.size(state) == 0
    assert buffer.contents(jax.tree.map(lambda leaf: leaf[1], states)).tolist() == [6]


@dataclasses.dataclass
class Distance:
    """Works in place on the host, and has no hash."""

    scale: float

    def __call__(self, achieved, desired):
        achieved -= desired
        desired *= 0
        return self.scale * achieved


def test_reward_function_may_work_in_place_and_be_unhashable(runtime):
    def goals(achieved):
        return {"achieved_goal": achieved, "desired_goal": achieved * 0 + 9}

    steps = stack(chain(0, 1, 2, 3))
    steps = steps._replace(obs=goals(steps.obs), next_obs=goals(steps.next_obs))
    buffer = runtime.ReplayBuffer(4, example=jax.tree.map(lambda leaf: leaf[0], steps))
    buffer.extend(steps)
    for scale in (1.0, 2.0):
        batch = buffer.get(buffer.ids(), gamma=1.0, hindsight=rb.Hindsight(Distance(scale), "final", 1.0))
        assert batch.reward.tolist() == [-2 * scale, -scale, 0]
        assert batch.next_obs["achieved_goal"].tolist() == [1, 2, 3]
        assert batch.obs["desired_goal"].tolist() == [3, 3, 3]


def test_write_that_runs_out_of_memory_stores_whole_rows_of_time_and_says_how_many(monkeypatch):
    obs = np.arange(300 * 3 * 64.0).reshape(300, 3, 64)
    steps = rb.Step(obs, np.zeros((300, 3)), np.zeros((300, 3)), -obs - 1, np.zeros((300, 3), bool))
    buffer = rb.ReplayBuffer(900, 3, sampler=rb.Prioritized())
    buffer.extend(jax.tree.map(lambda leaf: leaf[:1] if np.ndim(leaf) else leaf, steps))
    buffer.clear()
    limit = buffer.nbytes + 100_000
    monkeypatch.setattr(memory, "machine_memory", lambda: limit)
    with pytest.raises(ValueError, match="bytes of memory") as refusal:
        buffer.extend(steps, priority=np.full((300, 3), 0.5))
    rows = len(buffer) // 3
    assert 0 < rows < 300 and f"first {3 * rows} steps" in refusal.value.__notes__[0]
    np.testing.assert_array_equal(buffer.contents().obs, obs[:rows].swapaxes(0, 1).reshape(-1, 64))
    assert (buffer.priorities(buffer.ids()) == 0.5).all()
    with pytest.raises(ValueError, match="bytes of memory"):
        buffer.add(jax.tree.map(lambda leaf: leaf[0] if np.ndim(leaf) else leaf, steps))
    assert len(buffer) == 3 * rows


def test_unpickled_batch_is_a_jax_pytree_though_jax_was_imported_last():
    buffer = rb.ItemBuffer(2)
    buffer.add(3.0)
    script = "import pickle, sys, replaybank, jax; print(len(jax.tree.leaves(pickle.load(sys.stdin.buffer))))"
    result = subprocess.run(
        [sys.executable, "-c", script], input=pickle.dumps(buffer.sample(2)), capture_output=True
    )
    assert result.stdout.split() == [b"4"]


def test_mixture_matches_an_ordered_dict_with_a_dict_by_key():
    plain, ordered = rb.ItemBuffer(2), rb.ItemBuffer(2)
    plain.add({"a": 1, "b": 2})
    ordered.add(OrderedDict(b=20, a=10))
    batch = rb.Mixture([plain, ordered], [0.5, 0.5]).sample(2)
    assert sorted(zip(batch.data["a"], batch.data["b"], strict=True)) == [(1, 2), (10, 20)]


def test_nan_in_a_masked_row_does_not_reach_vtrace_gradients():
    def total(value):
        ones, mask = jnp.ones(3), jnp.array([True, False, True])
        log_ratio, ended = jnp.array([0, jnp.nan, 0]), jnp.zeros(3, bool)
        return rbx.vtrace(ones, value, ones, log_ratio, ended, gamma=0.5, mask=mask, stop_gradient=False)[
            1
        ].sum()

    # Only the first return depends on a value: on the last, through that row's error.
    assert jax.grad(total)(jnp.zeros(3)).tolist() == [0, 0, -0.5]


def test_read_larger_than_memory_is_refused(monkeypatch):
    buffer = rb.ReplayBuffer(8)
    buffer.extend(stack(chain(0, 1, 2, 3)))
    monkeypatch.setattr(memory, "machine_memory", lambda: 1 << 20)
    for name, read in [
        ("batch_size", lambda: buffer.sample(1 << 20, gamma=1.0)),
        ("batch_size", lambda: buffer.sample_sequences(1 << 19, 2)),
        ("newest", lambda: buffer.ids(newest=1 << 20)),
    ]:
        with pytest.raises(ValueError, match=f"{name}: .* bytes of memory"):
            read()
