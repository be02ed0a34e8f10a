"""For each operator: parameters, inputs, and a function that gives its outputs by NumPy or a peer."""

import math

import numpy as np

from tests.builder import oracles
from tests.builder.names import INPUTS, WEIGHTS
from tests.builder.oracles import first, ort, ort_last
from tests.nnrt.models import Fixed, ints

X, Y, POSITIVE, IMAGE, YES, NO = map(INPUTS.get, ("x", "y", "positive", "image", "yes", "no"))
W, BIAS, GAIN, SHIFT, MATRIX = map(WEIGHTS.get, ("w", "bias", "gain", "shift", "matrix"))
_rng = np.random.default_rng(1)
_LSTM = [_rng.standard_normal(s, np.float32) for s in [(3, 2, 4), (4, 8, 4), (4, 8, 2), (4, 16), (4, 2, 2), (4, 2, 2)]]
ROWS = np.int32([[0, 1], [2, 0]])


def _two_layers(x, *weights):
    lasts = []
    for layer in (slice(2), slice(2, 4)):
        w, r, b, h, c = (each[layer] for each in weights)
        y, *last = ort("LSTM", x, w, r, b, None, h, c, outputs=3, hidden_size=2, direction="bidirectional")
        x = y.transpose(0, 2, 1, 3).reshape(3, 2, 4)
        lasts.append(last)
    return [x, *map(np.concatenate, zip(*lasts))]


def _scattered(rows, values, shape):
    result = np.zeros(shape, values.dtype)
    np.add.at(result, tuple(rows.T), values)
    return result


_UNARY = {
    **{name.upper(): getattr(np, name) for name in ["abs", "ceil", "cos", "floor", "round", "sin", "square", "tanh"]},
    "NEG": np.negative,
    "ERF": np.vectorize(math.erf, [np.float32]),
    "SIGMOID": oracles.sigmoid,
    "SWISH": lambda x: x * oracles.sigmoid(x),
    "HSWISH": lambda x: x * np.clip(x + 3, 0, 6) / 6,
    "HARD_SIGMOID": lambda x: np.clip(x + 3, 0, 6) / 6,
    "RELU": lambda x: np.maximum(x, 0),
    "RELU6": lambda x: np.clip(x, 0, 6),
    "SHAPE": lambda x: np.int32(x.shape),
    "RANK": lambda x: np.int32(x.ndim),
}
_OF_POSITIVE = {"LOG": np.log, "SQRT": np.sqrt, "RECIPROCAL": np.reciprocal, "RSQRT": lambda x: x**-0.5}
_BINARY = {"SUB": np.subtract, "MUL": np.multiply, "DIV": np.divide, "MOD": np.fmod}
_BINARY |= {"MAXIMUM": np.maximum, "MINIMUM": np.minimum, "SQUARED_DIFFERENCE": lambda a, b: (a - b) ** 2}
_COMPARISONS = "equal not_equal less less_equal greater greater_equal"

