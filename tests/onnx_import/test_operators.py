"""Single operators against ONNX Runtime: old opsets, awkward attributes and dynamic dimensions."""

import itertools

import numpy as np
import pytest

from dunnock.api.model import module_of
from dunnock.ops.primitives.convolution import Conv
from dunnock.passes.pipeline import decompose_all
from tests.onnx_import.models import assert_matches_oracle, fed, floats, ints, load, one_node, weights

IMAGE = fed("n", 4, "h", "w")
ROWS = fed("n", "h", 6)
END = 2**63 - 1
REGIONS = np.float32([[0.3, 1.2, 4.5, 6.1], [-2, 3, 14, 3.4]])
CHANNEL_PARAMETERS = (weights(4), weights(4) * 2, weights(4) - 1, np.abs(weights(4)))

CASES = {
    "conv-uneven-pads": one_node("Conv", IMAGE, weights(6, 4, 3, 2), weights(6), pads=[0, 1, 2, 0], strides=[2, 1]),
    "conv-grouped-dilated": one_node("Conv", IMAGE, weights(6, 2, 3, 3), group=2, dilations=[2, 1], opset=7),
    "conv-same-upper": one_node("Conv", IMAGE, weights(4, 1, 4, 3), group=4, auto_pad="SAME_UPPER", strides=[2, 3]),
    "conv-same-lower": one_node("Conv", IMAGE, weights(2, 4, 2, 3), auto_pad="SAME_LOWER", strides=[1, 2]),
    "conv-same-stride-over-kernel": one_node("Conv", IMAGE, weights(2, 4, 1, 1), auto_pad="SAME_UPPER", strides=[2, 2]),
    "conv-1d": one_node("Conv", fed("n", 3, "w"), weights(2, 3, 3), auto_pad="VALID"),
    "conv-3d": one_node("Conv", fed("n", 2, 4, "h", "w"), weights(3, 2, 2, 3, 1), pads=[1, 0, 0, 0, 1, 1]),
    "conv-run-time-weights": one_node("Conv", IMAGE, fed(3, 4, 3, 3), fed(3)),
    "deconv-grouped": one_node("ConvTranspose", IMAGE, weights(4, 3, 4, 3), weights(6), group=2, strides=[2, 3]),
    "deconv-same-upper": one_node("ConvTranspose", IMAGE, weights(4, 2, 3, 4), auto_pad="SAME_UPPER", strides=[2, 2]),
    "deconv-same-lower": one_node("ConvTranspose", IMAGE, weights(4, 2, 3, 4), auto_pad="SAME_LOWER", strides=[2, 1]),
    "deconv-3d": one_node("ConvTranspose", fed("n", 2, 3, "h", "w"), weights(2, 3, 2, 3, 2), strides=[2, 2, 1]),
    "max-pool-same": one_node("MaxPool", IMAGE, kernel_shape=[3, 2], strides=[2, 2], auto_pad="SAME_LOWER", opset=8),
    "max-pool-dilated": one_node("MaxPool", IMAGE, kernel_shape=[2, 2], dilations=[3, 2], strides=[2, 3], ceil_mode=1),
    "max-pool-valid-ceil": one_node(
        "MaxPool", IMAGE, kernel_shape=[2, 2], strides=[2, 2], auto_pad="VALID", ceil_mode=1
    ),
    "max-pool-uint8": one_node("MaxPool", fed("n", 2, "h", "w", dtype="uint8"), kernel_shape=[2, 2], pads=[1, 1, 1, 1]),
    "average-pool-7": one_node("AveragePool", IMAGE, kernel_shape=[3, 3], pads=[1, 0, 2, 1], opset=7),
    "average-pool-same-counted": one_node(
        "AveragePool", IMAGE, kernel_shape=[3, 3], strides=[2, 2], auto_pad="SAME_UPPER", count_include_pad=1
    ),
    "average-pool-dilated-overhang": one_node(
        "AveragePool", IMAGE, kernel_shape=[3, 2], strides=[3, 3], dilations=[2, 2], ceil_mode=1, count_include_pad=1
    ),
    "global-average-pool": one_node("GlobalAveragePool", IMAGE),
    "global-max-pool": one_node("GlobalMaxPool", ROWS),
    "softmax-11-flattens": one_node("Softmax", IMAGE, opset=11),
    "softmax-13-does-not": one_node("Softmax", IMAGE, axis=1, opset=13),
    "log-softmax-9": one_node("LogSoftmax", IMAGE, axis=2, opset=9),
    "hardmax-11": one_node("Hardmax", ROWS, opset=11),
    "batch-norm-7": one_node("BatchNormalization", IMAGE, *CHANNEL_PARAMETERS, spatial=1, momentum=0.9, opset=7),
    "batch-norm-matrix": one_node("BatchNormalization", fed("n", 4), *CHANNEL_PARAMETERS, epsilon=0.1),
    "instance-norm": one_node("InstanceNormalization", IMAGE, *CHANNEL_PARAMETERS[:2]),
    "group-norm": one_node("GroupNormalization", IMAGE, *CHANNEL_PARAMETERS[:2], num_groups=2),
    "layer-norm-statistics": one_node("LayerNormalization", ROWS, weights(6), outputs=3),
    "rms-norm": one_node("RMSNormalization", ROWS, weights(6), opset=23),
    "lp-norm": one_node("LpNormalization", ROWS, axis=1, p=1),
    "lrn": one_node("LRN", IMAGE, size=3, alpha=0.5),
    "clip-attributes": one_node("Clip", ROWS, min=-0.5, max=0.25, opset=9),
    "clip-upper-only": one_node("Clip", ROWS, None, np.float32(0.5), opset=11),
    "prelu-per-channel": one_node("PRelu", IMAGE, weights(4, 1, 1), opset=9),
    "celu-negative-alpha": one_node("Celu", ROWS, alpha=-2.0, opset=12),
    "integer-division": one_node("Div", fed("n", 3, dtype="int64"), ints(2, -2, 3)),
    "power-integer-exponent": one_node("Pow", ROWS, ints(3)),
    "gemm-7": one_node(
        "Gemm", fed(5, "n"), weights(3, 5), weights(3), transA=1, transB=1, alpha=2.0, beta=0.5, opset=7
    ),
    "matmul-vector": one_node("MatMul", ROWS, weights(6)),
    "matmul-broadcast": one_node("MatMul", fed("n", 1, "h", "w"), fed(3, "w", 2)),
    "einsum-attention": one_node("Einsum", fed("n", "h", 2, 3), fed("n", "w", 2, 3), equation="bqhd,bkhd->bhqk"),
    "einsum-ellipsis-implicit": one_node("Einsum", IMAGE, fed("w", 3), equation="...j,jk"),
    "einsum-three": one_node("Einsum", fed("n", 3), fed(3, "h", 2), fed("n", "h"), equation="ij,jkl,ik->li"),
    "attention-causal": one_node("Attention", *[fed("n", 2, "h", 4)] * 3, is_causal=1, opset=23),
    "attention-packed-heads": one_node(
        "Attention", fed("n", "h", 8), *[fed("n", "w", 4)] * 2, q_num_heads=2, kv_num_heads=1, opset=23
    ),
    "reduce-mean-attribute": one_node("ReduceMean", IMAGE, axes=[-1, 2], keepdims=0, opset=13),
    "reduce-sum-11": one_node("ReduceSum", IMAGE, axes=[0], opset=11),
    "reduce-log-sum-exp-all": one_node("ReduceLogSumExp", IMAGE),
    "arg-max-last-tie": one_node("ArgMax", fed("n", "h", dtype="int32"), axis=1, select_last_index=1),
    "cumsum": one_node("CumSum", ROWS, np.int64(1)),
    "cumsum-reversed-exclusive": one_node("CumSum", fed("n", "w", dtype="int64"), np.int32(-1), reverse=1, exclusive=1),
    "reshape-copy-and-infer": one_node("Reshape", IMAGE, ints(0, 2, -1)),
    "flatten": one_node("Flatten", IMAGE, axis=-1),
    "squeeze-attribute": one_node("Squeeze", fed("n", 1, 1), axes=[-1], opset=11),
    "unsqueeze-attribute": one_node("Unsqueeze", ROWS, axes=[4, 0], opset=9),
    "split-attribute": one_node("Split", IMAGE, axis=1, split=[1, 3], outputs=2, opset=11),
    "split-uneven": one_node("Split", IMAGE, axis=2, num_outputs=3, outputs=3),
    "slice-attributes": one_node("Slice", IMAGE, starts=[1, -4], ends=[END, -1], axes=[2, 3], opset=9),
    "expand": one_node("Expand", fed("n", 1, "w"), ints(2, 1, 3, 1)),
    "tile": one_node("Tile", ROWS, ints(2, 1, 3)),
    "pad-attributes": one_node("Pad", ROWS, pads=[0, 1, 2, 0, 3, 0], value=1.5, opset=10),
    "depth-to-space-dcr": one_node("DepthToSpace", fed("n", 8, "h", "w"), blocksize=2, opset=9),
    "depth-to-space-crd": one_node("DepthToSpace", fed("n", 18, "h", "w"), blocksize=3, mode="CRD"),
    "space-to-depth": one_node("SpaceToDepth", fed("n", 3, 4, 6), blocksize=2),
    "gather-negative": one_node("Gather", IMAGE, fed("n", 2, dtype="int32"), axis=-2),
    "gather-elements": one_node("GatherElements", ROWS, fed("n", "w", 4, dtype="int64"), axis=1),
    "gather-nd-batched": one_node("GatherND", IMAGE, fed("n", 5, 2, dtype="int64"), batch_dims=1),
    "scatter-nd": one_node("ScatterND", fed(4, 3, "w"), ints([3, 0], [-3, 2]), fed(2, "w")),
    "trilu": one_node("Trilu", IMAGE, np.int64(-1), upper=0),
    "one-hot": one_node("OneHot", fed("n", "h", dtype="int64"), np.int64(4), floats(-1, 2), axis=1),
    "dropout-7": one_node("Dropout", ROWS, ratio=0.3, opset=7),
    "upsample-7": one_node("Upsample", IMAGE, scales=[1.0, 1.0, 2.0, 3.0], opset=7),
    "upsample-9-linear": one_node("Upsample", IMAGE, floats(1, 1, 2, 1.5), mode="linear", opset=9),
    "resize-10-shrinks": one_node("Resize", IMAGE, floats(1, 1, 0.6, 0.7), opset=10),
    "resize-11-empty-scales": one_node("Resize", fed(1, 2, "h", "w"), floats(), floats(), ints(1, 2, 9, 4), opset=11),
    "resize-channels-last": one_node("Resize", fed("n", "h", "w", 3), None, floats(1, 2, 2, 1), mode="linear"),
    "resize-symmetric": one_node(
        "Resize",
        IMAGE,
        None,
        floats(1, 1, 0.6, 2.3),
        mode="linear",
        coordinate_transformation_mode="half_pixel_symmetric",
    ),
    "resize-antialias": one_node("Resize", IMAGE, None, floats(1, 1, 0.5, 0.4), mode="linear", antialias=1),
    "resize-crop": one_node(
        "Resize",
        IMAGE,
        floats(0, 0, -0.21, 0.3, 1, 1, 0.83, 1.17),
        floats(1, 1, 3, 2),
        mode="linear",
        coordinate_transformation_mode="tf_crop_and_resize",
        extrapolation_value=7.0,
    ),
    "max-pool-indices": one_node("MaxPool", IMAGE, kernel_shape=[3, 2], pads=[1, 0, 1, 1], strides=[2, 2], outputs=2),
    "max-pool-indices-of-ties-by-column": one_node(
        "MaxPool", fed("n", 2, "h", "w", dtype="int8"), kernel_shape=[2, 3], storage_order=1, outputs=2
    ),
    "global-lp-pool": one_node("GlobalLpPool", IMAGE, p=3),
    "batch-norm-by-element-7": one_node(
        "BatchNormalization", fed("n", 2, 3), *[weights(2, 3)] * 3, np.abs(weights(2, 3)), spatial=0, opset=7
    ),
    "batch-norm-training": one_node(
        "BatchNormalization", IMAGE, *CHANNEL_PARAMETERS, training_mode=1, momentum=0.8, outputs=3, opset=15
    ),
    "mean-variance-9": one_node("MeanVarianceNormalization", IMAGE, opset=9),
    "einsum-diagonal": one_node("Einsum", fed("h", "n", "h"), fed("h", 3), equation="iji,ik->kj"),
    "top-k-9": one_node("TopK", ROWS, k=3, axis=1, outputs=2, opset=9),
    "top-k-smallest-ties": one_node("TopK", fed("n", "h", dtype="int32"), ints(4), largest=0, outputs=2),
    "scatter-9": one_node("Scatter", ROWS, fed("n", 1, 6, dtype="int64"), fed("n", 1, 6), axis=1, opset=9),
    "scatter-elements-add": one_node(
        "ScatterElements", ROWS, fed("n", "w", 4, dtype="int32"), fed("n", "w", 4), axis=-2, reduction="add"
    ),
    "scatter-nd-max": one_node("ScatterND", fed("h", "w", 3), fed(4, 2, dtype="int64"), fed(4, 3), reduction="max"),
    "reverse-sequence": one_node("ReverseSequence", fed("h", 3, "w"), ints(1, 7, 4), opset=10),
    "bit-shift": one_node("BitShift", fed("n", 3, dtype="uint32"), np.uint32([0, 5, 31]), direction="RIGHT", opset=11),
    "determinant": one_node("Det", fed("n", 4, 4), opset=11),
    "col2im": one_node("Col2Im", fed("n", 12, 9), ints(5, 4), ints(3, 2), strides=[2, 1], pads=[1, 0, 1, 0]),
    "grid-sample-16": one_node("GridSample", IMAGE, fed("n", 3, "w", 2), mode="bilinear", opset=16),
    "grid-sample-cubic-reflected": one_node(
        "GridSample", IMAGE, fed("n", 3, 5, 2), mode="cubic", padding_mode="reflection", align_corners=1
    ),
    "grid-sample-3d-nearest": one_node(
        "GridSample", fed("n", 2, 3, "h", "w"), fed("n", 2, 3, 2, 3), mode="nearest", padding_mode="border"
    ),
    "affine-grid": one_node("AffineGrid", fed(2, 2, 3), ints(2, 1, 4, 5)),
    "roi-align-10": one_node("RoiAlign", IMAGE, REGIONS, ints(0, 0), output_height=2, output_width=3, opset=10),
    "roi-align-16": one_node("RoiAlign", IMAGE, REGIONS, ints(0, 0), sampling_ratio=2, spatial_scale=1.5, opset=16),
    "dft-17": one_node("DFT", fed("n", 6, "w", 1), onesided=1, opset=17),
    "stft of two axes": one_node("STFT", fed("n", "h"), np.int64(2), weights(4), opset=17),
    "stft": one_node("STFT", fed("n", "h", 1), np.int64(2), weights(4), opset=17),
}


