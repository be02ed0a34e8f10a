"""Gives every failure NNRt's code."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import ParamSpec, TypeVar

from dunnock.compat.codes import Failure, failure
from dunnock.compat.nnrt.enums import ReturnCode
from dunnock.ir.errors import DunnockError, Problem, error

P = ParamSpec("P")
R = TypeVar("R")


def refusal(code: ReturnCode, cause: str, remedy: str) -> Failure:
    return failure(code, Problem(cause=cause, remedy=remedy))


def forbidden(cause: str, remedy: str) -> Failure:
    return refusal(ReturnCode.OPERATION_FORBIDDEN, cause, remedy)


@contextlib.contextmanager
def coded(code: ReturnCode) -> Iterator[None]:
    """For those failures that have no code yet."""
    try:
        yield
    except Failure:
        raise
    except DunnockError as caught:
        raise failure(ReturnCode.TIMEOUT if isinstance(caught, TimeoutError) else code, *caught.problems) from None


class Handle:
    _is_alive = True

    def destroy(self) -> None:
        vars(self).clear()
        self._is_alive = False


def c_function(function: Callable[P, R]) -> Callable[P, R]:
    @functools.wraps(function)
    def call(*arguments: P.args, **options: P.kwargs) -> R:
        with coded(ReturnCode.INVALID_PARAMETER):
            for handle in (each for each in (*arguments, *options.values()) if isinstance(each, Handle)):
                if not handle._is_alive:
                    raise error(f"the {type(handle).__name__.lower()} has been destroyed", "make another")
            return function(*arguments, **options)

    return call
