"""Reverse-mode differentiation, as a transform that lengthens the graph."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass

from dunnock.ir.errors import Problem, raise_any
from dunnock.ir.graph import ancestry
from dunnock.ir.values import Elementwise, Value, constant, is_call
from dunnock.ops.composites.quantization import Saturate
from dunnock.ops.control import Branch, Loop
from dunnock.train.gradients import gradient_in_branch, gradient_of, has_gradient


@dataclass(frozen=True)
class CustomVjp:
    """A gradient rule for several nodes at once. It treats their result as a function of `inputs`."""

    inputs: tuple[Value, ...]
    rule: Callable[[Value, int], Value]


def differentiate(
    loss: Value, variables: Collection[Value], custom_vjps: Mapping[Value, CustomVjp] | None = None
) -> dict[Value, Value]:
    """The gradient of a scalar, for those of `variables` that one reaches. Nothing before the earliest is visited."""
    nodes = ancestry([loss])
    varying = set(variables)
    custom_vjps = custom_vjps or {}
    varying.update(node for node in nodes if _may_vary(node) and not varying.isdisjoint(node.inputs))
    gradients = {loss: constant(1, loss.dtype)} if loss in varying else {}
    problems = list[Problem]()
    remedy = "freeze the weights before this node, by naming only later ones in trainable="
    # Beside a float path, such as a residual one, it would give only part of the gradient, and silently.
    rounded = (node for node in nodes if isinstance(node.op, Saturate) and node.inputs[0] in varying)
    problems.extend(
        Problem(cause="it is quantised, so it has no gradient", remedy=remedy).at(x.origin) for x in rounded
    )
    branches = _within_branches(nodes)
    for node in reversed(nodes):
        if node in variables or (gradient := gradients.pop(node, None)) is None:
            continue
        custom_vjp = custom_vjps.get(node)
        if custom_vjp is None and not has_gradient(node.op):
            problems.append(Problem(cause="it has no gradient", remedy=remedy).at(node.origin))
        for index, source in enumerate(node.inputs if custom_vjp is None else custom_vjp.inputs):
            if source not in varying:
                continue
            if custom_vjp is not None:
                share = custom_vjp.rule(gradient, index)
            elif node in branches and has_gradient(node.op):
                share = gradient_in_branch(node, gradient, index)
            else:
                # Past a node with no gradient, any stand-in serves to find the others.
                share = gradient_of(node.op, node, gradient, index) if has_gradient(node.op) else source
            gradients[source] = gradients[source] + share if source in gradients else share
            _credit(gradients[source], node)
    raise_any(problems)
    return gradients


def _may_vary(node: Value) -> bool:
    """A branch or a loop gives a token, through which its float results depend on its arguments."""
    return node.dtype.kind == "f" or isinstance(node.op, Branch | Loop)


def _within_branches(nodes: list[Value]) -> set[Value]:
    """The element-wise nodes that reach the last node only as a choice of some `where`."""
    within, outside = set(), {nodes[-1]}
    for node in reversed(nodes):
        if node not in outside and isinstance(node.op, Elementwise):
            within.add(node)
        else:
            outside.update(node.inputs[:1] if is_call(node, "where") else node.inputs)
    return within


class _Credited:
    def __contains__(self, value: object) -> bool:
        return isinstance(value, Value) and (bool(value.origins) or not value.inputs)


def _credit(gradient: Value, node: Value) -> None:
    for fresh in ancestry([gradient], stop=_Credited()):
        fresh.origins = node.origins
