"""From a parsed ONNX model to a graph, or where only a run can settle the graph, to its stages."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import replace

import numpy as np
from onnx import GraphProto, ModelProto, NodeProto

from dunnock.formats.names import distinct_names
from dunnock.formats.onnx import editing
from dunnock.formats.onnx.converters import STANDARD_DOMAINS
from dunnock.formats.onnx.error_recovery import recovered_problems
from dunnock.formats.onnx.extent import check_extent
from dunnock.formats.onnx.inlining import inline_functions
from dunnock.formats.onnx.partial_evaluation import PartialEvaluator
from dunnock.formats.onnx.passthrough import HeldTensors
from dunnock.formats.onnx.protobuf_stream import Parsed
from dunnock.formats.onnx.quantized_ends import mark_quantized_ends
from dunnock.formats.onnx.scopes import Conversion, Source
from dunnock.formats.onnx.signature import Declarations
from dunnock.formats.onnx.states import stale_pairs, state_pairs
from dunnock.formats.onnx.tensors import TensorReader
from dunnock.formats.onnx.wiring import subgraphs_of
from dunnock.formats.onnx.zip_maps import map_keys
from dunnock.ir.dims import Shape
from dunnock.ir.errors import Problem, quoted, raise_any
from dunnock.ir.graph import Graph
from dunnock.ir.module import Declared, Description, Module
from dunnock.ir.problems import gathering
from dunnock.ir.runs import RUN_NUMBER, first_run_number
from dunnock.ir.types import FLOAT32, Array, TensorType
from dunnock.ir.values import Value, constant, data_of
from dunnock.ops.primitives.sources import Input
from dunnock.passes.specializing import as_next_state
from dunnock.passes.staging import Item, Stage, StagedGraph, map_item, needing, obstacle_of


class _File:
    """The file, ready to be converted as far as what is known allows."""

    def __init__(self, parsed: Parsed, tensors: TensorReader, fixed_inputs: frozenset[str]) -> None:
        check_extent(parsed.model)
        model = inline_functions(parsed.model) if parsed.model.functions else parsed.model
        self.metadata = {entry.key: entry.value for entry in model.metadata_props}
        self.source = Source(model, parsed.raw_weights, tensors, _opset_of(model), 0)
        self.original = replace(self.source.hollower.finish(model), fixed_inputs=fixed_inputs)
        top = self.source.top
        stored = {name: data for name, value in top.stored.items() if (data := data_of(value)) is not None}
        top.stored.update((name, constant(stored[name])) for name in fixed_inputs & stored.keys())
        declarations, initialized = Declarations(model.graph), {tensor.name for tensor in model.graph.initializer}
        self.problems: list[Problem] = list(self.source.problems)
        self.inputs: dict[str, Declared] = {}
        for info in (info for info in model.graph.input if info.name not in initialized):
            with gathering(self.problems):
                self.inputs[info.name] = declarations.input(info)
        self._output_names = distinct_names(top.output_names, top.defined)
        self.outputs = dict(zip(self._output_names, map(declarations.output, model.graph.output)))
        self.output_keys = {name: keys for name, keys in map_keys(model.graph).items() if name in self.outputs}
        self.outputs |= dict.fromkeys(self.output_keys, Declared(FLOAT32, None))
        self._find_states(stored)

    def _find_states(self, stored: Mapping[str, Array]) -> None:
        """The output that holds a state's next value takes the state's name, and is no output of the model."""
        self._pairs = state_pairs(self.metadata, stored, self.outputs)
        self.states = {name: stored[name] for name in self._pairs}
        state_of = {output: name for name, output in self._pairs.items()}
        self._output_names = [state_of.get(name, name) for name in self._output_names]
        self.outputs = {name: declared for name, declared in self.outputs.items() if name not in state_of}

    @property
    def tensor_names(self) -> list[str]:
        return [name for node, _ in self.source.top.nodes for name in node.output if name in self.source.top.needed]

    def start(self, inputs: Mapping[str, Item]) -> Stage:
        return self.stage(inputs, Conversion(self.source, PartialEvaluator(), {}))

    def stage(self, inputs: Mapping[str, Item], conversion: Conversion) -> Stage:
        results, evaluator = conversion.run(inputs), conversion.evaluator
        ends = zip(self._output_names, self.source.top.output_names)
        outputs = {name: results[in_file] for name, in_file in ends if in_file in results}
        if problems := [*self.problems, *conversion.problems]:
            problems += recovered_problems(self.source, conversion.names, {problem.node for problem in problems})
        raise_any([*problems, *self._wrong_types(outputs)])
        outputs |= {name: self._as_state(name, item) for name, item in outputs.items() if name in self.states}
        if evaluator.has_answers:
            outputs = {name: map_item(item, evaluator.canonical) for name, item in outputs.items()}
        return Stage(
            questions=tuple(evaluator.questions.values()),
            waiting=frozenset(map(evaluator.canonical, evaluator.waiting) if evaluator.questions else ()),
            outputs=outputs,
            resume=lambda answers: self.stage(inputs, conversion.answered(answers)),
        )

    def _as_state(self, name: str, item: Item) -> Value:
        first = self.states[name]
        if not isinstance(item, Value):
            raise stale_pairs(f"pairs {name!r} with an output that is no tensor")
        return as_next_state(item, TensorType(first.dtype, first.shape), name, self._pairs[name])

    def _wrong_types(self, outputs: Mapping[str, Item]) -> Iterator[Problem]:
        for name, value in outputs.items():
            if (
                isinstance(value, Value)
                and name in self.outputs
                and (declared := self.outputs[name].dtype) is not None
                and declared != value.dtype
            ):
                cause = f"the output {name!r} is declared as {declared}, but is computed as {value.dtype}"
                remedy = "correct the output's type in the model, or export the model again"
                yield Problem(cause=cause, remedy=remedy).at(value.origin)


def import_model(parsed: Parsed, tensors: TensorReader, fixed_inputs: frozenset[str] = frozenset()) -> Module:
    """Converts all that can be before a run. Where that is not everything, the graph is a `StagedGraph`."""
    file = _File(parsed, tensors, fixed_inputs)
    inputs = {
        name: Input(name, TensorType(declared.dtype, declared.shape))()
        for name, declared in file.inputs.items()
        if declared.dtype is not None and declared.shape is not None
        if not declared.is_sequence and not declared.is_optional
    }
    inputs |= {name: Input(name, TensorType(first.dtype, first.shape))() for name, first in file.states.items()}
    run_number = Input(RUN_NUMBER, TensorType(np.dtype(np.uint64), ()))()
    conversion = Conversion(file.source, PartialEvaluator(), {})
    stage = file.stage(inputs | {RUN_NUMBER: run_number}, conversion)
    outputs = {name: item for name, item in stage.outputs.items() if isinstance(item, Value)}
    states = dict(file.states)
    named = None
    graph: Graph
    if obstacle := _obstacle(file, stage, inputs, outputs):
        computed = [*outputs.values(), *(question.value for question in stage.questions)]
        certain = Graph(inputs | {RUN_NUMBER: run_number}, {str(n): value for n, value in enumerate(computed)})
        graph = StagedGraph(file.inputs, file.outputs, file.tensor_names, certain, obstacle, file.start)
    else:
        graph = Graph(inputs, outputs)
        if run_number in graph.nodes:
            graph = Graph(inputs | {RUN_NUMBER: run_number}, outputs | {RUN_NUMBER: run_number + 1})
            states[RUN_NUMBER] = first_run_number()
        graph, named = mark_quantized_ends(graph, conversion.tensors())
    weights = {name: data for name, data in file.source.weights().items() if name not in states}
    operator_counts = dict(Counter(node.op_type for node in _all_nodes(parsed.model.graph)))
    description = Description(file.original.skeleton)
    module = Module(graph, weights, operator_counts, states, metadata=file.metadata, description=description)
    return module.relabelled(output_keys=file.output_keys).as_read(named, file.original, _specialized)


def _obstacle(file: _File, stage: Stage, inputs: Collection[str], outputs: Collection[str]) -> Problem | None:
    """Why the first stage is not the whole graph. `inputs` and `outputs` are those that it holds as tensors."""
    absent = {name: declared for name, declared in file.inputs.items() if name not in inputs}
    if sequences := [name for name, declared in absent.items() if declared.is_sequence]:
        cause = f"the length of the sequence {quoted(sequences)} is open"
        return Problem(cause=cause, remedy="export the model with plain tensors as its inputs")
    if absent:
        optional = [name for name, declared in absent.items() if declared.is_optional]
        return needing(optional, [name for name in absent if name not in optional], "it")
    if stage.questions:
        return obstacle_of(stage.questions, file.inputs)
    if others := [name for name in file.outputs if name not in outputs]:
        cause = f"its output {quoted(others)} is a sequence or an empty optional"
        return Problem(cause=cause, remedy="choose tensors as its outputs, with model.with_outputs or --tensor")
    return None


def _specialized(module: Module, shapes: Mapping[str, Shape], values: Mapping[str, Array | None]) -> Module:
    model = editing.skeleton_of(module)
    editing.set_shapes(model, shapes)
    editing.set_values(model, values)
    return _imported_again(module, model, values)


def edited(module: Module, edit: Callable[..., None], *arguments: object) -> Module:
    """For a module that is still its file's, and a function of `editing`."""
    model = editing.skeleton_of(module)
    edit(model, *arguments)
    return _imported_again(module, model)


def _imported_again(module: Module, model: ModelProto, fixed_inputs: Collection[str] = ()) -> Module:
    original = module.original
    assert original is not None
    again = import_model(Parsed(model, {}), HeldTensors(original.arrays), original.fixed_inputs.union(fixed_inputs))
    assert again.original is not None
    marked = replace(again.original, is_edited=True)
    return again.relabelled(original=marked, description=module.description, operator_counts=module.operator_counts)


def _all_nodes(graph: GraphProto) -> Iterator[NodeProto]:
    for node in graph.node:
        yield node
        for _, inner in subgraphs_of(node):
            yield from _all_nodes(inner)


def _opset_of(model: ModelProto) -> int | None:
    return max((entry.version for entry in model.opset_import if entry.domain in STANDARD_DOMAINS), default=None)
