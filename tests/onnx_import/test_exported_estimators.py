"""Models as scikit-learn, XGBoost and LightGBM export them, against ONNX Runtime."""

from importlib import import_module

import numpy as np
import pytest

from tests.onnx_import.models import load
from tests.onnx_import.test_classical_models import assert_predicts_alike

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]
X = np.random.default_rng(0).normal(size=(240, 5)).astype(np.float32)
SIGNAL = X[:, 0] * X[:, 1] + X[:, 2]
TARGETS = {
    "two": (SIGNAL > 0).astype(np.int64) * 5 + 2,
    "named": np.array(["low", "mid", "high", "top"])[np.digitize(SIGNAL, [-1, 0, 1])],
    "real": SIGNAL,
}
FEW = {"n_estimators": 7}
CLASSIFIERS = [
    ("linear_model.LogisticRegression", {}),
    ("linear_model.RidgeClassifier", {}),
    ("linear_model.SGDClassifier", {"loss": "log_loss"}),
    ("svm.LinearSVC", {}),
    *(("svm.SVC", {"kernel": kernel}) for kernel in ("rbf", "linear", "poly", "sigmoid")),
    ("svm.SVC", {"probability": True}),
    ("tree.DecisionTreeClassifier", {}),
    ("ensemble.RandomForestClassifier", FEW),
    ("ensemble.GradientBoostingClassifier", FEW),
    ("ensemble.AdaBoostClassifier", FEW),
    ("naive_bayes.GaussianNB", {}),
    ("neighbors.KNeighborsClassifier", {}),
    ("neural_network.MLPClassifier", {"max_iter": 20}),
]
OTHERS = [
    ("linear_model.LinearRegression", {}),
    ("svm.SVR", {}),
    ("svm.OneClassSVM", {}),
    ("ensemble.RandomForestRegressor", FEW),
    ("ensemble.GradientBoostingRegressor", FEW),
    ("ensemble.IsolationForest", FEW),
    ("preprocessing.StandardScaler", {}),
    *(("preprocessing.Normalizer", {"norm": norm}) for norm in ("l1", "l2", "max")),
    ("preprocessing.KBinsDiscretizer", {"encode": "onehot-dense"}),
    ("impute.SimpleImputer", {}),
    ("decomposition.PCA", {}),
    ("cluster.KMeans", {}),
]
CASES = [(*each, target) for each in CLASSIFIERS for target in ("two", "named")] + [(*each, "real") for each in OTHERS]


def converted(estimator, sample):
    return pytest.importorskip("skl2onnx").to_onnx(estimator, sample, target_opset={"": 18, "ai.onnx.ml": 3})


@pytest.mark.parametrize(("name", "settings", "target"), CASES, ids=str)
def test_scikit_learn(name, settings, target):
    pytest.importorskip("sklearn")
    home, _, kind = name.partition(".")
    np.random.seed(0)
    estimator = getattr(import_module(f"sklearn.{home}"), kind)(**settings).fit(X[:200], TARGETS[target][:200])
    assert_predicts_alike(converted(estimator, X[:1]), X[200:])


def test_tf_idf():
    pytest.importorskip("sklearn")
    from sklearn.feature_extraction.text import TfidfVectorizer
    from sklearn.naive_bayes import MultinomialNB
    from sklearn.pipeline import make_pipeline

    texts = np.array(["A dunnock sings.", "The board boots", "the wren sings too", "Flash the board!"], object)
    pipeline = make_pipeline(TfidfVectorizer(ngram_range=(1, 2)), MultinomialNB()).fit(texts, [0, 1, 0, 1])
    model = pytest.importorskip("skl2onnx").to_onnx(
        pipeline, texts.astype(str), options={TfidfVectorizer: {"locale": "C"}}
    )
    assert_predicts_alike(model, texts[::-1])


def test_a_pipeline_from_text():
    pytest.importorskip("sklearn")
    from sklearn.linear_model import LogisticRegression
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import OneHotEncoder

    words = np.stack([TARGETS["named"], TARGETS["named"][::-1]], 1).astype(object)
    pipeline = make_pipeline(OneHotEncoder(handle_unknown="ignore"), LogisticRegression()).fit(words, TARGETS["two"])
    model, unseen = converted(pipeline, words[:1].astype(str)), np.array([["low", "new"], ["top", "mid"]], object)
    assert_predicts_alike(model, unseen)
    labels, _ = load(model).compile().run({"X": unseen}).values()
    assert labels.tolist() == pipeline.predict(unseen).tolist()


@pytest.mark.parametrize("classes", [0, 2, 4])
@pytest.mark.parametrize("library", ["xgboost", "lightgbm"])
def test_boosted_trees_with_missing_values(library, classes):
    package, tools = pytest.importorskip(library), pytest.importorskip("onnxmltools")
    x = np.where(np.random.default_rng(1).random(X.shape) < 0.1, np.nan, X).astype(np.float32)
    y = np.digitize(SIGNAL, [0] if classes == 2 else [-1, 0, 1]) if classes else SIGNAL
    kind = ("XGB" if library == "xgboost" else "LGBM") + ("Classifier" if classes else "Regressor")
    estimator = getattr(package, kind)(**FEW, n_jobs=1, verbosity=0).fit(x[:200], y[:200])
    types = [("x", tools.convert.common.data_types.FloatTensorType([None, 5]))]
    model = getattr(tools, f"convert_{library}")(estimator, initial_types=types)
    assert_predicts_alike(model, x[200:])
    first = next(iter(load(model).compile().run({"x": x[200:]}).values()))
    np.testing.assert_allclose(first.ravel(), estimator.predict(x[200:]), atol=1e-5)
