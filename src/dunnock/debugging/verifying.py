"""Runs a model two ways, and finds the first node at which they part."""

from __future__ import annotations

import math
import numbers
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from dunnock.api.model import Model, check_has_weights, module_of
from dunnock.debugging.debug_taps import as_real, run_with_taps
from dunnock.debugging.pairing import named_tensors, pair_by_layer, pair_by_name
from dunnock.debugging.ties import following_ties, has_roundings
from dunnock.ir.errors import error, quoted
from dunnock.ir.graph import Graph, ancestry
from dunnock.ir.types import Array
from dunnock.ir.values import Cast, Value
from dunnock.ops.composites.block_matmul import BlockMatMul
from dunnock.ops.composites.dropout import Dropout
from dunnock.ops.composites.quantization import Dequantize, Quantize
from dunnock.ops.control import all_nodes
from dunnock.ops.primitives.movement import Movement
from dunnock.ops.primitives.pooling import Pool
from dunnock.quantization.differences import Difference
from dunnock.quantization.provenance import tags_of

Baseline: TypeAlias = Sequence[str] | Model | Mapping[str, Array]
_TOLERANCE, _NARROW_TOLERANCE = 1e-3, 0.1
# `quantize` holds all its samples together to 0.1, so one of them may be further off.
_QUANTIZED_TOLERANCE = 0.15
_FLOOR = 0.01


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
    """`node` is the one at fault for a result that is further off than `tolerance`, or None."""

    layers: tuple[LayerError, ...]
    tolerance: float
    node: str | None

    @property
    def ok(self) -> bool:
        return self.node is None

    def __bool__(self) -> bool:
        return self.ok


class _Gap(NamedTuple):
    error: float
    largest: float
    """The largest difference in one element, which no move can widen."""


def distance(found: Array, expected: Array, tags: Array | None = None, *, as_share: bool = False) -> _Gap:
    """In the L2 norm of the worst part, over that of `expected` or of a hundredth in every element."""
    difference = Difference()
    difference.add(found, expected, tags)
    return _Gap(difference.share() if as_share else difference.error(_FLOOR), difference.largest)


def _is_quantized(model: Model) -> bool:
    if (source := module_of(model)).is_whole:
        return any(isinstance(node.op, Quantize | Dequantize) for node in all_nodes(source.graph))
    return any("QuantizeLinear" in name or name == "DequantizeLinear" for name in source.operator_counts)


def _may_round_activations(model: Model) -> bool:
    """The CPU does so for block-wise weights where the file allows it, and the reference does not."""
    ops = (node.op for node in all_nodes(module_of(model).known_graph))
    return any(isinstance(op, BlockMatMul) and op.may_quantize for op in ops)


def _may_be_unquantized(model: Model, against: Baseline) -> bool:
    """Whether one side may have the error of quantising, and the other not."""
    if isinstance(against, Mapping):
        return _is_quantized(model) and any(np.asarray(array).dtype.kind == "f" for array in against.values())
    return isinstance(against, Model) and _is_quantized(against) != _is_quantized(model)


def _output_tags(model: Model, inputs: Mapping[str, Any]) -> Mapping[str, Array]:
    source = module_of(model)
    if not source.is_whole or not (tags := tags_of(source.outputs)):
        return {}
    graph = Graph(source.graph.inputs, tags | {name: source.graph.inputs[name] for name in source.states})
    return Model(replace(source, graph=graph, output_keys={})).compile(backends=["reference"]).run(inputs)


