"""`shared=True`. Two handles in one process have separate engines, just as two processes do."""

import copy
import gc
import os
import pickle
import re
import shutil
import stat
import sys
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
from support import Chunk, Item, NStep, Pair, Rows, Steps, Window, assert_same, chain, stack
from support.checkpoints import STACKS, stacked
from support.streams import with_goals

import replaybank as rb
from replaybank.host.buffer import engine_of

SAMPLERS = [rb.Uniform(), rb.Prioritized(), rb.Recent(newest=18, half_life=6), rb.Prioritized(period=2)]


def closeness(achieved, desired):
    return 1 / (1 + abs(achieved - desired).sum(-1))


WINDOWS = [Window(3, name) for name in ("cross", "within", "pad", "align_end", "episode")]
VIEWS = {
    "ItemBuffer": [Item()],
    "SequenceBuffer": [*WINDOWS, Chunk({"n": [-1, 0, 2]}, margin=(1, 1))],
    "ReplayBuffer": [*WINDOWS, NStep(3), NStep(2, 0.9, rb.Hindsight(closeness)), Chunk({"obs": [-1, 0]})],
}


@pytest.mark.parametrize("on_disk", [False, True], ids=["memory", "folder"])
@pytest.mark.parametrize(
    ("kind", "sampler"), [(kind, each) for kind in VIEWS for each in SAMPLERS[: 3 + (kind != "ItemBuffer")]]
)
def test_every_handle_reads_what_any_wrote_with_every_sampler_and_view(kind, sampler, on_disk, tmp_path):
    if kind == "ReplayBuffer":
        source, options = Steps(2, with_goals, depth=2), {"frame_stack": {"observation": 2}}
    else:
        source, options = Rows(2, episodes=kind == "SequenceBuffer"), {}
    options |= {"sampler": sampler, "folder": tmp_path / "new" if on_disk else None}
    handles = [getattr(rb, kind)(30, 2, example=source.example, shared=True, seed=0, **options)]
    handles += [rb.attach(handles[0].name, seed=seed) for seed in (1, 2)]
    pair, rng = Pair(handles[0], source.example), np.random.default_rng(0)
    for turn in range(3):
        for _ in range(12):
            pair.buffer = handles[rng.integers(3)]
            source.add(pair, "".join(rng.choice(list("......TU-j"), 2)))
        if isinstance(sampler, rb.Prioritized):
            pair.update_priorities(pair.slot_ids()[-3:], rng.exponential(size=(3, 2)))
        pair.buffer = handles[turn]
        pair.check_contents()
        assert handles[turn].num_added == handles[0].num_added and handles[turn].nbytes > 0
    for view in VIEWS[kind]:
        pair.check_sample(view)
    handles[1].clear()
    assert len(handles[0]) == 0 and not handles[2].can_sample()


@pytest.mark.parametrize("changed", [1, 40], ids=["few", "more than the log holds"])
def test_draws_of_rare_starts_follow_priorities_that_another_handle_set(changed):
    source = Rows()
    buffer = rb.SequenceBuffer(
        200, example=source.example, sampler=rb.Prioritized(alpha=1), shared=True, seed=0
    )
    pair, episodes = Pair(buffer, source.example), Window(4, "episode")
    source.extend(pair, ("." * 9 + "T") * 20)
    pair.check_sample(episodes)
    pair.buffer = rb.attach(buffer.name)
    pair.update_priorities(buffer.ids()[:changed], np.full(changed, 30.0))
    pair.buffer = buffer
    pair.check_sample(episodes)


def test_pickle_and_deepcopy_give_a_buffer_of_their_own():
    buffer = rb.ItemBuffer(8, example=0, shared=True)
    buffer.add(1)
    for twin in (copy.deepcopy(buffer), pickle.loads(pickle.dumps(buffer))):
        twin.add(2)
        assert (twin.name, twin.contents().tolist(), buffer.contents().tolist()) == (None, [1, 2], [1])


def test_attach_gives_the_containers_of_its_example_and_refuses_another_layout():
    class Pose(NamedTuple):
        x: float

    buffer = rb.ItemBuffer(8, example=Pose(0.0), shared=True)
    buffer.add(Pose(1.0))
    assert rb.attach(buffer.name).contents().x.tolist() == [1]
    assert type(rb.attach(buffer.name, example=Pose(0.0)).contents()) is Pose
    with pytest.raises(ValueError, match="example: expected"):
        rb.attach(buffer.name, example={"y": 0.0})


def test_each_handle_draws_its_own_numbers_unless_given_one_seed():
    buffer = rb.ItemBuffer(1000, example=0, shared=True, seed=0)
    buffer.extend(np.arange(1000))
    handles = [buffer, *(rb.attach(buffer.name, seed=seed) for seed in (None, None, 5, 5))]
    assert len({handle.sample(16).data.tobytes() for handle in handles}) == 4


