"""Every error that a user can cause."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Origin:
    """A node of the user's file."""

    name: str
    operator: str
    module: str = field(default="", compare=False)
    """The path of the layer that the node was exported from, such as `encoder.fc`, where the file tells."""

    def __str__(self) -> str:
        return f"{self.operator} {self.name!r}"


@dataclass(frozen=True, kw_only=True)
class Problem:
    """One thing that is wrong. `node` is the user's name for the node at fault, if one is."""

    cause: str
    remedy: str
    node: str | None = None
    operator: str | None = None

    def at(self, origin: Origin | None) -> Problem:
        if origin is None:
            return self
        return Problem(cause=self.cause, remedy=self.remedy, node=origin.name, operator=origin.operator)

    def __str__(self) -> str:
        place = "" if self.node is None else f"{self.operator} {self.node!r}: "
        return f"{place}{self.cause}.\n  To fix: {self.remedy}."


class DunnockError(Exception):
    """A fault in a model, an input or an option. `problems` holds all that were found."""

    def __init__(self, *problems: Problem) -> None:
        super().__init__(*problems)
        self.problems = problems

    def __str__(self) -> str:
        heading = [f"{len(self.problems)} problems:"] if len(self.problems) > 1 else []
        return "\n".join([*heading, *map(str, self.problems)])


def error(cause: str, remedy: str, origin: Origin | None = None) -> DunnockError:
    return DunnockError(Problem(cause=cause, remedy=remedy).at(origin))


def located(failure: DunnockError, origin: Origin | None) -> DunnockError:
    return DunnockError(*(problem.at(origin) for problem in failure.problems))


def raise_any(problems: Iterable[Problem]) -> None:
    if distinct := tuple(dict.fromkeys(problems)):
        raise DunnockError(*distinct)


def quoted(names: Iterable[object]) -> str:
    return ", ".join(map(repr, names)) or "none"


def out_of_memory(failure: MemoryError) -> DunnockError:
    return error(
        f"memory ran out{f': {failure}' if str(failure) else ''}", "use a smaller model or inputs, or free memory"
    )


@contextmanager
def within_memory() -> Iterator[None]:
    try:
        yield
    except MemoryError as failure:
        raise out_of_memory(failure) from None
