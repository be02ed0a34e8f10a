"""Errors that both LiteRT's programs and Dunnock's can catch."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from dunnock.ir.errors import DunnockError, Problem


class ArgumentError(DunnockError, ValueError):
    """Raised where LiteRT raises a ValueError."""


class StateError(DunnockError, RuntimeError):
    """Raised where LiteRT raises a RuntimeError."""


def bad_argument(cause: str, remedy: str) -> ArgumentError:
    return ArgumentError(Problem(cause=cause, remedy=remedy))


def bad_state(cause: str, remedy: str) -> StateError:
    return StateError(Problem(cause=cause, remedy=remedy))


@contextmanager
def raised_as(kind: type[DunnockError]) -> Iterator[None]:
    try:
        yield
    except DunnockError as failure:
        raise kind(*failure.problems) from None
