"""The loop over epochs: validation, keeping the best weights, stopping early, and resuming."""

from __future__ import annotations

import itertools
import math
import time
from collections.abc import Container, Iterable, Iterator, Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from dunnock.api.progress import ProgressBar
from dunnock.ir.errors import error
from dunnock.ir.types import Array
from dunnock.train.batches import Dataset, Numbered, Part, in_batches, length_of, samples_of
from dunnock.train.checkpoints import Checkpoint, Lazy, damaged, refuse_other_run
from dunnock.train.digests import Digest
from dunnock.train.engine import Engine
from dunnock.train.feature_cache import FeatureCache
from dunnock.train.interrupts import deferring_signals, uninterrupted
from dunnock.train.step import slot_name
from dunnock.train.variables import Variable

_VALIDATION_PART = 4


@dataclass(frozen=True, kw_only=True)
class Metrics:
    """Means over the labels that count. The accuracy is from 0 to 1, and None for "mse" or a loss function."""

    loss: float
    accuracy: float | None


@dataclass(frozen=True, kw_only=True)
class Epoch:
    """`number` counts from 1. `loss` is the mean over the training samples, each before its own step."""

    number: int
    loss: float
    validation: Metrics | None


class Learner(Protocol):
    @property
    def _batch_size(self) -> int: ...

    def _parts(self, samples: Iterable[Numbered]) -> list[Part]: ...

    def _evaluate(self, dataset: Dataset, cache: FeatureCache) -> Metrics: ...


@dataclass
class Progress:
    """How far a run has come. `first_step`, `samples` and `loss_sum` are of the epoch in hand."""

    history: list[Epoch] = field(default_factory=list)
    first_step: int = 0
    samples: int = 0
    loss_sum: float = 0.0
    data: Digest = field(default_factory=Digest)
    """Of the samples that the first epoch has read. The others have left no trace in the weights."""
    validation_data: Digest | None = None

    def __str__(self) -> str:
        whole = f"epoch {len(self.history)}"
        part = f"{self.samples} samples of epoch {len(self.history) + 1}"
        return part if self.samples or not self.history else whole


