"""Gathers the options, and builds a model for one device."""

from __future__ import annotations

import os
from pathlib import Path

from dunnock.api.loading import load
from dunnock.api.model import Model as LoadedModel
from dunnock.backends.cores import usable_cores
from dunnock.compat.codes import as_path, member
from dunnock.compat.nnrt import cache
from dunnock.compat.nnrt.devices import backends_of
from dunnock.compat.nnrt.enums import PerformanceMode, Priority, ReturnCode
from dunnock.compat.nnrt.errors import Handle, c_function, coded, forbidden, refusal
from dunnock.compat.nnrt.model import Model
from dunnock.compat.nnrt.operations import Network
from dunnock.compat.nnrt.program import Program
from dunnock.ir.counts import is_whole
from dunnock.ir.errors import error

_RESERVED_VERSION = 2**32 - 1


class Compilation(Handle):
    """Its source is a finished `Model`, or else one of those that the `construct_` methods name."""

    @c_function
    def __init__(self, model: Model) -> None:
        if not isinstance(model, Model):
            raise error(f"{model!r} is no nnrt.Model", "give one, or use Compilation.construct_for_cache()")
        self._start(model)

    def _start(self, source: Model | Path | bytes | None) -> Compilation:
        self._source, self._device, self._uses_float16, self._has_tried = source, 0, False, False
        self._mode, self._priority = PerformanceMode.NONE, Priority.NONE
        self._cache: tuple[Path, int] | None = None
        self._module: bytes | None = None
        self._extensions: dict[str, bytes] = {}
        self._program: Program | None = None
        return self

    @classmethod
    def construct_for_cache(cls) -> Compilation:
        return cls.__new__(cls)._start(None)

    @classmethod
    @c_function
    def construct_with_offline_model_file(cls, path: str | os.PathLike[str]) -> Compilation:
        """An offline model is any file that `dunnock.load` opens."""
        return cls.__new__(cls)._start(as_path(path))

    @classmethod
    @c_function
    def construct_with_offline_model_buffer(cls, buffer: bytes) -> Compilation:
        return cls.__new__(cls)._start(_bytes("the buffer", buffer))

    def _check_configuring(self) -> None:
        if self._program is not None:
            raise forbidden("the compilation is built", "set every option before build")

    @c_function
    def set_device(self, device_id: int) -> None:
        self._check_configuring()
        self._device = device_id

    @c_function
    def set_cache(self, path: str | os.PathLike[str], version: int) -> None:
        self._check_configuring()
        if not is_whole(version) or not 0 <= version < _RESERVED_VERSION:
            raise error(f"the cache's version is {version!r}", f"give a whole number below {_RESERVED_VERSION}")
        self._cache = as_path(path), int(version)

    @c_function
    def set_performance_mode(self, mode: int) -> None:
        """LOW uses one core, MEDIUM half of them, and the others all."""
        self._check_configuring()
        self._mode = member(PerformanceMode, mode)

    @c_function
    def set_priority(self, priority: int) -> None:
        """A run does not start while one of a higher priority is waiting or running. NONE takes no part."""
        self._check_configuring()
        self._priority = member(Priority, priority)

    @c_function
    def enable_float16(self, enabled: bool = True) -> None:
        self._check_configuring()
        self._uses_float16 = bool(enabled)

    @c_function
    def add_extension_config(self, name: str, value: bytes | str) -> None:
        """Only "ModelName" has an effect: it names the cache's file."""
        self._check_configuring()
        if not isinstance(name, str) or not name:
            raise error(f"the extension's name is {name!r}", "give some text")
        new = _bytes(name, value.encode() if isinstance(value, str) else value)
        self._extensions[name] = self._extensions[name] + b"|" + new if name in self._extensions else new

    @c_function
    def import_cache_from_buffer(self, buffer: bytes) -> None:
        self._check_configuring()
        self._module = _bytes("the buffer", buffer)

    @c_function
    def export_cache_to_buffer(self) -> bytes:
        if self._program is None:
            raise error("the compilation is not built", "call build first")
        if not isinstance(network := self._program.source, Network):
            raise refusal(ReturnCode.UNSUPPORTED, "an offline model has no cache", "keep the file itself")
        return cache.Cached(network, 0, backends_of(self._device)[0]).to_bytes()

    @c_function
    def build(self) -> None:
        if self._has_tried:
            raise error("build has been called already", "make another compilation")
        self._has_tried = True
        backends, file = backends_of(self._device), None
        if self._cache is not None:
            name = os.fsdecode(self._extensions.get("ModelName", b""))
            file = cache.CacheFile(self._cache[0], name, self._cache[1], backends[0])
        threads = {PerformanceMode.LOW: 1, PerformanceMode.MEDIUM: max(usable_cores() // 2, 1)}.get(self._mode)
        precision = "float16" if self._uses_float16 else "float32"
        program = Program(self._chosen_source(file), {"backends": backends, "threads": threads, "precision": precision})
        if file is not None and isinstance(program.source, Network):
            file.store(program.source)
        self._program, self._source, self._module = program, None, None

    def _chosen_source(self, file: cache.CacheFile | None) -> Network | LoadedModel:
        source = self._source
        if self._module is not None:
            if source is not None:
                raise error("it has both a model and an imported cache", "give it only one")
            return cache.from_bytes(self._module).network
        if isinstance(source, Model):
            if not source._is_alive or source._finished is None:
                raise error("the model is not finished, or has been destroyed", "call finish, and then build")
            return source._finished
        if source is not None:
            with coded(ReturnCode.FAILED):
                return load(source)
        if file is None:
            raise error("it has no model and no cache", "call set_cache or import_cache_from_buffer")
        return file.load()


def _bytes(role: str, given: object) -> bytes:
    if not isinstance(given, bytes | bytearray | memoryview) or not len(given):
        raise error(f"{role} is {given!r}", "give some bytes")
    return bytes(given)
