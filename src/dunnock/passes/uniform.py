"""Multiplies channels that are the same at every pixel once for each image, as after a network's image pooling."""

from __future__ import annotations

import numpy as np

from dunnock.ir import dims
from dunnock.ir.graph import Graph
from dunnock.ir.values import Value, constant, data_of
from dunnock.ops.primitives.convolution import Conv
from dunnock.ops.primitives.movement import BroadcastTo, Concat
from dunnock.passes.rewrite import Rewriter


def _repeated_pixel(image: Value) -> Value | None:
    """The one pixel of each image in the batch, if `image` only repeats it."""
    source = image
    while isinstance(source.op, BroadcastTo):
        source = source.inputs[0]
    batch, *space, channels = image.shape
    return source if source is not image and source.shape == (batch, *[1] * len(space), channels) else None


def _is_pointwise(node: Value) -> bool:
    return (
        isinstance(node.op, Conv)
        and node.op.groups == 1
        and all(axis.size == 1 and not axis.is_padded for axis in node.op.window)
    )


def split_uniform_channels(graph: Graph) -> Graph:
    joined_parts = (part for node in graph.nodes if isinstance(node.op, Concat) for part in node.inputs)
    if not any(isinstance(part.op, BroadcastTo) for part in joined_parts):
        return graph  # Most have nothing to split, and rebuilding them would slow every compile.
    rewriter = Rewriter(graph)

    def split(node: Value) -> Value | None:
        if not _is_pointwise(node) or node.dtype not in (np.float32, np.float64):
            return None
        joined = node.inputs[0]
        weights = data_of(node.inputs[1])
        join = Concat(node.rank - 1)
        if joined.op != join or weights is None or rewriter.is_shared(joined):
            return None
        parts = joined.inputs
        counts = tuple(part.shape[-1] for part in joined.inputs)
        # Extents that agree only at run time are checked by the Concat, which must then stay.
        if not dims.is_static(counts) or any(part.shape[:-1] != joined.shape[:-1] for part in parts):
            return None
        pixels = list(map(_repeated_pixel, parts))
        is_uniform = [pixel is not None for pixel in pixels]
        if all(is_uniform) or not any(is_uniform):
            return None
        shares = np.split(weights, np.cumsum(np.array(counts[:-1])), axis=-2)

        def product(of_uniform: bool) -> Value:
            places = [place for place, kind in enumerate(is_uniform) if kind == of_uniform]
            sources = [pixels[place] or parts[place] for place in places]
            share = np.concatenate([shares[place] for place in places], axis=-2)
            return node.op(join(*sources) if len(sources) > 1 else sources[0], constant(share))

        return product(of_uniform=False) + product(of_uniform=True)

    return rewriter.apply([split])
