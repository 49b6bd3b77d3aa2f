"""The checkpoint of a buffer with `compress=` is small, and does all that any other does."""

import io
import struct
import sys

import numpy as np
import pytest
import zstandard
from support import HOST, assert_same
from support.checkpoints import (
    bytes_written,
    disk_bytes,
    load,
    one_part,
    read_manifest,
    stream,
    unpacked,
    words,
    write_array,
    write_manifest,
)
from support.limits import memory_cap

import replaybank as rb
from replaybank import checkpoint
from replaybank.checkpoint import CheckpointError, compression, shards

KINDS = ["ItemBuffer", "SequenceBuffer", "ReplayBuffer"]


def played(kind, compress=True):
    source, letters, options = stream(kind)
    buffer = getattr(rb, kind)(24, 2, **options, compress=compress, seed=0)
    source.play(buffer, words(0, 30, letters))
    return buffer


def screens(start, count):
    """Frames of 4,096 bytes, black but for 64 bytes of noise."""
    frames = np.zeros((count, 4096), np.uint8)
    frames[:, :64] = np.random.default_rng(start).integers(256, size=(count, 64))
    return frames


def filled(count=2000, compress=True):
    buffer = rb.ItemBuffer(count, compress=compress)
    buffer.extend(screens(0, count))
    return buffer


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("capacity", [None, 10])
def test_it_loads_on_every_runtime_as_the_uncompressed_one_does(runtime, kind, capacity, tmp_path):
    played(kind).save(tmp_path / "small")
    played(kind, compress=False).save(tmp_path / "plain")
    loaded, expected = (
        load(runtime, tmp_path / "small", capacity=capacity),
        rb.load(tmp_path / "plain", capacity=capacity),
    )
    assert_same(loaded.contents(), expected.contents())
    assert_same(loaded.priorities(loaded.ids()), expected.priorities(expected.ids()))
    loaded.save(tmp_path / "again")
    assert checkpoint.summary(tmp_path / "again")["options"].get("compress", False) == runtime.is_host


def test_any_zstandard_decoder_gives_the_bytes_of_the_uncompressed_checkpoint(tmp_path):
    folders = tmp_path / "small", tmp_path / "plain"
    filled().save(folders[0])
    filled(compress=False).save(folders[1])
    small, plain = map(read_manifest, folders)
    assert small["index"] == plain["index"] and len(plain["steps"]) > 1
    assert "compress" not in plain["options"] and set(plain["steps"][0]) == {"name", "length"}
    for ours, theirs in zip(small["steps"], plain["steps"], strict=True):
        assert_same(unpacked(np.load(folders[0] / ours["name"])), np.load(folders[1] / theirs["name"]))
        assert ours["raw_length"] == theirs["length"]
    assert disk_bytes(folders[0]) < 2000 * 100
    assert checkpoint.summary(folders[0])["bytes"] == sum(
        path.stat().st_size for path in folders[0].glob("*.npy")
    )


def test_noise_takes_hardly_more_room_than_uncompressed(tmp_path):
    noise = np.random.default_rng(0).integers(256, size=(500, 1024), dtype=np.uint8)
    for compress in (False, True):
        buffer = rb.ItemBuffer(500, compress=compress)
        buffer.extend(noise)
        buffer.save(tmp_path / str(compress))
    assert disk_bytes(tmp_path / "True") < 1.002 * disk_bytes(tmp_path / "False")


def test_later_saves_write_what_changed_and_the_folder_stays_small(tmp_path):
    buffer = filled()
    first = bytes_written(buffer, tmp_path)
    for turn in range(1, 25):
        buffer.extend(screens(turn, 100))
        assert bytes_written(buffer, tmp_path) < first / 3
        assert disk_bytes(tmp_path) < 1.4 * first
    assert_same(rb.load(tmp_path).contents(), np.concatenate([screens(turn, 100) for turn in range(5, 25)]))


def test_saving_over_a_checkpoint_of_the_other_sort_keeps_none_of_its_steps_files(tmp_path):
    for compress in (False, True, False):
        filled(100, compress).save(tmp_path)
        assert (disk_bytes(tmp_path) < 100 * 200) == compress
        assert_same(rb.load(tmp_path).contents(), screens(0, 100))


@pytest.mark.parametrize("capacity", [None, 6, 20])
def test_blocks_may_span_parts(capacity, tmp_path, monkeypatch):
    monkeypatch.setattr(compression, "MOST_PART_BYTES", 50)
    played("ReplayBuffer").save(tmp_path / "small")
    played("ReplayBuffer", compress=False).save(tmp_path / "plain")
    assert_same(*(rb.load(tmp_path / name, capacity=capacity).contents() for name in ("small", "plain")))


def test_an_item_larger_than_a_part_is_saved(tmp_path):
    item = np.arange(1_500_000, dtype=np.int32) // 1000
    buffer = rb.ItemBuffer(2, compress=True)
    buffer.add(item)
    buffer.save(tmp_path)
    assert_same(rb.load(tmp_path).contents(), item[None])


def test_shards_are_compressed_and_a_second_save_shares_their_files(tmp_path):
    buffer = filled(300)
    inodes = []
    for _ in range(2):
        shards.save(tmp_path, 2, lambda _, folder: buffer.save(folder))
        inodes.append({path.stat().st_ino for path in tmp_path.rglob("steps-*")})
    assert inodes[0] == inodes[1]
    for folder in shards.folders(tmp_path):
        assert disk_bytes(folder) < 300 * 200
        assert_same(rb.load(folder).contents(), screens(0, 300))


