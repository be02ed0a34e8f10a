"""Converts the nodes of a graph, and of the branches and bodies within it, gathering every problem on the way."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import TypeAlias

import numpy as np
from onnx import GraphProto, ModelProto, NodeProto

from dunnock.formats.onnx.converters import DOMAINS, STANDARD_DOMAINS, convert
from dunnock.formats.onnx.node import Context, Node, Progress, Tracing, Untraceable
from dunnock.formats.onnx.opsets import check_ml_opset, effective_opset
from dunnock.formats.onnx.partial_evaluation import PartialEvaluator, Unavailable
from dunnock.formats.onnx.passthrough import Hollower
from dunnock.formats.onnx.tensors import TensorReader
from dunnock.formats.onnx.wiring import Wiring, names_read_inside, origin_of, subgraphs_of
from dunnock.ir.errors import Problem
from dunnock.ir.graph import ancestry
from dunnock.ir.limits import MOST_NODES, beyond
from dunnock.ir.problems import gathering, unsupported
from dunnock.ir.rules import invalid
from dunnock.ir.runs import RUN_NUMBER
from dunnock.ir.types import Array
from dunnock.ir.values import Constant, Value, data_of
from dunnock.ops.data_sizes import DataSizes
from dunnock.ops.primitives.indexing import Take
from dunnock.ops.primitives.scattering import Scatter
from dunnock.ops.tracing import Tracer
from dunnock.passes.staging import Item, map_item, tensors_in

_Path: TypeAlias = tuple[Hashable, ...]


class Source:
    """What does not depend on a run: each graph's order, its weights, and whether its operators are known."""

    def __init__(
        self, model: ModelProto, raw_weights: dict[str, bytes], tensors: TensorReader, opset: int | None, salt: int
    ) -> None:
        self.model, self.tensors, self.opset, self.salt = model, tensors, opset, salt
        self.problems: list[Problem] = []
        self.hollower = Hollower(tensors)
        self._weight_names: set[str] = set()
        self.top = Scope(self, model.graph, frozenset(), raw_weights)

    def weight(self, data: Array, name: str, outer: frozenset[str]) -> Value:
        """Branches and bodies may each have a weight of one name, but a model tells its weights apart by name."""
        while name in self._weight_names or name in outer:
            name = f"{name}_"
        self._weight_names.add(name)
        return Constant(data, name)()

    def weights(self) -> dict[str, Array]:
        found: dict[str, Array] = {}
        pending = [self.top]
        while pending:
            scope = pending.pop()
            for value in scope.stored.values():
                if isinstance(value.op, Constant) and value.op.name is not None:
                    found[value.op.name] = value.op.data
            pending.extend(scope.inner.values())
        return found


class Scope:
    """One graph of the file. `stored` holds its initializers and the results of its Constant nodes."""

    def __init__(self, source: Source, graph: GraphProto, outer: frozenset[str], raw: Mapping[str, bytes]) -> None:
        wiring = Wiring(graph, outer)
        source.problems.extend(wiring.problems)
        self.input_names = [info.name for info in graph.input]
        self.output_names = [info.name for info in graph.output]
        self.needed = wiring.needed
        self.defined = wiring.defined
        self.stored: dict[str, Value] = {}
        self.nodes: list[tuple[NodeProto, int]] = []
        self.inner: dict[tuple[int, str], Scope] = {}
        self._add_initializers(source, graph, outer, raw)
        for node in wiring.nodes:
            with gathering(source.problems, origin_of(node)):
                self._add_node(source, node, outer, wiring)

    def _add_initializers(
        self, source: Source, graph: GraphProto, outer: frozenset[str], raw: Mapping[str, bytes]
    ) -> None:
        readers = {t.name: lambda t=t: source.tensors(t, t.name, raw.get(t.name)) for t in graph.initializer}
        readers |= {
            t.values.name: lambda t=t: source.tensors.sparse(t, t.values.name) for t in graph.sparse_initializer
        }
        for name, read in readers.items():
            with gathering(found := list[Problem]()):
                self.stored[name] = source.weight(read(), name, outer)  # type: ignore[no-untyped-call]
            # One missing file is one problem, however many weights it holds.
            if found and name in self.needed and all(found[0].cause != known.cause for known in source.problems):
                reader = next((origin_of(node) for node in graph.node if name in node.input), None)
                source.problems.extend(problem.at(reader) for problem in found)
        for tensor in graph.initializer:
            data = data_of(self.stored[tensor.name]) if tensor.name in self.stored else None
            source.hollower.take(tensor, np.zeros(0, np.float32) if data is None else data)

    def _add_node(self, source: Source, node: NodeProto, outer: frozenset[str], wiring: Wiring) -> None:
        if node.op_type not in DOMAINS.get(node.domain, ()):
            if node.domain not in STANDARD_DOMAINS:
                raise unsupported(
                    f"this operator of the domain {node.domain!r}",
                    "export the model with standard ONNX operators only, before any runtime optimises it",
                )
            raise unsupported("this operator", "export the model without it; docs/operators.md lists those that are")
        check_ml_opset(node, source.model)
        opset = effective_opset(node, source.opset)
        if node.op_type == "Constant" and not node.input:
            (value,) = convert(Node(node, [], opset, Context(PartialEvaluator(), source.tensors)))
            assert isinstance(value, Value) and isinstance(value.op, Constant)
            source.hollower.take_constant(node, value.op.data)
            self.stored[node.output[0]] = weight = source.weight(value.op.data, node.output[0], outer)
            weight.origins = (origin_of(node),)
            return
        # FlexAttention's graphs become part of its definition, so they must keep their weights.
        for name, graph in () if node.op_type == "FlexAttention" else subgraphs_of(node):
            self.inner[len(self.nodes), name] = Scope(source, graph, outer | wiring.defined, {})
        self.nodes.append((node, opset))


