"""Every operator, saved, and then run by ONNX Runtime and by ourselves, against the graph that was saved."""

import zlib
from dataclasses import replace

import numpy as np
import pytest

import dunnock
from dunnock.ir.graph import Graph
from dunnock.ir.values import Constant
from dunnock.ops.composites.quantization import Quantize
from dunnock.plugin.cases import CASES, QUANTIZED_CASES
from dunnock.plugin.cases.edges import over
from dunnock.plugin.cases.harness import assert_agrees, case, given
from tests.backends.test_random_graphs import Grower
from tests.saving.edge_cases import EDGE_CASES
from tests.saving.files import checked_bytes, model_of, open_runner

MOST_SIZES = 5
NEAR_TIE = 0.01
LEFT_TO_THE_RUNTIME = (
    "pool-keeps-nan",
    "maximum-keeps-nan",
    "a-long-sum-stays-accurate",
    "long-running-total",
    "cast-to-float16",
    "nms-not-finite",
)
"""docs/saving.md says so: ONNX defines neither the order of NaN, nor the precision in which a sum is kept, and
ONNX Runtime rounds a float64 twice on its way to float16."""
NOT_IN_ONNX = ("nms-soft",)
IN_BFLOAT16 = [name for name in CASES if "bfloat16" in name]


def with_named_constants(graph):
    """Named constants take another road through the writer, where nothing is folded."""
    copies = {}
    for index, node in enumerate(graph.nodes):
        is_weight = isinstance(node.op, Constant) and node.rank
        inputs = tuple(copies[source] for source in node.inputs)
        copies[node] = Constant(node.op.data, f"w{index}")() if is_weight else node.with_inputs(inputs)
    return Graph(graph.inputs, {name: copies[value] for name, value in graph.outputs.items()})


def results(name, case, in_onnx_runtime=True):
    """Each output of the saved file beside the original's."""
    rng = np.random.default_rng(zlib.crc32(name.encode()))
    model = model_of(with_named_constants(case.graph(rng)))
    contents = checked_bytes(model)
    reloaded = dunnock.load(contents)
    assert [(info.name, info.dtype, info.shape) for info in reloaded.inputs] == [
        (info.name, info.dtype, info.shape) for info in model.inputs
    ]
    for key, array in model.weights.items():
        np.testing.assert_array_equal(reloaded.weights[key], array, strict=True)
    original, again = (each.compile(backends=["reference"]).run for each in (model, reloaded))
    runners = open_runner(contents, optimize=False), open_runner(contents), again
    runners = runners if in_onnx_runtime else [again]
    for symbols in case.sizes[:: -(-len(case.sizes) // MOST_SIZES)]:
        samples = [operand.sample(rng, symbols) for operand in case.operands if not operand.is_constant]
        inputs = dict(zip((info.name for info in model.inputs), samples))
        expected = original(inputs)
        for run in runners:
            outputs = run(inputs)
            assert list(outputs) == list(expected)
            for key in expected:
                yield outputs[key], expected[key]


def check(name, case):
    for actual, expected in results(name, case):
        assert_agrees(actual, expected, case.tolerance, case.least_scale)


@pytest.mark.parametrize(
    "name", [name for name in CASES if name not in (*LEFT_TO_THE_RUNTIME, *NOT_IN_ONNX, *IN_BFLOAT16)]
)
def test_cases(name):
    check(name, CASES[name])


@pytest.mark.parametrize("name", IN_BFLOAT16)
def test_bfloat16_cases(name):
    """NumPy has no such type, so ONNX Runtime takes and gives no arrays of it."""
    for actual, expected in results(name, CASES[name], in_onnx_runtime=False):
        assert_agrees(actual, expected, CASES[name].tolerance, CASES[name].least_scale)


def in_steps(build):
    """What `build` makes, with each quantised result as the number of steps that it has before it is rounded."""

    def unrounded(*operands):
        built = build(*operands)
        return [
            y.inputs[0] / y.op.quantization.scale if isinstance(y.op, Quantize) else y
            for y in (built if isinstance(built, list) else [built])
        ]

    return unrounded


@pytest.mark.parametrize("name", QUANTIZED_CASES)
def test_quantized_cases(name):
    """Integer arithmetic is exact. A QDQ group is float arithmetic in ONNX, and so may round a tie the other way."""
    each = QUANTIZED_CASES[name]
    unrounded = results(name, replace(each, build=in_steps(each.build)))
    for (actual, expected), (_, steps) in zip(results(name, each), unrounded, strict=True):
        is_tie = np.abs(steps % 1 - 0.5) < NEAR_TIE if steps.dtype != expected.dtype else False
        assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
        assert (np.abs(actual.astype(np.float64) - expected) <= is_tie).all()


@pytest.mark.parametrize("name", EDGE_CASES)
def test_cases_where_onnx_means_something_else(name):
    check(name, EDGE_CASES[name])


@pytest.mark.parametrize("seed", range(200))
def test_random_graphs(seed):
    shape = [("n", 8, 5, 6), (2, 4, "n", 6), (2, 9, 4, 4), ("n", 6, 18)][seed % 4]
    check(str(seed), case(Grower(seed).grow, given(*shape), sizes=over(n=[1, 3]), tolerance=1e-4, least_scale=0.1))
