"""Fine-tunes a loaded model."""

from __future__ import annotations

import functools
import math
import os
import threading
import zlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from dunnock.api.model import Model, checked_options, imported_of
from dunnock.backends.registry import create_backends
from dunnock.ir import dims
from dunnock.ir.dims import Sizes
from dunnock.ir.errors import error
from dunnock.ir.types import Array, fingerprint
from dunnock.runtime.binding import ShapesByName, Signature
from dunnock.runtime.schedule import MemoryUse
from dunnock.train.adapters import LowRank
from dunnock.train.batches import Dataset, batches_of, check_dataset, length_of, samples_of
from dunnock.train.budget import BATCH
from dunnock.train.checks import check_count, check_number, check_seed, parse_bytes
from dunnock.train.engine import Engine
from dunnock.train.fitting import Epoch, Fit, Metrics
from dunnock.train.objective import LABELS, objective_of
from dunnock.train.optimizers import SGD, Optimizer
from dunnock.train.progress import ProgressBar
from dunnock.train.variables import with_weights

_GUESSED_EXTENT = 128
"""For a dimension with no size yet. It steers only what is recomputed."""


class Trainer:
    """Trains a copy of `model`, which itself never changes.

    `trainable` holds shell-style patterns over the names of weights. Left out, all float weights train but running
    statistics and single numbers; with `adapters`, only those do.
    `memory_budget` is bytes, or text such as "200MB". `clip_norm` limits the joint norm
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
        adapters: LowRank | None = None,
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
        if not (isinstance(model, Model) and isinstance(optimizer, Optimizer) and isinstance(adapters, LowRank | None)):
            raise error(
                f"a trainer takes a model, an optimiser and adapters, not {model!r}, {optimizer!r} and {adapters!r}",
                "write it as Trainer(dunnock.load(path), optimizer=train.SGD(), adapters=train.LowRank())",
            )
        imported, created = (
            imported_of(model, "training"),
            create_backends(backends, checked_options(threads, precision)),
        )
        limit = None if clip_norm is None else check_number("clip_norm", clip_norm)
        most_bytes = None if memory_budget is None else parse_bytes("memory_budget", memory_budget)
        objective, self._loss, self._adapters = objective_of(imported, loss, trainable, adapters, output, limit, shapes)
        self._batch_size, self._seed = check_count("batch_size", batch_size), check_seed(seed)
        types = {name: objective.graph.inputs[name].type for name in imported.inputs}
        self._signature = Signature(types, imported.default_sizes)
        self._known = imported.default_sizes | self._signature.check_shapes(shapes) | {BATCH: self._batch_size}
        guesses = {dims.symbol_name(extent): _GUESSED_EXTENT for type in types.values() for extent in type.shape}
        sizes = Sizes({name: size for name, size in (guesses | self._known).items() if name is not None})
        self._engine = Engine(
            objective, optimizer, created, sizes if most_bytes is None else self._sizes(), most_bytes, self._seed
        )
        first = {
            each.name: imported.weights[each.name] for each in objective.variables if each.name in imported.weights
        }
        # With stand-ins for the first values, so that dropping the model frees them.
        self._outline = with_weights(
            imported, {n: np.broadcast_to(np.zeros((), a.dtype), a.shape) for n, a in first.items()}
        )
        self._unset_weights = imported.unset_weights
        rng = np.random.default_rng(self._seed)
        for adapter in self._adapters:
            first |= adapter.first_values(rng)
        for variable, held in zip(objective.variables, self._engine.weights.values()):
            held[...] = variable.held(first[variable.name])
        self._turn = threading.RLock()

    @property
    def memory(self) -> MemoryUse:
        """What a step takes, known before the first. Its weights include all that the optimiser keeps."""
        return self._engine.memory(self._sizes())

    @property
    def model(self) -> Model:
        """A snapshot, which later steps do not change. Adapters are merged into its weights."""
        with self._turn:
            held, old = self._engine.weights, self._outline.weights
            whole = (variable for variable in self._engine.objective.variables if variable.name in old)
            weights = {each.name: each.stored(held[each.name], old[each.name].dtype) for each in whole}
            weights |= {each.base.name: each.merged(old[each.base.name], held) for each in self._adapters}
            # Until a step is taken, weights that no file gave are as random as they were.
            unset = frozenset() if self._engine.steps else self._unset_weights
        return Model(replace(with_weights(self._outline, weights), unset_weights=unset))

    def step(self, inputs: Mapping[str, Array], labels: Any) -> float:
        """One update, on up to `batch_size` samples. Gives their mean loss before it."""
        data = self._data(inputs, labels)
        if len(data[LABELS]) > self._batch_size:
            raise error(f"the batch has {len(data[LABELS])} samples", f"give at most batch_size, {self._batch_size}")
        with self._turn:
            return self._engine.step(data)

    def evaluate(self, dataset: Dataset) -> Metrics:
        """The loss and accuracy as in inference: with stored statistics, and no dropout."""
        check_dataset("the data set", dataset)
        rows = []
        for numbers, data in self._batches(samples_of(dataset)):
            with self._turn:
                found = self._engine.predict(data)
            rows.append((len(numbers), float(found["(loss)"]), self._loss.share_right(found["scores"], data[LABELS])))
        if not rows:
            raise error("the data set to evaluate has no samples", "give at least one")
        counts, losses, shares = zip(*rows)
        accuracy = None if shares[0] is None else float(np.average(shares, weights=counts))
        return Metrics(loss=float(np.average(losses, weights=counts)), accuracy=accuracy)

    def fit(
        self,
        dataset: Dataset,
        *,
        epochs: int = 1,
        validation: Dataset | None = None,
        shuffle: bool = True,
        keep_best: bool = False,
        patience: int | None = None,
        checkpoint: str | os.PathLike[str] | None = None,
        checkpoint_seconds: float = 60,
        progress: bool | None = None,
    ) -> tuple[Epoch, ...]:
        """Train on any re-iterable of (inputs, label) samples. One that can be indexed is shuffled for each epoch.

        `keep_best` ends with the weights that had the lowest validation loss, and `patience` stops after that many
        epochs without a lower one. `checkpoint` is written after each epoch and every `checkpoint_seconds`; if it
        exists, the run goes on from there. `progress` shows a bar, by default where standard error is a terminal.
        """
        check_dataset("the data set", dataset)
        if validation is not None:
            check_dataset("validation", validation)
        elif keep_best or patience is not None:
            raise error("keeping the best weights and stopping early both need validation data", "give some")
        if not isinstance(checkpoint, str | os.PathLike | None):
            raise error(f"checkpoint is a {type(checkpoint).__name__}", "give the path of a file")
        chosen = {"samples": length_of(dataset), "shuffle": bool(shuffle), "keep_best": bool(keep_best)}
        fit = Fit(
            learner=self,
            engine=self._engine,
            dataset=dataset,
            validation=validation,
            epochs=check_count("epochs", epochs),
            shuffle_seed=self._seed if shuffle else None,
            keep_best=keep_best,
            patience=None if patience is None else check_count("patience", patience),
            checkpoint=None if checkpoint is None else Path(checkpoint).expanduser(),
            checkpoint_seconds=math.inf
            if checkpoint is None
            else check_number("checkpoint_seconds", checkpoint_seconds),
            settings=lambda: self._settings | chosen,
        )
        with self._turn, ProgressBar(progress) as bar:
            return fit.run(bar)

    @functools.cached_property
    def _settings(self) -> dict[str, Any]:
        frozen = sorted(self._outline.weights.keys() - self._engine.weights.keys())
        checksum = functools.reduce(lambda crc, n: zlib.crc32(fingerprint(self._outline.weights[n]), crc), frozen, 0)
        return {
            "loss": self._loss.name,
            "batch_size": self._batch_size,
            "seed": self._seed,
            "frozen weights' checksum": checksum,
            "adapters' scale": self._adapters[0].scale if self._adapters else None,
        }

    def _losses(self, samples: Iterator[tuple[int, Any]]) -> Iterator[tuple[int, float]]:
        return ((len(numbers), self._engine.step(data)) for numbers, data in self._batches(samples))

    def _batches(self, samples: Iterator[tuple[int, Any]]) -> Iterator[tuple[list[int], dict[str, Array]]]:
        for numbers, inputs, labels in batches_of(samples, self._batch_size, self._signature.inputs):
            yield numbers, self._data(inputs, labels, numbers)

    def _sizes(self) -> Sizes:
        return Signature(self._signature.inputs, self._known).declared_sizes(None)

    def _data(self, inputs: Mapping[str, Array], labels: Any, numbers: Sequence[int] | None = None) -> dict[str, Array]:
        arrays = dict(zip(self._signature.inputs, self._signature.arrays(inputs)))
        sizes = self._signature.sizes({name: array.shape for name, array in arrays.items()})
        shape = sizes.shape(self._engine.objective.graph.inputs[LABELS].shape)
        return arrays | {LABELS: self._loss.dense_labels(labels, shape, numbers or range(shape[0]))}
