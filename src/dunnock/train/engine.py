"""Holds the one copy of all that training changes, and runs steps and predictions on it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np

from dunnock.backends import pages
from dunnock.backends.protocol import Backend
from dunnock.ir.dims import Sizes
from dunnock.ir.errors import error
from dunnock.ir.graph import Graph
from dunnock.ir.types import Array
from dunnock.runtime.binding import Signature
from dunnock.runtime.compiled_graph import CompiledGraph, MemoryUse
from dunnock.runtime.module_inputs import input_requirements
from dunnock.runtime.program import Arena, CompiledProgram
from dunnock.train import budget
from dunnock.train.interrupts import uninterrupted
from dunnock.train.modes import BATCH
from dunnock.train.optimizers import Optimizer
from dunnock.train.step import SETTINGS, Objective, StepGraphs, slot_name

_SMALLEST_MAPPED_BYTES = 1 << 16
_SEED_STRIDE = 0x9E3779B1


def _zeros(shape: tuple[int, ...], dtype: np.dtype[np.generic]) -> Array:
    size = int(np.prod(shape)) * dtype.itemsize
    return pages.allocate(size).view(dtype).reshape(shape) if size >= _SMALLEST_MAPPED_BYTES else np.zeros(shape, dtype)


class Engine:
    """The first axis of all data is the dimension `BATCH`. `state` starts as zeros, for the caller to fill."""

    def __init__(
        self,
        objective: Objective,
        optimizer: Optimizer,
        backends: Sequence[Backend],
        sizes: Sizes,
        most_bytes: int | None = None,
        seed: int = 0,
        micro_batch: int | None = None,
    ) -> None:
        self.objective, self.steps, self._optimizer, self._seed = objective, 0, optimizer, seed
        self._backends, self._most_bytes = backends, most_bytes
        self._requirements = input_requirements(objective.graph)
        self._requirements.check(sizes)
        self._choice = budget.choose(StepGraphs(objective, optimizer, sizes), backends, sizes, most_bytes, micro_batch)
        self.signature = Signature({name: objective.graph.inputs[name].type for name in objective.data})
        held = list(self._choice.graph.inputs.items())[len(objective.data) + len(SETTINGS) :]
        self.state = {name: _zeros(sizes.shape(value.shape), value.dtype) for name, value in held}
        self._arena = Arena()
        self._training = CompiledProgram(self._choice.compiled, self._arena)
        self._prediction: CompiledProgram | None = None

    @property
    def weights(self) -> dict[str, Array]:
        """The variables, by name, as `Variable.held` gives them."""
        return {variable.name: self.state[slot_name(variable, "weight")] for variable in self.objective.variables}

    @property
    def lasting_slots(self) -> tuple[str, ...]:
        """What `state` carries from one step to the next, for each variable that trains."""
        return "weight", *self._optimizer._slots

    def memory(self, sizes: Sizes) -> MemoryUse:
        return self._choice.memory(sizes)

    @uninterrupted()
    def step(self, data: Mapping[str, Array]) -> float:
        """One update. Gives the mean loss before it."""
        arrays = self.signature.arrays(data)
        self._sizes(arrays)
        count, micro_batch, loss = len(arrays[0]), self._choice.micro_batch, 0.0
        if not count or (count > micro_batch and not any(name.startswith("sum ") for name in self.state)):
            raise error(f"the batch has {count} samples", f"give from 1 to {micro_batch}, the trainer's batch_size")
        rate, draw = self._optimizer._rate(self.steps), (self._seed * _SEED_STRIDE + self.steps) % 2**32
        for start in range(0, count, micro_batch):
            own = [array[start : start + micro_batch] for array in arrays]
            share = len(own[0]) / count
            numbers = (rate, self.steps + 1, draw, share, start == 0, start + micro_batch >= count)
            settings = [np.array(number, dtype) for number, dtype in zip(numbers, SETTINGS.values())]
            loss += float(self._run(self._training, own, [*settings, *self.state.values()])[0]) * share
            if not np.isfinite(loss):
                raise error(
                    f"the loss turned {loss} at step {self.steps + 1}, which changed no weight",
                    "lower the learning rate, clip the gradients, or look for NaN in the data",
                )
        self.steps += 1
        return loss

    def predict(self, data: Mapping[str, Array]) -> dict[str, Array]:
        """The objective's outputs and "(loss)", as in inference: with stored statistics, and no dropout."""
        graph, arrays = self.objective.graph, self.signature.arrays(data)
        names = [*graph.outputs, "(loss)"]
        if self._prediction is None:
            outputs = graph.outputs | {"(loss)": self.objective.loss(graph.outputs)[0]}
            self._prediction = CompiledProgram(CompiledGraph(Graph(graph.inputs, outputs), self._backends), self._arena)
        self._sizes(arrays)
        count, micro_batch, weights = len(arrays[0]), self._choice.micro_batch, list(self.weights.values())
        pieces = [
            [array[start : start + micro_batch] for array in arrays] for start in range(0, max(count, 1), micro_batch)
        ]
        *outputs_by_piece, losses = zip(*(self._run(self._prediction, own, weights) for own in pieces))
        loss = np.average(losses, weights=[max(len(own[0]), 1) for own in pieces])
        return dict(zip(names, [*map(np.concatenate, outputs_by_piece), np.asarray(loss)]))

    def _sizes(self, arrays: Sequence[Array]) -> Sizes:
        return self.signature.sizes({name: array.shape for name, array in zip(self.signature.inputs, arrays)})

    def _run(self, program: CompiledProgram, data: Sequence[Array], others: Sequence[Array]) -> list[Array]:
        key = tuple(array.shape for array in data)
        return program.run([*data, *others], key, lambda: self._planned(program, self._sizes(data)))

    def _planned(self, program: CompiledProgram, sizes: Sizes) -> Sizes:
        """A plan is for a whole micro-batch and leaves no room to grow, so that `memory` is all that a step takes."""
        self._requirements.check(sizes)
        if program.holds(sizes):
            return sizes
        if self._most_bytes is not None and (needed := self.memory(sizes).total) > self._most_bytes:
            raise error(
                f"inputs of these sizes need {needed:,} bytes, beyond the budget of {self._most_bytes:,}",
                "give the trainer the largest sizes, in shapes=",
            )
        program.adopt(program.compiled.plan(Sizes({**sizes.symbols, BATCH: self._choice.micro_batch})))
        return sizes
