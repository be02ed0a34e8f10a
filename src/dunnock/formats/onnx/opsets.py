"""Which opset's meaning a node has."""

from __future__ import annotations

import onnx
from onnx import ModelProto, NodeProto, defs

from dunnock.formats.onnx.converters import STANDARD_DOMAINS
from dunnock.ir.errors import error
from dunnock.ir.problems import unsupported

OPSETS = range(7, 30)
_NEWEST_ML_OPSET = 5
_REMEDY = f"export the model, or convert it with onnx.version_converter, to opset {OPSETS[0]} to {OPSETS[-1]}"


def version_in(opset: int, operator: str, domain: str = "") -> int | None:
    """The opset that last changed the operator, as far as the installed onnx package knows."""
    opset = min(max(opset, 0), 2**31 - 1)
    return defs.get_schema(operator, opset, domain).since_version if defs.has(operator, opset, domain) else None


def effective_opset(node: NodeProto, opset: int | None) -> int:
    """Outside `OPSETS`, the nearest within it, if the operator is known not to have changed in between."""
    if opset is not None and opset in OPSETS:
        return opset
    nearest = OPSETS[0] if opset is not None and opset < OPSETS[0] else OPSETS[-1]
    if node.domain not in STANDARD_DOMAINS:
        return nearest
    if opset is None:
        raise error("the model names no version of the standard operators", _REMEDY)
    if opset > max(nearest, defs.onnx_opset_version()):
        raise error(
            f"the model is of opset {opset}, and onnx {onnx.__version__} cannot tell whether the operator has "
            f"changed since opset {nearest}",
            f"run `pip install --upgrade onnx`, or {_REMEDY}",
        )
    own = version_in(opset, node.op_type)
    if own is None or own != version_in(nearest, node.op_type):
        raise unsupported(f"this operator as it is in opset {opset}", _REMEDY)
    return nearest


def check_ml_opset(node: NodeProto, model: ModelProto) -> None:
    """The operators of `ai.onnx.ml` have opsets of their own, and the same rule for one that is too new."""
    if node.domain != defs.ONNX_ML_DOMAIN:
        return
    opset = max((entry.version for entry in model.opset_import if entry.domain == node.domain), default=0)
    if opset <= _NEWEST_ML_OPSET:
        return
    own, known = (version_in(version, node.op_type, node.domain) for version in (opset, _NEWEST_ML_OPSET))
    if opset > defs.onnx_ml_opset_version() or own != known:
        remedy = f"export the model with opset {_NEWEST_ML_OPSET} of that domain"
        raise unsupported(f"this operator as it is in opset {opset} of {node.domain!r}", remedy)
