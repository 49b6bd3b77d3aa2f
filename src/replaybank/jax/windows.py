"""Windows: drawing the starts that `boundaries` allows, and reading from them."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from replaybank.core.records import Array, Windows
from replaybank.device.unbuilt import refuse_unbuilt_boundaries
from replaybank.jax import samplers, store, tree
from replaybank.jax.episodes import behind, same_episode
from replaybank.jax.format import OpenState
from replaybank.jax.fusion import once
from replaybank.jax.ring import Place


def allowed(state: OpenState, start: Place, length: int, boundaries: str) -> Place:
    """Keep `ok` only the starts that `boundaries` allows."""
    refuse_unbuilt_boundaries(boundaries)
    if boundaries == "within":
        return start.only(same_episode(state, start, jnp.int32(length - 1)).ok)
    return start if boundaries == "pad" else start.only(start.age >= length - 1)


def _fill(found: Place, candidates: Place) -> Place:
    """Put the candidates that are `ok` after the starts found so far, for as long as there is room."""
    count, have = len(found.ok), found.ok.sum(dtype=jnp.int32)
    upto = have + jnp.cumsum(candidates.ok, dtype=jnp.int32)
    row = jnp.where(candidates.ok, upto - 1, count)
    env, age = (old.at[row].set(new, mode="drop") for old, new in zip(found[:2], candidates[:2], strict=True))
    return Place(env, age, jnp.arange(count) < upto[-1])


def draw_starts(state: OpenState, key: Array, count: int, length: int, boundaries: str) -> Place:
    """Draw allowed starts, each with exactly its share.

    Rejection is exact, and so is a draw from all allowed starts. That pass over the buffer takes over once
    rejection has cost about as much.
    """
    refuse_unbuilt_boundaries(boundaries)
    reserve, ring = 0 if boundaries == "pad" else length - 1, state.ring
    if reserve == 0 or (state.priorities is None and boundaries != "within"):
        return samplers.draw(state, key, (count,), reserve)
    tries, slots = max(4 * count, 1024), ring.envs * ring.slots
    rounds = 1 + slots // 8 // tries

    def candidates(key: Array, number: int) -> Place:
        return once(allowed(state, samplers.draw(state, key, (number,), reserve), length, boundaries))

    def exact_pass(turn: Array) -> Place:
        # `turn` is never negative. XLA does not know, so it cannot move the pass out of its loop.
        index = jnp.arange(slots, dtype=jnp.int32) + jnp.minimum(turn, 0)
        levels = tree.build(
            samplers.masses(state, allowed(state, ring.at_index(index), length, boundaries), reserve)
        )
        return samplers.draw_by_mass(ring, levels, jax.random.fold_in(more, turn), (count,))

    def repeat(draw: Callable[[Array], Place], found: Place, first: int, stop: int) -> Place:
        def wanting(carry: tuple[Array, Place]) -> Array:
            return (carry[0] < stop) & ~carry[1].ok[-1] & (ring.size.max() >= length)

        def again(carry: tuple[Array, Place]) -> tuple[Array, Place]:
            return carry[0] + 1, _fill(carry[1], draw(carry[0]))

        return lax.while_loop(wanting, again, (jnp.int32(first), found))[1] if first < stop else found

    key, more = jax.random.split(key)
    none = jnp.zeros(count, jnp.int32)
    found = _fill(Place(none, none, none > 0), candidates(key, 3 * count + 16))
    found = repeat(lambda turn: candidates(jax.random.fold_in(more, turn), tries), found, 1, rounds)
    # A loop of at most one turn. Under vmap a `cond` would always run both branches.
    return repeat(exact_pass, found, rounds, rounds + 1)


def read_windows(
    state: OpenState, start: Place, ids: Array, length: int, boundaries: str, beta: Any
) -> Windows:
    """Read the window of each allowed start, which has the given id."""
    offsets = jnp.broadcast_to(jnp.arange(length, dtype=jnp.int32), (*start.ok.shape, length))
    if boundaries == "pad":
        place = same_episode(state, start, offsets)
        place = place._replace(ok=once(place.ok))
    elif boundaries == "align_end":
        end = start.later(same_episode(state, start, offsets).ok.sum(axis=-1, dtype=jnp.int32) - 1)
        first = end.later(-jnp.minimum(length - 1, behind(state, end)))
        place = first._replace(age=once(first.age)).later(offsets)
    else:
        place = start.later(offsets)
    data, first, done, steps = store.read_named(state, place, state.ring.ids(place), runs=boundaries != "pad")
    ids, weight = samplers.weigh(state, start, ids, beta)
    return Windows(data, first, done, steps, ids, weight, place.ok)
