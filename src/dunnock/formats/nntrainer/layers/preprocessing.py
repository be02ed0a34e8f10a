"""Layers that scale or vary the samples."""

from __future__ import annotations

from dunnock.formats.nntrainer import properties as p
from dunnock.formats.nntrainer.layers.registry import FLOAT_TYPE, Layer, builds
from dunnock.ir import dims
from dunnock.ir.types import FLOAT32
from dunnock.ir.values import Value, apply, cast, where
from dunnock.ops.functions.interpolation import interpolate, linear_taps, reflected
from dunnock.ops.primitives.movement import along, broadcast_to, flip, move_axis
from dunnock.ops.primitives.reduction import mean, reduce
from dunnock.ops.primitives.sources import Iota

_SAMPLE = (1, 2, 3)


def _length(x: Value) -> Value:
    return apply("sqrt", reduce("add", x * x, _SAMPLE))


def _quotient(x: Value, divisor: Value) -> Value:
    """For an `x` that is 0 where `divisor` is."""
    return x / where(apply("equal", divisor, 0), 1, divisor)


@builds("input", {"normalization": (p.flag, False), "standardization": (p.flag, False), "tensor_dtype": FLOAT_TYPE})
def _input(layer: Layer) -> Value:
    x = layer.x
    if layer["normalization"]:
        least = reduce("minimum", x, range(4))
        x = _quotient(x - least, reduce("maximum", x, range(4)) - least)
    if layer["standardization"]:
        centered = x - mean(x, _SAMPLE)
        x = _quotient(centered, _length(centered) / dims.product(x.shape[1:]))
    return x


@builds("preprocess_l2norm", {"epsilon": (p.amount, 0.001)})
def _l2norm(layer: Layer) -> Value:
    if layer.x.shape[1:3] != (1, 1):
        raise layer.misfit("a flat input")
    return _quotient(layer.x, _length(layer.x) + layer["epsilon"])


@builds(
    "preprocess_flip",
    {"flip_direction": (p.one_of("horizontal", "vertical", "horizontal_and_vertical"), "horizontal_and_vertical")},
)
def _flip(layer: Layer) -> Value:
    x = layer.x
    for axis, direction in ((2, "vertical"), (3, "horizontal")):
        if direction in layer["flip_direction"]:
            x = where(layer.uniform_noise((layer.batch, 1, 1, 1), direction) < 0.5, flip(x, axis), x)
    return x


@builds("preprocess_translate", {"random_translate": (p.number, 0.0)})
def _translate(layer: Layer) -> Value:
    """Shifts by up to that share of each side, reading between pixels, and mirrors at the borders."""
    x, (batch, _, *space) = layer.x, layer.x.shape
    if not layer["random_translate"]:
        return x
    taps = []
    for axis, extent in enumerate(space, 1):
        noise = layer.uniform_noise((batch, 1, 1), str(axis))
        shift = where(noise < 1, (noise * 2 - 1) * layer["random_translate"] * extent, 0)
        places = broadcast_to(along(cast(Iota(extent)(), FLOAT32), axis, 3) + shift, (batch, *space))
        taps.append([reflected(tap, extent, repeats_edge=True) for tap in linear_taps(places)])
    return move_axis(interpolate(move_axis(x, 1, 3), along(Iota(batch)(), 0, 3), taps), 3, 1)
