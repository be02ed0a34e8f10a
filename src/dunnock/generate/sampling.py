"""Chooses the next token from its logits."""

from __future__ import annotations

import math
import numbers
from typing import Any

import numpy as np

from dunnock.ir.counts import is_count
from dunnock.ir.errors import error
from dunnock.ir.types import Array

_FEW = 256
"""Top-p sorts only so many of the likeliest tokens, where they are enough."""


class Sampler:
    """Temperature, then top-k, then top-p, as in transformers."""

    def __init__(self, temperature: Any, top_k: int | None, top_p: Any, seed: int | None) -> None:
        if not isinstance(temperature, numbers.Real) or not 0 <= float(temperature) < math.inf:
            raise error(f"temperature is {temperature!r}", "give 0 for the likeliest token, or a number such as 0.7")
        if top_k is not None and not is_count(top_k):
            raise error(f"top_k is {top_k!r}", "give a whole number from 1, or leave it out")
        if not isinstance(top_p, numbers.Real) or not 0 < float(top_p) <= 1:
            raise error(f"top_p is {top_p!r}", "give a number above 0 and at most 1")
        if seed is not None and not is_count(seed, 0):
            raise error(f"seed is {seed!r}", "give a whole number from 0, or leave it out")
        self._temperature = float(temperature)
        self._top_k = top_k
        self._top_p = float(top_p)
        self._random = np.random.default_rng(seed) if temperature else None

    def __call__(self, logits: Array) -> int:
        if not math.isfinite(logits[best := int(logits.argmax())]):
            raise error("the model's scores are not finite", "download its weights again, or use them unquantised")
        if self._random is None:
            return best
        tokens = _likeliest(logits, self._top_k or logits.size)
        with np.errstate(over="ignore"):
            chances = np.exp((logits[tokens].astype(np.float64) - logits[best]) / self._temperature)
        if self._top_p < 1:
            wanted, few = self._top_p * chances.sum(), _likeliest(chances, _FEW)
            places = few if chances[few].sum() >= wanted else np.arange(chances.size)
            places = places[np.argsort(-chances[places], kind="stable")]
            places = places[: np.searchsorted(np.cumsum(chances[places]), wanted) + 1]
            tokens, chances = tokens[places], chances[places]
        totals = np.cumsum(chances)
        return int(tokens[np.searchsorted(totals, self._random.random() * totals[-1], "right")])


def _likeliest(scores: Array, count: int) -> Array:
    """The places of the `count` highest, in rising order."""
    return np.arange(scores.size) if count >= scores.size else np.sort(np.argpartition(scores, -count)[-count:])
