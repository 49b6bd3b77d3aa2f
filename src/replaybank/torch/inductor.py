"""Compiling with Inductor, the compiler behind `torch.compile`, and a guard against a fault that it has on a CPU.

To fuse a flat loop with a nested one, Inductor calls `SchedulerNode.recompute_size_and_body`. In PyTorch 2.13 that
applies `mutation_renames` again only to a node that has weak dependencies, so any other node forgets which writes
in place it must follow. A draw then misses the `cut` before it, as the "windows" case of `tests/compiled` shows.
No option switches that fusion off. So the method that allows it is wrapped, and refuses it in the graphs that
write to a buffer. All other graphs compile as they would without replaybank.
"""

import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from contextvars import ContextVar
from typing import Any, cast

import torch
from torch import Tensor
from torch._guards import CompileContext, TracingContext, tracing
from torch.fx import GraphModule

_FUSION = "_can_fuse_nodes_with_compatible_ranges"
_OPTIONS = {
    "compile_threads": 1,  # More would start processes that outlive the call.
    "size_asserts": False,  # A form's inputs are contiguous, and its key has their shapes.
    "triton.autotune_pointwise": False,  # To time a kernel, Inductor would copy the tables that it writes.
    # The user may have switched these on for their own graphs.
    "triton.cudagraphs": False,  # Each call would overwrite the batch before it.
    "cpp.enable_unsafe_math_opt_flag": False,
    "cpp_wrapper": False,
    "freezing": False,
    "max_autotune": False,
    "max_autotune_pointwise": False,
    "coordinate_descent_tuning": False,
}

_compiling_a_form = ContextVar("compiling a form", default=False)
_users_graphs: set[Any] = set()  # The compile ids of the user's graphs that write to a buffer.


class Busy(Exception):
    """Another thread is compiling. PyTorch's tracer keeps its state in globals, so only one thread can."""


@contextmanager
def unnoticed() -> Iterator[None]:
    """Keep the tracing and compiling in this block from disturbing the rest of the program, or raise `Busy`."""
    from unittest.mock import patch

    from torch._dynamo.convert_frame import compile_lock

    with ExitStack() as stack:
        # Waiting could be forever in a forked process, whose parent held the lock.
        if not compile_lock.acquire(blocking=False):
            raise Busy
        stack.callback(compile_lock.release)
        stack.callback(sys.setrecursionlimit, sys.getrecursionlimit())  # Inductor raises it.
        stack.enter_context(warnings.catch_warnings())
        warnings.filterwarnings("ignore", module=r"torch\.")
        # While any thread traces, the compiled functions of all threads raise. With this they run uncompiled.
        # `config.patch` would hold for this thread only.
        nested = cast(Any, torch._dynamo.config)._config["error_on_nested_fx_trace"]
        stack.enter_context(patch.object(nested, "default", False))
        # Compiling a form draws no random numbers. To rewind the generators would make other threads repeat theirs.
        for module in "torch._functorch.aot_autograd", "torch._dynamo.utils":
            stack.enter_context(patch(f"{module}.preserve_rng_state", nullcontext))
        yield


def compiled(graph: GraphModule, options: dict[str, Any]) -> Callable[[list[Tensor]], Sequence[Tensor]]:
    """Compile a graph that `make_fx` traced. The result takes a list of its inputs, which it may empty."""
    from torch._functorch import config
    from torch._inductor.compile_fx import compile_fx, compile_fx_inner

    examples = [node.meta["val"] for node in graph.graph.nodes if node.op == "placeholder"]
    count = len(cast(tuple[Any, ...], graph.graph.output_node().args[0]))
    made: list[Any] = []

    def keeping_the_code(*args: Any, **options: Any) -> Any:
        made.append(compile_fx_inner(*args, **options))
        return made[-1]

    _guard_fusion()
    token = _compiling_a_form.set(True)
    try:
        # A hit in the autograd cache would skip `keeping_the_code`. Inductor's own cache still spares the compiler.
        with tracing(TracingContext(examples[0].fake_mode)), config.patch(enable_autograd_cache=False):
            whole: Any = compile_fx(graph, examples, keeping_the_code, _OPTIONS | options)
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
    _users_graphs.add(CompileContext.current_compile_id())
    _guard_fusion()
    return True


def _guard_fusion() -> None:
    from torch._inductor.codegen.cpp import CppScheduling

    can_fuse = getattr(CppScheduling, _FUSION, None)
    if can_fuse is not None and can_fuse.__module__ != __name__:

        def can_fuse_safely(self: Any, one: Any, other: Any) -> bool:
            ours = _compiling_a_form.get() or CompileContext.current_compile_id() in _users_graphs
            return not (ours and one.scheduler.mutation_real_name) and can_fuse(self, one, other)

        setattr(CppScheduling, _FUSION, can_fuse_safely)
