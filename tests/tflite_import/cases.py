"""The table of one-operator files: each operator, with its options, in the forms that LiteRT has it in."""

from __future__ import annotations

import zlib
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from flatbuffers import flexbuffers

from tests.tflite_import.files import Operator, Subgraph, Tensor, around, fed, ints, options, scalar, weight
from tests.tflite_import.forms import Form

FLOAT = "float32"
BYTES = "float32 int8 uint8"
SIGNED = "float32 int8 int16"
ALL = "float32 int8 uint8 int16"
SAME, VALID = 0, 1
RELU, RELU_N1_TO_1, RELU6, TANH = 1, 2, 3, 4


@dataclass(frozen=True)
class Case:
    operator: str
    form: str
    variant: int
    make: Callable[[Form], tuple]

    def __str__(self) -> str:
        return f"{self.operator}-{self.form}-{self.variant}"

    def subgraph(self) -> Subgraph:
        inputs, outputs, *others = self.make(Form(self.form, np.random.default_rng(zlib.crc32(str(self).encode()))))
        return around(Operator(self.operator, inputs, outputs if isinstance(outputs, list) else [outputs], *others))


CASES: list[Case] = []


def case(operators: str, forms: str, make: Callable[[Form], tuple]) -> None:
    """`make` gives the inputs, the output or outputs, and any options and intermediates."""
    for operator in operators.split():
        for form in forms.split():
            variant = sum((other.operator, other.form) == (operator, form) for other in CASES)
            CASES.append(Case(operator, form, variant, make))


def typed(dtype: type, *shape: int) -> Tensor:
    return Tensor(shape, dtype)


def unary(operators: str, forms: str, reach: float = 4, low: float | None = None, table: object = None) -> None:
    case(operators, forms, lambda f: ([f.x(3, 37, low=low)], f.out(reach), table))


# Element-wise functions.
unary("ABS", SIGNED + " int32")
unary("CEIL FLOOR ROUND", FLOAT)
unary("SIN COS", FLOAT)
unary("NEG", SIGNED + " int32 int64")
unary("SQUARE", FLOAT, 16)
unary("SIGN", "float32 int32")
unary("EXP", SIGNED, 48)
unary("LOG", SIGNED, 3, low=0.1)
unary("SQRT RSQRT", SIGNED, 3, low=0.2)
unary("RELU RELU6", ALL, 5)
unary("RELU_N1_TO_1 RELU_0_TO_1", BYTES, 1.5)
unary("HARD_SWISH", BYTES)
unary("ELU", "float32 int8")
unary("GELU", ALL)
unary("GELU", FLOAT, table=options("Gelu", approximate=True))
unary("LEAKY_RELU", ALL, 5, table=options("LeakyRelu", alpha=0.2))
unary("FAKE_QUANT", FLOAT, table=options("FakeQuant", min=-1.3, max=2.9, numBits=5))
case("ROUND", FLOAT, lambda f: ([fed(np.arange(-4, 4, 0.5), np.float32)], f.out()))
case("LOGISTIC", ALL, lambda f: ([f.x(3, 37)], f.fixed_out(0, 1)))
case("TANH", ALL, lambda f: ([f.x(3, 37)], f.fixed_out(-1, 1)))
case("SOFTMAX", ALL, lambda f: ([f.x(2, 3, 7)], f.fixed_out(0, 1), options("Softmax", beta=1)))
case("SOFTMAX", BYTES, lambda f: ([f.x(5, 7)], f.fixed_out(0, 1), options("Softmax", beta=0.4)))
case("LOG_SOFTMAX", BYTES, lambda f: ([f.x(5, 7)], f.fixed_out(-16, 0)))
case("L2_NORMALIZATION", BYTES, lambda f: ([f.x(2, 3, 7)], f.fixed_out(-1, 1), options("L2Norm")))
case("PRELU", BYTES, lambda f: ([f.x(1, 4, 5, 6), f.constant(1, 1, 6, reach=1)], f.out(5)))
case("PRELU", "int16", lambda f: ([f.x(1, 4, 5, 6), f.weights(1, 1, 6, reach=1)], f.out(5)))
LRN = options("LocalResponseNormalization", radius=2, bias=1.5, alpha=0.3, beta=0.75)
case("LOCAL_RESPONSE_NORMALIZATION", FLOAT, lambda f: ([f.x(2, 3, 4, 9)], f.out(), LRN))
case(
    "BUCKETIZE",
    "float32 int32",
    lambda f: ([f.x(4, 9)], typed(np.int32), options("Bucketize", boundaries=[-2, 0, 1.5])),
)

