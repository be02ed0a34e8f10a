"""What a saved file looks like, and how it gets to the disk."""

import errno
import os
import pickle

import numpy as np
import onnx
import pytest

import dunnock
from dunnock import train
from dunnock.ir.errors import Origin
from dunnock.ir.graph import Graph
from dunnock.ir.types import BOOL, FLOAT32, INT8, INT32, Quantization, TensorType
from dunnock.ir.values import Constant, clip
from dunnock.ops.composites.quantization import Dequantize, Quantize
from dunnock.ops.control import Body, Branch, Loop, results_of
from dunnock.ops.primitives.bits import Bitcast
from dunnock.ops.primitives.matmul import matmul
from dunnock.ops.primitives.movement import reshape, transpose
from dunnock.ops.primitives.pooling import Pool
from dunnock.ops.primitives.reduction import mean
from dunnock.ops.primitives.sources import Input
from dunnock.plugin.cases.edges import relu, same, window
from tests.onnx_import.models import from_text, load
from tests.onnx_import.test_quantized import EXACT, ROUNDED, stored
from tests.saving.files import checked_bytes, model_of, open_runner, open_session, operators, to_bytes
from tests.training.models import convolutional, in_onnx_runtime, pictures


def source(name, *shape, dtype=FLOAT32, quantization=None):
    return Input(name, TensorType(dtype, shape, quantization))()


def weight(name, *shape):
    return Constant(np.random.default_rng(shape).standard_normal(shape).astype(FLOAT32), name)()


def assert_same_weights(model, reloaded):
    for name, array in model.weights.items():
        np.testing.assert_array_equal(reloaded.weights[name], array, strict=True)


@pytest.fixture
def model():
    parsed = from_text(
        """(float[batch, 3] z, int64[k] unread, float[batch, 3] a)
        => (float[batch, 3] y, float[m] flat, float[batch, 3] again, float[batch, 3] a, float[3] first)
        <float[3] first = {0, 0, 0}, float[3] second = {0, 0, 0}, int64[1] all = {-1}, float spare = {4}> {
            [shift] b = Add(z, first)  [lower] c = Sub(b, second)  [gate] y = Softplus(c)
            flat = Reshape(a, all)  again = Identity(y)
        }"""
    )
    return load(parsed)


def test_ends_weights_and_node_names_survive(model, tmp_path):
    model.save(tmp_path / "saved.onnx")
    onnx.checker.check_model(tmp_path / "saved.onnx", full_check=True)
    reloaded, saved = dunnock.load(tmp_path / "saved.onnx"), onnx.load(tmp_path / "saved.onnx")
    assert (reloaded.inputs, reloaded.outputs) == (model.inputs, model.outputs)
    assert_same_weights(model, reloaded)
    nodes = {node.name: node for node in saved.graph.node}
    assert (list(nodes["shift"].input), nodes["lower"].input[1]) == (["z", "first"], "second")
    assert nodes["flat"].input[1] == "all"
    assert "gate" in nodes
    assert (saved.ir_version, saved.opset_import[0].version) == (8, 18)
    assert os.listdir(tmp_path) == ["saved.onnx"]


def test_equal_models_give_equal_bytes(model):
    assert to_bytes(model) == to_bytes(pickle.loads(pickle.dumps(model)))


