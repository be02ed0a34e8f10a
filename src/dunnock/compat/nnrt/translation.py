"""From a finished NNRt model to ours. An input or an output is named by its place."""

from __future__ import annotations

import graphlib
from collections.abc import Mapping, Sequence
from dataclasses import replace

from dunnock.api.builder import GraphBuilder
from dunnock.api.builder.tensor import Tensor, value_of
from dunnock.api.model import Model, checked_options, module_of
from dunnock.backends.registry import create_backends
from dunnock.compat.nnrt import mappers  # noqa: F401
from dunnock.compat.nnrt.enums import FuseType
from dunnock.compat.nnrt.enums import OperationType as Op
from dunnock.compat.nnrt.operands import MAPPERS, NeedsValues, Operands
from dunnock.compat.nnrt.operations import Network, Operation
from dunnock.compat.nnrt.tensors import Entry
from dunnock.ir.errors import DunnockError, Origin, Problem, error, raise_any
from dunnock.ir.graph import ancestry
from dunnock.ir.problems import gathering
from dunnock.ir.types import Array, Quantization
from dunnock.ir.values import Value
from dunnock.runtime.assembler import check_supported

_GIVING_INDICES = (Op.ARG_MAX, Op.TOP_K, Op.SHAPE, Op.RANK)
_FILTERED = (Op.CONV2D, Op.CONV2D_TRANSPOSE, Op.DEPTHWISE_CONV2D_NATIVE, Op.FULL_CONNECTION)


def _channel_axes(operations: Sequence[Operation]) -> dict[int, int]:
    """NNRt stores no axis with a tensor's scales, so its operators must tell."""
    axes = {}
    for each in operations:
        if each.type in _FILTERED:
            axes[each.inputs[1]] = 0
        elif each.type == Op.MATMUL:
            axes[each.inputs[1]] = -2 if each["transpose_b"] else -1
        elif each.type == Op.QUANT_DTYPE_CAST:
            axes.update(dict.fromkeys((*each.inputs, *each.outputs), each["axis"]))
    return axes


class _Translator:
    def __init__(self, network: Network) -> None:
        self.g, self._network, self._axes = GraphBuilder(), network, _channel_axes(network.operations)
        self.tensors: dict[int, Tensor] = {}
        self._credited: set[Value] = set()

    def _quantization(self, index: int) -> Quantization | None:
        entry = self._network.tensors[index]
        if not entry.scales or entry.dtype.kind not in "iu":
            return None
        fitting = [axis for axis, extent in enumerate(entry.shape) if extent == len(entry.scales)]
        axis = self._axes.get(index, max(fitting, default=-1))
        return Quantization(scale=entry.scales, zero_point=entry.zero_points, axis=axis)

    def add_input(self, index: int, name: str, shape: Sequence[int] | None = None) -> None:
        entry = self._network.tensors[index]
        extents = [None if extent == -1 else extent for extent in (entry.shape if shape is None else shape)]
        self.tensors[index] = self.g.input(name, entry.dtype, extents, quantization=self._quantization(index))

    def add_constant(self, index: int, data: Array) -> None:
        self.tensors[index] = self.g.constant(data, quantization=self._quantization(index))

    def read(self, index: int) -> Tensor:
        if index not in self.tensors:
            if (data := self._network.tensors[index].data) is None:
                raise error(f"tensor {index} has no data, and nothing makes it", "set its data, or make it an input")
            self.add_constant(index, data)
        return self.tensors[index]

    def add_operation(self, operation: Operation, origin: Origin) -> None:
        declared = [self._network.tensors[index] for index in operation.outputs]
        made = MAPPERS[operation.type](Operands(self.g, operation, list(map(self.read, operation.inputs)), declared))
        results = [made] if isinstance(made, Tensor) else list(made)
        if len(results) != len(declared):
            raise error(f"it makes {len(results)} output(s), but has {len(declared)}", "give it that many")
        if activation := operation.given.get("activation"):
            results = [self.g.relu(results[0]) if activation == FuseType.RELU else self.g.clip(results[0], 0, 6)]
        results = [self._stored(operation, index, result) for index, result in zip(operation.outputs, results)]
        self.tensors.update(zip(operation.outputs, results))
        for node in ancestry(map(value_of, results), stop=self._credited):
            node.origins = (origin,) if node.inputs else ()
            self._credited.add(node)

    def _stored(self, operation: Operation, index: int, x: Tensor) -> Tensor:
        entry, quantization = self._network.tensors[index], self._quantization(index)
        if {x.shape, entry.shape} == {(), (1,)}:
            x = self.g.reshape(x, entry.shape)
        if quantization is not None and x.dtype.kind == "f":
            x = self.g.quantize(x, entry.dtype, quantization)
        elif operation.type in _GIVING_INDICES and x.dtype.kind in "iu" and entry.dtype.kind in "iu":
            x = self.g.astype(x, entry.dtype)
        if not _fits(x, entry):
            cause = f"it gives {x.dtype.name.upper()}{list(x.shape)}, but its output, tensor {index}, is {entry}"
            raise error(cause, "declare the output so, or correct the inputs and parameters")
        return x


