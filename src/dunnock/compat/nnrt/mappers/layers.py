"""Products, windows, normalisation and the other large operators."""

from __future__ import annotations

from typing import Any

import numpy as np

from dunnock.api.builder.tensor import Tensor
from dunnock.compat.nnrt.enums import OperationType as Op
from dunnock.compat.nnrt.operands import Operands, maps
from dunnock.ir.errors import error
from dunnock.ir.problems import unsupported


def _sliding(op: Operands) -> dict[str, Any]:
    pad, mode = op["pad"] or [0] * 4, op["pad_mode"]
    padding = [pad[:2], pad[2:]] if mode is None else "valid" if mode else "same"
    return {"strides": op["stride"] or 1, "padding": padding}


def _real_result(op: Operands) -> dict[str, Any]:
    """Products read their operands as stored, since a bias of plain int32 takes its scale from them."""
    return {"dtype": np.float32} if op.stored[0].quantization else {}


@maps(Op.CONV2D, Op.DEPTHWISE_CONV2D_NATIVE)
def _conv(op: Operands) -> Tensor:
    groups: Any = op["group"] if op.operation.type == Op.CONV2D else op.x.shape[-1]
    return op.g.conv(*op.stored, dilations=op["dilation"] or 1, groups=groups, **_sliding(op), **_real_result(op))


@maps(Op.CONV2D_TRANSPOSE)
def _conv_transpose(op: Operands) -> Tensor:
    options = {"dilations": op["dilation"] or 1, "output_padding": op["output_paddings"] or 0, "groups": op["group"]}
    return op.g.conv_transpose(*op.stored, **options, **_sliding(op), **_real_result(op))


@maps(Op.MAX_POOL, Op.AVG_POOL)
def _pool(op: Operands) -> Tensor:
    is_max = op.operation.type == Op.MAX_POOL
    if op["is_global"]:
        return (op.g.max if is_max else op.g.mean)(op.x, axis=(1, 2), keepdims=True)
    method = op.g.max_pool if is_max else op.g.average_pool
    return method(op.x, op.needed("kernel_size"), ceil_mode=bool(op["round_mode"]), **_sliding(op))


@maps(Op.FULL_CONNECTION)
def _full_connection(op: Operands) -> Tensor:
    x, weights, *bias = op.stored
    has_axis = op["use_axis"] or "axis" in op.operation.given
    leading = x.shape[: op["axis"]] if has_axis else (-1,)
    if has_axis and not -x.ndim <= op["axis"] < x.ndim:
        raise error(f"axis {op['axis']} does not exist in a tensor of rank {x.ndim}", "give one that does")
    rows = op.g.reshape(x, (*(leading or (1,)), *weights.shape[-1:]))
    return op.g.linear(rows, weights, *bias, **_real_result(op))


@maps(Op.MATMUL)
def _matmul(op: Operands) -> Tensor:
    flags = op["transpose_a"], op["transpose_b"]
    return op.g.matmul(*(op.g.matrix_transpose(x) if turns else x for x, turns in zip(op.real, flags)))


@maps(Op.BATCH_NORM)
def _batch_norm(op: Operands) -> Tensor:
    x, scale, bias, mean, variance = op.real
    return op.g.batch_norm(x, scale=scale, bias=bias, mean=mean, variance=variance, epsilon=op["epsilon"])


@maps(Op.LAYER_NORM)
def _layer_norm(op: Operands) -> Tensor:
    axes = range(op["begin_norm_axis"], op.x.ndim)
    return op.g.layer_norm(op.x, scale=op.real[1], bias=op.real[2], axis=axes, epsilon=op["epsilon"])


@maps(Op.INSTANCE_NORM)
def _instance_norm(op: Operands) -> Tensor:
    return op.g.instance_norm(op.x, scale=op.real[1], bias=op.real[2], epsilon=op["epsilon"], channels_first=True)


@maps(Op.L2_NORMALIZE)
def _l2_normalize(op: Operands) -> Tensor:
    return op.g.l2_normalize(op.x, axis=op["axis"] or 0, epsilon=op["epsilon"])


@maps(Op.LRN)
def _lrn(op: Operands) -> Tensor:
    return op.g.local_response_norm(
        op.x, 2 * op["depth_radius"] + 1, alpha=op["alpha"], beta=op["beta"], bias=op["bias"]
    )


@maps(Op.RESIZE_BILINEAR)
def _resize(op: Operands) -> Tensor:
    size, mode, space = [op["new_height"], op["new_width"]], op["coordinate_transform_mode"], op.x.shape[1:3]
    if mode not in (0, 1, 2):
        raise error(f"its coordinate mode is {mode}", "give 0, 1 or 2 for asymmetric, aligned corners or half pixels")
    if op["preserve_aspect_ratio"]:
        if not (len(old := [n for n in space if isinstance(n, int)]) == 2):
            raise unsupported("keeping the aspect ratio of a dynamic picture", "give the input a fixed size")
        size = [int(n * min(size[0] / old[0], size[1] / old[1]) + 0.5) for n in old]
    return op.g.resize(op.x, size, align_corners=mode == 1, half_pixel=mode == 2)


@maps(Op.DETECTION_POST_PROCESS)
def _detection_post_process(op: Operands) -> list[Tensor]:
    results = op.g.detection_post_process(
        *op.real[:3],
        classes=op["num_classes"],
        max_detections=op["max_detections"],
        classes_per_detection=op["max_classes_per_detection"] or 1,
        detections_per_class=op["detections_per_class"] or 100,
        per_class=op["use_regular_nms"],
        score_threshold=op["nms_score_threshold"],
        iou_threshold=op["nms_iou_threshold"],
        scales=op.needed("scale"),
    )
    return list(results)


@maps(Op.LSTM)
def _lstm(op: Operands) -> list[Tensor]:
    """A stack of layers, with a set of weights for each layer and direction. Gates are put in the builder's order."""
    g, (x, driving, recurrent, bias, states, cells) = op.g, op.real
    if op["zoneout_cell"] or op["zoneout_hidden"] or op["proj_size"] not in (0, cells.shape[-1]):
        raise unsupported("zoneout, or a projection, for which it has no weights,", "leave those parameters out")
    directions = 2 if op["bidirectional"] or op["num_directions"] == 2 else 1
    if (
        not isinstance(count := driving.shape[0], int)
        or count % directions
        or op["num_layers"] not in (0, count // directions)
    ):
        raise error(f"it has {count} sets of weights, for {directions} direction(s)", "give each layer one for each")

    def ordered(rows: Tensor) -> Tensor:
        admit, show, keep, propose = g.split(rows, 4)
        return g.concat([admit, keep, propose, show])

    lasts = []
    for first in range(0, count, directions):
        outputs = []
        for place in range(first, first + directions):
            own = [g.slice(each, place) for each in (driving, recurrent, bias, states, cells)]
            offsets = ordered(g.add(*g.split(own[2], 2))) if op.operation.given.get("has_bias", True) else None
            output, *last = g.lstm(
                x, ordered(own[0]), ordered(own[1]), offsets, state=own[3], cell=own[4], reverse=place > first
            )
            outputs.append(output)
            lasts.append(last)
        x = g.concat(outputs, axis=-1)
    return [x, *(g.stack(column) for column in zip(*lasts))]
