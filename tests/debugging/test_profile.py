import itertools
import json

import onnx
import pytest
from PIL import Image
from typer.testing import CliRunner

import dunnock
from dunnock.cli.app import app
from tests.debugging.nets import AWKWARD, BRANCHING_INPUTS, IMAGE, branching, network


@pytest.mark.parametrize("backend", ["cpu", "reference", pytest.param("opencl", marks=pytest.mark.slow)])
def test_steps_cover_the_files_nodes_and_their_arithmetic(backend):
    proto = network()
    result = dunnock.profile(dunnock.load(proto.SerializeToString()), IMAGE, backends=[backend], seconds=0)
    assert {name for step in result.steps for name in step.nodes} == {node.name for node in proto.graph.node}
    assert {step.backend for step in result.steps} == {backend}
    assert sum(step.share for step in result.steps) == pytest.approx(1)
    convolutions = 2 * 12 * 12 * 8 * 9 * (3 + 4 * 8)
    assert convolutions < sum(step.flops for step in result.steps) < 1.05 * convolutions
    assert backend == "reference" or ("conv1", "norm1", "relu1") in [step.nodes for step in result.steps]


def test_memory_over_time_peaks_at_the_plan():
    model = dunnock.load(network().SerializeToString())
    peak = max(step.live_bytes for step in dunnock.profile(model, IMAGE, seconds=0).steps)
    assert peak == pytest.approx(model.compile(shapes={"image": (1, 3, 12, 12)}).memory.activations, rel=0.05)


def test_a_model_whose_graph_depends_on_its_inputs():
    result = dunnock.profile(dunnock.load(branching()), BRANCHING_INPUTS, seconds=0)
    assert {name for step in result.steps for name in step.nodes} == {"double", "Relu"}


def test_the_command_keeps_names_as_text(tmp_path):
    onnx.save(network(), tmp_path / "m.onnx")
    command = ["profile", str(tmp_path / "m.onnx"), "--shape", "image=2,3,12,12", "--seconds", "0"]
    result = CliRunner().invoke(app, [*command, "--trace", str(tmp_path / "t.json"), "--plot", str(tmp_path / "p.png")])
    assert result.exit_code == 0 and AWKWARD in result.stdout
    slices = [event for event in json.loads((tmp_path / "t.json").read_text())["traceEvents"] if event["ph"] == "X"]
    assert slices[-1]["name"] == AWKWARD
    assert all(a["ts"] + a["dur"] == pytest.approx(b["ts"]) for a, b in itertools.pairwise(slices))
    assert Image.open(tmp_path / "p.png").width > 1000
    assert json.loads(CliRunner().invoke(app, [*command, "--json"]).stdout)["steps"][-1]["nodes"] == [AWKWARD]
