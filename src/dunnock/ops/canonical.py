"""Finding the one value that stands for all those that are computed alike."""

from __future__ import annotations

import hashlib

from dunnock.ir.graph import ancestry
from dunnock.ir.types import fingerprint
from dunnock.ir.values import Constant, Value


def _identity(node: Value) -> object:
    if isinstance(node.op, Constant) and node.op.name is None:
        return type(node.op), node.type, hashlib.sha256(fingerprint(node.op.data)).digest()
    return node.op, node.inputs


class Canonical:
    """Hash-consing. Calling it gives the first value that it met of those that equal the argument."""

    def __init__(self) -> None:
        self._first: dict[Value, Value] = {}
        self._distinct: dict[object, Value] = {}

    def __call__(self, root: Value) -> Value:
        for old in ancestry([root], stop=self._first):
            node = old.with_inputs(tuple(self._first[source] for source in old.inputs))
            first = self._distinct.setdefault(_identity(node), node)
            self._first[old] = self._first[first] = first
        return self._first[root]
