"""A model as a standard ONNX file: the order in which the writer's rules and the passes apply."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from dunnock.formats.onnx.converters import DOMAINS
from dunnock.formats.onnx.converters.features import MACHINE_LEARNING
from dunnock.formats.onnx.descriptions import describe, set_metadata
from dunnock.formats.onnx.passthrough import Draft, restored
from dunnock.formats.onnx.states import with_state_pairs
from dunnock.formats.onnx.writer import idioms, nms, products, quantization, windows
from dunnock.formats.onnx.writer.control import ControlWriter
from dunnock.formats.onnx.writer.naming import Names
from dunnock.formats.onnx.writer.narrow import is_bfloat16, with_narrow_types_widened
from dunnock.formats.onnx.writer.proto import drafted
from dunnock.formats.onnx.writer.recurrent import write_recurrences
from dunnock.formats.onnx.writer.sizes import OnnxSizes
from dunnock.formats.onnx.writer.standard import Weight, has_writer, write
from dunnock.formats.onnx.zip_maps import write_zip_maps
from dunnock.ir.errors import DunnockError
from dunnock.ir.graph import Graph
from dunnock.ir.module import Module, Passthrough
from dunnock.ir.runs import RUN_NUMBER
from dunnock.ir.types import is_numpy_type
from dunnock.ir.values import Composite, Constant, Value
from dunnock.ops.composites.block_matmul import BlockMatMul
from dunnock.ops.composites.integer_gemm import IntegerGemm
from dunnock.ops.control import Control, all_nodes
from dunnock.ops.primitives.pooling import AveragePool
from dunnock.ops.primitives.recurrence import Recurrence
from dunnock.passes import algebra, layout, saved_layout
from dunnock.passes.float16_promotion import promote_float16
from dunnock.passes.rewrite import Rewriter, Rule

_TIDYING = (algebra.fold_constants, algebra.drop_no_ops, layout.merge_transposes)


def onnx_draft(module: Module, *, changed: bool) -> Draft:
    """The graph as our writer puts it, or where that cannot be, the nodes that it was loaded from."""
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
    """Random operators and trees would become simpler ones, and narrow types would be computed as floats.

    Each direction of a recurrent layer would be a node of its own, and a `NonZero` or a `Scan` several. That is the
    lesser loss for an edited file, whose own nodes hold branches that are never taken.
    """
    kinds = (BlockMatMul,) if original.is_edited else (BlockMatMul, Recurrence, Control)
    is_classical = not DOMAINS[MACHINE_LEARNING].keys().isdisjoint(module.operator_counts)
    return (
        is_classical
        or RUN_NUMBER in module.states
        or any(isinstance(node.op, kinds) or not is_numpy_type(node.dtype) for node in all_nodes(module.graph))
    )


def written(module: Module) -> Draft:
    """The graph as our writer puts it."""
    graph = module.graph
    states = {name: first for name, first in module.states.items() if name != RUN_NUMBER}
    fresh = Names([*graph.inputs, *graph.outputs, *module.weights])
    pairs = {name: fresh(f"{name}_next") for name in states}
    inputs = module.inputs | {name: graph.inputs[name] for name in states}
    outputs = module.outputs | {pairs[name]: graph.outputs[name] for name in states}
    draft = drafted(_lower(Graph(inputs, outputs)), module.weights, states)
    describe(draft.model, module.description)
    write_zip_maps(draft.model, module.output_keys)
    set_metadata(draft.model, with_state_pairs(module.metadata, pairs))
    return draft


def _lower(graph: Graph) -> Graph:
    """The same graph in ONNX's operators and layout."""
    if any(is_bfloat16(node.dtype) for node in graph.nodes):
        graph = promote_float16(graph)
    graph = with_narrow_types_widened(graph)
    graph = write_recurrences(graph, _lower)
    write_control = ControlWriter(_lower)
    graph = graph.mapped(lambda _, copy: write_control(copy))
    # A `Rewriter` would merge weights that hold the same numbers.
    graph = graph.mapped(lambda _, copy: _as_weight(copy))
    graph = nms.write_truncated_tables(graph)
    graph = _rewrite(graph, [*_TIDYING, idioms.find_dynamic_quantization, _decompose_unwritten, algebra.absorb_padding])
    graph = _rewrite_with_sharing(graph, products.join_bias)
    graph = _rewrite(graph, [*_TIDYING, windows.write_window, _write_integer_product, *saved_layout.rules(Weight)])
    graph = _rewrite_with_sharing(graph, idioms.find_normalization)
    graph = _rewrite(graph, [idioms.find_mean, idioms.find_leaky_relu, idioms.find_hard_sigmoid])
    placing = (saved_layout.reshape_for_transpose, quantization.move_stored_values, quantization.drop_round_trip)
    graph = _rewrite(graph, [*_TIDYING, *placing, quantization.unsign_activations])
    return _rewrite(graph, [algebra.fold_constants, OnnxSizes(graph), windows.write_window, write])


def _rewrite(graph: Graph, rules: Sequence[Rule]) -> Graph:
    return Rewriter(graph).apply(rules)


def _rewrite_with_sharing(graph: Graph, rule: Callable[[Value, Callable[[Value], bool]], Value | None]) -> Graph:
    rewriter = Rewriter(graph)
    return rewriter.apply([lambda node: rule(node, rewriter.is_shared)])


def _as_weight(node: Value) -> Value | None:
    return Weight(node.op.name, node.op.data)() if isinstance(node.op, Constant) and node.op.name else None


def _decompose_unwritten(node: Value) -> Value | None:
    op = node.op
    if not isinstance(op, Composite) or has_writer(op) or isinstance(op, AveragePool | IntegerGemm):
        return None
    return op.decompose(*node.inputs)


def _write_integer_product(node: Value) -> Value | None:
    if not isinstance(node.op, IntegerGemm):
        return None
    return products.write_integer_product(node) or node.op.decompose(*node.inputs)
