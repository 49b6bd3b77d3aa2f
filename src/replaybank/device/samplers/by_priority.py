"""`Prioritized` and `Weighted`: each row has a priority, and a mass in a sum tree."""

import math
from collections.abc import Callable
from typing import Any

from replaybank.core.config import Config
from replaybank.core.exclusion import as_stored, priority_of
from replaybank.core.options import Prioritized
from replaybank.core.records import Array
from replaybank.device.backend import Random, Tables
from replaybank.device.samplers import sum_tree
from replaybank.device.samplers.base import Sampler
from replaybank.device.store import episodes, ring
from replaybank.device.store.format import Store
from replaybank.device.store.frames import most_dropped
from replaybank.device.store.ring import Place
from replaybank.device.store.stream import Stream, both


def draw_by_mass(store: Store, levels: Tables, random: Random, count: int) -> Place:
    """Draw steps from a tree that has a leaf for each row."""
    place = ring.at_rows(store, sum_tree.draw(store.xp, levels, random, count))
    return ring.only(place, sum_tree.total(levels) > 0)


class ByPriority(Sampler):
    """Draws steps in proportion to `(priority + eps) ** alpha`. An excluded or off-period step has no mass."""

    keeps_reserve = False

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        options = config.prioritized("sampler")
        rule = options if isinstance(options, Prioritized) else Prioritized(alpha=1, beta=0, eps=0)
        self.alpha, self.beta, self.eps = rule.alpha, rule.beta, rule.eps
        self.period, self.ignored_period = options.period, 1

    def _mass(self, store: Store, stored: Array, place: Place) -> Array:
        drawable = episodes.on_period(store, place, self.period).ok & (stored >= 0)
        return self._mass_where(store, stored, drawable)

    def _mass_where(self, store: Store, priority: Array, drawable: Array) -> Array:
        xp, most = store.xp, 1e38 / store.format.row_count  # The cap keeps the total finite.
        return xp.where(drawable, xp.minimum(xp.power(priority + self.eps, self.alpha), most), 0)

    def allocate(self, store: Store) -> None:
        xp = store.xp
        length = store.format.row_count + xp.spare
        store.levels, store.priorities = sum_tree.empty(xp, length), xp.zeros((length,), xp.float32)
        store.largest_priority = xp.zeros((), xp.float32) + 1
        store.ignored_priorities = xp.zeros((), xp.int)

    def clear(self, store: Store) -> None:
        store.levels, (store.priorities,) = map(store.xp.erase, (store.levels, (store.priorities,)))

    def restore(self, store: Store, priorities: Array | None) -> None:
        assert priorities is not None
        xp, rows = store.xp, store.format.row_count
        place = ring.at_rows(store, xp.arange(rows))
        position = ring.of_env(xp, xp.cumsum(store.size), place.env) - 1 - place.age
        values = xp.where(place.ok, xp.pick(priorities, xp.where(place.ok, position, 0)), 0)
        store.priorities = xp.concatenate([values, xp.zeros((xp.spare,), xp.float32)])
        self.rebuild(store)

    def rebuild(self, store: Store) -> None:
        xp, rows = store.xp, store.format.row_count
        values = store.priorities[:rows]
        masses = self._mass(store, values, ring.at_rows(store, xp.arange(rows)))
        store.levels = sum_tree.build(xp, xp.concatenate([masses, xp.zeros((xp.spare,), xp.float32)]))
        store.largest_priority = xp.maximum(store.largest_priority, abs(values).max())

    def draw(self, store: Store, random: Random, count: int, reserve: int = 0) -> Place:
        return draw_by_mass(store, store.levels, random, count)

    def masses(self, store: Store, place: Place, reserve: int = 0) -> Array:
        return self._look_up(store, store.levels[0].reshape(-1), place)

    def priorities(self, store: Store, place: Place) -> Array:
        """Return the priorities of places in the stored form of `core.exclusion`, 0 where not `ok`."""
        return self._look_up(store, store.priorities, place)

    def included(self, store: Store, place: Place) -> Place:
        return ring.only(place, self.priorities(store, place) >= 0)

    def _look_up(self, store: Store, by_row: Array, place: Place) -> Array:
        xp = store.xp
        return xp.where(place.ok, xp.pick(by_row, xp.where(place.ok, ring.row_of(store, place), 0)), 0)

    def total_mass(self, store: Store, reserve: int = 0) -> Array:
        return sum_tree.total(store.levels)

    def weights(
        self, store: Store, place: Place, beta: Any, least: Callable[[Array], Array] | None = None
    ) -> Array:
        xp, mass = store.xp, self.masses(store, place)
        if not mass.shape[0]:
            return mass
        # In logarithms, because the ratio of two masses can be too small for float32.
        has_mass = mass > 0
        logs = xp.log(xp.where(has_mass, mass, math.inf))
        smallest = logs.min() if least is None else least(logs.min())
        return xp.where(has_mass, xp.exp((self.beta if beta is None else beta) * (smallest - logs)), 0)

    def _default(self, store: Store) -> Array:
        """Return the priority of a new step."""
        return store.largest_priority

    def _is_usable(self, values: Array, sizes: Array) -> Array:
        # A negative priority is nearly always a TD error whose `abs` was forgotten, so its size is taken.
        return sizes < math.inf

    def _screen(self, store: Store, values: Array, given: Array | None, stored: Array) -> tuple[Array, Array]:
        """Return the priorities that `values` stand for, and which of them are usable.

        Negative and unusable values are counted, if they were `given`. `largest_priority` grows only by `stored` steps.
        """
        xp, sizes = store.xp, abs(values)
        usable = self._is_usable(values, sizes)
        bad = both(~usable | (values < 0), given)
        store.ignored_priorities = store.ignored_priorities + bad.sum(dtype=xp.int)
        store.largest_priority = xp.maximum(store.largest_priority, xp.where(usable & stored, sizes, 0).max())
        return sizes, usable

    def after_write(self, store: Store, stream: Stream, since: Array, priority: Array) -> None:
        xp, format = store.xp, store.format
        place = ring.at_ages(store, stream.age)
        if stream.mask is not None:
            place = ring.only(place, stream.mask)
        values = xp.broadcast_to(self._default(store), place.ok.shape)
        if priority is not None:
            sizes, usable = self._screen(store, priority, stream.mask, place.ok)
            values = xp.where(usable, sizes, values)
        rows = ring.row_or_spare(store, place).reshape(-1)
        store.priorities = xp.put(store.priorities, rows, values.reshape(-1))
        drawable = place.ok if self.period == 1 else place.ok & (since % self.period == 0)
        mass = self._mass_where(store, values, drawable).reshape(-1)
        if dropped := most_dropped(format, stream.length):
            # Zero the mass of evicted steps, which lie just before the oldest step. `extend` can evict its own steps.
            count = min(dropped + stream.length * (stream.length > 1), format.slots)
            age = store.size + xp.arange(count)[:, None]
            # An age past 2**31 would be negative on JAX.
            gone = Place(place.env, age, (age >= 0) & (age < format.slots))
            rows = xp.concatenate([rows, ring.row_or_spare(store, gone).reshape(-1)])
            mass = xp.concatenate([mass, xp.zeros((count * format.envs,), xp.float32)])
        store.levels = sum_tree.assign(xp, store.levels, rows, mass)

    def set_priorities(self, store: Store, place: Place, given: Array, values: Array) -> None:
        """Set the priorities of flat places. Of repeated places the largest wins. Count bad values that are `given`."""
        xp = store.xp
        values, usable = self._screen(store, values, given, place.ok)
        place = ring.only(place, usable)
        rows = ring.row_or_spare(store, place)
        in_range = xp.where(place.ok, rows, 0)
        values = as_stored(xp, values, xp.pick(store.priorities, in_range) < 0)
        store.priorities = xp.set_largest(store.priorities, rows, xp.where(place.ok, values, 0))
        winners = xp.pick(store.priorities, in_range)
        store.levels = sum_tree.assign(xp, store.levels, rows, self._mass(store, winners, place))

    def set_excluded(self, store: Store, place: Place, excluded: Any) -> None:
        xp, rows = store.xp, ring.row_or_spare(store, place)
        values = as_stored(xp, priority_of(xp, self.priorities(store, place)), place.ok & excluded)
        store.priorities = xp.set_at(store.priorities, (rows,), values)
        # Read back, since a compiler would copy the priorities to keep the old ones for the tree.
        masses = self._mass(store, self.priorities(store, place), place)
        store.levels = sum_tree.assign(xp, store.levels, rows, masses)


class ByWeight(ByPriority):
    """Draws steps in proportion to the priorities themselves, with no importance weights."""

    weights = Sampler.weights

    def _default(self, store: Store) -> Array:
        return store.xp.full((), 1, store.xp.float32)

    def _is_usable(self, values: Array, sizes: Array) -> Array:
        return (values >= 0) & (sizes < math.inf)


def priorities_of(store: Store) -> ByPriority:
    """Like `sampler_of`, for a buffer that is known to keep priorities."""
    return store.format.sampler
