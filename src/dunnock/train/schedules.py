"""Learning rates that change. A schedule is any function from the number of steps taken so far to a rate."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeAlias

from dunnock.train.checks import check_count, check_number

Schedule: TypeAlias = Callable[[int], float]


@dataclass(frozen=True, kw_only=True)
class _Decay:
    initial: float
    steps: int

    def __post_init__(self) -> None:
        check_count("steps", self.steps)
        for name, number in vars(self).items():
            check_number(name, number)


@dataclass(frozen=True, kw_only=True)
class StepDecay(_Decay):
    """Multiplies the rate by `factor` after every `steps` steps."""

    factor: float = 0.1

    def __call__(self, step: int) -> float:
        return self.initial * self.factor ** (step // self.steps)


@dataclass(frozen=True, kw_only=True)
class ExponentialDecay(_Decay):
    """Falls smoothly, by `factor` over every `steps` steps."""

    factor: float = 0.1

    def __call__(self, step: int) -> float:
        return self.initial * math.pow(self.factor, step / self.steps)


@dataclass(frozen=True, kw_only=True)
class LinearDecay(_Decay):
    """Reaches `final` after `steps` steps, and stays there."""

    final: float = 0.0

    def __call__(self, step: int) -> float:
        return self.initial + (self.final - self.initial) * min(step / self.steps, 1)


@dataclass(frozen=True, kw_only=True)
class CosineDecay(_Decay):
    """Reaches `final` after `steps` steps, along half a cosine, and stays there."""

    final: float = 0.0

    def __call__(self, step: int) -> float:
        return self.final + (self.initial - self.final) * (1 + math.cos(math.pi * min(step / self.steps, 1))) / 2
