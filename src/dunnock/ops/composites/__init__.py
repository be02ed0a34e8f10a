"""Operators that are defined by others. A back end may claim one whole."""
