import copy
import errno
import os
import pickle
import shutil
import subprocess
import sys
import textwrap

import numpy as np
import pytest
from support import HOST, Item, NStep, Pair, Window, assert_same, chain, stack, step
from support.checkpoints import stream, words

import replaybank as rb
from replaybank.core import memory

KINDS = ["ItemBuffer", "SequenceBuffer", "ReplayBuffer"]


def run(script, *arguments):
    command = [sys.executable, "-c", textwrap.dedent(script), *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=300)


def filled(kind, folder):
    source, letters, options = stream(kind)
    pair = Pair.make(HOST, kind, 24, 2, example=source.example, folder=folder, **options)
    source.play(pair, words(0, 40, letters))
    return pair, source, letters


def view_of(kind):
    return {"ItemBuffer": Item(), "SequenceBuffer": Window(3, "pad"), "ReplayBuffer": NStep(3, 0.5)}[kind]


@pytest.mark.parametrize("kind", KINDS)
def test_mapped_buffer_behaves_as_the_model(kind, tmp_path):
    pair, source, letters = filled(kind, tmp_path)
    pair.check_contents()
    pair.update_priorities(pair.buffer.ids(), np.arange(len(pair.buffer), dtype=np.float32))
    pair.check_sample(view_of(kind))
    pair.clear()
    source.extend(pair, words(1, 30, letters))
    pair.check_contents()
    pair.check_get(view_of(kind))


@pytest.mark.parametrize("kind", KINDS)
def test_checkpoint_loads_into_a_folder_and_goes_on(kind, tmp_path):
    pair, source, letters = filled(kind, tmp_path / "first")
    pair.buffer.save(tmp_path / "saved")
    pair.buffer = rb.load(tmp_path / "saved", example=source.example, folder=tmp_path / "second")
    assert (tmp_path / "second" / "storage.rows").exists()
    pair.check_contents()
    source.play(pair, words(2, 40, letters))
    pair.check_contents()
    pair.check_get(view_of(kind))


def test_data_is_in_the_files_and_their_space_is_reserved(tmp_path):
    buffer = rb.ItemBuffer(4096, example=np.zeros(1024, np.uint8), folder=tmp_path)
    assert (tmp_path / "storage.rows").stat().st_blocks * 512 >= 4096 * 1024
    item = np.random.default_rng(0).integers(256, size=1024, dtype=np.uint8)
    buffer.add(item)
    assert item.tobytes() in (tmp_path / "storage.rows").read_bytes()


def test_buffer_larger_than_memory_is_refused_with_the_way_out_and_works_in_a_folder(tmp_path, monkeypatch):
    monkeypatch.setattr(memory, "machine_memory", lambda: 100_000)
    items = np.arange(50_000)
    with pytest.raises(ValueError, match=r"400,000 bytes.*folder="):
        rb.ItemBuffer(50_000).extend(items)
    buffer = rb.ItemBuffer(50_000, folder=tmp_path)
    buffer.extend(items)
    assert buffer.get(buffer.ids()[-2:]).data.tolist() == [49_998, 49_999]
    for whole in (buffer.contents, lambda: copy.deepcopy(buffer)):
        with pytest.raises(ValueError, match="in parts"):
            whole()


def test_folder_in_use_is_refused_until_its_buffer_is_gone(tmp_path):
    first = rb.ItemBuffer(4, folder=tmp_path)
    first.add(7)
    with pytest.raises(ValueError, match="another buffer"):
        rb.ItemBuffer(4, folder=tmp_path)
    other = run("import sys, replaybank as rb; rb.ItemBuffer(4, folder=sys.argv[1])", tmp_path)
    assert "another buffer" in other.stderr
    assert first.contents().tolist() == [7]
    del first
    assert os.listdir(tmp_path) == []
    assert len(rb.ItemBuffer(4, folder=tmp_path)) == 0


def test_folder_with_other_files_is_refused_and_left_alone(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    for place in (tmp_path, tmp_path / "notes.txt"):
        with pytest.raises(ValueError, match=r"folder.*notes\.txt"):
            rb.ItemBuffer(4, folder=place)
    with pytest.raises(TypeError, match="folder"):
        rb.ItemBuffer(4, folder=True)
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("notes.txt", "mine")]


def test_files_of_a_killed_process_are_replaced(tmp_path):
    script = """
        import os, sys, replaybank as rb
        buffer = rb.ItemBuffer(4, folder=sys.argv[1])
        buffer.extend([1, 2, 3])
        os.kill(os.getpid(), 9)
    """
    assert run(script, tmp_path).returncode == -9 and os.listdir(tmp_path)
    buffer = rb.ItemBuffer(4, folder=tmp_path)
    buffer.add(5)
    assert buffer.contents().tolist() == [5]


def test_buffer_larger_than_the_disk_is_refused_at_once_and_frees_the_folder(tmp_path):
    example = np.zeros(1 << 20, np.uint8)
    capacity = shutil.disk_usage(tmp_path).total // example.nbytes + 1
    with pytest.raises(OSError, match="larger disk") as refusal:
        rb.ItemBuffer(capacity, example=example, folder=tmp_path)
    assert refusal.value.errno == errno.ENOSPC and os.listdir(tmp_path) == []
    assert rb.ItemBuffer(2, example=example, folder=tmp_path).nbytes > 2 * example.nbytes


