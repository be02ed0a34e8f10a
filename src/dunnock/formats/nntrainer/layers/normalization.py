"""Batch and layer normalisation."""

from __future__ import annotations

from dunnock.formats.nntrainer import properties as p
from dunnock.formats.nntrainer.layers.registry import DECAYS, Layer, builds, initializer
from dunnock.formats.nntrainer.properties import REQUIRED, Schema
from dunnock.ir.dims import Shape
from dunnock.ir.rules import with_extent
from dunnock.ir.values import Value
from dunnock.ops.composites.normalization import BatchNorm, Standardize

_KEYS: Schema = {
    **DECAYS,
    "epsilon": (p.amount, 0.001),
    "gamma_initializer": (initializer, "ones"),
    "beta_initializer": (initializer, "zeros"),
}


def _gamma_and_beta(layer: Layer, used_shape: Shape, shape: Shape) -> list[Value]:
    return [
        layer.parameter(name, used_shape, shape=shape, initializer=layer[f"{name}_initializer"], decay=layer[decay])
        for name, decay in (("gamma", "weight_decay"), ("beta", "bias_decay"))
    ]


@builds(
    "batch_normalization",
    {
        **_KEYS,
        "momentum": (p.real("a number above 0 and below 1", lambda x: 0 < x < 1), 0.99),
        "axis": (p.axis, None),
        "moving_mean_initializer": (initializer, "zeros"),
        "moving_variance_initializer": (initializer, "ones"),
    },
)
def _batch_normalization(layer: Layer) -> Value:
    x, axis = layer.x, layer["axis"] or (3 if layer.x.shape[1] == 1 else 1)
    vector, shape = (x.shape[axis],), with_extent((1, 1, 1, 1), axis, x.shape[axis])
    moving = [
        layer.statistic(name, vector, shape=shape, initializer=layer[f"{name}_initializer"])
        for name in ("moving_mean", "moving_variance")
    ]
    norm = BatchNorm(axis, layer["epsilon"], layer["momentum"], stores_unbiased_variance=False)
    return norm(x, *_gamma_and_beta(layer, vector, shape), *moving)


@builds("layer_normalization", {**_KEYS, "axis": (p.several(p.axis), REQUIRED)})
def _layer_normalization(layer: Layer) -> Value:
    axes = tuple(sorted(set(layer["axis"])))
    shape = tuple(extent if axis in axes else 1 for axis, extent in enumerate(layer.x.shape))
    gamma, beta = _gamma_and_beta(layer, shape, shape)
    return Standardize(axes, layer["epsilon"])(layer.x) * gamma + beta
