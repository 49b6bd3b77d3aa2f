"""Rows, contenders and the interleaved timing of them."""

import contextlib
import gc
import itertools
import math
import random
import statistics
import tempfile
import time
import traceback
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from pathlib import Path
from typing import Any, Literal, TypeAlias

Role: TypeAlias = Literal["ours", "peer", "shown", "floor"]
"""The ratio is the best `"peer"` over `"ours"`. The other two are reported but never counted."""

TURN_SECONDS = 0.01
"""A turn is long enough to warm the caches, and short enough that all contenders meet the same noise."""


@dataclass(frozen=True)
class Contender:
    """One library's way to do a row's work.

    Attributes:
        call: The timed work. It must have finished when it returns.
        check: Given the result of the first call, which is not timed; raises if that is wrong.
        repeats: How many times one call does the row's work, as a compiled loop does.
        before: Runs before every call, off the clock. For slow calls that use up their input.
    """

    name: str
    call: Callable[[], Any]
    role: Role = "peer"
    _: KW_ONLY
    check: Callable[[Any], object] | None = None
    repeats: int = 1
    before: Callable[[], object] | None = None

    def shown(self, name: str | None = None) -> "Contender":
        """The same contender, reported but not counted."""
        return replace(self, name=name or self.name, role="shown")


@dataclass(frozen=True)
class Figure:
    """What a contender cost, in the row's unit, once per round. Less is better.

    A row that measures something other than time builds these in place of contenders.
    """

    name: str
    values: Sequence[float]
    role: Role = "peer"

    @property
    def median(self) -> float:
        return statistics.median(self.values)

    @property
    def spread(self) -> float:
        """Half the distance between the quartiles, as a share of the median."""
        if len(self.values) < 2:
            return 0.0
        low, _, high = statistics.quantiles(self.values, method="inclusive")
        return (high - low) / 2 / self.median


@dataclass(frozen=True)
class Absent:
    """A peer that cannot run on this machine. A row gives this in its place, and the report names it."""

    name: str
    reason: str


@dataclass(frozen=True)
class Run:
    """What a row is given to build its contenders with.

    Attributes:
        quick: Use small sizes. The figures then mean nothing.
        device: Where JAX and PyTorch run, `"cpu"` or `"gpu"`.
        cleanup: Unwound when the row ends, also after a failure.
    """

    quick: bool = False
    device: str = "cpu"
    cleanup: contextlib.ExitStack = field(default_factory=contextlib.ExitStack)

    def size(self, full: int, quick: int = 2**14) -> int:
        """Choose a size for this run."""
        return min(full, quick) if self.quick else full

    def folder(self) -> Path:
        """Make a folder that is removed when the row ends."""
        return Path(self.cleanup.enter_context(tempfile.TemporaryDirectory(prefix="replaybank-bench-")))


@dataclass(frozen=True)
class Row:
    """One comparison.

    Attributes:
        build: Sets up the contenders, exactly one of them `"ours"`. Called only if the row is run.
        speedup: Target: the best peer's median over ours is at least this.
        gpu_speedup: Takes the place of `speedup` under `--device gpu`.
        at_most: Target: our median, in `unit`, is at most this.
        unit: `"s"`, `"B"`, or any other unit of the row's figures.
        seconds: Rounds go on for this long,
        min_rounds: and until there are this many.
        framework: Which one must find the GPU under `--device gpu`.
        gpu_only: Left out of a run on the CPU.
    """

    name: str
    build: Callable[[Run], Sequence[Contender | Figure | Absent]]
    _: KW_ONLY
    group: str = "main"
    speedup: float | None = None
    gpu_speedup: float | None = None
    at_most: float | None = None
    unit: str = "s"
    seconds: float = 3.0
    min_rounds: int = 5
    framework: Literal["jax", "torch"] = "jax"
    gpu_only: bool = False


