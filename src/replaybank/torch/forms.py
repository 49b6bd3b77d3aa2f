"""A form is a compiled call: one function of the engine, with fixed shapes and constants.

A form takes the call's tensors and floats. A form that reads returns the call's result, or None if the plain call must
take over. A form that writes returns the writes that are still to be done, as `changes.writes_of` does.
"""

from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache, partial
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
    """Runs the compiled code of a program. `values` are the program's tensors so far, in their order."""

    is_checked = False

    def __init__(self, program: Program) -> None:
        self.program, self.device = program, program.state[-1].device
        self.head = _runner(program, program.head, compiles=True)
        self.tail = _runner(program, program.tail, compiles=program.writes)
        scalar = partial(torch.full, (), dtype=torch.float32, device=self.device)
        # CUDA keeps none, since the stream that filled a tensor need not be the stream that reads it later.
        self._scalar = lru_cache(8)(scalar) if self.device.type == "cpu" else scalar

    def __call__(self, given: list[Any]) -> Any:
        inputs = [self._scalar(value) if type(value) is float else value.contiguous() for value in given]
        values = self.program.state + inputs
        values += self.head(values)
        return [(self.tail, values)] if self.program.writes else self.result(values)

    def result(self, values: list[Tensor]) -> Any:
        """Finish a read whose head has run."""
        program = self.program
        if program.unsure is not None and values[program.unsure]:
            return None
        if program.tail.takes:
            values = [*values, *self.tail(values)]
        return program.structure.unflatten([values[number] for number in program.results])

    def gains_by_graph(self, given: list[Any]) -> bool:
        nbytes = self.program.nbytes + sum(value.nbytes for value in given if type(value) is not float)
        return nbytes <= MOST_GRAPH_BYTES and graphs.can_capture(self.device)


class Replay:
    """Runs a form from a CUDA graph.

    A graph always reads and writes the same addresses. So each call copies its inputs in, and the results out.
    """

    is_checked = False

    def __init__(self, form: Form, given: list[Any]) -> None:
        self._form, program = form, form.program
        self._inputs = tensors_like(given, form.device)
        # The value that the input for each float holds, by its place in `given`.
        self._floats = {place: None for place, value in enumerate(given) if type(value) is float}
        self._copies = _by_dtype(self._inputs, set(range(len(given))) - self._floats.keys())
        self._current_stream = torch.get_device_module(form.device).current_stream
        self._stream = self._current_stream(form.device.index)

        def run() -> list[Tensor]:
            values = program.state + self._inputs
            values += form.head(values)
            if program.writes:
                form.tail(values)
            return values

        self._replay, self._values = graphs.capture(run, form.device)
        self._outputs = _by_dtype(
            self._values, {each for each in program.results if each < len(self._values)}
        )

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
        if self._form.program.writes:
            return []
        values = list(self._values)
        for sources, numbers in self._outputs:
            for number in numbers:
                values[number] = torch.empty_like(values[number])
            _copy([values[number] for number in numbers], sources)
        return self._form.result(values)


def tensors_like(given: list[Any], device: torch.device) -> list[Tensor]:
    """Make a new tensor for each input of a call. Two inputs that are one tensor now may differ in the next call."""
    specs = [((), torch.float32) if type(value) is float else (value.shape, value.dtype) for value in given]
    return [torch.zeros(shape, dtype=dtype, device=device) for shape, dtype in specs]


def _runner(program: Program, part: Part, compiles: bool) -> Callable[[list[Tensor]], Sequence[Tensor]]:
    """Return a function that is given all of a program's values so far, and runs this part on the ones it needs."""
    takes, plain = part.takes, part.graph.forward
    run = (
        inductor.compiled(part.graph, program.options)
        if takes and compiles
        else lambda inputs: plain(*inputs)
    )
    return lambda values: run([values[number] for number in takes])


def _by_dtype(tensors: list[Tensor], places: Iterable[int]) -> list[tuple[list[Tensor], list[int]]]:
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
