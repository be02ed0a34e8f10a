"""Chooses the runs of convolutions and windows that pass through the cache line by line, and lowers them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from dunnock.backends.cpu.kernels.line_buffer import LineBufferKernel
from dunnock.backends.cpu.lowering.parts import Held, Pieces
from dunnock.backends.cpu.lowering.steps import Steps
from dunnock.backends.cpu.lowering.windows import checks_border, lower_direct, lower_window, prepare_direct
from dunnock.backends.cpu.target import VectorUnit
from dunnock.backends.lowering.program_builder import Epilogue
from dunnock.backends.lowering.views import View
from dunnock.backends.protocol import ALIGNMENT
from dunnock.ir import dims
from dunnock.ir.dims import Dim, Sizes
from dunnock.ir.types import INT8, UINT8, TensorType
from dunnock.ir.values import Op, Value, data_of
from dunnock.ops.composites.fused import COPY, Chain, Fused, Link
from dunnock.ops.primitives.convolution import Conv
from dunnock.ops.primitives.pooling import Pool

_TYPICAL_SIDE = 480
"""Of a picture whose size is dynamic."""
_LEAST_BAND_WIDTH = 20
_MOST_BAND_WINDOW = 7
_MOST_WEIGHTS_PER_LINE = 2.5


def _anchor(node: Value) -> Op | None:
    return node.op.anchor if isinstance(node.op, Fused) else node.op


def _band_role(unit: VectorUnit, node: Value) -> str:
    """w for a window, p for a pointwise convolution, c for another that can be done a line at a time."""
    op = _anchor(node)
    if not isinstance(op, Conv | Pool) or len(op.window) != 2:
        return "-"
    is_small = op.window[0].size <= _MOST_BAND_WINDOW and isinstance(node.shape[-1], int)
    if isinstance(op, Pool):
        return "w" if is_small else "-"
    if (weights := data_of(node.inputs[1])) is None:
        return "-"
    if op.is_depthwise(weights.shape) and weights.dtype != INT8:
        return "w" if is_small else "-"
    if (
        op.groups > 1
        or weights.nbytes > unit.cache_bytes // 4
        or checks_border(op, weights.shape[-2], node.inputs[0].dtype)
    ):
        return "-"
    if all((axis.size, axis.stride, axis.is_padded) == (1, 1, False) for axis in op.window):
        return "p"
    return "c" if weights.shape[-2] < unit.lanes else "-"  # With more channels, Winograd's method may do better.


def repays_chaining(unit: VectorUnit, run: Sequence[Value]) -> bool:
    if "".join(_band_role(unit, node) for node in run) not in ("pwp", "cwp", "pw", "cw", "wp"):
        return False
    typical = Sizes(defaultdict(lambda: _TYPICAL_SIDE))
    lines = [typical(dims.product(node.shape[2:])) * node.dtype.itemsize for node in run[:-1]]
    image_bytes = sum(line * typical(node.shape[1]) for line, node in zip(lines, run))
    # The weights are read again for every line.
    weight_bytes = sum(typical(node.inputs[1].type.nbytes) for node in run if isinstance(_anchor(node), Conv))
    is_wide = typical(run[-1].shape[2]) >= _LEAST_BAND_WIDTH
    return is_wide and image_bytes > unit.cache_bytes // 2 and weight_bytes <= _MOST_WEIGHTS_PER_LINE * sum(lines)


def _line(number: int, image: TensorType, lanes: int) -> tuple[View, Dim]:
    """A line of `image` in scratch, and its bytes. No vector of a pixel straddles two cache lines."""
    *_, width, channels = image.shape
    pixel = dims.round_up(channels, lanes) if dims.at_least(channels, lanes) else channels
    view = View(Held(number), image.dtype, (1, 1, width, channels), (0, 0, pixel, 1))
    return view, dims.round_up(width * pixel * image.dtype.itemsize, ALIGNMENT)


def _epilogue(pieces: Pieces, link: Link, own: Sequence[View], is_first: bool, result: View) -> Epilogue:
    if not isinstance(link.op, Fused):
        return Epilogue(result, COPY)
    operands = (view.broadcast(link.result.shape) for view in own[link.op.anchor_arity - (not is_first) :])
    return Epilogue(result, link.op.formula, tuple(pieces.of(_held_still(view)) for view in operands))


def _held_still(view: View) -> View:
    """With no stride on an axis of one, a bias is seen to stay where it is from line to line."""
    return replace(view, strides=tuple(0 if extent == 1 else by for extent, by in zip(view.shape, view.strides)))


def lower_chain(steps: Steps, chain: Chain, operands: list[View], result: View) -> None:
    links = chain.links
    inputs = chain.shared_out(operands)
    at = int(isinstance(links[0].anchor, Conv) and links[0].anchor.groups == 1)  # The place of the window.
    pieces = Pieces(steps, [1, 1], result)
    source = inputs[0][0]
    before = None
    after = None
    ring_bytes: Dim = 0
    if at:
        assert isinstance(links[0].anchor, Conv)
        conv, x = prepare_direct(steps, links[0].anchor, source, inputs[0][1])
        down = conv.window[0]
        (ring, ring_bytes) = _line(0, links[0].result, steps.unit.lanes)
        lines = replace(x, offset=pieces.of(x.narrow(1, 0, 1, down.stride)).offset, shape=(1, down.span, *x.shape[2:]))
        before = pieces.part(
            lambda: lower_direct(steps, conv, lines, inputs[0][1], _epilogue(pieces, links[0], inputs[0], True, ring))
        )
        source = replace(ring, shape=links[0].result.shape)
    else:
        source = steps.with_adjacent_columns(replace(source, shape=(*source.shape[:-1], links[0].result.shape[-1])))
    has_after = at + 1 < len(links)
    op = links[at].anchor
    assert isinstance(op, Conv | Pool)
    middle, middle_bytes = _line(1, links[at].result, steps.unit.lanes) if has_after else (pieces.of(result), 0)
    epilogue = _epilogue(pieces, links[at], inputs[at], not at, middle)
    if isinstance(op, Pool):
        window = pieces.part(lambda: lower_window(steps, op.function, op.window, source, epilogue))
    else:
        weights = inputs[at][not at]
        zero_point = op.zero_point if source.dtype == UINT8 else None
        window = pieces.part(lambda: lower_window(steps, "add", op.window, source, epilogue, weights, zero_point))
    if has_after:
        last = links[-1].anchor
        final = _epilogue(pieces, links[-1], inputs[-1], False, pieces.of(result))
        assert isinstance(last, Conv)
        after = pieces.part(lambda: lower_direct(steps, last, middle, inputs[-1][0], final))
    steps.add(LineBufferKernel(before, window, after, ring_bytes, middle_bytes), pieces.operands)