class Conversion:
    """One pass over the file. A name that failed or waits for an answer is absent, and its readers are passed over.

    `done` holds the results of nodes that earlier passes converted, by their path through the branches and loops.
    """

    def __init__(self, source: Source, evaluator: PartialEvaluator, done: dict[_Path, Sequence[Item]]) -> None:
        self.evaluator = evaluator
        self.problems: list[Problem] = []
        self._source, self._done = source, done
        self._progress: dict[_Path, Progress] = {}
        self._made: set[Value] = set()
        self._count = 0
        self._sizes = DataSizes(evaluator)
        self._tracer = Tracer()
        self._traced: set[_Path] = set()

    def answered(self, answers: Mapping[Value, Value]) -> Conversion:
        later = self._following(self.evaluator.answered(answers), dict(self._done))
        later._progress = dict(self._progress)
        later._traced = set(self._traced)
        return later

    def _following(self, evaluator: PartialEvaluator, done: dict[_Path, Sequence[Item]]) -> Conversion:
        other = Conversion(self._source, evaluator, done)
        other._made = self._made
        other._tracer = self._tracer
        other._sizes = self._sizes.nested(evaluator)
        return other

    def run(self, inputs: Mapping[str, Item]) -> dict[str, Item]:
        """Those of the outputs that can be had."""
        self.names = ChainMap(dict(inputs))
        return self._run_scope(self._source.top, self.names, ())

    def tensors(self) -> dict[str, Value]:
        """What the nodes outside any branch or loop have given."""
        names = (name for node, _ in self._source.top.nodes for name in node.output if name)
        return {name: item for name in names if isinstance(item := self.names.get(name), Value)}

    def _run_scope(self, scope: Scope, names: ChainMap[str, Item], path: _Path) -> dict[str, Item]:
        self._made.update(value for item in names.maps[0].values() for value in tensors_in(item))
        self._made.update(scope.stored.values())
        self._count += len(scope.nodes) + 1
        if self._count > MOST_NODES:
            raise beyond("with its loops unrolled, the model has more nodes", MOST_NODES)
        names.maps[0] = {**scope.stored, **names.maps[0]}
        for place, (node, _) in enumerate(scope.nodes):
            made: list[Item] = []
            try:
                if (*path, place) not in self._done:
                    with gathering(self.problems, origin_of(node)):
                        self._done[*path, place] = self._convert(scope, place, names, path, made)
                for name, item in zip(node.output, self._done.get((*path, place), ())):
                    names.maps[0].setdefault(name, item)
            except Unavailable:
                self._keep([*made, *(names.get(name) for name in (*node.input, *names_read_inside(node)))])
        outputs = {name: names[name] for name in scope.output_names if name in names}
        if not path or len(outputs) < len(set(scope.output_names)):
            self._keep(outputs.values())
        return outputs

    def _keep(self, items: Iterable[Item]) -> None:
        self.evaluator.waiting.update(value for item in items for value in tensors_in(item))

    def _convert(
        self, scope: Scope, place: int, names: ChainMap[str, Item], path: _Path, made: list[Item]
    ) -> Sequence[Item]:
        """The results of the node's branches and bodies are added to `made`, since a later pass wants them again."""
        node, opset = scope.nodes[place]
        if any(name and name not in names for name in node.input):
            raise Unavailable
        origins, here = (origin_of(node),), (*path, place)

        def claim(items: Iterable[Item]) -> None:
            for value in ancestry((value for item in items for value in tensors_in(item)), stop=self._made):
                value.origins = origins
                self._made.add(value)

        def call(attribute: str, arguments: Sequence[Item], turn: int) -> list[Item]:
            claim(arguments)
            results = self._call(scope.inner[place, attribute], attribute, arguments, names, (*here, turn))
            made.extend(results)
            return results

        def trace(attribute: str, arguments: Sequence[Item]) -> tuple[list[Value], DataSizes]:
            self._traced.add(here)
            claim(arguments)
            return self._trace(scope.inner[place, attribute], attribute, arguments, names, here)

        def advance(progress: Progress) -> None:
            for table in (self._done, self._progress):
                for key in [key for key in table if key[: len(here)] == here]:
                    del table[key]
            self._traced = {key for key in self._traced if key[: len(here)] != here}
            self._progress[here] = progress
            made[:] = [progress.condition, progress.carried, progress.scanned]

        if (progress := self._progress.get(here)) is not None:
            made += [progress.condition, progress.carried, progress.scanned]
        run_number = names[RUN_NUMBER]
        assert isinstance(run_number, Value)
        salted = (self._source.salt, *here)
        tracing = None
        if any(subgraphs_of(node)) and progress is None and here not in self._traced:
            outer = [value for name in (*node.input, *names_read_inside(node)) for value in tensors_in(names.get(name))]
            tracing = Tracing(self._tracer, outer, trace)
        context = Context(
            self.evaluator,
            self._source.tensors,
            call,
            claim,
            run_number,
            salted,
            progress,
            advance,
            self._sizes,
            tracing,
        )
        results = convert(Node(node, [names[name] if name else None for name in node.input], opset, context))
        results = [map_item(item, self._sizes.defined) for item in results]
        for name in node.output[len(results) :]:
            if name in scope.needed:
                raise unsupported(f"its extra output {name!r}")
        claim(results)
        return results

    def _call(
        self, inner: Scope, attribute: str, arguments: Sequence[Item], names: ChainMap[str, Item], path: _Path
    ) -> list[Item]:
        formal = [name for name in inner.input_names if name not in inner.stored]
        if len(arguments) != len(formal):
            raise invalid(f"its {attribute} takes {len(formal)} inputs, but is given {len(arguments)}")
        outputs = self._run_scope(inner, names.new_child(dict(zip(formal, arguments))), path)
        if any(name not in outputs for name in inner.output_names):
            raise Unavailable
        return [outputs[name] for name in inner.output_names]

    def _trace(
        self, inner: Scope, attribute: str, arguments: Sequence[Item], names: ChainMap[str, Item], path: _Path
    ) -> tuple[list[Value], DataSizes]:
        """Convert a subgraph that may never run. Its questions and its problems are not the model's."""
        trial = self._following(self.evaluator.forked(), {})
        trial._count = self._count
        try:
            results = trial._call(inner, attribute, arguments, names, (*path, attribute))
        except Unavailable:
            raise Untraceable from None
        self._count = trial._count
        tensors = [item for item in results if isinstance(item, Value)]
        if trial.problems or len(tensors) < len(results):
            raise Untraceable
        outer = {value for name in inner.needed - inner.defined for value in tensors_in(names.get(name))}
        for node in ancestry(tensors, stop=outer):
            if node is names[RUN_NUMBER]:  # Every turn of a loop would draw the same random numbers.
                raise Untraceable
            if isinstance(node.op, Take | Scatter):  # A constant index out of range would fail when it is compiled.
                trial.evaluator(node)
        return tensors, trial._sizes
