"""Structures, keys and dtypes on their way through a checkpoint."""

import collections
import dataclasses
import enum
import json
import pickle
from pathlib import Path
from typing import Any, NamedTuple

import jax
import ml_dtypes
import numpy as np
import pytest
from support import HOST, JAX, Pair, Window, assert_same, stack
from support.checkpoints import load, stream

import replaybank as rb
from replaybank import checkpoint


class Memory(NamedTuple):
    hidden: Any
    cell: Any


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Pose:
    x: Any
    angle: Any


class Camera(enum.Enum):
    WRIST = 1
    HEAD = 2


def saved(item, folder):
    buffer = rb.ItemBuffer(4)
    buffer.add(item)
    buffer.save(folder)
    return buffer


def test_containers_and_keys_come_back_as_they_were(tmp_path):
    one = np.int32(1)
    item = {
        "z": [one, (one + 1, None, ())],
        "a": {3: one + 2, "3": one + 3, -1: one + 4},
        "odd": {None: one + 5, (1, "b"): one + 6, 0.5: one + 7, b"\xff": one + 8, True: one + 9},
        "../ünï\n\ud800": collections.OrderedDict(b=one + 10, a=one + 11),
        "empty": {},
        "step": rb.Step(one, one, one, one, one),
    }
    saved(item, tmp_path)
    got = rb.load(tmp_path).contents()
    assert_same(got, stack([{**item, "step": item["step"]._replace(truncated=np.False_)}]))
    assert (list(got), list(got["odd"])) == (list(item), list(item["odd"]))


def test_every_dtype_keeps_its_bits(runtime, tmp_path):
    names = ["bool", "int8", "uint16", "int32", "float16", "float32", "complex64"]
    names += [] if runtime.is_jax else ["uint64", "int64", "float64", "complex128"]
    dtypes = [*map(np.dtype, names), np.dtype(ml_dtypes.bfloat16), np.dtype(ml_dtypes.float8_e4m3fn)]
    rng = np.random.default_rng(0)
    items = {
        dtype.name: rng.integers(
            2 if dtype.kind == "b" else 256, size=(3, 2 * dtype.itemsize), dtype=np.uint8
        )
        for dtype in dtypes
    }
    items = {dtype.name: items[dtype.name].view(dtype) for dtype in dtypes}
    items |= {"nothing": np.zeros((3, 0, 2), np.float32), "odd": np.float32([np.nan, -0.0, np.inf])}
    buffer = rb.ItemBuffer(4)
    buffer.extend(items)
    buffer.save(tmp_path / "first")
    load(runtime, tmp_path / "first").save(tmp_path / "second")
    assert_same(rb.load(tmp_path / "second").contents(), items)


def test_items_of_no_bytes_are_counted(tmp_path):
    saved(np.zeros(0), tmp_path)
    assert rb.load(tmp_path).contents().shape == (1, 0)


def test_named_tuples_come_back_with_their_fields_or_as_the_examples_types(runtime, tmp_path):
    item = Memory(np.float32([1, 2]), np.float32(3))
    saved(item, tmp_path)
    plain = load(runtime, tmp_path)
    plain.add(item)
    got = plain.contents()
    assert type(got) is not Memory
    assert (type(got).__name__, got._fields, got.cell.tolist()) == ("Memory", Memory._fields, [3, 3])
    assert_same(pickle.loads(pickle.dumps(got)), got)
    assert_same(load(runtime, tmp_path, example=item).contents(), stack([item]))


def test_a_dataclass_comes_back_as_a_named_tuple_or_as_the_examples_type(tmp_path):
    saved({"pose": Pose(1.0, 2.0)}, tmp_path)
    assert rb.load(tmp_path).contents()["pose"].angle.tolist() == [2]
    got = rb.load(tmp_path, example={"pose": Pose(0.0, 0.0)}).contents()["pose"]
    assert (type(got), got.x.tolist(), got.angle.tolist()) == (Pose, [1], [2])


def test_a_loaded_buffer_and_its_original_take_each_others_dataclasses_and_named_tuples(tmp_path):
    original = rb.ItemBuffer(4)
    original.add(Pose(1.0, 2.0))
    original.save(tmp_path)
    loaded = rb.load(tmp_path)
    loaded.add(Pose(3.0, 4.0))
    original.extend(loaded.contents())
    assert (original.contents().x.tolist(), original.contents().angle.tolist()) == ([1, 1, 3], [2, 2, 4])
    with pytest.raises(TypeError, match=r"expected a Pose\(x, angle\), got a OrderedDict"):
        loaded.add(collections.OrderedDict(x=5.0, angle=6.0))


