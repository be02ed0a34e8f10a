"""What stands behind `compat.onnxruntime`, which holds only the names that the real package has."""
