"""What `write_lerobot` keeps that LeRobot's format has no place for. LeRobot neither reads nor copies it.

It is one Parquet file, with a row for each episode whose final observation is known: its `episode_index`, its `length`
and that observation. A video has the final frame right after the episode's `to_timestamp`. The file's metadata has the
`roles` of the columns, and the `shapes` of all features, since LeRobot stores a vector of one number as a scalar.
"""

import json
from pathlib import Path
from typing import Any

import numpy as np

from replaybank.datasets.errors import DamagedFile
from replaybank.datasets.files.arrays import LazyArray, in_memory
from replaybank.datasets.files.columns import Columns
from replaybank.datasets.formats import lerobot_meta as meta
from replaybank.datasets.formats.lerobot_episodes import Episode
from replaybank.datasets.options import Options

FILE, KEY = "meta/replaybank.parquet", b"replaybank"


class Supplement:
    """A dataset's supplement. It is empty if there is none, or if the features have been changed since.

    It has no final observations once the dataset has fewer episodes than it lists. LeRobot renumbers those that it
    keeps, and an upload over the earlier version leaves this file in place.

    Attributes:
        roles: The default of `keys=`.
    """

    def __init__(self, folder: Path, info: dict[str, Any]) -> None:
        self.roles: dict[str, Any] = {}
        self._single: set[str] = set()
        self._rows: dict[tuple[int, int], int] = {}
        if not (folder / FILE).exists():
            return
        try:
            self._columns = columns = Columns(folder / FILE, FILE)
            said = json.loads(columns.schema.metadata[KEY])
            if said["shapes"].keys() == info["features"].keys():
                self.roles = dict(Options(keys=said["roles"]).keys or {})
                self._single = {name for name, shape in said["shapes"].items() if shape == [1]}
                episodes = (
                    meta.whole_numbers(columns.array(name), FILE) for name in ("episode_index", "length")
                )
                self._rows = {(int(a), int(b)): row for row, (a, b) in enumerate(zip(*episodes, strict=True))}
                total = meta.as_number(info.get("total_episodes")) or np.inf
                if any(number >= total for number, _ in self._rows):
                    self._rows = {}
        except (ValueError, TypeError, KeyError, AttributeError):
            raise DamagedFile(
                f"{FILE!r} is damaged. Fetch it again, or delete it to do without the final observations."
            ) from None

    def has_final(self, number: int, rows: int) -> bool:
        """Whether the final observation of an episode of so many rows is stored."""
        return (number, rows) in self._rows

    def shaped(self, array: LazyArray) -> LazyArray:
        """A column with the shape that it had before it was written."""
        return array.reshaped((1,)) if array.name in self._single and len(array.shape) == 1 else array

    def with_final(self, episode: Episode, array: LazyArray) -> LazyArray:
        """An episode's rows of an observation's column, and then its final value."""
        row = self._rows[episode.number, episode.rows]
        final = self._columns.array(array.name).read(row, row + 1)
        return in_memory(array.name, np.concatenate([array.read(0, episode.rows), final]))
