"""The unlike parts of an output are judged apart, and alike ones together."""

import numpy as np
import pytest

import dunnock
from tests.quantizer.detectors import BATCHES, HEADS
from tests.quantizer.models import build, dense, node, normal, quantized, samples


def error_of(small: dunnock.Model, exact: dunnock.Model, batches: list, part=lambda y: y) -> float:
    sessions = [each.compile(backends=["reference"]) for each in (small, exact)]
    found, expected = (np.stack([part(each.run(batch)["y"]) for batch in batches]) for each in sessions)
    return float(np.linalg.norm(found - expected) / np.linalg.norm(expected))


@pytest.mark.parametrize("head", HEADS.values(), ids=list(HEADS))
def test_pixels_do_not_hide_ruined_scores(head) -> None:
    model = head.model()
    ruined, report = quantized(model, BATCHES, max_error=10)
    assert error_of(ruined, model, BATCHES) < 0.02
    assert report.error == pytest.approx(error_of(ruined, model, BATCHES, head.scores), rel=1e-3)
    assert report.error > 0.15
    assert not dunnock.verify(ruined, BATCHES[0], against=model).ok
    small, report = quantized(model, BATCHES)
    assert error_of(small, model, BATCHES, head.scores) <= report.error + 1e-4 < 0.1


@pytest.mark.parametrize(
    ("joining", "layers_in_8_bits"),
    [
        ([node("MatMul", "x big", "p"), node("MatMul", "x little", "s"), node("Concat", "p s", "y", axis=1)], 3),
        ([node("MatMul", "x both", "y")], 1),
    ],
    ids=["join", "one-layer"],
)
def test_an_output_that_a_layer_also_reads_is_not_crushed_by_one_scale(joining, layers_in_8_bits) -> None:
    weights = {"big": 300 * normal(0, 16, 4), "little": normal(1, 16, 8), "v": normal(2, 12, 4)}
    both = np.hstack([weights["big"], weights["little"]])
    model = build([*joining, node("MatMul", "y v", "z")], {"x": (32, 16)}, "y z", both=both, **weights)
    small, report = quantized(model, samples(32, 16))
    assert sum(layer.reason is None for layer in report.layers) == layers_in_8_bits
    assert error_of(small, model, samples(32, 16), lambda y: y[:, 4:]) <= report.error + 1e-4 < 0.02


@pytest.mark.parametrize(
    ("activation", "bias"), [("Softmax", -12), ("Sigmoid", -7), ("Relu", -2.6), ("LogSoftmax", 12)]
)
def test_classes_that_seldom_score_are_no_part_of_their_own(activation, bias) -> None:
    nodes = [node("Gemm", "x w b", "z"), node(activation, "z", "y")]
    model = build(nodes, {"x": (32, 16)}, "y", w=normal(0, 16, 10) / 4, b=np.float32([bias] + [0] * 9))
    small, report = quantized(model, samples(32, 16))
    assert report.error == pytest.approx(error_of(small, model, samples(32, 16)), rel=1e-3)


@pytest.mark.parametrize("count", [1, 32])
def test_logits_that_are_small_by_chance_are_no_part_of_their_own(count) -> None:
    model = dense(normal(0, 16, 1000), normal(1, 1000))
    still_frames = [{"x": normal(2, 1, 16) + 0.01 * batch["x"]} for batch in samples(1, 16, count=count)]
    small, report = quantized(model, still_frames)
    assert report.error == pytest.approx(error_of(small, model, still_frames), rel=1e-3)


def test_a_branch_that_is_near_zero_raises_no_alarm() -> None:
    model = HEADS["transposed"].model(low=np.float32([-25] * 8))
    _, report = quantized(model, BATCHES)
    assert report.error < 0.01 and all(layer.reason is None for layer in report.layers[:2])
