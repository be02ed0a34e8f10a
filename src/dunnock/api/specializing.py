"""A model with more known of its inputs: their shapes, their values, or that it feeds some of them itself."""

from __future__ import annotations

import numbers
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from dunnock.api.tensors import without_unread_weights
from dunnock.ir import dims
from dunnock.ir.dims import Shape
from dunnock.ir.errors import Problem, error, quoted, raise_any
from dunnock.ir.graph import Graph
from dunnock.ir.limits import check_shape
from dunnock.ir.module import Declared, Module
from dunnock.ir.problems import gathering
from dunnock.ir.types import TEXT, Array, DType, TensorType, kind_of
from dunnock.ops.primitives.movement import Reshape
from dunnock.passes import specializing
from dunnock.runtime.binding import ShapesByName
from dunnock.runtime.module_inputs import signature_of


def specialize(module: Module, shapes: ShapesByName | None, values: Mapping[str, Any] | None) -> Module:
    """Checks both against the inputs. A value has a shape too, and a named dimension is fixed wherever it stands."""
    declared, problems = module.declared_inputs, list[Problem]()
    arrays: dict[str, Array | None] = {}
    for name, value in _by_name(values, "values", "{'sr': 16000}").items():
        with gathering(problems):
            arrays[name] = _as_input(name, value, _input(module, name))
    given = _by_name(shapes, "shapes", "{'image': (1, 3, 224, 224)}")
    for name in given:
        with gathering(problems):
            _input(module, name)
    raise_any(problems)
    signature_of(module, given).check_shapes(given)
    for name, array in arrays.items():
        if array is not None and tuple(given.setdefault(name, array.shape)) != array.shape:
            cause = f"input {name!r} is given the shape {list(given[name])}, but its value has {list(array.shape)}"
            raise error(cause, "leave out the shape of an input that is given a value")
    signature = signature_of(module, given)
    sizes = signature.check_shapes(given)
    if not sizes and not arrays and all(declared[name].shape is not None for name in given):
        return module
    fixed = {
        name: tuple(dims.substitute(extent, sizes) for extent in type.shape)
        for name, type in signature.inputs.items()
        if name in given or declared[name].shape is not None
    }
    for shape in fixed.values():
        check_shape(shape)
    if module.importer is not None:
        return without_unread_weights(module.importer(module, fixed, arrays), module)
    return without_unread_weights(_within_graph(module, sizes, arrays), module)


def edited_file(module: Module, edit: str, *arguments: object) -> Module:
    """For an ONNX module that is still its file's, and the name of a function of `formats.onnx.editing`."""
    from dunnock.formats.onnx import editing, importer

    return importer.edited(module, getattr(editing, edit), *arguments)


def resized(module: Module, shapes: Mapping[str, Shape]) -> Module:
    """For a module that is still its file's, and shapes that its inputs do not allow. Other runtimes permit such."""
    assert module.importer is not None
    return module.importer(module, shapes, {})


def _within_graph(module: Module, sizes: Mapping[str, int], values: Mapping[str, Array | None]) -> Module:
    """The named tensors go along as further outputs, but for those behind a cut."""
    graph = module.graph
    nodes = {*graph.inputs.values(), *graph.nodes}
    # A tensor that only states other quantisation parameters for a node is a Reshape beside the graph.
    restated = {x for x in module.tensors.values() if x.op == Reshape(x.shape) and x.inputs[0].shape == x.shape}
    named = {name: x for name, x in module.tensors.items() if (x.inputs[0] if x in restated else x) in nodes}
    ends = [*graph.outputs.values(), *named.values()]
    tensors = {name: value for name, value in values.items() if value is not None}
    whole = specializing.specialized(graph.with_outputs({str(n): x for n, x in enumerate(ends)}), sizes, tensors)
    results = list(whole.outputs.values())
    graph = whole.with_outputs(dict(zip(graph.outputs, results)))
    default_sizes = {name: size for name, size in module.default_sizes.items() if name not in sizes}
    fixed = replace(module, graph=graph, default_sizes=default_sizes)
    return fixed.as_read(dict(zip(named, results[len(graph.outputs) :])))


def _by_name(given: Mapping[str, Any] | None, role: str, example: str) -> dict[str, Any]:
    if given is not None and not isinstance(given, Mapping):
        raise error(f"{role} must be a dict by the names of inputs, but is {given!r}", f"write it as {example}")
    return dict(given or {})


def _input(module: Module, name: str) -> Declared:
    inputs = module.declared_inputs
    if name in module.states:
        raise error(f"{name!r} is a state, and no longer an input", "leave it out")
    if name not in inputs:
        raise error(f"the model has no input {name!r}", f"use its own names: {quoted(inputs)}")
    if inputs[name].is_sequence:
        raise error(f"input {name!r} is a sequence, which only a run can be given", "leave it out")
    return inputs[name]


def _as_input(name: str, value: Any, declared: Declared) -> Array | None:
    """A copy in the input's type. One number may stand for a tensor of one element."""
    if value is None and declared.is_optional:
        return None
    assert declared.dtype is not None
    try:
        array = np.asarray(value)
    except ValueError:
        raise error(f"the value of input {name!r} has rows of different lengths", "give a full array") from None
    if declared.dtype.kind in "iu" and array.dtype.kind == "f" and isinstance(value, list | tuple):
        array = np.array(value, object)  # NumPy takes a list of small and very large integers for floats.
    array = _converted(array, declared.dtype, name)
    if not array.ndim and declared.shape is not None and all(extent == 1 for extent in declared.shape):
        return array.reshape((1,) * len(declared.shape))
    return array


