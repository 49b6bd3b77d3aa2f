"""Whatever stops a save, the folder holds one whole checkpoint, and nobody else's files are touched."""

import builtins
import errno
import fcntl
import io
import itertools
import os
import shutil
import subprocess
import sys
import threading
import time
import warnings

import jax
import numpy as np
import pytest
from support import JAX, assert_same
from support.checkpoints import MANIFEST, listing, read_manifest, write_manifest

import replaybank as rb
from replaybank import checkpoint


def filled(value, count=1500):
    """A buffer whose save takes several files."""
    buffer = rb.ItemBuffer(1500, sampler=rb.Prioritized())
    grow(buffer, value, count)
    return buffer


def grow(buffer, value, count):
    items = np.full((count, 256), value, np.int32)
    items[:, 0] = np.arange(count)
    buffer.extend(items, priority=np.full(count, value))


def held(buffer):
    return buffer.contents(), buffer.priorities(buffer.ids())


class Saboteur:
    """Makes the file operation with a given number raise."""

    def __init__(self, patch, number, error):
        self.counter, self.number, self.error, self.struck = itertools.count(), number, error, None
        for name in ("mkdir", "open", "fsync", "replace", "unlink", "listdir"):
            patch.setattr(os, name, self.wrap(name, getattr(os, name)))
        patch.setattr("portalocker.portalocker.LOCKER", self.wrap("flock", fcntl.flock))
        patch.setattr(io, "FileIO", self.wrap("read", io.FileIO))
        patch.setattr(io, "open", self.wrap("read", io.open))
        wrap, real = self.wrap, builtins.open

        class Stream(io.BufferedWriter):
            write = wrap("write", io.BufferedWriter.write)
            flush = wrap("flush", io.BufferedWriter.flush)

        patch.setattr(builtins, "open", self.wrap("create", lambda path, mode: Stream(real(path, mode, 0))))

    def wrap(self, name, function):
        def call(*args, **options):
            if next(self.counter) == self.number:
                self.struck = name
                raise self.error
            return function(*args, **options)

        return call


@pytest.mark.parametrize(
    ("error", "first", "background"),
    [
        (OSError(errno.ENOSPC, "full"), False, False),
        (OSError(errno.EIO, "bad"), True, False),
        (KeyboardInterrupt(), False, False),
        (OSError(errno.ENOSPC, "full"), False, True),
    ],
    ids=["full disk", "first save", "interrupt", "background"],
)
def test_a_save_failed_at_each_file_operation_leaves_a_whole_checkpoint(error, first, background, tmp_path):
    buffer, folder, struck = filled(1), tmp_path / "saved", set()
    buffer.save(tmp_path / "old")
    old = held(buffer)
    grow(buffer, 2, 1100)
    buffer.save(tmp_path / "new")
    new = held(buffer)
    for number in itertools.count():
        shutil.rmtree(folder, ignore_errors=True)
        if not first:
            shutil.copytree(tmp_path / "old", folder)
        with pytest.MonkeyPatch.context() as patch, warnings.catch_warnings(action="ignore"):
            saboteur, failed = Saboteur(patch, number, error), True
            try:
                buffer.save(folder, background=True).result(60) if background else buffer.save(folder)
                failed = False
            except type(error):
                pass
        if saboteur.struck is None:
            break
        struck.add(saboteur.struck)
        # An interrupt can also come after the save has taken effect.
        if failed and isinstance(error, KeyboardInterrupt):
            failed = listing(folder)[MANIFEST][1] == listing(tmp_path / "old")[MANIFEST][1]
        if failed and first:
            assert not list(folder.glob("*.*[yp]")) and not checkpoint.is_checkpoint(folder)
        else:
            assert_same(held(rb.load(folder)), old if failed else new)
        if failed and not first:
            assert listing(folder).keys() == listing(tmp_path / "old").keys()
        buffer.save(folder)
        assert_same(held(rb.load(folder)), new)
        assert len(listing(folder)) == checkpoint.summary(folder)["files"] + 2
    assert struck >= {"mkdir", "open", "flock", "create", "write", "flush", "fsync", "replace", "listdir"}


SAVER = """
import os, sys
import numpy as np
import replaybank as rb

def work(folder, value):
    buffer = rb.ItemBuffer(1500)
    # Every save holds 1500 rows: the newest 1100 of one value, and the rest of the value before.
    while True:
        buffer.extend(np.full((1100, 256), value, np.int32) + np.arange(1100, dtype=np.int32)[:, None] * 2**20)
        if len(buffer) == 1500:
            buffer.save(folder)
        value += 1

buffer = rb.ItemBuffer(1500)
buffer.add(np.zeros(256, np.int32))
buffer.save(sys.argv[1] + "-warm")
# Forking spares each victim the imports. This process ends its children when told, or when its input closes.
for line in sys.stdin:
    children = []
    for value in map(int, line.split()):
        if (child := os.fork()) == 0:
            try:
                work(sys.argv[1], value)
            finally:
                os._exit(1)
        children.append(child)
    sys.stdin.readline()
    for child in children:
        os.kill(child, 9)
    print(*[os.waitpid(child, 0)[1] for child in children], flush=True)
"""


