"""The back end that runs each primitive's NumPy meaning. It is the oracle for the others."""

from __future__ import annotations

import time
from collections.abc import Mapping, Sequence
from functools import partial

import numpy as np

from dunnock.backends.protocol import Binder, Buffer, Executable, Options, Stop
from dunnock.backends.watching import StepInfo, Watch
from dunnock.ir.dims import Dim, Sizes
from dunnock.ir.errors import DunnockError, located
from dunnock.ir.graph import Graph
from dunnock.ir.types import TEXT, Array
from dunnock.ir.values import Elementwise, Primitive, Value, data_of
from dunnock.ops.composites.fused import flop_counter
from dunnock.passes.ordering import order_updates


class ReferenceBackend:
    name = "reference"

    def __init__(self, options: Options) -> None:
        """NumPy chooses its own threads, and the precision is always the model's."""
        self._stop = options.stop

    def refusal(self, node: Value) -> str | None:
        return None if isinstance(node.op, Primitive) else "it runs composites through their parts"

    def compile(self, graph: Graph) -> ReferenceProgram:
        return ReferenceProgram(graph, self._stop)

    def devices(self) -> list[dict[str, str | int]]:
        return [{"name": f"NumPy {np.__version__}"}]


def _title(node: Value) -> str:
    return node.op.function if isinstance(node.op, Elementwise) else type(node.op).__name__.lower()


class ReferenceProgram:
    """Results live in planned buffers. NumPy's temporaries within a step are beyond the plan, and so is text."""

    scratch_sizes: Sequence[Dim] = ()

    def __init__(self, graph: Graph, stop: Stop) -> None:
        self._stop = stop
        self._graph = graph = order_updates(graph)
        self._constants = {node: data for node in graph.nodes if (data := data_of(node)) is not None}
        self._steps = [node for node in graph.nodes if isinstance(node.op, Primitive) and node not in self._constants]
        self._buffers: dict[Value, Buffer] = {}
        outputs = set(graph.outputs.values())
        for step, node in enumerate(self._steps):
            for source in node.inputs:
                if source in self._buffers:
                    self._buffers[source].last = step
            if node not in outputs and node.dtype != TEXT:
                self._buffers[node] = Buffer(node.type.nbytes, step, step)
        self.steps = [StepInfo(_title(node), node.origins, flop_counter(node)) for node in self._steps]
        self.buffers = list(self._buffers.values())
        self.weight_bytes = sum(data.nbytes for data in self._constants.values())

    def finish(self) -> None:
        """Nothing here is slow."""

    def place(self, memory: Mapping[Buffer, Array], scratch: Array) -> Binder:
        return partial(self._bind, memory)

    def _bind(self, memory: Mapping[Buffer, Array], sizes: Sizes, watch: Watch | None) -> Executable:
        ops = [sizes.bind(node.op) for node in self._steps]
        held = self._constants | {
            node: memory[buffer][: sizes(buffer.size)].view(node.dtype).reshape(sizes.shape(node.shape))
            for node, buffer in self._buffers.items()
        }

        def run(inputs: Sequence[Array], outputs: Sequence[Array]) -> None:
            ends = [*self._graph.inputs.values(), *self._graph.outputs.values()]
            arrays = held | dict(zip(ends, [*inputs, *outputs]))
            clocks = [time.perf_counter()]
            for node, op in zip(self._steps, ops):
                assert isinstance(op, Primitive)
                self._stop.check()
                try:
                    result = op.evaluate(*(arrays[source] for source in node.inputs))
                except DunnockError as failure:
                    raise located(failure, node.origin) from None
                if node not in arrays:  # Text owns memory of any size, so it lasts for this run only.
                    arrays[node] = np.empty(sizes.shape(node.shape), TEXT)
                assert (result.shape, result.dtype) == (arrays[node].shape, node.dtype), node
                arrays[node][...] = result
                clocks.append(time.perf_counter())
                if watch and watch.on_tensor and node.labels:
                    watch.on_tensor(node.labels, arrays[node])
            if watch and watch.on_times:
                watch.on_times(np.diff(clocks).tolist())

        return run
