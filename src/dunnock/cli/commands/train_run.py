"""The run of `dunnock train`: what it says of itself, and the files that it leaves, however it ends."""

from __future__ import annotations

import shlex
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import typer

from dunnock.api.progress import ProgressBar
from dunnock.cli.commands.train_saving import Saver
from dunnock.cli.plots import plot_epochs
from dunnock.cli.printing import print_json, print_line
from dunnock.cli.stopping import Stopped, stoppable, unfinished_paths
from dunnock.formats.atomic import write_together
from dunnock.ir.errors import DunnockError, Problem, quoted
from dunnock.ir.types import kind_of
from dunnock.train.fitting import Fit, best_epoch
from dunnock.train.trainer import Trainer

LABELS_SUFFIX = ".labels.txt"
_MOST_NAMES = 8


def describe_trained(trainer: Trainer) -> Iterator[str]:
    def listed(names: list[str]) -> str:
        rest = f" and {len(names) - _MOST_NAMES} more" if len(names) > _MOST_NAMES else ""
        return quoted(map(trainer._task.names.shown, names[:_MOST_NAMES])) + rest

    weights = trainer._outline.weights
    trained = trainer.trainable
    adapted = [adapter.name for adapter in trainer._task.adapters]
    if whole := [name for name in trained if name not in adapted]:
        yield f"Trains {sum(weights[name].size for name in whole):,} numbers, in {listed(whole)}."
    if adapted:
        yield f"Trains adapters on {listed(adapted)}."
    floats = [name for name, array in weights.items() if kind_of(array.dtype) == "f" and array.size > 1]
    if fixed := [name for name in floats if name not in trained]:
        yield f"Does not train {listed(fixed)}."


@dataclass(frozen=True, kw_only=True)
class TrainingRun:
    """`labels` are the contents of the file of class names, if the data has any."""

    trainer: Trainer
    fit: Fit
    saver: Saver
    labels: bytes | None
    plot: Path | None
    as_json: bool

    def __call__(self) -> None:
        with stoppable() as ignore_stops:
            try:
                with ProgressBar(not self.as_json) as bar:
                    self.fit.run(bar)
                ignore_stops()  # All that is left is to save.
            except Stopped as stop:
                self._keep_unfinished()
                raise typer.Exit(stop.status) from None
            except Exception as failure:
                if not self.fit.keep_best or not self.fit.progress.history:
                    raise
                kept = self._keep_best()
                if isinstance(failure, DunnockError):
                    raise DunnockError(*failure.problems, kept) from None
                raise DunnockError(Problem(cause=f"{kept.cause} ({failure!r})", remedy=kept.remedy)) from failure
            self._finish()

    @property
    def destination(self) -> Path:
        return self.saver.destination

    def _save(self, path: Path, *, is_finished: bool = False) -> dict[str, str | None]:
        """The model and its labels are of use only together."""
        files = self.saver.files(self.trainer, path, is_finished=is_finished)
        if self.labels is not None:
            files[path.with_suffix(LABELS_SUFFIX)] = self.labels
        write_together(files)
        return {"saved": str(path), "labels": None if self.labels is None else str(path.with_suffix(LABELS_SUFFIX))}

    def _finish(self) -> None:
        try:
            files = self._save(self.destination, is_finished=True)
        except DunnockError as failure:
            if self.saver.ends is None:
                raise
            model, _ = unfinished_paths(self.destination, [self.destination.suffix, LABELS_SUFFIX])
            self._save(model)
            saved = Problem(cause="it was not made full-integer", remedy=f"the model as trained is in {str(model)!r}")
            raise DunnockError(*failure.problems, saved) from None
        history = self.fit.progress.history
        if self.plot is not None:
            plot_epochs(history, self.plot)
        kept = (best_epoch(history) if self.fit.keep_best else history[-1]).number
        classes = f", and its classes to {files['labels']}" if files["labels"] else ""
        self._report(files | {"kept_epoch": kept}, f"Saved epoch {kept} to {self.destination}{classes}")

    def _keep_unfinished(self) -> None:
        fit = self.fit
        if not fit.engine.steps:
            self._report({"stopped": True, "saved": None}, "Stopped before the first step.")
            return
        text = f"Stopped after {fit.progress}."
        if fit.checkpoint is not None:
            report = {"saved": None, "checkpoint": str(fit.checkpoint)}
            self._report(report | {"stopped": True}, f"{text} The same command goes on from {fit.checkpoint}.")
            return
        ending = ".checkpoint" if self.saver.saves_adapters else ".safetensors"
        model, _, checkpoint = unfinished_paths(self.destination, [self.destination.suffix, LABELS_SUFFIX, ending])
        fit.save(checkpoint)
        fit.restore_best()
        report = self._save(model) | {"checkpoint": str(checkpoint)}
        text += f" Saved the {'best ' if fit.keep_best and fit.progress.history else ''}model so far to {model}."
        self._report(report | {"stopped": True}, f"{text}\nTo go on, add --checkpoint {shlex.quote(str(checkpoint))}")

    def _keep_best(self) -> Problem:
        """A run that diverges late still had a good epoch."""
        model, _ = unfinished_paths(self.destination, [self.destination.suffix, LABELS_SUFFIX])
        self.fit.restore_best()
        self._save(model)
        number = best_epoch(self.fit.progress.history).number
        return Problem(cause="the run did not finish", remedy=f"its best epoch, {number}, is saved in {str(model)!r}")

    def _report(self, fields: dict[str, Any], text: str) -> None:
        if not self.as_json:
            for line in text.split("\n"):
                print_line(line)
            return
        report = {
            "epochs": [asdict(epoch) for epoch in self.fit.progress.history],
            "classes": self.saver.classes,
            "trained": dict(self.trainer.trainable),
            "resumed_after": self.fit.resumed_after,
            "memory_bytes": self.trainer.memory.total,
        }
        print_json(report | fields)
