"""Back ends from other packages. They see plain descriptions of nodes, and never our graph."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from functools import partial
from importlib.metadata import EntryPoint, entry_points
from typing import Any, Protocol

import numpy as np

from dunnock.backends.devices import End
from dunnock.backends.protocol import Backend, Binder, Buffer, Executable, Options, Stop
from dunnock.backends.watching import StepInfo, Watch
from dunnock.ir.dims import Dim, Sizes, map_dims
from dunnock.ir.errors import DunnockError, error
from dunnock.ir.graph import Graph
from dunnock.ir.info import TensorInfo, shown
from dunnock.ir.types import Array
from dunnock.ir.values import Elementwise, Extents, Primitive, Value, data_of
from dunnock.ops.composites.fused import flop_counter
from dunnock.ops.primitives.backward import OptimizationBarrier

GROUP = "dunnock.backends"
_PINNED_NAMES: dict[type, str] = {OptimizationBarrier: "Again"}
"""Plug-ins know these primitives by other names than their classes have."""


@dataclass(frozen=True, kw_only=True)
class Node:
    """One primitive. `constants` has the value of each input that is the same in every run, and None for the others."""

    operator: str
    attributes: Mapping[str, Any]
    inputs: tuple[TensorInfo, ...]
    output: TensorInfo
    constants: tuple[Array | None, ...]


class Plugin(Protocol):
    """What an entry point's class gives. It is made with no arguments, once for each session."""

    def refusal(self, node: Node) -> str | None:
        """Why the device cannot run `node`, or None if it can. A dynamic extent is a str."""

    def upload(self, array: Array) -> Any:
        """A copy in the device's memory."""

    def download(self, tensor: Any) -> Array: ...

    def prepare(
        self, nodes: Sequence[Node], inputs: Sequence[str], outputs: Sequence[str]
    ) -> Callable[[list[Any]], Sequence[Any]]:
        """For fixed sizes, a function from the device's tensors of those names, constants too, to the results."""


def installed_plugins() -> dict[str, Callable[[Options], Backend]]:
    return {entry.name: partial(PluginBackend, entry) for entry in entry_points(group=GROUP)}


@contextlib.contextmanager
def _blaming(name: str, doing: str) -> Iterator[None]:
    try:
        yield
    except DunnockError:
        raise
    except Exception as failure:
        cause = f"the plug-in {name!r} failed {doing}: {failure!r}"
        raise error(cause, "leave it out of backends, and tell its authors") from failure


def _described(node: Value, names: Mapping[Value, str], sizes: Sizes | None) -> Node:
    def info(value: Value) -> TensorInfo:
        shape = shown(value.shape) if sizes is None else sizes.shape(value.shape)
        return TensorInfo(name=names.get(value, ""), dtype=value.dtype, shape=shape)

    op = map_dims(node.op, str) if sizes is None else sizes.bind(node.op)  # type: ignore[arg-type]
    attributes = {} if isinstance(op, Elementwise) else asdict(op)
    attributes.pop("is_as_stated", None)  # A check of sizes, and no part of what a reshape computes.
    return Node(
        operator=op.function if isinstance(op, Elementwise) else _PINNED_NAMES.get(type(op), type(op).__name__),
        attributes=attributes,
        inputs=tuple(map(info, node.inputs)),
        output=info(node),
        constants=tuple(map(data_of, node.inputs)),
    )


class PluginBackend:
    def __init__(self, entry: EntryPoint, options: Options) -> None:
        self.name, self._entry, self._stop = entry.name, entry, options.stop
        with _blaming(self.name, "to start"):
            self._plugin: Plugin = entry.load()()

    def refusal(self, node: Value) -> str | None:
        if not isinstance(node.op, Primitive):
            return "it is given composites through their parts"
        with _blaming(self.name, "to say what it supports"):
            return self._plugin.refusal(_described(node, {}, None))

    def compile(self, graph: Graph) -> _PluginProgram:
        return self.compile_with_ends(graph, [End()] * len(graph.inputs), [End()] * len(graph.outputs))

    def compile_with_ends(self, graph: Graph, inputs: Sequence[End], outputs: Sequence[End]) -> _PluginProgram:
        return _PluginProgram(self.name, self._plugin, graph, (inputs, outputs), self._stop)

    def devices(self) -> list[dict[str, str | int]]:
        return [{"name": str(getattr(self._plugin, "device", self._entry.value))}]


class _PluginProgram:
    """The plug-in allocates for itself, so only its constants are counted."""

    buffers: Sequence[Buffer] = ()
    scratch_sizes: Sequence[Dim] = ()

    def __init__(
        self, name: str, plugin: Plugin, graph: Graph, ends: tuple[Sequence[End], Sequence[End]], stop: Stop
    ) -> None:
        self._name, self._plugin, self._graph, self._ends, self._stop = name, plugin, graph, ends, stop
        self._data = {node: data for node in graph.nodes if (data := data_of(node)) is not None}
        origins = tuple(dict.fromkeys(origin for node in graph.nodes for origin in node.origins))
        counters = [flop_counter(node) for node in graph.nodes if node.inputs]
        self.steps = [StepInfo("plug-in", origins, lambda: sum(count() for count in counters))]
        self.weight_bytes = sum(data.nbytes for data in self._data.values())

    def finish(self) -> None:
        with _blaming(self._name, "to take the weights"):
            self._constants = {node: self._plugin.upload(data) for node, data in self._data.items()}

    def place(self, memory: Mapping[Buffer, Array], scratch: Array) -> Binder:
        return self._bind

    def _bind(self, sizes: Sizes, watch: Watch | None) -> Executable:
        """Have the plug-in prepare for these sizes. A tensor that its other pieces use stays in a device buffer."""
        graph = self._graph
        plugin = self._plugin
        (entries, exits) = self._ends
        names = {node: f"t{number}" for number, node in enumerate(graph.nodes)}
        with _blaming(self._name, "to prepare"):
            measured = ((node, sizes.bind(node.op)) for node in graph.nodes if isinstance(node.op, Extents))
            fixed = self._constants | {node: plugin.upload(op.evaluate()) for node, op in measured}
            given = dict.fromkeys([*graph.inputs.values(), *fixed])
            compute = plugin.prepare(
                [_described(node, names, sizes) for node in graph.nodes if node not in given],
                [names[node] for node in given],
                [names[node] for node in graph.outputs.values()],
            )

        def run(inputs: Sequence[Array], outputs: Sequence[Array]) -> None:
            self._stop.check()
            start = time.perf_counter()
            with _blaming(self._name, "in a run"):
                tensors = []
                for array, end in zip(inputs, entries):
                    tensors.append(
                        plugin.upload(array) if end.is_copied or not end.device_buffer else end.device_buffer.held
                    )
                    if end.device_buffer:
                        end.device_buffer.held = tensors[-1]
                for tensor, array, end in zip(compute([*tensors, *fixed.values()]), outputs, exits, strict=True):
                    if end.device_buffer:
                        end.device_buffer.held = tensor
                    if end.is_copied:
                        _fill(array, np.asarray(plugin.download(tensor)))
            if watch and watch.on_times:
                watch.on_times([time.perf_counter() - start])
            for node, array, end in zip(graph.outputs.values(), outputs, exits):
                if watch and watch.on_tensor and node.labels and end.is_copied:
                    watch.on_tensor(node.labels, array)

        return run


def _fill(array: Array, result: Array) -> None:
    if (result.shape, result.dtype) != (array.shape, array.dtype):
        raise ValueError(f"it gave {result.dtype}{list(result.shape)} for {array.dtype}{list(array.shape)}")
    array[...] = result
