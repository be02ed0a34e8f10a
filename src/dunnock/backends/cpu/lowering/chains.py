"""Chooses the runs of nodes that pass through the cache piece by piece, and lowers each to one kernel."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from dunnock.backends.cpu.kernels.chains import AttentionKernel, LineBufferKernel, Moving, Part
from dunnock.backends.cpu.lowering.gemm import lower_matmul
from dunnock.backends.cpu.lowering.reductions import lower_rows
from dunnock.backends.cpu.lowering.steps import Operands, Steps
from dunnock.backends.cpu.lowering.windows import checks_border, lower_direct, lower_window, prepare_direct
from dunnock.backends.cpu.target import VectorUnit
from dunnock.backends.lowering.program_builder import Epilogue
from dunnock.backends.lowering.views import Storage, View
from dunnock.backends.protocol import ALIGNMENT
from dunnock.ir import dims
from dunnock.ir.dims import Dim, Sizes
from dunnock.ir.types import FLOAT32, INT8, UINT8, TensorType
from dunnock.ir.values import Op, Value, data_of
from dunnock.ops.composites.fused import COPY, Chain, Fused, Link
from dunnock.ops.composites.normalization import Softmax
from dunnock.ops.primitives.convolution import Conv
from dunnock.ops.primitives.matmul import MatMul
from dunnock.ops.primitives.pooling import Pool

_TYPICAL_SIDE = 480
"""Of a picture whose size is dynamic."""
_LEAST_BAND_WIDTH = 20
_MOST_BAND_WINDOW = 7
_MOST_WEIGHTS_PER_LINE = 2.5
_MOST_QUERIES = 128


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


def _is_attention(run: Sequence[Value]) -> bool:
    first, softmax, last = run
    return (
        [type(_anchor(node)) for node in run] == [MatMul, Softmax, MatMul]
        and {value.dtype for value in (first.inputs[0], *run)} == {FLOAT32}
        and data_of(first.inputs[1]) is None is data_of(last.inputs[1])
        and softmax.shape[:-1] == last.shape[:-1]
        and last.rank > 2
    )


def repays_chaining(unit: VectorUnit, run: Sequence[Value]) -> bool:
    if len(run) == 3 and _is_attention(run):
        return True
    if "".join(_band_role(unit, node) for node in run) not in ("pwp", "cwp", "pw", "cw", "wp"):
        return False
    typical = Sizes(defaultdict(lambda: _TYPICAL_SIDE))
    lines = [typical(dims.product(node.shape[2:])) * node.dtype.itemsize for node in run[:-1]]
    image_bytes = sum(line * typical(node.shape[1]) for line, node in zip(lines, run))
    # The weights are read again for every line.
    weight_bytes = sum(typical(node.inputs[1].type.nbytes) for node in run if isinstance(_anchor(node), Conv))
    is_wide = typical(run[-1].shape[2]) >= _LEAST_BAND_WIDTH
    return is_wide and image_bytes > unit.cache_bytes // 2 and weight_bytes <= _MOST_WEIGHTS_PER_LINE * sum(lines)


@dataclass(eq=False)
class _Held(Storage):
    """One of the places in a chain's scratch."""

    number: int


class _Pieces:
    """Lowers links for one piece, whose coordinates are symbols, and finds how each operand moves with them."""

    def __init__(self, steps: Steps, counts: Sequence[Dim], result: View) -> None:
        self._steps, self._counts = steps, counts
        self._names = [f"(piece {axis})" for axis in range(len(counts))]
        self.operands = Operands([result], in_lockstep=[0])

    def of(self, view: View, axes: int | None = None) -> View:
        for axis, (name, count) in enumerate(zip(self._names[:axes], self._counts)):
            view = view.narrow(axis, dims.symbol(name), count)
        return view

    def epilogue(self, link: Link, own: Sequence[View], is_first: bool, result: View) -> Epilogue:
        if not isinstance(link.op, Fused):
            return Epilogue(result, COPY)
        operands = own[link.op.anchor_arity - (not is_first) :]
        return Epilogue(result, link.op.formula, tuple(self.of(view.broadcast(link.result.shape)) for view in operands))

    def part(self, lower: Callable[[], None]) -> Part:
        kernel, own = self._steps.capture(lower)
        return Part(kernel, tuple(map(self._moving, own.views)))

    def _moving(self, view: View) -> Moving | int:
        if isinstance(view.storage, _Held):
            return view.storage.number
        origin = dict.fromkeys(self._names, 0)
        start = dims.substitute(view.offset, origin)
        strides = ((dims.substitute(view.offset, origin | {name: 1}) - start) * view.dtype.itemsize for name in origin)
        return Moving(self.operands.slot(replace(view, offset=start)), tuple(strides))


