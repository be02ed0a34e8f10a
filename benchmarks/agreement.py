"""How far one runtime's outputs are from another's."""

from __future__ import annotations

import math
from collections.abc import Mapping

import numpy as np

TOLERANCE = 1e-4
QUANTIZED_TOLERANCE = 0.02


def output_error(ours: Mapping[str, np.ndarray], peers: Mapping[str, np.ndarray]) -> float:
    """The relative L2 error of the worst output. It is infinite where names, shapes or types differ, or for NaN."""
    if ours.keys() != peers.keys():
        return math.inf
    return max(_relative_error(ours[name], peers[name]) for name in peers)


def _relative_error(ours: np.ndarray, peer: np.ndarray) -> float:
    if (ours.shape, ours.dtype) != (peer.shape, peer.dtype):
        return math.inf
    exact = peer.astype(np.float64)
    # The floor keeps an output that is nearly all zeros from turning rounding into a large relative error.
    error = float(np.linalg.norm(ours - exact) / max(np.linalg.norm(exact), 0.01 * math.sqrt(exact.size or 1)))
    return math.inf if math.isnan(error) else error
