"""Known episodes, written as robot learners publish theirs."""

import io
import itertools
import json
import re
from fractions import Fraction
from typing import NamedTuple

import av
import h5py
import numcodecs
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

from support.dataset_files import join, play, save_hdf5, save_npz

FPS = 10
SIZE = (32, 48)
TOP = "observation.images.top"
TASKS = ["pick", "lay down the crêpe"]


class Demo(NamedTuple):
    """T rows, with no final observation. Each frame is one colour, which no nearby frame has."""

    state: np.ndarray
    action: np.ndarray
    frames: np.ndarray


def demos(lengths=(4, 1, 6, 3)):
    made, start = [], 0
    for episode in play(lengths):
        numbers = np.arange(start, start := start + len(episode.action))
        colours = np.stack([30 + numbers % 8 * 27, 30 + numbers // 8 % 8 * 27, numbers * 0 + 220], axis=1)
        frames = np.broadcast_to(colours.astype(np.uint8)[:, None, None], (len(numbers), *SIZE, 3))
        made.append(Demo(episode.obs[:-1], episode.action, frames.copy()))
    return made


def same_frames(got, expected):
    """Lossy codecs move a flat colour by a few levels. Neighbouring frames are 27 apart."""
    assert (got.dtype, got.shape) == (np.uint8, expected.shape)
    np.testing.assert_allclose(got.astype(int), expected, atol=8)


def save_video(path, frames, codec="libx264", rate=FPS, pixels="yuv420p", times=None, **container):
    """H.264 gets reordered frames and few key frames, as some published sets have. `times` are in ms."""
    path.parent.mkdir(parents=True, exist_ok=True)
    settings = {"crf": "5", "x264-params": "bframes=2:b-adapt=0:keyint=12:scenecut=0"}
    with av.open(str(path), "w", options=container) as file:
        stream = file.add_stream(codec, rate, options=settings if codec == "libx264" else {"crf": "5"})
        context = stream.codec_context
        context.height, context.width, context.pix_fmt = *frames.shape[1:3], pixels
        if times is not None:
            stream.codec_context.time_base = Fraction(1, 1000)
        for number, array in enumerate(frames):
            frame = av.VideoFrame.from_ndarray(array, "rgb24")
            if times is not None:
                frame.pts, frame.time_base = int(times[number]), Fraction(1, 1000)
            file.mux(stream.encode(frame))
        file.mux(stream.encode())


def pasted(message, option):
    """The keyword of this name that a message advises, as Python reads it."""
    (text,) = re.findall(rf"\b{option}=(?:\{{.*?\}}|\[.*?\]|range\(.*?\)|'skip')", message)
    return eval(f"dict({text})")


def encoded(frame, format="PNG"):
    Image.fromarray(frame).save(content := io.BytesIO(), format)
    return content.getvalue()


def save_parquet(path, columns):
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.table(columns), path)


def edit_parquet(path, edit):
    table = pq.read_table(path)
    save_parquet(path, edit({name: table[name] for name in table.column_names}))


def edit_info(folder, **changed):
    path = folder / "meta/info.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changed))


def vectors(array):
    return pa.FixedSizeListArray.from_arrays(array.reshape(-1), array.shape[1])


def lerobot(folder, episodes, version=3, camera="video", edit=lambda columns: columns, **video):
    """v3 gets two episodes in each data file and three in each video, so the two roll over apart."""
    tables, start = [], 0
    for number, (state, action, frames) in enumerate(episodes):
        rows = np.arange(len(action))
        columns = {"observation.state": vectors(state), "action": vectors(action)}
        if camera == "image":
            columns[TOP] = [{"bytes": encoded(frame), "path": f"{i}.png"} for i, frame in enumerate(frames)]
        columns |= {"timestamp": np.float32(rows / FPS), "frame_index": rows, "index": start + rows}
        columns |= {"episode_index": rows * 0 + number, "task_index": rows * 0 + number % 2}
        tables.append(pa.table(edit(columns)))
        start += len(rows)
    features = {name: {"dtype": "float32", "shape": [1]} for name in tables[0].column_names}
    features |= {TOP: {"dtype": camera, "shape": [*SIZE, 3]}} if camera else {}
    (folder / "meta").mkdir(parents=True)
    listed = [{"episode_index": n, "length": len(demo.action)} for n, demo in enumerate(episodes)]
    if version == 2:
        data = "data/chunk-{episode_chunk:03d}/episode_{episode_index:06d}.parquet"
        videos = "videos/chunk-{episode_chunk:03d}/{video_key}/episode_{episode_index:06d}.mp4"
        for n, demo in enumerate(episodes):
            place = {"episode_chunk": n // 3, "episode_index": n, "video_key": TOP}
            save_parquet(folder / data.format(**place), tables[n])
            if camera == "video":
                save_video(folder / videos.format(**place), demo.frames, **video)
        tasks = [{"task_index": n, "task": task} for n, task in enumerate(TASKS)]
        for name, lines in (("episodes", listed), ("tasks", tasks)):
            text = "".join(json.dumps(line, ensure_ascii=False) + "\n" for line in lines)
            (folder / f"meta/{name}.jsonl").write_text(text, "utf-8")
    else:
        data = "data/chunk-{chunk_index:03d}/file-{file_index:03d}.parquet"
        videos = "videos/{video_key}/chunk-{chunk_index:03d}/file-{file_index:03d}.mp4"
        for n in range(0, len(episodes), 2):
            path = folder / data.format(chunk_index=0, file_index=n // 2)
            save_parquet(path, pa.concat_tables(tables[n : n + 2]))
        for n in range(0, len(episodes) * (camera == "video"), 3):
            path = folder / videos.format(video_key=TOP, chunk_index=0, file_index=n // 3)
            save_video(path, join(episodes[n : n + 3]).frames, **video)
            times = np.cumsum([0, *(row["length"] / FPS for row in listed[n : n + 3])])
            for row, span in zip(listed[n : n + 3], itertools.pairwise(times), strict=True):
                names = ("chunk_index", "file_index", "from_timestamp", "to_timestamp")
                row |= {f"videos/{TOP}/{k}": v for k, v in zip(names, (0, n // 3, *span), strict=True)}
        save_parquet(folder / "meta/episodes/chunk-000/file-000.parquet", pa.Table.from_pylist(listed))
        save_parquet(folder / "meta/tasks.parquet", {"task_index": [0, 1], "__index_level_0__": TASKS})
    info = {"codebase_version": f"v{version}.0", "fps": FPS, "chunks_size": 3, "features": features}
    (folder / "meta/info.json").write_text(json.dumps(info | {"data_path": data, "video_path": videos}))
    return folder


def save_zarr_array(folder, array, rows=5, codec=None):
    """Version 2 of the format, in which the last chunk is stored whole."""
    codec = codec or numcodecs.Blosc("zstd", 1, numcodecs.Blosc.BITSHUFFLE)
    folder.mkdir(parents=True, exist_ok=True)
    described = {"shape": array.shape, "chunks": (rows, *array.shape[1:]), "dtype": array.dtype.str}
    described |= {"compressor": codec.get_config(), "filters": None, "fill_value": 0, "order": "C"}
    (folder / ".zarray").write_text(json.dumps(described | {"zarr_format": 2}))
    for start in range(0, len(array), rows):
        chunk = np.resize(array[start : start + rows], described["chunks"])
        (folder / (f"{start // rows}" + ".0" * (array.ndim - 1))).write_bytes(codec.encode(chunk))


def zarr_store(folder, episodes, arrays=None):
    whole = join(episodes)
    for name, array in (
        arrays or {"state": whole.state, "img": whole.frames, "action": whole.action}
    ).items():
        save_zarr_array(folder / "data" / name, array)
    save_zarr_array(folder / "meta/episode_ends", np.cumsum([len(demo.action) for demo in episodes]), rows=50)
    for group in (folder, folder / "data", folder / "meta"):
        (group / ".zgroup").write_text('{"zarr_format": 2}')
    return folder


def recording(folder, episodes):
    """As diffusion_policy records a real robot: rows with a clock, and videos at three times their rate."""
    clock = np.concatenate([1e9 + 50 * n + np.arange(len(e.action)) / FPS for n, e in enumerate(episodes)])
    zarr_store(folder / "replay_buffer.zarr", episodes, {"timestamp": clock, "action": join(episodes).action})
    for number, demo in enumerate(episodes):
        save_video(folder / f"videos/{number}/1.mp4", demo.frames.repeat(3, axis=0), rate=3 * FPS)
    return folder


def aloha(folder, episodes, compress=False, **more):
    folder.mkdir()
    for number, (state, action, frames) in enumerate(episodes):
        members = {"action": action} | {name: make(action) for name, make in more.items()}
        if compress:
            # OpenCV takes the recorder's RGB frames for BGR.
            files = [encoded(frame[..., ::-1], "JPEG") for frame in frames]
            frames = np.array(files, f"S{max(map(len, files)) + 9}").view(np.uint8).reshape(len(files), -1)
            members["compress_len"] = np.float32([list(map(len, files))])
        members["observations"] = {"qpos": state, "qvel": -state, "images": {"top": frames}}
        with h5py.File(save_hdf5(folder / f"episode_{number}.hdf5", members), "a") as file:
            file.attrs.update(sim=True, compress=compress)
    return folder


def maniskill(path, episodes, edit=lambda group: group):
    groups = {
        f"traj_{number}": edit(
            {
                "obs": episode.obs,
                "env_states": {"actors": {"cube": 2 * episode.obs}},
                "actions": episode.action,
                "rewards": episode.reward,
                "terminated": episode.last & episode.terminated,
                "truncated": episode.last & (not episode.terminated),
            }
        )
        for number, episode in enumerate(episodes)
    }
    return save_hdf5(path, groups)


def imitation_npz(path, episodes):
    obs, acts, rews = join([episode[:3] for episode in episodes])
    members = {"obs": obs, "acts": acts, "rews": rews, "infos": np.array([{}] * len(acts))}
    members["terminal"] = np.array([episode.terminated for episode in episodes])
    return save_npz(path, members | {"indices": np.cumsum([len(e.action) for e in episodes[:-1]])})


def imitation_arrow(folder, episodes):
    rows = [
        {"obs": list(e.obs), "acts": list(e.action), "rews": e.reward, "terminal": e.terminated}
        | {"infos": ['{"py/reduce": []}'] * len(e.reward)}
        for e in episodes
    ]
    table = pa.Table.from_pylist(rows)
    folder.mkdir()
    with pa.ipc.new_stream(str(folder / "data-00000-of-00001.arrow"), table.schema) as writer:
        writer.write(table)
    return folder
