"""Cases that need more from the writer than one ONNX node, beyond those in the back ends' table."""

import itertools

import numpy as np

from dunnock.ir import dims
from dunnock.ir.types import FLOAT32, INT8, INT16, INT32, UINT8, Quantization
from dunnock.ir.values import apply, cast, clip, extents, where
from dunnock.ops.composites.normalization import Standardize
from dunnock.ops.composites.quantization import Dequantize, Quantize
from dunnock.ops.primitives.bits import Bitcast
from dunnock.ops.primitives.convolution import Conv
from dunnock.ops.primitives.indexing import Take
from dunnock.ops.primitives.lookup import all_values, look_up
from dunnock.ops.primitives.matmul import matmul
from dunnock.ops.primitives.movement import Concat, move_axis, narrow, pad, reshape, transpose
from dunnock.ops.primitives.pooling import AveragePool, Pool
from dunnock.ops.primitives.reduction import ArgExtreme, reduce
from dunnock.ops.primitives.scattering import Scatter
from dunnock.ops.primitives.sorting import ArgSort
from dunnock.ops.window import WindowAxis
from dunnock.plugin.cases.edges import INTEGER_TYPES, SPECIALS, conv, integer_edges, over, window
from dunnock.plugin.cases.harness import case, fixed, given

ALL_INTEGERS = (*INTEGER_TYPES, np.uint16)


def _sizes(x):
    m, n = x.shape
    sizes = (m - n) // 3, (5 - m) // (n - 2), m // n, dims.minimum(m, n, 3), dims.maximum(m - n, 1), m * n * 2 - m
    conditions = dims.equal(m, n), dims.at_least(m, n), dims.broadcast(m, dims.minimum(n, 1))
    return extents((*sizes, 7, *conditions), (2, 5))


