"""Small files for each reader, ways to damage them, and the one thing that must then hold."""

import contextlib
import itertools
import math
import random
import re
import struct
import warnings

import numpy as np
import onnx
from onnx import AttributeProto, numpy_helper

import dunnock

READERS = ("onnx", "tflite", "ini", "bin")
EDGES = (
    0,
    1,
    -1,
    2,
    -2,
    3,
    4,
    5,
    7,
    8,
    33,
    64,
    255,
    1000,
    65536,
    2**31 - 1,
    -(2**31),
    2**32,
    2**62,
    2**63 - 1,
    -(2**63),
)
FLOAT_EDGES = (0.0, -1.0, 0.5, 1e-45, 1e30, -1e30, math.inf, math.nan)
_LARGEST_SEED, _LARGEST_INPUT = 6000, 1 << 24
_BIN_MODEL = """[Model]
batch_size=2
[in]
type=input
input_shape=2:4:4
[conv]
type=conv2d
filters=2
kernel_size=2,2
[norm]
type=batch_normalization
[out]
type=fully_connected
unit=2
"""


def _onnx_seeds():
    from tests.debugging.nets import branching
    from tests.onnx_import.node_cases import inputs_of, node_cases

    yield branching()
    for name, case in node_cases().items():
        if "expanded" not in name and case.model.ByteSize() < _LARGEST_SEED:
            model = onnx.ModelProto()
            model.CopyFrom(case.model)
            for key, array in itertools.islice(inputs_of(case).items(), 1, None):
                if isinstance(array, np.ndarray) and array.nbytes < _LARGEST_SEED:
                    model.graph.initializer.append(numpy_helper.from_array(array, key))
            yield model.SerializeToString()


def seeds(reader, folder):
    if reader == "onnx":
        found = _onnx_seeds()
    elif reader == "tflite":
        from tests.tflite_import.cases import CASES
        from tests.tflite_import.files import write

        found = (write(case.subgraph()) for case in CASES)
    elif reader == "ini":
        from tests.nntrainer.files import SMALL_INI, write_layers
        from tests.nntrainer.test_layers import CASES

        found = [SMALL_INI.encode(), _BIN_MODEL.encode()]
        found += [write_layers(folder / "seed.ini", shapes, text).read_bytes() for text, (shapes, _) in CASES.items()]
    else:
        (folder / "seed.ini").write_text(_BIN_MODEL)
        count = sum(array.size for array in dunnock.load(folder / "seed.ini").weights.values())
        weights = np.linspace(0.1, 1, count, dtype="<f4").tobytes()
        found = [weights, weights + bytes(8), weights + b"adam" + 2 * weights + bytes(8)]
    return [seed for seed in found if len(seed) < _LARGEST_SEED]


def _change_onnx(data, rng):
    model = onnx.ModelProto.FromString(data)
    graph, choice = model.graph, rng.random()
    attributes = [each for node in graph.node for each in node.attribute]
    if choice < 0.35 and attributes:
        attribute = rng.choice(attributes)
        if attribute.type == AttributeProto.INTS and attribute.ints and rng.random() < 0.8:
            attribute.ints[rng.randrange(len(attribute.ints))] = rng.choice(EDGES)
        elif attribute.type == AttributeProto.INTS:
            attribute.ints[:] = rng.choices(EDGES[:8], k=rng.randrange(5))
        else:
            attribute.i, attribute.f = rng.choice(EDGES), rng.choice(FLOAT_EDGES)
    elif choice < 0.6 and graph.initializer:
        tensor = rng.choice(graph.initializer)
        array = np.array(numpy_helper.to_array(tensor))
        if array.size and rng.random() < 0.7:
            array.flat[rng.randrange(array.size)] = np.array(
                rng.choice(EDGES + FLOAT_EDGES * (array.dtype.kind == "f"))
            ).astype(array.dtype)
        else:
            array = np.resize(array, rng.choices(range(4), k=rng.randrange(4)))
        tensor.CopyFrom(numpy_helper.from_array(array, tensor.name))
    elif choice < 0.9 and graph.input:
        tensor = rng.choice(graph.input).type.tensor_type
        if choice < 0.66:
            tensor.elem_type = rng.randrange(27)
        elif choice < 0.72 or not tensor.shape.dim:
            tensor.shape.dim.add().dim_value = 2
        elif choice < 0.78:
            del tensor.shape.dim[0]
        elif choice < 0.84:
            rng.choice(tensor.shape.dim).dim_param = rng.choice("nm")
        else:
            rng.choice(tensor.shape.dim).dim_value = rng.choice(EDGES)
    else:
        model.opset_import[0].version = rng.randrange(1, 27)
    return model.SerializeToString()


def damaged(reader, data, rng: random.Random):
    """Mostly in ways that leave the file readable, so that the damage gets as far as it can."""
    choice = rng.random()
    if choice < 0.05 or len(data) < 8:
        return data[: rng.randrange(len(data) + 1)]
    if reader == "onnx" and choice < 0.8:
        with contextlib.suppress(Exception), np.errstate(all="ignore"):  # Earlier damage may have gone too far.
            return _change_onnx(data, rng)
    if reader == "ini" and choice < 0.8 and (words := list(re.finditer(rb"(?<=[=:, ])[-\w.]+", data))):
        word = rng.choice(words)
        new = rng.choice(words)[0] if choice < 0.25 else str(rng.choice(EDGES + FLOAT_EDGES)).encode()
        return data[: word.start()] + new + data[word.end() :]
    changed = bytearray(data)
    if reader in ("tflite", "bin") and choice < 0.8:
        small = [at for at in range(0, len(data) - 3, 4) if -2 <= struct.unpack_from("<i", data, at)[0] <= 9]
        at = rng.choice(small) if small and choice < 0.6 else 4 * rng.randrange(len(data) // 4)
        number = rng.choice(EDGES[:17] if choice < 0.6 else FLOAT_EDGES)
        struct.pack_into("<i" if choice < 0.6 else "<f", changed, at, number)
    else:
        changed[rng.randrange(len(data))] = rng.randrange(256)
    return bytes(changed)


def _made_up(info):
    shape = [2 if isinstance(extent, str) else extent for extent in ((2,) if info.shape is None else info.shape)]
    if math.prod(filter(None, shape)) > _LARGEST_INPUT:
        return None
    array = np.full(shape, "a", object) if info.dtype == object else np.resize(np.arange(3), shape).astype(info.dtype)
    return [array] if info.is_sequence else array


def exercise(reader, data, folder):
    """Load, compile and run. Gives whether that worked, and lets every exception but a `DunnockError` through."""
    try:
        with warnings.catch_warnings(action="ignore"):
            if reader in ("ini", "bin"):
                (folder / "m.ini").write_bytes(data if reader == "ini" else _BIN_MODEL.encode())
                (folder / "m.bin").write_bytes(data)
                model = dunnock.load(folder / "m.ini", weights=folder / "m.bin" if reader == "bin" else None)
            else:
                model = dunnock.load(data)
            model.compile(threads=1).run({info.name: _made_up(info) for info in model.inputs})
    except dunnock.DunnockError:
        return False
    return True
