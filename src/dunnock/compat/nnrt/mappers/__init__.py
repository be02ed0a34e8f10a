"""Each operator as calls of the graph builder. Fused activations and the outputs' quantisation are added after."""

from dunnock.compat.nnrt.mappers import arithmetic, layers, movement  # noqa: F401
