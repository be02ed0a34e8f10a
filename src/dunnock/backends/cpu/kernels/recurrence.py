"""A recurrent layer. The loop over time is inside the kernel, so its length may change from run to run."""

from __future__ import annotations

from dataclasses import dataclass

from dunnock.backends.cpu.codegen.builder import Builder
from dunnock.backends.cpu.codegen.memory import Pointer, operand, scratch
from dunnock.backends.cpu.codegen.vectors import literal
from dunnock.backends.cpu.gemm.accumulators import UNROLL
from dunnock.backends.cpu.gemm.micro_kernel import MicroKernel, Panel, Tile
from dunnock.backends.cpu.kernels.base import Kernel
from dunnock.backends.cpu.kernels.output import render_formula
from dunnock.backends.cpu.kernels.reduction import standardizer
from dunnock.ir import dims
from dunnock.ir.dims import Dim, Shape
from dunnock.ir.types import FLOAT32, UINT8
from dunnock.ops.primitives.recurrence import Phase, Update


@dataclass(frozen=True)
class RecurrenceKernel(Kernel):
    """A task takes `share` samples through every step. If the tile has as many rows, they load the weights once.

    The slots are the dense result, the gates, the dense initial states and parameters, and
    then each phase's weights as panels.
    """

    phases: tuple[Phase, ...]
    tile: Tile
    share: Dim
    shape: Shape
    """Of the result."""
    gate_count: int
    gate_strides: Shape
    parameter_count: int
    micros: tuple[MicroKernel, ...]
    """For each phase."""

    def _panels(self, phase: Phase) -> Dim:
        return dims.ceil_div(columns_of(phase, self.shape[3]), self.tile.columns)

    @property
    def _row_length(self) -> Dim:
        """Of one sample's products, in scratch."""
        return dims.maximum(*map(self._panels, self.phases)) * self.tile.columns

    @property
    def tasks(self) -> Dim:
        return dims.ceil_div(self.shape[1], self.share)

    @property
    def work(self) -> Dim:
        return self.shape[0] * self.shape[1] * self.shape[3] * sum(map(self._panels, self.phases)) * self.tile.vectors

    @property
    def scratch_bytes(self) -> Dim:
        return self.tile.rows * self._row_length * FLOAT32.itemsize

    def emit(self, k: Builder) -> None:
        steps, samples, _, units = self.shape
        count = sum(len(phase.updates) for phase in self.phases)
        history, gates, initial, parameters = (operand(k, slot, FLOAT32) for slot in range(4))
        for task in k.tasks(self.tasks):
            first = k.hold(task * self.share)
            rows = 1 if self.share == 1 else k.hold(dims.minimum(self.share, samples - first))
            for step in k.loop(steps):
                now = history + (step * samples + first) * count * units
                before = (now + -samples * count * units).unless(dims.equal(step, 0), initial + first * count * units)
                states = [before + state * units for state in range(count)]
                settings = [parameters + number * units for number in range(self.parameter_count)]
                for number, phase in enumerate(self.phases):
                    self._multiply(k, number, states[phase.source], rows, count * units)
                    for update in phase.updates:
                        updated = now + update.state * units
                        for row in k.loop(rows):
                            start = gates + (step * self.gate_strides[0] + (first + row) * self.gate_strides[1])
                            sources = [
                                *(start + gate * self.gate_strides[2] for gate in range(self.gate_count)),
                                *(scratch(k) + (row * self._row_length + gate * units) for gate in range(phase.gates)),
                                *(state + row * count * units for state in states),
                                *settings,
                            ]
                            self._update(k, update, phase.width or units, sources, updated + row * count * units)
                        states[update.state] = updated

    def _multiply(self, k: Builder, number: int, state: Pointer, rows: Dim, stride: Dim) -> None:
        """Into scratch. A panel suits one row, so several rows take it in strips that fit the registers."""
        phase, tile, micro = self.phases[number], self.tile, self.micros[number]
        depth = phase.depth or self.shape[3]
        is_full = dims.equal(rows, tile.rows) if tile.rows > 1 else 0
        strip = (k.unit.registers - 1) // (tile.rows + 1)
        for place in k.loop(self._panels(phase)):
            panel = operand(k, 4 + number, UINT8) + place * micro.panel_bytes(Panel(tile, 1, depth))
            weights, products = panel + micro.header_bytes * tile.columns, scratch(k) + place * tile.columns
            for _ in k.when(is_full):
                for vector in range(0, tile.vectors, strip):
                    column = vector * tile.lanes
                    header = panel + column * micro.header_bytes
                    sums = micro.accumulators(k, tile.rows, min(strip, tile.vectors - vector), header)
                    for unit in k.loop(depth):
                        elements = [state + (row * stride + unit) for row in range(tile.rows)]
                        sums.accumulate(
                            elements, 1, weights + (unit * tile.columns + column) * micro.step_bytes, 1, None, 1
                        )
                    sums.store(products + column, self._row_length)
            for row in k.loop(rows * (1 - is_full)):
                sums = micro.accumulators(k, 1, tile.vectors, panel)
                sums.accumulate([state + row * stride], 1, weights, depth, None, UNROLL)
                sums.store(products + row * self._row_length, 0)

    def _update(self, k: Builder, update: Update, width: Dim, sources: list[Pointer], state: Pointer) -> None:
        for unit, size in k.vectors(width):
            loaded = [(source + unit).load(size) for source in sources]
            (state + unit).store(render_formula(k, update.formula, loaded), size)
        if update.epsilon is not None:
            standardized = standardizer(k, width, update.epsilon, lambda unit, size: (state + unit).load(size))
            for unit, size in k.vectors(width):
                (state + unit).store(standardized(unit, size), size)
        for unit, size in k.vectors(self.shape[3] - width):
            (state + (width + unit)).store(literal(k, 0, FLOAT32), size)


def columns_of(phase: Phase, units: Dim) -> Dim:
    """How many of its weights' columns a phase needs."""
    return (phase.gates - 1) * units + (phase.width or units)
