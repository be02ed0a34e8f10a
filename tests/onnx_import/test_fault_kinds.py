"""The places where runtimes give wrong answers, each tested as a kind on the CPU back end alone."""

import math
import random

import numpy as np
import pytest

import dunnock
from tests.onnx_import.models import (
    SIZES,
    assert_matches_oracle,
    fed,
    floats,
    from_text,
    ints,
    load,
    one_node,
    run_oracle,
    sample_inputs,
    weights,
)
from tests.onnx_import.test_operators import CASES

CPU = ["cpu"]


def runner(model):
    session = load(model).compile(backends=CPU, threads=1)
    return lambda *inputs: next(iter(session.run({f"x{i}": x for i, x in enumerate(inputs)}).values()))


# Windows. ONNX Runtime refuses oversized pads, and automatic ones with dilation, so the definition is written out.


def window_places(length, size, stride, dilation, pads, auto_pad, ceil_mode):
    """For each window the positions that it covers, and then the range that the input and its pads fill."""
    span = (size - 1) * dilation + 1
    if auto_pad.startswith("SAME"):
        count = math.ceil(length / stride)
        total = max((count - 1) * stride + span - length, 0)
        pads = (total // 2, total - total // 2)[:: 1 if auto_pad == "SAME_UPPER" else -1]
    else:
        whole = (length + sum(pads) - span) // stride + 1
        is_partial = (length + sum(pads) - span) % stride and whole * stride < length + pads[0]
        count = whole + bool(ceil_mode and is_partial)
    starts = np.arange(count) * stride - pads[0]
    return starts[:, None] + np.arange(size) * dilation, range(-pads[0], length + pads[1])


def drawn_window(seed):
    draw = random.Random(seed)
    size, stride, dilation = draw.randint(1, 4), draw.randint(1, 4), draw.randint(1, 3)
    auto_pad = draw.choice(["NOTSET", "NOTSET", "NOTSET", "SAME_UPPER", "SAME_LOWER"])
    pads = [draw.choice([0, 1, size, size + 2]) if auto_pad == "NOTSET" else 0 for _ in range(2)]
    attributes = {"kernel_shape": [size], "strides": [stride], "dilations": [dilation], "auto_pad": auto_pad}
    return (size, stride, dilation, pads, auto_pad), attributes | ({"pads": pads} if any(pads) else {})


def readings(x, places, fill):
    is_inside = (places >= 0) & (places < x.shape[-1])
    return np.where(is_inside, x[..., places.clip(0, x.shape[-1] - 1)], fill), is_inside


@pytest.mark.parametrize("seed", range(36))
def test_pooling_at_borders(seed):
    (geometry, attributes), counts_pads, ceil_mode = drawn_window(seed), (None, 0, 1)[seed % 3], seed // 3 % 2
    operator, extra = ("MaxPool", {}) if counts_pads is None else ("AveragePool", {"count_include_pad": counts_pads})
    run = runner(one_node(operator, fed(1, 2, "w"), ceil_mode=ceil_mode, opset=22, **attributes, **extra))
    for length in range(10, 15):
        x = weights(1, 2, length) - 3
        places, padded = window_places(length, *geometry, ceil_mode)
        seen, is_inside = readings(x, places, -np.inf if counts_pads is None else 0)
        counts = (np.isin(places, padded) if counts_pads else is_inside).sum(1)
        expected = seen.max(-1) if counts_pads is None else seen.sum(-1) / np.maximum(counts, 1)
        actual, is_defined = run(x), counts > 0
        assert actual.shape == expected.shape
        np.testing.assert_allclose(actual[..., is_defined], expected[..., is_defined], rtol=1e-5)


@pytest.mark.parametrize("seed", range(12))
def test_convolution_with_automatic_padding_stride_and_dilation(seed):
    (size, stride, dilation, *_), attributes = drawn_window(seed)
    auto_pad, filters = ("SAME_UPPER", "SAME_LOWER")[seed % 2], weights(3, 2, size)
    attributes.pop("pads", None)
    run = runner(one_node("Conv", fed(1, 2, "w"), filters, **attributes | {"auto_pad": auto_pad}))
    for length in (1, 2, 9, 10, 11, 12):
        x = weights(1, 2, length)
        seen, _ = readings(x, window_places(length, size, stride, dilation, None, auto_pad, 0)[0], 0)
        np.testing.assert_allclose(run(x), np.einsum("ncpk,ock->nop", seen, filters), atol=1e-5, strict=True)


# Resizing, beyond the modes in test_operators.py.


@pytest.mark.parametrize(
    "attributes",
    [
        {"keep_aspect_ratio_policy": "not_larger"},
        {"keep_aspect_ratio_policy": "not_smaller", "mode": "linear"},
        {"antialias": 1, "mode": "linear"},
        {"mode": "cubic", "exclude_outside": 1, "cubic_coeff_a": -0.5},
    ],
    ids=str,
)
def test_resize_to_sizes(attributes):
    model = one_node("Resize", fed(1, 2, "h", "w"), None, None, ints(5, 4), axes=[2, 3], **attributes)
    assert_matches_oracle(model, CPU)


def test_resizing_bytes_rounds_and_saturates():
    x = np.random.default_rng(0).choice(np.uint8([0, 7, 255]), (1, 1, 6, 7))
    stored, real = (
        one_node("Resize", fed(*x.shape, dtype=dtype), None, floats(1, 1, 2, 2), mode="cubic")
        for dtype in ("uint8", "float32")
    )
    (expected,) = run_oracle(real, {"x0": x.astype(np.float32)})
    assert expected.min() < -1
    np.testing.assert_allclose(runner(stored)(x), expected.clip(0, 255), atol=0.501)


# Indices.

INDEXED = {
    "Gather": lambda: one_node("Gather", fed(3, 4), fed(1, 1, dtype="int64"), axis=1),
    "GatherElements": lambda: one_node("GatherElements", fed(3, 4), fed(1, 1, dtype="int64"), axis=1),
    "GatherND": lambda: one_node("GatherND", fed(4, 3), fed(1, 1, dtype="int64")),
    "ScatterElements": lambda: one_node("ScatterElements", fed(3, 4), fed(1, 1, dtype="int64"), weights(1, 1), axis=1),
    "ScatterND": lambda: one_node("ScatterND", fed(4, 3), fed(1, 1, dtype="int64"), weights(1, 3)),
}


@pytest.mark.parametrize("operator", INDEXED)
def test_an_index_counts_from_either_end_and_never_spills_into_the_next_row(operator):
    model = INDEXED[operator]()
    run, x = runner(model), weights(*load(model).inputs[0].shape)
    for index in range(-4, 4):
        np.testing.assert_array_equal(run(x, ints([index])), run_oracle(model, {"x0": x, "x1": ints([index])})[0])
    for index in (4, -5, 2**32, -(2**63)):
        with pytest.raises(dunnock.DunnockError, match="out of range"):
            run(x, ints([index]))


def test_pads_that_cut_more_than_there_is_are_an_error():
    run = runner(one_node("Pad", fed("w"), ints(-2, -3)))
    assert run(weights(5)).shape == (0,)
    with pytest.raises(dunnock.DunnockError, match="Pad 'tested'"):
        run(weights(4))


# Empty tensors.

NEED_A_SAMPLE = ("reshape-copy-and-infer", "roi-align-10", "roi-align-16")


@pytest.mark.parametrize("name", [name for name in CASES if name not in NEED_A_SAMPLE])
def test_an_empty_batch_gives_the_shape_that_others_lead_to(name):
    model = load(CASES[name])
    two, three = (run_oracle(CASES[name], sample_inputs(model, SIZES[0] | {"n": n})) for n in (2, 3))
    outputs = model.compile(threads=1).run(sample_inputs(model, SIZES[0] | {"n": 0}))
    for actual, small, large in zip(outputs.values(), two, three, strict=True):
        assert actual.shape == tuple(3 * a - 2 * b for a, b in zip(small.shape, large.shape))


def test_an_empty_depth_gives_the_addend():
    run = runner(one_node("Gemm", fed(3, "k"), fed("k", 2), floats(1, 2)))
    np.testing.assert_array_equal(run(weights(3, 0), weights(0, 2)), [[1, 2]] * 3)


# NaN and infinity.

WIDTH = 37
ROWS = fed(WIDTH, 1, WIDTH)
SPECIAL_RULES = {
    "ReduceMax": (one_node("ReduceMax", ROWS, ints(2)), lambda x: x.max(2, keepdims=True)),
    "ReduceMin": (one_node("ReduceMin", ROWS, ints(0)), lambda x: x.min(0, keepdims=True)),
    "ArgMax": (one_node("ArgMax", ROWS, axis=2, keepdims=0), lambda x: x.argmax(2)),
    "ArgMin": (one_node("ArgMin", ROWS, axis=0, keepdims=0), lambda x: x.argmin(0)),
    "GlobalMaxPool": (one_node("GlobalMaxPool", ROWS), lambda x: x.max(2, keepdims=True)),
    "MaxPool": (one_node("MaxPool", ROWS, kernel_shape=[2]), lambda x: np.maximum(x[..., 1:], x[..., :-1])),
    "Relu": (one_node("Relu", ROWS), lambda x: np.maximum(x, 0)),
    "Min": (one_node("Min", ROWS, floats(0.5)), lambda x: np.minimum(x, 0.5)),
    "Sign": (one_node("Sign", ROWS), np.sign),
    "TopK": (one_node("TopK", ROWS, ints(3), outputs=2), lambda x: np.sort(x)[..., :-4:-1]),
    "CumSum": (one_node("CumSum", ROWS, np.int64(2)), lambda x: x.cumsum(2)),
    "LogCumSumExp": (one_node("LogCumSumExp", ROWS, axis=2, opset=29), lambda x: np.logaddexp.accumulate(x, 2)),
    "ReduceLogSumExp": (one_node("ReduceLogSumExp", ROWS, ints(2), keepdims=0), lambda x: np.logaddexp.reduce(x, 2)),
    "Trilu": (one_node("Trilu", fed(WIDTH, 1, WIDTH), np.int64(9)), lambda x: np.triu(x, 9)),
    "Resize": (one_node("Resize", ROWS, None, floats(1, 1, 2)), lambda x: x.repeat(2, 2)),
}


@pytest.mark.parametrize("operator", SPECIAL_RULES)
def test_a_special_value_has_one_rule_whatever_its_position(operator):
    model, meaning = SPECIAL_RULES[operator]
    run = runner(model)
    for special in (np.nan, np.inf, -np.inf):
        x = np.where(np.eye(WIDTH, dtype=bool)[:, None], np.float32(special), weights(*ROWS.shape))
        with np.errstate(invalid="ignore"):
            np.testing.assert_allclose(run(x), meaning(x), atol=1e-5, err_msg=str(special))


@pytest.mark.parametrize("operator", ["Acos", "Acosh", "Asin", "Asinh", "Atan", "Atanh", "Cosh", "Sinh"])
def test_functions_keep_their_precision_and_their_domain(operator):
    x = floats(0, 1e-20, 1e-4, 0.3, 1 - 2**-24, 1, 1 + 2**-23, 3, 19, 21, 89, 1e6, 1e20, 3e38, np.inf, np.nan)
    x = np.concatenate([x, -x])
    with np.errstate(all="ignore"):
        expected = getattr(np, operator.lower().replace("a", "arc", operator[0] == "A"))(x.astype(np.float64))
        np.testing.assert_allclose(runner(one_node(operator, fed(x.size)))(x), expected.astype(np.float32), rtol=2e-6)


# Statistics of values far from zero.

PICTURE, GAIN, BIAS = fed(2, 4, 9, 11), np.ones(4, np.float32), np.zeros(4, np.float32)
STATISTICS = {
    "layer": (one_node("LayerNormalization", PICTURE, np.ones(11, np.float32), epsilon=0.0), (3,)),
    "instance": (one_node("InstanceNormalization", PICTURE, GAIN, BIAS, epsilon=0.0), (2, 3)),
    "group": (one_node("GroupNormalization", PICTURE, GAIN, BIAS, num_groups=1, epsilon=0.0), (1, 2, 3)),
    "mean-variance": (one_node("MeanVarianceNormalization", PICTURE, opset=13), (0, 2, 3)),
    "batch": (one_node("BatchNormalization", PICTURE, GAIN, BIAS, BIAS, GAIN, training_mode=1, outputs=3), (0, 2, 3)),
}


@pytest.mark.parametrize("name", STATISTICS)
def test_statistics_far_from_zero(name):
    model, axes = STATISTICS[name]
    x = weights(*PICTURE.shape) + 10_000  # Their squares are 8 apart, and their variance is 1.
    exact = x.astype(np.float64)
    expected = (exact - exact.mean(axes, keepdims=True)) / exact.std(axes, keepdims=True)
    np.testing.assert_allclose(runner(model)(x), expected, atol=3e-3)


# Ties.


def test_halves_round_to_even_and_casts_toward_zero():
    x = np.concatenate([np.arange(-20, 20, dtype=np.float32) + 0.5, floats(0.49999997, 2**22 + 0.5, 2**23 + 1)])
    np.testing.assert_array_equal(runner(one_node("Round", fed(x.size)))(x), np.rint(x))
    np.testing.assert_array_equal(runner(one_node("Cast", fed(x.size), to=6))(x), np.trunc(x))


@pytest.mark.parametrize("padding", ["zeros", "border", "reflection"])
@pytest.mark.parametrize("aligns", [0, 1])
def test_a_grid_point_halfway_between_two_elements(padding, aligns):
    steps = np.arange(-24, 25, dtype=np.float32) / 8
    inputs = {"x0": weights(1, 1, 1, 5 if aligns else 4), "x1": np.stack([steps, steps * 0], 1)[None, None]}
    operands = [fed(*x.shape) for x in inputs.values()]
    model = one_node("GridSample", *operands, mode="nearest", padding_mode=padding, align_corners=aligns)
    np.testing.assert_array_equal(runner(model)(*inputs.values()), run_oracle(model, inputs)[0])


# Rewrites that are only nearly valid.

NEARLY_VALID = {
    "casts-through-integers": "b = Mul(x, nine)  a = Cast <to = 6> (b)  y = Cast <to = 1> (a)",
    "casts-through-booleans": "b = Relu(x)  a = Cast <to = 9> (b)  y = Cast <to = 1> (a)",
    "casts-that-wrap": "b = Cast <to = 7> (x)  a = Cast <to = 2> (b)  c = Cast <to = 7> (a)  y = Cast <to = 1> (c)",
    "pad-of-nines-before-conv": "a = Pad(x, border, nine)  y = Conv(a, w)",
    "pad-by-reflection-before-conv": 'a = Pad <mode = "reflect"> (x, border)  y = Conv(a, w)',
    "pad-that-cuts-before-conv": "a = Pad(x, cut)  y = Conv <pads = [1, 1, 1, 1]> (a, w)",
    "pad-of-the-batch-before-conv": "a = Pad(x, batch)  y = Conv(a, w, gain)",
    "pad-before-automatic-padding": 'a = Pad(x, border)  y = Conv <auto_pad = "SAME_UPPER", strides = [2, 2]> (a, w)',
    "pad-before-max-pool": "a = Pad(x, border)  y = MaxPool <kernel_shape = [2, 2]> (a)",
    "pad-before-average-pool": "a = Pad(x, border)  y = AveragePool <kernel_shape = [3, 3], pads = [1, 1, 1, 1]> (a)",
    "gain-along-the-width": "a = Conv(x, w)  y = Mul(a, gain)",
    "gain-that-adds-an-axis": "a = Conv(x, w)  b = Unsqueeze(gain, tail)  y = Mul(a, b)",
    "bias-before-a-padded-conv": "a = Add(x, nine)  y = Conv <pads = [1, 1, 1, 1]> (a, w)",
    "ones-that-broadcast": "a = ReduceMax(x, last)  b = Div(gain, gain)  y = Mul(a, b)",
    "a-weight-that-two-scale": "a = Conv(x, w)  b = Mul(a, nine)  r = Relu(x)  c = Conv(r, w)  y = Sub(b, c)",
    "a-result-read-before-its-norm": "a = Conv(x, w)  b = BatchNormalization(a, gain, gain, gain, gain)  y = Add(a, b)",
    "a-number-over-a-conv": "a = Conv(x, w)  b = Abs(a)  c = Add(b, nine)  y = Div(nine, c)",
    "a-layer-norm-of-two-axes": """m = ReduceMean(x, last)  d = Sub(x, m)  s = Mul(d, d)  v = ReduceMean(s, second)
        e = Add(v, nine)  r = Sqrt(e)  y = Div(d, r)""",
    "transposes-round-a-softmax": """a = Transpose <perm = [0, 2, 3, 1]> (x)  b = Softmax <axis = 1> (a)
        y = Transpose <perm = [0, 2, 3, 1]> (b)""",
}


@pytest.mark.parametrize("name", NEARLY_VALID)
def test_a_rewrite_that_is_only_nearly_valid(name):
    filters = ", ".join(map(str, weights(24)))
    model = from_text(f"""(float[n, 2, h, 4] x) => (float[] y) <
        float nine = {{9}}, float[2, 2, 2, 3] w = {{{filters}}}, float[2] gain = {{0.5, 3}},
        int64[8] border = {{0, 0, 1, 0, 0, 0, 2, 1}}, int64[8] cut = {{0, 0, -1, 1, 0, 0, 1, -1}},
        int64[8] batch = {{1, 0, 1, 0, 0, 0, 0, 0}}, int64[4] tail = {{1, 2, 3, 4}},
        int64[1] last = {{-1}}, int64[1] second = {{-2}}
    > {{ {NEARLY_VALID[name]} }}""")
    assert_matches_oracle(model, CPU)


# What real models spend time in.

HEAVY = ("conv", "deconv", "resize", "upsample", "gather", "scatter", "top-k", "cumsum", "attention", "grid-sample")


@pytest.mark.parametrize("name", [name for name in CASES if name.startswith(HEAVY)])
def test_heavy_operators_need_no_reference(name):
    model = load(CASES[name])
    inputs = sample_inputs(model, SIZES[0])
    outputs = model.compile(backends=CPU, threads=1).run(inputs)
    np.testing.assert_allclose(outputs["y0"], run_oracle(CASES[name], inputs)[0], rtol=1e-4, atol=1e-5)
