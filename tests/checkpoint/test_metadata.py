"""`buffer.metadata`, and the doubt about a dataset's episode ends, go wherever a buffer's steps go."""

import copy
import os
import pickle
from pathlib import Path

import numpy as np
import pytest
from support.checkpoints import load, read_manifest, write_manifest

import replaybank as rb
from replaybank import checkpoint

VALUES = {"tasks": ["pick up the cube", "öffne\n\x1b"], "fps": 29.97, "more": {"z": None, "a": [True, 2**70]}}


def filled(**options):
    buffer = rb.ItemBuffer(4, example=np.zeros(300, np.int32), **options)
    buffer.add(np.ones(300, np.int32))
    buffer.metadata.update(copy.deepcopy(VALUES))
    return buffer


def test_metadata_and_doubt_survive_a_load_and_a_save_on_every_runtime(runtime, tmp_path):
    filled().save(tmp_path / "first")
    write_manifest(tmp_path / "first", read_manifest(tmp_path / "first") | {"doubt": "No flags."})
    load(runtime, tmp_path / "first").save(tmp_path / "second")
    assert rb.load(tmp_path / "second").metadata == VALUES
    assert checkpoint.summary(tmp_path / "second")["metadata"] == VALUES
    assert read_manifest(tmp_path / "second")["doubt"] == "No flags."


def test_a_state_dict_and_a_pickle_of_pytorch_carry_the_metadata_to_the_next_save(tmp_path):
    import replaybank.torch as rbt

    filled().save(tmp_path / "first")
    restored = rbt.ItemBuffer(4)
    restored.load_state_dict(rbt.load(tmp_path / "first").state_dict())
    pickle.loads(pickle.dumps(restored)).save(tmp_path / "second")
    assert rb.load(tmp_path / "second").metadata == VALUES


@pytest.mark.parametrize("twin_of", [copy.deepcopy, lambda buffer: pickle.loads(pickle.dumps(buffer))])
def test_a_copy_has_metadata_of_its_own(twin_of):
    twin = twin_of(buffer := filled())
    assert twin.metadata == VALUES
    twin.metadata["tasks"].append("another")
    assert buffer.metadata == VALUES


def test_a_buffer_without_a_layout_keeps_metadata_as_json_gives_it_back(tmp_path):
    buffer = rb.ReplayBuffer(4)
    assert buffer.metadata == {}
    buffer.metadata = {"size": (224, np.int64(224)), "fps": np.float32(30)}
    buffer.save(tmp_path)
    assert rb.load(tmp_path).metadata == {"size": [224, 224], "fps": 30.0}


def test_a_background_save_holds_the_metadata_of_the_moment_of_the_call(tmp_path):
    buffer = filled()
    saving = buffer.save(tmp_path, background=True)
    buffer.metadata["tasks"].clear()
    saving.result()
    assert rb.load(tmp_path).metadata == VALUES


@pytest.mark.parametrize("options", [{}, {"compress": True}])
def test_attach_gets_the_metadata_and_doubt_of_a_loaded_buffer(tmp_path, options):
    filled().save(tmp_path)
    write_manifest(tmp_path, read_manifest(tmp_path) | {"doubt": "No flags."})
    buffer = rb.load(tmp_path, shared=True, **options)
    buffer.metadata["note"] = "x" * 10_000
    attached = rb.attach(buffer.name)
    assert attached.metadata == VALUES | {"note": "x" * 10_000}
    assert attached.contents().tolist() == [[1] * 300]
    attached.save(tmp_path / "again")
    assert read_manifest(tmp_path / "again")["doubt"] == "No flags."


def test_the_users_of_a_shared_buffer_see_each_others_changes_and_its_memory_does_not_grow():
    buffer = filled(shared=True)
    buffer.metadata["tasks"].append("another")
    attached = rb.attach(buffer.name)
    assert attached.metadata["tasks"][-1] == "another"
    file = next(link for link in Path("/proc/self/fd").iterdir() if buffer.name in os.readlink(link))
    size = file.stat().st_size
    for step in range(200):
        attached.metadata["step"] = step
        assert buffer.metadata.pop("step") == step
    assert attached.metadata.keys() == VALUES.keys()
    assert file.stat().st_size < size + 1000


def containing_itself():
    (values := []).append(values)
    return values


@pytest.mark.parametrize(
    ("value", "message"),
    [
        (np.zeros(2), r"metadata\['x'\]: expected a JSON value.*got a ndarray.*tolist"),
        ([{"path": Path()}], r"metadata\['x'\]\[0\]\['path'\]: expected a JSON value"),
        ({1: "one"}, "expected keys that are str.*got 1"),
        (float("nan"), "expected a finite number"),
        (containing_itself(), "contains itself"),
    ],
)
def test_a_value_that_is_no_json_is_refused_and_nothing_is_lost(tmp_path, value, message):
    buffer = filled()
    buffer.save(tmp_path)
    for change in (
        lambda: buffer.metadata.__setitem__("x", value),
        lambda: buffer.metadata.update(y=1, x=value),
        lambda: setattr(buffer, "metadata", {"x": value}),
    ):
        with pytest.raises((TypeError, ValueError), match=message):
            change()
        assert buffer.metadata == VALUES
    buffer.metadata["tasks"].append(value)
    for background in (False, True):
        with pytest.raises((TypeError, ValueError), match=r"metadata\['tasks'\]\[2\]"):
            buffer.save(tmp_path, background=background)
    assert rb.load(tmp_path).metadata == VALUES
