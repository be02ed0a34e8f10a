"""Fine-tunes a loaded model."""

from __future__ import annotations

import operator
import threading
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from dunnock.api.model import Model, checked_options, imported_of
from dunnock.backends.registry import create_backends
from dunnock.ir import dims
from dunnock.ir.dims import Sizes
from dunnock.ir.errors import error
from dunnock.ir.types import Array
from dunnock.runtime.binding import ShapesByName, Signature
from dunnock.runtime.schedule import MemoryUse
from dunnock.train.budget import BATCH
from dunnock.train.checks import check_count, check_number, parse_bytes
from dunnock.train.engine import Engine
from dunnock.train.objective import LABELS, objective_of
from dunnock.train.optimizers import SGD, Optimizer
from dunnock.train.variables import with_weights

_GUESSED_EXTENT = 128
"""For a dimension with no size yet. It steers only what is recomputed."""


class Trainer:
    """Trains a copy of `model`, which itself never changes.

    `trainable` holds shell-style patterns over the names of weights. Left out, all float weights train but running
    statistics and single numbers. `memory_budget` is bytes, or text such as "200MB". `clip_norm` limits the joint norm
    of all gradients. `output` names the output to train on, where there are several. `shapes` sizes any dynamic
    dimensions beyond the batch. The other options are those of `Model.compile`.
    """

    def __init__(
        self,
        model: Model,
        *,
        loss: str = "cross_entropy",
        optimizer: Optimizer | None = None,
        batch_size: int = 16,
        trainable: Sequence[str] | None = None,
        memory_budget: int | str | None = None,
        clip_norm: float | None = None,
        output: str | None = None,
        backends: Sequence[str] = ("cpu", "reference"),
        threads: int | None = None,
        precision: str = "float32",
        shapes: ShapesByName | None = None,
        seed: int = 0,
    ) -> None:
        optimizer = SGD() if optimizer is None else optimizer
        if not isinstance(model, Model) or not isinstance(optimizer, Optimizer) or not hasattr(seed, "__index__"):
            raise error(
                f"a trainer takes a model, an optimiser and a whole seed, not {model!r}, {optimizer!r} and {seed!r}",
                "write it as Trainer(dunnock.load(path), optimizer=train.SGD(learning_rate=0.01))",
            )
        imported, created = imported_of(model), create_backends(backends, checked_options(threads, precision))
        limit = None if clip_norm is None else check_number("clip_norm", clip_norm)
        most_bytes = None if memory_budget is None else parse_bytes("memory_budget", memory_budget)
        objective, self._loss = objective_of(imported, loss, trainable, output, limit)
        self._batch_size, self._seed = check_count("batch_size", batch_size), operator.index(seed)
        types = {name: objective.graph.inputs[name].type for name in imported.inputs}
        self._signature = Signature(types, imported.default_sizes)
        self._known = imported.default_sizes | self._signature.check_shapes(shapes) | {BATCH: self._batch_size}
        guesses = {dims.symbol_name(extent): _GUESSED_EXTENT for type in types.values() for extent in type.shape}
        sizes = Sizes({name: size for name, size in (guesses | self._known).items() if name is not None})
        self._engine = Engine(
            objective, optimizer, created, sizes if most_bytes is None else self._sizes(), most_bytes, self._seed
        )
        for variable, held in zip(objective.variables, self._engine.weights.values()):
            held[...] = variable.held(imported.weights[variable.name])
        # With stand-ins for the first values, so that dropping the model frees them.
        first = {variable.name: imported.weights[variable.name] for variable in objective.variables}
        self._outline = with_weights(
            imported, {n: np.broadcast_to(np.zeros((), a.dtype), a.shape) for n, a in first.items()}
        )
        self._turn = threading.Lock()

    @property
    def memory(self) -> MemoryUse:
        """What a step takes, known before the first. Its weights include all that the optimiser keeps."""
        return self._engine.memory(self._sizes())

    @property
    def model(self) -> Model:
        """A snapshot, which later steps do not change."""
        with self._turn:
            held, old = self._engine.weights, self._outline.weights
            weights = {v.name: v.stored(held[v.name], old[v.name].dtype) for v in self._engine.objective.variables}
        return Model(with_weights(self._outline, weights))

    def step(self, inputs: Mapping[str, Array], labels: Any) -> float:
        """One update, on up to `batch_size` samples. Gives their mean loss before it."""
        data = self._data(inputs, labels)
        if len(data[LABELS]) > self._batch_size:
            raise error(f"the batch has {len(data[LABELS])} samples", f"give at most batch_size, {self._batch_size}")
        with self._turn:
            return self._engine.step(data)

    def _sizes(self) -> Sizes:
        return Signature(self._signature.inputs, self._known).declared_sizes(None)

    def _data(self, inputs: Mapping[str, Array], labels: Any) -> dict[str, Array]:
        arrays = dict(zip(self._signature.inputs, self._signature.arrays(inputs)))
        sizes = self._signature.sizes({name: array.shape for name, array in arrays.items()})
        shape = sizes.shape(self._engine.objective.graph.inputs[LABELS].shape)
        return arrays | {LABELS: self._loss.dense_labels(labels, shape)}
