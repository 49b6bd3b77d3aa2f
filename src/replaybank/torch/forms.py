"""A form is a compiled call: one function of the engine, with fixed shapes and constants.

A form takes the call's tensors and floats. One that reads returns the call's result, or None if the plain call must
take over. One that writes returns the writes that are left, as `changes.writes_of` does.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from replaybank.torch import inductor
from replaybank.torch.tracing import Part, Program

MOST_GRAPH_BYTES = 1 << 28
"""A CUDA graph keeps its inputs and its scratch memory for good. A call that needs more is too slow to gain by one."""


class Form:
    """Runs the compiled code of a program."""

    def __init__(self, program: Program, state: list[Tensor], writes: bool) -> None:
        self.is_checked = False
        self._program, self._state, self._writes = program, program.constants + state, writes
        self._head = _runner(program.head, True, program.is_wide)
        self._tail = _runner(program.tail, writes, program.is_wide)
        # The floats so far and their tensors, by their places among the call's values.
        self._floats: dict[int, tuple[float, Tensor]] = {}

    def __call__(self, given: list[Any]) -> Any:
        values = self._state + [
            self._scalar(place, value) if type(value) is float else value.contiguous()
            for place, value in enumerate(given)
        ]
        values += self._head(values)
        if self._writes:
            return [(self._tail, values)]
        return self._result(values)

    def _scalar(self, place: int, value: float) -> Tensor:
        known = self._floats.get(place)
        if known is None or known[0] != value:
            self._floats[place] = known = value, as_tensor(value, self._state[-1].device)
        return known[1]

    def _result(self, values: list[Tensor]) -> Any:
        program = self._program
        if program.unsure is not None and values[program.unsure]:
            return None
        if program.tail.takes:
            values = [*values, *self._tail(values)]
        return program.structure.unflatten([values[number] for number in program.results])


class Replay:
    """Runs a form from a CUDA graph, which reads its inputs from tensors of its own and overwrites its outputs."""

    def __init__(self, form: Form, given: list[Any]) -> None:
        self.is_checked = False
        self._form, program, device = form, form._program, form._state[-1].device
        self._inputs = [torch.empty_like(as_tensor(value, device).contiguous()) for value in given]
        self._floats = {place: None for place, value in enumerate(given) if type(value) is float}
        self._copies = _by_dtype(
            self._inputs, [place for place in range(len(given)) if place not in self._floats]
        )

        def run() -> list[Tensor]:
            values = form._state + self._inputs
            values += form._head(values)
            if form._writes:
                form._tail(values)
            return values

        self._replay, self._values = capture(run, device)
        self._outputs = _by_dtype(self._values, [n for n in set(program.results) if n < len(self._values)])

    def __call__(self, given: list[Any]) -> Any:
        for targets, places in self._copies:
            torch._foreach_copy_(targets, [given[place] for place in places])
        for place, known in self._floats.items():
            if given[place] != known:
                self._floats[place] = None  # In case Ctrl-C comes between the next two lines.
                self._inputs[place].fill_(given[place])
                self._floats[place] = given[place]
        self._replay()
        if self._form._writes:
            return []
        values = list(self._values)
        for sources, numbers in self._outputs:
            own = [torch.empty_like(source) for source in sources]
            torch._foreach_copy_(own, sources)
            for number, tensor in zip(numbers, own, strict=True):
                values[number] = tensor
        return self._form._result(values)


def _runner(part: Part, compiles: bool, is_wide: bool) -> Callable[[list[Tensor]], Sequence[Tensor]]:
    """Return a function that runs a part on those of the program's values that it takes."""
    takes, plain = part.takes, part.graph.forward
    run = inductor.compiled(part.graph, is_wide) if takes and compiles else lambda inputs: plain(*inputs)
    return lambda values: run([values[number] for number in takes])


def as_tensor(value: Any, device: torch.device) -> Tensor:
    return torch.full((), value, dtype=torch.float32, device=device) if type(value) is float else value


def _by_dtype(tensors: list[Tensor], places: list[int]) -> list[tuple[list[Tensor], list[int]]]:
    """Group some of the tensors, with their places. One kernel copies any number of tensors that have one dtype."""
    groups: dict[torch.dtype, list[int]] = {}
    for place in places:
        groups.setdefault(tensors[place].dtype, []).append(place)
    return [([tensors[place] for place in group], group) for group in groups.values()]


def has_graphs(device: torch.device) -> bool:
    return device.type == "cuda"


def gains_by_graph(form: Form, given: list[Any]) -> bool:
    nbytes = form._program.nbytes + sum(value.nbytes for value in given if type(value) is not float)
    return has_graphs(form._state[-1].device) and nbytes <= MOST_GRAPH_BYTES


def capture(run: Callable[[], list[Tensor]], device: torch.device) -> tuple[Callable[[], None], list[Tensor]]:
    """Record what `run` launches, without running it. Return the function that replays it, and its result."""
    graph = torch.cuda.CUDAGraph()
    # `torch.cuda.graph` would wait for the whole device, which breaks a capture in another thread.
    with torch.cuda.device(device), torch.cuda.stream(torch.cuda.Stream(device)):
        graph.capture_begin(capture_error_mode="thread_local")
        try:
            values = run()
        finally:
            graph.capture_end()
    return graph.replay, values
