"""The cache of decoded frames: it saves the decoding, stays within its bounds, and never gives a wrong frame."""

import errno
import functools
import multiprocessing
import os
import shutil
import time
from importlib import metadata
from pathlib import Path

import numpy as np
import pytest
from support import assert_same
from support.dataset_files import save_hdf5
from support.robot_files import SIZE, aloha, demos, lerobot

import replaybank as rb
from replaybank.core.folders import FolderLock
from replaybank.host.store.lazy import cache as frame_cache
from replaybank.host.store.lazy import frames as lazy_frames

LENGTHS = (9, 12, 3, 16)
FRAME_BYTES = 3 * SIZE[0] * SIZE[1]
load = functools.partial(rb.ReplayBuffer.from_dataset, seed=0)


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return lerobot(tmp_path_factory.mktemp("filmed") / "set", demos(LENGTHS))


@pytest.fixture(scope="module")
def expected(path):
    return load(path).contents()


@pytest.fixture
def decoded_by(monkeypatch):
    """Check a buffer's contents, and count the frames that had to be decoded for them."""
    counts, read = [], lazy_frames.read_frames

    def spy(requests, threads):
        counts.extend(int((numbers >= 0).sum()) for _, numbers, _ in requests)
        read(requests, threads)

    def check(buffer, expected):
        counts.clear()
        assert_same(buffer.contents(), expected)
        return sum(counts)

    monkeypatch.setattr(lazy_frames, "read_frames", spy)
    return check


def bytes_in(folder):
    return sum(file.stat().st_size for file in folder.iterdir())


def test_later_reads_runs_and_choices_of_episodes_decode_nothing(
    path, expected, tmp_path, decoded_by, monkeypatch
):
    buffer = load(path, cache=tmp_path / "new/cache")
    assert [decoded_by(buffer, expected) for _ in range(2)] == [sum(LENGTHS), 0]
    monkeypatch.setattr(lazy_frames, "_BYTES_A_THREAD", FRAME_BYTES)
    assert decoded_by(load(path, cache=tmp_path / "new/cache", threads=3), expected) == 0
    some = load(path, cache=tmp_path / "new/cache", episodes=[1, 3])
    assert decoded_by(some, load(path, episodes=[1, 3]).contents()) == 0


def test_other_sizes_and_a_changed_source_get_their_own_frames(tmp_path, decoded_by):
    path, folder = lerobot(tmp_path / "set", demos((4, 4))), tmp_path / "cache"
    for size in (None, (16, 24), (24, 16)):
        assert (
            decoded_by(load(path, cache=folder, image_size=size), load(path, image_size=size).contents()) == 8
        )
    shutil.rmtree(path)
    lerobot(path, demos((4, 4))[::-1])
    assert decoded_by(load(path, cache=folder), load(path).contents()) == 8


def two_cameras(path, frames):
    demo = {"obs": {"top": frames, "wrist": 255 - frames}, "actions": frames[:, 0, 0]}
    return save_hdf5(path, {"data": {"demo_0": demo}})


def test_cameras_that_share_a_file_get_their_own_frames(tmp_path):
    frames = demos([12])[0].frames
    buffer = load(two_cameras(tmp_path / "set.hdf5", frames), cache=tmp_path / "cache")
    for rows in map(np.array, ([2], [2], [3, 8])):  # Cold, warm, and partly warm.
        data = buffer.get_chunks(buffer.ids()[rows], {"obs/top": [-2, -1, 0], "obs/wrist": 0}).data
        assert_same(data["obs/top"], frames[rows[:, None] + [-2, -1, 0]])
        assert_same(data["obs/wrist"], 255 - frames[rows])


