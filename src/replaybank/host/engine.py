"""The engine of a host buffer: a store, a sampler, a generator and a lock.

The public buffers are thin classes over it. Checkpoints, mixtures, the Ray service and the integrations reach a buffer
through `buffer.engine_of` and this interface. Each method holds the lock unless it says otherwise.
"""

import threading
import weakref
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import numpy as np

from replaybank.core.config import Config
from replaybank.core.errors import NotEnoughData, warn
from replaybank.core.ids import NULL, from_words, stored_ids, to_words, written_ids
from replaybank.core.leaves import MASK, PRIORITIES, conform
from replaybank.core.memory import require_memory
from replaybank.core.records import Tree
from replaybank.core.seeds import is_parent
from replaybank.core.starts import ANY_STEP, Starts
from replaybank.core.steps import infer_layout
from replaybank.host.calls import CompiledCalls
from replaybank.host.metadata import Metadata
from replaybank.host.samplers import drawing
from replaybank.host.samplers.generator import Generator
from replaybank.host.samplers.making import generator_state, make_sampler
from replaybank.host.samplers.starts import allows
from replaybank.host.store.checker import Checker, Write
from replaybank.host.store.chosen_envs import ChosenEnvs, checked_envs
from replaybank.host.store.compression.blobs import Codec
from replaybank.host.store.overwrite import overwrite
from replaybank.host.store.row_format import RowFormat
from replaybank.host.store.storage import Memory
from replaybank.host.store.store import Store
from replaybank.host.updates import check_priorities, checked_priorities, new_labels, update_mask

CHUNK_BYTES = 1 << 22
"""A long write is stored in pieces of about this size. Between them, Ctrl-C and other threads get their turn."""

ENGINES: "weakref.WeakSet[Engine]" = weakref.WeakSet()
"""The engines of this process, which `forks` goes through."""

_UNLOCKED = nullcontext()

_TAKES_NO_STEPS = (
    "This buffer takes no new steps, since it leaves its frames in its dataset's files (video='lazy', which is the "
    "default with cache= and for a dataset that does not fit in memory). Put new steps in a second buffer, and draw "
    "from both with a Mixture."
)


