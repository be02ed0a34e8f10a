"""The table from ONNX operator names to converters."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeAlias

from dunnock.formats.onnx.node import Node
from dunnock.ir.graph import Value

Converter: TypeAlias = Callable[[Node], Value | Sequence[Value]]

CONVERTERS: dict[str, Converter] = {}


def converts(*operators: str) -> Callable[[Converter], Converter]:
    def register(converter: Converter) -> Converter:
        CONVERTERS.update(dict.fromkeys(operators, converter))
        return converter

    return register


def convert(node: Node) -> Sequence[Value]:
    """The node's outputs, as far as they are supported."""
    results = CONVERTERS[node.operator](node)
    node.check_all_read()
    return [results] if isinstance(results, Value) else results
