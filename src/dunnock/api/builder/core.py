"""A graph's ends: its inputs, its constants, and the model that it becomes."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Mapping, Sequence

import numpy as np
import numpy.typing as npt

from dunnock.api.builder.call import Call, own_copy
from dunnock.api.builder.rules import as_list
from dunnock.api.builder.tensor import Draft, Operand, Result, Tensor, draft_of, value_of
from dunnock.api.model import Model
from dunnock.ir import dims
from dunnock.ir.conversion import converted
from dunnock.ir.counts import is_whole
from dunnock.ir.dims import Dim
from dunnock.ir.errors import Origin, Problem, error, raise_any
from dunnock.ir.graph import Graph
from dunnock.ir.module import Module
from dunnock.ir.types import FLOAT32, FLOAT64, Array, Quantization, TensorType
from dunnock.ir.values import Constant, Value
from dunnock.ops.composites.quantization import declared_as
from dunnock.ops.primitives.sources import Input


class Core:
    def __init__(self) -> None:
        self._draft = Draft()

    def input(
        self,
        name: str,
        dtype: npt.DTypeLike,
        shape: Sequence[int | str | None],
        *,
        quantization: Quantization | None = None,
    ) -> Tensor:
        """An extent is a number, the name of a dynamic dimension, or None for a dynamic one of its own."""
        with self._source("input", name) as call:
            if (entries := as_list(shape)) is None:
                call.refuse(f"a shape must be a tuple, but is {shape!r}", "write it as (2, 3), or () for a scalar")
            extents = tuple(_extent(call, entry, f"{name}_dim{axis}") for axis, entry in enumerate(entries or ()))
            held = call.dtype(dtype)
            quantization = call.quantization(quantization, held, extents)
        self._draft.inputs[name] = value = Input(name, TensorType(held, extents, quantization))()
        self._draft.made.add(value)
        return Tensor(self._draft, value, quantization, name)

    def constant(
        self,
        data: npt.ArrayLike,
        *,
        dtype: npt.DTypeLike | None = None,
        quantization: Quantization | None = None,
        name: str | None = None,
    ) -> Tensor:
        """A copy of `data`, which holds the stored integers if it is quantised. Python's floats become float32.

        With a `name` it is one of the model's weights, which are saved under that name and can be trained.
        """
        with self._source("constant", name, is_optional=True) as call:
            array = _array(call, data, dtype)
            quantization = call.quantization(quantization, array.dtype, array.shape)
        op = Constant(array, name)
        if name is not None:
            self._draft.weights[name] = op.data
        self._draft.made.add(value := op())
        return Tensor(self._draft, value, quantization, name or "")

    def build(self, outputs: Mapping[str, Tensor]) -> Model:
        """A model of all the inputs, and of what these outputs need. The builder can go on, and build others."""
        if not isinstance(outputs, Mapping) or not outputs:
            raise error(f"a model needs outputs by name, but was given {outputs!r}", "write it as build({'y': y})")
        raise_any(
            Problem(cause=f"the output {name!r} is {x!r}", remedy="map each name to one tensor of this builder")
            for name, x in outputs.items()
            if not (isinstance(name, str) and name and isinstance(x, Tensor) and draft_of(x) is self._draft)
        )
        graph = Graph(
            self._draft.inputs, {name: declared_as(value_of(x), x.quantization) for name, x in outputs.items()}
        )
        used = {node.op.name for node in graph.nodes if isinstance(node.op, Constant)}
        calls = dict.fromkeys(origin for node in graph.nodes for origin in node.origins)
        weights = {name: data for name, data in self._draft.weights.items() if name in used}
        return Model(Module(graph, weights, dict(Counter(origin.operator for origin in calls))))

    def _source(self, operator: str, name: object, *, is_optional: bool = False) -> Call:
        """Inputs and weights share their names, as in a file."""
        call = Call(self._draft, operator, {})
        call.origin = Origin("" if name is None else str(name), operator)
        if not (isinstance(name, str) and name) and not (is_optional and name is None):
            call.refuse(f"a name must be text, and not empty, but is {name!r}")
        elif name in self._draft.inputs or name in self._draft.weights:
            call.refuse(f"an input or a constant is already called {name!r}", "give each its own name")
        return call

    def _call(self, operator: str, result: Result) -> Call:
        return Call(self._draft, operator, result)

    def _each(
        self, operator: str, function: Callable[..., Value], kinds: str, result: Result, **operands: Operand
    ) -> Tensor:
        """An element-wise function of operands that have one type, and broadcast."""
        with self._call(operator, result) as call:
            return call.finish(function(*call.alike(kinds, **operands)))

    def _smooth(self, operator: str, function: Callable[[Value], Value], x: Operand, result: Result) -> Tensor:
        """An element-wise function of real numbers."""
        with self._call(operator, result) as call:
            return call.finish(function(call.floating(x)))


def _extent(call: Call, entry: object, spare_name: str) -> Dim:
    if entry is None or (isinstance(entry, str) and entry):
        return dims.symbol(entry or spare_name)
    if is_whole(entry) and entry == -1:
        call.refuse("an extent cannot be -1", "write None or a name for a dynamic one", spoils_shapes=True)
        return 1
    return call.integer("each extent", entry, 0)


def _array(call: Call, data: npt.ArrayLike, dtype: npt.DTypeLike | None) -> Array:
    try:
        array = np.asarray(data)
    except ValueError:
        raise error("its rows have different lengths", "give an array") from None
    if call.dtype(array.dtype) != array.dtype.newbyteorder("="):
        return np.zeros(array.shape, FLOAT32)
    array = own_copy(array)
    if dtype is None:
        is_python_float = array.dtype == FLOAT64 and not isinstance(data, np.ndarray | np.generic)
        return converted(array, FLOAT32) if is_python_float else array
    result = converted(array, call.dtype(dtype))
    if result.dtype.kind in "iu" and (result != array).any():
        call.refuse(f"{result.dtype} cannot hold {array[result != array][0]}", "round the data, or use a wider type")
    return result
