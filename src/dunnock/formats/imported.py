"""What reading a model file gives, whatever its format."""

from __future__ import annotations

from dataclasses import dataclass

from dunnock.ir.graph import Graph
from dunnock.ir.types import Array


@dataclass(frozen=True)
class Imported:
    """`weights` and `operator_counts` use the file's own names."""

    graph: Graph
    weights: dict[str, Array]
    operator_counts: dict[str, int]
