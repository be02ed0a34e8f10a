"""Charts, saved as pictures."""

from __future__ import annotations

import io
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from dunnock.cli.destinations import check_writable
from dunnock.formats.atomic import write_atomically
from dunnock.ir.errors import error

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from dunnock.train import Epoch

_FORMATS = (".png", ".svg", ".pdf")


def check_plot(path: Path) -> None:
    """Called ahead, so that a long run is not lost."""
    if path.suffix.lower() not in _FORMATS:
        raise error(f"--plot cannot write {str(path)!r}", f"end the name in one of {', '.join(_FORMATS)}")
    check_writable(path, "--plot")
    new_figure(1, 1)


def new_figure(width: float, height: float) -> Figure:
    try:
        from matplotlib.figure import Figure
    except ImportError:
        raise error("--plot needs matplotlib, which is not installed", "pip install 'dunnock[plot]'") from None
    return Figure(figsize=(width, height), layout="constrained", dpi=120)


def save_figure(figure: Figure, path: Path) -> None:
    contents = io.BytesIO()
    figure.savefig(contents, format=path.suffix.lower().removeprefix("."))
    write_atomically(path, contents.getvalue())


def plot_epochs(history: Sequence[Epoch], path: Path) -> None:
    numbers, held_out = [epoch.number for epoch in history], [e.validation for e in history if e.validation]
    accuracies = [100 * metrics.accuracy for metrics in held_out if metrics.accuracy is not None]
    figure = new_figure(10 if accuracies else 6, 4)
    charts = figure.subplots(1, 2 if accuracies else 1, squeeze=False)[0]
    charts[0].plot(numbers, [epoch.loss for epoch in history], ".-", label="training")
    charts[0].plot(numbers[len(numbers) - len(held_out) :], [m.loss for m in held_out], ".-", label="validation")
    charts[0].set(ylabel="Loss", ylim=(0, None))
    if held_out:
        charts[0].legend()
    if accuracies:
        charts[1].plot(numbers[-len(accuracies) :], accuracies, ".-", color="C1")
        charts[1].set(ylabel="Validation accuracy, %")
    for chart in charts:
        chart.set(xlabel="Epoch")
        chart.locator_params(axis="x", integer=True)
        chart.grid(alpha=0.3)
    save_figure(figure, path)
