"""Buffers that leave their frames in the dataset's files, against the model and against decoded buffers."""

import copy
import functools
import inspect
import itertools
import multiprocessing
import os
import pickle
import re
import shutil
import sys
import threading
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from support import Chunk, NStep, Pair, Window, assert_same, robot_files, take
from support.dataset_files import join, save_hdf5, save_npz
from support.robot_files import SIZE, demos, lerobot, same_frames

import replaybank as rb
from replaybank import datasets
from replaybank.core import memory
from replaybank.host.store.lazy import frames as lazy_frames

LENGTHS = (4, 1, 6, 3, 14, 2)
STEPS = sum(LENGTHS)
CAMERA = "images.top"
load = functools.partial(rb.ReplayBuffer.from_dataset, last_row="keep", seed=0)


def shaded(lengths=LENGTHS):
    """Episodes whose frames are not flat, so that a mix-up of their parts shows."""
    shade = np.random.default_rng(0).integers(0, 8, (*SIZE, 3), np.uint8)
    return [demo._replace(frames=demo.frames + shade) for demo in demos(lengths)]


@pytest.fixture(scope="module")
def filmed(tmp_path_factory):
    return lerobot(tmp_path_factory.mktemp("filmed") / "set", shaded())


@pytest.fixture(scope="module")
def pictured(tmp_path_factory):
    """PNG is lossless, so the frames that were written are the expected ones."""
    return lerobot(tmp_path_factory.mktemp("pictured") / "set", shaded(), camera="image")


@pytest.fixture
def decodes(monkeypatch):
    """The frame numbers of each call of the decoders."""
    calls, read = [], lazy_frames.read_frames

    def spy(requests, threads):
        calls.append([number for _, numbers, _ in requests for number in numbers.tolist() if number >= 0])
        read(requests, threads)

    monkeypatch.setattr(lazy_frames, "read_frames", spy)
    return calls


def assert_lazy(buffer):
    assert repr(buffer).endswith(", video='lazy')")
    with pytest.raises(RuntimeError, match=r"takes no new steps.*second buffer.*Mixture"):
        buffer.add(take(buffer.get_sequences(buffer.ids()[0], 1).data, 0))


def rewarded(episode):
    return episode._replace(reward=episode.action[:, 0].astype(np.float32), extras=None)


def known_steps():
    for state, action, frames in shaded():
        after = np.minimum(np.arange(len(action)) + 1, len(action) - 1)
        obs, last = {CAMERA: frames, "state": state}, np.arange(len(action)) == len(action) - 1
        yield rewarded(rb.Step(obs, action, None, take(obs, after), last & False, last))


SAMPLERS = [
    rb.Uniform(),
    rb.Uniform(period=2),
    rb.Prioritized(),
    rb.Weighted(),
    rb.Recent(newest=20, half_life=6),
]
VIEWS = [
    NStep(1, 0.9),
    NStep(3, 0.9),
    *(Window(3, boundaries) for boundaries in ("cross", "within", "pad", "align_end")),
    Chunk({"obs": [-2, 0, 0], f"next_obs/{CAMERA}": 1, "action": range(4)}),
    Chunk({"": [-1, 5]}, pad="zero"),
]


@pytest.mark.parametrize("sampler", SAMPLERS, ids=repr)
def test_every_sampler_and_view_reads_what_the_model_does(pictured, sampler):
    buffer = load(pictured, transform=rewarded, video="lazy", sampler=sampler)
    pair = Pair(buffer, take(next(known_steps()), 0))
    for episode in known_steps():
        pair.model.extend(episode)
    pair.learn_ids()
    if isinstance(sampler, rb.Prioritized | rb.Weighted):
        pair.update_priorities(pair.slot_ids(), np.random.default_rng(0).exponential(size=STEPS))
        pair.exclude(buffer.ids()[3:9])
        pair.include(buffer.ids()[5:7])
    assert_lazy(buffer)
    pair.check_contents()
    pair.check_ages()
    for view in VIEWS:
        pair.check_sample(view, 256)
        pair.check_get(view, buffer.ids(newest=STEPS + 2))
    stale = buffer.ids()
    pair.clear()
    for view in VIEWS:
        pair.check_get(view, stale)


