"""The one table of cases that every back end must pass.

Vectors hold 4, 8 or 16 floats, and a register tile is up to 8 rows by 4 vectors. Dynamic cases run every size round
those edges on one kernel; fixed sizes make kernels of their own, and so are listed apart.
"""

import functools
import itertools

import numpy as np

from dunnock.ir.types import FLOAT32, dtype_named
from dunnock.ops.cumulative import Accumulate
from dunnock.ops.elementwise import FUNCTIONS, apply, cast, clip, where
from dunnock.ops.indexing import Take
from dunnock.ops.matmul import matmul
from dunnock.ops.movement import Concat, broadcast_to, narrow, pad, reshape, transpose
from dunnock.ops.nibbles import NibbleMatMul
from dunnock.ops.normalization import BatchNorm, Softmax, Standardize
from dunnock.ops.pooling import AveragePool, Pool
from dunnock.ops.recurrence import Recurrence, trace_phase
from dunnock.ops.reduction import ArgExtreme, mean, reduce
from dunnock.ops.scattering import Scatter
from dunnock.ops.sorting import ArgSort
from dunnock.ops.sources import Iota, extents
from tests.backends import quantized_cases
from tests.backends.edges import GEOMETRIES, ROW_EDGES, SPECIALS, VECTOR_EDGES, conv, over, relu, same, window
from tests.backends.harness import Tensor, case, fixed, given

INTEGER_TYPES = (np.int8, np.uint8, np.int16, np.int32, np.uint32, np.int64, np.uint64)
WINOGRAD_TOLERANCE = 1e-4


def integer_edges(dtype):
    limits = np.iinfo(dtype)
    return tuple(n for n in (limits.min, limits.max, -7, -1, 0, 1, 2, 3, 100) if n >= limits.min)


def elementwise_cases():
    for name, function in FUNCTIONS.items():
        if name == "where":
            continue
        build = functools.partial(apply, name)
        if "f" in function.kinds:
            yield f"{name}-of-specials", case(build, *[given(999, values=SPECIALS)] * function.arity, tolerance=1e-6)
            yield f"{name}-float64", case(build, *[given(37, dtype=np.float64)] * function.arity, tolerance=1e-14)
    exact = [name for name, f in FUNCTIONS.items() if "i" in f.kinds and name not in ("where", "power")]
    for dtype in INTEGER_TYPES:
        operands = [given(333, dtype=dtype, values=integer_edges(dtype))] * 2
        yield (
            f"all-functions-{dtype.__name__}",
            case(lambda *xs: [apply(name, *xs[: FUNCTIONS[name].arity]) for name in exact], *operands),
        )
    logical = [name for name, function in FUNCTIONS.items() if "b" in function.kinds and name != "where"]
    flags = given(67, dtype=bool)
    yield "logic", case(lambda *xs: [apply(name, *xs[: FUNCTIONS[name].arity]) for name in logical], flags, flags)
    types = [np.dtype(dtype) for dtype in (bool, np.float32, np.float64, *INTEGER_TYPES)]
    for source in types:
        values = {"f": (*SPECIALS, 127.5, -128.5, 2.0**31, -(2.0**31), 2.0**63), "b": None}.get(source.kind, ())
        operand = given(131, dtype=source, values=integer_edges(source) if values == () else values)
        yield f"cast-from-{source}", case(lambda x: [cast(x, dtype) for dtype in types], operand, tolerance=0)
    yield "clip-keeps-nan", case(lambda x: clip(x, 0, 6), given(99, values=SPECIALS), tolerance=0)
    yield "where", case(lambda c, a, b: where(c, a, b), given(5, 1, dtype=bool), given(19), given(3, 1, 1))
    lengths = over(n=[*VECTOR_EDGES, 2047, 2048, 2049, 70001])
    yield "any-length", case(lambda a, b: relu(a * b + 1), given("n"), given("n"), sizes=lengths)
    yield "any-length-of-bytes", case(lambda a: a + a, given("n", dtype=np.uint8), sizes=lengths)
    for size in (1, 3, 5, 15, 17, 2049):
        yield f"rows-of-{size}", case(lambda a, b, c: a * b - c, given(3, size), given(size), given(3, 1))
    yield "scalars", case(lambda a, b: a / b, given(), given())
    pairs = [{"m": m, "n": n} for m, n in [(1, 1), (1, 21), (21, 1), (21, 21), (0, 1)]]
    yield "a-dynamic-extent-may-be-1", case(lambda a, b: a - b, given("m", "m"), given("n"), sizes=pairs)
    yield "a-long-formula", case(lambda x: functools.reduce(lambda y, n: y * 0.9 + x * n, range(40), x), given(50))
    yield "counting", case(lambda x: x + cast(Iota(x.shape[0])(), FLOAT32), given("n"), sizes=lengths)
    yield (
        "sizes-as-numbers",
        case(lambda x: [x * x.shape[0], extents(x.shape, (2,))], given("n", 3), sizes=over(n=[0, 5])),
    )


