"""Fine-tunes a loaded model."""

from __future__ import annotations

import functools
import itertools
import math
import os
import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from dunnock.api.model import Model, checked_options, module_of, recipe_of
from dunnock.api.progress import ProgressBar
from dunnock.backends.pages import drop_if_mapped, give_back
from dunnock.backends.protocol import Options
from dunnock.backends.registry import create_backends
from dunnock.formats.adapters import Adapters, adapters_path
from dunnock.formats.atomic import write_atomically
from dunnock.ir.dims import Sizes
from dunnock.ir.errors import error
from dunnock.ir.module import Module
from dunnock.ir.problems import opening
from dunnock.ir.types import FLOAT32, Array, DType, is_numpy_type
from dunnock.runtime.binding import ShapesByName, Signature
from dunnock.runtime.compiled_graph import MemoryUse
from dunnock.train.batches import (
    UNREAD,
    Dataset,
    Numbered,
    Part,
    by_shape,
    check_dataset,
    classes_of,
    in_batches,
    length_of,
    samples_of,
    unstacked,
)
from dunnock.train.checkpoints import CONSTANTS, FROZEN, STARTING, Checkpoint, migrated, read_checkpoint
from dunnock.train.checks import check_count, check_number, check_seed, parse_bytes
from dunnock.train.digests import checksum, checksum_without
from dunnock.train.engine import Engine
from dunnock.train.exporting import Snapshot
from dunnock.train.feature_cache import MOST_BYTES, FeatureCache, joined
from dunnock.train.fitting import Epoch, Fit, Metrics, Progress
from dunnock.train.lora import LowRank, with_pairs
from dunnock.train.losses import IGNORED
from dunnock.train.modes import BATCH
from dunnock.train.objective import Task, task_of
from dunnock.train.optimizers import SGD, Optimizer
from dunnock.train.own_losses import LabelTypes, LossFunction, label_key
from dunnock.train.state import Swap
from dunnock.train.step import slot_name
from dunnock.train.untying import untied
from dunnock.train.variables import Variable, with_weights


class _Run(NamedTuple):
    """The checksum of the weights that a run started from, and the step at which it ended."""

    start: int
    steps: int


