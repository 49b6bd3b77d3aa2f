"""The videos of diffusion_policy's real-robot recordings: `videos/<episode>/<camera>.mp4`."""

import hashlib
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import numpy as np

from replaybank.datasets.errors import DamagedFile
from replaybank.datasets.files import video
from replaybank.datasets.files.arrays import LazyArray, read_scalars
from replaybank.datasets.findings import Finding
from replaybank.datasets.formats.cameras import VideoCamera, nearest
from replaybank.datasets.options import Options, as_ranges

_MOST_REPEATS = 10
"""diffusion_policy's own reader repeats a video's last frame for so many rows."""


class RecordedVideos(VideoCamera):
    """One camera's videos. A video starts with its episode's first row, and runs faster than the rows.

    Attributes:
        repeats: By episode, the rows that lie beyond the end of its video.
    """

    def __init__(
        self, folder: Path, name: str, clock: LazyArray | None, bounds: list[int], options: Options
    ) -> None:
        """`clock` is the array `timestamp`, and episode i has the rows from `bounds[i]` to `bounds[i + 1]`."""
        super().__init__(folder, name, options)
        self.repeats: Counter[int] = Counter()
        self._seconds: dict[int, np.ndarray | str] = {}
        for episode in range(len(bounds) - 1):
            if options.episodes is not None and episode not in options.episodes:
                continue
            try:
                if clock is None or clock.rows < bounds[episode + 1]:
                    raise DamagedFile(
                        f"{self.file(episode)!r} cannot be matched to rows that have no 'timestamp'."
                    )
                self._seconds[episode] = _seconds(clock.part(*bounds[episode : episode + 2]))
            except DamagedFile as error:
                self._seconds[episode] = str(error)
            with suppress(DamagedFile):  # The episode's table reports it.
                self._size(episode)  # This counts its repeats.

    def file(self, episode: int) -> str:
        return f"videos/{episode}/{self._name.removeprefix('camera_')}.mp4"

    def placing(self, episode: int) -> object:
        """A digest of the rows' times."""
        return hashlib.blake2b(np.asarray(self._seconds[episode]).tobytes()).digest()

    def _size(self, episode: int) -> tuple[int, int]:
        if isinstance(why := self._seconds[episode], str):
            raise DamagedFile(why)
        return super()._size(episode)

    def _numbers(self, episode: int, found: video.Video) -> np.ndarray:
        if isinstance(seconds := self._seconds[episode], str):
            raise DamagedFile(seconds)
        if (late := int((seconds > found.times[-1] + found.period / 2).sum())) > _MOST_REPEATS:
            raise DamagedFile(f"{found.name!r} has fewer frames than rows: it ends {late:,} rows early.")
        self.repeats[episode] = late
        return nearest(found.times, seconds)


def _seconds(clock: LazyArray) -> np.ndarray:
    """The time of each of an episode's rows, from its first."""
    seconds = read_scalars(clock, clock.rows).astype(float)
    if not np.isfinite(seconds).all() or (seconds < seconds[:1]).any():
        raise DamagedFile("'timestamp' has values that are not finite, or before the episode's first.")
    return np.asarray(seconds - seconds[:1])


def notes(cameras: list[RecordedVideos]) -> Iterator[Finding]:
    """The finding on videos that end early."""
    repeats = sum((camera.repeats for camera in cameras), Counter[int]())
    if count := repeats.total():
        message = (
            f"Frames that repeat a video's last, as in diffusion_policy's reader, because it ends before "
            f"its episode: {count:,}, in episodes {as_ranges(sorted(repeats))}."
        )
        remedy = "A few do little harm. Otherwise leave those episodes out."
        yield Finding(kind="repeated_frames", count=count, message=message, remedy=remedy)
