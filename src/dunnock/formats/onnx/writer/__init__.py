"""Graphs to ONNX files.

The modules here give rules that rewrite our operators as `Standard` nodes, which `proto` then writes one for one.
`api/saving.py` applies the rules in order.
"""

from dunnock.formats.onnx.writer import (  # noqa: F401
    indexing,
    movement,
    nms,
    pointwise,
    products,
    quantization,
    random,
    reductions,
)
