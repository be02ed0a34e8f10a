"""Tells the whole numbers among what users give. NumPy's are such, and booleans are not."""

from __future__ import annotations

import numbers
from typing import Any


def is_whole(given: object) -> bool:
    return isinstance(given, numbers.Integral) and not isinstance(given, bool)


def is_count(given: Any, least: int = 1) -> bool:
    return is_whole(given) and int(given) >= least
