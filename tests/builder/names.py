"""Arm NN's layers and Compute Library's functions, each with its builder call and what that must give.

`python -m tests.builder.names` writes the table of docs/coming-from.md. In a call, `WEIGHTS` are constants and the
other arrays inputs; `q`, `qw`, `q_state` and `q_cell` are quantised.
"""

from pathlib import Path

import numpy as np

from dunnock import Quantization

PAGE = Path(__file__).parents[2] / "docs" / "coming-from.md"
MARK = "<!-- Everything below is written by `python -m tests.builder.names`. -->\n"

_rng = np.random.default_rng(0)


def _normal(*shape):
    return _rng.standard_normal(shape).astype(np.float32)


INPUTS = {
    "x": _normal(2, 3, 4),
    "y": _normal(3, 4),
    "positive": np.abs(_normal(2, 3, 4)) + 0.5,
    "image": _normal(1, 6, 6, 4),
    "images": _normal(4, 2, 3, 2),
    "volume": _normal(1, 4, 4, 4, 2),
    "yes": _normal(3, 4) > 0,
    "no": _normal(4) > 0,
    "bits": _rng.integers(0, 256, 9, np.uint8),
    "mask": _rng.integers(0, 256, 9, np.uint8),
    "indices": np.int32([2, 0]),
    "points": np.int32([[1, 2], [0, 1]]),
    "boxes": np.float32([[0, 0, 4, 3], [0.5, 0, 4, 3.5], [2, 3, 5, 5]]),
    "deltas": _normal(3, 4) / 2,
    "scores": np.float32([0.6, 0.9, 0.2]),
    "class_scores": np.abs(_normal(1, 3, 3)),
    "q": _rng.integers(-128, 128, (3, 4), np.int8),
    "q_state": np.zeros((3, 2), np.int8),
    "q_cell": np.zeros((3, 2), np.int16),
}
WEIGHTS = {
    "w": _normal(5, 3, 3, 4),
    "w3": _normal(5, 2, 2, 2, 2),
    "w_depth": _normal(1, 3, 3, 8),
    "matrix": _normal(5, 4),
    "bias": _normal(5),
    "gain": np.abs(_normal(4)) + 0.5,
    "shift": _normal(4),
    "w_in": _normal(8, 4),
    "w_state": _normal(8, 2),
    "b_gates": _normal(8),
    "peep": _normal(6),
    "square": _normal(2, 2),
    "anchors": np.float32([[0.5, 0.5, 0.4, 0.4], [0.5, 0.55, 0.4, 0.4], [0.1, 0.1, 0.2, 0.2]]),
    "batch": np.int64([0, 0, 0]),
    "qw": _rng.integers(-127, 128, (4, 2), np.int8),
}
QUANTIZATIONS = {
    "q": Quantization(scale=1 / 64, zero_point=3),
    "qw": Quantization(scale=1 / 128),
    "q_state": Quantization(scale=1 / 128),
    "q_cell": Quantization(scale=1 / 2048),
}

