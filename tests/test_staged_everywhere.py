"""Saving, quantising and the commands, for models that unfold at run time or that our writer has no form for."""

import json
import pickle

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper
from typer.testing import CliRunner

import dunnock
from benchmarks.changing import SILERO
from dunnock.api.model import module_of
from dunnock.cli.app import app
from tests.onnx_import.models import fed, from_text, load, one_node, run_oracle, weights
from tests.onnx_import.test_microsoft import build, nbits_operands, tokens

NEEDS_SILERO = pytest.mark.skipif(not SILERO.is_file(), reason="../shared/data/models is absent")
OPEN = """(float[] x, optional(float[2]) maybe) => (seq(float[]) pair, optional(float[2]) same) {
    y = Neg(x) pair = SequenceConstruct(x, y) same = Identity(maybe)
}"""


def branching():
    """The arms differ in rank. Each has a weight of its own under one name: an initializer, and a Constant node."""
    model = from_text("""(float[n, 16] x, bool c) => (float[] y) {
        h = MatMul(x, top)
        y = If(c) <then_branch = a () => (float[n, 16] r) { r = MatMul(h, w) },
                   else_branch = b () => (float s) { t = MatMul(h, w) s = ReduceMax <keepdims = 0> (t) }>
    }""")
    first, second = (attribute.g for attribute in model.graph.node[1].attribute)
    model.graph.initializer.append(numpy_helper.from_array(weights(16, 16), "top"))
    first.initializer.append(numpy_helper.from_array(weights(16, 16) + 1, "w"))
    second.node.insert(0, helper.make_node("Constant", [], ["w"], value=numpy_helper.from_array(weights(16, 16) - 1)))
    return model


def four_bits():
    operands, attributes = nbits_operands(4, 64, 32, "packed")
    return build("MatMulNBits", [tokens(0, 64), *operands], **attributes)[0]


def recurrent():
    return one_node("GRU", fed("t", 1, 4), weights(1, 24, 4), weights(1, 24, 8), hidden_size=8)


def saved(model, tmp_path):
    model.save(tmp_path / "saved.onnx")
    return onnx.load_from_string((tmp_path / "saved.onnx").read_bytes())


@pytest.mark.parametrize("make", [branching, four_bits, recurrent, lambda: one_node("RandomNormalLike", fed("n"))])
def test_what_our_writer_cannot_write_is_saved_as_it_was(make, tmp_path):
    file = make()
    helper.set_model_props(file, {"voice": "alto"})
    assert saved(pickle.loads(pickle.dumps(load(file))), tmp_path) == file


def test_weights_from_other_files_are_saved_inside(tmp_path):
    options = {"save_as_external_data": True, "location": "weights", "size_threshold": 0, "convert_attribute": True}
    onnx.save(branching(), tmp_path / "apart.onnx", **options)
    model = dunnock.load(tmp_path / "apart.onnx")
    (tmp_path / "weights").unlink()
    for choice in (True, False):
        feed = {"x": weights(2, 16), "c": np.array(choice)}
        np.testing.assert_array_equal(run_oracle(saved(model, tmp_path), feed), run_oracle(branching(), feed))


def test_keeping_the_file_holds_no_second_copy_of_its_weights():
    model = load(branching())
    original = module_of(model).original
    assert len(original.skeleton) < weights(16, 16).nbytes
    assert all(any(np.shares_memory(weight, kept) for kept in original.arrays) for weight in model.weights.values())


def test_our_writer_keeps_the_metadata(tmp_path):
    file = one_node("Relu", fed(3))
    helper.set_model_props(file, {"labels": "a\nb"})
    written = saved(load(file), tmp_path)
    assert written.producer_name == "dunnock" and written.metadata_props == file.metadata_props


def test_a_quantised_model_is_never_saved_as_its_float_original(tmp_path):
    file = recurrent()
    file.graph.node.append(helper.make_node("MatMul", ["rows", "matrix"], ["product"]))
    file.graph.input.append(helper.make_tensor_value_info("rows", onnx.TensorProto.FLOAT, [8, 64]))
    file.graph.output.append(helper.make_empty_tensor_value_info("product"))
    file.graph.initializer.append(numpy_helper.from_array(weights(64, 64), "matrix"))
    batches = [{"x0": weights(3, 1, 4), "rows": weights(8, 64)}]
    small = dunnock.quantize(load(file), batches, measure_speed=False, report=lambda _: None)
    assert any(weight.dtype == np.int8 for weight in small.weights.values())
    written = saved(small, tmp_path)
    assert {"GRU", "DequantizeLinear"} <= {node.op_type for node in written.graph.node}
    np.testing.assert_allclose(run_oracle(written, batches[0])[0], small.compile().run(batches[0])["y0"], atol=1e-5)


def test_quantising_a_staged_model_is_refused():
    with pytest.raises(dunnock.DunnockError, match=r"quantising needs .* depends on its inputs"):
        dunnock.quantize(load(branching()), [{"x": weights(2, 16), "c": np.array(True)}])


def command(*arguments):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


@NEEDS_SILERO
def test_the_commands_on_silero(tmp_path):
    feed = {"input": weights(1, 576) / 9, "state": np.zeros((2, 1, 128), np.float32), "sr": np.array(16000)}
    np.savez(tmp_path / "in.npz", **feed)
    assert "cannot be known ahead" in command("inspect", SILERO)
    report = json.loads(command("inspect", SILERO, "--shape", "input=1,576", "--json"))
    assert (report["flops"], report["memory"], report["fallbacks"]) == (None, None, None)
    assert report["operator_counts"]["LSTM"] and report["parameters"] > 100_000

    command("run", SILERO, tmp_path / "in.npz", "-o", tmp_path / "out.npz")
    expected = run_oracle(saved(dunnock.load(SILERO), tmp_path), feed)
    np.testing.assert_allclose(np.load(tmp_path / "out.npz")["stateN"], expected[1], atol=1e-4)

    assert json.loads(command("bench", SILERO, tmp_path / "in.npz", "--runs", 2, "--json"))["memory_bytes"] > 500_000
    sizes = ["--shape", "input=1,576", "--shape", "state=2,1,128", "--runs", 2]
    assert "depends on the inputs" in command("bench", SILERO, tmp_path / "in.npz", *sizes)
    assert "Planned memory" in command(
        "bench", SILERO, "--shape", "input=1,288", "--shape", "state=2,1,128", "--runs", 2
    )


def test_the_commands_on_open_ranks_sequences_and_optionals(tmp_path):
    onnx.save(from_text(OPEN), path := tmp_path / "open.onnx")
    np.save(tmp_path / "x.npy", weights(2, 3))
    table = command("inspect", path)
    assert all(words in table for words in ("any rank", "sequence of float32", "optional float32"))
    command("run", path, f"x={tmp_path / 'x.npy'}", "-o", tmp_path / "out.npz")
    outputs = np.load(tmp_path / "out.npz")
    assert list(outputs) == ["pair[0]", "pair[1]"] and np.array_equal(outputs["pair[1]"], -weights(2, 3))
    assert json.loads(command("bench", path, "--shape", "x=2,3,4", "--runs", 1, "--json"))["runs"] == 1
