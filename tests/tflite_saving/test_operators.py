"""Every operator, saved as TFLite, and then run by LiteRT and by ourselves, against the graph that was saved."""

import re
import zlib

import numpy as np
import pytest

import dunnock
from benchmarks.agreement import TOLERANCE
from dunnock.plugin.cases import CASES, QUANTIZED_CASES
from dunnock.plugin.cases.edges import over
from dunnock.plugin.cases.harness import case, given
from tests.backends.test_random_graphs import Grower
from tests.saving.files import model_of
from tests.saving.test_imported import MODELS, SIZES, load, sample_inputs
from tests.tflite_import.cases import CASES as TFLITE_CASES
from tests.tflite_import.files import write
from tests.tflite_import.peers import REFERENCE, litert_results
from tests.tflite_saving.files import KERNELS, as_tflite, operators, without_source

LEFT_TO_THE_RUNTIME = re.compile(
    r"specials|nan|infinity|outliers|long-sum|long-running|and-a-guard|wider-than-the-window|dynamic-padding|sort-float32"
)
"""docs/saving.md says so: these hold NaN or infinity, or need more precision than float32's."""
REFUSED = re.compile(
    r"float64|bfloat16|uint(16|32|64)|^cast-|^nms-|^matmul-u?int|^power-(u?int|by-an)|^all-functions|^scatter-.*int16"
    r"|bytes-all-dynamic|bit-shift|integer-division|range"
    r"|^(POW-int|RIGHT_SHIFT|MEAN-int32|WHERE|UNIQUE|NON_MAX|SCATTER_ND-u?int8|RFFT|REAL|IMAG|COMPLEX|MUL-complex|CAST)"
)
TABLE = {name: each for name, each in (CASES | QUANTIZED_CASES).items() if not LEFT_TO_THE_RUNTIME.search(name)}


def check(name, model, runs):
    try:
        contents = as_tflite(model)
    except dunnock.DunnockError as refusal:
        assert REFUSED.search(name) and "cannot be saved as TFLite" in str(refusal)
        return
    runs = [inputs for inputs in runs if all(x.size for x in inputs.values())]  # LiteRT may crash on an empty tensor.
    expected, again = (
        list(map(each.compile(backends=["reference"]).run, runs)) for each in (model, dunnock.load(contents))
    )
    for results in (*(litert_results(contents, runs, kernels) for kernels in KERNELS), again):
        for found, exact in zip(results, expected, strict=True):
            assert list(found) == list(exact)
            for info in model.outputs:
                assert_close(found[info.name], exact[info.name], info.quantization is not None)


def assert_close(found, exact, is_quantized):
    assert (found.dtype, found.shape) == (exact.dtype, exact.shape)
    if is_quantized:
        assert np.abs(found.astype(np.int64) - exact).max(initial=0) <= (1 if exact.itemsize == 1 else 32)
    elif exact.dtype.kind in "fc":
        scale = np.abs(exact[np.isfinite(exact)]).max(initial=0.01).astype(float)
        np.testing.assert_allclose(found, exact, rtol=TOLERANCE, atol=TOLERANCE * scale)
    else:
        np.testing.assert_array_equal(found, exact)


def check_case(name, each):
    rng = np.random.default_rng(zlib.crc32(name.encode()))
    model = model_of(each.graph(rng))
    given = [operand for operand in each.operands if not operand.is_constant]
    sizes = each.sizes[:: -(-len(each.sizes) // 3)]
    check(
        name, model, [{info.name: x.sample(rng, symbols) for info, x in zip(model.inputs, given)} for symbols in sizes]
    )


@pytest.mark.sampled(8)
@pytest.mark.parametrize("name", TABLE)
def test_cases(name):
    check_case(name, TABLE[name])


@pytest.mark.sampled(8)
@pytest.mark.parametrize("seed", range(100))
def test_random_graphs(seed):
    shape = [("n", 8, 5, 6), (2, 4, "n", 6), (2, 9, 4, 4), ("n", 6, 18)][seed % 4]
    check_case(str(seed), case(Grower(seed).grow, given(*shape), sizes=over(n=[1, 3])))


@pytest.mark.sampled(8)
@pytest.mark.parametrize("name", MODELS)
def test_onnx_operators_at_several_sizes(name):
    model = load(MODELS[name])
    check(name, model, [sample_inputs(model, sizes) for sizes in SIZES])


def loaded(each):
    subgraph = each.subgraph()
    contents = write(subgraph)
    model = dunnock.load(contents)
    return contents, model, [{info.name: tensor.sample for info, tensor in zip(model.inputs, subgraph.inputs)}] * 2


@pytest.mark.sampled(8)
@pytest.mark.parametrize("each", TFLITE_CASES, ids=str)
def test_tflite_operators_written_anew(each):
    _, model, runs = loaded(each)
    check(str(each), without_source(model), runs)


@pytest.mark.sampled(8)
@pytest.mark.parametrize("each", TFLITE_CASES, ids=str)
def test_a_file_keeps_its_own_operators(each):
    contents, model, runs = loaded(each)
    saved = as_tflite(model)
    assert operators(saved) == operators(contents)
    np.testing.assert_equal(*(litert_results(file, runs, REFERENCE) for file in (saved, contents)))


def test_a_tensor_with_two_readers_is_not_overwritten():
    g = dunnock.GraphBuilder()
    shared = g.add(g.tanh(g.input("x", np.float32, (2, 6))), 1)
    model = g.build({"y": g.add(g.reshape(g.multiply(g.reshape(shared, (12,)), 3), (2, 6)), shared)})
    check("", model, [{"x": np.linspace(-1, 1, 12, dtype=np.float32).reshape(2, 6)}])
