"""The manifest: what a buffer was, and which files hold its data."""

import dataclasses
import json
import os
from dataclasses import dataclass, fields
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from replaybank.checkpoint import compression, files, shards, structure
from replaybank.checkpoint.blocks import RecordFormat
from replaybank.checkpoint.files import MANIFEST, ArrayFile, CheckpointError, damaged
from replaybank.core.arguments import INDEX_LIMIT, one_of, real_number, whole_number
from replaybank.core.config import Config, thaw
from replaybank.core.ids import env_shift
from replaybank.core.layout import Layout
from replaybank.core.metadata import checked_metadata
from replaybank.core.options import KEEPS_PRIORITIES, Prioritized, Recent, Uniform, Weighted
from replaybank.core.records import Tree
from replaybank.core.seeds import process_rank
from replaybank.core.steps import infer_layout

FORMAT = "replaybank checkpoint"
VERSION = 3
KINDS = ("ItemBuffer", "SequenceBuffer", "ReplayBuffer")

_SAMPLERS = {"Uniform": Uniform, "Prioritized": Prioritized, "Weighted": Weighted, "Recent": Recent}
# The keys that each version added, with the values that earlier ones are read as having.
_ADDED_KEYS: dict[int, dict[str, Any]] = {
    2: {"noticed_cuts": 0},
    3: {"evicted_early": 0, "rank": 0, "metadata": {}, "doubt": None},
}
_PER_ENV = ("written", "sizes", "next_since", "lapped")
_MOST_BYTES = 1 << 26
_MOST_PRIORITY = float(np.finfo(np.float32).max)


@dataclass(frozen=True, eq=False)
class Description:
    """All of a buffer but its steps and their priorities.

    Attributes:
        layout: None if nothing has fixed it yet.
        written: `[env]`: how many steps the env has ever written.
        sizes: `[env]`: how many of those are stored.
        next_since: `[env]`: the steps of the episode in progress, 0 if the next step begins one.
        lapped: `[env]`: on JAX or PyTorch, the env has dropped steps early, for lack of room for first observations.
        noticed_cuts: How many steps did not follow from the one before, with no flag between.
        evicted_early: How many steps have ever been dropped as `lapped` says.
        generator: The state of the host's or PyTorch's generator. None from JAX.
        rank: The rank of the process that saves, in a distributed job.
        metadata: The user's own JSON values.
        doubt: Why a critic's read is refused, if the steps came from a dataset that left its episodes' ends in doubt.
    """

    kind: str
    config: Config
    layout: Layout | None
    written: np.ndarray
    sizes: np.ndarray
    next_since: np.ndarray
    lapped: np.ndarray
    largest_priority: float = 1.0
    ignored_priorities: int = 0
    noticed_cuts: int = 0
    evicted_early: int = 0
    generator: int | None = None
    rank: int = dataclasses.field(default_factory=process_rank)
    metadata: dict[str, Any] = dataclasses.field(default_factory=dict)
    doubt: str | None = None

    @classmethod
    def empty(cls, kind: str, config: Config, **others: Any) -> "Description":
        """Describe a buffer that has no layout yet."""
        none = np.zeros(config.envs, np.int64)
        return cls(kind, config, None, none, none, none, none, **others)

    def to_values(self) -> dict[str, Any]:
        """Return the fields from `written` on as built-in values, as a manifest and a pickle hold them."""
        values = {field.name: getattr(self, field.name) for field in fields(self)[3:]}
        return values | {name: values[name].astype(np.int64).tolist() for name in _PER_ENV}

    @classmethod
    def from_values(
        cls, kind: str, config: Config, layout: Layout | None, values: dict[str, Any], most_written: int
    ) -> "Description":
        """Undo `to_values`. The engines find rows by these counts, so refuse any that no buffer can have."""

        def per_env(name: str, most: int) -> np.ndarray:
            counts = values[name]
            if len(counts) != config.envs:
                raise ValueError(f"{name}: expected {config.envs} numbers, got {len(counts)}")
            # With very many envs, checking each would take longer than the data. For ints the extremes are enough.
            for count in (min(counts), max(counts)) if set(map(type, counts)) == {int} else counts:
                whole_number(name, count, 0, most)
            return np.array(counts, np.int64)

        def number(name: str, least: int = 0, most: int = INDEX_LIMIT) -> int:
            return whole_number(name, values[name], least, most)

        buffer = cls(
            kind,
            config,
            layout,
            written=per_env("written", 0 if layout is None else most_written),
            sizes=per_env("sizes", config.slots),
            next_since=per_env("next_since", INDEX_LIMIT),
            lapped=per_env("lapped", 1).astype(bool),
            largest_priority=real_number("largest_priority", values["largest_priority"], 1, _MOST_PRIORITY),
            ignored_priorities=number("ignored_priorities", least=-INDEX_LIMIT - 1),
            noticed_cuts=number("noticed_cuts", most=2**63 - 1),
            evicted_early=number("evicted_early", most=2**63 - 1),
            generator=None if values["generator"] is None else number("generator", most=2**64 - 1),
            rank=number("rank"),
            metadata=checked_metadata(values["metadata"]),
            doubt=values["doubt"],
        )
        if not isinstance(buffer.doubt, str | None):
            raise ValueError(f"doubt: expected a text or null, got a {type(buffer.doubt).__name__}")
        if (buffer.sizes > buffer.written).any() or buffer.next_since[buffer.sizes == 0].any():
            raise ValueError("an env's counts contradict each other")
        return buffer

    @cached_property
    def records(self) -> RecordFormat:
        assert self.layout is not None
        return RecordFormat(self.layout, self.kind != "ItemBuffer")

    @property
    def arguments(self) -> dict[str, Any]:
        """The arguments of the buffer's constructor that all runtimes take."""
        config = self.config
        arguments = {name: getattr(config, name) for name in ("capacity", "num_envs", "min_size", "sampler")}
        if self.kind == "ReplayBuffer":
            arguments.update(frame_stack=thaw(config.frame_stack), stack_axis=thaw(config.stack_axis))
        return arguments

    @property
    def size(self) -> int:
        return int(self.sizes.sum())

    @property
    def prioritized(self) -> bool:
        return isinstance(self.config.sampler, KEEPS_PRIORITIES)


