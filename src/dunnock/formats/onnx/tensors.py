"""Element types and stored tensors, in the file or beside it."""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Mapping
from pathlib import Path

import numpy as np
from onnx import SparseTensorProto, TensorProto

from dunnock.ir.errors import DunnockError, error
from dunnock.ir.limits import check_shape
from dunnock.ir.types import BOOL, TEXT, UINT8, Array, DType, bit_width, dtype_named

# Each type, with the field that holds its elements when they are not raw bytes. By name, as older onnx lacks some.
_TYPES_BY_NAME = {
    "FLOAT": ("float32", "float_data"),
    "DOUBLE": ("float64", "double_data"),
    "INT64": ("int64", "int64_data"),
    "STRING": ("string", "string_data"),
    **{name: (name.lower(), "uint64_data") for name in ("UINT32", "UINT64")},
    **{name: (name.lower(), "int32_data") for name in ("BOOL", "FLOAT16", "BFLOAT16", "INT32")},
    **{f"{name}{bits}": (f"{name.lower()}{bits}", "int32_data") for name in ("INT", "UINT") for bits in (2, 4, 8, 16)},
    **{
        f"FLOAT8{name}": (f"float8_{name.lower()}", "int32_data") for name in ("E4M3FN", "E4M3FNUZ", "E5M2", "E5M2FNUZ")
    },
    "FLOAT8E8M0": ("float8_e8m0fnu", "int32_data"),
    "FLOAT6E2M3": ("float6_e2m3fn", "int32_data"),
    "FLOAT6E3M2": ("float6_e3m2fn", "int32_data"),
    "FLOAT4E2M1": ("float4_e2m1fn", "int32_data"),
}
_FIELD_TYPES = {"float_data": "f4", "double_data": "f8", "int32_data": "i4", "int64_data": "i8", "uint64_data": "u8"}
_TYPES = {code: _TYPES_BY_NAME[name] for name, code in TensorProto.DataType.items() if name in _TYPES_BY_NAME}


def dtype_of(code: int, subject: str) -> DType:
    if code not in _TYPES:
        name = TensorProto.DataType.Name(code).lower() if code in TensorProto.DataType.values() else code
        raise error(
            f"{subject} has the element type {name}, which is not supported",
            "export the model with tensors of real numbers, booleans or text",
        )
    return dtype_named(_TYPES[code][0])


def _unpacked(stored: bytes, bits: int, count: int) -> Array:
    """A byte for each element of a stream of bits, which starts at the low end of its first byte."""
    group = math.lcm(bits, 8) // 8
    padded = np.frombuffer(stored + bytes(-len(stored) % group), UINT8).reshape(-1, group)
    words = padded if group == 1 else padded @ (256 ** np.arange(group, dtype=np.uint32))[:, None]
    fields = (words >> np.arange(0, 8 * group, bits, dtype=words.dtype)) & (2**bits - 1)
    return np.asarray(fields, UINT8).reshape(-1)[:count]


def _texts(tensor: TensorProto, subject: str, shape: tuple[int, ...]) -> Array:
    if len(tensor.string_data) != math.prod(shape):
        raise _damaged(f"{subject} is text of the shape {list(shape)}, but holds {len(tensor.string_data)} strings")
    try:
        return np.array([text.decode() for text in tensor.string_data], TEXT).reshape(shape)
    except UnicodeDecodeError:
        raise _damaged(f"{subject} holds text that is not UTF-8") from None


def _damaged(cause: str) -> DunnockError:
    return error(cause, "download or export the model again")


class TensorReader:
    """Decodes tensors into read-only arrays that do not keep the parsed file alive."""

    def __init__(
        self, model_path: Path | None, note: Callable[[str], object] = str, copies: Mapping[str, Array] | None = None
    ) -> None:
        self._note = note
        self._copies = copies or {}
        self._model_path = model_path

    def __getstate__(self) -> dict[str, object]:
        """All that lies in other files is read while importing, so a pickled model needs no way to them."""
        return vars(self) | {"_note": str, "_copies": {}}

    def __call__(self, tensor: TensorProto, name: str, raw_data: bytes | None = None) -> Array:
        """`raw_data` stands in for the tensor's own, where parsing kept that apart."""
        subject = f"the tensor {name!r}"
        dtype, shape = dtype_of(tensor.data_type, subject), tuple(tensor.dims)
        if min(shape, default=0) < 0:
            raise _damaged(f"{subject} has the impossible shape {list(shape)}")
        check_shape(shape)
        data = _texts(tensor, subject, shape) if dtype == TEXT else self._numbers(tensor, subject, dtype, raw_data)
        data.flags.writeable = False
        return data

    def _numbers(self, tensor: TensorProto, subject: str, dtype: DType, raw_data: bytes | None) -> Array:
        shape, bits = tuple(tensor.dims), bit_width(dtype)
        count = math.prod(shape)
        expected = -(-count * bits // 8)
        if tensor.data_location == TensorProto.EXTERNAL:
            stored = self._external(tensor, subject, expected)
        elif raw_data is not None:
            stored = raw_data
        elif tensor.HasField("raw_data"):
            stored = tensor.raw_data
        else:
            field = _TYPES[tensor.data_type][1]
            # Left to guess, NumPy takes a list with both small and very large integers for floats.
            listed = np.array(getattr(tensor, field), _FIELD_TYPES[field])
            holds_bits = field == "int32_data" and dtype != BOOL
            stored = listed.astype(f"u{dtype.itemsize}" if holds_bits else dtype).tobytes()
            if bits == 6:  # These alone are listed one to an entry, and not as they are packed.
                stored, bits, expected = (listed.astype(UINT8) & 63).tobytes(), 8, count
        if len(stored) != expected:
            raise _damaged(f"{subject} is {dtype}{list(shape)}, which takes {expected} bytes, but holds {len(stored)}")
        elements = _unpacked(stored, bits, count).view(dtype) if bits < 8 else np.frombuffer(stored, dtype)
        return elements.reshape(shape)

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
        if (copy := self._copies.get(entries["location"])) is not None:
            return copy[offset : offset + length].tobytes()
        path = self._locate(entries["location"])
        self._note(entries["location"])
        # These messages leave the tensor out, so that one bad file is one problem.
        try:
            size = path.stat().st_size
            if not path.is_file():  # A pipe or a device could block for ever.
                raise _damaged(f"the weights file {str(path)!r} is not a plain file")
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
