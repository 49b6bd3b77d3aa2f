"""DreamerV3's replay folder: each file is a chunk of one worker's stream of rows, not an episode.

A row holds an observation, the reward and flags that came with it, and the action then chosen on it. So
step t is observation t, action t, reward t+1 and observation t+1, and a chunk's last step needs the first
row of the next chunk. A file is named `<time>-<its id>-<its successor's id>-<rows>.npz`.
"""

import re
from typing import NamedTuple

import numpy as np

from replaybank.core.records import Tree
from replaybank.datasets.errors import DamagedFile
from replaybank.datasets.files.arrays import LazyArray, concatenated, read_flags, trimmed
from replaybank.datasets.files.opening import DataFile, Members
from replaybank.datasets.formats.source import Source, other_arrays, require
from replaybank.datasets.formats.table import StoredFlags, Table, TableSet, count_rows
from replaybank.datasets.trees import flatten, following, nest

_NAME = re.compile(r"[^-]+-(\w+)-(\w+)-([0-9]+)\.npz")
_BOOKKEEPING = ("action", "reward", "discount", "reset", "is_first", "is_last", "is_terminal")
_AGENT_OUTPUTS = ("id", "stepid", "consec", "dyn", "enc", "dec", "deter", "stoch")
"""What the agent and its replay add to a row. Releases of 2024 store `dyn/deter` as `deter`."""


class _Chunk(NamedTuple):
    file: DataFile
    id: str
    successor: str | None
    rows: int | None


def is_chunk(members: Members) -> bool:
    """`stepid` marks the current layout, and `id` with `reset` that of 2023."""
    return "is_first" in members and ("stepid" in members or ("id" in members and "reset" in members))


def tables(source: Source) -> TableSet:
    """A table for each chunk, stream after stream."""
    streams, damage = _whole_streams(source.files)
    pairs = [stream[at : at + 2] for stream in streams for at in range(len(stream))]

    def make(part: int, *opened: Members) -> Table:
        own, *after = map(_written_rows, opened, (chunk.rows for chunk in pairs[part]))
        return _table(own, after[0] if after else None, source.options.obs_key)

    parts = {pair[0].file.name: [chunk.file for chunk in pair] for pair in pairs}
    return source.tables_in_files(parts, make, damage=damage)


def _whole_streams(files: list[DataFile]) -> tuple[list[list[_Chunk]], list[str]]:
    """The streams of the chunks that can be read, and a sentence on each gap in them."""
    if len(files) == 1:
        return [[_parsed(files[0])]], []
    chunks, begins_episode, damage = [], {}, []
    for chunk in map(_parsed, files):
        try:
            with chunk.file.open() as members:
                flags = _written_rows(members, chunk.rows)["is_first"]
                begins_episode[chunk.id] = read_flags(flags, count_rows(flags, "flags"))[:1].all()
            chunks.append(chunk)
        except DamagedFile as error:
            damage.append(f"{chunk.file.name!r}: {error}")
    streams = _streams(chunks)
    # A worker's last chunk names a successor that was never saved, so a gap shows only in the chunk after it.
    for first in (stream[0] for stream in streams if not begins_episode[stream[0].id]):
        damage.append(f"The chunk before {first.file.name!r} is lost, which cuts an episode in two.")
    return streams, damage


def _parsed(file: DataFile) -> _Chunk:
    """What a file's name says. A renamed file is a stream of its own."""
    match = _NAME.fullmatch(file.path.name if file.path else "")
    return _Chunk(file, match[1], match[2], int(match[3])) if match else _Chunk(file, file.name, None, None)


def _streams(chunks: list[_Chunk]) -> list[list[_Chunk]]:
    """Follow the successors. Where one is missing a stream ends, and the chunk after the gap starts another."""
    # In 2023 every checkpoint also saved each worker's unfinished chunk, so one id can have several files.
    # The longest holds the rows of all the others.
    newest: dict[str, _Chunk] = {}
    for chunk in chunks:
        if chunk.id not in newest or (chunk.rows or 0) >= (newest[chunk.id].rows or 0):
            newest[chunk.id] = chunk
    successors = {chunk.successor for chunk in newest.values()}
    streams = []
    for start in sorted(newest.values(), key=lambda chunk: chunk.id in successors):
        stream: list[_Chunk] = []
        wanted: str | None = start.id
        while wanted in newest:
            stream.append(newest.pop(wanted))
            wanted = stream[-1].successor
        if stream:
            streams.append(stream)
    return streams


