"""The table of formats, and handing a source to the first that recognises it."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Protocol

from replaybank.core.arguments import one_of
from replaybank.datasets.errors import MissingDataset, errors_named
from replaybank.datasets.files.opening import check_file, columns_of, members_of
from replaybank.datasets.formats import (
    aloha,
    buffers,
    d3rlpy,
    d4rl,
    flat,
    imitation,
    lerobot,
    libero,
    maniskill,
    minari,
    npz_episodes,
    ogbench,
    robomimic,
    steps,
    zarr_replay,
)
from replaybank.datasets.formats.source import Source
from replaybank.datasets.formats.table import TableSet
from replaybank.datasets.options import Options


class Format(Protocol):
    """What a format's module has."""

    def recognises(self, source: Source, /) -> bool:
        """Whether the source is of this format, going by the names of its files and members."""

    def tables(self, source: Source, /) -> TableSet:
        """The source's tables. With `format=`, this is called whether or not the source was recognised."""


FORMATS: dict[str, Format] = {
    "lerobot": lerobot,
    "minari": minari,
    "zarr": zarr_replay,
    "d3rlpy": d3rlpy,
    "ogbench": ogbench,
    "d4rl": d4rl,
    "npz": npz_episodes,
    "imitation": imitation,
    "libero": libero,
    "robomimic": robomimic,
    "maniskill": maniskill,
    "aloha": aloha,
    "flat": flat,
}
"""A format comes before those whose names it shares: d3rlpy's and OGBench's files have D4RL's too."""

_TAKERS = {
    "channels": ("aloha",),
    "keys": ("lerobot", "zarr", "aloha", "flat"),
    "obs_key": ("npz", "libero", "robomimic", "maniskill"),
    "split": ("libero", "robomimic"),
}
"""The options that only some formats take."""

_NOT_READ = (
    "RLDS, RLlib's offline data, pickles, and CSV or Parquet logs are not read: load them in Python, and give "
    "datasets.read their arrays or a data frame. Convert LeRobot v1 with LeRobot's own scripts. For a "
    "checkpoint, give the buffer that load returns."
)


def recognise(source: Any, options: Options) -> tuple[str, TableSet]:
    """Give a name for `source`, and its tables."""
    if options.format is not None:
        one_of("format", options.format, tuple(FORMATS))
    if isinstance(source, str | bytes | os.PathLike):
        name = os.fsdecode(source)
        with errors_named(name):
            path = Path(name).expanduser().absolute()
            if not name or not path.exists():
                raise MissingDataset(f"{name}: no such file or folder.")
            if not path.is_dir():
                check_file(path)
            return name, _tables(Source(path, name, options))
    if isinstance(source, steps.Episodes):
        with errors_named("episodes"):
            _check_options("list of episodes", options)
            return "episodes", steps.tables(source)
    with errors_named("arrays"):
        columns = source if isinstance(source, Mapping) else columns_of(source)
        if columns is not None:
            return "arrays", _tables(Source(members_of(columns), "arrays", options))
    name, source = (source.path, source.buffer) if isinstance(source, buffers.Loaded) else ("buffer", source)
    if found := buffers.split_source(source):
        with errors_named(name):
            _check_options("buffer", options)
            return name, buffers.tables(*found)
    raise TypeError(
        "source: expected a path, a Dataset, a mapping of arrays, a data frame, a ReplayBuffer, a JAX "
        f"(buffer, state), or a list of those or of episodes, got a {type(source).__name__}."
    )


def _tables(source: Source) -> TableSet:
    with source:
        if not source.format:
            source.format, source.format_of = _format_of(source), _format_of
        _check_options(source.format, source.options)
        table_set = FORMATS[source.format].tables(source)
        table_set.path = str(source.path) if source.path else None
        return table_set


def _format_of(source: Source) -> str:
    for name, format in FORMATS.items():
        if format.recognises(source):
            return name
    assert source.path is not None
    if source.path.is_dir():
        raise ValueError(f"holds no dataset of a known format, only {source.contents()}. {_NOT_READ}")
    raise ValueError(
        f"unknown format: it begins {check_file(source.path)[:16]!r}. If it is part of a LeRobot or Minari "
        f"dataset, give that dataset's folder. If it is an archive, unpack it. {_NOT_READ}"
    )


def _check_options(format: str, options: Options) -> None:
    if options.format not in (None, format):
        raise ValueError(f"cannot be read as {options.format}: it is a {format}.")
    for option, takers in _TAKERS.items():
        if getattr(options, option) is not None and format not in takers:
            raise ValueError(f"{option}= applies to {', '.join(takers)}, not to {format}.")
