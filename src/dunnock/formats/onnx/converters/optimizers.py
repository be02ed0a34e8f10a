"""One step of an optimiser, from the domain `ai.onnx.preview.training`."""

from __future__ import annotations

from collections.abc import Callable

from dunnock.formats.onnx.converters.registry import converts
from dunnock.formats.onnx.node import Node
from dunnock.ir.rules import invalid
from dunnock.ir.types import FLOAT64
from dunnock.ir.values import Value, apply, as_value, cast, where


def _adagrad(node: Node, rate: Value, step: Value, x: Value, gradient: Value, *states: Value) -> tuple[Value, ...]:
    squares = states[0] + gradient * gradient
    rate = cast(rate / (step * node.number("decay_factor", 0) + 1), x.dtype)
    return x - rate * gradient / (apply("sqrt", squares) + node.number("epsilon", 1e-6)), squares


def _momentum(node: Node, rate: Value, step: Value, x: Value, gradient: Value, *states: Value) -> tuple[Value, ...]:
    alpha = node.number("alpha")
    velocity = states[0] * alpha + where(step > 0, gradient * node.number("beta"), gradient)
    prefetches = node.choice("mode", ("standard", "nesterov")) == "nesterov"
    return x - cast(rate, x.dtype) * (gradient + velocity * alpha if prefetches else velocity), velocity


def _adam(node: Node, rate: Value, step: Value, x: Value, gradient: Value, *states: Value) -> tuple[Value, ...]:
    alpha, beta = node.number("alpha", 0.9), node.number("beta", 0.999)
    velocity = states[0] * alpha + gradient * (1 - alpha)
    squares = states[1] * beta + gradient * gradient * (1 - beta)
    first, second = (1 - apply("power", as_value(decay, FLOAT64), step) for decay in (alpha, beta))
    rate = cast(where(step > 0, rate * apply("sqrt", second) / first, rate), x.dtype)
    moved = x - rate * velocity / (apply("sqrt", squares) + node.number("epsilon", 1e-6))
    return moved * (1 - node.number("norm_coefficient_post", 0)), velocity, squares


_RULES: dict[str, tuple[Callable[..., tuple[Value, ...]], int]] = {
    "Adagrad": (_adagrad, 3),
    "Adam": (_adam, 4),
    "Momentum": (_momentum, 3),
}
"""Each rule, and how many inputs it has for one weight."""


@converts(*_RULES, domain="ai.onnx.preview.training")
def _optimize(node: Node) -> list[Value]:
    (rule, kinds), tensors = _RULES[node.operator], node.all_inputs()[2:]
    if not tensors or len(tensors) % kinds:
        raise invalid(f"after the rate and the count it needs {kinds} inputs for each weight, but has {len(tensors)}")
    rate, step, count = cast(node.floating(0), FLOAT64), cast(node.input(1), FLOAT64), len(tensors) // kinds
    results = [
        rule(node, rate, step, x, gradient + x * node.number("norm_coefficient", 0), *states)
        for x, gradient, *states in (tensors[place::count] for place in range(count))
    ]
    return [result for kind in zip(*results) for result in kind]
