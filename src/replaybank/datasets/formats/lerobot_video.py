"""Which frame of which video belongs to each row of a LeRobot dataset."""

import math
from pathlib import Path
from typing import Any

import numpy as np

from replaybank.datasets.files import video
from replaybank.datasets.files.arrays import LazyArray, read_scalars
from replaybank.datasets.formats import lerobot_meta as meta
from replaybank.datasets.formats.lerobot_meta import Episode

_DEPTH_MARKS = ("is_depth_map", "video.is_depth_map")


class Camera:
    """The videos of one feature. v2 has a file for each episode, and v3 joins episodes end to end."""

    def __init__(
        self,
        folder: Path,
        info: dict[str, Any],
        name: str,
        episodes: list[Episode],
        listed: dict[int, dict[str, Any]],
    ) -> None:
        """`episodes` are all that the data files hold, and `listed` is what `meta` says of them."""
        self._folder, self._info, self._name = folder, info, name
        self._episodes, self._listed = episodes, listed
        self._videos: dict[str, video.Video] = {}
        self._inferred: dict[int, tuple[str, float, float]] = {}

    def frames(self, episode: Episode, timestamps: LazyArray | None) -> tuple[video.Video, np.ndarray]:
        """The episode's video, and the second of each row's frame in it."""
        file, start, stop = self._place(episode.number)
        found, rows = self._video(file), episode.stop - episode.start
        duration = found.frames / found.rate
        if not 0 <= start <= min(stop, duration):
            raise ValueError(
                f"{file!r} has fewer frames than rows: it lasts {duration:.3f} s, and episode "
                f"{episode.number} is listed from {start:.3f} s."
            )
        count = round((min(stop, duration) - start) * found.rate)
        # Some writers give the time of the last frame as `to_timestamp`, not the time after it.
        if (
            count == rows - 1
            and round((min(self._next_start(episode, file), duration) - start) * found.rate) >= rows
        ):
            count = rows
        if count < rows:
            raise ValueError(f"{file!r} has fewer frames than rows: {count:,} for the episode's {rows:,}.")
        # `timestamp` is float32, and some writers put a clock there, so frames are counted where that works.
        if count == rows:
            return found, start + np.arange(rows) / found.rate
        if timestamps is None:
            seconds = np.arange(rows) / meta.positive(self._info, "fps")
        else:
            seconds = read_scalars(timestamps, rows).astype(np.float64)
        numbers = np.round(seconds * found.rate)
        if not ((numbers >= 0) & (numbers < count)).all():
            raise ValueError(
                f"{file!r} has {count / found.rate:.3f} s of the episode, whose 'timestamp' runs from "
                f"{seconds.min():.3f} to {seconds.max():.3f}."
            )
        return found, start + numbers / found.rate

    def _next_start(self, episode: Episode, file: str) -> float:
        """The second at which the following episode starts, if it is in the same file."""
        if episode.number + 1 not in self._listed:
            return math.inf
        next_file, start, _ = self._place(episode.number + 1)
        return start if next_file == file else math.inf

    def _video(self, file: str) -> video.Video:
        if file not in self._videos:
            feature = self._info["features"][self._name]
            settings = [feature, *(feature.get(key) for key in ("info", "video_info"))]
            marks = [each.get(key) for each in settings if isinstance(each, dict) for key in _DEPTH_MARKS]
            if True in marks or (found := video.probe(self._folder / file, file)).is_depth:
                raise ValueError(f"{file!r} is a depth camera's, whose values decoding to RGB would spoil.")
            self._videos[file] = found
        return self._videos[file]

    def _place(self, number: int) -> tuple[str, float, float]:
        """The file, and the seconds at which the episode starts and stops in it."""
        row = self._listed.get(number, {})

        def listed(what: str) -> Any:
            value = row.get(f"videos/{self._name}/{what}", row.get(f"videos_{self._name}_{what}"))
            if value is not None and not (isinstance(value, int | float) and 0 <= value < 1e12):
                raise ValueError(f"'meta/episodes' gives {str(value)[:40]} as the {what} of {self._name!r}.")
            return value

        chunk, file, start, stop = map(
            listed, ("chunk_index", "file_index", "from_timestamp", "to_timestamp")
        )
        is_own_file = "episode_index" in meta.template_fields(self._info, "video_path")
        if not is_own_file and (file is None or start is None):
            return self._infer().get(number, ("", 0.0, 0.0))
        if chunk is None:
            chunk = number // meta.positive(self._info, "chunks_size", 1000) if is_own_file else 0
        path = meta.filled(self._info, "video_path", self._name, number, int(chunk), int(file or 0))
        return path, start or 0.0, math.inf if stop is None else stop

    def _infer(self) -> dict[int, tuple[str, float, float]]:
        """With no table to say where episodes are, lay them end to end over the camera's files, if they fit."""
        if self._inferred:
            return self._inferred
        first = meta.filled(self._info, "video_path", self._name, 0, 0, 0)
        # Every file of the camera differs from the first only in its numbers.
        files = [
            file
            for file in meta.files_under(self._folder, "/".join("*" for _ in first.split("/")))
            if _without_numbers(file, self._name) == _without_numbers(first, self._name)
        ]
        places, episodes = {}, iter(self._episodes)
        for file in files or [first]:
            found, at = self._video(file), 0
            while at < found.frames and (episode := next(episodes, None)):
                rows = episode.stop - episode.start
                places[episode.number], at = (file, at / found.rate, (at + rows) / found.rate), at + rows
            if at != found.frames:
                break
        else:
            if len(places) == len(self._episodes):
                self._inferred = places
                return places
        raise ValueError(
            f"'meta/episodes' does not say where each episode is in {first!r} and the files after it, and "
            "their frames do not add up to the episodes' rows."
        )


def _without_numbers(file: str, camera: str) -> list[str]:
    return ["".join(letter for letter in part if not letter.isdigit()) for part in file.split(camera)]
