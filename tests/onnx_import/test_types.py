"""Narrow element types: their rounding, and what may and may not be done to a chain of casts."""

import pickle

import ml_dtypes
import numpy as np
import pytest
from onnx import TensorProto, helper, numpy_helper

import dunnock
from tests.onnx_import.models import fed, floats, from_text, ints, load, one_node, run_oracle, weights

INF, NAN = np.inf, np.nan
HALVES = ["float16", "bfloat16"]
FLOAT8 = ["float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz"]
SMALL = [*FLOAT8, "float8_e8m0fnu", "float4_e2m1fn", "int4", "uint4", "int2", "uint2"]


def code_of(name):
    return helper.np_dtype_to_tensor_dtype(np.dtype(name))


def run(model, backends, *inputs):
    loaded = load(model)
    feed = {info.name: x for info, x in zip(loaded.inputs, inputs, strict=True)}
    return list(loaded.compile(backends=backends, threads=1).run(feed).values())


def cast(x, name, backends, opset=25, **attributes):
    model = one_node("Cast", fed("n", dtype=x.dtype.name), to=code_of(name), opset=opset, **attributes)
    (result,) = run(model, backends, x)
    assert result.dtype == name
    return result


def every_value(name):
    dtype = np.dtype(name)
    return np.arange(2 ** ml_dtypes.finfo(dtype).bits, dtype=f"u{dtype.itemsize}").view(dtype)


def assert_same(actual, expected):
    with np.errstate(invalid="ignore"):
        actual, expected = np.asarray(actual).astype(np.float64), np.asarray(expected).astype(np.float64)
    np.testing.assert_array_equal(actual, expected)
    np.testing.assert_array_equal(np.signbit(actual[actual == 0]), np.signbit(expected[expected == 0]))


@pytest.mark.parametrize("name", HALVES)
def test_every_half_widens_exactly(name, backends):
    assert_same(cast(every_value(name), "float32", backends), every_value(name))


@pytest.mark.parametrize("source", ["float32", "float64"])
@pytest.mark.parametrize("name", [*HALVES, *FLOAT8, "float4_e2m1fn"])
def test_every_tie_goes_to_even_and_its_neighbours_do_not(name, source, backends):
    """From float64, rounding by way of float32 would make ties of the neighbours."""
    with np.errstate(invalid="ignore"):
        values = every_value(name).astype(np.float64)
    values = values[np.isfinite(values) & ~np.signbit(values)]
    low, high = values[:-1], values[1:]
    ties = ((low + high) / 2).astype(source)
    x = np.concatenate([np.nextafter(ties, -INF), ties, np.nextafter(ties, INF)])
    expected = np.concatenate([low, np.where(np.arange(len(low)) % 2, high, low), high])
    actual = cast(np.concatenate([x, -x]), name, backends).astype(np.float64)
    np.testing.assert_array_equal(actual, np.concatenate([expected, -expected]))


@pytest.mark.parametrize(
    ("name", "attributes", "x", "expected"),
    [
        ("float16", {}, [65519, 65520, -1e30, INF, NAN, -1e-30], [65504, INF, -INF, INF, NAN, -0.0]),
        ("bfloat16", {}, [3.4e38, -3.4e38, NAN, -0.0], [INF, -INF, NAN, -0.0]),
        ("float8_e4m3fn", {}, [465, -1e9, INF, NAN, -0.0], [448, -448, 448, NAN, -0.0]),
        ("float8_e4m3fn", {"saturate": 0}, [464, 465, -INF, NAN], [448, NAN, NAN, NAN]),
        ("float8_e5m2", {}, [1e9, -INF, NAN], [57344, -57344, NAN]),
        ("float8_e5m2", {"saturate": 0}, [61439, 61440, -INF, NAN], [57344, INF, -INF, NAN]),
        ("float8_e4m3fnuz", {}, [1e9, -INF, NAN, -0.0], [240, -240, NAN, 0]),
        ("float8_e4m3fnuz", {"opset": 21}, [1e9, -INF], [240, NAN]),
        ("float8_e5m2fnuz", {"saturate": 0}, [1e9, INF, -0.0], [NAN, NAN, 0]),
        ("float4_e2m1fn", {}, [7, -INF], [6, -6]),
        ("float8_e8m0fnu", {}, [1, 1.1, 0, INF, NAN], [1, 2, 2.0**-127, 2.0**127, NAN]),
        ("float8_e8m0fnu", {"round_mode": "down"}, [1, 1.9], [1, 1]),
        ("float8_e8m0fnu", {"round_mode": "nearest"}, [1.49, 1.5, 3], [1, 2, 4]),
        ("float8_e8m0fnu", {"saturate": 0}, [0, 3e38, INF], [NAN, NAN, NAN]),
        ("int4", {}, [0.5, 1.5, -2.5, 8, -9], [0, 2, -2, -8, 7]),
        ("uint2", {}, [2.5, 4, -1], [2, 0, 3]),
    ],
)
def test_the_ends_of_each_range(name, attributes, x, expected, backends):
    assert_same(cast(floats(*x), name, backends, **attributes), expected)


