"""The form of an engine in a pickle, which stays the same when the engine's insides move.

It is a dict of built-in values, but for the sampler's options, the user's containers and NumPy's dtypes. Its steps are
the blocks of a checkpoint. A change that an older release would misread raises `VERSION`, and every later release
must still read this one.

Lazy frames stay handles, and `lazy` names their files. So a worker that is sent the buffer gets no frames.
"""

import os
from collections.abc import Sequence
from typing import Any

import numpy as np

from replaybank.checkpoint import blocks
from replaybank.checkpoint.files import PIECE_BYTES
from replaybank.checkpoint.manifest import Description
from replaybank.checkpoint.reading import covers_stored_steps
from replaybank.checkpoint.structure import Leaf
from replaybank.core.config import Config, thaw
from replaybank.core.ids import env_shift
from replaybank.core.layout import Layout, flatten
from replaybank.core.memory import require_memory
from replaybank.core.records import Tree
from replaybank.core.seeds import is_parent, is_spawning, state_for_rank
from replaybank.host import forks
from replaybank.host.checkpoints import BlockLoader, EngineToSave
from replaybank.host.engine import Engine
from replaybank.host.store.compression.blobs import Codec
from replaybank.host.store.storage import Memory

VERSION = 2

_DEVICE_ONLY = ("lapped", "ignored_priorities", "evicted_early")


def to_form(engine: Engine) -> dict[str, Any]:
    with engine.lock.to_read():
        require_memory(engine.nbytes, what="a copy of the buffer")
        source = EngineToSave(engine, decodes=False)
        saved = source.buffer
        if saved.layout is None:
            return make_form(saved) | _origin(engine)
        records = saved.records
        table = blocks.divide_into_blocks(saved.written, saved.sizes, saved.config.slots, records.width)
        codec = Codec() if saved.config.compress else None
        nbytes, pieces = table[:, blocks.COUNT] * records.width, []
        for batch in blocks.batches(blocks.offsets(nbytes), PIECE_BYTES):
            data = records.join(table[batch], *source.steps(table[batch])).data
            # As bytes, because every protocol writes those to a file without a further copy.
            pieces.append(
                (batch.start, batch.stop, bytes(memoryview(codec.compress(data)) if codec else data))
            )
        priorities = source.priorities(table) if saved.prioritized else None
        form = make_form(saved, table, pieces, priorities) | _origin(engine)
        if engine.is_lazy:
            form |= blueprint(saved.config, engine.opened().layout) | {"lazy": engine.storage.lazy.to_state()}
        return form


def lazy_frames(state: dict[str, Any]) -> Any:
    # Imported here, since it brings the dataset readers.
    from replaybank.host.store.lazy.frames import LazyFrames

    return LazyFrames.from_state(state)


def _origin(engine: Engine) -> dict[str, Any]:
    """Return what a copy in another process must know. A spawned child's draws follow the rule of a forked one's."""
    origin = {"process": os.getpid(), "has_seed": engine.has_seed, "pauses": engine.kind == "SequenceBuffer"}
    if is_spawning() and not engine.has_seed:
        engine.children += 1
        origin["generator"] = forks.generator_for_child(engine)
    return origin


def make_form(
    saved: Description,
    table: np.ndarray | None = None,
    pieces: Sequence[tuple[int, int, bytes]] = (),
    priorities: np.ndarray | None = None,
) -> dict[str, Any]:
    """Each piece is a range of the table's rows, and the bytes of those blocks one after the other.

    If the buffer has `compress=`, those bytes are one zstd frame.
    """
    return {
        "version": VERSION,
        "kind": saved.kind,
        **blueprint(saved.config, saved.layout),
        **{name: value for name, value in saved.to_values().items() if name not in _DEVICE_ONLY},
        "table": b"" if table is None else table.astype("<i8").tobytes(),
        "pieces": list(pieces),
        "priorities": b"" if priorities is None else priorities.astype("<f4").tobytes(),
    }


