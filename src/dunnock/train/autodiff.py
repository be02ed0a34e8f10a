"""Reverse-mode differentiation, as a transform that lengthens the graph."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass

from dunnock.ir.errors import Problem, raise_any
from dunnock.ir.graph import ancestry
from dunnock.ir.values import Cast, Elementwise, Value, constant, is_call
from dunnock.ops.control import Branch, Loop
from dunnock.ops.primitives.indexing import Take
from dunnock.ops.primitives.movement import Movement
from dunnock.ops.primitives.pooling import Pool
from dunnock.ops.primitives.sorting import ArgSort
from dunnock.train.gradients import as_real, gradient_in_branch, gradient_of, has_gradient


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
    varying.update(node for node in nodes if _varies(node, varying, custom_vjps))
    gradients = {loss: constant(1, loss.dtype)} if loss in varying else {}
    problems = list[Problem]()
    remedy = "freeze the weights before this node, by naming only later ones in trainable="
    branches = _within_branches(nodes)
    for node in reversed(nodes):
        if node in variables or (gradient := gradients.pop(node, None)) is None:
            continue
        custom_vjp = custom_vjps.get(node)
        has_rule = has_gradient(node.op) and _is_linear_in_integers(node, varying)
        if custom_vjp is None and not has_rule:
            problems.append(Problem(cause="it has no gradient", remedy=remedy).at(node.origin))
        for index, source in enumerate(node.inputs if custom_vjp is None else custom_vjp.inputs):
            if source not in varying:
                continue
            if custom_vjp is not None:
                share = custom_vjp.rule(gradient, index)
            elif node in branches and has_rule:
                share = gradient_in_branch(node, gradient, index)
            else:
                # Past a node with no gradient, any stand-in serves to find the others.
                share = gradient_of(node.op, node, gradient, index) if has_rule else as_real(source)
            gradients[source] = gradients[source] + share if source in gradients else share
            _credit(gradients[source], node)
    raise_any(problems)
    return gradients


def _varies(node: Value, varying: set[Value], custom_vjps: Mapping[Value, CustomVjp]) -> bool:
    """A branch or a loop gives a token, through which its float results depend on its arguments.

    Integers vary only from a rounding that has a rule, and never as indices.
    """
    sources = [source for source in node.inputs if source in varying]
    if node.dtype.kind == "f" or isinstance(node.op, Branch | Loop) or node in custom_vjps:
        return bool(sources)
    return node.dtype.kind in "iu" and not isinstance(node.op, ArgSort) and any(map(_is_integer, sources))


def _is_integer(value: Value) -> bool:
    return value.dtype.kind in "iu" and not isinstance(value.op, Branch | Loop)


def _is_linear_in_integers(node: Value, varying: set[Value]) -> bool:
    """Whether the rule for floats holds for those of its inputs that are quantised, if any."""
    if not any(source in varying and _is_integer(source) for source in node.inputs):
        return True
    if isinstance(node.op, Take):
        return node.inputs[1] not in varying
    return isinstance(node.op, Movement | Cast | Pool) or is_call(node, "add") or is_call(node, "subtract")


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