def half_cases():
    halves = [dtype_named("float16"), dtype_named("bfloat16")]
    others = [np.dtype(dtype) for dtype in (bool, np.float32, np.float64, *INTEGER_TYPES)]
    edges = (*SPECIALS, 257, 259, 2049, 2051, 65519, 65520, 2.0**-25, 3 * 2.0**-25, 2049 + 2.0**-30)
    operands = [
        given(131, dtype=dtype, values=integer_edges(dtype) if dtype.kind in "iu" else edges) for dtype in others
    ]
    for half in halves:
        yield (
            f"cast-to-{half}",
            case(lambda *xs, half=half: [cast(cast(x, half), FLOAT32) for x in xs], *operands, tolerance=0),
        )
        x = given(131, dtype=half, values=(np.nan, np.inf, -np.inf, -0.0, 1e-7, -1.5, 127.5, -129, 300, 65504))
        yield f"cast-from-{half}", case(lambda x: [cast(x, dtype) for dtype in others], x, tolerance=0)
        whole = functools.partial(Tensor, dtype=half, values=tuple(range(-40, 41)))
        yield (
            f"product-of-{half}",
            case(
                lambda a, b: relu(matmul(a, b)),
                whole(("m", 9)),
                whole((9, 35), is_constant=True),
                sizes=over(m=[1, 15]),
                tolerance=0,
            ),
        )


def movement_cases():
    for order in itertools.permutations(range(3)):
        yield f"transpose-{order}", case(functools.partial(transpose, order=order), given(3, 17, 130), tolerance=0)
    sides = over(m=[0, 1, 5, 17, 129], n=[1, 16, 127, 128])
    yield "transpose-any", case(lambda x: transpose(x, (1, 0)), given("m", "n"), sizes=sides, tolerance=0)
    for dtype in (bool, np.float16, np.int64):
        yield (
            f"moves-{np.dtype(dtype)}",
            case(lambda x: Concat(1)(transpose(x, (1, 0)), pad(x, (0, 1), (0, 2), 1)), given(19, 19, dtype=dtype)),
        )
    yield "slice-backward", case(lambda x: narrow(narrow(x, 1, 38, 20, -2), 0, 1, 2, 3), given(5, 40))
    yield "slice-nothing", case(lambda x: narrow(x, 0, 9, 0), given(5, 40))
    yield (
        "slice-dynamic",
        case(lambda t, x: narrow(t, 0, 0, x.shape[0]) + x, fixed(64, 9), given("n", 9), sizes=over(n=[0, 1, 64])),
    )
    yield "reshape-of-a-view", case(lambda x: reshape(transpose(x, (1, 0, 2)), (6, 35)) * 2, given(5, 6, 7))
    yield "reshape-of-a-slice", case(lambda x: reshape(narrow(x, 2, 1, 4), (3, 2, 5, 2, 2)), given(6, 5, 7))
    yield (
        "channel-shuffle",
        case(lambda x: reshape(transpose(reshape(relu(x), (9, 2, 12)), (0, 2, 1)), (9, 24)), given(9, 24)),
    )
    yield "broadcast", case(lambda x: broadcast_to(x, (4, 3, 21)), given(3, 1))
    for axis in range(3):
        yield (
            f"concat-{axis}-of-computed-given-and-repeated",
            case(
                lambda a, b, axis=axis: Concat(axis)(relu(a), b, relu(a), -b),
                given("n", 3, 7),
                given("n", 3, 7),
                sizes=over(n=[0, 1, 4]),
            ),
        )
    yield "concat-within-concat", case(_dense_block, given(1, 5, 5, 8), fixed(3, 3, 8, 8), fixed(3, 3, 16, 8))
    yield (
        "concat-of-a-reshape-that-must-copy",
        case(lambda a, b: Concat(1)(reshape(narrow(a, 0, 1, 6), (4, 6)), b), given(8, 4), given(4, 3)),
    )
    yield "outputs-that-are-inputs-constants-and-repeats", case(lambda x, c: [x, c, -x, -x], given(9), fixed(3))
    yield "an-output-read-again", case(lambda x: [y := relu(x), reshape(y, (6, 4)), y - mean(y, [1])], given(4, 6))
    yield "pad", case(lambda x: pad(x, (1, 0, 2), (0, 3, 17), -1.5), given("n", 2, 5), sizes=over(n=[0, 1, 3]))
    for axis, dtype in itertools.product(range(3), (np.int32, np.int64)):
        indices = given(2, "n", dtype=dtype, values=range(-5, 5))
        yield f"take-{axis}-{dtype.__name__}", case(Take(axis), given(5, 6, 19), indices, sizes=over(n=[0, 1, 9]))
    indices = given(7, dtype=np.int64, values=range(5))
    yield "take-from-a-view", case(lambda x, i: Take(0)(narrow(x, 2, 1, 3), i), given(5, 4, 6), indices)
    yield "take-into-a-concat", case(lambda x, i: Concat(2)(Take(0)(x, i), Take(0)(-x, i)), given(5, 4, 6), indices)


