"""`Uniform` and `Recent`: a step's chance follows from its age."""

import math
from typing import Any

from replaybank.core.arguments import INDEX_LIMIT
from replaybank.core.config import Config
from replaybank.core.hindsight import geometric_below
from replaybank.core.records import Array
from replaybank.device.backend import Backend, Random
from replaybank.device.samplers import sum_tree
from replaybank.device.samplers.base import Sampler
from replaybank.device.store.format import Store
from replaybank.device.store.ring import Place, of_env


class Even(Sampler):
    """Draws each env's `newest` steps equally often."""

    def __init__(self, config: Config, newest: int = INDEX_LIMIT) -> None:
        super().__init__(config)
        self.newest = newest

    def _counts(self, store: Store, reserve: int) -> Array:
        """Return how many steps of each env can be drawn."""
        counts = store.xp.maximum(store.size - reserve, 0) if reserve else store.size
        return store.xp.minimum(counts, self.newest) if self.newest < store.format.slots else counts

    def draw(self, store: Store, random: Random, count: int, reserve: int = 0) -> Place:
        xp, counts = store.xp, self._counts(store, reserve)
        if store.format.envs == 1:
            total, position = counts, random.below(counts, (count,))
            env, age = xp.arange(1), position
        else:
            totals = xp.cumsum(counts)
            total = totals[-1]
            position = random.below(total, (count,))
            env = xp.search(totals, position)
            age = position - xp.pick(totals - counts, env)
        return Place(env, age + reserve if reserve else age, position < total)

    def masses(self, store: Store, place: Place, reserve: int = 0) -> Array:
        return store.xp.astype(place.ok & (place.age - reserve < self.newest), store.xp.float32)

    def total_mass(self, store: Store, reserve: int = 0) -> Array:
        return store.xp.astype(self._counts(store, reserve), store.xp.float32).sum()


class Decaying(Even):
    """Draws each env's `newest` steps in proportion to `exp(-rate * age)`."""

    def __init__(self, config: Config, newest: int, rate: float) -> None:
        super().__init__(config, newest)
        self.rate = rate

    def _env_masses(self, xp: Backend, counts: Array) -> Array:
        """Sum each env's geometric series, but for a factor that all share."""
        return xp.astype(-xp.expm1(-self.rate * xp.astype(counts, xp.float32)), xp.float32)

    def draw(self, store: Store, random: Random, count: int, reserve: int = 0) -> Place:
        xp, counts = store.xp, self._counts(store, reserve)
        env = sum_tree.draw(xp, sum_tree.build(xp, self._env_masses(xp, counts)), random, count)
        own = of_env(xp, counts, env)
        age = decaying_below(xp, random, xp.maximum(own, 1), self.rate, count)
        return Place(env, age + reserve, age < own)

    def _youngest(self, store: Store, place: Place, reserve: int) -> tuple[Array, Array]:
        """Return which places can be drawn, and the least age among those."""
        ok = place.ok & (place.age - reserve < self.newest)
        return ok, store.xp.where(ok, place.age, INDEX_LIMIT).min()

    def masses(self, store: Store, place: Place, reserve: int = 0) -> Array:
        # Measured from the youngest, so that they cannot all round to 0.
        xp, (ok, youngest) = store.xp, self._youngest(store, place, reserve)
        return xp.where(ok, xp.exp(-self.rate * xp.astype(place.age - youngest, xp.float32)), 0)

    def total_mass(self, store: Store, reserve: int = 0) -> Array:
        return self._env_masses(store.xp, self._counts(store, reserve)).sum() / -math.expm1(-self.rate)

    def log_mass(self, store: Store, place: Place, reserve: int = 0) -> Array:
        xp, youngest = store.xp, self._youngest(store, place, reserve)[1]
        return super().log_mass(store, place, reserve) - self.rate * xp.astype(youngest - reserve, xp.float32)


def decaying_below(xp: Backend, random: Random, limits: Array, rate: Any, count: int) -> Array:
    """Draw `count` integers below `limits`, which are 1 or more, in proportion to `exp(-rate * integer)`.

    One float picks a block of 4,096 and another the place in it, so that each has precision to spare.
    """
    shares = random.shares((2, count))
    block = geometric_below(xp, shares[0], limits, rate) & -4096
    return block + geometric_below(xp, shares[1], xp.minimum(limits - block, 4096), rate)
