"""Convolution, pooling and upsampling."""

from __future__ import annotations

from dataclasses import replace

from dunnock.formats.nntrainer import properties as p
from dunnock.formats.nntrainer.layers.registry import WEIGHTED, Layer, builds
from dunnock.formats.nntrainer.properties import REQUIRED, Kind, Properties, Schema
from dunnock.ir.errors import error
from dunnock.ir.values import Value
from dunnock.ops.functions.resampling import resize
from dunnock.ops.functions.transposed_convolution import transposed_conv
from dunnock.ops.primitives.convolution import Conv
from dunnock.ops.primitives.movement import broadcast_to, move_axis, reshape, transpose
from dunnock.ops.primitives.pooling import AveragePool, Pool
from dunnock.ops.primitives.reduction import mean, reduce
from dunnock.ops.window import Window, WindowAxis, padded_same

_pair = p.several(p.count, 2)


def _padding(words: tuple[str, ...], *lengths: int) -> Kind:
    def parse(text: str) -> str | tuple[int, ...]:
        try:
            return word if (word := p.anything(text)) in words else p.several(p.whole(0), *lengths)(text)
        except p.Expected:
            raise p.Expected(f"{', '.join(words)}, or {' or '.join(map(str, lengths))} whole numbers") from None

    return parse


_SLIDING: Schema = {"stride": (_pair, (1, 1)), "padding": (_padding(("valid", "same"), 1, 2, 4), "valid")}
_CONV: Schema = {
    **WEIGHTED,
    **_SLIDING,
    "filters": (p.count, REQUIRED),
    "kernel_size": (_pair, REQUIRED),
    "dilation": (_pair, (1, 1)),
}


def _padded(x: Value, axes: Window, padding: str | tuple[int, ...]) -> Window:
    if isinstance(padding, tuple):
        sides = [amount for amount in padding for _ in range(4 // len(padding))]
        return tuple(replace(axis, before=sides[2 * n], after=sides[2 * n + 1]) for n, axis in enumerate(axes))
    if padding == "valid":
        return axes
    same = tuple(padded_same(axis, extent) for axis, extent in zip(axes, x.shape[2:]))
    return same if padding == "same" else tuple(replace(a, before=a.before + a.after, after=0) for a in same)


def _conv_window(layer: Layer) -> Window:
    axes = tuple(map(WindowAxis, layer["kernel_size"], layer["stride"], layer["dilation"]))
    return _padded(layer.x, axes, layer["padding"])


def _filter(layer: Layer, filters: int, window: Window, order: tuple[int, ...]) -> Value:
    shape = (filters, layer.x.shape[1], *(axis.size for axis in window))
    return layer.weight("filter", tuple(shape[axis] for axis in order), shape=shape, order=order)


def _finished(layer: Layer, result: Value) -> Value:
    return move_axis(layer.biased(result, shape=(1, result.shape[3], 1, 1)), 3, 1)


def _convolved(layer: Layer, filters: int, window: Window) -> Value:
    return _finished(layer, Conv(window)(move_axis(layer.x, 1, 3), _filter(layer, filters, window, (2, 3, 1, 0))))


@builds("conv2d", _CONV)
def _conv2d(layer: Layer) -> Value:
    return _convolved(layer, layer["filters"], _conv_window(layer))


@builds(
    "conv1d",
    {
        **_CONV,
        "kernel_size": (p.count, REQUIRED),
        "stride": (p.count, 1),
        "dilation": (p.count, 1),
        "padding": (_padding(("valid", "same", "causal"), 1, 2), "valid"),
    },
)
def _conv1d(layer: Layer) -> Value:
    if layer.x.shape[2] != 1:
        raise layer.misfit("a height of 1")
    axes, padding = (
        (WindowAxis(1), WindowAxis(layer["kernel_size"], layer["stride"], layer["dilation"])),
        layer["padding"],
    )
    window = _padded(layer.x, axes, (0, 0, padding[0], padding[-1]) if isinstance(padding, tuple) else padding)
    # NNTrainer ignores this layer's weight keys, so its files hold a bias whatever they say.
    return _convolved(replace(layer, properties=Properties(WEIGHTED)), layer["filters"], window)


@builds("conv2dtranspose", _CONV)
def _conv2d_transpose(layer: Layer) -> Value:
    window = _conv_window(layer)
    lengths = [(n - 1) * a.stride + a.span - a.before - a.after for a, n in zip(window, layer.x.shape[2:])]
    if any(isinstance(length, int) and length < 1 for length in lengths):
        raise layer.misfit("an input that its padding leaves something of")
    weights = transpose(_filter(layer, layer["filters"], window, (0, 1, 2, 3)), (1, 0, 2, 3))
    return _finished(layer, transposed_conv(move_axis(layer.x, 1, 3), weights, window, lengths))


@builds(
    "pooling2d",
    {
        **_SLIDING,
        "pooling": (p.one_of("max", "average", "global_max", "global_average"), REQUIRED),
        "pool_size": (_pair, None),
    },
)
def _pooling2d(layer: Layer) -> Value:
    x, pooling, is_global = layer.x, layer["pooling"], layer["pooling"].startswith("global")
    if not is_global and layer["pool_size"] is None:
        raise error("it needs the key 'pool_size'", "add it")
    sizes = x.shape[2:] if is_global else layer["pool_size"]
    window = _padded(x, tuple(map(WindowAxis, sizes, layer["stride"])), layer["padding"])  # type: ignore[arg-type]
    if is_global:
        if any(axis.is_padded or axis.stride > 1 for axis in window):
            raise error("global pooling has no stride and no padding", "remove those keys")
        return reduce("maximum", x, [2, 3]) if pooling == "global_max" else mean(x, [2, 3])
    if any(isinstance(side, int) and side >= axis.size for axis in window for side in (axis.before, axis.after)):
        raise error("some of its windows hold nothing but padding", "make the padding smaller than pool_size")
    pool = Pool("maximum", window) if pooling == "max" else AveragePool(window, ((0, 0), (0, 0)))
    return move_axis(pool(move_axis(x, 1, 3)), 3, 1)


@builds("upsample2d", {"upsample": (p.one_of("nearest", "bilinear"), "nearest"), "kernel_size": (_pair, REQUIRED)})
def _upsample2d(layer: Layer) -> Value:
    x, (down, across) = layer.x, layer["kernel_size"]
    if layer["upsample"] == "nearest":
        batch, channels, height, width = x.shape
        spaced = reshape(x, (batch, channels, height, 1, width, 1))
        blocks = broadcast_to(spaced, (batch, channels, height, down, width, across))
        return reshape(blocks, (batch, channels, height * down, width * across))
    sizes = (x.shape[2] * down, x.shape[3] * across)
    return move_axis(resize(move_axis(x, 1, 3), sizes, is_linear=True, aligns_corners=False, offset=0.5), 3, 1)
