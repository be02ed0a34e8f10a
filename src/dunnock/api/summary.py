"""How large a model is, and how much arithmetic a run takes."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from dunnock.api.model import Model, imported_of
from dunnock.ir.dims import Sizes, is_static
from dunnock.ir.graph import Value, ancestry
from dunnock.ops.base import Composite
from dunnock.runtime.binding import sizes_from_shapes

Shapes = Mapping[str, tuple[int, ...]]


@dataclass(frozen=True, kw_only=True)
class Summary:
    """Figures for the model as its file has it, before any pass. `flops` is None until every dimension is bound."""

    operator_counts: dict[str, int]
    parameters: int
    parameter_bytes: int
    flops: int | None


def summarize(model: Model, shapes: Shapes | None = None) -> Summary:
    imported = imported_of(model)
    graph = imported.graph
    is_bound = bool(shapes or imported.default_sizes) or all(is_static(value.shape) for value in graph.inputs.values())
    return Summary(
        operator_counts=dict(sorted(imported.operator_counts.items(), key=lambda item: (-item[1], item[0]))),
        parameters=sum(weight.size for weight in imported.weights.values()),
        parameter_bytes=sum(weight.nbytes for weight in imported.weights.values()),
        flops=_count_flops(graph.nodes, sizes_from_shapes(imported, shapes or {})) if is_bound else None,
    )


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
