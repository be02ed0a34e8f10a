"""Internal. Tensor types, symbolic dimensions, the graph and errors."""
