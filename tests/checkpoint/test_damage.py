"""Damaged and forged checkpoints are refused with the file's name, and never reach past an array."""

import copy
import os
import shutil

import numpy as np
import pytest
import zstandard
from support import HOST, assert_same
from support.checkpoints import (
    MANIFEST,
    load,
    one_part,
    read_manifest,
    stream,
    unpacked,
    words,
    write_array,
    write_manifest,
)
from support.limits import run_limited

import replaybank as rb
from replaybank import checkpoint
from replaybank.checkpoint import CheckpointError, shards


def save_steps(folder, compress=False):
    source, letters, options = stream("ReplayBuffer")
    buffer = rb.ReplayBuffer(24, 2, **options, compress=compress)
    source.play(buffer, words(0, 30, letters))
    buffer.save(folder)
    return buffer


def flip(path, position):
    content = bytearray(path.read_bytes())
    content[position] ^= 1
    path.write_bytes(content)


DAMAGE = {
    "a bit of the header": lambda path: flip(path, 12),
    "a bit of the data": lambda path: flip(path, -5),
    "cut off": lambda path: path.write_bytes(path.read_bytes()[:-4]),
    "longer": lambda path: path.write_bytes(path.read_bytes() + b"0"),
    "empty": lambda path: path.write_bytes(b""),
    "missing": lambda path: path.unlink(),
    "pickled": lambda path: np.save(path.open("wb"), np.array([{}] * 100, object)),
}


@pytest.mark.parametrize(
    ("kind", "compress"),
    [*((kind, False) for kind in ["steps-", "index-", "priorities-", MANIFEST]), ("steps-", True)],
)
@pytest.mark.parametrize("damage", DAMAGE)
def test_damage_is_named_and_the_next_save_repairs_it(kind, compress, damage, tmp_path):
    buffer = save_steps(tmp_path, compress)
    (path,) = tmp_path.glob(f"{kind}*")
    DAMAGE[damage](path)
    for call in (rb.load, checkpoint.verify, lambda folder: rb.load(folder, capacity=20)):
        with pytest.raises(CheckpointError, match=path.name):
            call(tmp_path)
    buffer.save(tmp_path)
    assert_same(rb.load(tmp_path).contents(), buffer.contents())


def test_a_manifest_that_was_edited_is_noticed(tmp_path):
    save_steps(tmp_path)
    path = tmp_path / MANIFEST
    path.write_text(path.read_text().replace('"alpha": 0.7', '"alpha": 0.6'))
    with pytest.raises(CheckpointError, match="checksum"):
        rb.load(tmp_path)


@pytest.mark.parametrize("kind", ["steps-", MANIFEST])
def test_a_git_lfs_pointer_is_called_that(kind, tmp_path):
    save_steps(tmp_path)
    next(tmp_path.glob(f"{kind}*")).write_text("version https://git-lfs.github.com/spec/v1\nsize 12\n")
    with pytest.raises(CheckpointError, match="git lfs pull"):
        rb.load(tmp_path)


def test_what_is_no_checkpoint_is_refused(runtime, tmp_path):
    (tmp_path / "file").write_text("")
    with pytest.raises(FileNotFoundError, match="absent"):
        load(runtime, tmp_path / "absent")
    for path in (tmp_path, tmp_path / "file"):
        with pytest.raises(CheckpointError, match="is not a checkpoint"):
            load(runtime, path)
    with pytest.raises(TypeError, match="path: expected"):
        load(runtime, 3)
    save_steps(tmp_path / "saved")
    with pytest.raises(ValueError, match="capacity: expected"):
        load(runtime, tmp_path / "saved", capacity=0)
    assert sorted(os.listdir(tmp_path)) == ["file", "saved"]


@pytest.mark.parametrize("way", ["relative", "absolute", "link"])
def test_a_file_outside_the_folder_is_refused_though_it_is_sound(way, tmp_path):
    save_steps(folder := tmp_path / "saved")
    document = read_manifest(folder)
    name = document["steps"][0]["name"]
    shutil.move(folder / name, tmp_path / name)
    (folder / name).symlink_to(tmp_path / name)
    document["steps"][0]["name"] = {"relative": f"../{name}", "absolute": str(tmp_path / name), "link": name}[
        way
    ]
    write_manifest(folder, document)
    with pytest.raises(CheckpointError, match="plain file" if way == "link" else "in this folder"):
        rb.load(folder)
    save_steps(folder)
    assert (tmp_path / name).exists()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda d: d["options"].update(capacity=10**15), "capacity"),
        (lambda d: d["options"].update(capacity=10**9, num_envs=10**9), "expected 1000000000 numbers"),
        (lambda d: d["layout"].update(shape=[10**6] * 3), "at most"),
        (lambda d: d["layout"].update(dtype="object"), "numeric dtype"),
        (lambda d: d["layout"].update(shape=[10**8]) or d["options"].update(capacity=10**9), "memory"),
        (lambda d: d["index"].update(length=9 * 10**12), "expected 72,000,000,000,128 bytes"),
        (lambda d: d.update(sizes=[10**9]), "sizes"),
    ],
)
def test_absurd_sizes_are_refused_before_anything_is_allocated(runtime, change, message, tmp_path):
    rb.ItemBuffer(4, example=np.int32(0)).save(tmp_path)
    document = read_manifest(tmp_path)
    change(document)
    write_manifest(tmp_path, document)
    with pytest.raises(ValueError, match=message) as caught:
        load(runtime, tmp_path)
    assert str(tmp_path) in str(caught.value)


