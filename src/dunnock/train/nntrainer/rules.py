"""NNTrainer's optimisers and schedules, in the terms of ours."""

from __future__ import annotations

import bisect
from collections.abc import Sequence
from dataclasses import dataclass, replace

from dunnock.formats.nntrainer.description import DECAY_KEYS, SCHEDULES, Part, new_part
from dunnock.ir.errors import error
from dunnock.ir.values import Value, apply, cast, constant, where
from dunnock.train.optimizers import SGD, AdamW, Optimizer
from dunnock.train.schedules import CosineDecay, ExponentialDecay, LinearDecay, Schedule


@dataclass(frozen=True, kw_only=True)
class _KerasAdam(AdamW):
    """Its epsilon is added before the second moment is corrected."""

    def _descend(self, weight: Value, gradient: Value, slots: Sequence[Value], rate: Value, step: Value) -> list[Value]:
        _, mean, square = super()._descend(weight, gradient, slots, rate, step)
        correction = apply("sqrt", 1 - apply("power", self.beta2, step)) / (1 - apply("power", self.beta1, step))
        stride = rate * cast(correction, weight.dtype)
        return [weight - mean * stride / (apply("sqrt", square) + self.epsilon), mean, square]


@dataclass(frozen=True)
class _Stepped:
    rates: tuple[float, ...]
    boundaries: tuple[int, ...]

    def __call__(self, step: int) -> float:
        return self.rates[bisect.bisect_left(self.boundaries, step)]

    def _formula(self, step: Value) -> Value:
        rate = constant(self.rates[0], step.dtype)
        for boundary, later in zip(self.boundaries, self.rates[1:]):
            rate = where(step > boundary, later, rate)
        return rate


@dataclass(frozen=True, kw_only=True)
class _Restarting(CosineDecay):
    def __call__(self, step: int) -> float:
        return super().__call__(step % self.steps)

    def _formula(self, step: Value) -> Value:
        return super()._formula(apply("fmod", step, self.steps))


def _stepped(rates: tuple[float, ...], boundaries: tuple[int, ...]) -> Schedule:
    if len(rates) != len(boundaries) + 1 or list(boundaries) != sorted(set(boundaries)):
        raise error(
            f"the step schedule has the rates {list(rates)} and the iterations {list(boundaries)}",
            "give rising iterations, and one more learning_rate than there are of those",
        )
    return _Stepped(rates, boundaries)


def _schedule(part: Part) -> float | Schedule:
    keys = part.properties
    keys.check_complete()
    if part.type == "constant":
        return float(keys["learning_rate"])
    if part.type == "exponential":
        return ExponentialDecay(initial=keys["learning_rate"], factor=keys["decay_rate"], steps=keys["decay_steps"])
    if part.type == "step":
        return _stepped(keys["learning_rate"], keys["iteration"])
    linear = LinearDecay(initial=keys["max_learning_rate"], final=keys["min_learning_rate"], steps=keys["decay_steps"])
    return linear if part.type == "linear" else _Restarting(**vars(linear))


def optimizer_of(part: Part, schedule: Part | None) -> Optimizer:
    keys = part.properties
    decays = [(key, keys.texts[key]) for key in DECAY_KEYS if key in keys]
    if schedule is None:
        rate = ("learning_rate", str(keys["learning_rate"]))
        schedule = new_part(SCHEDULES, "exponential" if decays else "constant", [rate, *decays])
    elif decays:
        raise error(f"the optimizer has {decays[0][0]}, and a scheduler too", "keep only one of them")
    if part.type == "sgd":
        return SGD(learning_rate=_schedule(schedule))
    adam = (AdamW if keys["torch_ref"] and part.type == "adam" else _KerasAdam)(
        learning_rate=_schedule(schedule), beta1=keys["beta1"], beta2=keys["beta2"], epsilon=keys["epsilon"]
    )
    return replace(adam, weight_decay=keys["weight_decay"] if part.type == "adamw" else 0.0)
