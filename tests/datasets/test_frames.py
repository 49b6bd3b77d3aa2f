"""Frames that stay in a dataset's files: any can be read by its number, and equals the one of a pass in order."""

import builtins
import os
import pickle
import shutil
import signal
import threading
import zipfile
from concurrent.futures import ThreadPoolExecutor

import av
import h5py
import numpy as np
import pyarrow.parquet as pq
import pytest
from support import robot_files as robots
from support.dataset_files import everything, join, save_hdf5
from support.robot_files import FPS, TOP, demos, lerobot, same_frames

from replaybank import datasets
from replaybank.datasets import frames as frames_module
from replaybank.datasets.files import decoder, video
from replaybank.datasets.frames import Frames, left_in_files, read_frames
from replaybank.datasets.reading import read_with
from replaybank.datasets.trees import flatten

SHARED_VIDEO = f"videos/{TOP}/chunk-000/file-000.mp4"
LENGTHS = (23, 1, 36)


def own_video(folder, episode):
    return folder / f"videos/chunk-{episode // 3:03d}/{TOP}/episode_{episode:06d}.mp4"


def lazily(source, **options):
    """The steps with frame numbers, by path, and the path and `Frames` of the only camera."""
    numbered, cameras = left_in_files(read_with(source, {"defers_videos": True, **options}, None))
    ((path, frames),) = cameras.items()
    return flatten(everything(numbered)), path, frames


def read(frames, numbers, threads=1):
    out = np.zeros((len(numbers), *frames.spec.shape), frames.spec.dtype)
    read_frames([(frames, np.asarray(numbers), out)], threads)
    return out


def moving(count):
    """Texture that moves, so that a frame is wrong unless all that it refers to was decoded."""
    scene = np.random.default_rng(0).integers(256, size=(16, 16 + count, 3), dtype=np.uint8)
    scene = scene.repeat(4, 0).repeat(4, 1)
    return [np.ascontiguousarray(scene[:, 2 * n : 2 * n + 64]) for n in range(count)]


X264 = "bframes=3:b-adapt=0:scenecut=0:"
X265 = "log-level=none:pools=none:bframes=3:b-adapt=0:scenecut=0:"
ENCODINGS = {
    "AV1, as LeRobot records": ("libsvtav1", {"g": "2", "preset": "12"}),
    "AV1, distant key frames": ("libsvtav1", {"g": "33", "preset": "12"}),
    "H.264, one key frame": ("libx264", {"x264-params": X264 + "keyint=999"}),
    "H.264, only key frames": ("libx264", {"g": "1"}),
    "H.264, open groups": ("libx264", {"x264-params": X264 + "keyint=10:open-gop=1"}),
    "H.264, intra refresh": ("libx264", {"x264-params": "bframes=0:ref=1:keyint=8:intra-refresh=1"}),
    "HEVC, closed groups": ("libx265", {"x265-params": X265 + "keyint=10:open-gop=0"}),
    "HEVC, open groups": ("libx265", {"x265-params": X265 + "keyint=10:open-gop=1"}),
}


def encode(path, encoding, count, format="mp4", early=0, **container):
    """The first `early` frames lie before second 0, so that an MP4's edit list hides them."""
    codec, options = ENCODINGS[encoding]
    os.environ.setdefault("SVT_LOG", "1")
    with av.open(str(path), "w", format, options=container) as file:
        stream = file.add_stream(codec, FPS, options=options, width=64, height=64, pix_fmt="yuv420p")
        for number, pixels in enumerate(moving(count + early)):
            frame = av.VideoFrame.from_ndarray(pixels, "rgb24")
            frame.pts = number
            file.mux(shifted(stream.encode(frame), early))
        file.mux(shifted(stream.encode(), early))


def shifted(packets, frames):
    for packet in packets:
        packet.pts, packet.dts = packet.pts - frames, packet.dts - frames
    return packets


def played(path):
    """The frames as PyAV's own demuxer and decoder give them."""
    with av.open(str(path)) as file:
        return np.stack([frame.to_ndarray(format="rgb24") for frame in file.decode(video=0)])


