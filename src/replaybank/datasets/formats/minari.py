"""Minari: episodes of T steps and T+1 observations, in one HDF5 file or in a folder each."""

import math
import os
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import Any

import numpy as np

from replaybank.core.records import Tree
from replaybank.datasets import labels
from replaybank.datasets.errors import DamagedFile, listing
from replaybank.datasets.files import columns, hdf5, images
from replaybank.datasets.files.arrays import LazyArray, read_flags, text_array, trimmed
from replaybank.datasets.files.json_files import parse_object
from replaybank.datasets.files.opening import DataFile, Members, numbered
from replaybank.datasets.formats.source import Source, other_arrays, require
from replaybank.datasets.formats.table import StoredFlags, Table, TableSet, count_rows, last_row, wrong_total

MAIN_FILE = "main_data.hdf5"
METADATA_FILE = "metadata.json"
_KEYS = ("observations", "actions", "rewards", "terminations", "truncations")
_ABSENT = "is absent, although 'total_episodes' counts it."
_MOST_ABSENT = 1 << 20
_JPEG = b"\xff\xd8\xff"

Space = dict[str, Any]
"""A space as Minari serialises it. Empty if the dataset does not give it."""


def _load_json(path: Path) -> dict[str, Any]:
    return parse_object(path.read_bytes(), repr(path.name)) if path.is_file() else {}


def describes_dataset(folder: Path) -> bool:
    """Whether the folder's `metadata.json` is Minari's: other tools use that name too."""
    path = folder / METADATA_FILE
    if not path.is_file():
        return False
    text = path.read_bytes()
    has_parts = any(any(folder.glob(f"0/part-0.{suffix}")) for suffix in ("arrow", "parquet"))
    return has_parts or (b'"data_format"' in text and b'"total_episodes"' in text)


def _data_folder(path: Path | None) -> Path | None:
    """The dataset's folder `data`, given it, its parent or its `metadata.json`."""
    places = () if path is None else (path.parent,) if path.name == METADATA_FILE else (path, path / "data")
    return next((data for data in places if (data / MAIN_FILE).exists() or describes_dataset(data)), None)


def recognises(source: Source) -> bool:
    """A dataset's folder, or an HDF5 file of its groups. Home-made files call theirs `episode_<i>` too."""
    if _data_folder(source.path):
        return True
    if not isinstance(root := source.members, hdf5.Group):
        return False
    names = numbered(root, "episode_#")
    if source.path is not None and source.path.name == MAIN_FILE:
        return bool(names) or not root
    inner = root.names_in(names[0]) if names else []
    return "terminations" in inner and "observations" in inner


def tables(source: Source) -> TableSet:
    data = _data_folder(source.path)
    if data and (data / MAIN_FILE).exists():
        source.files, data = [DataFile(data / MAIN_FILE)], None
    table_set, lengths = _arrow_tables(data) if data else _hdf5_tables(source)
    if len(lengths) == len(table_set.parts):  # Otherwise the absent episodes explain any wrong total.
        for key, counts in (("total_episodes", [1] * len(lengths)), ("total_steps", lengths)):
            table_set.notes += wrong_total(repr(key), table_set.metadata.get(key), counts)
    table_set.tasks, table_set.fps = labels.from_metadata(table_set.metadata)
    return table_set


def _hdf5_tables(source: Source) -> tuple[TableSet, list[Any]]:
    """The tables, and the steps that each episode in the file declares."""
    path, root = source.only_file().path, source.members
    if not isinstance(root, hdf5.Group) or path is None:
        raise source.mismatch("an HDF5 file")
    if not (names := numbered(root, "episode_#")) and len(root):
        raise source.mismatch("groups named 'episode_<i>'")
    # Up to Minari 0.4.3 the file's root attributes hold the metadata.
    metadata = root.attributes() | _load_json(path.with_name(METADATA_FILE))
    lengths = {name: root.group(name).number_attribute("total_steps") for name in names}
    parts, spaces = _with_absent(names, "episode_", metadata), declared_spaces(metadata)

    def make(part: int, root: hdf5.Group) -> Table:
        if parts[part] not in root:
            raise DamagedFile(_ABSENT)
        return _table(root.group(parts[part]), *spaces).check_length("'total_steps'", lengths[parts[part]])

    return source.tables_in_file(parts, make, metadata=metadata), list(lengths.values())