@pytest.mark.parametrize("model", CASES.values(), ids=list(CASES))
def test_operator(model, backends):
    assert_matches_oracle(model, backends)


@pytest.mark.parametrize(
    ("size", "stride", "dilation", "pads", "extra"),
    [
        (2, 2, 1, [0, 0], 0),
        (4, 2, 1, [1, 1], 0),
        (3, 2, 1, [1, 1], 1),
        (3, 1, 1, [1, 0], 0),
        (1, 3, 1, [0, 0], 2),
        (3, 2, 2, [3, 0], 1),
        (2, 3, 3, [0, 2], 0),
        (3, 1, 4, [5, 2], 0),
        (3, 2, 5, [1, 4], 1),
        (2, 3, 7, [7, 0], 2),
        (2, 2, 1, [3, 4], 0),
    ],
)
def test_transposed_convolution(size, stride, dilation, pads, extra, backends):
    attributes = {"strides": [stride], "dilations": [dilation], "pads": pads, "output_padding": [extra]}
    assert_matches_oracle(one_node("ConvTranspose", fed("n", 3, "w"), weights(3, 2, size), **attributes), backends)


@pytest.mark.parametrize("stride", [1, 2])
def test_a_transposed_convolution_does_not_multiply_the_gaps_of_its_dilation(stride):
    model = load(one_node("ConvTranspose", fed(1, 1, 3), weights(1, 1, 2), strides=[stride], dilations=[65537]))
    sizes = [
        node.op.window[0].size for node in decompose_all(module_of(model).graph).nodes if isinstance(node.op, Conv)
    ]
    assert sizes == [2]


