"""`dunnock train` for an NNTrainer INI file, which itself says how to train."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from itertools import chain
from pathlib import Path

import typer

from dunnock.api.loading import RANDOM_WEIGHTS, locate, model_files
from dunnock.cli.destinations import check_destinations
from dunnock.cli.plots import check_plot, plot_epochs
from dunnock.cli.printing import print_json, print_line
from dunnock.cli.stopping import Stopped, stoppable, unfinished_paths
from dunnock.formats.nntrainer.description import DATA_KEYS, Description
from dunnock.formats.nntrainer.properties import Properties
from dunnock.formats.nntrainer.reader import read_description
from dunnock.formats.nntrainer.summary import summary_table
from dunnock.ir.errors import error
from dunnock.train import fitting
from dunnock.train.checks import parse_bytes
from dunnock.train.nntrainer.data import RawFile
from dunnock.train.nntrainer.learner import Epoch, Learner

OPTIONS = {
    *("source", "data_path", "destination", "epochs", "batch_size", "validation"),
    *("weights", "memory_budget", "swap", "plot", "backends", "threads", "as_json"),
}


def _destination(path: Path, description: Description, given: Path | None) -> Path:
    """There is always one, so that no run's work is lost."""
    if given is not None:
        if given.suffix.lower() != ".bin":
            raise error(f"-o takes a .bin file for an INI model, but got {str(given)!r}", "end the name in .bin")
        return given
    if (stated := description.settings["save_path"]) is not None:
        return Path(stated)
    if os.path.lexists(beside := path.with_suffix(".bin")) and not description.settings["continue_train"]:
        raise error(f"{path.name!r} has no save_path, and {str(beside)!r} exists", "say where to save, with -o")
    return beside


def _in_our_terms(epoch: Epoch) -> fitting.Epoch:
    score = epoch.validation
    metrics = None if score is None else fitting.Metrics(loss=score.loss, accuracy=score.accuracy / 100)
    return fitting.Epoch(number=epoch.number, loss=epoch.loss, validation=metrics)


def _keep_unfinished(learner: Learner, destination: Path) -> tuple[str | None, str]:
    """Gives the file that it wrote, and what to say."""
    if not learner.progress.steps:
        return None, "Stopped before the first step."
    (unfinished,) = unfinished_paths(destination, [".bin"])
    learner.save(unfinished)
    text = f"Stopped. Saved the weights so far to {unfinished}"
    if learner.description.settings["continue_train"] and os.path.exists(destination):
        return str(unfinished), f"{text}. The same command goes on from the last whole epoch, in {destination}."
    return str(unfinished), f"{text}, which --weights goes on from."


def train_ini(
    source: str,
    *,
    epochs: int | None,
    batch_size: int | None,
    data: Mapping[str, Path | None],
    destination: Path | None,
    weights: str | None,
    memory_budget: str | None,
    swap: Path | None,
    plot: Path | None,
    backends: Sequence[str],
    threads: int | None,
    as_json: bool,
) -> None:
    """What is not None stands in for what the file says."""
    path = Path(str(locate(source)))
    description = read_description(path)
    destination = _destination(path, description, destination)
    settings: dict[str, object] = {"epochs": epochs, "batch_size": batch_size, "save_path": destination}
    settings |= {} if swap is None else {"fsu": "true", "fsu_path": swap}
    description.settings.update((key, str(value)) for key, value in settings.items() if value is not None)
    description.data |= {part: Properties(DATA_KEYS, [("path", str(file))]) for part, file in data.items() if file}
    written = {"save_path": destination, "save_best_path": description.settings["save_best_path"], "--plot": plot}
    data_files = [own["path"] for own in description.data.values()]
    # A run that continues replaces the file that it goes on from. No other run may.
    spared_weights = None if description.settings["continue_train"] else weights
    check_destinations(written, chain(data_files, model_files(source, spared_weights)))
    if plot is not None:
        check_plot(plot)
    most_bytes = None if memory_budget is None else parse_bytes("--memory-budget", memory_budget)
    learner, sources = Learner(description), {part: RawFile(own["path"]) for part, own in description.data.items()}
    learner.prepare(sources)
    if not any(weight.is_trained for weight in learner.network.weights):
        raise error(f"{path.name!r} has no layer with weights that train", "set trainable = true on such a layer")
    resumes = description.settings["continue_train"] and os.path.exists(destination)
    if resumes or weights not in (None, RANDOM_WEIGHTS):
        learner.load(destination if resumes else Path(str(locate(str(weights)))))
    if not as_json:
        print(summary_table(description, learner.network), end="")
        if resumes:
            print_line(f"Resuming from {destination}, after epoch {learner.progress.epochs}.")
    history: list[fitting.Epoch] = []

    def report(epoch: Epoch) -> None:
        history.append(_in_our_terms(epoch))
        if not as_json:
            print(epoch, flush=True)

    with stoppable():
        try:
            score = learner.run(sources, report, threads=threads, backends=backends, most_bytes=most_bytes)
        except Stopped as stop:
            saved, text = _keep_unfinished(learner, destination)
            if as_json:
                print_json({"epochs": [asdict(epoch) for epoch in history], "stopped": True, "saved": saved})
            else:
                print_line(text)
            raise typer.Exit(stop.status) from None
    if plot is not None and history:
        plot_epochs(history, plot)
    if as_json:
        tested = None if score is None else {"loss": score.loss, "accuracy": score.accuracy / 100}
        print_json({"epochs": [asdict(epoch) for epoch in history], "test": tested, "saved": str(destination)})
        return
    if score is not None:
        print(score.as_test())
    print_line(f"Saved {destination}." if history else "All epochs were done already.")
