"""Einstein summation, as a chain of batched matrix products."""

from __future__ import annotations

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from dunnock.formats.onnx.converters.registry import converts
from dunnock.formats.onnx.node import Node
from dunnock.ir import dims
from dunnock.ir.rules import invalid
from dunnock.ir.values import Value
from dunnock.ops.composites.shape_assertions import expect_shape
from dunnock.ops.functions.gathering import take_points
from dunnock.ops.primitives.matmul import MatMul
from dunnock.ops.primitives.movement import along, broadcast_to, reshape, transpose
from dunnock.ops.primitives.reduction import reduce
from dunnock.ops.primitives.sources import Iota

_TERM = re.compile(r"([a-zA-Z]*)(\.\.\.)?([a-zA-Z]*)")


@dataclass(frozen=True)
class _Labelled:
    value: Value
    labels: list[str]

    def extents(self, labels: Sequence[str]) -> list[dims.Dim]:
        return [self.value.shape[self.labels.index(label)] for label in labels]

    def arranged(self, labels: Sequence[str]) -> Value:
        return transpose(self.value, [self.labels.index(label) for label in labels])

    def summed_down_to(self, wanted: Collection[str]) -> _Labelled:
        kept = [label for label in self.labels if label in wanted]
        total = reduce("add", self.value, [axis for axis, label in enumerate(self.labels) if label not in wanted])
        return _Labelled(reshape(total, self.extents(kept)), kept)


def _labels(term: str, rank: int | None, ellipsis_rank: int = 0) -> list[str]:
    """Axes under an ellipsis are labelled by their distance from its end, so that they broadcast."""
    match = _TERM.fullmatch(term)
    if match is None:
        raise invalid(f"{term!r} is not a term of an equation")
    head, ellipsis, tail = match.groups()
    hidden = 0 if not ellipsis else ellipsis_rank if rank is None else rank - len(head + tail)
    labels = [*head, *map(str, range(hidden, 0, -1)), *tail]
    if rank not in (None, len(labels)):
        raise invalid(f"the term {term!r} does not describe a tensor of rank {rank}")
    return labels


def _diagonal(value: Value, labels: list[str]) -> _Labelled:
    """With each label once."""
    distinct = list(dict.fromkeys(labels))
    if distinct == labels:
        return _Labelled(value, labels)
    shape = _Labelled(value, labels).extents(labels)
    positions = [along(Iota(n)(), distinct.index(label), len(distinct)) for n, label in zip(shape, labels)]
    return _Labelled(take_points(expect_shape(value, shape, "input with a repeated label"), positions), distinct)


def _contract(a: _Labelled, b: _Labelled, wanted: set[str]) -> _Labelled:
    a, b = a.summed_down_to({*wanted, *b.labels}), b.summed_down_to({*wanted, *a.labels})
    batch = [label for label in a.labels if label in b.labels and label in wanted]
    summed = [label for label in a.labels if label not in wanted]
    rows = [label for label in a.labels if label not in b.labels]
    columns = [label for label in b.labels if label not in a.labels]
    depth = list(map(dims.broadcast, a.extents(summed), b.extents(summed)))
    left = broadcast_to(a.arranged(batch + rows + summed), [*a.extents(batch + rows), *depth])
    right = broadcast_to(b.arranged(batch + summed + columns), [*b.extents(batch), *depth, *b.extents(columns)])
    product = MatMul()(
        reshape(left, [*a.extents(batch), dims.product(a.extents(rows)), dims.product(depth)]),
        reshape(right, [*b.extents(batch), dims.product(depth), dims.product(b.extents(columns))]),
    )
    shape = [*product.shape[:-2], *a.extents(rows), *b.extents(columns)]
    return _Labelled(reshape(product, shape), batch + rows + columns)


@converts("Einsum")
def _einsum(node: Node) -> Value:
    equation, values = node.text("equation").replace(" ", ""), node.all_inputs()
    sources, arrow, target = equation.partition("->")
    terms = sources.split(",")
    if len(terms) != len(values):
        raise invalid(f"its equation {equation!r} has {len(terms)} terms for {len(values)} inputs")
    operands = [_diagonal(value, _labels(term, value.rank)) for term, value in zip(terms, values)]
    present = {label for operand in operands for label in operand.labels}
    if not arrow:
        target = "..." + "".join(sorted(label for label in present if sources.count(label) == 1))
    wanted = _labels(target, None, sum(map(str.isdigit, present)))
    if not present.issuperset(wanted) or len(set(wanted)) < len(wanted):
        raise invalid(f"the result of its equation {equation!r} has a label twice, or one that no input has")
    result = operands.pop(0)
    while operands:
        result = _contract(result, operands.pop(0), set(wanted).union(*(later.labels for later in operands)))
    return result.summed_down_to(wanted).arranged(wanted)
