"""ONNX's quantised forms. ONNX's own node cases for them run in test_conformance.py."""

import numpy as np
import pytest
from onnx import helper

import dunnock
from benchmarks.agreement import output_error
from benchmarks.inputs import tokenized_passages
from benchmarks.models import model_path
from benchmarks.oracles import open_oracle
from dunnock.api.model import module_of
from dunnock.ops.composites.quantization import Dequantize, Quantize
from tests.onnx_import.models import SIZES, Fed, fed, floats, from_text, load, one_node, run_oracle, weights

F, U8, I8 = np.float32, np.uint8, np.int8


def u8(*shape):
    return fed(*shape, dtype="uint8")


def i8(*shape):
    return fed(*shape, dtype="int8")


def stored(dtype, *shape, within=None):
    low, high = within or (np.iinfo(dtype).min, np.iinfo(dtype).max)
    return np.random.default_rng(shape).integers(low, high, shape, dtype, endpoint=True)


def small(*shape):
    """int8 weights of 7 bits, whose products ONNX Runtime cannot saturate on a CPU without VNNI."""
    return stored(I8, *shape, within=(-63, 63))


def scales(*shape):
    return np.random.default_rng(shape).uniform(0.005, 0.02, shape).astype(F)


def microsoft(operator, *operands, **attributes):
    model = one_node(operator, *operands, **attributes)
    model.graph.node[0].domain = "com.microsoft"
    model.opset_import.append(helper.make_opsetid("com.microsoft", 1))
    return model


def full_range_inputs(model, sizes, seed=0):
    rng, inputs = np.random.default_rng(seed), {}
    for info in model.inputs:
        shape = [sizes.get(extent, extent) for extent in info.shape]
        if info.dtype.kind in "fb":
            drawn = rng.standard_normal(shape) if shape else rng.uniform(0.02, 0.05)
            inputs[info.name] = np.asarray(drawn > 0 if info.dtype == bool else drawn, info.dtype)
        else:
            limits = np.iinfo(info.dtype)
            inputs[info.name] = np.asarray(rng.integers(limits.min, limits.max, shape, info.dtype, endpoint=True))
    return inputs


def results_beside_oracle(model, backends):
    loaded = load(model)
    session = loaded.compile(backends=backends, threads=1)
    for seed, sizes in enumerate(SIZES):
        inputs = full_range_inputs(loaded, sizes, seed)
        yield from zip(session.run(inputs).values(), run_oracle(model, inputs), strict=True)


X, Y, SIGNED = (F(0.03), U8(121)), (F(0.11), U8(130)), (F(0.05), I8(-7))
IMAGE, BIAS = u8("n", 4, "h", "w"), stored(np.int32, 6, within=(-3000, 3000))

