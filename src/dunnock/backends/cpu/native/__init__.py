"""Compiling, caching and running machine code."""