def with_goals(episode):
    obs, next_obs = (
        {"observation": each[CAMERA], "achieved_goal": each["state"], "desired_goal": -1 - each["state"]}
        for each in (episode.obs, episode.next_obs)
    )
    return rewarded(episode)._replace(obs=obs, next_obs=next_obs)


@pytest.mark.parametrize("strategy", ["future", "final", "episode"])
def test_relabelled_transitions_are_those_of_the_model(pictured, strategy):
    buffer = load(pictured, transform=with_goals, video="lazy", last_row="drop")
    episodes = [take(with_goals(each), slice(-1)) for each in known_steps() if len(each.action) > 1]
    pair = Pair(buffer, take(episodes[0], 0))
    for episode in episodes:
        episode.truncated[-1] = True
        pair.model.extend(episode)
    pair.learn_ids()
    hindsight = rb.Hindsight(lambda achieved, desired: (achieved == desired).all(-1) * 1.0, strategy)
    pair.check_sample(NStep(2, 0.9, hindsight), 256)


def all_reads(buffer):
    reads = [buffer.contents(), *(view.sample(buffer, 9) for view in VIEWS)]
    windows, cursor = buffer.unread(buffer.cursor(), 5, 2)
    return [*reads, windows, buffer.unread(cursor, 40, 2)[0], buffer.contents([f"obs/{CAMERA}"])]


def assert_reads_alike(one, other):
    for got, expected in zip(all_reads(one), all_reads(other), strict=True):
        assert_same(got, expected)


STACKED = {"frame_stack": {CAMERA: 3}, "stack_axis": {CAMERA: -1}}
OPTIONS = {
    "plain": {},
    "envs": {"num_envs": 3},
    "resized": {"image_size": (16, 20), "threads": 3},
    "chosen": {"episodes": [1, 4]},
    "stack on the last axis": STACKED,
    "stack on the first axis": {"frame_stack": {CAMERA: 4}},
    "compressed": {"compress": ["obs", "action"]},
    "shared": {"shared": True},
    "shared and compressed": {"shared": True, "compress": ["obs"]},
}


@pytest.mark.parametrize("options", OPTIONS.values(), ids=OPTIONS)
def test_reads_copies_and_saves_equal_those_of_a_decoded_buffer(filmed, tmp_path, options):
    lazy, decoded = (load(filmed, video=video, **options) for video in ("lazy", "decoded"))
    assert_reads_alike(lazy, decoded)
    assert (lazy.metadata, lazy.noticed_cuts) == (decoded.metadata, 0)
    lazy.save(tmp_path / "saved")
    for twin in (pickle.loads(pickle.dumps(lazy)), copy.deepcopy(lazy)):
        assert_lazy(twin)
        assert_reads_alike(twin, copy.deepcopy(decoded))
    assert_reads_alike(rb.load(tmp_path / "saved"), copy.deepcopy(decoded))
    if lazy.name:
        assert_reads_alike(rb.attach(lazy.name, seed=1), rb.attach(decoded.name, seed=1))
        assert rb.attach(lazy.name).metadata == decoded.metadata


