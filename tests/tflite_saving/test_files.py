"""What a saved TFLite file keeps: signatures, state, control flow, kinds of weights and metadata."""

import io
import zipfile

import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter
from typer.testing import CliRunner

import dunnock
from benchmarks.agreement import TOLERANCE, output_error
from dunnock import train
from dunnock.api.model import module_of, with_metadata
from dunnock.cli.app import app
from dunnock.formats.labels import labels_entry, recorded_labels
from dunnock.formats.scaling import Scaling, recorded_scaling, scaling_entry
from dunnock.ir.graph import Graph
from dunnock.ir.types import FLOAT32, TensorType
from dunnock.ir.values import constant
from dunnock.ops.composites.block_matmul import BlockMatMul
from dunnock.ops.primitives.sources import Input
from tests.onnx_import.models import from_text, load
from tests.quantizer.models import normal
from tests.saving.files import model_of
from tests.tflite_import import test_control as control
from tests.tflite_import.cases import CASES
from tests.tflite_import.files import Operator, Subgraph, Tensor, resource, weight, write
from tests.tflite_import.peers import litert_results
from tests.tflite_import.test_files import WEIGHTS, X, compressed, dense, dense_layer, signed_file
from tests.tflite_saving.files import KERNELS, as_tflite, operators, tables, without_source

BOTH_WAYS = pytest.mark.parametrize("prepare", [lambda model: model, without_source], ids=["kept", "anew"])


def assert_litert_agrees(model, runs, limit=TOLERANCE):
    contents = as_tflite(model)
    expected = list(map(model.compile(backends=["reference"]).run, runs))
    for kernels in KERNELS:
        assert max(map(output_error, litert_results(contents, runs, kernels), expected)) <= limit
    return contents


def classifier():
    g = dunnock.GraphBuilder()
    pooled = g.mean(g.input("image", np.float32, ("batch", 4, 4, 3)), axis=(1, 2))
    return g.build({"scores": g.linear(pooled, g.constant(normal(0, 2, 3), name="w"))})


def test_the_suffix_chooses_the_format(tmp_path):
    for name in ("m.tflite", "M.TFLITE", "m.onnx", "m"):
        classifier().save(tmp_path / name)
        assert ((tmp_path / name).read_bytes()[4:8] == b"TFL3") == ("tflite" in name.lower())


def test_a_new_file_has_a_signature_and_free_dimensions():
    interpreter = Interpreter(model_content=as_tflite(classifier()))
    assert interpreter.get_signature_list() == {"serving_default": {"inputs": ["image"], "outputs": ["scores"]}}
    assert interpreter.get_input_details()[0]["shape_signature"].tolist() == [-1, 4, 4, 3]
    assert interpreter.get_signature_runner()(image=normal(0, 5, 4, 4, 3))["scores"].shape == (5, 2)


@pytest.mark.parametrize("signature", [None, "project"])
def test_a_new_head_keeps_every_signature(signature):
    model = train.with_head(dunnock.load(signed_file(), signature=signature), classes=3, replace=False)
    interpreter = Interpreter(model_content=as_tflite(model))
    (expected,) = model.compile(backends=["reference"]).run({model.inputs[0].name: X}).values()
    np.testing.assert_allclose(interpreter.get_signature_runner("project")(features=X)["logits"], expected, rtol=1e-5)
    combined = interpreter.get_signature_runner("combine")(left=np.float32([5, 3]), right=np.float32([1, 2]))
    assert combined["difference"].tolist() == [4, 1]
    assert interpreter.get_input_details()[0]["name"] == "x"


def test_a_weight_that_signatures_share_changes_in_all():
    first, second = dense_layer(weight(WEIGHTS, name="w")), dense_layer(weight(WEIGHTS, name="w1"))
    signatures = {
        key: (n, {"x": g.inputs[0]}, {"y": g.outputs[0]}) for n, (key, g) in enumerate(zip("ab", (first, second)))
    }
    model = dunnock.load(write(first, second, signatures=signatures), signature="b")
    interpreter = Interpreter(model_content=as_tflite(train.with_weights(model, {"w1": WEIGHTS * 2})))
    for key in "ab":
        np.testing.assert_allclose(interpreter.get_signature_runner(key)(x=X)["y"], X @ WEIGHTS.T * 2, rtol=1e-5)


@BOTH_WAYS
def test_branches_and_loops(prepare):
    rows = control.ROWS
    runs = [{"x": np.abs(rows) + 1, "row": np.array(2, np.int32), "c": np.array(flag)} for flag in (True, False)]
    assert_litert_agrees(prepare(dunnock.load(control.branching(Tensor((), np.bool_, name="c")))), runs)
    runs = [{"x": rows, "n": np.array(turns, np.int32)} for turns in (5, 0, 2)]
    assert_litert_agrees(prepare(dunnock.load(control.looping(control.counter("n")))), runs)


@BOTH_WAYS
def test_resource_variables_keep_their_values(prepare):
    x, total = Tensor((3,), name="x"), Tensor((3,), name="total")
    main = Subgraph([x], [control.call_once(1), *control.accumulation(resource(), x, total)], [total])
    assert_litert_agrees(
        prepare(dunnock.load(write(main, control.initializer()))), [{"x": row} for row in control.ROWS]
    )


def test_state_that_the_user_paired_is_kept_by_the_file():
    model = load(from_text("(float[3] x, float[3] s) => (float[3] y, float[3] n) { n = Add(x, s)  y = Tanh(n) }"))
    contents = assert_litert_agrees(model.with_state({"s": "n"}), [{"x": row} for row in control.ROWS])
    assert [info.name for info in dunnock.load(contents).inputs] == ["x"]