def test_disk_that_fills_under_short_episodes_gives_an_error_and_keeps_the_data(tmp_path, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    buffer, stored = rb.ReplayBuffer(64, example=step(0, 1), folder=tmp_path), []
    with monkeypatch.context() as patch, pytest.raises(OSError, match="larger disk"):
        patch.setattr(os, "posix_fallocate", full, raising=False)
        for start in range(0, 640, 10):
            buffer.add(step(start, start + 1))
            stored.append(start)
    buffer.add(step(999, 1000))
    assert buffer.contents().obs.tolist() == [*stored, 999]


def test_space_is_reserved_by_writing_where_the_file_system_has_no_other_way(tmp_path, monkeypatch):
    monkeypatch.delattr(os, "posix_fallocate", raising=False)
    buffer = rb.ItemBuffer(3000, example=np.zeros(1000, np.uint8), folder=tmp_path)
    assert (tmp_path / "storage.rows").stat().st_blocks * 512 >= 3_000_000 and len(buffer) == 0


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda buffer: pickle.loads(pickle.dumps(buffer))])
def test_copy_lives_in_memory_and_is_independent(clone, tmp_path):
    pair, source, letters = filled("ReplayBuffer", tmp_path)
    original, before = pair.buffer, pair.buffer.contents()
    pair.buffer = clone(original)
    source.play(pair, words(3, 30, letters))
    pair.check_contents()
    assert_same(original.contents(), before)


def test_forked_process_reads_until_the_parent_writes_and_never_writes(tmp_path):
    script = """
        import os, sys, replaybank as rb
        buffer = rb.ItemBuffer(4, folder=sys.argv[1])
        buffer.extend([1, 2])
        asked, ask = os.pipe()
        answered, answer = os.pipe()
        def attempt(call):
            try:
                print(call(), flush=True)
            except RuntimeError:
                print("refused", flush=True)
        if os.fork() == 0:
            attempt(buffer.contents)
            attempt(lambda: buffer.add(9))
            attempt(buffer.clear)
            os.write(ask, b".")
            os.read(answered, 1)
            attempt(buffer.contents)
            sys.exit()
        os.read(asked, 1)
        buffer.add(3)
        os.write(answer, b".")
        os.wait()
        print(buffer.contents(), len(os.listdir(sys.argv[1])) > 0)
    """
    assert run(script, tmp_path).stdout.splitlines() == ["[1 2]", *["refused"] * 3, "[1 2 3] True"]


@pytest.mark.parametrize("how", ["plain", "background"])
def test_forked_process_keeps_the_old_checkpoint_if_the_parent_writes_during_its_save(how, tmp_path):
    script = """
        import os, sys, replaybank as rb
        buffer, path = rb.ItemBuffer(2, folder=sys.argv[1] + "/maps"), sys.argv[1] + "/saved"
        buffer.save(path)
        buffer.extend([1, 2])
        asked, ask = os.pipe()
        answered, answer = os.pipe()
        def let_the_parent_write(done, total):
            if not done:
                os.write(ask, b".")
                os.read(answered, 1)
        if os.fork() == 0:
            try:
                saving = buffer.save(path, progress=let_the_parent_write, background=sys.argv[2] == "background")
                saving and saving.result()
            except RuntimeError:
                print("refused")
            sys.exit()
        os.read(asked, 1)
        buffer.add(3)
        os.write(answer, b".")
        os.wait()
        print(len(rb.load(path)))
    """
    assert run(script, tmp_path, how).stdout.splitlines() == ["refused", "0"]


def test_dataset_loads_into_a_folder(tmp_path):
    steps = stack(chain(0, 1, 2))
    arrays = {"observations": steps.obs, "actions": steps.action, "rewards": steps.reward}
    arrays |= {"next_observations": steps.next_obs, "terminals": [False, True]}
    buffer = rb.ReplayBuffer.from_dataset(arrays, folder=tmp_path)
    assert buffer.contents().next_obs.tolist() == [1, 2] and os.listdir(tmp_path)


def test_only_their_owner_can_read_the_files(tmp_path):
    buffer = rb.ReplayBuffer(64, folder=tmp_path, compress=["obs"])
    buffer.extend(stack(chain(*range(40))))
    assert [path.stat().st_mode & 0o777 for path in tmp_path.iterdir()] == [0o600] * 5


@pytest.mark.skipif(sys.platform != "linux", reason="counts the files in /proc")
def test_open_files_do_not_grow_with_compressed_data_and_the_maps_go_with_the_buffer(tmp_path):
    noise = np.random.default_rng(0).integers(256, size=(24, 200, 1024), dtype=np.uint8)
    buffer = rb.ItemBuffer(200, example=tuple(noise[:, 0]), folder=tmp_path, compress=True)
    before = len(os.listdir("/proc/self/fd"))
    buffer.extend(tuple(noise))
    assert len(os.listdir("/proc/self/fd")) <= before
    assert_same(buffer.contents(), tuple(noise))
    del buffer
    with open("/proc/self/maps") as maps:
        assert str(tmp_path) not in maps.read()