READS = {
    "age": lambda buffer, ids: buffer.age(ids),
    "backlog": lambda buffer, ids: buffer.backlog(buffer.cursor()),
    "can_sample": lambda buffer, ids: buffer.can_sample(margin=(1, 2)),
    "contents": lambda buffer, ids: buffer.contents(["next_obs", "action"]),
    "episode_ids": lambda buffer, ids: buffer.episode_ids(ids[0, 0]),
    "episodes": lambda buffer, ids: buffer.episodes(),
    "future_ids": lambda buffer, ids: buffer.future_ids(ids, decay=0.5),
    "get": lambda buffer, ids: buffer.get(ids, gamma=0.9, n_step=3, beta=0.5),
    "get_chunks": lambda buffer, ids: buffer.get_chunks(ids, {"": [-3, 2]}, pad="zero"),
    "get_sequences": lambda buffer, ids: buffer.get_sequences(ids, 4, "pad"),
    "ids": lambda buffer, ids: buffer.ids(margin=(1, 2)),
    "ids_at": lambda buffer, ids: buffer.ids_at([0, 3, 99], [1, 0, 1]),
    "is_full": lambda buffer, ids: buffer.is_full(),
    "priorities": lambda buffer, ids: buffer.priorities(ids),
    "sample": lambda buffer, ids: buffer.sample(9, gamma=0.9, n_step=2, beta=0.5),
    "sample_chunks": lambda buffer, ids: buffer.sample_chunks(9, {"obs": [-1, 0]}, margin=(1, 2)),
    "sample_ids": lambda buffer, ids: buffer.sample_ids(9, 3, "within"),
    "sample_sequences": lambda buffer, ids: buffer.sample_sequences(9, 3, "align_end"),
    "sizes": lambda buffer, ids: buffer.sizes(),
    "unread": lambda buffer, ids: buffer.unread(buffer.cursor(), 20, 4, overlap=1, fill=True)[0],
}
NO_READS = {"add", "clear", "cursor", "cut", "exclude", "extend", "from_dataset", "include", "reseed", "save"}


def test_every_read_of_a_buffer_equals_a_decoded_buffers(filmed):
    methods = {name for name, each in inspect.getmembers(rb.ReplayBuffer, callable) if name[0] != "_"}
    assert methods - NO_READS - {"update", "update_priorities"} == READS.keys()
    options = {"num_envs": 2, "sampler": rb.Prioritized(), **STACKED}
    lazy, decoded = (load(filmed, video=video, **options) for video in ("lazy", "decoded"))
    ids = decoded.ids(newest=STEPS)[::-1]  # `[time, env]`, with null ids.
    for buffer in (lazy, decoded):
        buffer.update_priorities(ids, np.arange(2.0 * STEPS).reshape(-1, 2))
        buffer.exclude(ids[3])
    for read in READS.values():
        assert_same(read(lazy, ids), read(decoded, ids))


def flat_hdf5(path, episodes):
    state, action, frames = join(episodes)
    ends = np.isin(np.arange(len(state)) + 1, np.cumsum([len(demo.state) for demo in episodes]))
    members = {"observations": frames, "actions": action, "rewards": state[:, 0], "terminals": ends}
    return save_hdf5(path.with_suffix(".hdf5"), members)


def robomimic(path, episodes):
    groups = {
        f"demo_{number}": {"obs": {"eye": frames, "state": state}, "actions": action}
        for number, (state, action, frames) in enumerate(episodes)
    }
    return save_hdf5(path.with_suffix(".hdf5"), {"data": groups})


SOURCES = {
    "flat hdf5": flat_hdf5,
    "robomimic": robomimic,
    "lerobot 2": functools.partial(lerobot, version=2),
    "zarr": robot_files.zarr_store,
    "zarr with videos": robot_files.recording,
    "aloha": functools.partial(robot_files.aloha, compress=True),
}


@pytest.mark.parametrize("write", SOURCES.values(), ids=SOURCES)
def test_other_formats_and_joins_are_lazy_too(tmp_path, write):
    paths = [write(tmp_path / "one", shaded((3, 2))), write(tmp_path / "two", shaded((1, 5))[::-1])]
    lazy = load(paths, cache=tmp_path / "cache", folder=tmp_path / "rows")
    assert_lazy(lazy)
    for _ in ("cold", "warm"):
        assert_same(lazy.contents(), load(paths).contents())


def test_a_dataset_without_frames_loads_as_usual(tmp_path):
    buffer = load(lerobot(tmp_path / "set", demos(), camera=None), 20, video="lazy")
    buffer.add(take(buffer.contents(), 0))
    assert len(buffer) == 15


def test_a_batch_decodes_each_frame_once_and_only_those_asked_for(filmed, decodes):
    buffer = load(filmed, video="lazy")
    ids = buffer.ids()
    buffer.sample_chunks(8, {"obs/state": [-1, 0], "action": range(3)})
    buffer.update(ids, reward=np.ones(STEPS, np.float32))
    pickle.dumps(buffer)
    buffer.contents(["action", "obs/state"])
    buffer.episodes()
    assert decodes == []
    chunks = buffer.get_chunks(ids[[6, 6, 7]], {"obs": [-1, 0], f"obs/{CAMERA}": 0, "next_obs": 0})
    assert [len(numbers) for numbers in decodes] == [4]
    same_frames(chunks.data["next_obs"][CAMERA], shaded()[2].frames[[2, 2, 3]])


