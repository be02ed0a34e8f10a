"""A recurrent layer. The loop over time is inside the kernel, so its length may change from run to run."""

from __future__ import annotations

from dataclasses import dataclass

from dunnock.backends.cpu.codegen.builder import Builder, block_length
from dunnock.backends.cpu.codegen.memory import Pointer, operand, scratch
from dunnock.backends.cpu.codegen.vectors import literal
from dunnock.backends.cpu.gemm.micro_kernel import BYTES_PER_WORD, UNROLL, Accumulators, Int8WeightAccumulators, Tile
from dunnock.backends.cpu.kernels.base import Kernel
from dunnock.backends.cpu.kernels.output import render_formula
from dunnock.backends.cpu.kernels.reduction import standardizer
from dunnock.ir import dims
from dunnock.ir.dims import Dim, Shape
from dunnock.ir.types import FLOAT32
from dunnock.ops.primitives.recurrence import Phase, Update


@dataclass(frozen=True)
class RecurrenceKernel(Kernel):
    """A task takes as many samples as the tile has rows through every step.

    The slots are the dense result, the gates, the dense initial states and parameters, and
    then each phase's weights as panels.
    """

    phases: tuple[Phase, ...]
    tile: Tile
    shape: Shape
    """Of the result."""
    gate_count: int
    gate_strides: Shape
    parameter_count: int
    has_byte_weights: tuple[bool, ...]
    """For each phase."""

    def _panels(self, phase: Phase) -> Dim:
        return dims.ceil_div(columns_of(phase, self.shape[3]), self.tile.columns)

    @property
    def _row_length(self) -> Dim:
        """Of one sample's products, in scratch."""
        return dims.maximum(*map(self._panels, self.phases)) * self.tile.columns

    @property
    def tasks(self) -> Dim:
        return dims.ceil_div(self.shape[1], self.tile.rows)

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
            first = task * self.tile.rows
            rows = k.hold(block_length(samples, self.tile.rows, first))
            for step in k.loop(steps):
                now = history + (step * samples + first) * count * units
                before = (now + -samples * count * units).unless(dims.equal(step, 0), initial + first * count * units)
                states = [before + state * units for state in range(count)]
                settings = [parameters + number * units for number in range(self.parameter_count)]
                for number, phase in enumerate(self.phases):
                    # The rows that a last task lacks repeat one that it has.
                    offsets = (dims.minimum(row, rows - 1) * count * units for row in range(self.tile.rows))
                    self._multiply(k, number, [states[phase.source] + offset for offset in offsets])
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

    def _multiply(self, k: Builder, number: int, states: list[Pointer]) -> None:
        phase, tile, weights = self.phases[number], self.tile, operand(k, 4 + number, FLOAT32)
        depth = phase.depth or self.shape[3]
        for panel in k.loop(self._panels(phase)):
            if self.has_byte_weights[number]:
                scales = weights + panel * (tile.columns + depth * tile.columns // BYTES_PER_WORD)
                sums: Accumulators = Int8WeightAccumulators(k, tile.rows, tile.vectors, scales)
                start = scales + tile.columns
            else:
                sums = Accumulators(k, tile.rows, tile.vectors)
                start = weights + panel * depth * tile.columns
            sums.accumulate(states, 1, start, depth, None, UNROLL)
            sums.store(scratch(k) + panel * tile.columns, self._row_length)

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
