"""A whole graph compiled: its programs in order, and the memory that they and the tensors between them need."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from dunnock.backends.planner import Layout, plan_layout
from dunnock.backends.protocol import (
    Backend,
    Buffer,
    DeviceBackend,
    DeviceProgram,
    Executable,
    Program,
    StepInfo,
    Watch,
)
from dunnock.backends.reference import ReferenceBackend
from dunnock.ir.dims import Sizes
from dunnock.ir.graph import Graph
from dunnock.ir.types import TEXT, Array, DType
from dunnock.ir.values import Value
from dunnock.passes.batch_norm_folding import multiply_by_reciprocals
from dunnock.passes.ordering import order_updates
from dunnock.passes.pipeline import decompose_all, optimize
from dunnock.passes.uniform import split_uniform_channels
from dunnock.runtime import partition
from dunnock.runtime.binding import Requirements
from dunnock.runtime.placement import placement_of


@dataclass(frozen=True, kw_only=True)
class MemoryUse:
    """The bytes that a session holds. The caller's input and output arrays are not among them."""

    weights: int
    activations: int
    scratch: int

    @property
    def total(self) -> int:
        return self.weights + self.activations + self.scratch


@dataclass(frozen=True)
class MemoryPlan:
    """A schedule at one set of input sizes."""

    sizes: Sizes
    layout: Layout
    memory: MemoryUse


@dataclass(frozen=True)
class Stage:
    """`inputs` and `outputs` are places in the list of a run's arrays: inputs, outputs, then those between stages."""

    backend: str
    program: Program
    inputs: list[int]
    outputs: list[int]


def prepare(graph: Graph, backends: Sequence[Backend], hints: partition.Hints) -> Graph:
    """The graph whose nodes are dealt to the back ends."""
    if isinstance(backends[0], ReferenceBackend):
        graph = decompose_all(graph)  # Unoptimised, so that the oracle checks the passes too.
    else:
        graph = optimize(graph, lambda node: partition.stays_whole(node, backends, hints))
        # Only for running: the quantiser and the trainer want layers whole.
        graph = multiply_by_reciprocals(split_uniform_channels(graph))
    return order_updates(partition.with_own_outputs(graph))


def check_supported(graph: Graph, backends: Sequence[Backend]) -> None:
    """Raises with every node that none of the back ends would take. It compiles nothing."""
    partition.assign(prepare(graph, backends, {}), backends, {})


class Run:
    """A schedule bound to sizes and memory. `results` are the shapes and types of its outputs."""

    def __init__(
        self,
        stages: list[tuple[Stage, Executable]],
        results: list[tuple[tuple[int, ...], DType]],
        updated: list[int | None],
        texts: list[tuple[int, ...]],
        between: list[Array],
    ) -> None:
        self.stages, self.results, self._updated, self._texts, self._between = stages, results, updated, texts, between
        self.direct: Executable | None = None
        """The one program, where it takes the run's inputs and outputs as they are."""
        if len(stages) == 1 and not texts and updated.count(None) == len(updated):
            places = [*stages[0][0].inputs, *stages[0][0].outputs]
            self.direct = stages[0][1] if places == list(range(len(places))) and places else None

    def __call__(self, inputs: list[Array], given: Mapping[int, Array] | None = None) -> list[Array]:
        """`given` holds the caller's own arrays for some outputs, by their places."""
        if self.direct is not None and not given:
            outputs = list(itertools.starmap(np.empty, self.results))
            self.direct(inputs, outputs)
            return outputs
        outputs = [np.empty(*result) if at is None else inputs[at] for result, at in zip(self.results, self._updated)]
        for place, array in given.items() if given else ():
            outputs[place] = array
        arrays = [*inputs, *outputs, *[np.empty(shape, TEXT) for shape in self._texts], *self._between]
        for stage, execute in self.stages:
            execute([arrays[place] for place in stage.inputs], [arrays[place] for place in stage.outputs])
        return outputs


