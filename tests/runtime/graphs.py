"""Graphs whose course or sizes only a run can tell, each with its meaning in NumPy."""

import numpy as np

import dunnock
from dunnock.ir import dims
from dunnock.ir.graph import Graph
from dunnock.ir.module import Module
from dunnock.ir.types import FLOAT32, INT32, INT64, TensorType
from dunnock.ir.values import apply, cast, constant, extents
from dunnock.ops.control import Body, Branch, DataSize, Loop, WithSizes, results_of
from dunnock.ops.functions.selection import count_true, true_positions
from dunnock.ops.primitives.indexing import Take
from dunnock.ops.primitives.matmul import matmul
from dunnock.ops.primitives.movement import narrow, pad, reshape
from dunnock.ops.primitives.reduction import reduce_all
from dunnock.ops.primitives.sources import Input, Iota
from tests.quantizer.models import normal

N = dims.symbol("n")
W = normal(0, 4, 4) / 2


def source(name, *shape, dtype=FLOAT32):
    return Input(name, TensorType(dtype, shape))()


def model_of(inputs, **outputs):
    return dunnock.Model(Module(Graph({x.op.name: x for x in inputs}, outputs), {}, {}))


def rows_above(x, least, name):
    flags = reshape(narrow(x, 1, 0, 1), x.shape[:1]) > least
    definition = DataSize(name, x.shape[0])(cast(reshape(count_true(flags), ()), INT64))
    places = WithSizes()(narrow(true_positions(flags), 0, 0, dims.symbol(name)), definition)
    return Take(0)(x, places)


def total(x):
    return reshape(reduce_all("add", x), ())


def filtered():
    """One size that data decides rests on another, and tensors are made from them alone."""
    x = source("x", N, 4)
    first = matmul(rows_above(x, 0, "kept"), constant(W))
    second = rows_above(first, 0, "kept again")
    dropped = dims.symbol("kept") - dims.symbol("kept again")
    y = pad(second, (0, 0), (N - second.shape[0], 0), 9) + cast(extents((dropped,), (), INT32), FLOAT32)
    return model_of([x], first=first, second=second * 2, padded=y, before=x + 1)


def filtered_in_numpy(x):
    first = x[x[:, 0] > 0] @ W
    second = first[first[:, 0] > 0]
    padded = np.pad(second, [(0, len(x) - len(second)), (0, 0)], constant_values=9) + len(first) - len(second)
    return [first, second * 2, padded, x + 1]


def branching():
    """A branch within a loop, with a size of its own in one arm."""
    x, inner = source("x", N, 4), source("inner", N, 4)
    chosen = Body([inner], [matmul(inner, constant(W)), total(rows_above(inner, 0, "kept"))])
    otherwise = Body([inner], [-inner, constant(1, FLOAT32)])
    carried = [source("turn", dtype=INT64), source("rows", N, 4), source("sum"), source("same", N, 4)]
    turn, rows, running, same = carried
    changed, share = results_of(Branch(chosen, otherwise)(total(rows) > 0, rows))
    body = Body(carried, [turn + 1, apply("tanh", changed + same), running + share, same])
    loop = Loop(Body(carried, [turn < extents((dims.minimum(N, 5),), ())]), body)
    _, y, summed, _ = results_of(loop(constant(0, INT64), x, constant(0, FLOAT32), x * 0.5))
    return model_of([x], y=y, sum=summed)


def branching_in_numpy(x):
    rows, running = x, 0
    for _ in range(min(len(x), 5)):
        changed, share = (rows @ W, rows[rows[:, 0] > 0].sum()) if rows.sum() > 0 else (-rows, 1)
        rows, running = np.tanh(changed + x * 0.5), running + share
    return [rows, np.float32(running)]


def counting():
    """Its size has no bound."""
    count = source("count", dtype=INT32)
    definition = DataSize("count", None)(count)
    numbers = WithSizes()(cast(Iota(dims.symbol("count"))(), FLOAT32), definition)
    return model_of([count], y=numbers - total(numbers))


GRAPHS = [(filtered, filtered_in_numpy), (branching, branching_in_numpy)]
