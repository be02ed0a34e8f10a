"""What `dunnock train` saves: a model in its user's format, or adapters alone."""

from __future__ import annotations

import warnings
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

import dunnock
from dunnock import Model
from dunnock.api.contents import check_saveable, contents_of, format_named_by
from dunnock.api.model import module_of, with_metadata
from dunnock.cli.data.datasets import LabelledData
from dunnock.formats.adapters import SUFFIX
from dunnock.formats.labels import labels_entry
from dunnock.ir.types import Array
from dunnock.train.trainer import Trainer

_MOST_CALIBRATION_SAMPLES = 128


def own_ends(model: Model) -> str | None:
    """The type of a full-integer model's outputs."""
    ends = (*model.inputs, *model.outputs)
    if any(end.dtype.kind == "f" for end in ends) or not any(end.quantization for end in model.outputs):
        return None
    names = {end.dtype.name for end in ends if end.quantization}
    return names.pop() if len(names) == 1 and names <= {"int8", "uint8"} else None


@dataclass(frozen=True, kw_only=True)
class Saver:
    """With `ends`, a finished model is made full-integer, by calibrating on `data`."""

    destination: Path
    classes: list[str] | None = None
    ends: str | None = None
    data: LabelledData | None = None

    @property
    def saves_adapters(self) -> bool:
        return self.destination.suffix == SUFFIX

    def check(self, model: Model) -> None:
        if not self.saves_adapters:
            check_saveable(module_of(model), format_named_by(self.destination), changed=True)

    def files(self, trainer: Trainer, path: Path, *, is_finished: bool) -> dict[Path, bytes | Iterable[bytes]]:
        if self.saves_adapters:
            return {path: trainer._adapters_contents()}
        model = trainer.model
        if self.classes is not None:
            model = with_metadata(model, labels_entry({trainer._task.output or "": self.classes}))
        if is_finished and self.ends is not None:
            model = dunnock.quantize(model, self._batches(model), ends=self.ends, measure_speed=False, report=_warn)
        return contents_of(module_of(model), path)

    def _batches(self, model: Model) -> Iterator[dict[str, Array]]:
        """Evenly spread, since a folder's samples are in the order of their classes."""
        assert self.data is not None
        ranks = {info.name: len(info.shape) for info in model.inputs}
        count = min(len(self.data), _MOST_CALIBRATION_SAMPLES)
        for place in np.linspace(0, len(self.data) - 1, count).round().astype(int):
            yield {name: x if x.ndim == ranks[name] else x[None] for name, x in self.data[place][0].items()}


def _warn(report: dunnock.QuantizationReport) -> None:
    for warning in report.warnings:
        warnings.warn(f"{warning}.", stacklevel=2)
