"""The methods that the host's and PyTorch's replay buffers share.

A method checks its arguments, and gives them to the function of `_calls` that does the work. The host's functions are
in `host/reads.py` and PyTorch's in `device/calls.py`, with the same names and arguments. A runtime's own classes have
the constructors, the writes and `save`, whose arguments differ, and the counts, which only look at its engine.
"""

from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Generic, Self

from replaybank.core.arguments import fraction, whole_number
from replaybank.core.chunks import Offsets, Pad, checked_offsets, checked_pad
from replaybank.core.config import Configured
from replaybank.core.cursors import At, Cursor, checked_overlap, skips_stored
from replaybank.core.episodes import Episodes
from replaybank.core.errors import ends_in_doubt
from replaybank.core.hindsight import Overflow, clips
from replaybank.core.hints import ArrayLike, ArrayT, Scalar
from replaybank.core.options import Boundaries, Hindsight
from replaybank.core.records import Batch, Chunks, Step, Transitions, Tree, Windows
from replaybank.core.starts import ANY_STEP


class Buffer(Configured, Generic[ArrayT]):
    """The methods of all three replay buffers."""

    _kind: ClassVar[str]

    # A runtime provides these. `_read` and `_draw` call a function of `_calls`, and `_draw` gives it random numbers.
    _calls: Any
    _read: Callable[..., Any]
    _draw: Callable[..., Any]
    _can_sample: Callable[..., bool]
    _stored_ids: Callable[..., ArrayT]
    _ids_at: Callable[..., ArrayT]
    _sizes: Callable[..., ArrayT]
    _contents: Callable[..., Tree]
    _update: Callable[..., None]
    _update_priorities: Callable[..., None]
    _set_excluded: Callable[..., None]

    def ids(self, newest: int | None = None) -> ArrayT:
        """Return the ids of `contents()`, or with `newest=k` each env's latest k.

        Those are `[k, env]` (`[k]` without `num_envs`), oldest first. An env with fewer steps starts
        with null ids, which every method ignores.
        """
        return self._stored_ids(None if newest is None else whole_number("newest", newest, 0), None)

    def ids_at(self, age: ArrayLike, env: ArrayLike | None = None) -> ArrayT:
        """Return the id of the step that is `age` steps older than its env's newest, or a null id if there is none.

        Args:
            age: Integers of any shape. 0 is the newest step, and `sizes() - 1` the oldest.
            env: Each age's env, needed with several envs. Either argument may be one number for all.

        Raises:
            ValueError: An env is out of range. Under `jit` or `torch.compile`, or in a tensor on a GPU, it gives a
                null id instead.
        """
        return self._ids_at(age, env)

    def age(self, ids: ArrayLike) -> ArrayT:
        """Undo `ids_at`: count as int32 the steps that each id's env has stored after it. A stale id gives -1."""
        return self._read(self._calls.age, self._ids(ids))

    def sizes(self) -> ArrayT:
        """Count each env's stored steps: int32 `[env]`, a scalar without `num_envs`."""
        return self._sizes()

    def contents(self, fields: Sequence[str] | None = None) -> Tree:
        """Copy everything stored, in the structure that was added: oldest first, env after env.

        With `fields`, a list of paths such as `["reward", "obs/state"]`, read only those, into a dict by path.
        """
        return self._contents(fields)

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
        """Overwrite stored fields. Stale ids are skipped, and of repeated ids the last wins.

        Args:
            ids: From a batch, a window or `ids()`.
            values: In the structure of an item or row, or of `extras` for a `ReplayBuffer`, with the
                leading axes of `ids`. Dict keys left out, and fields given as None, stay as they are.
            reward: For a `ReplayBuffer`: the steps' own rewards, not n-step sums.
            action: For a `ReplayBuffer`: their actions.
            terminated: For a `ReplayBuffer`: relabels episodes' last stored steps, as when a success is judged later.
                One boolean covers the whole call. True also ends a running episode. After False, an episode that had
                ended stays ended, and bootstraps as after a cut. On a device, checking the ids waits for it.
            mask: Where it is False nothing changes, whatever the id. One boolean covers the whole call.

        Raises:
            ValueError: With `terminated`, a step is not its episode's last. Inside `jit`, `torch.compile` or a
                capture, the call changes nothing instead, and `ignored_terminations` counts those steps.
        """
        self._update(ids, values, reward, action, terminated, mask)

    def update_priorities(
        self, ids: ArrayLike, priorities: ArrayLike, *, mask: ArrayLike | None = None
    ) -> None:
        """Set priorities. Stale ids are skipped, and of repeated ids the largest wins.

        Args:
            ids: From a batch, or `Windows.start`.
            priorities: Finite numbers of 0 or more, with the leading axes of `ids`. The host refuses others. PyTorch
                skips them, and `ignored_priorities` counts them. Under `Prioritized` it takes a negative one's size.
            mask: Where it is False nothing changes, whatever the id or priority. One boolean covers the whole call.
        """
        self._config.prioritized("update_priorities")
        self._update_priorities(ids, priorities, mask)

    def priorities(self, ids: ArrayLike) -> ArrayT:
        """Return the priorities of `ids` as float32, 0 for a stale one."""
        self._config.prioritized("priorities")
        return self._read(self._calls.priorities, self._ids(ids))

    def exclude(self, ids: ArrayLike, *, mask: ArrayLike | None = None) -> None:
        """Bar steps from draws and from `ids(margin=...)`, whatever priority they get later. Stale ids are skipped.

        This needs `Weighted` or `Prioritized`. The steps stay stored: `get` reads them, and so do the sums, windows,
        chunks and goals of other steps. Under `Prioritized`, `get` gives them `weight` 0.

        Args:
            ids: Of any shape.
            mask: Where it is False nothing changes, whatever the id. One boolean covers the whole call.
        """
        self._config.prioritized("exclude")
        self._set_excluded(ids, mask, True)

    def include(self, ids: ArrayLike, *, mask: ArrayLike | None = None) -> None:
        """Undo `exclude`. Each step is drawn again, at the priority that it has now."""
        self._config.prioritized("include")
        self._set_excluded(ids, mask, False)

    def _ids(self, ids: Any) -> Any:
        """Return the ids of a read as the engine takes them."""
        return ids

    def _fraction(self, name: str, value: Any) -> Any:
        return fraction(name, value)

    def _beta(self, beta: Any) -> Any:
        if beta is None:
            return None
        self._config.beta(None)  # Refuses a sampler without importance weights.
        return self._fraction("beta", beta)


