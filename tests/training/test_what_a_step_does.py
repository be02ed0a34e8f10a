"""Narrow floats, outputs that are probabilities, single values and random operators, against plain formulas."""

import ml_dtypes
import numpy as np
import onnx
import pytest

import dunnock
from dunnock import DunnockError, train
from dunnock.ir.graph import Graph
from dunnock.ir.types import FLOAT16, TensorType
from dunnock.ops.primitives.sources import Input
from dunnock.passes.float16_promotion import promote_float16
from dunnock.passes.ordering import with_updates
from tests.onnx_import.models import from_text, load
from tests.quantizer.models import normal

X, W = normal(0, 16, 4) * 2, normal(1, 4, 3)
LABELS = np.arange(16) % 3
TARGETS = np.eye(3, dtype=np.float32)[LABELS]
HALVES = {"float16": np.float16, "bfloat16": ml_dtypes.bfloat16}


def model_of(text, **weights):
    made = from_text(text, opset=22)
    made.graph.initializer.extend(onnx.numpy_helper.from_array(np.asarray(a), name) for name, a in weights.items())
    return load(made)


def softmax(logits):
    powers = np.exp(logits - logits.max(-1, keepdims=True))
    return powers / powers.sum(-1, keepdims=True)


def test_no_pass_can_drop_an_update():
    x = Input("x", TensorType(FLOAT16, (2,)))()
    graph = with_updates(Graph({"x": x}, {"next": x + 1}), {"next": "x"})
    assert Graph(graph.inputs, graph.outputs).updates == promote_float16(graph).updates == {"next": "x"}
    with pytest.raises(AssertionError, match="update was dropped"):
        Graph(graph.inputs, {"other": graph.outputs["next"]})


@pytest.mark.parametrize("backend", ["cpu", "reference"])
@pytest.mark.parametrize("name", HALVES)
def test_a_16_bit_model_takes_steps_that_are_smaller_than_its_last_digit(name, backend):
    dtype = HALVES[name]
    x, w = X.astype(dtype), W.astype(dtype)
    model = model_of(f"({name}[n,4] x) => ({name}[n,3] y) {{ y = MatMul(x, w) }}", w=w)
    trainer = train.Trainer(model, optimizer=train.SGD(learning_rate=1e-4), backends=[backend])
    right = w.astype(float)
    for _ in range(300):
        trainer.step({"x": x}, LABELS)
        right -= 1e-4 * x.astype(float).T @ (softmax(x.astype(float) @ right) - TARGETS) / len(x)
    assert not np.array_equal(right.astype(dtype), w)
    np.testing.assert_array_equal(trainer.model.weights["w"], right.astype(dtype))


@pytest.mark.parametrize("adapters", [None, train.LowRank(rank=2)], ids=["whole", "adapters"])
@pytest.mark.parametrize("name", HALVES)
def test_a_16_bit_model_with_batch_norm_learns_as_its_float32_twin(name, adapters):
    def losses(kind, dtype):
        weights = {"w": W, "g": np.ones(3), "b": np.zeros(3), "m": np.zeros(3), "v": np.ones(3)}
        text = f"({kind}[n,4] x) => ({kind}[n,3] y) {{ p = MatMul(x, w) y = BatchNormalization(p, g, b, m, v) }}"
        model = model_of(text, **{n: a.astype(HALVES[name]).astype(dtype) for n, a in weights.items()})
        trainer = train.Trainer(model, optimizer=train.Adam(learning_rate=0.05), adapters=adapters)
        return [trainer.step({"x": X.astype(HALVES[name]).astype(dtype)}, LABELS) for _ in range(5)]

    twin = losses("float", np.float32)
    assert twin[-1] < twin[0] * 0.95
    assert losses(name, HALVES[name]) == pytest.approx(twin, rel=1e-4)


ENDINGS = {
    "nothing": "y = Identity(p)",
    "casts": "h = Cast<to=10>(p) y = Cast<to=1>(h)",
    "clip": "y = Clip(p, zero, one)",
    "clip by an epsilon": "y = Clip(p, tiny, nearly)",
    "relu": "y = Relu(p)",
    "an epsilon added": "y = Add(p, tiny)",
    "an ensemble": "s = Add(p, p) y = Div(s, two)",
    "a mean": "u = Unsqueeze(p, first) c = Concat<axis=1>(u, u) y = ReduceMean<keepdims=0>(c, first)",
    "a scaled sum": "u = Unsqueeze(p, first) c = Concat<axis=1>(u, u) s = ReduceSum<keepdims=0>(c, first) "
    "y = Mul(s, half)",
    "a geometric mean": "s = Mul(p, p) y = Sqrt(s)",
    "a gather": "y = Gather<axis=1>(p, order)",
    "a blur": "last = Constant<value_ints=[2]>() u = Unsqueeze(p, last) c = Concat<axis=2>(u, u) "
    "k = Constant<value=float[3,1,2]{0.25, 0.75, 0.25, 0.75, 0.25, 0.75}>() s = Conv<group=3>(c, k) "
    "y = Squeeze(s, last)",
}
ACTIVATIONS = {
    "softmax": "p = Softmax(l)",
    "softmax spelt out": "e = Exp(l) t = ReduceSum(e, first) p = Div(e, t)",
    "exp of log-softmax": "g = LogSoftmax(l) p = Exp(g)",
    "sigmoid": "p = Sigmoid(l)",
    "sigmoid spelt out": "m = Neg(l) e = Exp(m) t = Add(e, one) p = Reciprocal(t)",
    "sigmoid by tanh": "m = Mul(l, half) t = Tanh(m) a = Add(t, one) p = Div(a, two)",
    "sigmoid by tanh, halved first": "m = Mul(l, half) t = Tanh(m) a = Mul(half, t) p = Add(a, half)",
}