def test_a_channels_last_network_has_transposes_only_at_its_input_and_weights():
    x = source("x", 1, 8, 8, 3)
    stem = relu(same(x, transpose(weight("stem", 6, 3, 3, 3), (1, 2, 3, 0))) + weight("bias", 6))
    mixed = clip(same(stem * weight("gain", 6), weight("depthwise", 3, 3, 1, 6), 6), 0, 6) + stem
    pooled = reshape(mean(Pool("maximum", window(2, 2))(mixed), [1, 2]), (1, 6))
    model = model_of(Graph({"x": x}, {"y": matmul(pooled, transpose(weight("fc", 4, 6), (1, 0))) + weight("b", 4)}))
    contents = checked_bytes(model)
    nodes = onnx.ModelProto.FromString(contents).graph.node
    assert {node.input[0] for node in nodes if node.op_type == "Transpose"} == {"x", "stem", "depthwise"}
    work = [node.op_type for node in nodes if node.op_type not in ("Transpose", "Reshape")]
    assert work == ["Conv", "Relu", "Mul", "Conv", "Clip", "Add", "MaxPool", "GlobalAveragePool", "Gemm"]
    assert_same_weights(model, dunnock.load(contents))
    inputs = {"x": weight("x", 1, 8, 8, 3).op.data}
    np.testing.assert_allclose(open_runner(contents)(inputs)["y"], model.compile().run(inputs)["y"], rtol=1e-4)


def test_onnx_runtime_fuses_every_quantized_layer(tmp_path):
    parameters, scales = Quantization(scale=0.25, zero_point=-128), (0.5, 0.25, 0.125, 1.0)

    def rounded(real):
        return Dequantize(parameters)(Quantize(INT8, parameters)(real))

    def layer(product, name, *shape):
        weights = Dequantize(Quantization(scale=scales, axis=0))(Constant(stored(INT8, 4, *shape), name)())
        bias = Constant(stored(INT32, 4, within=(-99, 99)), f"{name}.bias")()
        real_bias = Dequantize(Quantization(scale=tuple(scale / 4 for scale in scales), axis=0))(bias)
        return rounded(product(transpose(weights, (*range(1, len(shape) + 1), 0))) + real_bias)

    x = source("x", 1, 5, 5, 4)
    first = layer(lambda w: same(rounded(x), w), "first", 3, 3, 4)
    joined = rounded(relu(layer(lambda w: same(first, w), "second", 1, 1, 4) + first))
    y = layer(lambda w: matmul(reshape(joined, (5, 5, 4)), w), "dense", 4)
    open_session(checked_bytes(model_of(Graph({"x": x}, {"y": y}))), optimized_path=tmp_path / "fused.onnx")
    fused = operators((tmp_path / "fused.onnx").read_bytes())
    assert (fused["QLinearConv"], fused["QLinearAdd"], fused["QGemm"]) == (2, 1, 1)


def test_quantized_ends_and_the_names_of_scales_survive():
    for original in (ROUNDED["conv"], ROUNDED["conv, channels last"]):
        model = load(original)
        reloaded = dunnock.load(checked_bytes(model))
        assert (reloaded.inputs, reloaded.outputs) == (model.inputs, model.outputs)
        assert_same_weights(model, reloaded)


def test_dynamic_quantization_and_integer_products_stay_whole():
    for name, operator in [("dynamic", "DynamicQuantizeLinear"), ("matmul", "MatMulInteger"), ("conv", "ConvInteger")]:
        assert operators(checked_bytes(load(EXACT[name]))) == {operator: 1}


def test_16_bits_raise_the_opset():
    saved = onnx.ModelProto.FromString(checked_bytes(load(EXACT["quantize to uint16"])))
    assert (saved.ir_version, saved.opset_import[0].version) == (10, 21)


def test_branches_and_loops_run_in_onnx_runtime_and_load_again():
    def halve_or_shift(flag, x):
        inner = source("inner", 3)
        bodies = Body([inner], [inner * 0.5]), Body([inner], [inner + weight("shift", 3)])
        return results_of(Branch(*bodies)(flag, x))[0]

    carried = [source("count", dtype=INT32), source("x", 3), source("flag", 1, dtype=BOOL)]
    count, x, flag = carried
    loop = Loop(Body(carried, [count > 0]), Body(carried, [count - 1, halve_or_shift(flag, x), flag]))
    left, y, _ = results_of(loop(*carried))
    model = model_of(Graph({value.op.name: value for value in carried}, {"y": relu(y), "left": left}))
    run, original = open_runner(checked_bytes(model)), model.compile().run
    again = dunnock.load(checked_bytes(model)).compile().run
    for turns, halves in [(0, True), (3, True), (2, False)]:
        inputs = {"count": np.array(turns, INT32), "x": np.float32([8, -1, 3]), "flag": np.array([halves])}
        np.testing.assert_equal(run(inputs), original(inputs))
        np.testing.assert_equal(again(inputs), original(inputs))


