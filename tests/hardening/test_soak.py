"""Ten million steps through a small prioritized buffer of stacks, with a draw and an update after each write.

The stream repeats, but each step's action is its number, which says what all its other fields must be.
"""

import itertools
import tracemalloc

import jax
import jax.numpy as jnp
import numpy as np
from support import HOST, JAX, Steps, assert_same, assert_shares, take

import replaybank as rb
from replaybank.host.buffer import engine_of

ENVS, SLOTS, ROWS, PERIOD, BATCH = 8, 253, 200, 211, 64
TURNS = 10_000_000 // (ENVS * ROWS)
OPTIONS = {"frame_stack": 3, "sampler": rb.Prioritized(alpha=1.0, beta=1.0, eps=0.0)}


def make_stream():
    """One period and one write more of `[time, env]` steps, in episodes of about four."""
    words = np.random.default_rng(0).choice(list("." * 12 + "TUjox=K"), (PERIOD, ENVS))
    steps = Steps(ENVS, np.int32, depth=3).many(words)[0]._replace(extras=None)
    return take(steps, np.arange(PERIOD + ROWS) % PERIOD)


def numbers_of(turn):
    return turn * ROWS * ENVS + np.arange(ROWS * ENVS, dtype=np.int32).reshape(ROWS, ENVS)


def steps_at(stream, numbers):
    return jax.tree.map(lambda leaf: leaf[numbers // ENVS % PERIOD, numbers % ENVS], stream)


def priority_of(numbers, turn):
    """Huge and inexact until near the end, then small whole numbers: drift would swamp their exact sums."""
    scale = np.float32(np.pi * 1e15) * (turn < TURNS - 10) + np.float32(1)
    return ((numbers + turn) % 7).astype(np.float32) * scale


def count_wrong(stream, batch):
    due = steps_at(stream, batch.action)
    wrong = (batch.obs != due.obs).any(-1) | (batch.next_obs != due.next_obs).any(-1)
    return (wrong | (batch.reward != due.reward) | ~batch.mask | ~(batch.weight > 0)).sum()


def check_end(buffer, stream, drawn, levels):
    """`drawn` has the numbers that the last turns drew, and `levels` the tree as `[nodes, children]` arrays."""
    contents = buffer.contents()
    numbers = contents.action
    assert_same(contents, steps_at(stream, numbers)._replace(action=numbers))
    for env, last in enumerate(numbers_of(TURNS - 1)[-1]):
        own = numbers[numbers % ENVS == env]
        assert len(own) > SLOTS // 2 and own.tolist() == list(
            range(last - ENVS * (len(own) - 1), last + 1, ENVS)
        )

    latest = {}
    for turn, updated in enumerate(drawn, TURNS - len(drawn)):
        for given, when in ((numbers_of(turn).ravel(), turn), (updated, turn + 3)):
            latest.update(zip(given.tolist(), priority_of(given, when).tolist(), strict=True))
    priorities = {number: latest[number] for number in numbers.tolist()}
    assert buffer.priorities(buffer.ids()).tolist() == list(priorities.values())

    assert levels[-1].sum() == sum(priorities.values())
    for below, above in itertools.pairwise(levels):
        assert_same(above.ravel(), np.pad(below.sum(axis=1), (0, above.size - len(below))))
    batch = buffer.sample(100_000, gamma=0.5)
    assert_shares(batch.action, priorities)
    np.testing.assert_allclose(1 / batch.weight, [priorities[n] for n in batch.action.tolist()], rtol=1e-5)


def test_host_memory_stays_flat_and_draws_stay_exact():
    stream = make_stream()
    buffer = HOST.ReplayBuffer(ENVS * SLOTS, ENVS, example=take(stream, (0, 0)), **OPTIONS)
    drawn = np.zeros((TURNS, BATCH), np.int32)

    def run(turns):
        for turn in turns:
            start, numbers = turn * ROWS % PERIOD, numbers_of(turn)
            steps = take(stream, slice(start, start + ROWS))._replace(action=numbers)
            buffer.extend(steps, priority=priority_of(numbers, turn))
            batch = buffer.sample(BATCH, gamma=0.5)
            assert not count_wrong(stream, batch)
            buffer.update_priorities(batch.ids, priority_of(batch.action, turn + 3))
            drawn[turn] = batch.action

    run(range(PERIOD))
    nbytes = buffer.nbytes
    for turn in range(PERIOD, TURNS - 1000):
        run([turn])
        assert buffer.nbytes == nbytes
    tracemalloc.start()
    try:
        run(range(TURNS - 1000, TURNS - 900))
        before = tracemalloc.get_traced_memory()[0]
        run(range(TURNS - 900, TURNS))
        growth = tracemalloc.get_traced_memory()[0] - before
    finally:
        tracemalloc.stop()
    assert buffer.nbytes == nbytes
    assert growth < 900 * 24, "even the smallest object, kept once a turn, would come to this"

    *levels, root = engine_of(buffer).sampler.levels
    check_end(buffer, stream, drawn[-3:], [*(level.reshape(-1, 8) for level in levels), root[:, None]])


def test_jax_scan_keeps_its_size_and_draws_stay_exact():
    stream = make_stream()
    # Too little room for these episodes, so that frames are lapped all the time.
    held = JAX.ReplayBuffer(ENVS * SLOTS, ENVS, example=take(stream, (0, 0)), episode_length=4, **OPTIONS)
    buffer, table, nbytes = held.buffer, jax.tree.map(jnp.asarray, stream), held.nbytes

    def once(state, turn):
        numbers = numbers_of(turn)
        steps = jax.tree.map(
            lambda leaf: jax.lax.dynamic_slice_in_dim(leaf, turn * ROWS % PERIOD, ROWS), table
        )
        state = buffer.extend(state, steps._replace(action=numbers), priority=priority_of(numbers, turn))
        batch = buffer.sample(state, jax.random.key(turn), BATCH, gamma=0.5)
        state = buffer.update_priorities(state, batch.ids, priority_of(batch.action, turn + 3))
        return state, (batch.action, count_wrong(table, batch))

    held.state, (drawn, wrong) = jax.lax.scan(once, held.state, jnp.arange(TURNS, dtype=jnp.int32))
    assert not wrong.any()
    assert held.nbytes == nbytes and len(held) < ENVS * SLOTS
    check_end(held, stream, np.asarray(drawn[-3:]), list(map(np.asarray, held.state.priorities.levels)))
