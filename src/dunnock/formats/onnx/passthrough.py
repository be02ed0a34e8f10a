"""Passthrough saving: keeps a file's own nodes without a second copy of its weights, and joins the two again."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from onnx import GraphProto, ModelProto, NodeProto, TensorProto, helper, numpy_helper

from dunnock.formats.onnx.descriptions import set_metadata
from dunnock.formats.onnx.tensors import TensorReader
from dunnock.ir.errors import DunnockError
from dunnock.ir.module import Passthrough
from dunnock.ir.types import TEXT, Array, bit_width

LARGEST_FILE = 2**31 - 2**24
"""A protocol buffer holds under 2 GiB. This leaves room for the nodes."""
_LEAST_EXTERNAL_BYTES = 1024
_PAGE = 4096
"""Runtimes map a tensor that starts on one."""
_PIECE = 1 << 24
_LEAST_BYTES_APART = 256
_PLACE = "place"


def hollow(tensor: TensorProto, place: int) -> None:
    """Leaves only what describes the tensor, and the place of its array in a list."""
    for field, _ in tensor.ListFields():
        if field.name not in ("name", "doc_string", "metadata_props"):
            tensor.ClearField(field.name)
    tensor.external_data.add(key=_PLACE, value=str(place))


def _place_of(tensor: TensorProto) -> int | None:
    """For a tensor that `hollow` has left."""
    if not tensor.data_type and [entry.key for entry in tensor.external_data] == [_PLACE]:
        return int(tensor.external_data[0].value)
    return None


class HeldTensors(TensorReader):
    """Reads the tensors of a skeleton, so that a file can be imported again with no copy of its weights."""

    def __init__(self, arrays: Sequence[Array]) -> None:
        super().__init__(None)
        self.arrays = arrays

    def __call__(self, tensor: TensorProto, name: str, raw_data: bytes | None = None) -> Array:
        place = _place_of(tensor)
        return super().__call__(tensor, name, raw_data) if place is None else self.arrays[place]


class Hollower:
    """Empties the tensors of a parsed model, once they have been read. Each is left with its place in a list."""

    def __init__(self, tensors: TensorReader) -> None:
        self._tensors = tensors
        self._arrays = list(tensors.arrays) if isinstance(tensors, HeldTensors) else []

    def take(self, tensor: TensorProto, data: Array) -> None:
        is_held = isinstance(self._tensors, HeldTensors) and _place_of(tensor) is not None
        if data.dtype != TEXT and not is_held:
            hollow(tensor, len(self._arrays))
            self._arrays.append(data)

    def take_constant(self, node: NodeProto, data: Array) -> None:
        for attribute in node.attribute if data.nbytes >= _LEAST_BYTES_APART else ():
            if attribute.HasField("t"):
                self.take(attribute.t, data)

    def finish(self, model: ModelProto) -> Passthrough:
        """What still lies in another file is read now, since that file may be gone when the model is saved."""
        for tensor in _tensors_of(model.graph):
            if tensor.data_location == TensorProto.EXTERNAL:
                try:
                    data = self._tensors(tensor, tensor.name)
                except DunnockError:  # If a node needs it, that node reports it.
                    continue
                tensor.CopyFrom(numpy_helper.from_array(data, tensor.name))
        return Passthrough(model.SerializeToString(), tuple(self._arrays))


def _tensors_of(graph: GraphProto) -> Iterator[TensorProto]:
    yield from graph.initializer
    sparse = list(graph.sparse_initializer)
    for attribute in (attribute for node in graph.node for attribute in node.attribute):
        if attribute.HasField("t"):
            yield attribute.t
        elif attribute.HasField("g"):
            yield from _tensors_of(attribute.g)
        elif attribute.HasField("sparse_tensor"):
            sparse.append(attribute.sparse_tensor)
    yield from (part for tensor in sparse for part in (tensor.values, tensor.indices))


@dataclass(frozen=True)
class Draft:
    """A file before its weights are copied in. Each of those is as `hollow` leaves it."""

    model: ModelProto
    arrays: Sequence[Array]

    def files(self, path: Path) -> dict[Path, bytes | Iterable[bytes]]:
        """Weights that one file cannot hold go into a second, beside it."""
        if sum(data.nbytes for data in self.arrays) <= LARGEST_FILE:
            return {path: self.to_bytes()}
        data_path = path.with_name(f"{path.name}.data")
        pieces = self._move_out(data_path.name)
        return {data_path: pieces, path: self._filled()}

    def to_bytes(self) -> bytes:
        self._drop_unreadable()
        return self._filled()

    def _drop_unreadable(self) -> None:
        for tensor in _tensors_of(self.model.graph):
            if tensor.data_location == TensorProto.EXTERNAL:  # It could not be read, so no node that runs needs it.
                tensor.CopyFrom(numpy_helper.from_array(np.zeros(0, np.float32), tensor.name))

    def _filled(self) -> bytes:
        for tensor in _tensors_of(self.model.graph):
            if (place := _place_of(tensor)) is not None:
                tensor.ClearField("external_data")
                tensor.MergeFrom(numpy_helper.from_array(self.arrays[place]))
        return bytes(self.model.SerializeToString())

    def _move_out(self, location: str) -> Iterator[bytes]:
        """Points the large tensors to their places in that file, and gives its contents one at a time."""
        self._drop_unreadable()
        moved, offset = [], 0
        for tensor in _tensors_of(self.model.graph):
            place = _place_of(tensor)
            if place is None or (data := self.arrays[place]).nbytes < _LEAST_EXTERNAL_BYTES or data.dtype == TEXT:
                continue
            length = -(-data.size * bit_width(data.dtype) // 8)
            tensor.ClearField("external_data")
            tensor.data_type = helper.np_dtype_to_tensor_dtype(data.dtype)
            tensor.dims.extend(data.shape)
            tensor.data_location = TensorProto.EXTERNAL
            for key, value in (("location", location), ("offset", offset), ("length", length)):
                tensor.external_data.add(key=key, value=str(value))
            moved.append((data, -length % _PAGE))
            offset += length + -length % _PAGE
        return (piece for data, gap in moved for piece in itertools.chain(_raw_pieces(data), [bytes(gap)]))


def _raw_pieces(data: Array) -> Iterator[bytes]:
    """One tensor may itself be too large for a protocol buffer."""
    flat = data.reshape(-1)
    return (numpy_helper.from_array(flat[at : at + _PIECE]).raw_data for at in range(0, flat.size, _PIECE))


def restored(original: Passthrough, metadata: Mapping[str, str]) -> Draft:
    model = ModelProto.FromString(original.skeleton)
    set_metadata(model, metadata)
    return Draft(model, original.arrays)
