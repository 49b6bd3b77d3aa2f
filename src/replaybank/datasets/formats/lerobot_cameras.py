"""Where the frames of each LeRobot episode are: in a span of a video, or in a column of images."""

import itertools
import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from replaybank.core.caching import cached_property
from replaybank.datasets.errors import DamagedFile
from replaybank.datasets.files import images, video
from replaybank.datasets.files.arrays import LazyArray, read_scalars
from replaybank.datasets.files.columns import Columns
from replaybank.datasets.files.opening import check_file, stamp_of
from replaybank.datasets.formats import lerobot_meta as meta
from replaybank.datasets.formats.cameras import Camera, VideoCamera, nearest
from replaybank.datasets.formats.lerobot_episodes import Episode, EpisodeIndex
from replaybank.datasets.options import Options
from replaybank.datasets.trees import ArraySpec

_DEPTH_MARKS = ("is_depth_map", "video.is_depth_map")
_ON_TIME = 1e-4
"""LeRobot takes a frame for a row only if their times are within so many seconds."""


class _Span(NamedTuple):
    """The seconds of a video that an episode of so many rows claims."""

    start: float
    stop: float
    rows: int
    number: int
    file: str


class _Timeline:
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
        self, name: str, episodes: EpisodeIndex, options: Options, has_final: Callable[[int, int], bool]
    ) -> None:
        """`has_final(episode, rows)` says whether the frame after an episode's span is its final observation."""
        super().__init__(episodes.folder, name, options)
        self._info, self._episodes, self._has_final = episodes.info, episodes, has_final
        self._template = meta.Template(self._info, "video_path")
        self._timelines: WeakKeyDictionary[video.Video, _Timeline] = WeakKeyDictionary()
        self._span_of: dict[int, _Span] = {}

    def file(self, episode: int) -> str:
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
        if (timeline := self._timelines.get(found)) is None:
            timeline = self._timelines[found] = _Timeline(found, self._spans.get(span.file, []), self._info)
        if rival := timeline.rivals.get(span.number):
            raise DamagedFile(
                f"Episodes {min(span.number, rival.number)} and {max(span.number, rival.number)} both claim the "
                f"frames of {span.file!r} from {max(span.start, rival.start):.3f} s. Correct 'meta/episodes'."
            )
        fps, rows = timeline.fps, span.rows
        times = np.arange(len(found.ticks)) / fps if timeline.is_counted else found.times
        period = 1 / fps if timeline.is_counted else found.period
        seconds = span.start, span.stop, timeline.next_starts.get(span.number, math.inf)
        first, stop, limit = (_first_frame(times, period, second) for second in seconds)
        # Some writers give the time of the last frame as `to_timestamp`, not the time after it.
        stop += stop - first == rows - 1 and stop < limit
        counts = f"{max(stop - first, 0):,} for the episode's {rows:,}"
        if stop - first < rows:
            raise DamagedFile(f"{span.file!r} has fewer frames than rows: {counts}.")
        # With a frame for each row, neither a stall of the camera nor a clock in the timestamps matters.
        numbers: np.ndarray | None = np.arange(rows)
        if stop - first > rows:
            numbers = _by_clock(times[first:stop] - times[first], period, fps, *self._clock(episode, fps))
        if numbers is None:
            raise DamagedFile(
                f"{span.file!r} has more frames than rows, {counts}, and 'timestamp' does not tell which belong "
                "to them. If the last frames are a discarded take's, cut them off."
            )
        if not self._has_final(episode, rows):
            return first + numbers
        if stop >= limit:
            raise DamagedFile(
                f"{span.file!r} lacks the episode's final frame. If the video was edited on purpose, delete "
                f"{meta.SUPPLEMENT!r}."
            )
        return np.append(first + numbers, stop)

    def _clock(self, number: int, fps: float) -> tuple[np.ndarray, np.ndarray]:
        """An episode's `timestamp` and `frame_index`, or what stands in for a column that it lacks."""
        episode = self._episodes.find(number)
        columns = Columns(self._folder, episode.file)
        if stamp_of(self._folder / episode.file)[:2] != self._episodes.stamps[episode.file]:
            raise DamagedFile(
                f"{episode.file!r} has changed since it was first read. Read the dataset again."
            )

        def column(name: str, default: np.ndarray) -> np.ndarray:
            array = columns.array(name) if name in columns.names else None
            if array is None or array.shape not in ((columns.rows,), (columns.rows, 1)):
                return default
            return read_scalars(array.part(episode.start, episode.stop), episode.rows).astype(float)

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
        file = self._template.listed(self._name, number, row)
        start, stop = (meta.listed_number(row, self._name, f"{end}_timestamp") for end in ("from", "to"))
        if file is None or (start is None and not self._template.has_own_files):
            return None
        return _Span(start or 0.0, math.inf if stop is None else stop, rows, number, file)

    @cached_property
    def _spans(self) -> dict[str, list[_Span]]:
        """For each video that episodes share, the spans that `meta` lists."""
        spans: dict[str, list[_Span]] = defaultdict(list)
        if self._template.has_own_files:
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
        size = int(self._template.chunk_size()) or 1
        usual = (self._template.filled(self._name, 0, *divmod(i, size)) for i in itertools.count())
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
    return [re.sub(r"\d", "", part) for part in file.split(camera)]


