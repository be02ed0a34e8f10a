from dunnock.compat.onnx_backend import *  # noqa: F403
