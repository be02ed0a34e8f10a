"""The graphs with which a C program trains. They count the steps and follow the schedule themselves."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from dunnock.backends.protocol import Options
from dunnock.ir.dims import Sizes
from dunnock.ir.errors import DunnockError, error
from dunnock.ir.graph import Graph
from dunnock.ir.types import FLOAT32, FLOAT64, INT64, Array, TensorType
from dunnock.ir.values import Value, apply, cast, where
from dunnock.ops.primitives.movement import Concat, Transpose, narrow, reshape, transpose
from dunnock.ops.primitives.sources import Input
from dunnock.passes.ordering import with_updates
from dunnock.runtime.binding import ShapesByName, Signature
from dunnock.runtime.compiled_graph import CompiledGraph
from dunnock.runtime.module_inputs import input_requirements
from dunnock.train.budget import Choice, Chooser
from dunnock.train.engine import SEED_STRIDE
from dunnock.train.frozen import lift_frozen
from dunnock.train.modes import BATCH
from dunnock.train.optimizers import Optimizer
from dunnock.train.schedules import formula_of
from dunnock.train.step import SETTINGS, Objective, StepGraphs, slot_name
from dunnock.train.variables import Variable

_TAKEN, _OWN_RATE = "(steps taken)", "(own rate)"


class _CountingGraphs(StepGraphs):
    def __init__(self, objective: Objective, optimizer: Optimizer, frozen: Collection[str], seed: int) -> None:
        super().__init__(objective, optimizer, frozen)
        self.mixes_samples = True  # No host is there to run micro-batches.
        self._seed = seed

    def graph(self, gradient_values: Sequence[Value], *, in_micro_batches: bool) -> Graph:
        graph = super().graph(gradient_values, in_micro_batches=False)
        taken, own_rate = Input(_TAKEN, TensorType(INT64, ()))(), Input(_OWN_RATE, TensorType(FLOAT32, ()))()
        scheduled = cast(formula_of(self._optimizer.learning_rate, cast(taken, FLOAT64)), FLOAT32)
        settings = {
            "(rate)": where(own_rate < 0, scheduled, own_rate),
            "(step)": cast(taken + 1, FLOAT64),
            "(draw)": apply("and", taken + self._seed * SEED_STRIDE % 2**32, 2**32 - 1),
        }
        outputs = graph.mapped(replacements={graph.inputs[name]: x for name, x in settings.items()}).outputs
        outputs[_TAKEN] = taken + cast(apply("equal", outputs["(loss)"] - outputs["(loss)"], 0), INT64)
        inputs = {name: value for name, value in graph.inputs.items() if name not in SETTINGS}
        counted = Graph(inputs | {_TAKEN: taken, _OWN_RATE: own_rate}, outputs)
        return with_updates(counted, counted.updates | {_TAKEN: _TAKEN})


def _getter(variables: Sequence[Variable]) -> Graph:
    parts = []
    for variable in variables:
        x = variable.input
        for op, shape in reversed(variable.moves):
            x = transpose(x, op.inverse) if isinstance(op, Transpose) else reshape(x, shape)
        parts.append(cast(reshape(x, [x.type.size]), FLOAT32))
    return Graph({slot_name(each, "weight"): each.input for each in variables}, {"weights": Concat(0)(*parts)})


def _setter(variables: Sequence[Variable]) -> Graph:
    flat = Input("weights", TensorType(FLOAT32, (sum(math.prod(each.stored_shape) for each in variables),)))()
    inputs, outputs, start = {"weights": flat}, {}, 0
    for variable in variables:
        x = reshape(narrow(flat, 0, start, size := math.prod(variable.stored_shape)), variable.stored_shape)
        for op, _ in variable.moves:
            x = op(x)
        inputs[name := slot_name(variable, "weight")], start = variable.input, start + size
        outputs[name] = cast(x, variable.input.dtype)
    return with_updates(Graph(inputs, outputs), {name: name for name in outputs})


@dataclass(frozen=True, kw_only=True)
class Snapshot:
    """A trainer as it stands. `model` shares the objective's variables, and `variables` are in the file's order."""

    objective: Objective
    model: Graph
    variables: Sequence[Variable]
    optimizer: Optimizer
    state: Mapping[str, Array]
    steps: int
    seed: int
    signature: Signature
    """Of all the data, by the names that a user gives their shapes under."""
    known: Mapping[str, int]
    most_bytes: int | None

    def _c_files(
        self, name: str, target: str, options: Options, shapes: ShapesByName | None, capacity: ShapesByName | None
    ) -> tuple[dict[str, bytes], int, int]:
        from dunnock.backends.cpu.backend import CpuBackend
        from dunnock.backends.cpu.jit.targets import named_target
        from dunnock.export.files import largest_sizes, without_numpy
        from dunnock.export.training import TrainingPrograms, training_files

        backends = [CpuBackend(replace(options, computes_in_float16=False), named_target(target))]
        sizes, open = largest_sizes(self.signature, self.known, shapes, capacity)
        sizes = input_requirements(self.objective.graph).check(Sizes({**sizes.symbols, BATCH: self.known[BATCH]}))
        objective, model, frozen = self._with_frozen_lifted()
        if any(value.dtype.kind == "T" for value in model.inputs.values()):
            raise error("the model takes text", "export a model that takes numbers")
        try:
            chooser = Chooser(
                _CountingGraphs(objective, self.optimizer, frozen, self.seed), backends, sizes, accumulates=False
            )
            step = self._chosen(chooser, sizes)
            graphs = {"run": model, "get_weights": _getter(self.variables), "set_weights": _setter(self.variables)}
            drafts = {key: (graph, CompiledGraph(graph, backends, is_draft=True)) for key, graph in graphs.items()}
            for compiled in (step.compiled, drafts["run"][1]):
                compiled.check_bounded("an export")
        except DunnockError as failure:
            raise DunnockError(*without_numpy(failure)) from None
        state = {key: array for key, array in self.state.items() if key in step.graph.inputs}
        programs = TrainingPrograms(
            drafts={"step": (step.graph, step.compiled), **drafts},
            state=state | {_TAKEN: np.array(self.steps, INT64), _OWN_RATE: np.array(-1, FLOAT32)},
            frozen=frozen,
            rate=_OWN_RATE,
            input_count=sum(key in model.inputs for key in objective.data),
            weights={variable.name: variable.stored_shape for variable in self.variables},
            largest=sizes,
            open=[BATCH, *(each for each in open if each != BATCH)],
        )
        return training_files(programs, name, target, options.threads)

    def _with_frozen_lifted(self) -> tuple[Objective, Graph, dict[str, Array]]:
        """In both graphs at once, so that the object holds each once."""
        graph = self.objective.graph
        ours = self.model.mapped(replacements={value: graph.inputs[name] for name, value in self.model.inputs.items()})
        both = graph.with_outputs(graph.outputs | {f"(model) {name}": x for name, x in ours.outputs.items()})
        both, frozen = lift_frozen(both, [], everywhere=True)
        inputs = {name: x for name, x in both.inputs.items() if name in self.model.inputs or name in frozen}
        model = Graph(inputs, {name: both.outputs[f"(model) {name}"] for name in ours.outputs})
        return (
            replace(self.objective, graph=both.with_outputs({n: both.outputs[n] for n in graph.outputs})),
            model,
            frozen,
        )

    def _chosen(self, chooser: Chooser, sizes: Sizes) -> Choice:
        if self.most_bytes is None:
            return chooser.unbounded(None, is_lean=False)
        held = sum(array.nbytes for name, array in self.state.items() if not name.startswith("sum "))
        return chooser.within(self.most_bytes, lambda choice: choice.plan(sizes).memory.total + held)
