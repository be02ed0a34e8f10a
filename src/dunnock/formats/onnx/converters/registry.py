"""The table from ONNX operator names to converters."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeAlias

from dunnock.formats.onnx.node import Node
from dunnock.ir.values import Value
from dunnock.passes.staging import Item

Converter: TypeAlias = Callable[[Node], Value | Sequence[Item]]

STANDARD_DOMAINS = ("", "ai.onnx")
MICROSOFT = "com.microsoft"

CONVERTERS: dict[str, Converter] = {}
"""Those of the standard operators."""
DOMAINS: dict[str, dict[str, Converter]] = dict.fromkeys(STANDARD_DOMAINS, CONVERTERS)


def converts(*operators: str, domain: str = "") -> Callable[[Converter], Converter]:
    def register(converter: Converter) -> Converter:
        DOMAINS.setdefault(domain, {}).update(dict.fromkeys(operators, converter))
        return converter

    return register


def convert(node: Node) -> Sequence[Item]:
    """The node's outputs, as far as they are supported."""
    results = DOMAINS[node.proto.domain][node.operator](node)
    node.check_all_read()
    return [results] if isinstance(results, Value) else results
