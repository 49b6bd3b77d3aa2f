"""What release 0.3.0 stores, kept in `version-3`: every later release must open it. Never write those files again.

The main case has weights, exclusion and a late termination. Two envs of 6 slots were given 8 steps each, so times
2 to 7 are stored. A step's weight is its time, except that time 3 has none.

    time     0 1 2 3 4 5 6 7
    env 0    . . . x L . . .     x: excluded. L: truncated, and later relabelled as terminated.
    env 1    . . . . . . x .
"""

import json
import os
import pickle
import shutil
import tempfile
from pathlib import Path

import jax
import numpy as np
import pytest
import torch
from flax import serialization
from support import JAX, TORCH, assert_same, stack
from support.adapter import OnJax
from support.checkpoints import load
from support.robot_files import demos, lerobot
from support.torch_adapter import DEVICE, OnTorch

import replaybank as rb
import replaybank.jax as rbx
import replaybank.torch as rbt
from replaybank import checkpoint
from replaybank.integrations.torch import ReplayDataset

KEPT = Path(__file__).parent / "version-3"
OPTIONS = {"capacity": 12, "num_envs": 2, "sampler": rb.Weighted()}
STORED = [(env, time) for env in range(2) for time in range(2, 8)]
METADATA = {"fps": 30, "tasks": ["Öffne die Schublade."]}
UNSURE = {"obs": np.float32([0, 1, 2]), "action": np.int32([4, 5, 6]), "reward": np.float32([0, 0, 1])}
LENGTHS = (3, 2)


def step(env, time, labelled=False):
    """The action names the step: `10 * env + time`."""
    obs, ends = np.float32([100 * env + time + 20 * (env == 0 and time > 4)]), (env, time) == (0, 4)
    flags = np.bool_(ends and labelled), np.bool_(ends and not labelled)
    return rb.Step(obs, np.int32(10 * env + time), np.float32(time), obs + 1, *flags)


def filled(buffer):
    for time in range(8):
        buffer.add(stack([step(0, time), step(1, time)]), priority=np.float32([time * (time != 3)] * 2))
    buffer.exclude(buffer.ids()[[1, 10]])
    buffer.update(buffer.ids()[2:3], terminated=True)
    return buffer


def on_jax():
    buffer = rbx.ReplayBuffer(**OPTIONS)
    return OnJax(buffer, buffer.init(step(0, 0)))


def epoch():
    items = rb.ItemBuffer(10)
    items.extend(np.arange(10))
    return ReplayDataset(items, 4, replacement=False, seed=0)


def undated(folder):
    """A lazy buffer notices a changed file by its time, which git does not keep."""
    for path in folder.rglob("*"):
        os.utime(path, (10**9, 10**9))
    return folder


def write():
    """How the files were made."""
    host, tensors = (
        filled(rb.ReplayBuffer(**OPTIONS, seed=0)),
        filled(TORCH.adapted(rbt.ReplayBuffer, **OPTIONS)),
    )
    state, unsure = filled(on_jax()), rb.ReplayBuffer.from_dataset(UNSURE | {"episode": [0, 0, 0]})
    host.metadata.update(METADATA)
    for name, buffer in ("host", host), ("torch", tensors), ("jax", state), ("unsure", unsure):
        buffer.save(KEPT / name)
    pickled = {"host": host, "torch": tensors.buffer, "jax": (state.buffer, jax.device_get(state.state))}
    for name, value in (pickled | {"unsure": unsure}).items():
        (KEPT / f"{name}.pkl").write_bytes(pickle.dumps(value, 4))
    torch.save(tensors.buffer.state_dict(), KEPT / "state_dict.pt")
    (KEPT / "flax.msgpack").write_bytes(serialization.to_bytes(state.state))

    first = next(iter(dataset := epoch())).data.tolist()
    (KEPT / "position.json").write_text(json.dumps({"drawn": first, "position": dataset.state_dict()}) + "\n")
    with tempfile.TemporaryDirectory() as folder:
        path = undated(lerobot(Path(folder) / "set", demos(LENGTHS), camera="image"))
        data = pickle.dumps(rb.ReplayBuffer.from_dataset(path, video="lazy"), 4)
        # The pickle names the dataset's folder. A relative path of the same length takes its place.
        relative = b"." + b"lerobot".rjust(len(bytes(path)) - 1, b"/")
        (KEPT / "lazy.pkl").write_bytes(data.replace(bytes(path), relative))
        shutil.copytree(path, KEPT / "lerobot")


