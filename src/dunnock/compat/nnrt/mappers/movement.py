"""Operators that move, cut, index or make tensors."""

from __future__ import annotations

from typing import Any

import numpy as np

from dunnock.api.builder.tensor import Tensor
from dunnock.compat.nnrt.enums import OperationType as Op
from dunnock.compat.nnrt.operands import Operands, maps
from dunnock.ir.errors import error


def _pairs(flat: list[int] | None) -> Any:
    return [flat[start : start + 2] for start in range(0, len(flat), 2)] if flat else 0


def _result_type(op: Operands) -> Any:
    return np.float32 if op.declared[0].scales else op.declared[0].dtype


@maps(Op.CONCAT, Op.STACK)
def _join(op: Operands) -> Tensor:
    return (op.g.concat if op.operation.type == Op.CONCAT else op.g.stack)(op.real, axis=op["axis"])


@maps(Op.SPLIT)
def _split(op: Operands) -> tuple[Tensor, ...]:
    return op.g.split(op.x, op["size_splits"] or op["output_num"] or len(op.declared), axis=op["axis"])


@maps(Op.UNSTACK)
def _unstack(op: Operands) -> tuple[Tensor, ...]:
    return op.g.unstack(op.x, axis=op["axis"], num=len(op.declared))


@maps(Op.EXPAND_DIMS)
def _expand_dims(op: Operands) -> Tensor:
    return op.g.expand_dims(op.x, op.element(1))


@maps(Op.UNSQUEEZE)
def _unsqueeze(op: Operands) -> Tensor:
    return op.g.expand_dims(op.x, op.needed("axis"))


@maps(Op.SQUEEZE)
def _squeeze(op: Operands) -> Tensor:
    """A listed axis of another size than 1 stays."""
    rank, shape = op.x.ndim, op.x.shape
    stays = {
        axis for axis in range(-rank, rank) if shape[axis] != 1 and (isinstance(shape[axis], int) or not op["axis"])
    }
    return op.g.squeeze(op.x, [axis for axis in op["axis"] or range(rank) if axis not in stays])


@maps(Op.RESHAPE)
def _reshape(op: Operands) -> Tensor:
    kept = dict(enumerate(op.x.shape))
    return op.g.reshape(op.x, [kept.get(axis, 0) if n == 0 else n for axis, n in enumerate(op.elements(1))])


@maps(Op.FLATTEN)
def _flatten(op: Operands) -> Tensor:
    return op.g.flatten(op.x, axis=op["axis"])


@maps(Op.TRANSPOSE)
def _transpose(op: Operands) -> Tensor:
    return op.g.permute_dims(op.x, op.elements(1))


@maps(Op.TILE)
def _tile(op: Operands) -> Tensor:
    return op.g.tile(op.x, op.elements(1))


@maps(Op.BROADCAST_TO)
def _broadcast_to(op: Operands) -> Tensor:
    return op.g.broadcast_to(op.x, op.needed("shape"))


@maps(Op.PAD)
def _pad(op: Operands) -> Tensor:
    if op["padding_mode"] == 3:
        raise error("its padding mode is 3, which is reserved", "give 0, 1 or 2 for constant, reflect or symmetric")
    mode: Any = ("constant", "reflect", "symmetric")[op["padding_mode"]]
    fill = op.g.astype(np.float32(op["constant_value"]), op.x.dtype)
    return op.g.pad(op.x, _pairs(op.elements(1)), mode=mode, value=fill)


def _window(op: Operands, cuts: dict[int, tuple[Any, Any]]) -> Tensor:
    """`cuts` gives axes their start and size. A size of -1 is the rest."""
    x = op.x
    for axis, (start, size) in cuts.items():
        x = op.g.split(x, [start, size, -1] if size != -1 else [start, -1], axis=axis)[1]
    return x


@maps(Op.SLICE)
def _slice(op: Operands) -> Tensor:
    starts, sizes = op.elements(1), op.elements(2)
    axes = op["axes"] or range(len(starts))
    if not len(starts) == len(sizes) == len(axes):
        raise error(f"it has the starts {starts} and the sizes {sizes} for the axes {list(axes)}", "give each both")
    return _window(op, dict(zip(axes, zip(starts, sizes))))


