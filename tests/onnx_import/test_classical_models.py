"""The classifiers, regressors and preprocessors of `ai.onnx.ml`, and other rare operators, against ONNX Runtime."""

import json

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper
from typer.testing import CliRunner

import dunnock
from dunnock.cli.app import app
from dunnock.compat import onnxruntime as compatible
from tests.onnx_import.models import fed, load, one_node, run_oracle, weights
from tests.onnx_import.test_quantized import microsoft

RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=(9, 3)).astype(np.float32)
ROWS, NAMES = fed("n", 3), ["ant", "bee", "cat"]


def numbers(count, low=-1.0):
    return RANDOM.uniform(low, 1, count).tolist()


def ml(operator, *operands, version=1, **attributes):
    model = one_node(operator, *operands, outputs=2 if "Classifier" in operator else 1, **attributes)
    model.graph.node[0].domain = "ai.onnx.ml"
    model.opset_import.append(helper.make_opsetid("ai.onnx.ml", version))
    return model


def trees(role, ids, low=-1.0):
    """A tree of two branches, a stump, and a lone leaf. Each leaf votes for `ids`."""
    tree_ids, node_ids = [0, 0, 0, 0, 0, 4, 4, 4, 7], [0, 1, 2, 3, 4, 0, 1, 2, 0]
    leaves = [at for at in (2, 3, 4, 6, 7, 8) for _ in ids]
    return {
        "nodes_treeids": tree_ids,
        "nodes_nodeids": node_ids,
        "nodes_modes": ["BRANCH_LEQ", "BRANCH_GT", *["LEAF"] * 3, "BRANCH_LT", *["LEAF"] * 3],
        "nodes_featureids": [0, 2, 0, 0, 0, 1, 0, 0, 0],
        "nodes_values": [float(X[0, 0]), 0.1, 0.0, 0.0, 0.0, -0.2, 0.0, 0.0, 0.0],
        "nodes_truenodeids": [1, 3, 0, 0, 0, 2, 0, 0, 0],
        "nodes_falsenodeids": [2, 4, 0, 0, 0, 1, 0, 0, 0],
        f"{role}_treeids": [tree_ids[at] for at in leaves],
        f"{role}_nodeids": [node_ids[at] for at in leaves],
        f"{role}_ids": ids * 6,
        f"{role}_weights": [weight / 3 for weight in numbers(len(leaves), low)],
    }


def svm(classes, **others):
    pairs = classes * (classes - 1) // 2
    return ml(
        "SVMClassifier",
        ROWS,
        classlabels_strings=NAMES[:classes],
        vectors_per_class=[2] * classes,
        support_vectors=numbers(6 * classes),
        coefficients=numbers(2 * classes * (classes - 1)),
        rho=[offset / 5 for offset in numbers(pairs)],
        kernel_params=[0.5, 0.25, 3.0],
        **others,
    )


def bnb4(kind):
    packed = RANDOM.integers(0, 256, 23, np.uint8)
    return microsoft("MatMulBnb4", ROWS, packed, np.float32(numbers(3, 0.5)), K=3, N=15, block_size=16, quant_type=kind)


