"""Operators whose input, once resized, no longer fits a shape that the file stores."""

from dataclasses import replace

import numpy as np
import pytest

import dunnock
from dunnock.compat.litert import Interpreter
from tests.tflite_import.cases import CASES
from tests.tflite_import.files import Operator, Tensor, around, fed, ints, options, weight, write
from tests.tflite_import.peers import check_float_agreement, litert_results

BY_NAME = {str(case): case for case in CASES}


def resized_run(content, inputs):
    interpreter = Interpreter(model_content=content)
    for details in interpreter.get_input_details():
        interpreter.resize_tensor_input(details["index"], inputs[details["name"]].shape)
    interpreter.allocate_tensors()


@pytest.mark.parametrize(
    ("case", "place", "axis", "size", "cause"),
    [
        ("TRANSPOSE_CONV-float32-0", 0, 1, 8, "needs an input of the size"),
        ("TRANSPOSE_CONV-float32-1", 0, 2, 1, "needs an input of the size"),
        ("TRANSPOSE_CONV-int8-0", 0, 1, 3, "needs an input of the size"),
        ("CONV_3D_TRANSPOSE-float32-0", 0, 3, 1, "needs an input of the size"),
        ("MIRROR_PAD-float32-0", 0, 0, 1, "too short to mirror"),
        ("DYNAMIC_UPDATE_SLICE-float32-0", 0, 1, 1, "does not fit in"),
        ("DYNAMIC_UPDATE_SLICE-float32-0", 1, 1, 10, "does not fit in"),
        ("SPARSE_TO_DENSE-float32-0", 1, 0, 1, "its values must have the shape"),
        ("BIDIRECTIONAL_SEQUENCE_LSTM-float32-1", 1, 0, 1, "differ in their batch"),
    ],
)
def test_a_size_that_litert_refuses_is_refused(case, place, axis, size, cause):
    subgraph = BY_NAME[case].subgraph()
    fixed, tensor = write(subgraph), subgraph.inputs[place]
    tensor.fields["shapeSignature"] = [-1 if at == axis else extent for at, extent in enumerate(tensor.shape)]
    model = dunnock.load(write(subgraph))
    session = model.compile(backends=["reference"])
    inputs = {info.name: own.sample for info, own in zip(model.inputs, subgraph.inputs, strict=True)}
    for name, expected in litert_results(fixed, [inputs])[0].items():
        atol = 1e-5 if expected.dtype.kind == "f" else 1
        np.testing.assert_allclose(session.run(inputs)[name], expected, atol=atol)
        session.reset()
    inputs[model.inputs[place].name] = tensor.sample.take(range(size), axis, mode="wrap")
    with pytest.raises(RuntimeError):
        litert_results(fixed, [inputs])
    with pytest.raises(dunnock.DunnockError, match=cause):
        session.run(inputs)
    with pytest.raises(RuntimeError, match=cause):
        resized_run(fixed, inputs)


def test_a_saved_transposed_convolution_does_not_crop_either(tmp_path):
    subgraph = BY_NAME["TRANSPOSE_CONV-float32-0"].subgraph()
    (x,) = subgraph.inputs
    x.name = "x"
    x.fields["shapeSignature"] = [-1, -1, -1, x.shape[-1]]
    dunnock.load(write(subgraph)).save(tmp_path / "saved.onnx")
    session = dunnock.load(tmp_path / "saved.onnx").compile(threads=1)
    for name, expected in litert_results(write(subgraph), [{"x": x.sample}])[0].items():
        np.testing.assert_allclose(session.run({"x": x.sample})[name], expected, atol=1e-5)
    with pytest.raises(dunnock.DunnockError):
        session.run({"x": x.sample.repeat(2, axis=1)})


def test_a_diagonal_is_not_broadcast():
    x, diagonal = fed(np.ones((2, 3, 3)), np.float32), fed(np.zeros((2, 3)), np.float32)
    diagonal.fields["shapeSignature"] = [-1, 3]
    model = dunnock.load(write(around(Operator("MATRIX_SET_DIAG", [x, diagonal], [Tensor()]))))
    with pytest.raises(dunnock.DunnockError, match="its diagonal must have the shape"):
        model.compile().run({model.inputs[0].name: x.sample, model.inputs[1].name: diagonal.sample[:1]})


def test_an_output_shape_that_is_computed_follows_the_input():
    random = np.random.default_rng(0)
    x = fed(np.zeros((1, 2, 2, 1)), np.float32, name="x", fields={"shapeSignature": [-1, -1, -1, 1]})
    shape = Tensor([4], np.int32)
    doubled = replace(shape)
    content = write(
        around(
            Operator("SHAPE", [x], [shape], options("Shape", outType=2)),
            Operator("MUL", [shape, ints(1, 2, 2, 1)], [doubled]),
            Operator(
                "TRANSPOSE_CONV",
                [doubled, weight(random.normal(size=(1, 3, 3, 1)), np.float32), x],
                [Tensor([1, 4, 4, 1])],
                options("TransposeConv", strideW=2, strideH=2),
            ),
        )
    )
    for size in ((1, 2, 2, 1), (2, 3, 5, 1)):
        check_float_agreement(content, [{"x": random.normal(size=size).astype(np.float32)}])