class Engine(CompiledCalls):
    """The state of one buffer, and every operation on it.

    Attributes:
        kind: `"ItemBuffer"`, `"SequenceBuffer"` or `"ReplayBuffer"`.
        store: None until the layout is known. So is `sampler`.
        is_copy: The buffer came from another process, which may be this one's parent.
        pickled_by: The id of that process if the buffer came as a pickle, and None if it came by a fork.
        children: How many processes this one has handed the buffer to.
        has_seed: The user seeded the generator, so a process that gets a copy of the buffer repeats its draws.
        doubt: Why a critic's read is refused, or None. See `checkpoint.manifest.Description`.
        save_turn: Held by the thread of a background save.
        check_not_torn: Raises if what was just read may have been changing. That is only possible in a fork of a
            memory-mapped buffer, whose parent shares the files and no lock. It does not take the lock.
    """

    # Without an instance dict, Python looks a method up faster.
    __slots__ = (
        "__weakref__",
        "check_not_torn",
        "children",
        "has_seed",
        "metadata",
        "pickled_by",
        "save_turn",
        "storage",
    )

    def __init__(
        self, kind: str, config: Config, example: Tree = None, seed: Any = None, storage: Memory | None = None
    ) -> None:
        self.storage = storage or Memory()
        self.pickled_by: int | None = None
        self.children, self.has_seed = 0, seed is not None
        self.metadata = Metadata()
        self.save_turn: Any = threading.Lock()
        self.check_not_torn: Callable[[], object] = lambda: None
        try:
            super().__init__(kind, config, seed)
            if config.compress:
                Codec()  # Names a missing extra now, and not at the first write.
            if example is not None:
                self.open(self.new_store(example, 0, ""))
        except BaseException:
            # The traceback keeps this object alive, which would keep the folder from a second try.
            self.storage.release()
            raise
        ENGINES.add(self)

    def new_store(self, tree: Tree, axes: int, hint: str, first_axis: int | None = None) -> Store:
        """Make an empty store for an example, or for a first write with `axes` leading axes."""
        layout = infer_layout(self.kind, self.config, tree, axes, hint, first_axis)
        lazy = {} if self.storage.lazy is None else self.storage.lazy.logs(layout)
        row_format = RowFormat(layout, self.kind != "ItemBuffer", self.config.compress, lazy)
        store = Store(self.config, row_format, self.storage)
        store.logs.update(lazy)
        return store

    def open(self, store: Store) -> None:
        """Fix the layout as that of a `new_store`."""
        sampler = make_sampler(store)
        require_memory(sampler.nbytes + (0 if self.storage.on_disk else store.nbytes))
        self.adopt(store, sampler)

    @property
    def size(self) -> int:
        return 0 if self.store is None else self.store.size

    @property
    def nbytes(self) -> int:
        return 0 if self.store is None else self.store.nbytes + self.sampler.nbytes

    @property
    def heads(self) -> np.ndarray:
        """The id that each env's next step will get."""
        return self.opened().cursors["head"].copy()

    def reseed(self, seed: Any) -> None:
        state = generator_state(seed)
        with self.lock.to_read():
            self.generator.state, self.has_seed = state, seed is not None

    # Writing

    def write(self, tree: Tree, mask: Any, priority: Any, done: Any, env: Any, extending: bool) -> None:
        """Do an `extend`, or an `add` that is the first or has priorities. All is checked before anything is stored."""
        if self.is_lazy:
            raise RuntimeError(_TAKES_NO_STEPS)
        config, given_priority = self.config, priority
        envs = None if env is None else checked_envs(config, env)
        axes = config if envs is None else ChosenEnvs(envs.shape)
        with self.lock if self.store is None else _UNLOCKED:
            store = self.store
            if store is None:
                if extending and isinstance(tree, list) and not tree:
                    return
                first_axis = axes.env_axis[0] if axes.env_axis and not extending else None
                store = self.new_store(tree, extending + len(axes.env_axis), axes.hint(extending), first_axis)
            checker = store.checker if envs is None else store.checker_for(envs.shape)
            leaves = checker.split(tree, done, mask)
            if extending:
                arrays = checker.arrays(leaves, checker.time_length(leaves))
            else:
                arrays = [array[None] for array in checker.arrays(leaves)]
            if priority is not None:
                priority = checked_priorities(config, priority, arrays[-1] if extending else arrays[-1][0])
            if envs is not None and not envs.size:  # A write with `env=[]` is checked, but fixes no layout.
                return
            if self.is_copy:
                self.check_not_parents()
            if self.store is None:
                self.open(store)
            elif store is not self.store:
                # Converting a leaf ran user code, which made the first write itself.
                return self.write(tree, mask, given_priority, done, env, extending)
            if store.save_guard is not None:  # Without the lock, which would keep samplers out meanwhile.
                store.save_guard.wait_to_write(slice(None) if envs is None else envs, len(arrays[-1]))
            with self.lock:
                self.append_arrays(checker, arrays, priority, envs=envs)

    def load_lazy(self, steps: Tree, mask: Any) -> None:
        """Do an `extend` of a dataset's steps that have frame numbers in place of the lazy fields."""
        store = self.opened()
        checker, leaves = store.checker, store.checker.split(steps, None, mask)
        logs: dict[int, Any] = store.logs
        for number in logs.keys() - store.row_format.compressed:
            logs[number].put_handles(leaves)
        with self.lock:
            self.append_arrays(checker, checker.arrays(leaves, checker.time_length(leaves)))

    def append_arrays(
        self,
        checker: Checker,
        arrays: list[np.ndarray],
        priorities: np.ndarray | None = None,
        first_env: int = 0,
        envs: np.ndarray | None = None,
    ) -> None:
        """Store what `checker.arrays` returned, in `envs` or from `first_env` on. The caller holds the lock."""
        store, length = self.opened(), len(arrays[-1])
        rows = max(1, CHUNK_BYTES // (checker.envs * sum(checker.sizes)))
        added, ids = store.num_added, None
        if priorities is not None:
            chosen = slice(first_env, first_env + checker.envs) if envs is None else envs
            ids = written_ids(store.cursors["head"][chosen], arrays[-1].reshape(length, checker.envs))

        def piece_at(start: int) -> Write:
            piece = [array[start : start + rows] for array in arrays]
            write = checker.check_leaves(piece, len(piece[-1]))
            return write if envs is None else write.send_to(envs)

        try:
            self.append_pieces(piece_at, range(0, length, rows), first_env, ids, priorities)
        except BaseException as error:
            stored = store.num_added - added
            error.add_note(f"The first {stored} steps were stored." if stored else "No step was stored.")
            raise

    def cut(self, mask: Any, env: Any = None) -> None:
        envs = None if env is None else checked_envs(self.config, env)
        shape = self.config.env_axis if envs is None else envs.shape
        chosen = np.ones(shape, bool).ravel() if mask is None else conform(MASK, mask, shape).flatten()
        if envs is not None:
            named, chosen = envs.ravel()[chosen], np.zeros(self.config.envs, bool)
            chosen[named] = True
        with self.lock:
            if self.store is not None:
                self.store.cut(chosen)

    def clear(self) -> None:
        self._wait_to_clear()
        with self.lock:
            self._wait_to_clear()  # For a save that began meanwhile.
            self.forget_steps()
            self.doubt = None

    def _wait_to_clear(self) -> None:
        if self.store is not None and self.store.save_guard is not None:
            self.store.save_guard.wait_to_clear()

    def overwrite(self, ids: np.ndarray, values: dict[int, Any], terminated: Any = None) -> None:
        """Check new values for the fields with these numbers, and store them for checked `ids`."""
        store, hint = self.opened(), "Each value needs the leading axes of the ids."
        fields = store.layout.fields
        arrays = {number: conform(fields[number], value, ids.shape, hint) for number, value in values.items()}
        with self.lock:
            changes = store.own_changes
            if terminated is not None:
                arrays |= new_labels(store, ids, terminated)
            if store.save_guard is not None and store.saving[0]:
                store.save_guard.keep(self, ids)
            overwrite(store, ids, arrays, changes)

    def update(self, words: Any, values: Tree, reward: Any, action: Tree, terminated: Any, mask: Any) -> None:
        with self.lock:
            ids = self.checked_ids(words, mask)
            leaves = self.opened().layout.split_update(values, reward, action, terminated)
            self.overwrite(ids, leaves, terminated)

    def update_priorities(self, words: Any, priorities: Any, mask: Any) -> None:
        with self.lock:
            self.opened().outdate_copies()
            ids = from_words(words)
            values = conform(PRIORITIES, priorities, ids.shape, "Give one for each id.")
            if mask is not None:
                chosen = update_mask(mask, ids.shape)
                ids, values = np.where(chosen, ids, NULL), np.where(chosen, values, np.float32(0))
            if not self.sampler.assign(np.asarray(ids, order="C"), values):
                self.checked_ids(words, mask)
                check_priorities("priorities", values)

    def set_excluded(self, words: Any, mask: Any, excluded: bool) -> None:
        with self.lock:
            ids = self.checked_ids(words, mask)
            self.opened().outdate_copies()
            self.sampler.set_excluded(ids, excluded)

    # Ids

    def checked_ids(self, words: Any, mask: Any = None) -> np.ndarray:
        """Return a user's ids as int64, null where `mask` is False. Refuse any that this buffer never gave out."""
        store, ids = self.opened(), from_words(words)
        if mask is not None:
            ids[~update_mask(mask, ids.shape)] = NULL
        position = store.first_foreign(ids)
        if position >= 0:
            came = to_words(ids.reshape(-1))[position].tolist()
            raise ValueError(
                f"ids: expected ids that this buffer gave out, got {came} at position {position}."
            )
        return ids

    def all_ids(self) -> np.ndarray:
        """Return the stored ids, oldest first, env after env."""
        with self.lock.to_read():
            if self.store is None:
                return np.empty(0, np.int64)
            return stored_ids(self.heads, self.store.cursors["size"].astype(np.int64))

    def newest_ids(self, newest: int) -> np.ndarray:
        """Return each env's latest ids, oldest first and time first, null where an env has fewer."""
        shape = (newest, *self.config.env_axis)
        require_memory(3 * 8 * shape[0] * self.config.envs, what="newest")
        with self.lock.to_read():
            if self.store is None:
                return np.full(shape, NULL, np.int64)
            back = np.arange(shape[0], 0, -1, dtype=np.int64)[:, None]
            return np.where(back <= self.store.cursors["size"], self.heads - back, NULL).reshape(shape)

    def allowed_ids(self, starts: Starts, period: int = 1, newest: int | None = None) -> np.ndarray:
        """Return `all_ids` less those that are excluded or not allowed, or `newest_ids` with null in their place."""
        with self.lock.to_read():
            if self.store is None:
                return self.all_ids() if newest is None else self.newest_ids(newest)
            if newest is None:
                ids = drawing.allowed_ids(self.store, starts, period)
            else:
                ids = self.newest_ids(newest)
                ids = np.where(allows(self.store, starts, period, ids), ids, NULL)
            if (excluded := self.sampler.excluded(ids)) is None:
                return ids
            return ids[~excluded] if newest is None else np.where(excluded, NULL, ids)

    # Reading

    def can_sample(self, starts: Starts = ANY_STEP) -> bool:
        with self.lock.to_read():
            enough = self.size >= max(1, self.config.min_size)
            return enough and self.draw_starts(self.generator.copy(), 1, starts) is not None

    def draw_starts(self, generator: Generator, count: int, starts: Starts) -> np.ndarray | None:
        """Draw ids that `starts` and the period allow, or return None. The caller holds the lock."""
        return drawing.draw_starts(self.opened(), self.sampler, generator, count, starts)

    def draw_on_period(self, count: int) -> np.ndarray | None:
        """The part of `draw` for a sampler with a period."""
        generator = self.generator.copy()
        if (ids := self.draw_starts(generator, count, ANY_STEP)) is not None:
            self.generator.state = generator.state
        return ids

    # Refusals and warnings

    def require_room(self, what: str, steps: int) -> None:
        """Refuse a read of more steps than fit in memory, with their ids."""
        step_bytes = 0 if self.store is None else self.store.row_format.step_bytes
        require_memory(steps * (8 + step_bytes), what=what)

    def nothing_to_draw(self, what: str) -> NotEnoughData:
        condition = self.sampler.condition if self.size else ""
        if (period := self.config.sampler.period) > 1:
            condition += f" whose number in its episode is a multiple of period={period}"
        return NotEnoughData(
            f"sample: expected a stored {what}{condition}, got none among {self.size} steps. Wait for can_sample()."
        )

    def warn_of_cuts(self) -> None:
        store = self.opened()
        self.warned_of_cuts = True
        warn(
            f"In {store.noticed_cuts:,} of this buffer's {store.num_added:,} steps, obs was not the next_obs of the "
            "step before, and no flag said that an episode had ended (buffer.noticed_cuts). Each such step starts a "
            "new episode, so n-step sums, windows and goals reach hardly any further than one step. The usual causes "
            "are a flat batch of several envs given to extend (give num_envs=, and use add), observations that are "
            "normalised twice or by statistics that change between next_obs and obs, and shuffled transitions."
        )

    def check_not_parents(self) -> None:
        """Before a write to a copy: refuse it if the parent process has the original, and may wait for the steps."""
        # Only now, as a spawned process does not yet know its parent while it unpickles its arguments.
        if self.pickled_by is None or is_parent(self.pickled_by):
            raise RuntimeError(
                f"This process has only a copy of its parent's {self.kind}, so the parent would never see these "
                "steps. Make the buffer with shared=True. pickle and cloudpickle copy even a shared buffer: there, "
                "send buffer.name and use replaybank.attach. If this process is to have a separate buffer, write to "
                "copy.deepcopy(buffer)."
            )
        self.is_copy = False
