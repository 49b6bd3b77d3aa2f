"""Transitions: a step with the n-step sum that starts at it."""

from typing import Any

from replaybank.core.records import Array, Transitions
from replaybank.core.returns import n_step_return, one_step_return
from replaybank.core.steps import TERMINATED
from replaybank.device.samplers.base import sampler_of
from replaybank.device.store import frames, reading, ring
from replaybank.device.store.format import FLAGS, NEXT_FRAME, OBS_FRAME, Store
from replaybank.device.store.ring import Place


def read_transitions(
    store: Store, place: Place, ids: Array, gamma: Any, n_step: int, beta: Any
) -> Transitions:
    xp, format = store.xp, store.format
    at, reward_column = format.at, format.columns[format.at.reward[0]]
    own = [format.columns[number] for number in at.action + at.extras]
    if n_step == 1:
        pointers = [OBS_FRAME, NEXT_FRAME] if format.depth > 1 else [OBS_FRAME]
        row = reading.read_columns(store, place, [*own, FLAGS, reward_column, *pointers])
        flags, reward, obs_pointer = row[len(own) : len(own) + 3]
        total = one_step_return(xp, reward, *_endings(store, place, flags), place.ok, gamma)
        next_obs = frames.read(store, place, reading.next_obs_pointer(store, row[-1]))
    else:
        *row, obs_pointer = reading.read_columns(store, place, [*own, OBS_FRAME])
        # Read as `[n_step, batch]` and then turned, because sums along a short last axis are slow.
        run = ring.later(place, xp.arange(n_step)[:, None])
        flags, reward = reading.read_columns(store, run, [FLAGS, reward_column])
        arrays = (reward, *_endings(store, run, flags), run.ok)
        reward, terminated, done, stored = [array.swapaxes(0, 1) for array in arrays]
        total = n_step_return(xp, reward, terminated, done, stored, gamma)
        next_obs = reading.read_next_obs(store, Place(place.env, place.age + 1 - total.steps, place.ok))
    return Transitions(
        format.parts.obs.join(frames.read(store, place, obs_pointer)),
        format.parts.action.join(row[: len(at.action)]),
        total.reward,
        format.parts.next_obs.join(next_obs),
        total.terminated,
        total.done,
        total.discount,
        total.steps,
        format.parts.extras.join(row[len(at.action) : len(own)]),
        ids,
        sampler_of(store).weights(store, place, beta),
        place.ok,
    )


def _endings(store: Store, place: Place, flags: Array) -> tuple[Array, Array]:
    """Return `terminated` and `done` of the steps that have these flags."""
    xp, format = store.xp, store.format
    if format.agents:
        (terminated,) = reading.read_columns(store, place, [format.columns[format.at.terminated[0]]])
    else:
        terminated = xp.astype(flags & TERMINATED, xp.bool)
    return terminated, xp.astype(flags, xp.bool)
