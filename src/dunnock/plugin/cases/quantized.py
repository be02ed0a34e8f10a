"""The table's 8-bit and 16-bit cases. Every back end must give the reference's very bytes."""

from __future__ import annotations

import functools
import itertools
from typing import Any

import numpy as np

from dunnock.ir.dims import Sizes
from dunnock.ir.types import INT8, INT16, UINT8, DType, Quantization
from dunnock.ir.values import Value, apply, clip
from dunnock.ops.composites.integer_gemm import IntegerGemm
from dunnock.ops.composites.normalization import Softmax
from dunnock.ops.composites.quantization import Dequantize, Quantize, Saturate
from dunnock.ops.primitives.convolution import Conv
from dunnock.ops.primitives.matmul import MatMul, matmul
from dunnock.ops.primitives.movement import Concat, pad, transpose
from dunnock.ops.primitives.pooling import AveragePool, Pool
from dunnock.ops.primitives.reduction import mean
from dunnock.plugin.cases.edges import GEOMETRIES, ROW_EDGES, SPECIALS, VECTOR_EDGES, conv, over, same, window
from dunnock.plugin.cases.harness import Cases, Tensor, case, fixed, given

exact = functools.partial(case, tolerance=0)
u8, s8, s16, s32 = (dict[str, Any](dtype=dtype) for dtype in (np.uint8, np.int8, np.int16, np.int32))


def real(x: Value, scale: float | tuple[float, ...] = 0.02, zero_point: int = 3, axis: int | None = None) -> Value:
    return Dequantize(Quantization(scale=scale, zero_point=zero_point, axis=axis))(x)


def store(x: Value, dtype: DType = INT8, scale: float = 0.05, zero_point: int = -5) -> Value:
    return Quantize(dtype, Quantization(scale=scale, zero_point=zero_point))(x)


def layer(x: Value, weights: Value, bias: Value, weight_zero: int = 0, **geometry: Any) -> Value:
    """As a TFLite file has it: a scale for each filter, an integer bias, and a clamp."""
    scales = np.linspace(0.001, 0.003, Sizes({})(weights.shape[-1]), dtype=np.float32)
    sums = conv(
        real(x, zero_point=4 * (x.dtype != INT16)), real(weights, tuple(scales.tolist()), weight_zero, 3), **geometry
    )
    biased = sums + real(bias, tuple((scales * np.float32(0.02)).tolist()), 0, 0)
    return store(clip(biased, -2, 6), x.dtype, 0.05, 101 if x.dtype == UINT8 else 0)


def bias_of(size: int) -> Tensor:
    return fixed(size, values=range(-5000, 5000, 37), **s32)


def product_cases() -> Cases:
    """8-bit GEMMs, which must be exact: depths that end inside a word, and extreme bytes that could saturate."""
    for columns in VECTOR_EDGES:
        operands = given("m", 22, **u8), fixed(22, columns, **s8)
        yield f"bytes-packed-{columns}-columns", exact(MatMul(131), *operands, sizes=over(m=ROW_EDGES))
    for depth in (0, 1, 2, 3, 4, 5, 8, 9, 12, 15, 16, 17, 19, 24, 31, 32):
        yield f"bytes-depth-{depth}", exact(MatMul(7), given(9, depth, **u8), fixed(depth, 20, **s8))
    sizes = over(m=[0, 1, 7, 13], k=[0, 1, 2, 3, 4, 16, 21, 27], n=[0, 1, 15, 16, 17, 33, 65])
    operands = given("k", "m", **u8), given("n", "k", **s8)
    yield (
        "bytes-all-dynamic",
        exact(lambda a, b: MatMul(200)(transpose(a, (1, 0)), transpose(b, (1, 0))), *operands, sizes=sizes),
    )
    yield "bytes-beyond-the-cache", exact(MatMul(1), given(30, 2000, **u8), fixed(2000, 300, **s8))
    for weight, make in itertools.product((127, -128), (fixed, given)):
        operands = given(9, 600, values=[255], **u8), make(600, 19, values=[weight], **s8)
        yield f"255-by-{weight}-{make.__name__}-does-not-saturate", exact(MatMul(), *operands)
    for rows, (low, high) in itertools.product((1, 9), [(-64, 64), (-65, 64), (-64, 65), (-127, 127), (-128, 127)]):
        operands = given(rows, 41, values=[0, 255], **u8), fixed(41, 19, values=[low, high], **s8)
        yield f"{rows}-rows-of-extreme-bytes-by-weights-from-{low}-to-{high}", exact(MatMul(9), *operands)
    zero_points = given(values=range(100), **s32), given(6, values=range(100), **s32)
    for left, right in itertools.product((u8, s8), repeat=2):
        name = f"{left['dtype'].__name__}-by-{right['dtype'].__name__}-with-run-time-zero-points"
        yield name, exact(IntegerGemm(MatMul()), given(2, 5, 9, **left), given(2, 9, 6, **right), *zero_points)
        product = IntegerGemm(Conv(window(3, 3, pads=(1, 1)), 2))
        yield f"conv-{name}", exact(product, given(2, 4, 5, 6, **left), given(3, 3, 3, 6, **right), *zero_points)
    yield (
        "two-activations",
        exact(lambda a, b: store(matmul(real(a), real(b)), scale=0.5), given(2, 9, 7, **s8), given(2, 7, 18, **s8)),
    )


