"""A guard against a fault of Inductor, the compiler behind `torch.compile`, on a CPU.

To fuse a flat loop with a nested one of the same size, Inductor works out afresh what they read, and forgets which
writes in place must come first. With PyTorch 2.13 a draw then missed the `cut` before it, as the "windows" case of
`tests/compiled` shows. So that one kind of fusion is switched off in graphs that write in place.
"""

from typing import Any

import torch

_FUSION = "_can_fuse_nodes_with_compatible_ranges"


@torch.compiler.assume_constant_result
def keep_reads_after_writes() -> bool:
    """Install the guard, once for the process. Dynamo runs this while it traces, and leaves it out of the graph."""
    from torch._inductor.codegen.cpp import CppScheduling

    can_fuse = getattr(CppScheduling, _FUSION, None)
    if can_fuse is not None and can_fuse.__module__ != __name__:

        def can_fuse_safely(self: Any, one: Any, other: Any) -> bool:
            return not one.scheduler.mutation_real_name and can_fuse(self, one, other)

        setattr(CppScheduling, _FUSION, can_fuse_safely)
    return True
