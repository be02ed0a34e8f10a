"""Operators with a NumPy meaning, which each back end implements for itself."""
