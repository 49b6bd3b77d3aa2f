"""Dealing a dataset's episodes out to a buffer's envs, each episode whole."""

import bisect
import heapq

import numpy as np


def deal(lengths: np.ndarray, envs: int, capacity: int | None = None) -> tuple[np.ndarray, int]:
    """Give each episode an env. Return those, and `capacity` if they fit, or else the least capacity found.

    A buffer rounds its capacity up to a multiple of the envs.
    """
    # In order to the emptiest env, all envs fill at one pace, which makes the writes quickest.
    dealings = [_to_emptiest(lengths, envs, np.arange(len(lengths)))]
    needs = [_needed(lengths, dealings[0], envs)]
    if capacity is not None and needs[0] > (slots := -(-capacity // envs)) * envs:
        longest_first = np.argsort(-lengths, kind="stable")
        others = (
            _to_emptiest(lengths, envs, longest_first),
            _to_fullest(lengths, envs, longest_first, slots),
            _env_after_env(lengths, envs, slots),
        )
        dealings += [owners for owners in others if owners is not None]
        needs = [_needed(lengths, owners, envs) for owners in dealings]
    needed = capacity if capacity is not None and min(needs) < capacity + envs else min(needs)
    return dealings[int(np.argmin(needs))], needed


def _needed(lengths: np.ndarray, owners: np.ndarray, envs: int) -> int:
    return envs * int(np.bincount(owners, lengths).max())


def _to_emptiest(lengths: np.ndarray, envs: int, order: np.ndarray) -> np.ndarray:
    filled, owners = [(0, env) for env in range(min(envs, len(lengths)))], np.zeros_like(order)
    for episode, length in zip(order.tolist(), lengths[order].tolist(), strict=True):
        used, owners[episode] = filled[0]
        heapq.heapreplace(filled, (used + length, filled[0][1]))
    return owners


def _to_fullest(lengths: np.ndarray, envs: int, order: np.ndarray, slots: int) -> np.ndarray | None:
    free, owners = [(slots, env) for env in range(min(envs, len(lengths)))], np.zeros_like(order)
    for episode, length in zip(order.tolist(), lengths[order].tolist(), strict=True):
        if (place := bisect.bisect_left(free, (length, 0))) == len(free):
            return None
        room, env = free.pop(place)
        owners[episode] = env
        bisect.insort(free, (room - length, env))
    return owners


def _env_after_env(lengths: np.ndarray, envs: int, slots: int) -> np.ndarray | None:
    """Fill one env after another. So the episodes of a buffer always fit into another of its shape."""
    owners, env, used = [], 0, 0
    for length in lengths.tolist():
        env, used = (env, used + length) if used + length <= slots else (env + 1, length)
        owners.append(env)
    return np.array(owners) if env < envs else None