# Functions of two tensors.
case("ADD SUB", ALL + " int32 int64", lambda f: ([f.x(2, 3, 9), f.x(3, 1, reach=3)], f.out(7)))
case("ADD", ALL, lambda f: ([f.x(5, 9), f.x(5, 9, reach=5)], f.out(9), options("Add", fusedActivationFunction=RELU6)))
case("SUB", BYTES, lambda f: ([f.x(5, 9), f.constant(9)], f.out(7), options("Sub", fusedActivationFunction=RELU)))
case("MUL", ALL + " int32 int64", lambda f: ([f.x(2, 3, 9), f.x(3, 1, reach=3)], f.out(12)))
case("MUL", BYTES, lambda f: ([f.x(5, 9), f.x(9)], f.out(2), options("Mul", fusedActivationFunction=RELU_N1_TO_1)))
case("DIV", ALL + " int32", lambda f: ([f.x(5, 9, reach=9), f.x(9, low=1)], f.out(9)))
case("FLOOR_DIV FLOOR_MOD", SIGNED + " int32", lambda f: ([f.x(9, 4, reach=30), fed([3, -4, 7, -1], f.dtype)], f.out()))
case("POW", "float32 int32", lambda f: ([f.x(5, 9, low=0.1), f.x(9, low=0)], f.out()))
case("ATAN2", FLOAT, lambda f: ([f.x(5, 9), f.x(5, 9)], f.out()))
case("SQUARED_DIFFERENCE", "float32 int8 int32", lambda f: ([f.x(5, 9), f.x(9, reach=3)], f.out(50)))
case("MAXIMUM MINIMUM", ALL + " int32", lambda f: ([f.x(5, 9), f.x(9)], f.out()))
case("ADD_N", "float32 int32", lambda f: ([f.x(5, 9) for _ in range(3)], f.out()))
COMPARISONS = "EQUAL NOT_EQUAL LESS LESS_EQUAL GREATER GREATER_EQUAL"
case(COMPARISONS, ALL + " int32", lambda f: ([f.x(40, 9), f.x(9, reach=2)], typed(np.bool_)))
case(
    COMPARISONS,
    "int8 int16",
    lambda f: ([fed([4, 4, 4], f.dtype, scale=0.25), fed([2, 3, 4], f.dtype, scale=0.5)], typed(np.bool_)),
)
case("LOGICAL_AND LOGICAL_OR", "bool", lambda f: ([f.flags(5, 9), f.flags(9)], f.out()))
case("LOGICAL_NOT", "bool", lambda f: ([f.flags(5, 9)], f.out()))
case("BITWISE_XOR", "int32 uint32", lambda f: ([f.x(5, 9, reach=999, low=0), f.x(9, reach=99, low=0)], f.out()))
case("RIGHT_SHIFT", "int32", lambda f: ([f.x(5, 4, reach=2e9), fed([0, 5, 31, 17], np.int32)], f.out()))
case("SELECT SELECT_V2", ALL, lambda f: ([f.flags(5, 9), f.x(5, 9), f.x(5, 9)], f.out()))
case("SELECT", FLOAT, lambda f: ([fed([True, False, False]), f.x(3, 3), f.x(3, 3)], f.out()))
case("SELECT_V2", FLOAT, lambda f: ([fed([True, False, False]), f.x(3, 3), f.x(2, 1, 1)], f.out()))

# Changes of type.
case("CAST", "float32 int8 uint8 int16 int64", lambda f: ([f.x(5, 9)], typed(np.int32)))
case("CAST", "float32 int32", lambda f: ([f.x(5, 9, reach=2)], typed(np.bool_)))
case("CAST", "bool", lambda f: ([f.flags(5, 9)], typed(np.float32)))
case("CAST", FLOAT, lambda f: ([f.x(5, 9)], typed(np.complex64)))
case("BITCAST", ALL + " int32", lambda f: ([f.x(5, 2)], typed(np.uint8)))
case("BITCAST", "int32", lambda f: ([f.x(5, 2)], typed(np.int64)))
case("QUANTIZE", "int8 uint8 int16", lambda f: ([Form(FLOAT, f.random).x(5, 9)], f.out(3)))
case("QUANTIZE", "int8 uint8 int16", lambda f: ([f.x(5, 9)], Tensor(dtype=np.int8, scale=0.041, zero_point=9)))
case("DEQUANTIZE", "int8 uint8 int16 float16", lambda f: ([f.x(5, 9)], typed(np.float32)))
case("DEQUANTIZE", "int8", lambda f: ([f.weights(4, 5, 3, axis=1)], typed(np.float32)))


