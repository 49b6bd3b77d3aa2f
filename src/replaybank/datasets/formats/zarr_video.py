"""The videos of diffusion_policy's real-robot recordings: `videos/<episode>/<camera>.mp4`."""

import itertools
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from replaybank.datasets.errors import DamagedFile
from replaybank.datasets.files import video
from replaybank.datasets.files.arrays import LazyArray, damaged, read_scalars, unreadable
from replaybank.datasets.findings import Finding
from replaybank.datasets.formats.row_frames import nearest
from replaybank.datasets.options import Options, as_ranges

_MOST_REPEATS = 10
"""diffusion_policy's own reader repeats a video's last frame for so many rows."""


def cameras_in(folder: Path) -> list[str]:
    """The names of the cameras that any episode has."""
    return sorted({f"camera_{file.stem}" for file in folder.glob("videos/[0-9]*/[!.]*.mp4")})


class Videos:
    """Which frame belongs to each row. A video starts with its episode's first row, and runs faster."""

    def __init__(
        self, folder: Path, cameras: list[str], clock: LazyArray | None, bounds: list[int], options: Options
    ) -> None:
        """`clock` is the array `timestamp`, and episode i has the rows from `bounds[i]` to `bounds[i + 1]`."""
        self._frames: dict[tuple[str, int], tuple[video.Video, np.ndarray] | str] = {}
        self._repeats: Counter[int] = Counter()
        wanted = [name for name in cameras if f"obs/{name}" not in options.omit]
        episodes = [n for n in range(len(bounds) - 1) if options.episodes is None or n in options.episodes]
        for name, episode in itertools.product(wanted, episodes):
            file, (start, stop) = (
                f"videos/{episode}/{name.removeprefix('camera_')}.mp4",
                bounds[episode : episode + 2],
            )
            try:
                if clock is None or clock.rows < stop:
                    raise DamagedFile(f"{file!r} cannot be matched to rows that have no 'timestamp'.")
                found = video.probe(folder / file, file)
                self._frames[name, episode] = found, self._numbers(found, clock.part(start, stop), episode)
            except DamagedFile as error:
                self._frames[name, episode] = str(error)

    def _numbers(self, found: video.Video, clock: LazyArray, episode: int) -> np.ndarray:
        seconds = read_scalars(clock, clock.rows).astype(float)
        if not np.isfinite(seconds).all() or (seconds < seconds[:1]).any():
            raise DamagedFile("'timestamp' has values that are not finite, or before the episode's first.")
        seconds = seconds - seconds[:1]
        if (late := int((seconds > found.times[-1] + found.period / 2).sum())) > _MOST_REPEATS:
            raise DamagedFile(f"{found.name!r} has fewer frames than rows: it ends {late:,} rows early.")
        self._repeats += Counter({episode: late})
        return nearest(found.times, seconds)

    def array(self, name: str, episode: int, player: video.Player) -> LazyArray:
        """A camera's frames for the rows of an episode."""
        if (frames := self._frames.get((name, episode))) is None:
            return unreadable(name, "it is omitted")
        return damaged(name, frames) if isinstance(frames, str) else player.array(*frames)

    def notes(self) -> Iterator[Finding]:
        """The finding on videos that end early."""
        if count := self._repeats.total():
            message = (
                f"Frames that repeat a video's last, as in diffusion_policy's reader, because it ends before "
                f"its episode: {count:,}, in episodes {as_ranges(sorted(self._repeats))}."
            )
            remedy = "A few do little harm. Otherwise leave those episodes out."
            yield Finding(kind="repeated_frames", count=count, message=message, remedy=remedy)