def test_as_a_dataset_it_decodes_only_frames_that_are_read(filmed, tmp_path, decodes):
    lazy, decoded = load(filmed, video="lazy"), load(filmed)
    dataset = datasets.read(lazy)
    decodes.clear()
    mean = dataset.stats(["action"])["action"].mean
    np.testing.assert_allclose(mean, np.concatenate([demo.action for demo in shaded()]).mean(0))
    assert decodes == []
    datasets.read(lazy)
    assert [len(numbers) for numbers in decodes] == [2]  # The first step gives the shapes.
    datasets.write_minari(lazy, tmp_path / "written-v0")
    assert_same(load(tmp_path / "written-v0").contents().obs, decoded.contents().obs)
    assert_same(load(lazy).contents(), decoded.contents())


def test_ends_in_doubt_stay_so(tmp_path):
    def with_rewards(columns):
        return columns | {"next.reward": np.ones(len(columns["index"]), np.float32)}

    path = lerobot(tmp_path / "set", shaded((3, 2)), edit=with_rewards)
    lazy = load(path, video="lazy", last_row=None)
    for buffer in (lazy, load(lazy, last_row=None)):
        with pytest.raises(ValueError, match="last_row="):
            buffer.sample(2, gamma=0.9)
    assert load(lazy, last_row="terminate").contents().terminated.tolist() == [0, 0, 1, 0, 1]


def test_no_lock_is_held_while_frames_are_decoded(filmed, monkeypatch):
    buffer, read, others = load(filmed, video="lazy"), lazy_frames.read_frames, []
    mixture = rb.Mixture([buffer, load(filmed)], [0.5, 0.5])

    def with_another_reader(requests, threads):
        (thread := threading.Thread(target=lambda: others.append(buffer.ids()), daemon=True)).start()
        thread.join(20)
        assert not thread.is_alive()
        read(requests, threads)

    monkeypatch.setattr(lazy_frames, "read_frames", with_another_reader)
    reads = all_reads(buffer)
    mixture.get(mixture.sample(4, gamma=0.9).ids, gamma=0.9)
    assert len(others) == len(reads) + 2


@pytest.mark.parametrize("widen", [False, True])
def test_mixtures_and_prefetch_give_what_decoded_buffers_do(filmed, pictured, widen):
    def batches(video):
        members = [load(filmed, video=video), load(pictured, video=video, seed=1), load(pictured, seed=2)]
        mixture, offsets = rb.Mixture(members, [0.3, 0.3, 0.4], widen=widen), {"obs": [-1, 0]}
        first = mixture.sample_chunks(7, offsets)
        yield from (first, mixture.get_chunks(first.ids, offsets), mixture.sample(5, gamma=0.9))
        yield from (mixture.get(first.ids, gamma=0.9), mixture.get_sequences(first.ids, 2, "pad"))
        with rb.prefetch(lambda: mixture.sample_sequences(4, 2)) as drawn:
            yield from itertools.islice(drawn, 3)

    for got, expected in zip(batches("lazy"), batches("decoded"), strict=True):
        assert_same(got, expected)


def test_relabelling_sees_goals_that_are_lazy_frames(pictured):
    def with_frames_as_goals(episode):
        obs, next_obs = (
            {"observation": each[CAMERA], "achieved_goal": each[CAMERA], "desired_goal": each[CAMERA]}
            for each in (episode.obs, episode.next_obs)
        )
        return episode._replace(obs=obs, next_obs=next_obs)

    hindsight = rb.Hindsight(lambda achieved, desired: (achieved == desired).mean((1, 2, 3)))
    lazy, decoded = (
        load(pictured, transform=with_frames_as_goals, video=video) for video in ("lazy", "decoded")
    )
    assert_same(*(each.sample(16, gamma=0.9, n_step=2, hindsight=hindsight) for each in (lazy, decoded)))