ODD = [None, True, -1, 0, 1, 2, 3, 13, 2**31, 2**62, 10**30, 0.5, float("nan"), "", "uint8", [], {}, [[1, 2]]]


def places(node):
    for key in node if isinstance(node, dict) else range(len(node)):
        yield node, key
        if isinstance(node[key], dict | list):
            yield from places(node[key])


def forge(folder, document, rng):
    """Change the manifest, the index or the blocks, and make the checksums match."""
    document, what = copy.deepcopy(document), rng.integers(4)
    if what == 0:
        options = list(places(document))
        node, key = options[rng.integers(len(options))]
        if rng.random() < 0.1:
            del node[key]
        else:
            node[key] = ODD[rng.integers(len(ODD))]
    else:
        entry = (
            document["index"] if what == 1 else document["steps" if rng.random() < 0.9 else "priorities"][0]
        )
        array = np.load(folder / entry["name"])
        # Mostly the blocks inside a compressed file are changed, and else its compressed bytes.
        if repack := "raw_length" in entry and (what == 3 or rng.random() < 0.3):
            array = unpacked(array)
        if what == 1:
            array[rng.integers(len(array))] += rng.choice([-1, 1, 2, 100, 2**32, 2**62, -(2**62)])
        elif what == 2 or array.dtype != np.uint8:
            array.view(np.uint8)[rng.integers(array.nbytes, size=4)] = rng.integers(256, size=4)
        else:
            # Headers that could be real, in an order that no buffer writes.
            _, _, count, _, _, _, offset, _, _ = rng.choice(
                np.load(folder / document["index"]["name"]).reshape(-1, 9)
            )
            records = array[offset : offset + count * 42].reshape(count, 42)
            records[:, 0] = rng.integers(20, size=count)
            rng.shuffle(records[rng.integers(2) :, 4])
        if repack:
            array = np.frombuffer(one_part(zstandard.compress(array.tobytes()), len(array)), np.uint8)
        write_array(folder, entry, array)
    write_manifest(folder, document)


def fuzz(folder, rounds, compress):
    """Whatever loads must then stand up to use. Return how many did."""
    save_steps(folder, compress)
    document, rng, loaded = read_manifest(folder), np.random.default_rng(0), 0
    source, letters, _ = stream("ReplayBuffer")
    writes = source.many(words(1, 30, letters))[:2]
    for _ in range(rounds):
        forge(folder, document, rng)
        try:
            buffer = load(HOST, folder, capacity=[None, None, 10, 40][rng.integers(4)])
        except ValueError as error:
            # It is the constructor that refuses a path which names no field.
            assert isinstance(error, CheckpointError) or "compress: expected" in str(error)
            assert str(folder) in str(error)
            continue
        loaded += 1
        checkpoint.verify(folder)
        for _ in range(2):
            if read_manifest(folder)["doubt"]:  # Any text is a valid one.
                with pytest.raises(ValueError, match="in doubt"):
                    buffer.get(buffer.ids(), gamma=0.5, n_step=3)
            else:
                buffer.get(buffer.ids(), gamma=0.5, n_step=3)
            for boundaries in ("within", "pad", "align_end"):
                buffer.get_sequences(buffer.ids(), 3, boundaries)
            try:
                buffer.extend(*writes)
            except (TypeError, ValueError):
                break  # Its layout is another now.
    return loaded


@pytest.mark.parametrize("compress", [False, ["obs", "extras/state"]], ids=["plain", "compressed"])
def test_forged_checkpoints_are_refused_or_safe_to_use(compress, tmp_path):
    # Under `make sanitize`, a reach past an array ends the process.
    loaded = run_limited(fuzz, tmp_path, 400, compress, cpu_seconds=180)
    assert 60 < loaded < 340


def test_flags_that_the_index_does_not_count_are_refused(runtime, tmp_path):
    source, _, options = stream("SequenceBuffer")
    buffer = rb.SequenceBuffer(24, 2, **options)
    source.play(buffer, [".."])
    buffer.save(tmp_path)
    document = read_manifest(tmp_path)
    array = np.load(tmp_path / document["steps"][0]["name"])
    array[4] |= 8
    write_array(tmp_path, document["steps"][0], array)
    write_manifest(tmp_path, document)
    with pytest.raises(CheckpointError, match=document["steps"][0]["name"]):
        load(runtime, tmp_path)


def test_shards_given_as_one_checkpoint_are_refused_with_the_way_out(tmp_path):
    buffer = rb.ItemBuffer(4, example=0)
    shards.save(tmp_path, 2, lambda _, folder: buffer.save(folder))
    for read in (rb.load, checkpoint.summary, checkpoint.verify):
        with pytest.raises(CheckpointError, match=r"got a sharded one.*sharding\.load"):
            read(tmp_path)
