"""The discrete Fourier transform."""

from __future__ import annotations

from functools import partial
from typing import Unpack

from dunnock.api.builder.core import Core
from dunnock.api.builder.tensor import Integers, Operand, Result, Tensor
from dunnock.ops.functions.fourier import Signal, checked_length, inverse_transform, transform
from dunnock.ops.primitives.movement import move_axis


class Signals(Core):
    def fft(
        self,
        real: Operand,
        imaginary: Operand | None = None,
        /,
        *,
        axis: Integers = -1,
        inverse: bool = False,
        **result: Unpack[Result],
    ) -> tuple[Tensor, ...]:
        """The real and imaginary parts of the transform along each `axis`. The inverse divides by the length."""
        with self._call("fft", result) as call:
            first = call.floating(real, "real", min_rank=1)
            second = None if imaginary is None else call.parameter(imaginary, "imaginary", first)
            signal = Signal(first, None if second is None else call.shaped(second, first.shape, "imaginary"))
            for place in call.axes(axis, first.rank):
                length = checked_length(call.integer(f"the extent of axis {place}", first.shape[place], 1))
                rows = signal.map(partial(move_axis, source=place, destination=-1))
                rows = (
                    inverse_transform(rows, length)
                    if call.flag("inverse", inverse)
                    else transform(rows, length, length)
                )
                signal = rows.map(partial(move_axis, source=-1, destination=place))
            return call.give(call.store(signal.real), call.store(signal.imaginary or signal.real * 0))
