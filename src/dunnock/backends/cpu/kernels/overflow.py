"""Makes a kernel fault where one of its float16 results is not finite."""

from __future__ import annotations

from dataclasses import dataclass

from dunnock.backends.cpu.codegen import overflow
from dunnock.backends.cpu.codegen.builder import Builder
from dunnock.backends.cpu.codegen.memory import fault
from dunnock.backends.cpu.kernels.base import Kernel
from dunnock.backends.protocol import HalfOverflow
from dunnock.ir.dims import Dim, Sizes
from dunnock.ir.errors import DunnockError, Problem

OVERFLOW = 3
"""The fault's flag, which an export gives as its result."""


@dataclass(frozen=True)
class OverflowGuard(Kernel):
    kernel: Kernel

    @property
    def title(self) -> str:
        return self.kernel.title

    @property
    def tasks(self) -> Dim:
        return self.kernel.tasks

    @property
    def work(self) -> Dim:
        return self.kernel.work

    @property
    def scratch_bytes(self) -> Dim:
        return self.kernel.scratch_bytes

    @property
    def can_fault(self) -> bool:
        return True

    def explain_fault(self, value: int, sizes: Sizes) -> DunnockError:
        if value:  # An index that is out of range.
            return self.kernel.explain_fault(value, sizes)
        return HalfOverflow(
            Problem(cause="a number is too large for float16, or is not finite", remedy="use precision='float32'")
        )

    def emit(self, k: Builder) -> None:
        overflow.start_watching(k)
        self.kernel.emit(k)
        for _ in k.when(overflow.has_seen_any(k)):
            fault(k).set_integer(OVERFLOW)
            (fault(k) + 1).set_integer(0)
