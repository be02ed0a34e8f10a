"""Runs a model two ways, and finds the first node at which they part."""

from __future__ import annotations

import math
import numbers
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from dunnock.api.model import Model, check_has_weights, source_of
from dunnock.formats.imported import Imported
from dunnock.insight.sighting import as_real, run_and_see
from dunnock.ir.errors import error, quoted
from dunnock.ir.graph import Value, ancestry
from dunnock.ir.types import FLOAT64, Array
from dunnock.ops.quantization import Dequantize, Quantize
from dunnock.ops.sources import Input

Baseline: TypeAlias = Sequence[str] | Model | Mapping[str, Array]
_TOLERANCE, _NARROW_TOLERANCE = 1e-3, 0.1


@dataclass(frozen=True, kw_only=True)
class LayerError:
    """A tensor that both ways gave. `nodes` made it from the earlier ones, and `node` is their last."""

    tensor: str
    node: str
    operator: str
    nodes: tuple[str, ...]
    error: float


@dataclass(frozen=True, kw_only=True)
class Verification:
    """`node` is the first whose result is further off than `tolerance`, or None."""

    layers: tuple[LayerError, ...]
    tolerance: float
    node: str | None

    @property
    def ok(self) -> bool:
        return self.node is None

    def __bool__(self) -> bool:
        return self.ok


def distance(found: Array, expected: Array) -> float:
    """In the L2 norm, over that of `expected` or of a hundredth in every element. NaN agrees only with NaN."""
    if found.shape != expected.shape:
        return math.inf
    if expected.dtype.kind in "OTU" or found.dtype.kind in "OTU":
        return 0.0 if np.array_equal(found, expected) else math.inf
    with np.errstate(all="ignore"):
        wide = np.complex128 if "c" in (found.dtype.kind, expected.dtype.kind) else FLOAT64
        found, expected = found.astype(wide), expected.astype(wide)
        # What a mask sets to -inf or -3.4e38 in both would drown every error.
        counts = ((np.abs(expected) < 1e18) | (found != expected)) & ~(np.isnan(found) & np.isnan(expected))
        scale = max(float(np.linalg.norm(expected[counts])), 0.01 * math.sqrt(max(expected.size, 1)))
        result = float(np.linalg.norm(found[counts] - expected[counts])) / scale
    return math.inf if math.isnan(result) else result


def _tensors(model: Model) -> dict[str, Value]:
    """In order, and without those that follow from the weights alone."""
    if not isinstance(source := source_of(model), Imported):
        return {}
    varying: dict[Value, int] = {}
    for node in source.graph.nodes:
        if isinstance(node.op, Input) or any(x in varying for x in node.inputs):
            varying[node] = len(varying)
    named = source.tensors | source.outputs
    return dict(
        sorted(((n, value) for n, value in named.items() if value in varying), key=lambda item: varying[item[1]])
    )


def _is_quantized(model: Model) -> bool:
    source = source_of(model)
    return isinstance(source, Imported) and any(isinstance(n.op, Quantize | Dequantize) for n in source.graph.nodes)


class _Comparison:
    def __init__(self, model: Model, inputs: Mapping[str, Any], options: dict[str, Any], against: Baseline) -> None:
        self._model, self._inputs, self._options, self._against = model, inputs, options, against
        self.tensors = _tensors(model)

    def errors(self, model: Model) -> dict[str, float]:
        """For `model`, which is the tested one or a part of it."""
        found, errors = dict[str, Array](), dict[str, float]()
        run_and_see(model, self._inputs, self._options, self.tensors, found.__setitem__)

        def compare(name: str, expected: Array) -> None:
            if name in found:
                errors[name] = distance(found[name], expected)

        if isinstance(self._against, Mapping):
            for name, array in self._against.items():
                quantization = self.tensors[name].type.quantization if name in self.tensors else None
                compare(name, as_real(np.asarray(array), quantization))
        elif isinstance(self._against, Model):
            self._compare_with_model(self._against, found, errors)
        else:
            options = {"backends": self._against, "threads": self._options["threads"]}
            run_and_see(model, self._inputs, options, {n: self.tensors[n] for n in found if n in self.tensors}, compare)
        return errors

    def _compare_with_model(self, other: Model, found: dict[str, Array], errors: dict[str, float]) -> None:
        """Tensors are paired by their names, or else by their nodes'. Outputs are paired in order."""
        theirs = _tensors(other)
        by_node = {value.origin.name: value for value in theirs.values() if value.origin}
        pairs = {}
        for name, value in ((name, self.tensors[name]) for name in found if name in self.tensors):
            if (match := theirs.get(name) or (by_node.get(value.origin.name) if value.origin else None)) is not None:
                pairs[f"={name}"] = match
        outputs = {theirs.name: ours.name for theirs, ours in zip(other.outputs, self._model.outputs)}
        if set(outputs) == set(outputs.values()):
            outputs = {name: name for name in outputs}
        for their_name, name in list(outputs.items()):
            outputs |= {their_name + item.removeprefix(name): item for item in found if item.startswith(f"{name}[")}

        def compare(key: str, expected: Array) -> None:
            name = outputs.get(key, key[1:])
            if name in found and key in outputs:
                errors[name] = distance(found[name], expected)
            elif name in found and (forms := [x for x in _layouts(expected) if x.shape == found[name].shape]):
                errors[name] = min(distance(found[name], form) for form in forms)

        inputs = _converted(self._inputs, self._model, other)
        run_and_see(other, inputs, {"backends": ["reference"]}, pairs, compare)

    def inner_tensors(self, name: str, compared: Mapping[str, float]) -> list[str]:
        """Those between `name` and the compared ones before it, and then `name`."""
        if name not in self.tensors:
            return [name]
        root = self.tensors[name]
        between = set(ancestry([root], stop={self.tensors[n] for n in compared if n in self.tensors} - {root}))
        return [*(n for n, value in self.tensors.items() if value in between and value is not root), name]

    def origin_of(self, name: str) -> tuple[str, str]:
        origin = self.tensors[name].origin if name in self.tensors else None
        return (origin.name, origin.operator) if origin else (name, "output")


