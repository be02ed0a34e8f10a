"""For each operator that the writer makes, its table of options, and the version that a runtime must have."""

from __future__ import annotations

from collections.abc import Sequence

import tflite

from dunnock.formats.tflite.file import ABSENT, Operator, Tensor
from dunnock.ir.types import FLOAT32, INT8

_IRREGULAR_TABLES = {
    **dict.fromkeys(("MAX_POOL_2D", "AVERAGE_POOL_2D"), "Pool2D"),
    **dict.fromkeys(("MEAN", "SUM", *(f"REDUCE_{end}" for end in ("PROD", "MAX", "MIN", "ANY", "ALL"))), "Reducer"),
    "BATCH_MATMUL": "BatchMatMul",
    "RESHAPE": "",  # LiteRT would read an empty table as the shape of a scalar.
    "CAST": "",
}
_FOR_INT8 = {
    **dict.fromkeys(("CONV_2D", "DEPTHWISE_CONV_2D", "BROADCAST_TO"), 3),
    "FULLY_CONNECTED": 4,
    **dict.fromkeys(
        ("HARD_SWISH", "PRELU", "RESHAPE", "SHAPE", "CAST", "RELU_N1_TO_1", "LEAKY_RELU", "IF", "WHILE"), 1
    ),
}
"""Any other operator took int8 in its second."""
_FOR_OPTIONS = {"keep_num_dims": 5, "asymmetric_quantize_inputs": 9, "half_pixel_centers": 3, "align_corners": 3}
_FOR_ANY = {"BROADCAST_TO": 2}


def options_table(name: str) -> str | None:
    table = _IRREGULAR_TABLES.get(name, name.title().replace("_", "")) + "Options"
    return table if hasattr(tflite.BuiltinOptions, table) else None


def version_of(operator: Operator, tensors: Sequence[Tensor]) -> int:
    """So that an old runtime refuses a feature that it would pass over."""
    name, options = operator.name, operator.options
    read = [tensors[index] for index in operator.inputs if index != ABSENT]
    needed = [_FOR_ANY.get(name, 1), *(version for option, version in _FOR_OPTIONS.items() if options.get(option))]
    if read and read[0].dtype == INT8 and read[0].quantization and "VARIABLE" not in name:
        needed.append(_FOR_INT8.get(name, 2))
    if name == "DEPTHWISE_CONV_2D" and options["dilation_h_factor"] * options["dilation_w_factor"] > 1:
        needed.append(2)
    if name == "CONV_2D" and read[0].shape[-1] != read[1].shape[-1]:
        needed.append(6)
    if name == "FULLY_CONNECTED":
        is_by_channel = read[1].block_size or (read[1].quantization and read[1].quantization.axis is not None)
        needed.append(12 if is_by_channel and read[0].dtype == FLOAT32 else 6 if len(read) == 2 else 1)
    return max(needed)
