"""RNN, GRU and LSTM on the CPU back end alone, at changing lengths, against ONNX Runtime."""

import numpy as np
import pytest

import dunnock
from tests.onnx_import.models import fed, load, one_node, run_oracle, weights

FEATURES, UNITS = 5, 19
GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}
SIZES = [(4, 3), (1, 1), (9, 2)]


def build(operator, *, extras=True, lengths=False, peepholes=False, **attributes):
    ways, rows = 1 + (attributes.get("direction") == "bidirectional"), GATES[operator] * UNITS
    is_batch_first, states = attributes.get("layout"), 1 + (operator == "LSTM")
    x, state = (
        (("n", "t", FEATURES), ("n", ways, UNITS)) if is_batch_first else (("t", "n", FEATURES), (ways, "n", UNITS))
    )
    operands = [fed(*x), weights(ways, rows, FEATURES) / 2, weights(ways, rows, UNITS) / 5]
    operands += [weights(ways, 2 * rows) / 2 if extras else None, fed("n", dtype="int32") if lengths else None]
    operands += [fed(*state) if extras else None] * states + [weights(ways, 3 * UNITS)] * peepholes
    return one_node(operator, *operands, outputs=1 + states, hidden_size=UNITS, **attributes)


def feed_for(model, steps, samples):
    random, sizes = np.random.default_rng(steps), {"t": steps, "n": samples}
    feed = {i.name: np.float32(random.normal(size=[sizes.get(n, n) for n in i.shape])) for i in load(model).inputs}
    if "x4" in feed:
        feed["x4"] = np.int32([steps // 2, steps, 0][:samples])
    return feed


def assert_close(actual, expected):
    for ours, theirs in zip(actual, expected, strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=1e-5, strict=True)


def check(model, sizes=SIZES, backend="cpu"):
    session = load(model).compile(backends=[backend], threads=2)
    for steps, samples in sizes:
        feed = feed_for(model, steps, samples)
        assert_close(session.run(feed).values(), run_oracle(model, feed))


@pytest.mark.parametrize("lengths", [False, True])
@pytest.mark.parametrize("direction", ["forward", "reverse", "bidirectional"])
@pytest.mark.parametrize("operator", GATES)
def test_directions_and_lengths(operator, direction, lengths):
    check(build(operator, direction=direction, lengths=lengths))


@pytest.mark.parametrize("backend", ["cpu", "reference"])
@pytest.mark.parametrize(
    ("operator", "options"),
    [
        *((operator, {"extras": False}) for operator in GATES),
        *((operator, {"clip": 0.6}) for operator in GATES),
        ("GRU", {"linear_before_reset": 1, "lengths": True}),
        ("GRU", {"linear_before_reset": 1, "clip": 0.6}),
        ("LSTM", {"peepholes": True, "direction": "bidirectional", "lengths": True}),
        ("LSTM", {"peepholes": True, "clip": 0.6}),
        ("LSTM", {"input_forget": 1}),
        ("RNN", {"activations": ["Relu", "Sigmoid"], "direction": "bidirectional"}),
        ("RNN", {"activations": ["LeakyRelu"], "activation_alpha": [0.3], "activation_beta": [0.0]}),
        ("GRU", {"activations": ["HardSigmoid", "Softsign"], "activation_alpha": [0.3], "activation_beta": [0.4]}),
        (
            "LSTM",
            {"activations": ["Sigmoid", "ScaledTanh", "Elu"], "activation_alpha": [0.5, 0.7], "activation_beta": [2.0]},
        ),
    ],
    ids=str,
)
def test_options(operator, options, backend):
    check(build(operator, **options), SIZES[:1], backend)


@pytest.mark.parametrize("operator", GATES)
def test_batch_first(operator):
    """ONNX Runtime has only the other layout."""
    options = {"direction": "bidirectional", "lengths": True}
    plain = build(operator, **options)
    feed = feed_for(plain, 4, 3)
    history, *lasts = run_oracle(plain, feed)
    swapped = {name: x if x.ndim == 1 else x.swapaxes(0, 1) for name, x in feed.items()}
    actual = load(build(operator, layout=1, **options)).compile(backends=["cpu"]).run(swapped)
    assert_close(actual.values(), [history.transpose(2, 0, 1, 3), *(last.swapaxes(0, 1) for last in lasts)])


@pytest.mark.parametrize("length", [-1, 5])
def test_a_length_that_the_sequence_cannot_have_is_an_error(length):
    model = build("GRU", lengths=True)
    with pytest.raises(dunnock.DunnockError, match=r"GRU 'tested'.*out of range"):
        load(model).compile().run(feed_for(model, 4, 1) | {"x4": np.int32([length])})
