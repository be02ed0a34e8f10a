"""The list of launches under construction."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from dunnock.backends.lowering.program_builder import Epilogue, ProgramBuilder
from dunnock.backends.lowering.views import View, Weight
from dunnock.backends.opencl.device import Limits
from dunnock.backends.opencl.source import Source
from dunnock.backends.opencl.vectors import lanes_for
from dunnock.ir import dims
from dunnock.ir.dims import Dim
from dunnock.ir.errors import Origin
from dunnock.ir.types import FLOAT16, FLOAT32, Array, TensorType
from dunnock.ops.primitives.lookup import Lookup

_LARGEST_HALF = 65504
_COST_OF_A_RESULT = 32


@dataclass(frozen=True)
class Group:
    """A choice of the tuner. Kernels with more to choose extend it."""

    size: int


@dataclass(eq=False)
class Step:
    """`sources` writes its kernel for one of `choices`, of which the first is the default."""

    kind: str
    choices: list[Any]
    sources: Callable[[Any], Source]
    elements: Dim
    work: Dim
    """Roughly, in multiply-adds of a GEMM."""
    origins: tuple[Origin, ...]
    index_extent: Dim | None = None
    """Set where it follows indices, which makes it unfit to be timed on stale data."""


class Steps(ProgramBuilder):
    def __init__(self, limits: Limits, stores_halves: bool) -> None:
        super().__init__()
        self.limits, self._stores_halves = limits, stores_halves
        self.steps: list[Step] = []
        self._tables: dict[Lookup, View] = {}
        self._panels: dict[tuple[View, int], View] = {}
        self._halves: dict[View, View] = {}

    def groups(self) -> list[Group]:
        """The last is for a kernel that the device can run in no larger group."""
        return [Group(size) for size in (128, 256, 64, 16, 1) if size <= self.limits.group]

    def add(
        self,
        kind: str,
        write: Callable[[Source, Any], None],
        choices: Sequence[Group] | None = None,
        *,
        elements: Dim | None = None,
        depth: Dim = 0,
        index_extent: Dim | None = None,
    ) -> None:
        @functools.cache
        def sources(choice: Group) -> Source:
            write(k := Source(choice.size, self._table_of), choice)
            return k

        listed = list(choices or self.groups())
        result = self.touch(kind, sources(listed[0]).slots)
        count = result.type.size if elements is None else elements
        self.steps.append(
            Step(kind, listed, sources, count, count * (depth + _COST_OF_A_RESULT), self.origins, index_extent)
        )

    def _table_of(self, op: Lookup) -> View:
        if op not in self._tables:
            self._tables[op] = self.constant(np.frombuffer(op.table, op.dtype))
        return self._tables[op]

    def narrowed(self, weights: View) -> View:
        """In float16, where that is allowed and can hold them."""
        data = self.data_of(weights)
        if not self._stores_halves or data is None or data.dtype != FLOAT32 or not (abs(data) <= _LARGEST_HALF).all():
            return weights
        if weights not in self._halves:
            self._halves[weights] = self.constant(data.astype(FLOAT16))
        return self._halves[weights]

    def in_panels(self, matrix: View, width: int) -> View | None:
        """A constant [..., columns] as [columns / width, rows, width], so that a tile reads it from end to end."""
        if (data := self.data_of(matrix)) is None or not data.size:
            return None
        if (matrix, width) not in self._panels:
            shape = data.shape[-1] // width, data.size // data.shape[-1], width

            def fill(block: Array) -> None:
                block.view(data.dtype).reshape(shape)[...] = data.reshape(shape[1], shape[0], width).swapaxes(0, 1)

            self._panels[matrix, width] = View.whole(Weight(data.nbytes, fill), TensorType(data.dtype, shape))
        return self._panels[matrix, width]

    def map(self, epilogue: Epilogue) -> None:
        *rows, columns = epilogue.result.shape or (1,)
        lanes = lanes_for(columns)

        def write(k: Source, _: object) -> None:
            if lanes == 1:
                k.write(epilogue, [], k.each(epilogue.result.type.size))
            else:
                k.write(epilogue, [], *k.each_vector(dims.product(rows), columns, lanes), len(rows), lanes)

        self.add("map", write)