def _dense_block(x, first, second):
    joined = Concat(3)(relu(x), relu(same(x, first)))
    return mean(Concat(3)(joined, same(joined, second)), [1, 2])


def product_cases():
    for columns in VECTOR_EDGES:
        yield (
            f"packed-{columns}-columns",
            case(
                lambda a, b, c: relu(matmul(a, b) + c),
                given("m", 9),
                fixed(9, columns),
                fixed(columns),
                sizes=over(m=ROW_EDGES),
            ),
        )
    for rows, columns in [(1, 70), (2, 33), (5, 17), (6, 16), (7, 32), (8, 48), (9, 50), (13, 65), (49, 24)]:
        yield f"fixed-{rows}x{columns}", case(matmul, given(rows, 21), fixed(21, columns))
        yield f"fixed-{rows}x{columns}-at-run-time", case(matmul, given(rows, 6), given(6, columns))
    for depth in (0, 1, 3, 4, 5, 8):
        yield f"depth-{depth}", case(matmul, given(15, depth), fixed(depth, 20))
    everything = over(m=[0, 1, 7, 13], k=[0, 1, 4, 7], n=VECTOR_EDGES)
    yield "all-dynamic", case(matmul, given("m", "k"), given("k", "n"), sizes=everything)
    yield (
        "both-transposed",
        case(
            lambda a, b: matmul(transpose(a, (1, 0)), transpose(b, (1, 0))),
            given("k", "m"),
            given("n", "k"),
            sizes=everything,
        ),
    )
    yield "weights-beyond-the-cache", case(matmul, given("m", 700), fixed(700, 250), sizes=over(m=[1, 90, 400]))
    yield "batches-broadcast", case(matmul, given(2, 1, 9, 5), given(3, 5, 18))
    yield "batches-share-weights", case(matmul, given("b", 3, 5), given(1, 5, 18), sizes=over(b=[0, 1, 4]))
    yield "constant-batches", case(matmul, given(3, 9, 5), fixed(3, 5, 18))
    yield "constant-on-the-left", case(matmul, fixed(9, 5), given(2, 5, 18))
    yield "vectors", case(matmul, given(33), given(33))
    yield (
        "a-costly-epilogue",
        case(lambda a, b: apply("erf", matmul(a, b)), given("m", 8), fixed(8, 40), sizes=over(m=[1, 14, 15])),
    )
    yield "an-epilogue-that-changes-type", case(lambda a, b: matmul(a, b) > 0.25, given(15, 1), fixed(1, 40))
    yield (
        "a-residual-that-is-also-the-operand",
        case(lambda x, w: matmul(y := relu(x), w) + y + mean(y, [0]), given(30, 80), fixed(80, 80)),
    )
    yield (
        "shared-weights-scaled-once",
        case(lambda x, w, g: [matmul(x, w) * g, matmul(-x, w)], given(4, 5), fixed(5, 6), fixed(6)),
    )
    yield (
        "attention",
        case(
            _attention,
            *[given("b", "s", 24)] * 3,
            given("b", "s", values=(0, 0, -1e4)),
            sizes=over(b=[1, 2], s=[1, 7, 33, 70]),
        ),
    )


