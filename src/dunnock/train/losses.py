"""The built-in losses. Inside a step, labels have the shape of the prediction, or are class numbers."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from dunnock.ir.errors import error, quoted
from dunnock.ir.types import INT32
from dunnock.ir.values import Pointwise, Value, apply, cast, extents, where
from dunnock.ops.composites.normalization import Softmax
from dunnock.ops.primitives.backward import OptimizationBarrier
from dunnock.ops.primitives.movement import Reshape, Transpose, along, reshape
from dunnock.ops.primitives.reduction import mean, reduce, reduce_all
from dunnock.ops.primitives.sources import Iota
from dunnock.train.autodiff import CustomVjp
from dunnock.train.logits import logits_of
from dunnock.train.uses import is_float, is_product

NAMES = ("cross_entropy", "binary_cross_entropy", "mse")
IGNORED = -100
"""The class number that counts for nothing, as in PyTorch."""


def class_axis(output: Value) -> int:
    """The one axis that can be it, or else where the channels of the last layer, or its softmax, end up."""
    wide = [axis for axis in range(1, output.rank) if output.shape[axis] != 1]
    if len(wide) == 1:
        return wide[0]
    order, node = list(range(output.rank)), output
    while node.inputs and node.rank == output.rank and not (is_product(node) or isinstance(node.op, Reshape)):
        if isinstance(node.op, Softmax):
            return order.index(node.op.axis)
        if isinstance(node.op, Transpose):
            order = [node.op.order[axis] for axis in order]
        node = max(node.inputs, key=lambda source: source.depth) if isinstance(node.op, Pointwise) else node.inputs[0]
    return order.index(output.rank - 1)


@dataclass(frozen=True)
class Loss:
    """`scores` gives what the loss reads: the output, or where that holds probabilities, their logits."""

    name: str
    axis: int

    @staticmethod
    def of(name: str, output: Value) -> Loss:
        if name not in NAMES:
            raise error(f"there is no loss called {name!r}", f"choose one of {quoted(NAMES)}, or give a function")
        if not is_float(output):
            raise error(f"the output is {output.type}, through which no gradient passes", "give the model a new head")
        if name != "cross_entropy":
            return Loss(name, -1)
        if output.rank < 2 or output.shape[axis := class_axis(output)] == 1:
            remedy = "for one score a sample, use 'binary_cross_entropy' or 'mse'"
            raise error(f"cross-entropy needs a score for each class, but the output is {output.type}", remedy)
        return Loss(name, axis)

    def scores(self, output: Value) -> Value:
        return output if self.name == "mse" else logits_of(output, is_binary=self.name == "binary_cross_entropy")

    def __call__(self, scores: Value, label: Value) -> tuple[Value, dict[Value, CustomVjp]]:
        """The mean over the batch. The custom VJPs keep gradients exact where a probability rounds to 0 or 1."""
        custom_vjps = {}
        if self.name == "mse":
            each = (scores - label) * (scores - label)
        elif self.name == "binary_cross_entropy":
            each = apply("maximum", scores, 0) - scores * label + apply("log", apply("exp", -apply("abs", scores)) + 1)
            custom_vjps[each] = CustomVjp((scores,), lambda g, _: g * (apply("sigmoid", scores) - label))
        elif label.dtype.kind == "i":
            return self._of_class_numbers(scores, label)
        else:
            axes, shifted = [self.axis], scores - reduce("maximum", scores, [self.axis])
            surprise = apply("log", reduce("add", apply("exp", shifted), axes)) - shifted
            each = reduce("add", where(label > 0, label * surprise, 0), axes)
            slope = Softmax(self.axis)(scores) * reduce("add", label, axes) - label
            custom_vjps[each] = CustomVjp((scores,), lambda g, _: g * slope)
        return reshape(mean(each, range(each.rank)), ()), custom_vjps

    def _of_class_numbers(self, scores: Value, number: Value) -> tuple[Value, dict[Value, CustomVjp]]:
        """The mean over those that are not `IGNORED`."""
        axes, counts = [self.axis], apply("not", apply("equal", number, IGNORED))

        def is_chosen(tag: str) -> Value:
            """Apart for each reader, so that it is fused into each, and never stored."""
            return apply("equal", self._classes(scores), OptimizationBarrier(tag)(number))

        largest = reduce("maximum", scores, axes)
        chosen = reduce("add", where(is_chosen("forward"), scores, 0), axes)
        surprise = apply("log", reduce("add", apply("exp", scores - largest), axes)) - (chosen - largest)
        is_known = apply("and", number > -1, number < cast(extents((scores.shape[self.axis],), ()), number.dtype))
        each = where(counts, where(is_known, surprise, np.nan), 0)  # Nothing else checks an exported trainer's labels.
        slope = where(counts, Softmax(self.axis)(scores) - cast(is_chosen("backward"), scores.dtype), 0)
        count = apply("maximum", reduce_all("add", cast(counts, scores.dtype)), 1)
        return reduce_all("add", each) / count, {each: CustomVjp((scores,), lambda g, _: g * slope)}

    def _classes(self, scores: Value) -> Value:
        return along(cast(Iota(scores.shape[self.axis])(), INT32), self.axis, scores.rank)

    def decisions(self, scores: Value) -> Value | None:
        """What accuracy compares with the labels: the first of the highest classes, or yes or no."""
        if self.name != "cross_entropy":
            return None if self.name == "mse" else scores > 0
        is_highest = apply("equal", scores, reduce("maximum", scores, [self.axis]))
        return reduce("minimum", where(is_highest, self._classes(scores), np.iinfo(INT32).max), [self.axis])
