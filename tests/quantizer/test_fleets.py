"""Quantised files in the runtimes that they are made for: which kernels they get there, and full-integer ends."""

import collections

import numpy as np
import onnx
import pytest
from ai_edge_litert import schema_py_generated as schema
from typer.testing import CliRunner

import dunnock
from benchmarks.agreement import output_error
from dunnock import train
from dunnock.api.model import with_metadata
from dunnock.cli.app import app
from dunnock.formats.scaling import Scaling, scaling_entry
from tests.quantizer.models import normal, quantized, residual_network, samples
from tests.saving.files import open_session, saved_bytes
from tests.tflite_import.peers import litert_results
from tests.tflite_saving.files import KERNELS, as_tflite, float_tensors, operators, tables

BETWEEN = {
    "relu": lambda g, x: g.relu(x),
    "silu": lambda g, x: g.swish(x),
    "hard-swish": lambda g, x: g.hard_swish(x),
    "gelu": lambda g, x: g.gelu(x),
    "leaky-relu": lambda g, x: g.leaky_relu(x, 0.1),
    "tanh": lambda g, x: g.tanh(x),
    "squeeze-and-excite": lambda g, x: g.multiply(x, g.hard_sigmoid(g.mean(x, axis=(1, 2), keepdims=True))),
    "bilinear": lambda g, x: g.resize(x, (12, 12)),
    "nearest": lambda g, x: g.resize(x, (16, 16), method="nearest"),
    "skip": lambda g, x: g.concat([g.relu(x), g.sigmoid(x)], axis=1),
    "pools": lambda g, x: g.average_pool(g.max_pool(x, (3, 3), strides=2, padding=1), (2, 2)),
    "gains": lambda g, x: g.divide(g.subtract(g.multiply(g.relu(x), 1 + normal(5, 8) / 4), 0.5), 3),
}


def network(between, last=lambda g, x: x):
    g = dunnock.GraphBuilder()
    x = g.conv(g.input("x", np.float32, (1, 8, 8, 3)), g.constant(normal(0, 8, 3, 3, 3) / 4, name="a"), padding=1)
    return g.build({"y": last(g, g.conv(between(g, x), g.constant(normal(1, 6, 1, 1, 8) / 3, name="b")))})


def stored(model, batch):
    limits = {info.name: (info, np.iinfo(info.dtype)) for info in model.inputs}
    return {
        name: (np.rint(batch[name] / x.quantization.scale) + x.quantization.zero_point)
        .clip(of.min, of.max)
        .astype(x.dtype)
        for name, (x, of) in limits.items()
    }


def real(model, outputs):
    return {
        x.name: (outputs[x.name] - np.float32(x.quantization.zero_point)) * np.float32(x.quantization.scale)
        for x in model.outputs
    }


def assert_full_integer(model, batches, ends):
    small, report = quantized(model, batches, ends=ends)
    assert {info.dtype.name for info in (*small.inputs, *small.outputs)} == {ends} and not report.warnings
    contents = as_tflite(small)
    assert not float_tensors(contents), operators(contents)
    runs = [stored(small, batch) for batch in batches]
    ours = [real(small, outputs) for outputs in map(small.compile().run, runs)]
    assert np.mean(list(map(output_error, ours, map(model.compile().run, batches)))) <= 1.5 * report.error < 0.1
    for kernels in KERNELS:
        theirs = [real(small, outputs) for outputs in litert_results(contents, runs, kernels)]
        assert np.mean(list(map(output_error, theirs, ours))) <= 0.02
    return small


@pytest.mark.sampled(3)
@pytest.mark.parametrize("ends", ["int8", "uint8"])
@pytest.mark.parametrize("name", BETWEEN)
def test_a_full_integer_file_has_no_float(name, ends):
    assert_full_integer(network(BETWEEN[name], lambda g, x: g.softmax(x)), samples(1, 8, 8, 3), ends)