def ending_in(activation, ending):
    numbers = {"zero": 0, "one": 1, "two": 2, "half": 0.5, "tiny": 1e-9, "nearly": 1 - 1e-7, "hundred": 100}
    weights = {name: np.float32(number) for name, number in numbers.items()} | {"first": [1], "order": [0, 1, 2]}
    return model_of(
        f"(float[n,4] x) => (float[n,3] y) {{ l = MatMul(x, w) {activation} {ending} }}", w=W / 3, **weights
    )


@pytest.mark.parametrize("ending", ENDINGS)
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_the_loss_applies_no_second_softmax_or_sigmoid(activation, ending):
    logits = X.astype(float) @ (W / 3)
    if "sigmoid" in activation:
        loss, p = "binary_cross_entropy", 1 / (1 + np.exp(-logits))
        right, gradient = -np.log(np.where(TARGETS, p, 1 - p)).mean(), X.T @ (p - TARGETS) / p.size
    else:
        loss, p = "cross_entropy", softmax(logits)
        right, gradient = -np.log(p[np.arange(16), LABELS]).mean(), X.T @ (p - TARGETS) / len(p)
    model = ending_in(ACTIVATIONS[activation], ENDINGS[ending])
    trainer = train.Trainer(model, loss=loss, optimizer=train.SGD(learning_rate=1), backends=["reference"])
    assert trainer.step({"x": X}, TARGETS) == pytest.approx(right, rel=1e-4)
    np.testing.assert_allclose(W / 3 - trainer.model.weights["w"], gradient, atol=1e-4)


def test_each_loss_reads_the_other_activations_probabilities_as_they_are():
    data, logits = list(zip(X, TARGETS)), X @ (W / 3)
    p = softmax(logits)
    binary = train.Trainer(ending_in("p = Softmax(l)", "y = Identity(p)"), loss="binary_cross_entropy")
    assert binary.evaluate(data).loss == pytest.approx(-np.log(np.where(TARGETS, p, 1 - p)).mean(), rel=1e-4)
    p = 1 / (1 + np.exp(-logits))
    shares = (p * TARGETS).sum(1) / p.sum(1)
    categorical = train.Trainer(ending_in("p = Sigmoid(l)", "y = Identity(p)"))
    assert categorical.evaluate(data).loss == pytest.approx(-np.log(shares).mean(), rel=1e-4)


@pytest.mark.parametrize("activation", ["s = Sigmoid(l) p = Mul(l, s)", "p = Tanh(l)", "p = LogSoftmax(l)"])
def test_other_endings_are_logits(activation):
    model = ending_in(activation, "y = Identity(p)")
    right = -np.log(softmax(model.compile().run({"x": X})["y"])[np.arange(16), LABELS]).mean()
    assert train.Trainer(model).evaluate(list(zip(X, LABELS))).loss == pytest.approx(right, rel=1e-4)


def test_percentages_are_refused():
    with pytest.raises(DunnockError, match="probability that was scaled"):
        train.Trainer(ending_in("p = Softmax(l)", "y = Mul(p, hundred)"))


@pytest.mark.parametrize("batch_size", [1, 8], ids=["every batch", "a last short batch"])
def test_batch_norm_of_one_value_uses_and_keeps_its_stored_statistics(batch_size):
    stored = {"g": normal(2, 3), "b": normal(3, 3), "m": normal(4, 3), "v": np.float32([0.5, 1, 2])}
    text = "(float[n,4] x) => (float[n,3] y) { p = MatMul(x, w) y = BatchNormalization(p, g, b, m, v) }"
    trainer = train.Trainer(model_of(text, w=W, **stored), optimizer=train.SGD(learning_rate=1), batch_size=batch_size)
    scale = 1 / np.sqrt(stored["v"] + 1e-5)
    normalised = (X[:1] @ W - stored["m"]) * scale
    p = softmax(normalised * stored["g"] + stored["b"])
    assert trainer.step({"x": X[:1]}, [0]) == pytest.approx(-np.log(p[0, 0]), rel=1e-4)
    slope = p - TARGETS[:1]
    right = stored | {"g": stored["g"] - (slope * normalised)[0], "b": stored["b"] - slope[0]}
    for name, array in (right | {"w": W - X[:1].T @ (slope * scale * stored["g"])}).items():
        np.testing.assert_allclose(trainer.model.weights[name], array, atol=1e-4, err_msg=name)


@pytest.mark.parametrize("batch", ["n", "1"])
def test_a_random_operator_draws_afresh_at_every_step(batch):
    text = f"(float[{batch},4] x) => (float[{batch},3] y) {{ l = MatMul(x, w) r = RandomNormalLike(l) y = Add(l, r) }}"
    trainer = train.Trainer(model_of(text, w=W), loss="mse", optimizer=train.SGD(learning_rate=0))
    losses = [trainer.step({"x": X}, X @ W) for _ in range(400)]
    assert len(set(losses)) > 390
    assert np.mean(losses) == pytest.approx(1, abs=0.25)  # The variance of the noise, within six standard errors.
    assert dunnock.check(trainer.model, training=True).ok


@pytest.mark.parametrize("name", HALVES)
def test_dropout_acts_in_a_16_bit_model_whose_labels_are_of_its_type(name):
    dtype = HALVES[name]
    text = f"({name}[n,4] x) => ({name}[n,4] y) {{ d = Dropout(x) y = MatMul(d, w) }}"
    trainer = train.Trainer(model_of(text, w=np.eye(4).astype(dtype)), loss="mse", backends=["reference"])
    ones = np.ones((16, 4), dtype)
    assert trainer.step({"x": ones}, ones) == 1  # Each is dropped to 0 or doubled to 2.
