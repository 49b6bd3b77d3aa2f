"""Where in which video the frames of each LeRobot episode are."""

import functools
import itertools
import math
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from replaybank.core.caching import cached_property
from replaybank.datasets.errors import DamagedFile
from replaybank.datasets.files import video
from replaybank.datasets.files.arrays import read_scalars
from replaybank.datasets.files.columns import Columns
from replaybank.datasets.files.opening import stamp_of
from replaybank.datasets.formats import lerobot_meta as meta
from replaybank.datasets.formats import lerobot_supplement
from replaybank.datasets.formats.cameras import VideoCamera
from replaybank.datasets.formats.lerobot_episodes import Episode, Episodes
from replaybank.datasets.formats.row_frames import first_frame, frames_of_rows
from replaybank.datasets.options import Options

_DEPTH_MARKS = ("is_depth_map", "video.is_depth_map")


class _Span(NamedTuple):
    """The seconds of a video that an episode of so many rows claims."""

    start: float
    stop: float
    rows: int
    number: int
    file: str


class _Reel:
    """The spans that the table lists in a video.

    Attributes:
        is_counted: The table's clock gives frame n the second `n / fps`, whatever the video says.
        fps: Rows a second.
        rivals: By an episode's number, another span that claims some of its frames.
        next_starts: By an episode's number, the second at which the following span starts.
    """

    def __init__(self, found: video.Video, spans: list[_Span], info: dict[str, Any]) -> None:
        self.fps = fps = meta.as_number(info.get("fps")) or 1 / found.period
        spans = sorted(spans)
        self.next_starts = {span.number: after.start for span, after in itertools.pairwise(spans)}
        self.rivals: dict[int, _Span] = {}
        furthest: _Span | None = None
        for span in spans:
            if furthest and span.start < self._end(furthest):
                self.rivals |= {span.number: furthest, furthest.number: span}
            furthest = max(furthest or span, span, key=self._end)
        # The table's times may be rows divided by `fps`, while a video with a frame for each row keeps the
        # camera's own times. A stall then moves the two apart, and only counting frames is right.
        as_long_as_rows = all(-1.5 < (span.stop - span.start) * fps - span.rows < 0.5 for span in spans)
        frames = round(spans[-1].start * fps) + spans[-1].rows if spans else 0
        self.is_counted = as_long_as_rows and frames == len(found.ticks)

    def _end(self, span: _Span) -> float:
        """The second before which no other span may start. A `to_timestamp` may be one frame late."""
        needed = min(span.stop, span.start + span.rows / self.fps)
        return (needed if span.stop == math.inf else max(needed, span.stop - 1 / self.fps)) - 0.5 / self.fps


