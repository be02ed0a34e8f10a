"""Writes a compiled model as an object file and a header, for a C program."""
