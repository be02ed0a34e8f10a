"""Measurements of Dunnock on real models. Run them from the repository root: `python -m benchmarks.race`."""

import os

# Here, so that it is set before any module of this package imports ONNX Runtime.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
