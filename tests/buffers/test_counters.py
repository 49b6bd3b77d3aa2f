"""Write counters pass 2**31 and 2**32. No test can write that much, so these alone reach into the stores."""

from dataclasses import replace

import jax.numpy as jnp
import numpy as np
import pytest
from support import HOST, JAX, NStep, Pair, Steps, Window, assert_same
from support.checkpoints import load
from support.streams import with_goals

import replaybank as rb
from replaybank.host.buffer import engine_of
from replaybank.jax.format import to_state, to_store

GOALS = NStep(2, hindsight=rb.Hindsight(lambda achieved, desired: abs(achieved - desired).sum(-1), "episode"))


def skip_writes(runtime, buffer, count):
    """Make an empty buffer count `count` more writes in each env."""
    if runtime.is_jax:
        store = to_store(buffer.state)
        low, high = store.next_ids
        total = np.asarray(low, np.int64) + count
        store.next_ids = jnp.array(np.uint32(total)), high + np.int32(total >> 32)
        buffer.state = to_state(store)
    elif runtime.is_torch:
        buffer.buffer._store.next_ids += count
    else:
        engine_of(buffer).store.cursors["head"] += count
        buffer.clear()


def make(runtime, steps):
    # 5 slots, and 7 rows with the frames before them: neither divides a power of 2.
    stacks = {"observation": 2}
    return Pair.make(runtime, "ReplayBuffer", 10, 2, stacks, example=steps.example, sampler=rb.Prioritized())


@pytest.mark.parametrize("limit", [2**31, 2**32, 2**33])
def test_buffer_follows_the_model_while_its_counters_pass_a_limit(runtime, limit):
    steps = Steps(2, with_goals, depth=2)
    pair = make(runtime, steps)
    skip_writes(runtime, pair.buffer, limit - 4)
    for word in ["..", "..", ".-", "T.", "..", ".-", ".j", "..", "U.", "..", "..", ".."]:
        earlier = pair.slot_ids()
        steps.add(pair, word)
        pair.update_priorities(earlier, np.arange(1, 11, dtype=np.float32).reshape(5, 2))
        pair.check_contents()
        pair.check_get(NStep(3), earlier)
        pair.check_sample(Window(3, "align_end"), 256)
        pair.check_get(Window(3, "within"))
        pair.check_sample(GOALS, 256, ask=False)


@pytest.mark.parametrize("limit", [2**31, 2**32])
def test_checkpoints_of_steps_on_both_sides_of_a_limit_go_on_as_the_model_does(runtime, limit, tmp_path):
    steps = Steps(2, with_goals, depth=2)
    pair = make(runtime, steps)
    skip_writes(runtime, pair.buffer, limit - 3)
    for word in ["..", "x-", "T.", "..", ".j", "..", "..", "..", ".."]:
        steps.add(pair, word)
        pair.update_priorities(pair.slot_ids(), np.arange(1, 11, dtype=np.float32).reshape(5, 2))
        pair.buffer.save(tmp_path)
        pair.buffer = load(runtime, tmp_path)
        pair.learn_ids()
        pair.check_contents()
        pair.check_sample(Window(3, "align_end"), 256)


def test_id_from_exactly_2_to_the_32_writes_ago_is_stale(runtime):
    steps = Steps(2, with_goals, depth=2)
    pair = make(runtime, steps)
    steps.play(pair, [".."] * 5)
    stale = pair.slot_ids()
    pair.clear()
    skip_writes(runtime, pair.buffer, 2**32 - 5)
    steps.play(pair, [".."] * 5)
    pair.update_priorities(stale, np.full((5, 2), 9, np.float32))
    pair.check_contents()
    assert not pair.check_get(NStep(3), stale).mask.any()


def test_both_runtimes_give_the_same_ids_across_2_to_the_32():
    def ids(runtime):
        steps = Steps(2, with_goals, depth=2)
        pair = make(runtime, steps)
        skip_writes(runtime, pair.buffer, 2**32 - 2)
        steps.play(pair, [".."] * 4)
        return pair.buffer.ids(), pair.slot_ids()

    assert_same(ids(JAX), ids(HOST))


@pytest.mark.parametrize("each", [2**30 - 2, 2**30 - 1, 2**31 - 1, 2**32 - 1, 2**40])
@pytest.mark.parametrize("wide", [False, True])
def test_jax_num_added_stops_at_the_largest_int32_unless_x64_is_on(each, wide, request):
    if wide:
        request.getfixturevalue("x64")
    buffer = JAX.ItemBuffer(4, 2, example=np.int32(0))
    skip_writes(JAX, buffer, each)
    buffer.add(np.int32([1, 2]))
    assert buffer.num_added == min(2 * each + 2, 2**63 if wide else 2**31 - 1)


def test_jax_noticed_cuts_stop_at_the_largest_int32_and_disturb_nothing_else():
    steps = Steps(2, with_goals, depth=2)
    pair = make(JAX, steps)
    pair.buffer.state = to_state(replace(to_store(pair.buffer.state), noticed_cuts=jnp.int32([2**31 - 3, 0])))
    counts = []
    for word in ["..", "j.", "jj", "jj"]:
        steps.add(pair, word)
        counts.append(pair.buffer.noticed_cuts)
    assert counts == [2**31 - 3, 2**31 - 2, 2**31 - 1, 2**31 - 1]
    assert not pair.buffer.is_full()
    pair.check_contents()
