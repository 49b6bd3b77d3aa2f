"""Draws from shards, weighted to stand for draws from one buffer that holds them all.

Each of S shards fills an equal part of the batch. A step of mass m in a shard of total mass M_s is so drawn with
chance m / (S M_s), where one buffer would draw it with m / M. Its weight is the ratio of the two, S M_s / M, times
the weight that one buffer would give it.
"""

from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
from jax import lax

from replaybank.core.mixture import own_ids
from replaybank.core.options import Boundaries
from replaybank.core.records import Array, Windows
from replaybank.core.starts import ANY_STEP, Starts
from replaybank.device.samplers.base import sampler_of
from replaybank.device.samplers.starts import all_drawable, needs_rejection, needs_rows
from replaybank.device.store import ring
from replaybank.device.store.format import Store
from replaybank.jax import inputs
from replaybank.jax.buffer import Buffer
from replaybank.jax.compiler import compiled
from replaybank.jax.mixture import Mixture

Axis: TypeAlias = str | tuple[str, ...]


def sample(
    buffer: Buffer | Mixture,
    state: Any,
    key: jax.Array,
    batch_size: int,
    *args: Any,
    axis: Axis,
    **options: Any,
) -> Any:
    """Call `buffer.sample` on every shard, and weight the rows as one batch from one buffer.

    Call it on all shards at once, inside `shard_map`, `pmap` or `vmap`. The mean of `weight * loss` over the
    rows of all shards then estimates what it would with one buffer, however unequal or empty some shards are.

    With S shards of total mass M, a step of mass m in a shard of mass M_s has the weight
    `S * M_s / M * (m / smallest m in the batch of all shards) ** -beta`. Without priorities, the last factor is 1.
    For windows, M_s counts only the allowed starts. With `"within"`, `"episode"`, or a period without priorities,
    that takes a pass over the shard on every call.

    Args:
        buffer: Describes one shard. In a `Mixture`, each member is weighted across its own shards.
        state: This shard's own state.
        key: It may be the same on all shards: each folds its number in.
        batch_size: The rows from each shard.
        *args: For `buffer.sample`.
        axis: The name of the axis along which shards differ, or a tuple of them.
        **options: For `buffer.sample`.
    """
    return _draw("sample", buffer, state, key, batch_size, *args, axis=axis, **options)


def sample_sequences(
    buffer: Buffer | Mixture,
    state: Any,
    key: jax.Array,
    batch_size: int,
    *args: Any,
    axis: Axis,
    **options: Any,
) -> Any:
    """Like `sample`, for `ReplayBuffer.sample_sequences`."""
    return _draw("sample_sequences", buffer, state, key, batch_size, *args, axis=axis, **options)


def _draw(method: str, buffer: Any, state: Any, key: Array, *args: Any, axis: Axis, **options: Any) -> Any:
    if not isinstance(buffer, Buffer | Mixture) or not hasattr(buffer, method):
        raise TypeError(
            f"buffer: expected one of replaybank.jax that has {method}, got a {type(buffer).__name__}."
        )
    try:
        number = lax.axis_index(axis)
    except NameError:
        raise ValueError(
            f"axis: expected the name of an axis of an enclosing shard_map, pmap or vmap, got {axis!r}."
        ) from None
    key = jax.random.fold_in(inputs.check_key(key), number)
    batch = getattr(buffer, method)(state, key, *args, **options)
    is_window = isinstance(batch, Windows)
    ids, starts = (batch.start, _window(*args, **options)) if is_window else (batch.ids, ANY_STEP)

    beta = None if options.get("beta") is None else inputs.fraction("beta", options["beta"])
    # One flag for the whole shard, since a member of a mixture whose part was rounded down to no rows still has mass.
    drew = batch.mask.any()
    if isinstance(buffer, Mixture):
        batch.weight = sum(
            _weights(state[m], own_ids(jnp, ids, m), drew, beta, starts, axis) for m in buffer._drawn()
        )
    else:
        batch.weight = _weights(state, ids, drew, beta, starts, axis)
    return batch


def _window(batch_size: int, length: int, boundaries: Boundaries = "cross", **_: Any) -> Starts:
    return Starts.of_windows(int(length), boundaries)


@compiled(4, 5)
def _weights(store: Store, ids: Array, drew: Array, beta: Any, starts: Starts, axis: Axis) -> Array:
    """Weigh the drawn `ids`, 0 for a null one. All is in logarithms, as masses span more than float32 holds."""
    place = ring.locate(store, ids)
    log_total = jnp.where(drew, _log_total(store, starts), -jnp.inf)
    # The largest total is exactly 1 here, so that equal shards get exactly 1.
    total = jnp.where(drew, jnp.exp(log_total - lax.pmax(log_total, axis)), 0)
    share = total * lax.axis_size(axis) / jnp.maximum(lax.psum(total, axis), 1)
    weight = sampler_of(store).weights(store, place, beta, lambda least: lax.pmin(least, axis))
    return (share * weight).astype(jnp.float32)


def _log_total(store: Store, starts: Starts) -> Array:
    """Return the log of the mass of all that the shard can draw."""
    sampler, reserve = sampler_of(store), starts.reserve

    def by_pass() -> Array:
        return sampler.log_mass(store, all_drawable(store, starts), reserve)

    if needs_rows(store, starts):
        return by_pass()
    total = sampler.total_mass(store, reserve)
    if not needs_rejection(store, starts):
        return jnp.log(total)
    too_new = ring.at_ages(store, jnp.arange(reserve, dtype=jnp.int32)[:, None])
    rest = total - jnp.exp(sampler.log_mass(store, too_new))
    # Where the newest steps hold nearly all the mass, the difference is mostly rounding.
    return lax.cond(rest >= 1e-2 * total, lambda: jnp.log(rest), by_pass)
