"""NNTrainer's own files, and small ones of ours."""

import json
from pathlib import Path

import numpy as np
import pytest

DATA = Path(__file__).parents[3] / "shared" / "data" / "nntrainer"
needs_data = pytest.mark.skipif(not DATA.is_dir(), reason="../shared/data/nntrainer is absent")

SMALL_INI = """\
[Model]
loss = cross
epochs = 3
batch_size = 4

[Optimizer]
type = adam
learning_rate = 0.05

[train_set]
type = file
path = train.dat

[in]
type = input
input_shape = 1:1:5

[hidden]
type = fully_connected
unit = 6
disable_bias = true
activation = tanh

[out]
type = fully_connected
unit = 3
activation = softmax
"""


def recorded(name):
    return json.loads((DATA / name).read_text()) if DATA.is_dir() else []


def samples(count=16):
    """Records for `SMALL_INI`, whose class is the largest of the first three values."""
    x = np.random.default_rng(0).standard_normal((count, 5))
    return np.hstack([x, np.eye(3)[x[:, :3].argmax(1)]]).astype("<f4")


def write_small(folder: Path, text: str = SMALL_INI) -> Path:
    samples().tofile(folder / "train.dat")
    (folder / "model.ini").write_bytes(text.encode())
    return folder / "model.ini"


def write_layers(path: Path, shapes, *layers: str, batch=2) -> Path:
    """Inputs x0, x1 and so on, and then a section for each of `layers`, written as 'type|key=value'."""
    inputs = [f"x{number}" for number in range(len(shapes))]
    sections = [f"[Model]\nbatch_size={batch}\ninput_layers={','.join(inputs)}"]
    sections += [f"[{n}]\ntype=input\ninput_shape={':'.join(map(str, s))}" for n, s in zip(inputs, shapes)]
    for number, layer in enumerate(layers):
        wiring = f"\ninput_layers={','.join(inputs)}" * (number == 0)
        sections.append(f"[layer{number}]{wiring}\ntype={layer.replace('|', chr(10))}")
    path.write_text("\n".join(sections))
    return path
