"""Keeping processes that start from one buffer, by a checkpoint or a fork, from drawing the same batches."""

import os
import sys

from replaybank.core.arguments import INDEX_LIMIT


def process_rank() -> int:
    """Return this process's rank in a distributed job, or 0 if it has none. This imports and starts no framework."""
    torch, jax, backends = map(sys.modules.get, ("torch.distributed", "jax", "jax._src.xla_bridge"))
    rank = 0
    if torch and torch.is_available() and torch.is_initialized():
        rank = torch.get_rank()
    # `process_index` would start JAX's backends, which takes GPU memory and forbids `jax.distributed.initialize`.
    jax_runs = jax and backends and (jax.distributed.is_initialized() or backends.backends_are_initialized())
    if jax and jax_runs and not rank:
        rank = jax.process_index()
    given = os.environ.get("RANK", "").strip()
    return min(rank or (int(given) if given.isdecimal() else 0), INDEX_LIMIT)


def is_spawning() -> bool:
    """Whether `multiprocessing` is pickling the arguments of a process that it starts."""
    context = sys.modules.get("multiprocessing.context")
    return context is not None and context.get_spawning_popen() is not None


def is_parent(process: int | None) -> bool:
    """Whether `multiprocessing` started this process from `process`. False while its arguments are unpickled."""
    multiprocessing = sys.modules.get("multiprocessing")
    parent = multiprocessing and multiprocessing.parent_process()
    return parent is not None and parent.pid == process


def state_for_rank(state: int, saver_rank: int) -> int:
    """Return a saved state of a generator as it is on the rank that saved it, and one of its own on any other."""
    rank = process_rank()
    return state if rank == saver_rank else _derived(state, 0, rank)


def state_for_child(state: int, child: int) -> int:
    """Return the state of a generator in the `child`th process that got it from this one."""
    return _derived(state, 1, child)


def _derived(*numbers: int) -> int:
    # Python hashes a tuple of ints by xxHash, alike in every run, and needs no import in a process just forked.
    return hash(numbers) % 2**64