def ordering_cases():
    lengths = over(n=[0, 1, 2, 17, 256, 257, 700])
    for dtype, descending in itertools.product((np.float32, np.float64, np.int8, np.int64, np.uint64), (False, True)):
        operand = given(2, "n", dtype=dtype, values=SPECIALS if np.dtype(dtype).kind == "f" else integer_edges(dtype))
        yield f"sort-{dtype.__name__}-{descending}", case(ArgSort(1, descending), operand, sizes=lengths)
    yield "sort-a-middle-axis", case(ArgSort(1), given(3, 300, 5))
    sizes = over(n=[300], k=[0, 1, 5, 256, 257, 300])
    yield (
        "top-k",
        case(lambda x, k: narrow(ArgSort(0, True)(x), 0, 0, k.shape[0]), given("n", 3), given("k"), sizes=sizes),
    )
    yield (
        "top-k-of-ties",
        case(
            lambda x, k: narrow(ArgSort(1)(x), 1, 0, k.shape[0]),
            given(3, 99, values=(1, 2, 3, 4, 5, 6, 7)),
            given("k"),
            sizes=over(k=[1, 2, 3, 8, 24, 25]),
        ),
    )
    for function in (None, "add", "maximum"):
        operands = given(6, "c"), given(2, "n", dtype=np.int64, values=range(-1, 6)), given(2, "n", "c")
        yield f"scatter-{function}", case(Scatter(function), *operands, sizes=over(n=[0, 1, 9], c=[1, 19, 1025]))
    operands = given(6, 2, 3), given(4, dtype=np.int32, values=range(6)), given(4, 3, 2)
    yield (
        "scatter-into-a-concat-from-a-value-read-again",
        case(lambda x, i, u: Concat(2)(Scatter("add")(y := relu(x), i, transpose(u, (0, 2, 1))), y * 2), *operands),
    )