# Products.
def product(shape, weights, axis, table, count=None):
    def make(f: Form) -> tuple:
        x, kernel = f.x(*shape), f.weights(*weights, axis=axis)
        return [x, kernel, f.bias(count or weights[axis], x, kernel)], f.out(7), table

    return make


def conv_options(kind: str, padding: int, strides=(1, 1), dilations=None, activation: int = 0, **others):
    axes = "DHW"[-len(strides) :]
    others |= {f"stride{axis}": stride for axis, stride in zip(axes, strides)}
    others |= {f"dilation{axis}Factor": dilation for axis, dilation in zip(axes, dilations or ())}
    return options(kind, padding=padding, fusedActivationFunction=activation, **others)


def transposed(shape, weights, result, table, has_bias=True):
    def make(f: Form) -> tuple:
        x, kernel = f.x(*shape), f.weights(*weights, axis=0)
        return [ints(*result), kernel, x, *[f.bias(result[-1], x, kernel)] * has_bias], f.out(7), table

    return make


WEIGHTED = ALL + " hybrid"
case("CONV_2D", WEIGHTED, product((2, 8, 7, 3), (5, 3, 2, 3), 0, conv_options("Conv2D", SAME, (2, 1), None, RELU6)))
case("CONV_2D", BYTES, product((1, 9, 9, 4), (6, 2, 3, 4), 0, conv_options("Conv2D", VALID, (1, 2), (3, 2))))
case("CONV_2D", "float32 int8", product((1, 5, 5, 6), (4, 3, 3, 3), 0, conv_options("Conv2D", SAME, (1, 1), (2, 1))))
for forms, multiplier, strides, dilations in ((WEIGHTED, 1, (2, 2), None), (ALL, 2, (1, 1), (2, 3))):
    table = conv_options("DepthwiseConv2D", SAME, strides, dilations, RELU, depthMultiplier=multiplier)
    case("DEPTHWISE_CONV_2D", forms, product((2, 8, 7, 5), (1, 3, 3, 5 * multiplier), 3, table))
for padding, dilations in ((SAME, (1, 1, 1)), (VALID, (2, 1, 2))):
    table = conv_options("Conv3D", padding, (1, 2, 3), dilations, RELU)
    case("CONV_3D", FLOAT, product((2, 4, 6, 7, 3), (2, 3, 3, 3, 4), 4, table))
for forms, result, table in (
    (ALL, (2, 8, 15, 4), conv_options("TransposeConv", SAME, (2, 3), None, RELU)),
    (BYTES, (2, 9, 14, 4), conv_options("TransposeConv", VALID, (2, 3))),
    (FLOAT, (2, 7, 13, 4), conv_options("TransposeConv", SAME, (2, 3))),
    (FLOAT, (2, 10, 16, 4), conv_options("TransposeConv", VALID, (2, 3))),
):
    case("TRANSPOSE_CONV", forms, transposed((2, 4, 5, 3), (4, 3, 2, 3), result, table, forms != BYTES))
for padding, dilations, result in ((SAME, (1, 1, 1), (1, 3, 8, 6, 2)), (VALID, (2, 1, 2), (1, 5, 9, 9, 2))):
    table = conv_options("Conv3D", padding, (1, 2, 2), dilations)
    case("CONV_3D_TRANSPOSE", FLOAT, transposed((1, 3, 4, 3, 4), (2, 3, 3, 2, 4), result, table))
case("FULLY_CONNECTED", WEIGHTED, product((2, 3, 16), (7, 24), None, options("FullyConnected"), 7))
KEEPS_AXES = options("FullyConnected", keepNumDims=True, fusedActivationFunction=RELU, asymmetricQuantizeInputs=True)
case("FULLY_CONNECTED", WEIGHTED, product((2, 3, 16), (7, 16), 0, KEEPS_AXES))
case("FULLY_CONNECTED", "float32 int8", lambda f: ([f.x(3, 8), f.x(5, 8), None], f.out(40), options("FullyConnected")))
case("BATCH_MATMUL", SIGNED, lambda f: ([f.x(2, 1, 4, 6), f.x(3, 6, 5)], f.out(40), options("BatchMatMul")))
case("BATCH_MATMUL", "int8", lambda f: ([f.x(2, 4, 6), f.x(6, 5)], typed(np.int32), options("BatchMatMul")))
ADJOINT = options("BatchMatMul", adjX=True, adjY=True)
case("BATCH_MATMUL", "float32 int8 hybrid", lambda f: ([f.x(2, 16, 4), f.weights(2, 5, 16)], f.out(7), ADJOINT))

