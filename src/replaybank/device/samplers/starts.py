"""Drawing only the steps that a read may start from, each with exactly its share of the sampler's mass."""

from typing import Any

from replaybank.core.records import Array
from replaybank.core.starts import Starts
from replaybank.device.backend import Backend, Random
from replaybank.device.samplers import sum_tree
from replaybank.device.samplers.base import sampler_of
from replaybank.device.samplers.by_priority import draw_by_mass
from replaybank.device.store import episodes, ring
from replaybank.device.store.format import Store
from replaybank.device.store.ring import Place


def allowed(store: Store, place: Place, starts: Starts) -> Place:
    """Keep `ok` only the steps that a read may start from, whatever the sampler."""
    if starts.episode:
        place = episodes.begins_finished_episode(store, place)
    if starts.before or starts.after:
        place = episodes.with_margin(store, place, starts.before, starts.after)
    return ring.only(place, place.age >= starts.reserve) if starts.reserve > starts.after else place


def needs_rows(store: Store, starts: Starts) -> bool:
    """Whether it takes a look at a row to tell if a step that the sampler drew may be given out."""
    return starts.depends_on_episodes or sampler_of(store).ignored_period > 1


def needs_rejection(store: Store, starts: Starts) -> bool:
    """Whether the sampler may draw steps that are not to be given out."""
    return needs_rows(store, starts) or (starts.reserve > 0 and not sampler_of(store).keeps_reserve)


def _drawable(store: Store, place: Place, starts: Starts) -> Place:
    return episodes.on_period(store, allowed(store, place, starts), sampler_of(store).ignored_period)


def all_drawable(store: Store, starts: Starts, first_row: Any = 0) -> Place:
    """Return the place of every row, `ok` if a draw of it is kept. This is a pass over the whole buffer."""
    rows = store.xp.arange(store.format.row_count) + first_row
    return _drawable(store, ring.at_rows(store, rows), starts)


def _ranked(xp: Backend, candidates: Place, ranks: Array) -> Place:
    """Return the candidates that have these ranks among those that are `ok`. A rank past the last is not `ok`."""
    upto = xp.cumsum(candidates.ok, 0, xp.int)
    index = xp.search(upto, ranks)
    return Place(ring.of_env(xp, candidates.env, index), xp.pick(candidates.age, index), ranks < upto[-1])


def _fill(xp: Backend, found: Place, candidates: Place) -> Place:
    """Put the candidates that are `ok` after the starts found so far, as far as there is room."""
    new = _ranked(xp, candidates, xp.arange(found.ok.shape[0]) - found.ok.sum(dtype=xp.int))
    return Place(xp.where(found.ok, found.env, new.env), xp.where(found.ok, found.age, new.age), new.ok)


def draw_starts(store: Store, random: Random, count: int, starts: Starts) -> Place:
    """Draw allowed starts. None is `ok` if there is nothing to draw.

    Rejection is exact, and so is a draw from all allowed starts. That pass over the buffer takes over once
    rejection has cost about as much, and does all the work where the backend cannot loop.
    """
    xp, sampler, reserve = store.xp, sampler_of(store), starts.reserve
    if not needs_rejection(store, starts):
        return sampler.draw(store, random, count, reserve)

    def candidates(random: Random, number: int) -> Place:
        return _drawable(store, sampler.draw(store, random, number, reserve), starts)

    def from_all(random: Random, turn: Any) -> Place:
        # `turn` is 0. Without this use of it, a compiler would move the pass out of its loop and always run it.
        masses = sampler.masses(store, all_drawable(store, starts, turn), reserve)
        return draw_by_mass(store, sum_tree.build(xp, masses), random, count)

    if not xp.can_loop():
        return from_all(random, 0)
    tries = max(4 * count, 1024)
    rounds = store.format.row_count // 8 // tries

    def wanting(found: Place) -> Array:
        return ~found.ok[count - 1] & (store.size.max() > starts.before + reserve)

    def reject(turn: Any, found: Place) -> Place:
        return _fill(xp, found, candidates(random.for_turn(turn), tries))

    def finish(turn: Any, found: Place) -> Place:
        return _fill(xp, found, from_all(random.for_turn(turn + rounds), turn))

    found = _ranked(xp, candidates(random, 3 * count + 16), xp.arange(count))
    # A loop's carry must keep its type. A lone env's number has neither the ages' shape nor their shard_map axes.
    found = Place(found.env + found.age * 0, found.age, found.ok)
    return xp.repeat_while(wanting, finish, xp.repeat_while(wanting, reject, found, rounds), 1)
