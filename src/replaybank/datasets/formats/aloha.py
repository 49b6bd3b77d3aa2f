"""ALOHA and ACT: an HDF5 file for each episode, with `action` and a group `observations`."""

import dataclasses
from typing import Any

import numpy as np

from replaybank.datasets.files import images
from replaybank.datasets.files.arrays import LazyArray
from replaybank.datasets.files.hdf5 import Group
from replaybank.datasets.files.opening import Members
from replaybank.datasets.findings import note
from replaybank.datasets.formats import roles, spellings
from replaybank.datasets.formats.source import Source, require
from replaybank.datasets.formats.table import Table, TableSet, last_row
from replaybank.datasets.options import Options, under
from replaybank.datasets.trees import flatten, nest

_IMAGES = "observations/images"


def recognises(source: Source) -> bool:
    """Whether the file, or a folder's first, has ALOHA's members."""
    root = source.members
    return isinstance(root, Group) and "action" in root and "qpos" in root.names_in("observations")


def tables(source: Source) -> TableSet:
    options = source.options
    table_set = source.tables(lambda members: table(members, options))
    table_set.keeps_last_row = True
    if "base_action" in source.members and "action" not in (options.keys or {}):
        keys = {**(options.keys or {}), "action": ["action", "base_action"]}
        message = "'base_action', which drives the robot's base, is among the extras."
        remedy = f"Read with {roles.as_option(keys)} to make it part of the action."
        table_set.notes.append(note("keys", message, remedy, keys=keys))
    cameras = flatten(source.members.get("observations"), "observations")
    if not options.channels and any(under(path, _IMAGES) and _is_encoded(cameras[path]) for path in cameras):
        message = "The JPEG frames are taken to have red and blue swapped, as ALOHA's recorder writes them."
        remedy = "If an image viewer shows them in true colour, read with channels='rgb'."
        table_set.notes.append(note("channels", message, remedy, channels="rgb"))
    return table_set


def table(members: Members, options: Options) -> Table:
    """Row t holds an observation and the action chosen on it. ALOHA stores no rewards or flags."""
    require(members, "aloha", "action", "observations")
    keys: dict[str, Any] = {"obs": "observations", "action": "action", **(options.keys or {})}
    observed = roles.names_of(keys["obs"])
    columns = {}
    for path, array in flatten({name: members[name] for name in members if name != "compress_len"}).items():
        if not under(path, _IMAGES):
            columns[path] = array
        elif any(under(path, name) for name in observed):
            omitted = any(under(path.replace("observations", "obs", 1), name) for name in options.omit)
            columns[path] = array if omitted else _pixels(array, options.channels)
    others = [path for path, array in columns.items() if array.shape and not under(path, "observations")]
    spellings.check_rewards(others, keys, options.keys or {})
    return roles.table(nest(columns), keys, last_row, lambda name: name.removeprefix("observations/"))


def _is_encoded(array: LazyArray) -> bool:
    """Whether a camera's rows are JPEG files, which may be padded with zeros."""
    is_matrix = array.dtype == np.uint8 and len(array.shape) == 2
    return array.rows > 0 and (is_matrix or (array.dtype.kind in "SO" and len(array.shape) == 1))


def _pixels(array: LazyArray, channels: str | None) -> LazyArray:
    """A camera's frames as RGB, given the order of the colours in the file."""
    if _is_encoded(array):
        array = images.decoded(
            array.name, array.rows, images.frame_spec(array.name, array.read(0, 1)[0]), array.read
        )
        # The recorder hands RGB frames to OpenCV, which takes them for BGR and so swaps red and blue.
        channels = channels or "bgr"
    if channels != "bgr" or array.shape[3:] != (3,):
        return array
    # NumPy copies a plane at a time several times as fast as it reverses an axis of three.
    return dataclasses.replace(
        array, read=lambda start, stop: np.stack([*np.moveaxis(array.read(start, stop), 3, 0)][::-1], axis=3)
    )
