"""Each operator's numbers of inputs and outputs, and its parameters."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from dunnock.compat.nnrt.enums import DataType as D
from dunnock.compat.nnrt.enums import OperationType as Op
from dunnock.compat.nnrt.enums import TensorType as T

MOST_OPERANDS = 200
REQUIRED = object()


@dataclass(frozen=True)
class Parameter:
    """`count` is its number of elements, or None for any. A choice lies from 0 to `most`."""

    tag: T
    data_type: D
    default: Any = None
    count: int | None = 1
    most: int | None = None


@dataclass(frozen=True)
class Row:
    inputs: range
    outputs: range
    parameters: dict[str, Parameter]


def _row(inputs: int | tuple[int, int], outputs: int | tuple[int, int], /, **parameters: Parameter) -> Row:
    counts = (range(n, n + 1) if isinstance(n, int) else range(n[0], n[1] + 1) for n in (inputs, outputs))
    return Row(next(counts), next(counts), parameters)


def _activation(tag: T) -> Parameter:
    return Parameter(tag, D.INT8, 0, most=2)


TABLE = {
    Op.ADD: _row(2, 1, activation=_activation(T.ADD_ACTIVATIONTYPE)),
    Op.AVG_POOL: _row(
        1,
        1,
        kernel_size=Parameter(T.AVG_POOL_KERNEL_SIZE, D.INT64, count=2),
        stride=Parameter(T.AVG_POOL_STRIDE, D.INT64, count=2),
        pad_mode=Parameter(T.AVG_POOL_PAD_MODE, D.INT8, most=2),
        pad=Parameter(T.AVG_POOL_PAD, D.INT64, count=4),
        activation=_activation(T.AVG_POOL_ACTIVATION_TYPE),
        round_mode=Parameter(T.AVG_POOL_ROUND_MODE, D.INT32, 0, most=1),
        is_global=Parameter(T.AVG_POOL_GLOBAL, D.BOOL, False),
    ),
    Op.BATCH_NORM: _row(5, 1, epsilon=Parameter(T.BATCH_NORM_EPSILON, D.FLOAT32, 0.0001)),
    Op.BATCH_TO_SPACE_ND: _row(
        1,
        1,
        blocksize=Parameter(T.BATCH_TO_SPACE_ND_BLOCKSIZE, D.INT64, count=2),
        crops=Parameter(T.BATCH_TO_SPACE_ND_CROPS, D.INT64, count=4),
    ),
    Op.BIAS_ADD: _row(2, 1),
    Op.CAST: _row(2, 1),
    Op.CONCAT: _row((2, MOST_OPERANDS), 1, axis=Parameter(T.CONCAT_AXIS, D.INT64, 0)),
    Op.CONV2D: _row(
        3,
        1,
        stride=Parameter(T.CONV2D_STRIDES, D.INT64, count=2),
        pad=Parameter(T.CONV2D_PAD, D.INT64, count=4),
        dilation=Parameter(T.CONV2D_DILATION, D.INT64, count=2),
        pad_mode=Parameter(T.CONV2D_PAD_MODE, D.INT8, most=2),
        activation=_activation(T.CONV2D_ACTIVATION_TYPE),
        group=Parameter(T.CONV2D_GROUP, D.INT64, 1),
    ),
    Op.CONV2D_TRANSPOSE: _row(
        3,
        1,
        stride=Parameter(T.CONV2D_TRANSPOSE_STRIDES, D.INT64, count=2),
        pad=Parameter(T.CONV2D_TRANSPOSE_PAD, D.INT64, count=4),
        dilation=Parameter(T.CONV2D_TRANSPOSE_DILATION, D.INT64, count=2),
        pad_mode=Parameter(T.CONV2D_TRANSPOSE_PAD_MODE, D.INT8, most=2),
        activation=_activation(T.CONV2D_TRANSPOSE_ACTIVATION_TYPE),
        output_paddings=Parameter(T.CONV2D_TRANSPOSE_OUTPUT_PADDINGS, D.INT64, count=2),
        group=Parameter(T.CONV2D_TRANSPOSE_GROUP, D.INT64, 1),
    ),
    Op.DEPTHWISE_CONV2D_NATIVE: _row(
        3,
        1,
        stride=Parameter(T.DEPTHWISE_CONV2D_NATIVE_STRIDES, D.INT64, count=2),
        pad=Parameter(T.DEPTHWISE_CONV2D_NATIVE_PAD, D.INT64, count=4),
        dilation=Parameter(T.DEPTHWISE_CONV2D_NATIVE_DILATION, D.INT64, count=2),
        pad_mode=Parameter(T.DEPTHWISE_CONV2D_NATIVE_PAD_MODE, D.INT8, most=2),
        activation=_activation(T.DEPTHWISE_CONV2D_NATIVE_ACTIVATION_TYPE),
    ),
    Op.DIV: _row(2, 1, activation=_activation(T.DIV_ACTIVATIONTYPE)),
    Op.ELTWISE: _row(2, 1, mode=Parameter(T.ELTWISE_MODE, D.INT8, 0, most=3)),
    Op.EXPAND_DIMS: _row(2, 1),
    Op.FILL: _row(2, 1),
    Op.FULL_CONNECTION: _row(
        (2, 3),
        1,
        axis=Parameter(T.FULL_CONNECTION_AXIS, D.INT64, 0),
        activation=_activation(T.FULL_CONNECTION_ACTIVATIONTYPE),
        has_bias=Parameter(T.FULL_CONNECTION_HAS_BIAS, D.BOOL, False),
        use_axis=Parameter(T.FULL_CONNECTION_USE_AXIS, D.BOOL, False),
    ),
    Op.GATHER: _row(3, 1),
    Op.HSWISH: _row(1, 1),
    Op.LESS_EQUAL: _row(2, 1),
    Op.MATMUL: _row(
        2,
        1,
        transpose_a=Parameter(T.MATMUL_TRANSPOSE_A, D.BOOL, False),
        transpose_b=Parameter(T.MATMUL_TRANSPOSE_B, D.BOOL, False),
        activation=_activation(T.MATMUL_ACTIVATION_TYPE),
    ),
    Op.MAXIMUM: _row(2, 1),
    Op.MAX_POOL: _row(
        1,
        1,
        kernel_size=Parameter(T.MAX_POOL_KERNEL_SIZE, D.INT64, count=2),
        stride=Parameter(T.MAX_POOL_STRIDE, D.INT64, count=2),
        pad_mode=Parameter(T.MAX_POOL_PAD_MODE, D.INT8, most=2),
        pad=Parameter(T.MAX_POOL_PAD, D.INT64, count=4),
        activation=_activation(T.MAX_POOL_ACTIVATION_TYPE),
        round_mode=Parameter(T.MAX_POOL_ROUND_MODE, D.INT32, 0, most=1),
        is_global=Parameter(T.MAX_POOL_GLOBAL, D.BOOL, False),
    ),
    Op.MUL: _row(2, 1, activation=_activation(T.MUL_ACTIVATION_TYPE)),
    Op.ONE_HOT: _row(4, 1, axis=Parameter(T.ONE_HOT_AXIS, D.INT64, -1)),
    Op.PAD: _row(
        2,
        1,
        constant_value=Parameter(T.PAD_CONSTANT_VALUE, D.FLOAT32, 0.0),
        padding_mode=Parameter(T.PAD_PADDING_MODE, D.INT32, 0, most=3),
    ),
    Op.POW: _row(2, 1, scale=Parameter(T.POW_SCALE, D.FLOAT32, 1.0), shift=Parameter(T.POW_SHIFT, D.FLOAT32, 0.0)),
    Op.SCALE: _row(
        3, 1, axis=Parameter(T.SCALE_AXIS, D.INT64, REQUIRED), activation=_activation(T.SCALE_ACTIVATIONTYPE)
    ),
    Op.SHAPE: _row(1, 1),
    Op.SIGMOID: _row(1, 1),
    Op.SLICE: _row(3, 1, axes=Parameter(T.SLICE_AXES, D.INT64, count=None)),
    Op.SOFTMAX: _row(1, 1, axis=Parameter(T.SOFTMAX_AXIS, D.INT64)),
    Op.SPACE_TO_BATCH_ND: _row(
        1,
        1,
        block_shape=Parameter(T.SPACE_TO_BATCH_ND_BLOCK_SHAPE, D.INT64, count=2),
        paddings=Parameter(T.SPACE_TO_BATCH_ND_PADDINGS, D.INT64, count=4),
    ),
    Op.SPLIT: _row(
        1,
        (1, MOST_OPERANDS),
        output_num=Parameter(T.SPLIT_OUTPUT_NUM, D.INT64, 0),
        size_splits=Parameter(T.SPLIT_SIZE_SPLITS, D.INT64, count=None),
        axis=Parameter(T.SPLIT_AXIS, D.INT64, 0),
    ),
    Op.SQRT: _row(1, 1),
    Op.SQUARED_DIFFERENCE: _row(2, 1),
    Op.SQUEEZE: _row(1, 1, axis=Parameter(T.SQUEEZE_AXIS, D.INT64, count=None)),
    Op.STACK: _row((2, MOST_OPERANDS), 1, axis=Parameter(T.STACK_AXIS, D.INT64, 0)),
    Op.STRIDED_SLICE: _row(
        4,
        1,
        begin_mask=Parameter(T.STRIDED_SLICE_BEGIN_MASK, D.INT64, 0),
        end_mask=Parameter(T.STRIDED_SLICE_END_MASK, D.INT64, 0),
        ellipsis_mask=Parameter(T.STRIDED_SLICE_ELLIPSIS_MASK, D.INT64, 0),
        new_axis_mask=Parameter(T.STRIDED_SLICE_NEW_AXIS_MASK, D.INT64, 0),
        shrink_axis_mask=Parameter(T.STRIDED_SLICE_SHRINK_AXIS_MASK, D.INT64, 0),
    ),
    Op.SUB: _row(2, 1, activation=_activation(T.SUB_ACTIVATIONTYPE)),
    Op.TANH: _row(1, 1),
    Op.TILE: _row(2, 1, dims=Parameter(T.TILE_DIMS, D.INT64, count=None)),
    Op.TRANSPOSE: _row(2, 1),
    Op.REDUCE_MEAN: _row(
        2,
        1,
        keep_dims=Parameter(T.REDUCE_MEAN_KEEP_DIMS, D.BOOL, False),
        reduce_to_end=Parameter(T.REDUCE_MEAN_REDUCE_TO_END, D.BOOL, False),
        coeff=Parameter(T.REDUCE_MEAN_COEFF, D.FLOAT32, 0.0),
    ),
    Op.RESIZE_BILINEAR: _row(
        1,
        1,
        new_height=Parameter(T.RESIZE_BILINEAR_NEW_HEIGHT, D.INT64, 0),
        new_width=Parameter(T.RESIZE_BILINEAR_NEW_WIDTH, D.INT64, 0),
        preserve_aspect_ratio=Parameter(T.RESIZE_BILINEAR_PRESERVE_ASPECT_RATIO, D.BOOL, False),
        coordinate_transform_mode=Parameter(T.RESIZE_BILINEAR_COORDINATE_TRANSFORM_MODE, D.INT8, 0),
        exclude_outside=Parameter(T.RESIZE_BILINEAR_EXCLUDE_OUTSIDE, D.INT64, 0),
    ),
    Op.RSQRT: _row(1, 1),
    Op.RESHAPE: _row(2, 1),
    Op.PRELU: _row(2, 1),
    Op.RELU: _row(1, 1),
    Op.RELU6: _row(1, 1),
    Op.LAYER_NORM: _row(
        3,
        1,
        begin_norm_axis=Parameter(T.LAYER_NORM_BEGIN_NORM_AXIS, D.INT64, 1),
        epsilon=Parameter(T.LAYER_NORM_EPSILON, D.FLOAT32, 1e-07),
        begin_param_axis=Parameter(T.LAYER_NORM_BEGIN_PARAM_AXIS, D.INT64, 1),
    ),
    Op.REDUCE_PROD: _row(
        2,
        1,
        keep_dims=Parameter(T.REDUCE_PROD_KEEP_DIMS, D.BOOL, False),
        reduce_to_end=Parameter(T.REDUCE_PROD_REDUCE_TO_END, D.BOOL, False),
        coeff=Parameter(T.REDUCE_PROD_COEFF, D.FLOAT32, 0.0),
    ),
    Op.REDUCE_ALL: _row(
        2,
        1,
        keep_dims=Parameter(T.REDUCE_ALL_KEEP_DIMS, D.BOOL, False),
        reduce_to_end=Parameter(T.REDUCE_ALL_REDUCE_TO_END, D.BOOL, False),
        coeff=Parameter(T.REDUCE_ALL_COEFF, D.FLOAT32, 0.0),
    ),
    Op.QUANT_DTYPE_CAST: _row(
        1,
        1,
        src_t=Parameter(T.QUANT_DTYPE_CAST_SRC_T, D.INT64, REQUIRED),
        dst_t=Parameter(T.QUANT_DTYPE_CAST_DST_T, D.INT64, REQUIRED),
        axis=Parameter(T.QUANT_DTYPE_CAST_AXIS, D.INT64, 0),
    ),
    Op.TOP_K: _row(2, 2, sorted=Parameter(T.TOP_K_SORTED, D.BOOL, True), axis=Parameter(T.TOP_K_AXIS, D.INT64, 0)),
    Op.ARG_MAX: _row(
        1,
        1,
        axis=Parameter(T.ARG_MAX_AXIS, D.INT64, -1),
        keepdims=Parameter(T.ARG_MAX_KEEPDIMS, D.BOOL, False),
        top_k=Parameter(T.ARG_MAX_TOP_K, D.INT64, 1),
        out_max_value=Parameter(T.ARG_MAX_OUT_MAX_VALUE, D.BOOL, False),
    ),
    Op.UNSQUEEZE: _row(1, 1, axis=Parameter(T.UNSQUEEZE_AXIS, D.INT64)),
    Op.GELU: _row(1, 1, approximate=Parameter(T.GELU_APPROXIMATE, D.BOOL, False)),
    Op.UNSTACK: _row(1, (1, MOST_OPERANDS), axis=Parameter(T.UNSTACK_AXIS, D.INT64, 0)),
    Op.ABS: _row(1, 1),
    Op.ERF: _row(1, 1),
    Op.EXP: _row(
        1,
        1,
        base=Parameter(T.EXP_BASE, D.FLOAT32, -1.0),
        scale=Parameter(T.EXP_SCALE, D.FLOAT32, 1.0),
        shift=Parameter(T.EXP_SHIFT, D.FLOAT32, 0.0),
    ),
    Op.LESS: _row(2, 1),
    Op.SELECT: _row(3, 1),
    Op.SQUARE: _row(1, 1),
    Op.FLATTEN: _row(1, 1, axis=Parameter(T.FLATTEN_AXIS, D.INT64, 1)),
    Op.DEPTH_TO_SPACE: _row(
        1,
        1,
        block_size=Parameter(T.DEPTH_TO_SPACE_BLOCK_SIZE, D.INT64, 0),
        mode=Parameter(T.DEPTH_TO_SPACE_MODE, D.INT32, most=1),
    ),
    Op.RANGE: _row(
        1,
        1,
        start=Parameter(T.RANGE_START, D.INT64, 0),
        limit=Parameter(T.RANGE_LIMIT, D.INT64, 0),
        delta=Parameter(T.RANGE_DELTA, D.INT64, 1),
    ),
    Op.INSTANCE_NORM: _row(3, 1, epsilon=Parameter(T.INSTANCE_NORM_EPSILON, D.FLOAT32, 0.0)),
    Op.CONSTANT_OF_SHAPE: _row(
        1,
        1,
        data_type=Parameter(T.CONSTANT_OF_SHAPE_DATA_TYPE, D.INT64, 0),
        value=Parameter(T.CONSTANT_OF_SHAPE_VALUE, D.FLOAT32, count=None),
    ),
    Op.BROADCAST_TO: _row(1, 1, shape=Parameter(T.BROADCAST_TO_SHAPE, D.INT64, count=None)),
    Op.EQUAL: _row(2, 1),
    Op.GREATER: _row(2, 1),
    Op.NOT_EQUAL: _row(2, 1),
    Op.GREATER_EQUAL: _row(2, 1),
    Op.LEAKY_RELU: _row(1, 1, negative_slope=Parameter(T.LEAKY_RELU_NEGATIVE_SLOPE, D.FLOAT32, 0.0)),
    Op.LSTM: _row(
        6,
        3,
        bidirectional=Parameter(T.LSTM_BIDIRECTIONAL, D.BOOL, False),
        has_bias=Parameter(T.LSTM_HAS_BIAS, D.BOOL, False),
        input_size=Parameter(T.LSTM_INPUT_SIZE, D.INT64, 0),
        hidden_size=Parameter(T.LSTM_HIDDEN_SIZE, D.INT64, 0),
        num_layers=Parameter(T.LSTM_NUM_LAYERS, D.INT64, 0),
        num_directions=Parameter(T.LSTM_NUM_DIRECTIONS, D.INT64, 0),
        dropout=Parameter(T.LSTM_DROPOUT, D.FLOAT32, 0.0),
        zoneout_cell=Parameter(T.LSTM_ZONEOUT_CELL, D.FLOAT32, 0.0),
        zoneout_hidden=Parameter(T.LSTM_ZONEOUT_HIDDEN, D.FLOAT32, 0.0),
        proj_size=Parameter(T.LSTM_PROJ_SIZE, D.INT64, 0),
    ),
    Op.CLIP: _row(1, 1, max=Parameter(T.CLIP_MAX, D.FLOAT32, 0.0), min=Parameter(T.CLIP_MIN, D.FLOAT32, 0.0)),
    Op.ALL: _row(2, 1, keep_dims=Parameter(T.ALL_KEEP_DIMS, D.INT64, 0)),
    Op.ASSERT: _row(2, 1, summarize=Parameter(T.ASSERT_SUMMARIZE, D.INT64, 0)),
    Op.COS: _row(1, 1),
    Op.LOG: _row(1, 1),
    Op.LOGICAL_AND: _row(2, 1),
    Op.LOGICAL_NOT: _row(1, 1),
    Op.MOD: _row(2, 1),
    Op.NEG: _row(1, 1),
    Op.RECIPROCAL: _row(1, 1),
    Op.SIN: _row(1, 1),
    Op.WHERE: _row(3, 1),
    Op.SPARSE_TO_DENSE: _row(3, 1),
    Op.LOGICAL_OR: _row(2, 1),
    Op.CEIL: _row(1, 1),
    Op.CROP: _row(2, 1, axis=Parameter(T.CROP_AXIS, D.INT64, 0), offset=Parameter(T.CROP_OFFSET, D.INT64, count=None)),
    Op.DETECTION_POST_PROCESS: _row(
        3,
        4,
        input_size=Parameter(T.DETECTION_POST_PROCESS_INPUT_SIZE, D.INT64, 0),
        scale=Parameter(T.DETECTION_POST_PROCESS_SCALE, D.FLOAT32, count=None),
        nms_iou_threshold=Parameter(T.DETECTION_POST_PROCESS_NMS_IOU_THRESHOLD, D.FLOAT32, 0.0),
        nms_score_threshold=Parameter(T.DETECTION_POST_PROCESS_NMS_SCORE_THRESHOLD, D.FLOAT32, 0.0),
        max_detections=Parameter(T.DETECTION_POST_PROCESS_MAX_DETECTIONS, D.INT64, 0),
        detections_per_class=Parameter(T.DETECTION_POST_PROCESS_DETECTIONS_PER_CLASS, D.INT64, 0),
        max_classes_per_detection=Parameter(T.DETECTION_POST_PROCESS_MAX_CLASSES_PER_DETECTION, D.INT64, 0),
        num_classes=Parameter(T.DETECTION_POST_PROCESS_NUM_CLASSES, D.INT64, 0),
        use_regular_nms=Parameter(T.DETECTION_POST_PROCESS_USE_REGULAR_NMS, D.BOOL, False),
        out_quantized=Parameter(T.DETECTION_POST_PROCESS_OUT_QUANTIZED, D.BOOL, False),
    ),
    Op.FLOOR: _row(1, 1),
    Op.L2_NORMALIZE: _row(
        1,
        1,
        axis=Parameter(T.L2_NORMALIZE_AXIS, D.INT64, count=None),
        epsilon=Parameter(T.L2_NORMALIZE_EPSILON, D.FLOAT32, 1e-06),
        activation=_activation(T.L2_NORMALIZE_ACTIVATION_TYPE),
    ),
    Op.LOG_SOFTMAX: _row(1, 1, axis=Parameter(T.LOG_SOFTMAX_AXIS, D.INT64, 0)),
    Op.LRN: _row(
        1,
        1,
        depth_radius=Parameter(T.LRN_DEPTH_RADIUS, D.INT64, 0),
        bias=Parameter(T.LRN_BIAS, D.FLOAT32, 0.0),
        alpha=Parameter(T.LRN_ALPHA, D.FLOAT32, 0.0),
        beta=Parameter(T.LRN_BETA, D.FLOAT32, 0.0),
        norm_region=Parameter(T.LRN_NORM_REGION, D.INT32, 0, most=0),
    ),
    Op.MINIMUM: _row(2, 1),
    Op.RANK: _row(1, 1),
    Op.REDUCE_MAX: _row(
        2,
        1,
        keep_dims=Parameter(T.REDUCE_MAX_KEEP_DIMS, D.BOOL, False),
        reduce_to_end=Parameter(T.REDUCE_MAX_REDUCE_TO_END, D.BOOL, False),
        coeff=Parameter(T.REDUCE_MAX_COEFF, D.FLOAT32, 0.0),
    ),
    Op.REDUCE_MIN: _row(
        2,
        1,
        keep_dims=Parameter(T.REDUCE_MIN_KEEP_DIMS, D.BOOL, False),
        reduce_to_end=Parameter(T.REDUCE_MIN_REDUCE_TO_END, D.BOOL, False),
        coeff=Parameter(T.REDUCE_MIN_COEFF, D.FLOAT32, 0.0),
    ),
    Op.REDUCE_SUM: _row(
        2,
        1,
        keep_dims=Parameter(T.REDUCE_SUM_KEEP_DIMS, D.BOOL, False),
        reduce_to_end=Parameter(T.REDUCE_SUM_REDUCE_TO_END, D.BOOL, False),
        coeff=Parameter(T.REDUCE_SUM_COEFF, D.FLOAT32, 0.0),
    ),
    Op.ROUND: _row(1, 1),
    Op.SCATTER_ND: _row(3, 1),
    Op.SPACE_TO_DEPTH: _row(1, 1, block_size=Parameter(T.SPACE_TO_DEPTH_BLOCK_SIZE, D.INT64, 0)),
    Op.SWISH: _row(1, 1),
    Op.REDUCE_L2: _row(
        2,
        1,
        keep_dims=Parameter(T.REDUCE_L2_KEEP_DIMS, D.BOOL, False),
        reduce_to_end=Parameter(T.REDUCE_L2_REDUCE_TO_END, D.BOOL, False),
        coeff=Parameter(T.REDUCE_L2_COEFF, D.FLOAT32, 0.0),
    ),
    Op.HARD_SIGMOID: _row(1, 1),
    Op.GATHER_ND: _row(2, 1),
}
