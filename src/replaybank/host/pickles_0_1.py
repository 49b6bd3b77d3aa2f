"""Reading the pickles of release 0.1.0, which hold that release's internal objects.

Such a pickle names classes that no longer exist. `pickle.load` finds stand-ins for them, which only hold attributes,
in `packing`, `storage`, `samplers`, `store` and `views`. The functions here turn the old arrays into today's form.
In that release:

- `rows` was uint8 `[envs * span, width]`, and a step lay in its env's row `id % span`. After its header a row had the
  bytes of a checkpoint's record. A header was `since` (int32), flags (uint8) and padding, and for a step also `age`
  (uint16) and the entries of `spill` that anchor `obs` and `next_obs` (int32 each).
- `cursors` had a row for each env: its next id, its size, and in column 5 the `since` of its next step.
- Priorities lay at `env * slots + id % slots`. Steps from `known[env]` on had yet to get the largest one.
"""

from typing import Any

import numpy as np

from replaybank.checkpoint import blocks
from replaybank.checkpoint.manifest import Description
from replaybank.core.config import Config
from replaybank.core.ids import first_ids
from replaybank.host.pickles import damaged, described, make_form

_OLD_ATTRIBUTES = ("_config", "_generator", "_lock", "_sampler", "_storage", "_store")


def upgraded(kind: str, state: dict[str, Any]) -> dict[str, Any]:
    """Return the attributes of an old buffer with `_engine`, as a form, in place of the old insides."""
    rest = {name: value for name, value in state.items() if name not in _OLD_ATTRIBUTES}
    config, store = state["_config"], state.get("_store")
    generator = int(state["_generator"][0]) if "_generator" in state else 0
    if store is None:
        return rest | {"_engine": make_form(Description.empty(kind, config, generator=generator))}
    try:
        return rest | {"_engine": _form(kind, config, store, state.get("_sampler"), generator)}
    except IndexError:
        raise damaged("it refers to data that it does not hold") from None


def _form(kind: str, config: Config, store: Any, sampler: Any, generator: int) -> dict[str, Any]:
    if (
        len(store.cursors) != config.envs
        or len(store.rows) % config.envs
        or len(store.rows) < config.capacity
    ):
        raise damaged("its arrays do not fit its capacity")
    heads, sizes, next_since = (store.cursors[:, column] for column in (0, 1, 5))
    largest = float(sampler.settings[2]) if hasattr(sampler, "settings") else 1.0
    counts = {"written": heads - first_ids(config.envs), "sizes": sizes, "next_since": next_since}
    saved = described(
        kind, config, store.layout, counts | {"largest_priority": largest, "generator": generator}
    )
    table = blocks.divide_into_blocks(saved.written, saved.sizes, config.slots, saved.records.width)
    pieces = []
    for number in range(len(table)):
        block = table[number : number + 1]
        pieces.append(
            (number, number + 1, saved.records.join(block, *_block(store, saved, block[0])).tobytes())
        )
    priorities = None
    if hasattr(sampler, "settings"):
        envs, steps = blocks.steps_of(table)
        ids = first_ids(config.envs)[envs] + steps
        kept = sampler.priorities[envs * config.slots + ids % config.slots]
        priorities = np.where(ids < sampler.known[envs], kept, np.float32(largest))
    return make_form(saved, table, pieces, priorities)


def _block(store: Any, saved: Description, block: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return a block's records and its whole observations."""
    env, start, count = block[[blocks.ENV, blocks.START, blocks.COUNT]].tolist()
    layout, span = saved.records, len(store.rows) // saved.config.envs
    ring, first = store.rows[env * span : (env + 1) * span], int(first_ids(saved.config.envs)[env]) + start
    rows = ring[(first + np.arange(count)) % span]
    if not layout.episodic:
        return rows, rows[:0, :0]
    header = 16 if layout.depth else 8
    records = np.concatenate([rows[:, : blocks.HEADER], rows[:, header:]], axis=1)
    if not layout.depth:
        return records, rows[:0, :0]

    anchors, next_anchors = rows[:, 8:16].copy().view(np.int32).T
    is_whole = anchors != np.append(ring[(first - 1) % span, 12:16].copy().view(np.int32), next_anchors[:-1])
    is_oldest = start == saved.written[env] - saved.sizes[env]
    is_whole[0] |= is_oldest
    records[is_whole, blocks.FLAGS] |= blocks.WHOLE_OBS
    records[(next_anchors >= 0) & (next_anchors != anchors), blocks.FLAGS] |= blocks.WHOLE_NEXT
    steps, is_next = blocks.whole_places(records)
    entries = np.where(is_next, next_anchors[steps], anchors[steps])
    wholes = np.zeros((len(steps), layout.whole_width), np.uint8)
    wholes[entries >= 0] = store.spill[entries[entries >= 0]]
    if is_oldest:  # Its frames may lie partly in an anchor, and partly in the rows of steps that have left.
        age, frames = int(rows[0, 6:8].copy().view(np.uint16)[0]), []
        for (frame, at), (stack, whole) in zip(layout.frames, layout.wholes, strict=True):
            for part in range(parts := stack.shape[0]):
                if anchors[0] >= 0 and age + part < parts:
                    source = store.spill[anchors[0], whole + (age + part) * frame.nbytes :]
                else:
                    source = ring[(first - parts + part) % span, at - blocks.HEADER + header :]
                frames.append(source[: frame.nbytes])
        wholes[0] = np.concatenate(frames)
    return records, wholes
