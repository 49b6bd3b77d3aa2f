"""What goes into a buffer and what comes out."""

import dataclasses
import sys
import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, Self, TypeAlias, TypeVar

import optree

from replaybank.core.hints import ArrayT, NewArrayT

Array: TypeAlias = Any
"""An array of any runtime, in code that they share. A runtime's own signatures name its own type.

The fields of a `Step` have this type too: they may be numbers or lists in a write, and are arrays in a read.
"""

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
        terminated: The episode ended, and nothing follows `next_obs`. In the shape of a vector `reward`, it says
            which agents are out after the step, and the episode ends when all are.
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


def _register_jax(cls: Any) -> None:
    sys.modules["jax.tree_util"].register_dataclass(cls, list(cls.__dataclass_fields__), [])


_is_compiling: Callable[[], bool] = bool
"""Whether `torch.compile` is tracing the caller. Until PyTorch is loaded this is `bool`, which gives False."""


def _register_torch(cls: Any) -> None:
    global _is_compiling
    _is_compiling = sys.modules["torch.compiler"].is_dynamo_compiling
    trees, names = sys.modules["torch.utils._pytree"], tuple(cls.__dataclass_fields__)
    if cls in trees.SUPPORTED_NODES:  # The user's program has registered it already.
        return

    def flatten(record: Any) -> tuple[list[Any], list[str]]:
        # To PyTorch None is a leaf, so `tree_map(torch.as_tensor, batch)` would fail on absent extras.
        present = [name for name in names if getattr(record, name) is not None]
        return [getattr(record, name) for name in present], present

    def flatten_with_keys(record: Any) -> tuple[list[Any], list[str]]:
        children, present = flatten(record)
        return list(zip(map(trees.GetAttrKey, present), children, strict=True)), present

    def unflatten(children: Any, present: list[str]) -> Any:
        values = dict(zip(present, children, strict=True))
        return cls(*[values.get(name) for name in names])

    trees.register_pytree_node(
        cls,
        flatten,
        unflatten,
        serialized_type_name=f"replaybank.{cls.__name__}",
        flatten_with_keys_fn=flatten_with_keys,
    )


_REGISTER = {"jax": _register_jax, "torch": _register_torch}
_waiting: dict[str, list[type]] = {framework: [] for framework in _REGISTER}
_registering = threading.Lock()

unregistered: list[str] = []
"""The module names of the frameworks that do not know every record as a pytree yet. Changed only in place.

Code that makes a record without its constructor calls `register_with_frameworks` while this is not empty.
The call does nothing unless one of these names is in `sys.modules`, so such code may test that first.
"""


def register_with_frameworks() -> None:
    """Make the records pytrees of JAX and of PyTorch, if they are loaded. Imports neither."""
    for framework in unregistered:
        if framework in sys.modules:
            _register_with_loaded()
            return


def _is_loaded(framework: str) -> bool:
    """A module enters `sys.modules` when its import begins, which may still be going on in another thread."""
    spec = getattr(sys.modules.get(framework), "__spec__", None)
    return spec is not None and not getattr(spec, "_initializing", False)


def _register_with_loaded() -> None:
    # torch.compile cannot trace a lock. The next record that is made outside it does the work.
    compiler = sys.modules.get("torch.compiler")
    if hasattr(compiler, "is_dynamo_compiling") and sys.modules["torch.compiler"].is_dynamo_compiling():
        return
    with _registering:
        for framework in [name for name in unregistered if _is_loaded(name)]:
            while _waiting[framework]:
                _REGISTER[framework](_waiting[framework].pop())
            unregistered.remove(framework)


class Record:
    """Base of the dataclasses that the library returns. Decorate a subclass with `pytree`."""

    __slots__ = ()

    def __post_init__(self) -> None:
        # A framework may be imported at any time after this module. But compiled code that looked at `sys.modules`
        # would check all of its entries on every call, for 700 us, and compile again after any import.
        if not _is_compiling() and unregistered:
            register_with_frameworks()

    def __reduce__(self: Any) -> tuple[Any, ...]:
        """Unpickle through the constructor, and so through `__post_init__`."""
        return type(self), tuple(getattr(self, name) for name in self.__dataclass_fields__)

    def replace(self, **fields: Any) -> Self:
        """Return a record with these fields replaced. It shares the others with this one."""
        names = self.__dataclass_fields__  # type: ignore[attr-defined]
        for name in fields:
            if name not in names:
                raise TypeError(
                    f"replace: expected fields of {type(self).__name__} ({', '.join(names)}), got {name!r}."
                )
        return type(self)(*[fields[name] if name in fields else getattr(self, name) for name in names])

    def map(self, function: Callable[[Array], Any]) -> Any:
        """Return a record of `function(array)` for every array in this one, `ids` and `mask` included."""
        # A type checker cannot say "this class, with other arrays". So each record declares the method again.
        tree_map: Any = optree.tree_map
        return tree_map(function, self, namespace=NAMESPACE)

    def pin_memory(self) -> Self:
        """Return a record whose CPU tensors are in pinned memory, as `DataLoader(pin_memory=True)` asks.

        Other arrays stay as they are.
        """
        return self.map(lambda leaf: leaf.pin_memory() if getattr(leaf, "is_cpu", False) else leaf)


