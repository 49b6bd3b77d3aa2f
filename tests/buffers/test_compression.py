"""`compress=` changes the memory that a host buffer takes, and nothing that it gives out.

The other tests of this folder also run with compression, on tiny frames. These use frames of a real size.
"""

import copy
import errno
import gc
import itertools
import os
import pickle
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support import NStep, Pair, Steps, Window, assert_same
from support.interrupts import interrupted
from support.streams import with_goals

import replaybank as rb
from replaybank.core import memory

SIDE = 64
KINDS = ["ItemBuffer", "SequenceBuffer", "ReplayBuffer"]


def screens(numbers):
    """For each number a black frame, but for that number and a dot that moves with it."""
    numbers = np.asarray(numbers, np.int32)
    flat = np.zeros((numbers.size, SIDE * SIDE), np.uint8)
    flat[np.arange(numbers.size), 4 + numbers.ravel() * 37 % 4000] = 255
    flat[:, :4] = numbers.reshape(-1, 1).view(np.uint8)
    return flat.reshape(*numbers.shape, SIDE, SIDE)


def noise(numbers):
    return np.stack(
        [np.random.default_rng(n).integers(256, size=(SIDE, SIDE), dtype=np.uint8) for n in numbers]
    )


def data(kind, numbers, frames=screens):
    """The writes with these numbers. A `ReplayBuffer`'s episodes are 200 steps long."""
    n = np.asarray(numbers, np.int32)
    if kind != "ReplayBuffer":
        return {"n": n, "pixels": frames(n)}
    ends = n % 200 == 199
    return rb.Step(frames(n), n, np.float32(n), frames(n + 1 + 10**6 * ends), ends, np.zeros_like(ends))


def filled(kind, capacity, count=None, frames=screens, compress=True, **options):
    buffer = getattr(rb, kind)(capacity, compress=compress, seed=0, **options)
    for start in range(0, count or capacity, 250):
        buffer.extend(data(kind, range(start, min(start + 250, count or capacity)), frames))
    return buffer


@pytest.mark.parametrize("kind", KINDS)
def test_memory_is_small_and_stays_flat_as_the_ring_turns(kind):
    buffer = filled(kind, 2000, 4000)
    settled = buffer.nbytes
    assert settled < 2000 * SIDE * SIDE / 10
    for start in range(4000, 20_000, 250):
        buffer.extend(data(kind, range(start, start + 250)))
        assert buffer.nbytes <= 1.1 * settled
    assert_same(buffer.contents(), data(kind, range(18_000, 20_000)))


def test_memory_stays_bounded_when_noise_and_screens_take_turns():
    buffer, sizes = rb.ItemBuffer(200, compress=True), []
    turns = [data("ItemBuffer", range(150), frames) for frames in (noise, screens)]
    for turn in range(40):
        buffer.extend(turns[turn % 2])
        sizes.append(buffer.nbytes)
    assert max(sizes[20:]) <= 1.05 * max(sizes[:20]) and max(sizes) < 1.3 * 200 * SIDE * SIDE


def test_files_stay_flat_as_a_ring_of_noise_turns(tmp_path):
    buffer = filled("ItemBuffer", 100, 200, noise, folder=tmp_path)
    before = buffer.nbytes
    buffer.extend(data("ItemBuffer", range(200), noise))
    assert buffer.nbytes < 1.1 * before


def test_a_loaded_buffer_frees_first_observations_as_their_steps_leave(tmp_path):
    def one_step_episodes(numbers):
        return data("ReplayBuffer", numbers, noise)._replace(obs=noise(np.add(numbers, 5000)))

    buffer = rb.ReplayBuffer(600, compress=True)
    buffer.extend(one_step_episodes(range(600)))
    buffer.save(tmp_path)
    loaded = rb.load(tmp_path)
    loaded.extend(one_step_episodes(range(400)))
    assert loaded.nbytes < 1.25 * buffer.nbytes


