"""A model's own functions, against ONNX Runtime on the same graph written without them."""

import numpy as np
import onnx.parser
import pytest
from onnx import AttributeProto, helper, numpy_helper

import dunnock
from tests.onnx_import.models import from_text, load, run_oracle

INPUTS = {"x": np.array([[-2, -1, 0], [1, 2, 4]], np.float32), "c": np.array(True)}
ENDS = "(float[2, 3] x, bool c) => (y)"
LEAKY = "F <slope: float = 0.5> (a) => (b) { b = LeakyRelu <alpha: float = @slope> (a) }"
BRANCH = "If (c) <then_branch = t () => (float[2, 3] u) {{ {} }}, else_branch = e () => (float[2, 3] v) {{ {} }}>"


def with_functions(body, *functions, opset=18):
    model = from_text(f"{ENDS} {{ {body} }}")
    header = f'<domain: "local", opset_import: ["": {opset}, "local": 1]> '
    model.functions.extend(onnx.parser.parse_function(header + text) for text in functions)
    return model


def assert_means(model, plain):
    (expected,) = run_oracle(from_text(f"{ENDS} {{ {plain} }}"), INPUTS)
    actual = load(model).compile(backends=["reference"]).run(INPUTS)["y"]
    np.testing.assert_array_equal(actual, expected, strict=True)


def leaky(alpha):
    return f"y = LeakyRelu <alpha = {alpha}> (x)"


PASSING_ON = "(a) => (b) { b = local.F <slope: float = @s> (a) }"
CASES = {
    "default": ("y = local.F (x)", [LEAKY], leaky(0.5)),
    "given": ("y = local.F <slope = 0.25> (x)", [LEAKY], leaky(0.25)),
    "given-then-default": ("t = local.F <slope = 0.25> (x) y = local.F (t)", [LEAKY], leaky(0.125)),
    "the-operator's-default": ("y = local.F (x)", [LEAKY.replace(": float = 0.5", "")], "y = LeakyRelu (x)"),
    "nested": ("y = local.G (x)", [LEAKY, "G (a) => (b) { b = local.F (a) }"], leaky(0.5)),
    "outer-default": ("y = local.G (x)", [LEAKY, "G <s: float = 2.0> " + PASSING_ON], leaky(2.0)),
    "passed-on": ("y = local.G <s = 3.0> (x)", [LEAKY, "G <s: float = 2.0> " + PASSING_ON], leaky(3.0)),
    "nothing-passed-on": ("y = local.G (x)", [LEAKY, "G <s> " + PASSING_ON], leaky(0.5)),
    "same-name-outside": (
        "y = local.G <slope = 3.0> (x)",
        [LEAKY, "G <slope> (a) => (b) { b = local.F (a) }"],
        leaky(0.5),
    ),
    "call-in-a-branch": ("y = " + BRANCH.format("u = local.F (x)", "v = Neg (x)"), [LEAKY], leaky(0.5)),
    "branch-in-a-function": (
        "y = local.G (x, c)",
        [
            LEAKY,
            "G <s: float = 2.0> (a, c) => (b) { b = "
            + BRANCH.format("x = LeakyRelu <alpha: float = @s> (a) u = local.F <slope: float = @s> (x)", "v = Neg (a)")
            + " }",
        ],
        leaky(4.0),
    ),
    "input-left-out": (
        "top = Constant <value_float = 1.0> () y = local.F (x, , top)",
        ["F (a, low, high) => (b) { b = Clip (a, low, high) }"],
        "top = Constant <value_float = 1.0> () y = Min (x, top)",
    ),
    "input-given-back": (
        "p, q = local.F (x) y = Sub (p, q)",
        ["F (a) => (a, b) { b = Neg (a) }"],
        "y = Add (x, x)",
    ),
    "result-given-twice": (
        "p, q = local.F (x) y = Mul (p, q)",
        ["F (a) => (b, b) { b = Neg (a) }"],
        "y = Mul (x, x)",
    ),
    "names-that-clash": (
        "t__1 = Neg (x) t = local.F (x) y = Add (t, t__1)",
        ["F (a) => (x) { t = Abs (a) x = Add (t, a) }"],
        "y = Abs (x)",
    ),
}