class LeRobotVideos(VideoCamera):
    """The videos of one feature. v2 has a file for each episode, and v3 joins episodes end to end."""

    def __init__(
        self,
        folder: Path,
        info: dict[str, Any],
        name: str,
        episodes: Episodes,
        options: Options,
        has_final: Callable[[int, int], bool],
    ) -> None:
        """`has_final(episode, rows)` says whether the frame after an episode's span is its final observation."""
        super().__init__(folder, name, options)
        self._info, self._episodes, self._has_final = info, episodes, has_final
        self._reels: WeakKeyDictionary[video.Video, _Reel] = WeakKeyDictionary()
        self._span_of: dict[int, _Span] = {}

    def file(self, episode: int) -> str:
        """The episode's video, relative to the dataset's folder."""
        return self._span(episode).file

    def placing(self, episode: int) -> object:
        """The episode's span and rows, and the data file that has their timestamps."""
        place = self._episodes.find(episode)
        return *self._span(episode)[:3], self._info.get("fps"), place.start, self._episodes.stamps[place.file]

    def _span(self, number: int) -> _Span:
        if number not in self._span_of:
            listed = self._listed(number, self._episodes.find(number).rows)
            self._span_of[number] = listed or self._inferred(number)
        return self._span_of[number]

    def _numbers(self, episode: int, found: video.Video) -> np.ndarray:
        span = self._span(episode)
        if (reel := self._reels.get(found)) is None:
            reel = self._reels[found] = _Reel(found, self._spans.get(span.file, []), self._info)
        if rival := reel.rivals.get(span.number):
            raise DamagedFile(
                f"Episodes {min(span.number, rival.number)} and {max(span.number, rival.number)} both claim the "
                f"frames of {span.file!r} from {max(span.start, rival.start):.3f} s. Correct 'meta/episodes'."
            )
        fps, rows = reel.fps, span.rows
        times, period = (
            (np.arange(len(found.ticks)) / fps, 1 / fps) if reel.is_counted else (found.times, found.period)
        )
        first, stop = first_frame(times, period, span.start), first_frame(times, period, span.stop)
        limit = first_frame(times, period, reel.next_starts.get(span.number, math.inf))
        # Some writers give the time of the last frame as `to_timestamp`, not the time after it.
        stop += stop - first == rows - 1 and stop < limit
        counts = f"{max(stop - first, 0):,} for the episode's {rows:,}"
        if stop - first < rows:
            raise DamagedFile(f"{span.file!r} has fewer frames than rows: {counts}.")
        clock = functools.partial(self._clock, self._episodes.find(episode), fps)
        if (numbers := frames_of_rows(times[first:stop] - times[first], period, rows, clock, fps)) is None:
            raise DamagedFile(
                f"{span.file!r} has more frames than rows, {counts}, and 'timestamp' does not tell which belong "
                "to them. If the last frames are a discarded take's, cut them off."
            )
        if not self._has_final(episode, rows):
            return first + numbers
        if stop >= limit:
            raise DamagedFile(
                f"{span.file!r} lacks the episode's final frame. If the video was edited on purpose, delete "
                f"{lerobot_supplement.FILE!r}."
            )
        return np.append(first + numbers, stop)

    def _clock(self, episode: Episode, fps: float) -> tuple[np.ndarray, np.ndarray]:
        """An episode's `timestamp` and `frame_index`, or what stands in for a column that it lacks."""
        columns = Columns(self._folder / episode.file, episode.file)
        if stamp_of(self._folder / episode.file)[:2] != self._episodes.stamps[episode.file]:
            raise DamagedFile(
                f"{episode.file!r} has changed since it was first read. Read the dataset again."
            )

        def column(name: str, default: np.ndarray) -> np.ndarray:
            if name not in columns.names or columns.array(name).shape not in (
                (columns.rows,),
                (columns.rows, 1),
            ):
                return default
            return read_scalars(columns.array(name).part(episode.start, episode.stop), episode.rows).astype(
                float
            )

        counted = column("frame_index", np.arange(episode.rows))
        return column("timestamp", counted / fps), counted

    def _video(self, file: str) -> video.Video:
        feature = self._info["features"][self._name]
        settings = [feature, *(feature.get(key) for key in ("info", "video_info"))]
        marks = [each.get(key) for each in settings if isinstance(each, dict) for key in _DEPTH_MARKS]
        if True in marks or (found := super()._video(file)).is_depth:
            raise DamagedFile(f"{self._name!r} is a depth camera, whose values decoding to RGB would spoil.")
        return found

    def _listed(self, number: int, rows: int) -> _Span | None:
        """The episode's span, unless `meta` does not say where in a shared file it is."""
        row = self._episodes.listed.get(number, {})
        file = meta.listed_path(self._info, "video_path", self._name, number, row)
        start, stop = (
            meta.listed_number(row, self._name, what) for what in ("from_timestamp", "to_timestamp")
        )
        if file is None or (start is None and not meta.has_own_files(self._info, "video_path")):
            return None
        return _Span(start or 0.0, math.inf if stop is None else stop, rows, number, file)

    @cached_property
    def _spans(self) -> dict[str, list[_Span]]:
        """For each video that episodes share, the spans that `meta` lists."""
        spans: dict[str, list[_Span]] = defaultdict(list)
        if meta.has_own_files(self._info, "video_path"):
            return spans
        for number, row in self._episodes.listed.items():
            with suppress(DamagedFile):  # That episode is refused when its own frames are asked for.
                stored = self._episodes.stored.get(number)
                rows = meta.as_number(row.get("length")) or (stored[0].rows if stored else 0)
                if span := self._listed(number, int(rows)):
                    spans[span.file].append(span)
        return spans

    def _inferred(self, number: int) -> _Span:
        spans, why = self._end_to_end
        if number not in spans:
            raise DamagedFile(f"'meta/episodes' does not say where its frames are, and {why}")
        return spans[number]

    @cached_property
    def _end_to_end(self) -> tuple[dict[int, _Span], str]:
        """Lay the episodes over the camera's files in order. Give the sure spans, and why no more are sure."""
        size = int(meta.positive(self._info, "chunks_size", 1000)) or 1
        usual = (
            meta.filled(self._info, "video_path", self._name, 0, *divmod(i, size)) for i in itertools.count()
        )
        first = next(usual)
        # Every file of the camera differs from the first only in its numbers.
        files = [
            file
            for file in meta.files_under(self._folder, "/".join("*" for _ in first.split("/")))
            if _without_numbers(file, self._name) == _without_numbers(first, self._name)
        ]
        episodes = list(self._episodes.whole(sorted(self._episodes.stored)))
        spans: list[_Span] = []
        sure, in_order, why = 0, True, "the videos' frames do not add up to the episodes' rows."
        for file, expected in zip(files or [first], itertools.chain([first], usual), strict=False):
            try:
                times, at = np.append(self._video(file).times, math.inf), 0
            except DamagedFile as error:
                why = str(error)
                break
            in_order &= file == expected
            for episode in episodes[len(spans) :]:
                if at + episode.rows >= len(times):
                    break
                spans.append(_Span(times[at], times[at + episode.rows], episode.rows, episode.number, file))
                at += episode.rows
            # Frames to spare may be a discarded take's, anywhere in the file, unless a crash lost their rows.
            is_full = at == len(times) - 1
            if in_order and (is_full or (self._episodes.bad_files and len(spans) == len(episodes))):
                sure = len(spans)
            if not is_full:
                break
        else:
            if len(spans) == len(episodes):
                return {span.number: span for span in spans}, why
        # After an episode or a file that is absent, the frames could be any episode's.
        return {span.number: span for n, span in enumerate(spans[:sure]) if span.number == n}, why


def _without_numbers(file: str, camera: str) -> list[str]:
    return ["".join(letter for letter in part if not letter.isdigit()) for part in file.split(camera)]
