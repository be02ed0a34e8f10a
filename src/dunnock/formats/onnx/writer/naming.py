"""Names for the nodes and the tensors of a file."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence

from dunnock.formats.onnx.writer.standard import Standard
from dunnock.ir.values import Value

_HEAVY = ("AveragePool", "Conv", "ConvInteger", "Gemm", "MatMul", "MatMulInteger", "MaxPool", "Scan")
_INCIDENTAL = ("Cast", "DequantizeLinear", "QuantizeLinear", "Reshape", "Shape", "Transpose")
_LONGEST_STEM = 48


class Names:
    """Gives each name once."""

    def __init__(self, taken: Iterable[str] = ()) -> None:
        self._taken = set(taken)
        self._tries: Counter[str] = Counter()

    def __call__(self, wanted: str) -> str:
        name = wanted
        while name in self._taken:
            self._tries[wanted] += 1
            name = f"{wanted}_{self._tries[wanted]}"
        self._taken.add(name)
        return name


def stem_of(name: str, operator: str) -> str:
    """What to make other names from. TensorFlow's run to hundreds of characters, and would outweigh a small model."""
    return name if len(name) <= _LONGEST_STEM else operator


def _operator(node: Value) -> str:
    assert isinstance(node.op, Standard)
    return node.op.operator


def _importance(node: Value) -> tuple[bool, ...]:
    operator = _operator(node)
    return node.origin is not None and operator == node.origin.operator, operator in _HEAVY, operator not in _INCIDENTAL


def node_names(nodes: Sequence[Value]) -> dict[Value, str]:
    """Of the nodes that came from one of the user's, the one that does its work gets its name."""
    families: dict[str, list[Value]] = defaultdict(list)
    for node in nodes:
        if node.origin is not None and node.origin.name:
            families[node.origin.name].append(node)
    names = {max(reversed(family), key=_importance): name for name, family in families.items()}
    fresh = Names(families)
    for node in nodes:
        if node not in names:
            operator = _operator(node)
            names[node] = fresh(
                operator if node.origin is None else stem_of(f"{node.origin.name}/{operator}", operator)
            )
    return names
