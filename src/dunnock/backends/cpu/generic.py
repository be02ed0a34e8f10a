"""Parts a kernel from the model's dimensions, so that one piece of code serves all sizes and all models."""

from __future__ import annotations

from dataclasses import dataclass

from dunnock.backends.cpu.codegen.builder import Argument, Builder
from dunnock.backends.cpu.kernels.base import Kernel
from dunnock.backends.cpu.target import VectorUnit
from dunnock.ir import dims
from dunnock.ir.dims import Atom, Dim, Expr


@dataclass(frozen=True)
class GenericKernel:
    """`kernel` reads the values of `extents` from its arguments, after the two words of each operand."""

    kernel: Kernel
    extents: tuple[Expr, ...]

    def source(self, name: str, unit: VectorUnit) -> str:
        builder = Builder(unit)
        self.kernel.emit(builder)
        return builder.module(name)


def generalize(kernel: Kernel, operand_count: int) -> GenericKernel:
    """Only the atoms become arguments. The code still knows, say, that 49 * batch rows make whole tiles of 7."""
    arguments: dict[Atom, Expr] = {}

    def argument(atom: Atom) -> Expr:
        if atom not in arguments:
            arguments[atom] = Argument(2 * operand_count + len(arguments), is_signed=atom.bounds[0] < 0).as_dim()
        return arguments[atom]

    def substitute(extent: Expr) -> Dim:
        for atom in sorted({atom for atoms in extent.terms for atom in atoms}, key=str):
            argument(atom)
        return sum(factor * dims.product(map(argument, atoms)) for atoms, factor in extent.terms.items())

    generic = dims.map_dims(kernel, substitute)
    return GenericKernel(generic, tuple(Expr({(atom,): 1}) for atom in arguments))
