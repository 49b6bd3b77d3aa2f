"""A form is a compiled call: one function of the engine, with fixed shapes and constants.

A form takes the call's tensors and floats. A form that reads returns the call's result, or None if the plain call must
take over. A form that writes returns the writes that are still to be done, as `changes.writes_of` does.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from replaybank.torch import graphs, inductor
from replaybank.torch.packing import stored_dtype
from replaybank.torch.tracing import Part, Program

MOST_GRAPH_BYTES = 1 << 28
"""A CUDA graph keeps its inputs and its scratch memory for good. A call that needs more spends its time on the data,
so a graph would not speed it up."""


class Form:
    """Runs the compiled code of a program.

    Args:
        program: The recorded call.
        state: The store's tensors, and last the random counter.
        writes: Whether the call is a write.
    """

    def __init__(self, program: Program, state: list[Tensor], writes: bool) -> None:
        self.is_checked, self.device = False, state[-1].device
        self._program, self._state, self._writes = program, program.constants + state, writes
        self._head = _runner(program.head, True, program.is_wide)
        self._tail = _runner(program.tail, writes, program.is_wide)
        # The latest value of each float and its tensor, by the float's place in `given`.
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

    def gains_by_graph(self, given: list[Any]) -> bool:
        nbytes = self._program.nbytes + sum(value.nbytes for value in given if type(value) is not float)
        return nbytes <= MOST_GRAPH_BYTES and graphs.can_capture(self.device)

    def _scalar(self, place: int, value: float) -> Tensor:
        known = self._floats.get(place)
        # On CUDA, the stream that fills a kept tensor need not be the stream that reads it later.
        if known is None or known[0] != value or known[1].is_cuda:
            self._floats[place] = known = value, as_tensor(value, self.device)
        return known[1]

    def _result(self, values: list[Tensor]) -> Any:
        program = self._program
        if program.unsure is not None and values[program.unsure]:
            return None
        if program.tail.takes:
            values = [*values, *self._tail(values)]
        return program.structure.unflatten([values[number] for number in program.results])


class Replay:
    """Runs a form from a CUDA graph.

    A graph always reads and writes the same addresses. So each call copies its inputs in, and the results out.
    """

    def __init__(self, form: Form, given: list[Any]) -> None:
        self.is_checked = False
        self._form, device = form, form.device
        self._inputs = [as_tensor(value, device).detach().contiguous().clone() for value in given]
        self._floats = {place: None for place, value in enumerate(given) if type(value) is float}
        self._copies = _by_dtype(
            self._inputs, [place for place in range(len(given)) if place not in self._floats]
        )
        self._current_stream = torch.get_device_module(device).current_stream
        self._stream = self._current_stream(device.index)

        def run() -> list[Tensor]:
            values = form._state + self._inputs
            values += form._head(values)
            if form._writes:
                form._tail(values)
            return values

        self._replay, self._values = graphs.capture(run, device)
        results = set(form._program.results)
        self._outputs = _by_dtype(self._values, [number for number in results if number < len(self._values)])

    def __call__(self, given: list[Any]) -> Any:
        if (stream := self._current_stream(self._form.device.index)) != self._stream:
            stream.wait_stream(self._stream)  # The call before may still be using the graph's tensors.
            self._stream = stream
        for targets, places in self._copies:
            _copy(targets, [given[place] for place in places])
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
            _copy(own, sources)
            for number, tensor in zip(numbers, own, strict=True):
                values[number] = tensor
        return self._form._result(values)


def _runner(part: Part, compiles: bool, is_wide: bool) -> Callable[[list[Tensor]], Sequence[Tensor]]:
    """Return a function that is given all of a program's values so far, and runs this part on the ones it needs."""
    takes, plain = part.takes, part.graph.forward
    run = inductor.compiled(part.graph, is_wide) if takes and compiles else lambda inputs: plain(*inputs)
    return lambda values: run([values[number] for number in takes])


def as_tensor(value: Any, device: torch.device) -> Tensor:
    return torch.full((), value, dtype=torch.float32, device=device) if type(value) is float else value


def _by_dtype(tensors: list[Tensor], places: list[int]) -> list[tuple[list[Tensor], list[int]]]:
    """Group the tensors at `places` by dtype, for `_copy`. Return each group's tensors and their places."""
    groups: dict[torch.dtype, list[int]] = {}
    for place in places:
        groups.setdefault(tensors[place].dtype, []).append(place)
    return [([tensors[place] for place in group], group) for group in groups.values()]


def _copy(targets: list[Tensor], sources: list[Tensor]) -> None:
    """Copy tensors of one dtype with one kernel. On CUDA it lacks uint16, and takes 16-bit floats through float32."""
    if (dtype := stored_dtype(targets[0].dtype)) != targets[0].dtype:
        targets, sources = ([tensor.view(dtype) for tensor in each] for each in (targets, sources))
    torch._foreach_copy_(targets, sources)