def _converted(array: Array, dtype: DType, name: str) -> Array:
    """A float may be rounded. Any other change of a value is refused."""
    wrong = f"input {name!r} is {'text' if dtype == TEXT else dtype}, and cannot hold"
    if array.dtype == dtype:
        return array.copy()
    for element in _telling_elements(array):
        if isinstance(element, str) != (dtype == TEXT) or not isinstance(element, str | numbers.Real):
            raise error(f"{wrong} {element!r}", "give text" if dtype == TEXT else "give a number, or an array of them")
        if (remedy := _misfit(element, dtype)) is not None:
            raise error(f"{wrong} {element!r}", remedy)
    return array.astype(dtype)


def _telling_elements(array: Array) -> list[Any]:
    """If a type holds these, it holds all: the extremes, a fraction, and one that is not finite."""
    if array.dtype.kind not in "iuf":
        return list(array.ravel().tolist())
    finite = np.sort(array[np.isfinite(array)])
    parts = (finite[:1], finite[-1:], finite[finite % 1 != 0][:1], array[~np.isfinite(array)][:1])
    return list(np.concatenate(parts).tolist())


def _misfit(element: Any, dtype: DType) -> str | None:
    """The remedy for a number that the type does not hold."""
    if dtype == TEXT:
        return None
    if dtype.kind == "b":
        return None if element in (0, 1) else "give True or False"
    import ml_dtypes  # Unlike NumPy, it knows the ranges of the narrow types too.

    if kind_of(dtype) in "fF":
        largest = float(ml_dtypes.finfo(dtype).max)  # type: ignore[no-untyped-call]
        return f"give a number within {largest:g} of zero" if largest < abs(element) < np.inf else None
    limits = ml_dtypes.iinfo(dtype)  # type: ignore[no-untyped-call]
    if limits.min <= element <= limits.max and element == int(element):
        return None
    return f"give a whole number from {limits.min} to {limits.max}"


def with_states(module: Module, pairs: Mapping[str, str]) -> Module:
    """`pairs` has the output that gives each state's next value."""
    pairs = _by_name(pairs, "the states", "{'state': 'stateN'}")
    if module.shows_default_sizes:  # Users are told that such a model's shapes are fixed.
        sizes = dims.Sizes(module.default_sizes)
        module = specialize(module, {n: sizes.shape(x.shape) for n, x in module.inputs.items() if n in pairs}, None)
    problems = list(_faults_of_outputs(module, pairs))
    firsts: dict[str, Array] = {}
    for name in pairs:
        with gathering(problems):
            firsts[name] = _first_value(module, name)
    raise_any(problems)
    for name, output in pairs.items():
        _check_declared_alike(name, module.declared_inputs[name], output, module.declared_outputs[output])
    if not pairs:
        return module
    if module.original is not None and module.declared_outputs.keys().isdisjoint(pairs):
        return without_unread_weights(edited_file(module, "add_states", pairs, firsts), module)
    graph = module.graph
    outputs = {name: value for name, value in graph.outputs.items() if name not in pairs.values()}
    for name, output in pairs.items():
        outputs[name] = specializing.as_next_state(graph.outputs[output], graph.inputs[name].type, name, output)
    kept = replace(module, graph=Graph(graph.inputs, outputs), states=module.states | firsts)
    return kept.as_read(module.tensors)


def _faults_of_outputs(module: Module, pairs: Mapping[str, Any]) -> Iterator[Problem]:
    outputs, chosen = list(module.declared_outputs), list(pairs.values())
    for name, output in pairs.items():
        if output not in outputs:
            yield Problem(cause=f"the model has no output {output!r}", remedy=f"use its own names: {quoted(outputs)}")
        elif chosen.count(output) > 1:
            yield Problem(cause=f"the output {output!r} is given to two states", remedy="give each state its own")
        elif name in outputs and name not in chosen:
            yield Problem(cause=f"the state {name!r} has the name of another output", remedy="rename one of them")
    if all(output in chosen for output in outputs):
        remedy = "keep one, or first add a middle tensor to them with model.with_outputs"
        yield Problem(cause="every output would become a state, so a run would give nothing", remedy=remedy)


def _first_value(module: Module, name: str) -> Array:
    """Zero, which a quantised tensor stores as its zero point."""
    declared = _input(module, name)
    if declared.is_optional:
        raise error(f"input {name!r} is optional, and a state always has a value", "export it as a plain tensor")
    if declared.shape is None or not dims.is_static(declared.shape):
        found = "even its rank is open" if declared.shape is None else f"it is {list(declared.shape)}"
        raise error(
            f"the state {name!r} needs a fixed shape, but {found}",
            f"first call model.specialize(shapes={{{name!r}: ...}}), or pass --shape {name}=SIZES",
        )
    first = np.zeros(dims.Sizes({}).shape(declared.shape), declared.dtype)
    if (quantization := declared.quantization) is not None:
        channels_last = first if quantization.axis is None else np.moveaxis(first, quantization.axis, -1)
        channels_last[...] = quantization.zero_point
    return first


def _check_declared_alike(name: str, state: Declared, output: str, result: Declared) -> None:
    """For an open graph, this is all that can be told before a run."""
    assert state.dtype is not None and state.shape is not None
    if result.is_sequence:
        raise error(f"the output {output!r} is a sequence, and a state is one tensor", "pair it with a tensor")
    if result.dtype is not None and result.shape is not None:
        specializing.check_next_state(
            TensorType(result.dtype, result.shape), TensorType(state.dtype, state.shape), name, output
        )
    if result.quantization not in (None, state.quantization) and state.quantization is not None:
        raise error(
            f"the state {name!r} and its output {output!r} are quantised differently, so feeding one to the other "
            "would change its meaning",
            "convert the model with one scale and zero point for both",
        )
