"""The table from TFLite operator names to converters."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeAlias

from dunnock.formats.tflite.file import Operator
from dunnock.formats.tflite.node import Held, Node
from dunnock.formats.tflite.variables import Handle
from dunnock.ir.values import Value

Converter: TypeAlias = Callable[[Node], Held | Sequence[Held]]

BUILTINS: dict[str, Converter] = {}
CUSTOMS: dict[str, Converter] = {}


def converts(*operators: str, table: dict[str, Converter] = BUILTINS) -> Callable[[Converter], Converter]:
    def register(converter: Converter) -> Converter:
        table.update(dict.fromkeys(operators, converter))
        return converter

    return register


def converter_of(operator: Operator) -> Callable[[Node], list[Held]] | None:
    """A function that gives the operator's results as the file stores them, if it is supported."""
    converter = (CUSTOMS if operator.is_custom else BUILTINS).get(operator.name)
    if converter is None:
        return None

    def convert(node: Node) -> list[Held]:
        results = converter(node)
        return node.finish([results] if isinstance(results, Value | Handle) else results)

    return convert
