"""MediaPipe's custom operators. LiteRT runs the convolution, and the pools are checked against NumPy."""

import struct

import numpy as np
import pytest
from ai_edge_litert.interpreter import Interpreter

import dunnock
from tests.tflite_import.files import Operator, Tensor, around, build, fed, pack, weight, write

RANDOM = np.random.default_rng(0)
SAME, VALID = 1, 2


def normal(*shape):
    return RANDOM.normal(size=shape).astype(np.float32)


def ours(content, x):
    model = dunnock.load(content)
    return list(model.compile(threads=1).run({model.inputs[0].name: x}).values())


def litert(content, x):
    interpreter = Interpreter(model_content=content)
    interpreter.allocate_tensors()
    interpreter.set_tensor(interpreter.get_input_details()[0]["index"], x)
    interpreter.invoke()
    return interpreter.get_tensor(interpreter.get_output_details()[0]["index"])


def convolution(padding=SAME, size=(2, 2), strides=(2, 2), result=(6, 8)):
    inputs = [fed(normal(1, 3, 4, 2)), weight(normal(5, *size, 2)), weight(normal(5))]
    options = struct.pack("<3i", padding, *strides[::-1])
    return around(Operator("Convolution2DTransposeBias", inputs, [Tensor((1, *result, 5))], options))


def pools(rows=4, columns=6):
    options, x = struct.pack("<10i", SAME, 3, 2, 3, 2, *[0] * 5), fed(normal(2, rows, columns, 3).round())
    peaks, indices, spread = Tensor((2, 2, 2, 3)), Tensor((2, 2, 2, 3)), Tensor((2, 4, 6, 3))
    pool = Operator("MaxPoolingWithArgmax2D", [x], [peaks, indices], options)
    return around(pool, Operator("MaxUnpooling2D", [peaks, indices], [spread], options))


@pytest.mark.parametrize("settings", [(), (SAME, (4, 3), (2, 1), (6, 4)), (VALID, (3, 4), (2, 3), (7, 13))], ids=str)
def test_transposed_convolution(settings):
    subgraph = convolution(*settings)
    content, x = write(subgraph), subgraph.inputs[0].sample
    np.testing.assert_allclose(ours(content, x)[0], litert(content, x), atol=1e-5, strict=True)


@pytest.mark.parametrize(("rows", "columns"), [(4, 6), (3, 5)])
def test_unpooling_puts_back_the_first_peak_of_each_window(rows, columns):
    subgraph = pools(rows, columns)
    x, expected = subgraph.inputs[0].sample, np.zeros((2, 4, 6, 3), np.float32)
    for sample, top, left, channel in np.ndindex(2, 2, 2, 3):
        window = x[sample, 2 * top :, 3 * left :, channel][:2, :3]
        down, across = np.unravel_index(window.argmax(), window.shape)
        expected[sample, 2 * top + down, 3 * left + across, channel] = window.max()
    np.testing.assert_array_equal(ours(write(subgraph), x)[-1], expected)


@pytest.mark.parametrize("make", [convolution, pools])
@pytest.mark.parametrize("name", ["saved.tflite", "saved.onnx"])
def test_they_are_saved(make, name, tmp_path):
    subgraph = make()
    content, x = write(subgraph), subgraph.inputs[0].sample
    dunnock.load(content).save(tmp_path / name)
    np.testing.assert_allclose(ours(tmp_path / name, x)[-1], ours(content, x)[-1], atol=1e-5)


def test_a_buffer_may_be_longer_than_its_tensor():
    x = fed(normal(2, 3))
    model = build(around(Operator("ADD", [x, weight(normal(3))], [Tensor((2, 3))])))
    model.buffers[-1].data = np.concatenate([model.buffers[-1].data, [7] * 5]).astype(np.uint8)
    np.testing.assert_array_equal(ours(pack(model), x.sample)[0], litert(pack(model), x.sample))
