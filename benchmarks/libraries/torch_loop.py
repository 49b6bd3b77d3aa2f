"""The ways to run a PyTorch buffer in a loop: eagerly, compiled, or replayed from a CUDA graph."""

import itertools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from optree import tree_leaves, tree_map

from benchmarks import data
from benchmarks.harness import Contender, Role, Run
from replaybank import Step

GPU_ITERATIONS = 16
"""Iterations between two waits for a GPU. A training loop also queues work ahead, and seldom waits."""
WARM_UP, LONG_WARM_UP = 1010, 30_010
"""Our calls compile themselves after a thousand repeats, but small ones on a CPU only after 30,000."""


@dataclass(frozen=True)
class Buffer:
    """One library's full buffer.

    Attributes:
        inputs: What `iteration` takes, in turn, on the device and in the library's own form.
        iteration: The timed work. Returns the batches that it drew.
        check: Raises if one of those batches is wrong.
        nbytes: The bytes of its tensors.
        small: Its calls are small, and so take long to compile themselves.
    """

    name: str
    inputs: list[Any]
    iteration: Callable[[Any], list[Any]]
    check: Callable[[Any], object]
    role: Role = "peer"
    nbytes: int = 0
    small: bool = True


@dataclass(frozen=True)
class Learner:
    """One library's on-policy storage.

    Attributes:
        learn: Collects a rollout, finishes it, and yields the minibatches of all its epochs.
        fields: Gives a minibatch's observations, `action` and `advantage` by name.
        nbytes: Gives the bytes of the storage.
    """

    name: str
    learn: Callable[[], Iterator[Any]]
    fields: Callable[[Any], Mapping[str, Any]]
    nbytes: Callable[[], int]
    role: Role = "peer"


def device(run: Run) -> torch.device:
    return torch.device("cuda" if run.device == "gpu" else "cpu")


def tensors(tree: Any, run: Run) -> Any:
    return tree_map(lambda leaf: torch.as_tensor(leaf, device=device(run)), tree)


def keep_heap(run: Run) -> None:
    """Until the row ends, keep glibc from handing the memory of freed batches back to the system.

    It does that when they lie at the top of its heap, which is a matter of luck. A contender that it happens to
    then pays 20,000 page faults in every iteration of the 4,096-env rows, twice the cost of its own work. So make
    a free stretch that any contender's batches fit in, with a live block above it. Call this after the buffers
    are built.
    """
    block = 2**24
    torch.empty(
        block + 2**22, dtype=torch.uint8
    )  # Freeing this tells glibc to put smaller blocks in the heap.
    top = max([torch.zeros(block, dtype=torch.uint8) for _ in range(24)], key=torch.Tensor.data_ptr)
    run.cleanup.callback(top.data_ptr)


def laps(tape: Step, slots: int) -> Iterator[Step]:
    """Repeat `tape` until each env has `slots` steps, which must be a multiple of its length."""
    count, rest = divmod(slots, len(tape.reward))
    assert not rest, "A timed loop starts at the tape's first step, so the buffer must end at its last."
    for _ in range(count):
        yield tape


def one_by_one(tape: Step) -> list[Step]:
    """Split along time. Each tensor has memory of its own, as one from an env does."""
    return [tree_map(torch.clone, data.part(tape, time)) for time in range(len(tape.reward))]


def expect(got: Mapping[str, Any], like: Mapping[str, Any], *lead: int) -> None:
    """`data.expect`, for tensors on any device."""
    data.expect(
        {name: got[name].cpu().numpy() for name in like}, tree_map(lambda x: x.cpu().numpy(), like), *lead
    )


def warm_up(call: Callable[[], Any], run: Run, repeats: int = 1, small: bool = True) -> None:
    """Run as a training loop begins, until our calls are compiled. One `call` makes each of them `repeats` times."""
    count = LONG_WARM_UP if small and run.device == "cpu" else WARM_UP
    for _ in range(0 if run.quick else count // repeats + 1):
        call()


def peak_bytes(call: Callable[[], Any], run: Run) -> int:
    """Return the most that the tensors made by `call` take at one time."""
    if run.device == "gpu":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        call()
        return torch.cuda.max_memory_allocated() - before
    with torch.autograd.profiler.profile(profile_memory=True, use_kineto=True) as profile:
        call()
    events = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
    return max(itertools.accumulate(e.nbytes() for e in sorted(events, key=lambda e: e.start_ns())))


def timed(
    name: str, call: Callable[[], Any], role: Role, check: Callable[[Any], object], run: Run
) -> Contender:
    """Make a contender of `call`, whose work on a GPU has only been queued when it returns."""
    if run.device == "cpu":
        return Contender(name, call, role, check=check)

    def queue_and_wait() -> Any:
        for _ in range(GPU_ITERATIONS):
            result = call()
        torch.cuda.synchronize()
        return result

    return Contender(name, queue_and_wait, role, check=check, repeats=GPU_ITERATIONS)


def _looping(buffer: Buffer, iteration: Callable[[Any], list[Any]], manner: str, run: Run) -> Contender:
    following = data.looped(buffer.inputs)
    if buffer.role == "ours":
        warm_up(lambda: iteration(following()), run, small=buffer.small and iteration is buffer.iteration)
    return timed(
        buffer.name + manner,
        lambda: iteration(following()),
        buffer.role,
        lambda batches: list(map(buffer.check, batches)),
        run,
    )


def eager(buffer: Buffer, run: Run) -> Contender:
    return _looping(buffer, buffer.iteration, "", run)


def compiled(buffer: Buffer, run: Run, fullgraph: bool = True) -> Contender:
    run.cleanup.callback(torch.compiler.reset)
    iteration = torch.compile(buffer.iteration, fullgraph=fullgraph)
    # A write position in Python makes the compiler start again on later calls, which must not be timed.
    for step in buffer.inputs:
        iteration(step)
    return _looping(buffer, iteration, ", compiled", run)


def in_graph(buffer: Buffer, run: Run, compile_first: bool) -> Contender:
    """Capture one iteration. A graph reads fixed addresses, so the copy of each step to those is timed too."""
    run.cleanup.callback(torch.compiler.reset)
    iteration = torch.compile(buffer.iteration, fullgraph=True) if compile_first else buffer.iteration
    fixed = tree_map(torch.clone, buffer.inputs[0])
    targets, sources = tree_leaves(fixed), [tree_leaves(step) for step in buffer.inputs]

    # PyTorch asks for a warm-up on a side stream. A whole lap leaves the buffer at the tape's end again.
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        for leaves in sources:
            torch._foreach_copy_(targets, leaves)
            iteration(fixed)
    torch.cuda.current_stream().wait_stream(side)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        batches = iteration(fixed)
    following = data.looped(sources)

    # The graph holds only addresses, so this function keeps alive the buffer whose memory they point into.
    def replay(_alive: Buffer = buffer) -> list[Any]:
        torch._foreach_copy_(targets, following())
        graph.replay()
        return batches

    name = f"{buffer.name}, {'compiled and ' * compile_first}captured"
    return timed(name, replay, buffer.role, lambda got: list(map(buffer.check, got)), run)
