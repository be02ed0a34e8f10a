"""The number of a session's run, which random operators draw from."""

from __future__ import annotations

import os

import numpy as np

from dunnock.ir.types import Array

RUN_NUMBER = "(run number)"
"""The name of a uint64 scalar. Its low half counts the runs."""
COUNT_BITS = 32


def first_run_number() -> Array:
    """Its high half is chance, for operators with no seed. Compiled into them, that would repeat from a cache."""
    return np.array(int.from_bytes(os.urandom(4)) << COUNT_BITS, np.uint64)
