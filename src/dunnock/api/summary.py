"""What the commands tell of a model: its size, the arithmetic of a run, and what its tensors are for."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from dunnock.api.model import Model, TensorInfo, imported_of
from dunnock.ir.dims import Sizes
from dunnock.ir.graph import Value, ancestry
from dunnock.ops.base import Composite
from dunnock.ops.detection import DetectionPostProcess, split_detections
from dunnock.ops.movement import Reshape
from dunnock.ops.quantization import Dequantize, Quantize
from dunnock.runtime.binding import sizes_from_shapes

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
    imported = imported_of(model)
    graph = imported.graph
    extents = {extent for info in model.inputs for extent in info.shape if isinstance(extent, str)}
    is_bound = bool(shapes) or extents <= imported.default_sizes.keys()
    return Summary(
        default_sizes=dict(imported.default_sizes),
        operator_counts=dict(sorted(imported.operator_counts.items(), key=lambda item: (-item[1], item[0]))),
        parameters=sum(weight.size for weight in imported.weights.values()),
        parameter_bytes=sum(weight.nbytes for weight in imported.weights.values()),
        flops=_count_flops(graph.nodes, sizes_from_shapes(imported, shapes or {})) if is_bound else None,
    )


def state_tensors(model: Model) -> list[TensorInfo]:
    """The tensors that a session keeps from one run to the next."""
    imported = imported_of(model)
    return [
        TensorInfo(
            name=name, dtype=first.dtype, shape=first.shape, quantization=imported.graph.inputs[name].type.quantization
        )
        for name, first in imported.states.items()
    ]


def default_sizes(model: Model) -> Mapping[str, int]:
    """For those named dimensions to which the file gives a size."""
    return imported_of(model).default_sizes


def find_detector(model: Model) -> Detector | None:
    """For a model that ends in the detection post-process. Files differ in the names and order of its outputs."""
    imported = imported_of(model)
    for table in imported.graph.nodes:
        if isinstance(table.op, DetectionPostProcess):
            boxes, classes, scores, _ = (
                next((name for name, output in imported.outputs.items() if _is_copy(output, part)), None)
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
    imported = imported_of(model)
    sizes = sizes_from_shapes(imported, shapes)
    return {name: sizes.shape(value.shape) for name, value in imported.inputs.items()}


def _count_flops(nodes: Iterable[Value], sizes: Sizes) -> int:
    total = 0
    for node in nodes:
        if isinstance(node.op, Composite):
            total += _count_flops(ancestry([node.op.decompose(*node.inputs)], stop=node.inputs), sizes)
        else:
            total += sizes(node.op.flops(node.type, *(source.type for source in node.inputs)))
    return total
