"""An operator of the file, as a converter sees it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Protocol, TypeAlias

import numpy as np

from dunnock.formats.tflite.file import Operator, Subgraph, Tensor
from dunnock.formats.tflite.variables import Handle, Variables
from dunnock.ir import dims
from dunnock.ir.dims import Dim
from dunnock.ir.errors import Origin, error, quoted
from dunnock.ir.problems import unsupported
from dunnock.ir.rules import check_kind, invalid, normalize_axis
from dunnock.ir.types import FLOAT32, INT8, UINT8, Quantization
from dunnock.ir.values import Value, cast
from dunnock.ops.composites.quantization import Dequantize, Quantize
from dunnock.ops.constant_folding import ConstantFolder
from dunnock.ops.data_sizes import DataSizes, Integer
from dunnock.ops.tracing import Tracer

Held: TypeAlias = Value | Handle


class Context(Protocol):
    known: ConstantFolder
    sizes: DataSizes
    tracer: Tracer
    variables: Variables

    def call(self, index: int, arguments: Sequence[Held]) -> list[Held]: ...

    def passed_through(self, index: int) -> set[int]: ...


def meaning_of(tensor: Tensor) -> Quantization | None:
    """LiteRT computes on wider integers as they are stored, whatever scale they carry."""
    return tensor.quantization if tensor.dtype.itemsize <= 2 else None


class Node:
    """Gives quantised inputs as real numbers, and stores real results as the file declares them.

    It notes which options and inputs are read, so that one a converter does not know is never passed over.
    """

    def __init__(
        self, operator: Operator, subgraph: Subgraph, inputs: Sequence[Held | None], context: Context, origin: Origin
    ) -> None:
        self.operator = operator.name
        self.custom_options = operator.custom_options
        self.outputs = [subgraph.tensors[index] for index in operator.outputs]
        self.intermediates = [subgraph.tensors[index] for index in operator.intermediates]
        self.input_count = len(inputs)
        self.context = context
        self.sizes = context.sizes.at(origin)
        self._tensors = [subgraph.tensors[index] if index >= 0 else None for index in operator.inputs]
        self._inputs = inputs
        self._options = operator.options
        self._unread_options = set(operator.stated_options)
        self._unread_inputs = {index for index, value in enumerate(inputs) if value is not None}
        self._copied_as: Quantization | None = None

    # Inputs as tensors.

    def has(self, index: int) -> bool:
        return index < len(self._inputs) and self._inputs[index] is not None

    def held(self, index: int) -> Held:
        held = self._inputs[index] if index < len(self._inputs) else None
        if held is None:
            raise invalid(f"its input {index} is required, but missing")
        self._unread_inputs.discard(index)
        return held

    def tensor(self, index: int = 0) -> Tensor:
        self.held(index)
        tensor = self._tensors[index]
        assert tensor is not None
        return tensor

    def stored(self, index: int = 0, *, rank: int | None = None, min_rank: int = 0) -> Value:
        """An input as it is, quantised or not."""
        value = self.held(index)
        if not isinstance(value, Value):
            raise invalid(f"its input {index} must be a tensor, but is a resource")
        if value.rank < min_rank or rank not in (None, value.rank):
            wanted = f"at least {min_rank}" if rank is None else rank
            raise invalid(f"its input {index} must have {wanted} axes, but is {value.type}")
        return value

    def input(self, index: int = 0, *, rank: int | None = None, min_rank: int = 0) -> Value:
        """The numbers that an input stands for."""
        value, quantization = self.stored(index, rank=rank, min_rank=min_rank), meaning_of(self.tensor(index))
        return value if quantization is None else Dequantize(quantization)(value)

    def floating(self, index: int = 0, *, rank: int | None = None, min_rank: int = 0) -> Value:
        value = self.input(index, rank=rank, min_rank=min_rank)
        check_kind("f", **{f"its input {index}": value.type})
        return value

    def stored_weights(self, index: int, *, rank: int | None = None, min_rank: int = 0) -> Value:
        """The first dynamic-range files declare their signed weights as uint8."""
        value, quantization = self.stored(index, rank=rank, min_rank=min_rank), self.tensor(index).quantization
        if value.dtype != UINT8 or quantization is None or self.output.dtype != FLOAT32:
            return value
        if np.any(quantization.zero_point):
            raise unsupported("a real result from uint8 weights with a zero point", "convert the model again")
        return cast(value, INT8)

    def weights(self, index: int, *, rank: int | None = None) -> Value:
        """The real numbers of an input that may be quantised although the others are not."""
        value, quantization = self.stored_weights(index, rank=rank), meaning_of(self.tensor(index))
        if quantization is not None:
            return Dequantize(quantization)(value)
        check_kind("f", **{f"its input {index}": value.type})
        return cast(value, self.output.dtype) if self.output.dtype.kind == "f" else value

    def copied(self, index: int = 0, *, rank: int | None = None, min_rank: int = 0) -> Value:
        """An input whose stored values reach the result unscaled, and so mean what the result's quantisation says."""
        value, result = self.stored(index, rank=rank, min_rank=min_rank), self.output
        if value.dtype != result.dtype:
            raise invalid(f"its input {index} is {value.dtype}, but its result is {result.dtype}")
        quantization = meaning_of(result)
        if quantization is None or quantization.axis is not None:
            return value
        self._copied_as = quantization
        return Dequantize(quantization)(value)

    # Inputs that shape the graph.

    def signed(self, index: int, role: str, count: int | None = None) -> list[Integer]:
        """The elements of an input: numbers, expressions over the sizes, or scalars that only a run can tell."""
        value = self.stored(index)
        check_kind("iu", **{f"its {role}": value.type})
        if count not in (None, value.type.size) or not dims.is_static(value.shape):
            wanted = "a fixed count of" if count is None else count
            raise invalid(f"its {role} must be {wanted} number(s), but is {value.type}")
        return self.sizes.integers(value)

    def extents(self, index: int, role: str, count: int | None = None, bound: Dim | None = None) -> list[Dim]:
        """Those that only a run can tell must be from 0 to `bound`."""
        return [self.sizes.size(number, bound) for number in self.signed(index, role, count)]

    def fixed(self, index: int, role: str, count: int | None = None) -> list[int]:
        """The elements of an input, which may not even follow the input shapes."""
        elements: list[Any] = self.signed(index, role, count)
        if any(isinstance(element, Value) for element in elements):
            raise error(
                f"its {role} must be known before a run, but cannot be worked out from the weights and input shapes",
                f"convert the model with the {role} as a constant, not computed from the values of an input",
            )
        if not dims.is_static(elements):
            raise error(
                f"its {role} must be fixed, but follows the input shapes: {elements}",
                "convert the model with fixed input shapes",
            )
        return elements

    def axis(self, index: int, rank: int) -> int:
        return normalize_axis(self.fixed(index, "axis", 1)[0], rank)

    # Options.

    def option(self, name: str, default: Any = 0) -> Any:
        """`default` is for an operator that has no table of options."""
        self._unread_options.discard(name)
        return self._options.get(name, default)

    def positive(self, name: str, default: int = 0) -> int:
        number: int = self.option(name, default)
        if number < 1:
            raise invalid(f"its {name} must be at least 1, but is {number}")
        return number

    def choice(self, name: str, choices: Sequence[str]) -> str:
        """An enumeration, of which `choices` are the first members."""
        code = self.option(name)
        if not 0 <= code < len(choices):
            raise unsupported(f"{name}={code}", f"convert the model with one of {quoted(choices)}")
        return str(choices[code])

    def subgraph(self, role: str) -> int:
        index: int | None = self.option(f"{role}_subgraph_index", None)
        if index is None:
            raise invalid(f"it names no {role} subgraph")
        return index

    def ignore(self, *names: str) -> None:
        """For options that cannot change the result."""
        self._unread_options.difference_update(names)

    # Results.

    @property
    def output(self) -> Tensor:
        if not self.outputs:
            raise invalid("it has no result")
        return self.outputs[0]

    def update(self, index: int, value: Value) -> None:
        """Give a variable tensor among the inputs its next value."""
        tensor, variables = self.tensor(index), self.context.variables
        if not tensor.is_variable:
            raise invalid(f"its state {tensor.name!r} must be a variable tensor")
        variables.assign(variables.of_tensors[tensor], store(value, tensor, meaning_of(tensor)))

    def finish(self, results: Sequence[Held]) -> list[Held]:
        if self._unread_options:
            raise unsupported(f"its option {quoted(sorted(self._unread_options))}", "convert the model without it")
        if self._unread_inputs:
            raise invalid(f"it has {len(self._inputs)} inputs, more than it takes")
        if len(results) != len(self.outputs):
            raise invalid(f"it has {len(self.outputs)} outputs, but gives {len(results)}")
        return [
            store(result, tensor, self._copied_as or meaning_of(tensor)) if isinstance(result, Value) else result
            for result, tensor in zip(results, self.outputs)
        ]


def store(value: Value, tensor: Tensor, quantization: Quantization | None) -> Value:
    if value.dtype == FLOAT32 and quantization is not None and tensor.dtype.kind in "iu":
        return Quantize(tensor.dtype, quantization)(value)
    if value.dtype != tensor.dtype:
        raise invalid(f"its result {tensor.name!r} is declared as {tensor.dtype}, but is computed as {value.dtype}")
    return value
