"""Graphs to TFLite files.

`reuse` keeps the operators of the file that a model came from, as far as it still agrees with them. `lowering` rewrites
the rest as `Builtin` nodes, `assembling` joins the two as a `File`, and `serializing` gives its bytes.
"""

from dunnock.formats.tflite.writer import movement, pointwise, products, reductions, windows  # noqa: F401
