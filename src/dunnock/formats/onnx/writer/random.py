"""Random numbers, which the runtime of the file draws for itself."""

from __future__ import annotations

from dunnock.formats.onnx.writer.standard import Standard, standard, vector, writes
from dunnock.ir import dims
from dunnock.ir.values import Value, constant
from dunnock.ops.composites.randomness import Random


@writes(Random)
def _random(op: Random, node: Value, run_number: Value) -> Value:
    operator = f"Random{op.distribution.capitalize()}"
    attributes = (("dtype", op.dtype), *([] if op.seed is None else [("seed", op.seed)]))
    if op.shape and dims.is_static(op.shape):
        return Standard(operator, (*attributes, ("shape", op.shape)), node.type, salt=op.salt)()
    like = standard("Expand", node.type, constant(0, op.dtype), vector(op.shape))
    return Standard(f"{operator}Like", attributes, node.type, salt=op.salt)(like)
