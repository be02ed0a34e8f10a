"""Checks the arrays that a caller gives a run to fill."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np

from dunnock.ir.errors import Problem, error, quoted, raise_any
from dunnock.ir.types import Array, DType


def check_buffers(
    out: Mapping[str, Array], results: Mapping[str, tuple[tuple[int, ...], DType]], inputs: Sequence[Array]
) -> None:
    if not isinstance(out, Mapping):
        raise error(f"out must be a dict of arrays by name, but is a {type(out).__name__}", "write it as {'y': array}")
    problems, taken = [], list(inputs)
    for name, array in out.items():
        if name not in results or results[name][1].kind in "TO":
            numeric = (name for name, (_, dtype) in results.items() if dtype.kind not in "TO")
            cause, remedy = f"the model has no numeric output {name!r}", f"use its own names: {quoted(numeric)}"
        elif not isinstance(array, np.ndarray) or (array.shape, array.dtype) != results[name]:
            (shape, dtype), found = results[name], type(array).__name__
            found = f"{array.dtype}{list(array.shape)}" if isinstance(array, np.ndarray) else f"a {found}"
            cause, remedy = f"out[{name!r}] is {found}", f"give np.empty({shape}, np.{dtype})"
        elif not (array.flags.c_contiguous and array.flags.aligned and array.flags.writeable):
            cause, remedy = f"out[{name!r}] is strided, unaligned or read-only", "give a plain array, as np.empty makes"
        elif any(np.may_share_memory(array, other) for other in taken):
            cause, remedy = f"out[{name!r}] overlaps an input or another output", "give it memory of its own"
        else:
            taken.append(array)
            continue
        problems.append(Problem(cause=cause, remedy=remedy))
    raise_any(problems)