_CONV = "Convolution2d Convolution GEMMConvolution DirectConvolution WinogradConvolution FFTConvolution GEMMConv2d"
_LSTM = "x, w_in, w_state, b_gates"
ROWS = [
    ("Input Output Copy", "x", "x"),
    ("Constant", "g.constant([1.5, 2])", "[1.5, 2]"),
    ("Activation", "g.sigmoid(x)", "sigmoid(x)"),
    ("Activation", "g.multiply(g.tanh(g.multiply(x, 2)), 3)", "3 * np.tanh(2 * x)"),
    ("Activation", "g.relu(x)", "x * (x > 0)"),
    ("Activation", "g.clip(x, -0.5, 1)", "x.clip(-0.5, 1)"),
    ("Activation", "g.softplus(x)", "np.log1p(np.exp(x))"),
    ("Activation", "g.leaky_relu(x, 0.1)", "np.maximum(x, 0.1 * x)"),
    ("Activation", "g.elu(x, alpha=2)", "ort('Elu', x, alpha=2.0)"),
    ("Activation", "g.hard_swish(x)", "ort('HardSwish', x)"),
    ("Activation", "g.swish(x)", "x * sigmoid(x)"),
    ("Activation", "g.gelu(x)", "ort('Gelu', x)"),
    ("Activation", "g.square(x)", "x**2"),
    ("Activation ElementwiseUnary", "g.sqrt(positive)", "positive**0.5"),
    ("Activation ElementwiseUnary Abs", "g.abs(x)", "abs(x)"),
    ("Prelu PRelu", "g.leaky_relu(x, shift)", "np.where(x > 0, x, x * shift)"),
    ("Softmax", "g.softmax(x, axis=1, beta=2)", "ort('Softmax', 2 * x, axis=1)"),
    ("LogSoftmax", "g.log_softmax(x)", "ort('LogSoftmax', x)"),
    *((f"ElementwiseUnary {f.title()}", f"g.{f}(positive)", f"np.{f}(positive)") for f in ("exp", "log", "sin")),
    ("ElementwiseUnary Rsqrt", "g.rsqrt(positive)", "positive**-0.5"),
    ("ElementwiseUnary Neg", "g.negative(x)", "-x"),
    ("ElementwiseUnary", "g.ceil(x)", "np.ceil(x)"),
    ("ElementwiseUnary Logical", "g.logical_not(yes)", "~yes"),
    ("Floor", "g.floor(x)", "np.floor(x)"),
    ("Round", "g.round(x)", "np.rint(x)"),
    ("Cast DepthConvert", "g.astype(x, np.int32)", "x.astype(np.int32)"),
    ("ElementwiseBinary Addition", "g.add(x, y)", "x + y"),
    ("ElementwiseBinary Subtraction", "g.subtract(x, y)", "x - y"),
    ("ElementwiseBinary Multiplication PixelWiseMultiplication", "g.multiply(x, y)", "x * y"),
    ("ElementwiseBinary Division", "g.divide(y, positive)", "y / positive"),
    ("ElementwiseBinary Maximum Max", "g.maximum(x, y)", "np.maximum(x, y)"),
    ("ElementwiseBinary Minimum Min", "g.minimum(x, y)", "np.minimum(x, y)"),
    ("ElementwiseBinary SquaredDiff", "g.squared_difference(x, y)", "(x - y) ** 2"),
    ("ElementwiseBinary Power", "g.pow(positive, y)", "positive**y"),
    ("AddMulAdd", "g.add(g.multiply(g.add(x, y), gain), shift)", "(x + y) * gain + shift"),
    *(
        ("Comparison", f"g.{f}(g.round(x), 0)", f"np.{f}(x.round(), 0)")
        for f in ("equal", "not_equal", "greater", "greater_equal", "less", "less_equal")
    ),
    ("Select", "g.where(yes, x, y)", "np.where(yes, x, y)"),
    *(("LogicalBinary Logical", f"g.logical_{f}(yes, no)", f"np.logical_{f}(yes, no)") for f in ("and", "or")),
    *(("Bitwise", f"g.bitwise_{f}(bits, mask)", f"np.bitwise_{f}(bits, mask)") for f in ("and", "or", "xor")),
    ("Bitwise", "g.bitwise_invert(bits)", "~bits"),
    (
        f"{_CONV} IndirectConvolution",
        "g.conv(image, w, bias, strides=2, padding=[(0, 1), 2], dilations=(1, 2))",
        "ort_last('Conv', image, first(w), bias, strides=[2, 2], pads=[0, 2, 1, 2], dilations=[1, 2])",
    ),
    ("Convolution3d Conv3D", "g.conv(volume, w3, bias)", "ort_last('Conv', volume, first(w3), bias)"),
    (
        "DepthwiseConvolution2d DepthwiseConvolution",
        "g.depthwise_conv(image, w_depth, padding='same')",
        "ort_last('Conv', image, w_depth.transpose(3, 0, 1, 2), group=4, pads=[1] * 4)",
    ),
    (
        "TransposeConvolution2d Deconvolution DirectDeconvolution GEMMDeconvolution",
        "g.conv_transpose(image, w, bias, strides=2, padding=1)",
        "ort_last('ConvTranspose', image, w.transpose(3, 0, 1, 2), bias, strides=[2, 2], pads=[1] * 4)",
    ),
    (
        "DeconvolutionLayerUpsample Upsample",
        "g.conv_transpose(image, np.ones((4, 1, 1, 1), np.float32), strides=2, groups=4)",
        "np.kron(image, np.float32([[1, 0], [0, 0]])[None, :, :, None])[:, :-1, :-1]",
    ),
    ("FullyConnected GEMM", "g.linear(x, matrix, bias)", "x @ matrix.T + bias"),
    ("BatchMatMul MatMul GEMM", "g.matmul(x, g.matrix_transpose(y))", "x @ y.T"),
    ("GEMMLowpMatrixMultiplyCore", "g.integer_matmul(q, qw)", "(np.int32(q) - 3) @ qw"),
    (
        "GEMMLowpOutputStage",
        "g.quantize(g.integer_matmul(q, qw), np.int8, Quantization(scale=0.25))",
        "stored((np.int32(q) - 3) @ qw / 8192, 0.25)",
    ),
    (
        "ConvertFullyConnectedWeights",
        "g.flatten(g.moveaxis(g.reshape(matrix, (5, 2, 2)), 1, -1))",
        "matrix[:, [0, 2, 1, 3]]",
    ),
    (
        "Pooling2d Pooling",
        "g.max_pool(image, 3, strides=2, ceil_mode=True)",
        "ort_last('MaxPool', image, kernel_shape=[3, 3], strides=[2, 2], ceil_mode=1)",
    ),
    (
        "Pooling2d Pooling",
        "g.average_pool(image, 3, padding=1, count_padding=True)",
        "ort_last('AveragePool', image, kernel_shape=[3, 3], strides=[3, 3], pads=[1] * 4, count_include_pad=1)",
    ),
    ("Pooling2d Pooling", "g.l2_pool(image, 2)", "ort_last('LpPool', image, kernel_shape=[2, 2], strides=[2, 2]) / 2"),
    ("Pooling3d", "g.average_pool(volume, 2)", "volume.reshape(1, 2, 2, 2, 2, 2, 2, 2).mean((2, 4, 6))"),
    (
        "MaxUnpooling",
        "g.max_unpool(g.max_pool(image, 2), g.max_pool_indices(image, 2), image.shape)",
        "image * (image == image.reshape(1, 3, 2, 3, 2, 4).max((2, 4)).repeat(2, 1).repeat(2, 2))",
    ),
    (
        "ROIPooling",
        "g.roi_pool(image, boxes, batch, 2)",
        "ort_last('MaxRoiPool', image, np.pad(boxes, [(0, 0), (1, 0)]), pooled_shape=[2, 2])",
    ),
    (
        "ROIAlign",
        "g.roi_align(image, boxes, batch, 2, half_pixel=True)",
        "ort_last('RoiAlign', image, boxes, batch, output_height=2, output_width=2, sampling_ratio=2)",
    ),
    (
        "BatchNormalization FuseBatchNormalization",
        "g.batch_norm(x, mean=shift, variance=gain, scale=gain, bias=1, epsilon=1e-4)",
        "(x - shift) / np.sqrt(gain + 1e-4) * gain + 1",
    ),
    ("InstanceNormalization", "g.instance_norm(image, scale=2)", "2 * standardized(image, (1, 2), 1e-5)"),
    ("L2Normalization L2Normalize", "g.l2_normalize(x)", "ort('LpNormalization', x)"),
    ("MeanStdDevNormalization", "g.layer_norm(y, epsilon=1e-8)", "standardized(y, 1, 1e-8)"),
    ("Normalization", "g.local_response_norm(image, 3, alpha=0.1)", "ort_last('LRN', image, size=3, alpha=0.3)"),
    (
        "Normalization",
        "g.local_response_norm(image, 3, alpha=1, beta=1, over='space')",
        "image / (1 + ort_last('Conv', image**2, np.ones((4, 1, 3, 3), np.float32), group=4, pads=[1] * 4))",
    ),
    ("NormalizePlanarYUV", "g.divide(g.subtract(image, shift), gain)", "(image - shift) / gain"),
    *(("Reduce ReductionOperation", f"g.{f}(x, axis=(0, 2))", f"x.{f}((0, 2))") for f in ("sum", "prod", "max", "min")),
    ("Mean ReduceMean", "g.mean(x, axis=1, keepdims=True)", "x.mean(1, keepdims=True)"),
    *(("ArgMinMax", f"g.{f}(x, axis=1)", f"x.{f}(1)") for f in ("argmax", "argmin")),
    ("Reshape", "g.reshape(x, (4, -1))", "x.reshape(4, 6)"),
    ("Flatten", "g.flatten(x)", "x.reshape(2, 12)"),
    ("Permute", "g.moveaxis(x, (0, 1, 2), (2, 0, 1))", "x.transpose(1, 2, 0)"),
    ("Transpose", "g.permute_dims(x, (2, 0, 1))", "x.transpose(2, 0, 1)"),
    ("Shape", "g.shape(x)", "[2, 3, 4]"),
    ("Rank", "g.rank(x)", "3"),
    ("Fill", "g.full((2, 3), 1.5)", "np.full((2, 3), 1.5)"),
    ("Range", "g.arange(1, 8, 3)", "[1, 4, 7]"),
    ("BroadcastTo", "g.broadcast_to(y, (2, 3, 4))", "[y, y]"),
    ("Tile", "g.tile(y, (2, 3))", "np.tile(y, (2, 3))"),
    ("Concat Concatenate", "g.concat([x, positive], axis=1)", "np.concatenate([x, positive], 1)"),
    ("Splitter Split", "g.split(x, [1, 3], axis=2)", "tuple(np.split(x, [1], 2))"),
    ("Stack", "g.stack([x, positive], axis=-1)", "np.stack([x, positive], -1)"),
    ("Unstack", "g.unstack(x, axis=1, num=2)", "(x[:, 0], x[:, 1])"),
    ("Slice StridedSlice Crop", "g.slice(x, np.s_[1, ..., None, :0:-2])", "x[1, ..., None, :0:-2]"),
    ("Pad FillBorder", "g.pad(y, [(1, 0), 2], value=7)", "np.pad(y, [(1, 0), (2, 2)], constant_values=7)"),
    *(("Pad", f"g.pad(y, 2, mode='{mode}')", f"np.pad(y, 2, '{mode}')") for mode in ("reflect", "symmetric")),
    ("FillBorder", "g.pad(y, 1, mode='edge')", "np.pad(y, 1, 'edge')"),
    ("ReverseV2 Reverse", "g.flip(x, axis=(0, 2))", "x[::-1, :, ::-1]"),
    ("Gather", "g.take(x, indices, axis=1)", "x[:, indices]"),
    ("GatherNd", "g.gather_nd(x, points)", "x[[1, 0], [2, 1]]"),
    (
        "ScatterNd",
        "g.scatter_nd(x, points, g.stack([gain, shift]), combine='subtract')",
        "ort('ScatterND', x, np.int64(points), -np.stack([gain, shift]), reduction='add')",
    ),
    (
        "Resize Scale",
        "g.resize(image, (9, 4), half_pixel=True)",
        "ort_last('Resize', image, None, None, np.int64([1, 4, 9, 4]), mode='linear')",
    ),
    ("Resize Scale", "g.resize(image, 12, method='nearest')", "image.repeat(2, 1).repeat(2, 2)"),
    (
        "CropResize",
        "g.crop_and_resize(image, np.float32([[0.2, 0, 0.6, 1]]), np.int32([0]), (3, 11))",
        "ort_last('Resize', image[:, 1:4], None, None, np.int64([1, 4, 3, 11]), mode='linear', "
        "coordinate_transformation_mode='align_corners')",
    ),
    (
        "BatchToSpaceNd BatchToSpace",
        "g.batch_to_space(images, 2, crops=[(1, 0), 0])",
        "batch_to_space(images, 2, 2)[:, 1:]",
    ),
    ("SpaceToBatchNd SpaceToBatch", "g.space_to_batch(image, (2, 3))", "space_to_batch(image, 2, 3)"),
    ("DepthToSpace", "g.depth_to_space(image, 2)", "ort_last('DepthToSpace', image, blocksize=2)"),
    ("SpaceToDepth Reorg", "g.space_to_depth(image, 2)", "ort_last('SpaceToDepth', image, blocksize=2)"),
    ("ChannelShuffle", "g.channel_shuffle(image, 2)", "image[..., [0, 2, 1, 3]]"),
    ("Quantize Quantization", "g.quantize(x, np.int8, Quantization(scale=0.01, zero_point=9))", "stored(x, 0.01, 9)"),
    ("Dequantize Dequantization", "g.dequantize(q)", "(np.float32(q) - 3) / 64"),
    ("FakeQuantization", "g.fake_quantize(x, min=-1, max=2, bits=2)", "x.round().clip(-1, 2)"),
    (
        "RNN",
        "g.rnn(x, g.slice(w_in, np.s_[:2]), square)[0]",
        "ort('RNN', x, w_in[None, :2], square[None], hidden_size=2)[:, 0]",
    ),
    (
        "Lstm LSTM",
        "g.lstm(y, w_in, w_state, b_gates, peepholes=peep, projection=square, cell_clip=0.3)[1:]",
        "lstm(y[None], w_in, w_state, b_gates, peepholes=peep, projection=square, clip=0.3)[1:]",
    ),
    ("UnidirectionalSequenceLstm", f"g.lstm({_LSTM}, norm_scales=b_gates)", f"lstm({_LSTM}, gains=b_gates)"),
    (
        "QLstm QuantizedLstm QLSTM LSTMLayerQuantized",
        "g.lstm(q, w_in, w_state, b_gates, state=q_state, cell=q_cell)[1]",
        "stored(lstm((np.float32(q) - 3)[None] / 64, w_in, w_state, b_gates, scales=(1 / 128, 1 / 2048))[1], 1 / 128)",
    ),
    (
        "DetectionPostProcess",
        "g.detection_post_process(g.expand_dims(deltas), class_scores, anchors, classes=2, max_detections=2)",
        "tuple(detections(deltas[None], class_scores, anchors, 2))",
    ),
    (
        "NonMaximumSuppression",
        "g.non_max_suppression(boxes, scores, 3)",
        "[*ort('NonMaxSuppression', boxes[None], scores[None, None], np.int64([3]), np.float32([0.5]))[:, 2], -1]",
    ),
    ("BoundingBoxTransform", "g.decode_boxes(boxes, deltas)", "decoded(boxes, deltas)"),
    ("PriorBox", "g.prior_boxes((1, 2), [(0.5, 0.2)])", "[[[[0, 0.4, 0.5, 0.6]], [[0.5, 0.4, 1, 0.6]]]]"),
    ("TopKV", "g.any(g.equal(g.top_k(y, 2)[1], 0), axis=1)", "(y > y[:, :1]).sum(1) < 2"),
    ("FFT1D", "g.fft(x, positive, inverse=True)", "((z := np.fft.ifft(x + 1j * positive)).real, z.imag)"),
    ("FFT2D", "g.fft(x, axis=(1, 2))", "((z := np.fft.fft2(x)).real, z.imag)"),
]
LACKING = {
    "Switch Merge": "`where` chooses between two results, and computes both",
    "GenerateProposals DetectionOutput BoxWithNonMaximaSuppressionLimit": (
        "Join `decode_boxes`, `top_k` and `non_max_suppression`"
    ),
    "Reorder": "Packed weights are private to a back end",
}


def current_page() -> str:
    def table(title, rows):
        return f"\n| Name | {title} |\n|---|---|\n" + "".join(f"| {', '.join(a.split())} | {b} |\n" for a, b in rows)

    calls = {}
    for names, call, _ in ROWS:
        calls.setdefault(names, []).append(f"`{call}`")
    mapped = table("Call", ((names, ", ".join(own)) for names, own in calls.items()))
    return f"{PAGE.read_text().partition(MARK)[0]}{MARK}{mapped}\n### Lacking\n{table('Instead', LACKING.items())}"


if __name__ == "__main__":
    PAGE.write_text(current_page())
