"""A tensor's type, quantisation and data, from its table."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import tflite
from flatbuffers.number_types import Int32Flags

from dunnock.formats.tflite.file import Tensor
from dunnock.formats.tflite.tables import DamageError, children, has_newer_fields, member, names_of, numbers, text
from dunnock.ir.limits import MOST_AXES
from dunnock.ir.types import INT8, INT64, UINT8, Array, DType, Quantization

_TYPE_NAMES = names_of(tflite.TensorType) | {19: "INT2", 20: "UINT4", 21: "FLOAT8_E4M3FN", 22: "FLOAT8_E5M2"}
_PLAIN_TYPES = "BOOL COMPLEX64 FLOAT16 FLOAT32 FLOAT64 INT8 INT16 INT32 INT64 UINT8 UINT16 UINT32 UINT64"
RESOURCE = np.dtype(object)
_DTYPES = {name: np.dtype(name.lower()) for name in _PLAIN_TYPES.split()} | {"INT4": INT8, "RESOURCE": RESOURCE}
_QUANTIZATION_DETAILS = {1: "custom quantisation", 3: "multi-axis quantisation"}
BLOCKWISE = 2
_INDEX_VECTORS = {1: tflite.Int32Vector, 2: tflite.Uint16Vector, 3: tflite.Uint8Vector}
_MOST_ELEMENTS = 2**31 - 1


def read_tensor(table: Any, name: str, buffer: Array) -> Tensor:
    type_name = _TYPE_NAMES.get(table.Type(), f"numbered {table.Type()}")
    dtype, shape = _DTYPES.get(type_name, UINT8), numbers(table, "Shape")
    signature = numbers(table, "ShapeSignature") or shape
    if min(shape, default=0) < 0 or len(shape) > MOST_AXES or math.prod(filter(None, shape)) > _MOST_ELEMENTS:
        raise DamageError(f"the tensor {name!r} has the shape {list(shape[:MOST_AXES])}")
    lacking = _lacking(table, type_name, buffer)
    has_data = not lacking and dtype != RESOURCE and (buffer.size or 0 in shape)
    return Tensor(
        name=name,
        stored_name=text(table.Name()),
        dtype=dtype,
        shape=shape,
        shape_signature=signature if len(signature) == len(shape) else shape,
        quantization=None if lacking else _quantization(table.Quantization(), dtype, len(shape)),
        data=_data(table, name, buffer, type_name, shape) if has_data else None,
        is_variable=bool(table.IsVariable()),
        is_int4=type_name == "INT4",
        opaque=None if type_name in _DTYPES else (table.Type(), buffer.tobytes()),
        lacking=lacking,
    )


def with_blocks(tensor: Tensor, table: Any, tensors: Sequence[Tensor]) -> Tensor:
    """The scales of block-wise weights are another of the subgraph's `tensors`."""
    if tensor.lacking or table.Quantization() is None or table.Quantization().DetailsType() != BLOCKWISE:
        return tensor
    if (details := table.Quantization().Details()) is None:
        raise DamageError(f"the tensor {tensor.name!r} does not describe its blocks")
    # The schema package has no class for this table.
    scales, zero_points, size = (details.GetSlot(slot, 0, Int32Flags) for slot in (4, 6, 8))
    if zero_points >= 0 or tensor.data is None or tensor.dtype != INT8 or len(tensor.shape) != 2 or size % 2:
        return replace(tensor, lacking="block-wise quantisation, other than of a signed matrix with no zero points")
    data = tensors[scales].data if 0 <= scales < len(tensors) else None
    if (
        data is None
        or data.dtype.kind != "f"
        or size < 1
        or tensor.shape[1] % size
        or data.size * size != tensor.data.size
    ):
        raise DamageError(f"the scales of the tensor {tensor.name!r} do not fit its blocks")
    return replace(tensor, block_size=size, block_scales=data.reshape(tensor.shape[0], tensor.shape[1] // size))


def _lacking(table: Any, type_name: str, buffer: Array) -> str | None:
    if type_name not in _DTYPES:
        return f"the type {type_name}"
    if has_newer_fields(table):
        return "an external buffer"
    if table.Quantization() is not None and (details := table.Quantization().DetailsType()) not in (0, BLOCKWISE):
        return _QUANTIZATION_DETAILS.get(details, f"quantisation of kind {details}")
    if type_name == "INT4" and not buffer.size:
        return "the type INT4 for anything but weights"
    return None


def _quantization(table: Any, dtype: DType, rank: int) -> Quantization | None:
    if table is None:
        return None
    scales, zero_points = numbers(table, "Scale"), numbers(table, "ZeroPoint")
    table.MinAsNumpy(), table.MaxAsNumpy()  # Unused, but a cut through them must be noticed.
    if dtype.kind not in "iu" or scales in ((), (0,)):
        return None
    if len(zero_points) not in (1, len(scales)):
        raise DamageError(f"a tensor has {len(scales)} scales, but {len(zero_points)} zero points")
    limits = np.iinfo(dtype)
    if not limits.min <= min(zero_points) <= max(zero_points) <= limits.max:
        raise DamageError(f"a tensor of {dtype} has a zero point that the type cannot hold")
    if len(scales) == 1:
        return Quantization(scale=scales[0], zero_point=zero_points[0])
    # Early converters gave a depthwise convolution's bias the axis of its weights.
    axis = 0 if rank == 1 else table.QuantizedDimension()
    return Quantization(scale=scales, zero_point=zero_points * (len(scales) // len(zero_points)), axis=axis)


def _data(table: Any, name: str, buffer: Array, type_name: str, shape: tuple[int, ...]) -> Array:
    dtype, sparsity = _DTYPES[type_name], table.Sparsity()
    places = None if sparsity is None else _sparse_places(sparsity, shape)
    count = math.prod(shape) if places is None else places.size
    needed = (count + 1) // 2 if type_name == "INT4" else count * dtype.itemsize
    if buffer.size < needed:
        raise DamageError(f"the tensor {name!r} needs {needed} bytes, but has {buffer.size}")
    buffer = buffer[:needed]  # Some converters pad it.
    if type_name == "INT4":
        stored = (np.stack([buffer << 4, buffer], -1).view(INT8) >> 4).ravel()[:count]
    else:
        stored = buffer != 0 if dtype.kind == "b" else np.require(buffer.view(dtype), requirements="A")
    if places is None:
        return stored.reshape(shape)
    dense = np.zeros(shape, dtype)
    dense.flat[places] = stored
    return dense


def _sparse_places(sparsity: Any, shape: tuple[int, ...]) -> Array:
    """Where each stored element lies in the flattened tensor. Each level of the tree is dense or compressed."""
    order, blocked = numbers(sparsity, "TraversalOrder"), numbers(sparsity, "BlockMap")
    levels = list(children(sparsity, "DimMetadata"))
    if not sorted(order) == list(range(len(levels))) == list(range(len(shape) + len(blocked))):
        raise DamageError("a sparse tensor's axes do not fit its shape")
    columns: list[Array] = []
    count = 1
    for level in levels:
        if level.Format() == tflite.DimensionType.DENSE:
            if not 0 <= count * level.DenseSize() <= math.prod(shape):
                raise DamageError("a sparse tensor has more elements than its shape")
            repeats, positions = np.full(count, level.DenseSize()), np.tile(np.arange(level.DenseSize()), count)
        else:
            repeats = np.diff(_index_vector(level.ArraySegmentsType(), level.ArraySegments()))
            positions = _index_vector(level.ArrayIndicesType(), level.ArrayIndices())
            if repeats.sum() != positions.size:
                raise DamageError("a sparse tensor's segments do not fit its indices")
        columns, count = [*(np.repeat(column, repeats) for column in columns), positions], positions.size
    coordinates = dict(zip(order, columns))
    for block, axis in enumerate(blocked, len(shape)):
        coordinates[axis] = coordinates[axis] * levels[order.index(block)].DenseSize() + coordinates[block]
    return np.asarray(np.ravel_multi_index([coordinates[axis] for axis in range(len(shape))], shape))


def _index_vector(kind: int, union: Any) -> Array:
    return np.array(numbers(member(_INDEX_VECTORS[kind], union), "Values"), INT64)
