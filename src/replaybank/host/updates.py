"""Checks of the priorities, masks and labels that writes and updates take."""

from typing import Any

import numpy as np

from replaybank.core.config import Config
from replaybank.core.episodes import LABEL, LABEL_HINT, label_shape, refuse_inner_steps, relabelled
from replaybank.core.leaves import MASK, PRIORITY, Shape, conform, to_numpy
from replaybank.core.returns import all_out
from replaybank.host.store.overwrite import FLAGS, flags_and_inner
from replaybank.host.store.store import Store


def check_priorities(name: str, values: np.ndarray) -> None:
    bad = values[~(np.isfinite(values) & (values >= 0))]
    if bad.size:
        raise ValueError(f"{name}: expected finite numbers of 0 or more, got {bad[0]}. Nothing was changed.")


def checked_priorities(config: Config, priority: Any, written: np.ndarray) -> np.ndarray:
    """Check the `priority` of a write whose mask is `written`. Return those of the entries that it stores."""
    config.prioritized("priority")
    values = conform(PRIORITY, priority, written.shape, "Give one for each entry.")[written]
    check_priorities("priority", values)
    return values


def update_mask(mask: Any, shape: Shape) -> np.ndarray:
    """Check the mask of an update of ids that lead with `shape`, and give it that shape."""
    array = to_numpy("mask", mask)
    hint = "Give one for each id, or one for the whole call."
    return np.broadcast_to(conform(MASK, array, shape if array.ndim else (), hint), shape)


def new_labels(store: Store, ids: np.ndarray, terminated: Any) -> dict[int, np.ndarray]:
    """Check the `terminated` of an update, and return it as values for `overwrite`. The caller holds the lock."""
    number, agents = store.layout.at.terminated[0], store.layout.agents
    given = conform(LABEL, terminated, label_shape(terminated, ids.shape, agents), LABEL_HINT)
    given = np.broadcast_to(given, ids.shape + store.layout.fields[number].shape)
    flags, inner = flags_and_inner(store, ids)
    refuse_inner_steps(inner)
    labels = {FLAGS: relabelled(np, flags, all_out(given, ids.ndim)).astype(np.uint8)}
    return labels | {number: given} if agents else labels
