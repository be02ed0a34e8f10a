"""A run's state as a safetensors file. docs/training.md describes the format."""

from __future__ import annotations

import json
from collections.abc import Container, Iterable, Mapping, Set
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy

from dunnock.formats.atomic import write_atomically
from dunnock.ir.errors import DunnockError, Problem, error, quoted, raise_any
from dunnock.ir.types import Array
from dunnock.train.digests import checksum_without

FORMAT, VERSION = "dunnock-checkpoint", 2
_START_AFRESH = "give another path for the checkpoint, or delete the file to start afresh"
FROZEN, STARTING, CONSTANTS = "frozen weights' checksum", "starting weights' checksum", "constants"
_CAUSES = {
    FROZEN: "its frozen weights were other ones",
    STARTING: "it started from other weights",
    "operators": "its model had other operators",
}


@dataclass(frozen=True)
class Checkpoint:
    """`settings` must be the same for a run to resume. `progress` is how far it came."""

    tensors: dict[str, Array]
    settings: dict[str, Any]
    progress: dict[str, Any]
    version: int = VERSION

    @property
    def weight_names(self) -> set[str]:
        return {name.removeprefix("weight ") for name in self.tensors if name.startswith("weight ")}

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
        """Only on the settings that it holds: version 1 has fewer."""
        causes = [
            _CAUSES.get(name, f"its {name} was {stored!r}, but is now {settings.get(name)!r}")
            for name, stored in self.settings.items()
            if settings.get(name) != stored
        ]
        found = {name: array.shape for name, array in self.tensors.items()}
        if unlike := sorted({name for name, _ in found.items() ^ shapes.items()}):
            causes.append(f"it trained other weights, or with another optimiser: {quoted(unlike[:5])} differ")
        refuse_other_run(path, causes)


def refuse_other_run(path: Path, causes: Iterable[str]) -> None:
    remedy = f"resume with the same model, data and options; or {_START_AFRESH}"
    raise_any(Problem(cause=f"{str(path)!r} is of another run: {cause}", remedy=remedy) for cause in causes)


def migrated(
    stored: Checkpoint,
    weights: Mapping[str, Array],
    trainable: Set[str],
    variables: Container[str],
    sources_of_copies: Mapping[str, str],
) -> Checkpoint:
    """A checkpoint of version 1, which trained every float constant, in the terms of a model with these `weights`.

    Those that are not `trainable` now keep their values and lose their moments. Its checksum of the frozen weights is
    restated for today's `variables` if it holds. Weights that it trained as one all go on from that one's values.
    """
    copies = {
        f"{slot} {copy}": stored.tensors[f"{slot} {source}"]
        for copy, source in sources_of_copies.items()
        for slot in {name.partition(" ")[0] for name in stored.tensors}
        if f"{slot} {source}" in stored.tensors and (slot in ("weight", "best") or copy in variables)
    }
    stored = replace(stored, tensors=stored.tensors | copies)
    constants = sorted((stored.weight_names & weights.keys()) - trainable)
    tensors = {
        name: array
        for name, array in stored.tensors.items()
        if name.startswith(("weight ", "best ")) or name.partition(" ")[2] not in constants
    }
    settings = stored.settings | {CONSTANTS: constants}
    if settings[FROZEN] == checksum_without(weights, stored.weight_names | sources_of_copies.keys()):
        settings[FROZEN] = checksum_without(
            weights, {name for name in weights if name in variables or name in constants}
        )
    return replace(stored, tensors=tensors, settings=settings)


def damaged(path: Path, reason: object) -> DunnockError:
    return error(f"{str(path)!r} is not a sound checkpoint ({reason})", _START_AFRESH)


def read_checkpoint(path: Path) -> Checkpoint:
    try:
        with safetensors.safe_open(path, "numpy") as file:
            metadata = file.metadata() or {}
            if metadata.get("format") != FORMAT:
                raise damaged(path, "it holds tensors, but not from a training run of Dunnock's")
            if (version := int(metadata["version"])) > VERSION:
                cause = f"{str(path)!r} is a checkpoint of version {version}, and the newest known is {VERSION}"
                raise error(cause, "upgrade dunnock")
            settings, progress = (dict(json.loads(metadata[part])) for part in ("settings", "progress"))
            if not settings.keys() >= {"loss", "batch_size", "seed", FROZEN}:
                raise damaged(path, "it lacks some of its settings")
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
            return Checkpoint(tensors, settings, progress, version)
    except (OSError, safetensors.SafetensorError, KeyError, TypeError, ValueError) as failure:
        raise damaged(path, failure) from None
