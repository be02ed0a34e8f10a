"""The list of steps under construction."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from dunnock.backends.cpu.kernels.base import Access, Kernel
from dunnock.backends.cpu.kernels.elementwise import MapKernel
from dunnock.backends.cpu.kernels.output import Output
from dunnock.backends.cpu.target import VectorUnit
from dunnock.backends.lowering.program_builder import Epilogue, ProgramBuilder, Slots
from dunnock.backends.lowering.views import View
from dunnock.ir import dims
from dunnock.ir.dims import Dim, Shape
from dunnock.ir.errors import Origin
from dunnock.ir.types import DType, TensorType


class Operands(Slots):
    def access(self, view: View, split: int) -> Access:
        """The axes before `split` are rows, and the rest columns."""
        assert view.is_matrix(split)
        return Access(self.slot(view), view.dtype, view.axes(0, split), view.axes(split).split_last()[2])

    def output(self, epilogue: Epilogue, split: int) -> Output:
        result, *operands = (self.access(view, split) for view in epilogue.views)
        self.in_lockstep = [access.slot for access in (result, *operands)]
        return Output(epilogue.formula, result, tuple(operands))


@dataclass(frozen=True)
class Step:
    kernel: Kernel
    operands: list[View]
    elements: Dim
    """That it writes. A step with none is not run."""
    origins: tuple[Origin, ...]


class Steps(ProgramBuilder):
    def __init__(self, unit: VectorUnit, threads: int) -> None:
        super().__init__()
        self.unit, self.threads = unit, threads
        self.steps: list[Step] = []
        self._captured: list[tuple[Kernel, Operands]] | None = None

    @property
    def is_capturing(self) -> bool:
        return self._captured is not None

    def capture(self, lower: Callable[[], None]) -> tuple[Kernel, Operands]:
        """The one kernel that `lower` would add, for one thread to run within another kernel."""
        threads, self.threads, self._captured = self.threads, 1, []
        lower()
        (captured,), self.threads, self._captured = self._captured, threads, None
        return captured

    def add(self, kernel: Kernel, operands: Operands, elements: Dim | None = None) -> None:
        if self._captured is not None:
            self._captured.append((kernel, operands))
            return
        result = self.touch(kernel.title, operands)
        self.steps.append(
            Step(kernel, operands.views, result.type.size if elements is None else elements, self.origins)
        )

    def map(self, epilogue: Epilogue) -> None:
        """Compute a formula that has no anchor. Its columns are as many of the last axes as can be walked as one."""
        shape, operands = epilogue.result.shape, Operands()
        split = next(split for split in range(len(shape) + 1) if all(view.is_matrix(split) for view in epilogue.views))
        self.add(MapKernel(*matrix_shape(shape, split), operands.output(epilogue, split)), operands)

    @contextlib.contextmanager
    def as_matrix(self, epilogue: Epilogue, split: int, computed: DType) -> Iterator[Epilogue]:
        """`epilogue`, if its axes from `split` on can be walked as one. Otherwise it becomes a step of its own."""
        if all(view.is_matrix(split) for view in epilogue.views):
            yield epilogue
        else:
            between = self.allocate(TensorType(computed, epilogue.result.shape))
            yield Epilogue(between)
            self.map(replace(epilogue, operands=(between, *epilogue.operands)))


def matrix_shape(shape: Shape, split: int) -> tuple[Dim, Dim]:
    return dims.product(shape[:split]), dims.product(shape[split:])
