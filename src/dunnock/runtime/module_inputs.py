"""What a module asks of its inputs."""

from __future__ import annotations

from collections.abc import Mapping, Sized

from dunnock.ir import dims
from dunnock.ir.dims import Sizes
from dunnock.ir.graph import Graph
from dunnock.ir.module import Declared, Module
from dunnock.ir.types import TensorType
from dunnock.passes.data_sizes import definitions_of
from dunnock.runtime.binding import Requirements, ShapesByName, Signature


def input_requirements(graph: Graph) -> Requirements:
    """The rules that can be checked before a run, since they wait for no data."""
    return Requirements(graph.nodes).subset(without=definitions_of(graph).keys())


def open_type(name: str, declared: Declared, rank: int) -> TensorType:
    """`rank` serves where the file leaves that open. The tensors of a sequence need not share their dimensions."""
    assert declared.dtype is not None
    if declared.shape is not None and not declared.is_sequence:
        return TensorType(declared.dtype, declared.shape, declared.quantization)
    return TensorType(declared.dtype, tuple(dims.symbol(f"{name}_dim{axis}") for axis in range(rank)))


def signature_of(module: Module, shapes: ShapesByName | None = None) -> Signature:
    """The inputs that are no sequences. One whose rank the file leaves open has that of its shape, or else one axis."""

    def rank(name: str) -> int:
        shape = shapes.get(name) if isinstance(shapes, Mapping) else None
        return len(shape) if isinstance(shape, Sized) else 1

    plain = {name: declared for name, declared in module.declared_inputs.items() if not declared.is_sequence}
    return Signature({name: open_type(name, end, rank(name)) for name, end in plain.items()}, module.default_sizes)


def sizes_from_shapes(module: Module, shapes: ShapesByName | None) -> Sizes:
    return input_requirements(module.known_graph).check(signature_of(module, shapes).declared_sizes(shapes))


def graph_with_states_last(module: Module) -> Graph:
    held = module.graph
    return Graph(
        module.inputs | {name: held.inputs[name] for name in module.states},
        module.outputs | {name: held.outputs[name] for name in module.states},
    )
