"""The arrays that a `Reader` can make for a batch of steps."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Literal

import optree

from replaybank.core.leaves import BOOL, FLOAT32, INT32, Field
from replaybank.core.records import NAMESPACE, Batch, Transitions, Tree
from replaybank.core.steps import ENDS
from replaybank.host.store.row_format import RowFormat


@dataclass(frozen=True)
class Output:
    """One array of a read, with an entry for each step. The entry of a step that is gone is zero.

    A read may take an n-step sum from each step. `"next_obs"` and `"flag"` are then those of the sum's last step.

    Attributes:
        kind: What it holds.
        field: The shape and dtype of an entry.
        place: For `"field"` and `"reward sum"`, an offset in the row. For `"obs"` and `"next_obs"`, the number of a
            leaf of the observation. For `"flag"`, the bits of which any must be set.
    """

    kind: Literal[
        "field",
        "reward sum",
        "obs",
        "next_obs",
        "flag",
        "first",
        "discount",
        "steps",
        "mask",
        "weight",
        "ids",
    ]
    field: Field
    place: int = 0


DONE = Output("flag", Field("done", (), BOOL), ENDS)
FIRST = Output("first", Field("first", (), BOOL))
MASK = Output("mask", Field("mask", (), BOOL))
WEIGHT = Output("weight", Field("weight", (), FLOAT32))
IDS = Output("ids", Field("ids", (2,), INT32))


def _by_number(row_format: RowFormat) -> dict[int, Output]:
    fields = row_format.fields
    outputs = {number: Output("flag", fields[number], bit) for number, bit in row_format.flags.items()}
    outputs |= {number: Output("field", fields[number], at) for number, at in row_format.offsets.items()}
    for place, leaf in enumerate(row_format.observations):
        outputs[leaf.obs] = Output("obs", fields[leaf.obs], place)
        outputs[leaf.next_obs] = Output("next_obs", fields[leaf.next_obs], place)
    return outputs


def stored(row_format: RowFormat) -> Tree:
    """Choose everything that was added, in its structure."""
    outputs = _by_number(row_format)
    return row_format.layout.join(outputs[number] for number in range(len(row_format.layout.fields)))


@cache  # The engine keeps a reader for each function.
def numbered(numbers: tuple[int, ...]) -> Callable[[RowFormat], Tree]:
    """Choose fields by their numbers in the layout. -2 is `FIRST`, and -1 `DONE`."""

    def choose(row_format: RowFormat) -> Tree:
        outputs = _by_number(row_format) | {-2: FIRST, -1: DONE}
        return [outputs[number] for number in numbers]

    return choose


@cache
def at_path(path: str) -> Callable[[RowFormat], Tree]:
    """Choose the field or subtree that a path such as `obs/pixels` names."""
    return lambda row_format: optree.tree_map(
        _by_number(row_format).__getitem__, row_format.paths.numbers(path), namespace=NAMESPACE
    )


def batch(row_format: RowFormat) -> Batch:
    return Batch(stored(row_format), IDS, WEIGHT, MASK)


def transitions(row_format: RowFormat) -> Transitions:
    step = stored(row_format)
    return Transitions(
        obs=step.obs,
        action=step.action,
        reward=Output("reward sum", step.reward.field, step.reward.place),
        next_obs=step.next_obs,
        terminated=step.terminated,
        done=DONE,
        discount=Output("discount", step.reward.field),
        steps=Output("steps", Field("steps", (), INT32)),
        extras=step.extras,
        ids=IDS,
        weight=WEIGHT,
        mask=MASK,
    )


def window_rows(row_format: RowFormat) -> Tree:
    """Choose the fields of `Windows` that have an entry for each step."""
    return stored(row_format), FIRST, DONE, IDS, MASK
