"""A compiled NNTrainer model: its weights and progress, and the epochs of a run."""

from __future__ import annotations

import math
import os
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from dunnock.api.model import checked_options
from dunnock.backends.pages import drop_if_mapped
from dunnock.backends.protocol import Backend
from dunnock.backends.registry import create_backends
from dunnock.formats.nntrainer.description import Description
from dunnock.formats.nntrainer.network import as_input, build_network
from dunnock.formats.nntrainer.weight_file import Progress, read_weights, write_weights
from dunnock.formats.nntrainer.weights import Weight, initial_values
from dunnock.ir.errors import error, quoted
from dunnock.ir.graph import Graph
from dunnock.ir.types import Array
from dunnock.ir.values import Value, constant
from dunnock.ops.primitives.movement import Reshape, Transpose
from dunnock.runtime.binding import Signature
from dunnock.train.exporting import Snapshot
from dunnock.train.modes import BATCH
from dunnock.train.nntrainer.data import Source
from dunnock.train.nntrainer.objective import objective_of
from dunnock.train.nntrainer.rules import optimizer_of
from dunnock.train.nntrainer.run import Run, Score
from dunnock.train.state import Memory, Swap
from dunnock.train.step import slot_name


@dataclass(frozen=True)
class Epoch:
    number: int
    total: int
    loss: float
    validation: Score | None

    def __str__(self) -> str:
        line, score = f"#{self.number}/{self.total} - Training Loss: {self.loss:g}", self.validation
        return (
            line if score is None else f"{line} >> [ Accuracy: {score.accuracy:g}% - Validation Loss : {score.loss:g} ]"
        )


