"""Loading on either runtime, and looking at and forging a checkpoint's files."""

import io
import json
import struct

import numpy as np
import xxhash
import zstandard

import replaybank as rb
from support.streams import Rows, Steps

MANIFEST = "replaybank.json"
PRIORITIZED = rb.Prioritized(alpha=0.7, eps=0.01)
STACKS = {"frame_stack": {"first": 3, "last": 2}, "stack_axis": {"last": -1}}


def load(runtime, path, **options):
    return runtime.adapted(runtime.module.load, path, **options)


def stacked(frames):
    """An observation with stacks of two depths, on two axes, and a leaf that is no stack."""
    return {
        "first": np.int16([[frame, -frame] for frame in frames]),
        "last": np.float32([frames[-2:], frames[-2:], [0, 0]]),
        "plain": np.uint8(frames[-1] % 256),
    }


def stream(kind):
    """Return a source of writes for two envs, the letters it knows, and the buffer's options."""
    if kind == "ReplayBuffer":
        return Steps(2, stacked, depth=3), Steps.LETTERS, {"sampler": PRIORITIZED, **STACKS}
    return Rows(2, episodes=kind == "SequenceBuffer"), "T-", {"sampler": PRIORITIZED}


def words(seed, count, letters):
    rng = np.random.default_rng(seed)
    return ["".join(rng.choice(list("." * 3 * len(letters) + letters), 2)) for _ in range(count)]


def listing(folder):
    """Map each file's name to what changes when it is written again."""
    return {path.name: (path.stat().st_ino, path.stat().st_mtime_ns) for path in folder.iterdir()}


def disk_bytes(folder):
    return sum(path.stat().st_size for path in folder.iterdir())


def bytes_written(buffer, folder):
    """Save, and return the size of the files that this made or changed."""
    before = listing(folder) if folder.exists() else {}
    buffer.save(folder)
    return sum((folder / name).stat().st_size for name, _ in listing(folder).items() - before.items())


def read_manifest(folder):
    return json.loads((folder / MANIFEST).read_text())


def write_manifest(folder, document):
    """Write a manifest with a checksum that matches, so that only its content can be refused."""
    rest = {key: value for key, value in document.items() if key != "checksum"}
    text = json.dumps(rest, sort_keys=True, separators=(",", ":"))
    (folder / MANIFEST).write_text(json.dumps({**rest, "checksum": xxhash.xxh3_128_hexdigest(text.encode())}))


def write_array(folder, entry, array):
    """Store `array` as the file of a manifest's entry, under a checksum that matches."""
    kind = entry["name"].split("-")[0]
    entry.update(name=f"{kind}-{xxhash.xxh3_128_hexdigest(array.tobytes())}.npy", length=array.size)
    np.save(content := io.BytesIO(), array.reshape(-1))
    (folder / entry["name"]).write_bytes(content.getvalue())


def one_part(frame, raw_size):
    """Return the bytes of a compressed steps file with one Zstandard frame, said to unpack to `raw_size`."""
    return struct.pack("<IIII", 0x184D2A50, 8, len(frame), raw_size) + frame


def unpacked(array):
    """Unpack a compressed steps file as a decoder does that knows nothing of its parts."""
    reader = zstandard.ZstdDecompressor().stream_reader(array.tobytes(), read_across_frames=True)
    return np.frombuffer(reader.read(), np.uint8).copy()
