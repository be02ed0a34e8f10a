"""What the CPU back end accepts, and its road from a graph to a program."""

from __future__ import annotations

from functools import partial

from dunnock.backends.cache import cache_folder
from dunnock.backends.cpu.jit.linking import link
from dunnock.backends.cpu.jit.targets import host_target
from dunnock.backends.cpu.lowering.attention import attention_refusal
from dunnock.backends.cpu.lowering.blocks import block_matmul_refusal
from dunnock.backends.cpu.lowering.graph import lower
from dunnock.backends.cpu.program import CpuProgram
from dunnock.backends.cpu.target import Target
from dunnock.backends.lowering.support import refusal_of
from dunnock.backends.protocol import Options
from dunnock.ir.graph import Graph
from dunnock.ir.types import FLOAT32
from dunnock.ir.values import Value
from dunnock.ops.composites.attention import Attention
from dunnock.ops.composites.block_matmul import BlockMatMul, TransposedBlockMatMul
from dunnock.ops.primitives.nms import NonMaxSuppression


class CpuBackend:
    name = "cpu"

    def __init__(self, options: Options, target: Target | None = None) -> None:
        """A program for another `target` than the host can only be exported or stored."""
        self._options, self._target = options, target or host_target()

    @property
    def can_overflow(self) -> bool:
        """Whether a run may raise `HalfOverflow`."""
        options = self._options
        return options.precision == "float16" and options.computes_in_float16 and self._target.unit.has_half_arithmetic

    def refusal(self, node: Value) -> str | None:
        if isinstance(node.op, NonMaxSuppression) and node.inputs[0].dtype == FLOAT32:
            return None
        if isinstance(node.op, Attention):
            return attention_refusal(node.op, node)
        if isinstance(node.op, BlockMatMul):
            return block_matmul_refusal(node.op, node)
        if isinstance(node.op, TransposedBlockMatMul):
            return block_matmul_refusal(node.op.product, node)
        return refusal_of(node)

    def compile(self, graph: Graph) -> CpuProgram:
        options, target = self._options, self._target
        precision = "float32" if options.precision == "float16" and not self.can_overflow else options.precision
        lowered = lower(graph, target.unit, options.threads, precision)
        return CpuProgram(lowered, target.unit, options, partial(link, target))

    def devices(self) -> list[dict[str, str | int]]:
        target = self._target
        details = {
            "vectors": target.unit.name,
            "8-bit": target.unit.dot.value,
            "features": ", ".join(target.features_in_use),
            "triple": target.triple,
            "kernel_cache": cache_folder(),
        }
        return [{"name": target.cpu, "threads": self._options.threads, **details}]