class _Comparison:
    def __init__(self, model: Model, inputs: Mapping[str, Any], options: dict[str, Any], against: Baseline) -> None:
        self._model, self._inputs, self._options, self._against = model, inputs, options, against
        self.tensors = named_tensors(model)
        self.is_mixed = _may_be_unquantized(model, against)
        self.follows_ties = False

    def gaps(self, model: Model) -> dict[str, _Gap]:
        """For `model`, which is the tested one or a part of it."""
        found, gaps = dict[str, Array](), dict[str, _Gap]()
        run_with_taps(model, self._inputs, self._options, self.tensors, found.__setitem__)
        tags = _output_tags(model, self._inputs)

        def compare(name: str, *forms: Array) -> None:
            if name in found and forms:
                as_share = self.is_mixed and found[name].dtype.kind in "biu"
                gaps[name] = min(distance(found[name], form, tags.get(name), as_share=as_share) for form in forms)

        if isinstance(self._against, Mapping):
            for name, array in self._against.items():
                quantization = self.tensors[name].type.quantization if name in self.tensors else None
                compare(name, as_real(np.asarray(array), quantization))
        elif isinstance(self._against, Model):
            self._compare_with_model(self._against, found, compare)
        else:
            options = {"backends": self._against, "threads": self._options["threads"]}
            tensors = {name: self.tensors[name] for name in found if name in self.tensors}
            self._run_baseline(model, self._inputs, options, tensors, compare)
        return gaps

    def _run_baseline(
        self,
        model: Model,
        inputs: Mapping[str, Any],
        options: Mapping[str, Any],
        tensors: Mapping[str, Value],
        see: Callable[[str, Array], None],
    ) -> None:
        if self.follows_ties:
            model, tensors = following_ties(model, inputs, self._options, tensors)
        run_with_taps(model, inputs, options, tensors, see)

    def _compare_with_model(self, other: Model, found: dict[str, Array], compare: Callable[..., None]) -> None:
        """Outputs are paired by their names, or else in order."""
        paired = (pair_by_layer if self.is_mixed else pair_by_name)(self._model, other)
        outputs = {theirs.name: ours.name for theirs, ours in zip(other.outputs, self._model.outputs)}
        if set(outputs) == set(outputs.values()):
            outputs = {name: name for name in outputs}
        for their_name, name in list(outputs.items()):
            outputs |= {their_name + item.removeprefix(name): item for item in found if item.startswith(f"{name}[")}

        def see(key: str, expected: Array) -> None:
            if key in outputs:
                compare(outputs[key], expected)
            elif (name := key[1:]) in found:
                compare(name, *(form for form in _layouts(expected) if form.shape == found[name].shape))

        pairs = {f"={name}": match for name, match in paired.items() if name in found}
        self._run_baseline(other, _converted(self._inputs, self._model, other), {"backends": ["reference"]}, pairs, see)

    def gap_when_cut_at(self, name: str) -> _Gap | None:
        """Ending the model at one tensor keeps every fusion before it."""
        if isinstance(self._against, Mapping) or name not in self.tensors:
            return None
        return self.gaps(self._model.with_outputs([name])).get(name)

    def made_from(self, name: str, known: Iterable[str]) -> tuple[list[Value], list[str]]:
        """The nodes that make `name` from the nearest of `known` before it, and those that they read."""
        if name not in self.tensors:
            return [], []
        root = self.tensors[name]
        earlier = {self.tensors[n]: n for n in known if self.tensors.get(n, root) is not root}
        between = ancestry([root], stop=earlier)
        return between, list(dict.fromkeys(earlier[x] for node in between for x in node.inputs if x in earlier))

    def inner_tensors(self, name: str, compared: Iterable[str]) -> list[str]:
        """Those between `name` and the compared ones before it, and then `name`."""
        between = set(self.made_from(name, compared)[0][:-1])
        return [*(n for n, value in self.tensors.items() if value in between), name]

    def origin_of(self, name: str) -> tuple[str, str]:
        origin = self.tensors[name].origin if name in self.tensors else None
        return (origin.name, origin.operator) if origin else (name, "output")


def _tensor_at_fault(comparison: _Comparison, gaps: Mapping[str, _Gap], failed: list[str], tolerance: float) -> str:
    name, limit = failed[0], tolerance
    if comparison.is_mixed:
        # Rounding noise rises and falls from layer to layer, so the first to add much is blamed.
        behind = set(comparison.made_from(name, ())[0])
        suspects = [n for n in gaps if gaps[n].error > tolerance and (n == name or comparison.tensors.get(n) in behind)]
        inherited = {n: max((gaps[x].error for x in comparison.made_from(n, gaps)[1]), default=0) for n in suspects}
        added = {n: max(min(gaps[n].error, 1) - inherited[n], 0) for n in suspects}
        name = next(n for n in suspects if added[n] >= max(added.values()) / 2)
        limit = max(tolerance, inherited[name] + added[name] / 2)
    for each in comparison.inner_tensors(name, gaps)[:-1]:
        if (gap := comparison.gap_when_cut_at(each)) is not None and gap.error > limit:
            return _before_moves(comparison, each, gap, gaps)
    return _before_moves(comparison, name, gaps[name], gaps)


