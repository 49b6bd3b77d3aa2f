"""What goes in comes out: any dtype, structure and kind of array."""

import collections
import typing

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import optree
import pytest
import torch
from support import HOST, JAX, Item, NStep, Rows, Steps, Window, assert_same, stack, step, take
from support.trees import fields

import replaybank as rb

NARROW = ["bool", "int8", "uint8", "int16", "uint16", "int32", "uint32", "float16", "float32", "complex64"]
NARROW += [ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn]
WIDE = ["int64", "uint64", "float64", "complex128"]


def any_bits(dtypes, count):
    """Random bit patterns, led by all ones (a NaN with a payload), -0.0 and the least subnormal."""
    rng, tree = np.random.default_rng(0), {}
    for dtype in map(np.dtype, dtypes):
        raw = rng.integers(256, size=(count, 3, dtype.itemsize), dtype=np.uint8)
        raw[0], raw[0, 0], raw[0, 1, -1], raw[0, 2, 0] = 0, 255, 128, 1
        tree[dtype.name] = (raw % 2 if dtype.kind == "b" else raw).view(dtype)[..., 0]
    return tree


def check_items_keep_their_bits(runtime, dtypes):
    items = any_bits(dtypes, 64)
    buffer = runtime.ItemBuffer(64, example=take(items, 0))
    buffer.extend(items)
    assert_same(buffer.contents(), items)
    assert_same(buffer.get(buffer.ids()).data, items)
    buffer.update(buffer.ids()[::-1], items)
    assert_same(buffer.contents(), take(items, slice(None, None, -1)))


def check_steps_keep_their_bits(runtime, dtypes):
    values = any_bits(dtypes, 9)
    obs, next_obs = take(values, slice(8)), take(values, slice(1, 9))
    steps = stack([step(0, 0)] * 8)._replace(obs=obs, action=obs, next_obs=next_obs)
    buffer = runtime.ReplayBuffer(8, example=take(steps, 0))
    for t in range(8):
        buffer.add(take(steps, t))
    assert_same(buffer.contents(), steps)
    batch = buffer.get(buffer.ids(), gamma=0.5)
    assert_same([batch.obs, batch.action, batch.next_obs], [obs, obs, next_obs])
    assert not batch.done.any()


@pytest.mark.parametrize("check", [check_items_keep_their_bits, check_steps_keep_their_bits])
def test_every_dtype_comes_back_bit_for_bit(runtime, check):
    check(runtime, NARROW if runtime.is_jax else NARROW + WIDE)


@pytest.mark.parametrize("check", [check_items_keep_their_bits, check_steps_keep_their_bits])
def test_64_bit_dtypes_come_back_from_jax_with_x64(x64, check):
    check(JAX, [*WIDE, "uint8"])


def test_host_copies_fields_of_every_size_to_the_byte():
    # A copy is made in one of several ways, chosen by powers of two of its size.
    sizes = sorted(
        {max(2**power + near, 0) for power in range(14) for near in (-2, -1, 0, 1)} | {24, 100, 383}
    )
    rng = np.random.default_rng(0)
    values = {size: rng.integers(1, 256, (6, size), np.uint8) for size in sizes}
    obs, next_obs = take(values, slice(5)), take(values, slice(1, 6))
    steps = stack([step(0, 0)] * 5)._replace(obs=obs, action=obs, next_obs=next_obs)
    buffer = rb.ReplayBuffer(4)
    buffer.extend(take(steps, slice(3)))
    for t in (3, 4):
        buffer.add(take(steps, t))
    assert_same(buffer.contents(), take(steps, slice(1, 5)))