class Trainer:
    """Trains a copy of `model`, which itself never changes.

    `trainable` holds shell-style patterns over the names of weights. Left out, all parameters train; with `adapters`,
    only those do. Masks, input scaling and other constants train only if named in full.
    `loss` is a name, or a function of a `GraphBuilder`, the outputs and the `labels`, which gives each sample's loss.
    `swap` is a folder, in which the weights and the optimiser's state then live. `memory_budget` is bytes, or text
    such as "200MB". `clip_norm` limits the joint norm of all gradients. `output` names the output to train on, where
    there are several. `shapes` sizes any dynamic dimensions beyond the batch.
    The other options are those of `Model.compile`.
    """

    def __init__(
        self,
        model: Model,
        *,
        loss: str | LossFunction = "cross_entropy",
        labels: LabelTypes | None = None,
        optimizer: Optimizer | None = None,
        batch_size: int = 16,
        trainable: Sequence[str] | None = None,
        adapters: LowRank | None = None,
        memory_budget: int | str | None = None,
        swap: str | os.PathLike[str] | None = None,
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
        # Made late, so that LLVM and the model's own weights are not in memory together.
        self._backends = functools.cache(functools.partial(create_backends, backends, options))
        self._optimizer = optimizer
        self._most_bytes = None if memory_budget is None else parse_bytes("memory_budget", memory_budget)
        self._swap = None if swap is None else Swap(swap)
        self._task_of = functools.partial(
            task_of,
            loss=loss,
            labels=labels,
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
        labelled = {name if name not in types else label_key(name): each for name, each in task.loss.types.items()}
        self._all_types = types | labelled
        self._known = module.default_sizes | Signature(self._all_types).check_shapes(shapes) | {BATCH: self._batch_size}
        self._unset_weights = module.unset_weights
        first: dict[str, Array] = {}
        rng = np.random.default_rng(self._seed)
        for adapter in task.adapters:
            first |= adapter.first_values(rng)
        self._set_up(module, task, first)
        del module
        recipe_of(model).put_away()  # So that the weights which train are held only here.
        self._compile_if_sized()
        self._kept: list[str] = []
        self._last_run: _Run | None = None
        self._turn = threading.RLock()

    def _set_up(self, module: Module, task: Task, adapters: Mapping[str, Array]) -> None:
        """Give the step's variables the values in `module` and `adapters`."""
        engine = Engine(
            task.objective,
            self._optimizer,
            self._backends,
            self._batch_size,
            inputs=list(module.inputs),
            most_bytes=self._most_bytes,
            seed=self._seed,
            swap=self._swap,
        )
        first = {**module.weights, **adapters}
        for variable, held in zip(engine.variables, engine.weights.values()):
            held[...] = variable.held(first[variable.name])
            drop_if_mapped(first[variable.name])
            engine.home.release()
        # With stand-ins for the first values, so that dropping the model frees them.
        whole = {name: array for name, array in module.weights.items() if name in engine.weights}
        blanks = {name: np.broadcast_to(np.zeros((), array.dtype), array.shape) for name, array in whole.items()}
        self._outline = with_weights(module, blanks)
        self._engine = engine
        self._task = task

    def _compile_if_sized(self) -> None:
        give_back()
        self._backends()
        if self._most_bytes is not None or self._known.keys() >= set(Signature(self._all_types).names):
            self._engine.prepare(self._sizes())

    @property
    def trainable(self) -> Mapping[str, str]:
        """What gradients change, by the names in `model.weights`. Each maps to its layer's name, where that differs."""
        trained = [variable.name for variable in self._task.objective.variables if not variable.is_statistic]
        names = [name for name in trained if name in self._outline.weights]
        names += [adapter.name for adapter in self._task.adapters]
        return {name: self._task.names.shown(name) for name in names}

    @property
    def memory(self) -> MemoryUse:
        """What a step takes, known before the first. Its weights include all that the optimiser keeps."""
        return self._engine.memory(self._sizes())

    @property
    def model(self) -> Model:
        """A snapshot, which later steps do not change. Adapters are merged into its float weights."""
        with self._turn:
            module, trained = with_weights(self._outline, self._whole_weights()), self._pairs()
            # Until a step is taken, weights that no file gave are as random as they were.
            unset = frozenset() if self._engine.steps else self._unset_weights
        if trained:
            module = with_pairs(module, trained, self._task.adapters[0].scale)
        return Model(replace(module, unset_weights=unset))

    def _pairs(self) -> dict[str, tuple[Array, Array]]:
        held = self._engine.weights
        return {adapter.name: adapter.pair(held) for adapter in self._task.adapters}

    def save_adapters(self, path: str | os.PathLike[str]) -> None:
        """Write the adapters, and any weights that train beside them, as a file for `train.with_adapters`."""
        write_atomically(adapters_path(path), self._adapters_contents())

    def _adapters_contents(self) -> bytes:
        if not self._task.adapters:
            raise error("the trainer has no adapters", "give it adapters=train.LowRank(), or save trainer.model")
        with self._turn:
            return Adapters(self._pairs(), self._task.adapters[0].scale, self._whole_weights()).contents()

    def _in_file_order(self) -> list[Variable]:
        places = {name: place for place, name in enumerate(self._outline.weights)}
        return sorted(self._engine.variables, key=lambda variable: places.get(variable.name, len(places)))

    def _c_files(
        self, name: str, target: str, options: Options, shapes: ShapesByName | None, capacity: ShapesByName | None
    ) -> tuple[dict[str, bytes], int, int]:
        """For `export_c`."""
        with self._turn:
            snapshot = Snapshot(
                objective=self._task.objective,
                model=self._task.model(),
                variables=self._in_file_order(),
                optimizer=self._optimizer,
                state=self._engine.state,
                steps=self._engine.steps,
                seed=self._seed,
                signature=Signature(self._all_types),
                known=self._known,
                most_bytes=self._most_bytes,
            )
            return snapshot._c_files(name, target, options, shapes, capacity)

    def read_weights(self, path: str | os.PathLike[str]) -> None:
        """Take the weights from a file of the floats that this trainer's C export gives with `get_weights`."""
        variables = self._in_file_order()
        ends = list(itertools.accumulate(math.prod(variable.stored_shape) for variable in variables))
        if not isinstance(path, str | os.PathLike):
            raise error(f"the weights' file is a {type(path).__name__}", "give a path")
        with opening(file := Path(path).expanduser()):
            flat = np.fromfile(file, FLOAT32) if file.stat().st_size == ends[-1] * FLOAT32.itemsize else None
        if flat is None or not np.isfinite(flat).all():
            raise error(
                f"{str(file)!r} does not hold {ends[-1]:,} finite floats, which is what this trainer trains",
                "give a whole file from the export of a trainer with the same model and options",
            )
        with self._turn:
            for variable, part in zip(variables, np.split(flat, ends[:-1])):
                self._engine.state[slot_name(variable, "weight")][...] = variable.held(
                    part.reshape(variable.stored_shape)
                )
            self._engine.home.release()
            self._unset_weights -= {variable.name for variable in variables}
            self._last_run = None

    def _whole_weights(self) -> dict[str, Array]:
        """The variables that are weights of the model, as its file would hold them."""
        old, home = self._outline.weights, self._engine.home
        whole = [variable for variable in self._engine.variables if variable.name in old]
        home = home.another(sum(old[each.name].nbytes for each in whole), len(whole))
        return {each.name: home.share(self._stored(each, old[each.name].dtype)) for each in whole}

    def _stored(self, variable: Variable, dtype: DType) -> Array:
        stored = variable.stored(self._engine.state[slot_name(variable, "weight")], dtype)
        self._engine.home.release()
        return stored

    def step(self, inputs: Mapping[str, Array], labels: Any) -> float:
        """One update, on up to `batch_size` samples. Gives their mean loss before it.

        Samples of different sizes are given as lists of arrays.
        """
        samples = unstacked(inputs, labels)
        parts = [self._part(inputs, labels)] if samples is None else self._parts(samples)
        if not 0 < (count := sum(len(part.numbers) for part in parts)) <= self._batch_size:
            raise error(f"the batch has {count} samples", f"give from 1 to at most batch_size, {self._batch_size}")
        with self._turn:
            return self._engine.step(*joined(self._engine.features(part.data) for part in parts))

    def evaluate(self, dataset: Dataset) -> Metrics:
        """The loss and accuracy as in inference: with stored statistics, and no dropout."""
        check_dataset("the data set", dataset)
        return self._evaluate(dataset, FeatureCache(self._engine, dataset, 0))

    def _evaluate(self, dataset: Dataset, cache: FeatureCache) -> Metrics:
        rows = []
        for batch in in_batches(samples_of(dataset, unread=cache.settled), self._batch_size):
            parts = self._parts(batch)
            with self._turn:
                for data in cache.features([number for number, _ in batch], parts):
                    found = self._engine.predict(data)
                    rows.append(
                        (self._engine.count(data), float(found["(loss)"]), self._task.loss.count_right(found, data))
                    )
        if not rows:
            raise error("the data set to evaluate has no samples", "give at least one")
        counts, losses, rights = zip(*rows)
        if not any(counts):
            raise error(f"every label of the data set to evaluate is {IGNORED}, which is ignored", "give some others")
        accuracy = None if rights[0] is None else sum(rights) / sum(counts)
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
                cache_bytes=self._cache_bytes() if epochs > 1 else 0,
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
        start = checksum(self._stored(variable, FLOAT32) for variable in variables)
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
            self._compile_if_sized()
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
            base = self._outline.weights.get(adapter.name)
            if base is None or was_missed(adapter.name) or base.dtype != FLOAT32:
                names |= {adapter.down.name, adapter.up.name}
        return frozenset(names)

    def _cache_bytes(self) -> int:
        return MOST_BYTES if self._most_bytes is None else min(self._most_bytes - self.memory.total, MOST_BYTES)

    def _sizes(self) -> Sizes:
        return Signature(self._all_types, self._known).declared_sizes(None)

    def _parts(self, samples: Iterable[Numbered]) -> list[Part]:
        groups = by_shape((each for each in samples if each[1] is not UNREAD), self._signature.inputs)
        return [self._part(inputs, labels, numbers) for numbers, inputs, labels in groups]

    def _part(self, inputs: Mapping[str, Array], labels: Any, numbers: Sequence[int] | None = None) -> Part:
        arrays = dict(zip(self._signature.inputs, self._signature.arrays(inputs)))
        sizes = self._signature.sizes({name: array.shape for name, array in arrays.items()})
        numbers = list(range(sizes.symbols[BATCH]) if numbers is None else numbers)
        checked = self._task.loss.checked(labels, sizes, numbers or [0])
        return Part(numbers, arrays | checked, tuple(checked))
