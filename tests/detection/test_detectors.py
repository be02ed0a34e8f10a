"""Whole detectors, through every job."""

import numpy as np
import pytest

import dunnock
from benchmarks.published import DETECTOR, inputs_of
from tests.detection.yolo import BLANK, PICTURES, yolo
from tests.export.test_capacity import exported
from tests.export.test_export import like, published
from tests.quantizer.models import model_bytes, node, normal
from tests.saving.files import checked_bytes, open_runner


@pytest.mark.slow
@pytest.mark.parametrize("target", ["host", "aarch64"])
def test_the_ssd_exports_with_the_sessions_boxes(target, tmp_path):
    model, inputs = dunnock.load(published(DETECTOR)), inputs_of(DETECTOR)
    session = model.compile(backends=["cpu"])
    assert session.memory.total > 0
    expected = session.run(inputs)
    for name, found in like(expected, exported(model, tmp_path, target)([], *inputs.values()).stdout).items():
        np.testing.assert_allclose(found, expected[name], rtol=1e-6)


def assert_same_detections(found, expected, tolerance=1e-5):
    assert list(found) == list(expected)
    for name, array in expected.items():
        np.testing.assert_allclose(found[name], array, rtol=tolerance, atol=tolerance, strict=True)


def test_a_yolo_runs_on_the_cpu_in_memory_that_is_known_ahead():
    session, oracle = dunnock.load(yolo()).compile(backends=["cpu"]), open_runner(yolo())
    planned = session.memory.total
    for picture in (*PICTURES, BLANK, PICTURES[0]):
        assert_same_detections(session.run(picture), oracle(picture))
    assert session.memory.total == planned
    assert len({len(oracle(picture)["boxes"]) for picture in PICTURES}) > 1


@pytest.mark.parametrize("has_second_stage", [False, True])
def test_a_yolo_quantises_and_saves(has_second_stage):
    second_stage = {"more_nodes": "refined = MatMul(boxes, third)", "more_outputs": ", float[found, 8] refined"}
    content = yolo(**second_stage, third=normal(2, 4, 8)) if has_second_stage else yolo()
    reports = []
    small = dunnock.quantize(dunnock.load(content), [*PICTURES, BLANK], measure_speed=False, report=reports.append)
    assert [layer.reason for layer in reports[0].layers] == [None] * (2 + has_second_stage)
    assert 0 < reports[0].error < 0.05

    saved = checked_bytes(small)
    session, reloaded = (model.compile(backends=["cpu"]) for model in (small, dunnock.load(saved)))
    assert reloaded.memory.total > 0
    for picture in (*PICTURES, BLANK):
        found = session.run(picture)
        assert_same_detections(open_runner(saved, optimize=False)(picture), found, 1e-2)
        assert_same_detections(reloaded.run(picture), found)
        strongest = open_runner(content)(picture)["scores"][:3]
        np.testing.assert_allclose(found["scores"][:3], strongest, atol=0.02)


def test_a_layer_after_the_selection_is_timed():
    content = yolo("refined = MatMul(boxes, third)", ", float[found, 8] refined", third=normal(2, 4, 8))
    reports = []
    dunnock.quantize(dunnock.load(content), PICTURES, report=reports.append)
    assert [layer.float_ms is not None for layer in reports[0].layers] == [True] * 3


def test_layers_after_a_filter_of_the_inputs_are_judged_by_the_outputs():
    nodes = [node("Greater", "mask zero", "chosen"), node("Compress", "x chosen", "rows", axis=0)]
    nodes += [node("MatMul", "rows w", "y")]
    weights = {"zero": np.float32(0), "w": normal(0, 16, 8)}
    model = dunnock.load(model_bytes(nodes, {"x": (40, 16), "mask": (40,)}, "y", weights))
    batch, reports = {"x": normal(1, 40, 16), "mask": normal(2, 40)}, []
    found = dunnock.quantize(model, [batch], measure_speed=False, report=reports.append).compile().run(batch)["y"]
    exact = batch["x"][batch["mask"] > 0] @ weights["w"]
    assert reports[0].error == pytest.approx(np.linalg.norm(found - exact) / np.linalg.norm(exact), rel=1e-3)


@pytest.mark.parametrize("target", ["host", pytest.param("aarch64", marks=pytest.mark.slow)])
def test_a_yolo_exports_with_the_sessions_boxes(target, tmp_path):
    model = dunnock.quantize(dunnock.load(yolo()), PICTURES, measure_speed=False)
    session, run = model.compile(backends=["cpu"]), exported(model, tmp_path, target)
    for picture in (*PICTURES, BLANK):
        expected = session.run(picture)
        assert_same_detections(like(expected, run([], *picture.values()).stdout), expected)
