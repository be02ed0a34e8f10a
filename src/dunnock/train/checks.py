"""Checks of the numbers that a user gives to training."""

from __future__ import annotations

import math
import numbers
import re
from typing import Any

from dunnock.ir.counts import is_count
from dunnock.ir.errors import error

_UNITS = {"": 1, "b": 1, "kb": 10**3, "mb": 10**6, "gb": 10**9, "kib": 2**10, "mib": 2**20, "gib": 2**30}


def check_number(name: str, number: object, below: float = math.inf) -> float:
    if isinstance(number, bool) or not isinstance(number, numbers.Real) or not 0 <= float(number) < below:
        limit = "" if math.isinf(below) else f" and less than {below}"
        raise error(f"{name} must be a finite number of at least 0{limit}, but is {number!r}", "give such a number")
    return float(number)


def check_count(name: str, count: Any) -> int:
    if not is_count(count):
        raise error(f"{name} must be a whole number of at least 1, but is {count!r}", "give such a number")
    return int(count)


def check_seed(seed: Any) -> int:
    if not is_count(seed, 0):
        raise error(f"seed must be a whole number of at least 0, but is {seed!r}", "give such a number")
    return int(seed)


def parse_bytes(name: str, size: int | float | str) -> int:
    if not isinstance(size, str):
        return int(check_number(name, size))
    parts = re.fullmatch(r"\s*(\d+\.?\d*|\.\d+)\s*([a-z]*)\s*", size.lower())
    if parts is None or parts[2] not in _UNITS:
        raise error(f"{name} is {size!r}, which is no size", "write it in bytes, or as '200MB', '1.5GB' or '512MiB'")
    return round(float(parts[1]) * _UNITS[parts[2]])
