"""Checks of a call's settings. Each notes what is wrong and gives a stand-in, so that the other rules are tried too."""

from __future__ import annotations

import math
import numbers
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from dunnock.ir import dims
from dunnock.ir.counts import is_whole
from dunnock.ir.dims import Dim, Shape
from dunnock.ir.errors import Problem, quoted
from dunnock.ir.types import FLOAT32, INT32, DType, Quantization, kind_of

CHANGE_CALL = "change this call's operands or options"
_STORAGE_TYPES = ("int8", "uint8", "int16", "uint16", "int32")


def as_list(given: object) -> list[Any] | None:
    if isinstance(given, np.ndarray):
        return list(given.tolist()) if given.ndim else None
    return list(given) if isinstance(given, Sequence) and not isinstance(given, str | bytes) else None


class Rules:
    def __init__(self, extents: Mapping[str, Dim]) -> None:
        self.problems: list[Problem] = []
        self.is_guessing = False
        """Whether a stand-in has made the shapes meaningless, so that what follows from them is not reported."""
        self._extents = extents

    def refuse(self, cause: str, remedy: str = CHANGE_CALL, *, spoils_shapes: bool = False) -> None:
        self.problems.append(Problem(cause=cause, remedy=remedy))
        self.is_guessing |= spoils_shapes

    def integer(self, role: str, given: Any, least: int | None = None) -> int:
        if is_whole(given) and (least is None or given >= least) and abs(int(given)) < 2**63:
            return int(given)
        bound = "" if least is None else f" of at least {least}"
        self.refuse(f"{role} must be a whole number{bound}, but is {given!r}", spoils_shapes=True)
        return 1

    def _listed(self, role: str, given: object, count: int | None) -> list[Any]:
        """One entry stands for all."""
        entries = as_list(given)
        if entries is None:
            return [given] * (1 if count is None else count)
        if count is not None and len(entries) != count:
            self.refuse(f"{role} must have {count} entries, but is {given!r}", spoils_shapes=True)
            return [*entries, *[1] * count][:count]
        return entries

    def integers(self, role: str, given: object, count: int | None = None, least: int | None = None) -> list[int]:
        return [self.integer(role, entry, least) for entry in self._listed(role, given, count)]

    def amounts(self, role: str, given: object, count: int) -> tuple[list[int], list[int]]:
        """What comes before each of `count` axes, and what comes after."""
        pairs = [self.integers(role, entry, 2, 0) for entry in self._listed(role, given, count)]
        return [before for before, _ in pairs], [after for _, after in pairs]

    def number(self, role: str, given: Any, least: float = -math.inf) -> float:
        if isinstance(given, numbers.Real) and math.isfinite(given) and float(given) >= least:
            return float(given)
        bound = f" of at least {least}" if math.isfinite(least) else ""
        self.refuse(f"{role} must be a finite number{bound}, but is {given!r}")
        return 1.0

    def flag(self, role: str, given: object) -> bool:
        if not (isinstance(given, int | np.bool_ | np.integer) and given in (0, 1)):
            self.refuse(f"{role} must be True or False, but is {given!r}", spoils_shapes=True)
            return False
        return bool(given)

    def choice(self, role: str, given: object, choices: Collection[str]) -> str:
        if isinstance(given, str) and given in choices:
            return given
        self.refuse(f"{role} cannot be {given!r}", f"choose one of {quoted(choices)}")
        return next(iter(choices))

    def axis(self, given: object, rank: int, role: str = "axis") -> int:
        axis = self.integer(role, given)
        if -rank <= axis < rank:
            return axis % rank
        if is_whole(given):
            remedy = f"give one from {-rank} to {rank - 1}" if rank else "give a tensor that has axes"
            self.refuse(f"{role} {axis} does not exist in a tensor of rank {rank}", remedy, spoils_shapes=True)
        return 0

    def axes(self, given: object, rank: int, role: str = "axis") -> list[int]:
        """None means all."""
        if given is None:
            return list(range(rank))
        count = len(self.problems)
        axes = [self.axis(entry, rank, role) for entry in self._listed(role, given, None)]
        if len(set(axes)) < len(axes) and count == len(self.problems):
            self.refuse(f"the {role} {given!r} names one axis twice", spoils_shapes=True)
        return axes

    def shape(self, role: str, given: object, least: int = 0, count: int | None = None) -> Shape:
        def extent(entry: object) -> Dim:
            if not isinstance(entry, str):
                return self.integer(f"each extent of {role}", entry, least)
            if entry not in self._extents:
                remedy = f"use an entry of a tensor's shape: {quoted(self._extents)}"
                self.refuse(f"{role} names {entry!r}, which is no extent of this graph", remedy, spoils_shapes=True)
            return self._extents.get(entry, 1)

        return tuple(map(extent, self._listed(role, given, count)))

    def dtype(self, given: Any) -> DType:
        try:
            dtype: DType = np.dtype(given).newbyteorder("=")
            if given is not None and kind_of(dtype) in "biuf" and dtype.itemsize <= 8:
                return dtype
        except (TypeError, ValueError):
            pass
        self.refuse(f"a tensor cannot have the type {given!r}", "use a boolean, integer or float type of NumPy")
        return FLOAT32

    def quantization(self, given: object, dtype: DType, shape: Shape) -> Quantization | None:
        """In one form for each meaning, so that equal ones compare equal. The zero point need not fit `dtype`."""
        if given is None:
            return None
        if not isinstance(given, Quantization):
            self.refuse(f"quantization cannot be {given!r}", "give a dunnock.Quantization(scale=..., zero_point=...)")
            return None
        count = len(self.problems)
        if dtype.name not in _STORAGE_TYPES:
            self.refuse(f"a tensor of {dtype} cannot be quantised", f"store it as one of {quoted(_STORAGE_TYPES)}")
        scales, zero_points = (self._listed("", entries, None) for entries in (given.scale, given.zero_point))
        limits, integers = np.finfo(FLOAT32), np.iinfo(INT32)
        if not all(isinstance(n, numbers.Real) and float(limits.tiny) <= float(n) <= float(limits.max) for n in scales):
            self.refuse(f"scales must be above 0 and within float32's range, but are {given.scale!r}")
        if not all(is_whole(n) and integers.min <= n <= integers.max for n in zero_points):
            self.refuse(f"zero points must be whole numbers of 32 bits, but are {given.zero_point!r}")
        axis = self._channel_axis(given, {len(scales), len(zero_points)} - {1}, shape)
        if len(self.problems) > count:
            return None
        if axis is None:
            return Quantization(scale=float(scales[0]), zero_point=int(zero_points[0]))
        scale, zero_point = np.broadcast_arrays(np.array(scales, float), np.array(zero_points))
        return Quantization(scale=tuple(scale.tolist()), zero_point=tuple(zero_point.tolist()), axis=axis)

    def _channel_axis(self, given: Quantization, counts: set[int], shape: Shape) -> int | None:
        if not counts:
            return None
        if given.axis is None or not is_whole(given.axis) or not -len(shape) <= given.axis < len(shape):
            self.refuse(f"several scales or zero points need an axis of {list(shape)}, but the axis is {given.axis!r}")
            return None
        if 0 in counts or any(dims.equal(count, shape[given.axis]) != 1 for count in counts):
            listed = " and ".join(map(str, sorted(counts)))
            self.refuse(f"{listed} scales or zero points do not fit axis {given.axis} of {list(shape)}")
        return int(given.axis) % len(shape)
