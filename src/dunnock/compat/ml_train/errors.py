"""Gives every failure the C API's code."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import ParamSpec, TypeVar

from dunnock.compat.codes import Failure, failure
from dunnock.compat.ml_train.enums import Error
from dunnock.ir.errors import DunnockError, Problem

P = ParamSpec("P")
R = TypeVar("R")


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
