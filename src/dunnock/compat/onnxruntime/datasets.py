from dunnock.compat.refusals import refusal as _refusal

get_example = _refusal("ONNX Runtime's example models", "install onnxruntime, whose own are then used")
