import dataclasses
import json

import numpy as np
import onnx
import pytest
from typer.testing import CliRunner

import dunnock
from benchmarks.published import inputs_of, path_of
from dunnock.backends.cpu.kernels.window import WindowKernel
from dunnock.backends.cpu.lowering import line_buffer, windows, winograd
from dunnock.cli.app import app
from dunnock.debugging.verifying import distance
from dunnock.ir.values import Elementwise
from dunnock.ops.composites.fused import Call
from dunnock.passes import fusion
from tests.debugging.nets import AWKWARD, BRANCHING_INPUTS, IMAGE, branching, network
from tests.onnx_import.models import from_text, load


def real(name):
    if (path := path_of(name)) is None:
        pytest.skip("the shared models are absent")
    return dunnock.load(path), inputs_of(name)


@pytest.mark.parametrize(
    ("name", "least_layers"),
    [("resnet18", 20), ("minilm", 40), ("mobilenetv2_int8", 40), ("shufflenet_int8", 40), ("blazeface_short_fp16", 30)],
)
@pytest.mark.slow
def test_sound_models_agree_at_every_boundary(name, least_layers):
    result = dunnock.verify(*real(name))
    assert result.ok and len(result.layers) >= least_layers
    assert max(layer.error for layer in result.layers) <= (0 if "int8" in name else 1e-4)


@pytest.mark.slow
def test_names_the_node_of_a_wrong_kernel(monkeypatch):
    """The first layer that it spoils has a norm, a sum and a ReLU fused behind it."""
    model, inputs = real("resnet18")
    right = winograd.transforms_for

    def mirrored(side, dtype):
        transforms = right(side, dtype)
        return dataclasses.replace(transforms, filter_along_axis=transforms.filter_along_axis[:, ::-1])

    def prepare_wrongly(steps, plan, weights):
        with monkeypatch.context() as patch:
            if weights.shape[-2] == 128:
                patch.setattr(winograd, "transforms_for", mirrored)
            return winograd.prepare_weights(steps, plan, weights)

    monkeypatch.setattr(windows, "prepare_weights", prepare_wrongly)
    result = dunnock.verify(model, inputs)
    assert result.node == "layer2.0.conv2"
    assert all(layer.error < 1e-5 for layer in result.layers if layer.node.startswith("layer1"))


@pytest.mark.slow
def test_names_the_node_of_a_wrong_fusion_that_exposing_would_undo(monkeypatch):
    model, inputs = real("resnet18")
    fuse = fusion._fused_node

    def without_the_relu(members, anchor):
        node = fuse(members, anchor)
        if anchor is not None and any(origin.name == "layer3.1.act1" for origin in node.origins):
            *terms, last = node.op.formula
            node.op = dataclasses.replace(node.op, formula=(*terms, Call(Elementwise("add"), last.arguments)))
        return node

    monkeypatch.setattr(fusion, "_fused_node", without_the_relu)
    assert dunnock.verify(model.with_outputs(model.tensor_names), inputs).ok
    assert dunnock.verify(model, inputs).node == "layer3.1.act1"


@pytest.mark.slow
def test_names_a_node_within_a_wrong_band(monkeypatch):
    model, inputs = real("mobilenetv2")
    band = line_buffer.LineBufferKernel

    def shifted(before, window, *rest):
        assert isinstance(window.kernel, WindowKernel)
        down, across = window.kernel.window
        kernel = dataclasses.replace(window.kernel, window=(down, dataclasses.replace(across, before=0, after=2)))
        return band(before, dataclasses.replace(window, kernel=kernel), *rest)

    monkeypatch.setattr(line_buffer, "LineBufferKernel", shifted)
    first_depthwise = [node.name for node in onnx.load(path_of("mobilenetv2")).graph.node if node.op_type == "Conv"][1]
    assert dunnock.verify(model, inputs).node == first_depthwise


@pytest.fixture(scope="module")
def model():
    return dunnock.load(network().SerializeToString())