def unpickled(name):
    return pickle.loads((KEPT / f"{name}.pkl").read_bytes())


def check_whole(buffer):
    def drawn():
        return set(buffer.sample(2000, gamma=0.5).action.tolist())

    assert (buffer.sampler, buffer.num_added) == (rb.Weighted(), 16)
    expected, contents = stack([step(*place, labelled=True) for place in STORED]), buffer.contents()
    assert_same(contents._replace(truncated=contents.truncated & ~contents.terminated), expected)
    ids = buffer.ids()
    assert buffer.priorities(ids).tolist() == [2, 0, 4, 5, 6, 7] * 2
    assert buffer.get(buffer.ids(margin=(0, 0)), gamma=0.5).action.tolist() == [
        2,
        4,
        5,
        6,
        7,
        12,
        13,
        14,
        15,
        17,
    ]
    assert drawn() == {2, 4, 5, 6, 7, 12, 14, 15, 17}
    buffer.include(ids)
    assert drawn() == {2, 4, 5, 6, 7, 12, 14, 15, 16, 17}

    buffer.add(stack([step(0, 8), step(1, 8)]))
    assert buffer.episodes().length.tolist() == [2, 4, 6]


@pytest.mark.parametrize("writer", ["host", "torch", "jax"])
def test_a_checkpoint_opens_whole_on_every_runtime(runtime, writer):
    checkpoint.verify(KEPT / writer)
    assert checkpoint.summary(KEPT / writer)["version"] == 3
    check_whole(load(runtime, KEPT / writer))


def test_a_host_buffer_keeps_its_metadata():
    assert rb.load(KEPT / "host").metadata == unpickled("host").metadata == METADATA


def test_pickles_open_whole():
    check_whole(unpickled("host"))
    check_whole(OnTorch(unpickled("torch").to(DEVICE)))
    buffer, state = unpickled("jax")
    check_whole(OnJax(buffer, jax.device_put(state)))


def test_a_state_dict_opens_whole():
    buffer = TORCH.adapted(rbt.ReplayBuffer, **OPTIONS)
    buffer.load_state_dict(torch.load(KEPT / "state_dict.pt", weights_only=True))
    check_whole(buffer)


def test_a_state_that_flax_kept_opens_whole():
    new = on_jax()
    state = serialization.from_bytes(new.state, (KEPT / "flax.msgpack").read_bytes())
    check_whole(OnJax(new.buffer, jax.device_put(state)))


def test_ends_stay_in_doubt():
    for buffer in unpickled("unsure"), rb.load(KEPT / "unsure"), load(JAX, KEPT / "unsure"):
        assert buffer.contents().action.tolist() == [4, 5, 6]
        with pytest.raises(ValueError, match="last_row="):
            buffer.sample(1, gamma=0.5)


def test_a_position_resumes_with_the_rest_of_its_epoch():
    kept, dataset = json.loads((KEPT / "position.json").read_text()), epoch()
    dataset.load_state_dict(kept["position"])
    rest = [item for batch in dataset for item in batch.data.tolist()]
    assert sorted(kept["drawn"] + rest) == list(range(10))


def test_a_lazy_pickle_reads_its_frames_from_the_dataset(tmp_path, monkeypatch):
    undated(shutil.copytree(KEPT / "lerobot", tmp_path / "lerobot"))
    monkeypatch.chdir(tmp_path)
    contents = unpickled("lazy").contents()
    assert_same(contents.obs["images.top"], np.concatenate([demo.frames for demo in demos(LENGTHS)]))
    assert_same(contents.action, np.concatenate([demo.action for demo in demos(LENGTHS)]))
