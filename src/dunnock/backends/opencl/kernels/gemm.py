"""Matrix products, convolution and its gradient, each as a GEMM. Convolutions use implicit im2col."""

from __future__ import annotations

from dunnock.backends.lowering.program_builder import Epilogue
from dunnock.backends.lowering.views import View
from dunnock.backends.opencl.expressions import Term
from dunnock.backends.opencl.kernels.reductions import add_reduction
from dunnock.backends.opencl.kernels.tiles import Factor, Gemm, add_gemm
from dunnock.backends.opencl.kernels.windows import Image, add_window, centered
from dunnock.backends.opencl.source import Source
from dunnock.backends.opencl.steps import Steps
from dunnock.backends.opencl.vectors import converted, lanes_for
from dunnock.ir import dims
from dunnock.ir.types import FLOAT32, INT8, INT32, UINT8
from dunnock.ir.values import Cast
from dunnock.ops.composites.int4 import Int4MatMul
from dunnock.ops.primitives.backward import ConvWeightGradient
from dunnock.ops.primitives.convolution import Conv
from dunnock.ops.primitives.matmul import MatMul
from dunnock.ops.window import tap_count

_LEAST_PANEL = 8


def _packed(steps: Steps, weights: View, groups: int = 1) -> Factor | None:
    """For a constant [*taps, depth, groups * columns] whose columns fill whole vectors."""
    columns = weights.shape[-1] // groups
    if (width := lanes_for(columns, 16)) < _LEAST_PANEL or (panels := steps.in_panels(weights, width)) is None:
        return None

    def right(k: Source, group: str, column: str, tap: str, depth: str, lanes: int) -> Term:
        panel, within = k.unflatten(k.index(f"{group} * {k.n(columns)} + {column}"), (panels.shape[0], width))
        row = f"({tap} * {k.n(weights.shape[-2])} + {depth})"
        return centered(k, k.load(panels, k.dot([panel, row, within], panels.strides), lanes, 1), 0)

    return Factor(right, False)


def _add_matrices(steps: Steps, a: View, zero_point: int, right: Factor, split: int, epilogue: Epilogue) -> None:
    """The result's axes before `split` are groups, and the others but the last are rows."""
    *leading, columns = epilogue.result.shape
    a, rows, dtype = (
        a.broadcast((*leading, a.shape[-1])),
        dims.product(leading[split:]),
        INT32 if a.dtype == UINT8 else FLOAT32,
    )

    def left(k: Source, group: str, row: str, _: str, depth: str, lanes: int) -> Term:
        place = f"{k.offset(a.axes(0, split), group)} + {k.offset(a.axes(split, -1), row)}"
        return centered(k, k.load(a, f"{place} + {k.dot([depth], a.strides[-1:])}", lanes, a.strides[-1]), zero_point)

    def write(k: Source, total: Term, group: str, row: str, column: str) -> None:
        k.write(epilogue, [total], k.index(f"{group} * {k.n(rows)} + {row}"), column, len(leading), total.lanes)

    factors = Factor(left, a.strides[-1] == 1), right
    add_gemm(
        steps,
        Gemm(dtype, dims.product(leading[:split]), rows, columns, 1, a.shape[-1], *factors, write, dtype == INT32),
    )


def add_matmul(steps: Steps, op: MatMul, a: View, b: View, epilogue: Epilogue) -> None:
    batch = epilogue.result.shape[:-2]
    # Batch axes over which `b` stays the same are only more rows.
    split = 0 if b.axes(0, -2).size == 1 else len(batch)
    b = steps.narrowed(b)
    packed, b = None if split else _packed(steps, b), b.broadcast((*batch, *b.shape[-2:]))

    def right(k: Source, group: str, column: str, _: str, depth: str, lanes: int) -> Term:
        place = f"{k.offset(b.axes(0, split), group)} + {k.dot([depth, column], b.strides[-2:])}"
        return centered(k, k.load(b, place, lanes, b.strides[-1]), 0)

    _add_matrices(steps, a, op.zero_point, packed or Factor(right, b.strides[-1] != 1), split, epilogue)


