"""Gives every failure the C API's code."""

from __future__ import annotations

import contextlib
import functools
import numbers
import os
from collections.abc import Callable, Iterator
from enum import IntEnum
from pathlib import Path
from typing import Any, ParamSpec, TypeVar

from dunnock.compat.ml_train.enums import Error
from dunnock.ir.errors import DunnockError, Problem, error, quoted

P = ParamSpec("P")
R = TypeVar("R")
E = TypeVar("E", bound=IntEnum)


class Failure(DunnockError):
    code = Error.INVALID_PARAMETER


def failure(code: Error, *problems: Problem) -> Failure:
    made = Failure(*problems)
    made.code = code
    return made


@contextlib.contextmanager
def coded(code: Error) -> Iterator[None]:
    """For those failures whose cause has no code of its own."""
    try:
        yield
    except Failure:
        raise
    except DunnockError as caught:
        by_cause = {PermissionError: Error.PERMISSION_DENIED, FileNotFoundError: Error.INVALID_PARAMETER}
        own = [own for kind, own in by_cause.items() if isinstance(caught.__context__, kind)]
        raise failure(own[0] if own else code, *caught.problems) from None
    except MemoryError:
        problem = Problem(cause="memory ran out", remedy="use a smaller batch_size, or free memory")
        raise failure(Error.OUT_OF_MEMORY, problem) from None


def c_function(function: Callable[P, R]) -> Callable[P, R]:
    @functools.wraps(function)
    def call(*arguments: P.args, **options: P.kwargs) -> R:
        with coded(Error.INVALID_PARAMETER):
            return function(*arguments, **options)

    return call


def member(enumeration: type[E], value: Any) -> E:
    if not isinstance(value, numbers.Integral) or int(value) not in list(enumeration):
        raise error(f"{value!r} is no {enumeration.__name__}", f"give one of {quoted(m.name for m in enumeration)}")
    return enumeration(int(value))


def as_path(value: Any) -> Path:
    if not isinstance(value, str | os.PathLike) or "\0" in os.fsdecode(value):
        raise error(f"{value!r} is no path", "give a str or a Path")
    return Path(os.fsdecode(value))
