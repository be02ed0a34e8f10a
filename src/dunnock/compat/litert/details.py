"""A tensor, described as LiteRT describes it."""

from __future__ import annotations

from typing import Any

import numpy as np

from dunnock.formats.tflite.file import Tensor
from dunnock.ir.types import FLOAT32, INT32, Quantization

_UNQUANTIZED = Quantization(scale=(), zero_point=())


def describe(tensor: Tensor, index: int, shape: tuple[int, ...]) -> dict[str, Any]:
    quantization = tensor.quantization or _UNQUANTIZED
    is_per_tensor = tensor.quantization is not None and quantization.axis is None
    return {
        "name": tensor.stored_name,
        "index": index,
        "shape": np.array(shape, INT32),
        "shape_signature": np.array(tensor.shape_signature if -1 in tensor.shape_signature else shape, INT32),
        "dtype": tensor.dtype.type,
        "quantization": (quantization.scale, quantization.zero_point) if is_per_tensor else (0.0, 0),
        "quantization_parameters": {
            "scales": np.array(quantization.scale, FLOAT32, ndmin=1),
            "zero_points": np.array(quantization.zero_point, INT32, ndmin=1),
            "quantized_dimension": quantization.axis or 0,
            "block_size": 0,
        },
        "sparsity_parameters": {},
    }