def add_int4_matmul(steps: Steps, op: Int4MatMul, inputs: list[View], epilogue: Epilogue) -> None:
    a, packed, scales, zero_points = inputs

    def right(k: Source, _: str, column: str, __: str, depth: str, lanes: int) -> Term:
        block = k.index(f"{depth} / {op.block}")
        scale, zero = (
            k.render(Cast(FLOAT32), k.hold(k.at(each, block, column, 1, lanes)))
            for each in (scales, zero_points.broadcast(scales.shape))
        )
        pairs = converted(k.at(packed, k.index(f"{depth} / 2"), column, 1, lanes), INT32)
        levels = converted(Term(f"{pairs} >> {depth} % 2 * 4 & 15", INT32, lanes), FLOAT32)
        return Term(f"({levels} - {zero}) * {scale}", FLOAT32, lanes)

    _add_matrices(steps, a, 0, Factor(right, False), 0, epilogue)


def add_conv(steps: Steps, op: Conv, x: View, weights: View, epilogue: Epilogue) -> None:
    *positions, filters = epilogue.result.shape
    image, depth, columns = Image(x, op.window, tuple(positions)), weights.shape[-2], filters // op.groups
    weights = steps.narrowed(weights)
    if depth == 1 and op.groups > 1:
        add_window(steps, "add", image, epilogue, weights, op.zero_point)
        return

    def left(k: Source, group: str, row: str, tap: str, channel: str, lanes: int) -> Term:
        return image.read(k, row, tap, f"({group} * {k.n(depth)} + {channel})", op.zero_point, lanes)

    def right(k: Source, group: str, column: str, tap: str, channel: str, lanes: int) -> Term:
        place = k.dot([channel, f"({group} * {k.n(columns)} + {column})"], weights.strides[-2:])
        place = f"{k.offset(weights.axes(0, -2), tap)} + {place}"
        return centered(k, k.load(weights, place, lanes, weights.strides[-1]), 0)

    def write(k: Source, total: Term, group: str, row: str, column: str) -> None:
        k.write(epilogue, [total], row, k.index(f"{group} * {k.n(columns)} + {column}"), len(positions), total.lanes)

    sizes = op.groups, dims.product(positions), columns, image.taps, depth
    factors = (
        Factor(left, x.strides[-1] == 1),
        _packed(steps, weights, op.groups) or Factor(right, weights.strides[-1] != 1),
    )
    add_gemm(steps, Gemm(INT32 if x.dtype == UINT8 else FLOAT32, *sizes, *factors, write, weights.dtype == INT8))


def add_weight_gradient(steps: Steps, op: ConvWeightGradient, x: View, gradient: View, epilogue: Epilogue) -> None:
    """A GEMM whose depth is the pixels. With one channel to a group it would be too thin, so a reduction does it."""
    *_, depth, filters = epilogue.result.shape
    image = Image(x, op.window, gradient.shape[:-1])
    columns = filters // op.groups
    last = len(x.shape) - 1
    taps = tap_count(op.window)
    pixels = dims.product(image.positions)
    if depth == 1 and op.groups > 1:

        def term(k: Source, result: str, pixel: str) -> Term:
            tap, channel = k.unflatten(result, (taps, filters))
            seen = image.read(k, pixel, tap, f"{channel} / {k.n(columns)}")
            return Term(f"{seen} * {k.at(gradient, pixel, channel, last)}", FLOAT32)

        add_reduction(steps, "add", FLOAT32, pixels, term, epilogue, is_adjacent=False)
        return

    def left(k: Source, group: str, row: str, _: str, pixel: str, lanes: int) -> Term:
        tap, channel = k.unflatten(row, (taps, depth))
        return image.read(k, pixel, tap, f"({group} * {k.n(depth)} + {channel})")

    def right(k: Source, group: str, column: str, _: str, pixel: str, lanes: int) -> Term:
        return k.at(gradient, pixel, k.index(f"{group} * {k.n(columns)} + {column}"), last, lanes)

    def write(k: Source, total: Term, group: str, row: str, column: str) -> None:
        k.write(epilogue, [total], row, k.index(f"{group} * {k.n(columns)} + {column}"), last, total.lanes)

    factors = Factor(left, False), Factor(right, False)
    add_gemm(steps, Gemm(FLOAT32, op.groups, taps * depth, columns, 1, pixels, *factors, write))
