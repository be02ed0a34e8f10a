"""What an import knows of its values before a run, and the questions that it must leave to one."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from typing import NoReturn

from dunnock.ir.errors import Origin
from dunnock.ir.types import Array
from dunnock.ir.values import Value
from dunnock.ops.canonical import Canonical
from dunnock.ops.constant_folding import ConstantFolder
from dunnock.passes.staging import Question


class Unavailable(Exception):
    """A node cannot be converted yet, or at all. The question or the problem behind that is already recorded."""


class PartialEvaluator:
    """A resumed import converts the node that asked again, and so makes new values. `canonical` finds the old ones."""

    def __init__(self) -> None:
        self.questions: dict[Value, Question] = {}
        self.waiting: set[Value] = set()
        self._answers: dict[Value, Value] = {}
        self.canonical = Canonical()
        self._known = ConstantFolder()

    @property
    def has_answers(self) -> bool:
        return bool(self._answers)

    def forked(self) -> PartialEvaluator:
        """One that knows as much, and has asked nothing."""
        other = copy.copy(self)
        other.questions = {}
        other.waiting = set()
        return other

    def answered(self, answers: Mapping[Value, Value]) -> PartialEvaluator:
        later = self.forked()
        later._answers = {**self._answers, **answers}
        later._known = self._known.told(answers)
        return later

    def __call__(self, value: Value) -> Array | None:
        """Numbers, or an array of objects where some follow the sizes."""
        return self._known(self.canonical(value) if self._answers else value)

    def ask(self, value: Value, origin: Origin) -> NoReturn:
        value = self.canonical(value)
        assert value not in self._answers
        self.questions.setdefault(value, Question(value, origin))
        raise Unavailable
