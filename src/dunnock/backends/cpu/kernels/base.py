"""What every kernel is, and how it sees an operand."""

from __future__ import annotations

import re
from dataclasses import dataclass

from dunnock.backends.cpu.codegen.builder import Builder
from dunnock.backends.cpu.codegen.memory import Pointer, operand
from dunnock.backends.lowering.axes import Axes
from dunnock.ir.dims import Dim, Sizes
from dunnock.ir.errors import DunnockError
from dunnock.ir.types import DType


@dataclass(frozen=True)
class Kernel:
    """Its fields say all that its code depends on. Numbers are compiled in; symbolic extents arrive at run time."""

    @property
    def title(self) -> str:
        """For a profile."""
        return re.sub("(?<=.)(?=[A-Z])", " ", type(self).__name__.removesuffix("Kernel")).lower()

    @property
    def tasks(self) -> Dim:
        """How many independent pieces the work has."""
        raise NotImplementedError

    @property
    def work(self) -> Dim:
        """Roughly, in vector instructions. It decides whether sharing the tasks out is worth the cost."""
        raise NotImplementedError

    @property
    def scratch_bytes(self) -> Dim:
        """For each thread."""
        return 0

    @property
    def can_fault(self) -> bool:
        return False

    def explain_fault(self, value: int, sizes: Sizes) -> DunnockError:
        """From the word that the kernel left beside the flag."""
        raise NotImplementedError

    def emit(self, k: Builder) -> None:
        raise NotImplementedError


@dataclass(frozen=True)
class Access:
    """An operand seen as a matrix. `stride` is from one column to the next."""

    slot: int
    dtype: DType
    rows: Axes
    stride: Dim

    @property
    def is_one_row(self) -> bool:
        return all(stride == 0 for stride in self.rows.strides)

    def row(self, k: Builder, row: Dim) -> Pointer:
        return operand(k, self.slot, self.dtype) + self.rows.offset(row)
