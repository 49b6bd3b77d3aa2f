"""Capturing a CUDA graph in a program that does not expect it."""

import sys
import threading
import traceback
from collections.abc import Callable

import torch
from torch import Tensor


def can_capture(device: torch.device) -> bool:
    return device.type == "cuda" and not another_thread_uses_torch()


def another_thread_uses_torch() -> bool:
    """Whether another thread is running a module that imports PyTorch. Those of loggers and progress bars are not.

    A capture would make that thread's `torch.cuda.synchronize()` raise, and in PyTorch 2.11 also its random draws
    (pytorch/pytorch#172390). PyTorch's own helper threads do neither.
    """
    modules = [
        frame.f_globals
        for thread, top in sys._current_frames().items()
        if thread != threading.get_ident()
        for frame, _ in traceback.walk_stack(top)
    ]
    return any(
        value is torch
        for names in modules
        if not names.get("__name__", "").startswith("torch.")
        for value in list(names.values())
    )


def capture(run: Callable[[], list[Tensor]], device: torch.device) -> tuple[Callable[[], None], list[Tensor]]:
    """Record the kernels that `run` launches, without running them. Return what replays them, and `run`'s result."""
    graph, generator = torch.cuda.CUDAGraph(), torch.cuda.default_generators[device.index]
    users_state = generator.graphsafe_get_state()
    # `torch.cuda.graph` would also wait for the device and empty the allocator's cache.
    with torch.cuda.device(device), torch.cuda.stream(torch.cuda.Stream(device)):
        try:
            # In PyTorch 2.11 a capture takes over the generator's state, and one that fails leaves it unusable.
            generator.graphsafe_set_state(generator.clone_state())
            # In the other modes, the capture fails if the garbage collector happens to free a CUDA resource.
            graph.capture_begin(capture_error_mode="relaxed")
            values = run()
        finally:
            try:
                if torch.cuda.is_current_stream_capturing():
                    graph.capture_end()
            finally:
                generator.graphsafe_set_state(users_state)
    return graph.replay, values