# Pooling and resizing.
for padding, activation in ((SAME, 0), (VALID, RELU)):
    table = conv_options("Pool2D", padding, (2, 3), None, activation, filterHeight=3, filterWidth=5)
    case("AVERAGE_POOL_2D MAX_POOL_2D", ALL, lambda f, table=table: ([f.x(2, 8, 10, 3, low=-1)], f.out(), table))
    case("L2_POOL_2D", FLOAT, lambda f, table=table: ([f.x(2, 8, 10, 3)], f.out(), table))
for corners, centers in ((False, False), (True, False), (False, True), (True, True)):
    for operator, kind in (("RESIZE_BILINEAR", "ResizeBilinear"), ("RESIZE_NEAREST_NEIGHBOR", "ResizeNearestNeighbor")):
        table = options(kind, alignCorners=corners, halfPixelCenters=centers)
        if not (corners and centers and kind == "ResizeBilinear"):
            forms = BYTES if centers else FLOAT
            # LiteRT holds 16-bit positions to 10 bits, so these sizes have steps that 10 bits hold.
            case(
                operator,
                "int16",
                lambda f, table=table: (
                    [f.x(2, 5, 9, 3), ints(*((9, 5) if table.alignCorners else (8, 6)))],
                    f.out(),
                    table,
                ),
            )
            case(operator, forms, lambda f, table=table: ([f.x(2, 4, 9, 3), ints(7, 5)], f.out(), table))
            case(operator, FLOAT, lambda f, table=table: ([f.x(1, 3, 6, 2), ints(1, 6)], f.out(), table))

# Reductions.
KEEP, DROP = options("Reducer", keepDims=True), options("Reducer")
case("MEAN", ALL + " int32", lambda f: ([f.x(2, 3, 5, 6), ints(1, 2)], f.out(1.5), KEEP))
case("MEAN", BYTES, lambda f: ([f.x(4, 3, 5), ints(-1, 0, 2)], f.out(1.5), DROP))
case("SUM", ALL + " int32", lambda f: ([f.x(4, 3, 5), scalar(1)], f.out(12), DROP))
case("REDUCE_PROD", SIGNED + " int32", lambda f: ([f.x(9, 2, 5), ints(1)], f.out(16), KEEP))
case("REDUCE_MAX REDUCE_MIN", ALL + " int32", lambda f: ([f.x(4, 3, 5), ints(0, -1)], f.out(), DROP))
case("REDUCE_ANY REDUCE_ALL", "bool", lambda f: ([f.flags(9, 2, 5), ints(1)], f.out(), DROP))
for operator, kind in (("ARG_MAX", "ArgMax"), ("ARG_MIN", "ArgMin")):
    case(
        operator,
        BYTES + " int32",
        lambda f, kind=kind: ([f.x(4, 9, 5), scalar(-2)], typed(np.int64), options(kind, outputType=4)),
    )
    case(operator, FLOAT, lambda f, kind=kind: ([f.x(4, 9), ints(1)], typed(np.int32), options(kind, outputType=2)))
case("CUMSUM", "float32 int32", lambda f: ([f.x(3, 7, 2), scalar(1)], f.out(), options("Cumsum")))
case("CUMSUM", FLOAT, lambda f: ([f.x(3, 7), scalar(-1)], f.out(), options("Cumsum", exclusive=True, reverse=True)))
case("WHERE", "float32", lambda f: ([f.x(3, 5)], [typed(np.int64)]))
case("UNIQUE", "float32", lambda f: ([fed([3, 1, 3, 2, 1], np.float32)], [f.out(), typed(np.int32)], options("Unique")))
case("TOPK_V2", ALL + " int32", lambda f: ([f.x(3, 19), scalar(6)], [f.out(), typed(np.int32)]))

# Shapes.
case("RESHAPE", ALL, lambda f: ([f.x(2, 3, 4), ints(4, -1)], f.out()))
case("RESHAPE", FLOAT, lambda f: ([f.x(2, 3, 4)], f.out(), options("Reshape", newShape=[-1, 2, 2])))
case("SQUEEZE", ALL, lambda f: ([f.x(1, 3, 1, 4)], f.out(), options("Squeeze", squeezeDims=[-2])))
case("SQUEEZE", FLOAT, lambda f: ([f.x(1, 3, 1, 4)], f.out(), options("Squeeze")))
case("EXPAND_DIMS", ALL, lambda f: ([f.x(3, 4), scalar(-2)], f.out()))
case("SHAPE", ALL, lambda f: ([f.x(2, 3, 4)], typed(np.int64), options("Shape", outType=4)))
case("RANK", ALL, lambda f: ([f.x(2, 3, 4)], typed(np.int32)))
case("BROADCAST_ARGS", "int32", lambda f: ([ints(3, 1, 5), ints(4, 1)], f.out()))
case("BROADCAST_TO", ALL, lambda f: ([f.x(3, 1), ints(2, 3, 4)], f.out()))
case("FILL", ALL, lambda f: ([ints(2, 3), f.x()], f.out()))
case("ZEROS_LIKE", "float32 int32", lambda f: ([f.x(2, 3)], f.out()))
case("RANGE", "float32 int32", lambda f: ([weight(n, f.dtype) for n in (9.5, -4, -2.5)], f.out()))

