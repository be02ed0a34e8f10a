"""Running totals along an axis."""

from __future__ import annotations

from dataclasses import dataclass

from dunnock.backends.cpu.codegen import functions
from dunnock.backends.cpu.codegen.builder import Builder, block_length
from dunnock.backends.cpu.codegen.vectors import Variable, literal
from dunnock.backends.cpu.kernels.base import Access, Kernel
from dunnock.backends.cpu.kernels.output import Output
from dunnock.backends.lowering.axes import unflatten
from dunnock.ir import dims
from dunnock.ir.dims import Dim
from dunnock.ir.types import FLOAT64
from dunnock.ops.primitives.reduction import Combiner, identity_of


@dataclass(frozen=True)
class AccumulateKernel(Kernel):
    """There are `outer` runs of `length` rows. Each lane carries the total of one column, for floats in float64."""

    function: Combiner
    source: Access
    outer: Dim
    length: Dim
    columns: Dim
    lanes: int
    output: Output

    @property
    def tasks(self) -> Dim:
        return self.outer * dims.ceil_div(self.columns, self.lanes)

    @property
    def work(self) -> Dim:
        return self.tasks * self.length * 8

    def emit(self, k: Builder) -> None:
        dtype, stride = self.source.dtype, self.source.stride
        wide = FLOAT64 if dtype.kind == "f" else dtype
        for task in k.tasks(self.tasks):
            run, vector = unflatten(task, (self.outer, dims.ceil_div(self.columns, k.lanes)))
            column = vector * k.lanes
            count = block_length(self.columns, k.lanes, column)
            total = Variable(literal(k, identity_of(self.function, wide), wide))
            for step in k.loop(self.length):
                row = run * self.length + step
                element = (self.source.row(k, row) + column * stride).load(count, stride)
                total.value = functions.call(self.function, total.value, functions.cast(element, wide))
                self.output.row(k, row).write(column, count, functions.cast(total.value, dtype))