def _layouts(x: Array) -> list[Array]:
    """Within a model that `quantize` made, channels are last."""
    return [x, np.moveaxis(x, 1, -1), np.moveaxis(x, -1, 1)] if x.ndim > 2 else [x]


def _converted(inputs: Mapping[str, Any], model: Model, other: Model) -> Mapping[str, Any]:
    """The same real numbers, as the other model stores them."""
    if len(model.inputs) != len(other.inputs):
        raise error("the two models have different numbers of inputs", "compare forms of one model")
    named, converted = {info.name: info for info in model.inputs}, {}
    for ours, theirs in zip(model.inputs, other.inputs):
        ours = named.get(theirs.name, ours)
        converted[theirs.name] = x = inputs.get(ours.name)
        if x is not None and (ours.dtype, ours.quantization) != (theirs.dtype, theirs.quantization):
            x = as_real(x, ours.quantization)
            if theirs.quantization is not None:
                limits = np.iinfo(theirs.dtype)
                x = (np.rint(x / theirs.quantization.scale) + theirs.quantization.zero_point).clip(
                    limits.min, limits.max
                )
            converted[theirs.name] = x.astype(theirs.dtype)
    return converted


def verify(
    model: Model,
    inputs: Mapping[str, Any],
    *,
    against: Baseline = ("reference",),
    backends: Sequence[str] = ("cpu", "reference"),
    threads: int | None = None,
    precision: str = "float32",
    tolerance: float | None = None,
) -> Verification:
    """Run the model as `compile` would for these options, and compare each tensor that its plan leaves in memory.

    `against` is a list of back ends, another form of the model, or saved tensors by name. `tolerance` defaults to
    0.001, or to 0.1 between a quantised and a float model, and in a narrower precision.
    """
    if not isinstance(model, Model):
        raise error(f"a {type(model).__name__} cannot be verified", "give the Model that dunnock.load returns")
    for each in (model, against):
        if isinstance(each, Model):
            check_has_weights(each)
    if tolerance is None:
        is_mixed = isinstance(against, Model) and _is_quantized(against) != _is_quantized(model)
        tolerance = _NARROW_TOLERANCE if is_mixed or precision != "float32" else _TOLERANCE
    elif not isinstance(tolerance, numbers.Real) or not 0 <= tolerance < math.inf:
        raise error(f"tolerance must be finite and not negative, but is {tolerance!r}", "give a number such as 0.001")
    comparison = _Comparison(model, inputs, {"backends": backends, "threads": threads, "precision": precision}, against)
    errors = comparison.errors(model)
    if isinstance(against, Mapping) and (unseen := [name for name in against if name not in errors]):
        errors = comparison.errors(model.with_outputs(unseen)) | errors
    if not errors:
        raise error(
            "there is nothing to compare",
            f"give tensors by the model's names, such as {quoted(source_of(model).outputs)}",
        )
    layers, node = [], None
    for name in dict.fromkeys([*(name for name in comparison.tensors if name in errors), *errors]):
        inner = comparison.inner_tensors(name, errors)
        last, operator = comparison.origin_of(name)
        nodes = tuple(dict.fromkeys(comparison.origin_of(each)[0] for each in inner))
        layers.append(LayerError(tensor=name, node=last, operator=operator, nodes=nodes, error=errors[name]))
        if node is None and errors[name] > tolerance:
            # Ending the model at one tensor keeps every fusion before it. So the first to go wrong is the one at fault.
            can_end = () if isinstance(against, Mapping) else inner[:-1]
            wrong = (each for each in can_end if comparison.errors(model.with_outputs([each])).get(each, 0) > tolerance)
            node = comparison.origin_of(next(wrong, name))[0]
    return Verification(layers=tuple(layers), tolerance=tolerance, node=node)
