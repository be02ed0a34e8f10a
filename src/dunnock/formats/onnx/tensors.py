"""Element types and stored tensors, in the file or beside it."""

from __future__ import annotations

import math
import os
from pathlib import Path

import numpy as np
from onnx import SparseTensorProto, TensorProto

from dunnock.ir.errors import DunnockError, error
from dunnock.ir.types import Array, DType

# Each type, with the field that holds its elements when they are not raw bytes.
_TYPES: dict[int, tuple[str, str]] = {
    TensorProto.FLOAT: ("float32", "float_data"),
    TensorProto.DOUBLE: ("float64", "double_data"),
    TensorProto.FLOAT16: ("float16", "int32_data"),
    TensorProto.BOOL: ("bool", "int32_data"),
    TensorProto.INT8: ("int8", "int32_data"),
    TensorProto.INT16: ("int16", "int32_data"),
    TensorProto.INT32: ("int32", "int32_data"),
    TensorProto.INT64: ("int64", "int64_data"),
    TensorProto.UINT8: ("uint8", "int32_data"),
    TensorProto.UINT16: ("uint16", "int32_data"),
    TensorProto.UINT32: ("uint32", "uint64_data"),
    TensorProto.UINT64: ("uint64", "uint64_data"),
}


def dtype_of(code: int, subject: str) -> DType:
    if code not in _TYPES:
        name = TensorProto.DataType.Name(code).lower() if code in TensorProto.DataType.values() else code
        raise error(
            f"{subject} has the element type {name}, which is not supported",
            "export the model with float16, float32, float64, boolean or 8- to 64-bit integer tensors",
        )
    return np.dtype(_TYPES[code][0])


def _damaged(cause: str) -> DunnockError:
    return error(cause, "download or export the model again")


class TensorReader:
    """Decodes tensors into read-only arrays that do not keep the parsed file alive."""

    def __init__(self, model_path: Path | None) -> None:
        self._model_path = model_path

    def __call__(self, tensor: TensorProto, name: str, raw_data: bytes | None = None) -> Array:
        """`raw_data` stands in for the tensor's own, where parsing kept that apart."""
        subject = f"the tensor {name!r}"
        dtype, shape = dtype_of(tensor.data_type, subject), tuple(tensor.dims)
        if min(shape, default=0) < 0:
            raise _damaged(f"{subject} has the impossible shape {list(shape)}")
        expected = math.prod(shape) * dtype.itemsize
        if tensor.data_location == TensorProto.EXTERNAL:
            stored = self._external(tensor, subject, expected)
        elif raw_data is not None:
            stored = raw_data
        elif tensor.HasField("raw_data"):
            stored = tensor.raw_data
        else:
            listed = np.array(getattr(tensor, _TYPES[tensor.data_type][1]))
            stored = listed.astype(np.uint16 if dtype == np.float16 else dtype).tobytes()
        if len(stored) != expected:
            raise _damaged(f"{subject} is {dtype}{list(shape)}, which takes {expected} bytes, but holds {len(stored)}")
        return np.frombuffer(stored, dtype).reshape(shape)

    def sparse(self, tensor: SparseTensorProto, name: str) -> Array:
        """As a dense array. Its indices are flat, or one row of coordinates for each value."""
        values, indices = self(tensor.values, name), self(tensor.indices, name)
        try:
            dense = np.zeros(tuple(tensor.dims), values.dtype)
            dense.reshape(-1)[np.ravel_multi_index(tuple(indices.T), dense.shape) if indices.ndim == 2 else indices] = (
                values
            )
        except (IndexError, TypeError, ValueError, MemoryError):
            raise _damaged(f"the indices of the sparse tensor {name!r} do not fit its values and shape") from None
        return dense

    def _external(self, tensor: TensorProto, subject: str, expected: int) -> bytes:
        entries = {entry.key: str(entry.value) for entry in tensor.external_data}
        numbers = entries.get("offset", "0"), entries.get("length", str(expected))
        if not entries.get("location") or not all(map(str.isdecimal, numbers)):
            raise _damaged(f"{subject} is stored in another file, but does not say properly where: {entries}")
        offset, length = map(int, numbers)
        path = self._locate(entries["location"])
        # These messages leave the tensor out, so that one bad file is one problem.
        try:
            size = path.stat().st_size
            if offset + length > size:
                raise _damaged(f"the weights file {str(path)!r} is too short for this model, at {size} bytes")
            with path.open("rb") as file:
                file.seek(offset)
                return file.read(length)
        except FileNotFoundError:
            raise error(
                f"the model keeps weights in {str(path)!r}, which does not exist",
                "download or copy that file too, and keep it beside the model",
            ) from None
        except (OSError, ValueError) as failure:
            raise error(f"the weights file {str(path)!r} cannot be read ({failure})", "check that file") from None

    def _locate(self, location: str) -> Path:
        if self._model_path is None:
            raise error(
                f"the model keeps weights in the file {location!r}, which cannot be found from bytes",
                "load the model by its path",
            )
        folder = self._model_path.parent
        # In a download cache the model and its weights are both links into a store, so links must be trusted there.
        settle = os.path.abspath if self._model_path.is_symlink() else os.path.realpath
        if "\0" in location or not Path(settle(folder / location)).is_relative_to(settle(folder)):
            raise error(
                f"the model keeps weights in {location!r}, which is outside its folder",
                "put the weights file in the model's folder, and save the model with that location",
            )
        return folder / location