# Movement.
case("TRANSPOSE", ALL, lambda f: ([f.x(2, 3, 4, 5), ints(2, 0, -1, 1)], f.out()))
case("CONCATENATION", ALL, lambda f: ([f.x(2, 3, 4), f.x(2, 1, 4)], f.out(), options("Concatenation", axis=-2)))
case("CONCATENATION", "uint8", lambda f: ([f.x(2, 9, reach=3), f.x(3, 9, reach=7)], f.out(5), options("Concatenation")))
case("CONCATENATION", "int16", lambda f: ([f.x(9, reach=3), f.x(9)], f.out(5), options("Concatenation")))
case("PACK", ALL, lambda f: ([f.x(2, 4) for _ in range(3)], f.out(), options("Pack", valuesCount=3, axis=-2)))
case("UNPACK", ALL, lambda f: ([f.x(2, 3, 4)], [f.out() for _ in range(3)], options("Unpack", num=3, axis=1)))
case("SPLIT", ALL, lambda f: ([scalar(-1), f.x(2, 6)], [f.out() for _ in range(3)], options("Split", numSplits=3)))
case(
    "SPLIT_V", ALL, lambda f: ([f.x(7, 2), ints(-1, 2), scalar(0)], [f.out(), f.out()], options("SplitV", numSplits=2))
)
case("TILE", ALL, lambda f: ([f.x(2, 3, 2), ints(2, 1, 3)], f.out()))
case("REVERSE_V2", ALL, lambda f: ([f.x(2, 3, 4), ints(1, 2)], f.out()))
case("PAD", ALL, lambda f: ([f.x(2, 3, 4), ints((0, 1), (2, 0), (1, 3))], f.out()))
case("PADV2", ALL, lambda f: ([f.x(2, 3), weight([(0, 1), (2, 3)], np.int64), f.x()], f.out()))
for mode, forms in enumerate((ALL, FLOAT)):
    table = options("MirrorPad", mode=mode)
    case("MIRROR_PAD", forms, lambda f, table=table: ([f.x(3, 4), ints((2, 1), (0, 3))], f.out(), table))
case("DEPTH_TO_SPACE", BYTES, lambda f: ([f.x(2, 2, 3, 8)], f.out(), options("DepthToSpace", blockSize=2)))
case("SPACE_TO_DEPTH", BYTES, lambda f: ([f.x(2, 4, 6, 3)], f.out(), options("SpaceToDepth", blockSize=2)))
case("SPACE_TO_BATCH_ND", ALL, lambda f: ([f.x(2, 5, 4, 2), ints(2, 3), ints((1, 0), (0, 2))], f.out()))
case("SPACE_TO_BATCH_ND", FLOAT, lambda f: ([f.x(2, 5, 3), ints(3), ints((1, 3))], f.out()))
case("BATCH_TO_SPACE_ND", ALL, lambda f: ([f.x(12, 3, 2, 2), ints(2, 3), ints((1, 0), (0, 2))], f.out()))
case("BATCH_TO_SPACE_ND", FLOAT, lambda f: ([f.x(6, 4, 2), ints(3), ints((1, 2))], f.out()))
SEQUENCE_AXES = options("ReverseSequence", seqDim=0, batchDim=1)
case(
    "REVERSE_SEQUENCE",
    "float32 uint8 int16",
    lambda f: ([f.x(5, 3, 2), fed([5, 0, 3], np.int32)], f.out(), SEQUENCE_AXES),
)


# Slices.
def strided(begin, end, strides, **masks):
    return lambda f: (
        [f.x(4, 5, 6), ints(*begin), ints(*end), ints(*strides)],
        f.out(),
        options("StridedSlice", **masks),
    )