def test_a_channels_first_network_is_full_integer_in_both_formats(tmp_path):
    batches = samples(2, 3, 8, 8)
    small = assert_full_integer(residual_network(), batches, "int8")
    again, inputs = dunnock.load(saved_bytes(small, tmp_path)), stored(small, batches[0])
    assert (again.inputs, again.outputs) == (small.inputs, small.outputs)
    np.testing.assert_equal(again.compile().run(inputs), small.compile().run(inputs))


@pytest.mark.parametrize("name", ["silu", "gelu"])
def test_every_convolution_fuses(name, tmp_path):
    small, _ = quantized(network(BETWEEN[name]), samples(1, 8, 8, 3))
    open_session(saved_bytes(small, tmp_path), optimized_path=tmp_path / "fused.onnx")
    kinds = collections.Counter(node.op_type for node in onnx.load(tmp_path / "fused.onnx").graph.node)
    assert (kinds["QLinearConv"], kinds["Conv"]) == (2, 0)
    main = tables(as_tflite(small)).subgraphs[0]
    layers = [each for each in main.operators if isinstance(each.builtinOptions, schema.Conv2DOptionsT)]
    assert [main.tensors[each.outputs[0]].type for each in layers] == [schema.TensorType.INT8] * 2


def test_what_stays_in_float_is_named():
    _, report = quantized(network(lambda g, x: g.sin(x, name="wave")), samples(1, 8, 8, 3), ends="int8")
    assert any("not full-integer" in warning and "'wave'" in warning for warning in report.warnings)


def test_a_uint8_input_holds_the_pixels_themselves():
    model = with_metadata(network(BETWEEN["relu"]), scaling_entry({"x": Scaling((0.0,), (255.0,))}))
    dim = [{"x": np.abs(batch["x"]) / 20} for batch in samples(1, 8, 8, 3)]
    (info,) = quantized(model, dim, ends="uint8")[0].inputs
    assert (info.quantization.scale, info.quantization.zero_point) == (pytest.approx(1 / 255), 0)


def test_a_head_on_a_quantised_model_is_quantised_alone():
    batches = samples(1, 8, 8, 3)
    small, _ = quantized(network(BETWEEN["relu"]), batches, ends="int8")
    headed = train.with_head(dunnock.load(as_tflite(small)), classes=4)
    runs = [stored(headed, batch) for batch in batches]
    whole, report = quantized(headed, runs, ends="int8")
    assert [layer.node for layer in report.layers] == ["head"] and whole.inputs == headed.inputs
    assert not float_tensors(as_tflite(whole))
    found = real(whole, litert_results(as_tflite(whole), runs[:1])[0])
    assert output_error(found, headed.compile().run(runs[0])) < 0.03


def test_the_ends_of_a_quantised_model_can_change_sign():
    batches = samples(1, 8, 8, 3)
    signed, _ = quantized(network(BETWEEN["relu"]), batches, ends="int8")
    unsigned, _ = quantized(signed, [stored(signed, batch) for batch in batches], ends="uint8")
    assert {info.dtype.name for info in (*unsigned.inputs, *unsigned.outputs)} == {"uint8"}
    np.testing.assert_equal(*(real(x, x.compile().run(stored(x, batches[0]))) for x in (signed, unsigned)))


def test_other_ends_are_refused():
    with pytest.raises(dunnock.DunnockError, match="'int8', 'uint8'"):
        dunnock.quantize(network(BETWEEN["relu"]), [], ends="int16")


def test_the_command_writes_the_format_that_it_was_given(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    network(BETWEEN["relu"]).save("m.tflite")
    np.save("x.npy", normal(0, 4, 8, 8, 3))
    result = CliRunner().invoke(app, "quantize m.tflite x.npy --ends uint8 --no-measure-speed")
    assert result.exit_code == 0, result.output
    assert not float_tensors((tmp_path / "m_int8.tflite").read_bytes())