@pytest.mark.parametrize("name", HALVES)
def test_a_nan_with_only_low_bits_stays_nan(name, backends):
    x = np.array([0x7F800001, 0xFF800001, 0x7FFFFFFF, 0xFFFFFFFF], np.uint32).view(np.float32)
    assert_same(cast(x, name, backends), [NAN] * 4)


def test_a_wide_integer_is_rounded_once(backends):
    tie = 2**60 + 2**52
    assert_same(cast(ints(tie, tie + 1, -tie - 1), "bfloat16", backends), [2**60, 2**60 + 2**53, -(2**60) - 2**53])


@pytest.mark.parametrize("is_stored", [False, True], ids=["fed", "stored"])
@pytest.mark.parametrize(
    ("source", "narrow", "x", "expected"),
    [
        ("float32", "float16", [2049, 1e5, 1e-9], [2048, INF, 0]),
        ("float32", "bfloat16", [257, 259], [256, 260]),
        ("float32", "float8_e4m3fn", [17, 1000], [16, 448]),
        ("float32", "int32", [1.9, -1.9], [1, -1]),
        ("float32", "bool", [0, -3], [0, 1]),
        ("float64", "float32", [2**24 + 1], [2**24]),
        ("float16", "bfloat16", [257], [256]),
        ("bfloat16", "float16", [2**20], [INF]),
        ("int64", "float16", [2049], [2048]),
        ("int64", "int32", [2**32 + 5], [5]),
        ("int32", "uint8", [-1, 256], [255, 0]),
        ("int8", "int4", [8, 17], [-8, 1]),
    ],
)
def test_a_cast_through_a_narrower_type_is_not_merged_away(source, narrow, x, expected, is_stored, backends):
    x = np.array(x).astype(source)
    model = one_node("Cast", x if is_stored else fed("n", dtype=source), to=code_of(narrow), opset=25)
    model.graph.node[0].output[0] = "narrow"
    model.graph.node.append(helper.make_node("Cast", ["narrow"], ["y0"], to=code_of(source)))
    assert_same(run(model, backends, *([] if is_stored else [x]))[0], expected)


def test_half_arithmetic_keeps_float32_until_it_leaves_its_type(backends):
    model = from_text("""(float16[1] a, float16[1] b) => (kept, sum, wide, same, cut) {
        sum = Add(a, b)
        kept = Sub(sum, a)
        wide = Cast<to=1>(sum)
        same = Equal(sum, a)
        again = Cast<to=10>(sum)
        cut = Sub(again, a)
    }""")
    assert_same(run(model, backends, np.float16([2048]), np.float16([1])), [[1], [2048], [2048], [True], [0]])


def test_halves_are_rounded_before_a_function_that_jumps(backends):
    model = from_text("""(float16[1] a, float16[1] b) => (float16[1] y) {
        product = Mul(a, b)
        y = Floor(product)
    }""")
    a, b = np.float16([30]), np.float16([0.1])
    assert_same(run(model, backends, a, b)[0], np.floor(a * b))


def in_type(operands, name):
    return [x.astype(name) if x.dtype == np.float32 else x for x in operands]


HALF_NODES = {
    "Conv": ([weights(1, 5, 6, 7), weights(4, 5, 3, 3), weights(4)], {}),
    "Gemm": ([weights(3, 70), weights(70, 5), weights(5)], {"alpha": 0.25}),
    "Softmax": ([weights(3, 70)], {}),
    "ReduceL2": ([weights(3, 700) * 300, ints(1)], {}),
    "ReduceMax": ([weights(3, 70), ints(1)], {}),
    "MaxPool": ([weights(1, 3, 6, 7)], {"kernel_shape": [3, 3], "pads": [1] * 4}),
    "Resize": ([weights(1, 3, 4, 5), ints(), ints(), ints(1, 3, 7, 9)], {"mode": "linear"}),
    "Gather": ([weights(9, 5), ints(8, 0, -2)], {}),
    "LSTM": ([weights(4, 1, 3), weights(1, 20, 3), weights(1, 20, 5)], {"hidden_size": 5}),
}


@pytest.mark.parametrize("name", HALVES)
@pytest.mark.parametrize("operator", HALF_NODES)
def test_halves_run_on_the_cpu_alone_and_are_rounded_once(operator, name):
    operands, attributes = HALF_NODES[operator]
    x, *stored = in_type(operands, name)

    def model_in(dtype):
        others = [(y.astype(dtype) if y.dtype == name else y) if y.size else None for y in stored]
        return one_node(operator, fed(*x.shape, dtype=dtype), *others, **attributes)

    (actual,) = run(model_in(name), ["cpu"], x)
    (expected,) = run_oracle(model_in("float32"), {"x0": x.astype(np.float32)})
    assert actual.dtype == name
    np.testing.assert_allclose(actual.astype(np.float32), expected, float(ml_dtypes.finfo(name).eps) / 2, 1e-5)


