"""What a mixture is on every runtime: its shares, its ids and its records."""

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Generic, Protocol, TypeVar

from replaybank.core.arguments import fraction
from replaybank.core.arrays import Namespace
from replaybank.core.hints import ArrayT, NewArrayT
from replaybank.core.ids import NULL
from replaybank.core.layout import Layout
from replaybank.core.leaves import MASK, Field, array_type, conform, to_numpy
from replaybank.core.options import KEEPS_PRIORITIES, Prioritized, Sampler, set_frozen
from replaybank.core.records import Array, Batch, Chunks, Transitions, Tree, Windows, pytree
from replaybank.core.returns import with_trailing_axes

ID_WIDTH = 3
"""A mixture's id is three int32: the two of the member's own id, and then the member's number."""


@pytree
@dataclass(slots=True, eq=False)
class MixedBatch(Batch[ArrayT]):
    """A `Batch` with `source`, int32 `[batch]`: the number of the buffer that each row came from."""

    source: ArrayT

    if TYPE_CHECKING:

        def map(self, function: Callable[[Any], NewArrayT]) -> "MixedBatch[NewArrayT]": ...


@pytree
@dataclass(slots=True, eq=False)
class MixedTransitions(Transitions[ArrayT]):
    """`Transitions` with `source`, int32 `[batch]`: the number of the buffer that each row came from."""

    source: ArrayT

    if TYPE_CHECKING:

        def map(self, function: Callable[[Any], NewArrayT]) -> "MixedTransitions[NewArrayT]": ...


@pytree
@dataclass(slots=True, eq=False)
class MixedWindows(Windows[ArrayT]):
    """`Windows` with `source`, int32 `[batch]`: the number of the buffer that each window came from."""

    source: ArrayT

    if TYPE_CHECKING:

        def map(self, function: Callable[[Any], NewArrayT]) -> "MixedWindows[NewArrayT]": ...


@pytree
@dataclass(slots=True, eq=False)
class MixedChunks(Chunks[ArrayT]):
    """`Chunks` with `source`, int32 `[batch]`: the number of the buffer that each chunk came from."""

    source: ArrayT

    if TYPE_CHECKING:

        @property
        def present(self) -> dict[str, Tree]:
            """Only with `widen=True`: see `WidenedChunks`."""

        def map(self, function: Callable[[Any], NewArrayT]) -> "MixedChunks[NewArrayT]": ...


@pytree
@dataclass(slots=True, eq=False)
class WidenedChunks(MixedChunks[ArrayT]):
    """`MixedChunks` with `present`, which has the structure of `data` and is False where zeros stand in.

    Its leaves are `[batch]`, or `[batch, width]` for a vector.
    """

    present: dict[str, Tree]

    if TYPE_CHECKING:

        def map(self, function: Callable[[Any], NewArrayT]) -> "WidenedChunks[NewArrayT]": ...


_MIXED = {Batch: MixedBatch, Transitions: MixedTransitions, Windows: MixedWindows, Chunks: MixedChunks}


def mixed_record(xp: Namespace, record: Any, source: Array) -> Any:
    """Give a record of joint leaves its `source`, and put that into its ids too."""
    values = []
    for name in type(record).__match_args__:
        value = getattr(record, name)
        if name in ("ids", "start"):
            member = xp.broadcast_to(with_trailing_axes(source, value), (*value.shape[:-1], 1))
            value = xp.concatenate([value, member], axis=-1)
        values.append(value)
    return _MIXED[type(record)](*values, source)


def own_ids(xp: Namespace, ids: Array, member: int) -> Array:
    """Return a mixture's ids as `member` knows them. Those of the other members become null."""
    return xp.where(ids[..., 2:] == member, ids[..., :2], NULL)


def check_layouts(layouts: Mapping[int, Layout], hint: str = "") -> None:
    """Refuse members, given by their numbers, whose fields differ in name, shape or dtype."""

    def show(field: Field | None) -> str:
        return f"{field.path} as {array_type(field.dtype, field.shape)}" if field else "no more fields"

    ordered = {member: sorted(each.fields, key=lambda field: field.path) for member, each in layouts.items()}
    for one, other in itertools.pairwise(ordered):
        for expected, came in itertools.zip_longest(ordered[one], ordered[other]):
            if expected != came:
                raise ValueError(
                    f"buffers[{other}]: expected the layout of buffers[{one}], with {show(expected)}, got "
                    f"{show(came)}. Give both the same example, or convert a dataset with transform=.{hint}"
                )


