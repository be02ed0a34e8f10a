"""Every problem of a model, in one pass."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence

from dunnock.api.loading import load
from dunnock.api.model import Model, checked_options, imported_of, source_of
from dunnock.api.queries import Report
from dunnock.backends.registry import create_backends
from dunnock.formats.imported import Imported
from dunnock.formats.problems import gathering
from dunnock.ir.errors import DunnockError, Problem
from dunnock.runtime.binding import sizes_from_shapes
from dunnock.runtime.schedule import check_supported
from dunnock.runtime.unfolding import open_signature


def check(
    source: Model | str | os.PathLike[str] | bytes,
    *,
    backends: Sequence[str] = ("cpu", "reference"),
    shapes: Mapping[str, Sequence[int]] | None = None,
    training: bool = False,
    signature: str | None = None,
    weights: str | os.PathLike[str] | None = None,
) -> Report:
    """What `load` and then `compile` with these options would refuse. A bad model never makes it raise.

    With `training`, also each node that the gradients of the model's float weights cannot pass. No code is generated.
    """
    created = create_backends(backends, checked_options(1, "float32"))
    try:
        model = source if isinstance(source, Model) else load(source, signature=signature, weights=weights)
    except DunnockError as failure:
        return Report(problems=failure.problems)
    problems, imported = list[Problem](), source_of(model)
    with gathering(problems):
        if shapes is not None and isinstance(imported, Imported):
            sizes_from_shapes(imported, shapes)
        elif shapes is not None and not isinstance(imported, Imported):
            open_signature(imported, shapes).check_shapes(shapes)
    if isinstance(imported, Imported):
        with gathering(problems):
            check_supported(imported.graph, created)
    if training:
        from dunnock.train.feasibility import check_trainable

        with gathering(problems):
            check_trainable(imported_of(model, "training"), shapes)
    return Report(problems=tuple(dict.fromkeys(problems)), outputs=model.outputs)
