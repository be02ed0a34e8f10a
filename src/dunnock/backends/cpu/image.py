"""A program as plain data that holds no address."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from enum import IntEnum

from dunnock.backends.cpu.step_table import StepTable


class Base(IntEnum):
    """The first places in an image's table of addresses. The inputs and outputs follow, and then the kernels."""

    ARENA = 0
    WEIGHTS = 1
    TABLE = 2


@dataclass(frozen=True)
class Image:
    kernels: Mapping[str, Callable[[str], str]]
    """For the description of each, what writes its IR, given a name."""
    table: StepTable
    can_fault: Sequence[bool]
    """For each step."""
    weights: bytes
    end_count: int
