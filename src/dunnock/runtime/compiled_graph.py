"""A whole graph compiled: its instructions, with their code and packed weights, and how to plan their memory."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

from dunnock.backends.planner import Layout, plan_layout
from dunnock.backends.protocol import Backend, DeviceProgram
from dunnock.ir import dims
from dunnock.ir.deferred import Deferred
from dunnock.ir.dims import Dim, Expr, Sizes
from dunnock.ir.errors import error
from dunnock.ir.lazy import cached_property
from dunnock.runtime.instructions import Check, FindSize, Stage

if TYPE_CHECKING:
    from dunnock.backends.watching import StepInfo
    from dunnock.ir.graph import Graph
    from dunnock.runtime.partition import Hints, Kept
    from dunnock.runtime.placement import Placement


@dataclass(frozen=True, kw_only=True)
class MemoryUse:
    """The bytes that a session holds. The caller's input and output arrays are not among them."""

    weights: int
    activations: int
    scratch: int

    @property
    def total(self) -> int:
        return self.weights + self.activations + self.scratch


class MemoryPlan(NamedTuple):
    """The offsets that serve all sizes at which each buffer's formula is within its `capacity`."""

    capacity: Mapping[Expr, int]
    layout: Layout
    memory: MemoryUse

    def holds(self, needs: Iterable[Expr], sizes: Sizes) -> bool:
        return all(sizes(need) <= self.capacity[need] for need in needs)

    def room_for(self, size: Dim) -> int:
        return size if isinstance(size, int) else self.capacity[size]


class CompiledGraph:
    """A draft can be planned or exported, but not run until it is finished."""

    def __init__(
        self,
        graph: Graph,
        backends: Sequence[Backend],
        hints: Hints | None = None,
        *,
        is_draft: bool = False,
        kept: Kept | None = None,
    ) -> None:
        """Places are numbered with the inputs first and the outputs next. A draft is planned, but has no code yet."""
        # A program that comes from the cache needs neither these nor the passes behind them.
        from dunnock.runtime.assembler import Assembler
        from dunnock.runtime.placement import joined

        self.input_count = len(graph.inputs)
        self.end_count = self.input_count + len(graph.outputs)
        ends = [value.type for value in (*graph.inputs.values(), *graph.outputs.values())]
        assembler = Assembler(backends, hints or {}, ends)
        assembler.add_graph(graph, range(self.input_count), range(self.input_count, self.end_count), kept)
        first, *_ = self.instructions = assembler.instructions
        assert isinstance(first, Check)
        self.requirements = first.requirements
        """The rules that the inputs' sizes alone must meet."""
        self.types = assembler.types
        self.arena_buffers = assembler.arena_buffers
        self._buffers = assembler.buffers
        self._placement = Deferred(joined(assembler.placements))
        self.stages = [each for each in self.instructions if isinstance(each, Stage)]
        self.data_sizes = [each for each in self.instructions if isinstance(each, FindSize)]
        places = {name: place for place, name in enumerate(graph.inputs)}
        outputs = enumerate(graph.outputs, self.input_count)
        self.updates = {place: places[graph.updates[name]] for place, name in outputs if name in graph.updates}
        self.weight_bytes = sum(stage.program.weight_bytes for stage in self.stages)
        if not is_draft:
            self.finish()

    @property
    def placement(self) -> Placement:
        return self._placement.get()

    @cached_property
    def _scratch_sizes(self) -> list[Dim]:
        """Found late, like `needs`, since they depend on the threads and so must not be stored."""
        return [size for stage in self.stages for size in stage.program.scratch_sizes]

    @cached_property
    def needs(self) -> dict[str | None, list[Expr]]:
        """The formulas of buffers' sizes, under the data size that completes each. Those under None wait for none."""
        needs: dict[str | None, list[Expr]] = {None: []} | {each.name: [] for each in self.data_sizes}
        for size in dict.fromkeys([*(buffer.size for buffer in self._buffers), *self._scratch_sizes]):
            if isinstance(size, Expr):
                names = dims.names_in(size)
                needs[next((each.name for each in reversed(self.data_sizes) if each.name in names), None)].append(size)
        return needs

    @property
    def steps(self) -> list[tuple[str, StepInfo]]:
        """Each with the name of its back end."""
        return [(stage.backend, step) for stage in self.stages for step in stage.program.steps]

    def finish(self) -> None:
        for stage in self.stages:
            stage.program.finish()

    def check_bounded(self, work: str) -> None:
        for size in self.data_sizes:
            if size.bound is None:
                raise error(
                    f"the size of its result follows from an input's values and has no bound, which {work} needs",
                    "fix those values with specialize(values=...) or --value, or end the model before this node",
                    size.origin,
                )

    def at_bounds(self, sizes: Sizes) -> Sizes:
        """With each data size at its bound. One that has none keeps its value in `sizes`, or is 0."""
        symbols = dict(sizes.symbols)
        for size in self.data_sizes:
            symbols[size.name] = symbols.get(size.name, 0) if size.bound is None else Sizes(symbols)(size.bound)
        return Sizes(symbols)

    def at_least(self, sizes: Sizes) -> Sizes:
        """With 0 for each data size that is not known."""
        return Sizes({size.name: 0 for size in self.data_sizes} | dict(sizes.symbols))

    def capacity_for(self, *points: Sizes) -> dict[Expr, int]:
        """Most formulas grow with every size, but padding shrinks, so a range of sizes is given by both its ends."""
        return {need: max(0, *(sizes(need) for sizes in points)) for needs in self.needs.values() for need in needs}

    def plan(self, sizes: Sizes, capacity: Mapping[Expr, int] | None = None) -> MemoryPlan:
        """By default for inputs of just these sizes, and all that their data can decide within its bounds."""
        largest = self.at_bounds(self.requirements.check(sizes))
        room = self.capacity_for(self.at_least(sizes), largest) if capacity is None else capacity

        def room_for(size: Dim) -> int:
            return size if isinstance(size, int) else room[size]

        layout = plan_layout(self._buffers, room_for)
        programs = [stage.program for stage in self.stages]
        on_device = (program.device_bytes(largest) for program in programs if isinstance(program, DeviceProgram))
        memory = MemoryUse(
            weights=self.weight_bytes,
            activations=layout.size + max(on_device, default=0),
            scratch=max(map(room_for, self._scratch_sizes), default=0),
        )
        return MemoryPlan(room, layout, memory)