@dataclass(frozen=True)
class Manifest:
    buffer: Description
    index: ArrayFile
    steps: tuple[ArrayFile, ...]
    priorities: tuple[ArrayFile, ...]
    version: int = VERSION

    @property
    def files(self) -> tuple[ArrayFile, ...]:
        return (self.index, *self.steps, *self.priorities)


def in_types_of(example: Tree, kind: str, config: Config, layout: Layout) -> tuple[Config, Tree]:
    """Return a config and an example with the containers and keys of the user's `example`, or else the stand-ins."""
    given = layout if example is None else infer_layout(kind, Config(1), example)
    keys = structure.check_example(layout, given)
    frame_stack, stack_axis = thaw(config.frame_stack, keys), thaw(config.stack_axis, keys)
    config = dataclasses.replace(config, frame_stack=frame_stack, stack_axis=stack_axis)
    return config, structure.example_of(given, layout.fields)


def checksum(document: dict[str, Any]) -> str:
    rest = {key: value for key, value in document.items() if key != "checksum"}
    return xxhash.xxh3_128_hexdigest(json.dumps(rest, sort_keys=True, separators=(",", ":")).encode())


def encode_options(config: Config) -> dict[str, Any]:
    sampler = next(name for name, cls in _SAMPLERS.items() if isinstance(config.sampler, cls))
    settings = {field.name: getattr(config.sampler, field.name) for field in fields(_SAMPLERS[sampler])}
    if settings["period"] == 1:
        del settings["period"]
    options = {
        "capacity": config.capacity,
        "num_envs": config.num_envs,
        "min_size": config.min_size,
        "sampler": {"type": sampler, **settings},
        "frame_stack": structure.encode_option(config.frame_stack),
        "stack_axis": structure.encode_option(config.stack_axis),
        "episode_length": config.episode_length,
    }
    if config.compress:
        options["compress"] = config.compress is True or list(config.compress)
    return options


def decode_options(node: Any) -> Config:
    options = dict(node)
    sampler = dict(options["sampler"])
    options["sampler"] = _SAMPLERS[sampler.pop("type")](**sampler)
    for name in ("frame_stack", "stack_axis"):
        options[name] = structure.decode_option(options[name])
    return Config(**options)


def _encode_file(file: ArrayFile) -> dict[str, Any]:
    return {key: value for key, value in file._asdict().items() if value is not None}


