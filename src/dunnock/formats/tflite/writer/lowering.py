"""The order in which the writer's rules and the passes apply."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from dunnock.formats.tflite.writer import pointwise, products, reductions
from dunnock.formats.tflite.writer.aliasing import with_safe_aliasing
from dunnock.formats.tflite.writer.builtin import Builtin, TfliteSizes, has_writer, is_builtin, unwritable, write
from dunnock.formats.tflite.writer.integers import has_conversion, with_integer_operators
from dunnock.formats.tflite.writer.recurrent import write_recurrence
from dunnock.formats.tflite.writer.stored import Format, format_of, labelled
from dunnock.ir.errors import Problem, raise_any
from dunnock.ir.graph import Graph
from dunnock.ir.problems import gathering
from dunnock.ir.types import is_numpy_type
from dunnock.ir.values import Composite, Constant, Value, constant, data_of
from dunnock.ops.composites.quantization import Dequantize, Quantize
from dunnock.ops.composites.randomness import Random
from dunnock.ops.constant_folding import ConstantFolder
from dunnock.ops.control import Body, Branch, Loop, bodies_of
from dunnock.ops.functions.rnn_steps import part_of
from dunnock.ops.primitives.indexing import Take
from dunnock.ops.primitives.movement import BroadcastTo, Concat, Reshape, Slice, Transpose
from dunnock.ops.primitives.pooling import Pool
from dunnock.ops.primitives.sources import Input
from dunnock.passes import algebra, layout, saved_layout
from dunnock.passes.batch_norm_folding import fold_batch_norm
from dunnock.passes.float16_promotion import promote_float16
from dunnock.passes.idioms import find_idioms
from dunnock.passes.naming import name_constants
from dunnock.passes.quantized.reading import move_integers, never_reads_only_padding
from dunnock.passes.rewrite import Rewriter, Rule

_FOR_ANY_TYPE = ("RESHAPE", "CAST", "BITCAST", "SHAPE")
_COMPUTED_TYPES = ("bool", "int8", "uint8", "int16", "int32", "int64", "float16", "float32")
_MOST_AXES = 8


def lowered(original: Graph) -> Graph:
    """The same graph in TFLite's operators. Raises one error that holds every node that it cannot write."""
    problems: list[Problem] = []

    def rewrite(graph: Graph, rules: Sequence[Rule]) -> Graph:
        def first_that_applies(node: Value) -> Value | None:
            with gathering(problems, node.origin):
                return next(filter(None, (rule(node) for rule in rules)), None)
            return None

        return Rewriter(graph).apply([first_that_applies])

    graph = original.with_outputs({name: _through_reals(value) for name, value in original.outputs.items()})
    graph = rewrite(promote_float16(graph), [reductions.find_detections, write_recurrence])
    graph = graph.mapped(lambda _, copy: _with_lowered_bodies(copy, problems))
    graph = rewrite(graph, [*_TIDYING, part_of, _dequantize_first, _decompose_unwritten])
    graph = rewrite(graph, [*_TIDYING, *saved_layout.rules(), algebra.expand_small_powers, algebra.absorb_padding])
    graph = find_idioms(fold_batch_norm(graph))
    idioms = [pointwise.find_prelu, pointwise.find_rsqrt, reductions.find_mean, reductions.find_top_k]
    graph = rewrite(graph, [pointwise.find_clamp, *idioms])
    graph = rewrite(
        graph, [*_TIDYING, TfliteSizes(graph), pointwise.find_relu, _merge_reshapes, _write_all_but_conversions]
    )
    problems += _unsupported_tensors(graph)
    raise_any({(problem.node, problem.operator): problem for problem in reversed(problems)}.values())
    for join in (products.join_bias, products.join_activation):
        rewriter = Rewriter(graph)
        graph = rewriter.apply([*_TIDYING, lambda node: join(node, rewriter.is_shared)])  # noqa: B023
    graph = with_integer_operators(name_constants(graph, original)[0])
    ends = {name: labelled(value, original.outputs[name].type.quantization) for name, value in graph.outputs.items()}
    return with_safe_aliasing(graph.with_outputs(ends))


