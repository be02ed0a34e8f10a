"""Operators whose result's size an input's values decide, against LiteRT."""

import numpy as np
import pytest

import dunnock
from dunnock.api.model import module_of
from tests.saving.files import checked_bytes, open_runner
from tests.tflite_import.files import Operator, Subgraph, Tensor, ints, options, scalar, weight, write
from tests.tflite_import.peers import litert_results, our_results
from tests.tflite_import.test_control import ROWS, counter, looping

FLOAT, INT, LONG = np.float32, np.int32, np.int64
IMAGE = ROWS.reshape(1, 2, 3, 2)


class Given(list):
    """An int32 input, with its value in each run."""


def case(operator, *operands, results=(FLOAT,), table=None):
    """An array is an input that is the same in every run, and a list of arrays one that changes."""
    count = max(len(operand) for operand in operands if isinstance(operand, list))
    tensors, columns = [], {}
    for place, operand in enumerate(operands):
        if not isinstance(operand, Tensor):
            column = operand if isinstance(operand, list) else [operand] * count
            columns[f"x{place}"] = column = [np.array(x, INT if isinstance(operand, Given) else None) for x in column]
            operand = Tensor(column[0].shape, column[0].dtype, name=f"x{place}")
        tensors.append(operand)
    outputs = [Tensor((), dtype, name=f"y{place}") for place, dtype in enumerate(results)]
    graph = Subgraph([x for x in tensors if x.data is None], [Operator(operator, tensors, outputs, table)], outputs)
    return write(graph), [dict(zip(columns, row)) for row in zip(*columns.values())]


BEGINS, ENDS = Given([[1, 0], [-3, 2], [3, -9], [9, 1]]), Given([[3, 9], [-1, -9], [0, 2], [-9, 1]])
CASES = {
    "where": case("WHERE", [ROWS > 0, ROWS > 9, ROWS > 1], results=[LONG]),
    "where of floats": case("WHERE", [FLOAT([0, 2, -1, 0])], results=[LONG]),
    "unique": case("UNIQUE", [FLOAT([3, 1, 3, 2, 1]), FLOAT([7] * 5)], results=[FLOAT, INT], table=options("Unique")),
    "top k": case("TOPK_V2", ROWS, Given([2, 0, 3]), results=[FLOAT, INT]),
    "slice": case("SLICE", ROWS, Given([[1, 0], [0, 2], [4, 1]]), Given([[2, -1], [-1, 1], [0, 2]])),
    "slice to the end": case("SLICE", ROWS, Given([[1, 0], [3, 2]]), ints(-1, -1)),
    "strided slice": case("STRIDED_SLICE", ROWS, BEGINS, ENDS, ints(1, 2), table=options("StridedSlice")),
    "backward slice": case("STRIDED_SLICE", ROWS, BEGINS, ENDS, ints(-2, -1), table=options("StridedSlice")),
    "range": case("RANGE", Given([1, 5, 2]), Given([8, -2, 2]), Given([3, -2, 1]), results=[INT]),
    "float range": case("RANGE", weight(0.5, FLOAT), [FLOAT(2), FLOAT(2.25)], weight(0.5, FLOAT)),
    "tile": case("TILE", ROWS, Given([[2, 1], [1, 3]])),
    "fill": case("FILL", Given([[2, 3], [0, 1]]), weight(1.5, FLOAT)),
    "broadcast": case("BROADCAST_TO", ROWS[:1], Given([[2, 1, 3], [1, 4, 3]])),
    "reshape": case("RESHAPE", ROWS, Given([[2, 6], [-1, 4], [12, -1]])),
    "pad": case("PAD", ROWS, Given([[[1, 0], [0, 2]], [[0, 0], [0, 0]]])),
    "mirror": case("MIRROR_PAD", ROWS, Given([[[1, 0], [0, 2]], [[3, 1], [0, 0]]]), table=options("MirrorPad")),
    "bilinear": case("RESIZE_BILINEAR", IMAGE, Given([[4, 5], [1, 2]]), table=options("ResizeBilinear")),
    "nearest": case("RESIZE_NEAREST_NEIGHBOR", IMAGE, Given([[4, 5], [1, 2]]), table=options("ResizeNearestNeighbor")),
    "split": case(
        "SPLIT_V", ROWS, Given([[1, 3], [-1, 1]]), scalar(0), results=[FLOAT] * 2, table=options("SplitV", numSplits=2)
    ),
    "loop": (looping(counter("n")), [{"x": ROWS, "n": np.array(turns, INT)} for turns in (5, 0)]),
}


def assert_same(ours, theirs):
    for actual, expected in zip(ours, theirs, strict=True):
        for pair in zip(actual.values(), expected.values(), strict=True):
            np.testing.assert_allclose(*pair, rtol=1e-5, atol=1e-6, strict=True)


@pytest.mark.sampled(3)
@pytest.mark.parametrize(("content", "runs"), CASES.values(), ids=list(CASES))
def test_on_the_cpu(content, runs):
    assert_same(our_results(content, runs, ["cpu"]), litert_results(content, runs))


@pytest.mark.parametrize(("content", "runs"), CASES.values(), ids=list(CASES))
def test_saved_and_loaded_again(content, runs):
    saved, expected = checked_bytes(dunnock.load(content)), litert_results(content, runs)
    assert_same(map(open_runner(saved), runs), expected)
    assert module_of(dunnock.load(saved)).is_whole
    assert_same(our_results(saved, runs, ["reference"]), expected)


@pytest.mark.slow
def test_a_long_loop_of_known_length_loads_again():
    content, runs = looping(scalar(10_500)), [{"x": ROWS}]
    saved = checked_bytes(dunnock.load(content))
    assert_same(our_results(saved, runs, ["cpu"]), litert_results(content, runs))


@pytest.mark.parametrize(
    ("name", "changes"),
    [("slice", {"x2": [5, 1]}), ("slice", {"x1": [-1, 0]}), ("top k", {"x1": 4}), ("reshape", {"x1": [5, -1]})],
)
def test_a_size_that_does_not_fit_names_its_operator(name, changes):
    content, runs = CASES[name]
    with pytest.raises(dunnock.DunnockError, match=r"(SLICE|TOPK_V2|RESHAPE) 'y0'"):
        our_results(content, [runs[0] | {key: np.array(x, INT) for key, x in changes.items()}], ["reference"])
