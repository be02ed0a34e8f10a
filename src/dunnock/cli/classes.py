"""A classifier's best guesses."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from dunnock import TensorInfo
from dunnock.cli.data.labels import Labels
from dunnock.cli.printing import format_shape, print_table
from dunnock.ir.errors import DunnockError, error
from dunnock.ir.types import Array, parameters

_ROUNDING = 1e-3


def real_values(info: TensorInfo, array: Array) -> Array:
    if info.quantization is None:
        return array.astype(np.float64)
    scale, zero_point = parameters(info.quantization, array.ndim)
    return np.asarray((array.astype(np.float64) - zero_point) * scale)


def top_classes(
    infos: Sequence[TensorInfo],
    outputs: Mapping[str, Array],
    labels: Labels | None,
    top: int,
    samples: int | None,
    recorded: Mapping[str, list[str]],
) -> tuple[list[dict[str, Any]], list[str]]:
    """The best classes of the first `samples` rows, and notes on how they were read. Nothing for other models.

    Without `labels`, the names are those that the model has `recorded` for that output.
    """
    rows = {info.name: scores for info in infos if (scores := _as_rows(info, outputs[info.name])) is not None}
    if labels is not None:
        if not rows:
            shapes = ", ".join(f"{name!r} is {format_shape(array.shape)}" for name, array in outputs.items())
            raise error(f"--labels needs an output with one score for each class, but {shapes}", "leave out --labels")
        name, names, note = _labelled_output(rows, labels)
    elif len(rows) == len(infos) == 1:
        name = infos[0].name
        own = recorded.get(name, [])
        names = dict(enumerate(own)) if len(own) == rows[name].shape[1] else {}
        note = None
    else:
        return [], []
    scores = rows[name][:samples]
    notes = [note] if note else []
    if np.isnan(scores).any() or np.isposinf(scores).any() or np.isneginf(scores).all(axis=1).any():
        raise error(f"output {name!r} holds NaN or infinity, so no class is best", "check the input and its scaling")
    if len(infos) > 1:
        notes.append(f"The classes are those of output {name!r}.")
    is_real = any(info.name == name and (info.quantization or info.dtype.kind == "f") for info in infos)
    if is_real and scores.shape[1] > 1 and (scores.min() < -_ROUNDING or scores.max() > 1 + _ROUNDING):
        powers = np.exp(scores - scores.max(axis=1, keepdims=True))
        scores = powers / powers.sum(axis=1, keepdims=True)
        notes.append("The scores are the softmax of the model's output.")
    classes = [
        {"sample": sample, "index": index, "label": names.get(index), "score": float(row[index])}
        for sample, row in enumerate(scores)
        for index in np.argsort(-row, kind="stable")[:top].tolist()
        if row[index] != 0 or not row.any()  # Quantised probabilities end in a tie of zeros, which ranks nothing.
    ]
    return classes, notes


def _as_rows(info: TensorInfo, array: Array) -> Array | None:
    """[samples, classes], where that is what the output holds."""
    holds_scores = array.dtype.kind == "f" or array.dtype.itemsize <= 2
    if not holds_scores or not array.size or not array.ndim or sum(extent > 1 for extent in array.shape[1:]) > 1:
        return None
    return real_values(info, array).reshape(len(array) if array.ndim > 1 else 1, -1)


def _labelled_output(rows: Mapping[str, Array], labels: Labels) -> tuple[str, dict[int, str], str | None]:
    """The first output that the labels fit line for line, or else the first that they fit with a background class."""
    failures = []
    for name, scores in sorted(rows.items(), key=lambda row: row[1].shape[1] != max(labels.names) + 1):
        try:
            return name, *labels.for_classes(scores.shape[1])
        except DunnockError as failure:
            failures.append(failure)
    raise failures[0]


def print_classes(classes: Sequence[Mapping[str, Any]]) -> None:
    columns = {"sample": "Sample", "score": "Score", "index": "Class", "label": "Label"}
    if not any(entry["sample"] for entry in classes):
        del columns["sample"]
    if not any(entry["label"] for entry in classes):
        del columns["label"]
    shown = ({**entry, "score": f"{entry['score']:.3f}", "label": entry["label"] or "-"} for entry in classes)
    print_table(list(columns.values()), ([entry[key] for key in columns] for entry in shown))