def test_every_node_without_a_writer_is_named_and_the_old_file_stays(tmp_path):
    x = source("x", 2)
    outputs = {"first": Bitcast(INT32)(x), "second": Bitcast(INT8)(x)}
    for name, value in outputs.items():
        value.origins = (Origin(name, "BITCAST"),)
    (tmp_path / "saved.onnx").write_bytes(b"old")
    with pytest.raises(dunnock.DunnockError, match="cannot be saved") as refusal:
        model_of(Graph({"x": x}, outputs)).save(tmp_path / "saved.onnx")
    assert [problem.node for problem in refusal.value.problems] == ["first", "second"]
    assert (tmp_path / "saved.onnx").read_bytes() == b"old"


def test_an_output_named_as_a_different_input_is_refused():
    x = source("x", 2)
    with pytest.raises(dunnock.DunnockError, match="a name of its own"):
        to_bytes(model_of(Graph({"x": x}, {"x": -x})))


def test_a_weight_named_as_an_output_gives_way():
    x, offsets = source("x", 2), weight("y", 2)
    run = open_runner(checked_bytes(model_of(Graph({"x": x}, {"y": x + offsets}))))
    np.testing.assert_array_equal(run({"x": np.float32([1, 1])})["y"], offsets.op.data + 1)


@pytest.mark.parametrize("is_changed", [False, True])
def test_weights_beyond_one_file_go_into_external_data(is_changed, tmp_path, monkeypatch):
    monkeypatch.setattr("dunnock.formats.onnx.passthrough.LARGEST_FILE", 16)
    monkeypatch.setattr("dunnock.formats.onnx.passthrough._PIECE", 1000)
    model, x = convolutional(width=16), pictures(1)[0]
    expected = model.compile().run({"x": x})["y"]
    if is_changed:
        model = train.with_weights(model, {"fc.bias": model.weights["fc.bias"] + 1})
    np.testing.assert_allclose(in_onnx_runtime(model, tmp_path, {"x": x}), expected + is_changed, atol=1e-5)
    assert (tmp_path / "saved.onnx").stat().st_size < 4096 < (tmp_path / "saved.onnx.data").stat().st_size
    np.testing.assert_array_equal(
        dunnock.load(tmp_path / "saved.onnx").weights["fc.weight"], model.weights["fc.weight"]
    )


@pytest.mark.parametrize("failure", [OSError(errno.ENOSPC, "No space left on device"), KeyboardInterrupt()])
def test_a_failed_write_leaves_only_the_old_file(model, tmp_path, monkeypatch, failure):
    def fail(descriptor):
        raise failure

    (tmp_path / "saved.onnx").write_bytes(b"old")
    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(dunnock.DunnockError if isinstance(failure, OSError) else KeyboardInterrupt):
        model.save(tmp_path / "saved.onnx")
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == {"saved.onnx": b"old"}


@pytest.mark.parametrize(("name", "cause"), [("absent/saved.onnx", "cannot be written"), ("", "not a plain file")])
def test_a_bad_path_is_our_error(model, tmp_path, name, cause):
    with pytest.raises(dunnock.DunnockError, match=cause):
        model.save(str(tmp_path / name))
    with pytest.raises(dunnock.DunnockError, match="give a path"):
        model.save(None)


def test_replacing_a_file_keeps_its_links_and_permissions(model, tmp_path):
    (target := tmp_path / "target.onnx").write_bytes(b"old")
    target.chmod(0o640)
    (link := tmp_path / "link.onnx").symlink_to(target)
    model.save(link)
    assert link.is_symlink()
    assert (target.read_bytes(), target.stat().st_mode & 0o777) == (to_bytes(model), 0o640)
