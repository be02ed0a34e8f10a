"""Branches, loops, calls and resource variables."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from dunnock.formats.tflite.converters.registry import converts
from dunnock.formats.tflite.node import Context, Held, Node
from dunnock.formats.tflite.tables import text
from dunnock.formats.tflite.variables import Handle
from dunnock.ir.problems import unsupported
from dunnock.ir.rules import invalid
from dunnock.ir.values import Value
from dunnock.ops.control import check_condition
from dunnock.ops.data_sizes import DataSizes

_MOST_UNROLLED_TURNS = 512


def _tensors(held: Sequence[Held]) -> list[Value]:
    return [value for value in held if isinstance(value, Value)]


def _decided(context: Context, condition: Sequence[Held]) -> bool | None:
    values = _tensors(condition)
    check_condition(*(value.type for value in values))
    data = context.known(values[0])
    return bool(data.item()) if data is not None and isinstance(data.item(), int) else None


def _traced(
    context: Context, subgraph: int, arguments: Sequence[Held], variables: Mapping[str, Value]
) -> tuple[list[Held], list[Value], DataSizes]:
    """The results of a subgraph that may never run, the values that it leaves in `variables`, and its sizes."""
    outer_variables, outer_sizes = context.variables.current, context.sizes
    context.variables.current = dict(variables)
    context.sizes = outer_sizes.nested(context.known)
    try:
        return context.call(subgraph, arguments), [context.variables.current[name] for name in variables], context.sizes
    finally:
        context.variables.current = outer_variables
        context.sizes = outer_sizes


def _after_assigning(context: Context, results: Sequence[Value]) -> Sequence[Value]:
    """Set the variables from the end of the results, and give the others."""
    count = len(results) - len(context.variables.current)
    for name, result in zip(list(context.variables.current), results[count:]):
        context.variables.assign(name, result)
    return results[:count]


@converts("IF")
def _if(node: Node) -> Sequence[Held]:
    context, branches = node.context, (node.subgraph("then"), node.subgraph("else"))
    condition, arguments = node.stored(), [node.held(index) for index in range(1, node.input_count)]
    if (holds := _decided(context, [condition])) is not None:
        return context.call(branches[not holds], arguments)
    arms = []
    for branch in branches:
        results, variables, sizes = _traced(context, branch, arguments, context.variables.current)
        if _tensors(results) != results:
            raise unsupported("a choice between resources")
        arms.append((_tensors(results) + variables, sizes))
    outer = [*_tensors(arguments), *context.variables.current.values()]
    return _after_assigning(context, context.tracer.branch(condition, arms, outer, node.sizes))


@converts("WHILE")
def _while(node: Node) -> Sequence[Held]:
    """Unrolled if it is known to end soon, which lets its turns be optimised together, and trained."""
    context, condition, body = node.context, node.subgraph("cond"), node.subgraph("body")
    carried = arguments = [node.held(index) for index in range(node.input_count)]
    variables = dict(context.variables.current)
    for _ in range(_MOST_UNROLLED_TURNS + 1):
        holds = _decided(context, context.call(condition, carried))
        if holds is None:
            break
        if not holds:
            return carried
        carried = context.call(body, carried)
    context.variables.current = variables
    return _loop(context, condition, body, arguments)


def _loop(context: Context, condition: int, body: int, arguments: Sequence[Held]) -> list[Held]:
    unchanging = context.passed_through(body)
    if any(isinstance(held, Handle) and place not in unchanging for place, held in enumerate(arguments)):
        raise unsupported("a loop that exchanges resources")
    changing = [place for place in range(len(arguments)) if place not in unchanging]
    initial = [*_tensors([arguments[place] for place in changing]), *context.variables.current.values()]
    parameters = [context.tracer.parameter(value.type) for value in initial]
    given = list((dict(enumerate(arguments)) | dict(zip(changing, parameters))).values())
    variables = dict(zip(context.variables.current, parameters[len(changing) :]))
    verdict, assigned, _ = _traced(context, condition, given, variables)
    if assigned != list(variables.values()):
        raise unsupported("a loop whose condition assigns to a variable")
    check_condition(*(value.type for value in _tensors(verdict)))
    results, assigned, _ = _traced(context, body, given, variables)
    if len(results) != len(arguments):
        raise invalid(f"its body takes {len(arguments)} tensors, but gives {len(results)}")
    following = _tensors([results[place] for place in changing]) + assigned
    last = context.tracer.loop(initial, parameters, _tensors(verdict)[0], following, _tensors(arguments), context.sizes)
    return list((dict(enumerate(arguments)) | dict(zip(changing, _after_assigning(context, last)))).values())


@converts("STABLEHLO_COMPOSITE")
def _composite(node: Node) -> Sequence[Held]:
    node.ignore("name", "composite_attributes", "composite_attributes_format", "version")  # Hints for delegates.
    return node.context.call(node.subgraph("decomposition"), [node.held(index) for index in range(node.input_count)])


@converts("CALL_ONCE")
def _call_once(node: Node) -> Sequence[Held]:
    """The subgraph is worked out now, and gives the variables that it assigns their first values."""
    context, variables, subgraph = node.context, node.context.variables, node.subgraph("init")
    if subgraph in variables.initializers:
        return []
    variables.initializers.add(subgraph)
    before = dict(variables.current)
    context.call(subgraph, [])
    for name, value in dict(variables.current).items():
        if value is not before.get(name):
            if name in before or (data := context.known(value)) is None:
                raise unsupported(f"a first value for the variable {name!r} that only a run can tell")
            variables.declare(name, data)
    return []


@converts("VAR_HANDLE")
def _var_handle(node: Node) -> Handle:
    container, name = (text(node.option(field, None)) for field in ("container", "shared_name"))
    return Handle(node.context.variables.name((container, name), name or "variable"))


def _variable(node: Node) -> str:
    if not isinstance(handle := node.held(0), Handle):
        raise invalid(f"its first input must come from a VAR_HANDLE, but is {handle.type}")
    return handle.variable


@converts("READ_VARIABLE")
def _read_variable(node: Node) -> Value:
    return node.context.variables.read(_variable(node))


@converts("ASSIGN_VARIABLE")
def _assign_variable(node: Node) -> Sequence[Held]:
    node.context.variables.assign(_variable(node), node.stored(1))
    return []