case("SLICE", ALL, lambda f: ([f.x(4, 5, 6), ints(1, 0, 2), ints(2, -1, 3)], f.out()))
case("SLICE", FLOAT, lambda f: ([f.x(4, 5), fed([1, 2], np.int32), ints(2, 3)], f.out()))
case("STRIDED_SLICE", ALL, strided((1, -1, 0), (9, 0, -1), (1, -2, 2)))
case("STRIDED_SLICE", FLOAT, strided((1, 2, 3), (2, 1, 4), (-1, -1, 2), beginMask=0b101, endMask=0b011))
case("STRIDED_SLICE", FLOAT, strided((-1, 1, 2), (0, 3, 3), (1, 1, 1), shrinkAxisMask=0b101))
case("STRIDED_SLICE", FLOAT, strided((0, 0, 1), (0, 0, 4), (1, 1, 2), ellipsisMask=0b001, newAxisMask=0b010))
case("STRIDED_SLICE", FLOAT, strided((1, 0), (3, 0), (1, 1), newAxisMask=0b10))
case("STRIDED_SLICE", FLOAT, strided((1, 1, 4), (2, 3, -3), (1, 1, -1), offset=True))
case("STRIDED_SLICE", FLOAT, strided((0, -9, 0), (9, -20, 9), (1, -1, 1)))
case("STRIDED_SLICE", FLOAT, strided((-9, 9, -9), (9, -9, 2), (3, -2, 1)))
case("DYNAMIC_UPDATE_SLICE", ALL, lambda f: ([f.x(4, 5, 6), f.x(1, 5, 3), fed([2, 1, 5], np.int32)], f.out()))
case("DYNAMIC_UPDATE_SLICE", FLOAT, lambda f: ([f.x(4, 5), f.x(2, 2), ints(-1, 2)], f.out()))

# Indexing.
case("GATHER", ALL, lambda f: ([f.x(3, 5, 2), f.indices(5, (2, 4))], f.out(), options("Gather", axis=1)))
BATCHED = options("Gather", axis=-2, batchDims=1)
case("GATHER", FLOAT, lambda f: ([f.x(3, 2, 5, 6), f.indices(5, (3, 4), np.int64)], f.out(), BATCHED))
case("GATHER_ND", ALL, lambda f: ([f.x(4, 5, 3), f.indices(4, (2, 3, 2))], f.out()))
case("EMBEDDING_LOOKUP", ALL, lambda f: ([f.indices(9, (5,)), f.constant(9, 4)], f.out()))
case("EMBEDDING_LOOKUP", "hybrid", lambda f: ([f.indices(9, (5,)), f.weights(9, 4)], f.out()))
case("EMBEDDING_LOOKUP", "hybrid", lambda f: ([f.indices(9, (5,)), f.weights(9, 4, axis=0)], f.out()))
OUTSIDE = [[0, 3, -1], [2, 9, 1]]
case(
    "ONE_HOT", BYTES, lambda f: ([fed(OUTSIDE, np.int32), scalar(4), f.x(), f.x()], f.out(), options("OneHot", axis=1))
)
case("SCATTER_ND", "float32 int32", lambda f: ([f.indices(3, (9, 2)), f.x(9, 2), ints(3, 4, 2)], f.out()))
case("SCATTER_ND", "int8 uint8", lambda f: ([fed([[2], [0]], np.int32), f.x(2, 3), ints(4, 3)], f.out()))
case("SPARSE_TO_DENSE", BYTES, lambda f: ([fed([[0, 1], [2, 3]], np.int32), ints(3, 4), f.x(2), f.x()], f.out()))
case("SPARSE_TO_DENSE", FLOAT, lambda f: ([fed([1, 4], np.int32), ints(6), f.x(), f.x()], f.out()))
case("SEGMENT_SUM", "float32 int32", lambda f: ([f.x(5, 3), ints(0, 0, 1, 2, 2)], f.out()))
SEGMENTS = " ".join(f"UNSORTED_SEGMENT_{name}" for name in ("SUM", "PROD", "MAX", "MIN"))
case(SEGMENTS, "float32 int32", lambda f: ([f.x(5, 3), fed([2, 0, -1, 2, 1], np.int32), scalar(3)], f.out()))
case(SEGMENTS, FLOAT, lambda f: ([f.x(2, 2, 3), fed([[2, 0], [0, 2]], np.int32), scalar(4)], f.out()))
case("MATRIX_DIAG", ALL, lambda f: ([f.x(2, 4)], f.out()))
case("MATRIX_SET_DIAG", ALL, lambda f: ([f.x(2, 3, 5), f.x(2, 3)], f.out()))
case("MATRIX_SET_DIAG", FLOAT, lambda f: ([f.x(5, 3), f.x(3)], f.out()))


