"""The labels of the built-in losses: what a user may give, and how a step takes them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from dunnock.ir.dims import Shape, Sizes
from dunnock.ir.errors import error
from dunnock.ir.graph import Graph
from dunnock.ir.rules import with_extent
from dunnock.ir.types import FLOAT32, INT32, Array, TensorType, kind_of
from dunnock.ir.values import Value
from dunnock.ops.primitives.sources import Input
from dunnock.train.autodiff import CustomVjp
from dunnock.train.losses import IGNORED, Loss
from dunnock.train.step import Data, Objective
from dunnock.train.variables import Variable

_TARGETS, _NUMBERS = "(labels)", "(class numbers)"


@dataclass(frozen=True)
class BuiltIn:
    """A built-in loss over scores of `shape`."""

    loss: Loss
    shape: Shape

    @property
    def name(self) -> str:
        return self.loss.name

    @property
    def types(self) -> dict[str, TensorType]:
        """Of labels with dimensions of their own, which these never have."""
        return {}

    def objective(self, graph: Graph, inputs: Sequence[str], variables: Sequence[Variable]) -> Objective:
        """`graph` gives the "scores". Cross-entropy takes class numbers, until it is given anything else."""
        bare = Objective(graph, tuple(inputs), tuple(variables), self._value, report=self._report)
        if self.name != "cross_entropy":
            return self._taking(bare, _TARGETS)
        return replace(self._taking(bare, _NUMBERS), variant=lambda first: self._taking(first, _TARGETS))

    def _taking(self, objective: Objective, key: str) -> Objective:
        type = TensorType(INT32, with_extent(self.shape, self.loss.axis, 1)) if key == _NUMBERS else None
        label = Input(key, type or TensorType(FLOAT32, self.shape))()
        old = objective.graph.inputs
        data = {name: old[name] for name in objective.data if name != _NUMBERS} | {key: label}
        others = {name: value for name, value in old.items() if name != _NUMBERS}

        def count(given: Data) -> int:
            if key == _NUMBERS:
                return int(np.count_nonzero(given[key] != IGNORED))
            return given[key].size // (max(given[key].shape[self.loss.axis], 1) if self.name == "cross_entropy" else 1)

        return replace(
            objective,
            graph=Graph(data | others, {"scores": objective.graph.outputs["scores"], "labels": label}),
            data=tuple(data),
            count=count,
            variant=None,
        )

    def _value(self, outputs: Mapping[str, Value]) -> tuple[Value, Mapping[Value, CustomVjp]]:
        return self.loss(outputs["scores"], outputs["labels"])

    def _report(self, outputs: Mapping[str, Value]) -> dict[str, Value]:
        return {} if (decisions := self.loss.decisions(outputs["scores"])) is None else {"decisions": decisions}

    def count_right(self, reported: Data, data: Data) -> int | None:
        """For a loss that has an accuracy."""
        if "decisions" not in reported:
            return None
        if _NUMBERS in data:
            wanted = data[_NUMBERS]
        else:
            is_binary = self.name != "cross_entropy"
            wanted = data[_TARGETS] > 0.5 if is_binary else data[_TARGETS].argmax(self.loss.axis, keepdims=True)
        return int(np.count_nonzero(reported["decisions"] == wanted))

    def checked(self, labels: Any, sizes: Sizes, samples: Sequence[int]) -> dict[str, Array]:
        """`samples` numbers them, for errors."""
        shape, axis = sizes.shape(self.shape), self.loss.axis
        given = as_numbers(labels, "the labels", "give class numbers, or an array of targets")
        if _without_ones(given.shape) == _without_ones(shape) and given.shape[:1] == shape[:1]:
            return self._checked_targets(given.reshape(shape).astype(FLOAT32, order="C"), samples)
        numbered = ""
        if self.name == "cross_entropy":
            sparse = (*shape[:axis], 1, *shape[axis + 1 :])
            if _without_ones(given.shape) == _without_ones(sparse):
                return {_NUMBERS: _checked_numbers(given.reshape(sparse), shape[axis], samples)}
            numbered = f", or {list(with_extent(shape, axis))} for class numbers"
        raise error(
            f"the labels have the shape {list(given.shape)}", f"give them the output's, {list(shape)}{numbered}"
        )

    def _checked_targets(self, targets: Array, samples: Sequence[int]) -> dict[str, Array]:
        is_valid = np.isfinite(targets) if self.name == "mse" else (targets >= 0) & (targets <= 1)
        if not is_valid.all():
            wanted = "finite" if self.name == "mse" else "from 0 to 1"
            raise error(
                _first_wrong(targets, is_valid, samples) + f" is out of range for {self.name}",
                f"make every label {wanted}",
            )
        axis = self.loss.axis
        if (
            self.name == "cross_entropy"
            and (np.count_nonzero(targets, axis) == 1).all()
            and (targets.max(axis) == 1).all()
        ):
            return {_NUMBERS: targets.argmax(axis, keepdims=True).astype(INT32)}  # One-hot ones need no second step.
        return {_TARGETS: targets}


def as_numbers(labels: Any, subject: str, remedy: str) -> Array:
    try:
        given = np.asarray(labels)
    except ValueError:
        given = np.asarray(None)
    if kind_of(given.dtype) not in "biuf":
        raise error(f"{subject} must be numbers, all of one shape", remedy)
    return given


def _without_ones(shape: tuple[int, ...]) -> list[int]:
    return [extent for extent in shape if extent != 1]


def _first_wrong(labels: Array, is_valid: Array, samples: Sequence[int]) -> str:
    place = tuple(np.argwhere(~is_valid)[0])
    return f"the label {labels[place]} of sample {samples[place[0]]}"


def _checked_numbers(given: Array, classes: int, samples: Sequence[int]) -> Array:
    with np.errstate(invalid="ignore"):
        numbers = given.astype(INT32, order="C")
    is_valid = (numbers == given) & (((numbers >= 0) & (numbers < classes)) | (numbers == IGNORED))
    if not is_valid.all():
        cause = f"{_first_wrong(given, is_valid, samples)} is out of range for {classes} classes"
        remedy = f"number the classes from 0 to {classes - 1}, or give the model a new head; {IGNORED} is ignored"
        raise error(cause, remedy)
    return numbers