def _arrow_tables(folder: Path) -> tuple[TableSet, list[Any]]:
    """The same for a `data` folder in the arrow or parquet layout, which has a folder for each episode."""
    metadata, held = _load_json(folder / METADATA_FILE), numbered(os.listdir(folder), "#")
    names, spaces = _with_absent(held, "", metadata), declared_spaces(metadata)
    lengths = []
    for name in held:
        with suppress(DamagedFile):  # The episode's table reports it.
            lengths.append(_load_json(folder / name / METADATA_FILE).get("total_steps"))

    def table_of(part: int) -> Table:
        return _table(_arrow_members(folder / names[part]), *spaces)

    table_set = TableSet("minari", names, lambda: nullcontext(table_of), metadata)
    table_set.files = lambda part, *_: sorted(map(str, (folder / part).glob("part-*")))
    return table_set, lengths


def _arrow_members(episode: Path) -> Members:
    """The members of an episode's folder, as an HDF5 group would have them."""
    if not episode.exists():
        raise DamagedFile(_ABSENT)
    held = [child.name for child in episode.glob("*")]
    if not (parts := numbered(held, r"part-#\.\w+")):
        raise DamagedFile(f"expected 'part-0.arrow' or 'part-0.parquet', found {listing(held)}.")
    members = columns.joined_members([columns.Columns(episode, part) for part in parts])
    members.pop("episode_id", None)
    require(members, "minari", "observations", "actions", "terminations", "truncations")
    rows = count_rows(members["terminations"], "flags")
    if (steps := _load_json(episode / METADATA_FILE).get("total_steps")) is None:
        flagged = rows and any(read_flags(members[key], rows)[-1] for key in _KEYS[3:])
        steps = rows if flagged else max(rows - 1, 0)
    # The last row normally holds only the final observation, with padding in the other arrays. If that
    # observation was not recorded, every row is a step.
    if steps not in (rows - 1, rows):
        raise DamagedFile(f"declares {steps!r} steps, but holds {rows} rows.")
    return members | {key: trimmed(members.get(key), rows, 0, int(steps)) for key in _KEYS[1:]}


def _with_absent(names: list[str], prefix: str, metadata: dict[str, Any]) -> list[str]:
    """The episodes' names, and those of any that the metadata declares and the files lack."""
    declared = metadata.get("total_episodes")
    if not isinstance(declared, int) or declared <= len(names):
        return names
    if not names or declared > _MOST_ABSENT:
        raise ValueError(f"declares {declared} episodes, but holds {len(names)}: it is incomplete.")
    return numbered({*names, *(f"{prefix}{number}" for number in range(declared))}, f"{prefix}#")


def declared_spaces(metadata: dict[str, Any]) -> tuple[Space, Space]:
    """The spaces of observations and of actions."""

    def space(name: str) -> Space:
        found = metadata.get(f"{name}_space") or {}
        # Minari 0.3 could store flattened values, which its spaces no longer describe.
        if metadata.get(f"flatten_{name}"):
            return {}
        return _checked(parse_object(found, f"'{name}_space'") if isinstance(found, str) else found)

    return space("observation"), space("action")


