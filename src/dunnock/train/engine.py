"""Holds the one copy of all that training changes, and runs steps and predictions on it."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace

import numpy as np

from dunnock.backends import pages
from dunnock.backends.protocol import Backend
from dunnock.backends.watching import Watch
from dunnock.ir.dims import Sizes
from dunnock.ir.errors import error
from dunnock.ir.graph import Graph
from dunnock.ir.types import Array
from dunnock.runtime.binding import Signature
from dunnock.runtime.compiled_graph import CompiledGraph, MemoryPlan, MemoryUse
from dunnock.runtime.module_inputs import input_requirements
from dunnock.runtime.program import Arena, CompiledProgram
from dunnock.train.budget import Choice, Chooser
from dunnock.train.front import Front, split_front
from dunnock.train.frozen import lift_frozen
from dunnock.train.interrupts import uninterrupted
from dunnock.train.modes import BATCH
from dunnock.train.optimizers import Optimizer
from dunnock.train.state import Memory, Swap
from dunnock.train.step import SETTINGS, Data, Objective, StepGraphs, slot_name

SEED_STRIDE = 0x9E3779B1
_PART_STRIDE = 0x7F4A7C15
_MOST_BUDGETED_FEATURE_BYTES = 1 << 16
"""Of one sample. A batch's features are held whole, which micro-batches cannot help."""


def _drop_compiler() -> None:
    """LLVM's code and what compiling freed would otherwise stay resident beside every step."""
    pages.drop_library("libllvmlite")
    pages.give_back()


class _Programs:
    """For one form of the labels. Each is compiled when it is first needed."""

    def __init__(self, objective: Objective, optimizer: Optimizer, frozen: Collection[str]) -> None:
        self.objective = objective
        self.signature = Signature({name: objective.graph.inputs[name].type for name in objective.data})
        self.requirements = input_requirements(objective.graph)
        self.graphs = StepGraphs(objective, optimizer, frozen)
        self.choice: Choice | None = None
        self.training: CompiledProgram | None = None
        self.prediction: tuple[list[str], CompiledProgram] | None = None

    def sizes(self, arrays: Sequence[Array]) -> Sizes:
        return self.signature.sizes({name: array.shape for name, array in zip(self.signature.inputs, arrays)})