# Complex numbers.
def complex_input(f: Form, *shape: int) -> Tensor:
    return fed(f.random.normal(size=shape) + 1j * f.random.normal(size=shape), np.complex64)


case("RFFT2D", FLOAT, lambda f: ([f.x(2, 5, 19), ints(8, 16)], typed(np.complex64)))
case("RFFT2D", FLOAT, lambda f: ([f.x(3, 1, 200), ints(1, 256)], typed(np.complex64)))
case("REAL IMAG COMPLEX_ABS", FLOAT, lambda f: ([complex_input(f, 3, 5)], f.out()))
case("MUL", "complex64", lambda f: ([complex_input(f, 3, 5), complex_input(f, 5)], f.out()))

# Recurrent layers.
BATCH, TIME, FEATURES, UNITS = 2, 4, 12, 8


def state(f: Form, size: int) -> Tensor:
    return f.out(1, shape=(BATCH, size), fields={"isVariable": True})


def widened(tensor: Tensor, factor: int = 1) -> Tensor:
    return weight(tensor.data.astype(np.int16) * factor, scale=tensor.scale / factor)


def lstm_weights(f: Form, x: Tensor, *, coupled=False, peepholes=False, projected=0) -> list[Tensor | None]:
    def gates(make, indices=range(4)):
        return [None if coupled and gate == 0 else make(gate) for gate in indices]

    driving = gates(lambda _: f.weights(UNITS, FEATURES))
    return [
        *driving,
        *gates(lambda _: f.weights(UNITS, projected or UNITS)),
        *gates(lambda _: f.weights(UNITS) if peepholes else None, range(3)),
        *gates(lambda gate: f.bias(UNITS, x, driving[gate])),
        *([f.weights(projected, UNITS), Form(FLOAT, f.random).weights(projected)] if projected else [None, None]),
    ]


def lstm(shape, table, *, normalized=False, **features):
    def make(f: Form) -> tuple:
        x, cell, intermediates = f.x(*shape), state(f, UNITS), []
        gains = [Form(FLOAT, f.random).weights(UNITS, reach=1) if normalized else None for _ in range(4)]
        weights = lstm_weights(f, x, **features)
        if f.is_quantized:
            cell.dtype, cell.scale, cell.zero_point = np.int16, 2**-12, 0
            intermediates = [*(Tensor((0,)) for _ in range(4)), f.out(1, shape=(0,))]
            weights[8:11] = [peephole and widened(peephole) for peephole in weights[8:11]]
            if weights[15]:
                weights[16] = f.bias(features["projected"], intermediates[4], weights[15])
            if normalized:
                gains = [widened(f.weights(UNITS, reach=1), 256) for _ in range(4)]
                intermediates[:4] = [Tensor((0,), np.int16, 2**-11) for _ in range(4)]
                weights[11:15] = [f.bias(UNITS, Tensor(scale=2**-10), gain) for gain in gains]
        states = [state(f, features.get("projected", UNITS)), cell]
        return [x, *weights, *states, *gains], f.out(1), table, intermediates

    return make


def two_way_lstm(merges: bool, auxiliary: str = ""):
    def make(f: Form) -> tuple:
        x = f.x(*((TIME, BATCH) if merges else (BATCH, TIME)), FEATURES)
        weights = [*lstm_weights(f, x), *lstm_weights(f, x, peepholes=True)]
        extra = [f.weights(UNITS, FEATURES) if auxiliary == "weighted" else None for _ in range(8)]
        inputs = [x, *weights, *(state(f, UNITS) for _ in range(4)), f.x(*x.shape) if auxiliary else None, *extra]
        table = options(
            "BidirectionalSequenceLSTM", fusedActivationFunction=TANH, mergeOutputs=merges, timeMajor=merges
        )
        return inputs, [f.out() for _ in range(2 - merges)], table

    return make


def rnn_operands(f: Form) -> list[Tensor]:
    return [f.weights(UNITS, FEATURES), f.weights(UNITS, UNITS), Form(FLOAT, f.random).weights(UNITS), state(f, UNITS)]


def two_way_rnn(merges: bool, auxiliary: str = ""):
    def make(f: Form) -> tuple:
        x = f.x(*((TIME, BATCH) if merges else (BATCH, TIME)), FEATURES)
        extra = [f.weights(UNITS, FEATURES) if auxiliary == "weighted" else None for _ in range(2)]
        inputs = [x, *rnn_operands(f), *rnn_operands(f), f.x(*x.shape) if auxiliary else None, *extra]
        table = options("BidirectionalSequenceRNN", fusedActivationFunction=TANH, mergeOutputs=merges, timeMajor=merges)
        return inputs, [f.out() for _ in range(2 - merges)], table

    return make


