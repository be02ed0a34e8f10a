"""Takes a layer's bias out of its epilogue, for a kernel that can start its sums from it."""

from __future__ import annotations

from dataclasses import replace

from dunnock.backends.cpu.lowering.steps import Steps
from dunnock.backends.lowering.program_builder import Epilogue
from dunnock.ir.types import Array
from dunnock.ir.values import Elementwise
from dunnock.ops.composites.fused import Call, Read


def split_bias(steps: Steps, epilogue: Epilogue) -> tuple[Array, Epilogue] | None:
    """The constant for each column that is added to the sums before all else, and what remains to be done."""
    formula = epilogue.formula
    if Read(0) not in formula:
        return None
    sums = formula.index(Read(0))
    match [(place, term) for place, term in enumerate(formula) if isinstance(term, Call) and sums in term.arguments]:
        case [(place, Call(Elementwise("add"), (first, second)))]:
            addend = formula[second if first == sums else first]
        case _:
            return None
    if not isinstance(addend, Read) or not addend.index:
        return None
    if (bias := steps.row_of(epilogue.operands[addend.index - 1])) is None:
        return None
    # Its operand stays, and LLVM drops the load unless another term reads it.
    return bias, replace(epilogue, formula=(*formula[:place], Read(0), *formula[place + 1 :]))