class _Buffer(Protocol):
    @property
    def sampler(self) -> Sampler: ...


Member = TypeVar("Member", bound=_Buffer)


class Members(Generic[Member]):
    """A mixture's buffers and shares, checked. `kinds` are the runtime's buffer classes."""

    _buffers: tuple[Member, ...]
    _shares: tuple[float, ...]

    def __init__(self, buffers: Any, shares: Any, kinds: tuple[type, ...], runtime: str) -> None:
        buffers, shares = _listed("buffers", buffers), _listed("shares", shares)
        if not buffers:
            raise ValueError("buffers: expected at least one buffer, got none.")
        for number, buffer in enumerate(buffers):
            if not isinstance(buffer, kinds):
                names = " or ".join(kind.__name__ for kind in kinds)
                came = f"{type(buffer).__module__}.{type(buffer).__name__}"
                like = ", like buffers[0]" if number else ""
                raise TypeError(f"buffers[{number}]: expected {runtime}'s {names}{like}, got a {came}.")
            kinds = tuple(kind for kind in kinds if isinstance(buffer, kind))
        if len(shares) != len(buffers):
            raise ValueError(f"shares: expected {len(buffers)}, one for each buffer, got {len(shares)}.")
        shares = tuple(fraction(f"shares[{number}]", share) for number, share in enumerate(shares))
        if abs(math.fsum(shares) - 1) > 1e-6:
            raise ValueError(f"shares: expected a sum of 1, got {math.fsum(shares):g} from {shares}.")
        set_frozen(self, _buffers=buffers, _shares=shares)

    @property
    def buffers(self) -> tuple[Member, ...]:
        """The members, in the order that `source` counts."""
        return self._buffers

    @property
    def shares(self) -> tuple[float, ...]:
        """Each member's part of a batch."""
        return self._shares

    def __repr__(self) -> str:
        return f"{type(self).__name__}({list(self._buffers)}, shares={list(self._shares)})"

    def _drawn(self) -> list[int]:
        return [member for member, share in enumerate(self._shares) if share > 0]

    def _prioritized(self, what: str, kinds: tuple[type, ...] = KEEPS_PRIORITIES) -> list[int]:
        """Return the numbers of the members whose sampler is one of `kinds`. Refuse `what` if there are none."""
        members = [m for m, buffer in enumerate(self._buffers) if isinstance(buffer.sampler, kinds)]
        if not members:
            names = " or ".join(f"{kind.__name__}()" for kind in kinds)
            raise ValueError(f"{what}: expected a buffer with sampler={names} in the mixture, got none.")
        return members

    def _excludable(self, what: str, routes: Mapping[int, Array], mask: Any, readable: bool) -> list[int]:
        """Return the members that can exclude steps, of those that `routes` maps to their `own_ids`.

        Refuse an id of any other member. In compiled code ids are not `readable`, so such a member is itself refused.
        """
        members = self._prioritized(what)
        for member in (m for m in routes if m not in members):
            if readable:
                named = to_numpy("ids", routes[member])[..., 1] != NULL
                flags = to_numpy("mask", True if mask is None else mask)
                if not (named & conform(MASK, flags, named.shape if flags.ndim else ())).any():
                    continue
            raise ValueError(
                f"{what}: expected sampler=Prioritized() or Weighted() in buffers[{member}], got "
                f"{self._buffers[member].sampler}. Give it Weighted(), which draws evenly until it gets weights."
            )
        return [member for member in routes if member in members]

    def _reader(self, member: int, method: str, options: dict[str, Any]) -> Callable[..., Any]:
        """Return a member's method with the call's options. `beta` goes only to `Prioritized` members."""
        buffer = self._buffers[member]
        if not hasattr(buffer, method):
            came = f"got one of {type(buffer).__name__}s."
            if method.endswith("_sequences"):
                plain = method.removesuffix("_sequences")
                raise TypeError(f"{method}: expected a mixture of ReplayBuffers, {came} Use {plain}.")
            raise TypeError(f"{method}: expected a mixture of buffers that have episodes, {came}")
        if options.get("beta") is not None and member not in self._prioritized("beta", (Prioritized,)):
            options = {**options, "beta": None}
        return functools.partial(getattr(buffer, method), **options)


def _listed(name: str, values: Any) -> tuple[Any, ...]:
    # A dict or a set would give its keys, or no fixed order.
    if not isinstance(values, Iterable) or isinstance(values, Mapping | set | str):
        raise TypeError(f"{name}: expected a list or tuple, got a {type(values).__name__}.")
    return tuple(values)
