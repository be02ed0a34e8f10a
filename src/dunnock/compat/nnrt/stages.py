"""A model in which a setting, such as an axis, is an input's value. Its session translates it for each value."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import partial

from dunnock.api.model import Model, module_of
from dunnock.compat.nnrt.enums import ReturnCode
from dunnock.compat.nnrt.errors import coded
from dunnock.compat.nnrt.operands import NeedsValues
from dunnock.compat.nnrt.operations import Network
from dunnock.compat.nnrt.translation import check_supported_by, translate
from dunnock.ir import dims
from dunnock.ir.graph import Graph
from dunnock.ir.module import Declared, Module
from dunnock.ir.values import Value, data_of, extents
from dunnock.ops.composites.quantization import declared_as
from dunnock.ops.primitives.movement import reshape
from dunnock.passes.staging import Item, Question, Stage, StagedGraph, needing


def model_of(network: Network, backends: Sequence[str]) -> Model:
    try:
        return translate(network)
    except NeedsValues as needs:
        obstacle = needing(sorted(needs.names), [], "a setting")
    inputs, outputs = _declared(network, network.inputs), _declared(network, network.outputs)
    start = partial(_start, network, backends)
    return Model(Module(StagedGraph(inputs, outputs, [], Graph({}, {}), obstacle, start), {}, {}))


def _declared(network: Network, indices: Sequence[int]) -> dict[str, Declared]:
    ends = {}
    for place, entry in enumerate(network.tensors[index] for index in indices):
        shape = tuple(dims.symbol(f"{place}_dim{axis}") if n == -1 else n for axis, n in enumerate(entry.shape))
        ends[str(place)] = Declared(entry.dtype, shape)
    return ends


def _start(network: Network, backends: Sequence[str], items: Mapping[str, Item]) -> Stage:
    """Asks for the exact shapes first, since a setting that is known may not suit every size."""
    inputs = {name: x for name in map(str, range(len(network.inputs))) if isinstance(x := items[name], Value)}
    shapes = [extents(x.shape, (x.rank,)) for x in inputs.values()]

    def stage(answers: Mapping[Value, Value]) -> Stage:
        known = {x: data for x in (*shapes, *inputs.values()) if (data := data_of(answers.get(x, x))) is not None}
        if not (asked := [shape for shape in shapes if shape not in known]):
            values = {name: known[x] for name, x in inputs.items() if x in known}
            try:
                model = translate(network, [known[shape].tolist() for shape in shapes], values)
            except NeedsValues as needs:
                asked = [inputs[name] for name in sorted(needs.names)]
            else:
                with coded(ReturnCode.FAILED):  # The code of a build that the device refuses.
                    check_supported_by(model, backends)
                return _last_stage(model, inputs)
        questions = tuple(Question(value, origin=None) for value in asked)
        return Stage(questions, frozenset(inputs.values()), {}, lambda more: stage({**answers, **more}))

    return stage({})


def _last_stage(model: Model, inputs: Mapping[str, Value]) -> Stage:
    """The model's graph, over the session's own inputs."""
    graph = module_of(model).graph
    given = {x: declared_as(reshape(inputs[name], x.shape), x.type.quantization) for name, x in graph.inputs.items()}
    last: Stage = Stage((), frozenset(), dict(graph.mapped(replacements=given).outputs), lambda _: last)
    return last
