"""Error recovery: finds the faults of nodes behind a faulty one, without blaming them for what it failed to give.

A missing tensor gets a stand-in: of the type that the file declares, or else a guess with open sizes. A node that reads
guesses is at fault only if no guess would suit it, or if it contradicts a size that earlier weights have fixed.
"""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Collection, Iterator, Mapping, Sequence

from onnx import NodeProto

from dunnock.formats.onnx.converters import convert
from dunnock.formats.onnx.node import Context, Node
from dunnock.formats.onnx.partial_evaluation import PartialEvaluator, Unavailable
from dunnock.formats.onnx.scopes import Source
from dunnock.formats.onnx.signature import Declarations
from dunnock.formats.onnx.tensors import dtype_of
from dunnock.formats.onnx.wiring import origin_of, subgraphs_of
from dunnock.ir.dims import symbol
from dunnock.ir.errors import DunnockError, Problem
from dunnock.ir.runs import RUN_NUMBER
from dunnock.ir.types import TensorType, dtype_named
from dunnock.ir.values import Value
from dunnock.ops.primitives.sources import Input
from dunnock.passes.staging import Item

_GUESSES = [
    (dtype_named(name), rank)
    for name in ("float32", "int64", "bool", "uint8", "int8", "float16", "int32", "float64", "string")
    for rank in (4, 3, 2, 1, 0, 5)
]
_MOST_GUESSED_INPUTS = 2
_MOST_TRIES = 20_000
_FIXES_SIZES = ("Conv", "ConvTranspose", "Gemm")
"""Their weights settle the type, the rank and the channels of the result, whatever was guessed."""


def _declared_types(source: Source) -> dict[str, TensorType]:
    graph, types = source.model.graph, {}
    declarations = Declarations(graph)
    for info in (*graph.value_info, *graph.output):
        declared = declarations.output(info)
        if declared.dtype is not None and declared.shape and not (declared.is_sequence or declared.is_optional):
            types[info.name] = TensorType(declared.dtype, declared.shape)
    for tensor in graph.initializer:
        with contextlib.suppress(DunnockError):
            if min(tensor.dims, default=0) >= 0:
                types[tensor.name] = TensorType(dtype_of(tensor.data_type, ""), tuple(tensor.dims))
    return types


class _Search:
    def __init__(self, source: Source, names: Mapping[str, Item]) -> None:
        self._source, self.names, self._declared = source, dict(names), _declared_types(source)
        self._guessed: set[str] = set()
        self.tries = 0

    def _convert(self, node: NodeProto, opset: int, guesses: Mapping[str, Item]) -> Sequence[Item]:
        self.tries += 1
        run_number = self.names[RUN_NUMBER]
        assert isinstance(run_number, Value)
        inputs = [guesses.get(name, self.names.get(name)) if name else None for name in node.input]
        return convert(
            Node(node, inputs, opset, Context(PartialEvaluator(), self._source.tensors, run_number=run_number))
        )

    def _candidates(self, guessed: Sequence[str]) -> Iterator[dict[str, Item]]:
        if all(name in self.names for name in guessed):
            yield {}
        alike = ([guess] * len(guessed) for guess in _GUESSES)
        mixed = itertools.product(_GUESSES, repeat=len(guessed)) if 1 < len(guessed) <= _MOST_GUESSED_INPUTS else ()
        for choice in itertools.chain(alike, mixed) if guessed else ():
            yield {
                name: Input(name, TensorType(dtype, tuple(symbol(f"{name}[{axis}]") for axis in range(rank))))()
                for name, (dtype, rank) in zip(guessed, choice)
            }

    def problems_of(self, node: NodeProto, opset: int) -> Sequence[Problem]:
        read = list(dict.fromkeys(filter(None, node.input)))
        for name in (name for name in read if name not in self.names and name in self._declared):
            self.names[name] = Input(name, self._declared[name])()
        guessed = [name for name in read if name in self._guessed or name not in self.names]
        failures: list[Sequence[Problem]] = []
        for guesses in self._candidates(guessed):
            try:
                self.names.update(zip(node.output, self._convert(node, opset, guesses)))
            except Unavailable:
                return ()
            except DunnockError as failure:
                failures.append(failure.problems)
                continue
            if guessed and not (node.op_type in _FIXES_SIZES and guessed == read[:1]):
                self._guessed.update(node.output)
            return ()
        return failures[0] if len(guessed) <= _MOST_GUESSED_INPUTS else ()


def recovered_problems(source: Source, names: Mapping[str, Item], blamed: Collection[str | None]) -> list[Problem]:
    """`names` holds what could be converted, and `blamed` the nodes that have a problem already."""
    search, problems = _Search(source, names), list[Problem]()
    for node, opset in source.top.nodes:
        origin = origin_of(node)
        takes_tensors = not any(subgraphs_of(node)) and not any(
            word in node.op_type for word in ("Sequence", "Optional")
        )
        if (
            takes_tensors
            and origin.name not in blamed
            and names.keys().isdisjoint(filter(None, node.output))
            and search.tries < _MOST_TRIES
        ):
            problems.extend(problem.at(origin) for problem in search.problems_of(node, opset))
    return problems
