"""Converting the operators of a subgraph in their order."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from dunnock.formats.tflite.converters import converter_of
from dunnock.formats.tflite.file import ABSENT, Entry, File, Operator, Subgraph, Tensor
from dunnock.formats.tflite.node import Held, Node
from dunnock.formats.tflite.variables import Variables
from dunnock.ir.errors import DunnockError, Problem
from dunnock.ir.graph import ancestry
from dunnock.ir.limits import DEEPEST_NESTING, MOST_NODES, beyond
from dunnock.ir.problems import gathering
from dunnock.ir.rules import invalid
from dunnock.ir.types import TensorType
from dunnock.ir.values import Constant, Value
from dunnock.ops.composites.quantization import declared_as
from dunnock.ops.constant_folding import ConstantFolder
from dunnock.ops.data_sizes import DataSizes
from dunnock.ops.primitives.sources import Input
from dunnock.ops.tracing import Tracer


def _stand_in(subgraph: Subgraph, operator: Operator, index: int) -> Value | None:
    """For the result of an operator that failed, so that later faults show too. Only where the file's type is sure."""
    tensor = subgraph.tensors[index]
    may_be_constant = all(at == ABSENT or subgraph.tensors[at].data is not None for at in operator.inputs)
    is_data = tensor.dtype.kind == "f" or tensor.quantization is not None
    if tensor.lacking or may_be_constant or not is_data or not tensor.shape or -1 in tensor.shape_signature[1:]:
        return None
    return Input(tensor.name, TensorType(tensor.dtype, tensor.shape, tensor.quantization))()


class Walk:
    """A tensor whose source failed holds a stand-in, or else None, and then its readers are passed over."""

    def __init__(self, file: File, entry: Entry) -> None:
        self.problems: list[Problem] = []
        self.known = ConstantFolder()
        self.sizes = DataSizes(self.known)
        self.tracer = Tracer()
        self.variables = Variables(file)
        self.constants: dict[Tensor, Value] = {}
        self.tensors: dict[str, Value] = {}
        self.results: dict[int, Value] = {}
        """What the operators of the entry's own subgraph compute, by the tensor's index."""
        self.file = file
        self.entry = entry
        self._made: set[Value] = set()
        self._depth = self._count = 0
        for subgraph in file.reachable(entry.subgraph):
            for tensor in subgraph.tensors:
                if tensor.is_variable and not tensor.lacking:
                    with gathering(self.problems):
                        self.variables.declare_tensor(tensor)
        self._made.update(self.variables.inputs.values())

    def run(self, index: int, given: Mapping[int, Held], wanted: Sequence[int]) -> list[Held | None]:
        subgraph = self.file.subgraphs[index]
        held: dict[int, Held | None] = dict(given)
        self._count += len(subgraph.operators) + 1
        if self._count > MOST_NODES:
            raise beyond("with its loops unrolled, the model has more operators", MOST_NODES)
        if not self._depth:
            self._made.update(value for value in given.values() if isinstance(value, Value))
        for place, operator in enumerate(subgraph.operators):
            results: Sequence[Held | None] = [None] * len(operator.outputs)
            with gathering(self.problems, subgraph.origin(place)):
                results = self._convert(subgraph, place, held) or results
            for output, result in zip(operator.outputs, results):
                held[output] = result if result is not None or self._depth else _stand_in(subgraph, operator, output)
                if isinstance(result, Value) and not self._depth:
                    tensor = subgraph.tensors[output]
                    self.results[output] = result
                    self.tensors[tensor.name] = declared_as(result, tensor.quantization)
        results = [None] * len(wanted)
        with gathering(self.problems):
            results = [self._read(subgraph, output, held) for output in wanted]
        return list(results)

    def call(self, index: int, arguments: Sequence[Held]) -> list[Held]:
        """The results of a subgraph that an operator calls."""
        subgraph = self.file.subgraphs[index]
        if self._depth >= DEEPEST_NESTING:
            raise invalid("its subgraphs call each other without end")
        if len(arguments) != len(subgraph.inputs):
            raise invalid(f"it gives {len(arguments)} inputs to a subgraph that takes {len(subgraph.inputs)}")
        count = len(self.problems)
        self._depth += 1
        try:
            results = self.run(index, dict(zip(subgraph.inputs, arguments)), subgraph.outputs)
        finally:
            self._depth -= 1
        if len(self.problems) > count or None in results:
            raise DunnockError  # Its problems are on the list already.
        return [result for result in results if result is not None]

    def passed_through(self, index: int) -> set[int]:
        """The places at which a subgraph gives back its input."""
        subgraph = self.file.subgraphs[index]
        return {
            place for place, (given, result) in enumerate(zip(subgraph.inputs, subgraph.outputs)) if given == result
        }

    def _read(self, subgraph: Subgraph, index: int, held: Mapping[int, Held | None]) -> Held | None:
        tensor = subgraph.tensors[index]
        if tensor.lacking:
            return None
        if index in held:
            return held[index]
        if tensor.is_variable:
            return self.variables.read(self.variables.of_tensors[tensor])
        if tensor.data is None:
            raise invalid(f"the tensor {tensor.name!r} is read, but holds no data, and nothing before computes it")
        if tensor not in self.constants:
            self.constants[tensor] = Constant(tensor.data, tensor.name)()
            self._made.add(self.constants[tensor])
        return self.constants[tensor]

    def _convert(self, subgraph: Subgraph, place: int, held: Mapping[int, Held | None]) -> Sequence[Held] | None:
        operator = subgraph.operators[place]
        converter = converter_of(operator)
        if converter is None or any(subgraph.tensors[index].lacking for index in operator.outputs):
            return None
        inputs = {index: self._read(subgraph, index, held) for index in operator.inputs if index != ABSENT}
        if None in inputs.values():
            return None
        origins = (subgraph.origin(place),)
        node = Node(operator, subgraph, [inputs.get(index) for index in operator.inputs], self, *origins)
        results = [self.sizes.defined(each) if isinstance(each, Value) else each for each in converter(node)]
        values = [result for result in (*results, *self.variables.current.values()) if isinstance(result, Value)]
        for value in ancestry(values, stop=self._made):
            value.origins = value.origins or origins
            self._made.add(value)
        return results