@pytest.mark.slow
def test_opencl_against_the_cpu(model):
    result = dunnock.verify(model, IMAGE, backends=["opencl"], against=["cpu"])
    assert result.ok and [layer.tensor for layer in result.layers] == ["r0", "r1", "r2", "r3", "r4", "pooled"]
    assert result.layers[1].nodes == ("conv1", "norm1", "relu1")


def test_against_saved_tensors(model):
    saved = model.with_outputs(["c1", "r2", "pooled"]).compile(backends=["reference"]).run(IMAGE)
    assert [layer.tensor for layer in dunnock.verify(model, IMAGE, against=saved).layers] == list(saved)
    assert dunnock.verify(model, IMAGE, against=saved | {"r2": saved["r2"] * 1.01}).node == "relu2"
    with pytest.raises(dunnock.DunnockError, match="no tensor 'r9'"):
        dunnock.verify(model, IMAGE, against={"r9": saved["r2"]})


def test_quantised_against_float(model, tmp_path, monkeypatch):
    monkeypatch.setattr("dunnock.quantization.measuring._SLOWER_RATIO", np.inf)
    small = dunnock.quantize(model, [IMAGE])
    small.save(tmp_path / "small.onnx")
    for ours, other in [(small, model), (dunnock.load(tmp_path / "small.onnx"), model), (model, small)]:
        result = dunnock.verify(ours, IMAGE, against=other)
        assert result.ok and {f"relu{block}" for block in range(4)} <= {layer.node for layer in result.layers}
        assert all(0.001 < layer.error < 0.05 for layer in result.layers)
        assert not dunnock.verify(ours, IMAGE, against=other, tolerance=0.001).ok


def test_a_model_whose_graph_depends_on_its_inputs_is_compared_at_its_outputs():
    assert [layer.tensor for layer in dunnock.verify(dunnock.load(branching()), BRANCHING_INPUTS).layers] == ["y"]


@pytest.mark.parametrize(
    ("found", "expected", "error"),
    [
        ([3, 4], [3, 4], 0),
        ([6, 8], [3, 4], 1),
        ([np.nan, 1], [np.nan, 1], 0),
        ([np.nan], [1], np.inf),
        ([1], [np.nan], np.inf),
        ([-np.inf, 2], [-np.inf, 1], 1),
        ([1], [1, 1], np.inf),
        ([0.01], [0], 1),
    ],
)
def test_distance(found, expected, error):
    assert distance(np.float64(found), np.float64(expected)).error == error


def test_the_command(tmp_path):
    onnx.save(network(), tmp_path / "m.onnx")
    np.savez(tmp_path / "x.npz", **IMAGE)
    np.save(tmp_path / "y.npy", np.ones((1, 8, 1, 1), np.float32))
    command = ["verify", str(tmp_path / "m.onnx"), str(tmp_path / "x.npz")]
    sound = CliRunner().invoke(app, command)
    assert sound.exit_code == 0 and "They agree" in sound.stdout and AWKWARD in sound.stdout
    wrong = CliRunner().invoke(app, [*command, "--against", str(tmp_path / "y.npy"), "--json"])
    assert wrong.exit_code == 1 and json.loads(wrong.stdout)["node"] == AWKWARD


def test_imaginary_parts_count():
    assert distance(np.array([3 + 8j], np.complex64), np.array([3 + 4j])).error == pytest.approx(0.8)


def test_the_items_of_a_sequence_are_compared_with_another_model():
    text = """(float[3] x) => (float[3] y, seq(float[3]) s) <float k = {%d}>
        { y = Relu(x) scaled = Mul(x, k) s = SequenceConstruct(scaled) }"""
    ours, other = (load(from_text((text % k).replace("scaled", f"scaled{k}"))) for k in (1, 100))
    inputs = {"x": np.array([1, 2, 3], np.float32)}
    assert dunnock.verify(ours, inputs, against=ours).ok
    errors = {layer.tensor: layer.error for layer in dunnock.verify(ours, inputs, against=other).layers}
    assert errors["s[0]"] == pytest.approx(0.99)
