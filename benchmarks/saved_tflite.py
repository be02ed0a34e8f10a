"""Times each stored TFLite file in LiteRT, beside a copy that was saved with one weight changed."""

from __future__ import annotations

import argparse
import tempfile
from pathlib import Path

import numpy as np
from ai_edge_litert.interpreter import Interpreter

import dunnock
from benchmarks.models import STORED_MODELS
from benchmarks.report import milliseconds, print_header, print_row, print_setting
from benchmarks.runtimes import Runner
from benchmarks.turns import median_seconds
from dunnock.api.model import module_of
from dunnock.train.variables import with_weights


def _runner(path: Path) -> Runner:
    interpreter = Interpreter(str(path), num_threads=1)
    interpreter.allocate_tensors()
    for each in interpreter.get_input_details():
        interpreter.set_tensor(each["index"], np.ones(each["shape"], each["dtype"]))
    return lambda _: interpreter.invoke()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=10)
    seconds = parser.parse_args().seconds
    print_setting("One thread. The ratio is the saved file's time over the original's.", "ai-edge-litert")
    print_header("Model", "Original ms", "Saved ms", "Ratio")
    for path in sorted(STORED_MODELS.glob("*.tflite")):
        model = dunnock.load(path)
        name = max(model.weights, key=lambda each: model.weights[each].size)
        changed = with_weights(module_of(model), {name: np.roll(model.weights[name], 1)})
        with tempfile.TemporaryDirectory() as folder:
            dunnock.Model(changed).save(saved := Path(folder, path.name))
            before, after = median_seconds({"original": _runner(path), "saved": _runner(saved)}, {}, seconds).values()
        print_row(path.stem, milliseconds(before), milliseconds(after), f"{after / before:.2f}")


if __name__ == "__main__":
    main()
