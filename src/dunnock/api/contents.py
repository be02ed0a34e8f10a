"""What a saved file holds: the graph as our writer puts it, or where that cannot be, the nodes it was loaded from."""

from __future__ import annotations

from onnx import ModelProto, helper

from dunnock.api.model import Model, source_of
from dunnock.api.saving import to_bytes
from dunnock.formats.imported import Imported
from dunnock.formats.onnx.original import restored
from dunnock.formats.staged import RUN_NUMBER
from dunnock.ir.errors import DunnockError, error
from dunnock.ops.nibbles import NibbleMatMul
from dunnock.ops.recurrence import Recurrence


def contents_of(model: Model) -> bytes:
    source = source_of(model)
    if not isinstance(source, Imported):
        if source.original is None:
            raise error("a model whose graph depends on its inputs is saved only unchanged", "save it as it was loaded")
        return restored(source.original)
    if source.original is not None and _would_lose_by_writing(source):
        return restored(source.original)
    try:
        written = to_bytes(model)
    except DunnockError:
        if source.original is None:
            raise
        return restored(source.original)
    # Two messages in a row are read as one.
    properties = ModelProto()
    helper.set_model_props(properties, source.metadata)
    return written + bytes(properties.SerializeToString())


def _would_lose_by_writing(imported: Imported) -> bool:
    """Random numbers would be the same in every run, 4-bit weights would become floats, and an LSTM a slower Scan."""
    nodes = imported.graph.nodes
    return RUN_NUMBER in imported.states or any(isinstance(node.op, NibbleMatMul | Recurrence) for node in nodes)
