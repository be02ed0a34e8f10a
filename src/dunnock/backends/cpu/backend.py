"""What the CPU back end accepts, and its road from a graph to a program."""

from __future__ import annotations

from dunnock.backends.cache import cache_folder
from dunnock.backends.cpu.lowering.graph import lower
from dunnock.backends.cpu.program import CpuProgram
from dunnock.backends.cpu.target import host_target
from dunnock.backends.lowering.support import refusal_of
from dunnock.backends.protocol import Options
from dunnock.ir.graph import Graph, Value


class CpuBackend:
    name = "cpu"

    def __init__(self, options: Options) -> None:
        self._threads, self._stop, self._target = options.threads, options.stop, host_target()

    def refusal(self, node: Value) -> str | None:
        return refusal_of(node)

    def compile(self, graph: Graph) -> CpuProgram:
        return CpuProgram(lower(graph, self._target.unit, self._threads), self._target, self._threads, self._stop)

    def devices(self) -> list[dict[str, str | int]]:
        target = self._target
        details = {
            "vectors": target.unit.name,
            "8-bit": target.unit.dot.value,
            "triple": target.triple,
            "kernel_cache": str(cache_folder()),
        }
        return [{"name": target.cpu, "threads": self._threads, **details}]
