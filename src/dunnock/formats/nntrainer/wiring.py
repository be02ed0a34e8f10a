"""Connects the layers, adds the nodes that their keys imply, and puts all in the order of the weight file."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from dunnock.formats.nntrainer.description import Description, Part, new_layer
from dunnock.formats.nntrainer.layers import layer_type
from dunnock.formats.nntrainer.properties import Port, nearest
from dunnock.ir.errors import Problem, error, quoted, raise_any
from dunnock.ir.problems import gathering


@dataclass(eq=False)
class Node:
    layer: Part
    inputs: list[Port]
    owner: str
    """The user's layer whose result this is."""

    @property
    def name(self) -> str:
        return self.layer.name


def _added(type: str, name: str, source: Port, owner: str, **entries: str) -> Node:
    return Node(new_layer(type, {"name": name, **entries}.items()), [source], owner)


def _connected(layers: Sequence[Part]) -> list[Node]:
    if not layers:
        raise error("the model has no layers", "add an input layer, and those that read it")
    names = Counter(layer.name for layer in layers)
    nodes: list[Node] = []
    problems: list[Problem] = []
    for layer in layers:
        inputs = list(layer.properties["input_layers"] or ())
        with gathering(problems, layer.origin):
            layer.properties.check_complete()
        with gathering(problems, layer.origin):
            if names[layer.name] > 1:
                raise error("another layer has the same name", "rename one")
            if not inputs and "input_shape" not in layer.properties and layer.type != "weight":
                if not nodes:
                    raise error("it comes first, but has no input_shape", "add 'input_shape = C:H:W'")
                inputs = [Port(nodes[-1].name)]
            for name in [*(port.layer for port in inputs), layer.properties["shared_from"] or layer.name]:
                if name not in names:
                    raise error(f"there is no layer {name!r}", f"the nearest names are {nearest(name, names)}")
        nodes.append(Node(layer, inputs, layer.name))
    raise_any(problems)
    return nodes


def _realized(nodes: list[Node]) -> list[Node]:
    """After each layer come its activation, its flattening, and a fork for each output that several read."""
    reads: dict[str, Counter[int]] = defaultdict(Counter)
    for port in (port for node in nodes for port in node.inputs):
        reads[port.layer][port.output] += 1
    realized: list[Node] = []
    renamed: dict[Port, Port] = {}
    for node in nodes:
        name = node.name
        properties = node.layer.properties
        last = Port(node.name)
        realized.append(node)
        if node.layer.type != "activation" and (function := properties["activation"]) != "none":
            realized.append(_added("activation", f"{name}/activation_realized", last, name, activation=function))
            last = Port(realized[-1].name)
        if properties["flatten"]:
            realized.append(_added("flatten", f"{name}/flatten_realized", last, name))
            last = Port(realized[-1].name)
        renamed[Port(name)] = last
        for output in sorted(output for output, readers in reads[name].items() if readers > 1):
            port = Port(name, output)
            realized.append(_added("multiout", f"{name}/generated_out_{output}", renamed.get(port, port), name))
            renamed[port] = Port(realized[-1].name)
    for node in nodes:
        node.inputs = [renamed.get(port, port) for port in node.inputs]
    if taken := [name for name, uses in Counter(node.name for node in realized).items() if uses > 1]:
        raise error(f"the name {quoted(taken)} is needed for a node that another layer implies", "rename that layer")
    return realized


def terminals(nodes: Sequence[Node]) -> list[Node]:
    read = {port.layer for node in nodes for port in node.inputs}
    return [node for node in nodes if node.name not in read]


def unused_name(type: str, taken: Iterable[str]) -> str:
    names = set(taken)
    return next(name for number in range(len(names) + 1) if (name := f"{type}{number}") not in names)


def _with_losses(nodes: list[Node], loss: str) -> list[Node]:
    nodes, problems = list(nodes), []
    for end in (end for end in terminals(nodes) if loss != "none" and not layer_type(end.layer.type).has_label):
        type, source = loss, Port(end.name)
        if loss == "cross":
            function = end.layer.properties["activation"] if end.layer.type == "activation" and end.inputs else None
            if function not in ("sigmoid", "softmax"):
                cause = f"the loss 'cross' needs the output {end.owner!r} to end in a sigmoid or a softmax"
                problems.append(Problem(cause=cause, remedy="add 'activation = softmax' to it, or use 'loss = mse'"))
                continue
            type, source = f"cross_{function}", end.inputs[0]
            nodes.remove(end)
        nodes.append(_added(type, unused_name(type, (node.name for node in nodes)), source, end.owner))
    raise_any(problems)
    return nodes


def _sorted(nodes: list[Node]) -> list[Node]:
    """The reverse of the order in which a depth-first search through the readers finishes."""
    readers: dict[str, list[Node]] = defaultdict(list)
    for node in nodes:
        for port in node.inputs:
            readers[port.layer].append(node)
    finished: dict[Node, None] = {}
    for root in (node for node in nodes if node not in finished):
        path = {root: iter(readers[root.name])}
        while path:
            node = next(reversed(path))
            if (reader := next(path[node], None)) is None:
                del path[node]
                finished[node] = None
            elif reader in path:
                ring = dict.fromkeys(each.owner for each in list(path)[list(path).index(reader) :])
                raise error(f"the layers {quoted(ring)} read their own results", "correct their input_layers")
            elif reader not in finished:
                path[reader] = iter(readers[reader.name])
    return list(reversed(finished))


def wire(description: Description) -> list[Node]:
    nodes = _realized(_connected(description.layers))
    _sorted(nodes)  # A cycle hides the outputs, so it is reported before any loss is attached.
    return _sorted(_with_losses(nodes, description.settings["loss"]))
