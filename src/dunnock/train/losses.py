"""The losses, and the labels that each takes. Inside a step, a label always has the shape of the prediction."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from dunnock.ir.errors import error, quoted
from dunnock.ir.rules import with_extent
from dunnock.ir.types import Array, kind_of
from dunnock.ir.values import Pointwise, Value, apply, where
from dunnock.ops.composites.normalization import Softmax
from dunnock.ops.primitives.convolution import Conv
from dunnock.ops.primitives.matmul import MatMul
from dunnock.ops.primitives.movement import Reshape, Transpose, reshape
from dunnock.ops.primitives.reduction import mean, reduce
from dunnock.train.autodiff import CustomVjp
from dunnock.train.logits import logits_of
from dunnock.train.uses import is_float

NAMES = ("cross_entropy", "binary_cross_entropy", "mse")


def class_axis(output: Value) -> int:
    """The one axis that can be it, or else where the channels of the last layer, or its softmax, end up."""
    wide = [axis for axis in range(1, output.rank) if output.shape[axis] != 1]
    if len(wide) == 1:
        return wide[0]
    order, node = list(range(output.rank)), output
    while node.inputs and node.rank == output.rank and not isinstance(node.op, Conv | MatMul | Reshape):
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
            raise error(f"there is no loss called {name!r}", f"choose one of {quoted(NAMES)}")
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
        else:
            axes, shifted = [self.axis], scores - reduce("maximum", scores, [self.axis])
            surprise = apply("log", reduce("add", apply("exp", shifted), axes)) - shifted
            each = reduce("add", where(label > 0, label * surprise, 0), axes)
            slope = Softmax(self.axis)(scores) * reduce("add", label, axes) - label
            custom_vjps[each] = CustomVjp((scores,), lambda g, _: g * slope)
        return reshape(mean(each, range(each.rank)), ()), custom_vjps

    def dense_labels(self, labels: Any, shape: tuple[int, ...], samples: Sequence[int]) -> Array:
        """The user's labels, as float32 of the prediction's `shape`. `samples` numbers them, for errors."""
        try:
            given = np.asarray(labels)
        except ValueError:
            given = np.asarray(None)
        if kind_of(given.dtype) not in "biuf":
            raise error("the labels must be numbers, all of one shape", "give class numbers, or an array of targets")
        if _without_ones(given.shape) == _without_ones(shape) and given.shape[:1] == shape[:1]:
            return self._checked_targets(given.reshape(shape).astype(np.float32, order="C"), samples)
        if self.name == "cross_entropy":
            sparse = tuple(map(int, with_extent(shape, self.axis, 1)))  # type: ignore[arg-type]
            if _without_ones(given.shape) == _without_ones(sparse):
                return _one_hot(given.reshape(sparse), self.axis, shape[self.axis], samples)
        numbered = (
            f", or {list(with_extent(shape, self.axis))} for class numbers" if self.name == "cross_entropy" else ""
        )
        raise error(
            f"the labels have the shape {list(given.shape)}", f"give them the output's, {list(shape)}{numbered}"
        )

    def share_right(self, scores: Array, labels: Array) -> float | None:
        """The accuracy, for a loss that has one."""
        if self.name == "cross_entropy":
            return float(np.mean(scores.argmax(self.axis) == labels.argmax(self.axis)))
        return None if self.name == "mse" else float(np.mean((scores > 0) == (labels > 0.5)))

    def _checked_targets(self, targets: Array, samples: Sequence[int]) -> Array:
        is_valid = np.isfinite(targets) if self.name == "mse" else (targets >= 0) & (targets <= 1)
        if not is_valid.all():
            wanted = "finite" if self.name == "mse" else "from 0 to 1"
            raise error(
                _first_wrong(targets, is_valid, samples) + f" is out of range for {self.name}",
                f"make every label {wanted}",
            )
        return targets


def _without_ones(shape: tuple[int, ...]) -> list[int]:
    return [extent for extent in shape if extent != 1]


def _first_wrong(labels: Array, is_valid: Array, samples: Sequence[int]) -> str:
    place = tuple(np.argwhere(~is_valid)[0])
    return f"the label {labels[place]} of sample {samples[place[0]]}"


def _one_hot(numbers: Array, axis: int, classes: int, samples: Sequence[int]) -> Array:
    hot = numbers == np.arange(classes).reshape(-1, *[1] * (numbers.ndim - 1 - axis))
    if not (is_valid := hot.any(axis, keepdims=True)).all():
        cause = f"{_first_wrong(numbers, is_valid, samples)} is out of range for {classes} classes"
        raise error(cause, f"number the classes from 0 to {classes - 1}, or give the model a new head")
    return np.asarray(hot, np.float32)
