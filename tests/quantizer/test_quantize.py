"""`dunnock.quantize`, on small models."""

import pickle
from dataclasses import replace

import numpy as np
import pytest
from onnx import TensorProto

import dunnock
from dunnock.api.model import module_of
from dunnock.ir.dims import Sizes
from dunnock.ir.graph import Graph
from dunnock.ops.composites.quantization import Dequantize, Quantize
from dunnock.ops.primitives.convolution import Conv
from dunnock.ops.primitives.matmul import MatMul
from dunnock.passes.pipeline import decompose_all
from dunnock.quantization import choosing, quantizer
from dunnock.quantization.layers import Layer
from dunnock.quantization.ranges import Histogram, choose_quantization
from tests.quantizer.models import build, dense, error_between, node, normal, quantized, residual_network, samples


@pytest.fixture(scope="module")
def network() -> tuple[dunnock.Model, dunnock.Model, dunnock.QuantizationReport]:
    model = residual_network()
    return model, *quantized(model, iter(samples(2, 3, 12, 12)))


def reasons(report: dunnock.QuantizationReport) -> dict[str, str]:
    return {layer.node: layer.reason for layer in report.layers if layer.reason}


def test_the_result_has_the_same_ends_and_is_close_at_other_sizes(network) -> None:
    model, small, _ = network
    assert type(small) is dunnock.Model
    assert (small.inputs, small.outputs) == (model.inputs, model.outputs)
    assert 0 < error_between(pickle.loads(pickle.dumps(small)), model, {"x": normal(1, 3, 3, 10, 16)}) < 0.02


def test_weights_are_integers_under_the_users_names(network) -> None:
    model, small, _ = network
    assert {name: array.dtype.name for name, array in small.weights.items() if array.size > 1} == {
        **dict.fromkeys(("stem.w", "depth.w", "point.w", "last.w", "fc.w"), "int8"),
        **dict.fromkeys(("bn.bias", "depth.b", "point.b", "fc.b"), "int32"),
    }
    assert np.abs(small.weights["fc.w"]).max(axis=0).tolist() == [127] * 5
    assert model.weights["fc.w"].dtype == np.float32


def test_tensors_stay_in_8_bits_between_layers(network) -> None:
    graph = module_of(network[1]).graph
    rounded = {value.origin.name: value.op.quantization for value in graph.nodes if isinstance(value.op, Quantize)}
    assert rounded.keys() >= {"act", "pool", "clip", "point", "block", "joined", "padded", "smooth", "last", "mean"}
    assert len({rounded[name] for name in ("act", "pool", "block", "joined", "padded")}) == 1
    assert "fc" not in rounded
    products = [value for value in decompose_all(graph).nodes if isinstance(value.op, Conv | MatMul)]
    assert [value.dtype.name for value in products] == ["int32"] * 5


def test_a_bias_has_the_scale_of_its_sums() -> None:
    small, _ = quantized(dense(normal(0, 6, 4), normal(1, 4)), samples(5, 6))
    nodes = module_of(small).graph.nodes
    scales = {n.inputs[0].dtype.name: np.float32(n.op.quantization.scale) for n in nodes if type(n.op) is Dequantize}
    np.testing.assert_array_equal(scales["int32"], scales["uint8"] * scales["int8"], strict=True)


def test_the_report_gives_each_layer_and_the_whole(network) -> None:
    model, small, report = network
    assert [layer.node for layer in report.layers] == ["stem", "depth", "point", "last", "fc"]
    assert (report.batches, report.warnings, reasons(report)) == (8, (), {})
    assert all(0 < layer.error < 0.05 and layer.float_ms is None for layer in report.layers)
    assert (report.layers[-1].float_bytes, report.layers[-1].quantized_bytes) == (4 * 65, 60 + 3 * 4 * 5)
    everything = {"x": np.concatenate([batch["x"] for batch in samples(2, 3, 12, 12)])}
    assert report.error == pytest.approx(error_between(small, model, everything), rel=1e-3)
    assert "5 of 5 in 8 bits" in str(report)


def test_a_generator_may_reuse_its_array_and_the_result_is_reproducible() -> None:
    model, batches = dense(normal(0, 6, 4), normal(1, 4)), samples(5, 6, count=50)

    def refilled():
        array = np.empty((5, 6), np.float32)
        for batch in batches:
            array[...] = batch["x"]
            yield {"x": array}

    (first, report), (second, again) = quantized(model, batches), quantized(model, refilled())
    assert report == again
    assert pickle.dumps(dict(first.weights)) == pickle.dumps(dict(second.weights))


def test_dead_channels_and_huge_biases_keep_their_values() -> None:
    weights = normal(0, 6, 4) * np.float32([0, 0, 1e-9, 1])
    bias = np.float32([0, 0.37, -500, 0])
    small, _ = quantized(dense(weights, bias), samples(5, 6))
    found = small.compile(backends=["cpu"]).run({"x": normal(5, 3, 6)})["y"]
    np.testing.assert_allclose(found[:, :3], np.tile(bias[:3], (3, 1)), rtol=1e-5)


