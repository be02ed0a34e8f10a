"""Operators that only NumPy runs: text, picture files and GGUF blocks."""
