"""What a program tells of its steps and its runs."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from dunnock.ir.dims import Dim
from dunnock.ir.errors import Origin
from dunnock.ir.types import Array
from dunnock.ir.values import Label


@dataclass(frozen=True)
class StepInfo:
    kernel: str
    origins: tuple[Origin, ...]
    flops: Callable[[], Dim] = int
    """Counts those of the plain form of what it computes."""

    def __reduce__(self) -> tuple[Any, ...]:
        """A profile compiles for itself, so a stored program does without the count."""
        return StepInfo, (self.kernel, self.origins)


@dataclass(frozen=True, kw_only=True)
class Watch:
    """What a run reports. Neither changes the kernels or the plan."""

    on_times: Callable[[Sequence[float]], None] | None = None
    """Is given the seconds of each of a program's steps."""
    on_tensor: Callable[[tuple[Label, ...], Array], None] | None = None
    """Is lent each labelled tensor that reaches memory, as soon as it is whole."""
    on_step: Callable[[], None] | None = None
    """May be called between steps, while no kernel runs."""