EXACT = {
    "quantize": one_node("QuantizeLinear", fed("n", 70), F(0.01), U8(100)),
    "quantize without a zero point": one_node("QuantizeLinear", fed("n", 70), F(0.01)),
    "quantize by output_dtype": one_node("QuantizeLinear", fed("n", 70), F(1e-4), output_dtype=5),
    "quantize per axis": one_node("QuantizeLinear", fed("n", 5, "w"), scales(5), small(5), axis=-2),
    "quantize to uint16": one_node("QuantizeLinear", fed("n", 70), F(5e-5), np.uint16(30000)),
    "quantize in blocks": one_node("QuantizeLinear", fed(3, 10), scales(3, 3), small(3, 3), block_size=4),
    "quantize by run-time scale": one_node("QuantizeLinear", fed("n", 70), fed(), i8()),
    "quantize float16": one_node("QuantizeLinear", fed("n", 70, dtype="float16"), np.float16(0.013), I8(3)),
    "quantize, microsoft": microsoft("QuantizeLinear", fed("n", 5), scales(5) / 99, stored(np.int16, 5), axis=1),
    "dequantize": one_node("DequantizeLinear", i8("n", 70), *SIGNED),
    "dequantize int32": one_node("DequantizeLinear", fed(5, "w", dtype="int32"), scales(5), axis=0),
    "dequantize in blocks": one_node(
        "DequantizeLinear", u8(7, 3), scales(4, 3), stored(U8, 4, 3), axis=0, block_size=2
    ),
    "dequantize by run-time scales": one_node("DequantizeLinear", u8("n", 5), fed(5), u8(5)),
    "dequantize by a negative scale": one_node("DequantizeLinear", u8("n", 5), F(-0.5), U8(9)),
    "dequantize, microsoft": microsoft("DequantizeLinear", fed("n", 5, dtype="uint16"), F(0.1), np.uint16(77)),
    "dynamic": one_node("DynamicQuantizeLinear", fed("n", "h", 301), outputs=3),
    "matmul": one_node("MatMulInteger", u8("n", "h", 37), small(37, 19), u8(), I8(0)),
    "matmul of uint8": one_node("MatMulInteger", u8("h", 37), stored(U8, 37, 19), U8(3), stored(U8, 19)),
    "matmul of int8": one_node("MatMulInteger", i8("h", 37), small(37, 19), I8(-3), I8(5)),
    "matmul of inputs": one_node("MatMulInteger", u8("n", "h", 9), u8("n", 9, "w"), u8(), u8()),
    "matmul of a vector": one_node("MatMulInteger", u8(9), small(9, 4)),
    "conv": one_node("ConvInteger", IMAGE, stored(U8, 6, 4, 3, 3), U8(7), U8(200), pads=[1, 0, 2, 1]),
    "conv by run-time zero": one_node("ConvInteger", IMAGE, stored(U8, 6, 2, 3, 2), u8(), u8(), group=2, pads=[1] * 4),
    "conv depthwise": one_node("ConvInteger", IMAGE, stored(U8, 4, 1, 3, 3), u8(), U8(9), group=4, pads=[1] * 4),
    "conv of int8": one_node(
        "ConvInteger", i8("n", 4, "h"), small(6, 4, 3), I8(-9), auto_pad="SAME_UPPER", strides=[2]
    ),
}

ROUNDED = {
    "conv": one_node("QLinearConv", IMAGE, *X, small(6, 4, 3, 3), scales(6), I8([0] * 6), *Y, BIAS, pads=[1] * 4),
    "conv of uint8": one_node("QLinearConv", IMAGE, *X, stored(U8, 6, 2, 3, 3), F(0.004), U8(140), *Y, group=2),
    "conv by run-time scale": one_node(
        "QLinearConv", IMAGE, fed(), u8(), small(6, 4, 1, 1), scales(6), I8([0] * 6), *Y, BIAS, strides=[2, 1]
    ),
    "conv, channels last": microsoft(
        "QLinearConv", u8("n", "h", "w", 4), *X, small(6, 4, 3, 3), F(0.01), I8(0), *Y, BIAS, channels_last=1
    ),
    "matmul": one_node("QLinearMatMul", u8("n", "h", 20), *X, small(20, 6), scales(6), I8([0] * 6), *Y),
    "matmul by run-time scale": one_node("QLinearMatMul", u8("h", 20), fed(), u8(), small(20, 6), F(0.01), I8(2), *Y),
    "gemm": microsoft("QGemm", u8("h", 20), *X, small(6, 20), scales(6), I8([0] * 6), BIAS, *Y, transB=1, alpha=0.5),
    "add": microsoft("QLinearAdd", IMAGE, *X, u8(4, 1, 1), F(0.0713), U8(99), *Y),
    "mul": microsoft("QLinearMul", i8("n", 40), *SIGNED, i8(40), F(0.013), I8(4), F(0.07), I8(-20)),
    "sigmoid": microsoft("QLinearSigmoid", IMAGE, *X, F(1 / 256), U8(0)),
    "leaky relu": microsoft("QLinearLeakyRelu", IMAGE, *X, F(0.0213), U8(60), alpha=0.2),
    "softmax": microsoft("QLinearSoftmax", u8("n", "h", 5), *X, F(1 / 256), U8(0), axis=1),
    "softmax-of-opset-11": microsoft("QLinearSoftmax", u8("n", "h", 5), *X, F(1 / 256), U8(0)),
    "concat": microsoft("QLinearConcat", *Y, u8("n", 30), *X, u8("n", 20), *Y, axis=-1),
    "average": microsoft(
        "QLinearAveragePool", IMAGE, *X, F(0.0217), U8(9), kernel_shape=[3, 2], pads=[1, 0, 1, 1], strides=[2, 1]
    ),
    "global average": microsoft(
        "QLinearGlobalAveragePool", u8("n", "h", "w", 40), *X, F(0.0071), U8(90), channels_last=1
    ),
    "where": microsoft("QLinearWhere", fed("n", 40, dtype="bool"), u8("n", 40), *X, u8(40), *Y, F(0.0713), U8(99)),
}
ROUNDED["softmax"].graph.node[0].attribute.append(helper.make_attribute("opset", 13))
ROUNDED["softmax-of-opset-11"].graph.node[0].attribute.append(helper.make_attribute("opset", 11))

