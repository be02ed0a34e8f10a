"""Reductions, softmax and normalisation. Several work-items share each result, and meet in local memory."""

from __future__ import annotations

from collections.abc import Callable

from dunnock.backends.lowering.program_builder import Epilogue
from dunnock.backends.lowering.views import View
from dunnock.backends.opencl.expressions import Term, c_type, call, literal
from dunnock.backends.opencl.source import BARRIER, Source
from dunnock.backends.opencl.steps import Steps
from dunnock.ir import dims
from dunnock.ir.dims import Dim, Shape
from dunnock.ir.types import FLOAT32, DType
from dunnock.ops.composites.cumulative import Accumulate
from dunnock.ops.composites.fused import Formula, result_type
from dunnock.ops.composites.normalization import Softmax, Standardize
from dunnock.ops.primitives.reduction import Combiner, Reduce, identity_of

_LEAST_SHARE = 8
"""Elements that make another work-item worth its while."""
_COST_OF_A_TERM = 8
"""In multiply-adds of a GEMM."""
_NEIGHBOURS = 16
"""Work-items that must read side by side to use a whole line of memory."""


def _running_total(k: Source, function: Combiner, dtype: DType) -> tuple[Term, Callable[[Term], None]]:
    """A variable, and what takes one more element into it. A float sum is Kahan's, since a device may lack float64."""
    total = k.hold(literal(identity_of(function, dtype), dtype))
    lost = k.hold(literal(0, dtype)) if (function, dtype) == ("add", FLOAT32) else None

    def include(element: Term) -> None:
        value = k.hold(element)
        if lost is None:
            k.do(f"{total} = {call(function, total, value)};")
        else:
            k.do(f"{value} -= {lost};", f"const float sum = {total} + {value};")
            k.do(f"{lost} = isfinite(sum) ? sum - {total} - {value} : 0;", f"{total} = sum;")

    return total, include


