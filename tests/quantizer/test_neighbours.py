"""`quantize` on each kind of model, and what its result is worth once saved."""

from dataclasses import replace

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper
from typer.testing import CliRunner

import dunnock
from dunnock import train
from dunnock.api.model import module_of
from dunnock.cli.app import app
from dunnock.ir.graph import Graph
from dunnock.quantization.quantizer import check_quantizable
from tests.debugging.nets import branching
from tests.quantizer.models import INI, build, dense, model_bytes, node, normal, quantized, samples


def stream_error(small: dunnock.Model, exact: dunnock.Model, batches: list) -> float:
    sessions = [each.compile(backends=["reference"]) for each in (small, exact)]
    found, expected = (np.float64([list(each.run(batch).values()) for batch in batches]) for each in sessions)
    return float(np.linalg.norm(found - expected) / np.linalg.norm(expected))


def described(dtype: type, *middle: onnx.NodeProto) -> dunnock.Model:
    nodes = [node("MatMul", "x w", "h"), *middle, node("MatMul", f"{middle[-1].name if middle else 'h'} v", "y")]
    proto = onnx.load_from_string(model_bytes(nodes, {"x": ("batch", 16)}, "y", {}))
    proto.graph.input[0].type.tensor_type.elem_type = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    weights = {"w": normal(0, 16, 16), "v": normal(1, 16, 8)}
    proto.graph.initializer.extend(numpy_helper.from_array(w.astype(dtype), name) for name, w in weights.items())
    helper.set_model_props(proto, {"author": "Zoë"})
    return dunnock.load(proto.SerializeToString())


KINDS = {
    "float16": lambda: described(np.float16),
    "bfloat16": lambda: described(ml_dtypes.bfloat16),
    "random": lambda: described(np.float32, node("RandomNormalLike", "h", "e", seed=3.0), node("Add", "h e", "noisy")),
    "new-head": lambda: train.with_head(described(np.float32, node("Relu", "h", "r")), classes=3),
}


@pytest.mark.parametrize("kind", KINDS)
def test_the_reported_error_is_that_of_the_saved_file(kind, tmp_path) -> None:
    model = KINDS[kind]()
    batches = [{"x": batch["x"].astype(model.inputs[0].dtype)} for batch in samples(4, 16)]
    small, report = quantized(model, batches)
    small.save(tmp_path / "small.onnx")
    assert report.error == pytest.approx(stream_error(dunnock.load(tmp_path / "small.onnx"), model, batches), rel=0.02)
    assert 0 < report.error < 0.03
    assert {p.key: p.value for p in onnx.load(tmp_path / "small.onnx").metadata_props} == {"author": "Zoë"}


def test_error_that_builds_up_in_a_state_counts() -> None:
    """Each step adds less than half a level to the state, so in 8 bits the sum never grows."""
    nodes = [node("MatMul", "h w", "kept"), node("Add", "kept x", "next"), node("Neg", "next", "y")]
    plain = module_of(build(nodes, {"x": (1, 4), "h": (1, 4)}, "y next", w=np.eye(4, dtype=np.float32)))
    graph = Graph(plain.graph.inputs, {"y": plain.graph.outputs["y"], "h": plain.graph.outputs["next"]})
    model = dunnock.Model(replace(plain, graph=graph, states={"h": np.zeros((1, 4), np.float32)}))
    steps = [{"x": np.ones((1, 4), np.float32)}] * 600
    stuck, report = quantized(model, steps, max_error=10)
    assert report.error == pytest.approx(stream_error(stuck, model, steps), rel=1e-3)
    assert report.error > 0.9
    assert stream_error(quantized(model, steps)[0], model, steps) == 0


def test_check_quantizable_refuses_what_quantize_does_before_any_batch(tmp_path) -> None:
    (tmp_path / "m.ini").write_text(INI)
    sound = dense(normal(0, 6, 4), normal(1, 4))
    check_quantizable(sound)
    refused = {
        "already quantised": quantized(sound, samples(2, 6))[0],
        "nothing to quantise": build([node("Relu", "x", "y")], {"x": (2, 6)}, "y"),
        "whole graph": dunnock.load(branching()),
        "given no weights": dunnock.load(tmp_path / "m.ini"),
    }
    for cause, model in refused.items():
        with pytest.raises(dunnock.DunnockError, match=cause):
            check_quantizable(model)
        with pytest.raises(dunnock.DunnockError, match=cause):
            dunnock.quantize(model, (pytest.fail("a batch was read") for _ in range(1)))


def test_a_quantised_ini_model_is_verified_against_its_ini_file(tmp_path) -> None:
    ini, weights, small, x = (str(tmp_path / name) for name in ("m.ini", "m.bin", "small.onnx", "x.npy"))
    (tmp_path / "m.ini").write_text(INI)
    normal(0, 17 * 8).tofile(weights)
    model = dunnock.load(ini, weights=weights)
    np.save(x, normal(1, 1, 1, 1, 16))
    quantized(model, [{model.inputs[0].name: np.load(x)}])[0].save(small)
    result = CliRunner().invoke(app, ["verify", small, x, "--against", ini, "--weights", weights])
    assert result.exit_code == 0 and "They agree within 0.15" in result.stdout
