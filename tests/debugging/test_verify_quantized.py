"""`verify` passes what `quantize` accepted, and still finds real faults."""

import numpy as np
import pytest

import dunnock
from dunnock.ops.composites.quantization import Saturate
from tests.quantizer.detectors import BATCHES, HEADS
from tests.quantizer.models import INI, build, node, normal, quantized, samples

X = samples(64, 16)[0]


def saved(model: dunnock.Model, folder) -> dunnock.Model:
    model.save(folder / "small.onnx")
    return dunnock.load(folder / "small.onnx")


def network(**changed: np.ndarray) -> dunnock.Model:
    """The sine of a large angle is far off in 8 bits, but adds little to the output."""
    nodes = [
        node("MatMul", "x w", "first"),
        node("BatchNormalization", "first gain shift shift gain", "norm"),
        node("MatMul", "norm v", "second"),
        node("Sin", "second", "tail"),
        node("MatMul", "tail u", "third"),
        node("Add", "third norm", "sum"),
        node("Transpose", "sum", "turned"),
        node("Reshape", "turned flat", "y"),
    ]
    weights = {"w": normal(0, 16, 16), "v": 4 * normal(1, 16, 16), "u": 1e-3 * normal(2, 16, 16)}
    weights |= {"gain": 3 + normal(3, 16) ** 2, "shift": normal(4, 16), "flat": [-1]}
    return build(nodes, {"x": (64, 16)}, "y", **weights | changed)


def test_an_accepted_model_agrees_in_every_way_though_it_is_far_off_inside(tmp_path) -> None:
    model = network()
    small, report = quantized(model, [X], max_error=10)
    assert report.error < 0.02
    again = saved(small, tmp_path)
    outputs = model.compile().run(X)
    for ours, other in [(again, model), (model, again), (again, small), (again, ["reference"]), (again, outputs)]:
        assert dunnock.verify(ours, X, against=other).ok
    result = dunnock.verify(small, X, against=model)
    errors = {layer.node: layer.error for layer in result.layers}
    assert result.ok and errors["tail"] > result.tolerance and errors["norm"] < 0.02


def test_one_sample_may_be_further_off_than_all_together() -> None:
    model = build([node("MatMul", "x w", "y")], {"x": (64, 16)}, "y", w=normal(0, 16, 16))
    faint = {"x": X["x"] / 15}
    small, report = quantized(model, [X, faint])
    result = dunnock.verify(small, faint, against=model)
    assert report.error < 0.1 < result.layers[-1].error and result.ok


def test_wrong_weights_are_blamed_on_their_layer_and_not_on_a_move(tmp_path) -> None:
    small = saved(quantized(network(), [X], max_error=10)[0], tmp_path)
    assert dunnock.verify(small, X, against=network(w=normal(9, 16, 16))).node in ("first", "norm")
    assert dunnock.verify(small, X, against={"y": normal(0, 1024)}).node == "sum"


def test_wrong_scores_beside_pixels_are_found_between_float_models() -> None:
    head = HEADS["transposed"]
    result = dunnock.verify(head.model(), BATCHES[0], against=head.model().compile().run(BATCHES[0]))
    assert result.ok
    wrong = head.model(low=np.float32([-2.05] * 8)).compile().run(BATCHES[0])
    assert dunnock.verify(head.model(), BATCHES[0], against=wrong).node == "scores"


def test_a_wrong_move_is_blamed() -> None:
    ours, other = (
        build(
            [node("Tanh", "x", "t"), node("Gather", "t i", "moved"), node("Neg", "moved", "y")],
            {"x": (64, 16)},
            "y",
            i=i,
        )
        for i in ([0, 1], [1, 0])
    )
    assert dunnock.verify(ours, X, against=other).node == "moved"


@pytest.fixture(scope="module")
def deep() -> dunnock.Model:
    nodes, name = [], "x"
    for place in range(6):
        nodes += [
            node("MatMul", f"{name} w", f"dense{place}"),
            node("Softsign", f"dense{place}", name := f"act{place}"),
        ]
    return quantized(build(nodes, {"x": (64, 16)}, name, w=normal(0, 16, 16)), [X], max_error=10)[0]


@pytest.mark.parametrize(("nudge", "agrees"), [(0.002, True), (0.5, False)], ids=["ties", "floor"])
def test_a_few_ties_may_round_the_other_way_but_a_wrong_rounding_is_found(deep, monkeypatch, nudge, agrees) -> None:
    rounding = Saturate.evaluate
    monkeypatch.setattr(Saturate, "evaluate", lambda op, x: rounding(op, x - np.float32(nudge)))
    ours, theirs = (deep.compile(backends=[name]).run(X)["act5"] for name in ("cpu", "reference"))
    assert np.linalg.norm(ours - theirs) > 0.003 * np.linalg.norm(theirs)
    assert dunnock.verify(deep, X).ok is agrees
    assert dunnock.verify(deep, X, against=deep).ok is agrees


def test_a_model_without_weights_is_refused_before_it_is_compiled(tmp_path, monkeypatch) -> None:
    (tmp_path / "m.ini").write_text(INI)
    monkeypatch.delattr(dunnock.Model, "compile")
    with pytest.raises(dunnock.DunnockError, match="given no weights"):
        dunnock.verify(dunnock.load(tmp_path / "m.ini"), {})
