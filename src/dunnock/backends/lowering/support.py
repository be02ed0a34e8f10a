"""The nodes that every generating back end has kernels for."""

from __future__ import annotations

from dunnock.ir.types import FLOAT32, INT8, UINT8, DType, kind_of
from dunnock.ir.values import Elementwise, Pointwise, Value
from dunnock.ops.composites.cumulative import Accumulate
from dunnock.ops.composites.int4 import Int4MatMul
from dunnock.ops.composites.normalization import Softmax, Standardize
from dunnock.ops.primitives.backward import ConvWeightGradient, OptimizationBarrier, PoolChoice, Unpool
from dunnock.ops.primitives.convolution import Conv
from dunnock.ops.primitives.indexing import Take
from dunnock.ops.primitives.matmul import MatMul
from dunnock.ops.primitives.movement import BroadcastTo, Concat, Pad, Reshape, Slice, Transpose
from dunnock.ops.primitives.pooling import Pool
from dunnock.ops.primitives.recurrence import Recurrence
from dunnock.ops.primitives.reduction import Reduce
from dunnock.ops.primitives.scattering import Scatter
from dunnock.ops.primitives.sorting import ArgSort
from dunnock.ops.primitives.sources import Iota


def _has_arithmetic(dtype: DType) -> bool:
    """float16 and bfloat16 count, since the passes leave only casts of them."""
    return kind_of(dtype) in "biuf"


def _are_last_axes(axes: tuple[int, ...], rank: int) -> bool:
    return bool(axes) and axes == tuple(range(rank - len(axes), rank))


def refusal_of(node: Value) -> str | None:
    """Why `node` has no generated kernel, or None if it has one. The first case that fits decides."""
    match node.op:
        case (
            OptimizationBarrier()
            | Reshape()
            | Transpose()
            | BroadcastTo()
            | Slice()
            | Concat()
            | Pad()
            | Take()
            | Scatter(None)
        ):
            return None if node.dtype.itemsize in (1, 2, 4, 8) else f"it cannot move {node.dtype}"
        case Elementwise("power") if node.dtype.kind != "f":
            return "it has no power of integers"
        case Pointwise() | Reduce() | Pool() | Iota() | Scatter() | ArgSort() | Accumulate():
            lacking = [value.dtype for value in (node, *node.inputs) if not _has_arithmetic(value.dtype)]
            return f"it has no arithmetic in {lacking[0]}" if lacking else None
        case Conv() | MatMul() if (node.inputs[0].dtype, node.inputs[1].dtype) == (UINT8, INT8):
            return None
        case Conv() if node.inputs[0].dtype == UINT8 and node.op.is_depthwise(node.inputs[1].shape):
            return None
        case Conv() | MatMul() | Int4MatMul() | Recurrence() | Softmax() | Standardize() if node.dtype != FLOAT32:
            return f"its {type(node.op).__name__} is for float32, not {node.dtype}"
        case ConvWeightGradient() | PoolChoice() | Unpool():
            dtype = node.inputs[0].dtype
            return None if dtype == FLOAT32 else f"its gradients are for float32, not {dtype}"
        case Int4MatMul() if _has_arithmetic(node.inputs[3].dtype):
            return None
        case Conv() | MatMul() | Recurrence():
            return None
        case Softmax(axis) if _are_last_axes((axis,), node.rank):
            return None
        case Standardize(axes) if _are_last_axes(axes, node.rank):
            return None
    return f"it has no kernel for {node.op}"


def takes_epilogue(node: Value) -> bool:
    return isinstance(
        node.op, Conv | ConvWeightGradient | MatMul | Int4MatMul | Pool | Reduce | Softmax | Standardize | Iota
    )