def test_a_recurrent_layer_under_a_new_head_keeps_its_variable_tensors():
    subgraph = next(x for x in CASES if str(x).startswith("UNIDIRECTIONAL_SEQUENCE_LSTM-float32")).subgraph()
    model = train.with_head(dunnock.load(write(subgraph)), classes=3, replace=False)
    contents = assert_litert_agrees(model, [{model.inputs[0].name: subgraph.inputs[0].sample}] * 3)
    assert operators(contents)["UNIDIRECTIONAL_SEQUENCE_LSTM"] == 1 and "VAR_HANDLE" not in operators(contents)


def test_sparse_and_four_bit_weights_survive():
    sparsity = schema.SparsityParametersT([0, 1], None, [dense(4), compressed([0, 2, 2, 4, 6], [0, 3, 1, 2, 1, 2])])
    sparse = Tensor((4, 4), data=np.float32([1, -2, 3, 4, -7, 5]), fields={"sparsity": sparsity})
    nibbles = WEIGHTS.astype(np.int8).view(np.uint8).ravel() & 15
    packed = Tensor((4, 4), scale=0.5, data=nibbles[::2] | nibbles[1::2] << 4, fields={"type": schema.TensorType.INT4})
    for name, stored in (("DENSIFY", sparse), ("DEQUANTIZE", packed)):
        real = Tensor((4, 4))
        contents = assert_litert_agrees(
            dunnock.load(write(dense_layer(real, Operator(name, [stored], [real])))), [{"x": X}]
        )
    assert schema.TensorType.INT4 in [tensor.type for tensor in tables(contents).subgraphs[0].tensors]


def test_blocks_of_four_bits_stay_packed():
    rng = np.random.default_rng(0)
    x = Input("x", TensorType(FLOAT32, (3, 96)))()
    scales = rng.uniform(0.1, 1, (20, 3)).astype(np.float16).astype(np.float32)
    operands = map(constant, (rng.integers(0, 256, (20, 48), np.uint8), scales, np.uint8([[8]])))
    model = model_of(Graph({"x": x}, {"y": BlockMatMul(32, 4, may_quantize=True)(x, *operands)}))
    contents = assert_litert_agrees(model, [{"x": normal(0, 3, 96)}], limit=0.02)  # LiteRT rounds the activations.
    assert len(contents) < 2000
    assert_litert_agrees(dunnock.load(contents), [{"x": normal(1, 3, 96)}], limit=0.02)


def test_every_node_that_cannot_be_written_is_named_at_once(tmp_path):
    text = """(double[3] a, float[3] b) => (double[3] x, float[3] y, float[3] z) {
        [wide] x = Exp(a)  [noise] y = RandomUniformLike(b)  z = Relu(b) }"""
    model = load(from_text(text))
    with pytest.raises(dunnock.DunnockError) as refusal:
        model.save(tmp_path / "m.tflite")
    assert {problem.node for problem in refusal.value.problems} == {"wide", "noise"}
    assert dunnock.check(model, saving="tflite").problems == refusal.value.problems
    assert dunnock.check(model, saving=True).ok and not list(tmp_path.iterdir())


def described(scaling, labels, **others):
    return with_metadata(classifier(), scaling_entry({"image": scaling}) | labels_entry({"scores": labels}) | others)


def test_labels_and_scaling_are_standard_metadata():
    contents = as_tflite(described(Scaling((127.5,), (64.0,)), ["ant", "größe"]))
    assert [record.name for record in tables(contents).metadata] == [b"TFLITE_METADATA"]
    assert zipfile.ZipFile(io.BytesIO(contents)).read("labels.txt").decode() == "ant\ngröße\n"
    metadata = module_of(dunnock.load(contents)).metadata
    assert recorded_scaling(metadata, "image") == Scaling((127.5,), (64.0,), source="TFLite metadata")
    assert recorded_labels(metadata) == {"scores": ["ant", "größe"]}


def test_what_the_standard_cannot_state_comes_back_too():
    scaling, labels = Scaling((1.0, 2.0, 3.0), (1.0,), is_bgr=True), ["two\nlines", "b"]
    metadata = module_of(dunnock.load(as_tflite(described(scaling, labels, stride="32")))).metadata
    assert (recorded_scaling(metadata, "image"), recorded_labels(metadata)) == (scaling, {"scores": labels})
    assert metadata["stride"] == "32"


def test_a_new_head_keeps_the_scaling_and_drops_the_old_labels():
    first = dunnock.load(as_tflite(described(Scaling((127.5,), (64.0,)), ["ant", "bee"], author="someone")))
    contents = as_tflite(train.with_head(first, classes=3))
    metadata = module_of(dunnock.load(contents)).metadata
    assert recorded_scaling(metadata, "image").std == (64.0,) and metadata["author"] == "someone"
    assert not recorded_labels(metadata) and b"ant\nbee" not in contents


def test_convert_goes_to_the_other_format_and_back(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    classifier().save("m.onnx")
    (tmp_path / "names.txt").write_text("ant\nbee\n")
    for command in ("m.onnx --labels names.txt --scaling imagenet --shape image=1,4,4,3", "m.tflite -o back.onnx"):
        result = CliRunner().invoke(app, f"convert {command}")
        assert result.exit_code == 0, result.output
    back, inputs = dunnock.load("back.onnx"), {"image": normal(0, 1, 4, 4, 3)}
    assert back.inputs[0].shape == (1, 4, 4, 3)
    assert recorded_labels(module_of(back).metadata) == {"scores": ["ant", "bee"]}
    assert recorded_scaling(module_of(back).metadata, "image").mean[0] == pytest.approx(123.675)
    assert output_error(back.compile().run(inputs), classifier().compile().run(inputs)) <= TOLERANCE
    assert "write over" in CliRunner().invoke(app, "convert m.onnx -o m.onnx").output
