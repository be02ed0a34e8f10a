"""Reductions, and the operators that normalise each row by one."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

from dunnock.backends.cpu.codegen import functions
from dunnock.backends.cpu.codegen.builder import Builder, block_length
from dunnock.backends.cpu.codegen.memory import Pointer, first_lanes, scratch
from dunnock.backends.cpu.codegen.vectors import Variable, Vec, literal, splat
from dunnock.backends.cpu.kernels.base import Access, Kernel
from dunnock.backends.cpu.kernels.output import Output, render_formula
from dunnock.backends.lowering.axes import Axes, unflatten
from dunnock.ir import dims
from dunnock.ir.dims import Dim
from dunnock.ir.types import FLOAT32, FLOAT64, DType
from dunnock.ops.composites.fused import Formula
from dunnock.ops.primitives.reduction import Combiner, identity_of

_BLOCK = 64
"""Steps that a float32 sum takes before it is added to one in float64, which keeps long sums accurate."""


class _Total:
    def __init__(self, k: Builder, function: Combiner, dtype: DType) -> None:
        self._dtype, self.combine = dtype, partial(functions.call, function)
        self.identity = literal(k, identity_of(function, dtype), dtype)
        self._wide = FLOAT64 if function == "add" and dtype == FLOAT32 else dtype
        self._total = Variable(functions.cast(self.identity, self._wide))

    def add_row(self, length: Dim, elements: Callable[[Dim, Dim], Vec]) -> None:
        """`elements` gives the vector at a start, of a count."""
        k = self.identity.k
        whole = length // k.lanes
        _add_runs([self], whole, lambda step: [elements(step * k.lanes, k.lanes)])
        rest = k.hold(length - whole * k.lanes, (0, k.lanes - 1))
        for _ in k.when(rest):
            self.add(first_lanes(k, rest).choose(elements(whole * k.lanes, rest), self.identity))

    def add(self, part: Vec) -> None:
        self._total.value = self.combine(self._total.value, functions.cast(part, self._wide))

    def by_lane(self) -> Vec:
        return functions.cast(self._total.value, self._dtype)

    def across_lanes(self) -> Vec:
        return self.by_lane().across(self.combine)


def _add_runs(totals: Sequence[_Total], steps: Dim, elements: Callable[[Dim], Iterable[Vec]]) -> None:
    """At each step, `elements` gives a vector for each of `totals`."""
    k = totals[0].identity.k
    for block in k.loop(dims.ceil_div(steps, _BLOCK)):
        parts = [Variable(total.identity) for total in totals]
        for step in k.loop(block_length(steps, _BLOCK, block * _BLOCK)):
            for total, part, element in zip(totals, parts, elements(block * _BLOCK + step)):
                part.value = total.combine(part.value, element)
        for total, part in zip(totals, parts):
            total.add(part.value)


def _reduce_row(k: Builder, function: Combiner, length: Dim, elements: Callable[[Dim, Dim], Vec]) -> Vec:
    total = _Total(k, function, FLOAT32)
    total.add_row(length, elements)
    return total.across_lanes()


@dataclass(frozen=True)
class Reduced:
    """An operand of a reduction: its kept axes, its reduced ones but the last, and the stride of that last."""

    kept: Access
    outer: Axes
    stride: Dim


@dataclass(frozen=True)
class ReduceKernel(Kernel):
    """Reduces a formula over `sources`. A task is `width` columns of one row.

    With one column, vectors run along the last reduced axis; with more, each lane reduces a column of its own.
    """

    function: Combiner
    dtype: DType
    formula: Formula
    sources: tuple[Reduced, ...]
    rows: Dim
    columns: Dim
    width: int
    outer: Dim
    length: Dim
    output: Output

    @property
    def tasks(self) -> Dim:
        return self.rows * dims.ceil_div(self.columns, self.width)

    @property
    def work(self) -> Dim:
        return self.rows * (self.columns * self.outer * self.length // 8 + 10) * (len(self.formula) + 2)

    def emit(self, k: Builder) -> None:
        for task in k.tasks(self.tasks):
            row, block = unflatten(task, (self.rows, dims.ceil_div(self.columns, self.width)))
            self._reduce(k, row, block * self.width)

    def _reduce(self, k: Builder, row: Dim, first: Dim) -> None:
        """One task. Each vector of columns has a total of its own, so that their additions overlap."""
        columns = [first + offset for offset in range(0, self.width, k.lanes)]
        count = block_length(self.columns, k.lanes, first)
        totals = [_Total(k, self.function, self.dtype) for _ in columns]
        for place in k.loop(self.outer):
            starts = [(source, source.kept.row(k, row) + source.outer.offset(place)) for source in self.sources]

            def along(at: Dim, size: Dim, starts: list[tuple[Reduced, Pointer]] = starts) -> Vec:
                return render_formula(k, self.formula, [(p + at * s.stride).load(size, s.stride) for s, p in starts])

            def across(at: Dim, starts: list[tuple[Reduced, Pointer]] = starts) -> Iterator[Vec]:
                for column in columns:
                    loaded = [
                        (p + (at * s.stride + column * s.kept.stride)).load(count, s.kept.stride) for s, p in starts
                    ]
                    yield render_formula(k, self.formula, loaded)

            if self.columns == 1:
                totals[0].add_row(self.length, along)
            else:
                _add_runs(totals, self.length, across)
        writer = self.output.row(k, row)
        for column, total in zip(columns, totals):
            writer.write(column, count, total.across_lanes() if self.columns == 1 else total.by_lane())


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
        return standardizer(k, self.columns, self.epsilon, load)


def standardizer(
    k: Builder, columns: Dim, epsilon: float, load: Callable[[Dim, Dim], Vec]
) -> Callable[[Dim, Dim], Vec]:
    """Measures the row that `load` reads, and gives what loads it standardised."""
    size = splat(k, k.pure(f"sitofp i64 {k.index(columns)} to float"), FLOAT32)
    mean = _reduce_row(k, "add", columns, load) / size

    def square(column: Dim, count: Dim) -> Vec:
        centered = load(column, count) - mean
        return centered * centered

    variance = _reduce_row(k, "add", columns, square) / size
    deviation = (variance + epsilon).intrinsic("sqrt")
    # Not a product with the reciprocal, by which 41 / 41 would fall short of 1.
    return lambda column, count: (load(column, count) - mean) / deviation