@pytest.mark.parametrize(("size", "stride", "pads"), [(3, 2, [0, 0]), (2, 2, [1, 1]), (3, 3, [1, 2]), (1, 3, [0, 0])])
@pytest.mark.parametrize("counted", [None, 0, 1])
def test_ceil_mode(size, stride, pads, counted, backends):
    operator, attributes = ("MaxPool", {}) if counted is None else ("AveragePool", {"count_include_pad": counted})
    attributes |= {"kernel_shape": [size], "strides": [stride], "pads": pads, "ceil_mode": 1}
    assert_matches_oracle(one_node(operator, fed("n", 2, "w"), opset=22, **attributes), backends)


@pytest.mark.parametrize("step", [1, 2, -1, -3])
def test_slice_bounds(step):
    x = np.arange(9, dtype=np.float32)
    for start, end in itertools.product([0, 1, 6, -1, -6, END], [0, 2, 7, -2, -7, END, -END]):
        model = load(one_node("Slice", fed("w"), ints(start), ints(end), ints(0), ints(step)))
        session = model.compile(backends=["reference"])
        for length in (0, 1, 6, 9):
            # Going backward, ONNX moves a start that lies before the axis onto it; NumPy gives nothing.
            expected = x[:length][max(start, -length) : end : step]
            np.testing.assert_array_equal(session.run({"x0": x[:length]})["y0"], expected, f"{start}:{end} of {length}")


