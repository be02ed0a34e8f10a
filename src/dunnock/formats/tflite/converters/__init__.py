"""One small function for each TFLite operator, in a module for each family. Importing a module registers them."""

from dunnock.formats.tflite.converters import (  # noqa: F401
    activations,
    arithmetic,
    control,
    detection,
    indexing,
    mediapipe,
    movement,
    products,
    recurrent,
    reduction,
    shapes,
    slicing,
    spectral,
    windows,
)
from dunnock.formats.tflite.converters.registry import BUILTINS, CUSTOMS, converter_of

__all__ = ["BUILTINS", "CUSTOMS", "converter_of"]