@pytest.mark.parametrize("is_raw", [False, True], ids=["listed", "raw"])
@pytest.mark.parametrize("name", [*HALVES, *SMALL])
def test_stored_tensors_of_an_odd_length(name, is_raw):
    data = np.array([1, 0, 1, 1, -2 if name.startswith("int") else 2]).astype(name)
    data[1] = data[-1] if name == "float8_e8m0fnu" else data[1]
    model = one_node("Identity", data, opset=25)
    if not is_raw:
        model.graph.initializer[0].CopyFrom(helper.make_tensor("x0", code_of(name), [5], data.astype(np.float32)))
    read = pickle.loads(pickle.dumps(load(model))).weights["x0"]
    assert read.dtype == name
    assert_same(read, data)


@pytest.mark.parametrize("name", ["bfloat16", *SMALL])
def test_narrow_types_are_moved_on_the_cpu(name):
    x = np.random.default_rng(0).integers(0, 4, (3, 19)).astype(name)
    model = one_node("Pad", fed(3, 19, dtype=name), ints(0, 1, 1, 2), np.ones((), name), opset=25)
    assert_same(run(model, ["cpu"], x)[0], np.pad(x.astype(np.float32), [(0, 1), (1, 2)], constant_values=1))


@pytest.mark.parametrize("name", SMALL)
def test_small_types_have_no_arithmetic(name):
    with pytest.raises(dunnock.DunnockError, match=name):
        load(one_node("Add", fed(2, dtype=name), fed(2, dtype=name), opset=25))


@pytest.mark.parametrize("block", [0, 4])
@pytest.mark.parametrize("name", ["int4", "uint4", "int8"])
def test_quantizing_agrees_with_the_oracle_at_ties_and_limits(name, block, backends):
    """The last block is short."""
    x = (np.arange(-45, 45, dtype=np.float32) / 4).reshape(9, 10)
    shape = (9, 3) if block else (10,)
    scale, zero = np.resize(floats(0.5, 1, 0.25, 0.3), shape), np.resize([0, 3, 1], shape).astype(name)
    model = one_node("QuantizeLinear", fed(9, 10), scale, zero, block_size=block)
    model.graph.node[0].output[0] = "q"
    model.graph.node.append(helper.make_node("DequantizeLinear", ["q", "x1", "x2"], ["y0"], block_size=block))
    np.testing.assert_array_equal(run(model, backends, x)[0], run_oracle(model, {"x0": x})[0], strict=True)


@pytest.mark.parametrize("name", ["int4", "uint2", "float8_e4m3fn", "float4_e2m1fn"])
def test_small_weights_in_blocks_need_only_the_cpu(name):
    rng = np.random.default_rng(0)
    codes, scale, x = rng.integers(0, 4, (1024, 520)).astype(name), np.abs(weights(32, 520)), weights(2, 1024)
    model = one_node("MatMul", fed(2, 1024), codes, opset=25)
    model.graph.initializer.append(numpy_helper.from_array(scale, "scale"))
    model.graph.node[0].input[1] = "real"
    model.graph.node.insert(0, helper.make_node("DequantizeLinear", ["x1", "scale"], ["real"], axis=0, block_size=32))
    expected = x @ (codes.astype(np.float64) * scale.repeat(32, axis=0))
    np.testing.assert_allclose(run(model, ["cpu"], x)[0], expected, rtol=1e-4, atol=1e-3)


def test_bit_casts_keep_every_bit(backends):
    bits = np.arange(2**16, dtype=np.uint16)
    model = one_node("BitCast", fed("n", dtype="uint16"), to=TensorProto.FLOAT16, opset=26)
    model.graph.node[0].output[0] = "half"
    model.graph.node.append(helper.make_node("BitCast", ["half"], ["y0"], to=TensorProto.INT16))
    np.testing.assert_array_equal(run(model, backends, bits)[0], bits.view(np.int16), strict=True)


@pytest.mark.parametrize("name", [*HALVES, *SMALL])
def test_a_saved_model_keeps_its_types_and_its_results(name, tmp_path):
    stored = np.abs(weights(3, 5)).astype(name)
    if name in HALVES:
        model, x = one_node("MatMul", fed(2, 3, dtype=name), stored), weights(2, 3).astype(name)
    else:
        model, x = one_node("CastLike", fed(2, 3), stored, saturate=0, opset=25), weights(2, 3) * 1e3
    load(model).save(tmp_path / "saved.onnx")
    saved = dunnock.load(tmp_path / "saved.onnx").compile().run({"x0": x})["y0"]
    assert saved.dtype == name
    assert_same(saved, run(model, ["reference"], x)[0])
