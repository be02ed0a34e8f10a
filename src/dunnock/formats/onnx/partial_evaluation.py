"""What an import knows of its values before a run, and the questions that it must leave to one."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping
from typing import NoReturn

from dunnock.ir.graph import ancestry
from dunnock.ir.types import Array, fingerprint
from dunnock.ir.values import Constant, Pointwise, Value
from dunnock.ops.constant_folding import MOST_SYMBOLIC_ELEMENTS, ConstantFolder
from dunnock.ops.primitives.movement import Movement
from dunnock.passes.staging import Question


class Unavailable(Exception):
    """A node cannot be converted yet, or at all. The question or the problem behind that is already recorded."""


def _identity(node: Value) -> object:
    if isinstance(node.op, Constant) and node.op.name is None:
        return type(node.op), node.type, hashlib.sha256(fingerprint(node.op.data)).digest()
    return node.op, node.inputs


def _is_small_integer(value: Value) -> bool:
    size = value.type.size
    return value.dtype.kind in "iub" and isinstance(size, int) and size <= MOST_SYMBOLIC_ELEMENTS


class PartialEvaluator:
    """A resumed import converts the node that asked again, and so makes new values. `canonical` finds the old ones."""

    def __init__(self) -> None:
        self.questions: dict[Value, Question] = {}
        self.waiting: set[Value] = set()
        self._answers: dict[Value, Value] = {}
        self._canonical: dict[Value, Value] = {}
        self._distinct: dict[object, Value] = {}
        self._known = ConstantFolder()

    @property
    def has_answers(self) -> bool:
        return bool(self._answers)

    def answered(self, answers: Mapping[Value, Value]) -> PartialEvaluator:
        later = PartialEvaluator()
        later._answers = {**self._answers, **answers}
        later._canonical, later._distinct = self._canonical, self._distinct  # These hold whatever the answers are.
        later._known = self._known.told(answers)
        return later

    def canonical(self, root: Value) -> Value:
        for old in ancestry([root], stop=self._canonical):
            node = old.with_inputs(tuple(self._canonical[source] for source in old.inputs))
            first = self._distinct.setdefault(_identity(node), node)
            self._canonical[old] = self._canonical[first] = first
        return self._canonical[root]

    def __call__(self, value: Value) -> Array | None:
        """Numbers, or an array of objects where some follow the sizes."""
        return self._known(self.canonical(value) if self._answers else value)

    def ask(self, value: Value, *, is_size: bool) -> NoReturn:
        value = self.canonical(value)
        is_size = is_size and value.dtype.kind in "iu"
        for wanted in (self._unknown_parts(value) if is_size else []) or [value]:
            assert wanted not in self._answers
            # Where two nodes ask about one value, the exact answer serves both.
            is_loose = (
                is_size and wanted.dtype.kind != "b" and self.questions.get(wanted, Question(wanted, True)).is_size
            )
            self.questions[wanted] = Question(wanted, is_loose)
        raise Unavailable

    def _unknown_parts(self, value: Value) -> list[Value]:
        """Asking for only the unknown parts of a shape keeps the names of its other dimensions."""
        parts: dict[Value, None] = {}
        seen, pending = set(), [value]
        while pending:
            node = pending.pop()
            if node in seen or self._known(node) is not None:
                continue
            seen.add(node)
            if isinstance(node.op, Movement | Pointwise) and all(map(_is_small_integer, (node, *node.inputs))):
                pending.extend(node.inputs)
            else:
                parts[node] = None
        return list(parts)
