"""What PyTorch's three replay buffers have in common. `front` has their reads, and the device engine does the work."""

import functools
import math
import os
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from replaybank.core import ages, leaves
from replaybank.core.arguments import Progress
from replaybank.core.cursors import Cursor, check_cursor
from replaybank.core.episodes import LABEL, LABEL_HINT, Episodes, label_shape, no_episodes, refuse_inner_steps
from replaybank.core.ids import NULL, first_ids, stored_ids, to_words
from replaybank.core.layout import Layout, time_length
from replaybank.core.memory import require_memory
from replaybank.core.records import Tree
from replaybank.core.starts import Starts
from replaybank.core.steps import infer_layout
from replaybank.device import calls
from replaybank.device.store import reading, writing
from replaybank.device.store.format import Store
from replaybank.device.views import episodes, unread
from replaybank.front import buffers as front
from replaybank.torch import inputs, saving
from replaybank.torch.changes import change_in_graph
from replaybank.torch.dtypes import described
from replaybank.torch.inductor import keep_reads_after_writes
from replaybank.torch.inputs import MASK, PRIORITIES, PRIORITY, Expected, conform
from replaybank.torch.module import BufferModule
from replaybank.torch.random import Random

_LABEL = Expected.of(LABEL)


class Buffer(BufferModule, front.Buffer[Tensor]):
    """A replay buffer on a PyTorch device. It has no lock, so call it from one thread at a time."""

    _calls = calls

    def __len__(self) -> int:
        """The number of stored steps, over all envs. This waits for the device."""
        return int(self.size())

    def size(self) -> Tensor:
        """The number of stored steps as an int64 tensor, without waiting for the device."""
        if self._store is None:
            return torch.zeros((), dtype=torch.int64, device=self._device)
        return calls.size(self._store)

    @property
    def num_added(self) -> int:
        """The number of steps ever stored, over all envs. `clear` does not reset it. This waits for the device."""
        if self._store is None:
            return 0
        return sum((self._store.next_ids.cpu().numpy() - first_ids(self._config.envs)).tolist())

    @property
    def noticed_cuts(self) -> int:
        """How many of the steps ever stored did not follow from the step before, with no flag between.

        Only a `ReplayBuffer` can notice that, so the others give 0. This waits for the device.
        """
        store = self._store
        return 0 if store is None or store.noticed_cuts is None else int(store.noticed_cuts.sum())

    def is_full(self) -> bool:
        """Whether every env has used all its slots, or all the room that `episode_length` left it."""
        return self._store is not None and bool(reading.is_full(self._store))

    def clear(self) -> None:
        """Erase every step. The buffer keeps its layout, and every id given out so far becomes stale."""
        if self._store is not None:
            self._change(calls.clear, plainly=True)
        if self._doubt:
            self._doubt = None

    def save(self, path: str | os.PathLike[str], *, progress: Progress | None = None) -> None:
        """Write a checkpoint that `load` of any runtime resumes from.

        Args:
            path: A folder. A checkpoint there is replaced in one step, and only what changed is written.
            progress: Called with the bytes done and the bytes in all.
        """
        saving.save(self, path, progress)

    def ignored_priorities(self) -> int:
        """Count the NaN, infinite and negative priorities given so far. Above 0, the learner is in trouble."""
        self._config.prioritized("ignored_priorities")
        return 0 if self._store is None else int(self._store.ignored_priorities)

    def _write(self, tree: Tree, mask: Any, priority: Any, extending: bool, *more: Any) -> None:
        if self._is_inherited:
            raise RuntimeError(
                "This forked process has only a copy of its parent's buffer, so the parent would never see "
                "these steps. Send them through a queue, or use a host buffer with shared=True. If this process is "
                "to have a separate buffer, write to copy.deepcopy(buffer)."
            )
        config, store = self._config, self._store
        hint, lead, length = config.hint(extending), self._env_axis, None
        if store is not None:
            expected = self._expected
        elif extending and isinstance(tree, list) and not tree:
            return
        else:
            store = self._allocate(tree, len(lead) + extending, hint, None if extending else config.num_envs)
            expected = tuple(map(Expected.of, store.format.inputs))
        xp: Any = store.xp
        given = [*_split(store, tree), *more]
        if extending:
            if (length := inputs.time_length(expected[0].path, given[0])) is None:
                time_length(expected[0].field(), described(expected[0].path, given[0])[0], hint)  # It raises.
            lead = (length, *lead)  # type: ignore[arg-type]
        arrays = [conform(xp, own, leaf, lead, hint) for own, leaf in zip(expected, given, strict=True)]
        if mask is not None:
            mask = conform(xp, MASK, mask, lead)
        if priority is not None:
            config.prioritized("priority")
            priority = conform(xp, PRIORITY, priority, lead, "Give one for each entry.")
        if self._store is None:  # Only a write that is accepted fixes the layout.
            self._adopt(store)
        self._change(calls.write if config.num_envs else _write_one_env, arrays, mask, priority, length)

    def _cut(self, mask: Any) -> None:
        store, lead = self._store, self._env_axis
        if store is not None:
            xp: Any = store.xp
            self._change(writing.cut, None if mask is None else conform(xp, MASK, mask, lead))
        elif mask is not None:
            leaves.conform(leaves.MASK, described("mask", mask)[0], lead)

    def _update(self, ids: Any, values: Tree, reward: Any, action: Tree, terminated: Any, mask: Any) -> None:
        store = self._opened()
        xp: Any = store.xp
        ids = inputs.check_ids(xp, ids)
        lead, hint = tuple(ids.shape[:-1]), "Each value needs the leading axes of the ids."
        arrays = {
            number: conform(xp, self._expected[number], leaf, lead, hint)
            for number, leaf in _split_update(store, values, reward, action, terminated).items()
        }
        mask = inputs.check_update_mask(xp, mask, ids)
        if terminated is not None:
            shape = label_shape(terminated, lead, store.format.agents)
            terminated = conform(xp, _LABEL, terminated, shape, LABEL_HINT)
            self._require_last_steps(ids, mask)
        self._change(calls.update, ids, arrays, mask, terminated)

    def _require_last_steps(self, ids: Tensor, mask: Any) -> None:
        store = self._opened()
        xp: Any = store.xp
        if xp.can_loop():
            mask = inputs.check_update_mask(xp, mask, ids)
            refuse_inner_steps(calls.inner_steps(store, ids, mask).cpu().numpy())

    @inputs.never_compiled
    def _episodes(self) -> Episodes:
        if (store := self._store) is None:
            found = no_episodes(self._kind == "ReplayBuffer")
        else:
            read = functools.partial(saving.read_with, store)
            found = episodes.stored_episodes(read, store.next_ids.cpu().numpy(), store.size.cpu().numpy())
        return found.map(lambda array: torch.as_tensor(array, device=self._device))

    @inputs.never_compiled
    def _episode_ids(self, start: Any) -> Tensor:
        read = functools.partial(saving.read_with, self._opened())
        return torch.as_tensor(
            episodes.episode_ids(read, self._ids(start).cpu().numpy()), device=self._device
        )

    def _update_priorities(self, ids: Any, priorities: Any, mask: Any) -> None:
        store = self._opened()
        xp: Any = store.xp
        ids = inputs.check_ids(xp, ids)
        values = conform(xp, PRIORITIES, priorities, tuple(ids.shape[:-1]), "Give one for each id.")
        self._change(calls.update_priorities, ids, values, inputs.check_update_mask(xp, mask, ids))

    def _set_excluded(self, ids: Any, mask: Any, excluded: bool) -> None:
        xp: Any = self._opened().xp
        ids = inputs.check_ids(xp, ids)
        self._change(calls.set_excluded, ids, inputs.check_update_mask(xp, mask, ids), excluded)

    def _stored_ids(self, newest: int | None, starts: Starts | None) -> Tensor:
        if (store := self._store) is None:
            shape = (0,) if newest is None else (newest, *self._env_axis)
            require_memory(24 * math.prod(shape), what="newest")
            return torch.full((*shape, 2), NULL, dtype=torch.int32, device=self._device)
        if newest is not None:
            return calls.newest_ids(store, newest, starts)
        if starts is not None:
            by_env = calls.newest_ids(store, store.format.slots, starts).movedim(0, -2)
            return by_env[by_env[..., 1] != NULL]
        ids = stored_ids(store.next_ids.cpu().numpy(), store.size.cpu().numpy())
        return store.xp.asarray("ids", to_words(ids))

    def _ids_at(self, age: Any, env: Any) -> Tensor:
        if env is not None and not is_dynamo_compiling() and getattr(env, "is_cpu", True):
            ages.check_env_numbers(self._config, ages.integers("env", env))
        age = inputs.integers(self._device, "age", age)
        env = None if env is None else inputs.integers(self._device, "env", env)
        shape = ages.shape_of_ages(self._config, age, env)
        if self._store is None:
            return torch.full((*shape, 2), NULL, dtype=torch.int32, device=self._device)
        return self._read(calls.ids_at, age, env)

    def _sizes(self) -> Tensor:
        if self._store is None:
            return torch.zeros(self._env_axis, dtype=torch.int32, device=self._device)
        return calls.sizes(self._store)

    def _contents(self, fields: Any) -> Tree:
        store = self._opened()
        paths = None if fields is None else store.format.paths.checked(fields)
        values = calls.contents(store, self.ids(), paths)
        return values if paths is None else dict(zip(paths, values, strict=True))

    def _new_cursor(self, skip_stored: bool) -> Cursor:
        if self._store is not None:
            return unread.new_cursor(self._store, skip_stored)
        start = torch.tensor(to_words(first_ids(self._config.envs)), device=self._device)
        return Cursor(start, start.new_zeros(len(start)), start.new_zeros(()), start.new_zeros(()).long())

    def _backlog(self, cursor: Cursor) -> Tensor:
        if self._store is None:
            check_cursor(cursor, self._config.envs)
            return torch.zeros(self._env_axis, dtype=torch.int32, device=self._device)
        return self._read(unread.backlog, self._checked_cursor(cursor))

    def _checked_cursor(self, cursor: Cursor) -> Cursor:
        store = self._opened()
        xp: Any = store.xp
        envs = store.format.envs
        check_cursor(cursor, envs)
        return Cursor(
            conform(xp, Expected("cursor.start", (2,), torch.int32), cursor.start, (envs,)),
            conform(xp, Expected("cursor.overlap", (), torch.int32), cursor.overlap, (envs,)),
            conform(xp, Expected("cursor.turn", (), torch.int32), cursor.turn, ()),
            conform(xp, Expected("cursor.skipped", (), torch.int64), cursor.skipped, ()),
        )

    def _layout_of(self, tree: Tree, axes: int, hint: str, first_axis: int | None) -> Layout:
        return infer_layout(self._kind, self._config, tree, axes, hint, first_axis)

    def _ids(self, ids: Any) -> Tensor:
        """Check the ids of a read. They are copied, because its result holds them and the caller may reuse them."""
        xp: Any = self._opened().xp
        return inputs.check_ids(xp, ids).clone(memory_format=torch.contiguous_format)

    def _fraction(self, name: str, value: Any) -> Any:
        xp: Any = self._opened().xp
        return inputs.fraction(xp, name, value)

    def _change(self, function: Callable[..., None], *args: Any, plainly: bool = False) -> None:
        """Call a function of the engine that writes to the store."""
        if is_dynamo_compiling():
            return change_in_graph(self._opened(), function, *args)
        self._opened()
        (self._caller.call_plainly if plainly else self._caller.call)("write", function, args)

    def _read(self, function: Callable[..., Any], *args: Any) -> Any:
        store = self._opened()
        return function(store, *args) if is_dynamo_compiling() else self._caller.call("read", function, args)

    def _draw(self, function: Callable[..., Any], *args: Any, plainly: bool = False) -> Any:
        """Call a function of the engine that takes the store and random numbers."""
        self._opened()
        if is_dynamo_compiling():
            keep_reads_after_writes()  # It writes the counter.
        elif not plainly:
            return self._caller.call("draw", function, args)
        return self._caller.call_plainly("draw", function, args)

    def _can_sample(self, starts: Starts) -> bool:
        if (store := self._store) is None:
            return False
        # The counter stays as it is, so that asking does not change what is drawn.
        return bool(calls.can_sample(store, Random(store.xp, self._counter), starts))


def _write_one_env(store: Store, arrays: list[Any], mask: Any, priority: Any, length: int | None) -> None:
    """Like `calls.write`, for arrays that lack the env axis."""
    axis = None if length is None else (slice(None), None)
    mask, priority = None if mask is None else mask[axis], None if priority is None else priority[axis]
    calls.write(store, [array[axis] for array in arrays], mask, priority, length)


def _split(store: Store, tree: Tree) -> list[Any]:
    found: dict[int, Any] = {}
    if is_dynamo_compiling() and inputs.find_leaves(store.format.nesting.numbers, tree, found):
        return [found[number] for number in range(len(found))]
    return store.format.layout.split(tree)


def _split_update(store: Store, values: Tree, reward: Any, action: Tree, terminated: Any) -> dict[int, Any]:
    found: dict[int, Any] = {}
    if is_dynamo_compiling():
        numbers, given = store.format.nesting.numbers, (values, reward, action)
        places = (
            (numbers.extras, numbers.reward, numbers.action) if store.format.depth else (numbers, None, None)
        )
        fits = inputs.find_leaves(places, given, found, partial=True)
        if fits and (found if terminated is None else store.format.depth):
            return found
    return store.format.layout.split_update(values, reward, action, terminated)
