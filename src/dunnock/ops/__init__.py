"""The operators. `primitives` are what back ends implement, `composites` have a class and a decomposition,
`functions` only build nodes, and `host` holds those that only NumPy runs.
"""
