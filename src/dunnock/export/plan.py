"""A compiled graph, laid out in one arena that a C program brings."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from dunnock.backends.cpu.image import Image
from dunnock.backends.cpu.native.words import Shared, Slot
from dunnock.backends.cpu.program import CpuProgram
from dunnock.backends.protocol import ALIGNMENT, aligned
from dunnock.ir import dims
from dunnock.ir.dims import Dim, Sizes
from dunnock.ir.types import Array
from dunnock.runtime.compiled_graph import CompiledGraph, MemoryPlan
from dunnock.runtime.instructions import Stage


@dataclass(frozen=True)
class State:
    """A variable tensor. A run reads it at `old`, writes it at `new`, and then copies it back."""

    first: bytes
    old: int
    new: int


@dataclass(frozen=True)
class SizeRanges:
    """The values of an export's named dimensions. The caller chooses those in `open`, and data decides the rest."""

    fixed: Mapping[str, int]
    open: Sequence[str]
    corners: Sequence[Sizes]
    """The least sizes, and last the largest."""

    @staticmethod
    def of(compiled: CompiledGraph, largest: Sizes, open: Sequence[str]) -> SizeRanges:
        fixed = {name: size for name, size in largest.symbols.items() if name not in open}
        least = Sizes(fixed | {name: min(largest.symbols[name], 1) for name in open})
        corners = [compiled.at_least(least), compiled.at_least(largest), compiled.at_bounds(largest)]
        return SizeRanges(fixed, open, corners)

    @property
    def varying(self) -> dict[str, int]:
        """Each with its largest value."""
        return {name: size for name, size in self.corners[-1].symbols.items() if name not in self.fixed}

    def bind(self, dim: Dim) -> Dim:
        return dims.substitute(dim, self.fixed)

    def most(self, dim: Dim) -> int:
        return max(sizes(dim) for sizes in self.corners)


@dataclass(frozen=True, kw_only=True)
class Standalone:
    """The arena holds the activations, the scratch, a table of steps, the states and the threads' pool, in order."""

    compiled: CompiledGraph
    plan: MemoryPlan
    ranges: SizeRanges
    images: Mapping[Stage, Image]
    states: Sequence[State]
    threads: int
    table: int
    pool: int
    arena_bytes: int
    held: Sequence[int | bytes] = ()
    """The last inputs, where there are no `states`: constants, or offsets in the arena, which are updated there."""

    @property
    def input_places(self) -> range:
        return range(self.compiled.input_count - len(self.states) - len(self.held))

    @property
    def output_places(self) -> range:
        return range(self.compiled.input_count, self.compiled.end_count - len(self.states) - len(self.compiled.updates))

    @property
    def reports_counts(self) -> bool:
        """Whether a run may fill only part of an output. A trainer's are told by the sizes that it is given."""
        if self.held:
            return False
        sizes = (self.compiled.types[place].size for place in self.output_places)
        return bool(self.ranges.open) or not dims.is_static(map(self.ranges.bind, sizes))


def stand_alone(
    compiled: CompiledGraph, largest: Sizes, open: Sequence[str], firsts: Sequence[Array], threads: int
) -> Standalone:
    """`compiled` is a draft on the CPU back end alone. The dimensions in `open` take any size up to `largest`."""
    ranges = SizeRanges.of(compiled, largest, open)
    plan = compiled.plan(largest, compiled.capacity_for(*ranges.corners))
    images = {}
    for stage in compiled.stages:
        assert isinstance(stage.program, CpuProgram)
        images[stage] = stage.program.image(ranges.fixed, plan.layout.offsets)
    table = plan.layout.size + plan.memory.scratch
    end = table + max((image.table.template.size for image in images.values() if image.table.stores.size), default=0)
    states = []
    for first in firsts:
        states.append(State(first.tobytes(), end, end + aligned(first.nbytes)))
        end += 2 * aligned(first.nbytes)
    pool_bytes = 8 * (Shared.SLOTS + Slot.SIZE * threads) if threads > 1 else 0
    return Standalone(
        compiled=compiled,
        plan=plan,
        ranges=ranges,
        images=images,
        states=states,
        threads=threads,
        table=table,
        pool=end,
        arena_bytes=max(aligned(end + pool_bytes), ALIGNMENT),
    )