def test_memory_stays_flat_under_updates():
    buffer, rng, sizes = filled("ItemBuffer", 200), np.random.default_rng(0), []
    expected, ids = data("ItemBuffer", range(200)), buffer.ids()
    for turn in range(200):
        chosen = rng.choice(200, 8, replace=False)
        expected["pixels"][chosen] = new = (noise if turn % 4 == 0 else screens)(chosen + turn)
        buffer.update(ids[chosen], {"pixels": new})
        sizes.append(buffer.nbytes)
    assert_same(buffer.contents(), expected)
    assert max(sizes[100:]) <= 1.3 * max(sizes[:100])


@pytest.mark.skipif("REPLAYBANK_SANITIZED" in os.environ, reason="counts memory")
@pytest.mark.parametrize("frames", [screens, noise])
def test_nbytes_is_what_was_allocated_and_all_of_it_is_freed(frames):
    filled("ReplayBuffer", 10).sample(1, gamma=1)
    gc.collect()
    tracemalloc.start()
    try:
        buffer = filled("ReplayBuffer", 3000, 4000, frames)
        buffer.sample(32, gamma=1)
        gc.collect()
        held, nbytes = tracemalloc.get_traced_memory()[0], buffer.nbytes
        del buffer
        gc.collect()
        left = tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()
    assert nbytes == pytest.approx(held, rel=0.02, abs=40_000)
    assert left < 20_000


@pytest.mark.parametrize("kind", KINDS)
def test_noise_costs_at_most_two_percent_more(kind):
    packed, plain = (filled(kind, 3000, 4000, noise, compress) for compress in (True, False))
    assert packed.nbytes <= 1.02 * plain.nbytes
    assert_same(packed.contents(), plain.contents())


def test_data_that_outgrows_memory_is_refused_and_what_was_stored_stays(monkeypatch):
    monkeypatch.setattr(memory, "machine_memory", lambda: 4 << 20)
    buffer, stored = filled("ItemBuffer", 5000, 10), 10
    with pytest.raises(ValueError, match="bytes of memory"):
        for stored in range(10, 5000):
            buffer.add({"n": np.int32(stored), "pixels": noise([stored])[0]})
    monkeypatch.undo()
    assert len(buffer) == stored > 400
    assert_same(buffer.contents()["pixels"], np.concatenate([screens(range(10)), noise(range(10, stored))]))