def test_updates_reach_reads_pickles_and_background_saves(filmed, tmp_path):
    lazy, decoded = (load(filmed, video=video, sampler=rb.Prioritized()) for video in ("lazy", "decoded"))
    for buffer in (lazy, decoded):
        buffer.update(buffer.ids()[:3], reward=np.float32([1, 2, 3]))
        buffer.update_priorities(buffer.ids()[:2], np.float32([9, 0]))
    saving = lazy.save(tmp_path / "saved", background=True)
    before = copy.deepcopy(decoded)
    for buffer in (lazy, decoded):
        buffer.update(buffer.ids(), reward=np.arange(STEPS, dtype=np.float32))
    saving.result()
    assert_reads_alike(rb.load(tmp_path / "saved"), before)
    assert_reads_alike(pickle.loads(pickle.dumps(lazy)), decoded)


def test_a_pickle_holds_no_frames_and_a_save_needs_no_dataset(tmp_path):
    path = lerobot(tmp_path / "set", shaded())
    buffer = load(path, video="lazy")
    expected = buffer.contents()
    assert max(len(pickle.dumps(buffer)), buffer.nbytes) < expected.obs[CAMERA].nbytes / 10
    buffer.save(tmp_path / "saved")
    shutil.rmtree(path)
    assert_same(rb.load(tmp_path / "saved").contents(), expected)
    with pytest.raises((OSError, ValueError), match=re.escape(str(path))):
        pickle.loads(pickle.dumps(buffer)).contents()


@pytest.mark.skipif(sys.platform != "linux", reason="It counts the entries of /proc.")
@pytest.mark.parametrize("camera", ["video", "image"])
def test_open_files_do_not_grow_with_the_dataset(tmp_path, camera):
    buffer = load(lerobot(tmp_path / "set", demos([1] * 40), 2, camera), video="lazy", threads=2)
    buffer.contents()
    links = [os.path.realpath(link) for link in Path("/proc/self/fd").iterdir()]
    assert sum(link.startswith(str(tmp_path)) for link in links) <= 2


@pytest.mark.parametrize("background", [False, True])
def test_a_save_that_cannot_fit_is_refused_before_any_work(
    filmed, tmp_path, monkeypatch, decodes, background
):
    buffer, disk = load(filmed, video="lazy"), shutil.disk_usage(tmp_path)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: disk._replace(free=50_000))
    with pytest.raises(OSError, match=r"expected room for 1\d\d,\d+ bytes in .*got 50,000 free.*pickle"):
        buffer.save(tmp_path / "new/saved", background=background)
    assert (decodes, list(tmp_path.iterdir())) == ([], [])


@pytest.mark.parametrize(("method", "shared"), [("fork", False), ("spawn", True)])
@pytest.mark.filterwarnings("ignore:.*fork")
def test_child_processes_read_the_same_frames(filmed, tmp_path, monkeypatch, method, shared):
    monkeypatch.chdir(filmed.parent)
    buffer, context = load(filmed.name, video="lazy", shared=shared), multiprocessing.get_context(method)
    monkeypatch.chdir(tmp_path)
    expected = buffer.contents()  # The parent's decoders are open now.
    with context.Pool(1) as pool:
        assert_same(pool.apply(rb.ReplayBuffer.contents, [buffer]), expected)
    assert_same(buffer.contents(), expected)


@pytest.mark.parametrize(("method", "workers"), [("fork", 2), ("spawn", 1)])
@pytest.mark.filterwarnings("ignore:.*fork", "ignore:This DataLoader")
def test_torch_loader_workers_give_an_epoch_of_the_right_frames(filmed, tmp_path, method, workers):
    from torch.utils.data import DataLoader

    from replaybank.integrations.torch import ReplayDataset

    dataset = ReplayDataset(load(filmed, cache=tmp_path), 4, replacement=False, offsets={"obs": [-1, 0]})
    decoded, seen = load(filmed), 0
    for batch in DataLoader(dataset, batch_size=None, num_workers=workers, multiprocessing_context=method):
        expected = decoded.get_chunks(batch.ids.numpy(), {"obs": [-1, 0]})
        assert_same(batch.data["obs"][CAMERA].numpy(), expected.data["obs"][CAMERA])
        seen += len(batch.ids)
    assert seen == STEPS


