"""What the host's buffers have in common. Their methods document the API, and `engine.Engine` does the work.

The code for checkpoints, pickles and sharing is imported where it is used, to keep `import replaybank` quick.
"""

import copy
import functools
import os
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, ClassVar, Literal, Self, TypeVar, cast, overload

import numpy as np

from replaybank.core.arguments import Progress, flag
from replaybank.core.config import Config, Configured
from replaybank.core.hints import ArrayLike, Seed
from replaybank.core.ids import to_words
from replaybank.core.metadata import checked_metadata
from replaybank.core.records import Tree
from replaybank.host.engine import Engine
from replaybank.host.placing import make_storage

if TYPE_CHECKING:
    from concurrent.futures import Future

Method = TypeVar("Method", bound=Callable[..., Any])


def implemented_by(compiled: Callable[..., Any]) -> Callable[[Method], Method]:
    """Replace a method by a function of the core with the same arguments. It keeps its name, types and docstring."""
    return lambda method: cast(Any, functools.update_wrapper(compiled, method))


class EngineOwner:
    """Has an engine, and pickles and copies it."""

    _kind: ClassVar[str]

    def __init__(
        self, config: Config, example: Tree, seed: Seed = None, folder: Any = None, shared: Any = False
    ) -> None:
        storage = make_storage(config, example, folder, shared)
        self._config, self._engine = config, Engine(self._kind, config, example, seed, storage)
        if shared:
            from replaybank.host.sharing import joining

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
        form = state.pop("_engine")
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


class Buffer(EngineOwner, Configured):
    """The methods of all three replay buffers."""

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

    def contents(self) -> Tree:
        """Copy everything stored, in the structure that was added: oldest first, env after env."""
        return self._engine.contents()

    def ids(self, newest: int | None = None) -> np.ndarray:
        """Return the ids of `contents()`, or with `newest=k` each env's latest k.

        Those are `[k, env]` (`[k]` without `num_envs`), oldest first. An env with fewer steps starts
        with null ids, which every method ignores.
        """
        return to_words(self._engine.all_ids() if newest is None else self._engine.newest_ids(newest))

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
        from replaybank.host.saving.progress import checked_progress

        progress = checked_progress(self._engine, progress)
        if not flag("background", background):
            checkpoints.save(self._engine, path, progress)
            return None
        from replaybank.host.saving.background import save

        return save(self._engine, path, progress)

    def update(
        self,
        ids: ArrayLike,
        values: Tree = None,
        *,
        reward: ArrayLike | None = None,
        action: Tree = None,
        mask: ArrayLike | None = None,
    ) -> None:
        """Overwrite stored fields. Stale ids are skipped, and of repeated ids the last wins.

        Args:
            ids: From a batch, a window or `ids()`.
            values: In the structure of an item or row, or of `extras` for a `ReplayBuffer`, with the
                leading axes of `ids`. Dict keys left out, and fields given as None, stay as they are.
            reward: For a `ReplayBuffer`: the steps' own rewards, not n-step sums.
            action: For a `ReplayBuffer`: their actions.
            mask: Where it is False nothing changes, whatever the id. One boolean covers the whole call.
        """
        self._engine.update(ids, values, reward, action, mask)

    def update_priorities(
        self, ids: ArrayLike, priorities: ArrayLike, *, mask: ArrayLike | None = None
    ) -> None:
        """Set priorities. Stale ids are skipped, and of repeated ids the largest wins.

        Args:
            ids: From a batch, or `Windows.start`.
            priorities: Finite numbers of 0 or more, with the leading axes of `ids`.
            mask: Where it is False nothing changes, whatever the id or priority. One boolean covers the whole call.
        """
        self._engine.update_priorities(ids, priorities, mask)

    def priorities(self, ids: ArrayLike) -> np.ndarray:
        """Return the priorities of `ids` as float32, 0 for a stale one."""
        return self._engine.priorities(ids)
