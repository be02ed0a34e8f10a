"""What the OpenCL back end accepts, and its road from a graph to a program."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from dunnock.backends.devices import End
from dunnock.backends.lowering.program_builder import Epilogue
from dunnock.backends.lowering.support import refusal_of, takes_epilogue
from dunnock.backends.lowering.views import View
from dunnock.backends.lowering.walk import walk
from dunnock.backends.opencl.device import all_devices, choose_device, driver_failures
from dunnock.backends.opencl.kernels import gemm, indexing, reductions, windows
from dunnock.backends.opencl.kernels.attention import add_attention, attention_refusal
from dunnock.backends.opencl.kernels.nms import add_nms, nms_refusal
from dunnock.backends.opencl.kernels.recurrence import add_recurrence
from dunnock.backends.opencl.memory import Memory
from dunnock.backends.opencl.program import OpenclProgram, Port
from dunnock.backends.opencl.steps import Steps
from dunnock.backends.protocol import Options
from dunnock.ir.graph import Graph
from dunnock.ir.types import FLOAT64
from dunnock.ir.values import Op, Value
from dunnock.ops.composites.attention import Attention
from dunnock.ops.composites.cumulative import Accumulate
from dunnock.ops.composites.fused import COPY, ReduceOf
from dunnock.ops.composites.int4 import Int4MatMul
from dunnock.ops.composites.normalization import Softmax, Standardize
from dunnock.ops.primitives.backward import ConvWeightGradient, PoolChoice, Unpool
from dunnock.ops.primitives.convolution import Conv
from dunnock.ops.primitives.indexing import Take
from dunnock.ops.primitives.matmul import MatMul
from dunnock.ops.primitives.movement import Movement
from dunnock.ops.primitives.nms import NonMaxSuppression
from dunnock.ops.primitives.pooling import Pool
from dunnock.ops.primitives.recurrence import Recurrence
from dunnock.ops.primitives.reduction import Reduce
from dunnock.ops.primitives.scattering import Scatter
from dunnock.ops.primitives.sorting import ArgSort
from dunnock.ops.primitives.sources import Iota
from dunnock.passes.fusion import fuse, fuse_into_reductions
from dunnock.passes.ordering import with_updates


class OpenclBackend:
    """Its name is "opencl", or that and a colon and the number or a part of the name of a device."""

    def __init__(self, name: str, options: Options) -> None:
        self.name, self._options, self._device = name, options, choose_device(name.partition(":")[2].strip())
        with driver_failures(f"to open {self._device.name!r}"):
            self._memory = Memory(self._device)

    def refusal(self, node: Value) -> str | None:
        computes_doubles = not isinstance(node.op, Movement) and FLOAT64 in (x.dtype for x in (node, *node.inputs))
        if computes_doubles and not self._device.limits.has_doubles:
            return f"{self._device.name!r} has no float64"
        if isinstance(node.op, Attention):
            return attention_refusal(node.op, node)
        return nms_refusal(node) if isinstance(node.op, NonMaxSuppression) else refusal_of(node)

    def compile(self, graph: Graph) -> OpenclProgram:
        return self.compile_with_ends(graph, [End()] * len(graph.inputs), [End()] * len(graph.outputs))

    def compile_with_ends(self, graph: Graph, inputs: Sequence[End], outputs: Sequence[End]) -> OpenclProgram:
        # On the device an updated input and its new value lie apart.
        graph = fuse_into_reductions(fuse(with_updates(graph, {}), takes_epilogue))
        steps = Steps(self._device.limits, stores_halves=self._options.precision == "float16")
        types = (value.type for value in (*graph.inputs.values(), *graph.outputs.values()))
        ports = list(map(Port, walk(graph, steps, partial(_lower, steps)), types, [*inputs, *outputs]))
        steps.release()
        return OpenclProgram(steps, ports[: len(inputs)], ports[len(inputs) :], self._memory, self._options.stop)

    def devices(self) -> list[dict[str, str | int]]:
        return [
            {
                "backend": "opencl" if device is self._device else f"opencl:{number}",
                "number": number,
                **device.description(),
            }
            for number, device in enumerate(all_devices())
        ]


def _lower(steps: Steps, op: Op, inputs: list[View], epilogue: Epilogue, _: Value) -> None:
    """Add the steps of an operator that `refusal` accepted. Views and formulas never get here."""
    match op:
        case Conv():
            gemm.add_conv(steps, op, inputs[0], inputs[1], epilogue)
        case MatMul():
            gemm.add_matmul(steps, op, inputs[0], inputs[1], epilogue)
        case Int4MatMul():
            gemm.add_int4_matmul(steps, op, inputs, epilogue)
        case ConvWeightGradient():
            gemm.add_weight_gradient(steps, op, inputs[0], inputs[1], epilogue)
        case Pool(function, window):
            windows.add_window(steps, function, windows.Image(inputs[0], window, epilogue.result.shape[:-1]), epilogue)
        case PoolChoice(window):
            windows.add_pool_choice(steps, window, inputs[0], epilogue)
        case Unpool():
            windows.add_unpool(steps, op, inputs, epilogue)
        case Reduce():
            reductions.add_reduce(steps, op, COPY, inputs, inputs[0].shape, epilogue)
        case ReduceOf(reduction, elements):
            reductions.add_reduce(steps, reduction, elements.formula, inputs, elements.result.shape, epilogue)
        case Softmax() | Standardize():
            reductions.add_rows(steps, op, inputs[0], epilogue)
        case Accumulate():
            reductions.add_accumulate(steps, op, inputs[0], epilogue)
        case Iota():
            indexing.add_iota(steps, epilogue)
        case Take(axis):
            indexing.add_take(steps, axis, inputs[0], inputs[1], epilogue.result)
        case Scatter():
            indexing.add_scatter(steps, op, inputs[0], inputs[1], inputs[2], epilogue.result)
        case ArgSort():
            indexing.add_sort(steps, op, inputs[0], epilogue.result)
        case Recurrence():
            add_recurrence(steps, op, inputs, epilogue.result)
        case Attention():
            add_attention(steps, op, inputs, epilogue)
        case NonMaxSuppression():
            add_nms(steps, op, inputs, epilogue.result)
        case _:
            raise AssertionError(f"{op} was accepted, but has no lowering")
