"""A short table of cases on one device, against the CPU."""

from __future__ import annotations

import time
from collections.abc import Iterator
from typing import NamedTuple

from dunnock.backends.protocol import Options
from dunnock.backends.registry import create_backends
from dunnock.ir.errors import DunnockError
from dunnock.plugin.cases import ALL_CASES
from dunnock.plugin.cases.harness import check

_NAMES = (
    "a-long-formula all-functions-int8 cast-to-float16 transpose-any take-1-int64 scatter-add top-k "
    "fixed-7x32 fixed-13x65 both-transposed conv-padded-fixed depthwise-strided-fixed pool-maximum-padded-fixed "
    "add-over-(0,2) softmax-masked layer-norm attention-grouped-of-fixed-sizes recurrence-of-7-fixed nms-few "
    "4-bit-64x70-with-(2,70)-zero-points bytes-packed-24-columns 255-by--128-fixed-does-not-saturate int8-conv-padded "
    "int8-depthwise-strided rounding-ties per-channel gradient-of-conv-padded gradient-of-pool-maximum-strided"
)
SHORT_TABLE = _NAMES.split()


class Outcome(NamedTuple):
    """`fault` is None if it agrees. The time includes building its kernels."""

    case: str
    seconds: float
    fault: str | None


def try_device(backend: str) -> Iterator[Outcome]:
    """The CPU itself is set against NumPy. What a device refuses runs on its judge, and counts as no fault."""
    options = Options(threads=2)
    judges = create_backends(["reference"] if backend == "cpu" else ["cpu", "reference"], options)
    for name in SHORT_TABLE:
        start, fault = time.perf_counter(), None
        try:
            check(name, ALL_CASES[name], [*create_backends([backend], options), *judges], judges)
        except (AssertionError, DunnockError) as failure:
            fault = " ".join(str(failure).split())[:400] or "its result has another type or shape"
        yield Outcome(name, time.perf_counter() - start, fault)
