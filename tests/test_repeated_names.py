"""Files that list an output twice, or that give two tensors one name."""

import numpy as np
import onnx
import pytest

import dunnock
from dunnock.compat import onnx_backend, onnxruntime
from dunnock.compat.litert import Interpreter
from tests.onnx_import.models import from_text, load, run_oracle
from tests.test_cli import invoke
from tests.tflite_import.files import Operator, Subgraph, Tensor, weight, write

X = np.float32([1, -2, 3])
EXPECTED = [(-X).tolist(), abs(X).tolist(), (-X).tolist()]


def onnx_file(body="y = Neg (x) y_2 = Abs (x)"):
    return from_text(f"(float[3] x) => (float[3] y, float[3] y_2, float[3] y) {{ {body} }}")


def staged_onnx_file():
    branches = "then_branch = t () => (u) { u = Neg (x) }, else_branch = e () => (v) { v = Identity (x) }"
    return onnx_file(f"s = ReduceMax (x) c = Cast <to = 9> (s) y = If (c) <{branches}> y_2 = Abs (x)")


def tflite_file():
    x, y, z = (Tensor([3], name=name) for name in ("x", "y", "y_2"))
    return write(Subgraph([x], [Operator("NEG", [x], [y]), Operator("ABS", [x], [z])], [y, z, y]))


def listed(arrays):
    return [array.tolist() for array in arrays]


FILES = {
    "m.onnx": onnx_file().SerializeToString(),
    "staged.onnx": staged_onnx_file().SerializeToString(),
    "m.tflite": tflite_file(),
}


@pytest.mark.parametrize("name", FILES)
def test_an_output_that_is_listed_twice_comes_twice(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / name).write_bytes(FILES[name])
    model = dunnock.load(name)
    outputs = model.compile().run({"x": X})
    assert list(outputs) == [info.name for info in model.outputs] == ["y", "y_2", "y_2_2"]
    assert listed(outputs.values()) == EXPECTED
    assert not np.shares_memory(outputs["y"], outputs["y_2_2"])
    assert listed(model.with_outputs(["y_2_2", "y_2"]).compile().run({"x": X}).values()) == EXPECTED[:2]

    model.save("saved.onnx")
    assert listed(run_oracle(onnx.load("saved.onnx"), {"x": X})) == EXPECTED
    np.save("x.npy", X)
    invoke(f"run {name} x.npy -o out.npz")
    with np.load("out.npz") as written:
        assert listed(written.values()) == EXPECTED


def test_an_export_has_each_listed_output(tmp_path):
    dunnock.export_c(dunnock.load(tflite_file()), tmp_path, name="m")
    assert "y_2_2" in (tmp_path / "m.h").read_text()


def test_the_front_doors_list_it_twice_too():
    session = onnxruntime.InferenceSession(FILES["m.onnx"])
    assert [end.name for end in session.get_outputs()] == ["y", "y_2", "y"]
    assert listed(session.run(None, {"x": X})) == listed(run_oracle(onnx_file(), {"x": X})) == EXPECTED
    assert listed(onnx_backend.run_model(onnx_file(), [X])) == EXPECTED
    interpreter = Interpreter(model_content=tflite_file())
    interpreter.allocate_tensors()
    interpreter.set_tensor(interpreter.get_input_details()[0]["index"], X)
    interpreter.invoke()
    assert listed(interpreter.get_tensor(end["index"]) for end in interpreter.get_output_details()) == EXPECTED


def test_tflite_tensors_of_one_name_stay_apart_and_take_no_other_s_name(tmp_path):
    first, second, third, y, z = (Tensor([3], name=name) for name in ("a", "a", "a_1", "y", "y"))
    twos, fives = (weight([number] * 3, np.float32, name="w") for number in (2, 5))
    between = [Tensor([3], name="") for _ in range(2)]
    operators = [
        Operator("SUB", [first, second], [between[0]]),
        Operator("MUL", [between[0], twos], [y]),
        Operator("NEG", [third], [between[1]]),
        Operator("MUL", [between[1], fives], [z]),
    ]
    model = dunnock.load(write(Subgraph([first, second, third], operators, [y, z])))
    assert [info.name for info in model.inputs] == ["a", "a_1_1", "a_1"]
    assert sorted(array[0] for array in model.weights.values()) == [2, 5]
    inputs, expected = {"a": 4 * X, "a_1_1": X, "a_1": 2 * X}, listed([6 * X, -10 * X])
    assert listed(model.compile().run(inputs).values()) == expected
    model.save(tmp_path / "saved.onnx")
    assert listed(run_oracle(onnx.load(tmp_path / "saved.onnx"), inputs)) == expected


def test_onnx_branches_whose_weights_have_one_name_keep_both():
    def scaled(source, result, factor):
        arm = f"g () => (float[3] u) <float w = {{{factor}}}> {{ u = Mul ({source}, w) }}"
        return f"{result} = If (c) <then_branch = {arm}, else_branch = g () => (float[3] v) {{ v = Neg ({source}) }}>"

    body = f"{scaled('x', 't', 2.0)} {scaled('t', 'y', 5.0)}"
    model = load(from_text(f"(float[3] x) => (float[3] y) <bool c = {{1}}> {{ {body} }}"))
    assert {name: array.item() for name, array in model.weights.items()} == {"c": True, "w": 2, "w_": 5}
    assert model.compile().run({"x": X})["y"].tolist() == (10 * X).tolist()