def newest_value(folder):
    """Load a saver's checkpoint, assert that it is one save's, and return the value that it ends with."""
    rows = rb.load(folder).contents()
    value = rows[-1, 0] % 2**20
    expected = np.r_[np.arange(700, 1100) * 2**20 + value - 1, np.arange(1100) * 2**20 + value]
    assert (rows == expected[:, None]).all()
    return value


def test_killed_and_competing_writers_always_leave_one_whole_save(tmp_path):
    folder, rng = tmp_path / "saved", np.random.default_rng(0)
    command = [sys.executable, "-c", SAVER, folder]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as saver:
        for turn in range(1, 17):
            writers = {2 * turn, 2 * turn + 1} if turn % 4 == 0 else {2 * turn}
            print(*(10_000 * writer for writer in writers), file=saver.stdin, flush=True)
            seen, deadline = set(), time.monotonic() + 120
            while not seen & writers:
                assert time.monotonic() < deadline
                time.sleep(0.02)
                if checkpoint.is_checkpoint(folder):
                    seen.add(newest_value(folder) // 10_000)
            time.sleep(rng.uniform(0, 0.05) + 0.2 * (len(writers) > 1))
            print(file=saver.stdin, flush=True)
            assert saver.stdout.readline().split() == ["9"] * len(writers)
            assert newest_value(folder) // 10_000 in writers
    filled(1).save(folder)
    assert len(listing(folder)) == checkpoint.summary(folder)["files"] + 2


def test_threads_that_write_and_save_at_once_do_not_mix(tmp_path):
    buffers, errors = [filled(1), filled(1000)], []

    def work(buffer, base, saving):
        try:
            for value in range(base, base + 6):
                buffer.save(tmp_path) if saving else grow(buffer, value, 1500)
        except Exception as error:
            errors.append(error)

    buffers[0].save(tmp_path)
    jobs = [(buffer, 1 + 999 * n, saving) for n, buffer in enumerate(buffers) for saving in (True, False)]
    threads = [threading.Thread(target=work, args=job) for job in jobs]
    for thread in threads:
        thread.start()
    for thread in threads:
        rows, priorities = held(rb.load(tmp_path))
        assert len({*np.unique(rows[:, 1:]), *priorities}) == 1
        thread.join()
    assert not errors


def test_a_save_from_within_a_save_is_refused_rather_than_left_waiting(tmp_path):
    buffer = filled(1, 10)
    with pytest.raises(RuntimeError, match="in use"):
        buffer.save(tmp_path, progress=lambda *_: filled(2, 10).save(tmp_path))


def test_other_files_in_the_folder_are_left_alone(tmp_path):
    others = ["manifest.json", "notes.txt", "steps-1.npy", "index.npy", "replaybank-old.tmp", "sub/steps.npy"]
    (tmp_path / "sub").mkdir()
    for name in others:
        (tmp_path / name).write_text(name)
    for value in (1, 2):
        filled(value, 10).save(tmp_path)
    assert [(tmp_path / name).read_text() for name in others] == others


@pytest.mark.parametrize("name", ["", MANIFEST])
@pytest.mark.parametrize("text", ["mine", '{"mine": 1}'])
def test_a_file_that_is_not_a_checkpoints_is_not_overwritten(name, text, tmp_path):
    path = tmp_path / "saved" / name
    path.parent.mkdir(exist_ok=True)
    path.write_text(text)
    with pytest.raises(ValueError, match="left alone"):
        filled(1, 10).save(tmp_path / "saved")
    assert path.read_text() == text


def test_a_newer_checkpoint_is_neither_loaded_nor_overwritten(tmp_path):
    filled(1, 10).save(tmp_path)
    write_manifest(tmp_path, {"format": read_manifest(tmp_path)["format"], "version": 99})
    before = listing(tmp_path)
    for call in (rb.load, filled(2, 10).save):
        with pytest.raises(ValueError, match=r"version 99, newer.*Upgrade"):
            call(tmp_path)
    assert listing(tmp_path) == before


def test_a_traced_state_and_swapped_arguments_are_refused(tmp_path):
    holder = JAX.ItemBuffer(4, example=np.int32(0))
    with pytest.raises(TypeError, match="outside jit"):
        jax.jit(lambda state: holder.buffer.save(state, tmp_path))(holder.state)
    with pytest.raises(TypeError, match="state: expected"):
        holder.buffer.save(tmp_path, holder.state)
    assert not listing(tmp_path)
