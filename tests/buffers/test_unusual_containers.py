"""Mappings, masked arrays, lists that can be read in two ways, and values of varying size."""

from collections import UserDict, deque
from types import MappingProxyType

import numpy as np
import pytest
import torch
from tensordict import TensorDict

import replaybank as rb
import replaybank.torch as rbt


class Attributes(dict):
    pass


def tensor_dict(values):
    return TensorDict({key: torch.as_tensor(v) if type(v) is np.ndarray else v for key, v in values.items()})


MAPPINGS = pytest.mark.parametrize("mapping", [UserDict, MappingProxyType, Attributes, tensor_dict])


def nested(mapping, value, lead=()):
    full = np.full((*lead, 2), value, np.float32)
    return mapping({"b": full, "a": mapping({"c": -full})})


@MAPPINGS
def test_any_mapping_is_a_dict_as_example_and_as_later_write(runtime, mapping):
    buffer = runtime.ItemBuffer(8, example=(nested(mapping, 0),))
    buffer.add((nested(mapping, 1),))
    buffer.add((nested(dict, 2),))
    buffer.extend((nested(mapping, 3, (2,)),))
    buffer.update(buffer.ids()[:1], (mapping({"b": np.full((1, 2), 9, np.float32)}),))
    (stored,) = buffer.contents()
    assert type(stored) is dict and type(stored["a"]) is dict
    assert stored["b"][:, 0].tolist() == [9, 2, 3, 3] and stored["a"]["c"][:, 0].tolist() == [-1, -2, -3, -3]


@MAPPINGS
def test_any_mapping_is_a_dict_in_a_first_step(mapping):
    buffer = rb.ReplayBuffer(8, 3, frame_stack={"b": 2})
    obs, next_obs, extras = (nested(mapping, value, (3,)) for value in (1, 2, 3))
    buffer.add(rb.Step(obs, np.zeros(3), np.zeros(3), next_obs, np.zeros(3, bool), extras=extras))
    batch = buffer.sample(1, gamma=1)
    assert [tree["a"]["c"][0, 0] for tree in (batch.obs, batch.next_obs, batch.extras)] == [-1, -2, -3]


def test_the_keys_of_a_mapping_are_never_stored_as_an_array(runtime):
    with pytest.raises(TypeError, match="item: expected an array of numbers, got a UserDict"):
        runtime.ItemBuffer(4, example=np.zeros(2, np.int32)).add(UserDict({0: 5, 1: 6}))


HIDING = np.ma.array([1.0, 2.0], mask=[False, True], dtype=np.float32)


@pytest.mark.parametrize(
    "value",
    [
        np.ma.stack([HIDING, HIDING]),
        [HIDING, HIDING],
        deque([np.ones(2), HIDING]),
        [[1, 2], (3, np.ma.masked)],
    ],
)
def test_masked_array_that_hides_a_value_is_refused(runtime, value):
    buffer = runtime.ItemBuffer(4, example={"x": np.zeros((2, 2), np.float32)})
    with pytest.raises(ValueError, match=r"item\['x'\].*masked array.*filled"):
        buffer.add({"x": value})
    assert len(buffer) == 0


def test_masked_rewards_flags_priorities_and_ids_are_refused_too(runtime):
    buffer = runtime.ReplayBuffer(4, 2, example=rb.Step(0.0, 0, 0.0, 0.0, False), sampler=rb.Prioritized())
    step = rb.Step(np.zeros(2), np.zeros(2, int), np.zeros(2), np.ones(2), np.zeros(2, bool))
    buffer.add(step)
    for call in (
        lambda: buffer.add(step._replace(reward=HIDING)),
        lambda: buffer.add(step._replace(terminated=HIDING > 1)),
        lambda: buffer.add(step, HIDING > 0),
        lambda: buffer.update_priorities(buffer.ids(), HIDING),
        lambda: buffer.get(list(np.ma.array(buffer.ids(), mask=True)), gamma=1),
        lambda: rb.ItemBuffer(4).add(HIDING),
    ):
        with pytest.raises(ValueError, match="masked array"):
            call()


