"""An onnxruntime-genai folder. Its own graph is run, with the cache passed in and out."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import Any

import numpy as np

from dunnock.api.loading import load
from dunnock.generate.decoders import CHUNK
from dunnock.generate.description import check_family, unknown
from dunnock.ir.errors import quoted
from dunnock.ir.types import FLOAT32, Array
from dunnock.runtime.compiled_graph import MemoryUse

CONFIG_NAME = "genai_config.json"


class GenaiDecoder:
    def __init__(self, folder: str, settings: dict[str, Any], context: int, threads: int | None) -> None:
        """`settings` is the configuration's `model`."""
        check_family(settings["type"])
        about = settings["decoder"]
        model = load(os.path.join(folder, about["filename"]))
        self._types = {info.name: info.dtype for info in model.inputs}
        given, taken = about["inputs"], about["outputs"]
        self._names = [given.get(role, role) for role in ("input_ids", "attention_mask", "position_ids")]
        self._logits = taken["logits"]
        self._presents = {
            given[f"past_{part}_names"] % layer: taken[f"present_{part}_names"] % layer
            for layer in range(about["num_hidden_layers"])
            for part in ("key", "value")
        }
        if others := self._types.keys() - {*self._names, *self._presents}:
            raise unknown(f"a decoder with the input {quoted(sorted(others))}")
        shape = (1, about["num_key_value_heads"], 0, about["head_size"])
        self._cache = {name: np.zeros(shape, self._types[name]) for name in self._presents}
        self.vocabulary = int(settings["vocab_size"])
        count = min(CHUNK, context)
        largest = dict(zip(self._names, [(1, count), (1, context), (1, count)]))
        largest |= dict.fromkeys(self._presents, (*shape[:2], context - count, shape[3]))
        self._session = model.compile(threads=threads, shapes={name: largest[name] for name in self._types})
        self._cache_bytes = sum(shape[1] * context * shape[3] * array.itemsize for array in self._cache.values())

    @property
    def memory(self) -> MemoryUse:
        """A run reads one copy of the cache and writes another."""
        own = self._session.memory
        return MemoryUse(weights=own.weights, activations=own.activations + 2 * self._cache_bytes, scratch=own.scratch)

    def run(self, tokens: Sequence[int], start: int) -> Array:
        end = start + len(tokens)
        rows = zip(self._names, (tokens, np.ones(end), np.arange(start, end)))
        inputs = {name: np.array([row], self._types[name]) for name, row in rows if name in self._types}
        outputs = self._session.run(inputs | {name: past[:, :, :start] for name, past in self._cache.items()})
        self._cache = {past: outputs[present] for past, present in self._presents.items()}
        return np.array(outputs[self._logits][0, -1], FLOAT32)