FLOAT = {
    "gemm": microsoft("QGemm", u8(20, "h"), *X, small(20, 6), F(0.01), I8(3), BIAS, transA=1),
    "dynamic": microsoft("DynamicQuantizeMatMul", fed("n", "h", 20), small(20, 6), scales(6), small(6), weights(6)),
    "integer": microsoft("MatMulIntegerToFloat", u8("h", 20), small(20, 6), fed(), scales(6), u8(), None, weights(6)),
}


@pytest.mark.parametrize("name", EXACT)
def test_conversions_and_integer_products_equal_onnx_runtime(name, backends):
    for actual, expected in results_beside_oracle(EXACT[name], backends):
        np.testing.assert_array_equal(actual, expected, strict=True)


@pytest.mark.parametrize("name", ROUNDED)
def test_qlinear_operators_differ_from_onnx_runtime_only_at_near_ties(name, backends):
    pairs = list(results_beside_oracle(ROUNDED[name], backends))
    assert all((actual.dtype, actual.shape) == (expected.dtype, expected.shape) for actual, expected in pairs)
    actual, expected = (np.concatenate([array.ravel() for array in side]).astype(int) for side in zip(*pairs))
    assert len(np.unique(expected)) > 20
    assert np.abs(actual - expected).max() <= 1
    assert np.mean(actual != expected) < 0.01


@pytest.mark.parametrize("name", FLOAT)
def test_products_with_float_results_agree_with_onnx_runtime(name, backends):
    for actual, expected in results_beside_oracle(FLOAT[name], backends):
        np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-5, strict=True)


def run(model, backends, **inputs):
    return list(load(model).compile(backends=backends, threads=1).run(inputs).values())


def test_reduce_mean(backends):
    """ONNX Runtime has the schema, but no kernel."""
    x = stored(U8, 3, 7, 5)
    model = microsoft("QLinearReduceMean", u8(3, 7, 5), F(0.5), U8(100), F(0.25), U8(128), axes=[1], keepdims=0)
    expected = np.clip(np.rint((x - 100.0).mean(1) * 2) + 128, 0, 255).astype(U8)
    np.testing.assert_array_equal(run(model, backends, x0=x)[0], expected, strict=True)


def test_the_largest_products_do_not_saturate(backends):
    model = one_node("MatMulInteger", u8(3, 1000), np.tile(I8([127, -128]), (1000, 1)))
    (total,) = run(model, backends, x0=np.full((3, 1000), 255, U8))
    assert total.tolist() == [[255 * 127 * 1000, 255 * -128 * 1000]] * 3


def test_zero_points_may_vary_by_row_and_by_filter(backends):
    """The standard allows both, and ONNX Runtime neither."""
    a, b, a_zero, b_zero = stored(I8, 2, 5, 9), stored(U8, 9, 5), stored(I8, 2, 5, 1), stored(U8, 5)
    expected = (a.astype(int) - a_zero) @ (b.astype(int) - b_zero)
    (total,) = run(one_node("MatMulInteger", i8(2, 5, 9), b, a_zero, b_zero), backends, x0=a)
    np.testing.assert_array_equal(total, expected)
    model = one_node("ConvInteger", i8(2, 9, 5), b.T[:, :, None].copy(), I8(4), b_zero)
    (total,) = run(model, backends, x0=a.swapaxes(1, 2))
    np.testing.assert_array_equal(total.swapaxes(1, 2), (a.astype(int) - 4) @ (b.astype(int) - b_zero))


