"""One run's engine and batch, which are freed when it ends."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from dunnock.backends.pages import drop_if_mapped
from dunnock.backends.protocol import Backend
from dunnock.formats.nntrainer.network import Network
from dunnock.formats.nntrainer.weight_file import Progress
from dunnock.ir.errors import error
from dunnock.ir.limits import check_fits
from dunnock.ir.types import FLOAT32, Array
from dunnock.train.engine import Engine
from dunnock.train.modes import BATCH
from dunnock.train.nntrainer.data import Batch
from dunnock.train.nntrainer.objective import PREDICTION, label_name, objective_of
from dunnock.train.optimizers import Optimizer
from dunnock.train.state import Swap
from dunnock.train.step import slot_name

_LEAST_PART_BYTES = 8 << 20
_PART_BYTES_PER_WEIGHT_BYTE = 8


@dataclass(frozen=True)
class Score:
    """`accuracy` is a percentage."""

    loss: float
    accuracy: float

    def as_test(self) -> str:
        return f"Evaluation with test data: [ Accuracy: {self.accuracy:g}% - Loss : {self.loss:g} ]"


def _micro_batch_size(network: Network) -> int | None:
    """Micro-batches need a sum for each weight, which repays itself where results dwarf the weights."""
    if network.mixes_samples or any(h.node.layer.type == "constant_derivative" for h in network.heads.values()):
        return None
    results = sum(network.sizes(value.type.nbytes) for value in set().union(*network.results.values()))
    trained = sum(weight.nbytes for weight in network.weights if weight.is_trained)
    parts = max(results // max(_LEAST_PART_BYTES, _PART_BYTES_PER_WEIGHT_BYTE * trained), 1)
    return -(-network.sizes.symbols[BATCH] // parts)


class Run:
    """Changes `arrays` and `progress` in place."""

    def __init__(
        self,
        network: Network,
        arrays: dict[str, Array],
        progress: Progress,
        optimizer: Optimizer,
        backends: Sequence[Backend],
        *,
        decays_apart: bool,
        most_bytes: int | None,
        swap: Swap | None,
    ) -> None:
        self._network, self._arrays, self._progress = network, arrays, progress
        objective, sizes = objective_of(network, decays_apart=decays_apart), network.sizes
        micro_batch = _micro_batch_size(network)
        self._engine = Engine(
            objective,
            optimizer,
            lambda: backends,
            sizes.symbols[BATCH],
            most_bytes=most_bytes,
            micro_batch=micro_batch,
            swap=swap,
        )
        self._engine.prepare(sizes)
        types = {name: objective.graph.inputs[name].type for name in objective.data}
        check_fits("a step", self._engine.memory(sizes).total + sum(sizes(type.nbytes) for type in types.values()))
        self._engine.steps, state = progress.steps, self._engine.state

        def adopt(name: str, array: Array) -> Array:
            """The one copy, which the learner and the engine then share."""
            if swap is None:
                state[name] = array
            else:
                state[name][...] = array
                drop_if_mapped(array)
                swap.release()
            return state[name]

        for variable in objective.variables:
            arrays[variable.name] = adopt(slot_name(variable, "weight"), arrays[variable.name])
            if names := [name for slot in optimizer._slots if (name := slot_name(variable, slot)) in state]:
                known = progress.moments.get(variable.name)
                progress.moments[variable.name] = tuple(
                    map(adopt, names, known) if known else map(state.__getitem__, names)
                )
        self._data = {name: np.zeros(sizes.shape(type.shape), FLOAT32) for name, type in types.items()}
        rows = [array.reshape(len(array), -1) for array in self._data.values()]
        self.batch = Batch(rows[: len(network.inputs)], rows[len(network.inputs) :])

    def train(self, batches: Iterator[None]) -> float:
        losses = []
        for _ in batches:
            self._check_labels()
            self._learn_centroids()
            losses.append(self._engine.step(self._data))
            self._progress.steps = self._engine.steps
        return float(np.mean(losses))

    def evaluate(self, batches: Iterator[None]) -> Score:
        losses, hits = [], []
        for _ in batches:
            self._check_labels()
            outputs = self._engine.predict(self._data)
            losses.append(float(outputs["(loss)"]))
            hits.append(
                np.mean(outputs[PREDICTION].reshape(len(self.batch), -1).argmax(1) == self.batch.labels[0].argmax(1))
            )
        return Score(float(np.mean(losses)), 100 * float(np.mean(hits)))

    def _check_labels(self) -> None:
        for (name, head), labels in zip(self._network.heads.items(), self.batch.labels):
            if head.node.layer.type.startswith("cross") and (wrong := labels[~((labels >= 0) & (labels <= 1))]).size:
                cause = f"a label of {name!r} is {wrong[0]}, which is out of range for cross-entropy"
                raise error(cause, "give classes as one-hot floats, and check the order of inputs and labels")

    def _learn_centroids(self) -> None:
        for name, head in self._network.heads.items():
            if head.node.layer.type == "centroid_knn":
                centroids, seen = (self._arrays[weight] for weight in self._network.layer_weights[head.node.name])
                features = self._engine.predict(self._data)[name].reshape(len(self.batch), -1)
                if not np.isfinite(features).all():
                    raise error(f"the input of {name!r} is not finite", "look for NaN in the data")
                for feature, label in zip(features, self._data[label_name(name)].argmax(3).ravel()):
                    seen[label] += 1
                    centroids[label] += (feature - centroids[label]) / seen[label]
