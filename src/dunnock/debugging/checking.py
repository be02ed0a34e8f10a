"""Every problem of a model, in one pass."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence

from dunnock.api.loading import load
from dunnock.api.model import Model, check_has_weights, checked_options, module_of, with_random_weights
from dunnock.api.queries import Report
from dunnock.backends.registry import create_backends
from dunnock.ir.errors import DunnockError, Problem
from dunnock.ir.problems import gathering
from dunnock.runtime.assembler import check_supported
from dunnock.runtime.module_inputs import signature_of, sizes_from_shapes


def check(
    source: Model | str | os.PathLike[str] | bytes,
    *,
    backends: Sequence[str] = ("cpu", "reference"),
    shapes: Mapping[str, Sequence[int]] | None = None,
    new_head: bool = False,
    training: bool = False,
    quantizing: bool = False,
    saving: bool | str = False,
    exporting: bool = False,
    signature: str | None = None,
    weights: str | os.PathLike[str] | None = None,
) -> Report:
    """What `load`, `compile` and `run` with these options would refuse. A bad model never makes it raise.

    Each of the five flags adds what that job would refuse. The others then judge the model with its new head, and
    `saving` judges it as training or quantising leaves it, as ONNX unless it is "tflite".
    No code is generated.
    """
    created = create_backends(backends, checked_options(1, "float32"))
    try:
        model = source if isinstance(source, Model) else load(source, signature=signature, weights=weights)
    except DunnockError as failure:
        return Report(problems=failure.problems)
    problems = list[Problem]()
    module = module_of(model)
    with gathering(problems):
        if shapes is not None and module.is_whole:
            sizes_from_shapes(module, shapes)
        else:
            signature_of(module, shapes).check_shapes(shapes)
    with gathering(problems):
        check_supported(module.known_graph, created)
    outputs = model.outputs
    if new_head:
        with gathering(problems):
            model = _with_any_head(model)
    if not (training or new_head):  # Those two need no weights.
        with gathering(problems):
            check_has_weights(model)
    model = with_random_weights(model)
    # Each job's module is imported only when it is asked about.
    if training:
        from dunnock.train.feasibility import check_trainable

        with gathering(problems):
            check_trainable(module_of(model, "training"), shapes)
    if quantizing:
        from dunnock.quantization.quantizer import check_quantizable

        with gathering(problems):
            check_quantizable(model)
    if saving:
        from dunnock.api.contents import check_saveable

        with gathering(problems):
            check_saveable(
                module_of(model), saving if isinstance(saving, str) else "onnx", changed=training or quantizing
            )
    if exporting:
        from dunnock.export.files import draft

        with gathering(problems):
            draft(module_of(model, "exporting"), "host", checked_options(1, "float32"), shapes)
    return Report(problems=tuple(dict.fromkeys(problems)), outputs=outputs)


def _with_any_head(model: Model) -> Model:
    """On the first output that can take one."""
    from dunnock.train.heads import with_head

    problems: list[Problem] = []
    for info in model.outputs:
        with gathering(problems):
            return with_head(model, classes=2, output=info.name)
    raise DunnockError(*problems)
