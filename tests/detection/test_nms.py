"""Ties, thresholds and odd boxes, against ONNX Runtime and LiteRT."""

import numpy as np
import pytest
from flatbuffers import flexbuffers

import dunnock
from tests.onnx_import.models import fed, floats, ints, load, one_node, run_oracle
from tests.saving.files import checked_bytes, open_runner, operators
from tests.tflite_import import files
from tests.tflite_import.peers import litert_results, our_results

BACKENDS = (["cpu"], ["reference"])
NO_LIMIT = 2**63 - 1


def grid_boxes(rng, *shape):
    """Many overlap by exactly a half or a quarter, and some are inside out or have no area."""
    return rng.integers(-1, 5, (*shape, 4)).astype(np.float32)


def tied_scores(rng, *shape):
    return rng.choice(np.float32([-0.25, -0.0, 0, 0.25, 0.5, 1]), shape)


@pytest.mark.parametrize("centered", [0, 1])
def test_onnx_settings_that_a_run_gives(centered):
    settings = fed(1, dtype="int64"), fed(1), fed(1)
    proto = one_node("NonMaxSuppression", fed("n", "h", 4), fed("n", 3, "h"), *settings, center_point_box=centered)
    sessions, rng = [load(proto).compile(backends=backends) for backends in BACKENDS], np.random.default_rng(0)
    for boxes, limit, iou, least in (
        (90, NO_LIMIT, 0.5, 0.25),
        (90, 7, 0.25, -np.inf),
        (33, 100, 0, 0),
        (33, 100, 1, -1),
        (33, -1, 0.5, 0),
        (33, 5, 0.5, 1),
        (1, 5, 0.5, -1),
    ):
        arrays = grid_boxes(rng, 2, boxes), tied_scores(rng, 2, 3, boxes), ints(limit), floats(iou), floats(least)
        inputs = {f"x{index}": array for index, array in enumerate(arrays)}
        for session in sessions:
            np.testing.assert_array_equal(session.run(inputs)["y0"], run_oracle(proto, inputs)[0], strict=True)


@pytest.mark.parametrize("settings", [(), (ints(NO_LIMIT),), (ints(9), floats(0.5)), (ints(9), None, floats(0))])
def test_onnx_settings_that_are_left_out(settings):
    proto, rng = one_node("NonMaxSuppression", fed(1, 40, 4), fed(1, 2, 40), *settings), np.random.default_rng(1)
    inputs = {"x0": grid_boxes(rng, 1, 40), "x1": tied_scores(rng, 1, 2, 40)}
    inputs["x1"][0, 1, 3:] = -np.inf
    found = load(proto).compile(backends=["cpu"]).run(inputs)["y0"]
    np.testing.assert_array_equal(found, run_oracle(proto, inputs)[0], strict=True)


def test_an_overlap_threshold_in_percent_is_refused():
    with pytest.raises(dunnock.DunnockError, match=r"'tested'.*from 0 to 1, but is 45"):
        load(one_node("NonMaxSuppression", fed(1, 9, 4), fed(1, 1, 9), ints(3), floats(45)))


def tflite_file(name, inputs, dtypes, options=None):
    """The file, and its inputs."""
    subgraph = files.around(files.Operator(name, inputs, [files.Tensor((), dtype) for dtype in dtypes], options))
    content = files.write(subgraph)
    return content, {info.name: tensor.sample for info, tensor in zip(dunnock.load(content).inputs, subgraph.inputs)}


def assert_matches_litert(content, inputs, *, is_saved):
    (expected,) = litert_results(content, [inputs])
    results = [our_results(content, [inputs], backends)[0] for backends in BACKENDS]
    if is_saved:
        results.append(open_runner(checked_bytes(dunnock.load(content)))(inputs))
    for found in results:
        for name, array in expected.items():
            np.testing.assert_allclose(found[name], array, rtol=1e-5, atol=1e-6, strict=True)


