"""A graph at fixed sizes, laid out in one arena that a C program brings."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from dunnock.backends.cpu.image import Image
from dunnock.backends.cpu.native.executor import Shared, Slot
from dunnock.backends.cpu.program import CpuProgram
from dunnock.backends.protocol import ALIGNMENT, aligned
from dunnock.ir.dims import Sizes
from dunnock.ir.types import Array
from dunnock.runtime.compiled_graph import CompiledGraph


@dataclass(frozen=True)
class State:
    """A variable tensor. A run reads it at `old`, writes it at `new`, and then copies it back."""

    first: bytes
    old: int
    new: int


@dataclass(frozen=True, kw_only=True)
class Standalone:
    """The arena holds the activations, the scratch, the states and the threads' pool, in that order.

    `ends` has the place of each of the image's inputs and outputs among: the model's inputs, the old states, its
    outputs, and the new states.
    """

    image: Image
    ends: Sequence[int]
    input_count: int
    output_count: int
    states: Sequence[State]
    threads: int
    scratch: int
    scratch_stride: int
    pool: int
    arena_bytes: int


def stand_alone(
    compiled: CompiledGraph, sizes: Sizes, counts: tuple[int, int], firsts: Sequence[Array], threads: int
) -> Standalone:
    """`compiled` is a draft on the CPU back end alone. `counts` are of its inputs and outputs that are no states."""
    (stage,), plan = compiled.stages, compiled.plan(sizes)
    assert isinstance(stage.program, CpuProgram)
    end, states = plan.layout.size + plan.memory.scratch, []
    for first in firsts:
        states.append(State(first.tobytes(), end, end + aligned(first.nbytes)))
        end += 2 * aligned(first.nbytes)
    return Standalone(
        image=stage.program.image(sizes, plan.layout.offsets),
        ends=[*stage.inputs, *stage.outputs],
        input_count=counts[0],
        output_count=counts[1],
        states=states,
        threads=threads,
        scratch=plan.layout.size,
        scratch_stride=plan.memory.scratch // threads,
        pool=end,
        arena_bytes=max(end + (8 * (Shared.SLOTS + Slot.SIZE * threads) if threads > 1 else 0), ALIGNMENT),
    )
