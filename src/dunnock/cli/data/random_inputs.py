"""Random inputs, for commands that need some, but not any in particular."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np

from dunnock.api.model import Model
from dunnock.api.summary import Shapes, input_shapes
from dunnock.cli.data.arrays import read_inputs
from dunnock.ir.errors import error
from dunnock.ir.info import TensorInfo
from dunnock.ir.types import Array


def completed_inputs(model: Model, files: Sequence[str] | None, shapes: Shapes) -> tuple[dict[str, Array], list[str]]:
    """All the inputs, and the names of those that are random."""
    given = read_inputs(files, [info.name for info in model.inputs])
    bound = input_shapes(model, _merge_shapes(shapes, given))
    made = _seeded_inputs([info for info in model.inputs if info.name not in given], bound)
    return {info.name: (given | made)[info.name] for info in model.inputs}, list(made)


def _merge_shapes(shapes: Shapes, arrays: Mapping[str, Array]) -> Shapes:
    for name, array in arrays.items():
        if shapes.get(name, array.shape) != array.shape:
            raise error(
                f"--shape gives {name!r} the shape {list(shapes[name])}, but its array has {list(array.shape)}",
                "leave out --shape for an input that is given as a file",
            )
    return {**shapes, **{name: array.shape for name, array in arrays.items()}}


def _seeded_inputs(infos: Sequence[TensorInfo], shapes: Shapes) -> dict[str, Array]:
    random = np.random.default_rng(0)
    inputs = {}
    for info in infos:
        name, dtype = info.name, info.dtype
        try:
            # Zero is the one integer that is a valid index into every table.
            values = random.random(shapes[name]) if dtype.kind == "f" else np.zeros(shapes[name], dtype)
            if info.quantization is not None:
                values = random.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shapes[name], endpoint=True)
            inputs[name] = values.astype(dtype, copy=False)
        except (MemoryError, ValueError):
            raise error(
                f"the input {name!r} does not fit in memory with the shape {list(shapes[name])}",
                "give a smaller --shape",
            ) from None
    return inputs
