"""`OrtValue`: an array that is shared with its maker, never copied."""

from __future__ import annotations

import ctypes
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from dunnock.compat.ort import refused
from dunnock.compat.ort.description import tensor_type
from dunnock.compat.ort.devices import check_is_cpu
from dunnock.compat.ort.errors import bad_call
from dunnock.compat.refusals import refusal
from dunnock.ir.types import Array, DType, bit_width


def _dtype(element_type: Any) -> DType:
    """From a NumPy type, or ONNX's number for one."""
    if not isinstance(element_type, int):
        return np.dtype(element_type)  # type: ignore[no-any-return]
    from dunnock.formats.onnx.tensors import dtype_of

    return dtype_of(element_type, "the value")


def array_at(address: int, element_type: Any, shape: Sequence[int]) -> Array:
    """Memory that the caller owns, and must keep."""
    dtype, shape = _dtype(element_type), tuple(shape)
    if dtype.kind in "OSTU" or min(shape, default=0) < 0:
        raise bad_call(f"a buffer cannot hold {dtype}{list(shape)}", "bind numbers, with their whole shape")
    if not (size := math.prod(shape) * dtype.itemsize):
        return np.empty(shape, dtype)
    if not address:
        raise bad_call("the buffer's address is null", "give the address of the tensor's first element")
    return np.frombuffer(memoryview((ctypes.c_char * size).from_address(address)), dtype).reshape(shape)


class OrtValue:
    """Holds a tensor, a sequence, or None for an empty optional."""

    def __init__(self, held: Any) -> None:
        self._held = held

    @classmethod
    def ortvalue_from_numpy(
        cls, numpy_obj: Array, device_type: str = "cpu", device_id: int = 0, vendor_id: int = -1
    ) -> OrtValue:
        check_is_cpu(device_type)
        return cls(np.require(numpy_obj, requirements="C"))

    @classmethod
    def ortvalue_from_numpy_with_onnx_type(cls, data: Array, /, onnx_element_type: int) -> OrtValue:
        dtype = _dtype(onnx_element_type)
        if bit_width(dtype) != 8 * data.itemsize:
            raise bad_call(f"an array of {data.dtype} cannot be read as {dtype}", f"give an array of {dtype} itself")
        return cls(np.require(data, requirements="C").view(dtype))

    @classmethod
    def ortvalue_from_shape_and_type(
        cls,
        shape: Sequence[int],
        element_type: Any,
        device_type: str = "cpu",
        device_id: int = 0,
        vendor_id: int = -1,
        memory_info: object = None,
    ) -> OrtValue:
        check_is_cpu(device_type)
        return cls(np.zeros(shape, _dtype(element_type)))

    @classmethod
    def from_dlpack(cls, data: Any, /) -> OrtValue:
        if not hasattr(data, "__dlpack__"):
            raise bad_call("a bare DLPack capsule cannot be read", "give the tensor itself")
        return cls(np.from_dlpack(data))

    def numpy(self) -> Array:
        if not isinstance(self._held, np.ndarray):
            raise bad_call("the value is not a tensor", "fetch sequences and maps with session.run")
        return self._held

    def __array__(self, dtype: DType | None = None, copy: bool | None = None) -> Array:
        return np.array(self.numpy(), dtype, copy=copy)

    def __dlpack__(self, **options: Any) -> Any:
        return self.numpy().__dlpack__(**options)

    def __dlpack_device__(self) -> Any:
        return self.numpy().__dlpack_device__()

    def shape(self) -> list[int]:
        return list(self.numpy().shape)

    def data_ptr(self) -> int:
        return self.numpy().ctypes.data

    def data_type(self) -> str:
        if self.is_tensor_sequence() and self._held:
            return f"seq({tensor_type(self._held[0].dtype)})"
        return tensor_type(self.numpy().dtype)

    def element_type(self) -> int:
        from onnx.helper import np_dtype_to_tensor_dtype

        return int(np_dtype_to_tensor_dtype(self.numpy().dtype))

    def tensor_size_in_bytes(self) -> int:
        return self.numpy().nbytes

    def device_name(self) -> str:
        return "cpu"

    def has_value(self) -> bool:
        return self._held is not None

    def is_tensor(self) -> bool:
        return isinstance(self._held, np.ndarray)

    def is_tensor_sequence(self) -> bool:
        return isinstance(self._held, list) and all(isinstance(part, np.ndarray) for part in self._held)

    def is_sparse_tensor(self) -> bool:
        return False

    def update_inplace(self, data: Array | OrtValue) -> None:
        held, given = self.numpy(), np.asarray(data)
        if given.dtype != held.dtype or given.size != held.size:
            cause = f"a value of {held.dtype}{list(held.shape)} cannot take {given.dtype}{list(given.shape)}"
            raise bad_call(cause, "give as many elements, of the same type")
        held[...] = given.reshape(held.shape)

    as_sparse_tensor = refusal("sparse tensors", refused.DENSE)
    ort_value_from_sparse_tensor = staticmethod(refusal("sparse tensors", refused.DENSE))


def copy_tensors(src: Sequence[OrtValue], dst: Sequence[OrtValue], stream: object = None) -> None:
    if len(src) != len(dst):
        raise bad_call(f"{len(src)} tensors cannot be copied to {len(dst)}", "give two lists of one length")
    for source, target in zip(src, dst):
        target.update_inplace(source)
