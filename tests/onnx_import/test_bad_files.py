"""Each fault of a file is a `DunnockError` that names its node, its cause and a remedy."""

import random

import numpy as np
import pytest

import dunnock
from dunnock.formats.onnx import read
from dunnock.formats.onnx.converters import CONVERTERS
from tests.onnx_import.models import fed, floats, from_text, ints, load, one_node, weights
from tests.onnx_import.test_operators import CASES, IMAGE


def problems_of(model):
    with pytest.raises(dunnock.DunnockError) as raised:
        load(model)
    assert all(problem.remedy for problem in raised.value.problems)
    return raised.value.problems


@pytest.mark.parametrize(
    ("contents", "cause"),
    [
        (b"", "is empty"),
        (b"just some words", "is not an ONNX model"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n", "Git LFS pointer"),
        (b"\x1c\0\0\0TFL3" + bytes(20), "TFLite"),
        (b"PK\x03\x04" + bytes(20), "zip archive"),
        (b"<!DOCTYPE html>", "web page"),
    ],
)
def test_a_file_that_is_no_model(contents, cause, tmp_path):
    (path := tmp_path / "model.onnx").write_bytes(contents)
    with pytest.raises(dunnock.DunnockError, match=rf"model\.onnx.*{cause}"):
        read(path)


def test_a_path_that_is_no_file(tmp_path):
    with pytest.raises(dunnock.DunnockError, match="does not exist"):
        read(tmp_path / "absent.onnx")
    with pytest.raises(dunnock.DunnockError, match="is a directory"):
        read(tmp_path)


def test_every_truncation_is_noticed():
    whole = one_node("Add", fed(2), weights(2)).SerializeToString()
    for length in range(1, len(whole)):
        with pytest.raises(dunnock.DunnockError, match="truncated"):
            read(whole[:length])


BAD_NODES = {
    "this operator is not supported": one_node("Mystery", fed(2)),
    "attribute 'slope' is unknown": one_node("Relu", fed(2), slope=0.5),
    "attribute 'axes' is unknown in opset 18": one_node("ReduceMean", fed(2), axes=[0], opset=18),
    "'alpha' must be of type float": one_node("LeakyRelu", fed(2), alpha=1),
    "'axis' is required": one_node("Concat", fed(2), fed(2)),
    "mode='area' is not supported": one_node("Resize", fed(2), None, floats(2), mode="area"),
    "input 1 is required": one_node("MatMul", fed(2, 2)),
    "has 2 inputs, more than it takes": one_node("Relu", fed(2), fed(2)),
    "must have one type": one_node("Add", fed(2), ints(1)),
    "2 and 3 differ": one_node("Add", fed(2), fed(3)),
    "axis 2 does not exist": one_node("Softmax", fed(2, 2), axis=2),
    "expect 3 channels, but its input has 4": one_node("Conv", IMAGE, weights(2, 3, 1, 1)),
    "strides must be 2 numbers of at least 1": one_node("Conv", IMAGE, weights(2, 4, 1, 1), strides=[0, 1]),
    "bias is float32[1]": one_node("Conv", IMAGE, weights(2, 4, 1, 1), weights(1)),
    "element type": one_node("Cast", fed(2), to=99),
    "extra output 'y1'": one_node("Relu", IMAGE, outputs=2),
}


@pytest.mark.parametrize("cause", BAD_NODES)
def test_a_bad_node(cause):
    (problem,) = problems_of(BAD_NODES[cause])
    assert problem.node == "tested"
    assert cause in problem.cause


BAD_GRAPHS = {
    "reads 'ghost'": ("y", "(float[2] x) => (float[2] y) { y = Add(x, ghost) }"),
    "part of a cycle": ("y", "(float[2] x) => (float[2] y) { y = Add(x, t) t = Neg(y) }"),
    "'y', already belongs": ("again", "(float[2] x) => (float[2] y) { y = Abs(x) [again] y = Neg(x) }"),
    "2 inputs have the name 'x'": (None, "(float[2] x, float[2] x) => (float[2] y) { y = Abs(x) }"),
    "nothing produces the output 'z'": (None, "(float[2] x) => (float[2] z) { y = Abs(x) }"),
    "has no outputs": (None, "(float[2] x) => () { y = Abs(x) }"),
    "domain 'local'": ("y", "(float[2] x) => (float[2] y) { y = local.Abs(x) }"),
    "input 'x' is not a dense tensor": (None, "(map(int64, float[2]) x, float[2] z) => (float[2] y) { y = Abs(z) }"),
    "declared as int64, but is computed as float32": ("y", "(float[2] x) => (int64[2] y) { y = Abs(x) }"),
    "takes 12 bytes, but holds 8": ("y", "() => (float[3] y) <float[3] w = {1, 2}> { y = Abs(w) }"),
}


@pytest.mark.parametrize("cause", BAD_GRAPHS)
def test_a_bad_graph(cause):
    node, text = BAD_GRAPHS[cause]
    (problem,) = problems_of(from_text(text))
    assert problem.node == node
    assert cause in problem.cause


def test_an_old_opset_is_refused_only_where_the_operator_has_since_changed():
    (problem,) = problems_of(one_node("Add", fed(2), fed(2), opset=6))
    assert "as it is in opset 6 is not supported" in problem.cause
    assert load(one_node("Relu", fed(2), opset=6)).outputs[0].shape == (2,)


def test_an_opset_that_onnx_does_not_know_is_refused():
    (problem,) = problems_of(one_node("Relu", fed(2), opset=1000))
    assert "opset 1000" in problem.cause
    assert "upgrade onnx" in problem.remedy


def test_an_unknown_opset_of_the_ml_domain_is_refused():
    model = one_node("Binarizer", fed(2), domain="ai.onnx.ml")
    model.opset_import.add(domain="ai.onnx.ml", version=1000)
    (problem,) = problems_of(model)
    assert "opset 1000 of 'ai.onnx.ml'" in problem.cause


def test_a_newer_opset_is_refused_only_where_onnx_says_that_the_operator_has_changed(monkeypatch):
    monkeypatch.setattr("dunnock.formats.onnx.opsets.OPSETS", range(7, 13))
    (problem,) = problems_of(one_node("Softmax", fed(2, 3, 4), opset=13))
    assert "as it is in opset 13 is not supported" in problem.cause
    assert load(one_node("Sin", fed(2), opset=13)).outputs[0].shape == (2,)


def test_all_problems_come_at_once_and_consequences_stay_out():
    model = from_text("""(float[2] x, float[3] z) => (float[2] y) {
        first = Mystery(x)
        innocent = Relu(first)
        second = Enigma(innocent)
        third = Add(x, z)
        y = Mul(second, third)
    }""")
    found = [(problem.node, problem.operator) for problem in problems_of(model)]
    assert found == [("first", "Mystery"), ("second", "Enigma"), ("third", "Add")]


def outcome_of_reading(data):
    try:
        read(data)
    except dunnock.DunnockError:
        return "refused"
    return "opened"


def test_damaged_bytes_raise_nothing_else():
    rng, outcomes = random.Random(0), set()
    for model in CASES.values():
        for _ in range(40):
            data = bytearray(model.SerializeToString())
            data[rng.randrange(len(data))] = rng.choice([0, 1, 2, 7, 127, 255, rng.randrange(256)])
            outcomes.add(outcome_of_reading(bytes(data)))
    assert outcomes == {"opened", "refused"}


@pytest.mark.slow
def test_wrong_operands_raise_nothing_else():
    operands = [None, fed(), fed("n"), fed(2, 0), IMAGE, fed(2, dtype="int64"), fed(2, dtype="bool"), weights(4)]
    operands += [weights(4, 4, 1, 1), np.float32("nan"), np.int64(0), ints(), ints(-1), ints(0, 5), ints([1])]
    rng, outcomes = random.Random(0), set()
    for operator in CONVERTERS:
        for _ in range(40):
            chosen = rng.choices(operands, k=rng.choice([0, 1, 1, 2, 2, 3, 3, 4, 5]))
            model = one_node(operator, *chosen, opset=rng.choice([9, 12, 29]))
            outcomes.add(outcome_of_reading(model.SerializeToString()))
    assert outcomes == {"opened", "refused"}