def check_every_way(folder):
    expected = played(folder / SHARED_VIDEO)
    steps, path, frames = lazily(folder)
    order = np.random.default_rng(0).permutation(len(expected))
    for rows in [*order[:, None], order[:9], order.repeat(2)]:
        np.testing.assert_array_equal(read(frames, steps[path][rows]), expected[rows])
    dataset = datasets.read(folder)
    np.testing.assert_array_equal(everything(dataset).obs["images.top"], expected)
    np.testing.assert_array_equal(dataset[2].obs["images.top"], expected[-LENGTHS[2] :])


@pytest.fixture
def folder(tmp_path):
    return lerobot(tmp_path, demos(LENGTHS))


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_any_frame_of_a_shared_video_equals_pyavs(encoding, folder):
    encode(folder / SHARED_VIDEO, encoding, sum(LENGTHS))
    assert video.probe(folder / SHARED_VIDEO, "").layout is not None
    check_every_way(folder)


@pytest.mark.parametrize("encoding", ["H.264, open groups", "HEVC, open groups", "AV1, distant key frames"])
@pytest.mark.parametrize(
    ("has_tables", "settings"),
    [
        (True, {"early": 13}),
        (True, {"movflags": "faststart+negative_cts_offsets"}),
        (True, {"use_editlist": "0"}),
        (False, {"movflags": "frag_keyframe"}),
        (False, {"format": "matroska"}),
    ],
    ids=["trimmed start", "negative delays", "no edit list", "fragments", "matroska"],
)
def test_the_container_does_not_matter(encoding, has_tables, settings, folder):
    encode(folder / SHARED_VIDEO, encoding, sum(LENGTHS), **settings)
    assert (video.probe(folder / SHARED_VIDEO, "").layout is not None) == has_tables
    check_every_way(folder)


def test_a_video_of_one_frame_is_indexed_by_its_tables(tmp_path):
    encode(file := own_video(lerobot(tmp_path, demos([1]), 2), 0), "H.264, only key frames", 1)
    steps, path, frames = lazily(tmp_path)
    assert video.probe(file, "").layout is not None
    np.testing.assert_array_equal(read(frames, steps[path]), played(file))


