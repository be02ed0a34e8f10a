"""Pooling, depthwise convolution and their gradients. A work-item has one vector of a pixel's channels."""

from __future__ import annotations

import math
from dataclasses import dataclass

from dunnock.backends.lowering.program_builder import Epilogue
from dunnock.backends.lowering.views import View
from dunnock.backends.opencl import vectors
from dunnock.backends.opencl.expressions import Term, literal, multiply_add
from dunnock.backends.opencl.source import Source
from dunnock.backends.opencl.steps import Steps
from dunnock.ir import dims
from dunnock.ir.dims import Shape
from dunnock.ir.types import FLOAT32, INT32, kind_of
from dunnock.ir.values import Cast, Elementwise
from dunnock.ops.primitives.backward import Unpool
from dunnock.ops.primitives.reduction import Combiner, identity_of
from dunnock.ops.window import Window, tap_count

_MOST_UNROLLED_TAPS = 9
_COST_OF_A_TAP = 4


def centered(k: Source, x: Term, zero_point: int) -> Term:
    """As a GEMM's operand: float32, or int32 less its zero point."""
    if kind_of(x.dtype) == "f":
        return x if x.dtype == FLOAT32 else k.render(Cast(FLOAT32), k.hold(x))
    return Term(f"({vectors.converted(x, INT32)} - {zero_point})", INT32, x.lanes)


@dataclass(frozen=True)
class Image:
    """`positions` are the batch and spatial extents of the result."""

    view: View
    window: Window
    positions: Shape

    @property
    def taps(self) -> int:
        return tap_count(self.window)

    def locate(self, k: Source, pixel: str, tap: str, channel: str, lanes: int = 1) -> tuple[Term, str]:
        """The element under a tap, and the condition that it is no padding."""
        image, *places = k.unflatten(pixel, self.positions)
        coordinates, conditions = [image], ["1"]
        for axis, extent, place, offset in zip(
            self.window, self.view.shape[1:], places, k.unflatten(tap, [axis.size for axis in self.window])
        ):
            coordinates.append(k.index(f"{k.dot([place, offset], [axis.stride, axis.dilation])} - {k.n(axis.before)}"))
            conditions += [f"(uint){coordinates[-1]} < (uint){k.n(extent)}"] * axis.is_padded
        place = k.dot([*coordinates, channel], self.view.strides)
        return k.load(self.view, place, lanes, self.view.strides[-1]), " && ".join(conditions)

    def read(self, k: Source, pixel: str, tap: str, channel: str, zero_point: int = 0, lanes: int = 1) -> Term:
        element, is_inside = self.locate(k, pixel, tap, channel, lanes)
        value = centered(k, element, zero_point)
        return Term(f"({is_inside} ? {value} : ({value.type})0)", value.dtype, lanes)


def _own(k: Source, result: View) -> list[str]:
    return k.unflatten(k.each(result.type.size), (dims.product(result.shape[:-1]), result.shape[-1]))


def add_window(
    steps: Steps, function: Combiner, image: Image, epilogue: Epilogue, weights: View | None = None, zero_point: int = 0
) -> None:
    x, last = image.view, len(image.positions)
    dtype = x.dtype if weights is None or x.dtype == FLOAT32 else INT32

    channels = epilogue.result.shape[-1]
    multiplier = 1 if weights is None else weights.shape[-1] // x.shape[-1]
    lanes = (
        vectors.lanes_for(channels, 16 if steps.limits.is_cpu or steps.limits.has_local_memory else 8)
        if multiplier == 1
        else 1
    )

    def write(k: Source, _: object) -> None:
        pixel, channel = k.each_vector(dims.product(image.positions), channels, lanes)
        total = k.hold(vectors.spread(literal(identity_of(function, dtype), dtype), lanes))
        k.do("#pragma unroll" * (image.taps <= _MOST_UNROLLED_TAPS))
        with k.loop(image.taps) as tap:
            if weights is None:
                element, is_inside = image.locate(k, pixel, tap, channel, lanes)
                with k.block(f"if ({is_inside})"):
                    k.do(f"{total} = {k.render(Elementwise(function), total, k.hold(element))};")
            else:
                seen = image.read(k, pixel, tap, f"{channel} / {k.n(multiplier)}", zero_point, lanes)
                weight = centered(k, k.at(weights, tap, channel, last, lanes), 0)
                k.do(f"{total} = {multiply_add(seen, weight, total)};")
        k.write(epilogue, [total], pixel, channel, last, lanes)

    steps.add("window", write, depth=image.taps * _COST_OF_A_TAP)


def add_pool_choice(steps: Steps, window: Window, x: View, epilogue: Epilogue) -> None:
    image = Image(x, window, epilogue.result.shape[:-1])

    def write(k: Source, _: object) -> None:
        pixel, channel = _own(k, epilogue.result)
        best, choice = k.hold(literal(-math.inf, x.dtype)), k.hold(literal(0, epilogue.result.dtype))
        with k.loop(image.taps) as tap:
            element, is_inside = image.locate(k, pixel, tap, channel)
            with k.block(f"if ({is_inside} && !isnan({best}) && !({element} <= {best}))"):
                k.do(f"{best} = {element};", f"{choice} = {tap};")
        k.write(epilogue, [choice], pixel, channel, len(image.positions))

    steps.add("pool choice", write)


def add_unpool(steps: Steps, op: Unpool, inputs: list[View], epilogue: Epilogue) -> None:
    """Each element gathers from the windows that cover it, so no two work-items write one place."""
    gradient, sizes = inputs[0], [axis.size for axis in op.window]

    def write(k: Source, _: object) -> None:
        number = k.each(epilogue.result.type.size)
        image, *places, channel = k.unflatten(number, epilogue.result.shape)
        total = k.hold(literal(0, gradient.dtype))
        with k.loop(math.prod(sizes)) as tap:
            coordinates, conditions = [image], []
            for axis, extent, place, offset in zip(op.window, gradient.shape[1:], places, k.unflatten(tap, sizes)):
                start = k.index(f"{place} + {k.n(axis.before)} - {offset} * {axis.dilation}")
                coordinates.append(k.index(f"{start} / {axis.stride}"))
                conditions.append(f"{start} >= 0 && {start} % {axis.stride} == 0 && {coordinates[-1]} < {k.n(extent)}")
            share, *choices = (k.element(view, k.dot([*coordinates, channel], view.strides)) for view in inputs)
            k.do(
                f"if ({' && '.join([*conditions, *(f'{choice} == {tap}' for choice in choices)])}) {total} += {share};"
            )
        k.write(epilogue, [total], number)

    steps.add("unpool", write)
