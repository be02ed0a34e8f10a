"""From a model to the contents of its exported files."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from dunnock.backends.cpu.backend import CpuBackend
from dunnock.backends.cpu.jit.targets import named_target
from dunnock.backends.protocol import Options
from dunnock.export import c_text
from dunnock.export.bundle import Bundle
from dunnock.export.plan import stand_alone
from dunnock.formats.scaling import Scaling, recorded_scaling
from dunnock.ir.dims import Sizes, map_dims
from dunnock.ir.errors import DunnockError, Problem, raise_any
from dunnock.ir.module import Module
from dunnock.ir.problems import gathering
from dunnock.ir.values import Value
from dunnock.runtime.binding import ShapesByName, Signature
from dunnock.runtime.compiled_graph import CompiledGraph
from dunnock.runtime.module_inputs import graph_with_states_last, input_requirements, signature_of

_WITHOUT_NUMPY = "an exported model has only generated kernels: end it before this node (with_outputs, or --tensor)"


def largest_sizes(
    signature: Signature, known: Mapping[str, int], shapes: ShapesByName | None, capacity: ShapesByName | None
) -> tuple[Sizes, list[str]]:
    """Also the dimensions that may be smaller: those that `capacity` gives and `shapes` does not."""
    fixed = signature.check_shapes(shapes)
    limits = signature.check_shapes(capacity)
    open = [name for name in signature.names if name in limits and name not in fixed]
    return Signature(signature.inputs, {**known, **limits}).declared_sizes(shapes), open


def without_numpy(failure: DunnockError) -> list[Problem]:
    return [replace(p, remedy=_WITHOUT_NUMPY) if "'reference'" in p.remedy else p for p in failure.problems]


def draft(
    module: Module,
    target_name: str,
    options: Options,
    shapes: ShapesByName | None,
    capacity: ShapesByName | None = None,
) -> tuple[CompiledGraph, Sizes, list[str]]:
    """Generates no code. Raises one error with every reason that stands against the export."""
    target, problems = named_target(target_name), list[Problem]()
    with gathering(problems):
        sizes, open = largest_sizes(signature_of(module), module.default_sizes, shapes, capacity)
        input_requirements(module.graph).check(sizes)
    problems += [
        Problem(cause=f"the input {key!r} is text", remedy="export a model that takes numbers")
        for key, value in module.inputs.items()
        if value.dtype.kind == "T"
    ]
    try:
        options = replace(options, computes_in_float16=not module.states)
        compiled = CompiledGraph(graph_with_states_last(module), [CpuBackend(options, target)], is_draft=True)
        compiled.check_bounded("an export")
    except DunnockError as failure:
        problems += without_numpy(failure)
    raise_any(problems)
    return compiled, sizes, open


def exported_files(
    module: Module,
    name: str,
    target_name: str,
    options: Options,
    shapes: ShapesByName | None,
    capacity: ShapesByName | None,
) -> tuple[dict[str, bytes], int, int]:
    """The object file, the header and an example program, by their names; and the bytes of arena and weights."""
    plan = stand_alone(
        *draft(module, target_name, options, shapes, capacity), list(module.states.values()), options.threads
    )

    def ports(side: str, ends: Mapping[str, Value]) -> list[c_text.Port]:
        return [
            c_text.Port(key, f"{side}_{place}", map_dims(end.type, plan.ranges.bind), plan.ranges.most(end.type.size))
            for place, (key, end) in enumerate(ends.items())
        ]

    inputs = [replace(port, scaling=_scaling_of(module, port)) for port in ports("input", module.inputs)]
    outputs = ports("output", module.outputs)
    bundle = Bundle(named_target(target_name))
    bundle.add(name, plan)
    files = {
        f"{name}.o": bytes(bundle.compile()),
        f"{name}.h": c_text.header(name, target_name, plan, inputs, outputs).encode(),
        f"{name}_main.c": c_text.example(name, plan, inputs, outputs).encode(),
    }
    return files, plan.arena_bytes, sum(len(image.weights) for image in plan.images.values())


def _scaling_of(module: Module, port: c_text.Port) -> Scaling | None:
    """What another tool states for an integer input may have been meant for the float model, so it is left out."""
    scaling = recorded_scaling(module.metadata, port.name)
    return scaling if isinstance(scaling, Scaling) and (scaling.source is None or port.type.dtype.kind == "f") else None