def test_an_edit_list_may_trim_the_end(folder):
    encode(path := folder / SHARED_VIDEO, "H.264, open groups", sum(LENGTHS) + 9)
    content = bytearray(path.read_bytes())
    at, scale = content.rindex(b"elst") + 12, content.rindex(b"mvhd") + 16
    content[at : at + 4] = (sum(LENGTHS) * int.from_bytes(content[scale : scale + 4]) // FPS).to_bytes(4)
    path.write_bytes(content)
    assert len(played(path)) == sum(LENGTHS)
    check_every_way(folder)


def test_frames_are_found_between_those_of_a_sound_track(folder):
    with av.open(str(folder / SHARED_VIDEO), "w") as file:
        sound = file.add_stream("aac", 8000, layout="mono")
        stream = file.add_stream("libx264", FPS, width=64, height=64, pix_fmt="yuv420p")
        for number, pixels in enumerate(moving(sum(LENGTHS))):
            noise = av.AudioFrame.from_ndarray(np.zeros((1, 800), np.float32), "fltp", "mono")
            noise.sample_rate, noise.pts = 8000, 800 * number
            file.mux([*sound.encode(noise), *stream.encode(av.VideoFrame.from_ndarray(pixels, "rgb24"))])
        file.mux([*sound.encode(), *stream.encode()])
    assert len(video.probe(folder / SHARED_VIDEO, "").layout.firsts) > 9
    check_every_way(folder)


def in_row_groups(folder, episodes):
    for path in lerobot(folder, episodes, camera="image").glob("data/*/*"):
        pq.write_table(pq.read_table(path), path, row_group_size=11)
    return folder


def linked_images(folder, episodes):
    def links(columns):
        for number, cell in zip(columns["index"], columns[TOP], strict=True):
            folder.mkdir(exist_ok=True)
            (folder / f"{number}.png").write_bytes(cell["bytes"])
        return columns | {TOP: [{"bytes": None, "path": f"{number}.png"} for number in columns["index"]]}

    return lerobot(folder, episodes, camera="image", edit=links)


def minari(folder, episodes):
    def group(demo):
        files = [robots.encoded(frame, "JPEG") for frame in (*demo.frames, 255 - demo.frames[-1])]
        pixels = np.array(files, f"S{max(map(len, files))}").view(np.uint8).reshape(len(files), -1)
        flags = np.zeros(len(demo.action), bool)
        return {"observations": pixels, "actions": demo.action, "terminations": flags, "truncations": flags}

    folder.mkdir()
    save_hdf5(folder / "main_data.hdf5", {f"episode_{n}": group(demo) for n, demo in enumerate(episodes)})
    return folder


SOURCES = {
    "LeRobot v2": lambda folder, episodes: lerobot(folder, episodes, 2),
    "LeRobot v3": lerobot,
    "images in Parquet": in_row_groups,
    "linked images": linked_images,
    "JPEG in HDF5": lambda folder, episodes: robots.aloha(folder, episodes, compress=True),
    "Minari": minari,
    "zarr": robots.zarr_store,
    "zipped zarr": lambda folder, episodes: shutil.make_archive(
        folder, "zip", robots.zarr_store(folder, episodes)
    ),
    "zarr with videos": robots.recording,
}


@pytest.mark.parametrize("size", [None, (16, 20)])
@pytest.mark.parametrize("kind", SOURCES)
def test_numbered_steps_and_their_frames_equal_the_decoded_steps(kind, size, tmp_path):
    source = SOURCES[kind](tmp_path / "a", episodes := demos(LENGTHS))
    steps, path, frames = lazily(source, image_size=size)
    expected = flatten(everything(datasets.read(source, image_size=size)))
    if size is None:
        same_frames(expected[path], join(episodes).frames)
    steps[path] = read(frames, steps[path][::-1], threads=3)[::-1]
    steps[f"next_{path}"] = read(pickle.loads(pickle.dumps(frames)), steps[f"next_{path}"])
    assert steps.keys() == expected.keys()
    for name, values in steps.items():
        np.testing.assert_array_equal(values, expected[name], name, strict=True)


def test_a_join_of_chosen_episodes_keeps_each_episodes_identity(tmp_path):
    episodes = demos()
    first, second = lerobot(tmp_path / "a", episodes, 2), in_row_groups(tmp_path / "b", episodes[::-1])
    inner = datasets.read([datasets.read(second, episodes=[1, 3]), first])
    steps, path, frames = lazily([first, inner], episodes=[2, 5, 6])
    same_frames(read(frames, steps[path]), join([episodes[2], episodes[0], episodes[0]]).frames)
    clips = frames.starts.searchsorted(steps[path][[0, -1]], "right") - 1
    alone = lazily(first)[2]
    assert [frames.identity(clip) for clip in clips] == [alone.identity(2), alone.identity(0)]
    others = [alone, lazily(first, image_size=(8, 8))[2], lazily(second)[2]]
    assert len({each.identity(clip) for each in others for clip in range(4)}) == 12


def test_what_cannot_be_read_at_random_stays_as_it_is():
    frames = join(demos()).frames
    dataset = datasets.read({"observations": frames, "actions": frames[:, 0, 0], "terminals": np.zeros(14)})
    assert left_in_files(dataset) == (dataset, {})


def test_a_negative_number_is_skipped_and_one_too_large_is_refused(folder):
    frames = lazily(folder)[2]
    assert [each.any() for each in read(frames, [-1, 3, -5])] == [False, True, False]
    with pytest.raises(IndexError, match="below 63, got 63"):
        read(frames, [0, 63])


def test_no_packet_is_decoded_twice_or_without_need(folder, monkeypatch):
    encode(folder / SHARED_VIDEO, "AV1, as LeRobot records", sum(LENGTHS))
    frames, real, runs = lazily(folder)[2], decoder._Decoder.frames, []
    monkeypatch.setattr(decoder._Decoder, "frames", lambda *given: runs.append(given[2:]) or real(*given))
    read(frames, [5, 4, 5, 6, 12, 4, 17], threads=2)
    assert runs == [(4, 7), (12, 13), (16, 18)]


def test_a_video_is_opened_only_when_needed_and_nothing_grows_with_their_number(tmp_path, monkeypatch):
    folder, real, opened = lerobot(tmp_path, episodes := demos([2] * 8), 2), video._indexed, []
    monkeypatch.setattr(video, "_indexed", lambda path, *more: opened.append(path) or real(path, *more))
    monkeypatch.setattr(video, "MOST_VIDEOS", 3)
    steps, path, frames = lazily(folder)
    read(frames, steps[path][10:12])
    assert opened == [own_video(folder, 0), own_video(folder, 5)]
    files, real_open = [], open
    monkeypatch.setattr(builtins, "open", lambda *a, **k: files.append(file := real_open(*a, **k)) or file)
    monkeypatch.setattr(av, "open", None)  # One decoder serves all.
    same_frames(read(frames, steps[path]), join(episodes).frames)
    assert len(video._recent.videos) == 3 and len(files) >= 8 and all(file.closed for file in files)


def test_the_indices_of_videos_stay_within_their_bytes(tmp_path, monkeypatch):
    folder = lerobot(tmp_path, episodes := demos([6] * 8), 2)
    steps, path, frames = lazily(folder)
    monkeypatch.setattr(video, "MOST_INDEX_BYTES", most := 3 * video.probe(own_video(folder, 0), "").nbytes)
    same_frames(read(frames, steps[path]), join(episodes).frames)
    assert 0 < sum(each.nbytes for each in video._recent.videos.values()) <= most


def holds_in_a_child(check):
    """Whether `check` returns True in a forked process, within 20 seconds."""
    if not (child := os.fork()):
        try:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(20)
            os._exit(0 if check() else 1)
        finally:
            os._exit(2)
    return os.waitpid(child, 0)[1] == 0


def test_threads_and_a_forked_child_read_at_once(folder):
    steps, path, frames = lazily(folder)
    expected = played(folder / SHARED_VIDEO)

    def is_right(seed):
        rows = np.random.default_rng(seed).integers(len(expected), size=8)
        return np.array_equal(read(frames, steps[path][rows], threads=2), expected[rows])

    with ThreadPoolExecutor(4) as pool:
        results = pool.map(is_right, range(24))
        assert holds_in_a_child(lambda: is_right(99)) and all(results)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_does_not_hang_on_the_decoders_of_an_unfinished_pass(folder):
    """A failed load leaves them in its traceback, for the child's garbage collector."""
    players = [decoder.Player()]
    next(players[0].picked(video.probe(folder / SHARED_VIDEO, ""), [0], (8, 8)))
    assert holds_in_a_child(lambda: not players.clear())
    players[0].close()


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_child_that_is_forked_during_another_threads_first_read_does_not_hang(folder, monkeypatch):
    steps, path, frames = lazily(folder)
    fresh, expected, parent = Frames(frames.state), played(folder / SHARED_VIDEO), os.getpid()
    real, has_begun, has_forked = frames_module.recognise, threading.Event(), threading.Event()

    def slowly(*given):
        has_begun.set()
        assert os.getpid() != parent or has_forked.wait(60)
        return real(*given)

    def is_right():
        return np.array_equal(read(fresh, steps[path][:3]), expected[:3])

    monkeypatch.setattr(frames_module, "recognise", slowly)
    with ThreadPoolExecutor(1) as pool:
        in_parent = pool.submit(is_right)
        has_begun.wait(60)
        in_child = holds_in_a_child(is_right)
        has_forked.set()
        assert in_child and in_parent.result()


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_opens_a_zip_file_anew(tmp_path, monkeypatch):
    """Both processes would otherwise move one position in it."""
    steps, path, frames = lazily(SOURCES["zipped zarr"](tmp_path / "a", demos()))
    expected, real, opened = read(frames, steps[path]), zipfile.ZipFile, []
    monkeypatch.setattr(zipfile, "ZipFile", lambda *a, **k: opened.append(a) or real(*a, **k))
    assert holds_in_a_child(lambda: np.array_equal(read(frames, steps[path]), expected) and opened)
    assert np.array_equal(read(frames, steps[path]), expected) and not opened


def test_a_video_that_stood_in_for_a_while_leaves_no_trace(tmp_path):
    folder = lerobot(tmp_path / "a", episodes := demos(), 2)
    steps, path, frames = lazily(folder)
    (file := own_video(folder, 2)).rename(tmp_path / "kept")
    robots.save_video(file, episodes[2].frames.repeat(2, axis=0), rate=2 * FPS)
    with pytest.raises(ValueError, match="has changed"):
        read(frames, steps[path])
    (tmp_path / "kept").replace(file)
    same_frames(read(frames, steps[path]), join(episodes).frames)


def test_a_pass_in_order_refuses_a_video_that_has_become_another_size(tmp_path):
    dataset = datasets.read(folder := lerobot(tmp_path, episodes := demos(), 2))
    robots.save_video(own_video(folder, 3), episodes[3].frames[:, :16])
    with pytest.raises(ValueError, match=r"episode_000003.mp4': expected frames of \(32, 48\), got \(16, 48"):
        dataset[3]


def swapped(path):
    path.unlink()
    robots.save_video(path, 255 - demos()[2].frames)


def zeroed(path):
    """The frames' bytes are lost, but neither the file's size nor its mtime shows it."""
    content, status = path.read_bytes(), path.stat()
    start, stop = content.index(b"mdat") + 4, content.index(b"moov") - 4
    path.write_bytes(content[:start] + bytes(stop - start) + content[stop:])
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


@pytest.mark.parametrize("was_read", [False, True])
@pytest.mark.parametrize(
    ("harm", "said"),
    [
        (os.remove, "is missing"),
        (swapped, "has changed"),
        (lambda path: os.truncate(path, 300), "has changed"),
        (zeroed, "damaged"),
    ],
)
def test_a_harmed_video_is_named_and_later_reads_work(harm, said, was_read, tmp_path):
    folder = lerobot(tmp_path / "a", episodes := demos(), 2)
    steps, path, frames = lazily(folder)
    if was_read:
        read(frames, steps[path])
    shutil.copy2(file := own_video(folder, 2), tmp_path / "kept")
    harm(file)
    for each in (frames, Frames(frames.state)):
        with pytest.raises(ValueError, match=f"'episode 2': .*episode_000002.mp4.*{said}"):
            read(each, steps[path], threads=2)
        same_frames(read(each, steps[path][-3:]), episodes[3].frames)
    shutil.copy2(tmp_path / "kept", file)
    same_frames(read(frames, steps[path]), join(episodes).frames)


def test_a_frame_that_is_built_on_a_lost_one_is_refused(folder):
    encode(file := folder / SHARED_VIDEO, "H.264, open groups", sum(LENGTHS))
    expected = played(file)
    with av.open(str(file)) as opened:
        lost = list(opened.demux(video=0))[1]
        start, size = lost.pos, lost.size
    content = file.read_bytes()
    file.write_bytes(content[:start] + bytes(size) + content[start + size :])
    steps, path, frames = lazily(folder)
    for row in range(1, 10):
        with pytest.raises(ValueError, match=r"'episode 0': .*file-000.mp4.* damaged"):
            read(frames, steps[path][[row]])
    np.testing.assert_array_equal(read(frames, steps[path][[0, 10, 11]]), expected[[0, 10, 11]])


@pytest.mark.parametrize("encoding", ["AV1, distant key frames", "H.264, open groups", "HEVC, open groups"])
@pytest.mark.parametrize("ends_in_packet", [True, False])
def test_zeros_that_a_download_left_inside_a_frame_are_refused(encoding, ends_in_packet, folder):
    encode(file := folder / SHARED_VIDEO, encoding, sum(LENGTHS))
    expected, content = played(file), bytearray(file.read_bytes())
    with av.open(str(file)) as opened:
        key = [packet for packet in opened.demux(video=0) if packet.is_keyframe][-1]
        row, start, stop = round(key.pts * key.time_base * FPS), key.pos + key.size // 2, key.pos + key.size
    stop += -9 if ends_in_packet else 9
    content[start:stop] = bytes(stop - start)
    steps, path, frames = lazily(folder)
    status = file.stat()
    file.write_bytes(content)
    os.utime(file, ns=(status.st_atime_ns, status.st_mtime_ns))
    said = r"'episode 2': .*file-000.mp4.* damaged"
    with pytest.raises(ValueError, match=said):
        read(frames, steps[path][[row]])
    with pytest.raises(ValueError, match=said):
        everything(datasets.read(folder))
    np.testing.assert_array_equal(read(frames, steps[path][:20]), expected[:20])


@pytest.mark.skipif(av.__version__.startswith("14."), reason="It cannot write the padded packets.")
def test_zeros_that_pad_an_hevc_packet_are_no_damage(folder, tmp_path_factory):
    encode(plain := tmp_path_factory.mktemp("plain") / "a.mp4", "HEVC, closed groups", sum(LENGTHS))
    with av.open(str(plain)) as source, av.open(str(folder / SHARED_VIDEO), "w") as file:
        stream = file.add_stream_from_template(source.streams.video[0])
        for old in video.demuxed(source.streams.video[0]):
            new = av.Packet(
                (old.size + 96).to_bytes(4) + bytes(old)[4:] + bytes(100)
            )  # One unit, made longer.
            new.pts, new.dts, new.time_base, new.duration = old.pts, old.dts, old.time_base, old.duration
            new.stream, new.is_keyframe = stream, old.is_keyframe
            file.mux(new)
    np.testing.assert_array_equal(played(folder / SHARED_VIDEO), played(plain))
    check_every_way(folder)


@pytest.mark.parametrize("encoding", ["AV1, distant key frames", "H.264, open groups"])
def test_episodes_that_were_joined_with_other_settings_keep_their_frames(encoding, folder, monkeypatch):
    """LeRobot's recorder and its merging join videos in this way."""
    codec, options = ENCODINGS[encoding]
    for number in range(3):
        monkeypatch.setitem(ENCODINGS, encoding, (codec, options | {"crf": str(35 - 10 * number)}))
        encode(folder / f"{number}.mp4", encoding, sum(LENGTHS) // 3)
    (listed := folder / "list").write_text("".join(f"file {number}.mp4\n" for number in range(3)))
    with av.open(str(listed), format="concat") as source, av.open(str(folder / SHARED_VIDEO), "w") as file:
        stream = file.add_stream_from_template(source.streams.video[0], opaque=True)
        for packet in video.demuxed(source.streams.video[0]):
            packet.stream = stream
            file.mux(packet)
    parts = [played(folder / f"{number}.mp4") for number in range(3)]
    np.testing.assert_array_equal(played(folder / SHARED_VIDEO), np.concatenate(parts))
    check_every_way(folder)


@pytest.mark.parametrize(
    ("kind", "file"),
    [
        ("images in Parquet", "data/chunk-000/file-001.parquet"),
        ("linked images", "59.png"),
        ("JPEG in HDF5", "episode_2.hdf5"),
        ("zarr", "data/img/11.0.0.0"),
        ("zarr with videos", "videos/2/1.mp4"),
    ],
)
def test_a_changed_file_is_refused_and_changes_the_identity(kind, file, tmp_path):
    folder = SOURCES[kind](tmp_path / "a", episodes := demos(LENGTHS))
    steps, path, frames = lazily(folder)
    read(frames, steps[path])
    if file.endswith("hdf5"):
        h5py.File(folder / file, "a").close()  # No read has left it open.
    os.utime(folder / file, (1, 1))
    with pytest.raises(ValueError, match=f"{file}.* has changed"):
        read(frames, steps[path][-1:])
    same_frames(read(frames, steps[path][:2]), episodes[0].frames[:2])
    assert lazily(folder)[2].identity(-1) != frames.identity(-1)


def test_another_process_refuses_spans_that_were_edited_since(folder):
    steps, path, frames = lazily(folder)
    spans = {f"videos/{TOP}/from_timestamp": [3.7, 3.6, 0.0], f"videos/{TOP}/to_timestamp": [6.0, 3.7, 3.6]}
    robots.edit_parquet(folder / "meta/episodes/chunk-000/file-000.parquet", lambda given: given | spans)
    with pytest.raises(ValueError, match=r"'episode 0': .*file-000.mp4.* has changed"):
        read(Frames(frames.state), steps[path][:1])


def test_a_deferred_video_of_another_size_is_refused_unless_all_are_resized(tmp_path):
    folder = lerobot(tmp_path, episodes := demos(), 2)
    robots.save_video(own_video(folder, 3), episodes[3].frames[:, :16])
    steps, path, frames = lazily(folder)
    with pytest.raises(ValueError, match=r"'episode 3': expected frames of .*episode_000003.*image_size="):
        read(frames, steps[path])
    steps, path, frames = lazily(folder, image_size=(8, 8))
    same_frames(read(frames, steps[path]), join(episodes).frames[:, :8, :8])


def test_deferring_still_notices_an_absent_video_and_skips_a_cut_off_one(tmp_path):
    folder = lerobot(tmp_path, episodes := demos(), 2)
    own_video(folder, 1).unlink()
    os.truncate(own_video(folder, 2), 900)
    with pytest.raises(ValueError, match=r"episode_000001.mp4' is missing"):
        lazily(folder)
    steps, path, frames = lazily(folder, missing="skip")
    same_frames(read(frames, steps[path]), join(episodes[::3]).frames)