class Engine:
    """The first axis of all data is the dimension `BATCH`. `state` starts as zeros, for the caller to fill.

    Where `inputs` names the data that are no labels, a frozen front may be split off. Steps then take its `features`.
    """

    def __init__(
        self,
        objective: Objective,
        optimizer: Optimizer,
        backends: Callable[[], Sequence[Backend]],
        batch_size: int,
        *,
        inputs: Collection[str] = (),
        most_bytes: int | None = None,
        seed: int = 0,
        micro_batch: int | None = None,
        swap: Swap | None = None,
    ) -> None:
        self.steps = 0
        self.variables = objective.variables
        self.home = swap or Memory()
        self._optimizer, self._backends, self._seed = optimizer, backends, seed
        self._batch_size, self._micro_batch, self._most_bytes = batch_size, micro_batch, most_bytes
        self._is_swapping = swap is not None
        self._requirements = input_requirements(objective.graph)
        self._sizes: Sizes | None = None
        self._arena = Arena()
        self._last_run: CompiledProgram | None = None
        if swap is not None:
            self._arena.watch(lambda *_: Watch(on_step=swap.release))
        limit = None if most_bytes is None else _MOST_BUDGETED_FEATURE_BYTES
        front, objective = (inputs and swap is None and split_front(objective, inputs, limit)) or (None, objective)
        graph, frozen = lift_frozen(objective.graph, [each.input for each in self.variables], everywhere=bool(swap))
        self._programs = [_Programs(replace(objective, graph=graph), optimizer, frozen)]
        self.front = None if front is None else Front(front, objective, backends(), self._arena)
        self._allocate(frozen)

    def _allocate(self, frozen: dict[str, Array]) -> None:
        types = {
            slot_name(variable, slot): variable.input.type
            for variable in self.variables
            for slot in (("weight",) if variable.is_statistic else self.lasting_slots)
        }
        sizes = [*(Sizes({})(type.nbytes) for type in types.values()), *(array.nbytes for array in frozen.values())]
        self.home.reserve(sum(sizes), len(sizes))
        self._state = {name: self.home.zeros(Sizes({}).shape(type.shape), type.dtype) for name, type in types.items()}
        self._frozen = {name: self.home.share(array) for name, array in frozen.items()}

    @property
    def state(self) -> dict[str, Array]:
        """Its arrays may be read and written until the next step."""
        self._turn_to(None)
        return self._state

    def _turn_to(self, program: CompiledProgram | None) -> None:
        """Only the program that ran last can have newer state on its device."""
        if self._last_run is not None and self._last_run is not program:
            self._last_run.recall()
        self._last_run = program

    @property
    def weights(self) -> dict[str, Array]:
        """The variables, by name, as `Variable.held` gives them."""
        return {variable.name: self.state[slot_name(variable, "weight")] for variable in self.variables}

    @property
    def lasting_slots(self) -> tuple[str, ...]:
        """What `state` carries from one step to the next, for each variable that trains."""
        return "weight", *self._optimizer._slots

    def prepare(self, sizes: Sizes) -> None:
        """Compiles the step for these sizes. Otherwise the first data's are used."""
        self._sizes = self._requirements.check(sizes)
        self._compile(self._programs[0], sizes, accumulates=False)

    def _compile(self, programs: _Programs, sizes: Sizes, *, accumulates: bool) -> Choice:
        if programs.choice is not None and programs.choice.accumulates >= accumulates:
            return programs.choice
        sizes = self._sizes or Sizes({**sizes.symbols, BATCH: self._batch_size})
        chooser = Chooser(
            programs.graphs, self._backends(), sizes, accumulates=accumulates, keeps=not self._is_swapping
        )
        if self._most_bytes is None:
            choice = chooser.unbounded(self._micro_batch, is_lean=self._is_swapping)
        else:
            choice = chooser.within(self._most_bytes, lambda each: self._memory(each, each.plan(sizes), sizes).total)
        sums = {name: x.type for name, x in choice.graph.inputs.items() if name in choice.graph.updates}
        sums = {name: type for name, type in sums.items() if name not in self._state}
        self.home.reserve(sum(sizes(type.nbytes) for type in sums.values()), len(sums))
        self._state |= {name: self.home.zeros(sizes.shape(type.shape), type.dtype) for name, type in sums.items()}
        choice.compiled.finish()
        del chooser
        _drop_compiler()
        programs.choice, programs.training = choice, CompiledProgram(choice.compiled, self._arena)
        return choice

    def memory(self, sizes: Sizes) -> MemoryUse:
        """Its weights include the variables and all that the optimiser keeps, or with swap, one layer's."""
        choice = self._compile(self._programs[0], sizes, accumulates=False)
        return self._memory(choice, choice.plan(sizes), sizes)

    def _memory(self, choice: Choice, plan: MemoryPlan, sizes: Sizes | None) -> MemoryUse:
        held = [Sizes({})(x.type.nbytes) for name, x in choice.graph.inputs.items() if name in choice.graph.updates]
        held += [array.nbytes for array in self._frozen.values()]
        resident = sum(sorted(held)[-len(self.lasting_slots) - choice.accumulates :] if self._is_swapping else held)
        use = replace(plan.memory, weights=plan.memory.weights + resident)
        if self.front is None or sizes is None:
            return use
        front, features = self.front.memory(sizes)
        larger = max(use, front, key=lambda each: each.activations + each.scratch)
        return replace(larger, weights=use.weights + front.weights, activations=larger.activations + features)

    def features(self, data: Data) -> Data:
        """The data as steps and predictions take it."""
        return data if self.front is None else self.front(data, self._batch_size)

    def _programs_for(self, data: Data) -> _Programs:
        first = self._programs[0]
        if data.keys() == first.signature.inputs.keys() or first.objective.variant is None:
            return first
        if len(self._programs) == 1:
            self._programs.append(_Programs(first.objective.variant(first.objective), self._optimizer, self._frozen))
        return self._programs[1]

    def count(self, data: Data) -> int:
        """How many terms its loss is the mean of."""
        return self._programs_for(data).objective.count(data)

    def _pieces(self, parts: Sequence[Data], *, accumulates: bool) -> Iterator[tuple[_Programs, dict[str, Array]]]:
        """The data of each run."""
        for data in parts:
            programs = self._programs_for(data)
            arrays = programs.signature.arrays(data)
            choice = self._compile(programs, programs.sizes(arrays), accumulates=accumulates)
            if not 0 < len(arrays[0]) <= self._batch_size:
                cause = f"the batch has {len(arrays[0])} samples"
                raise error(cause, f"give from 1 to {self._batch_size}, the trainer's batch_size")
            for start in range(0, len(arrays[0]), choice.micro_batch):
                own = (array[start : start + choice.micro_batch] for array in arrays)
                yield programs, dict(zip(programs.signature.inputs, own))

    @uninterrupted()
    def step(self, *parts: Data) -> float:
        """One update, on a batch whose parts may differ in shape. Gives the mean loss before it."""
        pieces = list(self._pieces(parts, accumulates=len(parts) > 1))
        counts = [programs.objective.count(data) for programs, data in pieces]
        rate, draw = self._optimizer._rate(self.steps), self._seed * SEED_STRIDE + self.steps
        arrays, loss = self._frozen | self._state, 0.0
        for number, (programs, data) in enumerate(pieces):
            assert programs.choice is not None and programs.training is not None
            share, own_draw = counts[number] / max(sum(counts), 1), (draw + number * _PART_STRIDE) % 2**32
            numbers = (rate, self.steps + 1, own_draw, share, number == 0, number == len(pieces) - 1)
            arrays |= data | {name: np.array(x, dtype) for x, (name, dtype) in zip(numbers, SETTINGS.items())}
            inputs = [arrays[name] for name in programs.choice.graph.inputs]
            loss += float(self._run(programs, programs.training, inputs)[0]) * share
            if not math.isfinite(loss):
                raise error(
                    f"the loss turned {loss} at step {self.steps + 1}, which changed no weight",
                    "lower the learning rate, clip the gradients, or look for NaN in the data",
                )
        self.steps += 1
        return loss

    def predict(self, data: Data) -> dict[str, Array]:
        """What the objective reports, and "(loss)", as in inference: with stored statistics, and no dropout."""
        rows, counts = [], []
        for programs, piece in self._pieces([data], accumulates=False):
            objective, graph = programs.objective, programs.objective.graph
            if programs.prediction is None:
                outputs = {**objective.report(graph.outputs), "(loss)": objective.loss(graph.outputs)[0]}
                compiled = CompiledGraph(Graph(graph.inputs, outputs), self._backends())
                programs.prediction = list(outputs), CompiledProgram(compiled, self._arena)
            names, program = programs.prediction
            arrays = piece | self._frozen | self._state
            rows.append(self._run(programs, program, [arrays[name] for name in graph.inputs]))
            counts.append(objective.count(piece))
        *reported, losses = zip(*rows)
        loss = np.average(losses, weights=counts if any(counts) else None)
        return dict(zip(names, [*map(np.concatenate, reported), np.asarray(loss)]))

    def _run(self, programs: _Programs, program: CompiledProgram, inputs: Sequence[Array]) -> list[Array]:
        data = inputs[: len(programs.signature.inputs)]
        key = tuple(array.shape for array in data)
        self._turn_to(program)
        outputs = program.run(inputs, key, lambda: self._planned(programs, program, programs.sizes(data)))
        self.home.release()
        return outputs

    def _planned(self, programs: _Programs, program: CompiledProgram, sizes: Sizes) -> Sizes:
        """A plan is for a whole micro-batch and leaves no room to grow, so that `memory` is all that a step takes."""
        programs.requirements.check(sizes)
        if program.holds(sizes):
            return sizes
        assert programs.choice is not None
        whole = Sizes({**sizes.symbols, BATCH: programs.choice.micro_batch})
        plan = program.compiled.plan(whole)
        if self._most_bytes is None and program.plan is not None:
            room = {need: max(size, program.plan.capacity[need]) for need, size in plan.capacity.items()}
            plan = program.compiled.plan(whole, room)
        if self._most_bytes is not None:
            needed = self._memory(programs.choice, programs.choice.plan(sizes), self._sizes).total
            if needed > self._most_bytes:
                raise error(
                    f"inputs of these sizes need {needed:,} bytes, beyond the budget of {self._most_bytes:,}",
                    "give the trainer the largest sizes, in shapes=",
                )
        program.adopt(plan)
        return sizes
