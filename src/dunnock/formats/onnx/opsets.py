"""Which opset's meaning a node has."""

from __future__ import annotations

from onnx import NodeProto, defs

from dunnock.formats.onnx.converters import STANDARD_DOMAINS
from dunnock.formats.problems import unsupported
from dunnock.ir.errors import error

OPSETS = range(7, 30)
_REMEDY = f"export the model, or convert it with onnx.version_converter, to opset {OPSETS[0]} to {OPSETS[-1]}"


def effective_opset(node: NodeProto, opset: int | None) -> int:
    """Outside `OPSETS`, the nearest within it, unless the operator is known to have changed in between."""
    if opset is not None and opset in OPSETS:
        return opset
    nearest = OPSETS[0] if opset is not None and opset < OPSETS[0] else OPSETS[-1]
    if node.domain not in STANDARD_DOMAINS:
        return nearest
    if opset is None:
        raise error("the model names no version of the standard operators", _REMEDY)
    own, known = (
        defs.get_schema(node.op_type, version).since_version if defs.has(node.op_type, version) else None
        for version in (min(max(opset, 0), 2**31 - 1), nearest)
    )
    if own is None or own != known:
        raise unsupported(f"this operator as it is in opset {opset}", _REMEDY)
    return nearest
