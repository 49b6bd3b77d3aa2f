"""The methods of the host's and PyTorch's `Mixture`."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any, Generic, TypeVar, overload

from replaybank.core.errors import NotEnoughData
from replaybank.core.hindsight import Overflow
from replaybank.core.hints import ArrayLike, ArrayT, Scalar
from replaybank.core.layout import Layout
from replaybank.core.mixture import (
    Members,
    MixedBatch,
    MixedChunks,
    MixedTransitions,
    MixedWindows,
    check_layouts,
)
from replaybank.core.options import Boundaries, Hindsight
from replaybank.core.records import Tree
from replaybank.front.widening import Widening, member_offsets

Member = TypeVar("Member", bound=Any)
Read = Callable[[int, Any], Any]
"""Reads from the member with a given number, for a batch size or for ids."""


class Mixture(Members[Member], Generic[Member, ArrayT]):
    """What the host's and PyTorch's mixtures share. Their members hold their own data, which JAX's do not.

    The overloads of `sample` and `get` tell the record from the arguments: `gamma` gives
    transitions, a `length` windows, and neither a batch of items. The last is for a call with `**options`.
    """

    # A runtime provides these.
    _held: Callable[..., AbstractContextManager[Any]]
    _route: Callable[..., tuple[ArrayT, dict[int, ArrayT]]]
    _sample: Callable[..., Any]
    _get: Callable[..., Any]
    _future_ids: Callable[..., tuple[ArrayT, ArrayT]]
    _checked_priorities: Callable[..., Any]
    _total: Callable[..., ArrayT]
    _layouts: Callable[..., dict[int, Layout]]
    _zeros: Callable[..., ArrayT]

    _widen = False  # Also for a mixture that was pickled before release 0.3.0.

    def __init__(self, buffers: Any, shares: Any, widen: bool, kinds: tuple[type, ...], runtime: str) -> None:
        super().__init__(buffers, shares, kinds, runtime)
        if len(set(map(id, self._buffers))) < len(self._buffers):
            raise ValueError("buffers: expected each buffer once, got one twice. Add its shares up instead.")
        if widen and not hasattr(self._buffers[0], "sample_chunks"):
            raise TypeError(
                "widen: expected buffers that have episodes, and so serve chunks, got ItemBuffers."
            )
        self._widen, self._layouts_checked = bool(widen), 0
        self._opened()

    def __len__(self) -> int:
        """The sum of the members' `len`."""
        return sum(map(len, self._buffers))

    @property
    def num_added(self) -> int:
        """The sum of the members' `num_added`."""
        return sum(buffer.num_added for buffer in self._buffers)

    @property
    def noticed_cuts(self) -> int:
        """The sum of the members' `noticed_cuts`."""
        return sum(buffer.noticed_cuts for buffer in self._buffers)

    def can_sample(self, *args: Any, **options: Any) -> bool:
        """Whether every member with a share above 0 can."""
        return all(self._buffers[member].can_sample(*args, **options) for member in self._drawn())

    @overload
    def sample(
        self,
        batch_size: int,
        *,
        gamma: Scalar,
        n_step: int = 1,
        hindsight: Hindsight | None = None,
        beta: Scalar | None = None,
    ) -> MixedTransitions[ArrayT]: ...
    @overload
    def sample(
        self, batch_size: int, length: int, boundaries: Boundaries = "cross", *, beta: Scalar | None = None
    ) -> MixedWindows[ArrayT]: ...
    @overload
    def sample(self, batch_size: int, *, beta: Scalar | None = None) -> MixedBatch[ArrayT]: ...
    @overload
    def sample(self, batch_size: int, *args: Any, **options: Any) -> Any: ...
    def sample(self, batch_size: int, *args: Any, **options: Any) -> Any:
        """Draw a batch, with rows interleaved so that a slice keeps the shares.

        Raises:
            NotEnoughData: On the host, a member with a share above 0 has nothing to draw. On PyTorch the whole batch
                is then empty: `mask` is False.
        """
        return self._sample(batch_size, partial(self._read_member, "sample", args, options))

    def sample_sequences(self, batch_size: int, *args: Any, **options: Any) -> MixedWindows[ArrayT]:
        """Like `sample`, for windows from `ReplayBuffer`s."""
        return self._sample(batch_size, partial(self._read_member, "sample_sequences", args, options))

    def sample_chunks(self, batch_size: int, *args: Any, **options: Any) -> MixedChunks[ArrayT]:
        """Like `sample`, for chunks from `ReplayBuffer`s or `SequenceBuffer`s.

        `offsets` may be a list with one dict for each member. With `widen=True` the record also has `present`.
        """
        return self._chunks(self._sample, "sample_chunks", batch_size, *args, **options)

    @overload
    def get(
        self,
        ids: ArrayLike,
        *,
        gamma: Scalar,
        n_step: int = 1,
        hindsight: Hindsight | None = None,
        beta: Scalar | None = None,
    ) -> MixedTransitions[ArrayT]: ...
    @overload
    def get(
        self, ids: ArrayLike, length: int, boundaries: Boundaries = "cross", *, beta: Scalar | None = None
    ) -> MixedWindows[ArrayT]: ...
    @overload
    def get(self, ids: ArrayLike, *, beta: Scalar | None = None) -> MixedBatch[ArrayT]: ...
    @overload
    def get(self, ids: ArrayLike, *args: Any, **options: Any) -> Any: ...
    def get(self, ids: ArrayLike, *args: Any, **options: Any) -> Any:
        """Like `sample`, for ids that the mixture gave out. A stale id gives `mask` False."""
        return self._get(ids, partial(self._read_member, "get", args, options))

    def get_sequences(self, ids: ArrayLike, *args: Any, **options: Any) -> MixedWindows[ArrayT]:
        """Like `sample_sequences`, from the given starts."""
        return self._get(ids, partial(self._read_member, "get_sequences", args, options))

    def get_chunks(self, ids: ArrayLike, *args: Any, **options: Any) -> MixedChunks[ArrayT]:
        """Like `sample_chunks`, for the given ids."""
        return self._chunks(self._get, "get_chunks", ids, *args, **options)

    def future_ids(
        self, ids: ArrayLike, *, decay: Scalar | None = None, overflow: Overflow = "redraw"
    ) -> tuple[ArrayT, ArrayT]:
        """For each id, draw a step from itself to its episode's last stored one, as its member does."""
        return self._future_ids(ids, {"decay": decay, "overflow": overflow})

    def update(
        self,
        ids: ArrayLike,
        values: Tree = None,
        *,
        reward: ArrayLike | None = None,
        action: Tree = None,
        terminated: ArrayLike | None = None,
        mask: ArrayLike | None = None,
    ) -> None:
        """Overwrite stored fields, each in the member that its id names."""
        self._require_one_layout("Update the buffers themselves.")
        with self._held(changing=True):
            routes = [(self._buffers[member], own) for member, own in self._route(ids, mask)[1].items()]
            if terminated is not None and self._buffers[0]._kind == "ReplayBuffer":
                mask = self._mask_of_labels(routes, mask)
            # The layouts are equal, so values that the first member takes, all take.
            for buffer, own in routes:
                buffer.update(own, values, reward=reward, action=action, terminated=terminated, mask=mask)

    def update_priorities(
        self, ids: ArrayLike, priorities: ArrayLike, *, mask: ArrayLike | None = None
    ) -> None:
        """Set priorities, each in the member that its id names. Members without priorities are skipped."""
        members = self._prioritized("update_priorities")
        with self._held(changing=True):
            source, routes = self._route(ids, mask)
            priorities = self._checked_priorities(priorities, mask, source)
            for member, own in routes.items():
                if member in members:
                    self._buffers[member].update_priorities(own, priorities, mask=mask)

    def age(self, ids: ArrayLike) -> ArrayT:
        """Count as int32 the steps that each id's env has stored after it. A stale id gives -1."""
        with self._held():
            first, *others = [self._buffers[m].age(own) for m, own in self._route(ids)[1].items()]
        for ages in others:
            first += ages + 1  # A member gives -1 for the ids of the others.
        return first

    def priorities(self, ids: ArrayLike) -> ArrayT:
        """Return the priorities of `ids` as float32: 0 for a stale one, or one of a member that has none."""
        members = self._prioritized("priorities")
        with self._held():
            source, routes = self._route(ids)
            found = [self._buffers[m].priorities(own) for m, own in routes.items() if m in members]
        return self._total(found, source)

    def exclude(self, ids: ArrayLike, *, mask: ArrayLike | None = None) -> None:
        """Bar steps from draws, each in the member that its id names, which needs `Weighted` or `Prioritized`.

        In compiled code every member needs that, since the ids cannot be checked there.
        """
        self._set_excluded("exclude", ids, mask)

    def include(self, ids: ArrayLike, *, mask: ArrayLike | None = None) -> None:
        """Undo `exclude`."""
        self._set_excluded("include", ids, mask)

    def _set_excluded(self, method: str, ids: Any, mask: Any) -> None:
        with self._held(changing=True):
            routes = self._route(ids, mask)[1]
            for member in self._excludable(method, routes, mask, self._can_read_ids()):
                getattr(self._buffers[member], method)(routes[member], mask=mask)

    def _mask_of_labels(self, routes: list[tuple[Member, ArrayT]], mask: Any) -> Any:
        """Refuse an `update(terminated=)` that any member would refuse. Return the mask for the members."""
        for buffer, own in routes:
            buffer._require_last_steps(own, mask)
        return mask

    def _can_read_ids(self) -> bool:
        return True

    def _opened(self) -> list[int]:
        """Return the members that have a layout, which a first write can bring at any time. Check new layouts."""
        layouts = self._layouts()
        if len(layouts) != self._layouts_checked:
            self._check_layouts(layouts)
        return list(layouts)

    def _check_layouts(self, layouts: dict[int, Layout]) -> None:
        if not self._widen:
            has_chunks = hasattr(self._buffers[0], "sample_chunks")
            check_layouts(layouts, " For chunks from different robots, give widen=True." * has_chunks)
        self._layouts_checked = len(layouts)

    def _require_one_layout(self, way_out: str) -> None:
        if self._widen:
            check_layouts(self._layouts(), f" widen=True only serves chunks. {way_out}")

    def _read_member(self, method: str, args: Any, options: dict[str, Any], member: int, rows: Any) -> Any:
        reader = self._reader(member, method, options)
        self._require_one_layout("Use sample_chunks or get_chunks.")
        return reader(rows, *args)

    def _chunks(
        self, join: Callable[..., Any], method: str, rows: Any, /, offsets: Any, **options: Any
    ) -> Any:
        """Give each member its own offsets. `join` is `_sample` or `_get`."""

        def read(member: int, rows: Any, offsets: Any) -> Any:
            return self._reader(member, method, options)(rows, offsets)

        if self._widen:
            if not (layouts := self._layouts()):
                raise NotEnoughData("Nothing has been added to the buffers of this Mixture yet.")
            widening = Widening(offsets, len(self._buffers), layouts, self._zeros)
            return widening.marked(join(rows, partial(widening.read, read)))
        if not isinstance(offsets, list | tuple):
            return join(rows, partial(read, offsets=offsets))
        own, axes = member_offsets(offsets, len(self._buffers))
        for member, paths in enumerate(own):
            if lacking := [path for path in axes if path not in paths]:
                raise ValueError(
                    f"offsets[{member}]: expected the paths of the other dicts, got none for {lacking[0]!r}. "
                    "For zeros in its place, give the Mixture widen=True."
                )
        return join(rows, lambda member, rows: read(member, rows, own[member]))