class ItemBuffer(Buffer[ArrayT]):
    """The reads of independent items."""

    _kind = "ItemBuffer"

    def can_sample(self) -> bool:
        """Whether the buffer holds `min_size` items, and one that can be drawn."""
        return self._can_sample(ANY_STEP)

    def sample(self, batch_size: int, *, beta: Scalar | None = None) -> Batch[ArrayT]:
        """Draw items independently. `beta` overrides that of `Prioritized`.

        Raises:
            NotEnoughData: On the host, there is nothing to draw. PyTorch then gives zeros, with `mask` False.
        """
        return self._draw(self._calls.sample_items, whole_number("batch_size", batch_size), self._beta(beta))

    def sample_ids(self, batch_size: int) -> ArrayT:
        """Draw as `sample` does, and return only the ids. With nothing to draw, those of PyTorch are null."""
        return self._draw(self._calls.sample_ids, whole_number("batch_size", batch_size), ANY_STEP)

    def get(self, ids: ArrayLike, *, beta: Scalar | None = None) -> Batch[ArrayT]:
        """Like `sample`, for the given ids. A stale id gives `mask` False."""
        return self._read(self._calls.get_items, self._ids(ids), self._beta(beta))


class EpisodicBuffer(Buffer[ArrayT]):
    """The reads that `ReplayBuffer` and `SequenceBuffer` share, since both know where episodes begin and end."""

    # A runtime provides these too.
    _new_cursor: Callable[..., Cursor[ArrayT]]
    _checked_cursor: Callable[..., Cursor[ArrayT]]
    _backlog: Callable[..., ArrayT]
    _episodes: Callable[..., Episodes[ArrayT]]
    _episode_ids: Callable[..., ArrayT]

    def can_sample(
        self,
        length: int | None = None,
        boundaries: Boundaries = "cross",
        *,
        margin: tuple[int, int] | None = None,
    ) -> bool:
        """Whether the buffer holds `min_size` steps, and a step, such a window or a step with `margin` can be drawn."""
        return self._can_sample(self._config.starts(length, boundaries, margin))

    def ids(self, newest: int | None = None, *, margin: tuple[int, int] | None = None) -> ArrayT:
        """Return the ids of `contents()`, or with `newest=k` each env's latest k, as `ItemBuffer.ids` does.

        With `margin` (see `sample_chunks`), steps that lack it or are excluded are left out, or with `newest` are null.
        """
        starts = None if margin is None else self._config.margin(margin)
        return self._stored_ids(None if newest is None else whole_number("newest", newest, 0), starts)

    def sample_ids(
        self,
        batch_size: int,
        length: int | None = None,
        boundaries: Boundaries = "cross",
        *,
        margin: tuple[int, int] | None = None,
    ) -> ArrayT:
        """Draw steps, the starts of such windows or steps with `margin`, and return only their ids.

        Raises:
            NotEnoughData: On the host, there is nothing to draw. PyTorch then gives null ids.
        """
        count = whole_number("batch_size", batch_size)
        return self._draw(self._calls.sample_ids, count, self._config.starts(length, boundaries, margin))

    def episodes(self) -> Episodes[ArrayT]:
        """Describe each stored episode, oldest first and env after env.

        It reads every step's flags and reward, but no observation. On a device it waits, and cannot be compiled.
        """
        return self._episodes()

    def episode_ids(self, start: ArrayLike) -> ArrayT:
        """Return the ids of an episode's stored steps in time order. On a device it waits, and cannot be compiled.

        Args:
            start: From `episodes()`, or the id of any other step of the episode. Several ids give their episodes one
                after another, and a stale one gives no step.
        """
        return self._episode_ids(start)

    def sample_chunks(
        self,
        batch_size: int,
        offsets: Offsets,
        *,
        pad: Pad = "edge",
        margin: tuple[int, int] = (0, 0),
        beta: Scalar | None = None,
    ) -> Chunks[ArrayT]:
        """Draw steps independently, and read only the given fields, at the given offsets from each.

        Args:
            batch_size: How many chunks.
            offsets: Such as `{"obs/pixels": [-1, 0], "action": range(16), "reward": 0}`. A key is the path of a
                field or a subtree, and `""` is the whole. A sequence gives a time axis, and one integer none.
            pad: What an offset outside the stored part of the step's episode shows: the nearest real step with
                `"edge"`, zeros with `"zero"`.
            margin: `(before, after)`: draw only steps with that many stored steps of their episode on each side.
            beta: Overrides that of `Prioritized`.

        Raises:
            NotEnoughData: On the host, there is no such step. PyTorch then gives zeros, with `mask` False.
        """
        count, starts = whole_number("batch_size", batch_size), self._config.margin(margin)
        options = checked_offsets(offsets), checked_pad(pad), self._beta(beta)
        return self._draw(self._calls.sample_chunks, count, starts, *options)

    def get_chunks(
        self, ids: ArrayLike, offsets: Offsets, *, pad: Pad = "edge", beta: Scalar | None = None
    ) -> Chunks[ArrayT]:
        """Like `sample_chunks`, for the given ids. A stale id gives `mask` False."""
        options = checked_offsets(offsets), checked_pad(pad), self._beta(beta)
        return self._read(self._calls.get_chunks, self._ids(ids), *options)

    def future_ids(
        self, ids: ArrayLike, *, decay: Scalar | None = None, overflow: Overflow = "redraw"
    ) -> tuple[ArrayT, ArrayT]:
        """For each id, draw a step from itself to its episode's last stored one.

        Args:
            ids: Of any shape. A stale one gives a null id, at distance 0.
            decay: In 0..1: chances are in proportion to `decay ** distance`. By default they are equal.
            overflow: What becomes of a distance past the episode's end. `"redraw"` draws among the others. `"clip"`
                moves it to that end, as OGBench does, and needs `decay`.

        Returns:
            The ids drawn, and as int32 how many steps later each is.
        """
        decay = None if decay is None else self._fraction("decay", decay)
        return self._draw(self._calls.future_ids, self._ids(ids), decay, clips(overflow, decay))

    def cursor(self, at: At = "oldest") -> Cursor[ArrayT]:
        """Return a cursor for `unread`, at each env's oldest stored step. `at="newest"` skips all that is stored."""
        return self._new_cursor(skips_stored(at))

    def unread(
        self, cursor: Cursor, batch_size: int, length: int, *, overlap: int = 0, fill: bool = False
    ) -> tuple[Windows[ArrayT], Cursor[ArrayT]]:
        """Return the oldest full windows that `cursor` has not read, and the cursor after them.

        Envs give one window each in turn, going on from where the last call stopped. Windows may span episodes.

        Args:
            cursor: From `cursor()` or the last call. It is not changed. If it is ahead of the buffer, the host
                refuses it, and PyTorch goes on from each env's next step.
            batch_size: How many windows. Rows left over come last, with `mask` False.
            length: The steps in each.
            overlap: An env's next window begins this many steps before its last one ended. Less than `length`.
            fill: Let the sampler draw the rows left over, with its weights. Unread windows have weight 1.

        Raises:
            NotEnoughData: The layout is not known yet, or on the host with `fill` no window at all can be given.
        """
        count, length = whole_number("batch_size", batch_size), self._config.window(length, "cross")
        overlap, cursor = checked_overlap(overlap, length), self._checked_cursor(cursor)
        return self._draw(self._calls.read_unread, cursor, count, length, overlap, bool(fill))

    def backlog(self, cursor: Cursor) -> ArrayT:
        """Count each env's stored steps from its next window's start on: int32 `[env]`, a scalar without `num_envs`."""
        return self._backlog(cursor)

    def _sample_windows(self, batch_size: int, length: int, boundaries: str, beta: Any) -> Windows:
        count, length = whole_number("batch_size", batch_size), self._config.window(length, boundaries)
        return self._draw(self._calls.sample_windows, count, length, boundaries, self._beta(beta))

    def _get_windows(self, ids: Any, length: int, boundaries: str, beta: Any) -> Windows:
        length = self._config.window(length, boundaries)
        return self._read(self._calls.get_windows, self._ids(ids), length, boundaries, self._beta(beta))


