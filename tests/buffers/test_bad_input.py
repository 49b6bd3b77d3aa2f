"""A refused call says where and why, and changes nothing."""

import contextlib

import numpy as np
import pytest
from support import HOST, JAX, Pair, Rows, Steps, assert_same, step, take

import replaybank as rb

KINDS = ["ItemBuffer", "SequenceBuffer", "ReplayBuffer"]
INT = np.int32(0)


@contextlib.contextmanager
def refused(buffer, *words):
    """Expect an error whose message has all of `words`, and that leaves `buffer` as it was."""

    def snapshot():
        prioritized = isinstance(buffer.sampler, rb.Prioritized)
        return buffer.contents(), buffer.ids(), buffer.priorities(buffer.ids()) if prioritized else None

    before = snapshot()
    with pytest.raises((ValueError, TypeError)) as caught:
        yield
    assert [word for word in words if word not in str(caught.value)] == [], caught.value
    assert_same(snapshot(), before)


def item(*lead, **changes):
    return {"a": np.ones((*lead, 2, 3), np.float32), "z": np.ones(lead, np.uint8)} | changes


@pytest.fixture
def items(runtime):
    """A full buffer, in which any partial write would destroy something."""
    buffer = runtime.ItemBuffer(2, example=item(), sampler=rb.Prioritized())
    buffer.extend(item(2, a=np.arange(12, dtype=np.float32).reshape(2, 2, 3), z=np.uint8([7, 8])))
    return buffer


BAD_ITEM_CALLS = {
    "integer mask": (lambda b: b.extend(item(1), [2]), ["mask", "bool"]),
    "mask of 0 and 1": (lambda b: b.extend(item(2), [1, 0]), ["mask", "bool"]),
    "float mask": (lambda b: b.extend(item(2), [1.0, 0.0]), ["mask", "bool"]),
    "short mask": (lambda b: b.extend(item(2), [True]), ["mask"]),
    "scalar mask for a batch": (lambda b: b.extend(item(2), True), ["mask"]),
    "batch mask for one item": (lambda b: b.add(item(), [True, True]), ["mask"]),
    "leaves of 2 and 1 rows": (lambda b: b.extend(item(2, z=np.uint8([1]))), ["'z'"]),
    "one item to extend": (lambda b: b.extend(item()), ["expected", "got"]),
    "a batch to add": (lambda b: b.add(item(1)), ["'a'", "[2, 3]", "[1, 2, 3]"]),
    "shape that would broadcast": (lambda b: b.add(item(a=np.ones((2, 1)))), ["'a'", "[2, 3]", "[2, 1]"]),
    "scalar that would broadcast": (lambda b: b.add(item(a=1.0)), ["'a'", "[2, 3]"]),
    "same size in another shape": (lambda b: b.add(item(a=np.ones((3, 2), np.float32))), ["'a'", "[3, 2]"]),
    "last field of the wrong shape": (lambda b: b.add(item(z=np.uint8([1, 2]))), ["'z'"]),
    "column for a scalar": (lambda b: b.add(item(z=np.uint8([1]))), ["'z'"]),
    "300 in uint8": (lambda b: b.add(item(z=300)), ["'z'", "uint8", "300"]),
    "-1 in uint8": (lambda b: b.add(item(z=-1)), ["'z'", "uint8", "-1"]),
    "int8 -1 in uint8": (lambda b: b.add(item(z=np.int8(-1))), ["'z'", "uint8"]),
    "2**32 + 1 in uint8": (lambda b: b.add(item(z=np.int64(2**32 + 1))), ["'z'", "uint8"]),
    "2**70 in uint8": (lambda b: b.add(item(z=2**70)), ["'z'"]),
    "300 late in a batch": (lambda b: b.extend(item(2, z=np.int64([1, 300]))), ["'z'", "uint8"]),
    "0.9 in uint8": (lambda b: b.add(item(z=0.9)), ["'z'", "uint8", "float"]),
    "whole float in uint8": (lambda b: b.add(item(z=np.float32(1))), ["'z'", "uint8", "float32"]),
    "complex in float": (lambda b: b.add(item(a=np.ones((2, 3), np.complex64))), ["'a'", "complex64"]),
    "text": (lambda b: b.add(item(z="1")), ["'z'"]),
    "None for an array": (lambda b: b.add(item(z=None)), ["'z'"]),
    "ragged list": (lambda b: b.add(item(a=[[1, 2, 3], [1]])), ["'a'"]),
    "dict for an array": (lambda b: b.add(item(z={"x": 1})), ["'z'"]),
    "missing key": (lambda b: b.add({"a": item()["a"]}), ["'z'"]),
    "extra key": (lambda b: b.add(item(extra=1)), ["extra"]),
    "renamed key": (lambda b: b.add({"a": item()["a"], "y": np.uint8(1)}), ["'z'"]),
    "tuple for a dict": (lambda b: b.add(tuple(item().values())), ["dict", "tuple"]),
    "batch of 0": (lambda b: b.sample(0), ["batch_size"]),
    "batch of 2.5": (lambda b: b.sample(2.5), ["batch_size"]),
    "negative beta": (lambda b: b.sample(1, beta=-0.1), ["beta"]),
    "negative newest": (lambda b: b.ids(newest=-1), ["newest"]),
    "ids of the wrong shape": (lambda b: b.get(np.int32([0, 1, 2])), ["ids"]),
    "float ids": (lambda b: b.get(np.float32(b.ids())), ["ids"]),
    "update of an unknown key": (lambda b: b.update(b.ids(), {"z": [1, 1], "y": [1, 1]}), ["'y'"]),
    "update with too few rows": (lambda b: b.update(b.ids(), item(2, z=np.uint8([1]))), ["'z'"]),
    "update that does not fit": (lambda b: b.update(b.ids(), item(2, z=[1, 300])), ["'z'"]),
    "scalar for priorities": (lambda b: b.update_priorities(b.ids(), 2.0), ["priorit"]),
    "too many priorities": (lambda b: b.update_priorities(b.ids(), [2.0] * 3), ["priorit"]),
    "row of priorities": (lambda b: b.update_priorities(b.ids(), np.ones((1, 2))), ["priorit"]),
    "priority of the wrong shape": (lambda b: b.extend(item(2), priority=[2.0]), ["priority"]),
    "good priority, bad item": (lambda b: b.add(item(z=300), priority=50.0), ["'z'"]),
}


