"""Fine-tunes a loaded model."""

from __future__ import annotations

import functools
import math
import os
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from dunnock.api.model import Model, checked_options, module_of
from dunnock.api.progress import ProgressBar
from dunnock.backends.registry import create_backends
from dunnock.ir import dims
from dunnock.ir.dims import Sizes
from dunnock.ir.errors import error
from dunnock.ir.module import Module
from dunnock.ir.types import FLOAT32, Array, is_numpy_type
from dunnock.runtime.binding import ShapesByName, Signature
from dunnock.runtime.compiled_graph import MemoryUse
from dunnock.train.batches import Dataset, batches_of, check_dataset, classes_of, length_of, samples_of
from dunnock.train.checkpoints import CONSTANTS, FROZEN, STARTING, Checkpoint, migrated, read_checkpoint
from dunnock.train.checks import check_count, check_number, check_seed, parse_bytes
from dunnock.train.digests import checksum, checksum_without
from dunnock.train.engine import Engine
from dunnock.train.fitting import Epoch, Fit, Metrics, Progress
from dunnock.train.lora import LowRank
from dunnock.train.modes import BATCH
from dunnock.train.objective import LABELS, Task, task_of
from dunnock.train.optimizers import SGD, Optimizer
from dunnock.train.untying import untied
from dunnock.train.variables import with_weights

_GUESSED_EXTENT = 128
"""For a dimension with no size yet. It steers only what is recomputed."""


class _Run(NamedTuple):
    """The checksum of the weights that a run started from, and the step at which it ended."""

    start: int
    steps: int


