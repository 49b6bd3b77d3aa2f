"""What the host's buffers have in common. `front` has their reads, and `engine.Engine` does the work.

The code for checkpoints, pickles and sharing is imported where it is used, to keep `import replaybank` quick.
"""

import copy
import functools
import os
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Literal, Self, TypeVar, cast, overload

import numpy as np

from replaybank.core.arguments import Progress, flag
from replaybank.core.config import UNIFORM, Config
from replaybank.core.cursors import Cursor
from replaybank.core.episodes import Episodes, refuse_inner_steps
from replaybank.core.hints import Seed
from replaybank.core.ids import to_words
from replaybank.core.metadata import checked_metadata
from replaybank.core.options import Sampler
from replaybank.core.records import Tree
from replaybank.core.starts import Starts
from replaybank.front import buffers as front
from replaybank.host import reads
from replaybank.host.engine import Engine
from replaybank.host.placing import make_engine
from replaybank.host.store.lazy.deferring import decoding_after
from replaybank.host.store.overwrite import flags_and_inner
from replaybank.host.views import choosing, episode_lists, unread

if TYPE_CHECKING:
    from concurrent.futures import Future

Method = TypeVar("Method", bound=Callable[..., Any])
Class = TypeVar("Class", bound=type)


def implemented_by(compiled: Callable[..., Any]) -> Callable[[Method], Method]:
    """Replace a method by a function of the core with the same arguments. It keeps its name, types and docstring."""
    return lambda method: cast(Any, functools.update_wrapper(compiled, method))


def quickened(**compiled: Callable[..., Any]) -> Callable[[Class], Class]:
    """Like `implemented_by`, for methods that a class has from `front`."""

    def replace(cls: Class) -> Class:
        for name, function in compiled.items():
            setattr(cls, name, implemented_by(function)(getattr(cls, name)))
        return cls

    return replace


class EngineOwner:
    """Has an engine, and pickles and copies it."""

    _kind: ClassVar[str]

    def _start(
        self, config: Config, example: Tree, seed: Seed = None, folder: Any = None, shared: Any = False
    ) -> None:
        self._config, self._engine = config, make_engine(self._kind, config, example, seed, folder, shared)
        if self._engine.storage.name is not None:
            from replaybank.host import joining

            joining.pass_by_reference(type(self))

    def __getstate__(self) -> dict[str, Any]:
        from replaybank.host import pickles

        state = {**vars(self), "_engine": pickles.to_form(self._engine)}
        del state["_config"]
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        from replaybank.host import pickles

        if "_engine" not in state:
            from replaybank.host import pickles_0_1

            state = pickles_0_1.upgraded(self._kind, state)
        engine = pickles.from_form(state["_engine"])
        vars(self).update(state, _engine=engine, _config=engine.config)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        twin = memo[id(self)] = object.__new__(type(self))
        state = self.__getstate__()
        form = state.pop("_engine") | {"pauses": False}
        # Each piece is dropped once it is stored, so that the data is not held three times.
        pieces = form["pieces"]
        form["pieces"] = (pieces.pop() for _ in range(len(pieces)))
        twin.__setstate__(copy.deepcopy(state, memo) | {"_engine": form})
        return twin

    def __copy__(self) -> Self:
        return copy.deepcopy(self)


def engine_of(buffer: EngineOwner) -> Engine:
    """Return a buffer's engine, for the library's other parts. It is no part of the public API."""
    return buffer._engine


