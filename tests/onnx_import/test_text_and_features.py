"""Text and the operators of `ai.onnx.ml`, against ONNX Runtime."""

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

import dunnock
from tests.onnx_import.models import fed, floats, ints, load, one_node, run_oracle

WORDS = np.array([["", "a b", " the  cat "], ["naïve 猫", "a,b,,c", "The"], ["12\n", "٣", "x" * 40]], object)
TEXT = fed("n", 3, dtype="object")


def in_ml(model):
    model.graph.node[0].domain = "ai.onnx.ml"
    model.opset_import.append(helper.make_opsetid("ai.onnx.ml", 5))
    return model


def assert_matches(model, x, backends, **tolerance):
    inputs = {info.name: x for info in model.graph.input}
    outputs = load(model).compile(backends=backends, threads=1).run(inputs)
    for actual, expected in zip(outputs.values(), run_oracle(model, inputs), strict=True):
        if tolerance:
            np.testing.assert_allclose(actual, expected, strict=True, **tolerance)
        else:
            assert (actual.dtype, actual.shape, actual.tolist()) == (expected.dtype, expected.shape, expected.tolist())


TEXT_MODELS = {
    "concatenate texts": one_node("StringConcat", TEXT, np.array(["é", "", "!"], object)),
    "concatenate tensors": one_node("Concat", TEXT, WORDS, axis=0),
    "transpose": one_node("Transpose", TEXT),
    "gather": one_node("Gather", TEXT, ints(2, -3), axis=1),
    "tile": one_node("Tile", TEXT, ints(2, 2)),
    "slice": one_node("Slice", TEXT, ints(-1), ints(-9), ints(1), ints(-2)),
    "scatter": one_node("ScatterND", TEXT, ints(1)[None], WORDS[:1]),
    "equal": one_node("Equal", TEXT, WORDS[1]),
    "where": one_node("Where", np.array([True, False, True]), TEXT, WORDS[1]),
    "split at commas": one_node("StringSplit", TEXT, delimiter=",", outputs=2),
    "split once": one_node("StringSplit", TEXT, delimiter=",", maxsplit=1, outputs=2),
    **{
        f"match {pattern}": one_node("RegexFullMatch", TEXT, pattern=pattern)
        for pattern in (r"\d+$\s*", r"\d", r"[\w ]*", r"(?i)the", r"[[:alpha:],]+", r".*\bve.*", r"\Qa,b\E.*", "x{,40}")
    },
    "labels": in_ml(one_node("LabelEncoder", TEXT, keys_strings=["", "The"], values_int64s=[4, 5], default_int64=9)),
}


@pytest.mark.parametrize("name", TEXT_MODELS)
def test_text(name, backends):
    assert_matches(TEXT_MODELS[name], WORDS, backends)


@pytest.mark.parametrize("members", [r"\s", r"\d", r"\w", "[:space:]", "[:blank:]", "[:cntrl:]"])
def test_a_hyphen_after_a_class_is_itself(members):
    model = one_node("RegexFullMatch", fed("n", dtype="object"), pattern=f"[{members}-é]+")
    assert_matches(model, np.array(["ABC", "123", "- é", "$#", "-", "à"], object), ["reference"])


def test_numbers_are_read_from_text(backends):
    model = one_node("Cast", fed("n", dtype="object"), to=TensorProto.FLOAT)
    assert_matches(model, np.array(["1e-3", "-INF", "+7", "0.1"], object), backends)
    with pytest.raises(dunnock.DunnockError, match="'seven' is not a number"):
        load(model).compile(backends=backends).run({"x0": np.array(["seven"])})


def test_the_cpu_alone_refuses_text():
    with pytest.raises(dunnock.DunnockError, match="cpu"):
        load(TEXT_MODELS["transpose"]).compile(backends=["cpu"])


def forest(**changes):
    """Seven trees of three branches, in which each mode comes at each place."""
    rng, branches = np.random.default_rng(0), np.arange(21)
    is_root, modes = branches % 3 == 0, (branches % 7).astype(np.uint8)
    attributes = {
        "n_targets": 3,
        "tree_roots": branches[is_root].tolist(),
        "nodes_modes": numpy_helper.from_array(modes),
        "nodes_featureids": rng.integers(0, 4, 21).tolist(),
        "nodes_splits": numpy_helper.from_array(rng.integers(0, 3, 21).astype(np.float32)),
        "nodes_missing_value_tracks_true": rng.integers(0, 2, 21).tolist(),
        "membership_values": numpy_helper.from_array(floats(1, np.nan, -1, 2, 3, np.nan, 0, 2, np.nan)),
        "nodes_trueleafs": (~is_root).astype(int).tolist(),
        "nodes_falseleafs": (~is_root).astype(int).tolist(),
        "nodes_truenodeids": np.where(is_root, branches + 1, 2 * branches).tolist(),
        "nodes_falsenodeids": np.where(is_root, branches + 2, 2 * branches + 1).tolist(),
        "leaf_targetids": rng.integers(0, 3, 42).tolist(),
        "leaf_weights": numpy_helper.from_array(rng.standard_normal(42).astype(np.float32)),
    }
    return in_ml(one_node("TreeEnsemble", fed("n", 4), **attributes | changes))


SAMPLES = np.random.default_rng(1).choice(floats(-1, 0, 0.5, 1, 2, 3, np.nan, np.inf), (200, 4))


@pytest.mark.parametrize("aggregate", range(4))
def test_tree_ensembles(aggregate):
    assert_matches(forest(aggregate_function=aggregate), SAMPLES, ["cpu"], rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("transform", [1, 2], ids=["softmax", "logistic"])
def test_tree_scores_are_transformed_as_the_standard_numbers_it(transform):
    """ONNX Runtime has these two the other way round, so it gives only the scores."""
    powers = np.exp(run_oracle(forest(), {"x0": SAMPLES})[0])
    expected = powers / (powers.sum(axis=1, keepdims=True) if transform == 1 else 1 + powers)
    actual = load(forest(post_transform=transform)).compile().run({"x0": SAMPLES})["y0"]
    np.testing.assert_allclose(actual, expected, rtol=1e-5)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"nodes_truenodeids": [0] * 21}, "circle"),
        ({"tree_roots": [21]}, "tree_roots"),
        ({"n_targets": 2}, "leaf_targetids"),
        ({"post_transform": 5}, "post_transform"),
    ],
)
def test_bad_tree_ensembles(changes, cause):
    with pytest.raises(dunnock.DunnockError, match=cause):
        load(forest(**changes))


def test_saved_models_still_open_in_the_oracle(tmp_path):
    for model, x in ((TEXT_MODELS["where"], WORDS), (TEXT_MODELS["labels"], WORDS), (forest(), SAMPLES)):
        load(model).save(tmp_path / "saved.onnx")
        (saved,), (expected,) = (
            run_oracle(each, {model.graph.input[0].name: x}) for each in (onnx.load(tmp_path / "saved.onnx"), model)
        )
        assert saved.ravel().tolist() == pytest.approx(expected.ravel().tolist(), abs=1e-6)