@pytest.mark.parametrize("dtype", [np.uint8, ml_dtypes.bfloat16])
@pytest.mark.parametrize("stack_axis", [0, -1])
def test_host_takes_a_large_array_in_any_memory_order(dtype, stack_axis):
    images = np.random.default_rng(0).integers(256, size=(4, 40, 40, 4)).astype(dtype)
    forms = (
        images[0],
        np.asfortranarray(images[1]),
        images[2, ::-1],
        np.broadcast_to(images[3, 0], (40, 40, 4)),
    )
    steps = [step(0, 0)._replace(obs=form, next_obs=form) for form in forms]
    buffer = rb.ReplayBuffer(4, frame_stack=4, stack_axis=stack_axis)
    for each in steps:
        buffer.add(each)
    assert_same(buffer.contents(), stack(steps))


def test_host_narrows_float64_arrays_as_numpy_does_and_names_their_own_dtype_in_an_error():
    buffer, wide = rb.ItemBuffer(6, 3, example=np.zeros(2, np.float32)), np.arange(6).reshape(2, 3) / 7
    buffer.add(wide.T)
    buffer.add(wide.reshape(3, 2).astype(">f8"))
    expected = np.stack([wide.T, wide.reshape(3, 2)], axis=1).reshape(6, 2)
    assert_same(buffer.contents(), expected.astype(np.float32))
    with pytest.raises(ValueError, match=r"got float64\[2, 3\]"):
        buffer.add(wide)


def test_host_keeps_python_scalars_exactly():
    buffer = rb.ItemBuffer(2)
    buffer.add({"big": 2**53 + 1, "flag": True, "zero": -0.0})
    expected = {"big": np.int64([2**53 + 1]), "flag": np.bool_([True]), "zero": np.float64([-0.0])}
    assert_same(buffer.contents(), expected)


@pytest.mark.parametrize(
    ("dtype", "value"),
    [
        (np.float32, np.float64(0.1)),
        (np.float32, 3),
        (np.float32, np.int64(3)),
        (np.float32, True),
        (np.float16, np.float32(0.1)),
        (np.uint8, 255),
        (np.uint8, np.int64(255)),
        (np.int8, np.uint32(127)),
        (np.int32, np.int64(-(2**31))),
        (np.uint32, 2**32 - 1),
    ],
    ids=repr,
)
def test_value_that_fits_is_stored_in_the_dtype_of_the_example(runtime, dtype, value):
    buffer = runtime.ItemBuffer(2, example=dtype(0))
    buffer.add(value)
    assert_same(buffer.contents(), np.array([value], dtype))


class Pose(typing.NamedTuple):
    position: object
    angle: object


def test_any_nesting_comes_back_in_its_own_structure(runtime):
    def item(n):
        pose = Pose(np.float32([n, n]), np.int8(n))
        ordered = collections.OrderedDict(z=np.int32(n), a=np.float32(-n))
        empty = {"none": None, "dict": {}, "tuple": (), "array": np.zeros((0, 2), np.float32)}
        return {"pose": pose, "list": [np.uint8([n]), (np.int16(n),)], "ordered": ordered, "empty": empty}

    buffer = runtime.ItemBuffer(2, example=item(0))
    buffer.add(item(1))
    buffer.add(dict(reversed(item(2).items())))
    assert_same(buffer.contents(), stack([item(1), item(2)]))
    assert_same(buffer.get(buffer.ids()).data, stack([item(1), item(2)]))


def test_even_list_of_numbers_is_an_array_and_any_other_list_a_container(runtime):
    item = {"even": [[1.0, 2.0], [3.0, 4.0]], "ragged": [[1.0], [2.0, 3.0]], "arrays": [np.float32([1])] * 2}
    buffer = runtime.ItemBuffer(2, example=item)
    buffer.add(item)
    real = np.float32 if runtime.is_jax else np.float64
    expected = {"even": real(item["even"]), "ragged": [real([1]), real([2, 3])], "arrays": item["arrays"]}
    assert_same(buffer.contents(), stack([expected]))


def test_example_may_be_only_a_shape_and_dtype(runtime):
    buffer = runtime.ItemBuffer(2, example={"x": jax.ShapeDtypeStruct((2,), jnp.uint8)})
    buffer.add({"x": [1, 2]})
    assert_same(buffer.contents(), {"x": np.uint8([[1, 2]])})


