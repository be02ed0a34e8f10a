"""What a detector found."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from dunnock import TensorInfo
from dunnock.cli.classes import real_values
from dunnock.cli.data.labels import Labels
from dunnock.cli.printing import print_line, print_table
from dunnock.ir.types import Array

if TYPE_CHECKING:
    from dunnock.api.summary import Detector

_SIDES = ("top", "left", "bottom", "right")


def list_detections(
    detector: Detector,
    infos: Sequence[TensorInfo],
    outputs: Mapping[str, Array],
    labels: Labels | None,
    min_score: float,
) -> tuple[list[dict[str, Any]], list[str]]:
    """The detections, strongest first, with sides as fractions of the picture; and notes on how they were read."""
    names, note = ({}, None) if labels is None else labels.for_classes(detector.class_count)
    real = {info.name: real_values(info, outputs[info.name]) for info in infos}
    rows = zip(real[detector.boxes].reshape(-1, 4).tolist(), real[detector.classes].flat, real[detector.scores].flat)
    # Rows beyond the count of detections have a score of zero.
    found = [
        {"index": round(index), "label": names.get(round(index)), "score": float(score), "box": dict(zip(_SIDES, box))}
        for box, index, score in sorted(rows, key=lambda row: -row[2])
        if score != 0
    ]
    strong = [entry for entry in found if entry["score"] >= min_score]
    notes = [note] if note else []
    if len(strong) < len(found):
        notes.append(f"Left out {len(found) - len(strong)} with a score below {min_score:g}. --min-score changes that.")
    return strong, notes


def print_detections(detections: Sequence[Mapping[str, Any]]) -> None:
    if not detections:
        print_line("Nothing was detected.")
        return
    sides = ("left", "top", "right", "bottom")
    rows = [
        (f"{found['score']:.3f}", found["index"], found["label"] or "-", *(f"{found['box'][s]:.3f}" for s in sides))
        for found in detections
    ]
    print_table(("Score", "Class", "Label", *map(str.capitalize, sides)), rows)
