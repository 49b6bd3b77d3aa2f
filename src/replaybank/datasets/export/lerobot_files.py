"""The Parquet files and videos of a LeRobot v3 dataset, written a few steps at a time."""

import json
from contextlib import AbstractContextManager, ExitStack, closing
from pathlib import Path
from typing import Any

import numpy as np

from replaybank.datasets.files import arrays, columns
from replaybank.datasets.files.encoder import Encoder
from replaybank.datasets.formats.lerobot_meta import SUPPLEMENT, SUPPLEMENT_KEY
from replaybank.datasets.lerobot_stats import entry
from replaybank.datasets.summaries import Moments
from replaybank.datasets.trees import ArraySpec

LAYOUT: dict[str, Any] = {
    "chunks_size": 1000,
    "data_files_size_in_mb": 100,
    "video_files_size_in_mb": 200,
    "data_path": "data/chunk-{chunk_index:03d}/file-{file_index:03d}.parquet",
    "video_path": "videos/{video_key}/chunk-{chunk_index:03d}/file-{file_index:03d}.mp4",
}
"""LeRobot's defaults, as `info.json` has them."""

_MOST_SECONDS = 1000
"""LeRobot finds a frame by its time in float32, to within 0.0001 s. That can fail from 1,024 s into a video."""

_MOST_HELD = 1000
"""A row group joins at most this many writes."""

Values = dict[str, np.ndarray]


class _Parquet(AbstractContextManager["_Parquet"]):
    """A Parquet file whose row groups take a few MB."""

    def __init__(self, path: Path, empty: Values, metadata: dict[bytes, str] | None = None) -> None:
        self._arrow, self.nbytes = columns.library(), 0
        self._schema = self._table(empty).schema.with_metadata(metadata or {})
        # Trying a dictionary on floats takes most of the time, and makes the file larger.
        self._writer = self._arrow.parquet.ParquetWriter(path, self._schema, use_dictionary=False)
        self._held: list[Values] = []
        self._flushed = 0

    def _table(self, rows: Values) -> Any:
        def column(name: str, values: np.ndarray) -> Any:
            if values.dtype == object:
                return self._arrow.array(values, self._arrow.list_(self._arrow.string()))
            cells = self._arrow.array(values.ravel())
            is_scalar = values.shape[1:] == (1,) and not name.startswith("stats/")
            for size in () if is_scalar else values.shape[:0:-1]:
                cells = self._arrow.FixedSizeListArray.from_arrays(cells, size)
            return cells

        return self._arrow.table({name: column(name, values) for name, values in rows.items()})

    def add(self, rows: Values) -> None:
        # Copies, since a view would keep alive all the steps that it was cut from.
        self._held.append({name: np.array(rows[name]) for name in self._schema.names})
        self.nbytes += sum(values.nbytes for values in self._held[-1].values())
        if self.nbytes - self._flushed > arrays.CHUNK_BYTES or len(self._held) >= _MOST_HELD:
            self._flush()

    def _flush(self) -> None:
        held, self._held, self._flushed = self._held, [], self.nbytes
        if held:
            joined = {name: np.concatenate([rows[name] for rows in held]) for name in held[0]}
            self._writer.write_table(self._table(joined))

    def __exit__(self, *_: object) -> None:
        with self._writer:
            self._flush()