def nibble_cases():
    for depth, block, columns in [(64, 32, 70), (21, 16, 17), (2, 2, 1)]:
        blocks = -(-depth // block)
        for zeros in (fixed(1, 1, dtype=np.uint8, values=[8]), fixed(blocks, columns, values=range(16))):
            weights = fixed(blocks * block // 2, columns, dtype=np.uint8), fixed(blocks, columns), zeros
            name = f"4-bit-{depth}x{columns}-with-{zeros.shape}-zero-points"
            yield name, case(NibbleMatMul(block), given(2, "m", depth), *weights, sizes=over(m=[0, 1, 9]))


def recurrence_cases():
    first = {1: lambda x, r, s, p: apply("sigmoid", x[0] + r[0] / 4) * s[0] + r[1] * p[0] / 9}
    second = {0: lambda x, r, s, p: apply("tanh", x[1] + r[0] / 9) - s[1] / 4}
    op = Recurrence((trace_phase(0, first, (2, 2, 2, 1), FLOAT32), trace_phase(1, second, (2, 1, 2, 1), FLOAT32)))
    for units, make in itertools.product((1, 7, 16, 67), (fixed, given)):
        operands = given("t", "b", 2, units), make(units, 3 * units), given("b", 2, units), fixed(1, units)
        yield f"recurrence-of-{units}-{make.__name__}", case(op, *operands, sizes=over(t=[0, 1, 4], b=[0, 1, 3]))


def _attention(query, key, value, mask):
    batch, length, width = query.shape
    query, key, value = (transpose(reshape(x, (batch, length, 3, 8)), (0, 2, 1, 3)) for x in (query, key, value))
    scores = matmul(query, transpose(key, (0, 1, 3, 2))) / 4 + reshape(
        mask - reduce("maximum", mask, [1]), (batch, 1, 1, length)
    )
    return reshape(transpose(matmul(Softmax(3)(scores), value), (0, 2, 1, 3)), (batch, length, width))


def window_cases():
    images = over(b=[1, 2], h=[5, 6], w=[5, 8, 9, 10, 16, 17, 23]) + over(b=[0], h=[5], w=[5])
    for (name, geometry), (kind, shape, sizes) in itertools.product(
        GEOMETRIES.items(), [("fixed", (2, 7, 24), [{}]), ("dynamic", ("b", "h", "w"), images)]
    ):
        for title, channels, weights, groups in [
            ("conv-of-3-channels", 3, fixed(3, 3, 3, 17), 1),
            ("conv", 9, fixed(3, 2, 9, 33), 1),
            ("depthwise", 19, fixed(3, 3, 1, 19), 19),
        ]:
            build = functools.partial(conv, groups=groups, **geometry)
            yield f"{title}-{name}-{kind}", case(build, given(*shape, channels), weights, sizes=sizes)
        for function in ("add", "maximum"):
            pool = Pool(function, window(2, 3, **geometry))
            yield f"pool-{function}-{name}-{kind}", case(pool, given(*shape, 17), sizes=sizes)
    for title, channels, weights, groups in [
        ("grouped", 24, (3, 3, 8, 15), 3),
        ("grouped-thinly", 8, (3, 3, 2, 20), 4),
        ("depthwise-with-multiplier", 5, (3, 3, 1, 10), 5),
        ("depthwise-5x5", 16, (5, 5, 1, 16), 16),
        ("depthwise-13x13", 5, (13, 13, 1, 5), 5),
        ("pointwise", 20, (1, 1, 20, 24), 1),
        ("dense", 16, (3, 3, 16, 16), 1),
    ]:
        for make in (fixed, given):
            build = functools.partial(same, groups=groups)
            yield (
                f"conv-{title}-{make.__name__}",
                case(build, given(2, 6, 9, channels), make(*weights), tolerance=WINOGRAD_TOLERANCE),
            )
    yield (
        "conv-of-planes",
        case(
            lambda x, w: transpose(same(transpose(x, (0, 2, 3, 1)), w), (0, 3, 1, 2)),
            given(2, 3, 9, 14),
            fixed(7, 7, 3, 8),
        ),
    )
    for rank in (1, 3):
        shape, size = (2, *(4, 5, 11)[-rank:]), (3,) * rank
        yield f"conv-{rank}d", case(same, given(*shape, 8), fixed(*size, 8, 5))
        yield f"depthwise-{rank}d", case(functools.partial(same, groups=6), given(*shape, 6), fixed(*size, 1, 6))
    yield (
        "pool-keeps-nan",
        case(Pool("maximum", window(2, 2, stride=2)), given(1, 6, 6, 9, values=SPECIALS), tolerance=0),
    )
    yield "pool-of-bytes", case(Pool("maximum", window(3, 3, pads=(1, 1))), given(1, 5, 9, 21, dtype=np.int8))
    average = AveragePool(window(3, 3, stride=2, pads=(1, 2)), ((1, 1), (0, 0)))
    yield "average-pool", case(average, given(1, "h", "w", 5), sizes=over(h=[1, 4], w=[2, 9]))
    yield (
        "batch-norm-folds",
        case(
            lambda x, w, *p: relu(BatchNorm(3, 1e-3)(same(x, w), *p[:3], p[3] * p[3])),
            given(1, 5, 5, 4),
            fixed(3, 3, 4, 7),
            *[fixed(7)] * 4,
        ),
    )
    yield (
        "pad-joins-conv",
        case(lambda x, w: conv(pad(x, (0, 1, 0, 0), (0, 2, 3, 0)), w), given(1, 5, 5, 8), fixed(3, 3, 8, 7)),
    )
    yield (
        "pad-of-ones-does-not",
        case(lambda x, w: conv(pad(x, (0, 1, 0, 0), (0, 2, 3, 0), 1), w), given(1, 5, 5, 8), fixed(3, 3, 8, 7)),
    )


def winograd_cases():
    def residual(x, weights, bias, shortcut):
        return mean(relu(same(x, weights) + bias + relu(shortcut)), [0])

    for side, channels, filters in [(8, 64, 64), (13, 63, 65), (14, 65, 47), (30, 48, 49), (7, 96, 80), (6, 48, 64)]:
        operands = given("b", side, side, channels), fixed(3, 3, channels, filters), fixed(filters)
        yield (
            f"3x3-at-{side}-pixels-{channels}-to-{filters}",
            case(
                residual, *operands, given("b", side, side, filters), sizes=over(b=[1, 3]), tolerance=WINOGRAD_TOLERANCE
            ),
        )
    sides = over(h=[3, 4, 5, 22], w=[3, 6, 7, 8, 9, 41])
    for pads in [(0, 0), (1, 1), (0, 3)]:
        build = functools.partial(conv, pads=pads)
        yield (
            f"3x3-any-size-padded-{pads}",
            case(build, given(1, "h", "w", 48), fixed(3, 3, 48, 48), sizes=sides, tolerance=WINOGRAD_TOLERANCE),
        )


def reduction_cases():
    for function, axes in itertools.product(("add", "maximum"), [(0,), (1,), (2,), (0, 1), (0, 2), (1, 2), (0, 1, 2)]):
        build = functools.partial(reduce, function, axes=axes)
        yield f"{function}-over-{axes}", case(build, given(3, 65, 19), tolerance=5e-5)
        yield (
            f"{function}-over-{axes}-dynamic",
            case(build, given("a", 5, "c"), sizes=over(a=[0, 1, 3], c=[0, 1, 16, 21])),
        )
    for function, dtype in itertools.product(("add", "multiply", "minimum"), (np.uint8, np.int64, np.float64)):
        yield (
            f"{function}-{dtype.__name__}",
            case(lambda x, f=function: [reduce(f, x, [0]), reduce(f, x, [1])], given(5, 21, dtype=dtype)),
        )
    yield "any-and-all", case(lambda x: [reduce("maximum", x, [1]), reduce("minimum", x, [0])], given(3, 3, dtype=bool))
    yield (
        "maximum-keeps-nan",
        case(lambda x: [reduce("maximum", x, [a]) for a in (0, 1)], given(9, 19, values=SPECIALS), tolerance=0),
    )
    yield (
        "a-long-sum-stays-accurate",
        case(lambda x: reduce("add", x, [0]), given(3_000_001, values=(0.1, 0.3)), tolerance=1e-6),
    )
    yield (
        "argmax-of-ties",
        case(lambda x: [ArgExtreme("maximum", 1, last)(x) for last in (False, True)], given(9, 35, values=(1, 2, 3))),
    )
    yield (
        "running-totals",
        case(
            lambda x: [Accumulate("add", axis)(x) for axis in range(3)] + [Accumulate("multiply", 1)(x)],
            given(2, 5, "n"),
            sizes=over(n=[0, 1, 7, 16, 17, 33]),
        ),
    )
    yield (
        "running-totals-of-a-view-wrap",
        case(lambda x: Accumulate("add", 0)(transpose(x, (1, 0))), given(19, 6, dtype=np.int8)),
    )
    lengths = over(n=[*VECTOR_EDGES, 1023, 1024, 1025])
    yield "softmax", case(Softmax(1), given(3, "n"), sizes=lengths)
    yield "softmax-masked", case(Softmax(1), given(50, 3, values=(-np.inf, -3e38, 0, 90, np.nan)))
    yield "softmax-across-rows", case(Softmax(0), given(5, 19))
    yield "softmax-in-place", case(lambda x: reduce("add", Softmax(1)(relu(x)) * x, [0]), given(9, 37))
    yield "layer-norm", case(lambda x, g: Standardize((1,), 1e-5)(x) * g + 1, given(3, "n"), given("n"), sizes=lengths)
    yield "layer-norm-far-from-zero", case(Standardize((1,), 1e-5), given(3, 64, values=(1000, 1001, 1003)))
    yield "instance-norm", case(lambda x, g: Standardize((2, 3), 1e-5)(x) * g, given(2, 3, 5, 7), given(3, 1, 1))
    yield (
        "norm-with-a-gain-that-splits-its-rows",
        case(lambda x, g: Standardize((1, 2), 1e-5)(x) * g, given(2, 5, 7), given(5, 1)),
    )
    yield "norm-of-a-view", case(lambda x: Standardize((1, 2), 1e-5)(narrow(x, 2, 1, 5)), given(2, 5, 7))


_FAMILIES = (
    elementwise_cases,
    half_cases,
    movement_cases,
    product_cases,
    ordering_cases,
    nibble_cases,
    recurrence_cases,
    window_cases,
    winograd_cases,
    reduction_cases,
)
CASES = {name.replace(" ", ""): each for family in _FAMILIES for name, each in family()}
QUANTIZED_CASES = {name: each for family in quantized_cases.FAMILIES for name, each in family()}