def test_mixture_of_two_handles_of_one_buffer_does_not_wait_for_itself():
    buffer = rb.ItemBuffer(4, example=0, shared=True, sampler=rb.Prioritized())
    buffer.extend([7, 7])
    mixture = rb.Mixture([buffer, rb.attach(buffer.name)], [0.5, 0.5])
    batch = mixture.sample(8)
    mixture.update(batch.ids[:1], np.int32([7]))
    assert batch.data.tolist() == [7] * 8


def test_a_reads_own_function_may_write():
    source = Steps(None, with_goals)
    buffer = rb.ReplayBuffer(50, example=source.example, shared=True)
    source.play(buffer, "....T")

    def reward(achieved, desired):
        source.add(buffer, "T")
        return closeness(achieved, desired)

    buffer.sample(4, gamma=0.9, hindsight=rb.Hindsight(reward))
    source.add(rb.attach(buffer.name), "T")
    assert len(buffer) >= 7


def open_files(name):
    return [link for link in Path("/proc/self/fd").iterdir() if name in os.path.realpath(link)]


@pytest.mark.parametrize("on_disk", [False, True], ids=["memory", "folder"])
def test_memory_is_the_owners_alone_and_ends_with_its_last_handle(on_disk, tmp_path):
    buffer = rb.ItemBuffer(8, example=0, shared=True, folder=tmp_path if on_disk else None)
    buffer.add(3)
    name, other = buffer.name, rb.attach(buffer.name)
    # One open file for each handle, since a process may have only 1,024 by default.
    assert [stat.S_IMODE(link.stat().st_mode) for link in open_files(name)] == [0o600] * 2
    gc.disable()  # It must not take a collection.
    try:
        del buffer
        assert rb.attach(name).contents().tolist() == [3]
        del other
        assert not open_files(name) and name not in Path("/proc/self/maps").read_text()
    finally:
        gc.enable()
    assert not list(tmp_path.iterdir())
    with pytest.raises(FileNotFoundError, match="ends with the last process"):
        rb.attach(name)


@pytest.mark.parametrize("on_disk", [False, True], ids=["memory", "folder"])
@pytest.mark.parametrize("compress", [False, ["obs", "extras"]], ids=["plain", "compressed"])
def test_loaded_buffer_is_shared_and_with_compress_can_only_be_read(compress, on_disk, tmp_path):
    source = Steps(2, stacked, depth=3)
    pair = Pair(rb.ReplayBuffer(200, 2, sampler=rb.Prioritized(), **STACKS), source.example)
    source.extend(pair, [".x", "..", "T.", ".j", "..", "-."] * 25)
    pair.buffer.save(tmp_path / "saved")
    loaded = rb.load(
        tmp_path / "saved", shared=True, compress=compress, folder=tmp_path / "f" if on_disk else None
    )
    pair.buffer = rb.attach(loaded.name)
    assert pair.buffer.nbytes == loaded.nbytes
    pair.update_priorities(loaded.ids()[:3], [2.0, 3.0, 4.0])
    for pair.buffer in (pair.buffer, loaded, copy.deepcopy(loaded)):  # noqa: B020
        pair.check_contents()
        pair.check_get(NStep(3))
    source.add(pair, "..")
    for handle in (loaded, rb.attach(loaded.name)) if compress else ():
        for change in (lambda b=handle: source.add(b, ".."), handle.cut, handle.clear):
            with pytest.raises(RuntimeError, match="can only be read"):
                change()
        assert len(handle) == 200


@pytest.mark.parametrize("compress", [False, True])
def test_dataset_is_shared_as_it_is_read(compress):
    frames = np.random.default_rng(0).integers(0, 2, (101, 40, 40), np.uint8)
    data = {"observations": frames[:-1], "next_observations": frames[1:], "actions": np.arange(100)}
    data |= {"rewards": np.ones(100), "terminals": np.arange(100) == 99}
    buffer = rb.ReplayBuffer.from_dataset(data, shared=True, compress=compress)
    contents = rb.attach(buffer.name).contents()
    assert_same((contents.obs, contents.next_obs), (frames[:-1], frames[1:]))
    assert (buffer.nbytes < frames.nbytes / 2) == compress


