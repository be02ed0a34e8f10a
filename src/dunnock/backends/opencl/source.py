"""Writes one kernel. Fixed extents are compiled in, and the others are arguments.

Python's `for` unrolls, and `with k.loop(n) as i` emits a loop. Work-items are numbered along one axis.
"""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Iterator, Sequence

from dunnock.backends.lowering.axes import Axes
from dunnock.backends.lowering.program_builder import Epilogue, Slots
from dunnock.backends.lowering.views import View, Weight
from dunnock.backends.opencl import expressions, vectors
from dunnock.backends.opencl.expressions import Term, c_type
from dunnock.ir import dims
from dunnock.ir.dims import Dim, Expr
from dunnock.ir.values import Cast, Elementwise, Op
from dunnock.ops.composites.fused import Formula, compute_formula
from dunnock.ops.composites.quantization import Saturate
from dunnock.ops.primitives.lookup import Lookup

NAME = "KERNEL_NAME"
BARRIER = "barrier(CLK_LOCAL_MEM_FENCE);"


class Source:
    """It runs as `groups` work-groups of `group` items. `table_of` gives the constant that a `Lookup` reads."""

    def __init__(self, group: int, table_of: Callable[[Lookup], View]) -> None:
        self.group, self.slots, self._table_of = group, Slots(), table_of
        self.groups: Dim = 1
        self.extents: list[Expr] = []
        self.turns: Dim = 0
        """Of a loop that may be spread over several launches."""
        self.largest = 0
        """Of the fixed numbers in its index arithmetic."""
        self._declarations: list[str] = []
        self._lines: list[str] = []
        self._names = itertools.count()

    def text(self) -> str:
        """Its arguments: the fault's buffer and offset, its number, its turns, each view's place, and extents."""
        parameters = ["global uchar *faults", "ulong fault", "int launch", "int first_turn", "int last_turn"]
        for slot, view in enumerate(self.slots.views):
            # Others may share memory, since a result can take its operand's place.
            buffer = "const uchar *restrict" if isinstance(view.storage, Weight) else "uchar *"
            parameters += [f"global {buffer} b{slot}", f"ulong o{slot}"]
        parameters += [f"int e{place}" for place in range(len(self.extents))]
        head = (
            f"kernel __attribute__((reqd_work_group_size({self.group}, 1, 1))) void {NAME}({', '.join(parameters)}) {{"
        )
        return "\n".join([head, *self._declarations, *self._lines, "}", ""])

    def do(self, *statements: str) -> None:
        self._lines.extend(statements)

    def _name(self) -> str:
        return f"v{next(self._names)}"

    def index(self, expression: str) -> str:
        self.do(f"const int {(name := self._name())} = {expression};")
        return name

    def hold(self, term: Term) -> Term:
        """A variable, which starts as `term`."""
        self.do(f"{term.type} {(name := self._name())} = {term};")
        return Term(name, term.dtype, term.lanes)

    def local(self, type: str, count: int) -> str:
        self._declarations.append(f"local {type} {(name := self._name())}[{count}];")
        return name

    @contextlib.contextmanager
    def block(self, head: str) -> Iterator[None]:
        self.do(f"{head} {{")
        yield
        self.do("}")

    @contextlib.contextmanager
    def loop(self, stop: Dim, start: int | str = 0, step: int = 1) -> Iterator[str]:
        name, end = self._name(), self.n(stop)
        with self.block(f"for (int {name} = {start}; {name} < {end}; {name} += {step})"):
            yield name

    @contextlib.contextmanager
    def resumable_loop(self, count: Dim) -> Iterator[str]:
        """For a long serial loop that keeps all its state in global memory."""
        self.turns = count
        with self.block("for (int turn = first_turn; turn < last_turn; ++turn)"):
            yield "turn"

    def group_number(self) -> str:
        """Unlike `get_group_id`, it counts the groups of earlier launches too."""
        return self.index(f"get_group_id(0) + get_global_offset(0) / {self.group}")

    def n(self, extent: Dim) -> str:
        if isinstance(extent, int):
            self.largest = max(self.largest, abs(extent))
            return str(extent) if extent >= 0 else f"({extent})"
        if extent not in self.extents:
            self.extents.append(extent)
        return f"e{self.extents.index(extent)}"

    def each(self, count: Dim) -> str:
        """One work-item for each of `count`. Gives its number."""
        self.groups, number = dims.ceil_div(count, self.group), self.index("get_global_id(0)")
        self.do(f"if ({number} >= {self.n(count)}) return;")
        return number

    def each_vector(self, rows: Dim, columns: Dim, lanes: int) -> tuple[str, str]:
        """One work-item for each `lanes` columns of a row. Gives the row, and the first of them."""
        row, vector = self.unflatten(self.each(rows * (columns // lanes)), (rows, columns // lanes))
        return row, self.index(f"{vector} * {lanes}")

    def unflatten(self, flat: str, extents: Sequence[Dim]) -> list[str]:
        coordinates = []
        for extent in reversed(extents[1:]):
            divisor = self.n(extent if extent != 0 else 1)
            coordinates.append(self.index(f"(uint){flat} % {divisor}"))
            flat = self.index(f"(uint){flat} / {divisor}")
        return [flat, *reversed(coordinates)][: len(extents)]

    def dot(self, coordinates: Sequence[str], strides: Sequence[Dim]) -> str:
        return " + ".join(f"{at} * {self.n(by)}" for at, by in zip(coordinates, strides) if by != 0) or "0"

    def offset(self, axes: Axes, flat: str) -> str:
        return self.dot(self.unflatten(flat, axes.extents), axes.strides)

    def element(self, view: View, offset: str) -> Term:
        """It can be assigned to."""
        if view not in self.slots.views:
            slot, type = self.slots.slot(view), c_type(view.dtype)
            pointer = f"global {'const ' * isinstance(view.storage, Weight)}{type} *"
            self._declarations.append(f"{pointer}p{slot} = ({pointer})(b{slot} + o{slot});")
        return Term(f"p{self.slots.views.index(view)}[{offset}]", view.dtype)

    def load(self, view: View, offset: str, lanes: int, stride: Dim) -> Term:
        """`lanes` elements that are `stride` apart."""
        if lanes > 1 and stride == 1:
            return Term(f"vload{lanes}(0, &{self.element(view, offset)})", view.dtype, lanes)
        if lanes == 1 or stride == 0:
            return vectors.spread(self.element(view, offset), lanes)
        return vectors.joined([self.element(view, f"{offset} + {n} * {self.n(stride)}") for n in range(lanes)])

    def _place(self, view: View, row: str, column: str, split: int | None) -> str:
        split = len(view.shape) if split is None else split
        return f"{self.offset(view.axes(0, split), row)} + {self.offset(view.axes(split), column)}"

    def at(self, view: View, row: str, column: str = "0", split: int | None = None, lanes: int = 1) -> Term:
        """The axes from `split` on are the columns. Without it, `row` counts all elements. Lanes run along the last."""
        return self.load(view, self._place(view, row, column, split), lanes, view.strides[-1] if lanes > 1 else 1)

    def writes(self, result: View, *read_in_lockstep: View) -> None:
        for view in (result, *read_in_lockstep):
            self.element(view, "")
        self.slots.in_lockstep = [self.slots.views.index(view) for view in (result, *read_in_lockstep)]

    def write(
        self,
        epilogue: Epilogue,
        computed: Sequence[Term],
        row: str,
        column: str = "0",
        split: int | None = None,
        lanes: int = 1,
    ) -> None:
        """Store through the epilogue's formula. An operand that the kernel reads elsewhere too is not overwritten."""
        result = epilogue.result
        if not self.slots.in_lockstep:
            self.writes(result, *(view for view in epilogue.operands if view not in self.slots.views))
        operands = [*computed, *(self.at(view, row, column, split, lanes) for view in epilogue.operands)]
        value, place = self.formula(epilogue.formula, operands), self._place(result, row, column, split)
        if lanes == 1:
            self.do(f"{self.element(result, place)} = {value};")
        elif result.strides[-1] == 1:
            self.do(f"vstore{lanes}({vectors.spread(value, lanes)}, 0, &{self.element(result, place)});")
        else:
            for n in range(lanes):
                target = self.element(result, f"{place} + {n} * {self.n(result.strides[-1])}")
                self.do(f"{target} = {vectors.lane(value, n)};")

    def formula(self, formula: Formula, operands: Sequence[Term]) -> Term:
        return compute_formula(
            formula, list(map(self.hold, operands)), lambda array: expressions.literal(array, array.dtype), self.render
        )

    def render(self, op: Op, *operands: Term) -> Term:
        if (lanes := max(each.lanes for each in operands)) > 1:
            if (whole := vectors.render(op, [vectors.spread(each, lanes) for each in operands])) is None:
                whole = vectors.joined([self.render(op, *(vectors.lane(x, n) for x in operands)) for n in range(lanes)])
            return self.hold(whole)
        x = operands[0]
        if isinstance(op, Cast):
            return self.hold(expressions.cast(x, op.dtype))
        if isinstance(op, Saturate):
            return self.hold(expressions.saturate(x, op))
        if isinstance(op, Lookup):
            return self.hold(self.element(self._table_of(op), f"({'uchar' if x.dtype.itemsize == 1 else 'ushort'}){x}"))
        assert isinstance(op, Elementwise)
        return self.hold(expressions.call(op.function, *operands))

    def fail(self, index: Term) -> None:
        """Report an index that is out of range, unless an earlier step has."""
        self.do("global long *report = (global long *)(faults + fault);")
        self.do(
            f"if (!report[0] || report[0] == launch + 1) {{ report[0] = launch + 1; report[1] = {index}; }}", "return;"
        )