class Learner:
    """`description` may change between runs, so long as the weights keep their shapes."""

    def __init__(self, description: Description) -> None:
        self.description, self.network = description, build_network(description, BATCH)
        if description.optimizer is None:
            raise error("the model has no optimizer", "add an [Optimizer] section; dunnock.load runs a model without")
        self._optimizer = description.optimizer
        optimizer_of(self._optimizer, description.schedule)
        self.arrays, self.progress = initial_values(self.network.weights, self._keeper()), Progress()
        self.last: Epoch | None = None

    def _swap(self) -> Swap | None:
        """With `fsu` or `memory_swap`, the file that all weights and moments then live in."""
        settings = self.description.settings
        if (key := next((key for key in ("fsu", "memory_swap") if settings[key]), None)) is None:
            return None
        return Swap(settings[f"{key}_path"] or ".")

    def _keeper(self, copies: int = 1) -> Callable[[Array], Array]:
        home = self._swap() or Memory()
        home.reserve(copies * sum(weight.nbytes for weight in self.network.weights), copies * len(self.network.weights))
        return home.share

    def load(self, path: Path) -> None:
        """A file that is refused changes nothing."""
        is_adam = self._optimizer.type == "adam"
        self.arrays, self.progress = read_weights(
            path, list(self.network.weights), with_moments=is_adam, keep=self._keeper(3)
        )

    def save(self, path: Path) -> None:
        is_adam = self._optimizer.type == "adam"
        write_weights(
            path, list(self.network.weights), self.arrays, self.progress, is_adam=is_adam, done=drop_if_mapped
        )

    def prepare(self, sources: Mapping[str, Source]) -> None:
        """Takes up changes to the description, and refuses what is wrong with it before any data is read."""
        network = build_network(self.description, BATCH)
        if {w.name: w.shape for w in network.weights} != {w.name: w.shape for w in self.network.weights}:
            raise error("the shapes of the weights have changed since compiling", "restore the layers' properties")
        self.network = network
        if not network.heads:
            raise error("the model has no loss", "give it 'loss = mse' or 'loss = cross'")
        if "train" not in sources:
            raise error("the model has no training data", "add a [train_set] section, or give it a dataset")
        for key in ("save_path", "save_best_path"):
            path = self.description.settings[key]
            if path is not None and (os.path.isdir(path) or not os.path.isdir(path.absolute().parent)):
                raise error(f"{key} is {str(path)!r}, where no file can be", "name a file in a folder that exists")

    def run(
        self,
        sources: Mapping[str, Source],
        report: Callable[[Epoch], None],
        *,
        threads: int | None = None,
        backends: Sequence[str] = ("cpu", "reference"),
        most_bytes: int | None = None,
    ) -> Score | None:
        """After `prepare`. Gives the score on the test data, if there is any."""
        settings = self.description.settings
        if ignored := self.description.ignored:
            warnings.warn(f"{quoted(ignored)} has no effect there: move it to, or add, an [Optimizer]", stacklevel=2)
        progress = self.progress if settings["continue_train"] else Progress()
        start = partial(self._start, create_backends(backends, checked_options(threads, "float32")), most_bytes)
        best = Score(math.inf, 0.0)
        best_path = settings["save_best_path"]
        resumes_best = progress.epochs > 0 and "valid" in sources and best_path is not None
        if resumes_best and best_path.exists():
            # The file holds no score, so a run that resumes measures it again.
            run = start(*read_weights(best_path, list(self.network.weights), with_moments=False, keep=self._keeper()))
            best = run.evaluate(next(sources["valid"].passes(run.batch, None)))
            del run
        run = start(self.arrays, progress)
        passes = {
            part: source.passes(run.batch, progress.epochs if part == "train" else None)
            for part, source in sources.items()
        }
        self.progress = progress

        def validate() -> Score:
            nonlocal best
            score = run.evaluate(next(passes["valid"]))
            if (score.accuracy, -score.loss) > (best.accuracy, -best.loss):
                best = score
                self._keep("save_best_path")
            return score

        if resumes_best:
            validate()  # The run may have been stopped while it judged these weights.
        for number in range(progress.epochs + 1, settings["epochs"] + 1):
            self.last = Epoch(number, settings["epochs"], run.train(next(passes["train"])), None)
            progress.epochs = number
            self._keep("save_path")
            if "valid" in passes:
                self.last = replace(self.last, validation=validate())
            report(self.last)
        return run.evaluate(next(passes["test"])) if "test" in passes else None

    def _start(
        self, backends: Sequence[Backend], most_bytes: int | None, arrays: dict[str, Array], progress: Progress
    ) -> Run:
        return Run(
            build_network(self.description, BATCH, partial(_value_of, arrays)),
            arrays,
            progress,
            optimizer_of(self._optimizer, self.description.schedule),
            backends,
            decays_apart=self._optimizer.type == "adamw",
            most_bytes=most_bytes,
            swap=self._swap(),
        )

    def snapshot(self) -> Snapshot:
        """For `export_c`, with the INI's own loss, optimiser and batch size."""
        network = build_network(self.description, BATCH, partial(_value_of, self.arrays))
        if not network.heads or any(head.node.layer.type == "centroid_knn" for head in network.heads.values()):
            raise error("the model has no loss that gradients train", "give it 'loss = mse' or 'loss = cross'")
        objective = objective_of(network, decays_apart=self._optimizer.type == "adamw")
        optimizer = optimizer_of(self._optimizer, self.description.schedule)
        weights, state, variables = {weight.name: weight for weight in network.weights}, dict[str, Array](), []
        for variable in objective.variables:
            weight = weights[variable.name]
            moments = self.progress.moments.get(weight.name) or [weight.zeros() for _ in optimizer._slots]
            state |= {slot_name(variable, slot): x for slot, x in zip(optimizer._slots, moments)}
            state[slot_name(variable, "weight")] = self.arrays[weight.name]
            turned = tuple(weight.shape[axis] for axis in weight.order)
            moves = (Transpose(weight.order), weight.shape), (Reshape(weight.used_shape), turned)
            variables.append(replace(variable, moves=moves))
        held = {slot_name(variable, "weight"): variable.input for variable in variables}
        return Snapshot(
            objective=objective,
            model=Graph(network.inputs | held, network.outputs),
            variables=variables,
            optimizer=optimizer,
            state=state,
            steps=self.progress.steps if self.description.settings["continue_train"] else 0,
            seed=0,
            signature=Signature({name: value.type for name, value in network.inputs.items()}),
            known=network.sizes.symbols,
            most_bytes=None,
        )

    def _keep(self, key: str) -> None:
        if (path := self.description.settings[key]) is None:
            return
        # A step can ruin the weights though the loss before it was finite.
        if not all(map(_is_finite, self.arrays.values())):
            cause = f"the weights turned NaN or infinite, so {str(path)!r} is left as it was"
            raise error(cause, "lower the learning rate, clip the gradients, or look for NaN in the data")
        self.save(path)


def _is_finite(array: Array) -> bool:
    is_finite = math.isfinite(array.min()) and math.isfinite(array.max())
    drop_if_mapped(array)
    return is_finite


def _value_of(arrays: Mapping[str, Array], weight: Weight) -> Value:
    return as_input(weight) if weight.is_trained or weight.is_statistic else constant(arrays[weight.name])