@dataclass(kw_only=True)
class Fit:
    """One call of `Trainer.fit`. `settings` are what a checkpoint must agree on, and None if there is to be none."""

    learner: Learner
    engine: Engine
    dataset: Dataset
    validation: Dataset | None
    epochs: int
    shuffle_seed: int | None
    keep_best: bool
    patience: int | None
    checkpoint: Path | None
    checkpoint_seconds: float
    settings: dict[str, Any] | None
    progress: Progress
    cache_bytes: int
    resumed_after: str | None = None
    _best: dict[str, Array] = field(default_factory=dict)

    def __post_init__(self) -> None:
        share = 0 if self.validation is None else self.cache_bytes // _VALIDATION_PART
        self._cache = FeatureCache(self.engine, self.dataset, self.cache_bytes - share)
        self._validation_cache = FeatureCache(self.engine, self.validation, share)

    def run(self, bar: ProgressBar) -> tuple[Epoch, ...]:
        """An interrupted run is left at the end of a step, and so is its checkpoint."""
        if self.keep_best and not self._best:
            weights = self.engine.weights.values()
            self.engine.home.reserve(sum(held.nbytes for held in weights), len(weights))
        if self.resumed_after is None:
            self._keep()  # A path that cannot be written is found before any work is at stake.
        else:
            bar.announce(f"Resuming from {self.checkpoint}, after {self.resumed_after}.")
        try:
            with deferring_signals():
                while len(self.progress.history) < self.epochs and not self._has_stalled():
                    self._train_epoch(bar)
                    self._finish_epoch(bar)
                    self._keep()
        except (KeyboardInterrupt, SystemExit):
            self._keep()
            raise
        self.restore_best()
        return tuple(self.progress.history)

    def restore_best(self) -> None:
        for name, best in self._best.items():
            self.engine.weights[name][...] = best
            self.engine.home.release()

    def _note_best(self) -> None:
        for name, held in self.engine.weights.items():
            if name not in self._best:
                self._best[name] = self.engine.home.zeros(held.shape, held.dtype)
            self._best[name][...] = held
            self.engine.home.release()

    def _samples(self, skipped: int, unread: Container[int] = ()) -> Iterator[Numbered]:
        """In the order of the epoch in hand."""
        seed = self.shuffle_seed
        rng = None if seed is None else np.random.default_rng([seed, self.progress.first_step])
        return samples_of(self.dataset, skipped, rng, unread)

    def _train_epoch(self, bar: ProgressBar) -> None:
        progress = self.progress
        saved_at = time.monotonic()
        bar.start(f"Epoch {len(progress.history) + 1}/{self.epochs}", length_of(self.dataset), progress.samples)
        for batch in in_batches(self._samples(progress.samples, self._cache.settled), self.learner._batch_size):
            numbers, parts = [number for number, _ in batch], self.learner._parts(batch)
            features = self._cache.features(numbers, parts)
            with uninterrupted():
                progress.loss_sum += self.engine.step(*features) * len(numbers)
                progress.samples += len(numbers)
                if self.settings is not None and not progress.history:
                    progress.data.add(parts)
            bar.advance(len(numbers), f"loss {progress.loss_sum / progress.samples:.4g}")
            if time.monotonic() - saved_at >= self.checkpoint_seconds:
                self._keep()
                saved_at = time.monotonic()
        if not progress.samples:
            raise error("the data set has no samples", "give at least one")

    def _finish_epoch(self, bar: ProgressBar) -> None:
        progress = self.progress
        number = len(progress.history) + 1
        metrics = None if self.validation is None else self.learner._evaluate(self.validation, self._validation_cache)
        if metrics is not None and not math.isfinite(metrics.loss):
            raise error(
                f"the validation loss turned {metrics.loss} in epoch {number}",
                "lower the learning rate, clip the gradients, or look for NaN in the validation data",
            )
        if self.settings is not None and self._compares_epochs and progress.validation_data is None:
            progress.validation_data = self._validation_digest()
        with uninterrupted():
            progress.history.append(Epoch(number=number, loss=progress.loss_sum / progress.samples, validation=metrics))
            progress.first_step = self.engine.steps
            progress.samples = 0
            progress.loss_sum = 0.0
            if self.keep_best and best_epoch(progress.history).number == number:
                self._note_best()
        bar.finish(describe(progress.history[-1]))

    @property
    def _compares_epochs(self) -> bool:
        return self.keep_best or self.patience is not None

    def _has_stalled(self) -> bool:
        history = self.progress.history
        if self.patience is None or not history:
            return False
        return len(history) - best_epoch(history).number >= self.patience

    def _data_digest(self) -> Digest:
        count = None if self.progress.history else self.progress.samples
        return self._digest(itertools.islice(self._samples(0), count))

    def _validation_digest(self) -> Digest:
        return self._digest(samples_of(self.validation))

    def _digest(self, samples: Iterator[Numbered]) -> Digest:
        return Digest.of(map(self.learner._parts, in_batches(samples, self.learner._batch_size)))

    def _held(self, best: Mapping[str, Array]) -> Iterator[tuple[str, Variable, Array]]:
        """Each tensor of a checkpoint: its name, its variable, and the array that holds it here."""
        for variable in self.engine.variables:
            names = (slot_name(variable, slot) for slot in self.engine.lasting_slots)
            yield from ((name, variable, self.engine.state[name]) for name in names if name in self.engine.state)
            if variable.name in best:
                yield slot_name(variable, "best"), variable, best[variable.name]

    def _keep(self) -> None:
        if self.checkpoint is not None:
            self.save(self.checkpoint)

    def save(self, path: Path) -> None:
        assert self.settings is not None
        places = {name: (variable, held) for name, variable, held in self._held(self._best)}

        def stored(name: str) -> Array:
            variable, held = places[name]
            self.engine.home.release()
            return variable.stored(held, held.dtype)

        tensors = Lazy(places, stored)
        Checkpoint(tensors, self.settings, asdict(self.progress) | {"steps": self.engine.steps}).write(path)

    def resume(self, stored: Checkpoint, may_lack: frozenset[str]) -> None:
        """A refusal changes no weight. The variables in `may_lack` go on from their present values if it has none."""
        assert self.checkpoint is not None and self.settings is not None
        try:
            self.progress = _progress_from(stored.progress)
            steps = int(stored.progress["steps"])
        except (KeyError, TypeError, ValueError) as failure:
            raise damaged(self.checkpoint, repr(failure)) from None
        if self.keep_best and self.progress.history:
            self._note_best()
        places = [
            (name, variable, held)
            for name, variable, held in self._held(self._best)
            if variable.name not in may_lack or name in stored.tensors
        ]
        stored.check_fits(self.checkpoint, self.settings, {name: each.stored_shape for name, each, _ in places})
        if "data" in stored.progress:
            self._check_data()
        else:
            self.progress.data = self._data_digest()  # Earlier versions have none that is still of use.
        for name, variable, held in places:
            held[...] = variable.held(stored.tensors[name])
            self.engine.home.release()
        self.engine.steps = steps
        self.resumed_after = str(self.progress)

    def _check_data(self) -> None:
        assert self.checkpoint is not None
        causes = []
        if self.progress.data.contradicts(self._data_digest):
            causes.append("it was trained on other samples or labels")
        validated = self.progress.validation_data
        if self._compares_epochs and validated is not None and validated.contradicts(self._validation_digest):
            causes.append("its best epoch was judged on other validation data")
        refuse_other_run(self.checkpoint, causes)


def _progress_from(stored: Mapping[str, Any]) -> Progress:
    history = [
        Epoch(**each | {"validation": each["validation"] and Metrics(**each["validation"])})
        for each in stored["history"]
    ]
    validated = stored.get("validation_data")
    return Progress(
        history,
        int(stored["first_step"]),
        int(stored["samples"]),
        float(stored["loss_sum"]),
        Digest(**stored.get("data", {})),
        None if validated is None else Digest(**validated),
    )


def best_epoch(history: list[Epoch] | tuple[Epoch, ...]) -> Epoch:
    """The first with the lowest validation loss."""
    return min(history, key=lambda epoch: math.inf if epoch.validation is None else epoch.validation.loss)


def describe(epoch: Epoch) -> str:
    text = f"loss {epoch.loss:.4g}"
    if (metrics := epoch.validation) is None:
        return text
    text += f", validation loss {metrics.loss:.4g}"
    return text if metrics.accuracy is None else f"{text}, accuracy {metrics.accuracy:.1%}"
