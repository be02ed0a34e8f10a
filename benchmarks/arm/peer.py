"""Runs in the emulated Python: one marked inference of each model, on the inputs in the .npz file after it."""

from __future__ import annotations

import ctypes
import sys
from collections.abc import Callable

import numpy as np


def open_litert(path: str, inputs: dict[str, np.ndarray]) -> Callable[[], object]:
    from ai_edge_litert.interpreter import Interpreter

    interpreter = Interpreter(path, num_threads=1)
    interpreter.allocate_tensors()
    for details, array in zip(interpreter.get_input_details(), inputs.values(), strict=True):
        interpreter.set_tensor(details["index"], array)
    return interpreter.invoke


def open_onnxruntime(path: str, inputs: dict[str, np.ndarray]) -> Callable[[], object]:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    return lambda: session.run(None, inputs)


def count(path: str, inputs_path: str) -> None:
    run = (open_litert if path.endswith(".tflite") else open_onnxruntime)(path, dict(np.load(inputs_path)))
    mark = ctypes.CDLL(None).lseek
    run()
    mark(-1, 0xD0, 0)
    run()
    mark(-1, 0xD1, 0)


if __name__ == "__main__":
    for pair in zip(sys.argv[1::2], sys.argv[2::2]):
        count(*pair)
