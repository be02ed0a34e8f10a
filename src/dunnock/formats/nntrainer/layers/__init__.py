"""Each type of layer: its keys, its weights and its graph."""

from dunnock.formats.nntrainer.layers import (  # noqa: F401
    arithmetic,
    attention,
    backbone,
    dense,
    ends,
    movement,
    normalization,
    preprocessing,
    recurrent,
    windows,
)
from dunnock.formats.nntrainer.layers.registry import LAYER_TYPES, Layer, layer_type

__all__ = ["LAYER_TYPES", "Layer", "layer_type"]
