"""A stable sort of each row, on keys that order as signed integers do."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from dunnock.backends.cpu.codegen import functions
from dunnock.backends.cpu.codegen.builder import Builder
from dunnock.backends.cpu.codegen.memory import Pointer, on_stack, scratch
from dunnock.backends.cpu.codegen.vectors import Vec
from dunnock.backends.cpu.kernels.base import Access, Kernel
from dunnock.ir import dims
from dunnock.ir.dims import Dim
from dunnock.ir.types import INT64

_FEW = 4
"""Where at most one in this many is wanted, one pass that keeps the best so far beats sorting them all."""
_SIGN = -(2**63)


def _key(x: Vec, descending: bool) -> Vec:
    if x.dtype.kind == "f":
        # Adding zero makes -0.0 equal to 0.0.
        bits = functions.cast((x + 0.0).convert("bitcast", np.dtype(f"i{x.dtype.itemsize}")), INT64)
        key = x.apply("unequal", x).choose(~_SIGN, (bits < 0).choose(bits.apply("xor", ~_SIGN), bits))
    else:
        key = functions.cast(x, INT64).apply("xor", _SIGN if x.dtype.kind == "u" else 0)
    return key.apply("xor", -1) if descending else key


def _precedes(keys: Pointer, first: Dim, second: Dim) -> Dim:
    """Subtracting the keys could overflow."""
    k = keys.k
    is_less = k.pure(f"icmp slt i64 {(keys + first).scalar()}, {(keys + second).scalar()}")
    return k.integer(k.pure(f"zext i1 {is_less} to i64"), (0, 1))


@dataclass(frozen=True)
class SortKernel(Kernel):
    """Writes the first `wanted` positions of each row's order."""

    source: Access
    result: Access
    rows: Dim
    length: Dim
    wanted: Dim
    descending: bool

    @property
    def tasks(self) -> Dim:
        return self.rows

    @property
    def work(self) -> Dim:
        return self.rows * (self.length * 4 + self.wanted * 60)

    @property
    def scratch_bytes(self) -> Dim:
        return 3 * self.length * INT64.itemsize

    def emit(self, k: Builder) -> None:
        keys = scratch(k, INT64)
        for row in k.tasks(self.tasks):
            source, stride = self.source.row(k, row), self.source.stride
            for column, count in k.vectors(self.length):
                (keys + column).store(_key((source + column * stride).load(count, stride), self.descending), count)
            is_few = dims.at_least(self.length, _FEW * self.wanted)
            for _ in k.when(is_few * dims.at_least(self.wanted, 1)):
                self._write(k, row, self._keep_best(k, keys))
            for _ in k.when(1 - is_few):
                self._write(k, row, self._merge(k, keys))

    def _write(self, k: Builder, row: Dim, order: Pointer) -> None:
        result, stride = self.result.row(k, row), self.result.stride
        for column, count in k.vectors(self.wanted):
            (result + column * stride).store((order + column).load(count), count, stride)

    def _keep_best(self, k: Builder, keys: Pointer) -> Pointer:
        """The best so far are a heap with the last of them on top. In the end it is sorted in place."""
        heap = keys + self.length
        gap = on_stack(k, 1, INT64)
        wanted = self.wanted

        def follows(a: Dim, b: Dim) -> Dim:
            return k.hold(dims.maximum(_precedes(keys, b, a), (1 - _precedes(keys, a, b)) * dims.at_least(a, b + 1)))

        def epilogue(position: Dim, start: Dim, size: Dim) -> None:
            def later_child() -> Dim:
                left, right = (k.hold(dims.minimum(2 * gap.integer() + side, size - 1)) for side in (1, 2))
                return k.hold(dims.select(follows((heap + right).integer(), (heap + left).integer()), right, left))

            def must_sink() -> Dim:
                return dims.at_least(size, 2 * gap.integer() + 2) * follows((heap + later_child()).integer(), position)

            gap.set_integer(start)
            for _ in k.repeat_while(must_sink):
                child = later_child()
                (heap + gap.integer()).set_integer((heap + child).integer())
                gap.set_integer(child)
            (heap + gap.integer()).set_integer(position)

        for position in k.loop(wanted):
            (heap + position).set_integer(position)
        for step in k.loop(wanted):
            epilogue(wanted - 1 - step, wanted - 1 - step, wanted)
        for position in k.loop(self.length, wanted):
            for _ in k.when(_precedes(keys, position, heap.integer())):
                epilogue(position, 0, wanted)
        for step in k.loop(wanted, 1):
            size = k.hold(wanted - step)
            moved = (heap + size).integer()
            (heap + size).set_integer(heap.integer())
            epilogue(moved, 0, size)
        return heap

    def _merge(self, k: Builder, keys: Pointer) -> Pointer:
        """Runs double in length with each pass, and move between two halves of the scratch."""
        length = self.length
        width, half, left, right = (on_stack(k, 1, INT64) for _ in range(4))
        for position in k.loop(length):
            (keys + (length + position)).set_integer(position)
        width.set_integer(1)
        half.set_integer(length)
        for _ in k.repeat_while(lambda: dims.at_least(length - 1, width.integer())):
            run = k.integer(width.scalar(), (1, dims.bounds(length)[1]))
            start = half.integer()
            old, new = keys + start, keys + (3 * length - start)
            for pair in k.loop(dims.ceil_div(length, 2 * run)):
                first = k.hold(pair * 2 * run)
                middle, end = (k.hold(dims.minimum(first + count * run, length)) for count in (1, 2))
                left.set_integer(first)
                right.set_integer(middle)
                for place in k.loop(end, first):
                    a, b = left.integer(), right.integer()
                    early, late = ((old + dims.minimum(at, end - 1)).integer() for at in (a, b))
                    is_late = k.hold(
                        dims.maximum(dims.equal(a, middle), dims.at_least(end - 1, b) * _precedes(keys, late, early))
                    )
                    (new + place).set_integer(dims.select(is_late, late, early))
                    left.set_integer(a + 1 - is_late)
                    right.set_integer(b + is_late)
            width.set_integer(2 * run)
            half.set_integer(3 * length - start)
        return keys + half.integer()
