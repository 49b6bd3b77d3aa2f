"""A sampling rule of one's own, under `jit` and `vmap`, in `torch.compile`, and in calls that compile themselves."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from support import JAX, TORCH, Pair, Rows, assert_shares
from support.graphs import without_a_compiler
from support.torch_adapter import DEVICE, to_numpy

import replaybank.torch as rbt

AGES, ENVS = np.int32([0, 2, 1, 3, -1, 0, 0]), np.int32([0, 0, 1, 0, 1, 2, -1])
NUMBERS = [7, 3, 2, 0, 0, 0, 0]
"""What `two_envs` stores at those places. The last four name no step, and the last two no env."""


def two_envs(runtime, **options):
    """Env 0 holds the rows 3, 5 and 7, and env 1 the rows 2 and 4."""
    source = Rows(2)
    pair = Pair.make(runtime, "SequenceBuffer", 6, 2, example=source.example, **options)
    source.play(pair, ["..", "..", ".-", ".-"])
    return pair


def test_on_jax_a_rule_runs_under_jit_and_vmap_and_a_traced_env_out_of_range_gives_a_null_id():
    pair = two_envs(JAX)
    buffer, state = pair.buffer.buffer, pair.buffer.state

    def rule(state, key, age, env):
        ids, drawn = buffer.ids_at(state, age, env), buffer.sample_ids(state, key, 100)
        later, _ = buffer.future_ids(state, key, ids, decay=1.0, overflow="clip")
        waiting = buffer.backlog(state, buffer.cursor(state, at="newest"))
        ages = buffer.age(state, ids), buffer.age(state, later)
        return buffer.get(state, ids, 1).data["n"][0], ages, buffer.sizes(state), waiting, drawn

    states = jax.tree.map(lambda leaf: jnp.stack([leaf] * len(AGES)), state)
    keys = jax.random.split(jax.random.key(0), len(AGES))
    numbers, (ages, later), sizes, waiting, drawn = jax.jit(jax.vmap(rule))(states, keys, AGES, ENVS)
    assert numbers.tolist() == NUMBERS and ages.tolist() == [0, 2, 1, -1, -1, -1, -1]
    assert later.tolist() == [0, 0, 0, -1, -1, -1, -1]
    assert sizes.tolist() == [[3, 2]] * len(AGES) and not waiting.any()
    assert_shares(pair.entries(drawn), pair.model.shares())
    with pytest.raises(TypeError, match="age: expected integers, got float32"):
        jax.jit(buffer.ids_at)(state, 0.5, 0)
    with pytest.raises(ValueError, match="env: expected numbers from 0 to 1, got 2"):
        buffer.ids_at(state, jnp.asarray(AGES), jnp.asarray(ENVS))


def test_on_jax_a_traced_age_of_64_bits_does_not_wrap():
    with jax.enable_x64(True):
        held = two_envs(JAX).buffer
        ids = jax.jit(held.buffer.ids_at)(held.state, np.int64([2**32, 0, 0]), np.int64([0, 2**32, 0]))
        assert held.age(ids).tolist() == [-1, -1, 0]


def torch_rule(buffer, age, env):
    ids = buffer.ids_at(age, env)
    later, _ = buffer.future_ids(ids, decay=1.0, overflow="clip")
    waiting = buffer.backlog(buffer.cursor(at="newest"))
    ages = (
        buffer.age(ids),
        buffer.age(later),
        buffer.age(buffer.ids_at(2, env)),
        buffer.age(buffer.ids_at(age, 1)),
    )
    return buffer.get(ids, 1).data["n"][:, 0], ages, buffer.sizes(), waiting, buffer.sample_ids(500)


def check_torch_rule(pair, run, count):
    age, env = (torch.tensor(each[:count], device=DEVICE) for each in (AGES, ENVS))
    numbers, ages, sizes, waiting, drawn = to_numpy(run(pair.buffer.buffer, age, env))
    expected = [
        [0, 2, 1, -1, -1, -1, -1],
        [0, 0, 0, -1, -1, -1, -1],
        [2, 2, -1, 2, -1, -1, -1],
        [0, -1, 1, -1, -1, 0, 0],
    ]
    assert numbers.tolist() == NUMBERS[:count] and np.array_equal(ages, np.array(expected)[:, :count])
    assert sizes.tolist() == [3, 2] and not waiting.any()
    assert_shares(pair.entries(drawn), pair.model.shares())


def test_on_pytorch_a_rule_traces_as_one_graph_and_an_env_out_of_range_gives_a_null_id(one_compilation):
    check_torch_rule(two_envs(TORCH), torch.compile(torch_rule, fullgraph=True, backend="eager"), len(AGES))


@pytest.mark.filterwarnings("error:A repeated call")
def test_on_pytorch_the_calls_of_a_rule_compile_themselves(monkeypatch):
    without_a_compiler(monkeypatch, graphs=True)
    pair = two_envs(TORCH, compiled=True)
    for _ in range(4):
        check_torch_rule(pair, torch_rule, 5)


def test_on_pytorch_a_rule_looks_at_no_value():
    buffer = rbt.SequenceBuffer(6, 2, example=Rows(2).example, device="meta")
    age = torch.zeros(5, dtype=torch.int64, device="meta")
    assert torch_rule(buffer, age, age)[0].shape == (5,)
    with pytest.raises(TypeError, match=r"age: expected integers, got torch\.float32"):
        buffer.ids_at(age.float(), age)
