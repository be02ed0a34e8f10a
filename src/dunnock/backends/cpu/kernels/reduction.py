"""Reductions, and the operators that normalise each row by one."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from dunnock.backends.cpu.codegen import functions
from dunnock.backends.cpu.codegen.builder import Builder, block_length
from dunnock.backends.cpu.codegen.memory import first_lanes, scratch
from dunnock.backends.cpu.codegen.vectors import Variable, Vec, literal, splat
from dunnock.backends.cpu.kernels.base import Access, Axes, Kernel, unflatten
from dunnock.backends.cpu.kernels.output import Output
from dunnock.ir import dims
from dunnock.ir.dims import Dim
from dunnock.ir.types import FLOAT32, FLOAT64, DType
from dunnock.ops.reduction import Combiner, identity_of

_BLOCK = 64
"""Steps that a float32 sum takes before it is added to one in float64, which keeps long sums accurate."""


class _Total:
    def __init__(self, k: Builder, function: Combiner, dtype: DType) -> None:
        self._dtype, self._combine = dtype, partial(functions.call, function)
        self.identity = literal(k, identity_of(function, dtype), dtype)
        self._wide = FLOAT64 if function == "add" and dtype == FLOAT32 else dtype
        self._total = Variable(functions.cast(self.identity, self._wide))

    def add_run(self, steps: Dim, element: Callable[[Dim], Vec]) -> None:
        k = self.identity.k
        for block in k.loop(dims.ceil_div(steps, _BLOCK)):
            part = Variable(self.identity)
            for step in k.loop(block_length(steps, _BLOCK, block * _BLOCK)):
                part.value = self._combine(part.value, element(block * _BLOCK + step))
            self._add(part.value)

    def add_row(self, length: Dim, elements: Callable[[Dim, Dim], Vec]) -> None:
        """`elements` gives the vector at a start, of a count."""
        k = self.identity.k
        whole = length // k.lanes
        self.add_run(whole, lambda step: elements(step * k.lanes, k.lanes))
        rest = k.hold(length - whole * k.lanes, (0, k.lanes - 1))
        for _ in k.when(rest):
            self._add(first_lanes(k, rest).choose(elements(whole * k.lanes, rest), self.identity))

    def _add(self, part: Vec) -> None:
        self._total.value = self._combine(self._total.value, functions.cast(part, self._wide))

    def by_lane(self) -> Vec:
        return functions.cast(self._total.value, self._dtype)

    def across_lanes(self) -> Vec:
        return self.by_lane().across(self._combine)


def _reduce_row(k: Builder, function: Combiner, length: Dim, elements: Callable[[Dim, Dim], Vec]) -> Vec:
    total = _Total(k, function, FLOAT32)
    total.add_row(length, elements)
    return total.across_lanes()


@dataclass(frozen=True)
class ReduceKernel(Kernel):
    """With one column, vectors run along the last reduced axis; with more, each lane reduces a column of its own."""

    function: Combiner
    source: Access
    rows: Dim
    columns: Dim
    reduced: Axes
    lanes: int
    output: Output

    @property
    def tasks(self) -> Dim:
        return self.rows * dims.ceil_div(self.columns, self.lanes)

    @property
    def work(self) -> Dim:
        return self.tasks * (self.reduced.size // self.lanes + 10 if self.columns == 1 else self.reduced.size) * 3

    def emit(self, k: Builder) -> None:
        for task in k.tasks(self.tasks):
            row, vector = unflatten(task, (self.rows, dims.ceil_div(self.columns, k.lanes)))
            self._reduce(k, row, vector * k.lanes)

    def _reduce(self, k: Builder, row: Dim, column: Dim) -> None:
        outer, length, stride = self.reduced.split_last()
        count, total = block_length(self.columns, k.lanes, column), _Total(k, self.function, self.source.dtype)
        origin = self.source.row(k, row) + column * self.source.stride
        for place in k.nest([(0, extent) for extent in outer.extents]):
            start = origin + outer.offset_at(place)
            if self.columns == 1:
                total.add_row(length, lambda at, size: (start + at * stride).load(size, stride))  # noqa: B023
            else:
                total.add_run(length, lambda at: (start + at * stride).load(count, self.source.stride))  # noqa: B023
        self.output.row(k, row).write(column, count, total.across_lanes() if self.columns == 1 else total.by_lane())


@dataclass(frozen=True)
class RowKernel(Kernel):
    """The columns of `source` are adjacent. A row is read whole before any of it is written."""

    source: Access
    rows: Dim
    columns: Dim
    output: Output

    @property
    def tasks(self) -> Dim:
        return self.rows

    @property
    def work(self) -> Dim:
        return self.rows * (self.columns + 100)

    def emit(self, k: Builder) -> None:
        for row in k.tasks(self.tasks):
            source = self.source.row(k, row)
            normalized = self._prepare(k, lambda at, count: (source + at).load(count))  # noqa: B023
            writer = self.output.row(k, row)
            for column, count in k.vectors(self.columns):
                writer.write(column, count, normalized(column, count))

    def _prepare(self, k: Builder, load: Callable[[Dim, Dim], Vec]) -> Callable[[Dim, Dim], Vec]:
        """Gather the row's statistics, and return what gives its results."""
        raise NotImplementedError


@dataclass(frozen=True)
class SoftmaxKernel(RowKernel):
    @property
    def scratch_bytes(self) -> Dim:
        return dims.round_up(self.columns, 16) * FLOAT32.itemsize

    def _prepare(self, k: Builder, load: Callable[[Dim, Dim], Vec]) -> Callable[[Dim, Dim], Vec]:
        # A NaN need not win here, since it spoils the sum.
        running = Variable(literal(k, identity_of("maximum", FLOAT32), FLOAT32))
        for column, count in k.vectors(self.columns):
            running.value = _larger(running.value, first_lanes(k, count).choose(load(column, count), running.value))
        largest = running.value.across(_larger)

        def keep_power(column: Dim, count: Dim) -> Vec:
            power = functions.call("exp", load(column, count) - largest)
            (scratch(k) + column).store(power)
            return power

        scale = largest.like(1) / _reduce_row(k, "add", self.columns, keep_power)
        return lambda column, _: (scratch(k) + column).load() * scale


def _larger(a: Vec, b: Vec) -> Vec:
    return (a < b).choose(b, a)


@dataclass(frozen=True)
class StandardizeKernel(RowKernel):
    epsilon: float

    def _prepare(self, k: Builder, load: Callable[[Dim, Dim], Vec]) -> Callable[[Dim, Dim], Vec]:
        size = splat(k, k.pure(f"sitofp i64 {k.index(self.columns)} to float"), FLOAT32)
        mean = _reduce_row(k, "add", self.columns, load) / size

        def square(column: Dim, count: Dim) -> Vec:
            centered = load(column, count) - mean
            return centered * centered

        variance = _reduce_row(k, "add", self.columns, square) / size
        scale = size.like(1) / (variance + self.epsilon).intrinsic("sqrt")
        return lambda column, count: (load(column, count) - mean) * scale