TRANSFORMS = ("NONE", "SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO")
TWO = {"classlabels_int64s": [3, 8]}
CASES = {
    **{
        f"{count} linear scores, {transform}": ml(
            "LinearClassifier",
            ROWS,
            classlabels_strings=NAMES[: max(count, 2)],
            coefficients=numbers(3 * count),
            intercepts=numbers(count),
            post_transform=transform,
        )
        for count in (1, 3)
        for transform in TRANSFORMS
    },
    **{
        f"{count} linear targets, {transform}": ml(
            "LinearRegressor", ROWS, targets=count, coefficients=numbers(3 * count), post_transform=transform
        )
        for count in (1, 2)
        for transform in TRANSFORMS
    },
    **{
        f"trees' {count} targets, {way}, {transform}": ml(
            "TreeEnsembleRegressor",
            ROWS,
            n_targets=count,
            aggregate_function=way,
            post_transform=transform,
            **trees("target", [0, 2][:count], 0),
        )
        for count in (1, 3)
        for way, transform in (("SUM", "LOGISTIC"), ("AVERAGE", "PROBIT"), ("MIN", "SOFTMAX_ZERO"), ("MAX", "NONE"))
        if (count, transform) != (3, "PROBIT")
    },
    **{
        f"trees' one score from {low}, {transform}": ml(
            "TreeEnsembleClassifier",
            ROWS,
            **TWO,
            post_transform=transform,
            base_values=[-0.1],
            **trees("class", [0], low),
        )
        for low, transform in ((-1, "NONE"), (-1, "LOGISTIC"), (0, "NONE"))
    },
    "trees that skip a class": ml("TreeEnsembleClassifier", ROWS, classlabels_strings=NAMES, **trees("class", [0, 2])),
    **{f"SVM, {kind}": svm(3, kernel_type=kind) for kind in ("LINEAR", "POLY", "RBF", "SIGMOID")},
    "SVM of two classes": svm(2, kernel_type="RBF"),
    "SVM with probabilities": svm(3, kernel_type="RBF", prob_a=numbers(3), prob_b=numbers(3)),
    "SVM regressor": ml(
        "SVMRegressor",
        ROWS,
        n_supports=2,
        support_vectors=numbers(6),
        coefficients=numbers(2),
        rho=[0.1],
        kernel_type="RBF",
        kernel_params=[0.5, 0.0, 0.0],
    ),
    "scaler": ml("Scaler", ROWS, offset=numbers(3), scale=numbers(3)),
    "imputer": ml("Imputer", ROWS, imputed_value_floats=numbers(3), replaced_value_float=float(X[1, 1])),
    **{f"{norm} norm": ml("Normalizer", ROWS, norm=norm) for norm in ("MAX", "L1", "L2")},
    "one-hot": ml("OneHotEncoder", ROWS, cats_int64s=[0, -1, 5]),
    "vectorizer": ml("FeatureVectorizer", ROWS, ROWS, inputdimensions=[2, 5]),
    "categories": ml("CategoryMapper", fed("n", 3, dtype="int64"), cats_int64s=[1, 0], cats_strings=NAMES[:2]),
    "first label encoder": ml("LabelEncoder", fed("n", 3, dtype="int64"), classes_strings=NAMES),
    "zip map": ml("ZipMap", ROWS, classlabels_strings=NAMES),
    "FP4": bnb4(0),
    "NF4": bnb4(1),
    "integer shrink": one_node("Shrink", fed("n", 3, dtype="int32"), lambd=0.5, bias=-1.5),
    "keepdims of 2": one_node("ReduceSum", ROWS, keepdims=2),
    "dynamic slice": one_node("DynamicSlice", ROWS, np.int64([1]), np.int64([-1]), np.int64([1]), opset=9),
    "expand dims": microsoft("ExpandDims", ROWS, np.int32(-1)),
    "gather": microsoft("GatherND", ROWS, np.int64([[0, 2]])),
    "triangle": microsoft("Trilu", ROWS, upper=0),
    "grid sample": microsoft("GridSample", fed(1, 1, 9, 3), weights(1, 2, 2, 2), mode="bilinear"),
    "transposed product": microsoft("TransposeMatMul", ROWS, weights(2, 3), transB=1),
    "affine": one_node("Affine", ROWS, alpha=2.0, beta=0.5, opset=7),
    "scaled tanh": one_node("ScaledTanh", ROWS, alpha=2.0, beta=0.5, opset=7),
    "softplus": one_node("ParametricSoftplus", ROWS, alpha=2.0, beta=0.5, opset=7),
    "scale": one_node("Scale", ROWS, scale=2.0, opset=7),
    "image scaler": one_node("ImageScaler", fed(1, 3, 3, 3), scale=2.0, bias=numbers(3), opset=7),
    "crop": one_node("Crop", fed(1, 1, 9, 3), border=[1, 2, 0, 3], opset=7),
    "crop to a size": one_node("Crop", fed(1, 1, 9, 3), border=[1, 2, 0, 0], scale=[4, 1], opset=7),
}


def assert_same(actual, expected):
    if isinstance(expected, list):
        assert [list(row) for row in map(sorted, actual)] == [sorted(row) for row in expected]
        actual, expected = (
            np.array([[row[key] for key in sorted(row)] for row in rows]) for rows in (actual, expected)
        )
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    if expected.dtype.kind == "f":
        np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-5)
    else:
        assert actual.tolist() == expected.tolist()


def assert_predicts_alike(model, x):
    loaded = load(model)
    inputs = {
        info.name: x.astype(info.dtype).reshape([n if isinstance(n, int) else -1 for n in info.shape])
        for info in loaded.inputs
    }
    for pair in zip(loaded.compile(threads=1).run(inputs).values(), run_oracle(model, inputs), strict=True):
        assert_same(*pair)


@pytest.mark.parametrize("name", CASES)
@pytest.mark.sampled(3)
def test_operator(name):
    assert_predicts_alike(CASES[name], X)