def _written_rows(members: Members, rows: int | None) -> dict[str, Tree]:
    """The members without the uninitialised rows that fill up an unfinished chunk of 2023."""
    require(members, "DreamerV3", "action", "is_first", "is_last")
    if not is_chunk(members):
        raise ValueError(
            "expected a DreamerV3 chunk, as the other files are, but it has no 'stepid' or 'id'."
        )
    total = count_rows(members["action"], "actions")
    marks = ["is_first", "is_last", "is_terminal", "reward"]
    if "stepid" not in members:
        marks += ["id", "reset"]
    for key in (key for key in marks if key in members):
        if not isinstance(members[key], LazyArray) or count_rows(members[key], repr(key)) != total:
            raise ValueError(f"expected {key!r} to be an array of {total} rows, as 'action' is.")
    if rows is None:
        rows = total if "stepid" in members else _count_written_rows(members, total)
    if rows > total:
        raise DamagedFile(f"its name declares {rows} rows, but it holds {total}.")
    return nest(trimmed(other_arrays(members), total, 0, rows))


def _count_written_rows(members: Members, total: int) -> int:
    """For a chunk of 2023 that has lost its name: a written row has an id, and `reset` equal to `is_last`."""
    ids, reset, last = (
        np.ascontiguousarray(members[key].read(0, total)).view(np.uint8).reshape(total, -1).max(1, initial=0)
        for key in ("id", "reset", "is_last")
    )
    unwritten = (reset != last) | (last > 1)
    if total and ids[0]:
        unwritten |= ids == 0
    return int(unwritten.argmax()) if unwritten.any() else total


def _table(members: dict[str, Tree], after: dict[str, Tree] | None, obs_key: str | None) -> Table:
    """The table of a chunk. `after` is its successor, if the folder has that."""
    require(members, "DreamerV3", *([obs_key] if obs_key else []))
    rows = count_rows(members["action"], "actions")
    if after is not None and not _episode_goes_on(members, after, rows):
        after = None

    def with_next_row(key: str) -> Tree:
        if after is None:
            return members[key]
        require(after, "DreamerV3", key)
        own, later = flatten(members[key], key), flatten(after[key], key)
        require(later, "DreamerV3", *own)
        return nest({path: concatenated(array, later[path].part(0, 1)) for path, array in own.items()})[key]

    later = flatten(after)

    def from_next_row(path: str, array: LazyArray) -> LazyArray:
        if array.rows != rows or not rows:
            return array
        # Where no row follows, any value will do: the last row is then no step.
        last = later[path].part(0, 1) if path in later else array.part(rows - 1, rows)
        return concatenated(array.part(1, rows), last)

    def read_stored_flags(rows: int) -> StoredFlags:
        def flags(key: str) -> tuple[np.ndarray, np.ndarray]:
            """A flag of each row, and of the row after it."""
            both = read_flags(with_next_row(key) if key in members else None, rows + (after is not None))
            return both[:rows], following(both)[:rows]

        (is_last, next_is_last), next_is_first = flags("is_last"), flags("is_first")[1]
        same_episode = ~is_last & ~next_is_first
        terminated = flags("is_terminal")[1] & same_episode
        truncated = next_is_last & same_episode & ~terminated
        end = next_is_last | next_is_first
        # An episode of no steps must not lend its one observation to an abandoned episode before it.
        final_only = is_last | (next_is_first & next_is_last)
        return StoredFlags(terminated, truncated, end, final_only, same_episode & ~end, after is not None)

    names = [obs_key] if obs_key else observed(members, *_BOOKKEEPING, *_AGENT_OUTPUTS)
    obs = with_next_row(obs_key) if obs_key else {key: with_next_row(key) for key in names}
    # The agent's outputs belong to the observation that it acted on, and the env's logs to the reward.
    extras = other_arrays(members, *_BOOKKEEPING, *names)
    extras |= {path: from_next_row(path, array) for path, array in extras.items() if _is_log(path)}
    action, reward = members["action"], members.get("reward")
    reward = reward and from_next_row("reward", reward)
    return Table(obs, action, reward, read_stored_flags, extras=extras, may_hold_final=after is not None)


def _episode_goes_on(members: dict[str, Tree], after: dict[str, Tree], rows: int) -> bool:
    """Whether the successor's first row belongs to the episode of this chunk's last row."""
    if not rows or not count_rows(after["action"], "actions"):
        return False
    return not read_flags(members["is_last"], rows)[-1] and not read_flags(after["is_first"].part(0, 1), 1)[0]


def _is_log(path: str) -> bool:
    return path == "log" or path.startswith(("log/", "log_"))


def observed(members: Members, *never: str) -> list[str]:
    """The names of the groups and the arrays of numbers, but for the env's logs and those in `never`."""
    found = {key: members[key] for key in members if key not in never and not _is_log(key)}
    return [
        key for key, each in found.items() if isinstance(each, dict | tuple) or (each.numeric and each.shape)
    ]
