"""A run's state as a safetensors file. docs/training.md describes the format."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy

from dunnock.formats.atomic import write_atomically
from dunnock.ir.errors import DunnockError, Problem, error, quoted, raise_any
from dunnock.ir.types import Array

FORMAT, VERSION = "dunnock-checkpoint", 1
_START_AFRESH = "give another path for the checkpoint, or delete the file to start afresh"


@dataclass(frozen=True)
class Checkpoint:
    """`settings` must be the same for a run to resume. `progress` is how far it came."""

    tensors: dict[str, Array]
    settings: dict[str, Any]
    progress: dict[str, Any]

    def write(self, path: Path) -> None:
        if broken := [name for name, array in self.tensors.items() if not np.isfinite(array).all()]:
            raise error(
                f"{quoted(broken[:3])} turned NaN or infinite, so the checkpoint was left as it was",
                "lower the learning rate, or clip the gradients",
            )
        texts = {"settings": json.dumps(self.settings), "progress": json.dumps(self.progress)}
        metadata = {"format": FORMAT, "version": str(VERSION), **texts}
        write_atomically(path, safetensors.numpy.save(self.tensors, metadata))

    def check_fits(self, path: Path, settings: Mapping[str, Any], shapes: Mapping[str, tuple[int, ...]]) -> None:
        causes = [
            f"its {name} was {self.settings.get(name)!r}, but is now {value!r}"
            for name, value in settings.items()
            if self.settings.get(name) != value
        ]
        found = {name: array.shape for name, array in self.tensors.items()}
        if unlike := sorted({name for name, _ in found.items() ^ shapes.items()}):
            causes.append(f"it trained other weights, or with another optimiser: {quoted(unlike[:5])} differ")
        remedy = f"resume with the same model, data and options; or {_START_AFRESH}"
        raise_any(Problem(cause=f"{str(path)!r} is of another run: {cause}", remedy=remedy) for cause in causes)


def damaged(path: Path, reason: object) -> DunnockError:
    return error(f"{str(path)!r} is not a sound checkpoint ({reason})", _START_AFRESH)


def read_checkpoint(path: Path) -> Checkpoint:
    try:
        with safetensors.safe_open(path, "numpy") as file:
            metadata = file.metadata() or {}
            if metadata.get("format") != FORMAT:
                raise damaged(path, "it holds tensors, but not from a training run of Dunnock's")
            if int(metadata["version"]) > VERSION:
                cause = (
                    f"{str(path)!r} is a checkpoint of version {metadata['version']}, and the newest known is {VERSION}"
                )
                raise error(cause, "upgrade dunnock")
            settings, progress = (dict(json.loads(metadata[part])) for part in ("settings", "progress"))
            return Checkpoint({name: file.get_tensor(name) for name in file.keys()}, settings, progress)  # noqa: SIM118
    except (OSError, safetensors.SafetensorError, KeyError, TypeError, ValueError) as failure:
        raise damaged(path, failure) from None
