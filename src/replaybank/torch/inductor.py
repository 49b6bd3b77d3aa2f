"""Compiling with Inductor, the compiler behind `torch.compile`, and a guard against a fault that it has on a CPU.

To fuse a flat loop with a nested one, Inductor calls `SchedulerNode.recompute_size_and_body`. In PyTorch 2.13 that
applies `mutation_renames` again only to a node that has weak dependencies, so any other node forgets which writes
in place it must follow. A draw then misses the `cut` before it, as the "windows" case of `tests/compiled` shows.
No option switches that fusion off. So the method that allows it is wrapped, and refuses it in the graphs that
write to a buffer. All other graphs compile as they would without replaybank.
"""

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any, cast

import torch
from torch import Tensor
from torch.fx import GraphModule

_FUSION = "_can_fuse_nodes_with_compatible_ranges"
_OPTIONS = {
    "compile_threads": 1,  # More would start processes that outlive the call.
    "size_asserts": False,  # A form's inputs are contiguous, and its key has their shapes.
    "triton.autotune_pointwise": False,  # To time a kernel, Inductor would copy the tables that it writes.
}

_compiling_a_form = ContextVar("compiling a form", default=False)
_users_graphs: set[Any] = set()  # The ids of those of Dynamo's compilations in which a buffer is written.


def compiled(graph: GraphModule, is_wide: bool) -> Callable[[list[Tensor]], Sequence[Tensor]]:
    """Compile a graph that `make_fx` traced. The result takes a list of its inputs, which it may empty.

    Unless the graph `is_wide`, which is to say that it works on large rows, a CPU gets scalar code. Vectors of 64-bit
    indices are slower there, and take longer to compile.
    """
    from torch._guards import TracingContext, tracing
    from torch._inductor.compile_fx import compile_fx, compile_fx_inner

    examples = [node.meta["val"] for node in graph.graph.nodes if node.op == "placeholder"]
    count = len(cast(tuple[Any, ...], graph.graph.output_node().args[0]))
    made: list[Any] = []

    def keeping_the_code(*args: Any, **options: Any) -> Any:
        made.append(compile_fx_inner(*args, **options))
        return made[-1]

    scalar = {} if is_wide else {"cpp.simdlen": 1}
    _guard_fusion()
    token = _compiling_a_form.set(True)
    try:
        with tracing(TracingContext(examples[0].fake_mode)):
            whole: Any = compile_fx(graph, examples, keeping_the_code, _OPTIONS | scalar)
    finally:
        _compiling_a_form.reset(token)
    if not made:  # The graph launches nothing.
        return lambda values: whole(*values)
    # The wrappers around the generated code serve autograd, and take as long as a small call itself.
    code = made[0].current_callable
    return lambda values: code(values)[:count]


@torch.compiler.assume_constant_result
def keep_reads_after_writes() -> bool:
    """Guard the graph that Dynamo is tracing. Dynamo runs this function then, and leaves it out of the graph."""
    _users_graphs.add(torch._guards.CompileContext.current_compile_id())
    _guard_fusion()
    return True


def _guard_fusion() -> None:
    from torch._inductor.codegen.cpp import CppScheduling

    can_fuse = getattr(CppScheduling, _FUSION, None)
    if can_fuse is not None and can_fuse.__module__ != __name__:

        def can_fuse_safely(self: Any, one: Any, other: Any) -> bool:
            ours = (
                _compiling_a_form.get() or torch._guards.CompileContext.current_compile_id() in _users_graphs
            )
            return not (ours and one.scheduler.mutation_real_name) and can_fuse(self, one, other)

        setattr(CppScheduling, _FUSION, can_fuse_safely)