def test_keys_that_json_lacks_come_back_as_text_or_as_the_examples_keys(tmp_path):
    obs, after = ({Camera.WRIST: np.uint8([n, n + 1]), Camera.HEAD: np.uint8([n + 7] * 3)} for n in (1, 2))
    one = rb.Step(obs, 0, 1.0, after, False)
    buffer = rb.ReplayBuffer(4, frame_stack={Camera.WRIST: 2})
    buffer.add(one)
    buffer.save(tmp_path)
    plain = rb.load(tmp_path)
    assert plain.contents().obs[repr(Camera.HEAD)].tolist() == [[8, 8, 8]]
    for _ in range(2):
        loaded = rb.load(tmp_path, example=one)
        assert_same(loaded.contents(), buffer.contents())
        assert repr(loaded) == repr(buffer)
        plain.save(tmp_path)


@pytest.mark.parametrize(
    ("example", "message"),
    [
        ({"b": np.zeros(2, np.float32)}, r"example: expected the stored fields.*'a'.*'b'"),
        ({"a": np.zeros(3, np.float32)}, r"item\['a'\].*float32\[2\], got float32\[3\]"),
        ({"a": np.zeros(2, np.uint8)}, r"float32\[2\], got uint8\[2\]"),
    ],
)
def test_an_example_that_does_not_fit_is_refused(example, message, tmp_path):
    saved({"a": np.zeros(2, np.float32)}, tmp_path)
    with pytest.raises(ValueError, match=message):
        rb.load(tmp_path, example=example)


def test_jax_without_x64_narrows_what_fits_and_refuses_the_rest(tmp_path):
    saved({"f": 0.1, "i": -5}, tmp_path)
    assert_same(load(JAX, tmp_path).contents(), {"f": np.float32([0.1]), "i": np.int32([-5])})
    buffer = saved({"f": 0.1, "i": 2**53 + 1}, tmp_path)
    with pytest.raises(ValueError, match=r"item\['i'\].*9007199254740993.*jax_enable_x64"):
        load(JAX, tmp_path)
    with jax.enable_x64():
        wide = load(JAX, tmp_path)
        wide.save(tmp_path)
    assert_same(rb.load(tmp_path).contents(), buffer.contents())


KEPT = Path(__file__).parent / "version-1"
KEPT_WORDS = ".. .T x. .j U- .o .. B. =K .. -. .x .. T. .. .. j. .x .."


def kept_pair():
    """The writes that the kept checkpoint was saved after. Never save it again: later releases must open it."""
    source, _, options = stream("ReplayBuffer")
    pair = Pair.make(HOST, "ReplayBuffer", 24, 2, example=source.example, **options)
    source.play(pair, KEPT_WORDS.split())
    pair.update_priorities(pair.slot_ids(), np.arange(24, dtype=np.float32).reshape(12, 2))
    return pair, source


def test_a_checkpoint_of_version_1_still_opens():
    pair, source = kept_pair()
    checkpoint.verify(KEPT)
    pair.buffer = rb.load(KEPT)
    for more in ([], ["..", "T.", ".."]):
        source.play(pair, more)
        pair.check_contents()
        pair.check_get(Window(3, "pad"))


def test_numpy_and_json_alone_read_the_format():
    document = json.loads((KEPT / "replaybank.json").read_text())
    index = np.load(KEPT / document["index"]["name"]).reshape(-1, 9)
    head = [("since", "<i4"), ("flags", "u1"), ("reward", "<f4"), ("action", "<i4"), ("n", "<i4")]
    record = np.dtype([*head, ("state", "<f4", 2), ("first", "<i2", 2), ("last", "<f4", 3), ("plain", "u1")])
    rows = np.concatenate(
        [
            np.frombuffer(np.load(KEPT / document["steps"][file]["name"]), record, count, offset)
            for _, _, count, _, _, file, offset, _, _ in index
        ]
    )
    steps = kept_pair()[0].model.contents()
    assert_same((rows["reward"], rows["flags"] & 1 > 0), (steps.reward, steps.terminated))
    assert_same(rows["last"], steps.next_obs["last"][..., -1])
