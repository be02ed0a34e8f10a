"""Lowers the kernels that run within another, on one piece of its work."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from dunnock.backends.cpu.kernels.parts import Moving, Part
from dunnock.backends.cpu.lowering.steps import Operands, Steps
from dunnock.backends.lowering.views import Storage, View
from dunnock.ir import dims
from dunnock.ir.dims import Dim


@dataclass(eq=False)
class Held(Storage):
    """One of the places in the outer kernel's scratch."""

    number: int


class Pieces:
    """Lowers parts for one piece, whose coordinates are symbols, and finds how each operand moves with them."""

    def __init__(self, steps: Steps, counts: Sequence[Dim], result: View) -> None:
        self._steps, self._counts = steps, counts
        self._names = [f"(piece {axis})" for axis in range(len(counts))]
        self.operands = Operands([result], in_lockstep=[0])

    def of(self, view: View, axes: int | None = None) -> View:
        for axis, (name, count) in enumerate(zip(self._names[:axes], self._counts)):
            view = view.narrow(axis, dims.symbol(name), count)
        return view

    def part(self, lower: Callable[[], None]) -> Part:
        kernel, own = self._steps.capture(lower)
        return Part(kernel, tuple(map(self._moving, own.views)))

    def _moving(self, view: View) -> Moving | int:
        if isinstance(view.storage, Held):
            return view.storage.number
        origin = dict.fromkeys(self._names, 0)
        start = dims.substitute(view.offset, origin)
        strides = ((dims.substitute(view.offset, origin | {name: 1}) - start) * view.dtype.itemsize for name in origin)
        return Moving(self.operands.slot(replace(view, offset=start)), tuple(strides))
