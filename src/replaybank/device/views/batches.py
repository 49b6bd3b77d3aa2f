"""The records that are read around each step: items, transitions, windows and chunks.

Each function takes flat places, and the `ids` that the record is to show for them.
"""

from typing import Any

from replaybank.core.chunks import CheckedOffsets
from replaybank.core.hindsight import relabel
from replaybank.core.options import Hindsight
from replaybank.core.records import Array, Batch, Chunks, Transitions, Tree, Windows
from replaybank.core.returns import n_step_return, one_step_return
from replaybank.core.starts import Starts
from replaybank.core.steps import TERMINATED
from replaybank.device.backend import Random
from replaybank.device.samplers.base import sampler_of
from replaybank.device.store import episodes, frames, reading, ring
from replaybank.device.store.format import FLAGS, NEXT_FRAME, OBS_FRAME, Store
from replaybank.device.store.reading import DONE, FIRST, read_columns, read_fields, read_tree
from replaybank.device.store.ring import Place
from replaybank.device.views.goals import Surroundings


def read_data(store: Store, place: Place) -> Tree:
    numbers = range(store.format.field_count)
    found = read_fields(store, place, numbers)
    return store.format.nesting.join([found[number] for number in numbers])


def read_items(store: Store, place: Place, ids: Array, beta: Any) -> Batch:
    return Batch(read_data(store, place), ids, sampler_of(store).weights(store, place, beta), place.ok)


def read_transitions(
    store: Store,
    random: Random,
    place: Place,
    ids: Array,
    gamma: Any,
    n_step: int,
    hindsight: Hindsight | None,
    beta: Any,
) -> Transitions:
    """Read each step with the n-step sum that starts at it. Only `hindsight` draws from `random`."""
    weight = sampler_of(store).weights(store, place, beta)
    if hindsight is not None:
        batch = relabel(hindsight, Surroundings(store, random, place, ids), gamma, n_step)
        batch.weight = weight
        return batch
    xp, format = store.xp, store.format
    at, reward_column = format.at, format.columns[format.at.reward[0]]
    own = [format.columns[number] for number in at.action + at.extras]
    if n_step == 1:
        pointers = [OBS_FRAME, NEXT_FRAME] if format.depth > 1 else [OBS_FRAME]
        row = read_columns(store, place, [*own, FLAGS, reward_column, *pointers])
        flags, reward, obs_pointer = row[len(own) : len(own) + 3]
        total = one_step_return(xp, reward, *_endings(store, place, flags), place.ok, gamma)
        next_obs = frames.read(store, place, reading.next_obs_pointer(store, row[-1]))
    else:
        *row, obs_pointer = read_columns(store, place, [*own, OBS_FRAME])
        # Read as `[n_step, batch]` and then turned, because sums along a short last axis are slow.
        run = ring.later(place, xp.arange(n_step)[:, None])
        flags, reward = read_columns(store, run, [FLAGS, reward_column])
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
        weight,
        place.ok,
    )


def _endings(store: Store, place: Place, flags: Array) -> tuple[Array, Array]:
    """Return `terminated` and `done` of the steps that have these flags."""
    xp, format = store.xp, store.format
    if format.agents:
        (terminated,) = read_columns(store, place, [format.columns[format.at.terminated[0]]])
    else:
        terminated = xp.astype(flags & TERMINATED, xp.bool)
    return terminated, xp.astype(flags, xp.bool)


def read_windows(
    store: Store, start: Place, ids: Array, length: int, boundaries: str, weight: Array
) -> Windows:
    """Read the window of each allowed start, which has the given id and weight."""
    xp, format = store.xp, store.format
    offsets = xp.arange(length)
    place = ring.spread(start, offsets)
    padded = boundaries in ("pad", "episode")
    if padded:
        place = episodes.in_episode(store, place, offsets)
    elif boundaries == "align_end":
        end = ring.later(start, episodes.in_episode(store, place, offsets).ok.sum(axis=-1, dtype=xp.int) - 1)
        place = ring.spread(ring.later(end, -xp.minimum(episodes.behind(store, end), length - 1)), offsets)
    numbers = range(format.field_count)
    found = read_fields(store, place, [*numbers, FIRST, DONE], runs=not padded)
    data = format.nesting.join([found[number] for number in numbers])
    return Windows(data, found[FIRST], found[DONE], ring.ids_of(store, place), ids, weight, place.ok)


def read_chunks(
    store: Store, place: Place, ids: Array, starts: Starts, offsets: CheckedOffsets, pad: str, beta: Any
) -> Chunks:
    """Read around steps that `starts` allows, so that no episode ends within its margins."""
    xp, format = store.xp, store.format
    listed = [(own,) if isinstance(own, int) else own for _, own in offsets]
    earliest, latest = min([min(own) for own in listed]), max([max(own) for own in listed])
    # Each step's episode reaches from `first` to `last`, as far as any offset cares.
    first = -episodes.behind(store, place)[:, None] if -earliest > starts.before else -starts.before
    last = (
        episodes.ahead(store, place, latest, starts.after)[:, None] if latest > starts.after else starts.after
    )
    env, age, ok = place.env[:, None], place.age[:, None], place.ok[:, None]

    data, valid = {}, {}
    for (path, given), own in zip(offsets, listed, strict=True):
        wanted = xp.integers(own)
        nearest = xp.minimum(xp.maximum(wanted, first), last)
        real = ok & (nearest == wanted)
        steps = Place(env, age - nearest, real if pad == "zero" else real | ok)
        if isinstance(given, int):
            steps, real = Place(place.env, steps.age[:, 0], steps.ok[:, 0]), real[:, 0]
        data[path], valid[path] = read_tree(store, steps, format.paths.numbers(path)), real
    return Chunks(data, valid, ids, sampler_of(store).weights(store, place, beta), place.ok)