class SequenceBuffer(EpisodicBuffer[ArrayT]):
    """The reads of rows in time order."""

    _kind = "SequenceBuffer"

    def sample(
        self, batch_size: int, length: int, boundaries: Boundaries = "cross", *, beta: Scalar | None = None
    ) -> Windows[ArrayT]:
        """Draw windows independently.

        Args:
            batch_size: How many windows.
            length: The rows in each.
            boundaries: `"cross"` may span episodes. `"within"` never does. `"pad"` starts anywhere, and
                pads after the episode's end or the newest row. `"align_end"` draws as `"cross"`, and moves
                the window to hold as much as it can of the first episode that ends in it. `"episode"` starts
                only at the first steps of finished episodes, and pads as `"pad"` does.
            beta: Overrides that of `Prioritized`.

        Raises:
            NotEnoughData: On the host, there is no such window. PyTorch then gives zeros, with `mask` False.
        """
        return self._sample_windows(batch_size, length, boundaries, beta)

    def get(
        self, ids: ArrayLike, length: int, boundaries: Boundaries = "cross", *, beta: Scalar | None = None
    ) -> Windows[ArrayT]:
        """Like `sample`, from the given starts. One that is stale or not allowed gives `mask` False."""
        return self._get_windows(ids, length, boundaries, beta)


