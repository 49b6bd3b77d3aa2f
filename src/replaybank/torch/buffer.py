"""What PyTorch's three replay buffers have in common. `front` has their reads, and the device engine does the work."""

import math
import os
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from replaybank.checkpoint.files import PIECE_BYTES
from replaybank.checkpoint.manifest import Description
from replaybank.checkpoint.writing import save
from replaybank.core import ages, leaves
from replaybank.core.arguments import Progress
from replaybank.core.cursors import Cursor, check_cursor
from replaybank.core.episodes import LABEL, LABEL_HINT, Episodes, label_shape, no_episodes, refuse_inner_steps
from replaybank.core.ids import NULL, first_ids, stored_ids, to_words
from replaybank.core.memory import require_memory
from replaybank.core.nesting import map_leaves
from replaybank.core.records import Tree
from replaybank.core.starts import Starts
from replaybank.device import calls
from replaybank.device.checkpoint.saving import StoreToSave
from replaybank.device.store import reading, writing
from replaybank.device.store.format import Store
from replaybank.device.views import episodes, unread
from replaybank.front import buffers as front
from replaybank.torch import inputs
from replaybank.torch.backend import TorchBackend
from replaybank.torch.dtypes import described, to_numpy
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
        return self._sum_of("noticed_cuts")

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
        # Reading the counter also waits for the writes on this thread's stream. Other threads then read the tables.
        rest: dict[str, Any] = {
            "generator": self._random_count(),
            "metadata": self._metadata,
            "doubt": self._doubt,
        }
        if self._store is None:
            none = np.zeros(self._config.envs, np.int64)
            empty = Description(self._kind, self._config, None, none, none, none, none, **rest)
            source: Any = SimpleNamespace(buffer=empty, batch_bytes=PIECE_BYTES)
        else:
            source = StoreToSave(self._kind, self._store.format, self._read_numpy, **rest)
        save(path, source, progress)

    def ignored_priorities(self) -> int:
        """Count the NaN, infinite and negative priorities given so far. Above 0, the learner is in trouble."""
        self._config.prioritized("ignored_priorities")
        return self._sum_of("ignored_priorities")

    def _sum_of(self, counter: str) -> int:
        counts = getattr(self._store, counter, None)
        return 0 if counts is None else int(counts.sum())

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
        xp = cast(TorchBackend, store.xp)
        given = [*inputs.split(store.format, tree), *more]
        if extending:
            length = inputs.time_length(expected[0], given[0], hint)
            lead = (length, *lead)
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
        if self._store is not None:
            self._change(writing.cut, None if mask is None else conform(self._xp, MASK, mask, self._env_axis))
        elif mask is not None:
            leaves.conform(leaves.MASK, described("mask", mask)[0], self._env_axis)

    def _update(self, ids: Any, values: Tree, reward: Any, action: Tree, terminated: Any, mask: Any) -> None:
        xp, format = self._xp, self._opened().format
        ids = inputs.check_ids(xp, ids)
        lead, hint = tuple(ids.shape[:-1]), "Each value needs the leading axes of the ids."
        arrays = {
            number: conform(xp, self._expected[number], leaf, lead, hint)
            for number, leaf in inputs.split_update(format, values, reward, action, terminated).items()
        }
        mask = inputs.check_update_mask(xp, mask, ids)
        if terminated is not None:
            shape = label_shape(terminated, lead, format.agents)
            terminated = conform(xp, _LABEL, terminated, shape, LABEL_HINT)
            self._require_last_steps(ids, mask)
        self._change(calls.update, ids, arrays, mask, terminated)

    def _require_last_steps(self, ids: Tensor, mask: Any) -> None:
        if self._xp.can_loop():
            mask = inputs.check_update_mask(self._xp, mask, ids)
            refuse_inner_steps(calls.inner_steps(self._opened(), ids, mask).cpu().numpy())

    @inputs.never_compiled
    def _episodes(self) -> Episodes:
        if (store := self._store) is None:
            found = no_episodes(self._kind == "ReplayBuffer")
        else:
            next_ids, sizes = store.next_ids.cpu().numpy(), store.size.cpu().numpy()
            found = episodes.stored_episodes(self._read_numpy, next_ids, sizes)
        return found.map(lambda array: torch.as_tensor(array, device=self._device))

    @inputs.never_compiled
    def _episode_ids(self, start: Any) -> Tensor:
        ids = episodes.episode_ids(self._read_numpy, self._ids(start).cpu().numpy())
        return torch.as_tensor(ids, device=self._device)

    def _update_priorities(self, ids: Any, priorities: Any, mask: Any) -> None:
        xp = self._xp
        ids = inputs.check_ids(xp, ids)
        values = conform(xp, PRIORITIES, priorities, tuple(ids.shape[:-1]), "Give one for each id.")
        self._change(calls.update_priorities, ids, values, inputs.check_update_mask(xp, mask, ids))

    def _set_excluded(self, ids: Any, mask: Any, excluded: bool) -> None:
        ids = inputs.check_ids(self._xp, ids)
        self._change(calls.set_excluded, ids, inputs.check_update_mask(self._xp, mask, ids), excluded)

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
        xp, envs = self._xp, self._config.envs
        check_cursor(cursor, envs)
        return Cursor(
            conform(xp, Expected("cursor.start", (2,), torch.int32), cursor.start, (envs,)),
            conform(xp, Expected("cursor.overlap", (), torch.int32), cursor.overlap, (envs,)),
            conform(xp, Expected("cursor.turn", (), torch.int32), cursor.turn, ()),
            conform(xp, Expected("cursor.skipped", (), torch.int64), cursor.skipped, ()),
        )

    def _ids(self, ids: Any) -> Tensor:
        """Check the ids of a read. They are copied, because its result holds them and the caller may reuse them."""
        return inputs.check_ids(self._xp, ids).clone(memory_format=torch.contiguous_format)

    def _fraction(self, name: str, value: Any) -> Any:
        return inputs.fraction(self._xp, name, value)

    def _change(self, function: Callable[..., None], *args: Any, plainly: bool = False) -> None:
        self._opened()
        self._caller.call("write", function, args, plainly)

    def _read(self, function: Callable[..., Any], *args: Any, plainly: bool = False) -> Any:
        self._opened()
        return self._caller.call("read", function, args, plainly)

    def _draw(self, function: Callable[..., Any], *args: Any, plainly: bool = False) -> Any:
        self._opened()
        return self._caller.call("draw", function, args, plainly)

    def _read_numpy(self, function: Callable[..., Tree], *arrays: Tree) -> Tree:
        """Like `_read`, with NumPy arrays in and out."""
        result = self._read(function, *self._on_device(arrays), plainly=True)
        return map_leaves(lambda tensor: to_numpy("checkpoint", tensor), result)

    def _on_device(self, arrays: Tree) -> Tree:
        return map_leaves(lambda array: self._xp.asarray("checkpoint", array), arrays)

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
