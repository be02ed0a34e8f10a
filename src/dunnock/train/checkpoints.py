"""A run's state as a safetensors file. docs/training.md describes the format."""

from __future__ import annotations

import json
from collections.abc import Callable, Collection, Container, Iterable, Iterator, Mapping, Set
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import safetensors

from dunnock.formats.atomic import write_atomically
from dunnock.ir.errors import DunnockError, Problem, error, quoted, raise_any
from dunnock.ir.types import Array
from dunnock.train.digests import checksum_without

FORMAT, VERSION = "dunnock-checkpoint", 3
_START_AFRESH = "give another path for the checkpoint, or delete the file to start afresh"
FROZEN, STARTING, CONSTANTS = "frozen weights' checksum", "starting weights' checksum", "constants"
_FAILURES = OSError, safetensors.SafetensorError, KeyError, TypeError, ValueError
_CAUSES = {
    FROZEN: "its frozen weights were other ones",
    STARTING: "it started from other weights",
    "operators": "its model had other operators",
}


class Lazy(Mapping[str, Array]):
    """Tensors that are made each time they are asked for, so that only one at a time takes memory."""

    def __init__(self, names: Collection[str], read: Callable[[str], Array]) -> None:
        self._names, self._read = dict.fromkeys(names), read

    def __getitem__(self, name: str) -> Array:
        if name not in self._names:
            raise KeyError(name)
        return self._read(name)

    def __contains__(self, name: object) -> bool:
        return name in self._names

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)


def _streamed(tensors: Mapping[str, Array], metadata: Mapping[str, str]) -> Iterator[bytes]:
    """A safetensors file of floats. The library would hold all of it in memory."""
    header: dict[str, object] = {"__metadata__": metadata}
    end = 0
    for name, array in tensors.items():
        start, end = end, end + array.nbytes
        header[name] = {"dtype": f"F{8 * array.itemsize}", "shape": array.shape, "data_offsets": (start, end)}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    yield len(text).to_bytes(8, "little") + text
    yield from (array.tobytes() for array in tensors.values())


@dataclass(frozen=True)
class Checkpoint:
    """`settings` must be the same for a run to resume. `progress` is how far it came."""

    tensors: Mapping[str, Array]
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
        write_atomically(path, _streamed(self.tensors, metadata))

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
    stored = replace(stored, tensors={**stored.tensors, **copies})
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
            if version == 2:  # Its checksums of the data took class numbers as one-hot arrays.
                progress = {key: value for key, value in progress.items() if key not in ("data", "validation_data")}
            return Checkpoint(Lazy(file.keys(), partial(_tensor, path, metadata)), settings, progress, version)
    except _FAILURES as failure:
        raise damaged(path, failure) from None


def _tensor(path: Path, metadata: Mapping[str, str], name: str) -> Array:
    try:
        with safetensors.safe_open(path, "numpy") as file:  # Opened for each, so that its pages are let go.
            if file.metadata() != metadata:
                raise error(f"{str(path)!r} changed while it was read", "give each run a checkpoint of its own")
            return np.asarray(file.get_tensor(name))
    except _FAILURES as failure:
        raise damaged(path, failure) from None