def _slices(x):
    (n,) = x.shape
    return [
        narrow(x, 0, n - 1, n, -1),
        narrow(x, 0, n - 1, n // 2, -2),
        narrow(x, 0, n // 2, n // 3),
        narrow(x, 0, 0, 0, -1),
    ]


def _dynamic_padding(x, weights):
    n = x.shape[1]
    same = dims.maximum((dims.ceil_div(n, 2) - 1) * 2 + 3 - n, 0)
    axes = [WindowAxis(3, 2, 1, before, after) for before, after in [(same // 2, same - same // 2), (n // 2, 2)]]
    pools = [Pool(function, (axis,))(x) for axis in axes for function in ("add", "maximum")]
    return [*pools, *(Conv((axis,))(x, weights) for axis in axes), AveragePool((axes[0],), ((0, 0),))(x)]


def _stored(x, dtype, **parameters):
    quantization = Quantization(**parameters)
    return Dequantize(quantization)(Quantize(np.dtype(dtype), quantization)(x))


def _cases():
    yield (
        "sizes",
        case(_sizes, given("m", "n"), sizes=[{"m": m, "n": n} for m, n in [(1, 9), (9, 2), (4, 0), (7, 7), (0, 1)]]),
    )
    yield "slices", case(_slices, given("n"), sizes=over(n=[0, 1, 2, 7]))
    yield "dynamic-padding", case(_dynamic_padding, given(1, "n", 2), fixed(3, 2, 4), sizes=over(n=[1, 4, 7]))
    yield (
        "reshape-of-nothing",
        case(lambda x: reshape(x, (x.shape[1], 2, x.shape[0])), given("m", "n", 2), sizes=over(m=[0, 3], n=[0, 2])),
    )
    for dtype in ALL_INTEGERS:
        name, edges = dtype.__name__, {"dtype": dtype, "values": integer_edges(dtype)}
        matrix = given(5, "n", **edges)
        reductions = [lambda x, f=function: reduce(f, x, [1]) for function in ("add", "maximum", "minimum")] + [
            lambda x: reduce("multiply", x, [0]),
            lambda x: pad(x, (1, 0), (0, 2), 3),
        ]
        yield f"reductions-{name}", case(lambda x, fs=reductions: [f(x) for f in fs], matrix, sizes=over(n=[0, 1, 6]))
        yield (
            f"order-{name}",
            case(lambda x: [ArgExtreme("minimum", 1)(x), ArgSort(0)(x), ArgSort(1, True)(x)], given(5, 9, **edges)),
        )
        yield f"matmul-{name}", case(matmul, given(3, 4, dtype=dtype), fixed(4, 5, dtype=dtype))
        yield f"where-{name}", case(where, given(9, dtype=bool), given(9, **edges), given(9, **edges))
        pools = [Pool(function, window(2, 3, pads=(1, 1))) for function in ("add", "maximum")]
        yield f"pools-{name}", case(lambda x, pools=pools: [pool(x) for pool in pools], given(1, 4, 5, 2, **edges))
        exponents = {"dtype": dtype, "values": [n for n in (-3, -2, 0, 1, 2, 5, 40) if n >= np.iinfo(dtype).min]}
        yield f"power-{name}", case(lambda x, y: apply("power", x, y), given(99, **edges), fixed(99, **exponents))
    yield "power-by-an-input", case(lambda x, y: apply("power", x, y), *[given(99, dtype=np.int8)] * 2)
    yield (
        "product-of-any-length",
        case(
            lambda x: reduce("multiply", x, [0]), given("n", dtype=np.int32, values=(3, -77)), sizes=over(n=[0, 1, 9])
        ),
    )
    yield "where-of-booleans", case(where, *[given(19, dtype=bool)] * 3)
    yield "take-by-bytes", case(Take(1), given(2, 5), given(7, dtype=np.int8, values=range(-5, 5)))
    yield "table", case(lambda x: look_up(all_values(INT8).astype(FLOAT32) * 2, x), given(99, dtype=np.int8))
    yield "change-of-sign", case(Bitcast(UINT8), given(99, dtype=np.int8))
    yield "half-floats", case(lambda x: [apply("tanh", x), cast(x, INT16)], given(99, dtype=np.float16), tolerance=2e-3)
    yield (
        "bounds-keep-infinity",
        case(
            lambda x: [apply("maximum", x, 0), apply("maximum", x, 1), clip(x, 3, 2)],
            given(99, values=SPECIALS),
            tolerance=0,
        ),
    )
    doubles = given(2, 5, 6, 4, dtype=np.float64), fixed(3, 2, 2, 6, dtype=np.float64)
    yield "conv-float64", case(lambda x, w: conv(x, w, groups=2, pads=(1, 2), stride=2), *doubles, tolerance=1e-13)
    yield "average-float64", case(AveragePool(window(3, 3, pads=(1, 1)), ((0, 0),) * 2), doubles[0], tolerance=1e-13)
    operands = given(1, 4, 5, 3, dtype=np.uint8), fixed(3, 3, 1, 3, dtype=np.int16)
    yield "conv-by-int16", case(Conv(window(3, 3, pads=(1, 1)), 3, 77), *operands)
    yield (
        "pool-after-padding",
        case(lambda x: Pool("maximum", window(2, 2))(pad(x, (0, 1, 1, 0), (0, 1, 1, 0))), given(1, 4, 4, 3)),
    )
    yield (
        "instance-norm",
        case(lambda x, g, b: Standardize((2, 3), 1e-3)(x) * g + b, given(2, 3, 4, 5), *[fixed(3, 1, 1)] * 2),
    )
    yield (
        "layer-norm",
        case(lambda x, g, b: Standardize((1, 2), 1e-3)(x) * g + b, given(2, 4, 5), fixed(4, 5), fixed(5)),
    )
    yield "slopes", case(lambda x, a: [where(x < 0, x * a, x), clip(x * 0.3 + 0.4, 0, 1)], given(3, 9), fixed(9))
    yield (
        "constants-outvote-a-transpose",
        case(lambda x, a, b: Concat(0)(transpose(x, (1, 0)), a, b), given(4, 3), *[fixed(3, 4)] * 2),
    )
    for function, dtype in itertools.product((None, "add", "multiply", "maximum"), (np.float32, np.int16)):
        operands = (
            given(4, 3, dtype=dtype),
            given(2, "n", dtype=np.int32, values=range(-2, 4)),
            given(2, "n", 3, dtype=dtype),
        )
        yield f"scatter-{function}-{dtype.__name__}", case(Scatter(function), *operands, sizes=over(n=[0, 1, 5]))
    per_axis = {"scale": (0.5, 0.25, 0.125), "zero_point": (1, -2, 0), "axis": 2}
    yield (
        "axis-follows-moves",
        case(
            lambda x: reshape(move_axis(_stored(move_axis(x, 0, 2), INT8, **per_axis), 2, 1), (2, 3, 2, 2)),
            given(3, 2, 4),
            tolerance=0,
        ),
    )
    yield (
        "axis-lost-in-a-reshape",
        case(lambda x: reshape(_stored(x, INT8, **per_axis), (4, 6)), given(2, 4, 3), tolerance=0),
    )
    yield "stored-in-32-bits", case(lambda x: _stored(x, INT32, scale=2.0**-20, zero_point=5), given(99), tolerance=0)
    yield (
        "zero-point-out-of-range",
        case(lambda x: _stored(x, INT8, scale=2.0**-7, zero_point=200), given(99), tolerance=0),
    )


EDGE_CASES = dict(_cases())
