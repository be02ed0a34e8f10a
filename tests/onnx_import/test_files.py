"""What a file's names, weights and external data become."""

import tracemalloc

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

import dunnock
from dunnock.formats.onnx import read
from dunnock.ir.errors import Origin
from dunnock.ir.values import Constant
from dunnock.ops.primitives.sources import Input
from tests.onnx_import.models import fed, floats, from_text, load, one_node, weights

SCALE = weights(8, 8)
AFFINE = """(float[2] x, float[2] gain) => (float[2] y, float[2] scaled) <float[2] gain = {2, 3}, float spare = {0}> {
    [shift] bias = Constant <value = float[2] {10, 20}> ()
    [scale] scaled = Mul(x, gain)
    y = Add(scaled, bias)
}"""


def test_names_order_and_weights_are_the_files():
    model = load(from_text(AFFINE))
    assert [info.name for info in model.inputs] == ["x"]
    assert [info.name for info in model.outputs] == ["y", "scaled"]
    assert {name: array.tolist() for name, array in model.weights.items()} == {
        "gain": [2, 3],
        "spare": 0,
        "bias": [10, 20],
    }
    assert not any(array.flags.writeable for array in model.weights.values())


def test_the_graph_shares_the_weights_and_remembers_the_nodes():
    imported = read(from_text(AFFINE).SerializeToString())
    constants = [node.op for node in imported.graph.nodes if isinstance(node.op, Constant)]
    assert {op.name for op in constants if op.data is imported.weights[op.name]} == {"gain", "bias"}
    assert imported.graph.outputs["scaled"].origins == (Origin("scale", "Mul"),)
    assert imported.graph.outputs["y"].origins == (Origin("y", "Add"),)
    assert imported.operator_counts == {"Constant": 1, "Mul": 1, "Add": 1}


def test_every_node_of_a_decomposition_has_the_origin():
    graph = read(one_node("Gelu", fed(2)).SerializeToString()).graph
    assert {node.origins for node in graph.nodes if not isinstance(node.op, Input)} == {(Origin("tested", "Gelu"),)}
    assert graph.inputs["x0"].origins == ()


def test_nodes_may_be_out_of_order_and_unneeded_ones_unknown(backends):
    model = from_text("(float[2] x) => (float[2] y) { y = Neg(t) unused = Mystery(x, absent) t = Abs(x) }")
    assert load(model).compile(backends=backends).run({"x": floats(1, -2)})["y"].tolist() == [-1, -2]


def test_a_long_chain_does_not_recurse():
    steps = " ".join(f"t{index + 1} = Neg(t{index})" for index in reversed(range(3000)))
    assert load(from_text(f"(float[2] t0) => (float[2] t3000) {{ {steps} }}")).outputs[0].shape == (2,)


def test_local_functions_are_expanded(backends):
    model = from_text("""(float[2] x) => (float[2] y) { y = local.Twice(x) }
        <domain: "local", opset_import: ["": 18]> Twice (a) => (b) { b = Add(a, a) }""")
    assert load(model).compile(backends=backends).run({"x": floats(1, -2)})["y"].tolist() == [2, -4]


def test_each_unnamed_dimension_gets_a_name_of_its_own():
    model = load(one_node("Relu", fed(None, -1, "?", "?", "x0_dim0", 0)))
    assert model.inputs[0].shape == ("x0_dim0_", "x0_dim1", "x0_dim2", "x0_dim3", "x0_dim0", 0)


@pytest.mark.parametrize(
    "dtype", ["float16", "float32", "float64", "bool", "int8", "int64", "uint8", "uint32", "uint64"]
)
def test_weights_listed_number_by_number(dtype):
    array = np.array([[0, 1], [100, -3]]).astype(dtype)
    model = one_node("Identity", array)
    code = helper.np_dtype_to_tensor_dtype(array.dtype)
    model.graph.initializer[0].CopyFrom(helper.make_tensor("x0", code, array.shape, array.ravel().tolist()))
    np.testing.assert_array_equal(load(model).weights["x0"], array, strict=True)


def test_reading_never_holds_a_second_copy_of_the_weights(tmp_path):
    large = np.ones(1 << 20, np.float32)
    onnx.save(one_node("Add", large, large), tmp_path / "m.onnx")
    tracemalloc.start()
    try:
        imported = read(tmp_path / "m.onnx")
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert all(array.flags.aligned for array in imported.weights.values())
    assert peak < 2.2 * large.nbytes


def save_split(folder, location="weights.bin"):
    """A model whose one weight lies in another file, after some padding."""
    model = one_node("Mul", fed(8, 8), SCALE)
    tensor = model.graph.initializer[0]
    tensor.ClearField("raw_data")
    tensor.data_location = TensorProto.EXTERNAL
    tensor.external_data.add(key="location", value=location)
    tensor.external_data.add(key="offset", value="3")
    folder.mkdir(exist_ok=True)
    (folder / location).write_bytes(b"pad" + SCALE.tobytes())
    (folder / "model.onnx").write_bytes(model.SerializeToString())
    return folder / "model.onnx"


def test_external_data_as_onnx_saves_it(tmp_path):
    model = one_node("Add", SCALE, SCALE + 1)
    model.graph.node.append(helper.make_node("Constant", [], ["inner"], value=numpy_helper.from_array(SCALE + 2)))
    model.graph.output.append(helper.make_empty_tensor_value_info("inner"))
    onnx.save(model, tmp_path / "m.onnx", save_as_external_data=True, size_threshold=0, convert_attribute=True)
    loaded = dunnock.load(tmp_path / "m.onnx").weights
    np.testing.assert_array_equal([loaded["x0"], loaded["x1"], loaded["inner"]], [SCALE, SCALE + 1, SCALE + 2])


def test_external_data_in_a_cache_of_links(tmp_path):
    snapshot = save_split(tmp_path / "snapshot").parent
    (tmp_path / "blobs").mkdir()
    for index, path in enumerate(list(snapshot.iterdir())):
        path.rename(tmp_path / "blobs" / str(index))
        path.symlink_to(f"../blobs/{index}")
    np.testing.assert_array_equal(dunnock.load(snapshot / "model.onnx").weights["x1"], SCALE)


def test_missing_or_short_external_data(tmp_path):
    path = save_split(tmp_path)
    (tmp_path / "weights.bin").write_bytes(bytes(100))
    with pytest.raises(dunnock.DunnockError, match=r"weights\.bin' is too short"):
        dunnock.load(path)
    (tmp_path / "weights.bin").unlink()
    with pytest.raises(dunnock.DunnockError, match=r"weights\.bin', which does not exist"):
        dunnock.load(path)


@pytest.mark.parametrize("way", ["relative", "absolute", "link"])
def test_external_data_outside_the_folder_is_refused(way, tmp_path):
    folder, outside = tmp_path / "model", tmp_path / "outside.bin"
    path = save_split(folder, {"relative": "../outside.bin", "absolute": str(outside), "link": "link.bin"}[way])
    if way == "link":
        (folder / "link.bin").rename(outside)
        (folder / "link.bin").symlink_to(outside)
    with pytest.raises(dunnock.DunnockError, match="outside its folder"):
        dunnock.load(path)


def test_external_data_needs_a_path(tmp_path):
    with pytest.raises(dunnock.DunnockError, match="load the model by its path"):
        dunnock.load(save_split(tmp_path).read_bytes())
