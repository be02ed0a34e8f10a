"""What a file says of its ends and weights, and the ways in which weights are stored."""

import pickle
import subprocess
import sys

import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema

import dunnock
from tests.tflite_import.cases import CASES
from tests.tflite_import.files import Operator, Subgraph, Tensor, build, ints, options, pack, weight, write
from tests.tflite_import.peers import check_float_agreement, litert_results, our_results

WEIGHTS = np.array([[1, 0, 0, -2], [0, 0, 0, 0], [0, 3, 4, 0], [0, -7, 5, 0]], np.float32)
X = np.array([[0.5, -1, 1, 0.25]], np.float32)


def free(*shape: int, name: str) -> Tensor:
    return Tensor([abs(extent) for extent in shape], name=name, fields={"shapeSignature": [max(n, -1) for n in shape]})


def dense_layer(weights: Tensor, *before: Operator) -> Subgraph:
    x, y = free(-1, 4, name="x"), free(-1, 4, name="y")
    return Subgraph(
        [x], [*before, Operator("FULLY_CONNECTED", [x, weights, None], [y], options("FullyConnected"))], [y]
    )


def signed_file() -> bytes:
    first, (a, b, difference, total) = dense_layer(weight(WEIGHTS)), (free(-2, name=name) for name in "abds")
    operators = [
        Operator("SUB", [a, b], [difference], options("Sub")),
        Operator("ADD", [a, b], [total], options("Add")),
    ]
    signatures = {
        "project": (0, {"features": first.inputs[0]}, {"projected": first.outputs[0]}),
        "combine": (1, {"right": b, "left": a}, {"total": total, "difference": difference}),
    }
    return write(first, Subgraph([a, b], operators, [difference, total]), signatures=signatures)


@pytest.mark.parametrize("name", ["model.tflite", "model.onnx", "model"])
def test_the_format_is_told_from_the_contents(name, tmp_path):
    (path := tmp_path / name).write_bytes(content := write(dense_layer(weight(WEIGHTS, name="w"))))
    for source in (path, str(path), content, bytearray(content)):
        model = dunnock.load(source)
        assert list(model.weights) == ["w"]
        np.testing.assert_array_equal(model.weights["w"], WEIGHTS)
        assert not model.weights["w"].flags.writeable


def test_loading_imports_neither_onnx_nor_litert(tmp_path):
    (path := tmp_path / "model.tflite").write_bytes(signed_file())
    script = "import sys, dunnock; dunnock.load(sys.argv[1]); print({'onnx', 'ai_edge_litert'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", script, path], text=True) == "set()\n"


def test_a_signature_gives_its_names_and_order():
    assert [info.name for info in dunnock.load(signed_file()).inputs] == ["x"]
    model = pickle.loads(pickle.dumps(dunnock.load(signed_file(), signature="combine")))
    assert [info.name for info in model.inputs] == ["right", "left"]
    results = model.compile().run({"left": np.float32([5, 7, 9]), "right": np.float32([1, 2, 3])})
    assert [(name, array.tolist()) for name, array in results.items()] == [
        ("total", [6, 9, 12]),
        ("difference", [4, 5, 6]),
    ]


def test_an_unknown_signature_lists_the_known():
    with pytest.raises(dunnock.DunnockError, match=r"(?s)no signature 'other'.*'project', 'combine'"):
        dunnock.load(signed_file(), signature="other")


def test_free_dimensions_are_separate_and_default_to_the_stored_size():
    model = dunnock.load(signed_file(), signature="combine")
    assert [info.shape for info in model.inputs] == [("right_dim0",), ("left_dim0",)]
    assert model.compile().memory == model.compile(shapes={"left": (2,), "right": (2,)}).memory
    check_float_agreement(write(dense_layer(weight(WEIGHTS))), [{"x": X}, {"x": WEIGHTS}, {"x": X}])