RecordClass = TypeVar("RecordClass", bound=type[Any])


def pytree(cls: RecordClass) -> RecordClass:
    """Make a `Record` dataclass a pytree for optree now, and for JAX and PyTorch once they are loaded."""
    names = tuple(field.name for field in dataclasses.fields(cls))
    optree.register_pytree_node(
        cls,
        lambda record: ([getattr(record, name) for name in names], None, names),
        lambda _, children: cls(*children),
        namespace=NAMESPACE,
    )
    with _registering:
        for classes in _waiting.values():
            classes.append(cls)
        unregistered[:] = _waiting
    register_with_frameworks()
    return cls


@pytree
@dataclass(slots=True, eq=False)
class Batch(Record, Generic[ArrayT]):
    """Independent items. Every leaf leads with the batch axis.

    Attributes:
        data: The items, in the structure that was added.
        ids: Opaque names of the items, to pass back to the buffer.
        weight: Importance weights, float32: 1 under uniform sampling, 0 where `mask` is False.
        mask: False where there is no item. The data there is zero.
    """

    data: Tree
    ids: ArrayT
    weight: ArrayT
    mask: ArrayT

    if TYPE_CHECKING:

        def map(self, function: Callable[[Any], NewArrayT]) -> "Batch[NewArrayT]":
            """Return a record of `function(array)` for every array in this one."""


@pytree
@dataclass(slots=True, eq=False)
class Transitions(Record, Generic[ArrayT]):
    """Steps, ready for `target = reward + discount * value(next_obs)`.

    Attributes:
        obs: The observation of the step drawn.
        action: Its action.
        reward: The discounted sum of `steps` rewards, float32.
        next_obs: The observation after the last step of the sum.
        terminated: The last step of the sum terminated its episode. With a flag for each agent: that agent's
            sum had a termination, and stopped there.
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
    reward: ArrayT
    next_obs: Tree
    terminated: ArrayT
    done: ArrayT
    discount: ArrayT
    steps: ArrayT
    extras: Tree
    ids: ArrayT
    weight: ArrayT
    mask: ArrayT

    if TYPE_CHECKING:

        def map(self, function: Callable[[Any], NewArrayT]) -> "Transitions[NewArrayT]":
            """Return a record of `function(array)` for every array in this one."""


@pytree
@dataclass(slots=True, eq=False)
class Windows(Record, Generic[ArrayT]):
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
    first: ArrayT
    done: ArrayT
    ids: ArrayT
    start: ArrayT
    weight: ArrayT
    mask: ArrayT

    if TYPE_CHECKING:

        def map(self, function: Callable[[Any], NewArrayT]) -> "Windows[NewArrayT]":
            """Return a record of `function(array)` for every array in this one."""


@pytree
@dataclass(slots=True, eq=False)
class Chunks(Record, Generic[ArrayT]):
    """Fields of steps, each at offsets of its own from the step that was drawn.

    Attributes:
        data: For each path of `offsets`, its field or subtree. Leaves are `[batch, offsets, ...]`, or
            `[batch, ...]` where the offset was one integer.
        valid: For each path, one array, `[batch, offsets]` or `[batch]`: False on padding.
        ids: `[batch]`: the steps at offset 0, to pass back to the buffer.
        weight: Importance weights, float32: 1 under uniform sampling, 0 where `mask` is False.
        mask: `[batch]`: False where there is no step. The data there is zero, and nothing is valid.
    """

    data: dict[str, Tree]
    valid: dict[str, ArrayT]
    ids: ArrayT
    weight: ArrayT
    mask: ArrayT

    if TYPE_CHECKING:

        def map(self, function: Callable[[Any], NewArrayT]) -> "Chunks[NewArrayT]":
            """Return a record of `function(array)` for every array in this one."""