@pytest.mark.parametrize(("cores", "workers", "threads"), [(8, 0, 8), (8, 3, 2), (2, 4, 1), (96, 0, 16)])
def test_loader_workers_divide_the_cores_among_them(filmed, monkeypatch, cores, workers, threads):
    loading = SimpleNamespace(
        get_worker_info=lambda: SimpleNamespace(num_workers=workers) if workers else None
    )
    buffer, asked = load(filmed, video="lazy"), []
    monkeypatch.setitem(sys.modules, "torch.utils.data", loading)
    monkeypatch.setattr(lazy_frames, "cores", lambda: cores)
    monkeypatch.setattr(lazy_frames, "read_frames", lambda requests, threads: asked.append(threads))
    buffer.contents()
    assert asked == [threads]


@pytest.mark.parametrize("harm", ["delete", "truncate", "replace"])
def test_a_lost_video_is_named_and_the_buffer_stays_usable(tmp_path, harm):
    path = lerobot(tmp_path / "set", shaded())
    buffer, expected = load(path, video="lazy"), load(path).contents()
    first, second = sorted(path.rglob("*.mp4"))
    second.rename(kept := tmp_path / "kept.mp4")
    if harm != "delete":
        second.write_bytes(kept.read_bytes()[:900] if harm == "truncate" else first.read_bytes())
    mixture = rb.Mixture([buffer], [1.0])
    for read in (
        buffer.contents,
        lambda: mixture.sample(64, gamma=0.9),
        lambda: buffer.save(tmp_path / "saved"),
    ):
        with pytest.raises(ValueError, match=r"(?is)episode.?[345].*file-001\.mp4"):
            read()
    assert_same(buffer.get(buffer.ids()[:11], gamma=0.9).obs, take(expected.obs, slice(11)))
    kept.replace(second)
    assert_same(buffer.contents(), expected)


@pytest.fixture
def little_memory(monkeypatch):
    """Less than the decoded frames take."""
    monkeypatch.setattr(memory, "machine_memory", lambda: 100_000)


def test_a_dataset_is_decoded_unless_it_is_too_large(filmed, request):
    decoded = load(filmed)
    expected = decoded.get(ids := decoded.ids()[:4], gamma=0.9)
    decoded.add(take(decoded.contents(), 0))
    request.getfixturevalue("little_memory")
    for options in ({}, {"shared": True}, {"num_envs": 1}):
        assert_lazy(lazy := load(filmed, **options))
        assert_same(lazy.get(ids, gamma=0.9), expected)
    for options in ({"video": "decoded"}, {"capacity": STEPS + 1}):
        with pytest.raises(ValueError, match=r"needs [\d,]+ bytes of memory.*video='lazy'"):
            load(filmed, **options)


def test_a_transform_sees_each_episode_once_when_size_makes_the_frames_lazy(filmed, little_memory):
    count = itertools.count()

    def numbered(episode):
        extras = {"episode": np.full(len(episode.reward), next(count))}
        return episode._replace(obs=episode.obs[CAMERA], next_obs=episode.next_obs[CAMERA], extras=extras)

    buffer = load(filmed, transform=numbered)
    assert_lazy(buffer)
    batch = buffer.get(buffer.ids()[:6], gamma=0.9)
    assert batch.extras["episode"].tolist() == [0, 0, 0, 0, 1, 2]
    same_frames(batch.obs, np.concatenate([demo.frames for demo in shaded()])[:6])


def on_camera(change):
    def transform(episode):
        obs, next_obs = (each | {CAMERA: change(each[CAMERA])} for each in (episode.obs, episode.next_obs))
        return episode._replace(obs=obs, next_obs=next_obs)

    return transform


def test_size_never_makes_frames_lazy_that_a_transform_has_changed_in_place(tmp_path, little_memory):
    def blanked(episode):
        for each in (episode.obs, episode.next_obs):
            each[CAMERA][:, :4] = 0
        return episode

    with pytest.raises(ValueError, match=r"needs [\d,]+ bytes of memory"):
        load(lerobot(tmp_path / "set", shaded([STEPS])), transform=blanked)


