"""Checking that a store or a read fits in the device's memory, and sizing the rings of frames."""

from typing import Any

from replaybank.core.arguments import whole_number
from replaybank.core.config import Config
from replaybank.core.errors import warn
from replaybank.core.memory import TooLarge, require_memory
from replaybank.core.records import Array
from replaybank.device.store import ring
from replaybank.device.store.format import NEXT_FRAME, OBS_FRAME, Format, Store

_STEP_BYTES = 32  # About what a read takes to find one step, and to give its id, weight and mask.


def fitted_at_most(format: Format) -> int:
    """Return the largest `episode_length` that "fit" picks. It was also the default before release 0.3.0."""
    return 16 * format.depth


def checked_option(episode_length: Any) -> int | str | None:
    """Check the `episode_length` of `load` or `from_dataset`."""
    if isinstance(episode_length, str) and episode_length != "fit":
        raise ValueError(f'episode_length: expected a number of steps or "fit", got {episode_length!r}.')
    if episode_length is None or isinstance(episode_length, str):
        return episode_length
    return whole_number("episode_length", episode_length)


def warn_if_stacks_save_nothing(config: Config) -> None:
    if config.episode_length is None and _has_stacks(config.frame_stack):
        warn(
            "frame_stack saves no memory without episode_length, because the buffer keeps room for episodes of one "
            "step. Give the typical length of your episodes as episode_length=, or 1 to keep that room."
        )


def _has_stacks(option: Any) -> bool:
    return option > 1 if isinstance(option, int) else any(_has_stacks(below) for _, below in option)


def require_storage(format: Format, nbytes: int, available: int | None, memory: str) -> None:
    """Refuse a store of `nbytes` if the `memory` that is named has less `available`."""
    if available is None or nbytes <= available:
        return
    ways = "Lower the capacity, store images as uint8, or use a host buffer, which has compress= and folder=."
    if format.depth:
        ways = (
            "Give the typical length of your episodes as episode_length=, so that each observation is stored once, "
            f"and frame_stack= if they are stacks (now episode_length={format.config.episode_length}). {ways}"
        )
    sizes = f"that fits in {available:,} bytes of {memory}, got {nbytes:,} bytes"
    raise TooLarge(f"capacity: expected storage {sizes}. {ways}", nbytes, available)


def require_room(store: Store, what: str, count: int, nbytes: int = 0, steps: int = 1) -> None:
    """Refuse a read that the device cannot hold: `count` results of `nbytes`, each of which looks at `steps` steps."""
    if (total := count * (nbytes + steps * _STEP_BYTES)) > store.xp.memory:
        require_memory(total, store.xp.memory, what)


def frame_sources(store: Store, format: Format) -> Array:
    """For each row of a table of frames in a format with more room, return the row of the store's that goes there.

    Each env's ring is unrolled at the start of its longer one, oldest frame first.
    """
    xp, old = store.xp, store.format
    slot, first = xp.arange(format.frame_slots), xp.arange(old.envs)[:, None] * old.frame_slots
    sources = first + xp.advance(store.frame_head[:, None], slot, old.frame_slots)
    sources = xp.where(slot < old.frame_slots, sources, old.frame_count).reshape(-1)
    spare_rows = xp.full((len(store.frames[0]) - old.frame_count,), old.frame_count, xp.int)
    return xp.concatenate([sources, spare_rows])


def unroll(store: Store) -> None:
    """Make the rows and counters refer to the frames where `frame_sources` puts them."""
    xp, format = store.xp, store.format
    rows, columns = xp.arange(format.row_count), [OBS_FRAME, NEXT_FRAME][: 1 + (format.depth > 1)]
    oldest = ring.of_env(xp, store.frame_head, ring.at_rows(store, rows).env)
    pointers = format.rows.read(xp, store.rows, columns, rows, False)
    moved = {column: xp.retreat(pointers[i], oldest, format.frame_slots) for i, column in enumerate(columns)}
    store.rows = format.rows.write(xp, store.rows, rows, moved)
    store.frame_head, store.lapped = store.frame_head * 0 + format.frame_slots, store.lapped & False
