"""Fuses a graph, and gives each operator to the function that lowers it."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import partial

from dunnock.backends.cpu.kernels.elementwise import MapKernel
from dunnock.backends.cpu.kernels.overflow import OverflowGuard
from dunnock.backends.cpu.lowering.attention import lower_attention, read_halves_directly
from dunnock.backends.cpu.lowering.backward import lower_pool_choice, lower_unpool, lower_weight_gradient
from dunnock.backends.cpu.lowering.bfloats import BfloatGemm, narrow_gemms
from dunnock.backends.cpu.lowering.blocks import lower_block_matmul, lower_expanding
from dunnock.backends.cpu.lowering.gemm import lower_int4_matmul, lower_matmul
from dunnock.backends.cpu.lowering.halves import narrow_to_float16
from dunnock.backends.cpu.lowering.indexing import lower_scatter, lower_sort, lower_take, wanted_prefixes
from dunnock.backends.cpu.lowering.line_buffer import lower_chain, repays_chaining
from dunnock.backends.cpu.lowering.nms import lower_nms
from dunnock.backends.cpu.lowering.recurrences import lower_recurrence
from dunnock.backends.cpu.lowering.reductions import lower_reduce, lower_rows
from dunnock.backends.cpu.lowering.running import lower_accumulate
from dunnock.backends.cpu.lowering.steps import Operands, Step, Steps
from dunnock.backends.cpu.lowering.windows import lower_conv, lower_window
from dunnock.backends.cpu.lowering.winograd import keep_exact_convolutions
from dunnock.backends.cpu.target import VectorUnit
from dunnock.backends.lowering.program_builder import DebugTap, Epilogue, as_bits
from dunnock.backends.lowering.support import takes_epilogue
from dunnock.backends.lowering.views import Storage, View
from dunnock.backends.lowering.walk import walk
from dunnock.backends.watching import StepInfo
from dunnock.ir.dims import Dim
from dunnock.ir.graph import Graph
from dunnock.ir.types import FLOAT16
from dunnock.ir.values import Op, Value
from dunnock.ops.composites.attention import Attention
from dunnock.ops.composites.block_matmul import BlockMatMul, TransposedBlockMatMul
from dunnock.ops.composites.cumulative import Accumulate
from dunnock.ops.composites.fused import COPY, Chain, OfTakes, ReduceOf
from dunnock.ops.composites.int4 import Int4MatMul
from dunnock.ops.composites.normalization import Softmax, Standardize
from dunnock.ops.primitives.backward import ConvWeightGradient, PoolChoice, Unpool
from dunnock.ops.primitives.convolution import Conv
from dunnock.ops.primitives.indexing import Take
from dunnock.ops.primitives.matmul import MatMul
from dunnock.ops.primitives.nms import NonMaxSuppression
from dunnock.ops.primitives.pooling import Pool
from dunnock.ops.primitives.recurrence import Recurrence
from dunnock.ops.primitives.reduction import Reduce
from dunnock.ops.primitives.scattering import Scatter
from dunnock.ops.primitives.sorting import ArgSort
from dunnock.ops.primitives.sources import Iota
from dunnock.passes.attention import find_attention
from dunnock.passes.fusion import fuse, fuse_chains, fuse_into_reductions, fuse_takes
from dunnock.passes.ordering import order_updates


@dataclass(frozen=True)
class Lowered:
    steps: list[Step]
    ends: list[Storage]
    """Of the inputs, and then the outputs."""
    infos: list[StepInfo]
    debug_taps: list[DebugTap]
    updates_inputs: bool


def lower(graph: Graph, unit: VectorUnit, threads: int, precision: str = "float32") -> Lowered:
    graph = read_halves_directly(find_attention(keep_exact_convolutions(graph)))
    if precision == "bfloat16" and unit.has_bfloat_dot and not graph.updates:
        graph = narrow_gemms(graph, unit)
    is_narrowed = precision == "float16" and not graph.updates
    if is_narrowed:
        graph = narrow_to_float16(graph)
    graph = fuse_takes(fuse_into_reductions(fuse(graph, partial(_takes_epilogue, bool(graph.updates)))))
    graph, steps = order_updates(fuse_chains(graph, partial(repays_chaining, unit))), Steps(unit, threads)
    prefixes = wanted_prefixes(graph)
    ends = walk(
        graph, steps, lambda op, inputs, epilogue, node: _lower(steps, op, inputs, epilogue, prefixes.get(node))
    )
    made = list(map(_guarded, steps.steps)) if is_narrowed else steps.steps
    return Lowered(made, ends, steps.infos, steps.debug_taps, bool(graph.updates))


def _guarded(step: Step) -> Step:
    has_halves = any(view.dtype == FLOAT16 for view in step.operands)
    return replace(step, kernel=OverflowGuard(step.kernel)) if has_halves else step


def _takes_epilogue(updates_inputs: bool, node: Value) -> bool:
    if isinstance(node.op, Attention):
        return not updates_inputs  # It writes some rows twice, which would update them twice.
    return takes_epilogue(node) or isinstance(node.op, BfloatGemm | BlockMatMul | TransposedBlockMatMul)


def _lower(steps: Steps, op: Op, inputs: list[View], epilogue: Epilogue, wanted: Dim | None) -> None:
    """Add the steps of one operator. Of a sort, only the first `wanted` positions are read."""
    result = epilogue.result
    match op:
        case Take(axis):
            lower_take(steps, axis, [(as_bits(inputs[0]), inputs[1])], Epilogue(as_bits(result)))
        case OfTakes(axis, count, elements):
            others = tuple(view.broadcast(result.shape) for view in inputs[2 * count :])
            pairs = list(zip(inputs[: 2 * count : 2], inputs[1::2]))
            lower_take(steps, axis, pairs, Epilogue(result, elements.formula, others))
        case BfloatGemm(product):
            _lower(steps, product, inputs, epilogue, wanted)
        case Attention():
            lower_attention(steps, op, inputs, epilogue)
        case Chain():
            lower_chain(steps, op, inputs, result)
        case Scatter():
            lower_scatter(steps, op, inputs[0], inputs[1], inputs[2], result)
        case ArgSort():
            lower_sort(steps, op, inputs[0], result, wanted)
        case NonMaxSuppression():
            lower_nms(steps, op, inputs, result)
        case PoolChoice():
            lower_pool_choice(steps, op, inputs[0], result)
        case Unpool():
            lower_unpool(steps, op, inputs, result)
        case Recurrence():
            lower_recurrence(steps, op, inputs, result)
        case Conv():
            lower_conv(steps, op, inputs[0], inputs[1], epilogue)
        case MatMul():
            lower_matmul(steps, op, inputs[0], inputs[1], epilogue)
        case BlockMatMul():
            lower_block_matmul(steps, op, inputs, epilogue)
        case TransposedBlockMatMul():
            lower_expanding(steps, op, inputs, epilogue)
        case Int4MatMul():
            lower_int4_matmul(steps, op, inputs, epilogue)
        case Pool(function, window):
            lower_window(steps, function, window, inputs[0], epilogue)
        case Reduce():
            lower_reduce(steps, op, COPY, inputs, inputs[0].shape, epilogue)
        case ReduceOf(reduction, elements):
            lower_reduce(steps, reduction, elements.formula, inputs, elements.result.shape, epilogue)
        case ConvWeightGradient():
            lower_weight_gradient(steps, op, inputs[0], inputs[1], epilogue)
        case Accumulate():
            lower_accumulate(steps, op, inputs[0], epilogue)
        case Softmax() | Standardize():
            lower_rows(steps, op, inputs[0], epilogue)
        case Iota(count):
            operands = Operands()
            steps.add(MapKernel(1, count, operands.output(epilogue, 0), counts=True), operands)
        case _:
            raise AssertionError(f"{op} was accepted, but has no lowering")