def _fold_stored(node: Value) -> Value | None:
    """Quantised weights are moved as integers, and become real numbers for any other work."""
    if isinstance(node.op, Dequantize) or not node.inputs or not all(map(products.is_fixed, node.inputs)):
        return None
    if not isinstance(node.op, Quantize) and all(data_of(source) is not None for source in node.inputs):
        return None
    if (moved := move_integers(node)) is not None:
        return moved
    data = ConstantFolder()(node)
    return None if data is None else constant(data)


_TIDYING = (algebra.fold_constants, _fold_stored, algebra.drop_no_ops, layout.merge_transposes)


def _through_reals(output: Value) -> Value:
    """So that the moves before a quantised output are found to be quantised ones."""
    quantization = output.type.quantization
    if quantization is None or isinstance(output.op, Input | Quantize) or Format.of(output.dtype, quantization) is None:
        return output
    return Quantize(output.dtype, quantization)(Dequantize(quantization)(output))


def _dequantize_first(node: Value) -> Value | None:
    """Moves of stored integers become those of real numbers, whose scale is then known at each."""
    if not isinstance(node.op, Dequantize) or format_of(node) is None:
        return None
    (moved,) = node.inputs
    is_largest = isinstance(moved.op, Pool) and moved.op.function == "maximum" and never_reads_only_padding(moved.op)
    if not is_largest and not isinstance(moved.op, Reshape | Transpose | Slice | BroadcastTo | Take | Concat):
        return None
    form = format_of(node)
    assert form is not None
    count = len(moved.inputs) if isinstance(moved.op, Concat) else 1
    result = moved.op(*map(Dequantize(form.quantization), moved.inputs[:count]), *moved.inputs[count:])
    result.origins = moved.origins
    return result


def _is_conversion(node: Value) -> bool:
    """One that TFLite has an operator for, or that reads a constant."""
    if isinstance(node.op, Quantize):
        return has_conversion(node.op.quantization, node.dtype)
    if not isinstance(node.op, Dequantize):
        return False
    return products.is_fixed(node) or has_conversion(node.op.quantization, node.inputs[0].dtype)


def _decompose_unwritten(node: Value) -> Value | None:
    op = node.op
    if not isinstance(op, Composite) or has_writer(op) or _is_conversion(node) or isinstance(op, Random):
        return None
    return op.decompose(*node.inputs)


def _write_all_but_conversions(node: Value) -> Value | None:
    if isinstance(node.op, Random):
        raise unwritable("whose random operators draw other numbers")
    return None if _is_conversion(node) else write(node)


def _with_lowered_bodies(node: Value, problems: list[Problem]) -> Value | None:
    if not isinstance(node.op, Branch | Loop):
        return None
    bodies = list(bodies_of(node.op))
    for place, body in enumerate(bodies):
        with gathering(problems):
            bodies[place] = Body(body.inputs, list(lowered(body.graph).outputs.values()))
    result = Value(type(node.op)(*bodies), node.inputs, node.type, ())
    result.origins = node.origins
    return result


def _unsupported_tensors(graph: Graph) -> Iterator[Problem]:
    for node in [*graph.inputs.values(), *graph.nodes]:
        computes = isinstance(node.op, Builtin) and node.op.name not in _FOR_ANY_TYPE
        for value in () if isinstance(node.op, Constant) else (node, *node.inputs):
            is_stored = is_numpy_type(value.dtype) and value.dtype.kind in "biufc"
            lacks_cast = is_builtin(node, "CAST") and value.dtype.name == "uint64"
            if not is_stored or lacks_cast or (computes and value.dtype.name not in _COMPUTED_TYPES):
                yield unwritable(f"which has no {value.dtype} kernel for it").problems[0].at(node.origin)
        if node.rank > _MOST_AXES:
            yield unwritable(f"whose tensors have at most {_MOST_AXES} axes").problems[0].at(node.origin)


def _merge_reshapes(node: Value) -> Value | None:
    if is_builtin(node, "RESHAPE") and is_builtin(node.inputs[0], "RESHAPE"):
        return node.op(node.inputs[0].inputs[0], node.inputs[1])
    return None