@pytest.mark.parametrize(("body", "functions", "plain"), CASES.values(), ids=list(CASES))
def test_a_call_means_its_body(body, functions, plain):
    assert_means(with_functions(body, *functions), plain)


def test_overloads_have_their_own_defaults():
    model = with_functions("t = local.F (x) y = local.F (t)", LEAKY, LEAKY.replace("0.5", "0.25"))
    model.functions[1].overload = model.graph.node[1].overload = "steeper"
    assert_means(model, leaky(0.125))


SPARSE = helper.make_sparse_tensor(
    numpy_helper.from_array(np.float32([7])), numpy_helper.from_array(np.int64([1])), [3]
)


@pytest.mark.parametrize(
    ("name", "value", "expected"),
    [
        ("value_int", 3, 3),
        ("value_ints", [3, 4], [3, 4]),
        ("value_float", 0.5, 0.5),
        ("value_floats", [0.5, 2.0], [0.5, 2]),
        ("value_string", "wren", "wren"),
        ("value_strings", ["wren", "tit"], ["wren", "tit"]),
        ("value", numpy_helper.from_array(np.float32([[1, 2]])), [[1, 2]]),
        ("sparse_value", SPARSE, [0, 7, 0]),
    ],
)
def test_a_default_may_have_any_type(name, value, expected):
    model = with_functions("y = local.F ()", "F () => (b) { b = Constant () }")
    default = helper.make_attribute("setting", value)
    model.functions[0].attribute_proto.append(default)
    model.functions[0].node[0].attribute.add(name=name, type=default.type, ref_attr_name="setting")
    assert load(model).compile(backends=["reference"]).run(INPUTS)["y"].tolist() == expected


def branching_on_an_attribute(default):
    function = "G (x, c) => (b) { b = " + BRANCH.format("u = Abs (x)", "v = Abs (x)") + " }"
    model = with_functions("n = Neg (x) y = local.G (n, c)", LEAKY, function)
    branch = model.functions[1].node[0].attribute[0]
    branch.CopyFrom(AttributeProto(name=branch.name, type=AttributeProto.GRAPH, ref_attr_name="arm"))
    graph = onnx.parser.parse_graph(f"arm () => (float[2, 3] u) {{ u = {default} }}")
    model.functions[1].attribute_proto.append(helper.make_attribute("arm", graph))
    return model


def test_a_graph_reads_the_names_of_the_place_where_it_is_written():
    model = branching_on_an_attribute("local.F (x)")
    assert_means(model, "n = Neg (x) y = LeakyRelu <alpha = 0.5> (n)")
    model.graph.node[1].attribute.extend(model.functions[1].attribute_proto)
    assert_means(model, leaky(0.5))


def test_a_default_graph_that_calls_its_own_function_is_refused():
    with pytest.raises(dunnock.DunnockError, match="nested deeper"):
        load(branching_on_an_attribute("local.G (x, c)"))


def test_a_function_of_another_opset_opens_where_its_operators_are_the_same():
    assert_means(with_functions("y = local.F (x)", LEAKY, opset=16), leaky(0.5))
    assert_means(with_functions("y = local.F (x)", LEAKY, opset=13), leaky(0.5))
    with pytest.raises(dunnock.DunnockError, match="as in opset 11, which the model's 18 reads otherwise"):
        load(with_functions("y = local.F (x)", "F (a) => (b) { b = Softmax (a) }", opset=11))


def test_a_reference_outside_any_function_is_refused():
    with pytest.raises(dunnock.DunnockError, match="refers to 'slope', but it is in no function"):
        load(with_functions("y = LeakyRelu <alpha: float = @slope> (x)"))


def test_a_saved_model_keeps_the_default(tmp_path):
    load(with_functions("y = local.F (x)", LEAKY)).save(tmp_path / "saved.onnx")
    (actual,) = run_oracle(onnx.load(tmp_path / "saved.onnx"), INPUTS)
    np.testing.assert_array_equal(actual, np.maximum(INPUTS["x"], INPUTS["x"] / 2))