def svdf(f: Form) -> tuple:
    x, memory, over_time = f.x(BATCH, FEATURES), state(f, 6 * 3), f.weights(6, 3, reach=1)
    if f.is_quantized:
        memory.dtype, memory.scale, memory.zero_point = np.int16, 2**-12, 0
        over_time = widened(over_time)
    inputs = [x, f.weights(6, FEATURES), over_time, f.bias(3, memory, over_time), memory]
    return inputs, f.out(6), options("SVDF", rank=2, fusedActivationFunction=RELU)


RECURRENT = "float32 hybrid"
BY_BATCH = options("UnidirectionalSequenceLSTM", fusedActivationFunction=TANH, cellClip=10)
BY_TIME = options(
    "UnidirectionalSequenceLSTM", fusedActivationFunction=RELU, cellClip=0.8, projClip=0.3, timeMajor=True
)
case("UNIDIRECTIONAL_SEQUENCE_LSTM", RECURRENT + " int8", lstm((BATCH, TIME, FEATURES), BY_BATCH))
case("UNIDIRECTIONAL_SEQUENCE_LSTM", FLOAT, lstm((TIME, BATCH, FEATURES), BY_TIME, peepholes=True, projected=5))
case("UNIDIRECTIONAL_SEQUENCE_LSTM", "float32 int8", lstm((BATCH, TIME, FEATURES), BY_BATCH, coupled=True))
ONE_STEP = options("LSTM", fusedActivationFunction=TANH)
case("LSTM", RECURRENT + " int8", lstm((BATCH, FEATURES), ONE_STEP))
case("LSTM", "float32 int8", lstm((BATCH, FEATURES), ONE_STEP, normalized=True, peepholes=True, projected=5))
case("BIDIRECTIONAL_SEQUENCE_LSTM", RECURRENT, two_way_lstm(True))
case("BIDIRECTIONAL_SEQUENCE_RNN", FLOAT, two_way_rnn(True))
case("BIDIRECTIONAL_SEQUENCE_RNN", RECURRENT, two_way_rnn(False))
for auxiliary in ("weighted", "plain"):
    case("BIDIRECTIONAL_SEQUENCE_LSTM", FLOAT, two_way_lstm(False, auxiliary))
    case("BIDIRECTIONAL_SEQUENCE_RNN", FLOAT, two_way_rnn(auxiliary == "plain", auxiliary))
RNN, SEQUENCE_RNN = (options(kind, fusedActivationFunction=RELU) for kind in ("RNN", "SequenceRNN"))
case("RNN", RECURRENT, lambda f: ([f.x(BATCH, FEATURES), *rnn_operands(f)], f.out(), RNN))
case(
    "UNIDIRECTIONAL_SEQUENCE_RNN",
    RECURRENT,
    lambda f: ([f.x(BATCH, TIME, FEATURES), *rnn_operands(f)], f.out(), SEQUENCE_RNN),
)
case("SVDF", RECURRENT + " int8", svdf)


# Detection.
def suppression(*sigma: float):
    def make(f: Form) -> tuple:
        settings = [weight(number, np.float32) for number in (0.3, 0.4, *sigma)]
        inputs = [f.x(20, 4, reach=1, low=0), f.x(20, reach=1, low=0), scalar(15), *settings]
        return inputs, [typed(np.int32), *(f.out() for _ in sigma), typed(np.int32)]

    return make


def post_process(**settings):
    def make(f: Form) -> tuple:
        settings.update(max_detections=6, nms_score_threshold=0.3, nms_iou_threshold=0.4, num_classes=3)
        settings.update(y_scale=10.0, x_scale=9.0, h_scale=5.0, w_scale=4.0)
        inputs = [f.x(1, 30, 4), f.x(1, 30, 4, reach=1, low=0), f.x(30, 4, reach=1, low=0.3)]
        return inputs, [typed(np.float32) for _ in range(4)], bytes(flexbuffers.Dumps(settings))

    return make


case("NON_MAX_SUPPRESSION_V4", FLOAT, suppression())
case("NON_MAX_SUPPRESSION_V5", FLOAT, suppression(0.2))
case("TFLite_Detection_PostProcess", "float32 uint8", post_process(max_classes_per_detection=1))
case("TFLite_Detection_PostProcess", FLOAT, post_process(max_classes_per_detection=2))
BY_CLASS = post_process(max_classes_per_detection=1, use_regular_nms=True, detections_per_class=3)
case("TFLite_Detection_PostProcess", "float32 uint8", BY_CLASS)
