"""The graph that generates. Its key-value cache is state that each run appends to in place."""

from __future__ import annotations

import numpy as np

from dunnock.formats.adapters import Adapters
from dunnock.generate.description import Blocks, Description, Matrix
from dunnock.generate.layers import Layers, check_inputs, outputs_of
from dunnock.generate.matrices import in_halves, stacked
from dunnock.ir import dims
from dunnock.ir.errors import error, quoted
from dunnock.ir.graph import Graph
from dunnock.ir.types import FLOAT16, FLOAT32, INT64, UINT8, Array, TensorType
from dunnock.ir.values import Value, apply, cast, clip, constant
from dunnock.ops.composites.block_matmul import BlockMatMul
from dunnock.ops.primitives.matmul import MatMul
from dunnock.ops.primitives.movement import Concat, narrow, reshape, unsqueeze
from dunnock.ops.primitives.scattering import Scatter
from dunnock.ops.primitives.sources import Input, Iota, State

_LARGEST_HALF = float(np.finfo(FLOAT16).max)
_OTHER_MODEL = "give the model that the adapters were trained for"


def _product(x: Value, matrix: Matrix) -> Value:
    if not isinstance(matrix, Blocks):
        return MatMul()(x, constant(matrix.T))
    check_inputs(x, matrix)
    return BlockMatMul(*matrix[:3], may_quantize=True)(x, *map(constant, matrix[3:]))


class _Decoder(Layers):
    """Its inputs are tokens, their positions, an empty tensor as long as the cache's part to read, and the cache."""

    def __init__(self, description: Description, bits: int | None, context: int, adapters: Adapters) -> None:
        self._context = context
        self._adapters = adapters
        self._count, self._seen_count = dims.symbol("tokens"), dims.symbol("seen")
        types = {
            "tokens": TensorType(INT64, (self._count,)),
            "positions": TensorType(INT64, (self._count,)),
            "seen": TensorType(UINT8, (self._seen_count, 0)),
        }
        self.inputs = {name: Input(name, type)() for name, type in types.items()}
        self.outputs: dict[str, Value] = {}
        positions = self.inputs["positions"]
        mask = apply("less_equal", Iota(self._seen_count)(), unsqueeze(positions, [1]))
        super().__init__(description, bits, self.inputs["tokens"], positions, mask)

    def _weight(self, array: Array, name: str) -> Value:
        return constant(array)

    def _take(self, name: str) -> Matrix:
        stored = super()._take(name)
        if (trained := self._adapters.weights.get(name)) is None:
            return stored
        if isinstance(stored, Blocks) or stored.shape != trained.shape:
            raise error(f"the adapters' weight {name!r} is not of the model's shape or type", _OTHER_MODEL)
        return trained

    def _products(self, x: Value, matrices: dict[str, Matrix]) -> list[Value]:
        """They are one product, where their formats allow."""
        own = list(matrices.values())
        if (whole := stacked(own) if len(own) > 1 else None) is None:
            results = [_product(x, matrix) for matrix in own]
        else:
            sizes, both = list(map(outputs_of, own)), _product(x, whole)
            results = [narrow(both, 1, sum(sizes[:place]), size) for place, size in enumerate(sizes)]
        return [self._adapted(x, y, f"{name}.weight") for name, y in zip(matrices, results)]

    def _adapted(self, x: Value, y: Value, name: str) -> Value:
        if name not in self._adapters.pairs:
            return y
        down, up = self._adapters.pairs[name]
        if (shape := (*down.shape[:-1], up.shape[1])) != (x.shape[-1], y.shape[-1]):
            cause = f"the adapter of {name!r} is for the shape {list(shape)}, not {[x.shape[-1], y.shape[-1]]}"
            raise error(cause, _OTHER_MODEL)
        return y + MatMul()(MatMul()(x, constant(down)), constant(up * self._adapters.scale, FLOAT32))

    def _seen(self, layer: str, key: Value, value: Value) -> tuple[Value, Value]:
        held, heads = self._appended(layer, Concat(1)(key, value)), self._about.key_heads
        return cast(narrow(held, 0, 0, heads), FLOAT32), cast(narrow(held, 0, heads, heads), FLOAT32)

    def _appended(self, name: str, rows: Value) -> Value:
        """The cache, as far as it is read, with `rows` in it."""
        dtype = FLOAT16 if self._is_quantized else FLOAT32
        # Each head's rows lie together, so that it reads one stream of memory.
        _, heads, size = rows.shape
        self.inputs[name] = old = State(name, TensorType(dtype, (heads * self._context, size)), name)()
        places = unsqueeze(self.inputs["positions"], [1]) + Iota(heads)() * self._context
        stored = cast(clip(rows, -_LARGEST_HALF, _LARGEST_HALF), dtype) if dtype == FLOAT16 else rows
        self.outputs[name] = new = Scatter(None)(old, places, stored)
        return narrow(reshape(new, (heads, self._context, size)), 1, 0, self._seen_count)

    def _scored(self, x: Value) -> Value:
        return narrow(x, 0, self._count - 1, 1)


def decoder_graph(description: Description, bits: int | None, context: int, adapters: Adapters | None = None) -> Graph:
    """It gives the last token's logits."""
    if adapters is not None:
        description = in_halves(description)
        if unknown := sorted({*adapters.pairs, *adapters.weights} - description.tensors.keys()):
            raise error(f"the model has no layer with the weight {quoted(unknown[:3])}", _OTHER_MODEL)
    decoder = _Decoder(description, bits, context, adapters or Adapters({}, 1, {}))
    logits = decoder.logits()
    flat = reshape(logits, logits.shape[1:])
    flat.origins = logits.origins
    return Graph(decoder.inputs, {"logits": flat, **decoder.outputs})
