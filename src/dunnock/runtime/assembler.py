"""Turns a graph, with the branches and loops in it, into one list of instructions and the buffers that they need."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

from dunnock.backends.devices import DeviceBackend, End
from dunnock.backends.protocol import Backend, Buffer
from dunnock.backends.reference import ReferenceBackend
from dunnock.ir.errors import Problem, raise_any
from dunnock.ir.graph import Graph
from dunnock.ir.problems import gathering
from dunnock.ir.types import TEXT, TensorType
from dunnock.ir.values import Value
from dunnock.ops.control import Body, Branch, DataSize, Loop, Result
from dunnock.ops.primitives.scattering import Scatter
from dunnock.passes.data_sizes import definitions_of, lift_definitions, order_definitions
from dunnock.passes.ordering import order_updates, with_updates
from dunnock.passes.pipeline import decompose_all, optimize
from dunnock.passes.uniform import split_uniform_channels
from dunnock.runtime import partition
from dunnock.runtime.binding import Requirements
from dunnock.runtime.instructions import Assign, Check, FindSize, Instruction, Jump, Stage
from dunnock.runtime.placement import Placement
from dunnock.runtime.placing import placement_of


def prepare(graph: Graph, backends: Sequence[Backend], hints: partition.Hints) -> Graph:
    """The graph whose nodes are dealt to the back ends. Its `DataSize` nodes are further outputs."""
    graph = lift_definitions(graph)
    if isinstance(backends[0], ReferenceBackend):
        graph = decompose_all(graph)  # Unoptimised, so that the oracle checks the passes too.
    else:
        graph = optimize(graph, lambda node: partition.stays_whole(node, backends, hints))
        graph = split_uniform_channels(graph)  # Only for running: the quantiser and the trainer want layers whole.
    return order_definitions(order_updates(partition.with_own_results(graph)))


def check_supported(graph: Graph, backends: Sequence[Backend]) -> None:
    """Raises with every node that none of the back ends would take, in any branch or loop. It compiles nothing."""
    problems: list[Problem] = []
    graphs = [graph]
    for each in graphs:
        with gathering(problems):
            partition.assign(prepare(each, backends, {}), backends, {})
        bodies = (part for node in each.nodes for part in vars(node.op).values() if isinstance(part, Body))
        graphs.extend(body.graph for body in bodies)
    raise_any(problems)


def _stacks_of(body: Body) -> list[int]:
    """The carried values that a turn only writes rows into. It does so in place, where a copy would cost all rows."""
    uses = Counter([*body.outputs, *(source for node in body.graph.nodes for source in node.inputs)])
    return [
        index
        for index, (old, new) in enumerate(zip(body.inputs, body.outputs))
        if isinstance(new.op, Scatter) and new.inputs[0] is old and uses[old] == uses[new] == 1
    ]


class Assembler:
    """Time is counted in steps. A body's steps follow those before it, so the two arms of a branch share memory."""

    def __init__(self, backends: Sequence[Backend], hints: partition.Hints, ends: Iterable[TensorType]) -> None:
        self._backends = backends
        self._hints = hints
        self._now = 0
        self.types = list(ends)
        """Of each place."""
        self.arena_buffers: dict[int, Buffer] = {}
        """For the places in the arena. Text is held by pointer, so each run makes it afresh, as it does the outputs."""
        self.buffers: list[Buffer] = []
        self.instructions: list[Instruction] = []
        self.placements: list[Placement] = []

    def add_graph(
        self, graph: Graph, inputs: Sequence[int], outputs: Sequence[int], kept: partition.Kept | None = None
    ) -> None:
        """Its first instruction is a `Check`."""
        prepared = prepare(graph, self._backends, self._hints)
        # The passes drop nodes that only hold a rule, and make nodes with rules of their own.
        requirements = Requirements([*graph.nodes, *prepared.nodes])
        unfound = set(definitions_of(prepared))
        self.instructions.append(Check(requirements.subset(without=unfound)))
        places = dict(zip(prepared.inputs.values(), inputs)) | dict(zip(prepared.outputs.values(), outputs))
        chosen, refusals = partition.assign(prepared, self._backends, self._hints)
        segments = partition.split(prepared, chosen)
        ends = partition.device_ends(prepared, segments)
        if kept and ends and len(segments) == 1:
            ends[0] = partition.with_kept_ends(prepared, segments[0], ends[0], kept)
        self.placements.append(placement_of(prepared, chosen, refusals, segments, ends))
        for number, segment in enumerate(segments):
            if segment.backend is not None:
                self._add_stage(segment, segment.backend, ends.get(number), places)
                continue
            for node in segment.nodes:
                operands = [places[source] for source in node.inputs if not isinstance(node.op, Result)]
                if isinstance(node.op, DataSize):
                    unfound.remove(node.op.name)
                    self._add(FindSize(node.op.name, operands[0], node.op.bound, node.origin), operands)
                    self.instructions.append(Check(requirements.subset(without=unfound, naming=node.op.name)))
                elif isinstance(node.op, Branch):
                    self._add_branch(node.op, operands, self._results(node, segment.nodes, places))
                elif isinstance(node.op, Loop):
                    self._add_loop(node.op, operands, self._results(node, segment.nodes, places))

    def _place(self, type: TensorType) -> int:
        self.types.append(type)
        if type.dtype != TEXT:
            self.arena_buffers[len(self.types) - 1] = buffer = Buffer(type.nbytes, self._now, self._now)
            self.buffers.append(buffer)
        return len(self.types) - 1

    def _place_of(self, value: Value, places: dict[Value, int]) -> int:
        if value not in places:
            places[value] = self._place(value.type)
        return places[value]

    def _results(self, token: Value, nodes: Sequence[Value], places: dict[Value, int]) -> dict[int, int]:
        """The place of each result that is read, by its index."""
        read = (node for node in nodes if token in node.inputs)
        return {node.op.index: self._place_of(node, places) for node in read if isinstance(node.op, Result)}

    def _add(self, instruction: Instruction, used: Iterable[int], steps: int = 1) -> None:
        self.instructions.append(instruction)
        self._now += steps
        for place in used:
            if place in self.arena_buffers:
                self.arena_buffers[place].last = self._now - 1

    def _add_stage(
        self,
        segment: partition.Segment,
        backend: Backend,
        ends: tuple[list[End], list[End]] | None,
        places: dict[Value, int],
    ) -> None:
        if isinstance(backend, DeviceBackend) and ends is not None:
            program = backend.compile_with_ends(segment.graph, *ends)
        else:
            program = backend.compile(segment.graph)
        for buffer in program.buffers:
            buffer.first += self._now
            buffer.last += self._now
        self.buffers.extend(program.buffers)
        inputs = [places[value] for value in segment.inputs]
        outputs = [self._place_of(value, places) for value in segment.outputs]
        stage = Stage(backend.name, program, inputs, outputs, self._now)
        self._add(stage, [*inputs, *outputs], max(len(program.steps), 1))

    def _add_body(self, body: Body, inputs: Sequence[int], outputs: Mapping[int, int]) -> None:
        """`outputs` are the places of the results that are wanted, by their indices. One may be its input's."""
        graph = body.graph.with_outputs({str(index): body.outputs[index] for index in outputs})
        updates = {str(index): str(index) for index, place in enumerate(inputs) if outputs.get(index) == place}
        self.add_graph(with_updates(graph, updates), inputs, list(outputs.values()))

    def _land(self, jump: Jump) -> None:
        jump.target = len(self.instructions)

    def _add_branch(self, op: Branch, operands: Sequence[int], results: Mapping[int, int]) -> None:
        condition, *arguments = operands
        self._add(to_otherwise := Jump(unless=condition), [condition])
        self._add_body(op.chosen, arguments, results)
        self._add(to_end := Jump(), [])
        self._land(to_otherwise)
        self._add_body(op.otherwise, arguments, results)
        self._land(to_end)

    def _add_loop(self, op: Loop, arguments: Sequence[int], results: Mapping[int, int]) -> None:
        """A turn writes its results beside the carried values, since it may read any of those until it ends."""
        carried = list(arguments)
        for index in sorted({*op.changing, *results}):
            carried[index] = results[index] if index in results else self._place(op.body.inputs[index].type)
            self._add(Assign(arguments[index], carried[index]), [arguments[index], carried[index]])
        start = len(self.instructions)
        goes_on = self._place(op.condition.outputs[0].type)
        self._add_body(op.condition, carried, {0: goes_on})
        self._add(to_end := Jump(unless=goes_on), [goes_on])
        stacks = {index: carried[index] for index in _stacks_of(op.body)}
        following = {index: self._place(op.body.outputs[index].type) for index in op.changing if index not in stacks}
        self._add_body(op.body, carried, following | stacks)
        for index, place in following.items():
            self._add(Assign(place, carried[index]), [place])
        self._add(Jump(target=start), carried)
        self._land(to_end)
