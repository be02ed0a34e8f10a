"""The intermediate representation: tensor types, symbolic dimensions, values, the graph, and errors."""
