"""What a saved file holds: the graph as our writer puts it, or where that cannot be, the nodes it was loaded from."""

from __future__ import annotations

from dunnock.api.saving import written
from dunnock.formats.onnx.passthrough import Draft, restored
from dunnock.ir.errors import DunnockError
from dunnock.ir.module import Module, Passthrough
from dunnock.ir.runs import RUN_NUMBER
from dunnock.ir.types import is_numpy_type
from dunnock.ops.composites.block_matmul import BlockMatMul
from dunnock.ops.control import Control, all_nodes
from dunnock.ops.primitives.recurrence import Recurrence


def contents_of(module: Module) -> bytes:
    return _draft(module, changed=False).to_bytes()


def check_saveable(module: Module, *, changed: bool = False) -> None:
    """Raises what `save` would, or with `changed`, what it would once the weights had other values."""
    _draft(module, changed=changed)


def _draft(module: Module, *, changed: bool) -> Draft:
    if not changed:
        module.check_has_weights()
    original = None if changed else module.original
    if original is not None and (not module.is_whole or _would_lose_by_writing(module, original)):
        return restored(original, module.metadata)
    try:
        module.check_is_whole("saving a changed model")
        return written(module)
    except DunnockError:
        if original is None:
            raise
        return restored(original, module.metadata)


def _would_lose_by_writing(module: Module, original: Passthrough) -> bool:
    """Random operators would become simpler ones, and narrow types would be computed as floats.

    Each direction of a recurrent layer would be a node of its own, and a `NonZero` or a `Scan` several. That is the
    lesser loss for an edited file, whose own nodes hold branches that are never taken.
    """
    kinds = (BlockMatMul,) if original.is_edited else (BlockMatMul, Recurrence, Control)
    return RUN_NUMBER in module.states or any(
        isinstance(node.op, kinds) or not is_numpy_type(node.dtype) for node in all_nodes(module.graph)
    )