@dataclass(frozen=True)
class Result:
    """A row's figures, or the traceback of its failure."""

    row: Row
    figures: Sequence[Figure] = ()
    error: str | None = None
    wall_seconds: float = 0.0
    absent: Sequence[Absent] = ()

    def best(self, role: Role) -> Figure | None:
        figures = [figure for figure in self.figures if figure.role == role]
        return min(figures, key=lambda figure: figure.median, default=None)

    @property
    def ratio(self) -> float | None:
        """How many times better we are than the best peer."""
        ours, peer = self.best("ours"), self.best("peer")
        return peer.median / ours.median if ours and peer else None

    @property
    def holds(self) -> bool | None:
        """Whether the targets are met; None if there are none, the row failed, or all its peers are absent."""
        row, ours, ratio = self.row, self.best("ours"), self.ratio
        if ours is None or (row.speedup is None and row.at_most is None):
            return None
        if row.speedup is not None and ratio is None:
            return None
        fast_enough = row.speedup is None or (ratio is not None and ratio >= row.speedup)
        return fast_enough and (row.at_most is None or ours.median <= row.at_most)


def run_row(row: Row, *, quick: bool = False, device: str = "cpu") -> Result:
    """Build, check and time a row, then free all that it built. A failure is returned, not raised."""
    if device == "gpu" and row.gpu_speedup is not None:
        row = replace(row, speedup=row.gpu_speedup)
    start = time.perf_counter()
    figures: Sequence[Figure] = ()
    absent: list[Absent] = []
    error = None
    try:
        with contextlib.ExitStack() as cleanup:
            figures, absent = _measure(row, Run(quick, device, cleanup))
    except Exception:
        figures, error = (), traceback.format_exc()
    gc.collect()
    return Result(row, figures, error, time.perf_counter() - start, absent)


def _measure(row: Row, run: Run) -> tuple[list[Figure], list[Absent]]:
    built = list(row.build(run))
    absent = [entry for entry in built if isinstance(entry, Absent)]
    entries = [entry for entry in built if not isinstance(entry, Absent)]
    roles = [entry.role for entry in entries]
    if roles.count("ours") != 1:
        raise ValueError(f"{row.name}: expected one contender with role 'ours', got {roles}.")
    if row.speedup is not None and "peer" not in roles and not absent:
        raise ValueError(f"{row.name}: a speedup target needs a contender with role 'peer', got {roles}.")
    contenders = [entry for entry in entries if isinstance(entry, Contender)]
    seconds, min_rounds = (0.0, min(2, row.min_rounds)) if run.quick else (row.seconds, row.min_rounds)
    timed = iter(interleave(contenders, seconds, min_rounds))
    return [next(timed) if isinstance(entry, Contender) else entry for entry in entries], absent


def interleave(contenders: Sequence[Contender], seconds: float, min_rounds: int) -> list[Figure]:
    """Give each contender one short turn a round, in a fresh order. Figures are seconds per unit of work."""
    if not contenders:
        return []
    turns = [(contender, _calls_per_turn(contender), list[float]()) for contender in contenders]
    order = random.Random(0)
    deadline = time.perf_counter() + seconds
    rounds = 0
    while rounds < min_rounds or time.perf_counter() < deadline:
        for contender, calls, times in order.sample(turns, len(turns)):
            times.append(_turn(contender, calls) / calls / contender.repeats)
        rounds += 1
    return [Figure(contender.name, times, contender.role) for contender, _, times in turns]


def _calls_per_turn(contender: Contender) -> int:
    """Make the first call, which may compile, check its result, and find how many calls fill a turn."""
    try:
        if contender.before:
            contender.before()
        first = contender.call()
        if contender.check:
            contender.check(first)
    except Exception as error:
        error.add_note(f"In the first call of {contender.name}.")
        raise
    del first
    if contender.before:
        return 1
    calls = 1
    while (elapsed := _turn(contender, calls)) < TURN_SECONDS / 2:
        calls *= 2
    return math.ceil(calls * TURN_SECONDS / elapsed)


def _turn(contender: Contender, calls: int) -> float:
    if contender.before:
        contender.before()
    call = contender.call
    # A collection walks every library's objects, and would be billed to whoever happened to start it.
    gc.disable()
    try:
        start = time.perf_counter()
        for _ in itertools.repeat(None, calls):
            call()
        return time.perf_counter() - start
    finally:
        gc.enable()
