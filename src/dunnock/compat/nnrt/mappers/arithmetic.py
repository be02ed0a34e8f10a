"""Element-wise operators and reductions."""

from __future__ import annotations

import math
from functools import partial

import numpy as np

from dunnock.api.builder.tensor import Tensor
from dunnock.compat.nnrt.enums import OperationType as Op
from dunnock.compat.nnrt.operands import Operands, maps
from dunnock.compat.nnrt.tensors import dtype_of
from dunnock.ir.errors import error

_SAME_NAME = "ABS CEIL COS ERF FLOOR HARD_SIGMOID LOG RECIPROCAL RELU ROUND RSQRT SIGMOID SIN SQRT SQUARE SWISH TANH"
_UNARY = {Op[name]: name.lower() for name in _SAME_NAME.split()} | {Op.HSWISH: "hard_swish", Op.NEG: "negative"}
_COMPARISONS = "EQUAL GREATER GREATER_EQUAL LESS LESS_EQUAL NOT_EQUAL"
_BINARY = {Op[name]: name.lower() for name in f"ADD MAXIMUM MINIMUM SQUARED_DIFFERENCE {_COMPARISONS}".split()} | {
    Op.SUB: "subtract",
    Op.MUL: "multiply",
    Op.DIV: "divide",
    Op.BIAS_ADD: "add",
    Op.MOD: "fmod",
}
_REDUCTIONS = {Op[f"REDUCE_{name.upper()}"]: name for name in ("mean", "prod", "all", "max", "min", "sum")} | {
    Op.REDUCE_L2: "vector_norm"
}


def _promoted(op: Operands, *operands: Tensor) -> list[Tensor]:
    """To the wider type. A float outranks any integer, and two booleans count as bytes."""
    floats = [x.dtype for x in operands if x.dtype.kind == "f"]
    dtype = np.result_type(*(floats or [x.dtype for x in operands]))
    return [op.g.astype(x, np.uint8 if dtype.kind == "b" else dtype) for x in operands]


def _unary(method: str, op: Operands) -> Tensor:
    return getattr(op.g, method)(op.x)  # type: ignore[no-any-return]


def _binary(method: str, op: Operands) -> Tensor:
    result: Tensor = getattr(op.g, method)(*_promoted(op, *op.real))
    return op.g.astype(result, bool) if all(x.dtype.kind == "b" for x in op.real) else result


def _reduction(method: str, op: Operands) -> Tensor:
    axes = op.elements(1)
    if op["reduce_to_end"]:
        if len(axes) != 1 or not -op.x.ndim <= axes[0] < op.x.ndim:
            raise error(f"it reduces to the end from the axes {axes}", "give one axis of the input")
        axes = list(range(axes[0] % op.x.ndim, op.x.ndim))
    same_type = {"dtype": op.x.dtype} if method in ("sum", "prod") else {}
    result: Tensor = getattr(op.g, method)(op.x, axis=axes, keepdims=op["keep_dims"], **same_type)
    scales = op["reduce_to_end"] and abs(op["coeff"]) > 1e-7 and method != "all"
    return op.g.multiply(result, op["coeff"]) if scales else result


for _table, _mapper in ((_UNARY, _unary), (_BINARY, _binary), (_REDUCTIONS, _reduction)):
    for _type, _method in _table.items():
        maps(_type)(partial(_mapper, _method))


@maps(Op.ELTWISE)
def _eltwise(op: Operands) -> Tensor:
    if op["mode"] == 3:
        raise error("its mode is 3, which names no function", "give 0, 1 or 2 for the product, sum or maximum")
    return _binary(("multiply", "add", "maximum")[op["mode"]], op)


@maps(Op.LOGICAL_AND, Op.LOGICAL_OR, Op.LOGICAL_NOT)
def _logic(op: Operands) -> Tensor:
    return getattr(op.g, op.operation.type.name.lower())(*(op.g.astype(x, bool) for x in op.real))  # type: ignore[no-any-return]


@maps(Op.ALL)
def _all(op: Operands) -> Tensor:
    return op.g.all(op.x, axis=op.elements(1), keepdims=bool(op["keep_dims"]))


def _affine(op: Operands) -> Tensor:
    return op.x if (op["scale"], op["shift"]) == (1, 0) else op.g.add(op.g.multiply(op.x, op["scale"]), op["shift"])


@maps(Op.POW)
def _pow(op: Operands) -> Tensor:
    return op.g.pow(*_promoted(op, _affine(op), op.real[1]))