def test_room_for_first_observations_grows_for_all_handles_up_to_a_step_each():
    steps = [chain(n, -n, terminated=True)[0] for n in range(1, 301)]
    buffer = rb.ReplayBuffer(100, example=steps[0], shared=True)
    other, before = rb.attach(buffer.name), buffer.nbytes
    for number, step in enumerate(steps):
        (buffer, other)[number % 2].add(step)
    assert_same(buffer.contents(), stack(steps[-100:]))
    assert before < other.nbytes == buffer.nbytes <= before + 101 * 8


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"example": None}, ValueError, "example: expected one with shared=True"),
        ({"compress": True}, ValueError, "from_dataset and load take both"),
        ({"shared": "yes"}, TypeError, "shared: expected True or False"),
        (
            {"example": np.zeros(1 << 20), "capacity": 1 << 24},
            ValueError,
            "capacity: expected storage|room for",
        ),
    ],
)
def test_what_cannot_be_shared_is_refused_at_the_call(options, error, words):
    with pytest.raises(error, match=words):
        rb.ItemBuffer(**{"capacity": 8, "example": 0, "shared": True} | options)


@pytest.mark.parametrize("name", [None, "", "replaybank-", "../etc", 3])
def test_attach_refuses_what_is_no_name(name):
    with pytest.raises(ValueError, match="name: expected the `name`"):
        rb.attach(name)


def test_another_release_and_another_platform_are_refused(monkeypatch):
    buffer = rb.ItemBuffer(8, example=0, shared=True)
    monkeypatch.setattr(rb, "__version__", "9.9")
    with pytest.raises(ValueError, match=r"this release of replaybank, 9\.9"):
        rb.attach(buffer.name)
    monkeypatch.setattr(sys, "platform", "darwin")
    for call in (lambda: rb.attach(buffer.name), lambda: rb.ItemBuffer(8, example=0, shared=True)):
        with pytest.raises(ValueError, match="expected Linux, got darwin"):
            call()


def test_memory_is_reserved_at_the_call_and_a_lack_of_it_is_an_error_that_loses_nothing(monkeypatch):
    steps = [chain(np.full(1000, n), np.full(1000, -n), terminated=True)[0] for n in range(1, 40)]
    buffer = rb.ReplayBuffer(1000, example=steps[0], shared=True)
    assert os.fstat(engine_of(buffer).storage.descriptor).st_blocks * 512 >= 1000 * 4000
    buffer.add(steps[0])

    def full(*args):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "posix_fallocate", full)
    with pytest.raises(OSError, match=r"expected room for .* more bytes in shared memory"):
        rb.ItemBuffer(8, example=0, shared=True)
    with pytest.raises(OSError, match="expected room for"):
        for step in steps[1:]:
            buffer.add(step)
    assert_same(buffer.contents(), stack(steps[: len(buffer)]))


def test_writes_go_on_when_the_folder_that_looks_empty_is_deleted(tmp_path):
    steps = [chain(n, -n, terminated=True)[0] for n in range(1, 101)]
    buffer = rb.ReplayBuffer(100, example=steps[0], shared=True, folder=tmp_path / "maps")
    (tmp_path / "maps").rmdir()
    buffer.extend(stack(steps))
    assert_same(buffer.contents(), stack(steps))


def test_more_than_the_disk_has_free_is_refused_without_trying(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "posix_fallocate", lambda *args: pytest.fail("It would have filled the disk."))
    capacity = shutil.disk_usage(tmp_path).total // 10**6 + 1
    with pytest.raises(OSError, match=f"expected room for .* more bytes in {re.escape(str(tmp_path))}"):
        rb.ItemBuffer(capacity, example=np.zeros(10**6, np.uint8), shared=True, folder=tmp_path)


def test_a_buffer_can_be_attached_after_a_background_save(tmp_path):
    buffer = rb.ItemBuffer(10, example=0, shared=True)
    buffer.add(3)
    buffer.save(tmp_path / "saved", background=True).result(60)
    assert rb.attach(buffer.name).contents().tolist() == [3]


def test_short_episodes_take_only_the_shared_memory_that_nbytes_counts():
    frame = np.zeros(4096, np.uint8)
    buffer = rb.ReplayBuffer(1000, example=rb.Step(frame, 0, 0.0, frame, True), shared=True)
    for _ in range(400):
        buffer.add(rb.Step(frame, 0, 0.0, frame + 1, True))
    (file,) = open_files(buffer.name)
    assert 1400 * frame.nbytes < 512 * file.stat().st_blocks < 1.05 * buffer.nbytes


def test_sharing_works_on_a_python_without_memfd_create_and_leaves_no_file_or_access_to_others(monkeypatch):
    monkeypatch.delattr(os, "memfd_create", raising=False)
    buffer = rb.ItemBuffer(4, example=0, shared=True)
    rb.attach(buffer.name).add(7)
    assert buffer.contents().tolist() == [7]
    descriptor = engine_of(buffer).storage.descriptor
    assert os.readlink(f"/proc/self/fd/{descriptor}") == f"/memfd:{buffer.name} (deleted)"
    assert os.fstat(descriptor).st_mode & 0o777 == 0o600 and not os.get_inheritable(descriptor)
