"""Whole detectors, through every job."""

import numpy as np
import pytest

import dunnock
from benchmarks.published import DETECTOR, inputs_of
from tests.detection.yolo import BLANK, PICTURES, yolo
from tests.export.test_export import like, published
from tests.export.tools import run_program
from tests.quantizer.models import model_bytes, node, normal
from tests.saving.files import open_runner

TARGETS = ["host", "aarch64"]


def exported_output(model, target, inputs, folder):
    made = dunnock.export_c(model, folder, target=target)
    done = run_program(target, [made.example, made.object_file], b"".join(x.tobytes() for x in inputs.values()))
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.slow
@pytest.mark.parametrize("target", TARGETS)
def test_the_ssd_exports_with_the_sessions_boxes(target, tmp_path):
    model, inputs = dunnock.load(published(DETECTOR)), inputs_of(DETECTOR)
    session = model.compile(backends=["cpu"])
    assert session.memory.total > 0
    expected = session.run(inputs)
    for name, found in like(expected, exported_output(model, target, inputs, tmp_path)).items():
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
def test_a_yolo_quantises(has_second_stage):
    second_stage = {"more_nodes": "refined = MatMul(boxes, third)", "more_outputs": ", float[found, 8] refined"}
    content = yolo(**second_stage, third=normal(2, 4, 8)) if has_second_stage else yolo()
    reports = []
    dunnock.quantize(dunnock.load(content), [*PICTURES, BLANK], measure_speed=False, report=reports.append)
    assert [layer.reason for layer in reports[0].layers] == [None] * (2 + has_second_stage)
    assert 0 < reports[0].error < 0.05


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