def test_long_sums_do_not_overflow() -> None:
    depth = 70_000
    model, ones = dense(np.ones((depth, 2), np.float32), np.float32([0, 1])), {"x": np.ones((1, depth), np.float32)}
    small, report = quantized(model, [ones])
    assert reasons(report) == {}
    assert error_between(small, model, ones) < 0.01


def test_a_layer_that_would_be_far_off_stays_in_float() -> None:
    # One input is so large that the others round to zero, and the layer reads only those.
    weights = normal(0, 6, 6) * np.float32([0, 1, 1, 1, 1, 1])[:, None]
    nodes = [node("MatMul", "x w", "touchy"), node("MatMul", "touchy v", "sturdy")]
    model = build(nodes, {"x": (20, 6)}, "sturdy", w=weights, v=normal(1, 6, 3))
    batches = [{"x": batch["x"] * np.float32([1000, 1, 1, 1, 1, 1])} for batch in samples(20, 6)]
    small, report = quantized(model, batches)
    assert list(reasons(report)) == ["touchy"]
    assert "float: its result would be" in str(report)
    assert (small.weights["w"].dtype, small.weights["v"].dtype) == (np.float32, np.int8)
    assert error_between(small, model, batches[0]) < 0.03


def test_a_layer_whose_error_the_model_magnifies_stays_in_float() -> None:
    nodes = [
        node("MatMul", "x w", "early"),
        node("Mul", "early gain", "angle"),
        node("Sin", "angle", "wave"),
        node("MatMul", "wave w", "late"),
    ]
    model = build(nodes, {"x": (20, 6)}, "late", w=normal(0, 6, 6), gain=np.float32(50))
    small, report = quantized(model, samples(20, 6))
    assert list(reasons(report)) == ["early"]
    assert report.layers[0].error < 0.02 and "model's output" in reasons(report)["early"]
    assert error_between(small, model, samples(20, 6)[0]) < 0.03


def test_masks_do_not_spoil_attention() -> None:
    nodes = [
        *(node("MatMul", f"x {name}.w", name) for name in "qkv"),
        node("Transpose", "k", "turned"),
        node("MatMul", "q turned", "scores"),
        node("Add", "scores mask", "masked"),
        node("Softmax", "masked", "weights"),
        node("MatMul", "weights v", "mixed"),
        node("MatMul", "mixed v.w", "y"),
    ]
    weights = {f"{name}.w": 0.2 * normal(seed, 8, 8) for seed, name in enumerate("qkv")}
    mask = np.triu(np.full((6, 6), -3.4e38, np.float32), 1)
    model = build(nodes, {"x": (6, 8)}, "y masked", mask=mask, **weights)
    small, report = quantized(model, samples(6, 8))
    assert reasons(report) == dict.fromkeys(("scores", "mixed"), "its right operand is not a constant")
    assert 0.001 < report.error < 0.03
    found, expected = (each.compile().run(samples(6, 8)[0])["y"] for each in (small, model))
    assert np.linalg.norm(found - expected) < 0.03 * np.linalg.norm(expected)
    assert {name for name, array in small.weights.items() if array.dtype == np.int8} == {"q.w", "k.w", "v.w"}


def test_states_and_default_sizes_survive() -> None:
    nodes = [node("MatMul", "h w", "kept"), node("Add", "kept x", "next"), node("Neg", "next", "y")]
    weights = 0.8 * np.eye(4, dtype=np.float32)
    plain = module_of(build(nodes, {"x": (1, 4), "h": (1, 4), "unused": ("n",)}, "y next", w=weights))
    graph = Graph(plain.graph.inputs, {"y": plain.graph.outputs["y"], "h": plain.graph.outputs["next"]})
    first = {"h": np.zeros((1, 4), np.float32)}
    model = dunnock.Model(replace(plain, graph=graph, states=first, default_sizes={"n": 3}))
    step = {"x": np.float32([[1, 2, -1, 0.5]]), "unused": np.zeros(3, np.float32)}
    small, report = quantized(model, [step] * 12)
    assert reasons(report) == {}
    assert (small.inputs, small.outputs) == (model.inputs, model.outputs)
    session, exact = small.compile(), model.compile()
    assert session.memory.total > 0
    for _ in range(10):
        np.testing.assert_allclose(session.run(step)["y"], exact.run(step)["y"], atol=0.15)
    session.reset()
    np.testing.assert_array_equal(session.run(step)["y"], -step["x"])


def test_a_clearly_slower_layer_stays_in_float_and_a_slower_whole_is_said(monkeypatch: pytest.MonkeyPatch) -> None:
    def staged_seconds(_: object, __: object, layer: Layer, sizes: Sizes) -> tuple[float, float]:
        return 1e-3, {"depth": 2e-3, "point": 1.1e-3}.get(layer.origin.name, 5e-4)

    monkeypatch.setattr(choosing, "layer_seconds", staged_seconds)
    monkeypatch.setattr(quantizer, "best_seconds", lambda *_: (1e-3, 1.5e-3))
    model, batches = residual_network(), samples(2, 3, 12, 12)
    small, report = quantized(model, batches, measure_speed=True)
    assert reasons(report) == {"depth": "it would be slower, taking 2.0 times as long"}
    assert "Warning: The quantised model is slower on this CPU: it takes 1.50 times as long." in str(report)
    assert error_between(small, model, batches[0]) < 0.02
    with pytest.warns(UserWarning, match="slower on this CPU"):
        dunnock.quantize(model, batches)