def layer_cases() -> Cases:
    """Whole quantised layers as importers write them, so that the pass to integers is tested with the kernels."""
    operands: tuple[Tensor, ...]
    images = over(b=[1, 2], w=[5, 9, 23])
    for (name, geometry), (title, channels, depth, filters) in itertools.product(
        GEOMETRIES.items(), [("stem", 3, 3, 17), ("conv", 10, 10, 33), ("depthwise", 19, 1, 19)]
    ):
        build = functools.partial(layer, groups=channels // depth, **geometry)
        operands = given("b", 6, "w", channels, **s8), fixed(3, 3, depth, filters, **s8), bias_of(filters)
        yield f"int8-{title}-{name}", exact(build, *operands, sizes=images)
    for title, channels, depth, filters in [
        ("stem", 1, 1, 8),
        ("conv", 16, 16, 24),
        ("grouped", 8, 2, 12),
        ("depthwise", 24, 1, 24),
    ]:
        build = functools.partial(layer, groups=channels // depth, pads=(1, 1))
        operands = given(1, 7, 15, channels, **u8), fixed(3, 3, depth, filters, **u8), bias_of(filters)
        yield f"uint8-{title}", exact(functools.partial(build, weight_zero=119), *operands)
        operands = (
            given(1, 7, 15, channels, values=range(-32768, 32768, 257), **s16),
            fixed(3, 3, depth, filters, values=range(-2, 3), **s8),
            bias_of(filters),
        )
        yield f"int16-{title}", exact(build, *operands)
    operands = given(1, 3, 8, 9, **u8), fixed(3, 3, 3, 8, **s8)
    yield (
        "bytes-in-planes",
        exact(lambda x, w: store(same(transpose(real(x), (0, 2, 3, 1)), real(w, 0.001, 0))), *operands),
    )
    operands = given(1, 5, 5, 8, **s8), fixed(3, 3, 8, 8, **s8), bias_of(8)
    yield "residual", exact(lambda x, w, b: store(real(layer(x, w, b, pads=(1, 1)), 0.05, 0) + real(x)), *operands)
    yield (
        "padded-bytes",
        exact(
            lambda x, w, b: layer(store(pad(real(x, zero_point=4), (0, 1, 1, 0), (0, 0, 2, 0)), INT8, 0.02, 4), w, b),
            *operands,
        ),
    )


def other_cases() -> Cases:
    """Rounding and saturation, per-channel scales, and the quantised operators that are no GEMM."""
    ties = (*SPECIALS, *(n / 2 for n in range(-9, 9)), 126.5, 127.5, 254.5, 255.5, 32766.5, -32768.5)
    forms: list[tuple[DType, int, int, int]] = [
        (UINT8, 0, 0, 255),
        (UINT8, 3, 3, 200),
        (INT8, -7, -128, 127),
        (INT8, 300, -128, 127),
        (INT16, 0, -32768, 32767),
        (UINT8, 2**23, 0, 255),
    ]
    yield "rounding-ties", exact(lambda x: [Saturate(*form)(x) for form in forms], given(999, values=ties))
    per_channel = Quantization(scale=(0.5, 0.25, 2.0), zero_point=(1, -2, 0), axis=0)
    yield "per-channel", exact(lambda x: Dequantize(per_channel)(Quantize(INT8, per_channel)(x * 9)), given(3, 21))
    for kind, scale in [(u8, 0.05), (s8, 0.05), (s16, 0.0002)]:
        dtype = np.dtype(kind["dtype"])

        def several(x: Value, dtype: DType = dtype, scale: float = scale) -> list[Value]:
            x = real(x, scale)
            fine = 256.0**-dtype.itemsize
            return [
                store(x * apply("sigmoid", x), dtype, scale, 0),
                store(Softmax(3)(x * 0.5), dtype, fine, int(np.iinfo(dtype).min)),
                store(mean(x, [1, 2]), dtype, scale / 3),
                store(AveragePool(window(3, 3, pads=(1, 1)), ((0, 0),) * 2)(x), dtype, scale),
                store(Pool("maximum", window(2, 2))(x), dtype, scale, 3),
                store(Concat(3)(x, -x), dtype, scale * 2),
            ]

        yield f"tables-sums-and-moves-{dtype}", exact(several, given(2, 5, 6, 37, **kind))


FAMILIES = (product_cases, layer_cases, other_cases)