def encode(manifest: Manifest) -> bytes:
    """Return the manifest's text. Refuse a buffer that could not be loaded from it."""
    buffer = manifest.buffer
    document = {
        "format": FORMAT,
        "version": VERSION,
        "kind": buffer.kind,
        "options": encode_options(buffer.config),
        "layout": buffer.layout and structure.encode_tree(structure.example_of(buffer.layout)),
        **buffer.to_values(),
        "generator": None if buffer.generator is None else f"{buffer.generator:016x}",
        "index": _encode_file(manifest.index),
        "steps": [_encode_file(file) for file in manifest.steps],
        "priorities": [_encode_file(file) for file in manifest.priorities],
    }
    _decode(document)
    document["checksum"] = checksum(document)
    lines = (f" {json.dumps(key)}: {json.dumps(value)}" for key, value in document.items())
    text = ("{\n" + ",\n".join(lines) + "\n}\n").encode()
    if len(text) > _MOST_BYTES:
        raise ValueError(
            f"save: expected a manifest of at most {_MOST_BYTES:,} bytes, the most that load reads, got "
            f"{len(text):,} for {buffer.config.envs:,} envs and {len(json.dumps(buffer.metadata)):,} bytes of "
            "metadata. Divide the envs among several buffers, or keep less in buffer.metadata."
        )
    return text


def read(folder: Path) -> Manifest:
    """Read and check the manifest. No other file is opened."""
    path = folder / MANIFEST
    files.require_folder(folder)
    if not os.path.lexists(path):
        if shards.is_sharded(folder):
            raise CheckpointError(
                f"{folder}: expected one buffer's checkpoint, got a sharded one. Use replaybank.jax.sharding.load, "
                "or give one of sharding.folders(path)."
            )
        raise CheckpointError(
            f"{folder} is not a checkpoint: expected a folder with {MANIFEST}, as a finished save leaves it."
        )
    document = files.read_document(path, FORMAT, VERSION, _MOST_BYTES)
    try:
        is_intact = document.get("checksum") == checksum(document)
    except RecursionError:
        is_intact = False
    if not is_intact:
        raise damaged(path, "its checksum does not match")
    try:
        return _decode(document)
    except (KeyError, ValueError, TypeError, AttributeError, OverflowError, RecursionError) as error:
        raise CheckpointError(
            f"{path} is intact, by its checksum, but cannot be read ({type(error).__name__}: {str(error)[:500]}). "
            "Unless another program wrote it, the fault is replaybank's: keep the checkpoint, and report this."
        ) from error


def _decode(document: dict[str, Any]) -> Manifest:
    version = whole_number("version", document["version"], 1, VERSION)
    for added_in, values in _ADDED_KEYS.items():
        if version < added_in:
            document = document | values
    kind, config = one_of("kind", document["kind"], KINDS), decode_options(document["options"])
    layout = None if document["layout"] is None else _decode_layout(kind, config, document["layout"])
    values = document | {
        "generator": None if document["generator"] is None else int(document["generator"], 16)
    }
    # A step's id holds its count. At most half of that range may be used up, so that writing can go on.
    buffer = Description.from_values(kind, config, layout, values, 1 << env_shift(config.envs) - 1)
    manifest = Manifest(
        buffer,
        _decode_file("index", document["index"]),
        tuple(_decode_file("steps", node, bool(config.compress)) for node in document["steps"]),
        tuple(_decode_file("priorities", node) for node in document["priorities"]),
        version,
    )
    if sum(file.length for file in manifest.priorities) != buffer.size * buffer.prioritized:
        raise ValueError("priorities: expected one for each step of a prioritized buffer")
    return manifest


def _decode_layout(kind: str, config: Config, node: Any) -> Layout:
    example = structure.decode_tree(node)
    layout = infer_layout(kind, config, example)
    if structure.example_of(layout) != example:
        raise ValueError(f"layout: its fields are not those of a {kind}")
    return layout


def _decode_file(kind: str, node: Any, compressed: bool = False) -> ArrayFile:
    file = ArrayFile(node["name"], whole_number("length", node["length"], 0, 1 << 48))
    if file.kind != kind:
        raise ValueError(f"expected a file in this folder named {kind}-CHECKSUM.npy, got {file.name!r}")
    if ("raw_length" in node) != compressed:
        raise ValueError("raw_length: expected it with the steps files of a compressed buffer, and no others")
    if not compressed:
        return file
    most = min(file.length * compression.MOST_RATIO, 1 << 48)
    return file._replace(raw_length=whole_number("raw_length", node["raw_length"], 0, most))
