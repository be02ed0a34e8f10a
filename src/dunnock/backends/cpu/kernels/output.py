"""How every kernel stores its results: through the formula that was fused after it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from dunnock.backends.cpu.codegen import functions
from dunnock.backends.cpu.codegen.builder import Builder
from dunnock.backends.cpu.codegen.overflow import Watch
from dunnock.backends.cpu.codegen.vectors import Vec, literal
from dunnock.backends.cpu.kernels.base import Access
from dunnock.ir.dims import Dim
from dunnock.ops.composites.fused import Call, Formula, compute_formula

_COSTLY_TERM = 12
_NEON_LANES = 16
"""A register of bytes. Floats then go in pairs of registers, which one instruction loads or stores."""


@dataclass(frozen=True)
class Output:
    """The formula's operands are what the kernel computed, if anything, and then `operands`."""

    formula: Formula
    result: Access
    operands: tuple[Access, ...]

    @property
    def cost(self) -> int:
        """Roughly, in instructions for each vector."""
        calls = [term.op for term in self.formula if isinstance(term, Call)]
        costly = sum(map(functions.is_costly, calls))
        return 1 + len(self.operands) + len(calls) + costly * _COSTLY_TERM

    def lanes(self, k: Builder) -> int:
        """How many columns it is best given at once."""
        is_adjacent = all(access.stride in (0, 1) for access in (self.result, *self.operands))
        return _NEON_LANES if k.unit.is_neon and is_adjacent and self.cost <= 2 * _COSTLY_TERM else k.unit.lanes

    def row(self, k: Builder, row: Dim) -> RowWriter:
        return RowWriter(k, self, row)


class RowWriter:
    def __init__(self, k: Builder, output: Output, row: Dim) -> None:
        self._k, self._output = k, output
        self._result = output.result.row(k, row)
        # On x86 a load is part of the instruction that uses it. NEON is better off holding what all rows share.
        self._operands = [
            (replace(access.row(k, row), is_invariant=k.unit.is_neon and access.is_one_row), access.stride)
            for access in output.operands
        ]

    def write(self, column: Dim, count: Dim, *computed: Vec) -> None:
        loaded = ((start + column * stride).load(count, stride) for start, stride in self._operands)
        watch, stride = Watch(count, computed), self._output.result.stride
        result = render_formula(self._k, self._output.formula, [*computed, *loaded], watch.render)
        watch.see(result)
        (self._result + column * stride).store(result, count, stride)


def render_formula(
    k: Builder, formula: Formula, operands: Sequence[Vec], render: Callable[..., Vec] = functions.render
) -> Vec:
    return compute_formula(formula, operands, lambda array: literal(k, array, array.dtype), render)
