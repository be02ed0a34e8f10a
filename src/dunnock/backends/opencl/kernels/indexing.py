"""Counting, gathers, scatters and sorts."""

from __future__ import annotations

from dunnock.backends.lowering.program_builder import Epilogue, as_bits
from dunnock.backends.lowering.views import View
from dunnock.backends.opencl.expressions import Term, call
from dunnock.backends.opencl.source import Source
from dunnock.backends.opencl.steps import Steps
from dunnock.ir import dims
from dunnock.ir.types import INT64
from dunnock.ops.primitives.scattering import Scatter
from dunnock.ops.primitives.sorting import ArgSort

_COST_OF_SCATTERING, _COST_OF_SORTING = 1 << 10, 1 << 13
"""Of an element, in multiply-adds of a GEMM. They are high since one work-item may do them all."""


def add_iota(steps: Steps, epilogue: Epilogue) -> None:
    def write(k: Source, _: object) -> None:
        number = k.each(epilogue.result.type.size)
        k.write(epilogue, [Term(number, INT64)], number)

    steps.add("map", write)


def add_take(steps: Steps, axis: int, x: View, indices: View, result: View) -> None:
    x, extent = as_bits(x), x.shape[axis]
    grid = dims.product(x.shape[:axis]), indices.type.size, dims.product(x.shape[axis + 1 :])

    def write(k: Source, _: object) -> None:
        number = k.each(result.type.size)
        outer, pick, inner = k.unflatten(number, grid)
        index = k.hold(k.at(indices, pick))
        with k.block(f"if ({index} < -{k.n(extent)} || {index} >= {k.n(extent)})"):
            k.fail(index)
        place = k.index(f"{index} < 0 ? {index} + {k.n(extent)} : {index}")
        offsets = k.offset(x.axes(0, axis), outer), k.dot([place], [x.strides[axis]]), k.offset(x.axes(axis + 1), inner)
        k.write(Epilogue(as_bits(result)), [k.element(x, " + ".join(offsets))], number)

    steps.add("take", write, index_extent=extent)


def add_scatter(steps: Steps, op: Scatter, x: View, indices: View, updates: View, result: View) -> None:
    """A work-item takes one column through all the updates, which keeps their order."""
    steps.copy(x, result)
    if op.function is None:
        updates, result = as_bits(updates), as_bits(result)

    def write(k: Source, _: object) -> None:
        k.writes(result)
        column = k.each(dims.product(x.shape[1:]))
        with k.resumable_loop(indices.type.size) as row:
            index = k.hold(k.at(indices, row))
            with k.block(f"if ({index} >= {k.n(x.shape[0])})"):
                k.fail(index)
            with k.block(f"if ({index} >= 0)"):
                old, new = k.at(result, k.index(str(index)), column, 1), k.at(updates, row, column, len(indices.shape))
                k.do(f"{old} = {new if op.function is None else call(op.function, old, new)};")

    steps.add("scatter", write, elements=updates.type.size, depth=_COST_OF_SCATTERING, index_extent=x.shape[0])


def add_sort(steps: Steps, op: ArgSort, x: View, result: View) -> None:
    """A work-item heap-sorts one row. Equal elements are told apart by their positions."""
    order = [*(axis for axis in range(len(x.shape)) if axis != op.axis), op.axis]
    x = x.transpose(order)
    result = result.transpose(order)
    split = len(order) - 1

    def number(k: Source, _: object) -> None:
        k.writes(result)
        row, place = k.each_vector(dims.product(x.shape[:-1]), x.shape[-1], 1)
        k.do(f"{k.at(result, row, place, split)} = {place};")

    def write(k: Source, _: object) -> None:
        k.writes(result)
        row = k.each(dims.product(x.shape[:-1]))
        length = k.n(x.shape[-1])

        def slot(place: str) -> Term:
            return k.at(result, row, place, split)

        def comes_after(first: str, second: str) -> str:
            i, j = k.index(str(slot(first))), k.index(str(slot(second)))
            a, b = (k.hold(k.at(x, row, place, split)) for place in ((j, i) if op.descending else (i, j)))
            by_nan = f"{a} != {a} && ({b} == {b} || {i} > {j})"
            return k.index(f"{a} != {a} || {b} != {b} ? {by_nan} : {a} == {b} ? {i} > {j} : {a} > {b}")

        def swap(first: str, second: str) -> None:
            a, b = slot(first), slot(second)
            k.do(f"{{ const long kept = {a}; {a} = {b}; {b} = kept; }}")

        # The first turns build the heap while `start` falls, and the others empty it while `end` falls. All sift down.
        with k.resumable_loop(x.shape[-1] // 2 + x.shape[-1] - 1) as turn:
            k.do(f"const int past = {turn} + 1 - {length} / 2, start = max(-past, 0), end = {length} - max(past, 0);")
            with k.block("if (past > 0)"):
                swap("0", "end")
            with k.block("for (int root = start, child; root < end / 2; root = child)"):
                k.do("child = 2 * root + 1;")
                with k.block("if (child + 1 < end)"):
                    k.do(f"child += {comes_after(k.index('child + 1'), 'child')};")
                k.do(f"if (!{comes_after('child', 'root')}) break;")
                swap("root", "child")

    steps.add("sort", number)
    steps.add("sort", write, depth=_COST_OF_SORTING, index_extent=x.shape[-1])
