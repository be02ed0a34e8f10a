"""A user's whole program: it opens a model, runs it once on two threads, and prints its peak resident bytes."""

import sys

import numpy as np


def through_dunnock(path: str, inputs: dict[str, np.ndarray]) -> None:
    import dunnock

    dunnock.load(path).compile(threads=2).run(inputs)


def through_litert(path: str, inputs: dict[str, np.ndarray]) -> None:
    from ai_edge_litert.interpreter import Interpreter

    interpreter = Interpreter(path, num_threads=2)
    interpreter.allocate_tensors()
    for details, array in zip(interpreter.get_input_details(), inputs.values(), strict=True):
        interpreter.set_tensor(details["index"], array)
    interpreter.invoke()


def through_onnxruntime(path: str, inputs: dict[str, np.ndarray], *, is_ours: bool = False) -> None:
    if is_ours:
        from dunnock.compat import onnxruntime
    else:
        import onnxruntime
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 2
    onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"]).run(None, inputs)


def main(runtime: str, path: str, *pairs: str) -> None:
    """Each of `pairs` is name=file.npy."""
    inputs = {name: np.load(file) for name, _, file in (pair.rpartition("=") for pair in pairs)}
    if runtime == "dunnock":
        through_dunnock(path, inputs)
    elif path.endswith(".tflite"):
        through_litert(path, inputs)
    else:
        through_onnxruntime(path, inputs, is_ours=runtime == "compat")
    with open("/proc/self/status") as lines:
        print(next(int(line.split()[1]) * 1024 for line in lines if line.startswith("VmHWM")))


if __name__ == "__main__":
    main(*sys.argv[1:])
