"""Functions that build nodes of other operators, and have no class of their own."""
