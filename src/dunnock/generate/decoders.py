"""What runs a language model: a program of our own, or the graph of an onnxruntime-genai folder."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Protocol

import numpy as np

from dunnock.backends import pages
from dunnock.ir.dims import Sizes
from dunnock.ir.types import INT64, UINT8, Array
from dunnock.runtime.compiled_graph import CompiledGraph, MemoryUse
from dunnock.runtime.program import Arena, CompiledProgram

CHUNK = 128
"""The most tokens of one run. Memory then grows with the context, and not with its square."""
_SEEN_STEP = 16
"""The part of the cache that is read grows by this much, so that few tokens pay for binding a new size."""
_FIRST_STATE = 3


class Decoder(Protocol):
    @property
    def vocabulary(self) -> int: ...

    @property
    def memory(self) -> MemoryUse: ...

    def run(self, tokens: Sequence[int], start: int) -> Array:
        """The last one's logits, for at most `CHUNK` tokens that follow the first `start` of those given so far."""


class CachedDecoder:
    """Runs the graph of `decoder_graph`."""

    def __init__(self, compiled: CompiledGraph, context: int) -> None:
        self._context = context
        self._program = CompiledProgram(compiled, Arena())
        kept = compiled.types[_FIRST_STATE : compiled.input_count]
        nothing = Sizes({})
        # Pages of the cache take memory only once they are written.
        self._cache = [pages.allocate(nothing(x.nbytes)).view(x.dtype).reshape(nothing.shape(x.shape)) for x in kept]
        most = min(CHUNK, context)
        corners = [Sizes({"tokens": count, "seen": context}) for count in range(1, most + 1)]
        plan = compiled.plan(corners[-1], compiled.capacity_for(*corners))
        self._program.adopt(plan)
        cache_bytes = sum(array.nbytes for array in self._cache)
        self.memory = MemoryUse(
            weights=plan.memory.weights, activations=plan.memory.activations + cache_bytes, scratch=plan.memory.scratch
        )
        self.vocabulary = nothing(compiled.types[compiled.input_count].shape[0])

    def run(self, tokens: Sequence[int], start: int) -> Array:
        end = start + len(tokens)
        seen = min(-(-end // _SEEN_STEP) * _SEEN_STEP, self._context)
        inputs: list[Array] = [np.array(tokens, INT64), np.arange(start, end, dtype=INT64), np.empty((seen, 0), UINT8)]
        inputs += self._cache
        return self._program.run(inputs, (len(tokens), seen), lambda: Sizes({"tokens": len(tokens), "seen": seen}))[0]
