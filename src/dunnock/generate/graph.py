"""Builds a decoder's graph from its description. Its key-value cache is state that each run appends to in place."""

from __future__ import annotations

import math

import numpy as np

from dunnock.generate.description import Blocks, Description, Matrix, unknown
from dunnock.generate.matrices import expanded, quantized, stacked
from dunnock.ir import dims
from dunnock.ir.errors import Origin, error, quoted
from dunnock.ir.graph import Graph, ancestry
from dunnock.ir.types import FLOAT16, FLOAT32, INT64, UINT8, Array, TensorType
from dunnock.ir.values import Value, apply, cast, clip, constant
from dunnock.ops.composites.attention import attention
from dunnock.ops.composites.block_matmul import BlockMatMul
from dunnock.ops.primitives.indexing import Take
from dunnock.ops.primitives.matmul import MatMul
from dunnock.ops.primitives.movement import Concat, narrow, reshape, transpose, unsqueeze
from dunnock.ops.primitives.reduction import mean
from dunnock.ops.primitives.scattering import Scatter
from dunnock.ops.primitives.sources import Input, Iota, State

_REMEDY = "download or convert the model again"
_LARGEST_HALF = float(np.finfo(FLOAT16).max)


def _product(x: Value, matrix: Matrix) -> Value:
    if not isinstance(matrix, Blocks):
        return MatMul()(x, constant(matrix.T))
    if x.shape[-1] != (inputs := matrix.scales.shape[1] * matrix.block):
        raise error(f"a matrix of {inputs} inputs is given {x.shape[-1]}", _REMEDY)
    return BlockMatMul(*matrix[:3], may_quantize=True)(x, *map(constant, matrix[3:]))


def _outputs_of(matrix: Matrix) -> int:
    return len(matrix.packed if isinstance(matrix, Blocks) else matrix)


