"""`finish(copy=False)`, `next_obs=False` and a rollout buffer's own `minibatches`, against the rows that were added."""

import copy
import pickle
import tracemalloc

import numpy as np
import optree
import pytest
import torch
from support import assert_same, take

import replaybank as rb
import replaybank.torch as rbt
from replaybank.core.records import NAMESPACE

PLAIN = {"gamma": 1, "gae_lambda": 1}
TIME, ENVS = 5, 3
pytestmark = pytest.mark.parametrize("module", [rb, rbt], ids=["host", "torch"])


def arrays(tree):
    return optree.tree_map(np.asarray, tree, namespace=NAMESPACE)


def rows(start=0):
    """Return `[time, env]` steps with stacks of two frames, and a mask. Env 1 is truncated, and env 2 pauses."""
    frames = start + np.arange(1.0, (TIME + 2) * ENVS + 1, dtype=np.float32).reshape(-1, ENVS)
    stacks, number = np.stack([frames[:-1], frames[1:]], -1), frames[:TIME]
    truncated, mask = number == start + 5, number != start + 9
    obs, next_obs = (
        {"stack": stacks[:-1]},
        {"stack": stacks[1:] + 100 * truncated[..., None].astype(np.float32)},
    )
    return rb.Step(
        obs, number.astype(np.int64), number, next_obs, number < 0, truncated, {"log_prob": -number}
    ), mask


def filled(buffer, start=0):
    steps, mask = rows(start)
    for time in range(TIME):
        buffer.add(take(steps, time), mask[time], value=np.zeros(ENVS))
    return buffer


def new(module, **options):
    return filled(module.RolloutBuffer(TIME, ENVS, {"stack": 2}, **options))


def critic(obs):
    return obs["stack"][:, 1]


@pytest.mark.parametrize("next_obs", [True, False])
@pytest.mark.parametrize(("batch_axes", "size"), [((0, 1), 4), ((1,), 2)])
def test_minibatches_from_the_buffer_hold_each_added_step_once_and_zeros_elsewhere(
    module, batch_axes, size, next_obs
):
    buffer = new(module)
    buffer.finish(critic, **PLAIN)
    twin, (steps, mask) = copy.deepcopy(filled(buffer, 50)), rows(50)
    whole = arrays(twin.finish(critic, **PLAIN))
    rollout = buffer.finish(critic, **PLAIN, copy=False, next_obs=next_obs)
    assert rollout.steps.obs is rollout.steps.action is rollout.steps.next_obs is rollout.steps.extras is None

    steps, seen = steps if next_obs else steps._replace(next_obs=None), []
    for batch in map(arrays, buffer.minibatches(rollout, size, batch_axes=batch_axes)):
        index = {(0, 1): divmod(batch.ids, ENVS), (1,): (slice(None), batch.ids)}[batch_axes]
        real = batch.data.mask
        assert_same(take(batch.data.steps, real), take(take(steps, index), real))
        assert_same(batch.data.returns[real], whole.returns[index][real])
        assert not any(leaf[~real].any() for leaf in optree.tree_leaves(batch.data, namespace=NAMESPACE))
        seen += batch.data.steps.action[real].tolist()
    assert sorted(seen) == steps.action[mask].tolist()


def test_a_copied_rollout_can_leave_out_next_obs_and_still_bootstraps_from_it(module):
    rollout = arrays(new(module).finish(critic, gamma=1, gae_lambda=0, next_obs=False))
    steps, mask = rows()
    assert_same(take(rollout.steps, mask), take(steps._replace(next_obs=None), mask))
    assert rollout.returns[1, 1] == 5 + 111  # The reward, and the newest frame of the final observation.


def test_replaced_fields_are_dealt_and_batches_outlast_later_writes(module):
    buffer = new(module)
    rollout = buffer.finish(critic, **PLAIN, copy=False)
    steps = rollout.steps._replace(extras=2 * rollout.steps.reward)
    (batch,) = buffer.minibatches(rollout.replace(steps=steps, advantage=-steps.reward), 14, seed=0)
    filled(buffer, 50)
    got = arrays(batch.data)
    assert sorted(got.steps.obs["stack"][:, 0]) == [*range(1, 9), *range(10, 16)]
    assert got.steps.action.tolist() == (-got.advantage).tolist() == (got.steps.extras / 2).tolist()


@pytest.mark.parametrize(
    "write",
    [
        filled,
        lambda buffer: buffer.clear(),
        lambda buffer: filled(buffer).finish(critic, **PLAIN, copy=False),
    ],
    ids=["add", "clear", "finish"],
)
def test_after_a_write_the_rollout_is_refused_also_in_the_middle_of_a_pass(module, write):
    buffer = new(module)
    rollout = buffer.finish(critic, **PLAIN, copy=False)
    begun = buffer.minibatches(rollout, 4)
    next(begun)
    write(buffer)
    for call in lambda: next(begun), lambda: buffer.minibatches(rollout, 4):
        with pytest.raises(ValueError, match=r"no add or clear since.*copy=True"):
            call()


def test_another_buffers_rollout_a_copied_one_and_odd_options_are_refused(module):
    one, other = new(module), new(module)
    for name in "copy", "next_obs":
        with pytest.raises(TypeError, match=name):
            one.finish(critic, **PLAIN, **{name: "no"})
    rollout, copied = one.finish(critic, **PLAIN, copy=False), other.finish(critic, **PLAIN)
    for buffer, given in (other, copied), (other, rollout), (one, copied), (one, rollout.steps):
        with pytest.raises(ValueError, match=r"last finish\(copy=False\)"):
            buffer.minibatches(given, 4)


def test_a_buffer_pickled_with_its_uncopied_rollout_deals_it_also_without_an_env_axis(module):
    buffer = module.RolloutBuffer(2)
    for obs in 1.0, 2.0:
        buffer.add(rb.Step(obs, 0, 1, obs + 1, False), value=0)
    buffer, rollout = pickle.loads(pickle.dumps((buffer, buffer.finish(0, **PLAIN, copy=False))))
    (batch,) = buffer.minibatches(rollout, 3, batch_axes=(0,))
    got = zip(batch.data.steps.obs.tolist(), batch.data.returns.tolist(), strict=True)
    assert sorted(got) == [(0, 0), (1, 2), (2, 1)]


def largest_allocation(module, call):
    if module is rbt:
        with torch.profiler.profile(profile_memory=True, acc_events=True) as profile:
            call()
        return max(event.self_cpu_memory_usage for event in profile.events())
    tracemalloc.start()
    try:
        call()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_no_more_than_a_minibatch_of_observations_is_copied_at_a_time(module):
    buffer, obs, zeros = module.RolloutBuffer(32, 4), np.ones((4, 10_000), np.float32), np.zeros(4)
    for _ in range(32):
        buffer.add(rb.Step(obs, zeros, zeros, obs, zeros > 0), value=zeros)

    def learn():
        rollout = buffer.finish(lambda obs: obs[:, 0], **PLAIN, copy=False, next_obs=False)
        assert (
            sum(float(batch.data.steps.obs.sum()) for batch in buffer.minibatches(rollout, 4))
            == 32 * obs.size
        )

    assert obs.nbytes <= largest_allocation(module, learn) < 4 * obs.nbytes