def rows_with(**more):
    (demo,) = shaded([STEPS])
    members = {"observations": demo.frames, "actions": demo.action, "rewards": demo.action[:, 0]}
    members["terminals"] = np.arange(STEPS) == STEPS - 1
    return members | {name: getattr(demo, field) for name, field in more.items()}


def imitation(path):
    (demo,) = shaded([STEPS + 1])
    members = {"obs": demo.frames, "acts": demo.action[1:], "indices": np.zeros(0, int)}
    return save_npz(path, members | {"terminal": np.ones(1, bool)})


NEVER_LAZY = {
    "mapping": lambda path: rows_with(),
    "npz": lambda path: save_npz(path.with_suffix(".npz"), rows_with()),
    "npz with episodes": lambda path: imitation(path.with_suffix(".npz")),
    "next observations": lambda path: save_hdf5(path, rows_with(next_observations="frames")),
    "extras": lambda path: save_hdf5(path, rows_with(observations="state", wrist="frames")),
    "join": lambda path: [save_hdf5(path, rows_with()), rows_with()],
}


@pytest.mark.parametrize("write", NEVER_LAZY.values(), ids=NEVER_LAZY)
def test_frames_that_cannot_be_lazy_are_refused_and_not_decoded_unasked(write, tmp_path):
    source = write(tmp_path / "set.hdf5")
    steps = len(load(source, video="decoded"))
    said = rf"video: .*'(obs|extras/wrist)' of .* {steps * 3 * SIZE[0] * SIZE[1]:,} bytes.*video='decoded'"
    for options in ({"video": "lazy"}, {"cache": tmp_path / "cache"}):
        with pytest.raises(ValueError, match=said):
            load(source, **options)


def test_frames_that_are_held_beside_lazy_ones_are_named(tmp_path):
    source = save_hdf5(tmp_path / "set.hdf5", rows_with(wrist="frames"))
    with pytest.warns(UserWarning, match=r"Not all frames are lazy: 'extras/wrist'.*omit="):
        buffer = load(source, video="lazy")
    assert_lazy(buffer)
    assert_same(buffer.contents(), load(source).contents())
    assert_lazy(load(source, video="lazy", omit=["extras/wrist"]))


def test_a_read_that_cannot_fit_is_refused_before_any_work(filmed, little_memory, decodes):
    buffer = load(filmed)
    for read in (
        buffer.contents,
        lambda: buffer.sample(STEPS, gamma=0.9),
        lambda: buffer.get(buffer.ids(), gamma=0.9),
        lambda: buffer.sample_sequences(STEPS, 1),
        lambda: buffer.sample_chunks(STEPS, {"obs": 0}),
    ):
        with pytest.raises(ValueError, match="expected data that fits in 100,000 bytes"):
            read()
    assert buffer.sample_chunks(STEPS, {"action": range(9)}).mask.all()
    assert decodes == []


def test_a_transform_may_pass_lazy_frames_on_or_leave_them_out(filmed):
    def renamed(episode):
        assert episode.obs[CAMERA].shape == (len(episode.obs[CAMERA]), *SIZE, 3)
        episode = copy.deepcopy(episode)
        obs, next_obs = (
            (each["state"] * 2, {"eye": each[CAMERA]}) for each in (episode.obs, episode.next_obs)
        )
        return episode._replace(obs=obs, next_obs=next_obs)

    for transform in (renamed, on_camera(lambda frames: None)):
        assert_same(
            *(load(filmed, transform=transform, video=each).contents() for each in ("lazy", "decoded"))
        )


MISUSES = {
    "divides": on_camera(lambda frames: frames / 255),
    "crops": on_camera(lambda frames: frames[:, 2:]),
    "converts": on_camera(np.asarray),
    "casts": on_camera(lambda frames: frames.astype(np.float32)),
    "joins": on_camera(lambda frames: np.concatenate([frames, frames], -1)),
    "assigns": on_camera(lambda frames: frames.__setitem__(0, 0)),
    "asks its type": on_camera(lambda frames: frames + 1 if isinstance(frames, np.ndarray) else frames),
    "moves": lambda episode: episode._replace(extras=episode.obs[CAMERA]),
    "unpairs": lambda episode: episode._replace(next_obs=episode.next_obs | {CAMERA: episode.action}),
    "varies": on_camera(lambda frames: np.zeros(frames.shape, np.uint8) if len(frames) == 1 else frames),
}


