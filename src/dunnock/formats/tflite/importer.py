"""From the contents of a TFLite file to a graph, gathering every problem on the way."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from functools import partial

from dunnock.formats.tflite.converters import converter_of
from dunnock.formats.tflite.file import ABSENT, Entry, File, Operator, Subgraph, Tensor
from dunnock.formats.tflite.tensors import RESOURCE
from dunnock.formats.tflite.walk import Walk
from dunnock.ir import dims
from dunnock.ir.dims import Shape
from dunnock.ir.errors import DunnockError, Problem, error, quoted, raise_any
from dunnock.ir.graph import Graph, ancestry
from dunnock.ir.module import Module
from dunnock.ir.problems import unsupported
from dunnock.ir.types import Array, TensorType
from dunnock.ir.values import Value, constant
from dunnock.ops.composites.quantization import declared_as
from dunnock.ops.primitives.sources import Input

_MOST_NAMED_TENSORS = 3


def import_model(file: File, entry: Entry) -> Module:
    tensors = file.subgraphs[entry.subgraph].tensors
    inputs = {name: tensors[index] for name, index in entry.inputs.items()}
    refusals = [*_refusals(file.reachable(entry.subgraph))]
    *hopeful, last = _shape_choices(inputs)
    for choice in [] if refusals else hopeful:
        try:
            return _import(file, entry, choice, {}, [])
        except DunnockError:
            continue
    return _import(file, entry, last, {}, refusals)


def _specialized(
    file: File,
    entry: Entry,
    fixed: Mapping[str, Array],
    module: Module,
    shapes: Mapping[str, Shape],
    values: Mapping[str, Array | None],
) -> Module:
    """`fixed` are the values that `module` was itself specialised with."""
    given = {name: value for name, value in values.items() if value is not None}
    return _import(file, entry, shapes, {**fixed, **given}, []).relabelled(
        metadata=module.metadata, description=module.description
    )


def _shape_choices(inputs: Mapping[str, Tensor]) -> list[Mapping[str, Shape]]:
    """Converters mark sizes as free that the graph fixes. So: all that are marked, then the batch alone, then none."""

    def shape(name: str, tensor: Tensor, free_axes: int | None) -> Shape:
        free = [axis for axis, marked in enumerate(tensor.shape_signature[:free_axes]) if marked == -1]
        return tuple(dims.symbol(f"{name}_dim{axis}") if axis in free else n for axis, n in enumerate(tensor.shape))

    choices = (tuple(shape(name, tensor, axes) for name, tensor in inputs.items()) for axes in (None, 1, 0))
    return [dict(zip(inputs, choice)) for choice in dict.fromkeys(choices)]


def _refusals(subgraphs: list[Subgraph]) -> Iterator[Problem]:
    """Operators and types that are not supported, even those in a branch that would be passed over."""
    lacking: dict[str, list[str]] = defaultdict(list)
    for subgraph in subgraphs:
        used = {*subgraph.inputs, *subgraph.outputs}
        for place, operator in enumerate(subgraph.operators):
            used.update(operator.inputs, operator.outputs)
            if converter_of(operator) is None:
                yield _refusal(operator).problems[0].at(subgraph.origin(place))
        elsewhere = [*subgraph.inputs, *subgraph.outputs]
        for each in subgraph.operators:
            elsewhere += [
                x for at, x in enumerate(each.inputs) if (each.name, at) != ("FULLY_CONNECTED", 1) and x != ABSENT
            ]
        for tensor in (
            subgraph.tensors[index] for index in dict.fromkeys(elsewhere) if subgraph.tensors[index].block_size
        ):
            lacking["block-wise quantisation outside a FULLY_CONNECTED's weights"].append(tensor.name)
        for tensor in (subgraph.tensors[index] for index in sorted(used - {ABSENT})):
            if tensor.lacking:
                lacking[tensor.lacking].append(tensor.name)
    for feature, names in lacking.items():
        others = f" and {len(names) - _MOST_NAMED_TENSORS} more" if len(names) > _MOST_NAMED_TENSORS else ""
        yield Problem(
            cause=f"{feature} is not supported, and is used by {quoted(names[:_MOST_NAMED_TENSORS])}{others}",
            remedy="convert the model without it; docs/tflite.md lists the types that are",
        )


def _refusal(operator: Operator) -> DunnockError:
    if not operator.is_custom:
        return unsupported("this operator", "convert the model without it; docs/tflite.md lists those that are")
    if operator.name.startswith("Flex"):
        return unsupported("this Flex (TensorFlow) operator", "convert the model without SELECT_TF_OPS")
    if operator.name == "edgetpu-custom-op":
        return unsupported("this custom operator", "use the file from before it was compiled for the Edge TPU")
    return unsupported("this custom operator", "convert the model with builtin operators only")


def _import(
    file: File, entry: Entry, shapes: Mapping[str, Shape], values: Mapping[str, Array], refusals: list[Problem]
) -> Module:
    return walked(Walk(file, entry), shapes, values, refusals)


def walked(walk: Walk, shapes: Mapping[str, Shape], values: Mapping[str, Array], refusals: list[Problem]) -> Module:
    """The module of one signature. A variable becomes a state only if a run reads or changes it."""
    file, entry = walk.file, walk.entry
    subgraph = file.subgraphs[entry.subgraph]
    tensors = subgraph.tensors
    for tensor in (tensors[index] for index in (*entry.inputs.values(), *entry.outputs.values())):
        if tensor.dtype == RESOURCE:
            raise unsupported(f"the type RESOURCE for the input or output {tensor.name!r}")
    if shared := [name for name, index in entry.inputs.items() if list(entry.inputs.values()).count(index) > 1]:
        raise error(f"the signature's inputs {quoted(shared)} are one tensor", "load the model without the signature")
    inputs = {
        name: Input(name, TensorType(tensors[index].dtype, shapes[name], tensors[index].quantization))()
        for name, index in entry.inputs.items()
        if name not in values
    }
    given = {
        index: inputs.get(name) or declared_as(constant(values[name]), tensors[index].quantization)
        for name, index in entry.inputs.items()
    }
    results = walk.run(entry.subgraph, given, list(entry.outputs.values()))
    raise_any(refusals + walk.problems)

    outputs = {}
    for (name, index), result in zip(entry.outputs.items(), results):
        if not isinstance(result, Value):
            raise error(f"nothing computes the output {name!r}", "convert the model again")
        outputs[name] = declared_as(result, tensors[index].quantization)
    variables = walk.variables
    changed = [value for name, value in variables.current.items() if value is not variables.inputs.get(name)]
    used = set(ancestry([*outputs.values(), *changed]))
    states = [name for name, value in variables.inputs.items() if value in used or variables.current[name] is not value]
    graph = Graph(
        inputs | {name: variables.inputs[name] for name in states},
        outputs | {name: variables.current[name] for name in states},
    )
    reachable = file.reachable(entry.subgraph)
    return Module(
        graph,
        weights={tensor.name: tensor.data for tensor in walk.constants if tensor.data is not None},
        operator_counts=dict(Counter(operator.name for inner in reachable for operator in inner.operators)),
        states={name: variables.first[name] for name in states},
        default_sizes={
            symbol: size
            for name in inputs
            for extent, size in zip(shapes[name], tensors[entry.inputs[name]].shape)
            if (symbol := dims.symbol_name(extent)) is not None
        },
    ).as_read(walk.tensors, importer=partial(_specialized, file, entry, values))
