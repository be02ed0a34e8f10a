"""One small function for each ONNX operator, in a module for each family. Importing a module registers them."""

from dunnock.formats.onnx.converters import (  # noqa: F401
    activations,
    arithmetic,
    control,
    convolution,
    einsum,
    features,
    functions,
    indexing,
    matmul,
    microsoft_attention,
    microsoft_blocks,
    microsoft_grouped_attention,
    microsoft_layers,
    microsoft_rotary,
    movement,
    normalization,
    ordering,
    packed,
    pooling,
    quantization,
    recurrent,
    reduction,
    resize,
    sequences,
    shapes,
    sources,
    text,
)
from dunnock.formats.onnx.converters.registry import CONVERTERS, DOMAINS, STANDARD_DOMAINS, convert

__all__ = ["CONVERTERS", "DOMAINS", "STANDARD_DOMAINS", "convert"]
