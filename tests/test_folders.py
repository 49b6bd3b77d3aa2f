"""Folders of buffers, checkpoints and services: their locks, and what the system leaves in them."""

import errno
import os
import subprocess
import sys
import textwrap
import threading

import pytest
from support import chain, stack

import replaybank as rb
from replaybank.checkpoint import files
from replaybank.cli import main
from replaybank.core.folders import FolderInUse, FolderLock

CLUTTER = [".nfs1", ".nfs000000000a3b5c7d00000001", ".DS_Store", "._storage.rows", "Thumbs.db"]


def fail_locks(monkeypatch, number):
    def flock(*_):
        raise OSError(number, os.strerror(number))

    monkeypatch.setattr("portalocker.portalocker.LOCKER", flock)


def python(script, *arguments):
    command = [sys.executable, "-c", textwrap.dedent(script), *arguments]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)


def items(*values, **options):
    buffer = rb.ItemBuffer(4, **options)
    buffer.extend(list(values))
    return buffer


def test_what_the_system_leaves_in_a_folder_does_not_count_and_is_left_alone(tmp_path):
    (tmp_path / "lost+found").mkdir()
    for name in CLUTTER:
        (tmp_path / name).write_text(name)
    assert items(1, 2, folder=tmp_path).contents().tolist() == [1, 2]
    assert sorted(os.listdir(tmp_path)) == sorted([*CLUTTER, "lost+found"])
    (tmp_path / ".env").touch()
    with pytest.raises(ValueError, match=r"holds '\.env'"):
        items(1, folder=tmp_path)


@pytest.mark.parametrize("number", [errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP, 524])
def test_a_file_system_without_locks_works_with_a_warning(number, tmp_path, monkeypatch):
    fail_locks(monkeypatch, number)
    with pytest.warns(UserWarning, match="mapped cannot be locked.*one process at a time"):
        buffer = items(1, 2, folder=tmp_path / "mapped")
        with pytest.raises(ValueError, match="another buffer"):
            items(3, folder=tmp_path / "mapped")
    with pytest.warns(UserWarning, match="saved cannot be locked") as caught:
        buffer.save(tmp_path / "saved")
    assert caught[0].filename == __file__
    assert rb.load(tmp_path / "saved").contents().tolist() == [1, 2]


def test_a_lock_that_fails_for_another_reason_stops_the_save_and_names_its_file(tmp_path, monkeypatch):
    fail_locks(monkeypatch, errno.EIO)
    with pytest.raises(OSError, match=r"replaybank\.lock") as refusal:
        items(1).save(tmp_path)
    assert refusal.value.errno == errno.EIO


@pytest.mark.parametrize("has_lock_file", [True, False])
def test_loading_opens_nothing_for_writing(has_lock_file, tmp_path, monkeypatch):
    items(1, 2).save(tmp_path)
    if not has_lock_file:
        (tmp_path / "replaybank.lock").unlink()
    before, real = sorted(os.listdir(tmp_path)), os.open

    def read_only(path, flags, *rest):  # Permissions would not stop root.
        assert not flags & (os.O_RDWR | os.O_WRONLY | os.O_CREAT)
        return real(path, flags, *rest)

    monkeypatch.setattr(os, "open", read_only)
    assert rb.load(tmp_path).contents().tolist() == [1, 2]
    assert sorted(os.listdir(tmp_path)) == before


def test_readers_share_a_folder_and_a_writer_waits_for_the_last(tmp_path):
    path = tmp_path / "lock"
    path.touch()
    readers = [FolderLock(path, shared=True, timeout=0) for _ in range(2)]
    for reader in readers:
        with pytest.raises(FolderInUse):
            FolderLock(path, timeout=0)
        reader.release()
    writer = FolderLock(path, timeout=0)
    with pytest.raises(FolderInUse):
        FolderLock(path, shared=True, timeout=0)
    writer.release()


def test_a_waiting_holder_still_excludes_others_after_the_last_one_deleted_the_file(tmp_path):
    path, waited = tmp_path / "lock", []
    first = FolderLock(path)
    waiter = threading.Thread(target=lambda: waited.append(FolderLock(path)))
    waiter.start()
    waiter.join(0.2)
    path.unlink()
    first.release()
    waiter.join()
    with pytest.raises(FolderInUse):
        FolderLock(path, timeout=0)


def test_a_kill_frees_the_folder_although_a_forked_worker_lives_on(tmp_path):
    script = """
        import os, sys, replaybank as rb
        buffer = rb.ItemBuffer(4, folder=sys.argv[1])
        if os.fork() == 0:
            print("forked", flush=True)
        sys.stdin.read()
    """
    with python(script, tmp_path) as owner:
        assert owner.stdout.readline() == "forked\n"
        with pytest.raises(ValueError, match="another buffer"):
            items(1, folder=tmp_path)
        owner.kill()
        owner.wait()
        assert items(1, folder=tmp_path).contents().tolist() == [1]


def test_the_lock_library_is_imported_at_first_use_even_if_that_is_at_exit(tmp_path):
    script = """
        import atexit, sys, replaybank as rb
        buffer = rb.ItemBuffer(4)
        buffer.add(7)
        print("portalocker" in sys.modules)
        atexit.register(buffer.save, sys.argv[1])
    """
    assert python(script, tmp_path).communicate()[0] == "False\n"
    assert rb.load(tmp_path).contents().tolist() == [7]


def cluttered(folder):
    folder.mkdir()
    for name in CLUTTER:
        (folder / name).write_text(name)
    return folder


@pytest.mark.parametrize("to", ["checkpoint", "minari"])
def test_convert_takes_a_folder_with_only_clutter_for_an_empty_one(tmp_path, to):
    buffer, target = rb.ReplayBuffer(4), cluttered(tmp_path / "walk-v0")
    buffer.extend(stack(chain(1, 2, 3, terminated=True)))
    buffer.save(tmp_path / "source")
    assert main(["convert", str(tmp_path / "source"), str(target), "--to", to]) == 0
    opened = rb.load(target) if to == "checkpoint" else rb.ReplayBuffer.from_dataset(target)
    assert opened.contents().next_obs.tolist() == [2, 3]
    assert [(target / name).read_text() for name in CLUTTER] == CLUTTER


def test_convert_overwrites_what_a_killed_save_left_beside_clutter(tmp_path):
    target = cluttered(tmp_path / "target")
    (target / files.LOCK).touch()
    items(1, 2).save(tmp_path / "source")
    assert main(["convert", str(tmp_path / "source"), str(target), "--to", "checkpoint", "--overwrite"]) == 0
    assert rb.load(target).contents().tolist() == [1, 2]
