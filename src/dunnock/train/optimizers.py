"""The rules that turn a gradient into a new weight. They follow PyTorch's formulas."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass

from dunnock.ir.values import Value, apply, cast
from dunnock.train.checks import check_number
from dunnock.train.schedules import Schedule


@dataclass(frozen=True)
class Optimizer:
    learning_rate: float | Schedule
    _: KW_ONLY
    weight_decay: float = 0.0

    def __post_init__(self) -> None:
        check_number("weight_decay", self.weight_decay)
        self._rate(0)

    def _rate(self, step: int) -> float:
        rate = self.learning_rate(step) if callable(self.learning_rate) else self.learning_rate
        return check_number("learning_rate", rate)

    @property
    def _slots(self) -> tuple[str, ...]:
        """The names of what it keeps for each weight. Each starts at zero."""
        raise NotImplementedError

    def _update(self, weight: Value, gradient: Value, slots: Sequence[Value], rate: Value, step: Value) -> list[Value]:
        """The new weight, and then the new slots. `step` is a float64 that counts from 1."""
        raise NotImplementedError


@dataclass(frozen=True)
class SGD(Optimizer):
    """Gradient descent. `weight_decay` times the weight is added to the gradient."""

    learning_rate: float | Schedule = 0.01
    momentum: float = 0.0

    def __post_init__(self) -> None:
        super().__post_init__()
        check_number("momentum", self.momentum, below=1)

    @property
    def _slots(self) -> tuple[str, ...]:
        return ("velocity",) if self.momentum else ()

    def _update(self, weight: Value, gradient: Value, slots: Sequence[Value], rate: Value, step: Value) -> list[Value]:
        gradient = gradient + weight * self.weight_decay if self.weight_decay else gradient
        if not slots:
            return [weight - gradient * rate]
        velocity = slots[0] * self.momentum + gradient
        return [weight - velocity * rate, velocity]


@dataclass(frozen=True)
class Adam(Optimizer):
    """`weight_decay` times the weight is added to the gradient."""

    learning_rate: float | Schedule = 0.001
    beta1: float = 0.9
    beta2: float = 0.999
    epsilon: float = 1e-8

    def __post_init__(self) -> None:
        super().__post_init__()
        check_number("beta1", self.beta1, below=1)
        check_number("beta2", self.beta2, below=1)
        check_number("epsilon", self.epsilon)

    @property
    def _slots(self) -> tuple[str, ...]:
        return "mean", "square"

    def _update(self, weight: Value, gradient: Value, slots: Sequence[Value], rate: Value, step: Value) -> list[Value]:
        return self._descend(
            weight, gradient + weight * self.weight_decay if self.weight_decay else gradient, slots, rate, step
        )

    def _descend(self, weight: Value, gradient: Value, slots: Sequence[Value], rate: Value, step: Value) -> list[Value]:
        mean = slots[0] * self.beta1 + gradient * (1 - self.beta1)
        square = slots[1] * self.beta2 + gradient * gradient * (1 - self.beta2)
        first, second = (cast(1 - apply("power", beta, step), weight.dtype) for beta in (self.beta1, self.beta2))
        return [weight - mean * (rate / first) / (apply("sqrt", square / second) + self.epsilon), mean, square]


@dataclass(frozen=True)
class AdamW(Adam):
    """Adam, with each weight first shrunk by the learning rate times `weight_decay`."""

    _: KW_ONLY
    weight_decay: float = 0.01

    def _update(self, weight: Value, gradient: Value, slots: Sequence[Value], rate: Value, step: Value) -> list[Value]:
        return self._descend(weight * (1 - rate * self.weight_decay), gradient, slots, rate, step)
