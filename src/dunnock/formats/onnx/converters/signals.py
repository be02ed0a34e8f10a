"""Spectra, and the filters that go with them."""

from __future__ import annotations

import numpy as np

from dunnock.formats.onnx.converters.registry import converts
from dunnock.formats.onnx.node import Node
from dunnock.formats.onnx.tensors import dtype_of
from dunnock.ir import dims
from dunnock.ir.rules import invalid, normalize_axis
from dunnock.ir.types import DType
from dunnock.ir.values import Value, cast, constant
from dunnock.ops.composites.shape_assertions import expect_shape
from dunnock.ops.functions.fourier import Signal, checked_length, inverse_transform, transform, with_length
from dunnock.ops.functions.numerics import widened
from dunnock.ops.primitives.indexing import Take
from dunnock.ops.primitives.movement import Concat, along, move_axis, narrow, reshape, unsqueeze
from dunnock.ops.primitives.sources import Iota

_LARGEST_FILTER_BANK = 1 << 26


def _signal(node: Node, x: Value) -> Signal:
    """The last axis of `x` holds the real part, and perhaps the imaginary one."""
    parts = node.pin(x.shape[-1])
    if parts not in (1, 2):
        raise invalid(f"the last axis of its signal must have 1 or 2 elements, but it is {x.type}")
    return Signal(*(reshape(narrow(widened(x), x.rank - 1, part, 1), x.shape[:-1]) for part in range(parts)))


def _joined(signal: Signal, dtype: DType) -> Value:
    parts = [unsqueeze(part, [-1]) for part in (signal.real, signal.imaginary) if part is not None]
    return cast(Concat(signal.real.rank)(*parts), dtype)


def _real_inverse(spectrum: Signal, length: int) -> Signal:
    """Each bin that has a mirror image stands for that too."""
    bins = np.arange(length // 2 + 1)
    shares = constant(np.where((bins == 0) | (2 * bins == length), 1, 2), spectrum.real.dtype)
    whole = spectrum.map(lambda part: with_length(with_length(part, len(bins)) * shares, length))
    return Signal(inverse_transform(whole, length).real)


@converts("DFT")
def _dft(node: Node) -> Value:
    x, is_inverse, is_onesided = node.floating(min_rank=2), node.flag("inverse"), node.flag("onesided")
    if node.opset < 20:
        stated = node.integer("axis", 1)
    else:
        stated = -2 if node.optional(2) is None else node.scalar(2, "axis", "i", fixed=True)
    axis = normalize_axis(stated, x.rank)
    if axis == x.rank - 1:
        raise invalid("its axis must not be the last, which holds the parts of a complex number")
    if node.optional(1) is not None:
        length = checked_length(node.scalar(1, "dft_length", "i", fixed=True))
    else:
        length = checked_length(node.pin(2 * x.shape[axis] - 2 if is_inverse and is_onesided else x.shape[axis]))
    signal = _signal(node, move_axis(x, axis, -2))
    if is_inverse and is_onesided:
        result = _real_inverse(signal, length)
    else:
        signal, bins = signal.map(lambda part: with_length(part, length)), length // 2 + 1 if is_onesided else length
        result = inverse_transform(signal, length) if is_inverse else transform(signal, length, bins)
    return move_axis(_joined(result, x.dtype), -2, axis)


@converts("STFT")
def _stft(node: Node) -> Value:
    x, step, window = node.floating(), node.scalar(1, "frame_step", "i", fixed=True), node.optional(2)
    x = reshape(x, (*x.shape, 1)) if x.rank == 2 else x  # PyTorch exports a real signal without its last axis.
    if x.rank != 3 or step < 1:
        raise invalid(f"it needs a signal of 3 axes and a positive step, but has {x.type} and {step}")
    if node.optional(3) is not None:
        length = checked_length(node.scalar(3, "frame_length", "i", fixed=True))
    else:
        length = checked_length(node.pin(x.shape[1] if window is None else window.type.size))
    starts = Iota(dims.floor_div(x.shape[1] - length, step) + 1)() * step
    positions = along(starts, 0, 2) + Iota(length)()
    frames = _signal(node, x).map(lambda part: Take(1)(part, positions))
    if window is not None:
        taper = widened(expect_shape(window, [length], "window"))
        frames = frames.map(lambda part: part * taper)
    return _joined(transform(frames, length, length // 2 + 1 if node.flag("onesided", True) else length), x.dtype)


@converts("MelWeightMatrix")
def _mel_weight_matrix(node: Node) -> Value:
    """The corners of the triangles lie on whole bins, and stop one step short of the upper edge, as in ONNX Runtime."""
    roles = ("num_mel_bins", "dft_length", "sample_rate")
    bands, length, rate = (node.scalar(index, role, "i", fixed=True) for index, role in enumerate(roles))
    edges = np.array([node.scalar(index, "edge", "f", fixed=True) for index in (3, 4)])
    if (
        min(bands, length, rate) < 1
        or bands * length > _LARGEST_FILTER_BANK
        or not 0 <= edges[0] <= edges[1] <= rate / 2
    ):
        raise invalid(f"{bands} bands from {edges[0]} to {edges[1]} Hz do not fit {length} samples at {rate} Hz")
    lowest, highest = np.log1p(edges / 700)
    hertz = 700 * np.expm1(np.linspace(lowest, highest, num=bands + 2, endpoint=False))
    corners = np.floor(hertz * (length + 1) / rate)
    offsets, widths = np.arange(length // 2 + 1)[:, None] - corners[1:-1], np.maximum(np.diff(corners), 1)
    heights = np.maximum(1 - np.abs(offsets) / np.where(offsets < 0, widths[:-1], widths[1:]), 0)
    return cast(constant(heights), dtype_of(node.integer("output_datatype", 1), "its result"))
