"""A model's middle tensors, by name."""

from __future__ import annotations

import difflib
from collections.abc import Sequence
from dataclasses import replace

from dunnock.formats.imported import Imported
from dunnock.formats.staged import Staged
from dunnock.ir.errors import Problem, error, quoted, raise_any


def tensor_names(source: Imported | Staged) -> list[str]:
    return list(
        dict.fromkeys([*(source.tensors if isinstance(source, Imported) else source.tensor_names), *source.outputs])
    )


def with_outputs(source: Imported | Staged, names: Sequence[str]) -> Imported | Staged:
    if (
        isinstance(names, str)
        or not isinstance(names, Sequence)
        or not names
        or not all(isinstance(n, str) for n in names)
    ):
        raise error(f"the outputs must be a list of one or more names, but are {names!r}", "write it as ['conv1']")
    known = dict.fromkeys(tensor_names(source))
    if isinstance(source, Imported):
        by_node = {value.origin.name: value for value in reversed(source.tensors.values()) if value.origin}
        values = by_node | source.inputs | source.tensors | source.outputs
        known = dict.fromkeys(values)
    raise_any(
        Problem(
            cause=f"the model computes no tensor {name!r}",
            remedy=f"the nearest names are {quoted(difflib.get_close_matches(name, known, cutoff=0))}",
        )
        for name in names
        if name not in known
    )
    if not isinstance(source, Imported):
        return source.with_outputs(list(dict.fromkeys(names)))
    outputs = {name: values[name] for name in names} | {name: source.graph.outputs[name] for name in source.states}
    return replace(source, graph=source.graph.with_outputs(outputs)).as_read(source.tensors)
