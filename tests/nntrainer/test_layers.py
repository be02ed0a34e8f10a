"""Every type of layer: its values against NumPy, and its gradients against finite differences."""

import numpy as np
import pytest

import dunnock
from dunnock.formats.nntrainer.layers import LAYER_TYPES
from dunnock.formats.nntrainer.layers.activations import ACTIVATIONS
from tests.nntrainer.files import write_layers
from tests.nntrainer.gradients import Differentiated

ONE, TWO, ROWS = [(4, 3, 5)], [(4, 3, 5)] * 2, (1, 3, 4)
FLAT, STATE = (1, 1, 4), (1, 1, 3)
_NORM = {"axis": (1, 2, 3), "keepdims": True}


def _softmax(x):
    return np.exp(x) / np.exp(x).sum(-1, keepdims=True)


def _spread(x, filters, bias):
    out = np.zeros((len(x), len(filters), 2 * x.shape[2], 2 * x.shape[3]))
    for row, column in np.ndindex(2, 2):
        out[:, :, row::2, column::2] = np.einsum("nchw,fc->nfhw", x, filters[:, :, row, column])
    return out + bias


# A layer, the shapes of its inputs, and its meaning on those and its weights. The golden files hold the other meanings.
CASES = {
    "input|normalization=true": (ONE, lambda x: (x - x.min()) / np.ptp(x)),
    "input|standardization=true": (ONE, lambda x: (x - x.mean(**_NORM)) / x.std(**_NORM) * 60**0.5),
    "fully_connected|unit=3": (ONE, lambda x, w, b: x @ w + b),
    "fully_connected|unit=3|lora_rank=2|lora_alpha=6": (ONE, lambda x, w, b, down, up: x @ w + b + x @ down @ up * 3),
    "fully_connected|unit=2|distribute=true|activation=tanh": ([ROWS], lambda x, w, b: np.tanh(x @ w + b)),
    "conv2d|filters=2|kernel_size=2,3|stride=1,2|dilation=2,1|padding=same": (ONE, None),
    "conv1d|filters=2|kernel_size=3|padding=causal": ([(2, 1, 6)], None),
    "conv2dtranspose|filters=3|kernel_size=2,2|stride=2,2": (ONE, _spread),
    "pooling2d|pooling=max|pool_size=3,1": (ONE, lambda x: x.max(2, keepdims=True)),
    "pooling2d|pooling=average|pool_size=3,3|stride=2,2|padding=same": ([(1, 4, 4)], None),
    "pooling2d|pooling=global_max": (ONE, lambda x: x.max((2, 3), keepdims=True)),
    "pooling2d|pooling=global_average": (ONE, lambda x: x.mean((2, 3), keepdims=True)),
    "batch_normalization": (ONE, None),
    "layer_normalization|axis=1,3": (ONE, None),
    "dropout|dropout_rate=0.5": (ONE, lambda x: x),
    "flatten": (ONE, lambda x: x.reshape(2, 1, 1, 60)),
    "flatten|end_dimension=2": (ONE, lambda x: x.reshape(2, 1, 12, 5)),
    "reshape|target_shape=-1": (ONE, lambda x: x.reshape(2, 1, 1, 60)),
    "reshape|target_shape=6:10": (ONE, lambda x: x.reshape(2, 1, 6, 10)),
    "permute|direction=3,1,2": (ONE, lambda x: x.transpose(0, 3, 1, 2)),
    "concat": (TWO, lambda a, b: np.concatenate([a, b], 3)),
    "split|axis=1|split_number=1": (ONE, lambda x: x),
    "addition": (TWO, np.add),
    "multiout": (ONE, lambda x: x),
    "identity": (ONE, lambda x: x),
    "cast": (ONE, lambda x: x),
    "rnn|unit=3|return_sequences=true": ([ROWS], None),
    "lstm|unit=3|bidirectional=true": ([ROWS], None),
    "gru|unit=3|reset_after=false": ([ROWS], None),
    "rnncell|unit=3": ([FLAT, STATE], lambda x, h, wx, wh, bx, bh: np.tanh(x @ wx + h @ wh + bx + bh)),
    "grucell|unit=3": ([FLAT, STATE], None),
    "lstmcell|unit=3": ([FLAT, STATE, STATE], None),
    "zoneout_lstmcell|unit=3|hidden_state_zoneout_rate=0.5": ([FLAT, STATE, STATE], None),
    "attention|scaled_dot_product=true|causal_mask=true": (
        [ROWS] * 2,
        lambda q, v: _softmax(q @ v.swapaxes(2, 3) / 2 + np.triu(np.full((3, 3), -np.inf), 1)) @ v,
    ),
    "multi_head_attention|num_heads=2": ([ROWS] * 3 + [(2, 3, 3)], None),
    "mol_attention|unit=2|mol_k=3": ([FLAT, ROWS, STATE], None),
    "positional_encoding|max_timestep=5": ([ROWS], None),
    "upsample2d|kernel_size=2,3": (ONE, lambda x: x.repeat(2, 2).repeat(3, 3)),
    "upsample2d|kernel_size=2,2|upsample=bilinear": (ONE, None),
    "channel_shuffle|split_number=2": (ONE, lambda x: x[:, [0, 2, 1, 3]]),
    "reduce_mean|axis=2": (ONE, lambda x: x.mean(2, keepdims=True)),
    "reduce_sum|axis=1": (ONE, lambda x: x.sum(1, keepdims=True)),
    **{name: (TWO, getattr(np, name)) for name in ("add", "subtract", "multiply", "divide")},
    **{name: (ONE, getattr(np, name)) for name in ("sqrt", "sin", "cos", "tan", "negative")},
    "pow|exponent=2.5": (ONE, lambda x: x**2.5),
    "matmul": ([(2, 3, 4), (2, 4, 5)], np.matmul),
    "slice|axis=3|start_index=2|end_index=4": (ONE, lambda x: x[..., 1:3]),
    "preprocess_flip": (ONE, lambda x: x),
    "preprocess_translate|random_translate=0.3": (ONE, lambda x: x),
    "preprocess_l2norm": ([FLAT], lambda x: x / (np.linalg.norm(x, axis=3, keepdims=True) + 0.001)),
    "mse": (ONE, lambda x: x),
    "constant_derivative": (ONE, lambda x: x),
    "cross_sigmoid": (ONE, lambda x: 1 / (1 + np.exp(-x))),
    "cross_softmax": (ONE, _softmax),
    **{f"activation|activation={name}": (ONE, None) for name in ACTIVATIONS},
}
TESTED_APART = {"embedding", "gather", "weight", "centroid_knn", "backbone_tflite"}


