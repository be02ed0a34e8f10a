"""One stage of a staged model as plain data. A run's arrays are held by number, in slots."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from dunnock.ir.dims import Dim, Sizes
from dunnock.ir.limits import check_numbers
from dunnock.ir.types import Array, DType
from dunnock.runtime.binding import Signature, for_caller
from dunnock.runtime.program import CompiledProgram


class Measure(NamedTuple):
    """A question that the sizes answer."""

    values: tuple[Dim, ...]
    shape: tuple[int, ...]
    dtype: DType

    def answer(self, symbols: dict[str, int]) -> Array:
        check_numbers(numbers := Sizes(symbols).shape(self.values))
        return np.array(numbers).astype(self.dtype).reshape(self.shape)


class Piece(NamedTuple):
    """It computes the answers that choose the next piece. The last has no questions, and gives the outputs."""

    inputs: list[int]
    outputs: list[int]
    turns: dict[int, Array]
    sizes: dict[int, str]
    """The dimension that each of these slots defines."""
    questions: list[int | Measure]
    forms: dict[str, Any]
    """Of each output: True for a tensor, None for an empty optional, or a list of forms."""
    signature: Signature | None = None
    """Of the first piece."""

    def run(self, program: CompiledProgram | None, arrays: dict[int, Array], symbols: dict[str, int]) -> list[Array]:
        """Compute this stage's values, and add them to `arrays`, and the sizes among them to `symbols`."""
        if program is None:
            return []
        arrays.update(self.turns)
        inputs = [arrays[slot] for slot in self.inputs]
        results = program.run(inputs, tuple(symbols.items()), lambda: Sizes(dict(symbols)))
        arrays.update(zip(self.outputs, results))
        symbols.update((name, arrays[slot].item()) for slot, name in self.sizes.items())
        return results

    def answers(self, arrays: dict[int, Array], symbols: dict[str, int]) -> list[Array]:
        return [arrays[each] if isinstance(each, int) else each.answer(symbols) for each in self.questions]

    def assembled(self, results: list[Array]) -> dict[str, Any]:
        remaining = iter(results)
        return {name: _filled(form, remaining) for name, form in self.forms.items()}


def _filled(form: Any, results: Iterator[Array]) -> Any:
    if isinstance(form, list):
        return [_filled(part, results) for part in form]
    return None if form is None else for_caller(next(results))