def test_masked_array_that_hides_nothing_is_stored(runtime):
    buffer = runtime.ItemBuffer(4, example=np.zeros(2, np.float32))
    buffer.add(np.ma.array([1, 2], dtype=np.float32))
    buffer.extend([np.ma.array([3, 4], mask=False)])
    assert buffer.contents().tolist() == [[1, 2], [3, 4]]


ROWS = list(np.arange(12).reshape(3, 4))


@pytest.mark.parametrize("kind", [rb.ItemBuffer, rb.SequenceBuffer, rbt.ItemBuffer])
@pytest.mark.parametrize("write", [ROWS, {"x": ROWS}, [{"x": row} for row in ROWS]])
def test_list_of_arrays_in_a_first_extend_is_refused_with_both_readings(kind, write):
    buffer = kind(16)
    with pytest.raises(ValueError, match=r"two ways.*is 3 entries.*np.stack.*is 4 entries.*tuple"):
        buffer.extend(write)
    buffer.extend(np.stack(ROWS))  # The refused write fixed no layout.
    assert len(buffer) == 3


def test_list_of_observations_is_refused_only_if_it_is_as_long_as_the_time_axis():
    def steps(obs):
        return rb.Step(obs, np.zeros(4), np.zeros(4), obs, np.zeros(4, bool))

    with pytest.raises(ValueError, match=r"step\.obs: a list of 4 elements whose arrays have length 4"):
        rb.ReplayBuffer(16).extend(steps([*ROWS, ROWS[0]]))
    rb.ReplayBuffer(16).extend(steps(ROWS))


def test_lists_with_one_reading_are_taken():
    rb.ItemBuffer(8).add(ROWS)
    rb.ItemBuffer(8, example=[0, np.int64(0), 0]).extend(ROWS)
    rb.ItemBuffer(8, 2).extend([np.zeros((4, 2))] * 3)
    for write, size in (tuple(ROWS), 4), (np.array(ROWS).tolist(), 3), ([np.zeros(4), np.zeros((4, 2))], 4):
        buffer = rb.ItemBuffer(8)
        buffer.extend(write)
        assert len(buffer) == size


UNEVEN = [np.zeros((3, 2)), np.zeros((5, 2))]


def test_observations_of_varying_size_are_named_as_such(runtime):
    step = rb.Step({"nodes": UNEVEN[0]}, 0, 0.0, {"nodes": UNEVEN[0]}, False)
    buffer = runtime.ReplayBuffer(8, example=step)
    with pytest.raises(ValueError, match=r"step\.next_obs\['nodes'\].*\[3, 2\].*\[5, 2\].*size varies, pad"):
        buffer.add(step._replace(next_obs={"nodes": UNEVEN[1]}))
    for nodes in (UNEVEN, np.array(UNEVEN, object), [array.tolist() for array in UNEVEN]):
        with pytest.raises(
            TypeError, match=r"step\.obs\['nodes'\].*varying size.*\[3, 2\] and \[5, 2\].*pad"
        ):
            buffer.extend(rb.Step({"nodes": nodes}, [0, 0], [0, 0], {"nodes": nodes}, [False, False]))


@pytest.mark.parametrize("obs", [UNEVEN, [{"nodes": array} for array in UNEVEN]])
def test_observations_of_varying_size_are_named_in_a_first_write(obs):
    step = rb.Step(obs, [0, 0], [0, 0], obs, [False, False])
    for write in (rb.ReplayBuffer(8).extend, rb.ReplayBuffer(8, 2).add):
        with pytest.raises(ValueError, match=r"step\.obs: .*varying size.*\[3, 2\] and \[5, 2\].*pad"):
            write(step)


def test_ragged_ids_are_named_as_such(runtime):
    buffer = runtime.ItemBuffer(8, example=0, sampler=rb.Prioritized())
    buffer.extend(np.arange(5))
    ids = [buffer.ids()[:2], buffer.ids()[2:]]
    for call in (buffer.get, buffer.priorities, lambda ids: buffer.update(ids, np.arange(5))):
        with pytest.raises(ValueError, match=r"ids: .*varying size.*\[2, 2\] and \[3, 2\].*concatenate"):
            call(ids)
