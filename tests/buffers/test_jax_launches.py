"""What a turn of a JAX loop launches on an H100.

Nothing is run, so these tests show launches, branches and copies of tables, but not time.
"""

import re

import jax
import numpy as np
import pytest
from support.xla import FOR_H100, compiled

import replaybank.jax as rbx
from benchmarks import data
from benchmarks.libraries import jax_rings

pytestmark = pytest.mark.skipif(not FOR_H100, reason="`make test-xla-gpu` runs these.")

# With one byte a slot as the limit, a copy of even the narrowest table shows.
CAPACITY = 2**22
ENVS, BATCH = 64, 256
STEP = data.part(data.episodes(ENVS, ENVS), 0)
LAUNCH_NOTHING = ("parameter", "constant", "tuple", "get-tuple-element", "bitcast")
FRAMES = np.zeros((ENVS, 4, 16, 16), np.uint8)
STACKED = STEP._replace(obs=FRAMES, next_obs=FRAMES)


def compile_loop(iteration, init, step):
    """Scan `iteration(state, step, key) -> (state, batch)`. The batch is carried, so all of it is computed."""

    def turn(carry, inputs):
        return iteration(carry[0], inputs[0], jax.random.wrap_key_data(inputs[1])), None

    inputs = step, jax.random.key_data(jax.random.key(0))
    carry = jax.eval_shape(lambda: turn((init(), None), inputs)[0])
    tape = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct((100, *leaf.shape), leaf.dtype), inputs)
    return compiled(lambda carry, tape: jax.lax.scan(turn, carry, tape)[0], carry, tape)


def launches(program):
    """List the operations in a turn of the program's loop, but for those that only name an array or wait for one."""
    text = program.as_text()
    body = re.search(r"body=(%[\w.-]+)", text[text.index("\nENTRY ") :])[1]
    lines = text[text.index(f"\n{body} (") :].split("\n}")[0].splitlines()[2:]
    names = [re.search(r" ([a-z-]+)\(", line)[1] for line in lines]
    return [name for name in names if name not in LAUNCH_NOTHING and not name.endswith("-done")]


def scratch_bytes(program):
    return program.memory_analysis().temp_size_in_bytes


def training(buffer, step, add_last=False, **read):
    def iteration(state, step, key):
        if not add_last:
            state = buffer.add(state, step)
        batch = buffer.sample(state, key, BATCH, **read)
        if isinstance(buffer.sampler, rbx.Prioritized):
            state = buffer.update_priorities(state, batch.ids, batch.weight + 1)
        return buffer.add(state, step) if add_last else state, batch

    return compile_loop(iteration, lambda: buffer.init(data.part(step, 0)), step)


def test_add_and_draw_launch_no_more_than_a_plain_ring():
    def empty_ring():
        tables = jax.tree.map(
            lambda new: jax.numpy.zeros((CAPACITY, *new.shape[1:]), new.dtype), data.columns(STEP)
        )
        return jax_rings.Ring(tables, np.int32(0), np.int32(0))

    def iteration(ring, step, key):
        ring = jax_rings.add(ring, data.columns(step))
        return ring, jax_rings.sample(ring, key, BATCH)

    plain = launches(compile_loop(iteration, empty_ring, STEP))
    program = training(rbx.ReplayBuffer(CAPACITY, ENVS), STEP, gamma=0.99)
    assert len(launches(program)) <= min(len(plain), 12)
    assert scratch_bytes(program) < CAPACITY


PRIORITIZED_STACKS = rbx.ReplayBuffer(CAPACITY, ENVS, 4, episode_length=64, sampler=rbx.Prioritized())
LOOPS = {
    "steps": (rbx.ReplayBuffer(CAPACITY, ENVS, episode_length=64), STEP, {"gamma": 0.99}),
    "prioritized stacks": (PRIORITIZED_STACKS, STACKED, {"gamma": 0.99, "n_step": 3}),
    "windows": (rbx.SequenceBuffer(CAPACITY, ENVS), data.row(STEP), {"length": 8}),
}


@pytest.mark.parametrize("add_last", [False, True], ids=["add first", "add last"])
@pytest.mark.parametrize("case", LOOPS)
def test_training_loop_copies_no_table_and_never_waits_for_a_branch(case, add_last):
    buffer, step, read = LOOPS[case]
    program = training(buffer, step, add_last, **read)
    assert scratch_bytes(program) < CAPACITY
    assert not {"conditional", "while"} & set(launches(program))


def test_advantages_take_a_turn_for_each_doubling_of_the_length():
    rollout = data.Rollout.make(128, ENVS)
    program = compiled(lambda arrays: rbx.gae(*arrays, gamma=0.99, gae_lambda=0.95), rollout.arguments())
    assert re.findall(r'"known_trip_count":\{"n":"(\d+)"', program.as_text()) == ["7"]
