"""Passthrough saving: keeps a file's own nodes without a second copy of its weights, and joins the two again."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from onnx import GraphProto, ModelProto, NodeProto, TensorProto, numpy_helper

from dunnock.formats.onnx.descriptions import set_metadata
from dunnock.formats.onnx.tensors import TensorReader
from dunnock.ir.errors import DunnockError, error
from dunnock.ir.module import Passthrough
from dunnock.ir.types import TEXT, Array

LARGEST_FILE = 2**31 - 2**24
"""A protocol buffer holds under 2 GiB. This leaves room for the nodes."""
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
    """A file that is known to fit, before its weights are copied in. Each of those is as `hollow` leaves it."""

    model: ModelProto
    arrays: Sequence[Array]

    def __post_init__(self) -> None:
        if (total := sum(data.nbytes for data in self.arrays)) > LARGEST_FILE:
            raise error(
                f"the model's weights take {total / 1e9:.2f} GB, but one ONNX file holds under 2 GiB",
                "quantise the model, or keep the original file",
            )

    def to_bytes(self) -> bytes:
        for tensor in _tensors_of(self.model.graph):
            if tensor.data_location == TensorProto.EXTERNAL:  # It could not be read, so no node that runs needs it.
                tensor.CopyFrom(numpy_helper.from_array(np.zeros(0, np.float32), tensor.name))
            elif (place := _place_of(tensor)) is not None:
                tensor.ClearField("external_data")
                tensor.MergeFrom(numpy_helper.from_array(self.arrays[place]))
        return bytes(self.model.SerializeToString())


def restored(original: Passthrough, metadata: Mapping[str, str]) -> Draft:
    model = ModelProto.FromString(original.skeleton)
    set_metadata(model, metadata)
    return Draft(model, original.arrays)
