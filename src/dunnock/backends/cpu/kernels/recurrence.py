"""A recurrent layer. The loop over time is inside the kernel, so its length may change from run to run."""

from __future__ import annotations

from dataclasses import dataclass

from dunnock.backends.cpu.codegen.builder import Builder
from dunnock.backends.cpu.codegen.memory import Pointer, operand, scratch
from dunnock.backends.cpu.gemm.micro_kernel import UNROLL, Accumulators, Tile
from dunnock.backends.cpu.kernels.base import Kernel
from dunnock.backends.cpu.kernels.output import render_formula
from dunnock.ir import dims
from dunnock.ir.dims import Dim, Shape
from dunnock.ir.types import FLOAT32
from dunnock.ops.primitives.recurrence import Phase


@dataclass(frozen=True)
class RecurrenceKernel(Kernel):
    """A task is one sample. The slots are the dense result, the gates, the dense initial states and parameters, and
    then each phase's weights as panels.
    """

    phases: tuple[Phase, ...]
    tile: Tile
    shape: Shape
    """Of the result."""
    gate_count: int
    gate_strides: Shape
    parameter_count: int

    def _panels(self, phase: Phase) -> Dim:
        return dims.ceil_div(phase.gates * self.shape[3], self.tile.columns)

    @property
    def tasks(self) -> Dim:
        return self.shape[1]

    @property
    def work(self) -> Dim:
        return self.shape[0] * self.shape[1] * self.shape[3] * sum(map(self._panels, self.phases)) * self.tile.vectors

    @property
    def scratch_bytes(self) -> Dim:
        return dims.maximum(*map(self._panels, self.phases)) * self.tile.columns * FLOAT32.itemsize

    def emit(self, k: Builder) -> None:
        steps, samples, _, units = self.shape
        count = sum(len(phase.updates) for phase in self.phases)
        history, gates, initial, parameters = (operand(k, slot, FLOAT32) for slot in range(4))
        for sample in k.tasks(self.tasks):
            for step in k.loop(steps):
                now = history + (step * samples + sample) * count * units
                before = (now + -samples * count * units).unless(dims.equal(step, 0), initial + sample * count * units)
                states = [before + state * units for state in range(count)]
                start = gates + (step * self.gate_strides[0] + sample * self.gate_strides[1])
                inputs = [start + gate * self.gate_strides[2] for gate in range(self.gate_count)]
                settings = [parameters + number * units for number in range(self.parameter_count)]
                for slot, phase in enumerate(self.phases, start=4):
                    products = self._multiply(k, phase, states[phase.source], operand(k, slot, FLOAT32))
                    for update in phase.updates:
                        sources, updated = [*inputs, *products, *states, *settings], now + update.state * units
                        for unit, size in k.vectors(units):
                            loaded = [(source + unit).load(size) for source in sources]
                            (updated + unit).store(render_formula(k, update.formula, loaded), size)
                        states[update.state] = updated

    def _multiply(self, k: Builder, phase: Phase, state: Pointer, weights: Pointer) -> list[Pointer]:
        units, columns = self.shape[3], self.tile.columns
        for panel in k.loop(self._panels(phase)):
            sums = Accumulators(k, 1, self.tile.vectors)
            sums.accumulate([state], 1, weights + panel * units * columns, units, None, UNROLL)
            sums.store(scratch(k) + panel * columns, 0)
        return [scratch(k) + gate * units for gate in range(phase.gates)]