@pytest.mark.parametrize("kind", KINDS)
def test_in_a_folder_the_files_are_small_and_go_with_the_buffer(kind, tmp_path):
    buffer = filled(kind, 4000, 9000, folder=tmp_path)
    assert_same(buffer.contents(), data(kind, range(5000, 9000)))
    assert 0 < sum(path.stat().st_blocks * 512 for path in tmp_path.iterdir()) < 4000 * SIDE * SIDE / 4
    del buffer
    gc.collect()
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("kind", ["ItemBuffer", "ReplayBuffer"])
def test_a_full_disk_is_an_error_that_loses_nothing(kind, tmp_path, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    buffer = filled(kind, 3000, 10, noise, folder=tmp_path)
    with monkeypatch.context() as patch, pytest.raises(OSError, match="larger disk"):
        patch.setattr(os, "posix_fallocate", full, raising=False)
        for start in range(10, 3000, 10):
            buffer.extend(data(kind, range(start, start + 10), noise))
    stored = len(buffer)
    assert stored >= start
    buffer.extend(data(kind, range(stored, stored + 50), noise))
    assert_same(buffer.contents(), data(kind, range(stored + 50), noise))


@pytest.mark.parametrize("kind", ["ItemBuffer", "ReplayBuffer"])
@pytest.mark.parametrize("on_disk", [False, True])
def test_ctrl_c_at_any_line_of_a_write_leaves_its_first_steps_whole(kind, on_disk, tmp_path):
    new = data(kind, range(30, 36))
    for at in itertools.count():
        buffer = filled(kind, 32, 30, folder=tmp_path / str(at) if on_disk else None)
        stopped = interrupted(lambda: buffer.extend(new), at)  # noqa: B023
        held = buffer.contents()
        end = 1 + (held.action if kind == "ReplayBuffer" else held["n"])[-1]
        assert_same(held, data(kind, range(max(end - 32, 0), end)))
        buffer.extend(data(kind, range(100, 160)))
        assert_same(buffer.contents(), data(kind, range(128, 160)))
        if not stopped:
            break
    assert at > 0 and end == 36


def test_ctrl_c_at_any_line_of_an_update_leaves_each_frame_old_or_new():
    old, new = screens(range(40)), noise(range(40))
    for at in itertools.count():
        buffer = filled("ItemBuffer", 40)
        stopped = interrupted(lambda: buffer.update(buffer.ids(), {"pixels": new}), at)  # noqa: B023
        got = buffer.contents()["pixels"]
        assert ((got == old).all((1, 2)) | (got == new).all((1, 2))).all()
        if not stopped:
            break
    assert_same(got, new)


def test_readers_beside_a_writer_get_whole_steps(tmp_path):
    buffer = filled("ReplayBuffer", 100)

    def write():
        for start in range(100, 3000, 5):
            buffer.extend(data("ReplayBuffer", range(start, start + 5)))

    def read(save):
        while True:
            batch = buffer.sample(16, gamma=1)
            assert_same((batch.obs, batch.next_obs), data("ReplayBuffer", batch.action)[0:4:3])
            if save:
                buffer.save(tmp_path)
                held = rb.load(tmp_path).contents()
                assert_same(held, data("ReplayBuffer", held.action))
            if writer.done():
                return

    with ThreadPoolExecutor(4) as pool:
        writer = pool.submit(write)
        for job in [writer, *(pool.submit(read, save) for save in (False, False, True))]:
            job.result()


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("clone", [copy.deepcopy, lambda buffer: pickle.loads(pickle.dumps(buffer))])
def test_a_copy_is_compressed_and_goes_on_by_itself(kind, clone):
    buffer = filled(kind, 2000, 2503)
    assert len(pickle.dumps(buffer)) < 2000 * SIDE * SIDE / 20
    other = clone(buffer)
    assert other.nbytes < 1.5 * buffer.nbytes and repr(other) == repr(buffer)
    other.extend(data(kind, range(2503, 2600)))
    assert_same(other.contents(), data(kind, range(600, 2600)))
    assert_same(buffer.contents(), data(kind, range(503, 2503)))


@pytest.mark.parametrize("saved", [False, True])
@pytest.mark.parametrize("given", [None, False, True, ["obs"]])
def test_load_keeps_the_saved_option_unless_given_another(saved, given, tmp_path):
    filled("ReplayBuffer", 2000, 2503, compress=saved).save(tmp_path)
    loaded = rb.load(tmp_path, compress=given)
    assert (loaded.nbytes < 2000 * SIDE * SIDE / 4) == bool(saved if given is None else given)
    loaded.extend(data("ReplayBuffer", range(2503, 2600)))
    assert_same(loaded.contents(), data("ReplayBuffer", range(600, 2600)))


def with_cameras(frames):
    return with_goals(frames) | {"first": screens(frames), "last": np.moveaxis(screens(frames), 0, -1)}


def distance(achieved, desired):
    return abs(achieved - desired).sum(-1)


@pytest.mark.parametrize("compress", [True, ["obs/last", "obs/achieved_goal", "action", "extras/state"]])
def test_stacks_on_either_axis_read_as_the_model_does_through_every_view(compress, tmp_path):
    source, rng = Steps(2, with_cameras, depth=3), np.random.default_rng(0)
    options = {"frame_stack": {"first": 3, "last": 3}, "stack_axis": {"last": -1}, "example": source.example}
    # With fewer slots, each frame would be compressed alone.
    pair = Pair(rb.ReplayBuffer(160, 2, compress=compress, **options), source.example)
    plain, offsets = (
        rb.ReplayBuffer(160, 2, **options),
        {"obs/last": [-2, 0], "next_obs": 1, "action": range(4)},
    )
    for turn in range(5):
        if turn == 3:
            pair.buffer.save(tmp_path)
            pair.buffer = rb.load(tmp_path, example=source.example)
        words = ["".join(rng.choice(list("." * 40 + Steps.LETTERS), 2)) for _ in range(47)]
        for target, writes in zip((pair, plain), [source.many(words)[:2]] * 2, strict=True):
            target.extend(*writes)
        pair.check_contents()
        for view in (NStep(3), Window(4, "pad"), NStep(2, hindsight=rb.Hindsight(distance))):
            pair.check_get(view)
        assert_same(*(buffer.get_chunks(plain.ids(), offsets).data for buffer in (pair.buffer, plain)))


@pytest.mark.parametrize("seed", range(6))
def test_any_calls_give_what_they_give_without_compression(seed, tmp_path):
    source, rng = Steps(2, np.int32, depth=3), np.random.default_rng(seed)
    options = {"capacity": 32 * (3 + seed), "num_envs": 2, "frame_stack": 3, "example": source.example}
    packed = rb.ReplayBuffer(**options, compress=[""], folder=tmp_path / "files" if seed % 2 else None)
    plain = rb.ReplayBuffer(**options)
    for _ in range(60):
        words = ["".join(rng.choice(list("." * 30 + Steps.LETTERS), 2)) for _ in range(rng.integers(1, 30))]
        writes, call = source.many(words)[:2], rng.integers(16)
        if call == 0:
            packed = pickle.loads(pickle.dumps(packed))
        elif call == 1:
            packed.save(tmp_path / "saved")
            packed = rb.load(tmp_path / "saved", example=source.example)
        for buffer in (packed, plain):
            if call == 2:
                buffer.clear()
            elif call == 3:
                buffer.cut()
            buffer.extend(*writes)
            if call > 12:
                ids = buffer.ids()[::3]
                buffer.update(ids, {"n": np.arange(len(ids), dtype=np.int32)})
        assert_same(packed.contents(), plain.contents())
        assert packed.noticed_cuts == plain.noticed_cuts


def test_a_path_picks_only_its_field():
    both = {"a": screens(range(2000)), "b": screens(range(2000))}
    buffer = rb.ItemBuffer(2000, compress=["b"])
    buffer.extend(both)
    assert both["a"].nbytes < buffer.nbytes < 1.1 * both["a"].nbytes
    assert_same(buffer.contents(), both)


@pytest.mark.parametrize("path", ["obs/pixles", "reward", "terminated", "obs/first/0"])
def test_a_bad_path_is_refused_and_the_buffer_stays_empty(path):
    step = Steps(None, with_cameras, depth=3).example
    with pytest.raises(ValueError, match=f"compress.*{path}"):
        rb.ReplayBuffer(10, example=step, compress=[path])
    buffer = rb.ReplayBuffer(10, compress=[path])
    with pytest.raises(ValueError, match=f"compress.*{path}"):
        buffer.add(step)
    assert len(buffer) == 0


@pytest.mark.parametrize("option", [1, None, {"obs": True}, [3]])
def test_an_option_of_another_type_is_refused(option):
    with pytest.raises(TypeError, match="compress: expected"):
        rb.ItemBuffer(10, compress=option)


def test_without_zstandard_the_error_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "zstandard", None)
    with pytest.raises(ModuleNotFoundError, match=r"replaybank\[compress\]"):
        filled("ItemBuffer", 10)


def test_frames_without_repeats_are_still_entropy_coded():
    frames = np.random.default_rng(0).integers(
        64, size=(2000, 2048), dtype=np.uint8
    )  # Six bits in each byte.
    buffer = rb.ItemBuffer(len(frames), compress=True)
    buffer.extend(frames)
    assert buffer.nbytes < 0.85 * frames.nbytes
