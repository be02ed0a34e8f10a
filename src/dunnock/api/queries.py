"""Asks about one operator before anything is built."""

from __future__ import annotations

import inspect
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from dunnock.api.builder import GraphBuilder
from dunnock.api.builder.call import RefusedCall, Stored
from dunnock.api.builder.tensor import Tensor, value_of
from dunnock.api.model import checked_options, module_of
from dunnock.backends.registry import create_backends
from dunnock.ir.errors import DunnockError, Origin, Problem, error
from dunnock.ir.info import TensorInfo, shown
from dunnock.ir.problems import gathering
from dunnock.runtime.assembler import check_supported

_NO_OPERATORS = ("input", "constant", "build")


@dataclass(frozen=True, kw_only=True)
class Report:
    """Every problem that was found, and the results as far as they are known."""

    problems: tuple[Problem, ...]
    outputs: tuple[TensorInfo, ...] = ()

    @property
    def ok(self) -> bool:
        return not self.problems

    def __bool__(self) -> bool:
        return self.ok

    def __str__(self) -> str:
        return str(DunnockError(*self.problems)) if self.problems else "No problems."


def query(
    operator: str,
    /,
    *operands: Any,
    outputs: Sequence[TensorInfo | None] | None = None,
    backend: str | None = None,
    **options: Any,
) -> Report:
    """Whether a `GraphBuilder` method is valid for these arguments, in which a `TensorInfo` stands for each tensor.

    `outputs` declares the results, with None for one to infer; the first gives its quantisation to the operator. With
    a `backend`, that one must run it all. Nothing is allocated or compiled.
    """
    g, problems = GraphBuilder(), list[Problem]()
    if (
        not isinstance(operator, str)
        or operator.startswith("_")
        or operator in _NO_OPERATORS
        or not hasattr(g, operator)
    ):
        raise error(f"there is no operator {operator!r}", "give the name of a method of dunnock.GraphBuilder")
    if outputs is not None and not (
        isinstance(outputs, Sequence) and all(isinstance(each, TensorInfo | None) for each in outputs)
    ):
        raise error(f"outputs is {outputs!r}", "give a list of dunnock.TensorInfo")
    method, origin = getattr(g, operator), Origin(str(options.get("name") or operator), operator)
    signature = inspect.signature(method)
    if outputs and outputs[0] and outputs[0].quantization and "result" in signature.parameters:
        options.setdefault("quantization", outputs[0].quantization)
    if operator == "unstack" and outputs:
        options.setdefault("num", len(outputs))
    arguments = [_as_tensors(g, operand, problems) for operand in operands]
    options = {key: _as_tensors(g, value, problems) for key, value in options.items()}
    try:
        signature.bind(*arguments, **options)
    except TypeError as failure:
        raise error(
            f"{operator} cannot be called so: {failure}", f"see help(dunnock.GraphBuilder.{operator})"
        ) from None
    made: tuple[Tensor, ...] = ()
    try:
        result = method(*arguments, **options)
        made = result if isinstance(result, tuple) else (result,)
        results, has_shapes = [Stored(value_of(x), x.quantization) for x in made], True
    except RefusedCall as refusal:
        problems += [problem.at(origin) for problem in refusal.problems]
        results, has_shapes = list(refusal.results), refusal.has_shapes
    infos = tuple(
        TensorInfo(dtype=x.value.dtype, shape=shown(x.value.shape), quantization=x.quantization) for x in results
    )
    if outputs is not None:
        # As in Compute Library, an unstack's surplus outputs are neither checked nor written.
        declared = outputs[: len(infos)] if operator == "unstack" and infos else outputs
        problems += [problem.at(origin) for problem in _mismatches(declared, infos, has_shapes)]
    if backend is not None:
        backends = create_backends([backend], checked_options(1, "float32"))
        if made:
            with gathering(problems, origin):
                graph = module_of(g.build({str(number): x for number, x in enumerate(made)})).graph
                check_supported(graph, backends)
    return Report(problems=tuple(dict.fromkeys(problems)), outputs=infos if made else ())


def _as_tensors(g: GraphBuilder, given: Any, problems: list[Problem]) -> Any:
    if isinstance(given, list | tuple) and any(isinstance(each, TensorInfo) for each in given):
        return [_as_tensors(g, each, problems) for each in given]
    if not isinstance(given, TensorInfo):
        return given
    name = given.name or f"operand {len(g._draft.inputs)}"
    with gathering(problems):
        return g.input(name, given.dtype, given.shape, quantization=given.quantization)
    with gathering([]):  # A stand-in, so that the operator's own rules are still tried.
        return g.input(name, given.dtype, given.shape)
    return given


def _mismatches(
    declared: Sequence[TensorInfo | None], infos: Sequence[TensorInfo], has_shapes: bool
) -> Iterator[Problem]:
    if not declared:
        yield Problem(cause="it has no outputs", remedy="declare at least one")
    elif has_shapes and infos and len(declared) != len(infos):
        yield Problem(cause=f"it has {len(infos)} output(s), not {len(declared)}", remedy="declare that many")
    for number, (own, info) in enumerate(zip(declared, infos)):
        if own is None:
            continue
        fits = len(own.shape) == len(info.shape) and all(a is None or a == b for a, b in zip(own.shape, info.shape))
        if has_shapes and not fits:
            cause = f"output {number} has the shape {list(info.shape)}, not {list(own.shape)}"
            yield Problem(cause=cause, remedy="declare that shape")
        if own.dtype != info.dtype:
            cause = f"output {number} has the type {info.dtype}, not {getattr(own.dtype, '__name__', own.dtype)}"
            yield Problem(cause=cause, remedy="declare that type, or give dtype=")