def test_every_layer_of_a_dynamic_model_can_be_timed() -> None:
    _, report = quantized(residual_network(), samples(2, 3, 12, 12), measure_speed=True)
    assert all(layer.float_ms > 0 and layer.quantized_ms > 0 for layer in report.layers)


def test_the_report_says_why_a_model_did_not_shrink() -> None:
    nodes = [node("MatMul", "x w", "product"), node("Mul", "product table", "y")]
    model = build(nodes, {"x": (50, 1)}, "y", w=normal(0, 1, 8), table=normal(1, 50, 8))
    _, report = quantized(model, samples(50, 1))
    assert report.other_bytes == 50 * 8 * 4
    assert "1.6 kB belong to no layer" in str(report)
    assert "model is larger" in report.warnings[0]


def test_samples_of_zeros_leave_the_model_unchanged_and_say_so() -> None:
    model = dense(normal(0, 6, 4), normal(1, 4))
    with pytest.warns(UserWarning, match="unchanged"):
        same = dunnock.quantize(model, [{"x": np.zeros((2, 6), np.float32)}], measure_speed=False)
    assert error_between(same, model, samples(2, 6)[0]) == 0


ROWS = normal(0, 2, 6)


@pytest.mark.parametrize(
    ("batches", "options", "message"),
    [
        ([], {}, "no samples"),
        ([{"x": ROWS[:0]}], {}, "no samples"),
        ({"x": ROWS}, {}, "iterable of input dicts, but are a dict"),
        (None, {}, "iterable of input dicts"),
        ([ROWS], {}, "in batch 1, the inputs must be a dict"),
        ([{"x": ROWS}, {"image": ROWS}], {}, "in batch 2, the model has no input 'image'"),
        ([{"x": ROWS.astype(np.float64)}], {}, "must be float32"),
        ([{"x": ROWS.T}], {}, "must have the shape"),
        ([{"x": ROWS}, {"x": ROWS * np.nan}], {}, "in batch 2, input 'x' holds NaN"),
        ([{"x": ROWS * np.inf}], {}, "input 'x' holds NaN or infinity"),
        ([{"x": ROWS}], {"max_error": float("nan")}, "above 0"),
        ([{"x": ROWS}], {"report": True}, "report=print"),
    ],
)
def test_bad_arguments_are_explained(batches: object, options: dict, message: str) -> None:
    with pytest.raises(dunnock.DunnockError, match=message):
        dunnock.quantize(dense(normal(0, 6, 4), normal(1, 4)), batches, **options)


def test_a_nan_activation_names_its_node() -> None:
    model = build([node("Sqrt", "x", "root"), node("MatMul", "root w", "y")], {"x": (2, 6)}, "y", w=normal(0, 6, 4))
    with pytest.raises(dunnock.DunnockError, match="Sqrt 'root': in batch 2, its result holds NaN"):
        dunnock.quantize(model, [{"x": np.abs(ROWS)}, {"x": ROWS}])


def test_models_that_cannot_be_quantised_are_explained(network) -> None:
    with pytest.raises(dunnock.DunnockError, match="already quantised"):
        dunnock.quantize(network[1], samples(1, 3, 8, 8))
    with pytest.raises(dunnock.DunnockError, match="nothing to quantise"):
        dunnock.quantize(build([node("Relu", "x", "y")], {"x": (2, 6)}, "y"), [{"x": ROWS}])
    with pytest.raises(dunnock.DunnockError, match=r"dunnock\.load"):
        dunnock.quantize("model.onnx", [{"x": ROWS}])


def test_a_range_does_not_depend_on_the_order_of_the_batches_and_drops_a_rare_outlier() -> None:
    parts = [normal(0, 1000) * 1e-3, normal(1, 8_000_000), np.float32([40]), np.zeros(50, np.float32)]
    forward, backward = Histogram(), Histogram()
    for first, second in zip(parts, parts[::-1]):
        forward.add(first)
        backward.add(second)
    chosen = choose_quantization([forward])
    assert chosen == choose_quantization([backward])
    assert 4 < (255 - chosen.zero_point) * chosen.scale < 30
    assert 3 < chosen.zero_point * chosen.scale < 6


@pytest.mark.parametrize("to", [TensorProto.FLOAT16, TensorProto.BFLOAT16])
def test_outputs_in_half_precision_are_judged_as_numbers(to):
    model = build([node("MatMul", "x w", "z"), node("Cast", "z", "y", to=to)], {"x": (4, 64)}, "y", w=normal(0, 64, 64))
    _, report = quantized(model, samples(4, 64))
    assert report.layers and not reasons(report)