@pytest.mark.parametrize(
    ("count", "settings", "make"),
    [
        (70, (0.5, 0), files.weight),
        (9, (0, -1), files.fed),
        (70, (0.25, 0, 0), files.weight),
        (70, (0.25, 0, 0), files.fed),
        (70, (1, 0.125, 0.5), files.weight),
        (20, (0.5, -1, 0.125), files.fed),
    ],
)
def test_tflite_suppression(count, settings, make):
    """The scores differ, because LiteRT leaves the order of equal ones to its C++ library's heap."""
    rng = np.random.default_rng(2)
    low = rng.integers(0, 4, (60, 2))
    boxes = np.hstack([low + rng.integers(1, 4, (60, 2)), low])
    scores = (rng.permutation(60) - 8) / 64
    operands = [files.fed(boxes, np.float32), files.fed(scores, np.float32), make(count, np.int32)]
    operands += [make(setting, np.float32) for setting in settings]
    dtypes = [np.int32, np.float32, np.int32] if len(settings) == 3 else [np.int32, np.int32]
    content, inputs = tflite_file(f"NON_MAX_SUPPRESSION_V{len(settings) + 2}", operands, dtypes)
    assert_matches_litert(content, inputs, is_saved=make is files.weight and not any(settings[2:]))


@pytest.mark.parametrize("by_class", [False, True])
@pytest.mark.parametrize(("threshold", "anchors"), [(0.0, 50), (0.5, 50), (1.0, 5), (2.0, 5)])
def test_the_post_process_with_ties(by_class, threshold, anchors):
    rng = np.random.default_rng(3)
    options = {"num_classes": 3, "max_detections": 25, "max_classes_per_detection": 1, "detections_per_class": 12}
    options |= {"nms_score_threshold": threshold, "nms_iou_threshold": 0.5, "use_regular_nms": by_class}
    options |= {f"{side}_scale": 1.0 for side in "yxhw"}
    operands = [
        files.fed(np.zeros((1, anchors, 4)), np.float32),
        files.fed(tied_scores(rng, 1, anchors, 4)),
        files.weight(rng.integers(1, 4, (anchors, 4)), np.float32),
    ]
    content, inputs = tflite_file(
        "TFLite_Detection_PostProcess", operands, [np.float32] * 4, flexbuffers.Dumps(options)
    )
    expected = list(litert_results(content, [inputs])[0].values())
    count = int(expected[3].item())
    results = [our_results(content, [inputs], backends)[0] for backends in BACKENDS]
    for found in (*results, open_runner(checked_bytes(dunnock.load(content)))(inputs)):
        *tables, found_count = found.values()
        assert found_count.tolist() == [count]
        for ours, theirs in zip(tables, expected):
            np.testing.assert_array_equal(ours[:, :count], theirs[:, :count], strict=True)
            assert not ours[:, count:].any()  # LiteRT's fast form leaves these rows unwritten.


def test_a_changed_model_saves_its_suppression_as_one_node():
    proto = one_node("NonMaxSuppression", fed("n", "h", 4), fed("n", 2, "h"), ints(NO_LIMIT), floats(0.5))
    saved, rng = checked_bytes(load(proto)), np.random.default_rng(4)
    assert operators(saved).keys() - {"Reshape", "Identity"} == {"NonMaxSuppression"}
    inputs = {"x0": grid_boxes(rng, 2, 30), "x1": tied_scores(rng, 2, 2, 30)}
    np.testing.assert_array_equal(open_runner(saved)(inputs)["y0"], run_oracle(proto, inputs)[0], strict=True)


@pytest.mark.parametrize("backends", BACKENDS)
def test_an_overlap_threshold_in_percent_fails_the_run_that_gives_it(backends):
    model = load(one_node("NonMaxSuppression", fed(1, 9, 4), fed(1, 1, 9), ints(3), fed(1)))
    inputs = {"x0": np.zeros((1, 9, 4), np.float32), "x1": np.zeros((1, 1, 9), np.float32), "x3": floats(45)}
    with pytest.raises(dunnock.DunnockError, match=r"'tested'.*from 0 to 1"):
        model.compile(backends=backends).run(inputs)
