"""Self-compiled PyTorch calls without a compiler or a GPU: traced graphs run as they are, in a stand-in for CUDA's."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


class Recording(TorchDispatchMode):
    """Like a CUDA graph: capturing changes nothing, and a replay repeats the operations on the same addresses."""

    replays = 0

    def __init__(self):
        super().__init__()
        self.operations, self.undo = [], []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        assert operation is not torch.ops.aten._local_scalar_dense.default, "a capture cannot read a value"
        if operation._schema.is_mutable:
            self.undo += [(target, target.clone()) for target in tree_leaves(args[0])]
        result = operation(*args, **kwargs or {})
        if not operation.is_view and operation is not torch.ops.aten._unsafe_view.default:
            self.operations.append((operation, args, kwargs or {}, result))
        return result

    def replay(self):
        Recording.replays += 1
        with torch.utils._python_dispatch._disable_current_modes():
            for operation, args, kwargs, result in self.operations:
                again = operation(*args, **kwargs)
                if not operation._schema.is_mutable:
                    for old, new in zip(tree_leaves(result), tree_leaves(again), strict=True):
                        old.copy_(new)


def capture(run, device):
    with Recording() as recording:
        values = run()
    for target, before in reversed(recording.undo):
        target.copy_(before)
    return recording.replay, values


def foreach_copy_as_on_cuda(targets, sources, copy=torch._foreach_copy_):
    dtype = targets[0].dtype
    if dtype in (torch.uint16, torch.uint32, torch.uint64):
        raise NotImplementedError(f'"foreach_tensor_copy" not implemented for {dtype}')
    copy(
        targets, [source.float() for source in sources] if dtype in (torch.half, torch.bfloat16) else sources
    )


def without_a_compiler(monkeypatch, graphs):
    monkeypatch.setattr(
        "replaybank.torch.inductor.compiled", lambda graph, _: lambda values: graph.forward(*values)
    )
    if graphs:
        monkeypatch.setattr("replaybank.torch.graphs.can_capture", lambda device: True)
        monkeypatch.setattr("replaybank.torch.graphs.capture", capture)
        monkeypatch.setattr(torch, "_foreach_copy_", foreach_copy_as_on_cuda)


def checked_forms(buffer):
    """The names of the engine's functions that now run compiled."""
    return sorted(key[0].__name__ for key, form in buffer._caller._forms.items() if form and form.is_checked)
