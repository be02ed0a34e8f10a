"""Describes a case as a function on graph values, and holds a back end's results to the reference's."""

from __future__ import annotations

import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np

from dunnock.backends.protocol import Backend, Options
from dunnock.backends.reference import ReferenceBackend
from dunnock.ir import dims
from dunnock.ir.graph import Graph
from dunnock.ir.module import Module
from dunnock.ir.types import Array, TensorType
from dunnock.ir.values import constant
from dunnock.ops.primitives.sources import Input
from dunnock.runtime.compiled_graph import CompiledGraph
from dunnock.runtime.module_inputs import signature_of
from dunnock.runtime.placement import Placement
from dunnock.runtime.program import Arena, CompiledProgram

POISON = 0xFF
"""A NaN as a float, so that reading what was never written shows."""


@dataclass(frozen=True)
class Tensor:
    """An operand. A str in its shape is a dynamic dimension; `values` are drawn from, in place of random numbers."""

    shape: tuple[int | str, ...]
    dtype: Any = np.float32
    is_constant: bool = False
    values: Sequence[Any] | None = None

    def sample(self, rng: np.random.Generator, symbols: Mapping[str, int]) -> Array:
        shape = tuple(symbols[extent] if isinstance(extent, str) else extent for extent in self.shape)
        dtype = np.dtype(self.dtype)
        if self.values is not None:
            return np.asarray(rng.choice(np.array(self.values, dtype), shape), dtype)
        if dtype.kind in "iu":
            return np.asarray(rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True))
        return np.asarray(rng.standard_normal(shape) > 0 if dtype.kind == "b" else rng.standard_normal(shape), dtype)


def given(*shape: int | str, dtype: Any = np.float32, values: Sequence[Any] | None = None) -> Tensor:
    return Tensor(shape, dtype, False, values)


def fixed(*shape: int | str, dtype: Any = np.float32, values: Sequence[Any] | None = None) -> Tensor:
    return Tensor(shape, dtype, True, values)


@dataclass(frozen=True)
class Case:
    """`build` returns one value or a list. It is compiled once, and run at each of `sizes`."""

    build: Callable[..., Any]
    operands: tuple[Tensor, ...]
    sizes: list[dict[str, int]] = field(default_factory=lambda: [{}])
    tolerance: float = 2e-5
    """Of each element, relative to its own size plus the typical size of its tensor."""
    least_scale: float = 0
    """For results that may be no more than what is left when larger numbers cancel."""

    def graph(self, rng: np.random.Generator) -> Graph:
        values = [
            constant(operand.sample(rng, {}))
            if operand.is_constant
            else Input(f"x{index}", TensorType(np.dtype(operand.dtype), _symbolic(operand.shape)))()
            for index, operand in enumerate(self.operands)
        ]
        results = self.build(*values)
        return Graph(
            {value.op.name: value for value in values if isinstance(value.op, Input)},
            {f"y{index}": value for index, value in enumerate(results if isinstance(results, list) else [results])},
        )


Cases: TypeAlias = Iterator[tuple[str, Case]]


def case(build: Callable[..., Any], *operands: Tensor, **options: Any) -> Case:
    return Case(build, operands, **options)


def _symbolic(shape: Sequence[int | str]) -> dims.Shape:
    return tuple(dims.symbol(extent) if isinstance(extent, str) else extent for extent in shape)


def _run(graph: Graph, compiled: CompiledGraph, inputs: list[Array]) -> list[Array]:
    sizes = signature_of(Module(graph, {}, {})).sizes({name: array.shape for name, array in zip(graph.inputs, inputs)})
    arena = Arena()
    program = CompiledProgram(compiled, arena)
    program.adopt(plan := compiled.plan(sizes))
    arena.reserve(plan.layout.size + plan.memory.scratch)
    arena.block[:] = POISON
    return program.run(inputs, (), lambda: sizes)


def assert_agrees(actual: Array, expected: Array, tolerance: float, least_scale: float) -> None:
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    if expected.dtype.kind != "f" or tolerance == 0:
        np.testing.assert_array_equal(actual, expected)
        return
    finite = np.abs(expected[np.isfinite(expected)].astype(np.float64))
    scale = float(np.median(finite[finite > 0])) if finite.any() else 0
    np.testing.assert_allclose(actual, expected, rtol=tolerance, atol=max(tolerance * max(scale, least_scale), 2e-38))


def check(name: str, case: Case, backends: Sequence[Backend], judges: Sequence[Backend] = ()) -> Placement:
    rng = np.random.default_rng(zlib.crc32(name.encode()))
    graph = case.graph(rng)
    tested, reference = (
        CompiledGraph(graph, backends),
        CompiledGraph(graph, judges or [ReferenceBackend(Options(threads=1))]),
    )
    for symbols in case.sizes:
        inputs = [operand.sample(rng, symbols) for operand in case.operands if not operand.is_constant]
        for actual, expected in zip(_run(graph, tested, inputs), _run(graph, reference, inputs), strict=True):
            assert_agrees(actual, expected, case.tolerance, case.least_scale)
    return tested.placement
