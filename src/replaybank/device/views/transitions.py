"""Transitions: a step with the n-step sum that starts at it."""

from typing import Any

from replaybank.core.records import Array, Transitions
from replaybank.core.returns import n_step_return, one_step_return
from replaybank.core.steps import TERMINATED
from replaybank.device.store import frames, reading, ring
from replaybank.device.store.format import FLAGS, OBS_FRAME, Store
from replaybank.device.store.ring import Place


def read_transitions(
    store: Store, place: Place, ids: Array, gamma: Any, n_step: int, beta: Any
) -> Transitions:
    xp, format = store.xp, store.format
    at, reward_column = format.at, format.columns[format.at.reward[0]]
    own = [format.columns[number] for number in at.action + at.extras]
    if n_step == 1:
        columns = [FLAGS, reward_column, OBS_FRAME, reading.next_obs_column(format)][: 3 + (format.depth > 1)]
        row = reading.read_columns(store, place, columns + own)
        flags, reward, obs_pointer, stored, total = row[0], row[1], row[2], place.ok, one_step_return
    else:
        row = reading.read_columns(store, place, [OBS_FRAME, *own])
        run = ring.spread(place, xp.arange(n_step))
        flags, reward = reading.read_columns(store, run, [FLAGS, reward_column])
        obs_pointer, stored, total = row[0], run.ok, n_step_return
    terminated, done = xp.astype(flags & TERMINATED, xp.bool), xp.astype(flags, xp.bool)
    reward, terminated, done, discount, steps = total(xp, reward, terminated, done, stored, gamma)
    first_own = len(row) - len(own)
    if n_step == 1:
        next_obs = frames.read(store, place, reading.next_obs_pointer(store, row[first_own - 1]))
    else:
        next_obs = reading.read_next_obs(store, Place(place.env, place.age + 1 - steps, place.ok))
    first_extra = first_own + len(at.action)
    return Transitions(
        format.parts.obs.join(frames.read(store, place, obs_pointer)),
        format.parts.action.join(row[first_own:first_extra]),
        reward,
        format.parts.next_obs.join(next_obs),
        terminated,
        done,
        discount,
        steps,
        format.parts.extras.join(row[first_extra:]),
        ids,
        format.sampler.weights(store, place, beta),
        place.ok,
    )
