"""Failures that carry the return code of another runtime's C interface."""

from __future__ import annotations

import numbers
import os
from enum import IntEnum
from pathlib import Path
from typing import Any, TypeVar

from dunnock.ir.errors import DunnockError, Problem, error, quoted

E = TypeVar("E", bound=IntEnum)


class Failure(DunnockError):
    code: IntEnum


def failure(code: IntEnum, *problems: Problem) -> Failure:
    made = Failure(*problems)
    made.code = code
    return made


def member(enumeration: type[E], value: Any) -> E:
    if not isinstance(value, numbers.Integral) or int(value) not in list(enumeration):
        raise error(f"{value!r} is no {enumeration.__name__}", f"give one of {quoted(m.name for m in enumeration)}")
    return enumeration(int(value))


def as_path(value: Any) -> Path:
    if not isinstance(value, str | os.PathLike) or "\0" in os.fsdecode(value):
        raise error(f"{value!r} is no path", "give a str or a Path")
    return Path(os.fsdecode(value))
