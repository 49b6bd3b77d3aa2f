"""Running out of memory at a chosen operation of PyTorch."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode


class Failing(TorchDispatchMode):
    def __init__(self, at, lasting):
        super().__init__()
        self.left, self.lasting = at, lasting

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        if self.lasting or not (operation._schema.is_mutable or operation.is_view):
            self.left -= 1
            if self.left == -1 or (self.lasting and self.left < 0):
                raise torch.OutOfMemoryError
        return operation(*args, **(kwargs or {}))


def out_of_memory(call, at, lasting=True):
    """Fail every operation from the `at`th on, or else only the `at`th that allocates. Return whether any failed."""
    try:
        with Failing(at, lasting):
            call()
    except torch.OutOfMemoryError:
        return True
    return False
