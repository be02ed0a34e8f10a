"""Pooling over regions of interest."""

from __future__ import annotations

from collections.abc import Sequence

from dunnock.formats.onnx.converters.registry import converts
from dunnock.formats.onnx.converters.windows import channels_first, channels_last, per_axis
from dunnock.formats.onnx.node import Node
from dunnock.ir.dims import Dim
from dunnock.ir.values import Value, apply, cast
from dunnock.ops.composites.shape_assertions import expect_shape
from dunnock.ops.functions.numerics import widened
from dunnock.ops.functions.regions import Regions
from dunnock.ops.primitives.movement import narrow
from dunnock.ops.primitives.reduction import reduce_all


def _rois(node: Node, columns: int) -> Value:
    regions = node.floating(1, min_rank=2)
    return widened(expect_shape(regions, (regions.shape[0], columns), "rois"))


def _regions(node: Node, boxes: Value, images: Value, bins: Sequence[int]) -> Regions:
    def largest(counts: Value, _: Dim) -> Dim:
        return node.sizes.size(apply("maximum", reduce_all("maximum", counts), 1))

    x = node.floating(min_rank=4)
    pictures = channels_last(widened(expect_shape(x, x.shape[:4], "input")))
    return Regions(pictures, boxes, images, bins, node.number("spatial_scale", 1), largest)


@converts("RoiAlign")
def _roi_align(node: Node) -> Value:
    boxes, bins = _rois(node, 4), [node.positive(name, 1) for name in ("output_height", "output_width")]
    modes = ("half_pixel", "output_half_pixel") if node.opset >= 16 else ("output_half_pixel",)
    pooled = _regions(node, boxes, expect_shape(node.input(2), boxes.shape[:1], "batch_indices"), bins).aligned(
        node.integer("sampling_ratio", 0),
        is_centered=node.choice("coordinate_transformation_mode", modes) == "half_pixel",
        is_average=node.choice("mode", ("avg", "max")) == "avg",
    )
    return channels_first(cast(pooled, node.input().dtype))


@converts("MaxRoiPool")
def _max_roi_pool(node: Node) -> Value:
    node.integers("pooled_shape")
    rois = _rois(node, 5)
    regions = _regions(node, narrow(rois, 1, 1, 4), narrow(rois, 1, 0, 1), per_axis(node, "pooled_shape", 2, 1))
    return channels_first(cast(regions.pooled(), node.input().dtype))