def test_every_type_has_a_case():
    assert {text.split("|")[0] for text in CASES} | TESTED_APART == set(LAYER_TYPES)


@pytest.mark.parametrize("text", [text for text, (_, meaning) in CASES.items() if meaning])
def test_inference_agrees_with_numpy(text, tmp_path):
    (shapes, meaning), rng = CASES[text], np.random.default_rng(0)
    path = write_layers(tmp_path / "m.ini", shapes, text)
    count = sum(array.size for array in dunnock.load(path).weights.values())
    rng.standard_normal(count).astype("<f4").tofile(tmp_path / "m.bin")
    model = dunnock.load(path, weights=tmp_path / "m.bin")
    feed = {info.name: rng.uniform(0.2, 1.2, info.shape).astype(np.float32) for info in model.inputs}
    (found,) = model.compile(backends=["cpu"]).run(feed).values()
    np.testing.assert_allclose(
        found, meaning(*feed.values(), *model.weights.values()), rtol=1e-4, atol=1e-5, strict=False
    )


@pytest.mark.parametrize("text", CASES)
def test_gradients_agree_with_finite_differences(text, tmp_path):
    layer = Differentiated(write_layers(tmp_path / "m.ini", CASES[text][0], text), "reference")
    rng, step = np.random.default_rng(1), 2e-4 if "max" in text or "elu" in text or "input" in text else 2e-3
    least = 0.2 if text.startswith(("sqrt", "pow", "divide")) else -1
    feed = {name: rng.uniform(least, 1, shape).astype(np.float32) for name, shape in layer.shapes.items()}
    incoming = [array for name, array in feed.items() if name.startswith("incoming ")]
    gradients = {name[9:]: array for name, array in layer.run(feed).items() if name.startswith("gradient ")}
    assert set(gradients) == {*layer.network.inputs, *(n for n, w in layer.weights.items() if not w.is_statistic)}
    for name, gradient in gradients.items():
        direction = rng.choice([-1.0, 1.0], gradient.shape)
        ends = [layer.run(feed | {name: np.float32(feed[name] + sign * step * direction)}) for sign in (1, -1)]
        above, below = (sum(np.sum(y * np.float64(g)) for y, g in zip(end.values(), incoming)) for end in ends)
        slack = 0.01 * float(np.linalg.norm(gradient)) + 1e-3
        assert (above - below) / (2 * step) == pytest.approx(np.sum(gradient * direction), abs=slack), name


def test_tables_are_read_by_float_indices_that_must_be_in_range(tmp_path):
    model = dunnock.load(
        write_layers(tmp_path / "e.ini", [(1, 1, 2)], "embedding|in_dim=4|out_dim=3", batch=1), weights="random"
    )
    session, (table,) = model.compile(), model.weights.values()
    np.testing.assert_array_equal(session.run({"x0": np.float32([[[[3.7, 0]]]])})["layer0"], table[:, :, [3, 0]])
    for wrong in (4, -1):
        with pytest.raises(dunnock.DunnockError, match="layer0"):
            session.run({"x0": np.float32([[[[wrong, 0]]]])})
    session = dunnock.load(write_layers(tmp_path / "g.ini", [FLAT, STATE], "gather|axis=3", batch=1)).compile()
    found = session.run({"x0": np.float32([[[[5, 6, 7, 8]]]]), "x1": np.float32([[[[3, 0, 3]]]])})
    assert found["layer0"].ravel().tolist() == [8, 5, 8]


def test_a_weight_layer_and_shared_weights_are_stored_once(tmp_path):
    dense = "fully_connected|unit=4|disable_bias=true"
    layers = dense, f"{dense}|shared_from=layer0", "weight|dim=4", "add|input_layers=layer1,layer2"
    numbers = np.random.default_rng(0).standard_normal(20).astype("<f4")
    numbers.tofile(tmp_path / "m.bin")
    model = dunnock.load(write_layers(tmp_path / "m.ini", [FLAT], *layers), weights=tmp_path / "m.bin")
    x, matrix = np.ones((2, *FLAT), np.float32), numbers[4:].reshape(4, 4)
    np.testing.assert_allclose(model.compile().run({"x0": x})["layer3"], x @ matrix @ matrix + numbers[:4], atol=1e-5)
