"""Formats that are not read, but are named in the refusal along with the way in."""

import csv
from pathlib import Path

from replaybank.datasets.errors import listing
from replaybank.datasets.files.columns import Columns
from replaybank.datasets.formats import spellings

_RLDS = (
    "is an RLDS (TensorFlow Datasets) dataset, which is not read. Convert it to LeRobot's format, or load "
    "it with tensorflow_datasets and give its steps as a mapping of arrays, with keys={'obs': 'observation', "
    "'action': 'action', 'reward': 'reward', 'terminated': 'is_terminal', 'first': 'is_first'}."
)
_RLLIB = (
    "is RLlib's offline data, which is not read: its columns may be compressed pickles. Load it with RLlib, "
    "and give the arrays as a mapping, with keys={'obs': 'obs', 'next_obs': 'new_obs', 'action': 'actions', "
    "'reward': 'rewards', 'episode': 'eps_id'}."
)
_HEAD = 1 << 16


def about_folder(folder: Path) -> str | None:
    """The refusal of a folder that holds a known format, or None."""
    if (folder / "meta_data/info.json").exists():
        return (
            "is a LeRobot v1 dataset, which is not read. Convert it to v2 or v3 with LeRobot's own scripts."
        )
    # TensorFlow Datasets keeps each version in a folder of its own.
    for place in (folder, *folder.glob("[0-9]*.[0-9]*.[0-9]*")):
        if (place / "features.json").exists() and (place / "dataset_info.json").exists():
            return _RLDS
    return None


def about_files(paths: list[Path]) -> str | None:
    """The refusal of a folder among whose first files one is in a known format, or None."""
    for child in paths[:20]:
        if child.is_file() and (why := about_file(child)):
            return f"{child.name!r} {why}"
    return None


def about_file(path: Path) -> str | None:
    """The refusal of a file that is in a known format, or None."""
    with path.open("rb") as file:
        head = file.read(_HEAD)
    if ".tfrecord" in path.name:
        return _RLDS
    if head.startswith(b"{") and (b'"SampleBatch"' in head or b'"MultiAgentBatch"' in head):
        return _RLLIB
    if head.startswith(b"PAR1"):
        names = Columns(path, path.name).names
        if {"obs", "new_obs"} <= set(names) and "eps_id" in names:
            return _RLLIB
        return _log("one Parquet file", "pandas.read_parquet", names) + (
            " If it is part of a LeRobot or Minari dataset, give that dataset's folder."
        )
    lines = head.decode("utf-8-sig", "replace").splitlines()[:2]
    if len(lines) == 2 and all(
        line.replace("\t", "").isprintable() and line[:1] not in "{[<" for line in lines
    ):
        for delimiter in ",;\t":
            header, row = (next(csv.reader([line], delimiter=delimiter)) for line in lines)
            if len(header) == len(row) > 1:
                return _log("a CSV file", "pandas.read_csv", header)
    return None


def _log(what: str, loader: str, names: list[str]) -> str:
    return (
        f"is {what}, with the columns {listing(names, 40)}. Load it with {loader}, and give the data frame "
        f"to datasets.read in Python. {spellings.advice(names)}"
    )
