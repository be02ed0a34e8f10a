"""Pooling over regions of interest.

Tensors here have the axes [region, bin row, bin column, sample row, sample column], and then perhaps channels. Every
bin gets as many samples as the largest needs.
"""

from __future__ import annotations

import functools
import math

from dunnock.formats.onnx.converters.registry import converts
from dunnock.formats.onnx.converters.windows import channels_first, channels_last, per_axis
from dunnock.formats.onnx.node import Node
from dunnock.ir.dims import Dim
from dunnock.ir.graph import Value
from dunnock.ir.types import INT64
from dunnock.ops.elementwise import Elementwise, apply, as_value, cast, clip, where
from dunnock.ops.expectations import expect_shape
from dunnock.ops.gathering import checked, from_start, take_points
from dunnock.ops.interpolation import Tap, clamped, interpolate, linear_taps, weighted_readings
from dunnock.ops.movement import along, narrow, reshape, unsqueeze
from dunnock.ops.numerics import widened
from dunnock.ops.reduction import reduce
from dunnock.ops.sources import Iota

_RANK = 5
_SAMPLE_AXES = (3, 4)


def _operands(node: Node, columns: int) -> tuple[Value, list[Value]]:
    """The images with their channels last, and each column of the regions."""
    x, regions = node.floating(min_rank=4), node.floating(1, min_rank=2)
    regions = widened(expect_shape(regions, (regions.shape[0], columns), "rois"))
    images = channels_last(widened(expect_shape(x, x.shape[:4], "input")))
    return images, [along(narrow(regions, 1, column, 1), 0, _RANK) for column in range(columns)]


def _image_numbers(indices: Value, x: Value) -> Value:
    return checked(from_start(indices, x.shape[0]), x.shape[0])


def _largest(node: Node, counts: Value) -> Dim:
    most = reshape(reduce("maximum", counts, range(counts.rank)), ())
    largest: Dim = node.elements(reduce("maximum", reshape(apply("maximum", most, 1), (1,)), [0])).item()
    return largest


def _finished(node: Node, pooled: Value) -> Value:
    return channels_first(cast(reshape(pooled, (*pooled.shape[:3], pooled.shape[-1])), node.input().dtype))


def _aligned_axis(node: Node, axis: int, start: Value, end: Value, extent: Dim) -> tuple[list[Tap], Value, Value]:
    """The taps of the samples, which of those samples belong to their bin, and how many do."""
    modes = ("half_pixel", "output_half_pixel") if node.opset >= 16 else ("output_half_pixel",)
    is_centered = node.choice("coordinate_transformation_mode", modes) == "half_pixel"
    start, end = (edge * node.number("spatial_scale", 1) - 0.5 * is_centered for edge in (start, end))
    bins = node.positive(("output_height", "output_width")[axis], 1)
    size = (end - start if is_centered else apply("maximum", end - start, 1)) / bins
    most: Dim
    if (ratio := node.integer("sampling_ratio", 0)) > 0:
        count, most = as_value(ratio, size.dtype), ratio
    else:
        count = apply("ceil", size)
        most = _largest(node, cast(count, INT64))
    bin_numbers, samples = (
        along(cast(Iota(n)(), size.dtype), place + axis, _RANK) for n, place in ((bins, 1), (most, 3))
    )
    coordinate = start + bin_numbers * size + (samples + 0.5) * size / apply("maximum", count, 1)
    belongs = samples < count
    counts = apply("and", belongs, apply("equal", coordinate, clip(coordinate, -1, extent)))
    taps = [clamped(tap, extent) for tap in linear_taps(clip(coordinate, 0, extent - 1))]
    return [Tap(tap.position, tap.weight, counts) for tap in taps], belongs, count


@converts("RoiAlign")
def _roi_align(node: Node) -> Value:
    x, (left, top, right, bottom) = _operands(node, 4)
    image = along(_image_numbers(expect_shape(node.input(2), left.shape[:1], "batch_indices"), x), 0, _RANK)
    row_taps, in_rows, rows = _aligned_axis(node, 0, top, bottom, x.shape[1])
    column_taps, in_columns, columns = _aligned_axis(node, 1, left, right, x.shape[2])
    axes, belongs = (row_taps, column_taps), (in_rows, in_columns)
    count = unsqueeze(apply("maximum", rows, 0) * apply("maximum", columns, 0), [-1])
    if node.choice("mode", ("avg", "max")) == "avg":
        return _finished(node, reduce("add", interpolate(x, image, axes), _SAMPLE_AXES) / apply("maximum", count, 1))
    # ONNX's test data and ONNX Runtime take the largest weighted corner, not the largest interpolated sample.
    corners = functools.reduce(Elementwise("maximum"), weighted_readings(x, image, axes))
    largest = reduce("maximum", where(unsqueeze(apply("and", *belongs), [-1]), corners, -math.inf), _SAMPLE_AXES)
    return _finished(node, where(count > 0, largest, 0))


def _rounded_away(x: Value) -> Value:
    whole = apply("floor", apply("abs", x))
    size = whole + cast(apply("less_equal", 0.5, apply("abs", x) - whole), x.dtype)
    return where(x < 0, -size, size)


def _whole_axis(node: Node, axis: int, start: Value, end: Value, extent: Dim) -> tuple[Value, Value]:
    """The positions in each bin, with its last one repeated as needed, and whether it has any."""
    bins = per_axis(node, "pooled_shape", 2, 1)[axis]
    start, end = (_rounded_away(edge * node.number("spatial_scale", 1)) for edge in (start, end))
    size = apply("maximum", end - start + 1, 1) / bins
    numbers = along(cast(Iota(bins)(), size.dtype), 1 + axis, _RANK)
    edges = apply("floor", numbers * size), apply("ceil", (numbers + 1) * size)
    low, high = (cast(clip(edge + start, 0, extent), INT64) for edge in edges)
    positions = low + along(Iota(_largest(node, high - low))(), 3 + axis, _RANK)
    return apply("maximum", apply("minimum", positions, high - 1), 0), low < high


@converts("MaxRoiPool")
def _max_roi_pool(node: Node) -> Value:
    node.integers("pooled_shape")
    x, (image, left, top, right, bottom) = _operands(node, 5)
    positions, is_filled = zip(
        _whole_axis(node, 0, top, bottom, x.shape[1]), _whole_axis(node, 1, left, right, x.shape[2])
    )
    largest = reduce("maximum", take_points(x, [_image_numbers(image, x), *positions]), _SAMPLE_AXES)
    return _finished(node, where(unsqueeze(apply("and", *is_filled), [-1]), largest, 0))
