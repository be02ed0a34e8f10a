"""Plug-ins, hints, and the report of where each node went."""

import subprocess
import sys
from collections import Counter
from pathlib import Path

import numpy as np
import pytest

import dunnock
from benchmarks.models import model_path, sample_inputs
from dunnock import DunnockError, GraphBuilder, plugin
from tests.test_cli import report_of

EXAMPLE = Path(__file__).parents[1] / "examples" / "plugin"
X = np.random.default_rng(0).standard_normal((3, 3), np.float32)


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("site")
    command = [sys.executable, "-m", "pip", "install", "--no-deps", "--no-build-isolation", "--target", folder, EXAMPLE]
    subprocess.run(command, check=True, capture_output=True)
    return folder


@pytest.fixture
def toy(installed, monkeypatch):
    """The example's class, which counts its copies."""
    monkeypatch.syspath_prepend(installed)
    from dunnock_toy import Toy

    monkeypatch.setattr(Toy, "calls", Counter(), raising=False)
    for name in ("upload", "download"):
        monkeypatch.setattr(Toy, name, lambda _, x, name=name: Toy.calls.update([name]) or x.copy())
    return Toy


def alternating():
    g = GraphBuilder()
    x = g.input("x", np.float32, (3, 3))
    first = g.matmul(x, x, name="first")
    wave = g.sin(first, name='wa"ve')
    second = g.add(g.add(wave, x, name="second"), first, name="third")
    return g.build({"y": g.multiply(g.cos(second, name="last"), first, name="gain")})


def test_a_tensor_crosses_once_however_many_read_it(toy):
    session = alternating().compile(backends=["toy", "cpu"])
    copies = [(copy.tensor, copy.destination) for copy in session.placement.copies]
    assert copies == [("x", "toy"), ("first", "host"), ('wa"ve', "toy"), ("third", "host")]
    for x in (X, -X.T):
        toy.calls.clear()
        np.testing.assert_allclose(session.run({"x": x})["y"], np.cos(np.sin(x @ x) + x + x @ x) * (x @ x), atol=1e-5)
        assert toy.calls == {"upload": 2, "download": 2}
    assert session.placement.nodes[1].refusals == ("the 'toy' back end cannot run it: it has no sin",)
    drawn = session.placement.to_dot()
    assert r'"wa\"ve\nsin, cpu"' in drawn and drawn.count("->") == 10


@pytest.mark.slow
def test_a_real_model_is_split_with_the_cpu(toy):
    model, feed = dunnock.load(model_path("resnet18")), sample_inputs("resnet18", 1)
    session = model.compile(backends=["toy", "cpu"])
    placed = Counter((each.operator, each.backend) for each in session.placement.nodes)
    assert [placed[operator, "toy"] for operator in ("Conv", "Relu", "Add", "Gemm")] == [0, 17, 8, 1]
    assert [placed[operator, "cpu"] for operator in ("Conv", "Relu", "Add", "MaxPool")] == [20, 0, 0, 1]
    session.run(feed)
    toy.calls.clear()
    (found,), (expected,) = (each.run(feed).values() for each in (session, model.compile(backends=["cpu"])))
    np.testing.assert_allclose(found, expected, atol=1e-4)
    # Up go the 20 convolutions' results, the pool's and the mean; down come the 17 ReLUs' and the scores.
    assert toy.calls == {"upload": 22, "download": 18}
    assert Counter(copy.destination for copy in session.placement.copies) == {"toy": 22, "host": 18}


def test_a_hint_is_asked_first_and_must_be_in_the_list(toy):
    model = alternating()
    session = model.compile(backends=["cpu", "toy"], hints={"second": "toy", "last": "toy"})
    assert [each.node for each in session.placement.nodes if each.backend == "toy"] == ["second"]
    assert [(each.node, each.backend) for each in session.fallbacks] == [("last", "cpu")]
    np.testing.assert_allclose(session.run({"x": X})["y"], model.compile().run({"x": X})["y"], atol=1e-5)
    with pytest.raises(DunnockError, match=r"(?s)add it to backends.*no node 'secnd'.*'second'"):
        model.compile(backends=["cpu"], hints={"first": "toy", "secnd": "cpu"})


def test_a_faulty_plug_in_is_named_and_gives_no_numbers(toy, monkeypatch):
    monkeypatch.setattr(toy, "download", lambda _, tensor: tensor[:1])
    with pytest.raises(DunnockError, match=r"'toy' failed in a run.*float32\[1, 3\]"):
        alternating().compile(backends=["toy", "cpu"]).run({"x": X})
    monkeypatch.setattr(toy, "__init__", lambda _: 1 / 0, raising=False)
    with pytest.raises(DunnockError, match="'toy' failed to start"):
        alternating().compile(backends=["toy"])
    with pytest.warns(UserWarning, match="going on without the 'toy'"):
        assert "failed to start" in alternating().compile(backends=["toy", "cpu"]).fallbacks[0].reason


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_an_author_can_run_our_cases(toy, monkeypatch):
    for name in ("packed-17-columns", "add-of-specials", "attention", "gradient-of-matmul"):
        assert name in plugin.case_names()
        assert "toy" in {each.backend for each in plugin.check_case(name, "toy").nodes}
    monkeypatch.setitem(sys.modules["dunnock_toy"].KERNELS, "maximum", np.fmax)
    with pytest.raises(AssertionError):
        plugin.check_case("maximum-of-specials", "toy")


def test_the_commands_know_a_plug_in(toy, tmp_path):
    assert {"backend": "toy", "name": "A toy accelerator"} in report_of("devices")["devices"]
    alternating().save(tmp_path / "m.onnx")
    report_of(f"inspect {tmp_path}/m.onnx --backend toy --backend cpu --dot {tmp_path}/m.dot")
    assert "MatMul, toy" in (tmp_path / "m.dot").read_text()
