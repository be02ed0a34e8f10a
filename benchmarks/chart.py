"""Draws the README's picture from the tables of docs/performance.md."""

from __future__ import annotations

import matplotlib
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter

from benchmarks.models import REPOSITORY

MODELS = ("resnet18", "resnet50", "mobilenetv2", "minilm", "deeplabv3", "mobilenetv2_int8", "kws_int8")
CHARTS = {
    "Speed on one Ice Lake core,\nagainst the fastest peer": ("Speed", 6),
    "Warm start on Zen 3,\nagainst the file's own runtime": ("Start-up", 3),
    "Peak memory on Zen 3,\nagainst the file's own runtime": ("Start-up", 6),
}
"""The section of each, and the column of its ratio."""


def ratios(page: str, section: str, column: int) -> list[float]:
    text = page.split(f"\n## {section}\n")[1].split("\n## ")[0]
    rows = [line.strip("| ").split(" | ") for line in text.splitlines() if line.startswith("|")]
    return [float(next(row for row in rows if row[0] == model)[column].removesuffix("x")) for model in MODELS]


def main() -> None:
    page = (REPOSITORY / "docs" / "performance.md").read_text()
    figure = Figure(figsize=(9, 3), layout="constrained")
    for chart, (title, place) in zip(figure.subplots(1, len(CHARTS), sharey=True), CHARTS.items()):
        found = ratios(page, *place)
        bars = chart.barh(MODELS, found, color=["#3b7a57" if ratio >= 1 else "#b5482a" for ratio in found])
        chart.bar_label(bars, [f"{ratio:.2f}x" for ratio in found], padding=3, fontsize=8)
        chart.axvline(1, color="black", linewidth=0.8)
        chart.set(xlim=(0, 3.3), ylim=(len(MODELS) - 0.5, -0.5))
        chart.set_title(title, fontsize=9)
        chart.xaxis.set_major_formatter(FuncFormatter(lambda ratio, _: f"{ratio:g}x"))
        chart.spines[["top", "right"]].set_visible(False)
    figure.supxlabel("Times better than the peer. Below 1x, Dunnock loses.", fontsize=9)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "dunnock"}):
        figure.savefig(REPOSITORY / "docs" / "ratios.svg", metadata={"Date": None})


if __name__ == "__main__":
    main()
