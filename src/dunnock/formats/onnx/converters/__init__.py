"""One small function for each ONNX operator, in a module for each family. Importing a module registers them."""

from dunnock.formats.onnx.converters import (  # noqa: F401
    activations,
    arithmetic,
    convolution,
    einsum,
    functions,
    indexing,
    matmul,
    movement,
    normalization,
    ordering,
    pooling,
    quantization,
    reduction,
    resize,
    shapes,
    sources,
)
from dunnock.formats.onnx.converters.registry import CONVERTERS, DOMAINS, STANDARD_DOMAINS, convert

__all__ = ["CONVERTERS", "DOMAINS", "STANDARD_DOMAINS", "convert"]
