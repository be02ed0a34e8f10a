import itertools
import json

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper
from typer.testing import CliRunner

import dunnock
from benchmarks.published import path_of
from dunnock.cli.app import app
from tests.debugging.nets import AWKWARD, branching, network, node_named


def unknown_operator(model, block):
    node_named(model, f"relu{block}").op_type = "Frobnicate"
    return f"relu{block}"


def bad_attribute(model, block):
    node_named(model, f"conv{block}").attribute.append(helper.make_attribute("strides", [0, 1]))
    return f"conv{block}"


def replace_weight(model, name, array):
    next(each for each in model.graph.initializer if each.name == name).CopyFrom(numpy_helper.from_array(array, name))


def bad_shape(model, block):
    replace_weight(model, f"gain{block}", np.ones(5, np.float32))
    return f"norm{block}"


def missing_data(model, block):
    weight = next(each for each in model.graph.initializer if each.name == f"w{block}")
    onnx.external_data_helper.set_external_data(weight, "absent.bin")
    weight.ClearField("raw_data")
    return f"conv{block}"


FAULTS = (unknown_operator, bad_attribute, bad_shape, missing_data)


@pytest.mark.parametrize("is_declared", [False, True])
@pytest.mark.parametrize(
    "faults", list(itertools.permutations(FAULTS)), ids=lambda faults: "-".join(f.__name__ for f in faults)
)
def test_four_faults_one_behind_another_are_four_problems(faults, is_declared, tmp_path):
    model = onnx.shape_inference.infer_shapes(network()) if is_declared else network()
    expected = [plant(model, block) for block, plant in enumerate(faults, start=1)]
    (tmp_path / "m.onnx").write_bytes(model.SerializeToString())
    report = dunnock.check(tmp_path / "m.onnx")
    assert not report.ok and sorted(problem.node for problem in report.problems) == sorted(expected)
    assert all(problem.cause and problem.remedy for problem in report.problems)
    with pytest.raises(dunnock.DunnockError) as caught:
        dunnock.load(tmp_path / "m.onnx")
    assert caught.value.problems == report.problems


@pytest.mark.parametrize("name", ["minilm", "minilm_int8", "ultraface", "shufflenet_int8", "ppocr_v4_rec"])
@pytest.mark.slow
def test_one_fault_anywhere_in_a_real_model_sets_off_no_others(name):
    if (path := path_of(name)) is None:
        pytest.skip("the shared models are absent")
    model = onnx.load(path)
    del model.graph.value_info[:]
    computing = [node for node in model.graph.node if node.op_type != "Constant"]
    for node in computing[:: len(computing) // 7]:
        operator, node.op_type = node.op_type, "Frobnicate"
        assert [problem.operator for problem in dunnock.check(model.SerializeToString()).problems] == ["Frobnicate"]
        node.op_type = operator


def test_a_cycle_is_one_problem():
    model = network()
    node_named(model, "conv2").input[0] = "r3"
    (problem,) = dunnock.check(model.SerializeToString()).problems
    assert "cycle" in problem.cause


def test_a_sound_model_has_none():
    report = dunnock.check(network().SerializeToString(), training=True, backends=["cpu"])
    assert report.ok and report.outputs[0].shape == ("batch", 8, 1, 1)
    assert dunnock.check(branching()).ok


@pytest.mark.parametrize("source", [b"", b"not a model", "absent.onnx", 3])
def test_what_is_no_model_does_not_raise(source):
    assert len(dunnock.check(source).problems) == 1


def with_doubles():
    """Only the reference multiplies float64 matrices, and no gradient passes a product of bytes."""
    model = network()
    model.graph.initializer.append(numpy_helper.from_array(np.float32(0.1), "scale"))
    model.graph.node.extend(
        [
            helper.make_node("QuantizeLinear", ["r4", "scale"], ["levels"]),
            helper.make_node("Mul", ["levels", "levels"], ["bytes"], "round"),
            helper.make_node("Cast", ["bytes"], ["wide"], to=TensorProto.DOUBLE),
            helper.make_node("MatMul", ["wide", "wide"], ["square"], "square"),
        ]
    )
    model.graph.output[0].CopyFrom(helper.make_tensor_value_info("square", TensorProto.DOUBLE, None))
    return model.SerializeToString()


def test_says_what_a_back_end_would_refuse_and_what_cannot_train():
    assert dunnock.check(with_doubles()).ok
    report = dunnock.check(with_doubles(), backends=["cpu"], training=True, shapes={"image": (1, 3, 12, 12)})
    assert [(each.node, "gradient" in each.cause) for each in report.problems] == [("square", False), ("round", True)]
    assert "shape" in str(dunnock.check(with_doubles(), shapes={"image": (1, 3)}))


def test_the_command(tmp_path):
    model = network()
    onnx.save(model, path := tmp_path / "m.onnx")
    assert CliRunner().invoke(app, ["check", str(path)]).stdout == "No problems.\n"
    node_named(model, AWKWARD).op_type = "Frobnicate"
    onnx.save(model, path)
    table, machine = (CliRunner().invoke(app, ["check", str(path), *more]) for more in ([], ["--json"]))
    assert table.exit_code == machine.exit_code == 1 and AWKWARD in table.stdout
    assert [problem["node"] for problem in json.loads(machine.stdout)["problems"]] == [AWKWARD]
