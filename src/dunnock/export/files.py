"""From a model to the contents of its exported files."""

from __future__ import annotations

from dataclasses import replace

from dunnock.backends.cpu.backend import CpuBackend
from dunnock.backends.cpu.target import named_target
from dunnock.backends.protocol import Options
from dunnock.export import c_text
from dunnock.export.bundle import Bundle
from dunnock.export.plan import Standalone, stand_alone
from dunnock.formats.scaling import Scaling, recorded_scaling
from dunnock.ir.dims import Sizes
from dunnock.ir.errors import DunnockError, Problem, raise_any
from dunnock.ir.module import Module
from dunnock.ir.problems import gathering
from dunnock.runtime.binding import ShapesByName, sizes_from_shapes
from dunnock.runtime.compiled_graph import CompiledGraph
from dunnock.runtime.static_execution import graph_with_states_last

_WITHOUT_NUMPY = "an exported model has only generated kernels: end it before this node (with_outputs, or --tensor)"


def draft(
    module: Module, target_name: str, options: Options, shapes: ShapesByName | None
) -> tuple[CompiledGraph, Sizes]:
    """Generates no code. Raises one error with every reason that stands against the export."""
    target, problems = named_target(target_name), list[Problem]()
    with gathering(problems):
        sizes = sizes_from_shapes(module, shapes)
    problems += [
        Problem(cause=f"the input {key!r} is text", remedy="export a model that takes numbers")
        for key, value in module.inputs.items()
        if value.dtype.kind == "T"
    ]
    try:
        compiled = CompiledGraph(graph_with_states_last(module), [CpuBackend(options, target)], is_draft=True)
    except DunnockError as failure:
        problems += [replace(p, remedy=_WITHOUT_NUMPY) if "'reference'" in p.remedy else p for p in failure.problems]
    raise_any(problems)
    return compiled, sizes


def exported_files(
    module: Module, name: str, target_name: str, options: Options, shapes: ShapesByName | None
) -> tuple[dict[str, bytes], Standalone]:
    compiled, sizes = draft(module, target_name, options, shapes)
    inputs, outputs = (
        [c_text.Port(key, f"{side}_{place}", sizes.bind(value.type)) for place, (key, value) in enumerate(end.items())]
        for side, end in (("input", module.inputs), ("output", module.outputs))
    )
    inputs = [replace(port, scaling=_scaling_of(module, port)) for port in inputs]
    plan = stand_alone(compiled, sizes, (len(inputs), len(outputs)), list(module.states.values()), options.threads)
    bundle = Bundle(named_target(target_name))
    bundle.add(name, plan)
    files = {
        f"{name}.o": bytes(bundle.compile()),
        f"{name}.h": c_text.header(name, target_name, plan, inputs, outputs).encode(),
        f"{name}_main.c": c_text.example(name, inputs, outputs).encode(),
    }
    return files, plan


def _scaling_of(module: Module, port: c_text.Port) -> Scaling | None:
    """What another tool states for an integer input may have been meant for the float model, so it is left out."""
    scaling = recorded_scaling(module.metadata, port.name)
    return scaling if isinstance(scaling, Scaling) and (scaling.source is None or port.type.dtype.kind == "f") else None