def read_only(array):
    array = np.array(array)
    array.flags.writeable = False
    return array


KINDS = {
    "list": lambda a: a.tolist(),
    "list of arrays": lambda a: list(a) if a.ndim else a,
    "torch": torch.tensor,
    "torch with gradient": lambda a: torch.tensor(a, requires_grad=a.dtype.kind == "f"),
    "torch transposed": lambda a: torch.tensor(a.T.copy()).permute(tuple(range(a.ndim))[::-1]),
    "jax": jnp.array,
    "fortran order": lambda a: np.array(a, order="F"),
    "strided": lambda a: np.stack([a, a], -1)[..., 0],
    "reversed": lambda a: np.flip(np.flip(a).copy()),
    "read-only": read_only,
    "big-endian": lambda a: a.astype(a.dtype.newbyteorder(">")),
}


@pytest.mark.parametrize("convert", KINDS.values(), ids=KINDS)
def test_every_kind_of_array_is_ordinary_input(runtime, convert):
    def given(tree):
        return optree.tree_map(lambda leaf: convert(np.asarray(leaf)), tree)

    source = Steps(2, lambda frames: np.float32([frames, np.negative(frames)]).T, depth=2)
    buffer = runtime.ReplayBuffer(6, 2, 2, example=source.example, sampler=rb.Prioritized())
    steps, mask, _ = source.many(["..", "T-", "U."])
    priority = np.float32([[1, 2], [3, 4], [5, 6]])
    buffer.add(given(take(steps, 0)), given(mask[0]), priority=given(priority[0]))
    buffer.extend(given(take(steps, slice(1, 3))), given(mask[1:]), priority=given(priority[1:]))
    assert_same(buffer.contents(), take(steps, ([0, 1, 2, 0, 2], [0, 0, 0, 1, 1])))
    assert buffer.priorities(given(buffer.ids())).tolist() == [1, 3, 5, 2, 6]


def test_torch_bfloat16_keeps_its_bits(runtime):
    tensor = torch.tensor([0.1, -0.0, 3e38], dtype=torch.bfloat16)
    buffer = runtime.ItemBuffer(2, example=tensor)
    buffer.add(tensor)
    assert_same(buffer.contents(), tensor.view(torch.int16).numpy().view(ml_dtypes.bfloat16)[None])


def test_input_may_be_overwritten_once_it_is_added(runtime):
    array = np.ones(2**16, np.float32)
    buffer = runtime.ItemBuffer(8, example=array)
    for n in range(8):
        array[:] = n
        buffer.add(array)
    array[:] = -1
    assert_same(buffer.contents(), np.repeat(np.arange(8, dtype=np.float32)[:, None], 2**16, 1))


def test_env_that_reuses_one_array_cannot_hide_a_cut(runtime):
    buffer = runtime.ReplayBuffer(4, example=step(0, 0))
    shared = np.array(1, np.float32)
    buffer.add(step(0, 0)._replace(next_obs=shared))
    shared[...] = 100
    buffer.add(step(0, 101)._replace(obs=shared))
    assert_same(buffer.contents(), stack([step(0, 1), step(100, 101)]))


HOST_READS = [
    ("ItemBuffer", Rows(2, episodes=False), Item()),
    ("SequenceBuffer", Rows(2), Window(2, "pad")),
    ("ReplayBuffer", Steps(2), NStep(2)),
    ("ReplayBuffer", Steps(2), Window(2)),
]


@pytest.mark.parametrize(("kind", "source", "view"), HOST_READS)
def test_host_outputs_share_memory_with_nothing(kind, source, view):
    def leaves():
        ids = buffer.ids()
        records = view.sample(buffer, 4), view.get(buffer, ids)
        return optree.tree_leaves([buffer.contents(), ids, buffer.priorities(ids), *map(fields, records)])

    buffer = HOST.make(kind, 4, 2, example=source.example, sampler=rb.Prioritized())
    source.play(buffer, ["..", ".."])
    before = optree.tree_map(np.array, [buffer.contents(), buffer.ids()])
    arrays = leaves() + leaves()
    for index, array in enumerate(arrays):
        assert not any(np.shares_memory(array, other) for other in arrays[:index])
        array[...] = 1
    assert_same([buffer.contents(), buffer.ids()], before)


