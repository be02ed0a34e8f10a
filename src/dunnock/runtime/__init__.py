"""Runs a model: partitions its graph among back ends, checks the sizes of its inputs, and hosts it in a session."""