def _checked(space: Any) -> Space:
    """Refuse a space that lacks what gives its values their structure and shape."""
    if not isinstance(space, dict):
        raise ValueError(f"expected a space as a JSON object, got {space!r:.80}.")
    parts = space.get("subspaces") or []
    for part in parts.values() if isinstance(parts, dict) else parts if isinstance(parts, list) else [None]:
        _checked(part)
    key = {"Box": "shape", "MultiDiscrete": "nvec", "MultiBinary": "n"}.get(str(space.get("type")))
    if key and space.get(key) != [] and np.asarray(space.get(key)).dtype.kind not in "iu":
        raise ValueError(
            f"expected whole numbers as a {space['type']} space's {key!r}, got {space.get(key)!r:.80}."
        )
    return space


def _table(members: Members, obs_space: Space, action_space: Space) -> Table:
    require(members, "minari", "observations", "actions", "terminations", "truncations")
    obs, action = _decoded(members["observations"], obs_space), _decoded(members["actions"], action_space)
    steps = count_rows(action, "actions")

    def read_stored_flags(rows: int) -> StoredFlags:
        terminated, truncated = (read_flags(members[key], rows) for key in _KEYS[3:])
        return StoredFlags(terminated, truncated, end=last_row(rows))

    # The first of T+1 infos comes from the reset. A step takes the one that it returned.
    extras = trimmed(other_arrays(members, *_KEYS), steps + 1, 1, steps + 1)
    return Table(obs, action, members.get("rewards"), read_stored_flags, extras=extras, may_hold_final=True)


def _decoded(member: Any, space: Space) -> Tree:
    """Give stored arrays the structure and the shapes of their space."""
    kind = space.get("type")
    if isinstance(member, dict):
        subspaces = space.get("subspaces") or {}
        for prefix in ("_index_", "") if kind != "Dict" else ():
            names = [f"{prefix}{i}" for i in range(len(member))]
            if names and set(names) == set(member):
                spaces = subspaces if subspaces and isinstance(subspaces, list) else [{}] * len(names)
                return tuple(_decoded(member[name], part) for name, part in zip(names, spaces, strict=True))
        subspaces = subspaces if isinstance(subspaces, dict) else {}
        return {key: _decoded(child, subspaces.get(key, {})) for key, child in member.items()}
    array: LazyArray = member
    if array.rows <= 0:
        return array if array.numeric else LazyArray(array.name, array.shape, np.dtype(np.uint8), array.read)
    shape = space_shape(space)
    fits = shape is not None and math.prod(shape) == math.prod(array.shape[1:])
    # `jpeg_encoding` is missing from older data, whose pixels are raw, so the stored form decides.
    maybe_image = shape is None or len(shape) > 1
    if not array.numeric or (maybe_image and array.dtype == np.uint8 and len(array.shape) == 2):
        first = array.read(0, 1)[0]
        head = first[:3] if isinstance(first, bytes | np.ndarray) else b""
        if bytes(head) == _JPEG and not fits:
            return _frames(array, shape)
        if isinstance(first, str | bytes) and kind != "Box":
            return text_array(array.name, array.read(0, array.rows))
    # Values may be stored flat. Those that their space does not describe are read as they are stored.
    return array.reshaped(shape or ()) if fits and array.numeric and shape != array.shape[1:] else array


def space_shape(space: Space) -> tuple[int, ...] | None:
    """The shape of a space's values, or None if they are no single array."""
    match space.get("type"):
        case "Box":
            return tuple(map(int, np.ravel(space["shape"])))
        case "Discrete":
            return ()
        case "MultiDiscrete":
            return np.shape(space["nvec"])
        case "MultiBinary":
            return tuple(map(int, np.ravel(space["n"])))
    return None


def _frames(array: LazyArray, shape: tuple[int, ...] | None) -> LazyArray:
    """An array of JPEG images as pixels."""
    spec = images.frame_spec(array.name, array.read(0, 1)[0], keeps_grey=True)
    size = spec.shape[:2] if spec.shape[2] == 1 else spec.shape
    if shape is not None and shape not in (size, spec.shape):
        raise ValueError(f"{array.name!r}: expected frames of shape {list(shape)}, got {list(size)}.")
    return images.decoded(array.name, array.rows, spec, array.read).reshaped(shape or size)
