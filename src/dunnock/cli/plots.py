"""Charts, saved as pictures."""

from __future__ import annotations

import io
import itertools
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from dunnock.cli.destinations import check_destinations
from dunnock.cli.printing import brief_nodes, plain
from dunnock.formats.atomic import write_atomically
from dunnock.ir.errors import error
from dunnock.ir.extras import import_extra

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from dunnock import Profile
    from dunnock.train import Epoch

_SLOWEST_STEPS = 15
_FORMATS = (".png", ".svg", ".pdf")


def check_plot(path: Path) -> None:
    """Called ahead, so that a long run is not lost."""
    if path.suffix.lower() not in _FORMATS:
        raise error(f"--plot cannot write {str(path)!r}", f"end the name in one of {', '.join(_FORMATS)}")
    check_destinations({"--plot": path}, ())
    new_figure(1, 1)


def new_figure(width: float, height: float) -> Figure:
    kind: type[Figure] = import_extra("matplotlib.figure", "plot", "--plot").Figure
    return kind(figsize=(width, height), layout="constrained", dpi=120)


def save_figure(figure: Figure, path: Path) -> None:
    contents = io.BytesIO()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # A node's name may be in any script.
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


def plot_profile(profile: Profile, path: Path) -> None:
    """Three charts: every step's time by operator, the slowest steps by name, and the live memory through the run."""
    steps = profile.steps
    figure = new_figure(13, 7)
    charts = figure.subplot_mosaic([["all", "slowest"], ["memory", "slowest"]], width_ratios=[3, 2])
    times = [step.seconds * 1e3 for step in steps]
    kinds = [total.operator for total in profile.by_operator]
    for colour, kind in enumerate(kinds):
        own = [number for number, step in enumerate(steps) if step.operator == kind]
        charts["all"].bar(
            own, [times[number] for number in own], color=f"C{colour}", label=plain(kind).replace("$", r"\$")
        )
    charts["all"].set(title="Time of each step", xlabel="Step", ylabel="ms")
    figure.legend(
        *(part[:10] for part in charts["all"].get_legend_handles_labels()),
        loc="outside lower center",
        ncols=5,
        frameon=False,
    )

    slowest = sorted(range(len(steps)), key=times.__getitem__)[-_SLOWEST_STEPS:]
    colours = [f"C{kinds.index(steps[number].operator)}" for number in slowest]
    charts["slowest"].barh(range(len(slowest)), [times[number] for number in slowest], color=colours)
    labels = [f"{number}: {plain(steps[number].operator)} {brief_nodes(steps[number].nodes)}" for number in slowest]
    charts["slowest"].set_yticks(range(len(slowest)), labels, parse_math=False, fontsize=8)
    charts["slowest"].set(title="The slowest steps", xlabel="ms")

    edges = list(itertools.accumulate(times, initial=0))
    charts["memory"].stairs([step.live_bytes / 1e6 for step in steps], edges, fill=True, color="slategray")
    charts["memory"].set(title="Activations alive on the host", xlabel="ms into the run", ylabel="MB", ylim=(0, None))
    save_figure(figure, path)