def test_a_source_that_was_changed_with_its_size_and_mtime_kept_gets_its_own_frames(tmp_path):
    frames, path = demos([4])[0].frames, tmp_path / "set.hdf5"
    for written in (frames, frames // 2):
        os.utime(two_cameras(path, written), (1, 1))
        assert_same(load(path, cache=tmp_path / "cache", last_row="keep").contents().obs["top"], written)


def test_each_order_of_channels_gets_its_own_frames(tmp_path):
    path = aloha(tmp_path / "set", [demo := demos([3])[0]])
    for channels, expected in (("rgb", demo.frames), ("bgr", demo.frames[..., ::-1])):
        buffer = load(path, cache=tmp_path / "cache", channels=channels)
        assert_same(buffer.contents().obs["images"]["top"], expected)


@pytest.mark.parametrize("library", ["replaybank", "av", "pillow"])
def test_another_version_of_a_decoder_gets_its_own_frames(
    path, expected, tmp_path, decoded_by, monkeypatch, library
):
    for version in "12":
        monkeypatch.setattr(metadata, "version", lambda name, version=version: version * (name == library))
        assert decoded_by(load(path, cache=tmp_path), expected) == sum(LENGTHS)


def test_a_save_does_not_take_room_in_it_too(path, tmp_path):
    load(path, cache=tmp_path / "cache").save(tmp_path / "saved")
    assert bytes_in(tmp_path / "cache") == 0


def test_its_indices_count_towards_cache_bytes(path, tmp_path):
    """One frame of each episode is read first, so that later reads find all the indices there."""
    buffer = load(path, cache=tmp_path, cache_bytes=(most := 4096 * len(LENGTHS) + 10 * FRAME_BYTES))
    buffer.get_chunks(buffer.episodes().start, {"obs": 0})
    buffer.contents()
    held = sum(file.stat().st_size + -file.stat().st_size % 4096 for file in tmp_path.glob("*.frames.*"))
    assert most - 2 * FRAME_BYTES < held + (tmp_path / "replaybank.frames").stat().st_size <= most


def test_a_stopped_process_that_holds_its_lock_stops_no_read(
    path, expected, tmp_path, decoded_by, monkeypatch
):
    buffer, lock = load(path, cache=tmp_path), FolderLock(tmp_path / "replaybank.frames.lock")
    monkeypatch.setattr(frame_cache, "_LOCK_SECONDS", 0)
    assert [decoded_by(buffer, expected) for _ in range(2)] == [sum(LENGTHS)] * 2
    lock.release()
    assert [decoded_by(buffer, expected) for _ in range(2)] == [sum(LENGTHS), 0]


def test_it_never_writes_through_a_link(path, tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    (tmp_path / "cache").mkdir()
    (tmp_path / "cache/replaybank.frames").symlink_to(tmp_path / "notes.txt")
    with pytest.raises(OSError, match="cache: expected a folder that can be written to"):
        load(path, cache=tmp_path / "cache").contents()
    assert (tmp_path / "notes.txt").read_text() == "mine"


@pytest.mark.parametrize("most", [0, 5000, 60_000])
def test_it_stops_growing_at_cache_bytes(path, expected, tmp_path, decoded_by, most):
    first, second = (load(path, cache=tmp_path, cache_bytes=most) for _ in range(2))
    first.sample_chunks(3, {"obs": 0})
    decoded_by(second, expected)
    kept = sum(LENGTHS) - decoded_by(first, expected)
    assert kept * FRAME_BYTES <= bytes_in(tmp_path) <= most
    assert kept >= (most - 4096 * len(LENGTHS)) // FRAME_BYTES - 1


def test_it_stops_before_the_disk_is_full_and_warns_once(path, expected, tmp_path, monkeypatch):
    disk = shutil.disk_usage(tmp_path)
    monkeypatch.setattr(
        shutil, "disk_usage", lambda _: disk._replace(total=1_000_000, free=100_000 - bytes_in(tmp_path))
    )
    buffer = load(path, cache=tmp_path)
    with pytest.warns(UserWarning, match="has stopped growing: its disk has only .* free") as caught:
        for _ in range(3):
            assert_same(buffer.contents(), expected)
    assert len(caught) == 1
    assert 30_000 < bytes_in(tmp_path) <= 50_000


def test_a_write_that_fails_costs_only_the_cache(path, expected, tmp_path, monkeypatch, decoded_by):
    def refuse(*args):
        raise OSError(errno.EDQUOT, os.strerror(errno.EDQUOT))

    buffer = load(path, cache=tmp_path)
    with monkeypatch.context() as patch, pytest.warns(UserWarning, match="stopped growing: .*uota"):
        patch.setattr(frame_cache, "_write_at", refuse)
        assert_same(buffer.contents(), expected)
    assert [decoded_by(buffer, expected) for _ in range(2)] == [sum(LENGTHS), 0]


def test_whatever_happens_to_its_files_the_frames_are_right_and_are_kept_again(
    path, expected, tmp_path, decoded_by
):
    buffer, rng = load(path, cache=(folder := tmp_path / "cache")), np.random.default_rng(0)

    def overwrite(file, fill):
        data = np.frombuffer(file.read_bytes(), np.uint8).copy()
        start = rng.integers(len(data) + 1)
        data[start : start + rng.integers(1, 9000)] = fill
        file.write_bytes(data.tobytes())

    harms = [
        Path.unlink,
        lambda file: os.truncate(file, file.stat().st_size // 2),
        lambda file: overwrite(file, 0),  # As a power loss leaves a file.
        lambda file: overwrite(file, 255),
        lambda file: file.write_bytes(rng.choice(sorted(folder.iterdir())).read_bytes()),
    ]
    assert decoded_by(buffer, expected) == sum(LENGTHS)
    for harm in harms:
        for file in sorted(folder.iterdir()):
            harm(file)
            assert_same(buffer.contents(), expected)
            assert decoded_by(buffer, expected) == 0
    shutil.rmtree(folder)
    assert [decoded_by(buffer, expected) for _ in range(2)] == [sum(LENGTHS), 0]


def fill_until_killed(buffer, folder, expected, seed, started):
    rng, ids = np.random.default_rng(seed), buffer.ids()
    started.release()
    while True:
        rows = rng.integers(len(ids), size=5)
        assert_same(buffer.get_chunks(ids[rows], {"obs": 0}).data["obs"]["images.top"], expected[rows])
        if rng.random() < 0.1:  # So that there is always something to write.
            shutil.rmtree(folder, ignore_errors=True)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_processes_that_fill_and_delete_one_cache_can_be_killed(path, expected, tmp_path, decoded_by):
    folder, context = tmp_path / "cache", multiprocessing.get_context("fork")
    buffer, started = load(path, cache=folder, threads=1), context.Semaphore(0)
    for turn in range(8):
        arguments = [(buffer, folder, expected.obs["images.top"], [turn, n], started) for n in range(3)]
        processes = [context.Process(target=fill_until_killed, args=each) for each in arguments]
        for process in processes:
            process.start()
            started.acquire()
        for process in processes:
            time.sleep(0.01 * turn)
            process.kill()
            process.join()
        assert [process.exitcode for process in processes] == [-9] * 3
        again = load(path, cache=folder)
        decoded_by(again, expected)
        assert decoded_by(again, expected) == 0


def test_its_files_are_private_and_none_stays_open(path, tmp_path):
    load(path, cache=tmp_path).contents()
    (buffer := load(path, cache=tmp_path)).contents()
    links = [os.path.realpath(link) for link in Path("/proc/self/fd").glob("*")]
    assert len(buffer) and not [link for link in links if link.startswith(str(tmp_path))]
    assert {file.stat().st_mode & 0o777 for file in tmp_path.iterdir() if file.stat().st_size} == {0o600}


def test_a_folder_that_holds_other_files_is_refused_and_left_alone(path, tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(ValueError, match=r"cache: expected a new or empty folder.*holds 'notes\.txt'"):
        load(path, cache=tmp_path)
    with pytest.raises(
        ValueError, match=r"cache: expected a folder that can be written to, got .*notes\.txt"
    ):
        load(path, cache=tmp_path / "notes.txt")
    assert [file.read_text() for file in tmp_path.iterdir()] == ["mine"]


def test_a_read_only_folder_is_refused(path, tmp_path, monkeypatch):
    def read_only(name, flags, *args, opened=os.open):
        if flags & os.O_RDWR:  # Modes would not stop the superuser.
            raise OSError(errno.EROFS, os.strerror(errno.EROFS))
        return opened(name, flags, *args)

    monkeypatch.setattr(os, "open", read_only)
    with pytest.raises(OSError, match=r"cache: expected a folder that can be written to.*Read-only"):
        load(path, cache=tmp_path)
