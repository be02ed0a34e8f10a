"""What the commands tell of a model: its size, the arithmetic of a run, and what its tensors are for."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from dunnock.api.model import Model, module_of, states_of
from dunnock.ir.dims import Sizes
from dunnock.ir.errors import Problem, error, quoted
from dunnock.ir.graph import ancestry
from dunnock.ir.info import TensorInfo
from dunnock.ir.module import OpenGraph
from dunnock.ir.values import Composite, Value
from dunnock.ops.composites.detection import DetectionPostProcess, split_detections
from dunnock.ops.composites.quantization import Dequantize, Quantize
from dunnock.ops.control import Branch, DataSize, all_nodes, bodies_of
from dunnock.ops.primitives.movement import Reshape
from dunnock.passes.data_sizes import at_bounds
from dunnock.passes.staging import Question, obstacle_of
from dunnock.runtime.module_inputs import signature_of, sizes_from_shapes

Shapes = Mapping[str, tuple[int, ...]]


@dataclass(frozen=True, kw_only=True)
class Summary:
    """Figures for the model as its file has it, before any pass. `flops` is None until every dimension has a bound."""

    default_sizes: dict[str, int]
    operator_counts: dict[str, int]
    parameters: int
    parameter_bytes: int
    flops: int | None


@dataclass(frozen=True)
class Detector:
    """The names of a detector's outputs."""

    boxes: str
    classes: str
    scores: str
    class_count: int


def summarize(model: Model, shapes: Shapes | None = None) -> Summary:
    module, flops = module_of(model), None
    if why_uncounted(model) is None:
        extents = {extent for info in model.inputs for extent in info.shape if isinstance(extent, str)}
        if shapes or extents <= module.default_sizes.keys():
            flops = _count_flops(module.graph.nodes, sizes_from_shapes(module, shapes or {}))
    return Summary(
        default_sizes=dict(module.default_sizes),
        operator_counts=dict(sorted(module.operator_counts.items(), key=lambda item: (-item[1], item[0]))),
        parameters=sum(weight.size for weight in module.weights.values()),
        parameter_bytes=sum(weight.nbytes for weight in module.weights.values()),
        flops=flops,
    )


def why_uncounted(model: Model) -> Problem | None:
    """What keeps its FLOPs and memory from being known before a run, whatever its inputs' shapes."""
    module = module_of(model)
    graph = module.graph
    if isinstance(graph, OpenGraph):
        return graph.obstacle
    for node in all_nodes(graph):
        if isinstance(node.op, DataSize) and node.op.bound is None:
            needed = obstacle_of([Question(node, node.origin)], module.declared_inputs)
            return replace(needed, cause=f"the size of its result has no bound, so {needed.cause}")
    return None


def state_tensors(model: Model) -> list[TensorInfo]:
    """The tensors that a session keeps from one run to the next."""
    inputs = module_of(model).known_graph.inputs
    quantizations = {name: value.type.quantization for name, value in inputs.items()}
    return [
        TensorInfo(name=name, dtype=first.dtype, shape=first.shape, quantization=quantizations.get(name))
        for name, first in states_of(model).items()
    ]


def find_detector(model: Model) -> Detector | None:
    """For a model that ends in the detection post-process. Files differ in the names and order of its outputs."""
    module = module_of(model)
    for table in module.known_graph.nodes:
        if isinstance(table.op, DetectionPostProcess):
            boxes, classes, scores, _ = (
                next((name for name, output in module.outputs.items() if _is_copy(output, part)), None)
                for part in split_detections(table)
            )
            if boxes is not None and classes is not None and scores is not None:
                return Detector(boxes, classes, scores, table.op.class_count)
    return None


def _is_copy(value: Value, part: Value) -> bool:
    if value is part or (value.op == part.op and all(map(_is_copy, value.inputs, part.inputs))):
        return True
    return isinstance(value.op, Reshape | Quantize | Dequantize) and _is_copy(value.inputs[0], part)


def input_shapes(model: Model, shapes: Shapes) -> dict[str, tuple[int, ...]]:
    """The shape of every input, once `shapes` has bound the dynamic dimensions."""
    module = module_of(model)
    if sequences := [info.name for info in model.inputs if info.is_sequence]:
        raise error(f"a command cannot give the sequence {quoted(sequences)}", "run the model from Python")
    sizes = sizes_from_shapes(module, shapes)
    return {name: sizes.shape(type.shape) for name, type in signature_of(module, shapes).inputs.items()}


def _count_flops(nodes: Sequence[Value], sizes: Sizes) -> int:
    """Extents that data decides count at their bounds, a branch as its dearer arm, and a loop as one turn."""
    sizes = at_bounds(nodes, sizes)
    total = 0
    for node in nodes:
        if bodies := bodies_of(node.op):
            counts = [_count_flops(body.graph.nodes, sizes) for body in bodies]
            total += max(counts) if isinstance(node.op, Branch) else sum(counts)
        elif isinstance(node.op, Composite):
            total += _count_flops(ancestry([node.op.decompose(*node.inputs)], stop=node.inputs), sizes)
        else:
            total += sizes(node.op.flops(node.type, *(source.type for source in node.inputs)))
    return total
