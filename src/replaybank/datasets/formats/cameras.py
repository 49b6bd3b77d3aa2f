"""Cameras whose frames can be read for any rows of any episode, without the episode's other fields."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from replaybank.datasets.errors import DamagedFile
from replaybank.datasets.files import decoder, video
from replaybank.datasets.files.arrays import LazyArray, damaged
from replaybank.datasets.files.opening import stamp_of
from replaybank.datasets.options import Options

_LEAST_VIDEO_BYTES = 256
"""A smaller file is no video. A Git LFS pointer takes about 130 bytes."""


class Camera(ABC):
    """One field's frames. Several threads may use it at once. Episodes go by the source's own numbers."""

    def __init__(self, folder: Path, name: str, options: Options) -> None:
        self._folder, self._name, self._options = folder, name, options
        self._omit = [*options.omit, f"obs/{name.removeprefix('observation.')}"]

    @abstractmethod
    def files(self, episode: int) -> Sequence[str]:
        """The absolute paths of the files that hold an episode's frames."""

    @abstractmethod
    def placing(self, episode: int) -> object:
        """All else that decides which frame a row gets. Its `repr` is the same in every process."""

    @abstractmethod
    def picked(self, episode: int, rows: list[int]) -> Iterator[np.ndarray]:
        """Yield the frames of an episode's rising `rows`, at the `image_size` of the options."""


class VideoCamera(Camera):
    """A camera whose frames are in videos. A format says which file an episode has, and which frame a row."""

    def __init__(self, folder: Path, name: str, options: Options) -> None:
        super().__init__(folder, name, options)
        # Which episodes are whole shows only in the videos' headers.
        self._defers = options.defers_videos and options.missing != "skip"
        self._first_size: decoder.Size | None = None
        self._known: dict[int, tuple[int, decoder.Size, video.Numbers]] = {}

    @abstractmethod
    def file(self, episode: int) -> str:
        """The episode's video, relative to the dataset's folder."""

    @abstractmethod
    def _numbers(self, episode: int, found: video.Video) -> np.ndarray:
        """The number of each row's frame in the episode's video."""

    def files(self, episode: int) -> Sequence[str]:
        return [f"{self._folder}/{self.file(episode)}"]

    def picked(self, episode: int, rows: Sequence[int], pick: Any = decoder.picked) -> Iterator[np.ndarray]:
        """A pass in order gives its player's method as `pick`."""
        found, numbers = self._frames(episode)
        return pick(found, [int(numbers[row]) for row in rows], self._options.image_size or found.size)

    def array(self, episode: int, rows: int, player: decoder.Player) -> LazyArray:
        """An episode's frames, unread, for a pass in order."""
        try:
            own_size = self._size(episode)
        except DamagedFile as error:
            return damaged(self._name, str(error))
        size = self._options.image_size or own_size

        def read(start: int, stop: int) -> np.ndarray:
            pixels = np.empty((stop - start, *size, 3), np.uint8)
            try:
                for row, frame in enumerate(self.picked(episode, range(start, stop), player.picked)):
                    if frame.shape[:2] != size:
                        raise DamagedFile(
                            f"{self.file(episode)!r}: expected frames of {size}, got {frame.shape[:2]}."
                        )
                    pixels[row] = frame
            except DamagedFile as error:
                player.close()
                advice = f"Read with omit={self._omit!r} to do without, or with episodes= to pass over a bad episode."
                raise DamagedFile(f"{error} {advice}") from None
            return pixels

        return LazyArray(self._name, (rows, *size, 3), np.dtype(np.uint8), read)

    def _size(self, episode: int) -> decoder.Size:
        """The size of an episode's frames. A video that is deferred is taken to be like the first."""
        if episode in self._known:
            return self._known[episode][1]
        if self._defers and self._first_size and stamp_of(*self.files(episode)).size >= _LEAST_VIDEO_BYTES:
            return self._first_size
        self._first_size = self._frames(episode)[0].size
        return self._first_size

    def _video(self, file: str) -> video.Video:
        return video.probe(self._folder / file, file)

    def _frames(self, episode: int) -> tuple[video.Video, video.Numbers]:
        found, known = self._video(self.file(episode)), self._known.get(episode)
        if known is None or known[0] != hash(found.stamp):
            numbers = self._numbers(episode, found)
            compact = video.compact(numbers) if len(numbers) else numbers
            known = self._known[episode] = hash(found.stamp), found.size, compact
        return found, known[2]


def nearest(times: np.ndarray, seconds: np.ndarray | float) -> np.ndarray:
    """For each of `seconds`, the number of the frame that is shown nearest to it. `times` rise."""
    return np.asarray(np.searchsorted((times[1:] + times[:-1]) / 2, seconds))