def test_a_dimension_that_the_graph_fixes_runs_at_the_stored_size():
    x, y = free(-1, 4, name="x"), Tensor()
    content = write(Subgraph([x], [Operator("RESHAPE", [x, ints(2, 2)], [y])], [y]))
    check_float_agreement(content, [{"x": X}])
    with pytest.raises(dunnock.DunnockError, match=r"RESHAPE.*16 elements"):
        our_results(content, [{"x": WEIGHTS}], ["cpu"])


def test_a_free_sequence_length_stays_free():
    subgraph = next(case for case in CASES if str(case) == "UNIDIRECTIONAL_SEQUENCE_LSTM-float32-0").subgraph()
    (x,) = subgraph.inputs
    x.name, x.fields = "x", {"shapeSignature": [-1, -1, x.shape[2]]}
    assert dunnock.load(write(subgraph)).inputs[0].shape == ("x_dim0", "x_dim1", x.shape[2])
    check_float_agreement(write(subgraph), [{"x": x.sample}] * 2)


def test_shapes_computed_in_the_graph_follow_the_input():
    x, shape, rows, target, y = free(-1, -4, name="x"), *(Tensor((), np.int32) for _ in range(3)), Tensor()
    operators = [
        Operator("SHAPE", [x], [shape], options("Shape", outType=2)),
        Operator(
            "STRIDED_SLICE", [shape, ints(1), ints(2), ints(1)], [rows], options("StridedSlice", shrinkAxisMask=1)
        ),
        Operator("PACK", [rows, weight(-1, np.int32)], [target], options("Pack", valuesCount=2)),
        Operator("RESHAPE", [x, target], [y]),
    ]
    target.shape = (2,)
    check_float_agreement(write(Subgraph([x], operators, [y])), [{"x": X}, {"x": WEIGHTS[:2, :3].copy()}])


def test_a_spectrogram_needs_no_complex_tensor():
    x, spectrum, flat, y = Tensor((1, 1, 4), name="x"), Tensor(dtype=np.complex64), Tensor(dtype=np.complex64), Tensor()
    operators = [
        Operator("RFFT2D", [x, ints(1, 8)], [spectrum]),
        Operator("RESHAPE", [spectrum, ints(-1)], [flat]),
        Operator("COMPLEX_ABS", [flat], [y]),
    ]
    check_float_agreement(content := write(Subgraph([x], operators, [y])), [{"x": X[None]}])
    assert not dunnock.load(content).compile().fallbacks


def test_copied_values_take_the_declared_meaning():
    x, y = Tensor((4,), np.int8, 0.5, 3, name="x"), Tensor((), np.int8, 0.125, -9, name="y")
    content, runs = (
        write(Subgraph([x], [Operator("TILE", [x, ints(2)], [y])], [y])),
        [{"x": np.int8([-128, 0, 3, 127])}],
    )
    model = dunnock.load(content)
    assert model.inputs[0].quantization == dunnock.Quantization(scale=0.5, zero_point=3)
    assert model.outputs[0].quantization == dunnock.Quantization(scale=0.125, zero_point=-9)
    np.testing.assert_equal(our_results(content, runs, ["cpu"]), litert_results(content, runs))


def test_missing_and_repeated_names_are_made_distinct():
    a, b, c, y = Tensor((1,), name="x"), Tensor((1,), name="x"), Tensor((1,), name=""), Tensor(name="y")
    model = dunnock.load(write(Subgraph([a, b, c], [Operator("ADD_N", [a, b, c], [y])], [y])))
    assert model.compile().run({"x": np.float32([1]), "x_1": np.float32([2]), "tensor_2": np.float32([4])})["y"] == 7


def test_float16_weights():
    real = Tensor((4, 4))
    subgraph = dense_layer(real, Operator("DEQUANTIZE", [weight(WEIGHTS / 3, np.float16)], [real]))
    check_float_agreement(write(subgraph), [{"x": X}])


