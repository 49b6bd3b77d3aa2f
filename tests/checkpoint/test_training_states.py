"""A JAX state inside a training state that Orbax or Flax stores."""

import subprocess
import sys
from typing import Any, NamedTuple

import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest
from flax import serialization, struct
from support import assert_same

import replaybank.jax as rbx

F, I = np.float32(0), np.int32(0)  # noqa: E741
ITEMS, STEPS = rbx.ItemBuffer(8), rbx.ReplayBuffer(8, episode_length=1)


class Old(NamedTuple):
    logp: Any
    reward: Any


class New(NamedTuple):
    reward: Any
    value: Any


def step(shape=(2, 2), **changes):
    obs = np.zeros(shape, np.float32)
    return rbx.Step(obs, I, 0.0, obs, False)._replace(**changes)


def stacked(axis):
    return rbx.ReplayBuffer(8, frame_stack=2, stack_axis=axis)


def prioritized(**options):
    return rbx.ItemBuffer(8, sampler=rbx.Prioritized(**options))


MISMATCHES = {
    "names": (ITEMS, {"action": F, "logp": F, "reward": F}, ITEMS, {"action": F, "reward": F, "value": F}),
    "names in a NamedTuple": (ITEMS, Old(F, F), ITEMS, New(F, F)),
    "names of extras": (STEPS, step(extras={"logp": F}), STEPS, step(extras={"value": F})),
    "nesting": (ITEMS, {"a": {"b": F}}, ITEMS, {"a_b": F}),
    "float into int": (ITEMS, {"x": F}, ITEMS, {"x": I}),
    "shape of equal bytes": (ITEMS, np.zeros((2, 3), np.float32), ITEMS, np.zeros((3, 2), np.float32)),
    "shape of obs": (STEPS, step((2, 3)), STEPS, step((3, 2))),
    "stack axis": (stacked(0), step(), stacked(1), step()),
    "frame stack": (rbx.ReplayBuffer(8), step(), stacked(0), step()),
    "kind": (rbx.SequenceBuffer(8), F, ITEMS, F),
    "envs": (rbx.ItemBuffer(8, 2), F, rbx.ItemBuffer(8, 4), F),
    "sampler": (prioritized(), F, ITEMS, F),
    "alpha": (prioritized(alpha=0.5), F, prioritized(alpha=1), F),
    "eps": (prioritized(eps=0), F, prioritized(eps=1), F),
}


def through_orbax(saved, target, folder):
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(folder / "train", saved)
        checkpointer.wait_until_finished()
        return checkpointer.restore(folder / "train", target)


def through_manager(saved, target, folder):
    with ocp.CheckpointManager(folder) as manager:
        manager.save(0, args=ocp.args.StandardSave(saved))
        manager.wait_until_finished()
        return manager.restore(
            0, args=ocp.args.StandardRestore(jax.tree.map(ocp.utils.to_shape_dtype_struct, target))
        )


def through_pytree_checkpointer(saved, target, folder):
    ocp.PyTreeCheckpointer().save(folder / "train", saved)
    args = ocp.checkpoint_utils.construct_restore_args(target)
    return ocp.PyTreeCheckpointer().restore(folder / "train", item=target, restore_args=args)


def through_bytes(saved, target, folder):
    return serialization.from_bytes(target, serialization.to_bytes(saved))


def through_state_dict(saved, target, folder):
    return serialization.from_state_dict(target, serialization.to_state_dict(saved))


@pytest.mark.parametrize("through", [through_orbax, through_bytes])
@pytest.mark.parametrize("case", MISMATCHES)
def test_restore_into_another_layout_is_refused(case, through, tmp_path):
    saving, example, restoring, other = MISMATCHES[case]
    with pytest.raises(ValueError, match="counters"):
        through({"replay": saving.init(example)}, {"replay": restoring.init(other)}, tmp_path)


@pytest.mark.parametrize(
    ("saving", "restoring"),
    [
        (ITEMS, rbx.ItemBuffer(8, min_size=2, sampler=rbx.Recent(newest=4))),
        (prioritized(), prioritized(beta=1)),
    ],
)
def test_restore_may_change_options_that_only_steer_draws(saving, restoring, tmp_path):
    state = saving.extend(saving.init(F), np.float32([1, 2, 3]))
    assert restoring.contents(through_orbax(state, restoring.init(F), tmp_path)).tolist() == [1, 2, 3]


@struct.dataclass
class Train:
    params: Any
    replay: Any


@pytest.mark.parametrize(
    "through",
    [through_orbax, through_manager, through_pytree_checkpointer, through_bytes, through_state_dict],
)
def test_training_state_comes_back_and_goes_on(through, tmp_path):
    buffer = rbx.ReplayBuffer(8, sampler=rbx.Prioritized())
    example, obs = rbx.Step(F, I, 0.0, F, False), np.float32([1, 2, 7])
    steps = rbx.Step(obs, np.int32([4, 5, 6]), -obs, obs + 1, np.zeros(3, bool))
    state = buffer.extend(buffer.init(example), steps, priority=obs)
    saved = Train({"w": jax.numpy.ones(2)}, (state, ITEMS.init(F)))
    target = Train({"w": jax.numpy.zeros(2)}, (buffer.init(example), ITEMS.init(F)))
    train = through(saved, target, tmp_path)
    assert_same(jax.tree.leaves(jax.device_get(train)), jax.tree.leaves(jax.device_get(saved)))
    state = buffer.add(train.replay[0], rbx.Step(F + 8, I, 0.0, F + 9, False))
    assert buffer.contents(state).obs.tolist() == [1, 2, 7, 8]
    assert buffer.priorities(state, buffer.ids(state)).tolist() == [1, 2, 7, 7]
    assert (buffer.num_added(state), buffer.noticed_cuts(state)) == (4, 1)


def test_flax_passes_over_a_buffer_that_is_held_beside_its_state():
    assert through_bytes({"buffer": ITEMS}, {"buffer": ITEMS}, None) == {"buffer": ITEMS}


def test_flax_may_be_imported_after_the_state_was_made():
    # This module has the other order.
    script = """
import replaybank.jax as rbx
buffer = rbx.ItemBuffer(4)
state, empty = buffer.add(buffer.init(0), 7), buffer.init(0)
from flax import serialization
assert buffer.contents(serialization.from_bytes(empty, serialization.to_bytes(state))).tolist() == [7]
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


def test_stored_keys_and_shapes_are_those_of_release_0_2():
    # Users' checkpoints hold these. If this fails, their states no longer restore: do not update the list.
    buffer = rbx.ReplayBuffer(8, 2, frame_stack=2, sampler=rbx.Prioritized(), episode_length=16 * 2)
    state = jax.eval_shape(lambda: buffer.init(step(extras={"logp": F})))
    stored = {
        jax.tree_util.keystr(path, simple=True, separator="/"): (leaf.dtype.name, leaf.shape)
        for path, leaf in jax.tree.leaves_with_path(state)
    }
    label = "step_obs_action_extras_logp_84d0af458e4eec27"
    as_in_release_0_1 = {
        "counters": ("int32", (8, 2)),
        "rows/0": ("uint32", (9, 6)),
        "rows/1": ("uint32", (9, 1)),
        "frames/0": ("uint32", (21, 2)),
        "last/0": ("uint32", (2, 2, 2)),
        "priorities/levels/0": ("float32", (1, 16)),
        "priorities/values": ("float32", (8,)),
        "priorities/largest": ("float32", ()),
        "priorities/ignored": ("int32", ()),
    }
    assert stored == {f"{label}_{key}": array for key, array in as_in_release_0_1.items()}