@pytest.mark.parametrize("scales", [(2,), (2, 8)], ids=["for each direction", "for each column"])
def test_an_lstm_with_quantised_weights(scales):
    w, r = (RANDOM.integers(-60, 60, (2, depth, 8), np.int8) for depth in (3, 2))
    scale, zero = RANDOM.uniform(0.005, 0.01, scales).astype(np.float32), np.zeros(scales, np.int8)
    operands = fed(9, 1, 3), w, r, weights(2, 16), None, None, None, None, scale, zero, scale, zero
    model = microsoft("DynamicQuantizeLSTM", *operands, hidden_size=2, direction="bidirectional")
    inputs = {"x0": X[:, None]}
    ours = load(model).compile().run(inputs)["y0"]
    np.testing.assert_allclose(ours, run_oracle(model, inputs)[0], atol=1e-2)  # It rounds the activations to bytes.


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"nodes_truenodeids": [9] * 9}, "a node that its tree does not have"),
        ({"nodes_truenodeids": [1, 0, 0, 0, 0, 2, 0, 0, 0]}, "circle"),
        ({"target_ids": [1] * 6}, "target_ids must be from 0 to 0"),
        ({"nodes_values": [0.0]}, "1 nodes_values for 9 nodes"),
    ],
)
def test_a_damaged_forest_is_refused(changes, cause):
    with pytest.raises(dunnock.DunnockError, match=cause):
        load(ml("TreeEnsembleRegressor", ROWS, n_targets=1, **trees("target", [0]) | changes))


def test_a_zip_map_is_saved_described_and_run_from_the_command_line(tmp_path):
    model = ml("LinearRegressor", ROWS, targets=3, coefficients=numbers(9))
    model.graph.node.append(
        helper.make_node("ZipMap", ["y0"], ["by"], domain="ai.onnx.ml", classlabels_int64s=[4, 2, 9])
    )
    row = helper.make_map_type_proto(TensorProto.INT64, helper.make_tensor_type_proto(TensorProto.FLOAT, []))
    model.graph.output[0].CopyFrom(helper.make_value_info("by", helper.make_sequence_type_proto(row)))
    load(model).specialize(shapes={"x0": X.shape}).save(path := tmp_path / "saved.onnx")
    session = compatible.InferenceSession(path)
    assert session.get_outputs()[0].type == "seq(map(int64,tensor(float)))"
    assert_same(session.run(None, {"x0": X})[0], run_oracle(model, {"x0": X})[0])
    np.save(tmp_path / "x.npy", X)
    ran = CliRunner().invoke(app, ["run", str(path), str(tmp_path / "x.npy"), "--json"])
    assert json.loads(ran.stdout)["outputs"][0]["shape"] == [9, 3]
    assert dunnock.verify(dunnock.load(path), {"x0": X}).ok


@pytest.mark.parametrize(("ids", "low", "transform"), [([0, 1], -1, "NONE"), ([0, 1], 0, "NONE"), ([0], 0, "LOGISTIC")])
def test_of_two_classes_the_likelier_wins(ids, low, transform):
    """Here ONNX Runtime's label need not be one of the classes, nor agree with its scores."""
    model = ml("TreeEnsembleClassifier", ROWS, **TWO, post_transform=transform, **trees("class", ids, low))
    labels, scores = load(model).compile().run({"x0": X}).values()
    assert labels.tolist() == np.array([3, 8])[scores.argmax(1)].tolist()
    assert_same(scores, run_oracle(model, {"x0": X})[1])


def test_a_quantised_model_keeps_its_zip_map(tmp_path):
    model = one_node("MatMul", ROWS, weights(3, 3))
    model.graph.node.append(helper.make_node("ZipMap", ["y0"], ["by"], domain="ai.onnx.ml", classlabels_strings=NAMES))
    model.graph.output[0].name = "by"
    model.opset_import.append(helper.make_opsetid("ai.onnx.ml", 1))
    quantized = dunnock.quantize(load(model), [{"x0": X}], measure_speed=False)
    quantized.save(path := tmp_path / "saved.onnx")
    for rows in (quantized.compile().run({"x0": X})["by"], run_oracle(onnx.load(path), {"x0": X})[0]):
        np.testing.assert_allclose([[row[name] for name in NAMES] for row in rows], X @ weights(3, 3), atol=0.1)


@pytest.mark.parametrize(
    "settings",
    [
        {"tokenexp": r"\w|\w+", "mincharnum": 2, "mark": 0},
        {"separators": [" ", "[,.]+"], "mincharnum": 1, "mark": 1},
        {"separators": [""], "mincharnum": 1, "mark": 0},
    ],
    ids=str,
)
def test_tokenizer(settings):
    model = microsoft("Tokenizer", fed("n", dtype="object"), pad_value="#", **settings)
    assert_predicts_alike(model, np.array(["A small, brown bird..", "", "été x"], object))