def test_a_save_that_is_stopped_leaves_the_old_checkpoint(tmp_path):
    def stop(done, total):
        if done > total // 2:
            raise KeyboardInterrupt

    buffer = filled()
    buffer.save(tmp_path)
    before = sorted(tmp_path.iterdir())
    buffer.extend(screens(1, 2000))
    with pytest.raises(KeyboardInterrupt):
        buffer.save(tmp_path, progress=stop)
    assert sorted(tmp_path.iterdir()) == before
    assert_same(rb.load(tmp_path).contents(), screens(0, 2000))


def test_without_zstandard_the_error_names_the_extra(runtime, tmp_path, monkeypatch):
    played("ItemBuffer").save(tmp_path)
    monkeypatch.setitem(sys.modules, "zstandard", None)
    assert checkpoint.summary(tmp_path)["size"] == 24
    for read in (checkpoint.verify, lambda path: load(runtime, path)):
        with pytest.raises(ModuleNotFoundError, match=r"replaybank\[compress\]"):
            read(tmp_path)


def zeros_frame(nbytes, declared):
    """A Zstandard frame of `nbytes` zeros, in run-length blocks, whose header declares another size or none."""
    header = b"\x00\x38" if declared is None else b"\xc0\x38" + struct.pack("<Q", declared)
    block = (1 << 17 << 3 | 2).to_bytes(3, "little") + b"\0"
    return zstandard.FRAME_HEADER + header + block * (nbytes >> 17) + b"\x01\0\0"


RAW = 20 * 4096
FORGERIES = {
    "a bomb that says so": lambda raw: one_part(zeros_frame(8 << 30, 8 << 30), RAW),
    "a bomb that declares the right size": lambda raw: one_part(zeros_frame(8 << 30, RAW), RAW),
    "a bomb that declares no size": lambda raw: one_part(zeros_frame(8 << 30, None), RAW),
    "a part of 4 GB": lambda raw: one_part(zeros_frame(4 << 30, 2**32 - 1), 2**32 - 1),
    "too few bytes": lambda raw: one_part(zstandard.compress(raw[:-1]), RAW - 1),
    "too many bytes": lambda raw: one_part(zstandard.compress(raw + b"0"), RAW + 1),
    "a frame that is cut off": lambda raw: one_part(zstandard.compress(raw)[:-9], RAW),
    "two frames in a part": lambda raw: one_part(zstandard.compress(raw) * 2, RAW),
    "a part too many": lambda raw: one_part(zstandard.compress(raw), RAW) * 2,
    "bytes after the last part": lambda raw: one_part(zstandard.compress(raw), RAW) + b"0",
    "no prefix": zstandard.compress,
    "not compressed": lambda raw: raw,
}


def forge_steps(folder, forgery):
    filled(20).save(folder)
    document = read_manifest(folder)
    write_array(folder, document["steps"][0], np.frombuffer(forgery(screens(0, 20).tobytes()), np.uint8))
    write_manifest(folder, document)
    return document["steps"][0]["name"]


def test_a_file_written_by_the_description_of_the_format_loads(tmp_path):
    forge_steps(tmp_path, lambda raw: one_part(zstandard.compress(raw, 9), RAW))
    assert_same(rb.load(tmp_path).contents(), screens(0, 20))
    assert zstandard.ZstdDecompressor().stream_reader(io.BytesIO(zeros_frame(1 << 18, None))).read() == bytes(
        1 << 18
    )


@pytest.mark.parametrize("forgery", FORGERIES)
def test_forged_parts_are_refused_without_taking_memory(forgery, tmp_path):
    name = forge_steps(tmp_path, FORGERIES[forgery])
    for read in (rb.load, checkpoint.verify, lambda folder: rb.load(folder, capacity=5)):
        with memory_cap(1 << 30), pytest.raises(CheckpointError, match=name):
            read(tmp_path)


@pytest.mark.parametrize(
    "change",
    [
        lambda d: d["steps"][0].update(raw_length=1 << 40),
        lambda d: d["steps"][0].update(raw_length=RAW + 1),
        lambda d: d["steps"][0].update(raw_length=RAW - 1),
        lambda d: d["steps"][0].pop("raw_length"),
        lambda d: d["options"].pop("compress"),
        lambda d: d["options"].update(compress=3),
        lambda d: d["index"].update(raw_length=72),
    ],
)
def test_a_manifest_that_misdescribes_the_compression_is_refused(change, tmp_path):
    filled(20).save(tmp_path)
    document = read_manifest(tmp_path)
    change(document)
    write_manifest(tmp_path, document)
    with pytest.raises(CheckpointError, match=r"replaybank\.json .*(raw_length|compress)|npy is damaged"):
        load(HOST, tmp_path)


def test_a_small_file_cannot_claim_one_block_of_gigabytes(tmp_path):
    filled(20).save(tmp_path)
    document, count = read_manifest(tmp_path), 1 << 20
    document["options"]["capacity"] = count
    document.update(written=[count], sizes=[count])
    bomb = one_part(zeros_frame(1 << 22, 1 << 22), 1 << 22) * 1024
    write_array(tmp_path, document["steps"][0], np.frombuffer(bomb, np.uint8))
    document["steps"][0]["raw_length"] = count * 4096
    write_array(tmp_path, document["index"], np.int64([0, 0, count, 0, 0, 0, 0, 0, 0]))
    write_manifest(tmp_path, document)
    with memory_cap(1 << 30), pytest.raises(CheckpointError, match=document["index"]["name"]):
        checkpoint.verify(tmp_path)
