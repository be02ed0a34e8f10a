"""The model cache: one safetensors file that holds a finished model. Its kernels are in the kernel cache."""

from __future__ import annotations

import hashlib
import json
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import safetensors.numpy

from dunnock.compat.nnrt.enums import DataType, OperationType, ReturnCode
from dunnock.compat.nnrt.errors import coded, forbidden, refusal
from dunnock.compat.nnrt.operations import Network, Operation
from dunnock.compat.nnrt.tensors import Entry
from dunnock.formats.atomic import write_atomically
from dunnock.ir.errors import DunnockError, error
from dunnock.ir.types import Array

_FORMAT_VERSION = 1


def _digest(tensors: dict[str, Array]) -> Array:
    total = hashlib.sha256()
    for name in sorted(tensors):
        total.update(f"{name} {tensors[name].dtype} {tensors[name].shape}".encode() + tensors[name].tobytes())
    return np.frombuffer(total.digest(), np.uint8)


@dataclass(frozen=True)
class Cached:
    network: Network
    version: int
    device: str

    def to_bytes(self) -> bytes:
        network = self.network
        description = {
            "format": _FORMAT_VERSION,
            "version": self.version,
            "device": self.device,
            "tensors": [(each.data_type, each.shape, each.scales, each.zero_points) for each in network.tensors],
            "operations": [(each.type, each.given, each.inputs, each.outputs) for each in network.operations],
            "ends": (network.inputs, network.outputs),
        }
        tensors = {str(index): each.data for index, each in enumerate(network.tensors) if each.data is not None}
        tensors["description"] = np.frombuffer(json.dumps(description).encode(), np.uint8)
        return safetensors.numpy.save(tensors | {"sha256": _digest(tensors)})


def from_bytes(contents: bytes) -> Cached:
    try:
        tensors = safetensors.numpy.load(contents)
        if not np.array_equal(tensors.pop("sha256"), _digest(tensors)):
            raise ValueError
        description = json.loads(tensors["description"].tobytes())
        if description["format"] != _FORMAT_VERSION:
            raise ValueError
        entries = [
            Entry(
                DataType(type), tuple(shape), scales=tuple(scales), zero_points=tuple(zeros), data=tensors.get(str(n))
            )
            for n, (type, shape, scales, zeros) in enumerate(description["tensors"])
        ]
        operations = [Operation(OperationType(t), p, tuple(i), tuple(o)) for t, p, i, o in description["operations"]]
        inputs, outputs = map(tuple, description["ends"])
        return Cached(Network(entries, operations, inputs, outputs), description["version"], description["device"])
    except (safetensors.SafetensorError, KeyError, TypeError, ValueError):
        raise refusal(ReturnCode.INVALID_FILE, "the cache is damaged, or not ours", "build from the model") from None


class CacheFile:
    def __init__(self, folder: Path, name: str, version: int, device: str) -> None:
        if not folder.is_dir():
            raise error(f"the cache's folder {str(folder)!r} does not exist", "create it")
        if Path(f"{name}.nncache").name != f"{name}.nncache" or "\0" in name:
            raise error(f"the ModelName is {name!r}", "give one that can be the name of a file")
        self._path, self._version, self._device = folder / f"{name}model.nncache", version, device
        try:
            self._contents = self._path.read_bytes() if self._path.is_file() else b""
            self._found: Cached | None = from_bytes(self._contents)
        except (OSError, DunnockError):
            self._contents, self._found = b"", None
        if self._found and self._found.device == device and self._found.version > version:
            cause = f"the cache has version {self._found.version}, which is newer than {version}"
            raise forbidden(cause, "give that version or a later one, or delete the cache")

    def load(self) -> Network:
        if self._found is None or (self._found.version, self._found.device) != (self._version, self._device):
            cause = f"{str(self._path)!r} holds no sound model of version {self._version} for this device"
            raise error(cause, "build from the model, with the same set_cache")
        return self._found.network

    def store(self, network: Network) -> None:
        """Under the same version too, so that a changed model is never answered by its old self."""
        if (contents := Cached(network, self._version, self._device).to_bytes()) != self._contents:
            with coded(ReturnCode.SAVE_CACHE_EXCEPTION):
                write_atomically(self._path, contents)