@pytest.mark.parametrize("x", [floats(0, 0), floats(1, 2.5), floats(-3, -1), floats(-127.5, 0.5, 1.5, 127.5)])
def test_dynamic_quantization_at_its_edges(x, backends):
    model = one_node("DynamicQuantizeLinear", fed("n"), outputs=3)
    for actual, expected in zip(run(model, backends, x0=x), run_oracle(model, {"x0": x}), strict=True):
        np.testing.assert_array_equal(actual, expected, strict=True)


def test_a_qlinear_operator_is_read_as_its_qdq_form():
    model = load(ROUNDED["conv"])
    graph = module_of(model).graph
    assert isinstance(graph.outputs["y0"].op, Quantize)
    read = {node.inputs[0].op.name: node.op.quantization for node in graph.nodes if isinstance(node.op, Dequantize)}
    assert set(read) == {"x0", "x3", "x8"}
    assert read["x8"].scale == tuple(X[0] * scales(6))
    assert model.inputs[0].quantization == dunnock.Quantization(scale=float(X[0]), zero_point=121)
    assert model.outputs[0].quantization == dunnock.Quantization(scale=float(Y[0]), zero_point=130)


def test_ends_show_no_parameters_that_do_not_hold():
    model = from_text(
        """(uint8[2] q, float[2, 2] x) => (float[2] sum, uint8[4, 2] joined, uint8[2, 2] turned, uint8[2, 2] a)
        <float one = {1}, float two = {2}, float[2] both = {1, 2}> {
            first = DequantizeLinear(q, one)  second = DequantizeLinear(q, two)  sum = Add(first, second)
            a = QuantizeLinear(x, one)  b = QuantizeLinear(x, two)  joined = Concat<axis = 0>(a, b)
            c = QuantizeLinear(x, both)  turned = Transpose(c)
        }"""
    )
    ends = load(model).inputs + load(model).outputs
    assert [info.name for info in ends if info.quantization] == ["a"]


@pytest.mark.parametrize(
    ("model", "cause"),
    [
        (one_node("QuantizeLinear", fed(2, 3), scales(4)), "4 scales"),
        (one_node("QuantizeLinear", fed(2, 3), Fed((4,))), "do not fit axis 1"),
        (one_node("QuantizeLinear", fed(2, 3), scales(3), axis=2), "axis 2"),
        (one_node("QuantizeLinear", fed(2, 9), scales(2, 2), block_size=4), "in blocks of 4"),
        (one_node("QuantizeLinear", fed(2), F(1), U8(0), output_dtype=3), "output_dtype is int8"),
        (one_node("QuantizeLinear", fed(2), F(1), output_dtype=1), "give a quantised type"),
        (one_node("DequantizeLinear", u8(2), F(1), I8(0)), "same type"),
        (one_node("DequantizeLinear", fed(2), F(1)), "integer"),
        (one_node("MatMulInteger", u8(2, 3), small(4, 2)), "3 columns"),
        (one_node("ConvInteger", IMAGE, small(6, 4, 3)), "do not fit"),
        (one_node("QLinearConv", IMAGE, *X, small(5, 4, 1, 1), *SIGNED, *Y, BIAS), "its bias"),
        (microsoft("QLinearSigmoid", IMAGE, scales(4), None, *Y), "one scale"),
        (microsoft("QLinearSigmoid", IMAGE, *X, *Y, gain=2), "'gain' is unknown"),
        (microsoft("SparseAttention", IMAGE), "domain 'com.microsoft'"),
    ],
)
def test_a_bad_node_is_refused_by_name(model, cause):
    with pytest.raises(dunnock.DunnockError, match=f"'tested'.*{cause}"):
        load(model)


@pytest.mark.slow
def test_quantized_minilm_is_as_close_to_the_float_one_as_in_onnx_runtime():
    """Its result is chaotic in the last bits of its softmax, so only the mean distance can be compared."""
    path = model_path("minilm_int8")
    runs = dunnock.load(path).compile(threads=1).run, open_oracle(path)
    exact = open_oracle(model_path("minilm"))
    passages, distances = tokenized_passages(20, seed=0), []
    for inputs in ({name: ids[None, :32] for name, ids in zip(passages, row)} for row in zip(*passages.values())):
        distances.append([output_error(run(inputs), exact(inputs)) for run in runs])
    ours, theirs = np.mean(distances, axis=0)
    assert ours <= 1.2 * theirs