def _before_moves(comparison: _Comparison, name: str, gap: _Gap, gaps: Mapping[str, _Gap]) -> str:
    """A slice or a join can bring a difference to light. It is at fault only if its inputs had none so large."""
    while True:
        between, sources = comparison.made_from(name, comparison.tensors)
        if not sources or not all(map(_does_no_arithmetic, between)):
            return name
        saved = {source: gaps[source] for source in sources if source in gaps}
        measured = saved | {n: cut for n in sources if (cut := comparison.gap_when_cut_at(n)) is not None}
        is_rounded = comparison.is_mixed and any(isinstance(node.op, Quantize) for node in between)
        can_tell = len(measured) == len(sources) and not is_rounded
        # Twice, because a cut model may fuse otherwise.
        if can_tell and gap.largest > 2 * max(each.largest for each in measured.values()):
            return name
        name = max(reversed(sources), key=lambda n: measured.get(n, gap).error)


def _does_no_arithmetic(node: Value) -> bool:
    is_selection = isinstance(node.op, Pool) and node.op.function == "maximum"
    return is_selection or not node.inputs or isinstance(node.op, Movement | Quantize | Dequantize | Cast | Dropout)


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
    0.001, to 0.1 in a narrower precision, and to 0.15 between a quantised model and a float one or saved floats.
    Between a quantised and a float model, only the outputs must agree.
    """
    if not isinstance(model, Model):
        raise error(f"a {type(model).__name__} cannot be verified", "give the Model that dunnock.load returns")
    for each in (model, against):
        if isinstance(each, Model):
            check_has_weights(each)
    if tolerance is None and (_may_be_unquantized(model, against) or _may_round_activations(model)):
        tolerance = _QUANTIZED_TOLERANCE
    elif tolerance is None:
        tolerance = _TOLERANCE if precision == "float32" else _NARROW_TOLERANCE
    elif not isinstance(tolerance, numbers.Real) or not 0 <= tolerance < math.inf:
        raise error(f"tolerance must be finite and not negative, but is {tolerance!r}", "give a number such as 0.001")
    comparison = _Comparison(model, inputs, {"backends": backends, "threads": threads, "precision": precision}, against)
    gaps = comparison.gaps(model)
    if isinstance(against, Mapping):
        if unseen := [name for name in against if name not in gaps]:
            gaps = comparison.gaps(model.with_outputs(unseen)) | gaps
    elif not comparison.is_mixed and has_roundings(model) and any(gap.error > tolerance for gap in gaps.values()):
        comparison.follows_ties = True
        gaps = comparison.gaps(model)
    if not gaps:
        raise error(
            "there is nothing to compare",
            f"give tensors by the model's names, such as {quoted(module_of(model).declared_outputs)}",
        )
    gaps = {name: gaps[name] for name in [*comparison.tensors, *gaps] if name in gaps}
    failed = [name for name, gap in gaps.items() if gap.error > tolerance]
    if comparison.is_mixed and isinstance(against, Model):
        # Quantising bounds the outputs' error. A sound 8-bit ResNet-18 is 19% off inside, and 1.5% at its end.
        failed = [
            name for name in failed if name in module_of(model).declared_outputs or name not in comparison.tensors
        ]
    node = comparison.origin_of(_tensor_at_fault(comparison, gaps, failed, tolerance))[0] if failed else None
    return Verification(layers=tuple(_layer(comparison, name, gaps) for name in gaps), tolerance=tolerance, node=node)


def _layer(comparison: _Comparison, name: str, gaps: Mapping[str, _Gap]) -> LayerError:
    last, operator = comparison.origin_of(name)
    nodes = tuple(dict.fromkeys(comparison.origin_of(each)[0] for each in comparison.inner_tensors(name, gaps)))
    return LayerError(tensor=name, node=last, operator=operator, nodes=nodes, error=gaps[name].error)
