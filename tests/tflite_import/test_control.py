"""Branches, loops and variables."""

import pickle

import numpy as np
import pytest

import dunnock
from dunnock.api.model import module_of
from dunnock.ops.control import Loop
from tests.tflite_import.files import Operator, Subgraph, Tensor, ints, options, resource, scalar, weight, write
from tests.tflite_import.peers import check_float_agreement, our_results

ROWS = np.arange(12, dtype=np.float32).reshape(4, 3) / 7 - 0.5
IF = options("If", thenSubgraphIndex=1, elseSubgraphIndex=2)
WHILE = options("While", condSubgraphIndex=1, bodySubgraphIndex=2)


def counter(name=None):
    return Tensor((), np.int32, name=name)


def branching(condition: Tensor, otherwise_size: int = 3) -> bytes:
    """Picks a row by index, or takes the logarithm of a slice. Each is invalid for some inputs."""

    def arguments(*names):
        return [Tensor((4, 3), name=names[0]), counter(names[1])]

    outer, first, second = arguments("x", "row"), arguments(None, None), arguments(None, None)
    result, picked, top, flat, logarithm = Tensor((3,)), Tensor((3,)), Tensor(), Tensor(), Tensor((3,))
    others = [
        Operator("SLICE", [second[0], ints(3, 0), ints(1, otherwise_size)], [top]),
        Operator("RESHAPE", [top, ints(-1)], [flat]),
        Operator("LOG", [flat], [logarithm]),
    ]
    return write(
        Subgraph(
            [*outer, *[condition] * (condition.data is None)],
            [Operator("IF", [condition, *outer], [result], IF)],
            [result],
        ),
        Subgraph(first, [Operator("GATHER", first, [picked], options("Gather"))], [picked]),
        Subgraph(second, others, [logarithm]),
    )


def test_a_branch_not_taken_neither_fails_nor_leaks():
    runs = [
        {"x": -np.abs(ROWS), "row": np.array(2, np.int32), "c": np.array([True])},
        {"x": ROWS, "row": np.array(99, np.int32), "c": np.array([False])},
    ]
    check_float_agreement(branching(Tensor((1,), np.bool_, name="c")), runs)


def test_the_branch_taken_names_its_failing_operator():
    inputs = {"x": ROWS, "row": np.array(99, np.int32), "c": np.array([True])}
    with pytest.raises(dunnock.DunnockError, match="index 99 is out of range"):
        our_results(branching(Tensor((1,), np.bool_, name="c")), [inputs], ["cpu", "reference"])


@pytest.mark.parametrize("holds", [True, False])
def test_a_known_condition_leaves_only_its_branch(holds):
    content, runs = branching(weight([holds])), [{"x": ROWS, "row": np.array(1, np.int32)}]
    check_float_agreement(content, runs)
    assert not dunnock.load(content).compile().fallbacks


def test_branches_of_different_shapes_are_refused():
    with pytest.raises(dunnock.DunnockError, match="results of its branches must have the same"):
        dunnock.load(branching(Tensor((1,), np.bool_, name="c"), otherwise_size=2))


def looping(limit: Tensor) -> bytes:
    """total = tanh(total + x[i % 4]) while i < limit, with the row chosen as converters write it."""

    def carried():
        return [counter(), counter(), Tensor((3,)), Tensor((4, 3))]

    x, results, tested, (i, bound, total, rows) = Tensor((4, 3), name="x"), carried(), carried(), carried()
    holds, place, end, following = Tensor((), np.bool_), counter(), counter(), counter()
    begins, ends, row, summed, squashed = (
        Tensor((2,), np.int32),
        Tensor((2,), np.int32),
        Tensor(),
        Tensor(),
        Tensor((3,)),
    )
    pick = options("StridedSlice", shrinkAxisMask=1, beginMask=2, endMask=2)
    turn = [
        Operator("FLOOR_MOD", [i, scalar(4)], [place]),
        Operator("ADD", [place, scalar(1)], [end], options("Add")),
        Operator("PACK", [place, scalar(0)], [begins], options("Pack", valuesCount=2)),
        Operator("PACK", [end, scalar(0)], [ends], options("Pack", valuesCount=2)),
        Operator("STRIDED_SLICE", [rows, begins, ends, ints(1, 1)], [row], pick),
        Operator("ADD", [total, row], [summed], options("Add")),
        Operator("TANH", [summed], [squashed]),
        Operator("ADD", [i, scalar(1)], [following], options("Add")),
    ]
    loop = Operator("WHILE", [scalar(0), limit, weight(np.zeros(3), np.float32), x], results, WHILE)
    return write(
        Subgraph([x, *[limit] * (limit.data is None)], [loop], [results[0], results[2]]),
        Subgraph(tested, [Operator("LESS", tested[:2], [holds])], [holds]),
        Subgraph([i, bound, total, rows], turn, [following, bound, squashed, rows]),
    )