def _first_frame(times: np.ndarray, period: float, second: float) -> int:
    """The number of the frame with which a span that starts at `second` begins, or `len(times)` past the end."""
    # A frame that is much earlier belongs to the span before, even if a stall makes it the nearest.
    early = int(times.searchsorted(second - period / 2))
    return early + int(nearest(times[early : early + 8], second))


def _by_clock(
    times: np.ndarray, period: float, fps: float, seconds: np.ndarray, counted: np.ndarray
) -> np.ndarray | None:
    """The number of each row's frame, in an episode that has more frames than rows. None if that cannot be told.

    Its frames are shown at `times` from its start, usually `period` apart. Its rows have the timestamps `seconds` and
    the `frame_index` `counted`, which has gaps where rows were removed.
    """
    if not ((seconds > times[0] - period / 2) & (seconds < times[-1] + period / 2)).all():
        return None
    numbers = nearest(times, seconds)
    if period * fps < 0.9 or (numbers == counted).all():
        return numbers
    # The video is no faster than the rows. So either rows were removed, or it has a frame for each row and
    # then those of a discarded take, in which case a clock's readings would pick the wrong frames.
    is_on_time = np.allclose(seconds, times[numbers], rtol=np.finfo(np.float32).eps, atol=_ON_TIME)
    is_trimmed = (np.diff(numbers) == np.diff(counted)).all()
    return numbers if is_on_time and (is_trimmed or numbers[-1] == len(times) - 1) else None


class ImageColumn(Camera):
    """A column of encoded images or of their paths: plain cells, or Hugging Face's `bytes` and `path`."""

    def __init__(self, name: str, episodes: EpisodeIndex, options: Options) -> None:
        super().__init__(episodes.folder, name, options)
        self._episodes = episodes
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
        place = self._episodes.find(episode)
        cells = self._cells(place, range(place.rows)) if self._like(place)[1] else []
        linked = (self._linked(cell) for cell in cells if isinstance(cell, str))
        return [str(path) for path in (self._folder / place.file, *linked)]

    def placing(self, episode: int) -> object:
        return self._episodes.find(episode).start

    def picked(self, episode: int, rows: list[int]) -> Iterator[np.ndarray]:
        place = self._episodes.find(episode)
        contents = [self._content(place, cell) for cell in self._cells(place, rows)]
        array = images.decoded(self._name, len(rows), self._like(place)[0], lambda a, b: contents[a:b])
        array = ((size := self._options.image_size) and images.resized(array, size)) or array
        return (array.read(row, row + 1)[0] for row in range(len(rows)))

    def _like(self, episode: Episode) -> tuple[ArraySpec, bool]:
        """The shape of the first image that was met, and whether it is in a file of its own."""
        if self._first is None:
            (cell,) = self._cells(episode, [0])
            self._first = images.frame_spec(self._name, self._content(episode, cell)), isinstance(cell, str)
        return self._first

    def _cells(self, episode: Episode, rows: Sequence[int]) -> list[Any]:
        columns = Columns(self._folder, episode.file)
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