@maps(Op.EXP)
def _exp(op: Operands) -> Tensor:
    if op["base"] == -1:
        return op.g.exp(_affine(op))
    if not op["base"] > 0:
        raise error(f"its base is {op['base']}", "give one above 0, or -1 for e")
    return op.g.exp(op.g.multiply(_affine(op), math.log(op["base"])))


@maps(Op.RELU6)
def _relu6(op: Operands) -> Tensor:
    return op.g.clip(op.x, 0, 6)


@maps(Op.CLIP)
def _clip(op: Operands) -> Tensor:
    return op.g.clip(op.x, op["min"], op["max"])


@maps(Op.LEAKY_RELU)
def _leaky_relu(op: Operands) -> Tensor:
    return op.g.leaky_relu(op.x, op["negative_slope"])


@maps(Op.GELU)
def _gelu(op: Operands) -> Tensor:
    return op.g.gelu(op.x, approximate=op["approximate"])


def _from_axis(op: Operands, operand: Tensor, axis: int) -> Tensor:
    """Lined up with the input, starting at `axis`."""
    if not -op.x.ndim <= axis < op.x.ndim:
        raise error(f"axis {axis} does not exist in a tensor of rank {op.x.ndim}", "give one that does")
    return op.g.reshape(operand, (*operand.shape, *[1] * (op.x.ndim - axis % op.x.ndim - operand.ndim)))


@maps(Op.PRELU)
def _prelu(op: Operands) -> Tensor:
    slope = op.real[1]
    is_last = slope.ndim != 1 or op.x.ndim < 2 or slope.shape[0] in (1, op.x.shape[-1])
    return op.g.leaky_relu(op.x, slope if is_last else _from_axis(op, slope, 1))


@maps(Op.SCALE)
def _scale(op: Operands) -> Tensor:
    gain, bias = (_from_axis(op, operand, op["axis"]) for operand in op.real[1:])
    return op.g.add(op.g.multiply(op.x, gain), bias)


@maps(Op.WHERE, Op.SELECT)
def _where(op: Operands) -> Tensor:
    condition, chosen, otherwise = op.real
    if op.operation.type == Op.SELECT and condition.ndim == 1:
        condition = op.g.reshape(condition, (-1, *[1] * (chosen.ndim - 1)))
    return op.g.where(op.g.astype(condition, bool), chosen, otherwise)


@maps(Op.CAST)
def _cast(op: Operands) -> Tensor:
    dtype = dtype_of(int(op.element(1)))
    return op.x if op.declared[0].scales and op.declared[0].dtype == dtype else op.g.astype(op.x, dtype)


@maps(Op.QUANT_DTYPE_CAST)
def _quant_dtype_cast(op: Operands) -> Tensor:
    """The tensors' own types and parameters say what it does."""
    if op.x.dtype.kind != "f" or not (op.declared[0].scales or op.declared[0].dtype.kind == "f"):
        raise error("an integer tensor at one of its ends is not quantised", "call set_tensor_quant_params for it")
    return op.x if op.declared[0].scales else op.g.astype(op.x, op.declared[0].dtype)


@maps(Op.SOFTMAX, Op.LOG_SOFTMAX)
def _softmax(op: Operands) -> Tensor:
    method = op.g.softmax if op.operation.type == Op.SOFTMAX else op.g.log_softmax
    return method(op.x, axis=-1 if op["axis"] is None else op["axis"])


@maps(Op.TOP_K)
def _top_k(op: Operands) -> tuple[Tensor, ...]:
    return op.g.top_k(op.x, op.element(1), axis=op["axis"])


@maps(Op.ARG_MAX)
def _arg_max(op: Operands) -> Tensor:
    if op["top_k"] != 1:
        return op.g.top_k(op.x, op["top_k"], axis=op["axis"])[0 if op["out_max_value"] else 1]
    return (op.g.max if op["out_max_value"] else op.g.argmax)(op.x, axis=op["axis"], keepdims=op["keepdims"])


@maps(Op.ASSERT)
def _assert(op: Operands) -> Tensor:
    """A false condition reads past the end of a table, which fails the run."""
    failed = op.g.astype(op.g.logical_not(op.g.all(op.x)), np.int64)
    shows_data = op.declared[0].dtype == op.real[1].dtype or bool(op.declared[0].scales)
    return op.g.take(op.g.expand_dims(op.real[1 if shows_data else 0], 0), failed, axis=0)
