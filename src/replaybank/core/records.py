"""What goes into a buffer and what comes out."""

import dataclasses
import sys
import threading
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import optree

Array: TypeAlias = Any
"""A NumPy array on the host, a JAX array on JAX."""

Tree: TypeAlias = Any
"""Any nesting of dicts, tuples, lists and NamedTuples over arrays."""

NAMESPACE = "replaybank"
"""The optree namespace in which the records are pytrees."""


class Step(NamedTuple):
    """One environment step.

    Attributes:
        obs: The observation that the action was chosen on.
        action: The action taken.
        reward: A scalar, or a vector for several agents or objectives. Stored as float32.
        next_obs: The observation that the action produced, also on an episode's last step.
        terminated: The episode ended, and nothing follows `next_obs`.
        truncated: The episode was stopped from outside, as by a time limit.
        extras: Anything else that belongs to the step.
    """

    obs: Tree
    action: Tree
    reward: Array
    next_obs: Tree
    terminated: Array
    truncated: Array = False
    extras: Tree = None


_unknown_to_jax: list[type] = []
_registering = threading.Lock()


def register_with_jax() -> None:
    """Make the records JAX pytrees if JAX is loaded. Never imports it."""
    register = getattr(sys.modules.get("jax.tree_util"), "register_dataclass", None)
    if register is None:
        return
    with _registering:
        while _unknown_to_jax:
            cls = _unknown_to_jax[-1]
            register(cls, [field.name for field in dataclasses.fields(cls)], [])
            _unknown_to_jax.pop()


class Record:
    """Base of the dataclasses that the library returns. Decorate a subclass with `pytree`."""

    __slots__ = ()

    def __post_init__(self) -> None:
        # JAX may be imported at any time after this module.
        if _unknown_to_jax and "jax" in sys.modules:
            register_with_jax()

    def __reduce__(self: Any) -> tuple[Any, ...]:
        """Unpickle through the constructor, and so through `__post_init__`."""
        return type(self), tuple(getattr(self, name) for name in self.__dataclass_fields__)


def pytree(cls: type[Any]) -> Any:
    """Make a `Record` dataclass a pytree for optree now, and for JAX once that is loaded."""
    names = tuple(field.name for field in dataclasses.fields(cls))
    optree.register_pytree_node(
        cls,
        lambda record: ([getattr(record, name) for name in names], None, names),
        lambda _, children: cls(*children),
        namespace=NAMESPACE,
    )
    _unknown_to_jax.append(cls)
    register_with_jax()
    return cls


@pytree
@dataclass(slots=True, eq=False)
class Batch(Record):
    """Independent items. Every leaf leads with the batch axis.

    Attributes:
        data: The items, in the structure that was added.
        ids: Opaque names of the items, to pass back to the buffer.
        weight: Importance weights, float32: 1 under uniform sampling, 0 where `mask` is False.
        mask: False where there is no item. The data there is zero.
    """

    data: Tree
    ids: Array
    weight: Array
    mask: Array


@pytree
@dataclass(slots=True, eq=False)
class Transitions(Record):
    """Steps, ready for `target = reward + discount * value(next_obs)`.

    Attributes:
        obs: The observation of the step drawn.
        action: Its action.
        reward: The discounted sum of `steps` rewards, float32.
        next_obs: The observation after the last step of the sum.
        terminated: The last step of the sum terminated its episode.
        done: The episode ends there, by a termination, a truncation or a cut.
        discount: `gamma ** steps`, or 0 after a termination. Has the shape of `reward`.
        steps: How many steps the sum took, int32, at most `n_step`.
        extras: The extras of the step drawn.
        ids: Opaque names of the steps drawn, to pass back to the buffer.
        weight: Importance weights, float32: 1 under uniform sampling, 0 where `mask` is False.
        mask: False where there is no step. The data there is zero.
    """

    obs: Tree
    action: Tree
    reward: Array
    next_obs: Tree
    terminated: Array
    done: Array
    discount: Array
    steps: Array
    extras: Tree
    ids: Array
    weight: Array
    mask: Array


@pytree
@dataclass(slots=True, eq=False)
class Windows(Record):
    """Runs of consecutive steps of one env each. Leaves are `[batch, length, ...]` unless said.

    Attributes:
        data: The rows, or a `Step` from a `ReplayBuffer`.
        first: The step is the first of its episode.
        done: The step is the last of its episode.
        ids: Opaque names of the steps, for `update`.
        start: `[batch]`: the id that was drawn, for `update_priorities`, even if the window was moved.
        weight: `[batch]`: importance weights, float32.
        mask: False on padding. The data there is zero.
    """

    data: Tree
    first: Array
    done: Array
    ids: Array
    start: Array
    weight: Array
    mask: Array
