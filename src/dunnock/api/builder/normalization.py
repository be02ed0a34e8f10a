"""Rescaling by statistics."""

from __future__ import annotations

from typing import Literal, Unpack

from dunnock.api.builder.call import Call
from dunnock.api.builder.core import Core
from dunnock.api.builder.tensor import Integers, Operand, Result, Tensor
from dunnock.api.builder.windows import Layout
from dunnock.ir.values import Value, apply
from dunnock.ops.composites.normalization import BatchNorm, Standardize, sum_of_neighbours
from dunnock.ops.primitives.movement import along, broadcast_to
from dunnock.ops.primitives.pooling import Pool
from dunnock.ops.primitives.reduction import reduce
from dunnock.ops.window import WindowAxis, with_padding


def _per_channel(call: Call, given: Operand, role: str, x: Value, axis: int) -> Value:
    """A scalar serves every channel."""
    value = call.parameter(given, role, x)
    return call.shaped(value, [x.shape[axis]], role) if value.rank else broadcast_to(value, [x.shape[axis]])


class Normalization(Core):
    def batch_norm(
        self,
        x: Operand,
        /,
        *,
        mean: Operand,
        variance: Operand,
        scale: Operand = 1.0,
        bias: Operand = 0.0,
        axis: int = -1,
        epsilon: float = 1e-5,
        **result: Unpack[Result],
    ) -> Tensor:
        """`(x - mean) / sqrt(variance + epsilon) * scale + bias`, with one of each for every position of `axis`."""
        with self._call("batch_norm", result) as call:
            value = call.floating(x, min_rank=1)
            place = call.axis(axis, value.rank)
            given = {"scale": scale, "bias": bias, "mean": mean, "variance": variance}
            parameters = [_per_channel(call, operand, role, value, place) for role, operand in given.items()]
            return call.finish(BatchNorm(place, call.number("epsilon", epsilon, 0))(value, *parameters))

    def layer_norm(
        self,
        x: Operand,
        /,
        *,
        scale: Operand | None = None,
        bias: Operand | None = None,
        axis: Integers = -1,
        epsilon: float = 1e-5,
        **result: Unpack[Result],
    ) -> Tensor:
        """Gives mean 0 and variance 1 over the axes that are named. `scale` and `bias` broadcast to `x`."""
        with self._call("layer_norm", result) as call:
            value = call.floating(x, min_rank=1)
            steps = [
                (function, call.parameter(operand, role, value))
                for function, role, operand in (("multiply", "scale", scale), ("add", "bias", bias))
                if operand is not None
            ]
            normal = Standardize(tuple(sorted(call.axes(axis, value.rank))), call.number("epsilon", epsilon, 0))(value)
            for function, operand in steps:
                normal = broadcast_to(apply(function, normal, operand), value.shape)
            return call.finish(normal)

    def instance_norm(
        self,
        x: Operand,
        /,
        *,
        scale: Operand = 1.0,
        bias: Operand = 0.0,
        epsilon: float = 1e-5,
        channels_first: bool = False,
        **result: Unpack[Result],
    ) -> Tensor:
        """Over the spatial axes of each channel. `scale` and `bias` are scalars, or one for each channel."""
        with self._call("instance_norm", result) as call:
            value = call.floating(x, min_rank=3)
            place = 1 if Layout(call, channels_first).is_first else value.rank - 1
            gain, shift = (
                along(_per_channel(call, operand, role, value, place), place, value.rank)
                for role, operand in (("scale", scale), ("bias", bias))
            )
            space = tuple(axis for axis in range(1, value.rank) if axis != place)
            return call.finish(Standardize(space, call.number("epsilon", epsilon, 0))(value) * gain + shift)

    def l2_normalize(
        self, x: Operand, /, *, axis: Integers = -1, epsilon: float = 1e-12, **result: Unpack[Result]
    ) -> Tensor:
        """`x / sqrt(max(sum(x * x), epsilon))`."""
        with self._call("l2_normalize", result) as call:
            value = call.floating(x)
            total = reduce("add", value * value, call.axes(axis, value.rank))
            return call.finish(value / apply("sqrt", apply("maximum", total, call.number("epsilon", epsilon, 0))))

    def local_response_norm(
        self,
        x: Operand,
        size: int,
        /,
        *,
        alpha: float = 1e-4,
        beta: float = 0.75,
        bias: float = 1.0,
        over: Literal["channels", "space", "width"] = "channels",
        channels_first: bool = False,
        **result: Unpack[Result],
    ) -> Tensor:
        """`x / (bias + alpha * sum(x * x)) ** beta`, over `size` neighbours. `alpha` is not divided by their number."""
        with self._call("local_response_norm", result) as call:
            layout, count = Layout(call, channels_first), call.integer("size", size, 1)
            region = call.choice("over", over, ("channels", "space", "width"))
            value = layout.inward(call.floating(x, min_rank=2 if region == "channels" else 3))
            gain, floor, power = call.number("alpha", alpha), call.number("bias", bias), call.number("beta", beta)
            if region == "channels":
                total = sum_of_neighbours(value * value, count)
            else:
                sizes = [*[count if region == "space" else 1] * (value.rank - 3), count]
                total = Pool("add", tuple(with_padding(WindowAxis(n), n - 1) for n in sizes))(value * value)
            return call.finish(layout.outward(value / apply("power", total * gain + floor, power)))
