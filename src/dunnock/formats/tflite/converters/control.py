"""Branches, loops, calls and resource variables."""

from __future__ import annotations

from collections.abc import Container, Sequence

from dunnock.formats.tflite.converters.registry import converts
from dunnock.formats.tflite.node import Context, Held, Node
from dunnock.formats.tflite.tables import text
from dunnock.formats.tflite.variables import Handle
from dunnock.ir.problems import unsupported
from dunnock.ir.rules import invalid
from dunnock.ir.values import Value, constant
from dunnock.ops.control import Body, Branch, Loop, check_condition, results_of
from dunnock.ops.primitives.sources import Input

_MOST_UNROLLED_TURNS = 512


def _tensors(held: Sequence[Held]) -> list[Value]:
    return [value for value in held if isinstance(value, Value)]


def _decided(context: Context, condition: Sequence[Held]) -> bool | None:
    values = _tensors(condition)
    check_condition(*(value.type for value in values))
    data = context.known(values[0])
    return bool(data.item()) if data is not None and isinstance(data.item(), int) else None


class _Tracer:
    """Turns subgraphs into functions of the arguments that only a run can tell, and of all the variables."""

    def __init__(self, context: Context, arguments: Sequence[Held], unchanging: Container[int]) -> None:
        self._context = context
        self._variables = dict(context.variables.current)
        self._arguments = list(arguments)
        self.open: dict[int, Value] = {}
        for place, argument in enumerate(arguments):
            if isinstance(argument, Value):
                data = context.known(argument) if place in unchanging else None
                if data is None or data.dtype == object:
                    self.open[place] = argument
                else:
                    self._arguments[place] = constant(data)
        self.operands = [*self.open.values(), *self._variables.values()]

    def __call__(self, subgraph: int) -> tuple[list[Value], list[Held], list[Value]]:
        """The function's inputs, the subgraph's results, and the variables after it."""
        variables = self._context.variables
        inputs = [Input(str(place), value.type)() for place, value in enumerate(self.operands)]
        standing_in = dict(zip(self.open, inputs))
        variables.current = dict(zip(self._variables, inputs[len(self.open) :]))
        try:
            results = self._context.call(subgraph, [standing_in.get(*pair) for pair in enumerate(self._arguments)])
            return inputs, results, [variables.current[name] for name in self._variables]
        finally:
            variables.current = dict(self._variables)

    def finish(self, token: Value) -> list[Value]:
        """Set the variables from the end of the results, and give the others."""
        results = results_of(token)
        count = len(results) - len(self._variables)
        for name, result in zip(self._variables, results[count:]):
            self._context.variables.assign(name, result)
        return results[:count]


@converts("IF")
def _if(node: Node) -> Sequence[Held]:
    context, branches = node.context, (node.subgraph("then"), node.subgraph("else"))
    condition, arguments = node.stored(), [node.held(index) for index in range(1, node.input_count)]
    if (holds := _decided(context, [condition])) is not None:
        return context.call(branches[not holds], arguments)
    tracer, bodies = _Tracer(context, arguments, range(len(arguments))), []
    for inputs, results, variables in map(tracer, branches):
        if _tensors(results) != results:
            raise unsupported("a choice between resources")
        bodies.append(Body(inputs, _tensors(results) + variables))
    return tracer.finish(Branch(*bodies)(condition, *tracer.operands))


@converts("WHILE")
def _while(node: Node) -> Sequence[Held]:
    """Unrolled if it is known to end soon, which lets every back end run it."""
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
    tracer = _Tracer(context, arguments, unchanging)
    inputs, verdict, variables = tracer(condition)
    if variables != inputs[len(tracer.open) :]:
        raise unsupported("a loop whose condition assigns to a variable")
    test = Body(inputs, _tensors(verdict))
    inputs, results, variables = tracer(body)
    if len(results) != len(arguments):
        raise invalid(f"its body takes {len(arguments)} tensors, but gives {len(results)}")
    turn = Body(inputs, _tensors([results[place] for place in tracer.open]) + variables)
    last = dict(zip(tracer.open, tracer.finish(Loop(test, turn)(*tracer.operands))))
    return [held if place in unchanging else last[place] for place, held in enumerate(arguments)]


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
