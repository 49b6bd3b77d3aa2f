"""Pickles of host buffers, as each release wrote them. The number in a file's name is its protocol."""

import copy
import pickle
import subprocess
import sys

import numpy as np
import pytest
from released import recipes
from released.checks import check_rollout, check_whole, saved_ids, unpickle
from released.recipes import BEFORE_0_3, KEPT, MIXTURE, RECIPES, SINCE_0_2
from support import assert_same, take

import replaybank as rb

STACKS = "steps-stacks-prioritized"


@pytest.mark.parametrize("protocol", [4, 5])
@pytest.mark.parametrize("name", RECIPES)
def test_a_released_pickle_opens_whole_and_goes_on(release, name, protocol):
    buffer = unpickle(release, f"{name}.{protocol}")
    assert type(buffer) is getattr(rb, RECIPES[name].kind)
    check_whole(buffer, RECIPES[name], saved_ids(release, "host", name), is_cut=RECIPES[name].is_cut(release))


@pytest.mark.parametrize("origin", ["mapped", "loaded"])
def test_the_pickle_of_a_memory_mapped_or_a_loaded_buffer_opens(release, origin):
    check_whole(unpickle(release, f"{origin}.5"), RECIPES[STACKS], saved_ids(release, "host", STACKS))


@pytest.mark.parametrize("release", SINCE_0_2)
def test_a_released_pickle_of_a_compressed_buffer_opens_whole_and_goes_on(release):
    check_whole(unpickle(release, "compressed.5"), RECIPES[STACKS], saved_ids(release, "host", STACKS))


@pytest.mark.skipif(
    np.__version__ < "2", reason="A new process with NumPy 1 cannot open the arrays of NumPy 2."
)
def test_what_reads_pickles_of_0_1_is_imported_only_when_one_is_opened():
    program = """
import pickle, sys, replaybank
assert not {"replaybank.host." + name for name in ("packing", "storage", "pickles_0_1")} & set(sys.modules)
assert len(pickle.load(open(sys.argv[1], "rb"))) == 24
"""
    subprocess.run([sys.executable, "-c", program, KEPT / f"0.1.0/pickles/{STACKS}.5.pkl"], check=True)


def test_a_pickle_with_stand_ins_for_a_users_types_opens(release):
    buffer, expected = unpickle(release, "stand-ins.5"), RECIPES["items"].model()[0].contents()
    assert buffer.contents()["memory"]._fields == ("hidden", "cell")
    assert_same(tuple(buffer.contents()["memory"]), tuple(expected["memory"]))
    buffer.add(recipes.Memories.row(99))
    assert buffer.contents()["memory"].hidden[-1].tolist() == [99, -99]


def test_an_empty_buffer_keeps_the_layout_of_its_example(release):
    buffer = unpickle(release, "example-only.5")
    with pytest.raises(ValueError, match="obs"):
        buffer.add(recipes.Steps().example._replace(obs=np.zeros(5, np.float32)))
    check_whole(buffer, RECIPES["steps-empty"])


def test_a_subclass_keeps_its_type_and_its_attributes_through_further_copies(release):
    released = unpickle(release, "subclass.5")
    for buffer in copy.deepcopy(released), pickle.loads(pickle.dumps(released)), released:
        assert (type(buffer), buffer.tag, buffer.visits.tolist()) == (recipes.Tagged, "mine", [0, 1, 2])
        check_whole(buffer, RECIPES[STACKS])


def test_an_unpickled_buffer_can_be_saved(release, tmp_path):
    unpickle(release, f"{STACKS}.4").save(tmp_path)
    check_whole(rb.load(tmp_path), RECIPES[STACKS], saved_ids(release, "host", STACKS))


def test_a_mixture_still_draws_from_the_members_that_were_pickled_with_it(release):
    mixture, members = unpickle(release, "mixture.5")
    for member, name in zip(members, MIXTURE, strict=True):
        check_whole(member, RECIPES[name])
    batch = mixture.sample(64, gamma=0.5)
    assert np.bincount(batch.source).tolist() == [48, 16]
    for number, member in enumerate(members):
        assert np.isin(batch.action[batch.source == number], member.contents().action).all()


@pytest.mark.parametrize(
    ("name", "held", "rows", "first"),
    [
        # Env 0's masked entry has a flag, which ends its episode.
        ("rollout-empty.5", 0, slice(0, 6), [[0, 0], [0, 1], [2, 1], [5, 0]]),
        # Its episodes run on from the rollout before. Env 0 is truncated, and env 1 jumps with no flag.
        ("rollout.5", 3, slice(6, 12), [[2, 0], [2, 1], [5, 0]]),
    ],
)
def test_a_rollout_buffer_finishes_the_rollout_that_it_had_begun(release, name, held, rows, first):
    buffer, rows = unpickle(release, name), recipes.rollout_rows()[rows]
    for step, mask, value in rows[held:]:
        buffer.add(step, mask, value=value)
    assert buffer.is_full()
    check_rollout(buffer.finish(np.ones((6, 2), np.float32), gamma=0.5, gae_lambda=1.0), rows, first)


@pytest.mark.parametrize("protocol", [4, 5])
def test_records_and_samplers_come_back_equal(release, protocol):
    kept, (expected, steps) = unpickle(release, f"values.{protocol}"), recipes.values()
    assert_same(kept["step"], expected["step"])
    for name in "samplers", "hindsight":
        assert kept[name] == expected[name] and repr(kept[name]) == repr(expected[name])

    batch, transitions, windows, rollout = (
        kept[name] for name in ("batch", "transitions", "windows", "rollout")
    )
    kinds = rb.Batch, rb.Transitions, rb.Windows, rb.Rollout
    for record, kind in zip((batch, transitions, windows, rollout), kinds, strict=True):
        # repr reads every field, so it fails if a field that a record has gained is not filled in.
        assert type(record) is kind and repr(record).startswith(kind.__name__)
    assert_same(batch.data, steps.obs)
    assert_same((transitions.obs, transitions.next_obs), (steps.obs, steps.next_obs))
    assert transitions.discount.tolist() == [0.5, 0, 0.5, 0.5]
    assert_same(take(windows.data, 0), steps)
    # Since 0.3.0, the flag of env 0's masked entry ends its episode.
    first = [[0, 0], [0, 1], [2, 1]] + ([] if release in BEFORE_0_3 else [[5, 0]])
    check_rollout(rollout, recipes.rollout_rows()[:6], first)