class CompiledGraph:
    def __init__(
        self, graph: Graph, backends: Sequence[Backend], hints: partition.Hints | None = None, *, is_draft: bool = False
    ) -> None:
        """A draft can be planned, but not run until it is finished."""
        graph = prepare(graph, backends, hints or {})
        self._requirements = Requirements(graph.nodes)
        input_places = {name: place for place, name in enumerate(graph.inputs)}
        self._updated = [input_places[graph.updates[name]] if name in graph.updates else None for name in graph.outputs]
        chosen, refusals = partition.assign(graph, backends, hints or {})
        self._outputs = [value.type for value in graph.outputs.values()]
        self.stages: list[Stage] = []
        self._buffers: list[Buffer] = []
        places = {value: place for place, value in enumerate([*graph.inputs.values(), *graph.outputs.values()])}
        segments = partition.split(graph, chosen)
        ends = partition.device_ends(graph, segments)
        self.placement = placement_of(graph, chosen, refusals, segments, ends)
        # Text is held by pointer, so it cannot lie in the arena. Each run makes it afresh, as it does the outputs.
        texts = [value for part in segments for value in part.outputs if value.dtype == TEXT and value not in places]
        places.update({value: len(places) + place for place, value in enumerate(texts)})
        self._texts = [value.type for value in texts]
        between: dict[Value, Buffer] = {}
        first = 0
        for number, segment in enumerate(segments):
            if isinstance(segment.backend, DeviceBackend):
                program = segment.backend.compile_with_ends(segment.graph, *ends[number])
            else:
                program = segment.backend.compile(segment.graph)
            last = max(first + len(program.steps) - 1, first)
            for buffer in program.buffers:
                buffer.first, buffer.last = buffer.first + first, buffer.last + first
            for value in segment.outputs:
                if value not in places:
                    places[value], between[value] = len(places), Buffer(value.type.nbytes, first, last)
            for value in segment.inputs:
                if value in between:
                    between[value].last = last
            self._buffers.extend(program.buffers)
            self.stages.append(
                Stage(
                    segment.backend.name,
                    program,
                    *([places[v] for v in end] for end in (segment.inputs, segment.outputs)),
                )
            )
            first = last + 1
        self._between = [(value.type, buffer) for value, buffer in between.items()]
        self._buffers.extend(between.values())
        self.weight_bytes = sum(stage.program.weight_bytes for stage in self.stages)
        if not is_draft:
            self.finish()

    @property
    def steps(self) -> list[tuple[str, StepInfo]]:
        """Each with the name of its back end."""
        return [(stage.backend, step) for stage in self.stages for step in stage.program.steps]

    def finish(self) -> None:
        for stage in self.stages:
            stage.program.finish()

    def plan(self, sizes: Sizes) -> MemoryPlan:
        """No size reaches a kernel before the rules of the very nodes that run have held for it."""
        layout = plan_layout(self._buffers, self._requirements.check(sizes))
        programs = [stage.program for stage in self.stages]
        on_device = (program.device_bytes(sizes) for program in programs if isinstance(program, DeviceProgram))
        memory = MemoryUse(
            weights=self.weight_bytes,
            activations=layout.size + max(on_device, default=0),
            scratch=max((program.scratch_bytes(sizes) for program in programs), default=0),
        )
        return MemoryPlan(sizes, layout, memory)

    def bind(self, plan: MemoryPlan, arena: Array, watch: Watch | None = None) -> Run:
        """A function from inputs to outputs. `arena` holds the activations, and the scratch after them."""
        sizes = plan.sizes
        memory = {buffer: arena[offset : offset + sizes(buffer.size)] for buffer, offset in plan.layout.offsets.items()}
        between = [memory[buffer].view(type.dtype).reshape(sizes.shape(type.shape)) for type, buffer in self._between]
        results = [(sizes.shape(type.shape), type.dtype) for type in self._outputs]
        texts = [sizes.shape(type.shape) for type in self._texts]
        stages = [(stage, stage.program.bind(sizes, memory, arena[plan.layout.size :], watch)) for stage in self.stages]
        return Run(stages, results, self._updated, texts, between)
