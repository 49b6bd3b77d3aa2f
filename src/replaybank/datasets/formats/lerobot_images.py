"""LeRobot's cameras that are columns of encoded images: plain bytes, or Hugging Face's `bytes` and `path`."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from replaybank.datasets.errors import DamagedFile
from replaybank.datasets.files import images
from replaybank.datasets.files.arrays import LazyArray
from replaybank.datasets.files.columns import Columns
from replaybank.datasets.files.opening import check_file
from replaybank.datasets.formats import lerobot_meta as meta
from replaybank.datasets.formats.lerobot_episodes import Episode, Episodes
from replaybank.datasets.trees import ArraySpec


class ImageColumn:
    """A `Camera` whose cells hold an image each, or the path of one."""

    def __init__(
        self, folder: Path, name: str, episodes: Episodes, size: tuple[int, int] | None, omit: list[str]
    ) -> None:
        """`picked` resizes to `size`. An error advises `omit`, which leaves the camera out."""
        self._folder, self._name, self._episodes, self._size, self._omit = folder, name, episodes, size, omit
        self._first: tuple[ArraySpec, bool] | None = None

    def array(self, episode: Episode, columns: Columns) -> LazyArray:
        """An episode's frames, unread, for a pass in order."""

        def cells(start: int, stop: int) -> list[Any]:
            return _plain(columns.cells(self._name).slice(episode.start + start, stop - start).to_pylist())

        spec, is_linked = self._like(episode)
        # Images in files of their own may not all have been downloaded.
        for cell in cells(0, episode.rows) if is_linked else ():
            if isinstance(cell, str):
                check_file(self._linked(cell), cell)
        return images.decoded(
            self._name, episode.rows, spec, lambda a, b: (self._content(episode, c) for c in cells(a, b))
        )

    def files(self, episode: int) -> Sequence[str]:
        """See `Camera`."""
        place = self._episodes.find(episode)
        cells = self._cells(place, range(place.rows)) if self._like(place)[1] else []
        return [
            str(self._folder / place.file),
            *(str(self._linked(cell)) for cell in cells if isinstance(cell, str)),
        ]

    def placing(self, episode: int) -> object:
        """See `Camera`."""
        return self._episodes.find(episode).start

    def picked(self, episode: int, rows: list[int]) -> Iterator[np.ndarray]:
        """See `Camera`."""
        place = self._episodes.find(episode)
        contents = [self._content(place, cell) for cell in self._cells(place, rows)]
        array = images.decoded(self._name, len(rows), self._like(place)[0], lambda a, b: contents[a:b])
        array = (self._size and images.resized(array, self._size)) or array
        return (array.read(row, row + 1)[0] for row in range(len(rows)))

    def _like(self, episode: Episode) -> tuple[ArraySpec, bool]:
        """The shape of the first image that was met, and whether it is in a file of its own."""
        if self._first is None:
            (cell,) = self._cells(episode, [0])
            self._first = images.frame_spec(self._name, self._content(episode, cell)), isinstance(cell, str)
        return self._first

    def _cells(self, episode: Episode, rows: Sequence[int]) -> list[Any]:
        columns = Columns(self._folder / episode.file, episode.file)
        return _plain(columns.some_cells(self._name, [episode.start + row for row in rows]))

    def _linked(self, cell: str) -> Path:
        return self._folder / meta.inside(cell, f"an image of {self._name!r}")

    def _content(self, episode: Episode, cell: Any) -> bytes:
        if isinstance(cell, str):
            check_file(path := self._linked(cell), cell)
            return path.read_bytes()
        if not isinstance(cell, bytes):
            raise DamagedFile(
                f"{self._name!r} of {episode.file!r} lacks an image. Read with omit={self._omit!r}."
            )
        return cell


def _plain(cells: list[Any]) -> list[Any]:
    return [cell.get("bytes") or cell.get("path") if isinstance(cell, dict) else cell for cell in cells]