def test_four_bit_weights():
    nibbles = WEIGHTS.astype(np.int8).view(np.uint8).ravel() & 15
    packed = Tensor((4, 4), scale=0.5, data=nibbles[::2] | nibbles[1::2] << 4, fields={"type": schema.TensorType.INT4})
    real = Tensor((4, 4))
    check_float_agreement(write(dense_layer(real, Operator("DEQUANTIZE", [packed], [real]))), [{"x": X}])


def test_early_dynamic_range_weights_are_signed_though_declared_unsigned():
    content = write(dense_layer(weight(WEIGHTS.astype(np.int8).view(np.uint8), scale=0.5)))
    check_float_agreement(content, [{"x": np.float32([[127, -3, 40, 9]])}])  # LiteRT quantises these exactly.


def compressed(segments, indices):
    vectors = schema.Int32VectorT(segments), schema.Uint8VectorT(indices)
    return schema.DimensionMetadataT(1, 0, 1, vectors[0], 3, vectors[1])


def dense(size):
    return schema.DimensionMetadataT(0, size)


@pytest.mark.parametrize(
    ("values", "order", "blocked", "levels"),
    [
        ([1, -2, 3, 4, -7, 5], [0, 1], None, [dense(4), compressed([0, 2, 2, 4, 6], [0, 3, 1, 2, 1, 2])]),
        ([1, 3, -7, 4, 5, -2], [1, 0], None, [dense(4), compressed([0, 1, 3, 5, 6], [0, 2, 3, 2, 3, 0])]),
        ([1, 0, 0, -2, 0, 3, 4, 0], [0, 1, 2], [1], [dense(4), compressed([0, 2, 2, 4, 4], [0, 1, 0, 1]), dense(2)]),
    ],
)
def test_sparse_weights(values, order, blocked, levels):
    sparsity = schema.SparsityParametersT(order, blocked, levels)
    sparse, real = Tensor((4, 4), data=np.float32(values), fields={"sparsity": sparsity}), Tensor((4, 4))
    check_float_agreement(write(dense_layer(real, Operator("DENSIFY", [sparse], [real]))), [{"x": X}])


def test_weights_stored_after_the_tables():
    model, offset = build(dense_layer(weight(WEIGHTS))), 1024
    model.buffers[1] = schema.BufferT(offset=offset, size=WEIGHTS.nbytes)
    content = pack(model).ljust(offset, b"\0") + WEIGHTS.tobytes()
    check_float_agreement(content, [{"x": X}])
    with pytest.raises(dunnock.DunnockError, match="truncated"):
        dunnock.load(content[:-1])


@pytest.mark.parametrize("rows", [1, 7])
def test_block_wise_weights_are_scaled_by_their_blocks(rows):
    random = np.random.default_rng(0)
    levels, scales = random.integers(-8, 8, (20, 96), np.int8), random.uniform(0.1, 1, (20, 3)).astype(np.float16)
    blocks = schema.BlockwiseQuantizationT(scales=2, zeroPoints=-1, blockSize=32)
    fields = {
        "type": schema.TensorType.INT4,
        "quantization": schema.QuantizationParametersT(detailsType=2, details=blocks),
    }
    stored = Tensor((20, 96), np.int8, data=levels[:, ::2] & 15 | levels[:, 1::2] << 4, fields=fields)
    x, y = Tensor((rows, 96), name="x"), Tensor((rows, 20), name="y")
    product = Operator(
        "FULLY_CONNECTED", [x, stored, None], [y], options("FullyConnected"), intermediates=[weight(scales)]
    )
    content, given = write(Subgraph([x], [product], [y])), random.standard_normal((rows, 96), np.float32)
    expected = given @ (levels * np.repeat(scales.astype(np.float32), 32, 1)).T
    for backend, tolerance in (("reference", 1e-5), ("cpu", 1e-2)):  # The CPU rounds activations, as LiteRT does.
        ((actual,),) = (each.values() for each in our_results(content, [{"x": given}], [backend]))
        assert np.linalg.norm(actual - expected) < tolerance * np.linalg.norm(expected)