def blueprint(config: Config, layout: Layout | None) -> dict[str, Any]:
    """Return the part of a form that an empty engine is made from."""
    options = {
        name: getattr(config, name) for name in ("capacity", "num_envs", "min_size", "sampler", "compress")
    }
    return {
        "options": options | {"frame_stack": thaw(config.frame_stack), "stack_axis": thaw(config.stack_axis)},
        # A tree, because an optree structure names registered types that a new process has yet to meet.
        "structure": layout and layout.join(field.path for field in layout.fields),
        "fields": layout and [(field.shape, field.dtype) for field in layout.fields],
    }


def from_blueprint(form: dict[str, Any]) -> tuple[Config, Tree]:
    """Return the config, and an example or None."""
    example = None
    if form["fields"] is not None:
        # By its type, because an unpickled dtype is not the object that arrays carry, and so misses the quick check.
        leaves = (Leaf(i, shape, np.dtype(dtype.type)) for i, (shape, dtype) in enumerate(form["fields"]))
        example = flatten(form["structure"])[1].unflatten(leaves)
    return Config(**form["options"]), example


def from_form(form: dict[str, Any]) -> Engine:
    if form["version"] > VERSION:
        raise ValueError(
            f"This buffer was pickled in version {form['version']} of the form, newer than the {VERSION} that this "
            "release knows. Upgrade replaybank."
        )
    storage = Memory()
    if "lazy" in form:
        storage.lazy = lazy_frames(form["lazy"])
    engine = Engine(form["kind"], *from_blueprint(form), storage=storage)
    layout = None if engine.store is None else engine.store.row_format.given_layout
    saved = described(engine.kind, engine.config, layout, form)
    engine.has_seed, engine.doubt = form.get("has_seed", False), saved.doubt
    # Without a seed, the workers of a pool that are sent one buffer each keep the new engine's random generator.
    if engine.has_seed or not is_parent(form.get("process")):
        engine.generator.state = state_for_rank(form["generator"], saved.rank)
    engine.metadata.update(saved.metadata)
    engine.pickled_by = form.get("process", os.getpid())
    engine.is_copy = engine.pickled_by != os.getpid()
    if engine.store is not None:
        _fill(engine, saved, form)
        if form.get("pauses"):
            engine.store.pause()
    return engine


def damaged(fault: str) -> ValueError:
    return ValueError(f"This pickled buffer is damaged: {fault}.")


def described(kind: str, config: Config, layout: Layout | None, form: dict[str, Any]) -> Description:
    """Check a form's counts. Those that it lacks, as earlier versions did, get their defaults."""
    defaults = Description.empty(kind, config, rank=0).to_values()
    try:
        # A checkpoint may have used up half of the ids, and its buffer more. A quarter must be left for new steps.
        return Description.from_values(kind, config, layout, defaults | form, 3 << env_shift(config.envs) - 2)
    except (TypeError, ValueError) as error:
        raise damaged(str(error).rstrip(".")) from None


def _checked_table(data: bytes, saved: Description) -> np.ndarray:
    if len(data) % (8 * blocks.COLUMNS) == 0:
        table = np.frombuffer(data, "<i8").reshape(-1, blocks.COLUMNS).astype(np.int64)
        if covers_stored_steps(table, saved):
            return table
    raise damaged("its blocks do not agree with its counts of steps")


def _fill(engine: Engine, saved: Description, form: dict[str, Any]) -> None:
    table = _checked_table(form["table"], saved)
    loader, missing = BlockLoader(engine, saved, table), np.ones(len(table), bool)
    codec = Codec() if engine.config.compress else None
    for start, stop, data in form["pieces"]:
        if not (0 <= start < stop <= len(table) and missing[start:stop].all()):
            raise damaged("its pieces do not agree with its blocks")
        missing[start:stop] = False
        nbytes = saved.records.nbytes(table[start:stop])
        table[start:stop, blocks.OFFSET] = blocks.offsets(nbytes)
        if codec:
            data = codec.decompress(data, int(nbytes.sum()))
        if not loader.take(np.arange(start, stop), table[start:stop], np.frombuffer(data, np.uint8)):
            raise damaged(blocks.INCONSISTENT)
    if missing.any() or len(form["priorities"]) != 4 * saved.size * saved.prioritized:
        raise damaged("some of its steps or priorities are missing")
    priorities = np.frombuffer(form["priorities"], "<f4").astype(np.float32)
    if not np.isfinite(priorities).all():
        raise damaged("a priority is not finite")
    loader.finish(lambda: priorities)
