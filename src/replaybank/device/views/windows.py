"""Windows: drawing the starts that `boundaries` allows, and reading from them."""

from typing import Any

from replaybank.core.records import Array, Windows
from replaybank.device.backend import Backend, Random
from replaybank.device.samplers import sum_tree
from replaybank.device.samplers.by_priority import draw_by_mass
from replaybank.device.store import ring
from replaybank.device.store.episodes import behind, in_episode
from replaybank.device.store.format import Store
from replaybank.device.store.reading import DONE, FIRST, read_fields
from replaybank.device.store.ring import Place
from replaybank.device.unbuilt import refuse_unbuilt_boundaries


def reserve_of(length: int, boundaries: str) -> int:
    """Return how many stored steps must come after a window's start."""
    refuse_unbuilt_boundaries(boundaries)
    return 0 if boundaries == "pad" else length - 1


def needs_rejection(store: Store, length: int, boundaries: str) -> bool:
    """Whether the sampler may draw starts that are not allowed."""
    heeded = store.format.sampler.keeps_reserve and boundaries != "within"
    return reserve_of(length, boundaries) > 0 and not heeded


def allowed(store: Store, start: Place, length: int, boundaries: str) -> Place:
    """Keep `ok` only the starts that `boundaries` allows."""
    refuse_unbuilt_boundaries(boundaries)
    if boundaries == "within":
        return Place(start.env, start.age, in_episode(store, ring.later(start, length - 1), length - 1).ok)
    return start if boundaries == "pad" else ring.only(start, start.age >= length - 1)


def all_allowed(store: Store, length: int, boundaries: str, first_row: Any = 0) -> Place:
    """Return the place of every row, `ok` if it is an allowed start. This is a pass over the whole buffer."""
    rows = store.xp.arange(store.format.row_count) + first_row
    return allowed(store, ring.at_rows(store, rows), length, boundaries)


def _fill(xp: Backend, found: Place, candidates: Place) -> Place:
    """Put the candidates that are `ok` after the starts found so far. The last place takes what is left over."""
    count = found.ok.shape[0] - 1
    upto = found.ok.sum(dtype=xp.int) + xp.cumsum(candidates.ok, 0, xp.int)
    index = (xp.where(candidates.ok, xp.minimum(upto - 1, count), count),)
    env = xp.set_at(found.env, index, xp.broadcast_to(candidates.env, upto.shape))
    age = xp.set_at(found.age, index, candidates.age)
    return Place(env, age, xp.arange(count + 1) < xp.minimum(upto[-1], count))


def draw_starts(store: Store, random: Random, count: int, length: int, boundaries: str) -> Place:
    """Draw allowed starts, each with exactly its share.

    Rejection is exact, and so is a draw from all allowed starts. That pass over the buffer takes over once
    rejection has cost about as much, and does all the work where the backend cannot loop.
    """
    xp, sampler, reserve = store.xp, store.format.sampler, reserve_of(length, boundaries)
    if not needs_rejection(store, length, boundaries):
        return sampler.draw(store, random, count, reserve)

    def candidates(random: Random, number: int) -> Place:
        return allowed(store, sampler.draw(store, random, number, reserve), length, boundaries)

    def from_all(random: Random, turn: Any) -> Place:
        # `turn` is 0. Without this use of it, a compiler would move the pass out of its loop and always run it.
        masses = sampler.masses(store, all_allowed(store, length, boundaries, turn), reserve)
        return draw_by_mass(store, sum_tree.build(xp, masses), random, count)

    if not xp.can_loop():
        return from_all(random, 0)
    tries = max(4 * count, 1024)
    rounds = store.format.row_count // 8 // tries

    def wanting(found: Place) -> Array:
        return ~found.ok[count - 1] & (store.size.max() >= length)

    def reject(turn: Any, found: Place) -> Place:
        return _fill(xp, found, candidates(random.for_turn(turn), tries))

    def finish(turn: Any, found: Place) -> Place:
        return _fill(xp, found, from_all(random.for_turn(turn + rounds), turn))

    none = Place(*[xp.zeros((count + 1,), dtype) for dtype in (xp.int, xp.int, xp.bool)])
    found = _fill(xp, none, candidates(random, 3 * count + 16))
    if not xp.surely(found.ok[count - 1]):
        found = xp.repeat_while(wanting, finish, xp.repeat_while(wanting, reject, found, rounds), 1)
    return Place(found.env[:count], found.age[:count], found.ok[:count])


def read_windows(store: Store, start: Place, ids: Array, length: int, boundaries: str, beta: Any) -> Windows:
    """Read the window of each allowed start, which has the given id."""
    xp, format = store.xp, store.format
    offsets = xp.arange(length)
    place = ring.spread(start, offsets)
    if boundaries == "pad":
        place = in_episode(store, place, offsets)
    elif boundaries == "align_end":
        end = ring.later(start, in_episode(store, place, offsets).ok.sum(axis=-1, dtype=xp.int) - 1)
        place = ring.spread(ring.later(end, -xp.minimum(behind(store, end), length - 1)), offsets)
    numbers = range(format.field_count)
    found = read_fields(store, place, [*numbers, FIRST, DONE], runs=boundaries != "pad")
    data = format.nesting.join([found[number] for number in numbers])
    weight = format.sampler.weights(store, start, beta)
    return Windows(data, found[FIRST], found[DONE], ring.ids_of(store, place), ids, weight, place.ok)
