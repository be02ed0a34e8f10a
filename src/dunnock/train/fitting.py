"""The loop over epochs: validation, keeping the best weights, stopping early, and resuming."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from dunnock.ir.errors import error
from dunnock.ir.types import Array
from dunnock.train.batches import Dataset, length_of, samples_of
from dunnock.train.checkpoints import Checkpoint, damaged, read_checkpoint
from dunnock.train.engine import Engine
from dunnock.train.progress import ProgressBar
from dunnock.train.step import slot_name


@dataclass(frozen=True, kw_only=True)
class Metrics:
    """Means over the samples. The accuracy is from 0 to 1, and None for "mse"."""

    loss: float
    accuracy: float | None


@dataclass(frozen=True, kw_only=True)
class Epoch:
    """`number` counts from 1. `loss` is the mean over the training samples, each before its own step."""

    number: int
    loss: float
    validation: Metrics | None


class Learner(Protocol):
    def _losses(self, samples: Iterator[tuple[int, Any]]) -> Iterator[tuple[int, float]]:
        """Take a step on each batch, and give its size and loss."""

    def evaluate(self, dataset: Dataset) -> Metrics: ...


@dataclass
class _Progress:
    """All but tensors that a checkpoint holds. The last three are of the epoch in hand."""

    history: list[Epoch] = field(default_factory=list)
    first_step: int = 0
    samples: int = 0
    loss_sum: float = 0.0


@dataclass(frozen=True, kw_only=True)
class Fit:
    """One call of `Trainer.fit`. `settings` are what a checkpoint must agree on."""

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
    settings: Callable[[], dict[str, Any]]
    _best: dict[str, Array] = field(default_factory=dict)

    def run(self, bar: ProgressBar) -> tuple[Epoch, ...]:
        resumes = self.checkpoint is not None and self.checkpoint.exists()
        progress = self._resumed() if resumes else _Progress(first_step=self.engine.steps)
        if not resumes:
            self._save(progress)  # A path that cannot be written is found before any work is at stake.
        while len(progress.history) < self.epochs and not self._has_stalled(progress.history):
            self._finish_epoch(progress, bar)
            progress = _Progress(progress.history, self.engine.steps)
            self._save(progress)
        for name, best in self._best.items():
            self.engine.weights[name][...] = best
        return tuple(progress.history)

    def _finish_epoch(self, progress: _Progress, bar: ProgressBar) -> None:
        number, saved_at = len(progress.history) + 1, time.monotonic()
        rng = None if self.shuffle_seed is None else np.random.default_rng([self.shuffle_seed, progress.first_step])
        bar.start(f"Epoch {number}/{self.epochs}", length_of(self.dataset), progress.samples)
        for count, loss in self.learner._losses(samples_of(self.dataset, progress.samples, rng)):
            progress.samples, progress.loss_sum = progress.samples + count, progress.loss_sum + loss * count
            bar.advance(count, f"loss {progress.loss_sum / progress.samples:.4g}")
            if time.monotonic() - saved_at >= self.checkpoint_seconds:
                self._save(progress)
                saved_at = time.monotonic()
        if not progress.samples:
            raise error("the data set has no samples", "give at least one")
        metrics = None if self.validation is None else self.learner.evaluate(self.validation)
        if metrics is not None and not math.isfinite(metrics.loss):
            raise error(
                f"the validation loss turned {metrics.loss} in epoch {number}",
                "lower the learning rate, clip the gradients, or look for NaN in the validation data",
            )
        progress.history.append(Epoch(number=number, loss=progress.loss_sum / progress.samples, validation=metrics))
        bar.finish(describe(progress.history[-1]))
        if self.keep_best and best_epoch(progress.history).number == number:
            self._best.update((name, held.copy()) for name, held in self.engine.weights.items())

    def _has_stalled(self, history: list[Epoch]) -> bool:
        return (
            self.patience is not None and bool(history) and len(history) - best_epoch(history).number >= self.patience
        )

    def _held(self, best: Mapping[str, Array]) -> Iterator[tuple[str, Any, Array]]:
        """Each tensor of a checkpoint: its name, its variable, and the array that holds it here."""
        for variable in self.engine.objective.variables:
            names = (slot_name(variable, slot) for slot in self.engine.lasting_slots)
            yield from ((name, variable, self.engine.state[name]) for name in names if name in self.engine.state)
            if variable.name in best:
                yield slot_name(variable, "best"), variable, best[variable.name]

    def _save(self, progress: _Progress) -> None:
        if self.checkpoint is not None:
            tensors = {name: variable.stored(held, held.dtype) for name, variable, held in self._held(self._best)}
            Checkpoint(tensors, self.settings(), asdict(progress) | {"steps": self.engine.steps}).write(self.checkpoint)

    def _resumed(self) -> _Progress:
        assert self.checkpoint is not None
        stored = read_checkpoint(self.checkpoint)
        try:
            history = [
                Epoch(**each | {"validation": each["validation"] and Metrics(**each["validation"])})
                for each in stored.progress["history"]
            ]
            steps, first_step, samples = (int(stored.progress[name]) for name in ("steps", "first_step", "samples"))
            progress = _Progress(history, first_step, samples, float(stored.progress["loss_sum"]))
        except (KeyError, TypeError, ValueError) as failure:
            raise damaged(self.checkpoint, repr(failure)) from None
        if self.keep_best and history:
            self._best.update((name, np.empty_like(held)) for name, held in self.engine.weights.items())
        places = list(self._held(self._best))
        stored.check_fits(self.checkpoint, self.settings(), {name: each.stored_shape for name, each, _ in places})
        for name, variable, held in places:
            held[...] = variable.held(stored.tensors[name])
        self.engine.steps = steps
        return progress


def best_epoch(history: list[Epoch] | tuple[Epoch, ...]) -> Epoch:
    """The first with the lowest validation loss."""
    return min(history, key=lambda epoch: math.inf if epoch.validation is None else epoch.validation.loss)


def describe(epoch: Epoch) -> str:
    text = f"loss {epoch.loss:.4g}"
    if (metrics := epoch.validation) is None:
        return text
    text += f", validation loss {metrics.loss:.4g}"
    return text if metrics.accuracy is None else f"{text}, accuracy {metrics.accuracy:.1%}"