@pytest.mark.parametrize(("call", "words"), BAD_ITEM_CALLS.values(), ids=BAD_ITEM_CALLS)
def test_bad_call_on_items_is_refused(items, call, words):
    with refused(items, *words):
        call(items)
    items.add(item())
    assert items.contents()["z"].tolist() == [8, 1]
    assert items.priorities(items.ids()).tolist() == [1, 1]


@pytest.mark.parametrize(
    ("dtype", "value"),
    [(np.int32, 0.5), (np.int32, 2**31), (np.int32, np.uint32(2**31)), (np.bool_, 2), (np.bool_, 0.5)],
    ids=repr,
)
def test_value_that_the_dtype_would_damage_is_refused(runtime, dtype, value):
    buffer = runtime.ItemBuffer(2, example=dtype(0))
    with refused(buffer, "expected", np.dtype(dtype).name):
        buffer.add(value)


def changed(**changes):
    return lambda buffer, good: buffer.add(good._replace(**changes))


def calling(method, *args, **options):
    return lambda buffer, good: getattr(buffer, method)(*args, **options)


BAD_STEP_CALLS = {
    "no env axis": (lambda b, good: b.add(take(good, 0)), ["step.obs", "num_envs=2"]),
    "no time axis": (lambda b, good: b.extend(good), ["step."]),
    "no Step": (lambda b, good: b.add(good._asdict()), ["Step"]),
    "three envs": (lambda b, good: b.add(take(good, [0, 1, 1])), ["step.obs"]),
    "bad next_obs": (changed(next_obs=np.ones((2, 3), np.float32)), ["step.next_obs", "[2, 2]", "[2, 3]"]),
    "one reward for all envs": (changed(reward=1.0), ["step.reward"]),
    "vector for a scalar reward": (changed(reward=np.ones((2, 2))), ["step.reward"]),
    "row for a column": (changed(reward=np.ones((1, 2))), ["step.reward"]),
    "one terminated for all envs": (changed(terminated=False), ["step.terminated"]),
    "one truncated for all envs": (changed(truncated=True), ["step.truncated"]),
    "flag of 2": (changed(terminated=[0, 2]), ["step.terminated"]),
    "flag of 0.5": (changed(truncated=[0.5, 0.0]), ["step.truncated"]),
    "flag of NaN": (changed(terminated=[np.nan, 0.0]), ["step.terminated"]),
    "float action": (changed(action=[0.5, 1.0]), ["step.action"]),
    "extras left out": (changed(extras=None), ["step.extras"]),
    "bad last field": (changed(extras={"n": [1, 2], "state": [1.0, 2.0]}), ["step.extras['state']"]),
    "mask for three envs": (lambda b, good: b.add(good, [True] * 3), ["mask"]),
    "cut by env index": (calling("cut", [0, 1]), ["mask"]),
    "cut for one env": (calling("cut", [True]), ["mask"]),
    "no gamma": (calling("sample", 1), ["gamma"]),
    "gamma above 1": (calling("sample", 1, gamma=1.5), ["gamma", "1.5"]),
    "negative gamma": (calling("sample", 1, gamma=-0.1), ["gamma"]),
    "NaN gamma": (calling("sample", 1, gamma=np.nan), ["gamma"]),
    "n_step 0": (calling("sample", 1, gamma=0.5, n_step=0), ["n_step"]),
    "n_step 1.5": (calling("sample", 1, gamma=0.5, n_step=1.5), ["n_step"]),
    "hindsight of the wrong type": (calling("sample", 1, gamma=0.5, hindsight="future"), ["hindsight"]),
    "window longer than the slots": (calling("sample_sequences", 1, 4), ["length", "3", "4"]),
    "unknown boundaries": (calling("sample_sequences", 1, 2, "inside"), ["boundaries", "inside", "within"]),
    "update outside extras": (lambda b, good: b.update(b.ids()[:2], {"reward": good.reward}), ["reward"]),
    "beta when uniform": (calling("sample", 1, gamma=0.5, beta=0.4), ["Prioritized"]),
    "priority when uniform": (lambda b, good: b.add(good, priority=[1.0, 1.0]), ["Prioritized"]),
    "priorities when uniform": (lambda b, good: b.priorities(b.ids()), ["Prioritized"]),
    "update_priorities when uniform": (
        lambda b, good: b.update_priorities(b.ids(), np.ones(6)),
        ["Prioritized"],
    ),
}


