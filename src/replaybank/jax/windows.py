"""Windows: drawing the starts that `boundaries` allows, and reading from them."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from replaybank.core.records import Array, Windows
from replaybank.jax import samplers, store, tree
from replaybank.jax.format import SINCE, State
from replaybank.jax.fusion import once
from replaybank.jax.ring import Place, pick

# Each start gets TRIES candidates a round. After ROUNDS rounds one exact pass over the buffer takes over.
TRIES = 4
ROUNDS = 64


def behind(state: State, place: Place) -> Array:
    """Count the stored steps of a step's episode that come before it."""
    return jnp.minimum(
        store.read_field(state, SINCE, place), pick(state.ring.size, place.env) - 1 - place.age
    )


def same_episode(state: State, place: Place, offsets: Array) -> Place:
    """Move forward in time. A step of a later episode is not `ok`."""
    later = place.later(offsets)
    return later.only(store.read_field(state, SINCE, later) >= offsets)


def allowed(state: State, start: Place, length: int, boundaries: str) -> Place:
    """Keep `ok` only the starts that `boundaries` allows."""
    if boundaries == "within":
        return start.only(same_episode(state, start, jnp.int32(length - 1)).ok)
    return start if boundaries == "pad" else start.only(start.age >= length - 1)


def _prefer(one: Place, other: Place) -> Place:
    return Place(*(jnp.where(one.ok, mine, theirs) for mine, theirs in zip(one, other, strict=True)))


def draw_starts(state: State, key: Array, count: int, length: int, boundaries: str) -> Place:
    """Draw allowed starts, each with exactly its share: by rejection, and if need be from all of them."""
    reserve = 0 if boundaries == "pad" else length - 1
    if reserve == 0 or (state.priorities is None and boundaries != "within"):
        return samplers.draw(state, key, (count,), reserve)

    def attempt(number: Array) -> Place:
        drawn = samplers.draw(state, jax.random.fold_in(key, number), (TRIES, count), reserve)
        tries = allowed(state, drawn, length, boundaries)
        best = Place(*(x[0] for x in tries))
        for other in range(1, TRIES):
            best = _prefer(best, Place(*(x[other] for x in tries)))
        return once(best)

    def exact_pass(number: Array) -> Place:
        ring = state.ring
        # `number` is never negative. XLA does not know, so it cannot move the pass out of its loop.
        index = jnp.arange(ring.envs * ring.slots, dtype=jnp.int32) + jnp.minimum(number, 0)
        every = allowed(state, ring.at_index(index), length, boundaries)
        levels = tree.build(samplers.masses(state, every, reserve))
        return samplers.draw_by_mass(ring, levels, jax.random.fold_in(key, number), (count,))

    def repeat(draw: Callable[[Array], Place], best: Place, first: int, stop: int) -> Place:
        def wanting(carry: tuple[Array, Place]) -> Array:
            return (carry[0] < stop) & ~carry[1].ok.all() & (state.ring.size.max() >= length)

        def again(carry: tuple[Array, Place]) -> tuple[Array, Place]:
            return carry[0] + 1, _prefer(carry[1], draw(carry[0]))

        return lax.while_loop(wanting, again, (jnp.int32(first), best))[1]

    best = repeat(attempt, attempt(jnp.int32(0)), 1, ROUNDS)
    # A loop of at most one turn. Under vmap a `cond` would always run both branches.
    return repeat(exact_pass, best, ROUNDS, ROUNDS + 1)


def read_windows(state: State, start: Place, ids: Array, length: int, boundaries: str, beta: Any) -> Windows:
    """Read the window of each allowed start, which has the given id."""
    offsets = jnp.broadcast_to(jnp.arange(length, dtype=jnp.int32), (*start.ok.shape, length))
    if boundaries == "pad":
        place = same_episode(state, start, offsets)
    elif boundaries == "align_end":
        end = start.later(same_episode(state, start, offsets).ok.sum(axis=-1, dtype=jnp.int32) - 1)
        place = end.later(-jnp.minimum(length - 1, behind(state, end))).later(offsets)
    else:
        place = start.later(offsets)
    place = place._replace(ok=once(place.ok))
    data, first, done = store.read(state, place)
    ids, weight = samplers.weigh(state, start, ids, beta)
    return Windows(data, first, done, state.ring.ids(place), ids, weight, place.ok)
