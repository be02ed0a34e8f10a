"""From a parsed ONNX model to a graph, or where only a run can settle the graph, to its stages."""

from __future__ import annotations

import copy
import secrets
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
from onnx import GraphProto, ModelProto, NodeProto

from dunnock.formats.names import distinct_names
from dunnock.formats.onnx.converters import STANDARD_DOMAINS
from dunnock.formats.onnx.error_recovery import recovered_problems
from dunnock.formats.onnx.extent import check_extent
from dunnock.formats.onnx.inlining import inline_functions
from dunnock.formats.onnx.partial_evaluation import PartialEvaluator
from dunnock.formats.onnx.protobuf_stream import Parsed
from dunnock.formats.onnx.quantized_ends import mark_quantized_ends
from dunnock.formats.onnx.scopes import Conversion, Source
from dunnock.formats.onnx.signature import Declarations
from dunnock.formats.onnx.states import stale_pairs, state_pairs
from dunnock.formats.onnx.tensors import TensorReader
from dunnock.formats.onnx.wiring import subgraphs_of
from dunnock.ir.errors import Problem, raise_any
from dunnock.ir.graph import Graph
from dunnock.ir.module import Description, Module, Passthrough
from dunnock.ir.problems import gathering
from dunnock.ir.types import Array, TensorType
from dunnock.ir.values import Value, data_of
from dunnock.ops.primitives.movement import reshape
from dunnock.ops.primitives.sources import Input
from dunnock.passes.staging import RUN_NUMBER, Declared, Item, Stage, map_item

_FIRST_RUN = np.zeros((), np.uint64)


class StagedOnnx:
    """The file, ready to be converted as far as what is known allows."""

    def __init__(self, parsed: Parsed, tensors: TensorReader) -> None:
        check_extent(parsed.model)
        model = inline_functions(parsed.model) if parsed.model.functions else parsed.model
        self.operator_counts = dict(Counter(node.op_type for node in _all_nodes(parsed.model.graph)))
        self.metadata = {entry.key: entry.value for entry in model.metadata_props}
        self.source = Source(model, parsed.raw_weights, tensors, _opset_of(model), secrets.randbits(63))
        original = self.source.hollower.finish(model)
        self.original: Passthrough | None = original
        self.description = Description(original.skeleton)
        declarations, stored = Declarations(model.graph), {tensor.name for tensor in model.graph.initializer}
        self.problems: list[Problem] = list(self.source.problems)
        self.inputs: dict[str, Declared] = {}
        for info in (info for info in model.graph.input if info.name not in stored):
            with gathering(self.problems):
                self.inputs[info.name] = declarations.input(info)
        self._output_names = distinct_names(self.source.top.output_names, self.source.top.defined)
        self.outputs = dict(zip(self._output_names, map(declarations.output, model.graph.output)))
        self._find_states()

    def _find_states(self) -> None:
        """The output that holds a state's next value takes the state's name, and is no output of the model."""
        stored = {name: data for name, value in self.source.top.stored.items() if (data := data_of(value)) is not None}
        pairs = state_pairs(self.metadata, stored, self.outputs)
        self.states = {name: stored[name] for name in pairs}
        state_of = {output: name for name, output in pairs.items()}
        self._output_names = [state_of.get(name, name) for name in self._output_names]
        self.outputs = {name: declared for name, declared in self.outputs.items() if name not in state_of}

    @property
    def weights(self) -> dict[str, Array]:
        return {name: data for name, data in self.source.weights().items() if name not in self.states}

    @property
    def tensor_names(self) -> list[str]:
        return [name for node, _ in self.source.top.nodes for name in node.output if name in self.source.top.needed]

    def with_outputs(self, names: Sequence[str]) -> StagedOnnx:
        other = copy.copy(self)
        other.source, other.original = copy.copy(self.source), None
        other.source.top = copy.copy(self.source.top)
        in_file = dict(zip(self._output_names, self.source.top.output_names))
        other.source.top.output_names = [in_file.get(name, name) for name in (*names, *self.states)]
        other._output_names = [*names, *self.states]
        other.outputs = {name: self.outputs.get(name, Declared(None, None)) for name in names}
        return other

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
        if not isinstance(item, Value) or (item.dtype, item.rank) != (first.dtype, first.ndim):
            raise stale_pairs(f"pairs {name!r} with an output of another type")
        return reshape(item, first.shape)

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


def import_model(parsed: Parsed, tensors: TensorReader) -> Module | StagedOnnx:
    staged = StagedOnnx(parsed, tensors)
    inputs = {
        name: Input(name, TensorType(declared.dtype, declared.shape))()
        for name, declared in staged.inputs.items()
        if declared.dtype is not None and declared.shape is not None
        if not declared.is_sequence and not declared.is_optional
    }
    kept = {name: Input(name, TensorType(first.dtype, first.shape))() for name, first in staged.states.items()}
    run_number = Input(RUN_NUMBER, TensorType(_FIRST_RUN.dtype, ()))()
    conversion = Conversion(staged.source, PartialEvaluator(), {})
    stage = staged.stage(inputs | kept | {RUN_NUMBER: run_number}, conversion)
    outputs = {name: item for name, item in stage.outputs.items() if isinstance(item, Value)}
    if stage.questions or inputs.keys() != staged.inputs.keys() or outputs.keys() != {*staged.outputs, *kept}:
        return staged
    graph = Graph(inputs | kept, outputs)
    states = dict(staged.states)
    if run_number in graph.nodes:
        graph = Graph(graph.inputs | {RUN_NUMBER: run_number}, outputs | {RUN_NUMBER: run_number + 1})
        states[RUN_NUMBER] = _FIRST_RUN
    graph, named = mark_quantized_ends(graph, conversion.tensors())
    module = Module(
        graph, staged.weights, staged.operator_counts, states, metadata=staged.metadata, description=staged.description
    )
    return module.as_read(named, staged.original)


def _all_nodes(graph: GraphProto) -> Iterator[NodeProto]:
    for node in graph.node:
        yield node
        for _, inner in subgraphs_of(node):
            yield from _all_nodes(inner)


def _opset_of(model: ModelProto) -> int | None:
    return max((entry.version for entry in model.opset_import if entry.domain in STANDARD_DOMAINS), default=None)
