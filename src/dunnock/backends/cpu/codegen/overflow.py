"""Watches float16 results for infinities, before a clamp can hide them. Times 0, each makes a running sum NaN."""

from __future__ import annotations

from collections.abc import Sequence

from dunnock.backends.cpu.codegen import functions
from dunnock.backends.cpu.codegen.builder import Builder
from dunnock.backends.cpu.codegen.memory import Pointer, first_lanes, on_stack
from dunnock.backends.cpu.codegen.vectors import Vec, joined, literal
from dunnock.ir.dims import Dim
from dunnock.ir.types import FLOAT16
from dunnock.ir.values import Cast, Elementwise, Pointwise

_REGISTERS = 2
"""Of the sum, so that neighbouring results do not wait for each other."""


def _lanes(k: Builder) -> int:
    return _REGISTERS * k.unit.lanes_of(FLOAT16)


def _sum(k: Builder) -> tuple[Pointer, Vec]:
    assert k.half_probe is not None
    slot = Pointer(k, k.half_probe, FLOAT16)
    with k.at_lanes(_lanes(k)):
        return slot, slot.load()


def start_watching(k: Builder) -> None:
    slot = on_stack(k, _lanes(k), FLOAT16)
    k.half_probe = slot.name
    with k.at_lanes(_lanes(k)):
        slot.store(literal(k, 0, FLOAT16))


def has_seen_any(k: Builder) -> Dim:
    total = _sum(k)[1].across(Vec.__add__)
    return k.integer(k.pure(f"zext i1 {total.apply('unequal', total).lane(0)} to i64"), (0, 1))


class Watch:
    """Over one use of a formula on `count` lanes. What it loads was watched when it was stored."""

    def __init__(self, count: Dim, computed: Sequence[Vec]) -> None:
        self._count = count
        self._unseen = list(computed)

    def render(self, op: Pointwise, *operands: Vec) -> Vec:
        is_clamp = isinstance(op, Elementwise) and op.function in ("maximum", "minimum")
        for x in operands if is_clamp or isinstance(op, Cast) else ():
            self.see(x)
        result = functions.render(op, *operands)
        if not is_clamp:
            self._unseen.append(result)
        return result

    def see(self, x: Vec) -> None:
        k = x.k
        if k.half_probe is None or x.dtype != FLOAT16 or x not in self._unseen:
            return
        self._unseen.remove(x)
        if self._count != x.lanes:
            x = first_lanes(k, self._count).choose(x, x.like(0))
        slot, total = _sum(k)
        first, *others = (total.shuffle(range(start, start + x.lanes)) for start in range(0, total.lanes, x.lanes))
        slot.store(joined([x.multiply_add(0, first), *others]))
