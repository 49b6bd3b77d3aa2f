"""When the fault lies with the disk or the folder, the message names the real cause and the path."""

import errno
import os
import re
import shutil

import numpy as np
import pytest

import replaybank as rb
from replaybank import checkpoint
from replaybank.checkpoint import CheckpointError, shards


def items(*values):
    buffer = rb.ItemBuffer(4, sampler=rb.Prioritized())
    buffer.extend(np.int32(values))
    return buffer


def save_shards(path, *values):
    shards.save(path, 2, lambda _, folder: items(*values).save(folder))


def fail(monkeypatch, name, number):
    def failing(*_):
        raise OSError(number, os.strerror(number))

    monkeypatch.setattr(os, name, failing, raising=False)


def replace_by_link(path, elsewhere):
    shutil.move(path, elsewhere)
    path.symlink_to(elsewhere)
    return rf"{re.escape(str(path))}: expected .*, got a symbolic link to '{re.escape(str(elsewhere))}'"


@pytest.mark.parametrize("name", ["replaybank.json", "index-*", "steps-*", "priorities-*"])
def test_a_link_inside_a_checkpoint_is_named_and_the_remedy_works(name, tmp_path):
    items(1, 2).save(folder := tmp_path / "saved")
    message = replace_by_link(next(folder.glob(name)), tmp_path / "elsewhere")
    for call in rb.load, checkpoint.verify:
        with pytest.raises(CheckpointError, match=f"{message}.*cp -rL"):
            call(folder)
    assert rb.load(shutil.copytree(folder, tmp_path / "copy", symlinks=False)).contents().tolist() == [1, 2]


@pytest.mark.parametrize("name", ["replaybank-shards.json", "save-*", "save-*/shard-1"])
def test_a_link_inside_a_sharded_checkpoint_is_named(name, tmp_path):
    save_shards(folder := tmp_path / "saved", 1)
    with pytest.raises(
        CheckpointError, match=replace_by_link(next(folder.glob(name)), tmp_path / "elsewhere")
    ):
        shards.folders(folder)


def test_a_linked_lock_file_is_named_by_a_save_and_does_not_stop_a_load(tmp_path):
    items(1).save(folder := tmp_path / "saved")
    replace_by_link(folder / "replaybank.lock", tmp_path / "elsewhere")
    with pytest.raises(OSError, match=r"replaybank\.lock: .*symbolic link. Delete it"):
        items(2).save(folder)
    assert rb.load(folder).contents().tolist() == [1]


def test_a_folder_in_place_of_a_file_is_named(tmp_path):
    items(1).save(tmp_path)
    (path := next(tmp_path.glob("steps-*"))).unlink()
    path.mkdir()
    with pytest.raises(CheckpointError, match=f"{path.name}: expected a plain file, got a folder"):
        rb.load(tmp_path)


@pytest.mark.parametrize("below", ["", "run/replay"])
def test_a_path_through_a_link_works_unless_the_link_leads_nowhere(below, tmp_path):
    (link := tmp_path / "scratch").symlink_to(tmp_path / "unmounted")
    for call in rb.load, items(1).save, shards.folders, lambda path: save_shards(path, 1):
        with pytest.raises(FileNotFoundError, match=r"scratch: .*link to '.*unmounted', which leads nowhere"):
            call(link / below)
    (tmp_path / "unmounted").mkdir()
    items(1).save(link / below)
    assert rb.load(link / below).contents().tolist() == [1]


@pytest.mark.parametrize("sharded", [False, True])
@pytest.mark.parametrize(
    ("number", "cause"),
    [(errno.ENOSPC, "the disk is full"), (errno.EDQUOT, "quota is used up"), (errno.EFBIG, "larger than")],
)
def test_a_save_without_room_names_the_folder_and_keeps_the_last_one(
    sharded, number, cause, tmp_path, monkeypatch
):
    save = save_shards if sharded else lambda path, value: items(value).save(path)
    save(tmp_path, 1)
    with monkeypatch.context() as patch, pytest.raises(OSError, match=f"{tmp_path}: .*{cause}") as refusal:
        fail(patch, "fsync", number)
        save(tmp_path, 2)
    assert refusal.value.errno == number
    assert rb.load(shards.folders(tmp_path)[0] if sharded else tmp_path).contents().tolist() == [1]


def test_a_failing_disk_is_named_by_its_folder(tmp_path, monkeypatch):
    fail(monkeypatch, "fsync", errno.EIO)
    with pytest.raises(OSError, match=f"Input/output error: '{tmp_path}'"):
        items(1).save(tmp_path)


def test_a_load_into_a_full_or_taken_folder_does_not_blame_the_checkpoint(tmp_path, monkeypatch):
    items(1).save(tmp_path / "saved")
    with monkeypatch.context() as patch, pytest.raises(OSError, match=r"mapped.*larger disk") as refusal:
        fail(patch, "posix_fallocate", errno.ENOSPC)
        rb.load(tmp_path / "saved", folder=tmp_path / "mapped")
    assert refusal.value.errno == errno.ENOSPC and "replaybank.json" not in str(refusal.value)

    first = rb.load(tmp_path / "saved", folder=tmp_path / "taken")
    with pytest.raises(ValueError, match=r"^folder: .*another buffer"):
        rb.load(tmp_path / "saved", folder=tmp_path / "taken")
    assert first.contents().tolist() == [1]