@pytest.mark.parametrize(("call", "words"), BAD_STEP_CALLS.values(), ids=BAD_STEP_CALLS)
def test_bad_call_on_steps_is_refused_and_the_episodes_go_on(runtime, call, words):
    steps = Steps(2)
    pair = Pair.make(runtime, "ReplayBuffer", 6, 2, example=steps.example)
    steps.play(pair, [".."] * 3)
    with refused(pair.buffer, *words):
        call(pair.buffer, Steps(2).one("..")[0])
    steps.play(pair, [".."])
    pair.check_contents()
    assert not pair.buffer.get(pair.slot_ids(), gamma=0.5).done.any()


BAD_ROW_CALLS = {
    "one done for all envs": (lambda b, row: b.add(row, done=True), ["done"]),
    "done for two envs": (lambda b, row: b.add(row, done=[True, False]), ["done"]),
    "done of 2": (lambda b, row: b.add(row, done=[0, 1, 2]), ["done"]),
    "time axes differ": (lambda b, row: b.extend(take(row, None), done=np.zeros((2, 3), bool)), ["done"]),
    "length 0": (calling("sample", 1, 0), ["length"]),
    "longer than the slots": (calling("sample", 1, 6), ["length", "5", "6"]),
    "padded, longer than the slots": (calling("sample", 1, 6, "pad"), ["length"]),
    "asked, longer than the slots": (calling("can_sample", 6), ["length"]),
    "by id, longer than the slots": (lambda b, row: b.get(b.ids(), 6), ["length"]),
    "unknown boundaries": (calling("sample", 1, 2, "strict"), ["boundaries", "strict", "align_end"]),
    "asked, unknown boundaries": (calling("can_sample", 2, None), ["boundaries"]),
}


@pytest.mark.parametrize(("call", "words"), BAD_ROW_CALLS.values(), ids=BAD_ROW_CALLS)
def test_bad_call_on_rows_is_refused(runtime, call, words):
    rows = Rows(3)
    buffer = runtime.SequenceBuffer(13, 3, example=rows.example)
    rows.play(buffer, ["..."] * 5)
    with refused(buffer, *words):
        call(buffer, rows.one("...")[0])


def test_ids_never_given_out_are_refused_on_the_host_and_ignored_on_jax(runtime, items):
    larger = HOST.ItemBuffer(30, 3, example=INT)
    larger.extend(np.zeros((3, 3), np.int32))
    not_yet_written, of_another_env = larger.ids()[2], larger.ids()[3]
    for foreign in not_yet_written, of_another_env, np.int32([2**31 - 1] * 2), np.int32([-(2**31)] * 2):
        ids = np.stack([foreign, foreign])
        calls = [
            lambda ids=ids: items.update(ids, item(2)),
            lambda ids=ids: items.update_priorities(ids, [9.0, 9.0]),
            lambda ids=ids: items.get(ids).mask,
            lambda ids=ids: items.priorities(ids),
        ]
        for call in calls:
            with refused(items, "ids") if runtime.is_host else contextlib.nullcontext():
                assert not np.any(call())
    assert items.contents()["z"].tolist() == [7, 8]
    assert items.priorities(items.ids()).tolist() == [1, 1]