@maps(Op.CROP)
def _crop(op: Operands) -> Tensor:
    rank, like = op.x.ndim, op.stored[1]
    sizes = op.elements(1) if like.ndim == 1 and like.dtype.kind in "iu" and not like.quantization else like.shape
    axes, offsets = range(op["axis"] + rank * (op["axis"] < 0), rank), op["offset"] or [0]
    if len(sizes) not in (rank, len(axes)) or len(offsets) not in (1, len(axes)) or not 0 <= axes.start < rank:
        raise error(f"it has the sizes {sizes} and the offsets {offsets} for the axes {list(axes)}", "give each both")
    return _window(op, dict(zip(axes, zip(offsets * len(axes), sizes[-len(axes) :]))))


@maps(Op.STRIDED_SLICE)
def _strided_slice(op: Operands) -> Tensor:
    if len({len(op.elements(place)) for place in (1, 2, 3)}) > 1:
        raise error("its begin, end and strides differ in length", "give as many of each")
    index: list[Any] = []
    for place, (start, stop, step) in enumerate(zip(*map(op.elements, (1, 2, 3)))):
        has = {
            name: op[f"{name}_mask"] >> place & 1 for name in ("begin", "end", "ellipsis", "new_axis", "shrink_axis")
        }
        entry = slice(None if has["begin"] else start, None if has["end"] else stop, step)
        index.append(... if has["ellipsis"] else None if has["new_axis"] else start if has["shrink_axis"] else entry)
    return op.g.slice(op.x, tuple(index))


@maps(Op.GATHER)
def _gather(op: Operands) -> Tensor:
    return op.g.take(op.x, op.stored[1], axis=op.element(2))


@maps(Op.GATHER_ND)
def _gather_nd(op: Operands) -> Tensor:
    return op.g.gather_nd(op.x, op.stored[1])


@maps(Op.SCATTER_ND, Op.SPARSE_TO_DENSE)
def _scatter(op: Operands) -> Tensor:
    zeros = op.g.full(op.elements(2), np.zeros((), op.real[1].dtype))
    adds = op.operation.type == Op.SCATTER_ND and zeros.dtype.kind != "b"
    return op.g.scatter_nd(zeros, op.stored[0], op.real[1], combine="add" if adds else "replace")


@maps(Op.ONE_HOT)
def _one_hot(op: Operands) -> Tensor:
    return op.g.one_hot(op.stored[0], op.element(1), on=op.real[2], off=op.real[3], axis=op["axis"])


@maps(Op.FILL)
def _fill(op: Operands) -> Tensor:
    return op.g.full(op.elements(1), op.x)


@maps(Op.CONSTANT_OF_SHAPE)
def _constant_of_shape(op: Operands) -> Tensor:
    return op.g.full(op.elements(0), op.g.astype(np.float32(op["value"] or 0), _result_type(op)))


@maps(Op.RANGE)
def _range(op: Operands) -> Tensor:
    return op.g.arange(op["start"], op["limit"], op["delta"], dtype=_result_type(op))


@maps(Op.SHAPE)
def _shape(op: Operands) -> Tensor:
    return op.g.shape(op.x)


@maps(Op.RANK)
def _rank(op: Operands) -> Tensor:
    return op.g.rank(op.x)


@maps(Op.SPACE_TO_BATCH_ND)
def _space_to_batch(op: Operands) -> Tensor:
    return op.g.space_to_batch(op.x, op.needed("block_shape"), padding=_pairs(op["paddings"]))


@maps(Op.BATCH_TO_SPACE_ND)
def _batch_to_space(op: Operands) -> Tensor:
    return op.g.batch_to_space(op.x, op.needed("blocksize"), crops=_pairs(op["crops"]))


@maps(Op.DEPTH_TO_SPACE, Op.SPACE_TO_DEPTH)
def _trade_depth(op: Operands) -> Tensor:
    """Either layout is allowed, and only the declared shapes tell which is meant."""
    block, (old, new) = op["block_size"], (shape[1:2] or (0,) for shape in (op.x.shape, op.declared[0].shape))
    if op.operation.type == Op.SPACE_TO_DEPTH:
        return op.g.space_to_depth(op.x, block, channels_first=block > 1 and new[0] == old[0] * block**2)
    is_first = block > 1 and old[0] == new[0] * block**2
    return op.g.depth_to_space(op.x, block, mode="CRD" if op["mode"] else "DCR", channels_first=is_first)