@pytest.mark.parametrize("transform", MISUSES.values(), ids=MISUSES)
def test_a_transform_that_reads_or_changes_lazy_frames_is_refused(filmed, transform):
    with pytest.raises(ValueError, match=r"transform: .*lazy.*video='decoded'"):
        load(filmed, transform=transform, video="lazy")


def test_lazy_if_possible_decodes_only_what_cannot_stay_in_its_files(filmed, tmp_path):
    assert "video='lazy'" in repr(load(filmed, video="lazy_if_possible"))
    frames = join(shaded()).frames
    arrays = {"observations": frames, "actions": np.zeros(STEPS), "terminals": np.zeros(STEPS)}
    buffer = load(save_npz(tmp_path / "a.npz", arrays), video="lazy_if_possible", cache=tmp_path / "cache")
    assert "lazy" not in repr(buffer)
    assert_same(buffer.contents().obs, frames)


def test_new_steps_are_refused_and_change_nothing(filmed):
    buffer = load(filmed, video="lazy")
    steps = buffer.contents()
    for write in (lambda: buffer.extend(steps), lambda: buffer.add(take(steps, 0), priority=1.0)):
        with pytest.raises(RuntimeError, match="takes no new steps"):
            write()
    assert_same(buffer.contents(), steps)


BAD_OPTIONS = [
    ({"video": "eager"}, "video: expected one of 'lazy', 'decoded'"),
    ({"video": True}, "video: expected one of"),
    ({"video": "lazy", "capacity": 100}, "capacity: expected none with video='lazy'.*Mixture"),
    ({"video": "lazy", "threads": 0}, "threads: expected an integer from 1"),
    ({"video": "decoded", "cache": "frames"}, "cache: expected none with video='decoded'"),
    ({"cache": True}, "cache: expected the path of a folder"),
    ({"cache": ""}, "cache: expected the name of a local folder"),
    ({"cache_bytes": 10}, "cache_bytes: expected only with cache="),
    ({"cache": "frames", "cache_bytes": -1}, "cache_bytes: expected an integer from 0"),
]


@pytest.mark.parametrize(("options", "message"), BAD_OPTIONS)
def test_bad_options_are_refused(filmed, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        load(filmed, **options)


def test_an_example_that_would_convert_the_frames_is_refused(filmed):
    example = take(load(filmed).contents(), 0)
    assert_same(load(filmed, video="lazy", example=example).contents(), load(filmed).contents())
    with pytest.raises(ValueError, match=r"example: expected 'obs/images.top' as the dataset has it, uint8"):
        load(filmed, video="lazy", example=on_camera(np.float32)(example))


@pytest.mark.parametrize("runtime", ["jax", "torch"])
@pytest.mark.parametrize("option", [{"video": "lazy"}, {"cache": "frames"}, {"threads": 2}], ids=str)
def test_device_buffers_refuse_the_options_and_name_the_host(filmed, runtime, option):
    with pytest.raises(ValueError, match=r"only for a host buffer.*replaybank\.ReplayBuffer\.from_dataset"):
        pytest.importorskip(f"replaybank.{runtime}").ReplayBuffer.from_dataset(filmed, **option)


def test_choosing_steps_decodes_only_the_frames_that_are_named(pictured, decodes):
    buffer = load(pictured, video="lazy")
    decodes.clear()
    assert buffer.age(buffer.ids_at(range(3))).tolist() == [0, 1, 2] and len(buffer.sample_ids(5)) == 5
    assert_same(buffer.contents(["action"])["action"], np.concatenate([demo.action for demo in shaded()]))
    assert not decodes
    (frames,) = buffer.contents([f"obs/{CAMERA}"]).values()
    assert_same(frames, np.concatenate([demo.frames for demo in shaded()]))