@pytest.mark.parametrize("mode", ["constant", "reflect", "edge", "wrap"])
@pytest.mark.parametrize("pads", [(2, 1, 3, 4), (-1, 2, 1, -1)], ids=["grows", "cuts"])
def test_pad(mode, pads, backends):
    assert_matches_oracle(one_node("Pad", IMAGE, ints(*pads), None, ints(2, -1), mode=mode), backends)


@pytest.mark.parametrize("transformation", ["half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric"])
@pytest.mark.parametrize("mode", ["round_prefer_floor", "round_prefer_ceil", "floor", "ceil", "linear", "cubic"])
@pytest.mark.parametrize("target", [(floats(1, 1, 2, 3), None), (None, ints(1, 2, 15, 3))], ids=["scales", "sizes"])
def test_resize(transformation, mode, target, backends):
    attributes = {"mode": mode} if mode in ("linear", "cubic") else {"nearest_mode": mode}
    model = one_node(
        "Resize", fed(1, 2, "h", "w"), None, *target, coordinate_transformation_mode=transformation, **attributes
    )
    assert_matches_oracle(model, backends)


@pytest.mark.parametrize(
    ("operator", "meaning"),
    [
        ("Softplus", lambda x: np.logaddexp(0, x)),
        ("Mish", lambda x: x * np.tanh(np.logaddexp(0, x))),
        ("Elu", lambda x: np.where(x < 0, np.expm1(np.minimum(x, 0)), x)),
        ("Softsign", lambda x: x / (1 + np.abs(x))),
    ],
)
def test_activations_keep_relative_precision_at_the_extremes(operator, meaning, backends):
    x = floats(-1e30, -60, -20, -1e-3, -1e-12, 0, 1e-12, 1e-3, 20, 200, 1e30)
    actual = load(one_node(operator, fed(x.size))).compile(backends=backends).run({"x0": x})["y0"]
    np.testing.assert_allclose(actual, meaning(x.astype(np.float64)), rtol=1e-5, atol=1e-30)