class ReplayBuffer(EpisodicBuffer[ArrayT]):
    """The reads of environment steps."""

    _kind = "ReplayBuffer"

    # A runtime provides these too. `_doubt` says why a critic's read is refused, or is None.
    _doubt: str | None
    _check_goals: Callable[..., None]
    _from_dataset: ClassVar[Callable[..., Any]]

    @classmethod
    def from_dataset(
        cls,
        source: Any,
        capacity: int | None = None,
        transform: Callable[[Step], Step] | None = None,
        **options: Any,
    ) -> Self:
        """Make a buffer that holds a dataset. Unless it is lazy, writing to it afterwards works as usual.

        If the dataset leaves its episodes' ends in doubt, `sample` and `get` are refused, and name the options
        that decide it. Chunks and windows are served.

        On PyTorch, `episode_length="fit"` sizes the room for observations from the data, and is the default if the
        dataset fills the capacity. A number is lowered as far as the data needs, so that no step is dropped.

        A host buffer can be *lazy*: it leaves the cameras' frames in the dataset's files, and decodes those that a
        read asks for. Its reads equal a decoded buffer's, bit for bit. It takes `update` and priorities, but no new
        steps and no spare capacity. A `transform` may pass lazy frames on, rename them or leave them out, but not
        read them. `save` writes the decoded frames, whereas a pickle only names the files. A read of a file that is
        missing, changed or damaged raises `ValueError`, and the buffer stays usable.

        Args:
            source: A path, a `Dataset`, or a mapping of arrays or a data frame.
            capacity: By default the dataset's steps, or with `num_envs` what it takes to keep each episode whole.
                More than the steps is room for an env's own, so the file's other arrays then become `extras`
                only if `extras=` asks for them. An `example` without `extras` also leaves them out.
            transform: Maps each episode's `Step` of NumPy arrays before it is stored.
            **options: For the constructor, for `datasets.read`, or on the host one of those below.

        Other Parameters:
            video (str): `"lazy"` or `"decoded"`. By default, frames are lazy only with `cache`, or if the dataset would
                otherwise be refused for its size. Lazy frames must be in `obs`, and in videos, HDF5, zarr or Parquet's
                images, with no separate array of next observations. A source whose frames are all elsewhere is refused,
                unless you give `"lazy_if_possible"`, which then decodes them.
            threads (int): How many threads decode a batch. By default the cores, which a `DataLoader`'s workers
                divide among them, and at most 16.
            cache (str | os.PathLike): A folder for nothing else, which keeps each lazy frame once it is decoded. Later
                reads, runs and processes then only copy it. The folder may be deleted at any time.
            cache_bytes (int): The cache stops growing at this size, and always before its disk has less than 5% or
                10 GiB free, whichever is smaller. Nothing leaves it, not even the frames of a source that has changed.
        """
        return cls._from_dataset(source, capacity, transform, options)

    def sample(
        self,
        batch_size: int,
        *,
        gamma: Scalar,
        n_step: int = 1,
        hindsight: Hindsight | None = None,
        beta: Scalar | None = None,
    ) -> Transitions[ArrayT]:
        """Draw transitions independently.

        Args:
            batch_size: How many.
            gamma: The discount of one step. On PyTorch, give a tensor to change it in a compiled or captured call.
            n_step: The most steps in a sum. It stops early at an episode's end or the env's newest step.
            hindsight: Relabels goals. Its functions get this runtime's arrays.
            beta: Overrides that of `Prioritized`.

        Raises:
            NotEnoughData: On the host, there is nothing to draw. PyTorch then gives zeros, with `mask` False.
        """
        count = whole_number("batch_size", batch_size)
        options = self._check_read(gamma, n_step, hindsight, beta)
        # On PyTorch, a compiled form would not see a change in what the user's functions look at.
        return self._draw(self._calls.sample_transitions, count, *options, plainly=hindsight is not None)

    def get(
        self,
        ids: ArrayLike,
        *,
        gamma: Scalar,
        n_step: int = 1,
        hindsight: Hindsight | None = None,
        beta: Scalar | None = None,
    ) -> Transitions[ArrayT]:
        """Like `sample`, for the given ids. A stale id gives `mask` False."""
        options = self._check_read(gamma, n_step, hindsight, beta)
        return self._draw(
            self._calls.get_transitions, self._ids(ids), *options, plainly=hindsight is not None
        )

    def sample_sequences(
        self, batch_size: int, length: int, boundaries: Boundaries = "cross", *, beta: Scalar | None = None
    ) -> Windows[ArrayT]:
        """Draw windows whose `data` is a `Step`, as `SequenceBuffer.sample` does."""
        return self._sample_windows(batch_size, length, boundaries, beta)

    def get_sequences(
        self, ids: ArrayLike, length: int, boundaries: Boundaries = "cross", *, beta: Scalar | None = None
    ) -> Windows[ArrayT]:
        """Like `sample_sequences`, from the given starts. One that is stale or not allowed gives `mask` False."""
        return self._get_windows(ids, length, boundaries, beta)

    def _check_read(self, gamma: Any, n_step: int, hindsight: Any, beta: Any) -> tuple[Any, ...]:
        """Check the arguments that say how a transition is read."""
        if self._doubt:
            raise ends_in_doubt(self._doubt)
        n_step = whole_number("n_step", n_step)
        if hindsight is not None:
            self._check_goals(hindsight)
        return self._fraction("gamma", gamma), min(n_step, self._config.slots), hindsight, self._beta(beta)