CASES = [
    *((name, {}, [X * 4], meaning) for name, meaning in _UNARY.items()),
    *((name, {}, [POSITIVE], meaning) for name, meaning in _OF_POSITIVE.items()),
    *((name, {}, [X, Y], meaning) for name, meaning in _BINARY.items()),
    *((name.upper(), {}, [X.round(), Y.round()], getattr(np, name)) for name in _COMPARISONS.split()),
    *(
        (
            f"REDUCE_{name.upper()}",
            {"keep_dims": True},
            [X, ints(0, -1)],
            lambda x, _, f=name: getattr(x, f)((0, 2), keepdims=True),
        )
        for name in ("mean", "prod", "max", "min", "sum")
    ),
    ("REDUCE_SUM", {"reduce_to_end": True, "coeff": 2}, [X, ints(1)], lambda x, _: 2 * x.sum((1, 2))),
    ("REDUCE_L2", {}, [X, ints(1)], lambda x, _: np.linalg.norm(x, axis=1)),
    ("REDUCE_ALL", {}, [X > -1, ints(1)], lambda x, _: x.all(1)),
    ("ALL", {"keep_dims": 1}, [X.round(), ints(0)], lambda x, _: x.all(0, keepdims=True)),
    ("ADD", {"activation": 2}, [X * 5, Y], lambda a, b: np.clip(a + b, 0, 6)),
    ("ADD", {}, [np.int8([100, -5]), np.int32([100])], np.add),
    ("DIV", {}, [np.int32([7, -7]), np.int32([2])], lambda *_: np.int32([3, -3])),
    ("BIAS_ADD", {}, [X, SHIFT], np.add),
    ("ELTWISE", {"mode": 2}, [X, POSITIVE], np.maximum),
    ("LOGICAL_AND", {}, [YES, NO], np.logical_and),
    ("LOGICAL_OR", {}, [Y.round(), NO], np.logical_or),
    ("LOGICAL_NOT", {}, [YES], np.logical_not),
    ("POW", {"scale": 2, "shift": 1}, [POSITIVE, Y], lambda x, e: (2 * x + 1) ** e),
    ("EXP", {}, [X], np.exp),
    ("EXP", {"base": 3, "scale": 2, "shift": -1}, [X], lambda x: 3 ** (2 * x - 1)),
    ("CLIP", {"min": -0.5}, [X], lambda x: x.clip(-0.5, 0)),
    ("LEAKY_RELU", {"negative_slope": 0.2}, [X], lambda x: np.maximum(x, x / 5)),
    ("GELU", {"approximate": True}, [X], lambda x: ort("Gelu", x, approximate="tanh")),
    ("PRELU", {}, [X, SHIFT], lambda x, s: ort("PRelu", x, s)),
    ("PRELU", {}, [X, SHIFT[:3]], lambda x, s: ort("PRelu", x, s[:, None])),
    ("SCALE", {"axis": 1}, [X, GAIN[:3], SHIFT[:3]], lambda x, a, b: x * a[:, None] + b[:, None]),
    ("WHERE", {}, [NO, X, Y], np.where),
    ("SELECT", {}, [np.array([True, False]), X, POSITIVE], lambda _, a, b: np.stack([a[0], b[1]])),
    ("CAST", {}, [X * 9, ints(4)], lambda x, _: x.astype(np.int32)),
    ("QUANT_DTYPE_CAST", {"src_t": 43, "dst_t": 42}, [X], np.float16),
    ("SOFTMAX", {"axis": 1}, [X], lambda x: ort("Softmax", x, axis=1)),
    ("LOG_SOFTMAX", {}, [X], lambda x: ort("LogSoftmax", x, axis=0)),
    ("TOP_K", {"axis": -1}, [X, ints(2)], lambda x, _: [np.sort(x)[..., :1:-1], np.int32(np.argsort(-x)[..., :2])]),
    ("ARG_MAX", {"axis": 1}, [X], lambda x: np.int32(x.argmax(1))),
    ("ARG_MAX", {"top_k": 2, "out_max_value": True}, [X], lambda x: np.sort(x)[..., :1:-1]),
    ("ASSERT", {}, [np.array([True]), X], lambda _, x: x),
    (
        "CONV2D",
        {"stride": [2, 1], "pad": [0, 1, 2, 3], "dilation": [1, 2], "activation": 1},
        [IMAGE, Fixed(W), Fixed(BIAS)],
        lambda x, w, b: ort_last("Conv", x, first(w), b, strides=[2, 1], pads=[0, 2, 1, 3], dilations=[1, 2]).clip(0),
    ),
    (
        "CONV2D",
        {"stride": [2, 2], "pad_mode": 0, "group": 2},
        [IMAGE, W[:4, ..., :2], SHIFT],
        lambda x, w, b: ort_last("Conv", x, first(w), b, strides=[2, 2], auto_pad="SAME_UPPER", group=2),
    ),
    (
        "CONV2D_TRANSPOSE",
        {"stride": [2, 2], "pad": [1, 0, 0, 1], "output_paddings": [1, 0]},
        [IMAGE, Fixed(W), Fixed(BIAS)],
        lambda x, w, b: ort_last(
            "ConvTranspose", x, w.transpose(3, 0, 1, 2), b, strides=[2, 2], pads=[1, 0, 0, 1], output_padding=[1, 0]
        ),
    ),
    (
        "DEPTHWISE_CONV2D_NATIVE",
        {"pad_mode": 2},
        [IMAGE, Fixed(W[:4, ..., :1]), Fixed(SHIFT)],
        lambda x, w, b: ort_last("Conv", x, first(w), b, group=4),
    ),
    (
        "MAX_POOL",
        {"kernel_size": [3, 2], "stride": [2, 2], "round_mode": 1},
        [IMAGE],
        lambda x: ort_last("MaxPool", x, kernel_shape=[3, 2], strides=[2, 2], ceil_mode=1),
    ),
    (
        "AVG_POOL",
        {"kernel_size": [3, 3], "pad": [1, 0, 2, 1]},
        [IMAGE],
        lambda x: ort_last("AveragePool", x, kernel_shape=[3, 3], pads=[1, 2, 0, 1]),
    ),
    ("AVG_POOL", {"is_global": True}, [IMAGE], lambda x: x.mean((1, 2), keepdims=True)),
    ("FULL_CONNECTION", {}, [X, Fixed(MATRIX), Fixed(BIAS)], lambda x, w, b: x.reshape(6, 4) @ w.T + b),
    ("FULL_CONNECTION", {"axis": 1}, [X, X.reshape(2, 12)], lambda x, w: x.reshape(2, 12) @ w.T),
    ("MATMUL", {"transpose_b": True, "activation": 1}, [X, Y], lambda a, b: (a @ b.T).clip(0)),
    (
        "BATCH_NORM",
        {"epsilon": 0.1},
        [IMAGE, GAIN, SHIFT, -SHIFT, GAIN * 2],
        lambda *xs: ort_last("BatchNormalization", *xs, epsilon=0.1),
    ),
    ("LAYER_NORM", {"epsilon": 0.1}, [X, Y, -Y], lambda *xs: ort("LayerNormalization", *xs, axis=1, epsilon=0.1)),
    ("INSTANCE_NORM", {}, [X, GAIN[:3], SHIFT[:3]], lambda *xs: ort("InstanceNormalization", *xs, epsilon=0.0)),
    ("L2_NORMALIZE", {"axis": [1]}, [X], lambda x: ort("LpNormalization", x, axis=1)),
    (
        "LRN",
        {"depth_radius": 1, "bias": 2, "alpha": 0.5, "beta": 0.75},
        [IMAGE],
        lambda x: ort_last("LRN", x, size=3, bias=2.0, alpha=1.5, beta=0.75),
    ),
    *(
        (
            "RESIZE_BILINEAR",
            {"new_height": 9, "new_width": 4, "coordinate_transform_mode": number},
            [IMAGE],
            lambda x, mode=mode: ort_last(
                "Resize", x, None, None, np.int64([1, 4, 9, 4]), mode="linear", coordinate_transformation_mode=mode
            ),
        )
        for number, mode in enumerate(("asymmetric", "align_corners", "half_pixel"))
    ),
    (
        "DETECTION_POST_PROCESS",
        {"scale": [10, 10, 5, 5], "nms_iou_threshold": 0.5, "max_detections": 2, "num_classes": 2},
        [INPUTS["deltas"][None], INPUTS["class_scores"], Fixed(WEIGHTS["anchors"])],
        lambda *xs: oracles.detections(*xs, 2),
    ),
    ("LSTM", {"bidirectional": True, "has_bias": True, "num_layers": 2}, _LSTM, _two_layers),
    ("CONCAT", {"axis": -1}, [X, POSITIVE, X], lambda *xs: np.concatenate(xs, 2)),
    ("STACK", {"axis": 1}, [X, POSITIVE], lambda *xs: np.stack(xs, 1)),
    ("SPLIT", {"axis": 2, "size_splits": [1, 3]}, [X], lambda x: np.split(x, [1], 2)),
    ("SPLIT", {"output_num": 2}, [X], lambda x: np.split(x, 2)),
    ("UNSTACK", {"axis": 1}, [X], lambda x: list(x.swapaxes(0, 1))),
    ("EXPAND_DIMS", {}, [X, ints(-2)], lambda x, _: x[:, :, None]),
    ("UNSQUEEZE", {"axis": 0}, [X], lambda x: x[None]),
    ("SQUEEZE", {"axis": [0, 1]}, [IMAGE], lambda x: x[0]),
    ("RESHAPE", {}, [X, ints(0, -1, 2)], lambda x, _: x.reshape(2, 6, 2)),
    ("FLATTEN", {"axis": -1}, [X], lambda x: x.reshape(6, 4)),
    ("TRANSPOSE", {}, [X, ints(2, 0, 1)], np.transpose),
    ("TILE", {}, [Y, ints(2, 1, 3)], np.tile),
    ("BROADCAST_TO", {"shape": [2, 3, 4]}, [Y], lambda y: np.stack([y, y])),
    ("PAD", {"constant_value": 2.5}, [Y, Fixed(ROWS)], lambda y, rows: np.pad(y, rows, constant_values=2.5)),
    ("PAD", {"padding_mode": 2}, [Y, Fixed(ROWS)], lambda y, rows: np.pad(y, rows, "symmetric")),
    ("SLICE", {}, [X, ints(1, 0, 2), ints(1, 3, 2)], lambda x, *_: x[1:, :, 2:]),
    ("SLICE", {"axes": [2]}, [X, np.int32([1]), np.int32([2])], lambda x, *_: x[..., 1:3]),
    ("CROP", {"axis": 1, "offset": [1, 2]}, [X, ints(2, 2, 1)], lambda x, _: x[:, 1:3, 2:3]),
    (
        "STRIDED_SLICE",
        {"shrink_axis_mask": 1, "new_axis_mask": 2, "ellipsis_mask": 4, "begin_mask": 8},
        [X, ints(1, 0, 0, 0), ints(0, 0, 0, 0), ints(1, 1, 1, -2)],
        lambda x, *_: x[1, None, ..., :0:-2],
    ),
    ("GATHER", {}, [X, ROWS, ints(1)], lambda x, rows, _: x[:, rows]),
    ("GATHER_ND", {}, [Y, ROWS], lambda y, _: y[[0, 2], [1, 0]]),
    ("SCATTER_ND", {}, [ROWS[[0, 1, 0]], BIAS[:3], ints(3, 2)], _scattered),
    ("SPARSE_TO_DENSE", {}, [ROWS, BIAS[:2], ints(3, 2)], _scattered),
    ("ONE_HOT", {"axis": 0}, [ROWS[1], ints(3), BIAS[0], BIAS[1]], lambda i, _, a, b: np.where(np.eye(3)[i].T, a, b)),
    ("FILL", {}, [BIAS[0], ints(2, 3)], lambda value, shape: np.full(shape, value)),
    ("CONSTANT_OF_SHAPE", {"data_type": 34, "value": [7]}, [np.int32([2, 3])], lambda s: np.full(s, 7, np.int32)),
    ("RANGE", {"start": 9, "limit": 2, "delta": -3}, [X], lambda _: np.int32([9, 6, 3])),
    (
        "SPACE_TO_BATCH_ND",
        {"block_shape": [2, 3], "paddings": [[1, 1], [3, 0]]},
        [IMAGE],
        lambda x: oracles.space_to_batch(np.pad(x, [(0, 0), (1, 1), (3, 0), (0, 0)]), 2, 3),
    ),
    (
        "BATCH_TO_SPACE_ND",
        {"blocksize": [2, 2], "crops": [[1, 0], [0, 2]]},
        [INPUTS["images"]],
        lambda x: oracles.batch_to_space(x, 2, 2)[:, 1:, :-2],
    ),
    ("DEPTH_TO_SPACE", {"block_size": 2}, [IMAGE], lambda x: ort_last("DepthToSpace", x, blocksize=2)),
    (
        "DEPTH_TO_SPACE",
        {"block_size": 2, "mode": 1},
        [IMAGE.reshape(1, 8, 6, 3)],
        lambda x: ort("DepthToSpace", x, blocksize=2, mode="CRD"),
    ),
    ("SPACE_TO_DEPTH", {"block_size": 2}, [IMAGE], lambda x: ort_last("SpaceToDepth", x, blocksize=2)),
    ("SPACE_TO_DEPTH", {"block_size": 2}, [IMAGE], lambda x: ort("SpaceToDepth", x, blocksize=2)),
]


def expected_of(inputs, meaning):
    results = meaning(*(each.data if isinstance(each, Fixed) else each for each in inputs))
    return [np.asarray(result) for result in (results if isinstance(results, list) else [results])]
