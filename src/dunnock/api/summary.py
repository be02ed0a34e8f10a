"""What the commands tell of a model: its size, the arithmetic of a run, and what its tensors are for."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from dunnock.api.model import Model, module_of, source_of, states_of
from dunnock.ir.dims import Sizes
from dunnock.ir.errors import error, quoted
from dunnock.ir.graph import ancestry
from dunnock.ir.info import TensorInfo
from dunnock.ir.module import Module
from dunnock.ir.values import Composite, Value
from dunnock.ops.composites.detection import DetectionPostProcess, split_detections
from dunnock.ops.composites.quantization import Dequantize, Quantize
from dunnock.ops.primitives.movement import Reshape
from dunnock.runtime.binding import sizes_from_shapes
from dunnock.runtime.staged_execution import open_signature

Shapes = Mapping[str, tuple[int, ...]]


@dataclass(frozen=True, kw_only=True)
class Summary:
    """Figures for the model as its file has it, before any pass. `flops` is None until every dimension is bound."""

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
    module, flops = source_of(model), None
    if isinstance(module, Module):
        extents = {extent for info in model.inputs for extent in info.shape if isinstance(extent, str)}
        if shapes or extents <= module.default_sizes.keys():
            flops = _count_flops(module.graph.nodes, sizes_from_shapes(module, shapes or {}))
    return Summary(
        default_sizes=dict(default_sizes(model)),
        operator_counts=dict(sorted(module.operator_counts.items(), key=lambda item: (-item[1], item[0]))),
        parameters=sum(weight.size for weight in module.weights.values()),
        parameter_bytes=sum(weight.nbytes for weight in module.weights.values()),
        flops=flops,
    )


def is_staged(model: Model) -> bool:
    """Whether its graph depends on its inputs, so that its costs and its fallbacks are known only from a run."""
    return not isinstance(source_of(model), Module)


def state_tensors(model: Model) -> list[TensorInfo]:
    """The tensors that a session keeps from one run to the next."""
    inputs = {} if is_staged(model) else module_of(model).graph.inputs
    quantizations = {name: value.type.quantization for name, value in inputs.items()}
    return [
        TensorInfo(name=name, dtype=first.dtype, shape=first.shape, quantization=quantizations.get(name))
        for name, first in states_of(model).items()
    ]


def default_sizes(model: Model) -> Mapping[str, int]:
    """For those named dimensions to which the file gives a size."""
    return {} if is_staged(model) else module_of(model).default_sizes


def find_detector(model: Model) -> Detector | None:
    """For a model that ends in the detection post-process. Files differ in the names and order of its outputs."""
    if is_staged(model):
        return None
    module = module_of(model)
    for table in module.graph.nodes:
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
    module = source_of(model)
    if not isinstance(module, Module):
        if sequences := [info.name for info in model.inputs if info.is_sequence]:
            raise error(f"a command cannot give the sequence {quoted(sequences)}", "run the model from Python")
        signature = open_signature(module, shapes)
        sizes = signature.declared_sizes(shapes)
        return {name: sizes.shape(type.shape) for name, type in signature.inputs.items()}
    sizes = sizes_from_shapes(module, shapes)
    return {name: sizes.shape(value.shape) for name, value in module.inputs.items()}


def _count_flops(nodes: Iterable[Value], sizes: Sizes) -> int:
    total = 0
    for node in nodes:
        if isinstance(node.op, Composite):
            total += _count_flops(ancestry([node.op.decompose(*node.inputs)], stop=node.inputs), sizes)
        else:
            total += sizes(node.op.flops(node.type, *(source.type for source in node.inputs)))
    return total
