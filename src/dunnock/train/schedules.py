"""Learning rates that change. A schedule is any function from the number of steps taken so far to a rate."""

from __future__ import annotations

import math
import typing
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeAlias

from dunnock.ir.errors import error
from dunnock.ir.values import Value, apply, constant
from dunnock.train.checks import check_count, check_number

Schedule: TypeAlias = Callable[[int], float]


@dataclass(frozen=True)
class _Decay:
    initial: float
    steps: int

    def __post_init__(self) -> None:
        check_count("steps", self.steps)
        for name, number in vars(self).items():
            check_number(name, number)


@dataclass(frozen=True)
class StepDecay(_Decay):
    """Multiplies the rate by `factor` after every `steps` steps."""

    factor: float = 0.1

    def __call__(self, step: int) -> float:
        return self.initial * self.factor ** (step // self.steps)

    def _formula(self, step: Value) -> Value:
        return apply("power", self.factor, apply("floor", step / self.steps)) * self.initial


@dataclass(frozen=True)
class ExponentialDecay(_Decay):
    """Falls smoothly, by `factor` over every `steps` steps."""

    factor: float = 0.1

    def __call__(self, step: int) -> float:
        return self.initial * math.pow(self.factor, step / self.steps)

    def _formula(self, step: Value) -> Value:
        return apply("power", self.factor, step / self.steps) * self.initial


@dataclass(frozen=True)
class LinearDecay(_Decay):
    """Reaches `final` after `steps` steps, and stays there."""

    final: float = 0.0

    def __call__(self, step: int) -> float:
        return self.initial + (self.final - self.initial) * min(step / self.steps, 1)

    def _formula(self, step: Value) -> Value:
        return apply("minimum", step / self.steps, 1) * (self.final - self.initial) + self.initial


@dataclass(frozen=True)
class CosineDecay(_Decay):
    """Reaches `final` after `steps` steps, along half a cosine, and stays there."""

    final: float = 0.0

    def __call__(self, step: int) -> float:
        return self.final + (self.initial - self.final) * (1 + math.cos(math.pi * min(step / self.steps, 1))) / 2

    def _formula(self, step: Value) -> Value:
        angle = apply("minimum", step / self.steps, 1) * math.pi
        return (apply("cos", angle) + 1) * ((self.initial - self.final) / 2) + self.final


def formula_of(rate: float | Schedule, step: Value) -> Value:
    """The same rate within a graph, from a float64."""
    if not callable(rate):
        return constant(rate, step.dtype)
    kind = type(rate)
    if "_formula" not in vars(kind):  # A subclass may have changed the rate.
        remedy = "give a number or a built-in schedule; the C program can change the rate with set_learning_rate"
        raise error("the learning rate is a Python function, which a C program cannot call", remedy)
    return typing.cast(Value, rate._formula(step))  # type: ignore[attr-defined]