@pytest.mark.parametrize(("kind", "source", "view"), HOST_READS)
def test_host_batch_goes_straight_into_jit_and_torch(kind, source, view):
    buffer = HOST.make(kind, 4, 2, example=source.example)
    source.play(buffer, ["..", "T.", ".."])
    record = view.sample(buffer, 4)
    assert_same(jax.jit(lambda batch: batch)(record), record)
    assert_same(optree.tree_map(torch.from_numpy, fields(record)), fields(record))
    with pytest.raises(TypeError):
        iter(record)


@pytest.mark.parametrize("envs", [None, 2])
def test_one_priority_stands_for_a_whole_write(runtime, envs):
    buffer = runtime.ItemBuffer(12, envs, example=0.0, sampler=rb.Prioritized())
    lead = (envs,) if envs else ()
    buffer.extend(np.zeros((3, *lead)), priority=2.0)
    buffer.add(np.zeros(lead), priority=np.float64(5))
    buffer.extend(np.zeros((1, *lead)), priority=torch.tensor(7))
    assert buffer.priorities(buffer.ids()).tolist() == [2, 2, 2, 5, 7] * (envs or 1)


def test_priorities_may_come_as_a_column_but_not_as_one_number_for_a_batch(runtime):
    buffer = runtime.ItemBuffer(8, example=0.0, sampler=rb.Prioritized())
    buffer.extend(np.zeros(3), priority=np.float32([[1], [2], [3]]))
    assert buffer.priorities(buffer.ids()).tolist() == [1, 2, 3]
    buffer.update_priorities(buffer.ids(), np.float32([[6], [5], [4]]))
    with pytest.raises(ValueError, match="one for each id"):
        buffer.update_priorities(buffer.ids(), 2.0)
    assert buffer.priorities(buffer.ids()).tolist() == [6, 5, 4]


def steps_from_a_scan(length, envs):
    def turn(obs, _):
        return obs + 1, rb.Step(obs, obs, obs, obs + 1, obs < 0)

    return jax.lax.scan(turn, jnp.zeros(envs), length=length)[1]


def test_the_default_truncated_is_taken_as_a_scan_stacks_it(runtime):
    steps = steps_from_a_scan(3, 2)
    buffer = runtime.ReplayBuffer(8, 2, example=rb.Step(0.0, 0.0, 0.0, 0.0, False))
    buffer.extend(steps)
    with pytest.raises(ValueError, match=r"truncated: expected bool\[3, 2\], got bool\[3\]"):
        buffer.extend(steps._replace(truncated=np.array([False, True, False])))
    stored = buffer.contents()
    assert stored.obs.tolist() == [0, 1, 2, 0, 1, 2] and stored.truncated.tolist() == [False] * 6


def test_the_default_truncated_is_taken_from_a_scan_under_jit():
    buffer = JAX.module.ReplayBuffer(8, 2)
    state = buffer.init(rb.Step(0.0, 0.0, 0.0, 0.0, False))
    stored = buffer.contents(jax.jit(lambda state: buffer.extend(state, steps_from_a_scan(3, 2)))(state))
    assert stored.obs.tolist() == [0, 1, 2, 0, 1, 2] and stored.truncated.tolist() == [False] * 6


def test_huge_float64_view_of_the_wrong_shape_is_refused_before_it_is_cast():
    buffer = rb.ItemBuffer(8, example=np.zeros(2, np.float32))
    with pytest.raises(ValueError, match=r"item: expected float32\[2\], got float64"):
        buffer.add(np.broadcast_to(0.0, (10**15,)))