class FolderWriter(ExitStack):
    """Takes the rows of one episode after another. Leaving its context finishes the files.

    All cameras and the data begin a new file together, after the episode with which one of them became too large, or
    before one with which a video would be too long.
    """

    def __init__(
        self, folder: Path, fields: dict[str, ArraySpec], videos: list[str], roles: dict[str, Any], fps: float
    ) -> None:
        """`fields` has all features by name. Those in `videos` have their channels last."""
        super().__init__()
        self._folder, self._fields, self.videos, self.fps = folder, fields, videos, fps
        tabled = {name: field for name, field in fields.items() if name not in videos}
        self._empty = {name: np.zeros((0, *field.shape), field.dtype) for name, field in tabled.items()}
        said = json.dumps({"roles": roles, "shapes": {name: field.shape for name, field in fields.items()}})
        empty = {name: self._empty[name] for name in ("episode_index", *roles["obs"]) if name not in videos}
        empty["length"] = empty["episode_index"]
        self._finals = self.enter_context(_Parquet(self._made(SUPPLEMENT), empty, {SUPPLEMENT_KEY: said}))
        self._episodes: _Parquet | None = None
        self._open = self.enter_context(ExitStack())
        self._place = {"chunk_index": 0, "file_index": -1}
        self._is_full = True
        self._encoders: dict[str, Encoder] = {}

    def _made(self, name: str) -> Path:
        (self._folder / name).parent.mkdir(parents=True, exist_ok=True)
        return self._folder / name

    def begin(self, number: int, start: int, length: int) -> None:
        """Begin an episode, whose rows are `start:start + length` of the dataset's."""
        self._episode = number, start, length
        self._moments: dict[str, Moments] = {}
        self._tasks: dict[int, None] = {}
        frames = max((encoder.frames + length for encoder in self._encoders.values()), default=0)
        if not self._is_full and frames <= _MOST_SECONDS * self.fps:
            return
        carry, file = divmod(self._place["file_index"] + 1, LAYOUT["chunks_size"])
        self._place = place = {"chunk_index": self._place["chunk_index"] + carry, "file_index": file}
        self._open.close()
        data = _Parquet(self._made(LAYOUT["data_path"].format(**place)), self._empty)
        self._data, self._is_full = self._open.enter_context(data), False
        for name in self.videos:
            path = self._made(LAYOUT["video_path"].format(video_key=name, **place))
            encoder = Encoder(path, self._fields[name].shape[0], self._fields[name].shape[1], self.fps)
            self._encoders[name] = self._open.enter_context(closing(encoder))

    def add(self, rows: Values) -> None:
        """Append some rows of the present episode."""
        self._data.add(rows)
        self._tasks |= dict.fromkeys(rows["task_index"].tolist())
        for name, values in rows.items():
            if name in self._encoders:
                self._encoders[name].add(values)
                values = values[:, ::8, ::8].reshape(-1, 3)
            elif values.ndim > 2:  # LeRobot's tools cannot join the statistics of matrices.
                continue
            if name not in self._moments:
                self._moments[name] = Moments(values.shape[1:])
            self._moments[name].add(values)

    def end(self, tasks: list[str], final: Values | None) -> None:
        """List the present episode, with its final observation if that is known."""
        number, start, length = self._episode
        row: dict[str, Any] = {"episode_index": number, "tasks": None, "length": length}
        row |= {f"data/{key}": value for key, value in self._place.items()}
        row |= {"dataset_from_index": start, "dataset_to_index": start + length}
        for name, encoder in self._encoders.items():
            span = {"from_timestamp": encoder.frames - length, "to_timestamp": encoder.frames}
            row |= {f"videos/{name}/{key}": value for key, value in self._place.items()}
            row |= {f"videos/{name}/{key}": frames / self.fps for key, frames in span.items()}
            if final is not None:
                encoder.add(final[name])
            megabytes = encoder.path.stat().st_size / 2**20 if encoder.path.exists() else 0
            self._is_full |= megabytes > LAYOUT["video_files_size_in_mb"]
        self._is_full |= self._data.nbytes / 2**20 > LAYOUT["data_files_size_in_mb"]
        # LeRobot's tools that split a dataset or delete episodes compute its new statistics from these.
        for name, moments in self._moments.items():
            stats = entry(moments.stats(), self._fields[name], name in self.videos, ())
            stats["count"] = np.array([length])
            row |= {f"stats/{name}/{key}": value for key, value in stats.items()}
        row |= {"meta/episodes/chunk_index": 0, "meta/episodes/file_index": 0}
        listed = {key: np.array([value]) for key, value in row.items()}
        listed["tasks"][0] = [tasks[index] for index in self._tasks]
        if self._episodes is None:
            table = _Parquet(self._made("meta/episodes/chunk-000/file-000.parquet"), listed)
            self._episodes = self.enter_context(table)
        self._episodes.add(listed)
        if final is not None:
            self._finals.add(final | listed)