class _Team:
    """The `size` work-items that share the result `number`. Those past the last result repeat it, and write nothing."""

    def __init__(self, k: Source, count: Dim, length: Dim, is_adjacent: bool) -> None:
        wanted = max(length // _LEAST_SHARE, 1) if isinstance(length, int) else k.group
        most = k.group if is_adjacent or count == 1 else max(k.group // _NEIGHBOURS, 1)
        self._k, self.length, self.size = k, length, min(1 << wanted.bit_length() - 1, most)
        teams, self._item = k.group // self.size, k.index("get_local_id(0)")
        if is_adjacent:
            self._spacing, (team, self.member) = 1, k.unflatten(self._item, (teams, self.size))
        else:
            self._spacing, (self.member, team) = teams, k.unflatten(self._item, (self.size, teams))
        k.groups, own = dims.ceil_div(count, teams), k.index(f"{k.group_number()} * {teams} + {team}")
        self.number, self.is_real = k.index(f"min({own}, {k.n(count)} - 1)"), f"{own} < {k.n(count)}"

    def reduce(self, function: Combiner, dtype: DType, element: Callable[[str], Term]) -> Term:
        """Every member gets the result."""
        k = self._k
        total, include = _running_total(k, function, dtype)
        with k.loop(self.length, self.member, self.size) as place:
            include(element(place))
        if self.size > 1:
            parts, first = k.local(c_type(dtype), k.group), f"{self._item} - {self.member} * {self._spacing}"
            own, distance = Term(f"{parts}[{self._item}]", dtype), self.size
            k.do(f"{own} = {total};", BARRIER)
            while distance := distance // 2:
                other = Term(f"{parts}[{self._item} + {distance * self._spacing}]", dtype)
                k.do(f"if ({self.member} < {distance}) {own} = {call(function, own, other)};", BARRIER)
            k.do(f"{total} = {parts}[{first}];")
        return total


def add_reduction(
    steps: Steps,
    function: Combiner,
    dtype: DType,
    length: Dim,
    element: Callable[[Source, str, str], Term],
    epilogue: Epilogue,
    *,
    is_adjacent: bool,
) -> None:
    """`element(k, result, place)` gives one of the `length` that make up a result."""

    def write(k: Source, _: object) -> None:
        team = _Team(k, epilogue.result.type.size, length, is_adjacent)
        total = team.reduce(function, dtype, lambda place: element(k, team.number, place))
        with k.block(f"if ({team.is_real} && {team.member} == 0)"):
            k.write(epilogue, [total], team.number)

    steps.add("reduction", write, depth=length * _COST_OF_A_TERM)


def _with_axes_last(view: View, axes: tuple[int, ...]) -> View:
    return view.transpose([*(axis for axis in range(len(view.shape)) if axis not in axes), *axes])


def add_reduce(
    steps: Steps, op: Reduce, formula: Formula, inputs: list[View], shape: Shape, epilogue: Epilogue
) -> None:
    views, split = [_with_axes_last(view.broadcast(shape), op.axes) for view in inputs], len(shape) - len(op.axes)
    add_reduction(
        steps,
        op.function,
        result_type(formula, [view.dtype for view in views]),
        dims.product(shape[axis] for axis in op.axes),
        lambda k, result, place: k.formula(formula, [k.at(view, result, place, split) for view in views]),
        epilogue,
        is_adjacent=any(view.axes(split).strides[-1:] == (1,) for view in views),
    )


def _along(epilogue: Epilogue, axes: tuple[int, ...]) -> Epilogue:
    result, *operands = (_with_axes_last(view, axes) for view in epilogue.views)
    return Epilogue(result, epilogue.formula, tuple(operands))


def add_rows(steps: Steps, op: Softmax | Standardize, x: View, epilogue: Epilogue) -> None:
    """Softmax and standardising are both three passes over a row: find a centre, find a divisor, and write."""
    axes = (op.axis,) if isinstance(op, Softmax) else op.axes
    split = len(x.shape) - len(axes)
    x = _with_axes_last(x, axes)
    epilogue = _along(epilogue, axes)

    def write(k: Source, _: object) -> None:
        team = _Team(
            k, dims.product(x.shape[:split]), dims.product(x.shape[split:]), x.axes(split).strides[-1:] == (1,)
        )

        def read(place: str) -> Term:
            return k.at(x, team.number, place, split)

        is_softmax = isinstance(op, Softmax)
        count = f"(float){k.n(team.length)}"
        centre = team.reduce("maximum" if is_softmax else "add", FLOAT32, read)

        def raised(place: str) -> Term:
            return k.hold(
                Term(f"exp({read(place)} - {centre})" if is_softmax else f"{read(place)} - {centre}", FLOAT32)
            )

        if isinstance(op, Softmax):
            divisor = team.reduce("add", FLOAT32, raised)
        else:
            k.do(f"{centre} /= {count};")
            squares = team.reduce("add", FLOAT32, lambda place: call("multiply", *[raised(place)] * 2))
            divisor = k.hold(Term(f"sqrt({squares} / {count} + {literal(op.epsilon, FLOAT32)})", FLOAT32))
        with k.block(f"if ({team.is_real})"), k.loop(team.length, team.member, team.size) as place:
            k.write(epilogue, [Term(f"{raised(place)} / {divisor}", FLOAT32)], team.number, place, split)

    steps.add("softmax" if isinstance(op, Softmax) else "standardize", write)


def add_accumulate(steps: Steps, op: Accumulate, x: View, epilogue: Epilogue) -> None:
    x, epilogue, split = _with_axes_last(x, (op.axis,)), _along(epilogue, (op.axis,)), len(x.shape) - 1

    def write(k: Source, _: object) -> None:
        row, (total, include) = k.each(dims.product(x.shape[:-1])), _running_total(k, op.function, x.dtype)
        with k.loop(x.shape[-1]) as place:
            include(k.at(x, row, place, split))
            k.write(epilogue, [total], row, place, split)

    steps.add("accumulate", write)