def lower_chain(steps: Steps, op: Chain, inputs: list[View], result: View) -> None:
    lower = _lower_attention if isinstance(op.links[0].anchor, MatMul) else _lower_band
    lower(steps, op.links, op.shared_out(inputs), result)


def _lower_attention(steps: Steps, links: Sequence[Link], inputs: Sequence[list[View]], result: View) -> None:
    *batch, rows, columns = links[0].result.shape
    blocks = dims.ceil_div(rows, _MOST_QUERIES)
    block = dims.ceil_div(rows, blocks)
    pieces, ones = _Pieces(steps, [*[1] * len(batch), block], result), (1,) * len(batch)
    queries, keys, values = (view.broadcast((*batch, *view.shape[-2:])) for view in (*inputs[0][:2], inputs[2][0]))
    scores, softmax = View.whole(_Held(0), TensorType(FLOAT32, (*ones, block, columns))), links[1].anchor
    assert isinstance(softmax, Softmax)
    first, second, third = (
        pieces.epilogue(links[place], inputs[place], not place, view)
        for place, view in enumerate((scores, scores, pieces.of(result)))
    )
    parts = (
        pieces.part(lambda: lower_matmul(steps, MatMul(), pieces.of(queries), pieces.of(keys, -1), first)),
        pieces.part(lambda: lower_rows(steps, softmax, scores, second)),
        pieces.part(lambda: lower_matmul(steps, MatMul(), scores, pieces.of(values, -1), third)),
    )
    steps.add(AttentionKernel(parts, tuple(batch), rows, blocks, block, scores.type.nbytes), pieces.operands)


def _line(number: int, image: TensorType, lanes: int) -> tuple[View, Dim]:
    """A line of `image` in scratch, and its bytes. No vector of a pixel straddles two cache lines."""
    *_, width, channels = image.shape
    pixel = dims.round_up(channels, lanes) if dims.at_least(channels, lanes) else channels
    view = View(_Held(number), image.dtype, (1, 1, width, channels), (0, 0, pixel, 1))
    return view, dims.round_up(width * pixel * image.dtype.itemsize, ALIGNMENT)


def _lower_band(steps: Steps, links: Sequence[Link], inputs: Sequence[list[View]], result: View) -> None:
    at = int(isinstance(links[0].anchor, Conv) and links[0].anchor.groups == 1)  # The place of the window.
    pieces, source, before, after = _Pieces(steps, [1, 1], result), inputs[0][0], None, None
    ring_bytes: Dim = 0
    if at:
        assert isinstance(links[0].anchor, Conv)
        conv, x = prepare_direct(steps, links[0].anchor, source, inputs[0][1])
        down, (ring, ring_bytes) = conv.window[0], _line(0, links[0].result, steps.unit.lanes)
        lines = replace(x, offset=pieces.of(x.narrow(1, 0, 1, down.stride)).offset, shape=(1, down.span, *x.shape[2:]))
        before = pieces.part(
            lambda: lower_direct(steps, conv, lines, inputs[0][1], pieces.epilogue(links[0], inputs[0], True, ring))
        )
        source = replace(ring, shape=links[0].result.shape)
    else:
        source = steps.with_adjacent_columns(replace(source, shape=(*source.shape[:-1], links[0].result.shape[-1])))
    has_after, op = at + 1 < len(links), links[at].anchor
    assert isinstance(op, Conv | Pool)
    middle, middle_bytes = _line(1, links[at].result, steps.unit.lanes) if has_after else (pieces.of(result), 0)
    epilogue = pieces.epilogue(links[at], inputs[at], not at, middle)
    if isinstance(op, Pool):
        window = pieces.part(lambda: lower_window(steps, op.function, op.window, source, epilogue))
    else:
        weights, zero_point = inputs[at][not at], op.zero_point if source.dtype == UINT8 else None
        window = pieces.part(lambda: lower_window(steps, "add", op.window, source, epilogue, weights, zero_point))
    if has_after:
        last, final = links[-1].anchor, pieces.epilogue(links[-1], inputs[-1], False, pieces.of(result))
        assert isinstance(last, Conv)
        after = pieces.part(lambda: lower_direct(steps, last, middle, inputs[-1][0], final))
    steps.add(LineBufferKernel(before, window, after, ring_bytes, middle_bytes), pieces.operands)
