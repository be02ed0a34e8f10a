"""Reading middle tensors."""

import json
import pickle

import numpy as np
import onnx
import onnxruntime
import pytest
from ai_edge_litert.interpreter import Interpreter
from typer.testing import CliRunner

import dunnock
from benchmarks.agreement import output_error
from benchmarks.published import inputs_of, path_of
from dunnock.cli.app import app
from tests.debugging.nets import BRANCHING_INPUTS, IMAGE, branching, network


def test_every_tensor_is_onnx_runtimes(tmp_path):
    proto = network()
    model = pickle.loads(pickle.dumps(dunnock.load(proto.SerializeToString())))
    names = [node.output[0] for node in proto.graph.node]
    assert list(model.tensor_names) == names
    proto.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names[:-1])
    expected = dict(zip(names, onnxruntime.InferenceSession(proto.SerializeToString()).run(names, IMAGE)))
    assert output_error(model.with_outputs(names).compile().run(IMAGE), expected) < 1e-5
    assert [info.name for info in model.outputs] == ["pooled"]
    model.with_outputs(["norm1"]).save(tmp_path / "cut.onnx")
    (found,) = onnxruntime.InferenceSession(tmp_path / "cut.onnx").run(None, IMAGE)
    np.testing.assert_allclose(found, expected["n1"], atol=1e-5)


@pytest.mark.filterwarnings("ignore:.*experimental_preserve_all_tensors")
@pytest.mark.parametrize("name", ["mlperf_ic_float", "kws_int8"])
def test_every_tensor_is_literts(name):
    if (path := path_of(name)) is None:
        pytest.skip("the shared models are absent")
    model, inputs = dunnock.load(path), inputs_of(name)
    peer = Interpreter(str(path), experimental_preserve_all_tensors=True)
    peer.allocate_tensors()
    peer.set_tensor(peer.get_input_details()[0]["index"], *inputs.values())
    peer.invoke()
    details = {each["name"]: each for each in peer.get_tensor_details()}
    exposed = model.with_outputs(model.tensor_names[:-2])
    for info, found in zip(exposed.outputs, exposed.compile().run(inputs).values(), strict=True):
        expected = peer.get_tensor(details[info.name]["index"])
        assert (found.dtype, found.shape) == (expected.dtype, expected.shape)
        assert np.abs(np.float64(found) - expected).mean() < (0.1 if info.quantization else 1e-4)
        assert info.quantization is None or info.quantization.scale == details[info.name]["quantization"][0]


def test_in_a_model_whose_graph_depends_on_its_inputs(tmp_path):
    model = dunnock.load(branching()).with_outputs(["doubled"])
    assert model.compile().run(BRANCHING_INPUTS)["doubled"].tolist() == [2, -4, 6]
    model.save(tmp_path / "m.onnx")
    assert onnxruntime.InferenceSession(tmp_path / "m.onnx").run(None, BRANCHING_INPUTS)[0].tolist() == [2, -4, 6]


@pytest.mark.parametrize(
    ("names", "message"), [(["conv_2"], "nearest names are 'conv2'"), ("c1", "list"), ([], "list")]
)
def test_bad_names(names, message):
    with pytest.raises(dunnock.DunnockError, match=message):
        dunnock.load(network().SerializeToString()).with_outputs(names)


def test_the_command(tmp_path):
    onnx.save(network(), tmp_path / "m.onnx")
    np.savez(tmp_path / "x.npz", **IMAGE)
    result = CliRunner().invoke(
        app, ["run", str(tmp_path / "m.onnx"), str(tmp_path / "x.npz"), "--tensor", "c2", "--json"]
    )
    assert [(each["name"], each["shape"]) for each in json.loads(result.stdout)["outputs"]] == [("c2", [1, 8, 12, 12])]
