"""Replaces each call of a model's own function with the function's nodes.

`onnx.inliner` is not used, since it drops the defaults of a function's attributes.
"""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

from onnx import AttributeProto, FunctionProto, GraphProto, ModelProto, NodeProto, helper

from dunnock.formats.onnx.converters import STANDARD_DOMAINS
from dunnock.formats.onnx.wiring import origin_of, subgraphs_of
from dunnock.ir.errors import DunnockError, error

_CHANGED_MEANING = {"Softmax": 13, "LogSoftmax": 13, "Hardmax": 13, "RoiAlign": 16, "DFT": 20, "GroupNormalization": 21}
"""The opset from which the same node gives other results. Any other change makes a node of the old form invalid."""


def _domain(name: str) -> str:
    return "" if name in STANDARD_DOMAINS else name


class Functions:
    """A model's functions, found by the nodes that call them."""

    def __init__(self, model: ModelProto) -> None:
        self._table = {(_domain(each.domain), each.name, each.overload): each for each in model.functions}

    def called_by(self, node: NodeProto) -> FunctionProto | None:
        return self._table.get((_domain(node.domain), node.op_type, node.overload))


@dataclass(frozen=True)
class _Call:
    """One call of a function: its attributes, and what the names in its body become."""

    function: FunctionProto
    attributes: Mapping[str, AttributeProto]
    names: ChainMap[str, str]
    suffix: str


def _refusal(node: NodeProto, cause: str) -> DunnockError:
    return error(cause, "export the model without functions", origin_of(node))


def _own_names(graph: GraphProto) -> Iterator[str]:
    yield from (entry.name for entry in (*graph.input, *graph.initializer))
    yield from (tensor.values.name for tensor in graph.sparse_initializer)
    yield from (name for node in graph.node for name in node.output if name)


def _all_names(graph: GraphProto) -> Iterator[str]:
    yield from _own_names(graph)
    for node in graph.node:
        yield node.name
        for _, inner in subgraphs_of(node):
            yield from _all_names(inner)


class _Inliner:
    def __init__(self, model: ModelProto) -> None:
        self._model = model
        self._functions = Functions(model)
        self._opsets = {_domain(entry.domain): entry.version for entry in model.opset_import}
        self._taken = set(_all_names(model.graph))
        self._calls = 0

    def expand(self, graph: GraphProto) -> None:
        nodes = list(self._expanded(graph.node))
        del graph.node[:]
        graph.node.extend(nodes)

    def _expanded(self, nodes: Iterable[NodeProto]) -> Iterator[NodeProto]:
        for node in nodes:
            if (function := self._functions.called_by(node)) is not None:
                yield from self._expanded(self._body(node, function))
                continue
            for _, graph in subgraphs_of(node):
                self.expand(graph)
            yield node

    def _body(self, node: NodeProto, function: FunctionProto) -> list[NodeProto]:
        """The function's nodes in the caller's terms. The calls among them are not expanded yet."""
        for end, given, formal in (("inputs", node.input, function.input), ("outputs", node.output, function.output)):
            if len(given) > len(formal):
                raise _refusal(node, f"it has {len(given)} {end}, but its function has {len(formal)}")
        self._calls += 1
        names = ChainMap(dict.fromkeys(function.input, "") | dict(zip(function.input, node.input)))
        copies = []
        for formal, actual in zip(function.output, node.output):
            if actual and formal in names:  # It gives back an input, or one result twice.
                copies.append(helper.make_node("Identity", [names[formal]], [actual]))
            elif actual:
                names[formal] = actual
        call = _Call(function, {attribute.name: attribute for attribute in node.attribute}, names, f"__{self._calls}")
        body = FunctionProto(node=function.node).node
        for step in body:
            self._bind(step, call)
        return [*body, *copies]

    def _fresh(self, name: str) -> str:
        while name in self._taken:
            name += "_"
        self._taken.add(name)
        return name

    def _renamed(self, name: str, call: _Call) -> str:
        if name and name not in call.names:
            call.names.maps[-1][name] = self._fresh(name + call.suffix)
        return name and call.names[name]

    def _bind(self, node: NodeProto, call: _Call) -> None:
        self._check_opset(node, call.function)
        if node.name:
            node.name = self._fresh(node.name + call.suffix)
        node.input[:] = [self._renamed(name, call) for name in node.input]
        node.output[:] = [self._renamed(name, call) for name in node.output]
        for place in reversed(range(len(node.attribute))):
            if not self._bind_attribute(node.attribute[place], call):
                del node.attribute[place]

    def _bind_attribute(self, attribute: AttributeProto, call: _Call) -> bool:
        """False if it refers to one that has neither a value nor a default. The node's own default then applies."""
        name = attribute.name
        reference = attribute.ref_attr_name
        if reference:
            default = next((each for each in call.function.attribute_proto if each.name == reference), None)
            if (value := call.attributes.get(reference, default)) is None:
                return False
            attribute.CopyFrom(value)
            attribute.name = name
        # A graph that the caller gave reads the caller's names.
        if attribute.HasField("g") and reference not in call.attributes:
            self._bind_graph(attribute.g, call)
        return True

    def _bind_graph(self, graph: GraphProto, outer: _Call) -> None:
        own = {name: self._fresh(name + outer.suffix) for name in dict.fromkeys(_own_names(graph))}
        call = _Call(outer.function, outer.attributes, outer.names.new_child(own), outer.suffix)
        sparse = (tensor.values for tensor in graph.sparse_initializer)
        for entry in (*graph.input, *graph.output, *graph.value_info, *graph.initializer, *sparse):
            entry.name = self._renamed(entry.name, call)
        for node in graph.node:
            self._bind(node, call)

    def _check_opset(self, node: NodeProto, function: FunctionProto) -> None:
        """A function names its own opsets, but the expanded model is read in the model's, as ONNX Runtime reads it."""
        domain = _domain(node.domain)
        own = next((entry.version for entry in function.opset_import if _domain(entry.domain) == domain), None)
        if own is None:
            return
        if domain not in self._opsets:
            self._opsets[domain] = own
            self._model.opset_import.add(domain=domain, version=own)
        opset = self._opsets[domain]
        change = 0 if domain else _CHANGED_MEANING.get(node.op_type, 0)
        is_along_the_last = change == 13 and any(each.name == "axis" and each.i == -1 for each in node.attribute)
        if (own < change) != (opset < change) and not is_along_the_last:
            cause = (
                f"the function {function.name!r} has it as in opset {own}, which the model's {opset} reads otherwise"
            )
            raise _refusal(node, cause)


def inline_functions(model: ModelProto) -> ModelProto:
    """A copy that has no functions. `check_extent` must have passed the model."""
    expanded = ModelProto()
    expanded.CopyFrom(model)
    try:
        _Inliner(expanded).expand(expanded.graph)
    except (TypeError, ValueError):  # Protobuf gives a name that is not UTF-8 as bytes, and will not take it back.
        raise error("a name in the model's functions is damaged", "download or export the model again") from None
    del expanded.functions[:]
    return expanded
