"""What every sampler does."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

from replaybank.core.config import Config
from replaybank.core.records import Array
from replaybank.device.backend import Random
from replaybank.device.store.format import Store
from replaybank.device.store.ring import Place
from replaybank.device.store.stream import Stream


class Sampler(ABC):
    """A fixed rule for drawing steps. What it needs to remember, it keeps in the `Store`.

    A step's mass is in proportion to its chance. `reserve` asks for steps with that many stored ones after them,
    as the start of a full window has. The defaults here are those of a sampler that remembers nothing.
    """

    keeps_reserve = True
    """`draw` heeds `reserve`. If not, the caller rejects the steps that are too new."""

    def __init__(self, config: Config) -> None:
        self.config = config
        # The caller rejects draws that are off this period. It is 1 in a sampler that gives such steps no mass.
        self.ignored_period = config.sampler.period

    @abstractmethod
    def draw(self, store: Store, random: Random, count: int, reserve: int = 0) -> Place:
        """Draw steps independently. None is `ok` if there is nothing to draw."""

    @abstractmethod
    def masses(self, store: Store, place: Place, reserve: int = 0) -> Array:
        """Return the places' masses as float32, on a scale that may depend on them. 0 where not `ok`."""

    @abstractmethod
    def total_mass(self, store: Store, reserve: int = 0) -> Array:
        """Return the mass of all that `draw` can give, on a scale that depends on the options alone."""

    def log_mass(self, store: Store, place: Place, reserve: int = 0) -> Array:
        """Return the log of the places' joint mass, on the scale of `total_mass`."""
        return store.xp.log(self.masses(store, place, reserve).sum())

    def weights(
        self, store: Store, place: Place, beta: Any, least: Callable[[Array], Array] | None = None
    ) -> Array:
        """Return the importance weights of a batch, 0 where there is no step.

        `beta` is the call's, or None. If the batch is spread over shards, `least` finds a minimum among them.
        """
        return store.xp.astype(place.ok, store.xp.float32)

    def allocate(self, store: Store) -> None:  # noqa: B027
        """Add the sampler's arrays to an empty store."""

    def clear(self, store: Store) -> None:  # noqa: B027
        """Forget every step."""

    def after_write(self, store: Store, stream: Stream, since: Array, priority: Array) -> None:  # noqa: B027
        """Take in the steps just written, and forget the steps that they evicted.

        `since` is each entry's `SINCE`, None for items. `priority` is None unless the write gave priorities.
        """

    def rebuild(self, store: Store) -> None:  # noqa: B027
        """Recompute the sum tree, which a failed call may have left half changed."""

    def restore(self, store: Store, priorities: Array | None) -> None:  # noqa: B027
        """Take in the steps of a checkpoint. Their priorities are oldest first, env after env, then padding."""

    def included(self, store: Store, place: Place) -> Place:
        """Keep `ok` only the steps that are not excluded."""
        return place


def sampler_of(store: Store) -> Sampler:
    return store.format.sampler