def test_float16_means_do_not_overflow(backends):
    x = np.full((1, 2, 40, 40), 100, np.float16)
    model = load(one_node("GlobalAveragePool", fed(*x.shape, dtype="float16")))
    np.testing.assert_array_equal(model.compile(backends=backends).run({"x0": x})["y0"], x[..., :1, :1], strict=True)


@pytest.mark.parametrize("dtype", [np.int32, np.int64])
def test_integer_powers_with_the_lowest_exponents(dtype):
    lowest = np.iinfo(dtype).min
    model = one_node("Pow", fed(4, 1, dtype=dtype), np.array([lowest, lowest + 1], dtype))
    (found,) = load(model).compile().run({"x0": np.array([[-1], [1], [2], [-3]], dtype)}).values()
    assert found.tolist() == [[1, -1], [1, 1], [0, 0], [0, 0]]


def test_a_large_integer_exponent_keeps_its_parity(backends):
    model = one_node("Pow", fed(3, 1), ints(2**24 + 1, 2**24 + 2, 3, -1))
    inputs = {"x0": np.array([[-1], [1], [-2]], np.float32)}
    (found,) = load(model).compile(backends=backends).run(inputs).values()
    assert found.tolist() == [[-1, 1, -1, -1], [1, 1, 1, 1], [-np.inf, np.inf, -8, -0.5]]