class Buffer(EngineOwner, front.Buffer[np.ndarray]):
    """A replay buffer on the host engine."""

    _calls = reads

    def __init__(
        self,
        capacity: int,
        num_envs: int | None = None,
        *,
        min_size: int = 1,
        sampler: Sampler = UNIFORM,
        example: Tree = None,
        seed: Seed = None,
        folder: str | os.PathLike[str] | None = None,
        compress: bool | Sequence[str] = False,
        shared: bool = False,
    ) -> None:
        config = Config(capacity, num_envs, min_size, sampler, compress=compress)
        self._start(
            config.for_items() if self._kind == "ItemBuffer" else config, example, seed, folder, shared
        )

    def __len__(self) -> int:
        """The number of stored steps, over all envs."""
        return self._engine.size

    @property
    def nbytes(self) -> int:
        """The bytes held, in memory or in `folder`. 0 until the layout is known."""
        return self._engine.nbytes

    @property
    def name(self) -> str | None:
        """What another process gives to `attach` to use this buffer. None without `shared=True`."""
        self._engine.metadata.publish()
        return self._engine.storage.name

    @property
    def metadata(self) -> dict[str, Any]:
        """A dict for JSON values of your own, such as task texts, which checkpoints, pickles and `attach` keep.

        The processes of a shared buffer see each other's changes of a key. To share an edit inside a list or dict
        that is a value, assign its key again.
        """
        return self._engine.metadata.current()

    @metadata.setter
    def metadata(self, values: dict[str, Any]) -> None:
        self._engine.metadata.replace(checked_metadata(values))

    @property
    def num_added(self) -> int:
        """How many steps have ever been stored, over all envs. It counts on through `clear` and checkpoints."""
        store = self._engine.store
        return 0 if store is None else store.num_added

    @property
    def noticed_cuts(self) -> int:
        """How many of `num_added` had an `obs` that was not the `next_obs` before it, with no flag or `cut` between.

        Only a `ReplayBuffer` can notice that. For the other buffers it is 0.
        """
        store = self._engine.store
        return 0 if store is None else store.noticed_cuts

    def is_full(self) -> bool:
        """Whether every env has used all its slots."""
        return len(self) == self._config.envs * self._config.slots

    def reseed(self, seed: Seed) -> None:
        """Start the buffer's generator afresh, as the constructor's `seed` does."""
        self._engine.reseed(seed)

    def clear(self) -> None:
        """Empty the buffer. It keeps its layout, and every id given out so far becomes stale."""
        self._engine.clear()

    @overload
    def save(
        self,
        path: str | os.PathLike[str],
        *,
        progress: Progress | None = None,
        background: Literal[False] = False,
    ) -> None: ...

    @overload
    def save(
        self, path: str | os.PathLike[str], *, progress: Progress | None = None, background: Literal[True]
    ) -> "Future[None]": ...

    @overload
    def save(
        self, path: str | os.PathLike[str], *, progress: Progress | None = None, background: bool
    ) -> "Future[None] | None": ...

    def save(
        self, path: str | os.PathLike[str], *, progress: Progress | None = None, background: bool = False
    ) -> "Future[None] | None":
        """Write a checkpoint that `load` of any runtime resumes from. It first waits for a background save to end.

        Args:
            path: A folder. A checkpoint there is replaced in one step, and only what changed is written.
            progress: Called with the bytes done and the bytes in all, on any thread. It must not change or save
                the buffer.
            background: Return a `Future` at once, and let all calls go on while a thread writes the buffer as it
                was at this call. Without it, other threads' calls wait.

        Raises:
            RuntimeError: This call came from the `progress` of another save of this buffer.
        """
        from replaybank.host import checkpoints

        progress = checkpoints.checked_progress(self._engine, progress)
        checkpoints.check_room(self._engine, path)
        if not flag("background", background):
            checkpoints.save(self._engine, path, progress)
            return None
        from replaybank.host.saving.background import save

        return save(self._engine, path, progress)

    def _read(self, function: Callable[..., Any], *args: Any, plainly: bool = False) -> Any:
        if self._engine.is_lazy:
            return decoding_after(function, self._engine, *args)
        return function(self._engine, *args)

    _draw = _read  # The engine has its own generator.

    def _can_sample(self, starts: Starts) -> bool:
        return self._engine.can_sample(starts)

    def _stored_ids(self, newest: int | None, starts: Starts | None) -> np.ndarray:
        if starts is not None:
            return to_words(self._engine.allowed_ids(starts, newest=newest))
        return to_words(self._engine.all_ids() if newest is None else self._engine.newest_ids(newest))

    def _ids_at(self, age: Any, env: Any) -> np.ndarray:
        return choosing.ids_at(self._engine, age, env)

    def _sizes(self) -> np.ndarray:
        return choosing.sizes(self._engine)

    def _contents(self, fields: Any) -> Tree:
        return self._read(reads.contents, fields)

    def _update(self, ids: Any, values: Tree, reward: Any, action: Tree, terminated: Any, mask: Any) -> None:
        self._engine.update(ids, values, reward, action, terminated, mask)

    def _require_last_steps(self, ids: Any, mask: Any) -> None:
        refuse_inner_steps(flags_and_inner(self._engine.opened(), self._engine.checked_ids(ids, mask))[1])

    def _episodes(self) -> Episodes:
        return episode_lists.stored_episodes(self._engine)

    def _episode_ids(self, start: Any) -> np.ndarray:
        return episode_lists.episode_ids(self._engine, start)

    def _update_priorities(self, ids: Any, priorities: Any, mask: Any) -> None:
        self._engine.update_priorities(ids, priorities, mask)

    def _set_excluded(self, ids: Any, mask: Any, excluded: bool) -> None:
        self._engine.set_excluded(ids, mask, excluded)

    def _new_cursor(self, skip_stored: bool) -> Cursor:
        return unread.new_cursor(self._engine, skip_stored)

    def _checked_cursor(self, cursor: Cursor) -> Cursor:
        return cursor  # The read checks it against the write positions, with the lock held.

    def _backlog(self, cursor: Cursor) -> np.ndarray:
        return unread.backlog(self._engine, cursor)