def test_host_id_beyond_int32_is_not_wrapped_onto_a_stored_step():
    buffer = HOST.ItemBuffer(2, example=INT)
    buffer.add(1)
    with refused(buffer, "ids"):
        buffer.update(buffer.ids().astype(np.int64) + 2**32, [5])


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("options", "word"),
    [
        ({"capacity": 0}, "capacity"),
        ({"capacity": -1}, "capacity"),
        ({"capacity": 2.5}, "capacity"),
        ({"capacity": 2**31}, "capacity"),
        ({"capacity": 2**31 - 1, "num_envs": 2}, "capacity"),
        ({"num_envs": 0}, "num_envs"),
        ({"min_size": 5}, "min_size"),
        ({"sampler": "prioritized"}, "sampler"),
        ({"sampler": rb.Prioritized}, "sampler"),
    ],
    ids=str,
)
def test_bad_option_is_refused_at_once(runtime, kind, options, word):
    with pytest.raises((ValueError, TypeError), match=word):
        getattr(runtime.module, kind)(**{"capacity": 4} | options)


@pytest.mark.parametrize(
    ("options", "word"),
    [
        ({"frame_stack": 0}, "frame_stack"),
        ({"frame_stack": 3}, "frame_stack"),
        ({"frame_stack": 2, "stack_axis": 2}, "stack_axis"),
        ({"frame_stack": {"pixel": 2}}, "pixel"),
        ({"frame_stack": {"pixels": 2}, "stack_axis": {"pixel": 1}}, "pixel"),
    ],
    ids=str,
)
def test_frame_stack_that_does_not_fit_the_observation_is_refused(runtime, options, word):
    obs = {"pixels": np.zeros((4, 2), np.uint8)}
    with pytest.raises(ValueError, match=word):
        runtime.ReplayBuffer(4, example=step(0, 0)._replace(obs=obs, next_obs=obs), **options)


@pytest.mark.parametrize(
    ("kind", "example", "word"),
    [
        ("ItemBuffer", {"name": "text"}, "name"),
        ("ItemBuffer", {"thing": np.array([object()])}, "thing"),
        ("ReplayBuffer", {"obs": 0.0}, "Step"),
        ("ReplayBuffer", step([0, 0], [0, 0, 0]), "next_obs"),
        ("ReplayBuffer", step(0, 0, reward=np.zeros((2, 2))), "reward"),
        ("ReplayBuffer", step(0, 0, terminated=[False, False]), "terminated"),
    ],
)
def test_example_that_cannot_be_stored_is_refused(runtime, kind, example, word):
    with pytest.raises((ValueError, TypeError), match=word):
        runtime.make(kind, 4, example=example)


def test_storage_larger_than_memory_is_refused_with_its_size(runtime):
    if runtime.compress:
        pytest.skip("compressed storage is refused only as it grows")
    with pytest.raises(ValueError, match=r"(?s)\d.*bytes.*capacity"):
        runtime.ItemBuffer(2**30, example=np.zeros(2**20, np.uint8))


def test_refused_first_write_leaves_the_host_layout_open():
    buffer = rb.ItemBuffer(4, sampler=rb.Prioritized())
    for bad in {"mask": [1, 0]}, {"priority": [1.0, np.nan]}:
        with pytest.raises((ValueError, TypeError)):
            buffer.extend(np.zeros((2, 3)), **bad)
    buffer.add({"x": np.int8(1)})
    assert_same(buffer.contents(), {"x": np.int8([1])})


def test_jax_without_x64_refuses_an_integer_that_it_would_damage():
    buffer = JAX.ItemBuffer(2, example=np.int64(0))
    buffer.add(np.int64(5))
    with refused(buffer, "int"):
        buffer.add(np.int64(2**53 + 1))


@pytest.mark.parametrize(
    ("make", "word"),
    [
        (lambda: rb.Prioritized(alpha=-1), "alpha"),
        (lambda: rb.Prioritized(beta=np.nan), "beta"),
        (lambda: rb.Prioritized(eps=-1e-6), "eps"),
        (lambda: rb.Recent(), "newest"),
        (lambda: rb.Recent(newest=0), "newest"),
        (lambda: rb.Recent(half_life=0), "half_life"),
        (lambda: rb.Hindsight(None), "reward_fn"),
        (lambda: rb.Hindsight(max, "last"), "strategy"),
        (lambda: rb.Hindsight(max, ratio=4), "ratio"),
        (lambda: rb.Hindsight(max, decay=0.5), "decay"),
        (lambda: rb.Hindsight(max, terminated_fn=True), "terminated_fn"),
    ],
)
def test_bad_sampler_or_hindsight_option_is_refused(make, word):
    with pytest.raises((ValueError, TypeError), match=word):
        make()
