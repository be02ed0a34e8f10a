"""What all generating back ends share: tensors as views, the lifetimes of their memory, and the walk over a graph."""
