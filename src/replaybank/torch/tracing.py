"""Recording a call of the engine as two graphs of PyTorch's operations, a head and a tail.

The head works out indices and values. A write's tail is its deferred writes (see `changes`), which can be repeated if
Ctrl-C stops them. A read's tail is its large gathers. They stay out of a CUDA graph, whose results must be copied.
"""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import optree
import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Node

from replaybank.core.nesting import map_leaves
from replaybank.core.records import NAMESPACE
from replaybank.device.backend import Carry
from replaybank.device.store.format import Store
from replaybank.torch import storage
from replaybank.torch.backend import TorchBackend
from replaybank.torch.changes import Write, writes_of
from replaybank.torch.random import Random

LARGE_BYTES = 1 << 18
"""A gather of this much costs more than the call that starts it."""
_RESHAPES = (torch.ops.aten.clone.default, torch.ops.aten._unsafe_view.default)


class Part(NamedTuple):
    """A head or a tail, with the numbers of the program's values that are its inputs."""

    graph: GraphModule
    takes: list[int]


class Program(NamedTuple):
    """A recorded call. Its tensors are numbered in this order: `state`, inputs, the head's outputs, the tail's.

    Attributes:
        state: The call's constant tensors, the store's tensors and the random counter.
        results: The numbers of the tensors that the call returns.
        structure: How those tensors are nested.
        unsure: For a draw that rejects starts, the number of a flag. If it is set, the first try found too few
            starts: the results are void, and the random counter has not moved.
        nbytes: An upper bound on the memory that the head allocates.
        options: The settings of Inductor that suit the call's size.
    """

    writes: bool
    state: list[Tensor]
    head: Part
    tail: Part
    results: list[int]
    structure: optree.PyTreeSpec
    unsure: int | None
    nbytes: int
    options: dict[str, Any]


class _Recorder(TorchBackend):
    """The backend while a call is recorded.

    A graph cannot hold the loop in which a draw tries again for rejected starts. That loop is seldom entered, so only
    its condition is recorded, as `unsure`.
    """

    traced = True
    unsure: Tensor | None = None

    def can_loop(self) -> bool:
        return True

    def repeat_while(
        self, wanted: Callable[[Carry], Any], step: Callable[[Any, Carry], Carry], carry: Carry, most: Any
    ) -> Carry:
        self.unsure = wanted(carry) if self.unsure is None else self.unsure | wanted(carry)
        return carry


def trace(
    store: Store, counter: Tensor, run: Callable[..., Any], tensors: list[Tensor], writes: bool
) -> Program:
    """Record `run(store, random, tensors)`."""
    from torch.fx.experimental.proxy_tensor import make_fx

    named, xp = storage.named_tensors(store), _Recorder(counter.device)
    deferred: list[Write] = []
    structure: Any = None

    def call(*inputs: Tensor) -> list[Tensor]:
        nonlocal structure
        stored = dict(zip(named, inputs, strict=False))
        own = storage.with_tensors(store, xp, stored)
        random, given = Random(xp, inputs[len(named)]), inputs[len(named) + 1 :]
        if writes:
            planned = writes_of(own, run, random, given)
            deferred.extend([_detached(write, stored.values()) for write in planned])
            for function, *args in deferred:
                function(*args)
        result: Any = None if writes else run(own, random, given)
        leaves, structure = optree.tree_flatten(result, namespace=NAMESPACE)
        random.finish(None if xp.unsure is None else ~xp.unsure)
        return leaves + ([] if xp.unsure is None else [xp.unsure])

    module = make_fx(call, tracing_mode="fake")(*named.values(), counter, *tensors)
    module.graph.eliminate_dead_code()
    constants = module.graph.find_nodes(op="get_attr")
    inputs = constants + module.graph.find_nodes(op="placeholder")
    *nodes, output = [node for node in module.graph.nodes if node.op not in ("get_attr", "placeholder")]
    results = list(output.args[0])
    late = _with_their_views(nodes[len(nodes) - len(deferred) :] if writes else _large_gathers(nodes))
    early, tail = [node for node in nodes if node not in late], [node for node in nodes if node in late]
    passed = [node for node in early if node in results or late & node.users.keys()]
    returned = [node for node in tail if node in results]
    before_tail = _with_their_views(list(early))  # A view that both parts take is in both.
    numbers = {node: number for number, node in enumerate(inputs + passed + returned)}
    nbytes = sum(_nbytes(node) for node in early if not _is_view(node) and not node.is_impure())
    return Program(
        writes,
        [*(getattr(module, node.target) for node in constants), *named.values(), counter],
        _part(module, [node for node in nodes if node in before_tail], passed, numbers),
        _part(module, tail, returned, numbers),
        [numbers[node] for node in results[: structure.num_leaves]],
        structure,
        None if xp.unsure is None else numbers[results[-1]],
        nbytes,
        _options(nbytes, [tensor.nbytes for tensor in tensors]),
    )


def _options(head_bytes: int, input_bytes: list[int]) -> dict[str, Any]:
    options = {}
    # On little data, vectors of 64-bit indices are slower than scalar code, and take longer to compile.
    if max(input_bytes, default=0) < 1 << 14:
        options["cpp.simdlen"] = 1
    if head_bytes + sum(input_bytes) < 1 << 19:  # Threads would wait for each other longer than they work.
        options["cpp.threads"] = 1
    return options


def _detached(write: Write, stored: Iterable[Tensor]) -> Write:
    """Give a write copies of the counters that it reads, since a later write changes those."""
    function, target, *sources = write

    def own(source: Tensor) -> Tensor:
        base = source if source._base is None else source._base
        return source.clone() if any(base is tensor for tensor in stored) else source

    return function, target, *map_leaves(own, sources)


def _nbytes(node: Node) -> int:
    value = node.meta.get("val")
    return value.nbytes if isinstance(value, Tensor) else 0


def _is_view(node: Node) -> bool:
    return getattr(node.target, "is_view", False)


def _large_gathers(nodes: list[Node]) -> list[Node]:
    """Return the gathers of much data from a table, if nothing is done with it but to give it another shape."""
    found: list[Node] = []
    for node in nodes:
        if node.target is torch.ops.aten.index_select.default and _nbytes(node) >= LARGE_BYTES:
            following = [node]
            for each in following:
                following += [user for user in each.users if user.op != "output"]
            only_reshaped = all(_is_view(each) or each.target in _RESHAPES for each in following[1:])
            if only_reshaped and len(node.meta["val"].shape) > 1:
                found += following
    return found


def _with_their_views(nodes: list[Node]) -> set[Node]:
    """Add the views that these nodes read. A view is free inside a graph, and costly to pass between graphs."""
    for node in nodes:
        nodes += [source for source in node.all_input_nodes if _is_view(source) and source not in nodes]
    return set(nodes)


def _part(module: GraphModule, nodes: list[Node], outputs: list[Node], numbers: dict[Node, int]) -> Part:
    graph, copies = Graph(), {}
    inside = set(nodes)
    sources = dict.fromkeys(each for node in nodes for each in node.all_input_nodes if each not in inside)
    for node in sources:
        copies[node] = graph.placeholder(node.name)
        copies[node].meta = dict(node.meta)
    for node in nodes:
        copies[node] = graph.node_copy(node, copies.__getitem__)
    graph.output(tuple(copies[node] for node in outputs))
    return Part(GraphModule(module, graph), [numbers[node] for node in sources])