@pytest.mark.parametrize(("turns", "is_unrolled"), [(0, True), (6, True), (700, False)])
@pytest.mark.slow
def test_a_loop_of_known_length(turns, is_unrolled):
    content = looping(scalar(turns))
    check_float_agreement(content, [{"x": ROWS}])
    assert any(isinstance(node.op, Loop) for node in module_of(dunnock.load(content)).graph.nodes) != is_unrolled


def test_a_loop_whose_length_is_an_input():
    content, runs = looping(counter("n")), [{"x": ROWS, "n": np.array(turns, np.int32)} for turns in (5, 0, 2)]
    check_float_agreement(content, runs)
    restored = pickle.loads(pickle.dumps(dunnock.load(content))).compile(backends=["reference"])
    np.testing.assert_equal(restored.run(runs[0]), our_results(content, runs[:1], ["reference"])[0])


def test_a_composite_is_its_decomposition():
    x, y, inner, result = Tensor((4, 3), name="x"), Tensor((4, 3)), Tensor((4, 3)), Tensor((4, 3))
    table = options(
        "StableHLOComposite", name="example.sine", decompositionSubgraphIndex=1, compositeAttributes=[0, 0, 1]
    )
    main = Subgraph([x], [Operator("STABLEHLO_COMPOSITE", [x], [y], table)], [y])
    check_float_agreement(write(main, Subgraph([inner], [Operator("SIN", [inner], [result])], [result])), [{"x": ROWS}])


def handle(tensor: Tensor) -> Operator:
    return Operator("VAR_HANDLE", [], [tensor], options("VarHandle", container="", sharedName="total"))


def accumulation(variable: Tensor, x: Tensor, total: Tensor) -> list[Operator]:
    before = Tensor(x.shape)
    return [
        handle(variable),
        Operator("READ_VARIABLE", [variable], [before]),
        Operator("ADD", [before, x], [total], options("Add")),
        Operator("ASSIGN_VARIABLE", [variable, total], []),
    ]


def initializer() -> Subgraph:
    variable = resource()
    return Subgraph(
        [], [handle(variable), Operator("ASSIGN_VARIABLE", [variable, weight([1, 2, 3], np.float32)], [])], []
    )


def call_once(subgraph: int) -> Operator:
    return Operator("CALL_ONCE", [], [], options("CallOnce", initSubgraphIndex=subgraph))


def test_a_resource_variable_keeps_its_value_until_reset():
    x, total = Tensor((3,), name="x"), Tensor((3,), name="total")
    content = write(Subgraph([x], [call_once(1), *accumulation(resource(), x, total)], [total]), initializer())
    check_float_agreement(content, [{"x": row} for row in ROWS])
    model, ones = dunnock.load(content), {"x": np.ones(3, np.float32)}
    assert [info.name for info in (*model.inputs, *model.outputs)] == ["x", "total"]
    session = model.compile(backends=["cpu"])
    assert [session.run(ones)["total"][0] for _ in range(2)] == [2, 3]
    session.reset()
    assert session.run(ones)["total"][0] == 2


def test_a_variable_changes_only_in_the_branch_taken():
    x, condition, result, kept = Tensor((3,), name="x"), Tensor((1,), np.bool_, name="c"), Tensor((3,)), Tensor((3,))
    first, total, second, negated, variable = *(Tensor((3,)) for _ in range(4)), resource()
    operators = [call_once(3), Operator("IF", [condition, x], [result], IF), handle(variable)]
    content = write(
        Subgraph([x, condition], [*operators, Operator("READ_VARIABLE", [variable], [kept])], [result, kept]),
        Subgraph([first], accumulation(resource(), first, total), [total]),
        Subgraph([second], [Operator("NEG", [second], [negated])], [negated]),
        initializer(),
    )
    check_float_agreement(
        content, [{"x": row, "c": np.array([holds])} for row, holds in zip(ROWS, (True, False, True))]
    )


def test_a_variable_with_no_first_value_is_refused():
    x, total = Tensor((3,)), Tensor((3,))
    with pytest.raises(dunnock.DunnockError, match=r"READ_VARIABLE.*'total' is read before it has a value"):
        dunnock.load(write(Subgraph([x], accumulation(resource(), x, total), [total])))


def test_a_subgraph_that_calls_itself_is_refused():
    x, y = Tensor((3,)), Tensor((3,))
    with pytest.raises(dunnock.DunnockError, match="call each other without end"):
        dunnock.load(write(Subgraph([x], [Operator("IF", [weight([True]), x], [y], options("If"))], [y])))