class Trainer:
    """Trains a copy of `model`, which itself never changes.

    `trainable` holds shell-style patterns over the names of weights. Left out, all parameters train; with `adapters`,
    only those do. Masks, input scaling and other constants train only if named in full.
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
        """Every option is checked before the step is compiled, which is the slow part."""
        optimizer = SGD() if optimizer is None else optimizer
        if not (isinstance(model, Model) and isinstance(optimizer, Optimizer) and isinstance(adapters, LowRank | None)):
            raise error(
                f"a trainer takes a model, an optimiser and adapters, not {model!r}, {optimizer!r} and {adapters!r}",
                "write it as Trainer(dunnock.load(path), optimizer=train.SGD(), adapters=train.LowRank())",
            )
        module, self._sources_of_copies = untied(module_of(model, "training"))
        options = replace(checked_options(threads, precision), computes_in_float16=False)
        self._backends = create_backends(backends, options)
        self._optimizer = optimizer
        self._most_bytes = None if memory_budget is None else parse_bytes("memory_budget", memory_budget)
        self._task_of = functools.partial(
            task_of,
            loss_name=loss,
            trainable=trainable,
            low_rank=adapters,
            output=output,
            clip_norm=None if clip_norm is None else check_number("clip_norm", clip_norm),
            shapes=shapes,
        )
        task = self._task_of(module, ())
        self._batch_size = check_count("batch_size", batch_size)
        self._seed = check_seed(seed)
        types = {name: task.objective.graph.inputs[name].type for name in module.inputs}
        self._signature = Signature(types, module.default_sizes)
        self._known = module.default_sizes | self._signature.check_shapes(shapes) | {BATCH: self._batch_size}
        self._unset_weights = module.unset_weights
        first: dict[str, Array] = {}
        rng = np.random.default_rng(self._seed)
        for adapter in task.adapters:
            first |= adapter.first_values(rng)
        self._set_up(module, task, first)
        self._kept: list[str] = []
        self._last_run: _Run | None = None
        self._turn = threading.RLock()

    def _set_up(self, module: Module, task: Task, adapters: Mapping[str, Array]) -> None:
        """Compile the step, and give its variables the values in `module` and `adapters`."""
        extents = [extent for type in self._signature.inputs.values() for extent in type.shape]
        guesses = {name: _GUESSED_EXTENT for name in map(dims.symbol_name, extents) if name is not None}
        sizes = Sizes(guesses | self._known) if self._most_bytes is None else self._sizes()
        engine = Engine(task.objective, self._optimizer, self._backends, sizes, self._most_bytes, self._seed)
        first = {**module.weights, **adapters}
        for variable, held in zip(task.objective.variables, engine.weights.values()):
            held[...] = variable.held(first[variable.name])
        # With stand-ins for the first values, so that dropping the model frees them.
        whole = {name: array for name, array in module.weights.items() if name in engine.weights}
        blanks = {name: np.broadcast_to(np.zeros((), array.dtype), array.shape) for name, array in whole.items()}
        self._outline = with_weights(module, blanks)
        self._engine = engine
        self._task = task

    @property
    def trainable(self) -> Mapping[str, str]:
        """What gradients change, by the names in `model.weights`. Each maps to its layer's name, where that differs."""
        trained = [variable.name for variable in self._task.objective.variables if not variable.is_statistic]
        names = [name for name in trained if name in self._outline.weights]
        names += [adapter.base.name for adapter in self._task.adapters]
        return {name: self._task.names.shown(name) for name in names}

    @property
    def memory(self) -> MemoryUse:
        """What a step takes, known before the first. Its weights include all that the optimiser keeps."""
        return self._engine.memory(self._sizes())

    @property
    def model(self) -> Model:
        """A snapshot, which later steps do not change. Adapters are merged into its weights."""
        with self._turn:
            held, old = self._engine.weights, self._outline.weights
            weights = self._whole_weights()
            weights |= {each.base.name: each.merged(old[each.base.name], held) for each in self._task.adapters}
            # Until a step is taken, weights that no file gave are as random as they were.
            unset = frozenset() if self._engine.steps else self._unset_weights
        return Model(replace(with_weights(self._outline, weights), unset_weights=unset))

    def _whole_weights(self) -> dict[str, Array]:
        """The variables that are weights of the model, as its file would hold them."""
        held, old = self._engine.weights, self._outline.weights
        whole = (variable for variable in self._task.objective.variables if variable.name in old)
        return {each.name: each.stored(held[each.name], old[each.name].dtype) for each in whole}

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
            rows.append(
                (len(numbers), float(found["(loss)"]), self._task.loss.share_right(found["scores"], data[LABELS]))
            )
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
        fitting = self._fitting(
            dataset,
            validation,
            checkpoint,
            checkpoint_seconds,
            epochs=epochs,
            shuffle=shuffle,
            keep_best=keep_best,
            patience=patience,
        )
        with fitting as fit, ProgressBar(progress) as bar:
            return fit.run(bar)

    @contextmanager
    def _fitting(
        self,
        dataset: Dataset,
        validation: Dataset | None,
        checkpoint: str | os.PathLike[str] | None,
        checkpoint_seconds: float,
        *,
        epochs: int,
        shuffle: bool,
        keep_best: bool,
        patience: int | None,
        may_be_saved: bool = False,
    ) -> Iterator[Fit]:
        """A run, taken up from its checkpoint. With `may_be_saved`, it records what one needs even if it has none."""
        check_dataset("the data set", dataset)
        if validation is not None:
            check_dataset("validation", validation)
        elif keep_best or patience is not None:
            raise error("keeping the best weights and stopping early both need validation data", "give some")
        if not isinstance(checkpoint, str | os.PathLike | None):
            raise error(f"checkpoint is a {type(checkpoint).__name__}", "give the path of a file")
        path = None if checkpoint is None else Path(checkpoint).expanduser()
        with self._turn:
            stored = read_checkpoint(path) if path is not None and path.exists() else None
            if stored is not None:
                stored = self._made_ready_for(stored)
            settings: dict[str, Any] | None = None
            if path is not None or may_be_saved:
                chosen = {"samples": length_of(dataset), "shuffle": bool(shuffle), "keep_best": bool(keep_best)}
                settings = self._settings(stored) | chosen | {"classes": classes_of(dataset)}
            fit = Fit(
                learner=self,
                engine=self._engine,
                dataset=dataset,
                validation=validation,
                epochs=check_count("epochs", epochs),
                shuffle_seed=self._seed if shuffle else None,
                keep_best=keep_best,
                patience=None if patience is None else check_count("patience", patience),
                checkpoint=path,
                checkpoint_seconds=math.inf if path is None else check_number("checkpoint_seconds", checkpoint_seconds),
                settings=settings,
                progress=Progress(first_step=self._engine.steps),
            )
            if stored is not None:
                fit.resume(stored, self._newly_trained(stored))
                del stored
            try:
                yield fit
            finally:
                self._last_run = None if settings is None else _Run(settings[STARTING], self._engine.steps)

    def _settings(self, stored: Checkpoint | None) -> dict[str, Any]:
        """What a checkpoint must agree on, besides the data."""
        held = self._engine.weights
        variables = sorted(self._task.objective.variables, key=lambda variable: variable.name)
        start = checksum(variable.stored(held[variable.name], FLOAT32) for variable in variables)
        last = self._last_run
        if (
            stored
            and last
            and last.steps == self._engine.steps
            and stored.settings.get(STARTING, last.start) == last.start
        ):
            start = last.start  # This trainer made that run, and has done nothing since.
        return {
            "loss": self._task.loss.name,
            "optimiser": type(self._optimizer).__name__,
            "batch_size": self._batch_size,
            "seed": self._seed,
            "output": self._task.output,
            "operators": self._outline.operator_counts,
            "adapters' scale": self._task.adapters[0].scale if self._task.adapters else None,
            FROZEN: checksum_without(self._outline.weights, held),
            STARTING: start,
            CONSTANTS: self._kept,
        }

    def _made_ready_for(self, stored: Checkpoint) -> Checkpoint:
        """Constants that a run of version 1 trained become variables that no step changes, to hold its values."""
        weights = self._outline.weights
        if stored.version == 1:
            weights = weights | self._whole_weights()
            trained = {*self._task.parameters, *self._engine.weights} - {*self._kept}
            stored = migrated(stored, weights, trained, self._engine.weights, self._sources_of_copies)
        kept = stored.settings.get(CONSTANTS)
        if isinstance(kept, list) and kept != self._kept and all(isinstance(n, str) and n in weights for n in kept):
            steps = self._engine.steps
            adapters = {name: held for name, held in self._engine.weights.items() if name not in weights}
            module = with_weights(self._outline, self._whole_weights())
            self._set_up(module, self._task_of(module, kept), adapters)
            self._engine.steps = steps
            self._kept = kept
        return stored

    def _newly_trained(self, stored: Checkpoint) -> frozenset[str]:
        """The variables that the same options did not choose when checkpoints were of version 1."""

        def was_missed(name: str) -> bool:
            return name in self._task.names.aliases or not is_numpy_type(self._outline.weights[name].dtype)

        if stored.version > 1:
            return frozenset()
        names = {name for name in self._engine.weights if name in self._outline.weights and was_missed(name)}
        for adapter in self._task.adapters:
            if was_missed(adapter.base.name) or self._outline.weights[adapter.base.name].dtype != FLOAT32:
                names |= {adapter.down.name, adapter.up.name}
        return frozenset(names)

    def _batches(self, samples: Iterator[tuple[int, Any]]) -> Iterator[tuple[list[int], dict[str, Array]]]:
        for numbers, inputs, labels in batches_of(samples, self._batch_size, self._signature.inputs):
            yield numbers, self._data(inputs, labels, numbers)

    def _sizes(self) -> Sizes:
        return Signature(self._signature.inputs, self._known).declared_sizes(None)

    def _data(self, inputs: Mapping[str, Array], labels: Any, numbers: Sequence[int] | None = None) -> dict[str, Array]:
        arrays = dict(zip(self._signature.inputs, self._signature.arrays(inputs)))
        sizes = self._signature.sizes({name: array.shape for name, array in arrays.items()})
        shape = sizes.shape(self._engine.objective.graph.inputs[LABELS].shape)
        return arrays | {LABELS: self._task.loss.dense_labels(labels, shape, numbers or range(shape[0]))}