def _fits(x: Tensor, entry: Entry) -> bool:
    extents_fit = all(declared in (-1, own) or isinstance(own, str) for own, declared in zip(x.shape, entry.shape))
    return x.dtype == entry.dtype and x.ndim == len(entry.shape) and extents_fit


def _in_order(network: Network) -> list[int]:
    makers: dict[int, int] = {}
    for number, operation in enumerate(network.operations):
        for index in operation.outputs:
            if index in makers or index in network.inputs:
                raise error(f"tensor {index} has two sources", "give each its own tensor", network.origin(number))
            makers[index] = number
    needs = {n: [makers[i] for i in each.inputs if i in makers] for n, each in enumerate(network.operations)}
    try:
        return list(graphlib.TopologicalSorter(needs).static_order())
    except graphlib.CycleError as cycle:
        raise error(f"the operations {cycle.args[1][1:]} read their own results", "correct their inputs") from None


def translate(
    network: Network, shapes: Sequence[Sequence[int]] | None = None, values: Mapping[str, Array] | None = None
) -> Model:
    """At these `shapes`, and with these inputs' `values` as constants. Raises `NeedsValues` if it takes more."""
    translator, problems = _Translator(network), list[Problem]()
    if len(set(network.inputs)) < len(network.inputs):
        raise error("a tensor is listed twice among the inputs", "list it once")
    for place, index in enumerate(network.inputs):
        with gathering(problems, Origin(str(index), "tensor")):
            translator.add_input(index, str(place), None if shapes is None else shapes[place])
            if values and str(place) in values:
                translator.add_constant(index, values[str(place)])
    raise_any(problems)
    failed: set[int] = set()
    for number in _in_order(network):
        operation, origin = network.operations[number], network.origin(number)
        if failed.isdisjoint(operation.inputs):
            with gathering(problems, origin):
                translator.add_operation(operation, origin)
        failed.update(index for index in operation.outputs if index not in translator.tensors)
    raise_any(problems)
    return translator.g.build({str(place): translator.read(index) for place, index in enumerate(network.outputs)})


def check_supported_by(model: Model, backends: Sequence[str]) -> None:
    check_supported(module_of(model).graph, create_backends(backends, checked_options(1, "float32")))


def is_available(network: Network, number: int, names: Sequence[str]) -> bool:
    operation = network.operations[number]
    inputs = tuple(index for index in dict.fromkeys(operation.inputs) if network.tensors[index].data is None)
    try:
        alone = translate(replace(network, operations=[operation], inputs=inputs, outputs=operation.outputs))
        check_supported_by(alone, names)
    except NeedsValues:
        return True
    except DunnockError:
        return False
    return True