class _Decoder:
    """Its inputs are tokens, their positions, an empty tensor as long as the cache's part to read, and the cache."""

    def __init__(self, description: Description, bits: int | None, context: int) -> None:
        self._about = description
        self._bits = bits
        self._context = context
        self._unread = dict(description.tensors)
        self._scorer = "output" if "output.weight" in self._unread else "token_embd"
        self._is_quantized = False
        self._count, self._seen = dims.symbol("tokens"), dims.symbol("seen")
        types = {
            "tokens": TensorType(INT64, (self._count,)),
            "positions": TensorType(INT64, (self._count,)),
            "seen": TensorType(UINT8, (self._seen, 0)),
        }
        self.inputs = {name: Input(name, type)() for name, type in types.items()}
        self.outputs: dict[str, Value] = {}
        self._named: set[Value] = set(self.inputs.values())
        positions = self.inputs["positions"]
        angles = unsqueeze(cast(positions, FLOAT32), [1, 2]) * constant(description.frequencies, FLOAT32)
        self._cos, self._sin = apply("cos", angles), apply("sin", angles)
        self._mask = apply("less_equal", Iota(self._seen)(), unsqueeze(positions, [1]))

    def _take(self, name: str) -> Matrix:
        if name not in self._unread:
            raise error(f"the model lacks the weight {name!r}", _REMEDY)
        return self._unread.pop(name)()

    def _matrix(self, name: str) -> Matrix:
        matrix = self._take(f"{name}.weight")
        # The logits suffer most from rounding, so their matrix keeps 8 bits, as in llama.cpp's usual files.
        if self._bits is not None:
            matrix = quantized(matrix, 8 if name == self._scorer else self._bits)
        self._is_quantized |= isinstance(matrix, Blocks)
        return matrix

    def _vector(self, name: str) -> Array:
        return expanded(self._take(name))

    def _name(self, result: Value, name: str, operator: str) -> Value:
        for node in ancestry([result], stop=self._named):
            node.origins = (Origin(name, operator),)
            self._named.add(node)
        return result

    def _linear(self, x: Value, *names: str) -> list[Value]:
        """Layers that read the same input are one product, where their formats allow."""
        matrices = [self._matrix(name) for name in names]
        if (whole := stacked(matrices) if len(names) > 1 else None) is None:
            results = [_product(x, matrix) for matrix in matrices]
        else:
            sizes, both = list(map(_outputs_of, matrices)), _product(x, whole)
            results = [narrow(both, 1, sum(sizes[:place]), size) for place, size in enumerate(sizes)]
        biases = (f"{name}.bias" for name in names)
        return [y + constant(self._vector(bias)) if bias in self._unread else y for y, bias in zip(results, biases)]

    def _norm(self, x: Value, name: str) -> Value:
        gain = 1 / apply("sqrt", mean(x * x, [x.rank - 1]) + self._about.epsilon)
        return x * gain * constant(self._vector(f"{name}.weight"))

    def _rotated(self, x: Value) -> Value:
        """Its pairs come out in two halves. Queries and keys alike do, so their products are the same."""
        pairs, step = self._about.head_size // 2, 1 + self._about.is_interleaved
        real, imaginary = (narrow(x, 2, start, pairs, step) for start in (0, 1 if step == 2 else pairs))
        return Concat(2)(real * self._cos - imaginary * self._sin, imaginary * self._cos + real * self._sin)

    def _appended(self, name: str, rows: Value) -> Value:
        """The cache, as far as it is read, with `rows` in it."""
        dtype = FLOAT16 if self._is_quantized else FLOAT32
        # Each head's rows lie together, so that it reads one stream of memory.
        _, heads, size = rows.shape
        self.inputs[name] = old = State(name, TensorType(dtype, (heads * self._context, size)), name)()
        places = unsqueeze(self.inputs["positions"], [1]) + Iota(heads)() * self._context
        stored = cast(clip(rows, -_LARGEST_HALF, _LARGEST_HALF), dtype) if dtype == FLOAT16 else rows
        self.outputs[name] = new = Scatter(None)(old, places, stored)
        return narrow(reshape(new, (heads, self._context, size)), 1, 0, self._seen)

    def _attention(self, x: Value, layer: str) -> Value:
        about = self._about
        parts = self._linear(x, *(f"{layer}.attn_{part}" for part in "qkv"))
        counts = about.heads, about.key_heads, about.key_heads
        query, key, value = (reshape(y, (self._count, count, about.head_size)) for y, count in zip(parts, counts))
        if about.family == "qwen3":
            query, key = self._norm(query, f"{layer}.attn_q_norm"), self._norm(key, f"{layer}.attn_k_norm")
        held = self._appended(layer, Concat(1)(self._rotated(key), value))
        keys, values = (cast(narrow(held, 0, start, about.key_heads), FLOAT32) for start in (0, about.key_heads))
        heads = attention(
            transpose(self._rotated(query), (1, 0, 2)),
            keys,
            values,
            scale=1 / math.sqrt(about.head_size),
            masks=[self._mask],
            group_size=about.heads // about.key_heads,
        )
        joined = reshape(transpose(heads, (1, 0, 2)), (self._count, about.heads * about.head_size))
        return self._linear(joined, f"{layer}.attn_output")[0]

    def _feed_forward(self, x: Value, layer: str) -> Value:
        gate, up = self._linear(x, f"{layer}.ffn_gate", f"{layer}.ffn_up")
        return self._linear(gate * apply("sigmoid", gate) * up, f"{layer}.ffn_down")[0]

    def _embedded(self, table: Matrix) -> Value:
        def rows(array: Array) -> Value:
            return constant(array) if array.shape == (1, 1) else Take(0)(constant(array), self.inputs["tokens"])

        if not isinstance(table, Blocks):
            return rows(table)
        return BlockMatMul(*table[:3]).expanded(*map(rows, table[3:]))

    def logits(self) -> Value:
        """Of the last token."""
        table = self._matrix("token_embd")
        x = self._name(self._embedded(table), "token_embd", "Embedding")
        for layer in (f"blk.{number}" for number in range(self._about.layers)):
            x = self._name(x + self._attention(self._norm(x, f"{layer}.attn_norm"), layer), layer, "Attention")
            if layer == f"blk.{self._about.layers - 1}":
                x = narrow(x, 0, self._count - 1, 1)
            x = self._name(x + self._feed_forward(self._norm(x, f"{layer}.ffn_norm"), layer), layer, "MLP")
        x = self._norm(x, "output_norm")
        logits = self._linear(x, "output")[0] if self._scorer == "output" else _product(x, table)
        if self._unread:
            raise unknown(f"a model with the weight {quoted(sorted(self._unread)[:3])}")
        if logits.shape[1] != _outputs_of(table):
            raise error(f"it embeds {_outputs_of(table)} tokens, but scores {logits.shape[1]}", _REMEDY)
        return self._name(reshape(logits, logits.shape[1:]), "output", "Logits")


def decoder_graph(description: Description, bits: int | None, context: int) -> Graph:
    """With `bits`, wider matrices are quantised."""
    decoder = _Decoder(description, bits, context)
    logits = decoder.logits()
    return Graph(decoder.inputs, {"logits": logits, **decoder.outputs})
