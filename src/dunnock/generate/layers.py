"""A decoder's layers, which generating and training share. Each works on the last axis of its input."""

from __future__ import annotations

import math

from dunnock.generate.description import Blocks, Description, Matrix, unknown
from dunnock.generate.matrices import expanded, quantized
from dunnock.ir.errors import Origin, error, quoted
from dunnock.ir.graph import ancestry
from dunnock.ir.types import FLOAT32, Array
from dunnock.ir.values import Value, apply, cast, constant
from dunnock.ops.composites.attention import attention
from dunnock.ops.composites.block_matmul import BlockMatMul
from dunnock.ops.primitives.indexing import Take
from dunnock.ops.primitives.movement import Concat, move_axis, narrow, reshape, unsqueeze
from dunnock.ops.primitives.reduction import mean
from dunnock.ops.primitives.sources import Input

REMEDY = "download or convert the model again"


def outputs_of(matrix: Matrix) -> int:
    return len(matrix.packed if isinstance(matrix, Blocks) else matrix)


def check_inputs(x: Value, matrix: Blocks) -> None:
    if x.shape[-1] != (inputs := matrix.scales.shape[1] * matrix.block):
        raise error(f"a matrix of {inputs} inputs is given {x.shape[-1]}", REMEDY)


class Layers:
    """With `bits`, wider matrices are quantised. `mask` tells which keys each of the `positions` sees."""

    def __init__(
        self, description: Description, bits: int | None, tokens: Value, positions: Value, mask: Value
    ) -> None:
        self._about = description
        self._bits = bits
        self._tokens = tokens
        self._mask = mask
        self._unread = dict(description.tensors)
        self._scorer = "output" if "output.weight" in self._unread else "token_embd"
        self._is_quantized = False
        self._named: set[Value] = set()
        angles = unsqueeze(cast(positions, FLOAT32), [1, 2]) * constant(description.frequencies, FLOAT32)
        self._cos, self._sin = apply("cos", angles), apply("sin", angles)

    def _weight(self, array: Array, name: str) -> Value:
        raise NotImplementedError

    def _products(self, x: Value, matrices: dict[str, Matrix]) -> list[Value]:
        """Of layers that read the same input, by their names."""
        raise NotImplementedError

    def _seen(self, layer: str, key: Value, value: Value) -> tuple[Value, Value]:
        """All the keys and values that are attended to, with the heads before the tokens."""
        raise NotImplementedError

    def _scored(self, x: Value) -> Value:
        """The tokens that get logits."""
        return x

    def _take(self, name: str) -> Matrix:
        if name not in self._unread:
            raise error(f"the model lacks the weight {name!r}", REMEDY)
        return self._unread.pop(name)()

    def _matrix(self, name: str) -> Matrix:
        matrix = self._take(f"{name}.weight")
        # The logits suffer most from rounding, so their matrix keeps 8 bits, as in llama.cpp's usual files.
        if self._bits is not None:
            matrix = quantized(matrix, 8 if name == self._scorer else self._bits)
        self._is_quantized |= isinstance(matrix, Blocks)
        return matrix

    def _blocks(self, matrix: Blocks, name: str) -> list[Value]:
        parts = {"weight": matrix.packed, "scales": matrix.scales, "shifts": matrix.shifts}
        return [self._weight(array, f"{name}.{part}") for part, array in parts.items()]

    def _vector(self, name: str) -> Value:
        return self._weight(expanded(self._take(name)), name)

    def _name(self, result: Value, name: str, operator: str) -> Value:
        for node in ancestry([result], stop=self._named):
            node.origins = () if isinstance(node.op, Input) else (Origin(name, operator),)
            self._named.add(node)
        return result

    def _linear(self, x: Value, *names: str) -> list[Value]:
        results = self._products(x, {name: self._matrix(name) for name in names})
        biases = (f"{name}.bias" for name in names)
        return [y + self._vector(bias) if bias in self._unread else y for y, bias in zip(results, biases)]

    def _norm(self, x: Value, name: str) -> Value:
        gain = 1 / apply("sqrt", mean(x * x, [x.rank - 1]) + self._about.epsilon)
        return x * gain * self._vector(f"{name}.weight")

    def _rotated(self, x: Value) -> Value:
        """Its pairs come out in two halves. Queries and keys alike do, so their products are the same."""
        pairs, step, last = self._about.head_size // 2, 1 + self._about.is_interleaved, x.rank - 1
        real, imaginary = (narrow(x, last, start, pairs, step) for start in (0, 1 if step == 2 else pairs))
        return Concat(last)(real * self._cos - imaginary * self._sin, imaginary * self._cos + real * self._sin)

    def _attention(self, x: Value, layer: str) -> Value:
        about, rows = self._about, x.shape[:-1]
        parts = self._linear(x, *(f"{layer}.attn_{part}" for part in "qkv"))
        counts = about.heads, about.key_heads, about.key_heads
        query, key, value = (reshape(y, (*rows, count, about.head_size)) for y, count in zip(parts, counts))
        if about.family == "qwen3":
            query, key = self._norm(query, f"{layer}.attn_q_norm"), self._norm(key, f"{layer}.attn_k_norm")
        keys, values = self._seen(layer, self._rotated(key), value)
        heads = attention(
            move_axis(self._rotated(query), -2, -3),
            keys,
            values,
            scale=1 / math.sqrt(about.head_size),
            masks=[self._mask],
            group_size=about.heads // about.key_heads,
        )
        joined = reshape(move_axis(heads, -3, -2), (*rows, about.heads * about.head_size))
        return self._linear(joined, f"{layer}.attn_output")[0]

    def _feed_forward(self, x: Value, layer: str) -> Value:
        gate, up = self._linear(x, f"{layer}.ffn_gate", f"{layer}.ffn_up")
        return self._linear(gate * apply("sigmoid", gate) * up, f"{layer}.ffn_down")[0]

    def _embedded(self, table: Matrix) -> Value:
        if not isinstance(table, Blocks):
            return Take(0)(self._weight(table, "token_embd.weight"), self._tokens)
        tokens = reshape(self._tokens, [self._tokens.type.size])
        parts = (x if x.shape == (1, 1) else Take(0)(x, tokens) for x in self._blocks(table, "token_embd"))
        rows = BlockMatMul(*table[:3]).expanded(*parts)
        return reshape(rows, (*self._tokens.shape, rows.shape[-1]))

    def logits(self) -> Value:
        table = self._matrix("token_embd")
        x = self._name(self._embedded(table), "token_embd", "Embedding")
        for layer in (f"blk.{number}" for number in range(self._about.layers)):
            x = self._name(x + self._attention(self._norm(x, f"{layer}.attn_norm"), layer), layer, "Attention")
            if layer == f"blk.{self._about.layers - 1}":
                x = self._scored(x)
            x = self._name(x + self._feed_forward(self._norm(x, f"{layer}.ffn_norm"), layer), layer, "MLP")
        x = self._norm(x, "output_norm")
        (logits,) = self._linear(x, "output") if self._scorer == "output" else self._products(x, {"token_embd": table})
        if self._unread:
            raise unknown(f"a model with the weight {quoted(sorted(self._unread)[:3])}")
        if logits.shape[-1] != outputs_of(table):
            raise error(f"it embeds {outputs_of(table)} tokens, but scores {logits.shape[-1]}", REMEDY)
        return self._name(logits, "output", "Logits")
